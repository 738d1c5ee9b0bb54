from dataclasses import replace

import pytest
import torch

from pathgcn.pipeline import PathGCNError, Store
from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.memory import MemoryPlan
from pathgcn.trainer.resolve import resolve_settings


@pytest.mark.parametrize(
    ("host_bytes", "batch_shards", "recompute"), [(2**33, 5, False), (570 << 20, 5, True), (530 << 20, 1, True)]
)
def test_batch_size_and_recomputation_depend_on_memory(store, host_bytes, batch_shards, recompute):
    store = Store.open(store)
    settings = resolve_settings(TrainSettings(layers=64, channels=64, walks=6), store, World(), host_bytes)
    assert settings.batch_shards == batch_shards
    assert MemoryPlan(store, settings, World(), host_bytes).choose_recompute(None) == recompute


def test_large_graph_has_the_same_batch_size_with_any_memory(store, monkeypatch):
    monkeypatch.setattr("pathgcn.trainer.memory.MAX_WHOLE_GRAPH_NODES", 1000)
    for host_bytes in (1 << 30, 1 << 40):
        settings = resolve_settings(TrainSettings(), Store.open(store), World(), host_bytes)
        assert (settings.batch_shards, settings.batch_nodes) == (5, 1500 // 40)


def test_gpu_memory_is_planned_apart_from_the_hosts(store):
    store, world = Store.open(store), World(device=torch.device("cuda"), gpu_bytes=80 << 30)
    given = TrainSettings(layers=64, channels=64, walks=6, precision="float32")
    settings = resolve_settings(given, store, world, 530 << 20)  # On the CPU, one shard fits.
    plan = MemoryPlan(store, settings, world, 530 << 20)
    assert (settings.batch_shards, plan.choose_recompute(None), plan.plan_inference().group_shards) == (5, False, 5)
    with pytest.raises(PathGCNError, match="on each GPU, and the smallest has 520MiB"):
        MemoryPlan(store, settings, replace(world, gpu_bytes=520 << 20), 1 << 40).choose_recompute(None)


def test_graph_too_large_for_one_rank_is_trained_whole_on_several(store):
    store, given = Store.open(store), TrainSettings(layers=64, channels=64, walks=6)
    one_rank, eight_ranks = (resolve_settings(given, store, World(size=size), 540 << 20) for size in (1, 8))
    assert one_rank.parallel == "data" and one_rank.batch_shards < 5
    assert (eight_ranks.parallel, eight_ranks.batch_shards, eight_ranks.step_batches) == ("graph", 5, 1)
