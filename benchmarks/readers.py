"""Time `preprocess` on each input format at two sizes, ten times apart, with 10 edges for each node.

    python benchmarks/readers.py [--nodes 20000]

One short walk is stored, so that reading and sorting dominate.
"""

import argparse
import json
import lzma
import tempfile
import time
from pathlib import Path

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import scipy.io
import scipy.sparse as sp
import torch
from torch_geometric.data import Data

from pathgcn.pipeline import preprocess


def write_text_table(path, table, header=False, delimiter=","):
    """`table` is an Arrow table, or an array with a row for each column."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(table, pa.Table):
        table = pa.table({str(index): column for index, column in enumerate(np.atleast_2d(table))})
    with pa.output_stream(str(path)) as file:
        pa.csv.write_csv(table, file, pa.csv.WriteOptions(include_header=header, delimiter=delimiter))
    return path


def write_sources(directory, node_count):
    """Yield (format, source, options)."""
    rng = np.random.default_rng(0)
    source = rng.integers(node_count, size=10 * node_count)
    edges = np.stack([source, source // 20 * 20 + rng.integers(20, size=10 * node_count)])  # Within groups of 20 nodes.
    x, y = rng.random((node_count, 8), np.float32), rng.integers(4, size=node_count)
    table = pa.table({"source": edges[0], "target": edges[1]})
    sparse_x = sp.random_array((node_count, 500), density=0.02, format="csr", rng=rng)
    nodes = pa.table(
        {"id": np.arange(node_count), "label": y, "kind": np.array(list("abcd"))[y]}
        | {f"x{i}": x[:, i] for i in range(8)}
    )
    parquet = directory / "edges.parquet"
    pq.write_table(table, parquet)
    np.save(directory / "x.npy", x)
    dense_options = {"features": directory / "x.npy"}
    yield "Parquet edges, .npy", parquet, dense_options
    pa.feather.write_feather(table, directory / "edges.arrow")
    yield "Arrow edges", directory / "edges.arrow", dense_options
    yield "CSV edges", write_text_table(directory / "edges.csv", table, header=True), dense_options
    yield "gzip CSV edges", write_text_table(directory / "edges.csv.gz", table, header=True), dense_options
    with lzma.open(directory / "edges.csv.xz", "wb", preset=0) as file:
        file.write((directory / "edges.csv").read_bytes())
    yield "xz CSV edges", directory / "edges.csv.xz", dense_options
    np.save(directory / "edge_index.npy", edges)
    yield "edge_index.npy", directory / "edge_index.npy", dense_options
    yield "whitespace edges", write_text_table(directory / "edges.txt", table, delimiter=" "), dense_options
    text_ids = pa.table(
        {"source": np.char.add("user", edges[0].astype(str)), "target": np.char.add("user", edges[1].astype(str))}
    )
    yield "text ids, no node table", write_text_table(directory / "names.csv", text_ids, header=True), {}
    yield "CSV node table", parquet, {"nodes": write_text_table(directory / "nodes.csv", nodes, header=True)}
    pq.write_table(nodes, directory / "nodes.parquet")
    yield "Parquet node table", parquet, {"nodes": directory / "nodes.parquet"}
    sp.save_npz(directory / "x.npz", sparse_x)
    yield "sparse .npz features", parquet, {"features": directory / "x.npz"}
    (directory / "x.json").write_text(json.dumps(dict(enumerate(sparse_x.tolil().rows.tolist()))))
    yield "JSON features", parquet, {"features": directory / "x.json"}
    matrix = sp.csr_array((np.ones(10 * node_count, bool), tuple(edges)), shape=(node_count, node_count))
    scipy.io.mmwrite(directory / "edges.mtx", matrix.astype(np.int32), field="pattern")
    yield "Matrix Market", directory / "edges.mtx", dense_options
    scipy.io.savemat(directory / "graph.mat", {"adj": matrix, "x": x, "y": y})
    yield "MATLAB", directory / "graph.mat", {}
    graph = nx.DiGraph(edges.T[:node_count].tolist())
    nx.set_node_attributes(graph, dict(enumerate(x[:, 0].tolist())), "size")
    for format_name, write in (("GraphML", nx.write_graphml), ("GML", nx.write_gml)):
        write(graph, path := directory / f"graph.{format_name.lower()}")
        yield f"{format_name}, 1 edge for each node", path, {}
    np.savez(
        directory / "benchmark.npz",
        attr_matrix=x,
        labels=y,
        **{f"adj_{k}": getattr(matrix, k) for k in ("data", "indices", "indptr", "shape")},
    )
    yield "gnn-benchmark", directory / "benchmark.npz", {}
    np.savez(directory / "heterophilous.npz", node_features=x, node_labels=y, edges=edges.T)
    yield "heterophilous-graphs", directory / "heterophilous.npz", {}
    saint = directory / "saint"
    saint.mkdir()
    sp.save_npz(saint / "adj_full.npz", matrix)
    np.save(saint / "feats.npy", x)
    (saint / "class_map.json").write_text(json.dumps(dict(enumerate(y.tolist()))))
    yield "GraphSAINT", saint, {}
    for name, values in {
        "edge": edges,
        "node-feat": x.T,
        "node-label": y,
        "num-node-list": [node_count],
        "num-edge-list": [10 * node_count],
    }.items():
        write_text_table(directory / f"ogb/raw/{name}.csv.gz", values)
    yield "OGB", directory / "ogb", {}
    for name, values in {
        "A": edges + 1,
        "graph_indicator": np.arange(node_count) // 20 + 1,
        "node_labels": y,
        "graph_labels": y[::20],
    }.items():
        write_text_table(directory / f"tu/T_{name}.txt", values)
    yield "TU", directory / "tu", {}
    yield "PyG Data", Data(torch.from_numpy(x), torch.from_numpy(edges), y=torch.from_numpy(y)), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20_000)
    small_size, seconds = parser.parse_args().nodes, {}
    for node_count in (200, small_size, 10 * small_size):  # The first loads the kernels.
        with tempfile.TemporaryDirectory() as name:
            for index, (format_name, source, options) in enumerate(write_sources(Path(name), node_count)):
                start = time.perf_counter()
                preprocess(
                    source,
                    Path(name, f"store{index}"),
                    walk_length=2,
                    walks=1,
                    walk_sets=1,
                    shard_nodes=node_count,
                    **options,
                )
                seconds.setdefault(format_name, []).append(time.perf_counter() - start)
    print(f"| Format | {small_size:,} nodes | {10 * small_size:,} nodes | Ratio |\n| --- | --- | --- | --- |")
    for format_name, (_, first, second) in seconds.items():
        print(f"| {format_name} | {first:.2f} s | {second:.2f} s | {second / first:.1f} |")


if __name__ == "__main__":
    main()
