"""Stage the ids, labels and features of nodes that a table, a feature file or the edges list."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter, iter_slices
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.features import GENERATED_FEATURES_NOTE, append_sparse_features
from pathgcn.pipeline.sources.id_index import IdIndexWriter, require_index_memory, write_identity_index
from pathgcn.pipeline.sources.labels import LabelEncoder
from pathgcn.pipeline.sources.schema import EdgePiece, ExternalMatrix
from pathgcn.pipeline.sources.tabular.edge_layout import EdgeLayout
from pathgcn.pipeline.sources.tabular.feature_file import FeatureFile
from pathgcn.pipeline.sources.tabular.node_ids import add_edge_only_nodes, add_nodes, add_unknown_nodes
from pathgcn.pipeline.sources.tabular.node_table import IndexedNodes
from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.pipeline.store.source_schema import TableSchema


class StagedNodes(NamedTuple):
    columns: list[FeatureColumn]
    matrix: ExternalMatrix | None
    encoder: LabelEncoder
    splits: dict[str, np.ndarray]  # The roles that the node table gives its rows.
    added_count: int  # The nodes that have no row in the node table.
    feature_tables: list[TableSchema]
    notes: list[str]


def has_qualified_edge_ids(settings: PreprocessSettings, edge_names: set[str]) -> bool:
    """Whether edges name their graph, so that node ids may restart in each."""
    if not (name := settings.graph_column):
        return False
    if name.strip().casefold() in edge_names:
        if settings.features and not settings.nodes:
            raise PathGCNError("With --graph-column, the rows of --features follow a node table. Give one as --nodes.")
        return True
    if not settings.nodes:
        raise PathGCNError(f"The edges have no column {name!r} for --graph-column. Add it, or give a --nodes table.")
    if settings.unknown_nodes == "add":
        raise PathGCNError(
            f"--unknown-nodes add needs the graph of each new node. Add the column {name!r} to the edges, or use "
            "--unknown-nodes drop."
        )
    return False


def require_graph_columns(layouts: list[EdgeLayout], has_qualified_ids: bool, settings: PreprocessSettings) -> None:
    if any((layout.graph is not None) != has_qualified_ids for layout in layouts):
        raise PathGCNError(
            f"--graph-column {settings.graph_column} must be a name in the header of every edge file, or of none."
        )


def index_nodes(
    writer: StageWriter, node_table: IndexedNodes | None, feature_file: FeatureFile | None, memory: int
) -> IdIndexWriter | None:
    """The node table defines the ids. Without one the feature file does, and without that the edges must."""
    if node_table:
        return node_table.id_index
    return _index_feature_rows(writer, feature_file, memory) if feature_file else None


def stage_nodes(
    id_index: IdIndexWriter,
    node_table: IndexedNodes | None,
    feature_file: FeatureFile | None,
    pieces: list[EdgePiece],
    settings: PreprocessSettings,
) -> StagedNodes:
    """Complete `id_index` with the nodes that the settings take from `pieces`, and write the labels and features."""
    writer, table_row_count = id_index.writer, id_index.count if node_table else 0
    if node_table or feature_file:
        has_graphs = not settings.graph_column or any(piece.graph_column is not None for piece in pieces)
        adds_edge_ids = settings.unknown_nodes is None and has_graphs and bool(pieces)
        _add_nodes_without_rows(id_index, node_table, feature_file, pieces, settings, adds_edge_ids)
    added_count = len(id_index.rows) - table_row_count

    columns = node_table.feature_columns if node_table else []
    feature_tables = []
    sparse_matrix = dense_matrix = None
    if feature_file:
        # Rows cannot follow a table that lacks some nodes.
        by_id = feature_file.ids is None and (
            added_count > 0 or _is_indexed_by_id(feature_file, id_index, node_table, settings)
        )
        if any(column.name == "features" for column in columns):
            raise PathGCNError(
                f"{settings.nodes} has a column named features, as --features has. Rename or --ignore it."
            )
        if feature_file.is_sparse:
            sparse_matrix = feature_file.align_sparse_rows(id_index, by_id, settings)
        else:
            dense_matrix = feature_file.create_reference(by_id)
        columns.append(feature_file.create_column())
        feature_tables.append(feature_file.describe(by_id))

    encoder = node_table.encoder if node_table else LabelEncoder()
    given_splits = node_table.convert(sparse_matrix) if node_table else {}
    _append_unlabelled_rows(writer, encoder, added_count, sparse_matrix)
    notes = [] if columns else [GENERATED_FEATURES_NOTE]
    if settings.unknown_nodes == "add" and (unknown_count := add_unknown_nodes(id_index, pieces)):
        _append_empty_rows(writer, encoder, unknown_count)
        added_count += unknown_count
        notes.append(f"Added {unknown_count:,} nodes that only edges name, without labels or features.")
    return StagedNodes(columns, dense_matrix, encoder, given_splits, added_count, feature_tables, notes)


def _add_nodes_without_rows(
    id_index: IdIndexWriter,
    node_table: IndexedNodes | None,
    feature_file: FeatureFile | None,
    pieces: list[EdgePiece],
    settings: PreprocessSettings,
    adds_edge_ids: bool,
) -> None:
    """A table with labels but no features, and a table of features in long form, need not list every node."""
    if node_table and not node_table.may_omit_nodes:
        return
    if node_table and feature_file and not settings.graph_column:
        file_ids, row_count, keys = feature_file.ids, feature_file.matrix.shape[0], id_index.keys
        are_row_numbers = id_index.all_integers and keys[0] >= 0 and keys[-1] < row_count
        if file_ids is None and len(keys) < row_count and are_row_numbers and settings.feature_rows != "table":
            file_ids = pa.array(np.arange(row_count))
        if file_ids is not None:
            add_nodes(id_index, file_ids)
    if (feature_file is None or feature_file.is_long_form) and adds_edge_ids:
        add_edge_only_nodes(id_index, pieces)


def _append_empty_rows(writer: StageWriter, encoder: LabelEncoder, row_count: int) -> None:
    """Missing labels and features for the last `row_count` nodes."""
    _append_unlabelled_rows(writer, encoder, row_count, None)
    if "x_dense" in writer.layout:
        width = writer.read("x_dense").shape[1]
        for rows in iter_slices(row_count, 4 * width):
            writer.append("x_dense", np.full((rows.stop - rows.start, width), np.nan, np.float32))
    if "x_indptr" in writer.layout:
        writer.append_offsets("x_indptr", np.zeros(row_count + 1, np.int64))


def _append_unlabelled_rows(
    writer: StageWriter, encoder: LabelEncoder, row_count: int, sparse_matrix: sp.csr_array | None
) -> None:
    """The last `row_count` nodes, which have no row in a node table. `sparse_matrix` has a row for every node."""
    for rows in iter_slices(row_count, 8 * len(encoder.classes)):
        writer.append("y_labels", encoder.encode_unlabelled(rows.stop - rows.start))
    if row_count and sparse_matrix is not None:
        append_sparse_features(writer, sparse_matrix[-row_count:])


def _is_indexed_by_id(
    feature_file: FeatureFile, id_index: IdIndexWriter, node_table: IndexedNodes | None, settings: PreprocessSettings
) -> bool:
    """Whether row i of the feature matrix belongs to the node with id i."""
    by_id = feature_file.is_indexed_by_id(id_index, settings)
    if not by_id and node_table and len(node_table.rows.parts) > 1:
        raise PathGCNError(
            f"Libraries read the parts of {settings.nodes} in different orders, so the rows of {settings.features} "
            "cannot follow them. Number the ids by those rows from 0, or save the features as a column of lists."
        )
    return by_id


def _index_feature_rows(writer: StageWriter, feature_file: FeatureFile, memory: int) -> IdIndexWriter:
    id_index = IdIndexWriter(writer, str(feature_file.path), memory)
    if feature_file.ids is None:
        require_index_memory(feature_file.matrix.shape[0], memory, id_index.origin)
        write_identity_index(writer, feature_file.matrix.shape[0])
    else:
        id_index.add(feature_file.ids)
        id_index.finish()
    return id_index
