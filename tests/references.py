"""The operator written out literally, and the checks that hold on every device."""

import math

import torch

from pathgcn.nn import path_conv, sample_paths, transition
from pathgcn.nn.dropout import DropoutMask, apply_dropout


def convolve_literally(x, s, nodes):
    return (x[nodes.long()] * s.expand(x.shape[1], -1).t()[None, :, None]).sum(1).mean(1)


def build_dense_transition(edges, n, weights=None):
    matrix = torch.zeros(n, n, dtype=torch.float64)
    matrix.index_put_(
        (edges[1].cpu(), edges[0].cpu()),
        torch.ones(edges.shape[1]).double() if weights is None else weights.cpu().double(),
        True,
    )
    matrix += torch.diag(matrix.sum(1) == 0)
    return matrix / matrix.sum(1, keepdim=True)


def convolve_exactly(x, s, step):
    s = s.expand(x.shape[1], -1)
    return sum(torch.linalg.matrix_power(step.to(x), i) @ x * s[:, i] for i in range(s.shape[1]))


def check_operator(n, c, k, p, depthwise, is_exact, seed=0, dtype=torch.float32, device="cpu"):
    """The output and the gradients of x, s and the skip input."""
    torch.manual_seed(seed)
    edges, weights = torch.randint(n, (2, 2 * n), device=device), torch.rand(2 * n, device=device)
    x, skip, dy = torch.randn(3, n, c, device=device).to(dtype)
    inputs = [
        tensor.requires_grad_() for tensor in (x, torch.randn((c, k) if depthwise else (k,), device=device), skip)
    ]
    float64_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    graph = transition(edges, n, weights) if is_exact else sample_paths(edges, n, k, p, seed)
    y = path_conv(inputs[0], inputs[1], graph, inputs[2], 0.25)
    expected = (
        convolve_exactly(*float64_inputs[:2], build_dense_transition(edges, n, weights))
        if is_exact
        else convolve_literally(*float64_inputs[:2], graph.nodes)
    ) + 0.25 * float64_inputs[2]
    results = (
        (y, *torch.autograd.grad(y, inputs, dy)),
        (expected, *torch.autograd.grad(expected, float64_inputs, dy.double())),
    )
    assert y.dtype == dtype
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= (2e-2 if dtype.itemsize == 2 else 1e-5) * (expected.norm() + 1)


def apply_model_formulas(model, x, convolve, seed):
    """The blocks' formulas in stock torch, with `convolve(x, s)` as K. Only the dropout masks come from pathgcn."""

    def drop(values, rate, stream):
        mask = DropoutMask(rate if model.training else 0.0, seed, stream)
        return values * apply_dropout(torch.ones_like(values), mask)

    h = drop(x, model.input_dropout, 2) @ model.opening + model.opening_bias
    first = h = h if model.block == "residual" else h.relu()
    for layer, weight in enumerate(model.weights):
        s = model.s[0 if model.variant == "global" else layer]
        if model.block == "residual":
            h = h + drop((convolve(model.norms[layer](h), s) @ weight).relu(), model.dropout, 4 + layer)
            continue
        mixed = convolve(drop(h, model.dropout, 4 + layer), s)
        if model.block == "initial":
            beta, mixed = math.log(1 + 0.5 / (layer + 1)), 0.9 * mixed + 0.1 * first
            h = ((1 - beta) * mixed + beta * mixed @ weight).relu()
        else:
            h = (mixed @ weight).relu()
    return model.closing(model.norms[-1](h) if model.norms else drop(h, model.dropout, 4 + model.num_layers))
