"""A whole graph's adjacency as the arrays of one stage on the scratch disk."""

from pathgcn.pipeline.common.scratch import StageOutput, StageWriter
from pathgcn.pipeline.graph.csr import Adjacency
from pathgcn.pipeline.graph.walks import compute_cumulative_weights
from pathgcn.pipeline.store.shard import Shard, to_numpy


def map_adjacency(output: StageOutput) -> Adjacency:
    return Adjacency(output["indptr"], output["indices"], output.get("weights"))


def _append_rows(writer: StageWriter, rows: Adjacency) -> None:
    writer.append_offsets("indptr", rows.indptr)
    writer.append("indices", rows.indices)
    if rows.weights is not None:
        writer.append("weights", rows.weights)


def concatenate_buckets(writer: StageWriter, buckets: list[StageOutput]) -> None:
    """Concatenate the outputs of `edge_sort.sort_bucket`."""
    for bucket in buckets:
        weights = bucket.map_uncached("weights") if "weights" in bucket else None
        _append_rows(writer, Adjacency(bucket.map_uncached("indptr"), bucket.map_uncached("indices"), weights))


def concatenate_shards(writer: StageWriter, shards: list[Shard]) -> None:
    """Concatenate the shards of a `graph` part, with each node's position and the sampler's cumulative weights."""
    for shard in shards:
        rows = shard.read_adjacency()
        _append_rows(writer, rows)
        writer.append("positions", to_numpy(shard.read_table()["position"]))
        if rows.weights is not None:
            writer.append("cumulative", compute_cumulative_weights(rows.indptr, rows.weights))
