"""DataFrames, Arrow tables and matrices in memory, behind the interfaces of their files."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.frames import convert_to_arrow, is_frame
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.datasets.pyg_data import convert_tensor
from pathgcn.pipeline.sources.features import check_adjacency_matrix, check_feature_matrix
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.schema import EdgePiece, ExternalMatrix
from pathgcn.pipeline.sources.tabular.edge_layout import EdgeLayout, infer_list_layout
from pathgcn.pipeline.sources.tabular.edge_table import EdgePlan
from pathgcn.pipeline.sources.tabular.feature_file import FeatureFile
from pathgcn.pipeline.sources.tabular.id_spaces import require_one_id_space
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.schema_staging import EdgeSource
from pathgcn.pipeline.sources.tabular.table import Table
from pathgcn.pipeline.store.manifest import FeatureColumn

_INDEX_NAME = "__index_level_0__"


class MemoryTable(Table, frozen=True, dict=True):
    """A column is converted to Arrow when it is first read, so the others may hold anything."""

    content: Any = None  # An Arrow table, or a pandas DataFrame whose index is the last of `names`.
    arrays: dict[int, pa.Array] = msgspec.field(default_factory=dict)

    @classmethod
    def wrap(cls, frame: Any, origin: str) -> Self:
        """`frame` is a DataFrame, an Arrow table or a mapping from names to columns."""
        if hasattr(frame, "iloc") and hasattr(frame, "columns") and frame.index.nlevels == 1:
            names = list(map(str, frame.columns.tolist()))
            index_name = _INDEX_NAME if frame.index.name is None else str(frame.index.name)
            names.append(_INDEX_NAME if index_name in names else index_name)
            return cls(origin, names, len(frame), content=frame)
        if isinstance(frame, Mapping):
            try:
                frame = pa.table(dict(frame))
            except (pa.ArrowException, TypeError) as error:
                raise PathGCNError(f"Cannot read {origin} as columns of equal length: {error}") from error
        table = frame if isinstance(frame, pa.Table) else convert_to_arrow(frame, origin)
        return msgspec.structs.replace(cls._from_schema(Path(origin), table.schema, len(table)), content=table)

    def find_pandas_index(self) -> int | None:
        return super().find_pandas_index() if isinstance(self.content, pa.Table) else len(self.names) - 1

    def _read_schema(self) -> pa.Schema:
        return self.content.schema

    def read(
        self, columns: list[int], has_header: bool = True, row_groups: tuple[int, int] | None = None
    ) -> Iterator[RowBatch]:
        if not self.row_count:
            return
        for index in columns:
            if index not in self.arrays:
                values = self._convert_column(index)
                values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
                values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
                self.arrays[index] = values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values
        yield RowBatch(self.path, "row", [self.arrays[index] for index in columns], np.arange(1, self.row_count + 1))

    def _convert_column(self, index: int) -> pa.Array | pa.ChunkedArray:
        content = self.content
        if self.range_index and self._is_range_index(index):
            return pa.array(self.range_index[0] + self.range_index[1] * np.arange(self.row_count))
        if isinstance(content, pa.Table):
            return content.column(index)
        values = content.index if index == len(self.names) - 1 else self._get_series(index)
        try:
            return pa.array(values.values, from_pandas=True)
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            # Mixed types, as in a column of codes that pandas read in chunks. They are read as a CSV file's would be.
            return pa.array(values.map(str), pa.string(), mask=np.asarray(values.isna()))

    def _get_series(self, index: int) -> Any:
        """By label where possible, which is faster."""
        labels = self.content.columns
        return self.content[labels[index]] if labels.is_unique else self.content.iloc[:, index]


@functools.lru_cache(64)
def _infer_layout(origin: str, names: tuple[str, ...], settings: PreprocessSettings) -> EdgeLayout:
    """For a table that is not text, only the names matter."""
    return infer_list_layout(Table(origin, list(names), 0), settings, None)


class MemoryEdges(EdgeSource):
    header: Table

    def __init__(self, edges: Any, origin: str) -> None:
        """`edges` is a table, a sparse adjacency matrix, or an array or tensor [2, m] of sources and targets."""
        self._node_pieces: list[EdgePiece] = []
        if sp.issparse(edges):
            matrix, node_ids = sp.csr_array(edges, copy=True), pa.array(np.arange(edges.shape[0]))
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
            check_adjacency_matrix(matrix, origin)
            entries = matrix.tocoo()
            edges = {"source": entries.row, "target": entries.col, "weight": entries.data.astype(np.float64)}
            self._node_pieces.append(EdgePiece(MemoryTable.wrap({"id": node_ids}, origin), [0], True, None, 0))
        elif hasattr(edges, "shape") and not is_frame(edges):
            if len(edges.shape) != 2 or edges.shape[0] != 2:
                raise PathGCNError(
                    f"{origin} must be a table, a sparse matrix or an array of shape [2, m], not an array of shape "
                    f"{list(edges.shape)}."
                )
            edges = dict(zip(("source", "target"), _convert_matrix(edges), strict=True))
        self.origin, self.header = origin, MemoryTable.wrap(edges, origin)

    def plan(self, writer: StageWriter, settings: PreprocessSettings, id_index: IdIndexWriter | None) -> EdgePlan:
        table = self.header
        layout = _infer_layout(table.path, tuple(table.names), settings)
        has_header = settings.header is not False
        pieces = [EdgePiece(table, layout.columns, has_header, None, table.row_count, graph_column=layout.graph)]
        require_one_id_space([layout], pieces, settings.bipartite, are_files=False)
        return EdgePlan(pieces + self._node_pieces, [layout])


def _convert_matrix(matrix: Any) -> Any:
    if sp.issparse(matrix):
        return sp.csr_array(matrix)
    return convert_tensor(matrix) if hasattr(matrix, "detach") else np.asarray(matrix)


@dataclass(frozen=True, kw_only=True)
class MemoryFeatures(FeatureFile):
    """A matrix in the layout of a model's `column`."""

    column: FeatureColumn

    @classmethod
    def wrap(cls, features: Any, column: FeatureColumn, origin: str) -> Self:
        matrix = _convert_matrix(features)
        check_feature_matrix(matrix, origin)
        matrix = matrix.reshape(matrix.shape[0], -1)
        if matrix.shape[1] != column.width:
            raise PathGCNError(f"{origin} has {matrix.shape[1]:,} columns, but the model reads {column.width:,}.")
        if column.block == "sparse":
            matrix = sp.csr_array(matrix.astype(np.float32, copy=False))
        elif sp.issparse(matrix):
            matrix = matrix.toarray()
        return cls(Path(origin), matrix, column=column)

    def create_column(self) -> FeatureColumn:
        return self.column

    def create_reference(self, by_id: bool) -> ExternalMatrix:
        return ExternalMatrix(str(self.path), by_id, "")
