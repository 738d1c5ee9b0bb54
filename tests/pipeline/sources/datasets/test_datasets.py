"""Published layouts, against the sizes that their authors give and against PyG's own readers."""

import gzip
import os
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from support import TINY_MODEL, read_files, read_store_graph
from torch_geometric.datasets import Planetoid, TUDataset

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.store.reader import TEST, TRAIN, VALID, has_label
from pathgcn.trainer import predict, train

DATASETS = {  # nodes, features, classes, graphs, then the default split's labelled rows
    "planetoid/CiteSeer": (3327, 3703, 6, 1, [120, 500, 1000]),
    "planetoid/PubMed": (19717, 500, 3, 1, [60, 500, 1000]),
    "webkb/cornell": (183, 1703, 5, 1, [87, 59, 37]),
    "wikipedia/chameleon": (2277, 2325, 5, 1, [1092, 729, 456]),
    "ppi": (56944, 50, 121, 24, [44770, 6478, 5524]),
    "tables/github": (37700, 4005, 2, 1, [22620, 7540, 7540]),
    "npz/coauthor_phy.npz": (34493, 8415, 5, 1, [20695, 6899, 6899]),
    "graphsaint/ogbn-arxiv": (169343, 133, 40, 1, [90941, 29799, 48603]),
    "ogb/ogbg_molbace": (51577, 30 + 2 * (1 + 4 + 3 + 2), 2, 1513, [1210, 151, 152]),
    "tu/MUTAG": (3371, 7 + 2 * (1 + 4), 2, 188, [112, 38, 38]),
    "tu/PTC_MR": (4915, 18 + 2 * (1 + 4), 2, 344, [206, 69, 69]),
    "tu/PROTEINS": (43471, 3, 2, 1113, [667, 223, 223]),
    "tu/NCI1": (122747, 37, 2, 4110, [2466, 822, 822]),
}


def compute_test_score(store, predictions, metric):
    """scikit-learn's score of `predictions` on the labelled test rows of the default split."""
    shards = range(store.shard_count)
    id_column = "graph" if store.level == "graph" else "id"
    ids = [value for shard in shards for value in store.shard("graph", shard).read_table()[id_column].to_pylist()]
    row_by_id = {value: row for row, value in enumerate(predictions["id"].to_pylist())}
    rows = np.array([row_by_id[value] for value in dict.fromkeys(ids)])
    labels, roles = map(
        np.concatenate, zip(*(store.read_labels(shard, store.splits[0]) for shard in shards), strict=True)
    )
    is_test = (roles == TEST) & has_label(labels)
    probabilities = np.stack([predictions[f"probability_{name}"].to_numpy() for name in store.classes], 1)
    labels, probabilities = labels[is_test], probabilities[rows[is_test]]
    if metric == "micro-f1":
        return f1_score(labels, probabilities > 0.5, average="micro")
    if metric == "roc-auc":
        return roc_auc_score(labels, probabilities[:, 1])
    return accuracy_score(labels, probabilities.argmax(1))


@pytest.mark.parametrize("name", DATASETS)
def test_real_data_preprocesses_and_reports_its_test_score(shared, tmp_path, name):
    summary = preprocess(shared / "data" / name, tmp_path / "store", walks=2, walk_sets=1)
    store = Store.open(tmp_path / "store")
    split = [store.get_labelled_counts(store.splits[0], role).sum() for role in (TRAIN, VALID, TEST)]
    assert (*(summary[key] for key in ("nodes", "features", "classes", "graphs")), split) == DATASETS[name]
    result = train(tmp_path / "store", tmp_path / "run", **TINY_MODEL | {"epochs": 1})
    assert result["metric"] == {"ppi": "micro-f1", "ogb/ogbg_molbace": "roc-auc"}.get(name, "accuracy")
    predict(tmp_path / "run", tmp_path / "predictions.parquet")
    predictions = pq.read_table(tmp_path / "predictions.parquet")
    assert result["test"] == pytest.approx(compute_test_score(store, predictions, result["metric"]), abs=2e-3)


def test_cora_equals_pygs_and_its_directory_is_unchanged(shared, tmp_path):
    before = read_files(
        copy := shutil.copytree(shared / "data/planetoid/Cora", tmp_path / "Cora", copy_function=shutil.copyfile)
    )
    assert preprocess(copy, tmp_path / "store", walk_sets=1)["arcs"] == 10556
    assert read_files(copy) == before
    copy.chmod(0o755)
    data = Planetoid(tmp_path, "Cora")[0]
    for node, (x, label, neighbours, role) in read_store_graph(tmp_path / "store").items():
        assert (x, label, role) == (
            data.x[node].tolist(),
            data.y[node],
            data.train_mask[node] + 2 * data.val_mask[node] + 3 * data.test_mask[node],
        )
        assert set(neighbours) == set(data.edge_index[0, data.edge_index[1] == node].tolist())


@pytest.mark.parametrize(("preset", "min_accuracy"), [(None, 0.80), ("cora", 0.81)])
def test_cora_reaches_its_expected_accuracy(shared, tmp_path, preset, min_accuracy):
    preprocess(shared / "data/planetoid/Cora", tmp_path / "store")
    assert train(tmp_path / "store", tmp_path / "run", preset=preset, epochs=200, layers=8)["test"] > min_accuracy


def test_a_pyg_dataset_equals_its_raw_directory(shared, tmp_path):
    shutil.copytree(shared / "data/tu/MUTAG/raw", tmp_path / "MUTAG/raw")
    preprocess(TUDataset(tmp_path, "MUTAG"), tmp_path / "a", walk_sets=1)
    preprocess(tmp_path / "MUTAG", tmp_path / "b", walk_sets=1)
    first, second = Store.open(tmp_path / "a"), Store.open(tmp_path / "b")
    assert first.get_part_digest("graph") == second.get_part_digest("graph")
    assert (first.read_labels(0, "random")[0] == second.read_labels(0, "random")[0]).all()
    assert (first.read_features(0)[1].toarray() == second.read_features(0)[1].toarray()).all()


def test_published_folds_are_used(shared, tmp_path):
    preprocess(shared / "data/tu/PROTEINS", tmp_path, walk_sets=1, shard_nodes=10**6)
    store = Store.open(tmp_path)
    graphs = np.array(list(dict.fromkeys(store.shard("graph", 0).read_table()["graph"].to_pylist())))
    assert set(graphs[store.read_labels(0, "fold-2")[1] == TEST]) == set(
        np.loadtxt(shared / "data/tu/PROTEINS/10fold_idx/test_idx-3.txt")
    )


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_run_no_code(tmp_path):
    payload = Payload(tmp_path / "ran")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/ind.cora.graph").write_bytes(pickle.dumps(payload))
    np.savez(tmp_path / "graph.npz", edges=np.array([payload]), node_features=np.ones((2, 2)))
    for source in ("set", "graph.npz"):
        with pytest.raises(PathGCNError, match="pickle"):
            preprocess(tmp_path / source, tmp_path / "store")
    assert not (tmp_path / "ran").exists()


def test_a_missing_raw_file_is_an_error_and_no_download(shared, tmp_path):
    shutil.copytree(shared / "data/planetoid/Cora/raw", tmp_path / "raw", ignore=shutil.ignore_patterns("*.ty"))
    with pytest.raises(PathGCNError, match=r"lacks ind\.cora\.ty"):
        preprocess(tmp_path / "raw", tmp_path / "store")


def test_a_name_is_fetched_once_by_pygs_downloader(shared, tmp_path, monkeypatch):
    """PyG's addresses point at a local mirror here."""
    mirror = tmp_path / "mirror"
    for name in ("raw", "splits"):
        shutil.copytree(shared / "data/planetoid/Cora/geom-gcn/raw", mirror / name)
    monkeypatch.setattr(Planetoid, "url", str(mirror / "raw"))
    monkeypatch.setattr(Planetoid, "geom_gcn_url", str(mirror))
    monkeypatch.setenv("PATHGCN_DATA", str(tmp_path / "cache"))
    summary = preprocess("Cora", tmp_path / "store", walk_sets=1)
    assert (summary["nodes"], len(summary["splits"])) == (2708, 12)
    mirror.rename(tmp_path / "gone")
    assert preprocess("cora", tmp_path / "again", walk_sets=1)["digest"] == summary["digest"]


def test_heterophilous_npz_and_ogb_node_directories(tmp_path):
    x, y, edges = np.arange(8.0).reshape(4, 2) + 0.5, np.array([0, 1, 1, 0]), np.array([[0, 1], [2, 3]])
    masks = {
        f"{role}_masks": np.isin(np.arange(4), rows)[None]
        for role, rows in (("train", [0, 1]), ("val", [2]), ("test", [3]))
    }
    np.savez(tmp_path / "graph.npz", node_features=x, node_labels=y, edges=edges, **masks)
    tables = {
        "raw/edge": edges,
        "raw/node-feat": x,
        "raw/node-label": y,
        "raw/num-node-list": [4],
        "raw/num-edge-list": [2],
    }
    for name, values in (
        tables | {"split/time/train": [0, 1], "split/time/valid": [2], "split/time/test": [3]}
    ).items():
        (path := tmp_path / f"ogb/{name}.csv.gz").parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(path, "wt") as file:
            np.savetxt(file, values, "%g", ",", ",\n" if "label" in name else "\n")
    for source in ("graph.npz", "ogb"):
        preprocess(tmp_path / source, tmp_path / f"from-{source}", walk_sets=1)
        assert read_store_graph(tmp_path / f"from-{source}") == {
            i: (x[i].tolist(), y[i], {i ^ 1: 1}, max(i, 1)) for i in range(4)
        }
    np.savez(
        tmp_path / "graph.npz", node_features=x, node_labels=y, edges=edges, **masks | {"test_masks": torch.ones(1, 4)}
    )
    with pytest.raises(PathGCNError, match="overlap"):
        preprocess(tmp_path / "graph.npz", tmp_path / "overlapping")


def build_tu_store(directory, fmt="%d", newline="\n", **changes):
    """Twelve graphs of two joined nodes."""
    nodes = np.arange(1, 25)
    tables = {"A": nodes.reshape(-1, 2), "graph_indicator": (nodes + 1) // 2, "graph_labels": nodes[:12] % 2}
    (directory / "toy").mkdir(parents=True)
    for name, values in (tables | changes).items():
        np.savetxt(directory / f"toy/toy_{name}.txt", values, fmt, ", ", newline)
    preprocess(directory / "toy", directory / "store")
    return Store.open(directory / "store")


def test_tu_files_may_have_floats_for_integers_and_a_comma_after_each_line(tmp_path):
    reference = build_tu_store(tmp_path / "reference")
    other = build_tu_store(tmp_path / "other", "%.18e", ",\n")
    assert (
        (other.task, other.classes, other.arc_count)
        == (reference.task, reference.classes, reference.arc_count)
        == ("multiclass", [0, 1], 24)
    )
    np.testing.assert_equal(other.read_labels(0, "random"), reference.read_labels(0, "random"))
    for number, invalid_value in enumerate((2.5, np.nan, np.inf)):
        with pytest.raises(PathGCNError, match=r"Row 2 of .*toy_A\.txt .* other than integers"):
            build_tu_store(tmp_path / str(number), "%f", A=[[1, 2], [3, invalid_value]])
    with pytest.raises(PathGCNError, match="labels must be finite"):
        build_tu_store(tmp_path / "infinite", "%f", graph_labels=[0, 1, 0, np.inf] * 3)
