"""Sort the edges of a source into adjacency rows by an external bucket sort.

`scatter_piece` maps a piece of an edge file to arcs, grouped by ranges of their target. `plan_buckets` groups the
ranges into buckets. `sort_bucket` collects one bucket from every piece, sorts it and merges duplicate arcs.
"""

import itertools

import numpy as np
from numba import njit

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageOutput, StageWriter
from pathgcn.pipeline.graph.csr import group_by
from pathgcn.pipeline.sources.id_index import IdLookup
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_rows import EdgeBatch, read_edge_batches
from pathgcn.pipeline.sources.unknown_nodes import UnknownNodeError, count_unknown_ends, create_unknown_node_error

_RANGE_COUNT = 4096
_BUCKET_ARCS = 6_000_000


def _compute_range_size(node_count: int) -> int:
    return -(-node_count // _RANGE_COUNT)


def count_ranges(node_count: int) -> int:
    return -(-node_count // _compute_range_size(node_count))


def create_counted_error(pieces: list[EdgePiece], nodes: StageOutput) -> PathGCNError:
    """The error to report for an `UnknownNodeError`."""
    lookup = IdLookup.from_stages(nodes, nodes)
    return create_unknown_node_error(count_unknown_ends(pieces, lookup.find_positions), pieces)


def _require_same_graph(batch: EdgeBatch, is_between_graphs: np.ndarray) -> None:
    if is_between_graphs.any():
        row = int(is_between_graphs.argmax())
        raise PathGCNError(
            f"{batch.rows.format_location(row)}: the nodes {str(batch.source[row])!r} and {str(batch.target[row])!r} "
            "are in different graphs. Remove the edge, or leave out --graph-column."
        )


def scatter_piece(
    writer: StageWriter,
    piece: EdgePiece,
    nodes: StageOutput,
    id_index: StageOutput,
    directed: bool,
    drops_unknown_ends: bool,
) -> list[int]:
    """Returns the number of arcs in each range."""
    lookup = IdLookup.from_stages(nodes, id_index)
    arc_counts, written_count = np.zeros(_RANGE_COUNT, np.int64), 0
    for batch in read_edge_batches(piece):
        source, target = lookup.find_positions(batch.source), lookup.find_positions(batch.target)
        weights = batch.weights
        keep = (source >= 0) & (target >= 0)
        if not drops_unknown_ends and not keep.all():
            raise UnknownNodeError(f"{batch.rows.format_location(int(keep.argmin()))} names an id that is not a node.")
        if "graph" in nodes:
            _require_same_graph(batch, keep & (nodes["graph"][source] != nodes["graph"][target]))
        if len(piece.columns) == 1:  # It only lists nodes.
            continue
        if weights is not None:
            keep &= weights > 0
            weights = weights[keep]
        source, target = source[keep], target[keep]
        if not directed:  # A negative weight marks a reversed arc.
            source, target = np.concatenate([source, target]), np.concatenate([target, source])
            weights = None if weights is None else np.concatenate([weights, -weights])
        offsets, order = group_by(target // _compute_range_size(len(lookup.keys)), _RANGE_COUNT)
        writer.append("offsets", written_count + offsets[None])
        writer.append("source", source[order])
        writer.append("target", target[order])
        if weights is not None:
            writer.append("weights", weights[order])
        arc_counts += np.diff(offsets)
        written_count += len(order)
    return arc_counts.tolist()


def _count_range_arcs(pieces: list[StageOutput]) -> np.ndarray:
    return sum((np.array(piece.result) for piece in pieces), np.zeros(_RANGE_COUNT, np.int64))


def plan_buckets(pieces: list[StageOutput], node_count: int) -> list[tuple[int, int]]:
    """Intervals of ranges, each with few enough arcs for one task."""
    range_count = count_ranges(node_count)
    bucket_index = np.cumsum(_count_range_arcs(pieces)[:range_count]) // _BUCKET_ARCS
    bounds = [0, *(np.flatnonzero(np.diff(bucket_index)) + 1).tolist(), range_count]
    return list(itertools.pairwise(bounds))


def estimate_bucket_bytes(pieces: list[StageOutput], bounds: list[tuple[int, int]], node_count: int) -> int:
    """The memory of the largest `sort_bucket` task. A range is never split, so one with hubs exceeds `_BUCKET_ARCS`."""
    arc_counts, range_size = _count_range_arcs(pieces), _compute_range_size(node_count)
    bytes_per_arc = 48 if any("weights" in piece for piece in pieces) else 20
    return max(int(arc_counts[low:high].sum()) * bytes_per_arc + (high - low) * range_size * 20 for low, high in bounds)


@njit(nogil=True, cache=True)
def _merge_duplicates(target: np.ndarray, source: np.ndarray, weights: np.ndarray | None) -> int:
    """Compact sorted arcs in place. Duplicates add their weights; an arc and its reverse take the larger sum."""
    count, forward_sum, reverse_sum = 0, 0.0, 0.0
    for arc in range(len(source)):
        if count == 0 or target[arc] != target[count - 1] or source[arc] != source[count - 1]:
            target[count], source[count] = target[arc], source[arc]
            count += 1
            forward_sum, reverse_sum = 0.0, 0.0
        if weights is not None:
            forward_sum += max(weights[arc], 0)
            reverse_sum += max(-weights[arc], 0)
            weights[count - 1] = min(max(forward_sum, reverse_sum), 3e38)
    return count


def sort_bucket(writer: StageWriter, pieces: list[StageOutput], low: int, high: int, node_count: int) -> int:
    """Write the adjacency rows of the ranges `low:high`. Returns the number of arcs."""

    def collect_array(name: str, dtype: type) -> np.ndarray:
        chunks: list[np.ndarray] = [np.empty(0, dtype)]
        for piece in pieces:
            if name in piece:
                values, offsets = piece.map_uncached(name), piece.map_uncached("offsets")
                chunks += [values[start:stop].copy() for start, stop in offsets[:, [low, high]]]
        return np.concatenate(chunks)

    # Packing each arc as (target << 32) | source orders the arcs with one sort.
    arcs = collect_array("target", np.int32).astype(np.int64)
    arcs <<= 32
    arcs |= collect_array("source", np.int32)
    weights = None
    if any("weights" in piece for piece in pieces):
        weights = collect_array("weights", np.float32)
        order = np.lexsort((weights, arcs))
        arcs, weights = arcs[order], weights[order]
    else:
        arcs.sort()
    source, target = arcs.view(np.int32).reshape(-1, 2).T
    arc_count = _merge_duplicates(target, source, weights)
    range_size = _compute_range_size(node_count)
    row_bounds = np.arange(low * range_size, min(high * range_size, node_count) + 1, dtype=np.int64).astype(np.int32)
    writer.append("indptr", np.searchsorted(target[:arc_count], row_bounds))
    writer.append("indices", source[:arc_count])
    if weights is not None:
        writer.append("weights", weights[:arc_count])
    return int(arc_count)
