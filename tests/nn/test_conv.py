import copy
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import build_dense_transition, convolve_exactly
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.nn import HeteroConv, SAGEConv, to_hetero, to_hetero_with_bases

from pathgcn.nn import PathConv, transition

RELATIONS = [("user", "follows", "user"), ("user", "buys", "item"), ("item", "sold", "user"), ("item", "none", "user")]


def generate_edges(source_count, target_count, edge_count):
    if not source_count or not target_count:
        return torch.empty(2, 0, dtype=torch.long)
    return torch.stack([torch.randint(source_count, (edge_count,)), torch.randint(target_count, (edge_count,))])


def generate_typed_graph():
    torch.manual_seed(0)
    x = {"user": torch.randn(12, 3), "item": torch.randn(7, 5)}
    edges = {key: generate_edges(len(x[key[0]]), len(x[key[2]]), 0 if key[1] == "none" else 9) for key in RELATIONS}
    edges[RELATIONS[0]] = torch.cat([edges[RELATIONS[0]], torch.arange(12).expand(2, -1)], 1)  # No isolated user.
    return x, edges


class TwoLayers(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.first, self.second = conv, copy.deepcopy(conv)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def test_path_conv_samples_in_training_and_is_exact_in_evaluation(edges):
    conv, x = PathConv(4, 6, length=3), torch.randn(30, 4)
    assert not torch.equal(conv(x, edges), conv(x, edges))
    torch.testing.assert_close(
        conv.eval()(x, edges), conv.linear(convolve_exactly(x, conv.s, build_dense_transition(edges, 30)))
    )


@given(st.integers(0, 9), st.integers(0, 9), st.integers(0, 20), st.integers(1, 5), st.booleans(), st.booleans())
def test_bipartite_input_equals_the_union_of_both_node_sets(sources, targets, edge_count, length, depthwise, has_x_dst):
    torch.manual_seed(edge_count)
    edges, conv = generate_edges(sources, targets, edge_count), PathConv(3, 4, length, depthwise=depthwise).eval()
    torch.nn.init.normal_(conv.s)
    x_src, weights = torch.randn(sources, 3, requires_grad=True), torch.rand(edges.shape[1])
    x_dst = (torch.randn(targets, 3) * has_x_dst).requires_grad_()
    actual = conv((x_src, x_dst if has_x_dst else None), edges, weights, size=(sources, targets))
    step = build_dense_transition(edges + torch.tensor([[0], [sources]]), sources + targets, weights)
    expected = conv.linear(convolve_exactly(torch.cat([x_src, x_dst]), conv.s, step))[sources:]
    inputs = [x_src, *conv.parameters(), *[x_dst] * has_x_dst]
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.square().sum(), inputs)) for y in (actual, expected)], atol=1e-4, rtol=1e-4
    )


def test_bipartite_samples_average_to_the_exact_result():
    torch.manual_seed(0)
    edges, x, conv = generate_edges(20, 6, 30), (torch.randn(20, 3), torch.randn(6, 5)), PathConv((3, 5), 4, count=2)
    samples, expected = torch.stack([conv(x, edges) for _ in range(500)]), conv.eval()(x, edges)
    assert (samples.mean(0) - expected).norm() < 0.15 * (samples[0] - expected).norm()


@pytest.mark.parametrize("in_channels", [4, (4, 4)])
def test_a_slice_of_x_src_is_the_same_nodes(in_channels):
    torch.manual_seed(0)
    x, edges, conv = torch.randn(30, 4), generate_edges(30, 10, 60), PathConv(in_channels, 6).eval()
    expected = conv(x, edges)
    assert torch.equal(conv((x, x), edges), expected)
    with torch.inference_mode():  # Here a view has no `_base`.
        x = x.clone()
        torch.testing.assert_close(conv((x, x[:10]), edges), expected[:10])
        torch.testing.assert_close(conv((x, x[:10]), transition(edges, 30)), expected[:10])
        assert torch.equal(conv((x, x[1:11]), edges), conv((x, x[1:11].clone()), edges))


def test_a_pair_of_widths_on_one_node_set_uses_whole_paths(edges):
    x, conv = torch.randn(30, 4), PathConv((4, 4), 6, length=4).eval()
    torch.nn.init.normal_(conv.s)
    step = build_dense_transition(edges, 30).float()
    expected = conv.linear(convolve_exactly(step @ x, conv.s, step)) + conv.linear_dst(x)
    torch.testing.assert_close(conv(x, edges), expected)


@pytest.mark.parametrize("wrapper", ["to_hetero", "HeteroConv"])
def test_typed_models_match_sage_conv(wrapper):
    def build_model(conv):
        if wrapper == "HeteroConv":
            return HeteroConv({relation: copy.deepcopy(conv) for relation in RELATIONS})
        return to_hetero(TwoLayers(conv), (["user", "item"], RELATIONS))

    x, edges = generate_typed_graph()
    model, reference = build_model(PathConv((-1, -1), 4, length=2)), build_model(SAGEConv((-1, -1), 4))
    sum(y.sum() for y in model(x, edges).values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    weights = {
        name.replace("linear_dst", "lin_r").replace("linear", "lin_l"): w for name, w in model.state_dict().items()
    }
    assert not reference.load_state_dict(weights, strict=False).missing_keys
    torch.testing.assert_close(model.eval()(x, edges), reference(x, edges))


def test_rejects_what_it_cannot_compute(edges):
    x, conv = torch.randn(30, 4), PathConv(4, 6)
    cases = [
        (((x, torch.randn(30, 5)), edges), r"pass in_channels=\(4, 5\) or \(-1, -1\)"),
        ((x[:, :3], edges), "takes 4 channels, but x has 3"),
        (((x, torch.randn(10, 4)), edges), r"edge_index\[1\] names nodes 0 to 29, but there are 10 nodes"),
        (((x, x[:10]), edges), r"edge_index\[1\] names nodes 0 to 29, but there are 10 nodes"),
        (((torch.randn(10, 4), x), edges), r"edge_index\[0\] names nodes 0 to 29, but there are 10 nodes"),
        ((x, edges, None, (30, 10)), "size has 10 target nodes, but the other arguments have 30"),
        (((x, x + 1), transition(edges, 30)), "cover one set of nodes"),
    ]
    for arguments, message in cases:
        with pytest.raises(ValueError, match=message):
            conv(*arguments)
    with pytest.raises(TypeError, match="x_src must be a tensor"):
        conv((None, x), edges)
    with pytest.raises(ValueError, match="use to_hetero or HeteroConv"):
        to_hetero_with_bases(TwoLayers(conv), (["user", "item"], RELATIONS), num_bases=2)
    set_masks(conv, torch.ones(90), edges)
    with pytest.raises(ValueError, match="edge mask"):
        conv(x, edges)


def test_only_path_conv_imports_pyg():
    code = (
        "import sys; from pathgcn.nn import PathGCN; assert not {'torch_geometric', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
