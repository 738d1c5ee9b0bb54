"""The steps that --init-from needs to reach a fresh run's best validation score, on a graph that has grown by 5%.

python benchmarks/warm_start.py DATA/tables/amazon_photo DATA/heterophilous/minesweeper.npz [--work DIRECTORY]

The old graph lacks a random 5% of the nodes, with their edges. Every node keeps its role. Finished runs in --work are
reused.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pathgcn.pipeline import preprocess
from pathgcn.trainer import train
from pathgcn.trainer.run import Run

REMOVED_SHARE = 0.05


class Graph(NamedTuple):
    nodes: pd.DataFrame  # Row i has the id i.
    edges: pd.DataFrame
    features: sp.csr_array | np.ndarray
    metric: str | None = None


def read_graph(path: Path) -> Graph:
    """A directory of tables, or a binary task of Platonov et al. 2023 with its first split."""
    if path.is_dir():
        nodes, edges = (pd.read_parquet(path / f"{name}.parquet") for name in ("nodes", "edges"))
        return Graph(nodes, edges, sp.csr_array(sp.load_npz(path / "features.npz")))
    arrays = np.load(path)
    roles = np.select([arrays["train_masks"][0], arrays["val_masks"][0]], ["train", "valid"], "test")
    nodes = pd.DataFrame({"id": range(len(roles)), "label": arrays["node_labels"], "split": roles})
    return Graph(nodes, pd.DataFrame(arrays["edges"], columns=["source", "target"]), arrays["node_features"], "roc-auc")


def write_store(graph: Graph, is_kept: np.ndarray, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    store, edges = directory / "store", graph.edges
    if (store / "manifest.json").exists():
        return store
    graph.nodes[is_kept].to_parquet(directory / "nodes.parquet", index=False)
    edges[is_kept[edges["source"]] & is_kept[edges["target"]]].to_parquet(directory / "edges.parquet", index=False)
    is_sparse = sp.issparse(graph.features)
    features = directory / ("features.npz" if is_sparse else "features.npy")
    (sp.save_npz if is_sparse else np.save)(features, graph.features[is_kept])
    options: dict[str, Any] = {"nodes": directory / "nodes.parquet", "features": features, "feature_rows": "table"}
    preprocess(directory / "edges.parquet", store, workers=1, **options)
    return store


def read_validation_curve(location: Path) -> dict[int, float]:
    """The validation score by step."""
    run = Run(location)
    record = run.read_record()
    progress, metric = run.load_best_model(record).progress, record.settings.metric
    curve = {0: progress.initial_scores[metric]} if progress.initial_scores else {}
    return curve | {metrics.step: metrics.valid[metric] for metrics in progress.history if metrics.valid}


def count_steps(curve: dict[int, float], score: float) -> int | None:
    return next((step for step, value in curve.items() if value >= score), None)


def compare_runs(graph: Graph, seed: int, directory: Path) -> str:
    node_count = len(graph.nodes)
    is_kept = np.random.default_rng(seed).permutation(node_count) >= REMOVED_SHARE * node_count
    old_store = write_store(graph, is_kept, directory / f"old-{seed}")
    store = write_store(graph, np.ones(node_count, bool), directory / "grown")
    old_run, fresh_run, warm_run = (directory / f"{name}-run-{seed}" for name in ("old", "fresh", "warm"))
    train(old_store, old_run, seed=seed, metric=graph.metric, threads=1)
    fresh = train(store, fresh_run, seed=seed, metric=graph.metric, threads=1)
    warm = train(store, warm_run, init_from=old_run, threads=1)
    fresh_curve, warm_curve = read_validation_curve(fresh_run), read_validation_curve(warm_run)
    target = max(fresh_curve.values())
    fresh_steps, warm_steps = count_steps(fresh_curve, target), count_steps(warm_curve, target)
    assert fresh_steps is not None
    quarter_score = max(score for step, score in warm_curve.items() if 4 * step <= fresh_steps)
    cells = [
        f"{target:.4f}",
        fresh_steps,
        f"{warm_curve[0]:.4f}",
        f"{quarter_score:.4f}",
        count_steps(fresh_curve, quarter_score) or "never",
        f"{warm['valid']:.4f}",
        "never" if warm_steps is None else warm_steps,
        "met" if quarter_score >= target else "missed",
        f"{fresh['test']:.4f}, {warm['test']:.4f}",
    ]
    return " | ".join(map(str, cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    print(
        "| Graph | Seed | Fresh best | Its step | Warm at step 0 | Warm within a quarter "
        "| Fresh steps to that | Warm best | Warm steps to fresh best | Target | Test: fresh, warm |\n"
        + "| --- " * 11
        + "|"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        for path in arguments.graphs:
            graph, directory = read_graph(path), Path(arguments.work or temporary_directory, path.stem)
            for seed in range(arguments.seeds):
                print(f"| {path.stem} | {seed} | {compare_runs(graph, seed, directory)} |", flush=True)


if __name__ == "__main__":
    main()
