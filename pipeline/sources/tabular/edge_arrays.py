"""Edges saved as an array: an adjacency matrix, or a 2 x E edge index. They are converted to Parquet edge tables."""

import codecs
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import iter_slices
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.features import check_adjacency_matrix
from pathgcn.pipeline.sources.files import (
    estimate_content_size,
    load_sparse_matrix,
    open_decompressed,
    require_memory,
    split_words,
    translate_read_errors,
)
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.tabular.cells import parse_numbers
from pathgcn.pipeline.sources.tabular.edge_layout import EdgeForm, has_default_header, has_endpoint_names
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.table import Table, is_pandas_index

_MAX_LIST_WIDTH = 8  # An array with more columns than this, and no more rows than columns, is not an edge list.
_BYTES_PER_ENTRY = 96
_FORM_DESCRIPTIONS = {"matrix": "an adjacency matrix", "transposed": "an edge index with an edge in each column"}


@dataclass(frozen=True)
class EdgeArray:
    form: EdgeForm
    batches: Iterator[pa.Table]  # At least one. The columns are the source, the target and any weight.
    node_ids: pa.Array | None = None  # All nodes, where the file also states those that have no edge.


def _create_form_error(path: str | Path, shape: tuple[int, ...], form: str) -> PathGCNError:
    return PathGCNError(
        f"{path} has {shape[0]:,} rows and {shape[1]:,} columns, so it may be {_FORM_DESCRIPTIONS[form]} or a list "
        f"with an edge in each row. Say which with --edge-layout {form} or --edge-layout list."
    )


def _infer_form(path: str | Path, shape: tuple[int, ...], corner: np.ndarray) -> EdgeForm:
    """The form of an array of numbers without column names. `corner` holds its first rows and columns."""
    row_count, width = shape
    is_binary = bool(np.isin(corner, (0, 1)).all())
    if row_count == width > 2:
        if is_binary or width > _MAX_LIST_WIDTH:
            return "matrix"
        if width > 3 or (corner == corner.T).all() or not corner.diagonal().any():
            raise _create_form_error(path, shape, "matrix")
    elif row_count == 2 and width > 2:
        if width > _MAX_LIST_WIDTH:
            return "transposed"
        third = corner[:, 2]
        is_integral = (corner == np.round(corner)).all()
        if is_integral and (width > 3 or (third[0] != third[1] and np.isin(third, corner[:, :2]).any())):
            raise _create_form_error(path, shape, "transposed")
    elif row_count > 1 and width > 2:
        ends = corner[:, :2]
        has_no_ids = np.isin(ends, (0, 1)).all() or (ends != np.round(ends)).any(0).all()
        if is_binary or (has_no_ids and width > 3) or width > max(row_count, _MAX_LIST_WIDTH):
            raise PathGCNError(
                f"{path} looks like a matrix that is not square, whose rows and columns are two id spaces. Save it as "
                "an edge table with a prefix on each kind of id or, if each row is an edge, pass --edge-layout list."
            )
    return "list"


def _convert_entries(matrix: sp.coo_array, node_ids: pa.Array, use_weights: bool) -> EdgeArray:
    """Entry (i, j) is an edge from `node_ids[i]` to `node_ids[j]`."""
    matrix.eliminate_zeros()
    columns = {"row": node_ids.take(matrix.row), "column": node_ids.take(matrix.col)}
    if use_weights and not (matrix.data == 1).all():
        columns["value"] = pa.array(matrix.data.astype(np.float64))
    return EdgeArray("matrix", iter([pa.table(columns)]), node_ids)


def _require_shape(path: str | Path, form: str, shape: tuple[int, ...]) -> None:
    if shape[0] != (shape[1] if form == "matrix" else 2):
        raise PathGCNError(
            f"{path} has {shape[0]:,} rows and {shape[1]:,} columns, which does not suit --edge-layout {form}. A "
            "matrix must be square, and a transposed list must have 2 rows."
        )


def _collect_entries(path: Path, blocks: Iterator[np.ndarray], memory: int) -> sp.coo_array:
    """The non-zero entries of a matrix that is read in blocks of rows."""
    sparse_blocks, entry_count = [], 0
    for block in blocks:
        sparse_blocks.append(sp.coo_array(block.astype(np.float64)))
        entry_count += sparse_blocks[-1].nnz
        require_memory(_BYTES_PER_ENTRY * entry_count, memory, path)
    return sp.vstack(sparse_blocks, format="coo")


def read_matrix_market(
    path: Path, settings: PreprocessSettings, id_index: IdIndexWriter | None, memory: int
) -> EdgeArray:
    """Nodes are numbered from 1, as in the file, unless `id_index` numbers them from 0."""
    import scipy.io

    require_memory(estimate_content_size(path), memory, path)
    with translate_read_errors(path):
        with open_decompressed(path) as file:  # SciPy aborts the process if a stream's `seek` fails.
            content = file.read().removeprefix(codecs.BOM_UTF8)
        row_count, width, entry_count, _, field, symmetry = scipy.io.mminfo(io.BytesIO(content))
        if field == "complex":
            raise PathGCNError(f"{path} holds complex numbers, which cannot be weights. Save their magnitudes.")
        if (row_count != width and settings.bipartite is not False) or settings.bipartite:
            raise PathGCNError(
                f"{path} is a {row_count:,} x {width:,} matrix, whose rows and columns are two id spaces. pathgcn has "
                "no node types; if row i and column i are the same node, pass --no-bipartite."
            )
        node_count = max(row_count, width)
        require_memory(_BYTES_PER_ENTRY * (entry_count * (1 + (symmetry != "general")) + node_count), memory, path)
        matrix = sp.coo_array(scipy.io.mmread(io.BytesIO(content), spmatrix=False))
    first_id = 0 if id_index and id_index.find_positions(pa.array([0]))[0] >= 0 else 1
    return _convert_entries(matrix, pa.array(np.arange(node_count) + first_id), settings.weight_column != "none")


def read_sparse_adjacency(path: Path, settings: PreprocessSettings, memory: int) -> EdgeArray:
    """A file of `scipy.sparse.save_npz`. Nodes are numbered from 0."""
    matrix = load_sparse_matrix(path, memory)
    check_adjacency_matrix(matrix, path)
    return _convert_entries(matrix.tocoo(), pa.array(np.arange(matrix.shape[0])), settings.weight_column != "none")


def convert_numpy_edges(path: Path, array: np.ndarray, settings: PreprocessSettings, memory: int) -> EdgeArray:
    if array.ndim != 2 or array.dtype.kind not in "biufU":
        raise PathGCNError(
            f"{path} holds {array.dtype} of shape {array.shape}. Edges in a NumPy array have the shape [2, E] or "
            "[E, 2], or are a square matrix."
        )
    form = settings.edge_layout
    if not form and len(array) == 2 and (array.shape[1] != 2 or "index" in split_words(path.stem)):
        form = "transposed"
    elif not form and array.shape == (2, 2):
        raise _create_form_error(path, array.shape, "transposed")
    elif not form:
        form = "list" if array.dtype.kind == "U" else _infer_form(path, array.shape, array[:400, :400])
    if form != "list":
        _require_shape(path, form, array.shape)
    if form == "matrix":
        blocks = (array[rows] for rows in iter_slices(len(array), 8 * len(array)))
        node_ids = pa.array(np.arange(len(array)))
        return _convert_entries(_collect_entries(path, blocks, memory), node_ids, settings.weight_column != "none")
    columns, unit = (array, "row") if form == "transposed" else (array.T, "column")
    native_type = array.dtype.newbyteorder("=")
    batches = (
        pa.table({f"{unit} {index + 1}": column[rows].astype(native_type) for index, column in enumerate(columns)})
        for rows in list(iter_slices(columns.shape[1], columns[:, :1].nbytes)) or [slice(0)]
    )
    return EdgeArray("transposed" if form == "transposed" else "list", batches)


def _stack_cells(rows: RowBatch) -> RowBatch:
    """All cells as one column, in column-major order."""
    arrays = rows.columns
    if len({array.type for array in arrays}) > 1:
        arrays = [array.cast(pa.string()) for array in arrays]
    return RowBatch(rows.origin, rows.unit, [pa.concat_arrays(arrays)], np.tile(rows.row_numbers, len(arrays)))


def _parse_block(rows: RowBatch) -> np.ndarray:
    return parse_numbers(_stack_cells(rows), 0, "").reshape(-1, len(rows)).T


def _try_parse_corner(table: Table, columns: list[int], has_header: bool) -> np.ndarray | None:
    """The first rows and columns as numbers, or None if they hold anything else."""
    rows = next(table.read(columns[:64], has_header), None)
    try:
        corner = np.stack([np.asarray(cells[:400].cast(pa.float64())) for cells in rows.columns], 1) if rows else None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return corner


def _read_first_cells(table: Table, column: int, limit: int) -> list[str]:
    """Up to `limit` cells of a column, below the first row if the table is text."""
    cells = (str(cell) for rows in table.read([column]) for cell in rows.columns[0][:limit].to_pylist())
    return list(itertools.islice(cells, limit))


def try_read_table_array(table: Table, settings: PreprocessSettings, memory: int) -> EdgeArray | None:
    """The edges of a table that is an adjacency matrix or a transposed list, or None if each row is an edge."""
    form, names = settings.edge_layout, table.names
    is_list = settings.source_column or settings.target_column or len(names) < 3 or has_endpoint_names(table)
    if form == "list" or (not form and is_list):
        return None
    label_column = len(names) - 1 if is_pandas_index(names[-1]) and not table.is_text else 0
    columns = [index for index in range(len(names)) if index != label_column]
    labels = _read_first_cells(table, label_column, len(names) + 1)
    has_labels = sorted(labels) == sorted(names[index] for index in columns) and (
        is_pandas_index(names[label_column]) or (len(names) > 3 and names[0] not in labels)
    )
    if not has_labels and not is_pandas_index(names[label_column]):
        columns = list(range(len(names)))
    column_names, width = [names[index] for index in columns], len(columns)
    has_header = settings.header
    if not table.is_text or width < len(names):
        has_header = True
    elif has_header is None:
        is_default = has_default_header(names) and len(labels) in (2, width) and width > 2
        has_header = is_default or _try_parse_corner(table, columns, False) is None
    row_count = len(labels) + (not has_header)
    shape = (row_count if len(labels) <= len(names) else max(table.row_count, row_count), width)
    if not form:
        corner = _try_parse_corner(table, columns, has_header)
        is_named = has_header and not has_default_header(column_names)
        if corner is None and len(labels) == 1 and width > _MAX_LIST_WIDTH and table.is_text:
            raise _create_form_error(table.path, (2, width), "transposed")
        if corner is None or (is_named and row_count != width):
            return None
        if not has_labels and (form := _infer_form(table.path, shape, corner)) == "list":
            return None
    if form == "transposed":
        has_header = has_header and row_count != 1
        _require_shape(table.path, form, (shape[0] if has_header else len(labels) + 1, width))
        blocks = [_stack_cells(rows).columns[0] for rows in table.read(columns, has_header)]
        source, target = blocks if len(blocks) == 2 else (blocks[0][::2], blocks[0][1::2])
        return EdgeArray("transposed", iter([pa.table({"row 1": source, "row 2": target})]))
    _require_shape(table.path, "matrix", shape)
    matrix = _collect_entries(Path(table.path), map(_parse_block, table.read(columns, has_header)), memory)
    if has_labels:
        index_by_name = {name: index for index, name in enumerate(column_names)}
        matrix.row = np.array([index_by_name[label] for label in labels])[matrix.row]
    elif width < len(names) and labels != list(map(str, range(width))):
        raise PathGCNError(
            f"{table.path} is a matrix whose rows and columns have different labels, so they are two id spaces. Save "
            "it as an edge table or, if each row is an edge, pass --edge-layout list."
        )
    node_ids = pa.array(column_names if has_header else np.arange(width))
    return _convert_entries(matrix, node_ids, settings.weight_column != "none")
