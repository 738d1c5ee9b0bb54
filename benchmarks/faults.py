"""Kill `preprocess` and `train` at random times, run them again, and compare with an uninterrupted reference run.

    python benchmarks/faults.py DIRECTORY [--kills 50]

Half of the kills are with one worker and half with two. The time is drawn uniformly between the creation of --out and
the end of the reference run. With two ranks, the signal goes to the launcher, to one rank or to all of them.
"""

import argparse
import contextlib
import json
import random
import shutil
import subprocess
import time
from pathlib import Path

import psutil
from measure import PATHGCN_COMMAND

SOURCE = "synthetic:nodes=6000,degree=8,features=16,classes=4"
PREPROCESS_FLAGS = "--shard-nodes 500 --walk-sets 3 --walks 5"
TRAIN_FLAGS = (
    "--layers 2 --channels 32 --epochs 40 --batch-shards 2 --step-batches 2 --threads 1 --checkpoint-seconds 0.1"
)


def start_command(*argv):
    command = [*PATHGCN_COMMAND, *map(str, argv), "--json"]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_condition(condition, process, timeout=300):
    """Fails if `process` exits before `condition()` is true."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None or condition(), process.communicate()[1]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def wait_for_result(process):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_exit(processes, timeout=15):
    """Whether every process exits within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, processes))


def read_metrics(run):
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if name != "time"} for row in rows]


def inject_kills(argv, output_directory, kill_count, rng, get_outcome):
    """Return the time of each kill, as text. After each, `get_outcome(result)` must equal the reference run's."""
    argv = [*argv, "--out", output_directory]

    def start_from_scratch():
        shutil.rmtree(output_directory, ignore_errors=True)
        process = start_command(*argv)
        wait_for_condition(output_directory.exists, process)
        return process

    def is_complete():
        return (output_directory / "manifest.json").exists() or any(output_directory.glob("model-*.pt"))

    reference_run = start_from_scratch()
    start = time.monotonic()
    wait_for_condition(is_complete, reference_run)
    duration = time.monotonic() - start + 0.05
    expected = get_outcome(wait_for_result(reference_run))

    kill_times = []
    while len(kill_times) < kill_count:
        process = start_from_scratch()
        delay = rng.uniform(0, duration)
        time.sleep(delay)
        if process.poll() is not None:
            duration *= 0.8  # The reference run also compiled kernels.
            process.communicate()
            continue
        process_tree = [process, *process.children(recursive=True)]
        for target in rng.choice([process_tree, *([member] for member in process_tree)]):
            with contextlib.suppress(psutil.NoSuchProcess):
                target.kill()
        process.communicate(timeout=60)
        assert wait_for_exit(process_tree), "a process outlived the job"
        if process.returncode:
            kill_times.append(f"{delay:.2f} of {duration:.2f} s")
            outcome = get_outcome(wait_for_result(start_command(*argv)))
            assert outcome == expected, f"differs after a kill at {kill_times[-1]}"
    return kill_times


def kill_preprocess(directory, workers, kills, seed):
    store = directory / f"killed-store-{workers}"

    def get_outcome(result):
        paths = sorted(str(path.relative_to(store)) for path in store.rglob("*") if path.name != ".lock")
        return result["digest"], paths

    argv = ["preprocess", SOURCE, *PREPROCESS_FLAGS.split(), "--workers", workers]
    return inject_kills(argv, store, kills, random.Random(seed), get_outcome)


def kill_train(directory, workers, kills, seed):
    store, run = directory / f"store-{workers}", directory / f"killed-run-{workers}"
    wait_for_result(start_command("preprocess", SOURCE, *PREPROCESS_FLAGS.split(), "--out", store))

    def get_outcome(result):
        metrics = read_metrics(run)
        assert [row["epoch"] for row in metrics] == list(range(1, result["epochs"] + 1))
        return result["digest"], result["valid"], result["test"], metrics

    argv = ["train", store, *TRAIN_FLAGS.split(), "--workers", workers]
    return inject_kills(argv, run, kills, random.Random(seed), get_outcome)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kills", type=int, default=50, help="for each command")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    for case in (kill_preprocess, kill_train):
        for workers in args.workers:
            times = case(args.directory, workers, args.kills // len(args.workers), seed=workers)
            print(f"{case.__name__}, {workers} worker(s): {len(times)} kills, all identical; at {times}", flush=True)


if __name__ == "__main__":
    main()
