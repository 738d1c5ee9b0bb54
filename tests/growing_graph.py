"""The first nodes of one graph, as stores and as runs on them."""

import numpy as np
from graph_tables import create_store
from support import TINY_MODEL

from pathgcn.trainer import train
from pathgcn.trainer.run import Run

NODE_COUNT = 240
OLD_NODE_COUNT = 200
OPTIONS = TINY_MODEL | {"epochs": 10, "lr": 0.03, "eval_every": 2}
FROZEN = {"lr": 0.0, "epochs": 1, "threads": 1}  # The run ends with its initial weights.


def draw_roles(seed):
    return np.random.default_rng([seed, 2]).choice(["train", "valid", "train", "test"], NODE_COUNT)


def draw_columns(seed=0):
    rng = np.random.default_rng(seed)
    columns = {"id": np.arange(NODE_COUNT), "x": rng.normal(size=NODE_COUNT), "y": rng.lognormal(0, 2, NODE_COUNT)}
    columns |= {"colour": rng.choice(["green", "red"], NODE_COUNT), "shape": rng.choice(["disc", "ring"], NODE_COUNT)}
    return columns | {"label": np.where(columns["x"] > 0, "high", "low"), "split": draw_roles(0)}


def write_graph(path, columns, node_count=NODE_COUNT, seed=0, **options):
    edges = np.random.default_rng([seed, 1]).integers(NODE_COUNT, size=(2 * NODE_COUNT, 2))
    columns = {name: values[:node_count] for name, values in columns.items()}
    return create_store(path, columns, edges[edges.max(1) < node_count], **{"shard_nodes": 80} | options)


def train_old_run(directory, columns, **options):
    train(write_graph(directory / "old-store", columns, OLD_NODE_COUNT, **options), directory / "old", **OPTIONS)
    return directory / "old"


def read_record(run):
    return Run(run).read_record()
