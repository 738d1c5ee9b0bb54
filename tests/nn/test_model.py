from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import (
    apply_model_formulas,
    build_dense_transition,
    convolve_exactly,
    convolve_literally,
)
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter

from pathgcn.nn import PathGCN, sample_paths
from pathgcn.nn.matmul import pool_graphs
from pathgcn.nn.model import Features
from pathgcn.nn.sparse import StackedCSR, index_graphs


@pytest.mark.parametrize("variant", ["global", "layer", "depthwise"])
@pytest.mark.parametrize("block", ["bare", "initial", "residual"])
@given(st.sampled_from([3, 64, 130]), st.integers(1, 4), st.integers(1, 5), st.sampled_from([3, None]), st.booleans())
def test_model_follows_its_formulas(variant, block, channels, layers, length, count, recompute):
    torch.manual_seed(channels)
    edges, x = torch.randint(30, (2, 90)), torch.randn(30, 5).double()
    options = {"length": length, "count": count, "variant": variant, "block": block, "recompute": recompute}
    model = PathGCN(5, channels, 3, layers, dropout=0.3, **options).double()
    assert model.s.numel() == length * {"global": 1, "layer": layers, "depthwise": layers * channels}[variant]
    for parameter in (model.s, *model.norms.parameters()):
        torch.nn.init.normal_(parameter, 0.5, 0.5)
    if count:
        convolve = partial(convolve_literally, nodes=sample_paths(edges, 30, length, count, 1).nodes)
    else:
        convolve = partial(convolve_exactly, step=build_dense_transition(edges, 30))
    outputs = model(x, edges, seed=1), apply_model_formulas(model, x, convolve, seed=1)
    results = [(y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))) for y in outputs]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * (expected.norm() + 1)
    with torch.no_grad():
        assert torch.equal(model(x, edges, seed=1), outputs[0])


@pytest.mark.parametrize("block", ["bare", "initial", "residual"])
def test_half_precision_and_compiled_models_match_the_plain_one(edges, block):
    model, x = PathGCN(5, 8, 3, 2, block=block), torch.randn(30, 5)
    expected = model(x, edges, seed=1)
    assert torch.equal(torch.compile(model, backend="aot_eager")(x, edges, seed=1), expected)
    torch.testing.assert_close(model.half()(x.half(), edges, seed=1).float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("readout", ["mean", "sum", "max"])
def test_readout_matches_pyg(readout):
    torch.manual_seed(0)
    x, batch = torch.randn(40, 7, requires_grad=True), torch.randint(5, (40,)) * 2
    outputs = pool_graphs(x, index_graphs(batch, 9), readout), scatter(x, batch, reduce=readout)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in outputs])


@pytest.mark.parametrize("block", ["initial", "residual"])
def test_recomputing_64_layers_changes_no_gradient(edges, block):
    model, x, gradients = PathGCN(5, 8, 3, 64, block=block, node_dropout=0.2), torch.randn(30, 5), []
    for model.recompute in (False, True):
        gradients.append(torch.autograd.grad(model(x, edges, seed=1).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert gradients[0][0].abs().max() > 1e-4


def test_sparse_inputs_act_like_dense_ones(edges):
    x = torch.randn(30, 9) * (torch.rand(30, 9) < 0.4)
    csr = x[:, 2:].to_sparse_csr()
    features = Features(x[:, :2], StackedCSR(csr.crow_indices(), csr.col_indices().int(), csr.values(), 1, 7))
    model = PathGCN(9, 8, 3, 2).double().eval()
    torch.testing.assert_close(model(features, edges), model(x, edges))
    model.train()  # With dropout on, the backward pass must use the forward pass's mask.
    assert torch.autograd.gradcheck(
        lambda w: torch.func.functional_call(model, {"opening": w}, (features, edges), {"seed": 3}),
        model.opening.detach().requires_grad_(),
        fast_mode=True,
    )


@pytest.mark.parametrize("readout", [None, "mean", "sum", "max"])
def test_a_pyg_batch_equals_its_graphs_one_by_one(readout):
    torch.manual_seed(0)
    graphs = [Data(torch.randn(n, 4), torch.randint(n, (2, 2 * n))) for n in (5, 1, 9)]
    model = PathGCN(4, 8, 3, 2, readout=readout).eval()
    together = model(Batch.from_data_list(graphs))
    assert len(together) == (3 if readout else 15)
    torch.testing.assert_close(together, torch.cat([model(graph) for graph in graphs]))
