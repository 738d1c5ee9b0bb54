import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pathgcn.nn import path_conv
from pathgcn.pipeline import Store
from pathgcn.pipeline.store.reader import TRAIN
from pathgcn.trainer.data.cache import CacheLimits, ShardCache
from pathgcn.trainer.data.loader import Loader
from pathgcn.trainer.data.schedule import Schedule
from pathgcn.trainer.data.subgraph import NodeRange, Subgraph
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.run import Run


def test_epoch_visits_each_shard_once_in_new_order(store, run):
    schedule = Schedule(Store.open(store), Run(run).read_record().settings)
    orders = [tuple(spec.shards for step in schedule.list_steps(epoch) for spec in step) for epoch in range(4)]
    assert all(sorted(sum(order, ())) == [0, 1, 2, 3, 4] for order in orders)
    assert len(set(orders)) == 4


def test_batch_reads_only_its_shards(store, run, monkeypatch):
    store, record, read_shards = Store.open(store), Run(run).read_record(), set()
    open_shard = store.shard

    def record_shard(part, index):
        read_shards.add(index)
        return open_shard(part, index)

    monkeypatch.setattr(store, "shard", record_shard)
    loader = Loader(store, record.encoding, record.settings, CacheLimits(20_000))
    loader.prepare_landmarks(World())
    for (spec,) in Schedule(store, record.settings).list_steps(0):
        read_shards.clear()
        batch = loader.load_batch(spec)
        assert read_shards == set(spec.shards)
        assert batch.row_count == store.shard_sizes[list(spec.shards)].sum()
        assert 0 < len(batch.inputs.features.dense) - batch.row_count <= 1500 * 2 / 5 / 4


@pytest.mark.parametrize("reader_count", [1, 3])
def test_cache_stays_within_capacity(reader_count):
    cache, read_shards = ShardCache(CacheLimits(2500, reader_count=reader_count)), []

    def read_shard(shard):
        read_shards.append(shard)
        return np.full(600, shard, np.int8), np.zeros(400, np.int8)

    for _ in range(2):
        values = cache.load_shards("arrays", (0, 1, 2, 3), read_shard, is_cacheable=True)
        assert [first[0] for first, _ in values] == [0, 1, 2, 3]
    assert sorted(read_shards) == [0, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("batch_shards", [1, 2, 5])
def test_batches_of_ranges_cover_each_node_once_and_read_each_shard_once(store, run, batch_shards, monkeypatch):
    store, record, read_shards = Store.open(store), Run(run).read_record(), []
    settings = replace(record.settings, batch_shards=batch_shards, batch_nodes=100)
    loader, read_walks = Loader(store, record.encoding, settings, CacheLimits(0)), store.read_walks
    loader.prepare_landmarks(World())
    monkeypatch.setattr(store, "read_walks", lambda shard, *rest: read_shards.append(shard) or read_walks(shard, *rest))
    visit_counts, labelled_count = np.zeros(store.node_count), 0
    for (spec,) in Schedule(store, settings).list_steps(0):
        batch = loader.load_batch(spec)
        assert 60 < batch.row_count < 120 and len(batch.rows) == spec.labelled_count
        labelled_count += spec.labelled_count
        for shard, start, stop in spec.ranges:
            visit_counts[store.bounds[shard] + start : store.bounds[shard] + stop] += 1
    assert (visit_counts == 1).all() and sorted(read_shards) == [0, 1, 2, 3, 4]
    assert labelled_count == store.get_labelled_counts(settings.split, TRAIN).sum()


@pytest.mark.parametrize("paths", ["exact", "stored"])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("shards", "ranges"),
    [
        ((0,), None),
        ((4,), None),
        ((0, 2, 4), None),
        ((0, 1, 2, 3, 4), (NodeRange(0, 7, 90), NodeRange(0, 90, 91), NodeRange(3, 0, 200))),
    ],
)
def test_steps_that_leave_batch_go_to_landmarks(store, run, shards, ranges, is_padded, paths):
    """The batch gives the whole graph's result, with each outside node's features replaced by its landmark's."""
    store, record, kernel = Store.open(store), Run(run).read_record(), torch.tensor([0.5, 1.0])
    loader = Loader(store, record.encoding, replace(record.settings, walk_length=2), CacheLimits(0))
    loader.prepare_landmarks(World())

    def load_inputs(subgraph):
        inputs = loader.load_inputs(subgraph, loader.select_rows(subgraph, np.arange(0), 0), paths, [1])
        return inputs.features.dense, inputs.propagators[0]

    subgraph, is_inside = Subgraph(shards, ranges, is_padded=is_padded), np.zeros(store.node_count, bool)
    for shard, start, stop in subgraph.list_ranges(store):
        is_inside[store.bounds[shard] + start : store.bounds[shard] + stop] = True
    (x, whole_propagator), (batch_x, propagator) = load_inputs(Subgraph(tuple(range(5)))), load_inputs(subgraph)
    averaged = torch.cat([group.mean(0).expand_as(group) for group in x.split(16)])
    averaged[is_inside] = x[is_inside]
    actual, expected = path_conv(batch_x, kernel, propagator), path_conv(averaged, kernel, whole_propagator)
    torch.testing.assert_close(actual[: is_inside.sum()], expected[is_inside])
