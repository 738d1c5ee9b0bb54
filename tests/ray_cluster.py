"""A Ray head with its Jobs server and worker nodes, inside a sandbox, on an interpreter without pathgcn."""

import contextlib
import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from support import wait_until

JOBS_ADDRESS = "http://127.0.0.1:8265"
# `ray start --address` fails while Ray is confined to loopback, so start a node as `ray.cluster_utils` does.
NODE_SCRIPT = """
import time
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(gcs_address="127.0.0.1:6379", num_cpus=1, object_store_memory=10**8, **ports), head=False)
print("Ray runtime started")
time.sleep(10**6)
"""


def create_venv_without_pathgcn(directory):
    """Link every other installed package into a new virtual environment, and return its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    site_packages = next(directory.glob("lib/*/site-packages"))
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "pathgcn" not in entry.name:
            (site_packages / entry.name).symlink_to(entry)
    python = directory / "bin/python"
    assert subprocess.run([python, "-P", "-c", "import pathgcn"], capture_output=True, check=False).returncode
    return python


class RayCluster:
    """The worker nodes see `unshared_directory` as empty, as if it were on another host's disk."""

    def __init__(self, sandbox, unshared_directory=None):
        self.sandbox = sandbox
        self.unshared_directory = unshared_directory
        self.nodes = []
        # Not under pytest's directory, because socket paths must be short.
        self.temporary_directory = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        self.python = create_venv_without_pathgcn(sandbox.home / "python")
        sandbox.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}
        self.env = {
            "PATH": f"{self.python.parent}{os.pathsep}{sandbox.env['PATH']}",
            "NUMBA_CACHE_DIR": str(sandbox.home / "numba"),
            "RAY_worker_niceness": "0",  # Otherwise concurrent tests starve the workers.
        }
        head_flags = ["--head", "--block", "--num-cpus=0", "--object-store-memory=100000000"]
        head_flags.append(f"--temp-dir={self.temporary_directory.name}")
        self._start_node("-u", "-m", "ray.scripts.scripts", "start", *head_flags)
        sandbox.await_port(8265)

    def _start_node(self, *arguments, prefix=()):
        process = self.sandbox.start(*prefix, self.python, *arguments, env=self.env, cwd=self.sandbox.home)
        wait_until(lambda: "Ray runtime started" in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        return process

    def add_node(self):
        prefix = []
        if self.unshared_directory:
            mount_tmpfs = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
            prefix = ["unshare", "--mount", "sh", "-c", mount_tmpfs, self.unshared_directory]
        self.nodes.append(self._start_node("-uc", NODE_SCRIPT, prefix=prefix))

    def replace_node(self):
        """SIGKILL every process of the oldest worker node, and start another."""
        self.sandbox.kill(self.nodes.pop(0))
        self.add_node()

    def run_job_with_node_failure(self, argv, has_started, timeout=500):
        """Submit `argv`, replace a node once `has_started()` is true, and return the log of the successful job."""
        output_directory = argv[argv.index("--out") + 1]
        job = self.sandbox.start("pathgcn", "submit", "ray", "--address", JOBS_ADDRESS, "--", *argv)
        wait_until(lambda: has_started() or job.poll() is not None, 600)
        final_files = [*output_directory.glob("manifest.json"), *output_directory.glob("model-*")]
        assert not final_files, "the job finished before the kill"
        self.replace_node()
        assert job.wait(timeout) == 0, job.log.read_text()
        return job.log.read_text()

    def close(self):
        for process in self.sandbox.started:
            self.sandbox.kill(process)
        self.temporary_directory.cleanup()


@contextlib.contextmanager
def start_two_node_cluster(sandbox, unshared_directory=None):
    with contextlib.closing(RayCluster(sandbox, unshared_directory)) as cluster:
        cluster.add_node()
        cluster.add_node()
        yield cluster
