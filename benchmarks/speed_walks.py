"""Walks per second beside torch_cluster, pyg-lib and DGL. As a program, it times the peers named in `argv`."""

import json
import os
import subprocess
import sys

import numpy as np
import torch
from timing import measure_milliseconds, print_heading, print_row

# Arcs, k, p. The mean degree is 20, with hubs, and nodes are numbered at random.
CASES = [(10**5, 5, 5), (10**6, 5, 5), (10**7, 5, 5), (10**8, 5, 2), (10**6, 2, 50), (10**7, 12, 1)]


def generate_skewed_graph(arcs):
    rng, nodes = np.random.default_rng(0), arcs // 20
    weights = rng.pareto(2.0, nodes) + 1
    degrees = np.maximum(weights * (arcs / weights.sum()), 1).astype(np.int64)
    endpoints = np.repeat(np.arange(nodes, dtype=np.int32), degrees)
    return np.concatenate([[0], np.cumsum(degrees)]), endpoints[
        rng.integers(len(endpoints), size=len(endpoints), dtype=np.int32)
    ]


def create_peer_sampler(name, indptr, indices, k, p):
    """Each peer gets its adjacency prebuilt, in the narrowest integer type that it accepts."""
    indptr, indices = torch.from_numpy(indptr), torch.from_numpy(indices)
    starts = torch.arange(len(indptr) - 1).repeat_interleave(p)
    if name == "torch_cluster":
        import torch_cluster  # noqa: F401

        indices = indices.long()
        return lambda: torch.ops.torch_cluster.random_walk(indptr, indices, starts, k - 1, 1.0, 1.0)[0]
    indptr, starts = indptr.int(), starts.int()
    if name == "pyg-lib":
        from pyg_lib.sampler import random_walk

        return lambda: random_walk(indptr, indices, starts, k - 1)
    import dgl

    graph = dgl.graph(("csr", (indptr, indices, torch.tensor([], dtype=torch.int32))), num_nodes=len(indptr) - 1)
    return lambda: dgl.sampling.random_walk(graph, starts, length=k - 1)[0]


def benchmark_walks(args):
    from pathgcn.pipeline.graph.csr import Adjacency
    from pathgcn.pipeline.graph.walks import sample_walks

    print_heading("Million walks a second", "Arcs, k, p", "pathgcn", "torch_cluster", "pyg-lib", "DGL", "x fastest")
    threads, file = torch.get_num_threads(), args.directory / "graph.npz"
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "DGLBACKEND": "pytorch"}
    for arcs, k, p in CASES:
        graph, peer_times = Adjacency(*generate_skewed_graph(arcs)), []
        np.savez(file, graph.indptr, graph.indices)
        for python, *names in ((args.pyg, "torch_cluster", "pyg-lib"), (args.dgl, "DGL")):
            peer_times += json.loads(subprocess.check_output([python, __file__, file, str(k), str(p), *names], env=env))
        own_time = measure_milliseconds(lambda: sample_walks(graph, k, p, 0, threads=threads))[0]  # noqa: B023
        print_row(
            f"{arcs:,}, {k}, {p}",
            *(graph.node_count * p / time / 1e3 for time in (own_time, *peer_times)),
            min(peer_times) / own_time,
        )
    file.unlink()


if __name__ == "__main__":
    (indptr, indices), (k, p) = np.load(sys.argv[1]).values(), map(int, sys.argv[2:4])
    results = [
        measure_milliseconds(create_peer_sampler(name, indptr, indices, k, p), min_calls=2) for name in sys.argv[4:]
    ]
    assert all(result.shape == ((len(indptr) - 1) * p, k) and result.min() >= 0 for _, result in results)
    print(json.dumps([time for time, _ in results]))
