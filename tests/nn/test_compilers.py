"""`torch.compile`, `torch.export` and `torch.autocast` against the eager float32 results."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

from pathgcn.nn import PathConv, PathGCN, path_conv, sample_paths, transition
from pathgcn.nn.model import Features
from pathgcn.nn.sparse import StackedCSR

BLOCK_READOUTS = [("bare", "max"), ("initial", "sum"), ("residual", "mean")]


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


class UserModel(torch.nn.Module):
    """One layer takes edges, and the other paths that the model samples itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second = PathConv(5, 6, length=3), PathConv(6, 2, length=4)

    def forward(self, x, edge_index):
        paths = sample_paths(edge_index, x.shape[0], 4) if self.training else transition(edge_index, x.shape[0])
        return self.second(self.first(x, edge_index).relu(), paths)


def compute_results(module, *arguments, seed=0):
    """The output and the gradient of each parameter."""
    torch.manual_seed(seed)
    y = module(*arguments)
    return y, *torch.autograd.grad(y.float().square().sum(), list(module.parameters()))


def split_features(x):
    csr = x[:, 2:].to_sparse_csr()
    arrays = csr.crow_indices().clone(), csr.col_indices().int(), csr.values().clone()
    return Features(x[:, :2], StackedCSR(*arrays, 1, x.shape[1] - 2))


def check_compiled_steps(module, generate_arguments, fullgraph=True):
    """Each step has other edges and paths, and only the first may compile."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled, frame_counts = torch.compile(module, backend=counter, fullgraph=fullgraph), []
    for seed in range(3):
        arguments = generate_arguments(torch.randint(30, (2, 90)))
        actual = compute_results(compiled, *arguments, seed=seed)
        torch.testing.assert_close(actual, compute_results(module, *arguments, seed=seed))
        frame_counts.append(counter.frame_count)
    assert frame_counts[0] == frame_counts[-1] > 0


@pytest.mark.parametrize("training", [True, False])
def test_user_model_compiles_as_one_graph(training):
    check_compiled_steps(UserModel().train(training), lambda edges: (torch.randn(30, 5), edges))


def test_compiles_with_prepared_paths():
    check_compiled_steps(PathConv(5, 2), lambda edges: (torch.randn(30, 5), sample_paths(edges, 30)))


@pytest.mark.parametrize(("block", "readout"), BLOCK_READOUTS)
def test_path_gcn_compiles_as_one_graph(block, readout):
    model = PathGCN(5, 8, 3, 3, block=block, readout=readout, node_dropout=0.2, recompute=block == "initial")
    features = split_features(torch.randn(30, 5))
    check_compiled_steps(model, lambda edges: (features, edges, torch.randint(2, (30,)) * torch.randint(1, 4, ())))


def test_path_gcn_compiles_in_evaluation_mode():
    check_compiled_steps(PathGCN(5, 8, 3, 2).eval(), lambda edges: (torch.randn(30, 5), edges))


def test_compiled_layer_tells_slices_from_other_nodes(edges):
    conv, x, edges = PathConv(-1, 2), torch.randn(30, 5), edges % torch.tensor([[30], [10]])
    compiled = torch.compile(conv, backend="aot_eager")
    compiled((x, x[:10].clone()), edges)  # Materializes the parameters.
    adj_t = torch.sparse_coo_tensor(edges.flip(0), torch.ones(90), (10, 30))
    for arguments in [((x, x[:10].clone()), edges), ((x, x[:10]), edges), ((x, x[:10]), adj_t)]:
        torch.testing.assert_close(compute_results(compiled, *arguments), compute_results(conv, *arguments))


def test_exported_programs_run_in_a_new_process(edges, tmp_path):
    x, batch = torch.randn(30, 5), torch.arange(30) // 10
    other_x, other_edges, other_batch = torch.randn(5, 17).t(), torch.randint(17, (2, 40)), torch.arange(17) // 4
    graph, other_graph = transition(edges, 30), transition(other_edges, 17)
    rows, graph_shapes = {0: Dim.DYNAMIC}, [{0: Dim.DYNAMIC}] * 3
    cases = [
        (PathConv(5, 2), (x, graph), (other_x, other_graph), (rows, graph_shapes)),
        (PathConv(5, 2), (x, sample_paths(edges, 30)), (other_x, sample_paths(other_edges, 17)), (rows, [rows])),
        (UserModel(), (x, edges), (other_x, other_edges), (rows, {1: Dim.DYNAMIC})),
    ]
    for block, readout in BLOCK_READOUTS:
        model = PathGCN(5, 8, 3, 2, block=block, readout=readout)
        cases.append((model, (x, graph, batch), (other_x, other_graph, other_batch), (rows, graph_shapes, rows)))
    for index, (module, examples, arguments, shapes) in enumerate(cases):
        program = torch.export.export(module.eval(), examples, dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / f"{index}.pt2")
        torch.save((arguments, module(*arguments)), tmp_path / f"{index}.pt")
    torch.testing.assert_close(compute_results(program.module(), *arguments), compute_results(module, *arguments))
    with pytest.raises(ValueError, match="batch must number the graphs from 0"):
        program.module()(other_x, other_graph, other_batch - 1)
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        program.module()(other_x, graph, other_batch)
    code = f"""
import torch, pathgcn.nn
for index in range({len(cases)}):
    arguments, expected = torch.load(f"{{index}}.pt")
    torch.testing.assert_close(torch.export.load(f"{{index}}.pt2").module()(*arguments), expected)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_exported_module_may_hold_its_graph(edges):
    class FixedGraphModel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.graph = PathGCN(5, 8, 3, 2), transition(edges, 30)

        def forward(self, x):
            return self.model(x, self.graph)

    module, x = FixedGraphModel().eval(), torch.randn(30, 5)
    torch.testing.assert_close(torch.export.export(module, (x + 1,)).module()(x), module(x))


def check_autocast(module, dtype, *arguments):
    expected = compute_results(module, *arguments)
    with torch.autocast("cpu", dtype):
        torch.manual_seed(0)
        y = module(*arguments)
        inside = compute_results(module, *arguments)  # With the backward pass under autocast too.
    outside = y, *torch.autograd.grad(y.float().square().sum(), list(module.parameters()))
    assert not torch.equal(y.float(), expected[0])
    for results in (inside, outside):
        for actual, reference in zip(results, expected, strict=True):
            assert (actual - reference).norm() <= 0.2 * reference.norm()  # Rounding flips some ReLU gates.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("block", ["bare", "initial", "residual"])
@pytest.mark.parametrize("readout", [None, "mean", "sum", "max"])
def test_path_gcn_under_autocast(edges, dtype, block, readout):
    x, batch = torch.randn(30, 5), torch.arange(30) // 10
    for recompute, features in [(False, x), (True, split_features(x))]:
        model = PathGCN(5, 32, 3, 2, block=block, readout=readout, recompute=recompute, dropout=0.1)
        check_autocast(model, dtype, features, edges, batch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layers_under_autocast(edges, dtype):
    x = torch.randn(30, 5)
    check_autocast(UserModel(), dtype, x, edges)
    check_autocast(PathConv((5, 3), 4), dtype, (x, torch.randn(30, 3)), edges)
    with torch.autocast("cpu", dtype):
        assert PathConv(5, 4)((x.to(dtype), x), edges).dtype == dtype
        assert path_conv(x.to(dtype), torch.ones(3), transition(edges, 30)).dtype == dtype
