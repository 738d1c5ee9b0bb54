"""What must not change a store or a node's role."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_MODEL, create_ring_graph, read_store_graph

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.store.reader import TEST
from pathgcn.trainer import predict, train


def create_frame(rng, row_count):
    def choose(values, dtype=None):
        return pd.Series(values, dtype=dtype).iloc[rng.integers(len(values), size=row_count)].reset_index(drop=True)

    labels = ([True, False, None], object), ([3, 10, np.nan], float), (["caf\u00e9", "tea", None], object)
    return pd.DataFrame(
        {
            "id": [f"u{node}" for node in range(row_count)] if rng.integers(2) else rng.permutation(row_count) * 3,
            "label": choose(*labels[rng.integers(3)]),
            "amount": rng.lognormal(size=row_count).astype(np.float32),
            "flag": choose([True, False]),
            "optional_flag": choose([True, False, None], "boolean"),
            "merchant": choose([5411, 7011.5, 1e-5, 1e16, np.nan]),
            "city": choose(["Malm\u00f6", "Malmo\u0308", " Lima", "NA", None], "category"),
            "day": choose(pd.date_range("2025-01-01", periods=3)),
            "time": choose(pd.date_range("2025-01-01", periods=3, freq="90min", tz="UTC")),
            "wait": choose(pd.to_timedelta([-1.5, 60, 100_000], "s")),
            "vector": list(rng.integers(9, size=(row_count, 3)) / 4),
            "tags": choose([["a"], ["a", "b, c"], []]),
        }
    )


@pytest.mark.parametrize("seed", range(4))
def test_every_format_of_a_frame_gives_the_same_store_and_predictions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    nodes = create_frame(rng, 60)
    edges = pd.DataFrame(rng.choice(nodes["id"], (150, 2)), columns=["source", "target"])
    writers = {"csv": pd.DataFrame.to_csv, "parquet": pd.DataFrame.to_parquet, "arrow": pd.DataFrame.to_feather}
    digests, predictions = set(), set()
    for suffix, write in writers.items():
        write(nodes, node_file := tmp_path / f"nodes.{suffix}")
        write(edges, edge_file := tmp_path / f"edges.{suffix}")
        summary = preprocess(edge_file, tmp_path / suffix, nodes=node_file, categorical="merchant", walk_sets=1)
        digests.add(summary["digest"])
        train(tmp_path / "csv", tmp_path / "run", **TINY_MODEL)
        predict(tmp_path / "run", out := tmp_path / f"{suffix}-predictions.csv", store=tmp_path / suffix)
        predictions.add(out.read_text())
    assert len(digests) == len(predictions) == 1
    assert len(Store.open(tmp_path / "csv").feature_columns) == len(nodes.columns) - 2


def read_roles(location):
    """{id: its role in each split}, for the labelled nodes."""
    store = Store.open(location)
    ids = store.shard("graph", 0).read_table()["id"].to_pylist()
    roles = np.stack([store.read_labels(0, split)[1] for split in store.splits], 1)
    return {str(node): row.tolist() for node, row in zip(ids, roles, strict=True) if row.any()}


@pytest.mark.parametrize("id_format", ["{}", "user {}"])
def test_adding_nodes_or_labels_changes_no_other_role(tmp_path, id_format):
    rng = np.random.default_rng(0)
    ids = [id_format.format(node) for node in rng.permutation(1000) - 100]
    (edges := tmp_path / "edges.csv").write_text(f"source,target\n{ids[0]},{ids[1]}\n")

    def build_roles(node_count, labelled_share, seed=0):
        labels = np.where(np.arange(node_count) % 10 < 10 * labelled_share, rng.choice(["a", "b"], node_count), "")
        pd.DataFrame({"id": ids[:node_count], "label": labels}).to_csv(nodes := tmp_path / "nodes.csv")
        preprocess(edges, tmp_path / "store", nodes=nodes, folds=4, seed=seed, walk_sets=1, overwrite=True)
        return read_roles(tmp_path / "store")

    complete = build_roles(1000, 1)
    for node_count, labelled_share in ((999, 1), (1000, 0.9), (200, 0.5)):
        assert build_roles(node_count, labelled_share).items() < complete.items()
    roles = np.array(list(complete.values()))
    assert np.bincount(roles[:, 0])[1:] / 1000 == pytest.approx([0.6, 0.2, 0.2], abs=0.04)
    assert np.bincount(roles[:, 1])[1:] / 1000 == pytest.approx([2 / 3, 1 / 12, 1 / 4], abs=0.04)
    assert ((roles[:, 1:] == TEST).sum(1) == 1).all()
    assert build_roles(1000, 1, seed=1) != complete


def test_roles_of_a_pyg_graph_follow_the_node_number(tmp_path):
    for node_count in (120, 150):
        preprocess(create_ring_graph(node_count), tmp_path / str(node_count), walk_sets=1)
    assert read_roles(tmp_path / "120").items() < read_roles(tmp_path / "150").items()


def test_empty_folds_are_refused_and_stratify_fills_them(tmp_path):
    graph = create_ring_graph(y=torch.where(torch.arange(120) % 5 == 0, torch.arange(120) // 60, -1))
    with pytest.raises(PathGCNError, match="Add --stratify"):
        preprocess(graph, tmp_path / "store", folds=12)
    preprocess(graph, tmp_path / "store", folds=12, stratify=True)
    assert (np.array(list(read_roles(tmp_path / "store").values()))[:, 1:] == TEST).sum(0).tolist() == [2] * 12


def test_positions_from_another_seed_are_another_column(tmp_path):
    names = set()
    for seed in (0, 1):
        preprocess(create_ring_graph(x=None, num_nodes=120), tmp_path / str(seed), seed=seed, walk_sets=1)
        names.add(Store.open(tmp_path / str(seed)).feature_columns[1].name)
    assert len(names) == 2


@pytest.mark.parametrize("name", ["valid_mask", "validation_mask"])
def test_a_pyg_validation_mask_may_have_another_name(tmp_path, name):
    is_training = torch.arange(120) < 100
    preprocess(create_ring_graph(train_mask=is_training, **{name: ~is_training}), tmp_path, walk_sets=1)
    assert np.bincount(Store.open(tmp_path).read_labels(0, "public")[1]).tolist() == [0, 100, 20]


@pytest.mark.parametrize(("classes", "expected"), [([-1, 1], {-1, 1}), ([-1, 0, 1], {None, 0, 1})])
def test_pyg_labels_follow_the_rules_of_tables(tmp_path, classes, expected):
    preprocess(create_ring_graph(y=torch.tensor(np.resize(classes, 120))), tmp_path, walk_sets=1)
    assert {stored[1] for stored in read_store_graph(tmp_path).values()} == expected
