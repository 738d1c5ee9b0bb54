"""`predict --ids` against the prediction of the whole graph."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
from support import TINY_MODEL, compute_layerwise_memory, flip_bit, run_cli

from pathgcn.nn import PathGCN
from pathgcn.nn.model import Features
from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.graph.csr import build_adjacency
from pathgcn.trainer import predict, train
from pathgcn.trainer.inference.receptive_field import embed_requested_nodes, find_receptive_field

NODE_COUNT = 600


def train_on_tables(directory, nodes, edges, settings=None, **options):
    """Returns the run and its prediction of every row."""
    nodes.to_csv(directory / "nodes.csv", index=False)
    edges.to_csv(directory / "edges.csv", index=False)
    options = {"shard_nodes": 60, "walk_sets": 1, "walks": 2} | options
    preprocess(directory / "edges.csv", directory / "store", nodes=directory / "nodes.csv", **options)
    train(directory / "store", directory / "run", **TINY_MODEL | {"counts": True} | (settings or {}))
    predict(directory / "run", directory / "all.parquet", embeddings=True)
    return directory / "run", pd.read_parquet(directory / "all.parquet")


def create_tables(ids):
    """A ring with short chords, so that a receptive field is a small part of it."""
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame(
        {"account": ids, "x": rng.normal(size=NODE_COUNT), "kind": rng.choice(list("abc"), NODE_COUNT)}
    )
    sources = rng.integers(NODE_COUNT, size=2 * NODE_COUNT)
    targets = (sources + rng.integers(1, 4, len(sources))) % NODE_COUNT
    edges = pd.DataFrame({"source": ids[sources], "target": ids[targets], "weight": rng.random(len(sources)) + 0.1})
    return nodes.assign(label=rng.integers(3, size=NODE_COUNT)), edges


def predict_ids(run, directory, text, **options):
    (directory / "ids.csv").write_text(text)
    predict(run, directory / "chosen.parquet", ids=directory / "ids.csv", embeddings=True, **options)
    return pd.read_parquet(directory / "chosen.parquet")


def assert_same_rows(actual, whole, keys):
    expected = pd.DataFrame(keys).merge(whole, how="left")[whole.columns]
    pd.testing.assert_frame_equal(actual.drop(columns="embedding"), expected.drop(columns="embedding"), atol=1e-5)
    np.testing.assert_allclose(np.stack(actual["embedding"]), np.stack(expected["embedding"]), atol=1e-5)


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    return train_on_tables(tmp_path_factory.mktemp("ring"), *create_tables(np.arange(NODE_COUNT) * 3), id="account")


@pytest.mark.parametrize("seed", range(9))
def test_field_is_minimal_and_exact(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    layer_count, length, block = 1 + seed % 2, 1 + seed // 3, ("initial", "residual", "bare")[seed % 3]
    model = PathGCN(3, 8, 2, layer_count, length=length, block=block).eval()
    x, edges, weights = torch.randn(200, 3), rng.integers(200, size=(2, 260)), rng.random(260, np.float32) + 0.1
    adjacency, requested = build_adjacency(*edges, 200, weights), rng.integers(200, size=5)
    field = find_receptive_field(model, requested, lambda rows: [adjacency.select_rows(rows)], np.inf, np.inf)
    distances = sp.csgraph.dijkstra(
        sp.csr_array((weights, edges[::-1]), (200, 200)), indices=requested, unweighted=True
    )
    np.testing.assert_array_equal(field.nodes, np.flatnonzero(distances.min(0) <= layer_count * (length - 1)))
    expected = model.embed(x, torch.from_numpy(edges), edge_weight=torch.from_numpy(weights))[requested]
    torch.testing.assert_close(embed_requested_nodes(model, field, Features(x[field.nodes])), expected)


@pytest.mark.parametrize(
    "text",
    [
        "900\n3\n900\n",
        "id\n900\n3\n900",
        "\ufeffACCOUNT\r\n900\r\n\r\n3\r\n900\r\n",
        "customer\n900.0\n3.0\n900.0\n",
        ",customer\n0,900\n1,3\n2,900\n",
        "note;Account\na;900\nb;3\nc;900\n",
    ],
)
def test_rows_follow_the_list(ring, tmp_path, text):
    assert_same_rows(predict_ids(ring[0], tmp_path, text), ring[1], {"id": [900, 3, 900]})


def test_reads_only_the_features_of_touched_shards(ring, tmp_path):
    store = Store.open(shutil.copytree(ring[0].with_name("store"), tmp_path / "store"))
    shard_ids = [store.shard("graph", shard).read_table()["id"].to_numpy() for shard in range(store.shard_count)]
    distant_shards = [shard for shard, ids in enumerate(shard_ids) if np.abs(ids - 900).min() > 3 * 12]
    assert len(distant_shards) > store.shard_count // 2
    for shard in distant_shards:
        flip_bit(Path(store.shard("features", shard).folder.get_path("dense/c/0/0")))
    assert_same_rows(predict_ids(ring[0], tmp_path, "900", store=tmp_path / "store"), ring[1], {"id": [900]})
    with pytest.raises(PathGCNError, match="fails its checksum"):
        predict_ids(ring[0], tmp_path, str(shard_ids[distant_shards[0]][0]), store=tmp_path / "store")


@pytest.mark.parametrize("is_layerwise", [False, True])
def test_large_field_takes_the_whole_graph(ring, tmp_path, caplog, is_layerwise):
    ids = np.random.default_rng(0).choice(ring[1]["id"], 200)
    options = {"memory": str(compute_layerwise_memory(ring[0]))} if is_layerwise else {}
    with caplog.at_level(logging.INFO, "pathgcn"):
        actual = predict_ids(ring[0], tmp_path, "\n".join(map(str, ids)), scratch=tmp_path, **options)
    assert "the whole graph is computed" in caplog.text
    assert_same_rows(actual, ring[1], {"id": ids})


def test_two_ranks_write_parts_and_a_new_list_replaces_them(ring, tmp_path):
    for ids, flags in (([0, 600, 1200], ["--workers", 2]), ([3, 603], [])):
        pq.write_table(pa.table({"id": ids}), tmp_path / "ids.parquet")
        flags += ["--ids", tmp_path / "ids.parquet", "--file-rows", 1, "--embeddings", "--json"]
        assert run_cli("predict", ring[0], "--out", tmp_path / "out.parquet", *flags)["rows"] == len(ids)
        actual = pd.read_parquet(tmp_path / "out.parquet").sort_values("id", ignore_index=True)
        assert_same_rows(actual, ring[1], {"id": ids})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id\n3\n4\nx\n", r"line 3: the store has no node '4'; the table has 2 unknown"),
        ("id\n", "lists no ids"),
        ("a,b\n3,6\n", "must have one column, or one named id"),
    ],
)
def test_rejects_invalid_lists(ring, tmp_path, text, message):
    with pytest.raises(PathGCNError, match=message):
        predict_ids(ring[0], tmp_path, text)
    assert not (tmp_path / "chosen.parquet").exists()


def test_list_at_a_url(ring, tmp_path):
    directory = Directory(f"memory://{tmp_path.name}")
    directory.write("ids.csv", b"id\n900\n")
    predict(ring[0], tmp_path / "out.parquet", ids=directory.get_path("ids.csv"), embeddings=True)
    assert_same_rows(pd.read_parquet(tmp_path / "out.parquet"), ring[1], {"id": [900]})


def test_regression_on_a_directed_graph_with_text_ids(tmp_path):
    nodes, edges = create_tables(np.array([f"{index:03d}" for index in range(NODE_COUNT)]))
    nodes["label"] = np.exp(nodes["x"] + np.linspace(0, 1, NODE_COUNT))
    run, whole = train_on_tables(tmp_path, nodes, edges, {"degree_power": 0.5}, id="account", directed=True)
    assert_same_rows(predict_ids(run, tmp_path, "007\n500\n"), whole, {"id": ["007", "500"]})
    with pytest.raises(PathGCNError, match=r"no node 'customer'.* If this line is a header"):
        predict_ids(run, tmp_path, "customer\n007\n")


@pytest.mark.parametrize("level", ["node", "graph"])
def test_many_graphs(tmp_path, level):
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame({"mol": np.repeat([f"m/{index}" for index in range(60)], 5), "id": np.tile(range(5), 60)})
    nodes["x"] = rng.normal(size=300)
    nodes["label"] = rng.integers(2, size=300) if level == "node" else np.repeat(rng.integers(2, size=60), 5)
    edges = pd.DataFrame({"mol": nodes["mol"], "source": nodes["id"], "target": rng.integers(5, size=300)})
    run, whole = train_on_tables(tmp_path, nodes, edges, graph_column="mol", label_level=level)
    if level == "graph":
        assert_same_rows(predict_ids(run, tmp_path, "mol\nm/41\nm/7\nm/41"), whole, {"id": ["m/41", "m/7", "m/41"]})
        return
    actual = predict_ids(run, tmp_path, "id,graph\n4,m/41\n0,m/7")
    assert_same_rows(actual, whole, {"id": [4, 0], "graph": ["m/41", "m/7"]})
    with pytest.raises(PathGCNError, match="needs the columns graph and id"):
        predict_ids(run, tmp_path, "4")
