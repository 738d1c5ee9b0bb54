"""The nodes or graphs of a graph in memory that a prediction covers, and the columns that identify them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageOutput
from pathgcn.pipeline.sources.id_index import IdLookup, try_read_id_column
from pathgcn.pipeline.sources.id_list import convert_ids, read_id_batches
from pathgcn.pipeline.sources.input_schema import InputSchema
from pathgcn.pipeline.sources.tabular.memory_tables import MemoryTable
from pathgcn.pipeline.stages.shard_tasks import read_id_columns


def select_output_rows(nodes: StageOutput, schema: InputSchema, ids: Any) -> tuple[np.ndarray, dict[str, pa.Array]]:
    """The numbers and the id columns of the rows that `ids` lists, or of all rows in the order of their ids."""
    if schema.level == "graph":
        graph_ids = try_read_id_column(nodes, "graph_id", np.arange(int(nodes["graph"].max()) + 1))
        assert graph_ids is not None
        columns = {"id": graph_ids}
    else:
        table = read_id_columns(nodes, nodes, np.arange(len(nodes["id_keys"])))
        columns = {"id": table.get("local_id", table["id"])} | (
            {"graph": table["graph_id"]} if "graph" in table else {}
        )
    if ids is None:
        sort_keys = [(name, "ascending") for name in ("graph", "id") if name in columns]
        rows = np.array(pc.sort_indices(pa.table(columns), sort_keys), np.int64)
    else:
        rows = _find_rows(nodes, schema, ids, columns["id"])
    return rows, {name: values.take(rows) for name, values in columns.items()}


def _wrap_ids(ids: Any) -> MemoryTable:
    if isinstance(ids, Mapping) or hasattr(ids, "columns"):
        return MemoryTable.wrap(ids, "ids")
    if isinstance(ids, str | bytes) or not hasattr(ids, "__len__"):
        raise PathGCNError(f"ids must be a list, an array or a table of ids, not {ids!r}.")
    values = ids.tolist() if hasattr(ids, "detach") else ids
    try:
        column = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        column = pa.array(map(str, values), pa.string())  # Such as integers among text.
    if pa.types.is_nested(column.type):
        raise PathGCNError("ids must be flat. For nodes of many graphs, give a table with the columns graph and id.")
    return MemoryTable.wrap({"id": column}, "ids")


def _find_rows(nodes: StageOutput, schema: InputSchema, ids: Any, known_ids: pa.Array) -> np.ndarray:
    level = schema.level
    is_qualified = level == "node" and ("graph_local_id" in nodes or "graph_local_id_text" in nodes)
    batch = next(read_id_batches([_wrap_ids(ids)], "ids", schema.tables, level, False, is_qualified), None)
    if batch is None:
        return np.empty(0, np.int64)
    if level == "graph":
        rows = np.asarray(pc.index_in(convert_ids(batch.columns[0], known_ids.type), known_ids).fill_null(-1))
    else:
        rows = IdLookup.from_stages(nodes, nodes).find_positions(batch.columns[0])
    message = f"the tables have no {level} {{}}; ids has {(rows < 0).sum():,} unknown id(s)."
    batch.raise_if_invalid(rows < 0, 0, "", message)
    return rows.astype(np.int64)
