"""Many graphs in one pair of tables: each node's graph, and labels and roles that belong to whole graphs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter, iter_slices
from pathgcn.pipeline.sources.id_index import IdIndexWriter, classify_ids, create_text_array, write_id_column
from pathgcn.pipeline.sources.qualified_ids import parse_graph_ids, split_qualified_ids
from pathgcn.pipeline.sources.splits import find_labelled_rows
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows
from pathgcn.pipeline.store.reader import NONE

_BYTES_PER_ID = 128  # Of the copies that a block of ids goes through.


def _split_indexed_ids(writer: StageWriter) -> Iterator[tuple[pa.Array, pa.Array]]:
    """The graph ids and the node ids in the written index of qualified ids, in blocks of rows."""
    ids = create_text_array(writer.read("text_offsets"), writer.read("text"))
    return (split_qualified_ids(ids[block]) for block in iter_slices(len(ids), _BYTES_PER_ID))


def _number_graphs(blocks: Iterable[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """The sorted distinct graph ids, as integers if all are, and each row's index among them."""
    encoded = pa.chunked_array([block.dictionary_encode() for block in blocks]).unify_dictionaries()
    ids = encoded.chunk(0).dictionary
    keys, is_integer = classify_ids(ids)
    if is_integer.all():
        ids = pa.array(keys)
    order = np.asarray(pc.sort_indices(ids))
    numbers = np.argsort(order).astype(np.int32)
    return ids.take(order), np.concatenate([numbers[np.asarray(chunk.indices)] for chunk in encoded.chunks])


@dataclass(frozen=True)
class GraphGroups:
    ids: pa.Array  # Of each graph.
    graph_index: np.ndarray  # The graph of each row of the nodes.
    origin: str

    @classmethod
    def write(cls, id_index: IdIndexWriter, table: NodeRows | None, column_name: str) -> Self:
        """Write the arrays that start with `graph`. The ids are qualified unless `table` says otherwise."""
        writer = id_index.writer
        if table and table.qualified_id_column is None:
            column = table.find_column(column_name, "--graph-column")
            blocks = (parse_graph_ids(rows, column, table.names[column]) for rows in table.read())
        else:
            blocks = (graph_ids for graph_ids, _ in _split_indexed_ids(writer))
            write_id_column(writer, "graph_local_id", (node_ids for _, node_ids in _split_indexed_ids(writer)))
        ids, graph_index = _number_graphs(blocks)
        writer.append("graph", graph_index[id_index.rows])
        write_id_column(writer, "graph_id", [ids])
        return cls(ids, graph_index, id_index.origin)

    def _select_rows(self, values: np.ndarray, is_present: np.ndarray) -> tuple[np.ndarray, int | None]:
        """For each graph one of its rows, with a value if any has one; and a graph whose values differ."""
        rows = np.empty(len(self.ids), np.int64)
        rows[self.graph_index] = np.arange(len(values))
        rows[self.graph_index[is_present]] = np.flatnonzero(is_present)
        for block in iter_slices(len(values), values[:1].nbytes + 8):
            own, selected = values[block], values[rows[self.graph_index[block]]]
            is_different = (own != selected) & ((own == own) | (selected == selected))  # NaN equals NaN here.
            is_different = is_different.reshape(len(own), -1).any(1) & is_present[block]
            if is_different.any():
                return rows, int(self.graph_index[block][is_different.argmax()])
        return rows, None

    def try_group_labels(self, labels: np.ndarray, requested_level: str | None) -> np.ndarray | None:
        """Each graph's label, or None if the `labels` belong to nodes.

        Graphs without any label count as graph-level, since both kinds of model can predict on those.
        """
        if requested_level == "node":
            return None
        is_labelled = find_labelled_rows(labels)
        rows, mixed_graph = self._select_rows(labels, is_labelled)
        if mixed_graph is not None:
            if requested_level is None:
                return None
            raise PathGCNError(
                f"{self.origin}: the nodes of the graph {self.ids[mixed_graph].as_py()!r} have different labels. Give "
                "them one, or use --label-level node."
            )
        is_partly_labelled = (is_labelled[rows][self.graph_index] != is_labelled).any()
        if is_partly_labelled and requested_level is None:
            raise PathGCNError(
                f"{self.origin}: no graph has two different labels, but some of a labelled graph's nodes have none. "
                "Say what the labels belong to with --label-level graph or --label-level node."
            )
        return np.array(labels[rows])

    def group_roles(self, roles: np.ndarray, split_name: str) -> np.ndarray:
        rows, mixed_graph = self._select_rows(roles, roles != NONE)
        if mixed_graph is not None:
            raise PathGCNError(
                f"{self.origin}: the graph {self.ids[mixed_graph].as_py()!r} has one label, but its nodes have "
                f"different roles in the split {split_name!r}. Give them one role, or use --label-level node."
            )
        return np.asarray(roles[rows])

    def group_times(self, times: np.ndarray) -> np.ndarray:
        """Each graph's latest time, or NaN."""
        latest = np.full(len(self.ids), np.nan)
        np.fmax.at(latest, self.graph_index, times)
        return latest
