"""Time streamed training on one rank and on two, and on stored and fresh walks. Each rank has one thread.

    python benchmarks/streaming.py STORE DIRECTORY

STORE is the store of 1 M nodes that scale.py writes. A single rank also has the second core for preparing its
batches, so it is timed again when confined to one core. The first epoch, which loads kernels and fills the cache, is
excluded from the time for an epoch.
"""

import json
import os
import sys
from pathlib import Path

from measure import load_or_measure

EPOCHS = 6
MODEL_FLAGS = (
    f"--layers 4 --channels 64 --walk-length 5 --epochs {EPOCHS} --batch-shards 4 --step-batches 2 --threads 1"
)


def main():
    store, directory = map(Path, sys.argv[1:])
    available_cores = sorted(os.sched_getaffinity(0))
    print("| Paths | Ranks | Cores | A later epoch | All steps | Waiting for data | Validation | Test accuracy |")
    print("| --- " * 8 + "|")
    for paths, ranks, cores in (("stored", 1, 1), ("stored", 1, 2), ("stored", 2, 2), ("fresh", 2, 2)):
        out = directory / f"{paths}-{ranks}-{cores}"
        os.sched_setaffinity(0, available_cores[:cores])
        options = [*MODEL_FLAGS.split(), "--paths", paths, "--workers", ranks]
        run = load_or_measure(out.with_suffix(".json"), "train", store, "--out", out, *options)
        seconds = run["seconds"]
        end_times = [json.loads(line)["time"] for line in (out / "metrics.jsonl").read_text().splitlines()]
        total = seconds["waiting for data"] + seconds["steps"]
        print(
            f"| {paths} | {ranks} | {cores} | {(end_times[-1] - end_times[0]) / (EPOCHS - 1):.2f} s | {total:.1f} s | "
            f"{seconds['waiting for data'] / total:.1%} | {seconds['validation']:.1f} s | {100 * run['test']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
