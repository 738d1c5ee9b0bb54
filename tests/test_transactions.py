"""Raw accounts and transactions become predictions with no flags."""

import pandas as pd
from sklearn.metrics import average_precision_score
from table_stores import read_columns
from transaction_tables import write_tables
from transactions import read_roles

from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.store.reader import TRAIN
from pathgcn.trainer import predict, train


def test_transactions_rank_held_out_fraud(tmp_path):
    node_path, edge_path = write_tables(tmp_path, 4000, seed=7)
    preprocess(edge_path, tmp_path / "store", nodes=node_path)
    columns = read_columns(Store.open(tmp_path / "store"), "edges")
    assert {name for name, column in columns.items() if column.role == "feature"} == {"amount", "time", "channel"}
    train(tmp_path / "store", tmp_path / "run", epochs=30, threads=1)
    predict(tmp_path / "run", tmp_path / "predictions.csv")
    roles = read_roles(tmp_path / "store")
    held_out = roles.index[roles != TRAIN]
    labels = pd.read_csv(node_path, index_col="id")["label"][held_out]
    scores = pd.read_csv(tmp_path / "predictions.csv", index_col="id")["probability_1"][held_out]
    assert average_precision_score(labels, scores) > 10 * labels.mean()
