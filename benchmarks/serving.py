"""The latency of one request to a loaded model, from pandas tables to probabilities.

    python benchmarks/serving.py [--nodes 200 20000] [--seconds 5] [--threads 1]

A raw request is new accounts with 10 transactions each, as `transaction_tables.py` makes them: text ids, gaps, dates as
text, categories and three edge columns. A plain one has only the accounts' numbers and the edges' ends. The model has
the default settings. The peers are PyG models of its depth and width, with the pandas code that a user would write for
similar inputs. Latency does not depend on their weights, so they are untrained.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from timing import print_heading, print_row
from torch_geometric.nn import GCN, GraphSAGE
from torch_geometric.utils import to_undirected
from transaction_tables import CHANNELS, generate_tables

from pathgcn.pipeline import preprocess
from pathgcn.trainer import Predictor, export, train

TRAINING_ACCOUNTS = 5000
COUNTRIES = ["DE", "FR", "GB", "NL", "PL", "ES"]
NUMBER_COLUMNS = ["age", "income", "balance", "verified"]
EPOCH = pd.Timestamp("1970-01-01")


def generate_plain_tables(node_count, seed):
    accounts, transactions = generate_tables(node_count, seed)
    return accounts.drop(columns=["opened", "country"]), transactions[["from_account", "to_account"]]


def train_predictor(directory, accounts, transactions):
    preprocess(transactions, directory / "store", nodes=accounts, walk_sets=1)
    train(directory / "store", directory / "run", epochs=2)
    export(directory / "run", directory / "model.pathgcn")
    return Predictor.load(directory / "model.pathgcn")


def count_days(dates):
    return (pd.to_datetime(dates, format="ISO8601") - EPOCH) / pd.Timedelta(days=1)


def build_features(accounts, transactions):
    """The accounts' columns and the aggregates of their transactions, unscaled."""
    accounts = accounts.set_index("id")
    if "opened" not in accounts:
        return accounts[NUMBER_COLUMNS].to_numpy(np.float32)
    blocks = [accounts[NUMBER_COLUMNS], count_days(accounts["opened"])]
    blocks.append(pd.get_dummies(accounts["country"].astype(pd.CategoricalDtype(COUNTRIES))))
    shares = pd.get_dummies(transactions["channel"].astype(pd.CategoricalDtype(CHANNELS)))
    days = count_days(transactions["time"])
    for end in (transactions["to_account"], transactions["from_account"]):
        blocks.append(transactions["amount"].groupby(end).agg(["size", "sum", "mean", "min", "max", "std"]))
        blocks += [days.groupby(end).agg(["min", "max"]), shares.groupby(end).mean()]
    return pd.concat(blocks, axis=1).reindex(accounts.index).to_numpy(np.float32)


def create_peer(model_class, model, accounts, transactions):
    """A function from a request's tables to probabilities."""
    features = build_features(accounts, transactions)
    mean, std = np.nanmean(features, 0), np.nanstd(features, 0)
    network = model_class(len(mean), model.weights.shape[1], model.num_layers, 2).eval()

    @torch.no_grad()
    def predict(transactions, accounts):
        x = torch.from_numpy(np.nan_to_num((build_features(accounts, transactions) - mean) / std))
        ids = pd.Index(accounts["id"])
        ends = np.stack([ids.get_indexer(transactions[name]) for name in ("from_account", "to_account")])
        logits = network(x, to_undirected(torch.from_numpy(ends), num_nodes=len(ids)))
        return pd.DataFrame({"id": ids, "probability": logits.softmax(1)[:, 1].numpy()})

    return predict


def measure_latencies(predict, requests, seconds, clock=time.perf_counter):
    """Milliseconds, of at least 20 calls after one that warms up."""
    predict(*requests[0])
    latencies = []
    while len(latencies) < 20 or sum(latencies) < seconds:
        start = clock()
        predict(*requests[len(latencies) % len(requests)])
        latencies.append(clock() - start)
    return 1e3 * np.array(latencies)


def measure_serving(kind, generate, node_counts, seconds, clock):
    """Print a table of the median and the 90th percentile."""
    accounts, transactions = generate(TRAINING_ACCOUNTS, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        predictor = train_predictor(Path(directory), accounts, transactions)
    model = predictor.model
    systems = {"pathgcn Predictor": predictor.predict} | {
        f"pandas and PyG {model_class.__name__}": create_peer(model_class, model, accounts, transactions)
        for model_class in (GCN, GraphSAGE)
    }
    title = f"One {kind} request: {model.num_layers} layers of {model.weights.shape[1]} channels, k={model.length}"
    print_heading(title, "Nodes", "Edges", "System", "Median, ms", "p90, ms")
    for node_count in node_counts:
        requests = [generate(node_count, seed)[::-1] for seed in range(1, 6)]
        for name, predict in systems.items():
            latencies = measure_latencies(predict, requests, seconds, clock)
            print_row(f"{node_count:,}", f"{len(requests[0][0]):,}", name, *np.percentile(latencies, [50, 90]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 20_000])
    parser.add_argument("--seconds", type=float, default=5.0, help="for each row")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, on a host that other jobs share")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    clock = time.process_time if args.cpu_time else time.perf_counter
    for kind, generate in (("plain", generate_plain_tables), ("raw", generate_tables)):
        measure_serving(kind, generate, args.nodes, args.seconds, clock)


if __name__ == "__main__":
    main()
