"""How a store's source was read, as far as a model's feature columns do not say. Runs and exports record it."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from pathgcn.pipeline.graph.csr import Adjacency
from pathgcn.pipeline.graph.rng import GOLDEN_GAMMA
from pathgcn.pipeline.store.reader import Store
from pathgcn.pipeline.store.shard import to_numpy
from pathgcn.pipeline.store.source_schema import ColumnSchema, TableSchema

MATRIX_COLUMN = "features"  # The feature column that holds a feature file or a data set's matrix.
POSITION_PREFIX = "position in graph "

# The settings of `preprocess` that also apply to new data.
_SETTINGS = (
    "directed",
    "float16",
    "seed",
    "id",
    "node_header",
    "feature_rows",
    "source_column",
    "target_column",
    "weight_column",
    "graph_column",
    "unknown_nodes",
    "header",
    "comments",
    "edge_layout",
    "bipartite",
    "date_order",
)


class SourceConventions(msgspec.Struct, frozen=True, kw_only=True):
    settings: dict[str, Any]  # Those of `_SETTINGS` that were given.
    is_weighted: bool
    nodes: TableSchema | None  # The node table. For arrays and in stores without a schema, only its features.
    edges: list[TableSchema]  # One for each layout of the edge files.
    graph_fingerprint: int | None = None  # Of the graph whose position features the store holds.


def compute_graph_fingerprint(pieces: Iterable[tuple[np.ndarray, Adjacency]], positions: np.ndarray) -> int:
    """A hash of the arcs between positions in the id index, which no partition changes.

    Each piece is the positions of some nodes and their rows. `positions` holds that of each node number.
    """
    total = len(positions)
    for row_positions, rows in pieces:
        hashes = np.repeat(row_positions.astype(np.uint64) + np.uint64(1), np.diff(rows.indptr)) << np.uint64(32)
        hashes |= positions[rows.indices].astype(np.uint64)
        for _ in range(2):
            hashes *= GOLDEN_GAMMA
            hashes ^= hashes >> np.uint64(32)
        total += int(hashes.sum())
    return total % 2**53  # Exact in any JSON reader.


def compute_store_fingerprint(store: Store) -> int:
    shards = range(store.shard_count)
    positions = [to_numpy(store.shard("graph", shard).read_table()["position"]) for shard in shards]
    pieces = zip(positions, map(store.read_adjacency, shards), strict=True)
    return compute_graph_fingerprint(pieces, np.concatenate(positions))


def _describe_node_features(store: Store) -> TableSchema | None:
    """The columns that a node table must supply in place of arrays, or did supply to a store without a schema."""
    if store.schema:
        names = [
            column.name
            for table in store.schema.tables
            for column in table.columns
            if table.name == "graph" and column.role == "feature" and column.name != MATRIX_COLUMN
        ]
    else:
        sources, columns = store.manifest.sources, store.feature_columns
        has_matrix = "--features" in sources or "edge file 1" not in sources
        is_generated = (columns[0].name, columns[0].kind, columns[0].width) == ("degree", "vector", 5)
        names = [
            column.name for column in columns if not (is_generated or (has_matrix and column.name == MATRIX_COLUMN))
        ]
    return TableSchema("nodes", "arrays", [ColumnSchema(name, "feature") for name in names]) if names else None


def read_conventions(store: Store) -> SourceConventions:
    """It reads only the manifest, unless the store has position features."""
    given, tables = store.manifest.given, store.schema.tables if store.schema else []
    has_positions = any(column.name.startswith(POSITION_PREFIX) for column in store.feature_columns)
    return SourceConventions(
        settings={name: given[name] for name in _SETTINGS if given.get(name) is not None},
        is_weighted=any("weights/zarr.json" in entry.files for entry in store.parts["graph"].shards),
        nodes=next((table for table in tables if table.name == "nodes"), None) or _describe_node_features(store),
        edges=[table for table in tables if table.name == "edges"],
        graph_fingerprint=compute_store_fingerprint(store) if has_positions else None,
    )
