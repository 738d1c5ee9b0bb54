"""Compare pathgcn with no flags to gradient boosting on hand-made features, by PR-AUC on the same splits.

    python benchmarks/transactions.py DIRECTORY [--accounts 20000] [--seeds 3] [--amazon-fraud TABLES]

The generated tables differ with the seed. TABLES holds `nodes.parquet`, with a `split` column, and `edges.parquet`.
Boosting's settings and number of trees are chosen on the validation rows. Finished steps in DIRECTORY are reused.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from measure import load_or_measure
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score
from threadpoolctl import threadpool_limits
from transaction_tables import FIRST_DAY, write_tables

from pathgcn.pipeline import Store
from pathgcn.pipeline.store.reader import TEST, TRAIN, VALID


def parse_days(text):
    return (pd.to_datetime(text) - FIRST_DAY) / pd.Timedelta(days=1)


def build_account_features(account_path, transaction_path):
    """An analyst's features and the labels, by id. They leave out the id, the memo and the leaking flag."""
    accounts, transactions = pd.read_csv(account_path, index_col="id"), pd.read_csv(transaction_path)
    accounts = accounts.assign(opened=parse_days(accounts["opened"]), country=accounts["country"].astype("category"))
    transactions["day"] = parse_days(transactions["time"])
    blocks = [accounts.drop(columns="label")]
    for direction, own, other in (("in", "to_account", "from_account"), ("out", "from_account", "to_account")):
        groups = transactions.assign(other_opened=transactions[other].map(accounts["opened"])).groupby(own)
        block = groups["amount"].agg(["size", "sum", "mean", "median", "min", "max", "std"])
        block["first"], block["last"] = groups["day"].min(), groups["day"].max()
        block["span"] = block["last"] - block["first"]
        block["rate"] = block["size"] / (block["span"] + 1)
        block["counterparties"], block["other_opened"] = groups[other].nunique(), groups["other_opened"].mean()
        shares = pd.crosstab(transactions[own], transactions["channel"], normalize="index")
        blocks.append(block.join(shares).add_prefix(f"{direction}_"))
    features = blocks[0].join(blocks[1:])
    totals = features[["in_size", "out_size", "in_sum", "out_sum"]].fillna(0)
    features[totals.columns] = totals
    features["size_ratio"] = (totals["in_size"] + 1) / (totals["out_size"] + 1)
    features["sum_ratio"] = (totals["in_sum"] + 1) / (totals["out_sum"] + 1)
    return features, accounts["label"]


def read_roles(store_path):
    """Each node's role in the default split, by id."""
    store = Store.open(store_path)
    return pd.concat(
        pd.Series(
            store.read_labels(shard, store.splits[0])[1], store.shard("graph", shard).read_table()["id"].to_pylist()
        )
        for shard in range(store.shard_count)
    )


def score_boosting(features, labels, roles, seed):
    """The validation and test PR-AUC of the candidate that is best on validation."""
    train, valid, test = (roles.index[roles == role] for role in (TRAIN, VALID, TEST))
    scores = []
    for leaf_count, class_weight in itertools.product((4, 31), (None, "balanced")):
        model = HistGradientBoostingClassifier(
            learning_rate=0.05,
            max_iter=300,
            max_leaf_nodes=leaf_count,
            max_features=0.5,
            l2_regularization=1.0,
            early_stopping=False,
            class_weight=class_weight,
            random_state=seed,
        ).fit(features.loc[train], labels[train])
        stages = zip(*(model.staged_decision_function(features.loc[rows]) for rows in (valid, test)), strict=True)
        scores += [
            (average_precision_score(labels[valid], valid_scores), average_precision_score(labels[test], test_scores))
            for valid_scores, test_scores in itertools.islice(stages, 9, None, 10)
        ]
    return max(scores, key=lambda score: score[0])


def score_pathgcn(directory, edge_path, node_path, labels, seed, threads):
    """The validation and test PR-AUC of the predictions, and the roles. The seed and the threads are the only flags."""
    store, run, predictions = directory / "store", directory / "run", directory / "predictions.parquet"
    load_or_measure(directory / "preprocess.json", "preprocess", edge_path, "--nodes", node_path, "--out", store)
    load_or_measure(directory / "train.json", "train", store, "--out", run, "--seed", seed, "--threads", threads)
    load_or_measure(directory / "predict.json", "predict", run, "--out", predictions, "--threads", threads)
    scores, roles = pd.read_parquet(predictions).set_index("id")["probability_1"], read_roles(store)
    rows = (roles.index[roles == role] for role in (VALID, TEST))
    return [average_precision_score(labels[index], scores[index]) for index in rows], roles


def compare_models(directory, edge_path, node_path, features, labels, seed, threads):
    own_scores, roles = score_pathgcn(directory, edge_path, node_path, labels, seed, threads)
    with threadpool_limits(threads):
        scores = 100 * np.array([*own_scores, *score_boosting(features, labels, roles, seed)])
    print(f"{directory.name}: pathgcn, boosting (validation, test): {scores.round(1)}", flush=True)
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--accounts", type=int, default=20_000, help="0 skips the generated tables")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--amazon-fraud", type=Path)
    args = parser.parse_args()
    results = {}
    for seed in range(args.seeds):
        if args.accounts:
            directory = args.directory / f"transactions-{seed}"
            node_path, edge_path = write_tables(directory, args.accounts, seed)
            features, labels = build_account_features(node_path, edge_path)
            scores = compare_models(directory, edge_path, node_path, features, labels, seed, args.threads)
            results.setdefault("Accounts and transactions", []).append(scores)
        if args.amazon_fraud:
            node_path, edge_path = args.amazon_fraud / "nodes.parquet", args.amazon_fraud / "edges.parquet"
            nodes, directory = pd.read_parquet(node_path).set_index("id"), args.directory / f"amazon-{seed}"
            directory.mkdir(parents=True, exist_ok=True)
            features = nodes.drop(columns=["label", "split"])
            scores = compare_models(directory, edge_path, node_path, features, nodes["label"], seed, args.threads)
            results.setdefault("Amazon fraud", []).append(scores)
    print("| Set | pathgcn, validation | pathgcn, test | Boosting, validation | Boosting, test |")
    print("| --- | --- | --- | --- | --- |")
    for name, scores in results.items():
        cells = [f"{column.mean():.1f} ± {column.std():.1f}" for column in np.transpose(scores)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
