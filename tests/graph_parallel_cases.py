"""As one rank, train a small run for each block and `--paths` mode: `graph_parallel_cases.py STORES OUT DEVICE`."""

import itertools
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from pathgcn.trainer import predict, train
from pathgcn.trainer.memory import InferencePlan, MemoryPlan

_COMMON = {"layers": 3, "channels": 24, "epochs": 12, "walk_length": 4, "threads": 1, "precision": "float32"}
_DROPOUT = {"dropout": 0.4, "input_dropout": 0.2, "node_dropout": 0.1}
CASES = {
    f"{block}-{paths}": (
        ("dense", "sparse")[index % 2],
        _COMMON | _DROPOUT | {"block": block, "paths": paths, "consistency": index % 4 // 2, "recompute": index > 5},
    )
    for index, (block, paths) in enumerate(
        itertools.product(("residual", "initial", "bare"), ("stored", "fresh", "exact"))
    )
}
LAYERWISE_CASES = ("residual-stored", "initial-fresh", "bare-stored")  # Those on the store of several shards.


def main(stores, out, device):
    backend = "gloo"
    if device == "cuda" and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"]):
        backend = "nccl"
    elif device == "cuda":  # NCCL needs a GPU for each rank, and Gloo lets them share one.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, Path(out, "rendezvous").as_uri(), timedelta(minutes=5), size, rank)
    for name, (store_name, options) in CASES.items():
        train(Path(stores, store_name), Path(out, name), device=device, **options)
    with mock.patch.object(
        MemoryPlan, "plan_inference", return_value=InferencePlan("layerwise", 0, tile_bytes=100_000)
    ):
        for name in LAYERWISE_CASES:
            predict(Path(out, name), Path(out, f"{name}.parquet"), device=device, scratch=Path(out, "scratch"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
