"""The step of static shapes: on the CPU against the ordinary step, and replayed where there is a GPU."""

import math
import os
import subprocess
import sys

import pytest
import torch
from generated_graphs import generate_labelled_graphs
from support import SMALL, TINY_MODEL, assert_same_weights, create_ring_graph, load_last_weights

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.pipeline.common.errors import DivergedError, Interrupted
from pathgcn.trainer import evaluate, train
from pathgcn.trainer.memory import MemoryPlan
from pathgcn.trainer.run import Run
from pathgcn.trainer.static_step import StaticStepExecutor

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CASES = {
    "whole graph": ("nodes", {"batch_shards": 5, "block": "initial", "consistency": 1.0, "node_dropout": 0.2}),
    "shards": ("nodes", {"paths": "fresh", "block": "bare", "consistency": 20.0, "step_batches": 2}),
    "ranges": ("nodes", {"batch_nodes": 250, "recompute": True}),
    "graphs": ("graphs", {"batch_graphs": 20}),
    "exact graphs": ("graphs", {"batch_graphs": 20, "paths": "exact", "readout": "max", "input_dropout": 0.2}),
    "regression": ("regression", {"paths": "exact"}),
    "multilabel": ("multilabel", {}),
    "weighted classes": ("nodes", {"class_weight": 1.0}),
    "weighted labels": ("multilabel", {"class_weight": 0.5}),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    directory, targets = tmp_path_factory.mktemp("stores"), torch.arange(600.0)[:, None]
    sources = {
        "nodes": SMALL,
        "graphs": generate_labelled_graphs(120, 12, 10),
        "regression": create_ring_graph(600, y=targets.sqrt()),
        "multilabel": create_ring_graph(600, y=(targets < torch.tensor([200, 400])).long()),
    }
    for name, source in sources.items():
        preprocess(source, directory / name, shard_nodes=300 if name == "nodes" else 200, walks=6, walk_sets=2)
    return directory


def train_case(stores, out, case, device, **options):
    store, case_options = CASES[case]
    return train(stores / store, out, **TINY_MODEL | {"device": device, "workers": 1} | case_options | options)


def set_replay_bytes(monkeypatch, size):
    monkeypatch.setattr(MemoryPlan, "get_replay_bytes", lambda *_: size)


def intercept_steps(monkeypatch, before_step):
    """Call `before_step(executor, step)` before each batch's gradients are computed."""
    accumulate_gradients = StaticStepExecutor.accumulate_gradients

    def intercepted(executor, batch, step, *arguments, **options):
        before_step(executor, step)
        accumulate_gradients(executor, batch, step, *arguments, **options)

    monkeypatch.setattr(StaticStepExecutor, "accumulate_gradients", intercepted)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_static_step_gives_the_ordinary_steps_weights(stores, tmp_path, monkeypatch, case, device):
    expected = train_case(stores, tmp_path / "ordinary", case, "cpu")
    steps = []
    set_replay_bytes(monkeypatch, 1 << 30)
    intercept_steps(monkeypatch, lambda _, step: steps.append(step))
    result = train_case(stores, tmp_path / "static", case, device)
    assert len(steps) >= 4
    assert_same_weights(tmp_path / "static", tmp_path / "ordinary")
    assert result["scores"]["test"]["loss"] == pytest.approx(expected["scores"]["test"]["loss"], rel=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_non_finite_step_and_later_steps_change_nothing(stores, tmp_path, monkeypatch, device):
    set_replay_bytes(monkeypatch, 1 << 30)
    expected = train_case(stores, tmp_path / "expected", "ranges", device)
    last_finite_weights = {}

    def corrupt_gradient(executor, step):
        if step == 10:
            last_finite_weights.update(
                {name: value.cpu().clone() for name, value in executor.model.state_dict().items()}
            )
            executor.model.s.grad.fill_(math.inf)

    with monkeypatch.context() as patch, pytest.raises(DivergedError, match="not finite in epoch 2"):
        intercept_steps(patch, corrupt_gradient)
        train_case(stores, tmp_path / "run", "ranges", device)
    assert Run(tmp_path / "run").load_latest_checkpoint().progress.steps == 10
    torch.testing.assert_close(load_last_weights(tmp_path / "run"), last_finite_weights, atol=0, rtol=0)
    assert train_case(stores, tmp_path / "run", "ranges", device)["digest"] == expected["digest"]


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_replayed_eager_and_resumed_runs_have_one_digest(stores, tmp_path, monkeypatch, case):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(id(graph)) or replay(graph))
    replayed = train_case(stores, tmp_path / "replayed", case, "cuda", epochs=8)
    assert len(set(replays)) >= 2  # The gradients and the update.

    def interrupt(_, step):
        if step == 5:
            raise Interrupted(15)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        intercept_steps(patch, interrupt)
        train_case(stores, tmp_path / "resumed", case, "cuda", epochs=8)
    resumed = train_case(stores, tmp_path / "resumed", case, "cuda", epochs=8)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    replays.clear()
    eager = train_case(stores, tmp_path / "eager", case, "cuda", epochs=8)
    assert not replays and replayed["digest"] == resumed["digest"] == eager["digest"]
    assert evaluate(tmp_path / "replayed", device="cpu")["test"] == pytest.approx(replayed["test"], abs=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_step_does_not_synchronise(stores, tmp_path, monkeypatch, case):
    """After two epochs the data is resident. Only a capture and the end of an epoch wait for the GPU."""
    from pathgcn.trainer.loop import Trainer

    run_step, checked_steps = Trainer._run_step, []

    def run_checked_step(trainer, *arguments):
        if trainer.progress.epoch >= 2:
            torch.cuda.set_sync_debug_mode("error")
            checked_steps.append(trainer.progress.epoch)
        try:
            run_step(trainer, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(Trainer, "_run_step", run_checked_step)
    train_case(stores, tmp_path, case, "cuda")
    assert checked_steps


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["shards", "ranges", "graphs"])
def test_streamed_data_gives_the_resident_datas_digest(stores, tmp_path, monkeypatch, case):
    resident = train_case(stores, tmp_path / "resident", case, "cuda")
    monkeypatch.setattr("pathgcn.trainer.memory._GPU_CACHE_FRACTION", 0)
    monkeypatch.setattr("pathgcn.trainer.data.tensors._MIN_OVERLAPPED_BYTES", 0)
    assert train_case(stores, tmp_path / "streamed", case, "cuda")["digest"] == resident["digest"]


@pytest.mark.gpu
def test_out_of_gpu_memory_names_the_remedy(stores, tmp_path, monkeypatch):
    intercept_steps(monkeypatch, lambda *_: torch.empty(1 << 42, device="cuda"))
    with pytest.raises(PathGCNError, match=r"ran out of memory.*--batch-nodes"):
        train_case(stores, tmp_path, "ranges", "cuda")


RANK_PROGRAM = """
import ast, os, sys
import torch.distributed as dist
from pathgcn.trainer import train
from pathgcn.trainer.memory import MemoryPlan

MemoryPlan.get_replay_bytes = lambda *_: 1 << 30
dist.init_process_group("gloo", f"file://{sys.argv[2]}.rendezvous", world_size=2, rank=int(os.environ["RANK"]))
train(sys.argv[1], sys.argv[2], **ast.literal_eval(sys.argv[3]))
"""


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_give_one_ranks_weights(stores, tmp_path, device):
    """The ranks use Gloo, which lets them share a GPU. An epoch has three batches, so one rank sometimes has none."""
    options = TINY_MODEL | {"step_batches": 2, "device": device}
    argv = [sys.executable, "-P", "-c", RANK_PROGRAM, stores / "nodes", tmp_path / "two", repr(options)]
    environment = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen(argv, env=environment | {"RANK": rank}) for rank in "01"]
    try:
        train(stores / "nodes", tmp_path / "one", **options | {"device": "cpu"})
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_same_weights(tmp_path / "two", tmp_path / "one")
