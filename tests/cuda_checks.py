"""Comparisons of the CUDA backend with the CPU's.

They run on a GPU or, with TRITON_INTERPRET=1 and `device="cpu"`, in Triton's interpreter.
"""

import contextlib
import copy
from unittest import mock

import torch
from references import check_operator
from support import TINY_MODEL, assert_same_weights

from pathgcn.nn import PathGCN, sample_paths, transition
from pathgcn.nn.backends.cuda.backend import CudaBackend
from pathgcn.nn.backends.registry import BACKENDS, get_backend
from pathgcn.nn.dropout import DropoutMask, apply_dropout
from pathgcn.nn.model import Features
from pathgcn.nn.sparse import StackedCSR, sample_walk_tensor
from pathgcn.pipeline import preprocess
from pathgcn.trainer import train
from pathgcn.trainer.memory import MemoryPlan


def use_cuda_backend(device):
    return mock.patch.dict(BACKENDS, cpu=CudaBackend()) if device == "cpu" else contextlib.nullcontext()


def generate_hub_edges(node_count):
    """Node 0 is a hub in both directions, and the last two nodes are isolated."""
    others = torch.arange(node_count - 2)
    spokes = torch.stack([torch.zeros_like(others), others])
    return torch.cat([spokes, spokes.flip(0), torch.randint(node_count - 2, (2, node_count))], 1)


def check_walks_and_transition(device, node_count):
    torch.manual_seed(0)
    edges = generate_hub_edges(node_count)
    for weights in (None, torch.rand(edges.shape[1]) * (torch.rand(edges.shape[1]) < 0.8)):
        expected_walks = sample_paths(edges, node_count, 4, 7, 2**40 + 1, weights).nodes
        expected = transition(edges, node_count, weights).index
        with use_cuda_backend(device):
            walks = sample_paths(edges.to(device), node_count, 4, 7, 2**40 + 1, weights).nodes
            index = transition(edges.to(device), node_count, weights).index
            transposed = index.transposed
        assert torch.equal(walks.cpu(), expected_walks)
        for actual, reference in ((index, expected), (transposed, expected.transposed)):
            for array, reference_array in zip(actual.csr[:3], reference.csr[:3], strict=True):
                assert torch.equal(array.cpu()[: len(reference_array)], reference_array)


def check_walks_from_some_nodes(device):
    torch.manual_seed(0)
    source, target = generate_hub_edges(40)
    expected = sample_walk_tensor(get_backend(source.device).group_edges(source, target, 40, None), 4, 3, 5)[17:]
    backend = CudaBackend()
    adjacency = backend.group_edges(source.to(device), target.to(device), 40, None)
    assert torch.equal(backend.sample_walks(adjacency, 4, 3, 5, range(17, 40)).cpu(), expected)


def check_relabelling(device):
    torch.manual_seed(0)
    nodes, spans = (
        torch.randint(100, (700,), dtype=torch.int32),
        torch.tensor([[5, 20, 70], [20, 21, 90], [-5, -5, -54]]),
    )
    expected = torch.where((nodes >= 5) & (nodes < 21), nodes - 5, 36 + nodes // 8)
    expected = torch.where((nodes >= 70) & (nodes < 90), nodes - 54, expected)
    CudaBackend().relabel_nodes(nodes := nodes.to(device), spans.to(device), 100, 36, 3)
    assert torch.equal(nodes.cpu(), expected)


def check_dropout(device):
    torch.manual_seed(0)
    x = torch.randn(50, 67)
    x[0, :8] = torch.nan
    for relu in (False, True):
        expected = apply_dropout(x, DropoutMask(0.6, 2**61, 3, 2**27), relu)
        with use_cuda_backend(device):
            for seed in (2**61, torch.tensor(2**61, device=device)):
                actual = apply_dropout(x.to(device), DropoutMask(0.6, seed, 3, 2**27), relu)
                torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_operators(device, shape, dtype=torch.float32):
    with use_cuda_backend(device):
        for is_exact in (False, True):
            check_operator(*shape, True, is_exact, dtype=dtype, device=device)


def check_training_step(device, node_count, channels, block, count, readout=None):
    """The outputs and all gradients, with every kind of dropout on."""
    torch.manual_seed(0)
    edges, batch = generate_hub_edges(node_count), torch.arange(node_count) * 3 // node_count
    sparse = (torch.randn(node_count, 6) * (torch.rand(node_count, 6) < 0.5)).to_sparse_csr()
    arrays = torch.randn(node_count, 3), sparse.crow_indices(), sparse.col_indices().int(), sparse.values()
    model = PathGCN(9, channels, 4, 2, length=3, count=count, block=block, node_dropout=0.1, readout=readout)
    for parameter in (model.s, *model.norms.parameters()):
        torch.nn.init.normal_(parameter, 0.5, 0.5)

    def run_step(device):
        moved, (dense, *csr) = copy.deepcopy(model).to(device), (array.to(device) for array in arrays)
        y = moved(Features(dense, StackedCSR(*csr, 1, 6), 11, 70), edges.to(device), batch.to(device), seed=7)
        return y, *torch.autograd.grad(y.square().sum(), list(moved.parameters()))

    expected_results = run_step("cpu")
    with use_cuda_backend(device):
        results = run_step(device)
    for actual, expected in zip(results, expected_results, strict=True):
        assert (actual.cpu() - expected).norm() <= 1e-3 * expected.norm()


def check_static_training(directory, source, **options):
    """In the interpreter: padded batches with the CUDA backend's indexes give the weights of the ordinary step."""
    preprocess(source, directory / "store", shard_nodes=40, walks=2, walk_length=2, walk_sets=1)
    options = TINY_MODEL | {"layers": 1, "channels": 5, "epochs": 1, "device": "cpu", "workers": 1} | options
    train(directory / "store", directory / "ordinary", **options)
    with (
        use_cuda_backend("cpu"),
        mock.patch.object(MemoryPlan, "get_replay_bytes", return_value=1 << 30),
        mock.patch("pathgcn.trainer.data.padding._MIN_NODE_STEP", 64),
        # The interpreter patches Triton's globals, so only one thread may run kernels.
        mock.patch("pathgcn.trainer.data.loader.prefetch_map", lambda load, items: (load(item) for item in items)),
    ):
        train(directory / "store", directory / "static", **options)
    assert_same_weights(directory / "static", directory / "ordinary", tolerance=1e-5)
