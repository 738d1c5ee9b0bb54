"""Predictions as Arrow tables, and as Parquet or CSV bytes."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from torch import Tensor

from pathgcn.pipeline.store.shard import to_arrow, to_numpy
from pathgcn.trainer.tasks.base import Task

PARQUET_METADATA = {b"pathgcn": b"predictions"}

_FORMULA_PREFIX = r"^('*[=+\-@\t\r])"
_SIGNED_NUMBER = r"^[-+]\d+(\.\d+)?$"


def build_prediction_table(
    task: Task, ids: dict[str, pa.ChunkedArray], outputs: Tensor, embeddings: Tensor | None = None
) -> pa.Table:
    columns = ids | task.build_output_columns(outputs.cpu())
    if embeddings is not None:
        columns["embedding"] = to_arrow(embeddings.cpu().numpy())
    return pa.table(columns)


def serialize_table(table: pa.Table, file_format: str) -> bytes:
    """`file_format` is `csv` or `parquet`."""
    sink = pa.BufferOutputStream()
    if file_format == "csv":
        pa.csv.write_csv(_flatten_for_csv(table), sink)
    else:
        pq.write_table(table.replace_schema_metadata(PARQUET_METADATA), sink, write_page_checksum=True)
    return bytes(sink.getvalue().to_pybytes())


def _flatten_for_csv(table: pa.Table) -> pa.Table:
    columns: dict[str, Any] = {}
    for name, values in zip(table.column_names, table.columns, strict=True):
        if name == "embedding":
            columns |= {f"embedding_{index}": column for index, column in enumerate(to_numpy(values).T.copy())}
        elif pa.types.is_list(values.type):
            columns[name] = _escape_formulas(pc.binary_join(values.cast(pa.list_(pa.string())), "|"))
        elif pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            columns[name] = _escape_formulas(values)
        else:
            columns[name] = values
    return pa.table(columns)


def _escape_formulas(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before text that a spreadsheet would evaluate as a formula."""
    is_number = pc.match_substring_regex(texts, _SIGNED_NUMBER)
    return pc.if_else(is_number, texts, pc.replace_substring_regex(texts, _FORMULA_PREFIX, r"'\1"))
