"""What a row of labels and predictions is: a node or a graph."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from pathgcn.pipeline.graph.csr import find_graph_starts, select_rows
from pathgcn.pipeline.store.reader import Store
from pathgcn.pipeline.store.shard import to_numpy
from pathgcn.trainer.records import ResolvedSettings


class RowSelection(NamedTuple):
    """The input that the model needs for some rows of a group of shards, and where those rows are in its output."""

    nodes: np.ndarray | None  # None is every node of the shards.
    graph_index: np.ndarray | None  # For each of `nodes`, the output row that it is pooled into.
    output_rows: np.ndarray
    output_row_count: int  # Without landmarks.


class Head(ABC):
    level: ClassVar[str]  # As in a store's manifest.
    selects_graphs: ClassVar[bool]  # Whether a batch takes some of its shards' graphs rather than all their nodes.
    recipe: ClassVar[str | None] = None  # Default settings that override the task's choice.

    @abstractmethod
    def get_readout(self, settings: ResolvedSettings) -> str | None:
        """The model's `readout` argument."""

    @abstractmethod
    def get_row_counts(self, store: Store) -> np.ndarray:
        """The number of rows in each shard."""

    @abstractmethod
    def read_row_ids(self, store: Store, shard: int) -> pa.ChunkedArray:
        """An id of each row that is distinct in the store."""

    def read_id_columns(self, store: Store, shard: int) -> dict[str, pa.ChunkedArray]:
        """The columns that identify each row in predictions, as the user wrote them."""
        return {"id": self.read_row_ids(store, shard)}

    @abstractmethod
    def read_graph_index(self, store: Store, shard: int) -> np.ndarray | None:
        """Each node's row in the shard, or None if the rows are the nodes."""

    @abstractmethod
    def count_batches(self, labelled_count: int, settings: ResolvedSettings) -> int:
        """How many batches a group of shards with `labelled_count` training rows makes."""

    @abstractmethod
    def estimate_batch_nodes(self, loaded_node_count: int, store: Store, settings: ResolvedSettings) -> int:
        """The nodes that one batch takes from shards of `loaded_node_count` nodes."""

    @abstractmethod
    def select_rows(
        self, rows: np.ndarray, row_count: int, load_graph_indptr: Callable[[], np.ndarray]
    ) -> RowSelection:
        """Select `rows` out of `row_count`. `load_graph_indptr` gives the offsets of each graph's nodes."""


class NodeHead(Head):
    level = "node"
    selects_graphs = False

    def get_readout(self, settings: ResolvedSettings) -> None:
        return None

    def get_row_counts(self, store: Store) -> np.ndarray:
        return store.shard_sizes

    def read_row_ids(self, store: Store, shard: int) -> pa.ChunkedArray:
        return store.shard("graph", shard).read_table()["id"]

    def read_id_columns(self, store: Store, shard: int) -> dict[str, pa.ChunkedArray]:
        table = store.shard("graph", shard).read_table()
        columns = {"id": table["local_id" if "local_id" in table.column_names else "id"]}
        return columns | ({"graph": table["graph_id"]} if "graph_id" in table.column_names else {})

    def read_graph_index(self, store: Store, shard: int) -> None:
        return None

    def count_batches(self, labelled_count: int, settings: ResolvedSettings) -> int:
        return 1 if labelled_count else 0

    def estimate_batch_nodes(self, loaded_node_count: int, store: Store, settings: ResolvedSettings) -> int:
        return loaded_node_count

    def select_rows(
        self, rows: np.ndarray, row_count: int, load_graph_indptr: Callable[[], np.ndarray]
    ) -> RowSelection:
        return RowSelection(None, None, rows, row_count)


class GraphHead(Head):
    level = "graph"
    selects_graphs = True
    recipe = "graphs"

    def get_readout(self, settings: ResolvedSettings) -> str:
        return settings.readout

    def get_row_counts(self, store: Store) -> np.ndarray:
        return store.get_counts("graph", "graphs")

    def read_row_ids(self, store: Store, shard: int) -> pa.ChunkedArray:
        table = store.shard("graph", shard).read_table()
        ids = table["graph_id" if "graph_id" in table.column_names else "graph"]
        return ids.take(find_graph_starts(to_numpy(table["graph"])))

    def read_graph_index(self, store: Store, shard: int) -> np.ndarray:
        return store.read_graph_index(shard)

    def count_batches(self, labelled_count: int, settings: ResolvedSettings) -> int:
        return math.ceil(labelled_count / settings.batch_graphs)

    def estimate_batch_nodes(self, loaded_node_count: int, store: Store, settings: ResolvedSettings) -> int:
        large_batch = 2 * settings.batch_graphs * store.node_count // store.graph_count
        return min(loaded_node_count, max(loaded_node_count // 4, large_batch))

    def select_rows(
        self, rows: np.ndarray, row_count: int, load_graph_indptr: Callable[[], np.ndarray]
    ) -> RowSelection:
        indptr, nodes = select_rows(load_graph_indptr(), rows)
        output_rows = np.arange(len(rows))
        return RowSelection(nodes, np.repeat(output_rows, np.diff(indptr)), output_rows, len(rows))


HEADS: dict[str, Head] = {head.level: head for head in (NodeHead(), GraphHead())}
