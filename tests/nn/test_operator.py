import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import build_dense_transition, check_operator, convolve_exactly, convolve_literally

from pathgcn.nn import Paths, path_conv, sample_paths, transition
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import index_walks


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("depthwise", [False, True])
@given(
    st.integers(1, 60),
    st.sampled_from([1, 3, 17, 48, 63, 64, 65, 96, 200]),
    st.integers(1, 12),
    st.sampled_from([1, 5, 17, 50]),
    st.integers(0, 99),
)
def test_operator_and_gradients_match_the_literal_form(is_exact, depthwise, n, c, k, p, seed):
    check_operator(n, c, k, p, depthwise, is_exact, seed)


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype, is_exact):
    check_operator(50, 70, 4, 3, True, is_exact, dtype=dtype)


def test_sampled_operator_converges_to_the_exact_one(edges):
    x, s, weights = torch.randn(30, 4), torch.randn(4, 5), torch.rand(90)
    for edge_weight in (None, weights):
        expected = convolve_exactly(x, s, build_dense_transition(edges, 30, edge_weight))
        samples = torch.stack(
            [path_conv(x, s, sample_paths(edges, 30, 5, 3, seed, edge_weight)) for seed in range(2500)]
        )
        assert (samples.mean(0) - expected).norm() < 0.04 * (samples[0] - expected).norm()


def test_the_custom_op_passes_torchs_checks(edges):
    x, s = torch.randn(30, 3).double().requires_grad_(), torch.randn(3, 4).double().requires_grad_()
    for graph in (sample_paths(edges, 30, 4, 2, 0), transition(edges, 30)):
        assert torch.autograd.gradcheck(path_conv, (x, s, graph))
    index = [*graph.index.csr[:3], *graph.index.transposed.csr[:3]]
    torch.library.opcheck(
        torch.ops.pathgcn.path_conv, (x, s.detach().t().contiguous().requires_grad_(), None, 0.0, index, True)
    )


def test_compiling_goes_through_the_custom_op(edges):
    paths, x = sample_paths(edges, 30, 4, 2, 0), torch.randn(30, 3, requires_grad=True)
    s, propagator = torch.randn(3, 4, requires_grad=True), paths.propagator
    propagator.prepare_backward()
    compiled = torch.compile(lambda x, s: path_conv(x, s, propagator), backend="aot_eager", fullgraph=True)
    results = [
        (y, *torch.autograd.grad(y.square().sum(), (x, s)))
        for y in (compiled(x, s), convolve_literally(x, s, paths.nodes))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_rejects_invalid_arguments(edges):
    paths, x, s = sample_paths(edges, 30, 3, 2, 0), torch.randn(30, 4), torch.ones(3)
    cases = [
        ((x[:9], s, paths), "it needs 30 rows"),
        ((x, torch.ones(4), paths), "the kernel has 4 weights, but the paths have length 3"),
        ((x, torch.ones(5, 3), paths), r"s must have shape \[k\] or \[4, k\]"),
        ((x.long(), s, paths), "x must be floats"),
        ((x, s, paths, x[:9]), r"skip must have shape \[30, 4\]"),
        ((x, s, Paths(paths.nodes + 1)), "paths names nodes 1 to 30, but there are 30 nodes"),
        ((x, s, Paths(paths.nodes.flip(0))), "must start at node j"),
    ]
    for arguments, message in cases:
        with pytest.raises(ValueError, match=message):
            path_conv(*arguments)


def test_index_may_have_more_columns_than_rows(edges):
    walks = sample_paths(edges, 30, 4, 3, 0).nodes[:12]
    propagator = Propagator(index_walks(walks, 30), is_exact=False)
    x, s = torch.randn(30, 5, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    outputs = path_conv(x, s, propagator), convolve_literally(x, s, walks)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y.square().sum(), (x, s))) for y in outputs])
    with pytest.raises(ValueError, match="needs a row of the index for each of its columns"):
        path_conv(x, s, Propagator(index_walks(walks[:, :2], 30), is_exact=True))
