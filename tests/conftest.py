import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import LONG_RUN, SHARED, SMALL, TINY_MODEL, Sandbox

from pathgcn.pipeline import preprocess
from pathgcn.trainer import train

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "passive"  # Test processes share the cores.
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def skip_unless_ci(reason):
    """CI provides everything, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        skip_unless_ci("needs the directory ../shared, with the real data sets")
    return SHARED


@pytest.fixture(scope="session")
def program():
    return lambda name: shutil.which(name) or skip_unless_ci(f"needs the program {name} on PATH")


@pytest.fixture(scope="session")
def sandboxes(tmp_path_factory, program):
    """Opens network namespaces that have only loopback. Ray and every server run inside one."""
    for name in ("unshare", "nsenter", "ip"):
        program(name)
    if subprocess.run(["unshare", "--net", "--map-root-user", "true"], check=False).returncode:
        skip_unless_ci("needs permission to make network namespaces")
    return lambda parent=None: contextlib.closing(Sandbox(tmp_path_factory.mktemp("home"), parent))


@pytest.fixture
def sandbox(sandboxes):
    with sandboxes() as opened_sandbox:
        yield opened_sandbox


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A graph cut into five shards. Tests must not modify it."""
    path = tmp_path_factory.mktemp("store") / "store"
    preprocess(SMALL, path, shard_nodes=300, walks=6, walk_sets=2)
    return path


@pytest.fixture(scope="session")
def run(store, tmp_path_factory):
    """A finished run on `store`. Tests must not modify it."""
    path = tmp_path_factory.mktemp("run") / "run"
    train(store, path, **TINY_MODEL | {"epochs": 12}, checkpoint_seconds=0)
    return path


@pytest.fixture(scope="session")
def reference_run(store, tmp_path_factory):
    """An uninterrupted `LONG_RUN` on `store`. Tests must not modify it."""
    path = tmp_path_factory.mktemp("reference_run")
    train(store, path, **LONG_RUN)
    return path
