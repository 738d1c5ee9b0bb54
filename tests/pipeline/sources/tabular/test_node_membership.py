"""--unknown-nodes, --graph-column and --time-column."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from support import TINY_MODEL, read_store_graph
from table_stores import read_columns, read_features, write_store
from torch_geometric.data import Data

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.store.reader import NONE, TEST, TRAIN, VALID
from pathgcn.trainer import evaluate, predict, train
from pathgcn.trainer.tasks.heads import HEADS

NODES = pd.DataFrame({"id": [2, 0, 1], "size": [2.5, 0.5, 1.5], "city": ["a", "b", "a"], "label": ["x", "y", "x"]})
EDGES = pd.DataFrame({"source": [0, 1, 9, 8, 2], "target": [1, 9, 0, 9, 0], "amount": [1.0, 2.0, 4.0, 8.0, 16.0]})


def read_neighbours(path):
    return {node: sorted(row[2]) for node, row in read_store_graph(path).items()}


def read_rows(store, split):
    """{id: (label, role)} of each node or graph."""
    rows = {}
    for shard in range(store.shard_count):
        ids = HEADS[store.level].read_row_ids(store, shard).to_pylist()
        rows |= dict(zip(ids, zip(*map(np.ndarray.tolist, store.read_labels(shard, split)), strict=True), strict=True))
    return rows


@pytest.mark.parametrize(
    ("columns", "options"), [(NODES.columns, {}), (["id", "label"], {"unknown_nodes": "error", "inductive": True})]
)
def test_unknown_nodes_are_counted_over_all_files(tmp_path, columns, options):
    (directory := tmp_path / "parts").mkdir()
    EDGES[:2].to_csv(directory / "edges-1.csv", index=False)
    EDGES[2:].to_csv(directory / "edges-2.csv", index=False)
    message = r"edges-1.csv, line 3: the id '9' is not among .*3 of 5 edges, 2 distinct ids.*--unknown-nodes add"
    with pytest.raises(PathGCNError, match=message):
        write_store(tmp_path / "store", directory, NODES[columns], **options)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("columns", [NODES.columns, ["id", "label"]])
def test_dropping_equals_removing_the_rows(tmp_path, columns):
    store = write_store(tmp_path / "store", EDGES, NODES[columns], unknown_nodes="drop")
    assert store.digest == write_store(tmp_path / "clean", EDGES.iloc[[0, 4]], NODES[columns]).digest
    assert "3 of 5 edges, 2 distinct ids" in store.schema.tables[0].layout
    with pytest.raises(PathGCNError, match="none of the 3 edges"):
        write_store(tmp_path / "none", EDGES[1:4], NODES[columns], unknown_nodes="drop")


@pytest.mark.parametrize("feature_format", ["npy", "npz"])
@pytest.mark.parametrize("new_id", [8, "new"])
def test_added_nodes_have_no_label_and_no_features(tmp_path, feature_format, new_id):
    matrix, path = np.array([[10.0], [11.0], [12.0]]), tmp_path / f"x.{feature_format}"
    np.save(path, matrix) if feature_format == "npy" else sp.save_npz(path, sp.csr_array(matrix))
    edges = EDGES.assign(source=[0, 1, 9, new_id, 2])
    store = write_store(tmp_path / "store", edges, NODES, unknown_nodes="add", features=path, feature_rows="id")
    features = read_features(store).rename(index=str).loc[["0", "1", "2", "9", str(new_id)]]
    missing = np.nan if feature_format == "npy" else 0
    np.testing.assert_array_equal(
        features[["size", "city=a", "city=b", "features", "in_edges.amount.sum"]],
        [
            [0.5, 0, 1, 10, 20],
            [1.5, 1, 0, 11, 1],
            [2.5, 1, 0, 12, 0],
            [np.nan, 0, 0, missing, 10],
            [np.nan, 0, 0, missing, 0],
        ],
    )
    labels = {str(node): row[1] for node, row in read_store_graph(tmp_path / "store").items()}
    assert labels == {"0": "y", "1": "x", "2": "x", "9": None, str(new_id): None}


def create_graphs(names, label_level="graph"):
    """Rings and stars of five nodes, whose ids restart."""
    graphs, ids = np.repeat(np.arange(len(names)), 5), np.tile(np.arange(5), len(names))
    labels = graphs % 2 if label_level == "graph" else (ids == 0).astype(int)
    size = np.random.default_rng(0).random(len(ids)).astype(np.float32)
    nodes = pd.DataFrame({"mol": np.array(names)[graphs], "id": ids, "size": size, "label": labels})
    return pd.DataFrame({"mol": nodes["mol"], "a": ids, "b": (ids + 1) % 5 * (graphs % 2)}), nodes


def test_graphs_in_tables_equal_the_same_pyg_graphs(tmp_path):
    edges, nodes = create_graphs(range(24))
    graphs = [
        Data(
            x=torch.tensor(rows[["size"]].to_numpy()),
            edge_index=torch.tensor(edges.loc[rows.index, ["a", "b"]].to_numpy().T.copy()),
            y=torch.tensor([rows["label"].iloc[0]]),
        )
        for _, rows in nodes.groupby("mol")
    ]
    preprocess(graphs, tmp_path / "pyg", walk_sets=1)
    store = write_store(tmp_path / "store", edges, nodes.sample(frac=1, random_state=0), graph_column="mol")
    assert (store.level, store.graph_count, store.splits) == ("graph", 24, Store.open(tmp_path / "pyg").splits)
    assert read_rows(store, "random") == read_rows(Store.open(tmp_path / "pyg"), "random")
    expected = {
        f"{node // 5}/{node % 5}": sorted(f"{other // 5}/{other % 5}" for other in neighbours)
        for node, neighbours in read_structure(tmp_path / "pyg").items()
    }
    assert read_structure(tmp_path / "store") == expected
    sizes = read_features(store)["size"][nodes["mol"].astype(str) + "/" + nodes["id"].astype(str)]
    np.testing.assert_array_equal(sizes, nodes["size"])


def read_structure(path):
    store, ids = Store.open(path), read_features(Store.open(path)).index
    rows = [
        np.split(indices, indptr[1:-1]) for indptr, indices, _ in map(store.read_adjacency, range(store.shard_count))
    ]
    return dict(zip(ids, (sorted(ids[row]) for shard_rows in rows for row in shard_rows), strict=True))


@pytest.mark.parametrize("level", ["graph", "node"])
def test_predictions_have_the_ids_of_the_tables(tmp_path, level):
    names = sorted(f"set/{index}%2F" for index in range(20))
    edges, nodes = create_graphs(names, level)
    assert write_store(tmp_path / "store", edges, nodes, graph_column="mol", shard_nodes=30).level == level
    result = train(tmp_path / "store", tmp_path / "run", **TINY_MODEL)
    write_store(tmp_path / "same", edges, nodes, graph_column="mol", shard_nodes=50)
    assert evaluate(tmp_path / "run", store=tmp_path / "same")["test"] == pytest.approx(result["test"])
    write_store(tmp_path / "new", edges, nodes.drop(columns="label"), graph_column="mol")
    predict(tmp_path / "run", tmp_path / "out.parquet", store=tmp_path / "new")
    table = pd.read_parquet(tmp_path / "out.parquet")
    if level == "graph":
        assert table["id"].tolist() == names
    else:
        assert table[["graph", "id"]].to_numpy().tolist() == nodes[["mol", "id"]].to_numpy().tolist()


def test_distinct_ids_need_no_graph_column_in_the_edges(tmp_path):
    edges, nodes = create_graphs(range(4), "node")
    with pytest.raises(PathGCNError, match=r"is repeated.*a column of both tables"):
        write_store(tmp_path / "store", edges[["a", "b"]], nodes, graph_column="mol")
    nodes["id"], edges = nodes.index, edges[["a", "b"]].add(5 * edges["mol"], axis=0)
    store = write_store(tmp_path / "store", edges, nodes, graph_column="mol")
    assert (store.graph_count, read_neighbours(tmp_path / "store")[5]) == (4, [6, 9])
    assert read_columns(store, "nodes")["mol"].role == "graph"
    edges.loc[3, "b"] = 12
    with pytest.raises(PathGCNError, match="line 5: the nodes '3' and '12' are in different graphs"):
        write_store(tmp_path / "joined", edges, nodes, graph_column="mol")


def test_an_edge_cannot_name_a_node_of_another_graph(tmp_path):
    edges, nodes = create_graphs(["p", "q"], "node")
    nodes.loc[9, "id"] = edges.loc[0, "b"] = 77
    with pytest.raises(PathGCNError, match=r"line 2: the id 'p/77'.*own graph"):
        write_store(tmp_path / "store", edges, nodes, graph_column="mol")
    store = write_store(tmp_path / "store", edges, nodes, graph_column="mol", unknown_nodes="add")
    assert np.bincount(store.read_graph_index(0)).tolist() == [6, 6]


def test_labels_and_roles_of_graphs_must_be_unambiguous(tmp_path):
    edges, nodes = create_graphs(["p", "q", "r"])
    first_rows = nodes.assign(label=nodes["label"].where(nodes["id"] == 2))
    with pytest.raises(PathGCNError, match="--label-level graph or"):
        write_store(tmp_path / "store", edges, first_rows, graph_column="mol")
    first_rows["split"] = np.repeat(["train", "test", "valid"], 5)
    store = write_store(tmp_path / "store", edges, first_rows, graph_column="mol", label_level="graph")
    assert read_rows(store, "split") == {"p": (0, TRAIN), "q": (1, TEST), "r": (0, VALID)}
    with pytest.raises(PathGCNError, match=r"the graph 'p'.*different roles"):
        write_store(tmp_path / "roles", edges, nodes.assign(split=["test"] + ["train"] * 14), graph_column="mol")
    with pytest.raises(PathGCNError, match="the graph 'p' have different labels"):
        write_store(
            tmp_path / "mixed", edges, nodes.assign(label=nodes["id"] % 2), graph_column="mol", label_level="graph"
        )


def create_chain(times):
    ids = np.arange(len(times))
    return pd.DataFrame({"a": ids[:-1], "b": ids[1:]}), pd.DataFrame({"id": ids, "joined": times, "label": ids % 2})


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([9, 8, 7, 6, 5, 4, 3, 2, 10, 1], [TEST, VALID, VALID, TRAIN, TRAIN, TRAIN, TRAIN, TRAIN, TEST, TRAIN]),
        ([1_700_000_000] * 8 + [1_700_000_002, 1_700_000_001], [TRAIN] * 8 + [TEST, VALID]),
        ([1, 2] + [3] * 8, [TRAIN, VALID] + [TEST] * 8),
        (["02/01/2025", None, "31/12/2024", "01/02/2025", "31/12/2024"], [VALID, NONE, TRAIN, TEST, TRAIN]),
    ],
)
def test_the_oldest_rows_train_and_ties_stay_together(tmp_path, times, expected):
    store = write_store(tmp_path / "store", *create_chain(times), time_column="joined")
    rows = read_rows(store, "time")
    assert (store.splits, [rows[node][1] for node in range(len(times))]) == (["time", "random"], expected)
    assert read_columns(store, "nodes")["joined"].role == "time"
    assert "joined" not in [column.name for column in store.feature_columns]


def test_a_time_split_needs_three_readable_times(tmp_path):
    with pytest.raises(PathGCNError, match="2 different times"):
        write_store(tmp_path / "store", *create_chain([1, 1, 2, 2]), time_column="joined")
    with pytest.raises(PathGCNError, match=r"line 4, column 'joined': 'soon'"):
        write_store(tmp_path / "store", *create_chain([1, 2, "soon", 4]), time_column="joined")


def test_a_graph_has_the_time_of_its_newest_node(tmp_path):
    edges, nodes = create_graphs(["p", "q", "r"])
    nodes["joined"] = [1, 1, 1, 1, 9, 5, 5, None, 5, 5, 2, 2, 2, 2, 2]
    store = write_store(tmp_path / "store", edges, nodes, graph_column="mol", time_column="joined")
    assert read_rows(store, "time") == {"p": (0, TEST), "q": (1, VALID), "r": (0, TRAIN)}
