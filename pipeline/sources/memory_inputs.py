"""Write a DataFrame, an array or a sparse matrix as the file that the readers take. Equal data gives equal bytes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.frames import convert_to_arrow, is_frame
from pathgcn.pipeline.common.scratch import iter_slices, require_disk

_ROW_GROUP_ROWS = 1 << 20
_DISK_REMEDY = "Free some space, or move --scratch."
_ACCEPTED_TYPES = {
    "nodes": "a path, a URL, a DataFrame or an Arrow table",
    "features": "a path, a URL, a NumPy array or a SciPy sparse matrix",
}


def is_memory_input(value: object) -> bool:
    return is_frame(value) or sp.issparse(value) or hasattr(type(value), "__array__")


def describe_memory_input(value: object, role: str) -> str:
    """The name of `value` in messages. Raises unless its type suits the `role`: edges, nodes or features."""
    if is_frame(value) and role == "features":
        raise PathGCNError(
            f"features must be {_ACCEPTED_TYPES[role]}, not a {type(value).__name__}. Add its columns to the nodes "
            "table, or convert it with to_numpy()."
        )
    if not is_memory_input(value) or (role == "nodes" and not is_frame(value)):
        raise PathGCNError(f"{role} must be {_ACCEPTED_TYPES[role]}, not {type(value).__name__}.")
    return f"the {role} {'table' if is_frame(value) else 'matrix' if sp.issparse(value) else 'array'}"


def write_memory_input(value: Any, directory: Path, origin: str) -> Path:
    """Write `value` into `directory` and return the file's path. `origin` names the value in errors."""
    if is_frame(value):
        return _write_table(convert_to_arrow(value, origin), directory / "table.parquet", origin)
    if sp.issparse(value):
        return _write_sparse_matrix(value, directory / "matrix.npz", origin)
    return _write_array(_convert_to_array(value, origin), directory / "array.npy")


def _write_table(table: pa.Table, path: Path, origin: str) -> Path:
    if not table.num_columns:
        raise PathGCNError(f"There are no columns in {origin}.")
    require_disk({path: table.nbytes}, _DISK_REMEDY)
    # The rest of pandas' metadata, such as its version and `attrs`, would change the file's checksum.
    index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
    table = table.replace_schema_metadata({"pandas": json.dumps({"index_columns": index_columns})})
    try:
        with pq.ParquetWriter(
            path, table.schema, compression="none", use_dictionary=False, write_statistics=False
        ) as file:
            for start in range(0, len(table), _ROW_GROUP_ROWS):
                file.write_table(table.slice(start, _ROW_GROUP_ROWS).combine_chunks())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise PathGCNError(f"Cannot read {origin}: {error}. Convert or drop the column of that type.") from error
    return path


def _write_sparse_matrix(value: Any, path: Path, origin: str) -> Path:
    if value.ndim != 2:
        raise PathGCNError(f"Expected two dimensions in {origin}, not the shape {value.shape}.")
    matrix = sp.csr_array(value, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    matrix.indices, matrix.indptr = sp.safely_cast_index_arrays(
        matrix, np.int32 if max(matrix.nnz, *matrix.shape) < 2**31 else np.int64
    )
    require_disk({path: matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes}, _DISK_REMEDY)
    sp.save_npz(path, matrix, compressed=False)
    return path


def _convert_to_array(value: Any, origin: str) -> np.ndarray:
    if np.ma.is_masked(value):
        raise PathGCNError(f"There are masked values in {origin}. Fill or remove them.")
    array = np.atleast_1d(np.asarray(value))
    if not array.dtype.hasobject:
        return array
    # `DataFrame.to_numpy` returns objects for text and for columns of different dtypes.
    types = {type(cell) for cell in array.flat}
    is_text = all(issubclass(cell_type, str) for cell_type in types)
    if not is_text and not all(issubclass(cell_type, int | float | np.number | np.bool_) for cell_type in types):
        names = ", ".join(sorted(cell_type.__name__ for cell_type in types))
        raise PathGCNError(f"The objects in {origin} are {names}. Convert them all to numbers or all to text.")
    return np.array(array.tolist())


def _write_array(array: np.ndarray, path: Path) -> Path:
    """In row-major order whatever the order of `array`, because features are read by row."""
    require_disk({path: array.nbytes}, _DISK_REMEDY)
    header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for rows in iter_slices(len(array), array[:1].nbytes):
            file.write(np.ascontiguousarray(array[rows]).reshape(-1).view(np.uint8).data)
    return path
