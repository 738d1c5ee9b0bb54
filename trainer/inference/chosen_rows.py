"""Find the nodes or graphs of `predict --ids` in a store, and embed them from as little of it as possible."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from pathgcn.nn import PathGCN
from pathgcn.pipeline.sources.id_list import read_id_list
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.prefetch import prefetch_map
from pathgcn.trainer.data.rows import concatenate_rows
from pathgcn.trainer.data.subgraph import Subgraph
from pathgcn.trainer.inference.engine import InferenceEngine
from pathgcn.trainer.inference.receptive_field import MAX_FIELD_SHARE, embed_requested_nodes, find_receptive_field
from pathgcn.trainer.tasks.heads import Head

type ShardRows = dict[int, np.ndarray]  # Sorted rows by shard, in ascending order of the shards.

_MAX_READER_THREADS = 4

log = logging.getLogger("pathgcn")


class ChosenRows(NamedTuple):
    by_shard: ShardRows  # An id that is listed twice has its row twice.
    list_order: np.ndarray  # For each listed id, its index in the concatenated `by_shard`.


def locate_ids(location: str, store: Store, head: Head) -> ChosenRows:
    """Scans the shards' ids until it has found all that the table at `location` lists."""
    is_qualified = not head.selects_graphs and "local_id" in store.shard("graph", 0).read_table().column_names
    id_list = read_id_list(location, store.schema, head.level, head.read_row_ids(store, 0).type, is_qualified)
    bounds = np.concatenate([[0], np.cumsum(head.get_row_counts(store))])
    distinct_ids = pc.unique(id_list.ids).drop_null()
    rows = np.full(len(distinct_ids) + 1, -1)  # The last is that of a null.
    # Each lookup hashes `distinct_ids` again, so it covers at least as many rows.
    step = max(len(distinct_ids) * store.shard_count // int(bounds[-1]), 1)

    def look_up_ids(first_shard: int) -> tuple[np.ndarray, np.ndarray]:
        shards = range(first_shard, min(first_shard + step, store.shard_count))
        ids = pa.chunked_array([chunk for shard in shards for chunk in head.read_row_ids(store, shard).chunks])
        matches = pc.index_in(ids, distinct_ids)
        return matches.drop_null().to_numpy(), bounds[first_shard] + np.flatnonzero(matches.is_valid())

    remaining_count = len(distinct_ids)
    for indices, found_rows in prefetch_map(look_up_ids, range(0, store.shard_count, step), _count_reader_threads()):
        rows[indices] = found_rows
        if not (remaining_count := remaining_count - len(indices)):
            break
    rows = rows[pc.index_in(id_list.ids, distinct_ids).fill_null(-1).to_numpy()]
    id_list.raise_if_unknown(rows < 0, head.level)
    order = np.argsort(rows, kind="stable")
    return ChosenRows(_split_by_shard(rows[order], bounds), np.argsort(order))


def _count_reader_threads() -> int:
    return min(torch.get_num_threads(), _MAX_READER_THREADS)


def _split_by_shard(sorted_rows: np.ndarray, bounds: np.ndarray) -> ShardRows:
    starts = np.searchsorted(sorted_rows, bounds)
    shards = np.flatnonzero(np.diff(starts)).tolist()
    return {shard: sorted_rows[starts[shard] : starts[shard + 1]] - bounds[shard] for shard in shards}


def _read_nodes[T](store: Store, read: Callable[[int, np.ndarray], T], nodes: np.ndarray) -> Iterator[T]:
    """`read(shard, rows)` for each shard that holds some of the sorted `nodes`."""
    return prefetch_map(lambda item: read(*item), _split_by_shard(nodes, store.bounds).items(), _count_reader_threads())


@torch.no_grad()
def embed_rows(engine: InferenceEngine, model: PathGCN, rows: ShardRows) -> Iterator[tuple[int, Tensor]]:
    """A collective. Yield (shard, the embeddings of its `rows`) for this rank's share of the shards."""
    loader, world, shards = engine.loader, engine.world, list(rows)
    row_counts = loader.head.get_row_counts(loader.store)
    if loader.head.selects_graphs:
        for shard in world.select_local(shards):
            yield shard, engine.embed_subgraph(model, Subgraph((shard,)), int(row_counts[shard]), rows[shard])
        return
    nodes = np.concatenate([loader.store.bounds[shard] + rows[shard] for shard in shards])
    field_embeddings = world.run_and_broadcast(lambda: _try_embed_field(engine, model, nodes))
    if field_embeddings is not None:
        parts = field_embeddings.to(world.device).split([len(rows[shard]) for shard in shards])
        yield from world.select_local(list(zip(shards, parts, strict=True)))
        return
    log.info("The receptive field is most of the graph or exceeds --memory, so the whole graph is computed.")
    masks = {shard: np.bincount(rows[shard], minlength=row_counts[shard]) > 0 for shard in shards}
    for shard, embeddings in engine.embed_shards(model, shards, masks.__getitem__):
        yield shard, embeddings[torch.from_numpy(np.unique(rows[shard], return_inverse=True)[1])]


def _try_embed_field(engine: InferenceEngine, model: PathGCN, nodes: np.ndarray) -> Tensor | None:
    """The embeddings of `nodes` on the host, or None if their receptive field is too large."""
    store, source, max_node_count = engine.loader.store, engine.loader.features, engine.plan.max_node_count
    field = find_receptive_field(
        model,
        nodes,
        functools.partial(_read_nodes, store, store.read_adjacency),
        min(max_node_count, MAX_FIELD_SHARE * store.node_count),
        max_node_count * store.arc_count / store.node_count,
    )
    if field is None:
        return None
    log.info("The receptive field has %s of %s nodes.", f"{len(field.nodes):,}", f"{store.node_count:,}")
    rows = concatenate_rows(list(_read_nodes(store, source.read_shard, field.nodes)))
    return embed_requested_nodes(model, field, source.convert_rows(rows)).cpu()
