"""Time `preprocess` with and without edge aggregates at two sizes, ten times apart, within --memory.

    python benchmarks/edge_aggregates.py DIRECTORY [--edges 250000] [--memory 1GiB] [--format csv]

Each node has 10 edges, with an amount, a time and one of 5 categories. One short walk is stored, so that reading
dominates. Times include starting Python. Exits with status 1 if a peak exceeds --memory.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measure import measure_pathgcn

from pathgcn.pipeline.common.options import parse_size


def write_source(directory, edge_count, file_format):
    rng, node_count = np.random.default_rng(0), edge_count // 10
    source = rng.integers(node_count, size=edge_count)
    edges = {
        "source": source,
        "target": (source + rng.integers(50, size=edge_count)) % node_count,
        "amount": pa.array(rng.lognormal(3, 2, edge_count).round(2), mask=rng.random(edge_count) < 0.02),
        "time": np.datetime64("2025-01-01T00:00:00") + rng.integers(365 * 86_400, size=edge_count),
        "channel": pa.array(["card", "transfer", "cash", "wire", "crypto"]).take(rng.integers(5, size=edge_count)),
    }
    nodes = {"id": np.arange(node_count), "size": rng.random(node_count), "label": rng.integers(2, size=node_count)}
    directory.mkdir()
    for name, columns in (("edges", edges), ("nodes", nodes)):
        write = pa.csv.write_csv if file_format == "csv" else pq.write_table
        write(pa.table(columns), directory / f"{name}.{file_format}")
    return directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--edges", type=int, default=250_000, help="at the smaller size")
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    options, peak_bytes = ["--memory", args.memory, "--walk-length", 2, "--walks", 1, "--walk-sets", 1], 0
    print("| Edges | With aggregates | With --no-edge-features |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        directory = Path(name)
        warmup_source = write_source(directory / "warmup", 1000, args.format)  # Compiles the kernels.
        measure_pathgcn("preprocess", warmup_source, "--out", directory / "store", "--shard-nodes", 50, *options)
        for edge_count in (args.edges, 10 * args.edges):
            source, cells = write_source(directory / str(edge_count), edge_count, args.format), []
            for flag in ("--edge-features", "--no-edge-features"):
                result = measure_pathgcn("preprocess", source, "--out", f"{source}{flag}", flag, *options)
                cells.append(f"{result['wall']:.1f} s, {result['peak'] * 1024:,.0f} MiB")
                peak_bytes = max(peak_bytes, result["peak"] * 2**30)
            print(f"| {edge_count:,} | {' | '.join(cells)} |", flush=True)
    if peak_bytes > parse_size(args.memory):
        raise SystemExit(f"Exceeded --memory {args.memory}.")


if __name__ == "__main__":
    main()
