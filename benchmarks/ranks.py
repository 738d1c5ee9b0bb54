"""Compare a whole-graph step on one rank with `--parallel graph` on two. Each rank has one thread.

    python benchmarks/ranks.py STORE DIRECTORY [--device cuda] [--rounds 3] [--paths stored exact]

One rank and two alternate. A step's time is the median over a run's epochs after the first, so it includes any
wait for data.
Activations are the tensors that autograd keeps for the backward pass, without the weights and the features.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import sys
from pathlib import Path

from measure import measure_process
from timing import print_heading, print_row

EPOCHS = 6
PATH_MODES = ("stored", "fresh", "exact")


def train_and_count(store, out, options):
    """On each rank: train, counting the bytes that a step sends and keeps. Rank 0 prints the figures."""
    import torch
    import torch.distributed as dist

    from pathgcn.trainer import train
    from pathgcn.trainer.distributed.world import World
    from pathgcn.trainer.step import StepExecutor

    accumulate_gradients, start_all_to_all = StepExecutor.accumulate_gradients, World.start_all_to_all
    sent_bytes, counts = [], {}

    def count_sent_bytes(world, outgoing, *arguments):
        sent_bytes.append(outgoing.nbytes)
        return start_all_to_all(world, outgoing, *arguments)

    def count_step(executor, batch, *arguments, **keywords):
        sizes = {}

        def record_size(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        sent_bytes.clear()
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            accumulate_gradients(executor, batch, *arguments, **keywords)
        for tensor in (*executor.model.parameters(), batch.inputs.features.dense):
            sizes.pop(tensor.untyped_storage().data_ptr(), None)
        counts.update(activations=sum(sizes.values()), sent=sum(sent_bytes))

    StepExecutor.accumulate_gradients, World.start_all_to_all = count_step, count_sent_bytes
    rank_counts = [None] * int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl" if options["device"] == "cuda" else "gloo")
    train(store, out, walk_sets=1, epochs=EPOCHS, eval_every=EPOCHS, threads=1, parallel="graph", **options)
    dist.all_gather_object(rank_counts, counts)
    if dist.get_rank() == 0:
        ends = [json.loads(line)["time"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        figures = {
            "step": statistics.median(end - start for start, end in itertools.pairwise(ends)),
            "activations": max(counts["activations"] for counts in rank_counts),
            "sent": sum(counts["sent"] for counts in rank_counts),
        }
        print(json.dumps(figures))
    dist.destroy_process_group()


def measure_ranks(rank_count, store, out, options):
    shutil.rmtree(out, ignore_errors=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={rank_count}"]
    return measure_process(*launcher, "--master-addr=127.0.0.1", __file__, store, out, "--rank", json.dumps(options))


def compare_ranks(store, directory, device, round_count, path_modes=PATH_MODES):
    columns = "Paths", "One rank, ms", "Two ranks, ms", "Ratio in each round", "Activations, MB", "Ratio", "Sent, MB"
    print_heading("A step with `--parallel graph`", *columns)
    for paths in path_modes:
        options = {"paths": paths, "device": device}
        rounds = [
            [measure_ranks(count, store, directory / "ranks", options) for count in (1, 2)] for _ in range(round_count)
        ]
        steps = [1e3 * statistics.median(run["step"] for run in runs) for runs in zip(*rounds, strict=True)]
        ratios, (one, two) = ", ".join(f"{two['step'] / one['step']:.2f}" for one, two in rounds), rounds[0]
        activations = f"{one['activations'] / 1e6:.0f}, {two['activations'] / 1e6:.0f}"
        print_row(paths, *steps, ratios, activations, two["activations"] / one["activations"], two["sent"] / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--paths", nargs="+", choices=PATH_MODES, default=PATH_MODES)
    parser.add_argument("--rank", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        train_and_count(args.store, args.directory, args.rank)
    else:
        compare_ranks(args.store, args.directory, args.device, args.rounds, args.paths)


if __name__ == "__main__":
    main()
