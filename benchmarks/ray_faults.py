"""Preprocess and train PPI through `submit ray`, killing a worker node during each, and compare with a local run.

    python benchmarks/ray_faults.py PPI DIRECTORY LOCAL_RUN

LOCAL_RUN is a finished `pathgcn train STORE --preset ppi --workers 2 --threads 1`. The cluster is the tests' own: a
head and two worker nodes in a network namespace that has only loopback.
"""

import contextlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from measure import measure_pathgcn
from ray_cluster import start_two_node_cluster
from support import Sandbox, load_last_weights

from pathgcn.pipeline import Store
from pathgcn.trainer.run import Run


def main():
    source, directory, local_run = (Path(argument).absolute() for argument in sys.argv[1:])
    home, store, run = directory / "home", directory / "store", directory / "run"
    home.mkdir(parents=True)
    with contextlib.closing(Sandbox(home)) as sandbox, start_two_node_cluster(sandbox) as cluster:
        argv = ["preprocess", source, "--out", store]
        cluster.run_job_with_node_failure(argv, lambda: any(store.glob("graph-*")), timeout=None)
        argv = ["train", store, "--out", run, "--preset", "ppi", "--workers", 2]
        train_log = cluster.run_job_with_node_failure(argv, Run(run).list_checkpoints, timeout=None)
    local_info, ray_info = measure_pathgcn("info", local_run), measure_pathgcn("info", run)
    local_weights, ray_weights = load_last_weights(local_run), load_last_weights(run)
    differences = [float((local_weights[name] - ray_weights[name]).abs().max()) for name in local_weights]
    print("same store digest:", Store.open(local_info["store"]).digest == Store.open(store).digest)
    print("resumed:", "Resuming after step" in train_log)
    print("largest weight difference:", max(differences))
    print("test micro-F1:", local_info["test"], ray_info["test"])


if __name__ == "__main__":
    main()
