"""`Predictor` and `predict --source` against `predict` on a store."""

import functools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
from serving_tables import assert_same_predictions, create_tables, select_subgraph, write_tables
from support import create_ring_graph

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.trainer import Predictor, export, predict, train

MODEL = {
    "layers": 2,
    "channels": 8,
    "epochs": 2,
    "walk_length": 2,
    "block": "residual",
    "consistency": 0.0,
    "threads": 1,
}
ENDS = {"source_column": "payer", "target_column": "payee"}
CASES = {
    "rare classes": ({}, ENDS | {"shard_nodes": 100}, {"counts": True}),
    "directed regression": ({}, ENDS | {"directed": True, "numeric": "weight"}, {"degree_power": 0.5}),
    "graphs": ({"graph_size": 6}, ENDS | {"graph_column": "ring", "folds": 2, "shard_nodes": 100}, {"counts": True}),
    "nodes of graphs": ({"graph_size": 6}, ENDS | {"graph_column": "ring", "directed": True}, {}),
}


class Trained(NamedTuple):
    directory: Path
    predictor: Predictor
    expected: pa.Table

    @property
    def file(self):
        return self.directory / "model.pathgcn"

    def predict_source(self, directory, **options):
        predict(self.file, directory / "out.parquet", embeddings=True, scratch=directory / "scratch", **options)
        return pq.read_table(directory / "out.parquet")


def train_and_export(directory, source, options, settings=None):
    """The store and the run are deleted, so that only the exported file can be used."""
    store, run = directory / "store", directory / "run"
    preprocess(source, store, walk_sets=1, walks=2, **options)
    train(store, run, **MODEL | (settings or {}))
    predict(run, directory / "expected.parquet", embeddings=True)
    shutil.rmtree(store)
    export(run, directory / "model.pathgcn")
    shutil.rmtree(run)
    return Trained(
        directory, Predictor.load(directory / "model.pathgcn"), pq.read_table(directory / "expected.parquet")
    )


def train_on_tables(directory, edges, nodes, options, settings=None):
    files = write_tables(directory, edges, nodes)
    return train_and_export(directory, files.pop("source"), files | options, settings)


@pytest.fixture(scope="module")
def load_case(tmp_path_factory):
    @functools.cache
    def load(name):
        table_options, options, settings = CASES[name]
        edges, nodes = create_tables(**table_options)
        rows = np.arange(len(nodes))
        labels = {
            "rare classes": np.where(rows % 13 == 0, "fraud", "fine"),
            "directed regression": np.sin(rows),
            "graphs": np.array(["a", "b", "c"])[rows // 6 % 3],
            "nodes of graphs": np.array(["['a']", "['a', 'b']", "[]", "['b']"])[rows % 4],
        }[name]
        trained = train_on_tables(tmp_path_factory.mktemp("case"), edges, nodes.assign(label=labels), options, settings)
        return trained, edges, nodes

    return load


@pytest.fixture
def accounts(load_case):
    return load_case("rare classes")


def shuffle_table(table):
    return table.sample(frac=1, random_state=0).iloc[:, ::-1].rename(columns=str.upper)


@pytest.mark.parametrize("name", CASES)
def test_raw_tables_match_predict(name, load_case, tmp_path):
    trained, edges, nodes = load_case(name)
    edges, nodes = shuffle_table(edges), shuffle_table(nodes).assign(split="x", label=[{}, 1] * 120)
    assert_same_predictions(trained.predictor.predict(edges, nodes, embeddings=True), trained.expected)
    arrow_tables = pa.Table.from_pandas(edges), pa.Table.from_pandas(nodes.drop(columns="label"))
    assert_same_predictions(trained.predictor.predict(*arrow_tables), trained.expected.drop_columns("embedding"))
    assert_same_predictions(trained.predict_source(tmp_path, **write_tables(tmp_path, edges, nodes)), trained.expected)
    assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize("name", CASES)
def test_ids_select_rows_in_the_given_order(name, load_case, tmp_path):
    trained, edges, nodes = load_case(name)
    for rows in ([17, 3, 17, 30], list(range(len(trained.expected)))[::-1]):  # A small receptive field, and all nodes.
        expected = trained.expected.take(rows)
        table = expected.select(["id", "graph"] if name == "nodes of graphs" else ["id"])
        ids = table if name == "nodes of graphs" else table["id"].to_pylist()
        assert_same_predictions(trained.predictor.predict(edges, nodes, ids, embeddings=True), expected)
    assert_same_predictions(trained.predictor.predict(edges, nodes, ids[:0], embeddings=True), expected[:0])
    table[:5].to_pandas().to_csv(tmp_path / "ids.csv", index=False)
    actual = trained.predict_source(tmp_path, ids=tmp_path / "ids.csv", **write_tables(tmp_path, edges, nodes))
    assert_same_predictions(actual, expected[:5])


def test_new_process_needs_only_the_exported_file(accounts, tmp_path):
    trained, edges, nodes = accounts
    write_tables(tmp_path, edges, nodes)
    shutil.copy(trained.file, tmp_path)
    code = """
import sys, pandas as pd, pyarrow.parquet as pq
from pathgcn.cli.main import main
from pathgcn.trainer import Predictor
tables = pd.read_csv("edges.csv"), pd.read_csv("nodes.csv")
pq.write_table(Predictor.load("model.pathgcn").predict(*tables, embeddings=True), "python.parquet")
assert "ray" not in sys.modules
main("predict model.pathgcn --source edges.csv --nodes nodes.csv --embeddings --scratch . --out cli.parquet".split())
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for name in ("python.parquet", "cli.parquet"):
        assert_same_predictions(pq.read_table(tmp_path / name), trained.expected)


def test_subset_is_read_by_the_training_schema(tmp_path):
    """Alone, these rows would give integer ids, numbers for categories, categories for text and other dates."""
    edges, nodes = create_tables()
    ids = ["900", "901", "902"]
    columns = {"income": np.nan, "branch": ["12", "15", "12"], "joined": ["01/02/2024", "03/04/2024", "01/02/2024"]}
    columns |= {"seen": "2024-05-06", "active": "Y", "note": "late", "tags": "[]", "profile": "[1, 2, 3]"}
    new_nodes = pd.DataFrame({"Account_ID": ids} | columns)
    columns = {"weight": [1, 2], "amount": np.nan, "channel": "5", "shop_id": [1, 2], "paid": "02/01/2024"}
    new_edges = pd.DataFrame({"payer": ids[:2], "payee": ids[1:]} | columns)
    nodes = pd.concat([nodes, new_nodes]).assign(label=np.arange(243) % 3)
    trained = train_on_tables(tmp_path, pd.concat([edges, new_edges]), nodes, ENDS)
    expected = trained.expected.filter(pa.compute.field("id").isin(ids))
    files = write_tables(tmp_path / "subset", new_edges, new_nodes)
    assert_same_predictions(trained.predict_source(tmp_path, **files), expected)
    edges, nodes = map(pd.read_csv, files.values())
    assert nodes["branch"].dtype == edges["channel"].dtype == np.int64
    assert_same_predictions(trained.predictor.predict(edges, nodes, embeddings=True), expected)
    nodes = nodes.assign(joined=pd.to_datetime(nodes["joined"]), active=True, profile=[[1, 2, 3]] * 3, income=None)
    assert_same_predictions(trained.predictor.predict(edges, nodes.set_index("Account_ID"), embeddings=True), expected)


def test_nodes_without_edges_are_isolated(accounts):
    trained, edges, nodes = accounts
    zero_weights = trained.predictor.predict(edges.assign(weight=0), nodes)
    assert_same_predictions(trained.predictor.predict(edges[:0], nodes), zero_weights)


BAD_TABLES = {
    "lacks the column 'income', which": lambda edges, nodes: (edges, nodes.drop(columns="income")),
    "lacks the id column 'Account_ID'": lambda edges, nodes: (edges, nodes.drop(columns="Account_ID")),
    "lacks the column 'amount'": lambda edges, nodes: (edges.drop(columns="amount"), nodes),
    "lacks the column 'weight'": lambda edges, nodes: (edges.drop(columns="weight"), nodes),
    "lacks the column 'payee'": lambda edges, nodes: (edges.drop(columns="payee"), nodes),
    "needs a node table": lambda edges, nodes: (edges, None),
    "the id '0' is not among the nodes": lambda edges, nodes: (edges, nodes[1:]),
    "the id 'u1' is repeated from": lambda edges, nodes: (edges, pd.concat([nodes, nodes[1:2]])),
    "is empty": lambda edges, nodes: (edges[:0], nodes[:0]),
    "column 'income': 'high' is not a number": lambda edges, nodes: (edges, nodes.assign(income="high")),
    "'1,234' is ambiguous": lambda edges, nodes: (edges.assign(amount="1,234"), nodes),
    "'maybe' is neither true nor false": lambda edges, nodes: (edges, nodes.assign(active="maybe")),
    "'25/01/2024' is not a date in the order mdy": lambda edges, nodes: (edges, nodes.assign(joined="25/01/2024")),
    "'01/02/2024' is not a date with a certain order": lambda edges, nodes: (edges, nodes.assign(seen="01/02/2024")),
    "may or may not be the category '007'": lambda edges, nodes: (edges, nodes.assign(branch=7)),
    "240 of the 240 values of 'branch'": lambda edges, nodes: (edges, nodes.assign(branch="North")),
    "--allow-unseen edges.channel": lambda edges, nodes: (edges.assign(channel="Web"), nodes),
    "does not have 3 numbers": lambda edges, nodes: (edges, nodes.assign(profile="[1, 2]")),
}


@pytest.mark.parametrize("message", BAD_TABLES)
def test_bad_tables_are_rejected(message, accounts, tmp_path):
    trained, edges, nodes = accounts
    tables = BAD_TABLES[message](edges, nodes)
    with pytest.raises(PathGCNError, match=message):
        trained.predictor.predict(*tables)
    if "007" not in message:  # In a CSV file, 7 is text.
        with pytest.raises(PathGCNError, match=message):
            trained.predict_source(tmp_path, **write_tables(tmp_path, *tables))
        assert list(tmp_path.glob("scratch/*")) == []


def test_bad_arguments_are_rejected(accounts, tmp_path):
    trained, edges, nodes = accounts
    for message, arguments in {
        "ids, row 2: the tables have no node 'u0'": {"ids": ["u1", "u0"]},
        "ids must be a list": {"ids": "u1"},
        "without a matrix of features": {"features": np.zeros((240, 2))},
        "Expected a DataFrame": {"nodes": "nodes.csv"},
        "has the type timestamp": {"nodes": nodes.assign(income=pd.Timestamp("2024-01-01"))},
        "has the type list": {"edges": edges.assign(channel=[["web"]] * len(edges))},
    }.items():
        with pytest.raises(PathGCNError, match=message):
            trained.predictor.predict(**{"edges": edges, "nodes": nodes} | arguments)
    with pytest.raises(PathGCNError, match="line 242 looks like a row of totals"):
        files = write_tables(tmp_path, edges, pd.concat([nodes, pd.DataFrame({"Account_ID": ["Total"]})]))
        trained.predict_source(tmp_path, **files)
    with pytest.raises(PathGCNError, match="--nodes needs the edges"):
        trained.predict_source(tmp_path, nodes="nodes.csv")
    with pytest.raises(PathGCNError, match="no store of its own"):
        trained.predict_source(tmp_path)


def test_unseen_categories_count_as_none(accounts, tmp_path):
    trained, edges, nodes = accounts
    predictor, allowed = trained.predictor, "branch,edges.channel"
    expected = predictor.predict(edges.assign(channel=None), nodes.assign(branch=None), embeddings=True)
    tables = edges.assign(channel="app"), nodes.assign(branch="new")
    assert_same_predictions(predictor.predict(*tables, embeddings=True, allow_unseen=allowed), expected)
    actual = trained.predict_source(tmp_path, allow_unseen=allowed, **write_tables(tmp_path, *tables))
    assert_same_predictions(actual, expected)
    assert len(predictor.predict(*select_subgraph(*tables, nodes.index < 3))) == 3


def test_threads_share_a_predictor_and_leave_torch_unchanged(accounts):
    trained, edges, nodes = accounts
    state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    predictor = Predictor.load(trained.file)
    requests = [select_subgraph(edges, nodes, nodes.index // 24 == block) for block in range(10)] * 2
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda request: predictor.predict(*request, embeddings=True), requests))
    assert_same_predictions(pa.concat_tables(tables[10:]).sort_by("id"), trained.expected)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.is_grad_enabled() and torch.get_num_threads() == thread_count
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_predictions(predictor.predict(edges, nodes, embeddings=True), trained.expected)


@pytest.mark.parametrize("is_inductive", [False, True])
def test_generated_features_need_no_node_table(is_inductive, tmp_path):
    edges, nodes = create_tables()
    labels = nodes[["Account_ID"]].assign(label=np.arange(240) % 2)[:200]
    trained = train_on_tables(
        tmp_path, edges, labels, ENDS | {"inductive": is_inductive, "shard_nodes": 100, "seed": 3}
    )
    assert_same_predictions(trained.predictor.predict(edges, embeddings=True), trained.expected)
    assert_same_predictions(trained.predictor.predict(edges, labels[["Account_ID"]], embeddings=True), trained.expected)
    assert_same_predictions(trained.predict_source(tmp_path, source=tmp_path / "edges.csv"), trained.expected)
    if is_inductive:
        assert len(trained.predictor.predict(edges[:1].assign(payee="new"))) == 2
        with pytest.raises(PathGCNError, match="has no edges"):
            trained.predictor.predict(edges[:0])
        return
    with pytest.raises(PathGCNError, match="positions in its own graph"):
        trained.predictor.predict(edges[20:])
    with pytest.raises(PathGCNError, match="positions in its own graph"):
        trained.predict_source(tmp_path, **write_tables(tmp_path / "other", edges[20:]))


@pytest.mark.parametrize("unknown_nodes", ["add", "drop"])
def test_headerless_files_and_a_feature_matrix(unknown_nodes, tmp_path):
    rng = np.random.default_rng(0)
    edges = pd.DataFrame({0: rng.integers(100, 165, size=200), 1: rng.integers(100, 165, size=200), 2: rng.random(200)})
    nodes = pd.DataFrame({0: np.arange(160, 100, -1), 1: rng.random(60), 2: rng.choice(["a", "b"], 60)})
    matrix = rng.normal(size=(60, 4))
    files = {"source": tmp_path / "edges.txt", "nodes": tmp_path / "nodes.txt", "features": tmp_path / "x.npy"}
    edges.to_csv(files["source"], header=False, index=False)
    nodes.to_csv(files["nodes"], header=False, index=False)
    np.save(files["features"], matrix)
    options = {"nodes": files["nodes"], "features": files["features"], "unknown_nodes": unknown_nodes, "float16": True}
    trained = train_and_export(tmp_path, files["source"], options)
    for features in (matrix, sp.csr_array(matrix), files["features"]):
        actual = trained.predictor.predict(edges, nodes, features=features, embeddings=True)
        assert_same_predictions(actual, trained.expected)
    assert_same_predictions(trained.predict_source(tmp_path, **files), trained.expected)
    with pytest.raises(PathGCNError, match="has 3 columns, but the model reads 4"):
        trained.predictor.predict(edges, nodes, features=matrix[:, :3])
    with pytest.raises(PathGCNError, match="reads a matrix of 4 features"):
        trained.predictor.predict(edges, nodes)


def test_model_of_pyg_data_reads_arrays_and_tables(tmp_path):
    data = create_ring_graph()
    data.x = (torch.rand(120, 30) < 0.1).float()  # They are stored as sparse features.
    trained = train_and_export(tmp_path, data, {})
    assert_same_predictions(
        trained.predictor.predict(data.edge_index, features=data.x, embeddings=True), trained.expected
    )
    assert_same_predictions(trained.predict_source(tmp_path, source=data), trained.expected)
    np.save(tmp_path / "x.npy", data.x.numpy())
    files = write_tables(tmp_path, pd.DataFrame(data.edge_index.T.numpy(), columns=["src", "dst"]))
    assert_same_predictions(trained.predict_source(tmp_path, features=tmp_path / "x.npy", **files), trained.expected)


def test_model_of_an_adjacency_matrix_reads_one(tmp_path):
    adjacency = sp.random_array((60, 60), density=0.02, rng=0)
    trained = train_and_export(tmp_path, adjacency, {"nodes": pd.DataFrame({"label": [0, 1] * 30}), "directed": True})
    assert_same_predictions(trained.predictor.predict(adjacency, embeddings=True), trained.expected)
    assert_same_predictions(trained.predict_source(tmp_path, source=adjacency), trained.expected)


def test_model_of_pyg_graphs_reads_a_graph_column(tmp_path):
    from torch_geometric.data import Batch, Data

    torch.manual_seed(0)
    fields = [(torch.randn(5, 3), torch.randint(5, (2, 8)), torch.rand(8, 1), torch.tensor([n % 2])) for n in range(20)]
    batch = Batch.from_data_list([Data(*values, edge_weight=torch.rand(8)) for values in fields])
    trained = train_and_export(tmp_path, batch, {"folds": 2})
    source, target = batch.edge_index.numpy()
    edges = {"source": source, "target": target, "weight": batch.edge_weight.numpy()}
    edges["attribute 0"] = batch.edge_attr[:, 0].numpy()
    nodes = pd.DataFrame({"graph": batch.batch.numpy()})
    actual = trained.predictor.predict(edges, nodes, features=batch.x, embeddings=True)
    expected = trained.expected.set_column(0, "id", trained.expected["id"].cast(pa.int64()))
    assert_same_predictions(actual, expected)
