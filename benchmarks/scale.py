"""Preprocess a synthetic graph from Parquet, train for an epoch and evaluate, all within --memory.

    python benchmarks/scale.py DIRECTORY [--nodes 1000000 10000000] [--features 64] [--memory 3GiB]
        [--paths stored fresh] [--delete-source] [--no-baseline]

The graph has 10 edges for each node and 8 classes. The same command resumes after the last finished step. A step that
was interrupted starts again, so that its figures cover all of it. `--paths` without a value only preprocesses.
"""

import argparse
import os
import shutil
import time
from pathlib import Path

import numpy as np
import torch
from measure import load_or_measure

from pathgcn.pipeline import Store
from pathgcn.pipeline.sources.synthetic import Synthetic
from pathgcn.pipeline.store.reader import TEST, TRAIN, VALID


def compute_mlp_accuracy(store):
    """A features-only MLP on 60 shards spaced evenly through the store, with its epoch chosen on validation."""
    shards = np.linspace(0, store.shard_count - 1, min(store.shard_count, 60)).astype(int).tolist()
    x = torch.from_numpy(np.concatenate([store.read_features(shard)[0] for shard in shards]))
    labels_and_roles = [store.read_labels(shard, "random") for shard in shards]
    y = torch.from_numpy(np.concatenate([labels for labels, _ in labels_and_roles])).long()
    roles = torch.from_numpy(np.concatenate([roles for _, roles in labels_and_roles]))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(x.shape[1], 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    train_rows = (roles == TRAIN).nonzero()[:, 0]
    scores = []
    for _ in range(5):
        for batch in train_rows[torch.randperm(len(train_rows))].split(4096):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        is_correct = model(x).argmax(1) == y
        scores.append([is_correct[roles == role].float().mean().item() for role in (VALID, TEST)])
    return max(scores)[1]


def remove_directories(*directories):
    for directory in directories:
        if directory.exists():
            shutil.rmtree(directory)


def generate_source(directory, node_count, feature_count):
    if directory.exists():
        return
    partial, start = directory.with_suffix(".partial"), time.perf_counter()
    remove_directories(partial)
    partial.mkdir(parents=True)
    Synthetic(node_count, 20.0, feature_count, 8).write(partial)
    partial.rename(directory)
    os.sync()  # Otherwise the write-back would be timed as part of preprocessing.
    size = sum(path.stat().st_size for path in directory.iterdir())
    print(f"Generated {size / 1e9:.2f} GB in {time.perf_counter() - start:.0f} s", flush=True)


def measure_step(directory, name, argv, output_directory, memory):
    """Run a pathgcn command from its start, unless its result is recorded."""
    record, scratch = directory / f"{name}.json", directory / "scratch"
    if not record.exists():
        remove_directories(output_directory, scratch)
    flags = ["--out", output_directory, "--memory", memory, "--scratch", scratch]
    return load_or_measure(record, *argv, *flags, disk_directory=directory)


def format_usage(result, arc_count):
    return (
        f"{result['wall']:.0f} s, {result['wall'] / arc_count * 1e9:.0f} s per billion arcs, peak memory "
        f"{result['peak']:.2f} GiB, peak disk {result['peak_disk_bytes'] / 1e9:.1f} GB, "
        f"{result['read_bytes'] / 1e9:.1f} GB read from disk"
    )


def run_benchmark(node_count, args):
    directory = args.directory / f"{node_count}x{args.features}-{args.memory}"
    source, store = directory / "source", directory / "store"
    if not (directory / "preprocess.json").exists():
        generate_source(source, node_count, args.features)
    argv = ["preprocess", source, "--walks", 5, "--walk-sets", 1]
    result = measure_step(directory, "preprocess", argv, store, args.memory)
    if args.delete_source:
        remove_directories(source)
    arc_count, walk_bytes = result["arcs"], sum(path.stat().st_size for path in store.glob("walks-*/*/walks/c/*/*/*"))
    print(
        f"{node_count:,} nodes, {arc_count:,} arcs, {result['shards']} shards, {result['arcs_leaving_shard']:.1%} of "
        f"arcs cut; store {result['bytes'] / 1e9:.2f} GB, walks {walk_bytes / 1e9:.2f} GB"
    )
    print(f"  preprocess: {format_usage(result, arc_count)}")
    print(f"    {result['messages'].splitlines()[-1]}", flush=True)
    for paths in args.paths:
        argv = ["train", store, "--layers", 4, "--channels", 64, "--walk-length", 5, "--epochs", 1, "--paths", paths]
        run = measure_step(directory, paths, argv, directory / paths, args.memory)
        time_breakdown = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in run["seconds"].items())
        print(f"  train on {paths} paths and evaluate: {format_usage(run, arc_count)}")
        print(f"    test {run['test']:.4f} ({time_breakdown})", flush=True)
    if args.baseline:
        print(f"  features-only MLP: test {compute_mlp_accuracy(Store.open(store)):.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--features", type=int, default=64)
    parser.add_argument("--memory", default="3GiB")
    parser.add_argument("--paths", nargs="*", default=["stored"])
    parser.add_argument("--delete-source", action="store_true", help="free its disk space after preprocessing")
    parser.add_argument("--no-baseline", dest="baseline", action="store_false", help="skip the features-only MLP")
    args = parser.parse_args()
    for node_count in args.nodes:
        run_benchmark(node_count, args)


if __name__ == "__main__":
    main()
