"""Validate feature and adjacency matrices, and write sparse features."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter, iter_slices

GENERATED_FEATURES_NOTE = "There are no features, so they are generated from the graph."


def is_finite_float32(values: np.ndarray) -> np.ndarray:
    """Which values are finite after a cast to float32."""
    return np.abs(values) <= np.finfo(np.float32).max


def check_feature_matrix(matrix: Any, origin: str | Path) -> None:
    """Raise unless the dense or CSR `matrix` holds finite float32 numbers."""
    if matrix.ndim not in (1, 2) or matrix.dtype.kind not in "biuf" or 0 in matrix.shape:
        raise PathGCNError(
            f"{origin}: features must be a matrix of numbers, not {matrix.dtype} of shape {matrix.shape}."
        )
    if matrix.dtype.kind != "f":
        return
    values = matrix.data[:, None] if sp.issparse(matrix) else matrix.reshape(len(matrix), -1)
    for rows in iter_slices(len(values), values[:1].nbytes):
        is_finite = is_finite_float32(values[rows])
        if not is_finite.all():
            row, column = np.argwhere(~is_finite)[0] + (rows.start, 0)
            value = values[row, column]
            if sp.issparse(matrix):
                row, column = np.searchsorted(matrix.indptr, row, "right") - 1, matrix.indices[row]
            raise PathGCNError(
                f"{origin}, row {row}, column {column} (from 0): the feature is {value}. Use a finite number."
            )


def check_adjacency_matrix(matrix: sp.csr_array, origin: str | Path) -> None:
    if matrix.shape != (matrix.shape[0],) * 2:
        raise PathGCNError(f"{origin}: an adjacency matrix must be square, not {matrix.shape}.")
    if matrix.dtype.kind == "c":
        raise PathGCNError(f"{origin} holds complex numbers, which cannot be weights. Use their magnitudes.")


def append_sparse_features(writer: StageWriter, matrix: sp.csr_array) -> None:
    matrix = sp.csr_array(matrix, dtype=np.float32, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    writer.append_offsets("x_indptr", matrix.indptr)
    writer.append("x_indices", matrix.indices.astype(np.int32))
    writer.append("x_values", matrix.data)


def encode_one_hot(codes: np.ndarray, width: int) -> sp.csr_array:
    """A negative code gives an empty row."""
    indptr = np.concatenate([[0], np.cumsum(codes >= 0)])
    return sp.csr_array((np.ones(indptr[-1], np.float32), codes[codes >= 0], indptr), shape=(len(codes), width))
