"""Timing and tables for the speed comparison. The peers' environments import this too, so it needs only torch."""

import statistics
import time

import torch


def measure_milliseconds(function, seconds=0.6, min_calls=3):
    """The median milliseconds of calls that fill `seconds`, and the result of a first call that warms up."""
    result, times = function(), []
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        seconds /= 5  # A GPU's times vary less.
    while len(times) < min_calls or sum(times) < seconds:
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times), result


def capture_cuda_graph(function):
    """`function` replayed from a CUDA graph, or None if it synchronises with the host."""
    function()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def print_row(*cells):
    def format_cell(cell):
        return f"{cell:.{2 if cell < 10 else 1 if cell < 100 else 0}f}" if isinstance(cell, float) else str(cell)

    print(f"| {' | '.join(map(format_cell, cells))} |", flush=True)


def print_heading(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
