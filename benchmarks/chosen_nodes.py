"""Time `predict --ids` for 100 random nodes beside the full `predict`, on the graphs of scale.py.

    python benchmarks/chosen_nodes.py DIRECTORY [--nodes 1000000 10000000] [--memory 3GiB] [--rounds 3]

The model has 2 layers, k=2 and the default width. Stores and runs are kept in DIRECTORY.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from measure import measure_pathgcn
from scale import generate_source, measure_step, remove_directories

from pathgcn.trainer import predict

ID_COUNT = 100


def prepare_run(directory, node_count, memory):
    source, store, run = directory / "source", directory / "store", directory / "two-layers"
    if not (directory / "preprocess.json").exists():
        generate_source(source, node_count, 64)
    measure_step(directory, "preprocess", ["preprocess", source, "--walks", 5, "--walk-sets", 1], store, memory)
    measure_step(directory, run.name, ["train", store, "--layers", 2, "--walk-length", 2, "--epochs", 1], run, memory)
    return run


def run_benchmark(node_count, args):
    directory = args.directory / f"{node_count}x64-{args.memory}"
    run = prepare_run(directory, node_count, args.memory)
    whole, chosen, id_file = directory / "whole.parquet", directory / "chosen.parquet", directory / "ids.csv"
    if whole.is_dir():
        remove_directories(whole)
    flags = ["--memory", args.memory, "--scratch", directory / "scratch"]
    whole_seconds = measure_pathgcn("predict", run, "--out", whole, *flags)["wall"]
    seconds = {"command": [], "Python": []}
    for seed in range(2 * args.rounds + 1):
        ids = np.sort(np.random.default_rng(seed).choice(node_count, ID_COUNT, replace=False))
        np.savetxt(id_file, ids, "%d")
        if seed % 2:
            seconds["command"].append(
                measure_pathgcn("predict", run, "--out", chosen, "--ids", id_file, *flags)["wall"]
            )
            continue
        start = time.perf_counter()
        predict(run, chosen, ids=id_file, memory=args.memory)
        if seed:  # The first call imports torch and loads the kernels.
            seconds["Python"].append(time.perf_counter() - start)
    actual, expected = pq.read_table(chosen), pq.read_table(whole, filters=[("id", "in", ids)]).sort_by("id")
    errors = [np.abs(np.subtract(actual[name], expected[name])).max() for name in actual.column_names]
    print(f"{node_count:,} nodes: predict {whole_seconds:.1f} s; largest difference {max(errors):.1e}")
    for name, values in seconds.items():
        median = statistics.median(values)
        print(
            f"  --ids, {name}: {median:.2f} s ({min(values):.2f} to {max(values):.2f}), 1/{whole_seconds / median:.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--memory", default="3GiB")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for node_count in args.nodes:
        run_benchmark(node_count, args)


if __name__ == "__main__":
    main()
