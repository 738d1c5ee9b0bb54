"""Check that `preprocess` and `train` stay within --memory on graphs of extreme shapes.

    python benchmarks/memory_bound.py DIRECTORY [--nodes 1000000] [--memory 1GiB] [--shapes chain star] [--train]

The graphs have no features, so these are generated. Exits with status 1 if any peak exceeds --memory.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import measure_pathgcn

from pathgcn.pipeline.common.options import parse_size


def generate_edges(shape, node_count):
    """The sources and the targets."""
    nodes = np.arange(1, node_count)
    if shape == "chain":
        return nodes - 1, nodes
    if shape == "star":
        return np.zeros_like(nodes), nodes
    if shape == "grid":
        width = math.isqrt(node_count)
        has_left, has_upper = nodes[nodes % width > 0], nodes[nodes >= width]
        return np.concatenate([has_left - 1, has_upper - width]), np.concatenate([has_left, has_upper])
    if shape == "pairs":
        return nodes[::2] - 1, nodes[::2]
    rng = np.random.default_rng(0)
    if shape == "random":  # With 1 M nodes and 1 GiB, this is the largest graph that METIS gets uncoarsened.
        return rng.integers(node_count, size=(2, int(node_count * 1.17)))
    if shape == "hubs":  # 16 consecutive ids have half of all arcs.
        return np.repeat(np.arange(16), len(nodes)), np.tile(nodes, 16)
    raise ValueError(f"shape {shape!r} is unknown")


def write_source(directory, shape, node_count):
    directory.mkdir()
    source, target = generate_edges(shape, node_count)
    pq.write_table(pa.table({"source": source, "target": target}), directory / "edges.parquet")
    ids = np.arange(node_count)
    pq.write_table(pa.table({"id": ids, "label": ids * 4 // node_count}), directory / "nodes.parquet")


def main():
    shapes = ["chain", "star", "grid", "pairs", "random", "hubs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--workers", type=int, default=8, help="preprocessing threads to ask for")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--train", action="store_true", help="also train for one epoch and evaluate")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    exceeded = []
    for shape in args.shapes:
        with tempfile.TemporaryDirectory(dir=args.directory) as name:
            source, store, run, scratch = (Path(name) / part for part in ("source", "store", "run", "scratch"))
            write_source(source, shape, args.nodes)
            commands = [["preprocess", source, "--out", store, "--workers", args.workers]]
            if args.train:
                commands.append(["train", store, "--out", run, "--epochs", 1])
            for argv in commands:
                result = measure_pathgcn(*argv, "--memory", args.memory, "--scratch", scratch)
                print(f"{shape}: {argv[0]} {result['peak'] * 1024:,.0f} MiB, {result['wall']:.0f} s", flush=True)
                if result["peak"] * 2**30 > parse_size(args.memory):
                    exceeded.append(f"{argv[0]} of {shape}")
    if exceeded:
        raise SystemExit(f"Exceeded --memory {args.memory}: {', '.join(exceeded)}.")


if __name__ == "__main__":
    main()
