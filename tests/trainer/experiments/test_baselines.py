"""The baseline models, their data and their fast kernels."""

import contextlib
import shutil

import msgspec
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.datasets import TUDataset

from pathgcn.pipeline import Store, preprocess
from pathgcn.trainer.experiments.baselines import _compute_roc_auc, train_baseline
from pathgcn.trainer.experiments.fast_kernels import FastKernels
from pathgcn.trainer.experiments.pyg_data import load_whole_graph, normalize_adjacency, split_graphs
from pathgcn.trainer.experiments.pyg_models import NODE_MODELS, ModelSettings
from pathgcn.trainer.experiments.tables import read_packaged_toml

BASELINE_SETTINGS = read_packaged_toml("baselines.toml")


@pytest.fixture(scope="module")
def cora(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("cora")
    preprocess(shared / "data/planetoid/Cora", path, walk_sets=1, shard_nodes=1000)
    return Store.open(path)


@pytest.mark.parametrize("method", NODE_MODELS)
def test_baselines_learn_cora(method, cora):
    """The published scores are about 59 for the MLP and above 80 for the rest, after longer training."""
    overrides = {"layers": 2, "channels": 32, "lr": 0.02, "epochs": 60, "seed": 0, "split": "public"}
    result = train_baseline(cora, method, BASELINE_SETTINGS[method]["all"] | overrides, torch.device("cpu"))
    assert 0.45 < result.test < 0.65 if method == "MLP" else result.test > 0.72


def test_roc_auc_matches_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    logits, labels = (
        torch.randint(4, (60, 2), generator=generator).float(),
        torch.randint(2, (60,), generator=generator),
    )
    assert _compute_roc_auc(logits, labels) == pytest.approx(roc_auc_score(labels, logits[:, 1] - logits[:, 0]))


def test_split_graphs_matches_pyg(shared, tmp_path):
    def describe_graphs(graphs):
        return sorted((graph.num_nodes, graph.num_edges, int(graph.edge_index.max()), int(graph.y)) for graph in graphs)

    preprocess(shared / "data/tu/MUTAG", tmp_path / "store", walk_sets=1)
    store = Store.open(tmp_path / "store")
    shutil.copytree(shared / "data/tu/MUTAG", tmp_path / "pyg/MUTAG")
    expected = describe_graphs(TUDataset(tmp_path / "pyg", "MUTAG"))
    assert describe_graphs(split_graphs(store, load_whole_graph(store, "fold-0"))) == expected


@pytest.mark.parametrize("method", ["MLP", "GCN", "GAT", "APPNP", "JKNet", "GCNII"])
def test_fast_kernels_match_torch(method):
    torch.manual_seed(0)
    x, edge_index = torch.randn(40, 30).relu().to_sparse(), torch.randint(40, (2, 90))
    settings = msgspec.convert(BASELINE_SETTINGS[method]["all"] | {"layers": 3}, ModelSettings)
    model = NODE_MODELS[method](30, 3, settings).eval()
    results = []
    for mode in (FastKernels(), contextlib.nullcontext()):
        with mode, torch.profiler.profile() as profile:
            logits = model(x, edge_index if model.takes_edge_index else normalize_adjacency(edge_index, 40))
        assert any(event.name == "_SparseProduct" for event in profile.events()) == isinstance(mode, FastKernels)
        results.append([logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_index_is_cached_for_the_lifetime_of_its_matrix():
    matrix, x = normalize_adjacency(torch.tensor([[0, 1], [1, 0]]), 3), torch.ones(3, 2)
    with FastKernels() as kernels:
        torch.sparse.mm(matrix, x)
        index = kernels.indexes[matrix]
        torch.sparse.mm(matrix, x)
    assert kernels.indexes[matrix] is index
    del matrix
    assert not kernels.indexes


def test_fast_dropout_preserves_mean_and_varies_mask():
    torch.manual_seed(0)
    with FastKernels():
        first, second = (torch.nn.functional.dropout(torch.ones(20000), 0.75) for _ in range(2))
    assert first.unique().tolist() == [0, 4] and first.mean() == pytest.approx(1, abs=0.05)
    assert not torch.equal(first, second)
