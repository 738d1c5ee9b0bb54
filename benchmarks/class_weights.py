"""Validation PR-AUC and loss for each --class-weight, on a generated graph with 2% positives and on tables.

python benchmarks/class_weights.py [DIRECTORY_OF_TABLES ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from pathgcn.pipeline import preprocess
from pathgcn.trainer import train


def generate_rare_graph(node_count: int = 10_000) -> Data:
    """A node's risk is a noisy, nonlinear function of its own and its neighbours' features."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(node_count, 16)).astype(np.float32)
    sources, targets = rng.integers(node_count, size=(2, 3 * node_count))
    sources, targets = np.r_[sources, targets], np.r_[targets, sources]
    degrees = np.bincount(targets, minlength=node_count).clip(1)
    neighbour_means = np.bincount(targets, x[sources, 3], node_count) / degrees
    risk = x[:, 0] + 0.7 * x[:, 1] * x[:, 2] + 2 * neighbour_means + 0.7 * rng.normal(size=node_count)
    labels = (risk > np.quantile(risk, 0.98)).astype(np.int64)
    return Data(x=torch.tensor(x), edge_index=torch.tensor(np.stack([sources, targets])), y=torch.tensor(labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--channels", type=int)
    arguments = parser.parse_args()
    options = {"channels": arguments.channels, "threads": 1}
    for name, source in {**{path.name: path for path in arguments.tables}, "generated": generate_rare_graph()}.items():
        with tempfile.TemporaryDirectory() as directory:
            store = Path(directory, "store")
            preprocess(source, store, workers=1)
            for power in (0.0, 0.5, 1.0):
                results = [
                    train(store, Path(directory, f"{power}-{seed}"), class_weight=power, seed=seed, **options)
                    for seed in range(arguments.seeds)
                ]
                scores = [result["valid"] for result in results]
                loss = statistics.fmean(result["scores"]["valid"]["loss"] for result in results)
                summary = f"{statistics.fmean(scores):.4f} +- {statistics.pstdev(scores):.4f}, loss {loss:.4f}"
                print(f"{name}, --class-weight {power}: {results[0]['metric']} {summary}", flush=True)


if __name__ == "__main__":
    main()
