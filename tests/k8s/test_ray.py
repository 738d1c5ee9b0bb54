"""A private Ray instance, and `submit ray` against a cluster with two worker nodes."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest
from ray_cluster import JOBS_ADDRESS, start_two_node_cluster
from support import SMALL, TINY_MODEL, assert_same_weights, count_checkpoint_steps, format_flags, wait_until

from pathgcn.k8s.command import Command
from pathgcn.k8s.kuberay import WAIT_FOR_JOB_SCRIPT
from pathgcn.k8s.ray_environment import create_runtime_env, format_entrypoint
from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.common.ray_cluster import create_private_environment
from pathgcn.trainer import train
from pathgcn.trainer.run import Run

pytestmark = pytest.mark.xdist_group("ray")
STORE_FLAGS = ["--shard-nodes", 300, "--walks", 6, "--walk-sets", 2, "--json"]
LOOPBACK_ADDRESSES = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
SHELL_METACHARACTERS = """a b 'c' "d" $HOME $(id) $$; e"""
RESOURCES_SCRIPT = """
import json, os, sys
from pathgcn.pipeline.common.executors import open_executor
from pathgcn.pipeline.common.options import Resources
from pathgcn.trainer.config import TrainCompute, TrainSettings
from pathgcn.trainer.distributed.launch import launch_job
from pathgcn.trainer.jobs import TrainJob

def get_memory_request():
    import ray
    return ray.get_runtime_context().get_assigned_resources()["memory"] / 2**20

def get_interfaces(*_):
    return {name: os.environ[f"{name}_SOCKET_IFNAME"] for name in ("GLOO", "NCCL")}

with open_executor(Resources(ray="local", memory="1GiB")) as executor:
    requests = [executor.map("test", get_memory_request, [()] * task_count) for task_count in (1, 3)]
    executor.single_task_bytes = 2**50  # No host has this much.
    executor.run_task("test", get_memory_request)
    job = TrainJob(compute=TrainCompute(ray="auto"), store=sys.argv[1], out=sys.argv[2], given=TrainSettings())
    print("\\nresult", json.dumps([requests, launch_job(job, get_interfaces)]))
"""


def test_private_ray_environment(tmp_path):
    environment = create_private_environment(tmp_path)
    expected = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
    }
    assert expected.items() <= environment.items()
    assert (tmp_path / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert environment["RAY_AUTH_TOKEN"] != create_private_environment(tmp_path)["RAY_AUTH_TOKEN"]


def test_private_ray_matches_local_digest_and_listens_on_loopback(sandbox, store, tmp_path):
    process = sandbox.start("pathgcn", "preprocess", SMALL, "--out", tmp_path / "store", "--ray", "local", *STORE_FLAGS)
    addresses, homes = set(), set()

    def poll_process():
        addresses.update(address for address, _ in sandbox.listening())
        with contextlib.suppress(psutil.Error, KeyError):  # A process may be starting or exiting.
            homes.update(child.environ()["HOME"] for child in process.children() if child.name() == "gcs_server")
        return process.poll() is not None

    wait_until(poll_process, 300)
    assert process.returncode == 0, process.log.read_text()
    assert Store.open(tmp_path / "store").digest == Store.open(store).digest
    assert addresses and addresses <= LOOPBACK_ADDRESSES
    (home,) = homes
    assert os.path.basename(home).startswith("pathgcn-ray-")  # pathgcn's own, not the sandbox's.


def test_tasks_request_memory_and_ranks_select_the_interface(sandbox, store, tmp_path):
    output = sandbox.run(sys.executable, "-P", "-c", RESOURCES_SCRIPT, store, tmp_path).stdout
    requests, interfaces = json.loads(output.partition("\nresult")[2].splitlines()[0])
    assert requests == [[1024], [512] * 3]
    assert interfaces == {"GLOO": "lo", "NCCL": "=lo"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"store": "/store", "out": "/run"}, []),
        ({"store": "/store", "out": "s3://bucket/run"}, ["s3fs>=2025.3"]),
        ({"store": "gs://bucket/store", "out": "/run"}, ["gcsfs"]),
        ({"run": "/run", "store": None}, ["s3fs>=2025.3"]),
    ],
)
def test_install_includes_storage_packages(options, expected):
    with create_runtime_env(Command(("train",), options), install_dependencies=True) as runtime_env:
        assert [line for line in runtime_env["pip"] if line.startswith(("s3fs", "gcsfs"))] == expected


def test_relative_data_directory_is_resolved_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert format_entrypoint(Command(("reproduce",), {"data": "data", "out": "/out"})).startswith(f"cd {tmp_path} ")


@pytest.fixture(scope="module")
def cluster(sandboxes, tmp_path_factory):
    with sandboxes() as sandbox, start_two_node_cluster(sandbox, tmp_path_factory.mktemp("unshared")) as cluster:
        yield cluster


def submit_job(cluster, *argv, **options):
    return cluster.sandbox.cli("submit", "ray", "--address", JOBS_ADDRESS, *argv, **options)


def test_jobs_survive_node_failure(cluster, tmp_path):
    source, store_options = "synthetic:nodes=3000,features=8", {"shard_nodes": 300, "walks": 4, "walk_sets": 8}
    store = tmp_path / SHELL_METACHARACTERS
    argv = ["pathgcn", "preprocess", source, "--out", store, *format_flags(store_options)]
    cluster.run_job_with_node_failure(argv, lambda: any(store.glob("graph-*")))
    assert Store.open(store).digest == preprocess(source, tmp_path / "local", **store_options)["digest"]

    run, options = tmp_path / "run", TINY_MODEL | {"epochs": 60, "patience": 0}
    argv = ["train", store, "--out", run, *format_flags(options), "--workers", 2, "--checkpoint-seconds", 0.2]
    assert "Resuming after step" in cluster.run_job_with_node_failure(argv, Run(run).list_checkpoints)
    train(store, tmp_path / "local-run", step_batches=2, **options)
    assert_same_weights(run, tmp_path / "local-run", 2e-3)


def start_pre_stop_hook(node, directory):
    """Run a RayJob pod's preStop hook on a view of /proc that has only the processes of `node`, as in a pod."""
    view = directory / f"proc-{node.pid}"
    view.mkdir()
    for child in node.children(recursive=True):
        (view / str(child.pid)).symlink_to(f"/proc/{child.pid}")
    return subprocess.Popen(["sh", "-c", WAIT_FOR_JOB_SCRIPT.replace("/proc", str(view))])


def test_detach_status_logs_and_stop(cluster, store, tmp_path):
    def run_subcommand(name, *flags):
        argv = ["submit", name, "detached", "--address", JOBS_ADDRESS, *flags]
        return cluster.sandbox.cli(*argv, env={"RAY_ADDRESS": "http://127.0.0.1:1"})

    options = TINY_MODEL | {"epochs": 10**6, "patience": 0, "checkpoint_seconds": 9999}
    argv = ["train", store, "--out", "run", *format_flags(options)]
    assert submit_job(cluster, "--detach", "--name", "detached", "--", *argv, cwd=tmp_path).strip() == "detached"
    wait_until(lambda: "train: " in run_subcommand("logs"), 300, 5)  # The progress bar.
    assert not Run(tmp_path / "run").list_checkpoints()
    hooks = [start_pre_stop_hook(node, tmp_path) for node in cluster.sandbox.started if node.poll() is None]
    assert run_subcommand("status", "--json")["status"] == "running"
    assert sum(hook.poll() is None for hook in hooks) == 2  # The head, and the node of the only rank.
    run_subcommand("stop")
    assert [hook.wait(120) for hook in hooks] == [0] * len(hooks)
    assert count_checkpoint_steps(tmp_path / "run") > 0
    wait_until(lambda: run_subcommand("status", "--json")["status"] == "stopped", 120, 2)


def test_submitted_study_runs_on_the_worker_nodes(cluster, store, tmp_path):
    options = {"trials": 1, "repeats": 2, "epochs": 2, "channels": 8, "layers": 2}
    argv = ["tune", store, "--out", tmp_path / "study", *format_flags(options)]
    job = cluster.sandbox.start("pathgcn", "submit", "ray", "--address", JOBS_ADDRESS, "--", *argv)
    nodes_with_trials = set()

    def poll_job():
        for node in cluster.nodes:
            with contextlib.suppress(psutil.Error):  # A process may be exiting.
                if any("_run_trial" in "".join(child.cmdline()) for child in node.children(recursive=True)):
                    nodes_with_trials.add(node.pid)
        return job.poll() is not None

    wait_until(poll_job, 400, 0.5)
    assert job.returncode == 0, job.log.read_text()
    assert len(nodes_with_trials) == 2


def test_submit_prints_json_result(cluster, store):
    assert submit_job(cluster, "--", "info", store, "--json")["digest"] == Store.open(store).digest


def test_rejects_unshared_paths_and_too_many_workers(cluster, store, tmp_path):
    unshared = cluster.unshared_directory
    assert "not visible" in submit_job(cluster, "--", "preprocess", SMALL, "--out", unshared / "store", fails=True)
    assert "not visible" in submit_job(cluster, "--", "train", store, "--out", unshared / "run", fails=True)
    assert "has room for 2" in submit_job(cluster, "--", "train", store, "--out", tmp_path, "--workers", 3, fails=True)


def test_reports_invalid_address_token_and_command(cluster):
    sandbox, wrong_token = cluster.sandbox, {"RAY_AUTH_TOKEN": "b" * 64}
    assert "rejected the token" in submit_job(cluster, "--", "info", "/x", env=wrong_token, fails=True)
    assert "No such option" in submit_job(cluster, "--", "info", "/x", "--verfy", fails=True)
    for address, message in (("http://127.0.0.1:9", "Cannot reach"), ("127.0.0.1:6379", "The request to Ray's Jobs")):
        assert message in sandbox.cli("submit", "ray", "--address", address, "--", "info", "/x", fails=True)
    argv = ["preprocess", SMALL, "--out", sandbox.home / "store", "--ray", "127.0.0.1:9"]
    assert "Cannot reach" in sandbox.cli(*argv, fails=True)
