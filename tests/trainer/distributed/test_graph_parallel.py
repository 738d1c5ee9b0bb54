"""`--parallel graph` on several ranks against the whole graph on one."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from faults import read_metrics
from graph_parallel_cases import CASES, LAYERWISE_CASES
from support import (
    ROOT,
    TINY_MODEL,
    assert_same_weights,
    compute_layerwise_memory,
    count_checkpoint_steps,
    create_ring_graph,
    format_flags,
    start_training,
)

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.trainer import evaluate, predict, train
from pathgcn.trainer.run import Run

WHOLE_GRAPH = TINY_MODEL | {"batch_shards": 5, "dropout": 0.4}
LONG_WHOLE_GRAPH = WHOLE_GRAPH | {"epochs": 100, "patience": 0, "lr": 0.002}


def assert_same_losses(first, second, tolerance=2e-5):
    expected = [row["loss"] for row in read_metrics(first)]
    assert [row["loss"] for row in read_metrics(second)] == pytest.approx(expected, abs=tolerance)


@pytest.fixture(scope="module")
def stores(store, tmp_path_factory):
    """The second is directed and weighted, with sparse features, isolated nodes and no training rows in most parts."""
    directory, nodes = tmp_path_factory.mktemp("stores"), torch.arange(200)
    graph = create_ring_graph(200, train_mask=nodes < 30, val_mask=nodes >= 150, y=nodes % 3)
    graph.x = (torch.rand(200, 400) < 0.02).float()
    graph.edge_index = torch.randint(190, (2, 500))
    graph.edge_weight = torch.rand(500) + 0.1
    preprocess(graph, directory / "sparse", directed=True, walk_sets=3)
    (directory / "dense").symlink_to(store)
    return directory


@pytest.fixture(scope="module")
def single_rank_results(stores):
    return {
        name: train(stores / store_name, stores / "1" / name, device="cpu", **options)
        for name, (store_name, options) in CASES.items()
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rank_count", [2, 4])
def test_ranks_match_one_rank_for_each_block_and_paths_mode(stores, single_rank_results, rank_count, device):
    script, out = ROOT / "tests" / "graph_parallel_cases.py", stores / f"{rank_count}-{device}"
    command = [sys.executable, script, stores, out, device]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(rank_count))
    out.mkdir()
    processes = [
        subprocess.Popen(command, env=environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        for rank in range(rank_count)
    ]
    assert [process.wait(900) for process in processes] == [0] * rank_count
    for name in LAYERWISE_CASES:
        predict(out / name, out / "expected.parquet", device="cpu")
        expected, actual = (pq.read_table(out / f"{stem}.parquet")["probability_0"] for stem in ("expected", name))
        assert actual.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)
    for name, expected in single_rank_results.items():
        record = Run(out / name).read_record()
        assert (record.settings.parallel, record.settings.step_batches) == ("graph", 1)
        assert_same_losses(stores / "1" / name, out / name)
        assert_same_weights(stores / "1" / name, out / name)
        assert record.result["scores"]["valid"] == pytest.approx(expected["scores"]["valid"], abs=1e-4)


def test_stopped_and_killed_run_resumes(store, tmp_path):
    train(store, tmp_path / "one", **LONG_WHOLE_GRAPH)
    expected = train(store, tmp_path / "two", workers=2, **LONG_WHOLE_GRAPH)
    for name, signal_number in (("killed", signal.SIGKILL), ("stopped", signal.SIGTERM)):
        process = start_training(store, tmp_path / name, LONG_WHOLE_GRAPH | {"workers": 2})
        max(process.children(), key=lambda child: child.environ()["RANK"]).send_signal(signal_number)
        stderr = process.communicate(timeout=60)[1]
        assert process.returncode == (1 if name == "killed" else 128 + signal_number), stderr
        assert 0 < count_checkpoint_steps(tmp_path / name) < 100
    assert train(store, tmp_path / "killed", workers=2, **LONG_WHOLE_GRAPH)["digest"] == expected["digest"]
    train(store, tmp_path / "stopped", workers=3, **LONG_WHOLE_GRAPH)
    assert_same_losses(tmp_path / "one", tmp_path / "stopped", 1e-4)
    assert_same_weights(tmp_path / "one", tmp_path / "stopped", 5e-3)


def test_hosts_need_no_shared_scratch_and_agree_on_memory(store, tmp_path, sandboxes):
    """Each network namespace has a private file system at the same --scratch path, and its own --memory."""
    expected = train(store, tmp_path / "one", **WHOLE_GRAPH)
    scratch, memory = tmp_path / "scratch", compute_layerwise_memory(tmp_path / "one")
    scratch.mkdir()
    private_scratch = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', scratch]
    with sandboxes() as first, sandboxes(first) as second:
        first.run("ip", "link", "add", "eth", "type", "veth", "peer", "name", "eth", "netns", second.holder.pid)
        for rank, host in enumerate((first, second)):
            host.run("sh", "-c", f"ip address add 10.9.0.{rank + 1}/24 dev eth && ip link set eth up")

        def run_on_both(argv, memories):
            environment = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.9.0.1", "MASTER_PORT": "29500"}
            command = [*private_scratch, sys.executable, "-P", "-m", "pathgcn.cli", *argv, "--scratch", scratch]
            processes = [
                host.start(
                    *command,
                    *("--memory", memories[rank], "--json"),
                    env=environment | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "eth"},
                )
                for rank, host in enumerate((first, second))
            ]
            psutil.wait_procs(processes, 200)
            logs = [process.log.read_text() for process in processes]
            assert [process.returncode for process in processes] == [0, 0], logs
            return json.loads(logs[0][logs[0].index("{") :])

        run_on_both(["train", store, "--out", tmp_path / "two", *format_flags(WHOLE_GRAPH)], ["2GiB", "1GiB"])
        result = run_on_both(["evaluate", tmp_path / "two"], ["2GiB", memory])
    assert_same_losses(tmp_path / "one", tmp_path / "two")
    assert_same_weights(tmp_path / "one", tmp_path / "two")
    assert result["scores"]["test"] == pytest.approx(expected["scores"]["test"], abs=1e-4)
    assert result["test_rows"] == evaluate(tmp_path / "one")["test_rows"]


@pytest.mark.parametrize("options", [{"batch_shards": 2}, {"batch_nodes": 100}])
def test_refuses_batches_that_divide_the_graph(store, tmp_path, options):
    with pytest.raises(PathGCNError, match="trains on the whole graph"):
        train(store, tmp_path / "run", parallel="graph", **options)
    assert not (tmp_path / "run").exists()
