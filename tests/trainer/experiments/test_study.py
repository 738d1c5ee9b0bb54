"""The resources of a study's trials."""

from types import SimpleNamespace

import pytest
import torch
from pool_tasks import report_visible_gpus

from pathgcn.pipeline import PathGCNError
from pathgcn.trainer.config import StudyCompute
from pathgcn.trainer.experiments.study import _create_ray_executor, open_study

GIB = 2**30


@pytest.mark.parametrize(("workers", "expected"), [(None, ["5", "7"]), (3, ["5", "5", "7"])])
def test_local_trials_are_spread_over_visible_gpus(tmp_path, monkeypatch, workers, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with open_study(tmp_path / "study", StudyCompute(workers=workers, memory="6GiB")) as study:
        arguments = [(tmp_path, len(expected))] * len(expected)
        assert sorted(study.executor.map("test", report_visible_gpus, arguments)) == expected
        assert study.trial_compute.device == "cuda"
        assert study.trial_compute.memory_bytes == 6 * GIB // len(expected)


def describe_cluster(*hosts):
    return SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": resources} for resources in hosts])


@pytest.mark.parametrize(
    ("options", "expected_gpus", "expected_bytes"),
    [
        ({}, 1, 18 * GIB),
        ({"memory": "8GiB"}, 1, 4 * GIB),
        ({"device": "cpu"}, 0, 9 * GIB // 8),
        ({"device": "cpu", "workers": 1}, 0, 9 * GIB),
    ],
)
def test_ray_trials_share_the_memory_of_a_host(options, expected_gpus, expected_bytes):
    ray = describe_cluster({"memory": GIB}, {"CPU": 8, "memory": 10 * GIB}, {"CPU": 8, "GPU": 2, "memory": 40 * GIB})
    executor = _create_ray_executor(ray, StudyCompute(**options))
    assert (executor.gpus, executor.host_bytes // executor.threads) == (expected_gpus, expected_bytes)


def test_rejects_cuda_on_a_cluster_without_gpus():
    with pytest.raises(PathGCNError, match="the Ray cluster has none"):
        _create_ray_executor(describe_cluster({"CPU": 8, "memory": GIB}), StudyCompute(device="cuda"))
