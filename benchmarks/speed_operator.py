"""The operator's forward plus backward pass beside stock PyTorch forms, whose results are checked against it."""

import statistics
from functools import partial

import torch
from timing import measure_milliseconds, print_heading, print_row
from torch.nn.functional import embedding_bag

from pathgcn.nn import Paths, path_conv, sample_paths, transition

LAYERS_PER_INDEX = 8
# Nodes, channels, k, p, mean degree, and whether there are hubs.
SHAPES = [
    (2708, 64, 5, 5, 4, False),
    (19717, 256, 7, 10, 4.5, False),
    (2400, 2048, 5, 5, 28, False),
    (169343, 128, 5, 5, 14, False),
    (50000, 37, 4, 8, 10, True),
    (30000, 100, 2, 50, 40, True),
    (10000, 129, 12, 1, 6, False),
    (80000, 64, 2, 1, 10, True),
    (5000, 200, 12, 50, 8, True),
    (1000, 17, 3, 5, 5, False),
]


def generate_edges(nodes, degree, hubs):
    ends = (torch.rand(2, int(nodes * degree / 2)) ** torch.tensor([[1], [4 if hubs else 1]]) * nodes).long()
    ends = torch.randperm(nodes)[ends.clamp(max=nodes - 1)]
    return torch.cat([ends, ends.flip(0)], 1)


def build_pathgcn_form(nodes):
    paths = Paths(nodes)
    paths.propagator.prepare_backward()
    return lambda x, s: path_conv(x, s, paths)


def build_literal_form(nodes):
    nodes = nodes.long()
    return lambda x, s: (x[nodes] * s.t()[None, :, None]).sum(1).mean(1)


def build_embedding_bag_form(nodes):
    steps = [nodes[:, i].contiguous() for i in range(1, nodes.shape[1])]
    return lambda x, s: sum((embedding_bag(b, x, mode="mean") * s[:, i + 1] for i, b in enumerate(steps)), x * s[:, 0])


class Product(torch.autograd.Function):
    """A sparse product that is given its transpose, which stock autograd would rebuild in every backward pass."""

    @staticmethod
    def forward(ctx, x, matrix, transposed):
        ctx.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(ctx, dy):
        return ctx.transposed @ dy, None, None


def build_csr_form(nodes):
    n, k, p = nodes.shape
    rows = torch.arange(n, device=nodes.device).repeat_interleave(p)
    values = torch.full((n * p,), 1 / p, device=nodes.device)
    steps = [torch.sparse_coo_tensor(torch.stack([rows, nodes[:, i].flatten()]), values, (n, n)) for i in range(1, k)]
    pairs = [(step.to_sparse_csr(), step.t().to_sparse_csr()) for step in steps]
    return lambda x, s: sum((Product.apply(x, *pair) * s[:, i + 1] for i, pair in enumerate(pairs)), x * s[:, 0])


def build_exact_form(edges, n):
    graph = transition(edges, n)
    graph.prepare_backward()
    return lambda x, s: path_conv(x, s, graph)


def build_horner_form(edges, n):
    isolated = (torch.bincount(edges[1], minlength=n) == 0).nonzero().t().expand(2, -1)
    edges = torch.cat([edges, isolated], 1)
    step = torch.sparse_coo_tensor(edges.flip(0), 1 / torch.bincount(edges[1])[edges[1]], (n, n))
    pair = step.to_sparse_csr(), step.t().to_sparse_csr()

    def apply(x, s):
        y = x * s[:, -1]
        for i in reversed(range(s.shape[1] - 1)):
            y = torch.addcmul(Product.apply(y, *pair), x, s[:, i])
        return y

    return apply


def check_results(form, results, expected):
    for actual, reference in zip(results, expected, strict=True) if expected else ():
        assert (actual - reference).norm() < 1e-3 * reference.norm(), form


def measure_form(form, graph, inputs, expected=None):
    (x, s, dy), (build, apply) = inputs, measure_milliseconds(lambda: form(graph), 0.2, 1)
    step, result = measure_milliseconds(lambda: (y := apply(x, s), *torch.autograd.grad(y, (x, s), dy)), 0.4, 2)
    check_results(form, result, expected)
    return step + build / LAYERS_PER_INDEX, result


def generate_cases(args, shapes):
    for n, c, k, p, degree, hubs in shapes:
        inputs = [torch.randn(shape, device=args.device, requires_grad=True) for shape in ((n, c), (c, k), (n, c))]
        yield (n, c, k, p), ", hubs" * hubs, generate_edges(n, degree, hubs).to(args.device), inputs


def benchmark_sampled_operator(args, shapes=SHAPES):
    columns = "pathgcn", "Sparse CSR", "`embedding_bag`", "Literal", "x best stock", "GB/s gathered"
    print_heading("Sampled operator, ms", "Nodes, channels, k, p", *columns)
    ratios = []
    for (n, c, k, p), suffix, edges, inputs in generate_cases(args, shapes):
        nodes = sample_paths(edges, n, k, p, seed=0).nodes
        own_time, expected = measure_form(build_pathgcn_form, nodes, inputs)
        stock = [measure_form(form, nodes, inputs, expected)[0] for form in (build_csr_form, build_embedding_bag_form)]
        literal_time = (
            measure_form(build_literal_form, nodes, inputs, expected)[0] if n * c * k * p < 3e8 else "not run"
        )
        ratios.append(min(stock) / own_time)
        byte_count = 4 * c * (2 * len(Paths(nodes).propagator.index.cols) + 5 * n)
        print_row(
            f"{n}, {c}, {k}, {p}{suffix}", own_time, *stock, literal_time, ratios[-1], byte_count / own_time / 1e6
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}, minimum {min(ratios):.1f}")


def benchmark_exact_operator(args, shapes=SHAPES):
    print_heading("Exact operator, ms", "Nodes, channels, k", "pathgcn", "Sparse CSR", "x")
    for (n, c, k, _), suffix, edges, inputs in generate_cases(args, shapes):
        own_time, expected = measure_form(partial(build_exact_form, n=n), edges, inputs)
        stock = measure_form(partial(build_horner_form, n=n), edges, inputs, expected)[0]
        print_row(f"{n}, {c}, {k}{suffix}", own_time, stock, stock / own_time)


def benchmark_widths(args):
    """Widths that do not fill the kernels' vectors."""
    shapes = [(20_000, channels, 5, 5, 10, True) for channels in (17, 48, 96, 200)]
    benchmark_sampled_operator(args, shapes)
    benchmark_exact_operator(args, shapes)


def benchmark_hardware(args):
    print_heading("This machine", "Copy, GB/s read plus written", "float32 GFLOP/s", "bfloat16 GFLOP/s")
    source, target = torch.ones(2, 1 << 27, device=args.device)
    squares = [torch.randn(2048, 2048, device=args.device, dtype=kind) for kind in (torch.float32, torch.bfloat16)]
    rates = [2 * 2048**3 / measure_milliseconds(lambda a=a: a @ a)[0] / 1e6 for a in squares]
    print_row(2 * source.nbytes / measure_milliseconds(lambda: target.copy_(source))[0] / 1e6, *rates)
