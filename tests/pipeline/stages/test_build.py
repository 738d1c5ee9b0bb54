import logging
import tempfile
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL, read_store_graph
from torch_geometric.data import Data

from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.sources.tabular import edge_rows
from pathgcn.pipeline.stages import edge_sort


@given(st.integers(1, 30), st.integers(0, 90), st.booleans(), st.booleans(), st.integers(1, 30), st.integers(0, 99))
def test_the_store_holds_the_graph(nodes, count, directed, weighted, shard_nodes, seed):
    rng = np.random.default_rng(seed)
    pairs = rng.integers(nodes, size=(2, count))
    weights = rng.integers(4, size=count)
    x = rng.normal(size=(nodes, 2)).astype("f4")
    data = Data(
        torch.tensor(x),
        torch.tensor(pairs),
        y=torch.arange(nodes) % 3,
        edge_weight=torch.tensor(weights) if weighted else None,
    )
    matrix = sp.coo_array((weights if weighted else np.ones(count), pairs[::-1]), shape=(nodes, nodes)).toarray()
    matrix = matrix if directed else np.maximum(matrix, matrix.T)
    with tempfile.TemporaryDirectory() as out:
        preprocess(data, out, directed=directed, shard_nodes=max(shard_nodes, nodes // 6), walk_sets=1)
        for node, (features, label, neighbours, _) in read_store_graph(out).items():
            assert (features, label) == (x[node].tolist(), node % 3)
            assert neighbours == {
                other: matrix[node, other] if weighted else 1 for other in np.flatnonzero(matrix[node])
            }
        assert Store.open(out).node_count == nodes


def test_stored_walks_follow_edges_and_match_the_summary(store):
    opened = Store.open(store)
    walks = np.concatenate([opened.read_walks(shard, 0) for shard in range(opened.shard_count)])
    arcs = {
        (opened.bounds[shard] + row, other)
        for shard in range(opened.shard_count)
        for indptr, indices, _ in [opened.read_adjacency(shard)]
        for row in range(len(indptr) - 1)
        for other in indices[indptr[row] : indptr[row + 1]]
    }
    isolated = set(range(opened.node_count)) - {node for node, _ in arcs}
    assert set(zip(walks[:, :-1].ravel(), walks[:, 1:].ravel(), strict=True)) <= arcs | {(n, n) for n in isolated}
    shard_index, summary = np.repeat(np.arange(opened.shard_count), opened.shard_sizes), opened.summarize()
    assert summary["arcs_leaving_shard"] == pytest.approx(np.mean([shard_index[a] != shard_index[b] for a, b in arcs]))
    assert summary["walk_steps_leaving_shard"] == pytest.approx(
        (shard_index[walks[:, 1:]] != shard_index[walks[:, :1]]).mean()
    )
    zarr_walks = zarr.open_group(opened.shard("walks-0", 1).folder.location, mode="r")["walks"][:]
    assert (zarr_walks == opened.read_walks(1, 0)).all() and (zarr_walks != opened.read_walks(1, 1)).any()


def test_the_seed_changes_the_digest_and_workers_do_not(store, tmp_path):
    options, expected = {"shard_nodes": 300, "walks": 6, "walk_sets": 2}, Store.open(store).digest
    for workers in (1, 2):
        assert preprocess(SMALL, tmp_path / str(workers), workers=workers, **options)["digest"] == expected
    assert preprocess(SMALL, tmp_path / "other", seed=1, **options)["digest"] != expected


@pytest.mark.parametrize("weighted", [False, True])
def test_piece_and_bucket_sizes_do_not_change_the_digest(tmp_path, monkeypatch, weighted):
    rng = np.random.default_rng(0)
    columns = {"source": rng.integers(200, size=3000), "target": rng.integers(200, size=3000)}
    if weighted:
        columns["weight"] = rng.random(3000)
    pq.write_table(pa.table(columns), edges := tmp_path / "edges.parquet", row_group_size=400)
    options = {"shard_nodes": 100, "walks": 2, "walk_sets": 1}
    expected = preprocess(edges, tmp_path / "one-piece", **options)["digest"]
    monkeypatch.setattr(edge_rows, "_PIECE_EDGES", 1000)
    monkeypatch.setattr(edge_sort, "_BUCKET_ARCS", 700)
    monkeypatch.setattr(edge_sort, "scatter_piece", scatter_piece := Mock(wraps=edge_sort.scatter_piece))
    monkeypatch.setattr(edge_sort, "sort_bucket", sort_bucket := Mock(wraps=edge_sort.sort_bucket))
    assert preprocess(edges, tmp_path / "three-pieces", workers=2, **options)["digest"] == expected
    assert sorted(call.args[1].row_groups for call in scatter_piece.call_args_list) == [(0, 3), (3, 6), (6, 8)]
    assert len(sort_bucket.call_args_list) == 9


def test_float16_and_generated_features(tmp_path, store):
    preprocess(SMALL, tmp_path / "half", shard_nodes=300, float16=True, walk_sets=1)
    half, full = (Store.open(path).read_features(0)[0] for path in (tmp_path / "half", store))
    assert half.dtype == np.float16 and (half == full.astype(np.float16)).all()
    preprocess("synthetic:nodes=1500,features=0,classes=3", tmp_path / "none", shard_nodes=400, walk_sets=1)
    nodes = list(read_store_graph(tmp_path / "none").values())
    x, y = np.array([node[0] for node in nodes]), np.array([node[1] for node in nodes])
    assert x[:, 0] == pytest.approx([np.log1p(len(node[2])) for node in nodes])
    centres = np.stack([x[::2][y[::2] == label, 5:].mean(0) for label in range(3)])
    assert (((x[1::2, None, 5:] - centres) ** 2).sum(2).argmin(1) == y[1::2]).mean() > 0.7


def test_defaults_are_logged_and_stratify_balances_the_random_split(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "pathgcn"):
        preprocess(SMALL, tmp_path, walk_sets=1, stratify=True)
    assert "symmetrised" in caplog.text and "60% train" in caplog.text
    counts = np.zeros((3, 4))
    for _, label, _, role in read_store_graph(tmp_path).values():
        counts[label, role] += 1
    assert counts[:, 1:] / counts.sum(1, keepdims=True) == pytest.approx(np.tile([0.6, 0.2, 0.2], (3, 1)), abs=0.005)
