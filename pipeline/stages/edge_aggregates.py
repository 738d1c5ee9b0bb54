"""Aggregate the columns of each node's incoming and outgoing edges, out of core.

`scatter_values` writes the values of a piece of an edge table once for each end, grouped by the end's shard.
`compute_aggregates` reads one shard's values a column and a chunk at a time, so its memory follows the shard's nodes
and not their edges. A node's `slot` is twice its row in the shard for incoming edges, and one more for outgoing edges.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.scratch import StageOutput, StageWriter
from pathgcn.pipeline.graph.csr import gather_rows, group_by
from pathgcn.pipeline.sources.edge_columns import STATISTICS, EdgeColumn
from pathgcn.pipeline.sources.id_index import IdLookup
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_values import read_edge_values
from pathgcn.pipeline.store.shard import Shard, to_numpy

_CHUNK_VALUES = 1 << 20
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class ShardValues(NamedTuple):
    """Where a task finds the values of one shard's edges."""

    columns: list[EdgeColumn]
    pieces: list[StageOutput]  # From `scatter_values`.
    shard: int
    node_count: int


def write_node_numbers(writer: StageWriter, shards: list[Shard], node_count: int) -> None:
    """The number in the store of each position in the id index. A published graph has no partition stage to ask."""
    numbers, low = np.empty(node_count, np.int32), 0
    for shard in shards:
        positions = to_numpy(shard.read_table()["position"])
        numbers[positions] = np.arange(low, low + len(positions))
        low += len(positions)
    writer.append("numbers", numbers)


def scatter_values(
    writer: StageWriter,
    piece: EdgePiece,
    columns: list[EdgeColumn],
    nodes: StageOutput,
    id_index: StageOutput,
    numbering: StageOutput,
    shard_bounds: np.ndarray,
) -> None:
    """Skips the edges that the graph lacks: those of weight 0, and those with an end outside `id_index`."""
    lookup, written_count = IdLookup.from_stages(nodes, id_index), 0
    for batch, values in read_edge_values(piece, columns):
        source, target = lookup.find_positions(batch.source), lookup.find_positions(batch.target)
        is_kept = (source >= 0) & (target >= 0)
        if batch.weights is not None:
            is_kept &= batch.weights > 0
        edges = np.flatnonzero(is_kept)
        ends = numbering["numbers"][np.stack([target[edges], source[edges]], 1).ravel()]
        shards = np.searchsorted(shard_bounds, ends, "right") - 1
        offsets, order = group_by(shards, len(shard_bounds) - 1)
        writer.append("offsets", written_count + offsets[None])
        writer.append("slots", (2 * (ends - shard_bounds[shards])[order] + order % 2).astype(np.uint32))
        edges = edges[order // 2]
        for index, column_values in enumerate(values):
            writer.append(f"values-{index}", column_values[edges])
        written_count += len(order)


def _read_chunks(source: ShardValues, *names: str) -> Iterator[list[np.ndarray]]:
    """The shard's entries of the arrays `names`, about `_CHUNK_VALUES` at a time."""
    for piece in source.pieces:
        if "offsets" not in piece:
            continue
        spans = np.array(piece.map_uncached("offsets")[:, source.shard : source.shard + 2])
        arrays = [piece.map_uncached(name) for name in names]
        if len(spans) == 1:
            yield [array[spans[0, 0] : spans[0, 1]] for array in arrays]
            continue
        chunk_index = np.cumsum(spans[:, 1] - spans[:, 0]) // _CHUNK_VALUES
        for batches in np.split(np.arange(len(spans)), np.flatnonzero(np.diff(chunk_index)) + 1):
            yield [gather_rows(spans.ravel(), array, 2 * batches)[1] for array in arrays]


def _compute_statistics(source: ShardValues, index: int, edge_counts: np.ndarray) -> dict[str, np.ndarray]:
    """The statistics of a column of numbers or dates for each slot. Most are NaN for a slot without a value."""

    def read_present_values() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for slots, values in _read_chunks(source, "slots", f"values-{index}"):
            is_present = ~np.isnan(values)
            yield slots[is_present].astype(np.intp), values[is_present].astype(np.float64)

    size = len(edge_counts)
    counts, sums, square_sums = np.zeros((3, size))
    minima, maxima = np.full(size, np.inf), np.full(size, -np.inf)
    for slots, values in read_present_values():
        counts += np.bincount(slots, minlength=size)
        sums += np.bincount(slots, values, size)
        np.minimum.at(minima, slots, values)
        np.maximum.at(maxima, slots, values)
    missing = (edge_counts - counts) / np.maximum(edge_counts, 1)
    for array in (minima, maxima, counts):
        array[counts == 0] = np.nan
    if source.columns[index].kind == "date":
        return {"first": minima, "last": maxima, "span": maxima - minima, "missing": missing}
    means = sums / counts
    for slots, values in read_present_values():  # A second pass, since the sum of squares cancels at large means.
        square_sums += np.bincount(slots, np.square(values - means[slots]), size)
    std = np.sqrt(square_sums / counts)
    return {"sum": sums, "mean": means, "min": minima, "max": maxima, "std": std, "missing": missing}


def _compute_shares(source: ShardValues, index: int, edge_counts: np.ndarray) -> sp.csr_array:
    """For each slot, the share of its edges that have each category."""
    shape = len(edge_counts), len(source.columns[index].categories)
    shares = sp.csr_array(shape, dtype=np.float64)
    for slots, codes in _read_chunks(source, "slots", f"values-{index}"):
        is_present = codes >= 0
        shares += sp.csr_array((np.ones(is_present.sum()), (slots[is_present], codes[is_present])), shape=shape)
    shares.data /= np.repeat(edge_counts, np.diff(shares.indptr))
    return shares.astype(np.float32)


def _compute_dense_shares(source: ShardValues, index: int, edge_counts: np.ndarray) -> np.ndarray:
    width = len(source.columns[index].categories)
    counts = np.zeros(len(edge_counts) * width)
    for slots, codes in _read_chunks(source, "slots", f"values-{index}"):
        is_present = codes >= 0
        np.add.at(counts, slots[is_present].astype(np.intp) * width + codes[is_present], 1.0)
    shares = counts.reshape(-1, width)
    shares /= np.maximum(edge_counts, 1)[:, None]
    return shares.astype(np.float32)


def compute_aggregates(source: ShardValues) -> tuple[list[np.ndarray], list[sp.csr_array]]:
    """The dense and the sparse blocks of features that `edge_columns.list_aggregate_columns` names."""
    edge_counts = np.zeros(2 * source.node_count)
    for (slots,) in _read_chunks(source, "slots"):
        edge_counts += np.bincount(slots, minlength=len(edge_counts))
    dense_blocks, sparse_blocks = [edge_counts.astype(np.float32)], []
    for index, column in enumerate(source.columns):
        if column.kind != "category":
            statistics = _compute_statistics(source, index, edge_counts)
            block = np.stack([statistics[name] for name in STATISTICS[column.kind]], 1)
            dense_blocks.append(block.clip(-_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32))
        elif column.is_sparse:
            shares = _compute_shares(source, index, edge_counts)
            sparse_blocks += [shares[0::2], shares[1::2]]
        else:
            dense_blocks.append(_compute_dense_shares(source, index, edge_counts))
    return [block.reshape(source.node_count, -1) for block in dense_blocks], sparse_blocks
