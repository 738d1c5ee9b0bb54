"""Helpers that several test files use."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse as sp
import torch

from pathgcn.pipeline import Store
from pathgcn.pipeline.common.options import format_flag
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.memory import MemoryPlan
from pathgcn.trainer.run import Run

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
SMALL = "synthetic:nodes=1500,degree=8,features=12,classes=3"
TINY_MODEL = {
    "layers": 2,
    "channels": 16,
    "epochs": 4,
    "block": "residual",
    "consistency": 0.0,
    "batch_shards": 2,
    "threads": 1,
}
LONG_RUN = TINY_MODEL | {"epochs": 150, "step_batches": 2, "patience": 0}  # 300 steps on the `store` fixture.


def format_flags(options):
    return [argument for name, value in options.items() for argument in (format_flag(name), str(value))]


def run_cli(*argv, prefix=(), fails=False, **options):
    """Run the real command. Returns its JSON result, its text, or with `fails` its error message."""
    completed = subprocess.run(
        [*prefix, "pathgcn", *map(str, argv)], capture_output=True, text=True, timeout=900, check=False, **options
    )
    assert bool(completed.returncode) == fails, completed.stdout + completed.stderr
    assert "Traceback" not in completed.stderr or not fails, completed.stderr
    if fails:
        return completed.stderr + completed.stdout
    return json.loads(completed.stdout) if "--json" in argv else completed.stdout


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def read_store_graph(location):
    """A store's graph under the user's ids: {id: (features, label, {neighbour: weight}, role)}."""
    store, nodes = Store.open(location), {}
    ids = [
        value
        for shard in range(store.shard_count)
        for value in store.shard("graph", shard).read_table()["id"].to_pylist()
    ]
    for shard in range(store.shard_count):
        dense, sparse = store.read_features(shard)
        x, (indptr, indices, weights) = np.hstack([dense, sp.csr_array(sparse).toarray()]), store.read_adjacency(shard)
        labels, roles = store.read_labels(shard, store.splits[0])
        for row, name in enumerate(ids[store.bounds[shard] : store.bounds[shard + 1]]):
            neighbours = {
                ids[indices[arc]]: 1 if weights is None else weights[arc] for arc in range(*indptr[row : row + 2])
            }
            label = labels[row].tolist()
            if store.task in ("multiclass", None):
                label = store.classes[label] if label >= 0 else None
            nodes[name] = (x[row].tolist(), label, neighbours, int(roles[row]))
    return nodes


def create_ring_graph(node_count=120, **fields):
    """Each node is linked to the first and third before it. The labels are three arcs of the ring."""
    from torch_geometric.data import Data

    torch.manual_seed(0)
    nodes = torch.arange(node_count)
    edges = torch.cat([torch.stack([nodes, nodes.roll(1)]), torch.stack([nodes, nodes.roll(3)])], 1)
    return Data(**{"x": torch.randn(node_count, 4), "edge_index": edges, "y": nodes * 3 // node_count} | fields)


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "flipped": flip_bit,
}


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def load_last_weights(run):
    return Run(run).load_latest_checkpoint().model


def count_checkpoint_steps(run):
    return Run(run).load_latest_checkpoint().progress.steps


def assert_same_weights(first, second, tolerance=2e-4):
    torch.testing.assert_close(load_last_weights(first), load_last_weights(second), atol=tolerance, rtol=0)


def compute_layerwise_memory(run, rank_count=1):
    """A --memory under which only some shards fit, so that inference is layer-wise."""
    record = Run(run).read_record()
    store = Store.open(record.store)
    plan = MemoryPlan(store, record.settings, World(), 0)
    memory = plan.fixed_bytes + int(plan.estimate_inference_bytes_per_node() * store.node_count * 0.31)
    plan = MemoryPlan(store, record.settings, World(size=rank_count), memory).plan_inference()
    assert plan.mode == "layerwise"
    return memory * rank_count


def start_training(store, out, options):
    """Start `pathgcn train`, and return its process once it has written two checkpoints."""
    argv = ["pathgcn", "train", str(store), "--out", str(out), *format_flags(options | {"checkpoint_seconds": 0.05})]
    process = psutil.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(Run(out).list_checkpoints()) > 1 or process.poll() is not None, 300, 0.005)
    assert process.poll() is None, process.communicate()[1]
    return process


class Sandbox:
    """A network namespace with only loopback, and an environment in which Ray and S3 clients contact no other host."""

    def __init__(self, home, parent=None):
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        unshare = [*parent.enter, "unshare", "--net"] if parent else ["unshare", "--net", "--map-root-user"]
        self.holder = subprocess.Popen(
            [*unshare, "sh", "-c", "ip link set lo up && echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.holder.stdout.readline() == b"\n"
        self.home, self.started = home, []
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--net", "--preserve-credentials"]
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("RAY_", "AWS_", "KUBE")) and not name.upper().endswith("_PROXY")
        }
        self.env |= {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        self.env |= {"GLOO_SOCKET_IFNAME": "lo", "AWS_EC2_METADATA_DISABLED": "true"}

    def cli(self, *argv, env=None, **options):
        return run_cli(*argv, prefix=self.enter, env=self.env | (env or {}), **options)

    def run(self, *command, check=True):
        completed = subprocess.run(
            [*self.enter, *map(str, command)], env=self.env, capture_output=True, text=True, timeout=300, check=False
        )
        assert not (check and completed.returncode), completed.stdout + completed.stderr
        return completed

    def python(self, code, *args):
        return self.run(sys.executable, "-c", code, *args).stdout

    def start(self, *command, env=None, **options):
        """Its output goes to `process.log`."""
        log = self.home / f"{len(self.started)}.log"
        with log.open("w") as file:
            process = psutil.Popen(
                [*self.enter, *map(str, command)], env=self.env | (env or {}), stdout=file, stderr=file, **options
            )
        process.log = log
        self.started.append(process)
        return process

    def listening(self):
        """The (address, port) of every listening TCP socket, with the address in the kernel's hexadecimal."""
        rows = [
            line.split()
            for table in ("tcp", "tcp6")
            for line in Path(f"/proc/{self.holder.pid}/net/{table}").read_text().splitlines()[1:]
        ]
        return {(row[1].split(":")[0], int(row[1].split(":")[1], 16)) for row in rows if row[3] == "0A"}

    def await_port(self, port):
        wait_until(lambda: port in {open_port for _, open_port in self.listening()})

    @staticmethod
    def kill(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()

    def close(self):
        for process in self.started:
            self.kill(process)
        self.holder.communicate()
