"""Count the edges that name an id outside the nodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.id_index import compute_keys
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_ids import merge_sorted
from pathgcn.pipeline.sources.tabular.edge_rows import read_edge_batches

_MAX_COUNTED_IDS = 1_000_000  # Bounds the memory.


class UnknownNodeError(PathGCNError):
    """An edge names an id that is not a node. The message lacks the counts, which take a pass over all edges."""


class UnknownEnds(NamedTuple):
    total_edge_count: int
    edge_count: int
    id_count: int  # Counting stops beyond `_MAX_COUNTED_IDS`.
    first_location: str
    first_id: str

    def format_counts(self) -> str:
        ids = f"over {_MAX_COUNTED_IDS:,}" if self.id_count > _MAX_COUNTED_IDS else f"{self.id_count:,}"
        return f"{self.edge_count:,} of {self.total_edge_count:,} edges, {ids} distinct id{'s' * (ids != '1')}"


def count_unknown_ends(pieces: list[EdgePiece], find_positions: Callable[[pa.Array], np.ndarray]) -> UnknownEnds:
    total_edge_count = edge_count = 0
    keys, first_location, first_id = np.empty(0, np.int64), "", ""
    for piece in pieces:
        for batch in read_edge_batches(piece):
            is_unknown = [find_positions(ids) < 0 for ids in (batch.source, batch.target)]
            has_unknown_end = is_unknown[0] | is_unknown[1]
            if len(piece.columns) > 1:
                total_edge_count += len(has_unknown_end)
                edge_count += int(has_unknown_end.sum())
            if not has_unknown_end.any():
                continue
            if not first_location:
                row = int(has_unknown_end.argmax())
                first_location = batch.rows.format_location(row)
                first_id = str((batch.source if is_unknown[0][row] else batch.target)[row].as_py())
            for ids, mask in zip((batch.source, batch.target), is_unknown, strict=True):
                if len(keys) <= _MAX_COUNTED_IDS and mask.any():
                    keys = merge_sorted(keys, compute_keys(ids.filter(mask))[0])
    return UnknownEnds(total_edge_count, edge_count, len(keys), first_location, first_id)


def create_unknown_node_error(ends: UnknownEnds, pieces: list[EdgePiece]) -> PathGCNError:
    is_qualified = any(piece.graph_column is not None for piece in pieces)
    graph_rule = " Both ends of an edge must be nodes of the edge's own graph." if is_qualified else ""
    return PathGCNError(
        f"{ends.first_location}: the id {ends.first_id!r} is not among the nodes (in all: {ends.format_counts()})."
        f"{graph_rule} Give each id a row in the node table or --features, or pass --unknown-nodes add to add them "
        "without features or --unknown-nodes drop to leave out their edges."
    )
