import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import build_dense_transition, convolve_exactly
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.transforms import ToSparseTensor

from pathgcn.nn import PathConv, PathGCN, path_conv, sample_paths, transition

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class CooMatrix:
    """The interface of `torch_sparse.SparseTensor`, which is not a dependency."""

    def __init__(self, dense):
        self.matrix = dense.to_sparse()

    def coo(self):
        return *self.matrix.indices(), self.matrix.values()

    def sparse_sizes(self):
        return tuple(self.matrix.shape)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc, CooMatrix]
)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_sparse_adjacency_equals_its_weighted_edges(convert, sources, targets, seed):
    torch.manual_seed(seed)
    x, conv = (torch.randn(sources, 3), torch.randn(targets, 3)), PathConv(3, 4).eval()
    dense = torch.rand(targets, sources) * (torch.rand(targets, sources) < 0.3)
    edges, weights = dense.nonzero().t().flip(0), dense[dense != 0]
    torch.testing.assert_close(conv(x, convert(dense)), conv(x, edges, weights))
    assert len(conv((x[0], None), convert(dense))) == targets
    dense = torch.rand(sources, sources) * (torch.rand(sources, sources) < 0.3)
    edges, weights, adj_t = dense.nonzero().t().flip(0), dense[dense != 0], convert(dense)
    expected = convolve_exactly(x[0], conv.s, build_dense_transition(edges, sources, weights))
    torch.testing.assert_close(path_conv(x[0], conv.s, transition(adj_t)), expected)
    torch.testing.assert_close(conv(x[0], adj_t), conv.linear(expected))
    assert torch.equal(sample_paths(adj_t, seed=1).nodes, sample_paths(edges, sources, 5, 5, 1, weights).nodes)


def test_pyg_formats_give_the_result_of_edge_index(edges):
    edges = edges.unique(dim=1).contiguous()
    x, weights, model = torch.randn(30, 4), torch.rand(edges.shape[1]), PathGCN(4, 8, 3, 2).eval()
    expected, edge_index = model(x, edges, edge_weight=weights), EdgeIndex(edges, sparse_size=(30, 30))
    torch.testing.assert_close(model(ToSparseTensor()(Data(x, edges, edge_weight=weights))), expected)
    assert torch.equal(model(x, edge_index, edge_weight=weights), expected)
    assert torch.equal(model(x, transition(edge_index, edge_weight=weights)), expected)
    repeated = torch.sparse_coo_tensor(
        edges.flip(0).repeat(1, 2), torch.cat([weights**2, weights - weights**2]), (30, 30)
    )
    torch.testing.assert_close(model(x, repeated), expected)


def test_rejects_invalid_adjacencies(edges):
    adj_t = torch.ones(4, 4).to_sparse()
    cases = [
        ((edges,), "num_nodes is required"),
        ((adj_t, 5), "the adjacency has 4 source nodes, but the other arguments have 5"),
        ((torch.ones(3, 4).to_sparse(),), "pass a bipartite one to PathConv"),
        ((torch.ones(4, 3).to_sparse(),), "pass a bipartite one to PathConv"),
        ((adj_t, 4, torch.ones(16)), "do not pass edge_weight"),
        ((-adj_t,), "non-negative"),
        ((adj_t.clone().requires_grad_(),), "gets no gradient"),
        ((torch.ones(4, 4, 2).to_sparse(2),), "a matrix of scalars"),
        ((edges, 30, torch.ones(3)), r"edge_weight must have shape \[90\]"),
    ]
    for arguments, message in cases:
        with pytest.raises(ValueError, match=message):
            transition(*arguments)
    with pytest.raises(TypeError, match="not a list"):
        transition(edges.tolist(), 30)
