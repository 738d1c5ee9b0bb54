"""Time each type of feature column at two sizes, ten times apart, and measure the peak memory.

    python benchmarks/columns.py [--nodes 25000] [--memory 1GiB]

The node table is a CSV file with an id, a label and one feature. The graph has one edge and one short walk for each
node, so that the column dominates. The peak is that of the larger size, in a process that has also imported torch.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from measure import read_resident_bytes

from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.common.allocator import release_free_memory
from pathgcn.pipeline.common.options import parse_size

WARM_UP_NODES = 6_000  # Several shards, so that the partitioner is loaded too.
WORDS_PER_CELL = 20


def generate_columns(node_count):
    """Yield each type's name and its columns."""
    rng = np.random.default_rng(0)
    numbers, labels = rng.normal(size=node_count), rng.integers(2, size=node_count)
    seconds = 1_600_000_000 + rng.integers(10**8, size=node_count)
    moments = pa.array(seconds, pa.timestamp("s"))

    def add_prefix(prefix, integers):
        return pc.binary_join_element_wise(prefix, pa.array(integers).cast(pa.string()), "")

    def format_few_moments(spelling):
        """Formatting is slow, so the cells repeat. The parser takes no advantage of that."""
        return pc.strftime(moments[:10_000], spelling).take(np.arange(node_count) % 10_000)

    words = add_prefix("w", np.exp(rng.random(WORDS_PER_CELL * node_count) * 12).astype(int))
    values = {
        "Plain numbers": numbers,
        "Numbers, 20% missing": pa.array(numbers, mask=rng.random(node_count) < 0.2),
        "Heavy-tailed numbers": np.exp(2 * numbers),
        "Booleans": pa.array(["no", "yes"]).take(rng.integers(2, size=node_count)),
        "ISO timestamps": moments,
        "Dates such as 31/01/2025": format_few_moments("%d/%m/%Y"),
        "Times": format_few_moments("%H:%M:%S"),
        "Durations": format_few_moments("%d days, %H:%M:%S"),
        "Categories, 44 for 100 nodes": add_prefix("shop", rng.permutation(node_count) * 44 // 100),
        f"Text of {WORDS_PER_CELL} words": pc.binary_join(
            pa.ListArray.from_arrays(WORDS_PER_CELL * np.arange(node_count + 1), words), " "
        ),
    }
    for name, column in values.items():
        yield name, {"value": column, "label": labels}
    yield "Heavy-tailed target", {"value": numbers, "label": np.exp(2 * rng.normal(size=node_count))}


def time_column(directory, index, memory):
    """The seconds of `preprocess`, of fitting the encoding, and of reading and encoding every shard."""
    from pathgcn.trainer import TrainSettings
    from pathgcn.trainer.data.encoding import fit_encoding
    from pathgcn.trainer.data.features import FeatureSource
    from pathgcn.trainer.distributed.world import World
    from pathgcn.trainer.resolve import resolve_settings

    release_free_memory()
    out, times = directory / f"store{index}", [time.perf_counter()]
    options = {"walk_length": 2, "walks": 1, "walk_sets": 1, "partitioner": "out-of-core", "memory": memory}
    preprocess(directory / "edges.parquet", out, nodes=directory / f"{index}.csv", **options)
    times.append(time.perf_counter())
    store = Store.open(out)
    encoding = fit_encoding(store, resolve_settings(TrainSettings(), store, World(), parse_size(memory)))
    times.append(time.perf_counter())
    source = FeatureSource(store, encoding)
    for shard in range(store.shard_count):
        source.read_shard(shard)
    return np.diff([*times, time.perf_counter()]).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=25_000)
    parser.add_argument("--memory", default="1GiB")
    arguments, results = parser.parse_args(), {}
    sizes = arguments.nodes, 10 * arguments.nodes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        for node_count in (WARM_UP_NODES, *sizes):
            with tempfile.TemporaryDirectory() as directory_name:
                directory, ids = Path(directory_name), np.arange(node_count)
                pq.write_table(pa.table({"source": ids, "target": ids // 20 * 20}), directory / "edges.parquet")
                for index, (name, columns) in enumerate(generate_columns(node_count)):
                    pa.csv.write_csv(pa.table({"id": ids} | columns), directory / f"{index}.csv")
                    future, peak_bytes = pool.submit(time_column, directory, index, arguments.memory), 0
                    while wait([future], timeout=0.02).not_done:
                        peak_bytes = max(peak_bytes, read_resident_bytes(worker))
                    results.setdefault(name, []).append((future.result(), peak_bytes))
    print(f"Seconds for {sizes[0]:,} / {sizes[1]:,} nodes, with --memory {arguments.memory}.\n")
    print("| Column | `preprocess` | Fit | Read and encode | Peak, GiB |\n| --- | --- | --- | --- | --- |")
    for name, (_, (small, _), (large, peak_bytes)) in results.items():
        cells = " | ".join(f"{first:.2f} / {second:.2f}" for first, second in zip(small, large, strict=True))
        print(f"| {name} | {cells} | {peak_bytes / 2**30:.2f} |")
    if max(peak_bytes for runs in results.values() for _, peak_bytes in runs) > parse_size(arguments.memory):
        raise SystemExit(f"The peak memory exceeds --memory {arguments.memory}.")


if __name__ == "__main__":
    main()
