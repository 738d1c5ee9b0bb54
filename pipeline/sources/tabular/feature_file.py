"""The file that `--features` names, and how its rows map to nodes."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.common.storage import compute_digest, compute_file_checksum
from pathgcn.pipeline.sources.features import check_feature_matrix
from pathgcn.pipeline.sources.files import load_sparse_matrix, require_memory, translate_read_errors
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.schema import (
    ExternalMatrix,
    check_feature_width,
    create_feature_column,
    describe_feature_column,
)
from pathgcn.pipeline.sources.tabular.long_features import read_long_features
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.pipeline.store.source_schema import TableSchema


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    matrix: Any  # A memory-mapped array or a CSR matrix.
    ids: pa.Array | None = None  # Each row's id, in a JSON file or a table.
    is_long_form: bool = False  # If so, a node without features has no row.
    names: list[str] | None = None  # The features' names, if a table has them.

    @classmethod
    def open(cls, path: Path, has_comments: bool | None, memory: int) -> Self:
        suffix = path.suffix.lower()
        with translate_read_errors(path):
            if suffix == ".json":
                require_memory(16 * path.stat().st_size, memory, path)
                return cls(path, *_read_json(path))
            if suffix == ".npz":
                matrix = load_sparse_matrix(path, memory)
            elif suffix == ".npy":
                matrix = np.load(path, "r", allow_pickle=False)
            else:
                features = read_long_features(path, has_comments, memory)
                return cls(path, features.matrix, features.ids, True, features.names)
        check_feature_matrix(matrix, path)
        return cls(path, matrix)

    @property
    def is_sparse(self) -> bool:
        return bool(sp.issparse(self.matrix))

    def create_column(self) -> FeatureColumn:
        width = self.matrix.shape[1] if self.matrix.ndim == 2 else 1
        if self.names:
            return create_feature_column("features", "category", width, "sparse", self.names)
        return create_feature_column(
            "features", "vector" if self.ids is None else "indices", width, "sparse" if self.is_sparse else "dense"
        )

    def describe(self, by_id: bool) -> TableSchema:
        layout = "row i belongs to the id i" if by_id else "row i belongs to row i of the node table"
        if self.ids is not None:
            layout = "a row for each node and feature" if self.is_long_form else "feature indices by id"
        return TableSchema("features", layout, [describe_feature_column(self.create_column())])

    def create_reference(self, by_id: bool) -> ExternalMatrix:
        path = str(self.path.absolute())
        return ExternalMatrix(path, by_id, compute_digest(compute_file_checksum(path), by_id))

    def is_indexed_by_id(self, id_index: IdIndexWriter, settings: PreprocessSettings) -> bool:
        """Whether row i of the matrix belongs to the node with id i, instead of to row i of the node table."""
        keys, row_count = id_index.keys, self.matrix.shape[0]
        if row_count != len(keys):
            raise PathGCNError(
                f"{self.path} has {row_count:,} rows, but {settings.nodes} has {len(keys):,} nodes. Give each node "
                "one row."
            )
        ids_are_row_numbers = bool(id_index.all_integers and keys[0] == 0 and keys[-1] == row_count - 1)
        if settings.feature_rows == "id" and not ids_are_row_numbers:
            raise PathGCNError(
                f"--feature-rows id needs the ids 0 to {row_count - 1}, and {settings.nodes} has others."
            )
        if ids_are_row_numbers and settings.feature_rows is None and (np.diff(id_index.rows) < 0).any():
            raise PathGCNError(
                f"The ids in {settings.nodes} are 0 to {row_count - 1} out of order, so row i of {self.path} may "
                "belong to the id i or to the table's row i. Say which with --feature-rows id or --feature-rows table."
            )
        return ids_are_row_numbers and settings.feature_rows != "table"

    def align_sparse_rows(self, id_index: IdIndexWriter, by_id: bool, settings: PreprocessSettings) -> sp.csr_array:
        """The sparse matrix in the row order of the node table."""
        if self.ids is None:
            return self.matrix[np.argsort(id_index.rows)] if by_id else self.matrix
        positions = id_index.find_positions(self.ids)
        if (positions < 0).any():
            unknown_id = self.ids[int(positions.argmin())].as_py()
            raise PathGCNError(
                f"{self.path}: the id {unknown_id!r} is not in {settings.nodes}. Add it or remove the entry."
            )
        entries = np.full(len(id_index.rows), -1)
        entries[id_index.rows[positions]] = np.arange(len(positions))
        if self.is_long_form:
            empty_row = sp.csr_array((1, self.matrix.shape[1]), dtype=self.matrix.dtype)
            return sp.vstack([self.matrix, empty_row], format="csr")[entries]
        if (entries < 0).any():
            missing_id = id_index.get_id_text(int(entries.argmin()))
            raise PathGCNError(f"{self.path} has no entry for the id {missing_id!r}. Add one; it may be [].")
        return self.matrix[entries]


def _read_json(path: Path) -> tuple[sp.csr_array, pa.Array]:
    """A JSON map from id to feature indices, as a matrix and the id of each row."""
    pairs = json.loads(path.read_bytes(), object_pairs_hook=tuple)
    if not isinstance(pairs, tuple) or not pairs:
        raise PathGCNError(f'{path} must map each id to a list of feature indices, as in {{"a": [0, 5], "b": [2]}}.')
    rows: dict[str, list[int]] = {}
    for key, indices in pairs:
        if not isinstance(indices, list) or not all(type(index) is int and 0 <= index < 2**62 for index in indices):
            raise PathGCNError(f"{path}, id {key!r}: features must be a list of indices from 0. Save values as .npy.")
        if key in rows:
            raise PathGCNError(f"{path}: the id {key!r} is repeated. Keep one entry for each node.")
        rows[key] = sorted(set(indices))
    indices = np.fromiter(itertools.chain.from_iterable(rows.values()), np.int64)
    width = int(indices.max(initial=0)) + 1
    check_feature_width(width, str(path))
    indptr = np.cumsum([0, *map(len, rows.values())])
    ids = RowBatch(str(path), "entry", [pa.array(list(rows))], np.arange(1, len(rows) + 1)).parse_ids(0, "id")
    return sp.csr_array((np.ones(len(indices), np.float32), indices, indptr), shape=(len(rows), width)), ids
