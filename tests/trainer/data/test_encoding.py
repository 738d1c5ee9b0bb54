import numpy as np
import pytest
import scipy.sparse as sp
import torch
from msgspec.structs import replace
from support import TINY_MODEL, create_ring_graph

from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.trainer import train
from pathgcn.trainer.data.distributions import fit_scaling
from pathgcn.trainer.data.encoder import FeatureEncoder
from pathgcn.trainer.data.features import FeatureSource
from pathgcn.trainer.records import DegreeScaling, Encoding, Scaling
from pathgcn.trainer.run import Run


def read_encoded_shard(run, shard, **encoding_changes):
    record = Run(run).read_record()
    return FeatureSource(Store.open(record.store), replace(record.encoding, **encoding_changes)).read_shard(shard)


def test_scaling_ignores_nan_and_leaves_constant_columns_unscaled():
    values = np.array([[1, 7, np.nan, 2], [3, 7, np.nan, np.nan], [8, 7, np.nan, 6]], np.float32)
    scaling = fit_scaling([values[:1], values[1:]])
    assert scaling.mean == pytest.approx([4, 7, 0, 4])
    assert scaling.std == pytest.approx([np.std([1, 3, 8]), 1, 1, 2])


@pytest.mark.parametrize(("categories", "expected"), [(["a", "b"], [[2, 0], [0, 1]]), (["b", "new"], [[0, 2], [0, 0]])])
def test_encodes_arrays_without_store_and_without_modifying_them(categories, expected):
    def describe_columns(names):
        return [FeatureColumn("age", "vector", 1, "dense", None), FeatureColumn("kind", "category", 2, "sparse", names)]

    encoding = Encoding(
        columns=describe_columns(["a", "b"]),
        used_sparse_columns=None,
        input_width=3,
        dense_scaling=Scaling([10.0], [5.0]),
        degree_scaling=DegreeScaling(2.0, 1.0),
        target_scaling=Scaling([], []),
        task="multiclass",
        level="node",
        classes=[0, 1],
    )
    dense, sparse = np.array([[20], [5]], np.float32), sp.csr_array(3 * np.eye(2, dtype=np.float32))
    encoder = FeatureEncoder(encoding, describe_columns(categories), "the request")
    encoded = encoder.encode_features(dense, sparse, degrees=np.array([0, 1]))
    assert encoded.dense.tolist() == [[4], [-1]] and encoded.sparse.toarray().tolist() == expected
    assert dense.tolist() == [[20], [5]] and sparse.data.tolist() == [3, 3]


def test_degree_power_scales_features(store, tmp_path):
    train(store, tmp_path, **TINY_MODEL, degree_power=0.5)
    store = Store.open(store)
    degrees = np.diff(store.read_adjacency(1).indptr)[:, None]
    unscaled = read_encoded_shard(tmp_path, 1, degree_scaling=None).dense.numpy()
    expected = unscaled * np.sqrt((1 + store.arc_count / 1500) / (1 + degrees))
    np.testing.assert_allclose(read_encoded_shard(tmp_path, 1).dense, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"feature_power": 0.5}, [0.6, -0.8]),
        ({"feature_power": 0}, [0.5**0.5, -(0.5**0.5)]),
        ({"feature_power": 0.5, "sparse_weight": 3}, [1.8, -2.4]),
        ({"sparse_weight": 0}, []),
    ],
)
def test_power_and_weight_apply_to_sparse_values(tmp_path, options, expected):
    x = torch.zeros(30, 400)
    x[:, 3], x[:, 7] = 9, -16
    preprocess(create_ring_graph(30, x=x, y=torch.arange(30) % 2), tmp_path / "store", walk_sets=1)
    train(tmp_path / "store", tmp_path / "run", **TINY_MODEL, **options)
    sparse = read_encoded_shard(tmp_path / "run", 0).ragged
    assert sparse.cols.tolist() == [3, 7][: len(expected)] * 30
    np.testing.assert_allclose(sparse.values, expected * 30, rtol=1e-6)


def test_counts_distinguish_graphs_with_equal_features(tmp_path):
    """The rings differ only in their size or their degree."""
    graphs = [
        create_ring_graph(node_count, x=torch.ones(node_count, 1), y=torch.tensor([label]))
        for node_count, label in ((9, 0), (30, 1), (9, 2)) * 20
    ]
    for graph in graphs[2::3]:
        graph.edge_index = graph.edge_index[:, :9]
    preprocess(graphs, tmp_path / "store", walk_sets=1)
    options = TINY_MODEL | {"epochs": 40, "batch_graphs": 12}
    assert train(tmp_path / "store", tmp_path / "with", **options)["test"] == 1
    assert train(tmp_path / "store", tmp_path / "without", counts=False, **options)["test"] < 0.4


def write_tables(directory, variant):
    """Nodes 0 to 79 are for training. `variant`, 0 or 1, changes only the other nodes' edges and features."""
    training_rng, held_out_rng = np.random.default_rng(0), np.random.default_rng(variant)
    edges = [
        *training_rng.integers(80, size=(300, 2)),
        *zip(held_out_rng.integers(80, 120, 99 + 200 * variant), held_out_rng.integers(120, size=999), strict=False),
    ]
    rows = [f"{i},{'ab'[i % 2]},train,{training_rng.normal()},{'xy'[i % 3 % 2]}" for i in range(80)]
    for i in range(80, 120):
        rows.append(f"{i},{'ab'[i % 2]},{'valid' if i < 100 else 'test'},{held_out_rng.normal()},{'xa'[variant]}")
    (directory / "edges.csv").write_text("".join(f"{source},{target}\n" for source, target in edges))
    (directory / "nodes.csv").write_text("\n".join(["id,label,split,size,kind", *rows]))


@pytest.mark.parametrize("with_features", [True, False])
def test_inductive_training_ignores_held_out_nodes(tmp_path, with_features):
    digests = {}
    for variant in (0, 1):
        write_tables(tmp_path, variant)
        for inductive in (True, False):
            out = tmp_path / f"{variant}-{inductive}"
            preprocess(
                tmp_path / "edges.csv",
                out / "store",
                nodes=tmp_path / "nodes.csv",
                inductive=inductive,
                shard_nodes=30,
                walk_sets=2,
                ignore=None if with_features else "size,kind",
            )
            digests[variant, inductive] = train(out / "store", out / "run", **TINY_MODEL)["digest"]
    assert digests[0, True] == digests[1, True]
    assert digests[0, False] != digests[1, False]
