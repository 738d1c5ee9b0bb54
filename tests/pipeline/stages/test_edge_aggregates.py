"""Aggregates of edge columns, against pandas."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_MODEL, create_ring_graph
from table_stores import read_columns, read_features, write_store

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.sources.tabular import edge_features, edge_rows
from pathgcn.pipeline.stages import edge_aggregates
from pathgcn.pipeline.store.manifest import MANIFEST
from pathgcn.trainer import predict, train

NODE_COUNT, EDGE_COUNT = 120, 900
ENDS = {"in_edges": "target", "out_edges": "source"}


@pytest.fixture
def nodes():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"n{index}" for index in range(NODE_COUNT)],
            "size": rng.random(NODE_COUNT),
            "city": rng.choice(["Oslo", "Lima"], NODE_COUNT),
            "label": (rng.random(NODE_COUNT) < 0.25).astype(int),
            "split": np.resize(["train", "train", "train", "valid", "test"], NODE_COUNT),
        }
    )


@pytest.fixture
def edges(nodes):
    """With repeated edges, self-loops and empty cells. Some nodes have no edge in one direction, or none at all."""
    rng = np.random.default_rng(1)
    columns = {
        "amount": (rng.standard_t(1, EDGE_COUNT) * 100).round(2),
        "offset": 1e6 + rng.integers(4, size=EDGE_COUNT) / 4,
        "time": np.datetime64("2025-01-01T00:00:00") + rng.integers(10**7, size=EDGE_COUNT),
        "channel": rng.choice(["card", "cash", "wire"], EDGE_COUNT),
        "shop": rng.choice([f"s{index}" for index in range(40)], EDGE_COUNT),
    }
    table = pd.DataFrame(columns).mask(rng.random((EDGE_COUNT, len(columns))) < 0.2)
    return table.assign(source=rng.choice(nodes["id"][:100], EDGE_COUNT), target=rng.choice(nodes["id"][10:110], 900))


def compute_expected(edges, ids, numbers=(), dates=(), categories=()):
    expected = {}
    for direction, end in ENDS.items():
        keys = pd.Categorical(edges[end], ids)
        counts = expected[f"{direction}.count"] = edges.groupby(keys, observed=False).size()
        for name in (*numbers, *dates):
            if name in dates:
                values = (edges[name] - pd.Timestamp(0)) / pd.Timedelta(days=1)
            else:
                values = edges[name].astype(np.float32).astype(np.float64)
            groups = values.groupby(keys, observed=False)
            statistics = {"first": groups.min(), "last": groups.max(), "span": groups.max() - groups.min()}
            if name in numbers:
                statistics = {"std": groups.std(ddof=0)} | dict(groups.agg(["sum", "mean", "min", "max"]))
            statistics["missing"] = (1 - groups.count() / counts).fillna(0)
            expected |= {f"{direction}.{name}.{key}": column for key, column in statistics.items()}
        for name in categories:
            for value in edges[name].dropna().unique():
                shares = (edges[name] == value).groupby(keys, observed=False).mean()
                expected[f"{direction}.{name}.share={value}"] = shares.fillna(0)
    return pd.DataFrame(expected).set_axis(list(ids))


def assert_aggregates(store, expected):
    actual = read_features(store).filter(regex=r"^(in|out)_edges\.")
    assert (sorted(actual.columns), sorted(actual.index)) == (sorted(expected.columns), sorted(expected.index))
    np.testing.assert_allclose(actual.loc[expected.index, expected.columns], expected, rtol=2e-7, atol=1e-7)


def compute_all_expected(edges, ids):
    return compute_expected(edges, ids, ("amount", "offset"), ("time",), ("channel", "shop"))


def test_aggregates_match_pandas_and_leave_node_features_alone(tmp_path, nodes, edges):
    store = write_store(tmp_path / "with", edges, nodes, shard_nodes=25)
    assert_aggregates(store, compute_all_expected(edges, nodes["id"]))
    blocks = {column.name: column.block for column in store.feature_columns}
    assert (blocks["in_edges.channel.share"], blocks["in_edges.shop.share"]) == ("dense", "sparse")
    plain = read_features(write_store(tmp_path / "without", edges, nodes, shard_nodes=25, edge_features=False))
    assert sorted(plain.columns) == ["city=Lima", "city=Oslo", "size"]
    pd.testing.assert_frame_equal(read_features(store)[plain.columns], plain)


def test_row_order_format_pieces_and_chunks_change_nothing(tmp_path, nodes, edges, monkeypatch):
    expected = write_store(tmp_path / "csv", edges, nodes, shard_nodes=25).digest
    monkeypatch.setattr(edge_rows, "_PIECE_EDGES", 400)
    monkeypatch.setattr(edge_features, "_CONCLUSIVE_WORD_COUNT", 5)
    monkeypatch.setattr(edge_aggregates, "_CHUNK_VALUES", 50)
    monkeypatch.setattr("pathgcn.pipeline.sources.tabular.table._BATCH_CELLS", 100)
    edges.sample(frac=1, random_state=0).iloc[:, ::-1].to_parquet(tmp_path / "e.parquet", row_group_size=200)
    assert write_store(tmp_path / "parquet", tmp_path / "e.parquet", nodes, shard_nodes=25).digest == expected


def test_a_file_without_a_column_has_missing_values(tmp_path, nodes, edges):
    (directory := tmp_path / "parts").mkdir()
    edges[:500].to_csv(directory / "edges-1.csv", index=False)
    edges[500:].drop(columns=["amount", "channel"]).to_csv(directory / "edges-2.csv", index=False)
    edges.loc[500:, ["amount", "channel"]] = np.nan
    assert_aggregates(write_store(tmp_path / "store", directory, nodes), compute_all_expected(edges, nodes["id"]))


def test_a_graph_without_features_keeps_its_generated_ones(tmp_path, edges):
    store = write_store(tmp_path / "with", edges, shard_nodes=50)
    plain = read_features(write_store(tmp_path / "without", edges[["source", "target"]], shard_nodes=50))
    pd.testing.assert_frame_equal(read_features(store)[plain.columns], plain)
    assert_aggregates(store, compute_all_expected(edges, plain.index))


def test_the_training_subgraph_sees_no_edge_of_a_held_out_node(tmp_path, nodes, edges):
    training_ids = nodes["id"][nodes["split"] == "train"]
    is_training = edges["source"].isin(training_ids) & edges["target"].isin(training_ids)
    store = write_store(tmp_path / "store", edges, nodes, inductive=True, shard_nodes=40)
    assert_aggregates(store.training, compute_all_expected(edges[is_training], training_ids))
    assert_aggregates(store, compute_all_expected(edges, nodes["id"]))
    edges.loc[~is_training, ["amount", "channel"]] = [5.0, "cheque"]
    changed = write_store(tmp_path / "changed", edges, nodes, inductive=True, shard_nodes=40)
    assert changed.training.get_part_digest("features") == store.training.get_part_digest("features")


def test_a_weight_is_aggregated_on_request_and_weight_zero_drops_the_edge(tmp_path, nodes, edges):
    edges = edges[["source", "target", "amount"]].assign(weight=np.arange(EDGE_COUNT) % 3)
    kept = edges[edges["weight"] > 0]
    assert_aggregates(write_store(tmp_path / "a", edges, nodes), compute_expected(kept, nodes["id"], ["amount"]))
    store = write_store(tmp_path / "b", edges, nodes, numeric="weight", ignore="amount")
    assert_aggregates(store, compute_expected(kept, nodes["id"], ["weight"]))
    with pytest.raises(PathGCNError, match="--weight-column none"):
        write_store(tmp_path / "c", edges, nodes, ignore="weight")


def test_the_schema_says_what_became_of_each_column(tmp_path, nodes, edges):
    rng = np.random.default_rng(2)
    edges = edges.assign(
        row=np.arange(EDGE_COUNT),
        txn_id=rng.permutation(EDGE_COUNT) * 7,
        mcc=rng.choice([5411, 5812], EDGE_COUNT),
        memo=[f"thanks for the {index % 60} pizzas" for index in range(EDGE_COUNT)],
        fold=rng.choice(["train", "test"], EDGE_COUNT),
        test_mask=rng.integers(2, size=EDGE_COUNT),
        blank=None,
        tags="[1, 2]",
        size=rng.random(EDGE_COUNT),
    )
    store = write_store(tmp_path / "store", edges, nodes, ignore="edges.size,shop,city")
    columns = read_columns(store, "edges")
    types = {"amount": "number", "offset": "number", "time": "date", "channel": "category", "mcc": "category"}
    assert {name: column.type for name, column in columns.items() if column.role == "feature"} == types
    assert {name: column.detail.split(";")[0] for name, column in columns.items() if column.role == "ignored"} == {
        "row": "counts rows",
        "txn_id": "ids or text: almost no repeats",
        "memo": "free text",
        "fold": "a split",
        "test_mask": "named like a split",
        "blank": "empty",
        "tags": "lists",
        "size": "--ignore",
        "shop": "--ignore",
    }
    assert [read_columns(store, "nodes")[name].role for name in ("size", "city")] == ["feature", "ignored"]


def test_columns_without_a_header_are_numbered(tmp_path, edges):
    edges = edges[["source", "target", "amount", "offset"]].replace(r"^n", "", regex=True)
    edges.to_csv(tmp_path / "edges.csv", index=False, header=False)
    store = write_store(tmp_path / "store", tmp_path / "edges.csv", ignore="4")
    edges = edges.astype({"source": int, "target": int}).rename(columns={"amount": "column 3"})
    assert_aggregates(store, compute_expected(edges, read_features(store).index, ["column 3"]))


def test_columns_beyond_the_limit_are_named(tmp_path):
    values = np.random.default_rng(0).random((6, 130))
    edges = pd.DataFrame(values).rename(columns="c{:03d}".format).assign(source=range(6), target=range(1, 7))
    columns = read_columns(write_store(tmp_path / "store", edges, numeric="c129"), "edges")
    assert [name for name, column in columns.items() if "limit of 128" in column.detail] == ["c127", "c128"]


@pytest.mark.parametrize(
    ("cell", "message"), [("$1,200", "is not a plain number.*--ignore"), ("1e99", "too large.*--ignore")]
)
def test_a_bad_cell_is_located(tmp_path, edges, cell, message):
    edges = edges.astype({"amount": object})
    edges.loc[5, "amount"] = cell
    with pytest.raises(PathGCNError, match=f"line 7, column 'amount'.*{message}"):
        write_store(tmp_path / "store", edges)
    assert not (tmp_path / "store").exists()


def add_leaks(nodes, edges):
    rng, labels = np.random.default_rng(3), nodes.set_index("id")["label"]
    source, target = edges["source"].map(labels), edges["target"].map(labels)
    is_caught = (source == 1) & (rng.random(len(edges)) < 0.5)
    return edges.assign(
        copy=target.map({0: "ok", 1: "bad"}),
        either=source | target,
        caught=is_caught,
        loss=edges["offset"].where(is_caught, 0),
        reported=edges["time"].where(is_caught),
        status=np.where(is_caught, "blocked", rng.choice(["done", "pending"], len(edges))),
        risky=rng.random(len(edges)) < 0.1 + 0.6 * source,
    )


def test_columns_that_give_labels_away_are_left_out(tmp_path, nodes, edges):
    edges = add_leaks(nodes, edges).assign(is_fraud=0, Churned_Before=0)
    nodes = nodes.rename(columns={"label": "has_churned"})
    columns = read_columns(write_store(tmp_path / "store", edges, nodes, label="has_churned"), "edges")
    assert {name: column.detail.split(";")[0] for name, column in columns.items() if column.role == "ignored"} == {
        "copy": "a copy of the target's label",
        "either": "gives away the label of the source or target",
        **dict.fromkeys(("caught", "loss", "reported", "status"), "gives away the label of the source"),
        **dict.fromkeys(("is_fraud", "Churned_Before"), "named like a label"),
    }
    options = {"label": "has_churned", "numeric": "edges.is_fraud", "categorical": "caught"}
    kept = read_columns(write_store(tmp_path / "kept", edges, nodes, **options), "edges")
    assert [kept[name].role for name in ("is_fraud", "caught", "copy")] == ["feature", "feature", "ignored"]


def test_a_copy_of_a_regression_target_is_left_out(tmp_path, nodes, edges):
    nodes["label"] = np.random.default_rng(4).random(NODE_COUNT)
    edges["scaled"] = 100 * edges["source"].map(nodes.set_index("id")["label"])
    columns = read_columns(write_store(tmp_path / "store", edges, nodes), "edges")
    assert [name for name, column in columns.items() if column.role == "ignored"] == ["scaled"]


def test_held_out_labels_do_not_decide_the_features(tmp_path, nodes, edges):
    edges = add_leaks(nodes, edges)
    expected = write_store(tmp_path / "store", edges, nodes).get_part_digest("features")
    nodes["label"] ^= nodes["split"] != "train"
    assert write_store(tmp_path / "changed", edges, nodes).get_part_digest("features") == expected


def test_repair_reproduces_the_aggregates(tmp_path, nodes, edges):
    store = write_store(tmp_path / "store", edges, nodes, shard_nodes=40)
    shutil.rmtree(store.shard("features", 1).folder.location)
    repaired = write_store(tmp_path / "store", edges, nodes, shard_nodes=40)
    assert (repaired.digest, repaired.verify_checksums()) == (store.digest, [])


@pytest.mark.parametrize("source_kind", ["table", "pyg"])
def test_an_earlier_store_keeps_its_features_until_asked(tmp_path, edges, source_kind):
    source, path = tmp_path / "edges.csv", tmp_path / "store"
    edges.to_csv(source, index=False)
    if source_kind == "pyg":
        source = create_ring_graph(edge_attr=torch.rand(240, 2))
    width = preprocess(source, path, walk_sets=1, edge_features=False)["features"]
    record, expected = Directory(path).read_record(MANIFEST), Store.open(path).get_part_digest("features")
    del record["given"]["edge_features"]
    record["sources"].pop("edge_attr", None)
    Directory(path).write_record(MANIFEST, record)
    for options in ({"walk_sets": 1}, {"walk_sets": 2}, {"walk_sets": 2, "walks": 3, "overwrite": True}):
        shutil.rmtree(Store.open(path).shard("features", 0).folder.location)
        preprocess(source, path, **options)
        assert Store.open(path).get_part_digest("features") == expected
    with pytest.raises(PathGCNError, match=r"--edge-features was.*--overwrite"):
        preprocess(source, path, walk_sets=2, walks=3, edge_features=True)
    assert preprocess(source, path, walk_sets=1, edge_features=True, overwrite=True)["features"] > width


@pytest.mark.parametrize("columns", [["id", "label", "size", "city"], ["id", "label"]])
def test_a_run_without_aggregates_predicts_the_same_on_a_store_with_them(tmp_path, nodes, edges, columns):
    write_store(tmp_path / "old", edges, nodes[columns], edge_features=False)
    write_store(tmp_path / "new", edges, nodes[columns])
    train(tmp_path / "old", tmp_path / "run", **TINY_MODEL)
    for name in ("old", "new"):
        predict(tmp_path / "run", tmp_path / f"{name}.csv", store=tmp_path / name)
    assert (tmp_path / "new.csv").read_text() == (tmp_path / "old.csv").read_text()


def test_new_edges_may_lack_categories_but_not_columns(tmp_path, nodes, edges):
    write_store(tmp_path / "store", edges, nodes)
    train(tmp_path / "store", tmp_path / "run", **TINY_MODEL)
    write_store(tmp_path / "few", edges[edges["shop"].isin(["s1", "s2"]) & (edges["channel"] != "cash")], nodes)
    predict(tmp_path / "run", tmp_path / "few.csv", store=tmp_path / "few")
    assert np.isfinite(pd.read_csv(tmp_path / "few.csv")["probability_1"]).sum() == NODE_COUNT
    write_store(tmp_path / "narrow", edges.drop(columns="amount"), nodes)
    with pytest.raises(PathGCNError, match=r"edge column 'amount'"):
        predict(tmp_path / "run", tmp_path / "narrow.csv", store=tmp_path / "narrow")


def test_edge_attr_of_pyg_data(tmp_path):
    graph = create_ring_graph(edge_attr=torch.rand(240, 2), edge_weight=torch.arange(240.0) % 7)
    preprocess(graph, tmp_path / "store", walk_sets=1)
    edges = pd.DataFrame(graph.edge_attr.numpy(), columns=(names := ["attribute 0", "attribute 1"]))
    edges = edges.assign(source=graph.edge_index[0].numpy(), target=graph.edge_index[1].numpy())
    kept = edges[graph.edge_weight.numpy() > 0]
    assert_aggregates(Store.open(tmp_path / "store"), compute_expected(kept, range(120), names))
    graph.edge_attr[1, 0] += 1
    with pytest.raises(PathGCNError, match="edge_attr has changed"):
        preprocess(graph, tmp_path / "store", walk_sets=1)
    graph.edge_attr = graph.edge_attr[:5]
    with pytest.raises(PathGCNError, match=r"each of the 240 edges.*--no-edge-features"):
        preprocess(graph, tmp_path / "short", walk_sets=1)


def test_tu_edge_labels_and_attributes(tmp_path):
    files = {"A": "1,2\n2,1\n3,4\n5,4\n", "graph_indicator": "1\n1\n2\n2\n2\n", "graph_labels": "0\n1\n"}
    files |= {"edge_labels": "0\n0\n1\n2\n", "edge_attributes": "0.5\n1.5\n2\n4\n"}
    (source := tmp_path / "toy").mkdir()
    for name, text in files.items():
        (source / f"TOY_{name}.txt").write_text(text)
    preprocess(source, tmp_path / "store", walk_sets=1)
    columns = {"source": [0, 1, 2, 4], "target": [1, 0, 3, 3], "type 0": [0, 0, 1, 2], "attribute 0": [0.5, 1.5, 2, 4]}
    expected = compute_expected(pd.DataFrame(columns), range(5), ["attribute 0"], categories=["type 0"])
    assert_aggregates(Store.open(tmp_path / "store"), expected)


@pytest.mark.parametrize("directed", [False, True])
def test_ogb_bonds_count_in_both_directions(tmp_path, directed):
    files = {"edge": "0,1\n0,1\n2,1\n", "num-node-list": "2\n3\n", "num-edge-list": "1\n2\n", "graph-label": "0\n1\n"}
    (raw_directory := tmp_path / "hiv/raw").mkdir(parents=True)
    for name, text in (files | {"edge-feat": "0\n1\n3\n"}).items():
        (raw_directory / f"{name}.csv.gz").write_bytes(gzip.compress(text.encode()))
    preprocess(raw_directory.parent, tmp_path / "store", walk_sets=1, directed=directed)
    edges = pd.DataFrame({"source": [0, 2, 4, 1, 3, 3], "target": [1, 3, 3, 0, 2, 4], "type 0": [0, 1, 3] * 2})
    assert_aggregates(Store.open(tmp_path / "store"), compute_expected(edges, range(5), categories=["type 0"]))
