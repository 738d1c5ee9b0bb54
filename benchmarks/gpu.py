"""Time pathgcn beside stock PyG and PyTorch on one GPU, from generated data, and print docs/results/gpu.md.

python benchmarks/gpu.py DIRECTORY [SECTION...]
"""

import argparse
import warnings
from pathlib import Path

import gpu_jobs
import gpu_operator
import gpu_steps
import ranks
import speed_operator
import speed_steps
import torch
import torch_geometric
import triton

from pathgcn.pipeline import preprocess


def benchmark_ranks(args):
    if torch.cuda.device_count() < 2:
        print("\n`--parallel graph` was not timed: NCCL needs two GPUs.")
        return
    store = args.directory / "ranks-store"
    preprocess("synthetic:nodes=1000000,degree=20,features=100", store, walk_sets=2)
    ranks.compare_ranks(store, args.directory, "cuda", round_count=1)


SECTIONS = {
    "limits": speed_operator.benchmark_hardware,
    "operator": gpu_operator.benchmark_operators,
    "steps": gpu_steps.benchmark_steps,
    "layer": speed_steps.benchmark_layer,
    "graphs": gpu_steps.benchmark_graph_epoch,
    "jobs": gpu_jobs.benchmark_jobs,
    "ranks": benchmark_ranks,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="For the generated stores.")
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--no-compile", action="store_true", help="Leave out the peers' torch.compile forms.")
    parser.set_defaults(device="cuda")
    args = parser.parse_intermixed_args()
    warnings.filterwarnings("ignore", "Sparse")
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, triton, torch_geometric))
    print(f"# GPU results\n\n`scripts/gpu` wrote this page on an {torch.cuda.get_device_name()}, with {versions}.")
    print("[GPUs](../gpu.md) gives the method.")
    for section in args.sections or SECTIONS:
        torch.manual_seed(0)
        SECTIONS[section](args)


if __name__ == "__main__":
    main()
