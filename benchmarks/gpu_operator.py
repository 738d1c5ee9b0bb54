"""The operator on a GPU beside the stock forms, each eager or replayed from a CUDA graph, whichever is faster."""

import functools
import statistics

import speed_operator as forms
import torch
from timing import capture_cuda_graph, measure_milliseconds, print_heading, print_row

from pathgcn.nn import sample_paths

LARGE_SHAPES = [(1_000_000, 128, 3, 8, 20, True), (1_000_000, 256, 3, 8, 30, False)]


def measure_form(build, graph, inputs, expected=None):
    """The milliseconds of a forward and backward pass, with a share of the index's, and the results."""
    (x, s, grad_y), (build_time, convolve) = inputs, measure_milliseconds(lambda: build(graph), 0.05, 2)

    def run_passes():
        y = convolve(x, s)
        return y.detach(), *torch.autograd.grad(y, (x, s), grad_y)

    pass_time, results = measure_milliseconds(run_passes, 0.1)
    forms.check_results(build, results, expected)
    if pass_time < 5 and (replay := capture_cuda_graph(run_passes)):
        pass_time = min(pass_time, measure_milliseconds(replay, 0.1)[0])
    return pass_time + build_time / forms.LAYERS_PER_INDEX, pass_time, results


def benchmark_operators(args):
    columns = "Sampled", "Sparse CSR", "`embedding_bag`", "x", "GB/s", "Exact", "Sparse CSR", "x", "GB/s"
    print_heading("Operator in float32, forward plus backward, ms", "Nodes, channels, k, p", *columns)
    sampled_ratios, exact_ratios = [], []
    for (n, c, k, p), suffix, edges, inputs in forms.generate_cases(args, forms.SHAPES + LARGE_SHAPES):
        nodes = sample_paths(edges, n, k, p, seed=0).nodes
        own_time, pass_time, expected = measure_form(forms.build_pathgcn_form, nodes, inputs)
        stock_forms = forms.build_csr_form, forms.build_embedding_bag_form
        stock_times = [measure_form(build, nodes, inputs, expected)[0] for build in stock_forms]
        sampled_ratios.append(min(stock_times) / own_time)
        cells = [own_time, *stock_times, sampled_ratios[-1], 4 * c * n * (2 * (k - 1) * p + 5) / pass_time / 1e6]

        own_time, pass_time, expected = measure_form(functools.partial(forms.build_exact_form, n=n), edges, inputs)
        stock_time = measure_form(functools.partial(forms.build_horner_form, n=n), edges, inputs, expected)[0]
        exact_ratios.append(stock_time / own_time)
        cells += [
            own_time,
            stock_time,
            exact_ratios[-1],
            4 * c * (k - 1) * (2 * edges.shape[1] + 5 * n) / pass_time / 1e6,
        ]
        print_row(f"{n}, {c}, {k}, {p}{suffix}", *cells)
    print()
    for name, ratios in (("Sampled", sampled_ratios), ("Exact", exact_ratios)):
        print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.1f}, minimum {min(ratios):.1f}.")
