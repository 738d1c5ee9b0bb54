"""Whole commands, from the start of the process to its end."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from measure import PATHGCN_COMMAND, measure_pathgcn, measure_process
from timing import measure_milliseconds, print_heading, print_row

from pathgcn.pipeline.sources.synthetic import Synthetic

PEER_SCRIPT = Path(__file__).with_name("peer_training.py")
PPI_EPOCHS = {"exact": 40, "stored": 50}  # Enough to reach the target.
COLUMNS = "System", "Seconds", "Peak GiB", "Epochs", "Validation", "Test"


def create_empty_directory(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def print_job_row(name, *jobs):
    scores = [100 * jobs[-1][role] for role in ("valid", "test")]
    print_row(name, sum(job["wall"] for job in jobs), max(job["peak"] for job in jobs), jobs[-1]["epochs"], *scores)


def compile_kernels(directory):
    """Compile the kernels, as a first use after installing does once."""
    store = directory / "warm-store"
    measure_pathgcn("preprocess", "synthetic:nodes=9000", "--out", store, "--shard-nodes", 3000, "--walk-sets", 1)
    measure_pathgcn("train", store, "--out", directory / "warm-run", "--epochs", 1, "--batch-shards", 1)


def benchmark_commands(args):
    directory = create_empty_directory(args.directory / "commands")
    print_heading("Commands, seconds", "Command", "Time")
    for name, command in (
        ("--help", [*PATHGCN_COMMAND, "--help"]),
        ("import PyG", [sys.executable, "-c", "import torch_geometric"]),
    ):
        print_row(name, measure_milliseconds(lambda command=command: subprocess.check_output(command))[0] / 1e3)
    np.savetxt(directory / "edges.csv", np.random.default_rng(0).integers(2000, size=(10_000, 2)), "%d", ",")
    for name in ("csv-warm-up", "csv"):
        preprocessing = measure_pathgcn("preprocess", directory / "edges.csv", "--out", directory / name)
    print_row("preprocess, CSV of 10,000 edges", preprocessing["wall"])
    for nodes in (3000, 500_000):
        store, run = directory / f"store-{nodes}", directory / f"run-{nodes}"
        measure_pathgcn("preprocess", f"synthetic:nodes={nodes}", "--out", store, "--walk-sets", 1, "--walks", 4)
        measure_pathgcn("train", store, "--out", run, "--epochs", 1, "--block", "residual")
        print_row(f"evaluate, {nodes:,} nodes", measure_pathgcn("evaluate", run)["wall"])
        for suffix in ("parquet", "csv"):
            result = measure_pathgcn("predict", run, "--out", directory / f"out.{suffix}")
            print_row(f"predict to {suffix}, {nodes:,} nodes", result["wall"])


def benchmark_ppi(args):
    directory = create_empty_directory(args.directory / "ppi")
    compile_kernels(directory)
    print_heading("PPI, from its archive to a validation micro-F1 of 98", *COLUMNS)
    for paths, epochs in PPI_EPOCHS.items():
        walks = ["--walk-length", 2, "--walk-sets", 4 if paths == "stored" else 1]
        preprocessing = measure_pathgcn("preprocess", args.data / "ppi", "--out", directory / f"{paths}-store", *walks)
        options = ["--preset", "ppi", "--paths", paths, "--epochs", epochs]
        training = measure_pathgcn("train", directory / f"{paths}-store", "--out", directory / paths, *options)
        print_job_row(f"pathgcn, {paths}", preprocessing, training)
    print_job_row("PyG", measure_process(sys.executable, PEER_SCRIPT, "ppi", args.data / "ppi", 0.98))


def benchmark_million_nodes(args):
    directory = create_empty_directory(args.directory / "million")
    source = create_empty_directory(directory / "source")
    Synthetic(1_000_000, 20.0, 64, 8, seed=1).write(source)
    compile_kernels(directory)
    print_heading("1 M nodes and 10 M edges, from Parquet to a validation accuracy of 89", *COLUMNS)
    walk_flags = ["--walk-length", 2, "--walks", 10]
    store_flags = [*walk_flags, "--walk-sets", 1, "--memory", "1GiB", "--shard-nodes", 16384]
    preprocessing = measure_pathgcn("preprocess", source, "--out", directory / "store", *store_flags)
    for paths in ("stored", "fresh"):
        options = [*walk_flags, "--layers", 2, "--channels", 64, "--lr", 0.02, "--epochs", 1, "--paths", paths]
        options += ["--batch-shards", 1, "--memory", "1GiB", "--scratch", directory / "scratch"]
        training = measure_pathgcn("train", directory / "store", "--out", directory / paths, *options)
        print_job_row(f"pathgcn, {paths}", preprocessing, training)
    for loader in ("Neighbor", "Cluster"):
        print_job_row(f"PyG {loader}Loader", measure_process(args.pyg, PEER_SCRIPT, loader.lower(), source, 0.89))
