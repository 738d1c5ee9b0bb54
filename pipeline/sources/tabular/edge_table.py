"""Plan how a user's edge files are read: infer each file's layout once, and split it into pieces."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.files import get_content_suffix, read_head, translate_read_errors
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_arrays import (
    EdgeArray,
    convert_numpy_edges,
    read_matrix_market,
    read_sparse_adjacency,
    try_read_table_array,
)
from pathgcn.pipeline.sources.tabular.edge_layout import EdgeLayout, has_endpoint_names, infer_list_layout
from pathgcn.pipeline.sources.tabular.edge_rows import split_into_pieces
from pathgcn.pipeline.sources.tabular.id_spaces import require_one_id_space
from pathgcn.pipeline.sources.tabular.table import Table


class EdgePlan(NamedTuple):
    pieces: list[EdgePiece]
    layouts: list[EdgeLayout]  # One for each file.


def _write_array(path: Path, array: EdgeArray, origin: Path, settings: PreprocessSettings) -> EdgePlan:
    """Write the array that was read from `origin` as the table `path`."""
    first_batch = next(array.batches)
    with pq.ParquetWriter(path, first_batch.schema) as file:
        file.write_table(first_batch)
        for batch in array.batches:
            file.write_table(batch)
    table = msgspec.structs.replace(Table.open(path), path=str(origin))
    if array.form == "list":
        layout = infer_list_layout(table, settings, None)
    else:
        layout = EdgeLayout(str(origin), array.form, False, table.names, weight=2 if len(table.names) > 2 else None)
    pieces = split_into_pieces(Table.open(path), layout.columns, True, str(origin))
    if array.node_ids is not None:
        id_path = path.with_suffix(".ids.parquet")
        pq.write_table(pa.table({"id": array.node_ids}), id_path)
        pieces.append(EdgePiece(Table.open(id_path), [0], True, None, 0, f"{origin} as a matrix"))
    return EdgePlan(pieces, [layout])


def _is_matrix_market(path: Path) -> bool:
    return bool(re.match(rb"(?i)%%?MatrixMarket", read_head(path)))


def read_column_names(paths: list[Path], settings: PreprocessSettings) -> set[str]:
    """The case-folded names by which flags can refer to columns of the edge files, before their layouts are known."""
    names = set()
    for path in paths:
        if path.suffix.lower() not in (".npy", ".npz") and not _is_matrix_market(path):
            header = Table.open(path, settings.comments).names
            names |= {*map(str.casefold, header), *(f"column {index + 1}" for index in range(len(header)))}
    return names


def _open_edge_file(
    path: Path, settings: PreprocessSettings, id_index: IdIndexWriter | None, memory: int
) -> Table | EdgeArray:
    if path.suffix.lower() == ".npy":
        with translate_read_errors(path):
            return convert_numpy_edges(path, np.load(path, "r", allow_pickle=False), settings, memory)
    if path.suffix.lower() == ".npz":
        return read_sparse_adjacency(path, settings, memory)
    if _is_matrix_market(path):
        return read_matrix_market(path, settings, id_index, memory)
    if get_content_suffix(path) == ".mtx" and not settings.edge_layout:
        raise PathGCNError(
            f"{path} lacks the %%MatrixMarket line of a Matrix Market file. Add it or, if every row is an edge and "
            "none gives the size, pass --edge-layout list."
        )
    table = Table.open(path, settings.comments)
    return try_read_table_array(table, settings, memory) or table


def _require_same_kind(table: Table, layout: EdgeLayout, first: EdgeLayout) -> None:
    """Raise unless `table`, one of several files, names its ends or has the columns of the `first` file."""
    is_like_first = (layout.has_header, layout.names) == (first.has_header, first.names)
    if layout.has_header and not is_like_first and not has_endpoint_names(table):
        raise PathGCNError(
            f"Cannot tell whether {table.path} holds edges: its columns differ from those of {first.path}. Move one, "
            "give it as --nodes, or name the edge file as the source."
        )


def plan_edges(
    writer: StageWriter, paths: list[Path], settings: PreprocessSettings, id_index: IdIndexWriter | None, memory: int
) -> EdgePlan:
    """`id_index`, if there is one yet, helps to detect headers. Arrays are converted to tables in `writer`."""
    plan, tables = EdgePlan([], []), []
    for number, path in enumerate(paths):
        content = _open_edge_file(path, settings, id_index, memory)
        if isinstance(content, EdgeArray):
            pieces, (layout,) = _write_array(writer.path / f"edges-{number}.parquet", content, path, settings)
        else:
            layout = infer_list_layout(content, settings, id_index)
            pieces = split_into_pieces(content, layout.columns, layout.has_header, graph_column=layout.graph)
            tables.append((content, layout))
        plan.pieces.extend(pieces)
        plan.layouts.append(layout)
    if not (settings.source_column and settings.target_column):
        named_layouts = [layout for table, layout in tables if has_endpoint_names(table)]
        for table, layout in tables:
            _require_same_kind(table, layout, (named_layouts or plan.layouts)[0])
    if len({layout.weight is None for layout in plan.layouts}) > 1:
        raise PathGCNError(
            f"Only some edge files in {paths[0].parent} have weights. Add them or use --weight-column none."
        )
    require_one_id_space(plan.layouts, plan.pieces, settings.bipartite)
    return plan
