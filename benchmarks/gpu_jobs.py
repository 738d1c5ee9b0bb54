"""Whole `train` jobs on a GPU."""

import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from generated_graphs import generate_multilabel_graphs
from gpu_steps import create_pathgcn_epoch
from timing import measure_milliseconds, print_heading, print_row

from pathgcn.pipeline import Store, preprocess
from pathgcn.trainer import train

LARGE_SOURCE = "synthetic:nodes=2450000,degree=50,features=100,classes=47"  # The size of ogbn-products.
LARGE_MODEL = {"layers": 3, "channels": 256}
TARGET_ACCURACY = 0.89


def measure_busy_percent(run_epoch):
    """The time in kernels and copies, against that of an epoch without the profiler."""
    epoch_time = measure_milliseconds(run_epoch)[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_epoch()
    return 100 * sum(event.self_device_time_total for event in profile.key_averages()) / 1e3 / epoch_time


def print_job(name, store, target=None, **options):
    busy_percent = measure_busy_percent(create_pathgcn_epoch(Store.open(store), **options))
    with tempfile.TemporaryDirectory() as run:
        start = time.time()
        result = train(store, run, device="cuda", workers=1, **options)
        total_seconds = time.time() - start
        history = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    epoch_seconds = statistics.median(after["time"] - before["time"] for before, after in itertools.pairwise(history))
    cells = ["", ""]
    if target:
        times = (row["time"] - start for row in history if row["valid"]["accuracy"] >= target)
        cells = [next(times, "not reached"), 100 * result["test"]]
    print_row(name, total_seconds, result["seconds"]["steps"], 1e3 * epoch_seconds, busy_percent, *cells)


def benchmark_jobs(args):
    columns = "Seconds", "Of which steps", "Epoch, ms", "GPU busy, %", f"Seconds to {TARGET_ACCURACY:.0%}", "Test"
    print_heading("Whole jobs", "Job", *columns)
    preprocess(generate_multilabel_graphs(), args.directory / "multilabel", preset="ppi", walks=2, walk_sets=1)
    print_job("`--preset ppi` on graphs of PPI's size", args.directory / "multilabel", preset="ppi")
    preprocess(LARGE_SOURCE, args.directory / "large")
    for paths in ("stored", "fresh"):
        options = LARGE_MODEL | {"paths": paths, "epochs": 10}
        print_job(f"2.45 M nodes, 10 epochs, {paths}", args.directory / "large", TARGET_ACCURACY, **options)
