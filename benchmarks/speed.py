"""Time pathgcn beside its peers, on the same threads and data, and print the tables of docs/speed.md.

    python benchmarks/speed.py DATA DIRECTORY [SECTION...] [--pyg PYTHON] [--dgl PYTHON] [--device cuda]

DATA holds the data sets and DIRECTORY is for stores. --pyg and --dgl name the interpreters of the compiled peers'
environments, which scripts/peers makes. With --device cuda only the sections that use the device run.
"""

import argparse
import warnings
from pathlib import Path

import numba
import speed_jobs
import speed_operator
import speed_steps
import speed_walks
import torch
import torch_geometric

from pathgcn.trainer.config import Compute
from pathgcn.trainer.distributed.world import init_process_group
from pathgcn.trainer.runtime import set_allocator_variables

DEVICE_SECTIONS = {
    "limits": speed_operator.benchmark_hardware,
    "operator": speed_operator.benchmark_sampled_operator,
    "exact": speed_operator.benchmark_exact_operator,
    "widths": speed_operator.benchmark_widths,
    "steps": speed_steps.benchmark_steps,
    "layer": speed_steps.benchmark_layer,
    "graphs": speed_steps.benchmark_graph_epochs,
    "memory": speed_steps.benchmark_memory,
}
HOST_SECTIONS = {
    "walks": speed_walks.benchmark_walks,
    "commands": speed_jobs.benchmark_commands,
    "ppi": speed_jobs.benchmark_ppi,
    "million": speed_jobs.benchmark_million_nodes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(DEVICE_SECTIONS | HOST_SECTIONS))
    parser.add_argument("--pyg", default=".peers/pyg/bin/python")
    parser.add_argument("--dgl", default=".peers/dgl/bin/python")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_intermixed_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Sparse")
    set_allocator_variables()  # The trainer's allocator settings apply to the peers in this process too.
    with init_process_group(Compute(device=args.device)):
        versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, numba, torch_geometric))
        print(f"{versions}; {args.device}, {torch.get_num_threads()} threads")
        for section in args.sections or (DEVICE_SECTIONS | HOST_SECTIONS if args.device == "cpu" else DEVICE_SECTIONS):
            torch.manual_seed(0)
            (DEVICE_SECTIONS | HOST_SECTIONS)[section](args)


if __name__ == "__main__":
    main()
