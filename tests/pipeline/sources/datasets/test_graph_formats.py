"""GraphML, GML, MATLAB and NumPy files, and the protocols of OGB and TU directories."""

import gzip

import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from support import read_store_graph

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.sources.datasets.numeric_csv import try_read_numbers


def read_nodes(source, **options):
    """{id: (features, label, {source of an arc: weight})} of the directed store."""
    store = source.parent / f"store-{len(list(source.parent.iterdir()))}"
    preprocess(source, store, directed=True, walk_sets=1, **options)
    return {node: row[:3] for node, row in read_store_graph(store).items()}


@pytest.mark.parametrize("name", ["g.graphml", "g.graphml.gz", "g.gml"])
@pytest.mark.parametrize("is_directed", [False, True])
def test_graph_files_keep_attributes_weights_and_directions(tmp_path, name, is_directed):
    graph = nx.MultiDiGraph() if is_directed else nx.MultiGraph()
    for node, age, club in (("Åsa", 1.5, "x"), ("b", 4, "y"), ("alone", 2.5, "x")):
        graph.add_node(node, age=age, club=club)
    graph.add_weighted_edges_from([("Åsa", "b", 2), ("Åsa", "b", 0.5), ("b", "b", 3)])
    (nx.write_gml if name.endswith(".gml") else nx.write_graphml)(graph, tmp_path / name)
    assert read_nodes(tmp_path / name, label="club") == {
        "Åsa": ([1.5], "x", {} if is_directed else {"b": 2.5}),
        "b": ([4], "y", {"Åsa": 2.5, "b": 3}),
        "alone": ([2.5], "x", {}),
    }
    with pytest.raises(PathGCNError, match=rf"{name} \(nodes\) has no column 'team'"):
        read_nodes(tmp_path / name, label="team")


def test_gml_may_repeat_edges_and_names(tmp_path):
    nodes = "".join(f'node [ id {node} label "same" value {node} graphics [ x 1 ] ] ' for node in (1, 2))
    (tmp_path / "g.gml").write_text(f"graph\n[ {nodes} {'edge [ source 1 target 2 ] ' * 2}]")
    assert read_nodes(tmp_path / "g.gml", ignore="name") == {1: ([1], None, {2: 1}), 2: ([2], None, {1: 1})}


GRAPHML = """{doctype}<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="k" for="node" attr.name="size" attr.type="double"><default>7</default></key>
<graph edgedefault="directed"><node id="{id}"/><node id="b"><data key="k">2</data></node></graph>{more}</graphml>"""


def test_graphml_applies_defaults_and_refuses_entities_and_second_graphs(tmp_path):
    (path := tmp_path / "g.xml").write_text(GRAPHML.format(doctype="", id="a", more=""))
    assert read_nodes(path) == {"a": ([7], None, {}), "b": ([2], None, {})}
    path.write_text(GRAPHML.format(doctype='<!DOCTYPE graphml [<!ENTITY e "a">]>', id="&e;", more=""))
    with pytest.raises(PathGCNError, match="declares the XML entity 'e'"):
        read_nodes(path)
    path.write_text(GRAPHML.format(doctype="", id="a", more="<graph/>"))
    with pytest.raises(PathGCNError, match="holds 2 graphs"):
        read_nodes(path)


X = np.arange(8.0).reshape(4, 2) + 0.5
Y = np.array([0, 1, 1, 0])
EDGE_INDEX = np.array([[0, 1, 2], [1, 2, 0]])
ADJACENCY = sp.csc_array((np.ones(3), tuple(EDGE_INDEX)), shape=(4, 4))
NODES = {node: (X[node].tolist(), Y[node], {(node - 1) % 3: 1} if node < 3 else {}) for node in range(4)}


@pytest.mark.parametrize(
    "variables",
    [
        {"Network": ADJACENCY, "Attributes": sp.csc_array(X), "Label": Y},
        {"friends": ADJACENCY.toarray(), "X": X, "group": sp.csc_array(np.eye(2)[Y])},
        {"Problem": {"A": ADJACENCY, "name": "ring"}, "features": X, "gnd": Y[:, None]},
        {"edge_index": EDGE_INDEX, "x": X, "y": Y},
        {"edges": EDGE_INDEX.T + 1.0, "x": X, "y": Y},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_matlab_variables_are_found_by_name(tmp_path, variables):
    scipy.io.savemat(tmp_path / "g.mat", variables)
    assert read_nodes(tmp_path / "g.mat") == NODES


def test_matlab_files_without_one_adjacency_are_refused(tmp_path):
    scipy.io.savemat(path := tmp_path / "g.mat", {"likes": ADJACENCY, "knows": ADJACENCY})
    with pytest.raises(PathGCNError, match="2 of them are square"):
        read_nodes(path)
    path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    with pytest.raises(PathGCNError, match=r"MATLAB 7\.3"):
        read_nodes(path)


def test_arrays_under_pygs_names_are_read_from_an_archive_or_a_directory(tmp_path):
    arrays = {"edge_index": EDGE_INDEX, "x": X, "y": Y, "train_mask": np.arange(4) < 2, "test_mask": np.arange(4) == 3}
    np.savez(tmp_path / "g.npz", **arrays)
    (tmp_path / "g").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "g" / name, array)
    for source in ("g.npz", "g"):
        preprocess(tmp_path / source, tmp_path / f"from-{source}", directed=True, walk_sets=1)
        expected = {node: (*row, (1, 1, 0, 3)[node]) for node, row in NODES.items()}
        assert read_store_graph(tmp_path / f"from-{source}") == expected


def write_ogb(directory, level, labels, split_name):
    """Six graphs of two nodes and one edge, or one graph of six nodes and one edge."""
    graph_count = 6 if level == "graph" else 1
    tables = {
        "raw/edge": [[0, 1]] * graph_count,
        "raw/num-node-list": [2] * 6 if level == "graph" else [6],
        "raw/num-edge-list": [1] * graph_count,
        f"raw/{level}-label": labels,
    }
    tables |= {f"split/{split_name}/{role}": [2 * i, 2 * i + 1] for i, role in enumerate(("train", "valid", "test"))}
    for name, values in tables.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(directory / f"{name}.csv.gz", values, "%g", ",")


BINARY = np.arange(6) % 2


@pytest.mark.parametrize(
    ("name", "level", "labels", "split_name", "task", "metric", "arcs_per_edge"),
    [
        ("ogbg_molhiv", "graph", BINARY, "scaffold", "multiclass", "roc-auc", 2),
        ("ogbg_molpcba", "graph", np.eye(6), "scaffold", "multilabel", "pr-auc", 2),
        ("muv", "graph", np.eye(6), "scaffold", "multilabel", "pr-auc", 2),
        ("renamed", "graph", np.eye(6, 128), "scaffold", "multilabel", "pr-auc", 2),
        ("ogbg-molesol", "graph", np.arange(6), "scaffold", "regression", "rmse", 2),
        ("renamed", "graph", np.arange(6) / 4, "scaffold", "regression", "rmse", 2),
        ("ogbg_ppa", "graph", BINARY, "species", "multiclass", "accuracy", 2),
        ("ogbn_proteins", "node", np.eye(6), "species", "multilabel", "roc-auc", 2),
        ("ogbn_products", "node", BINARY, "sales_ranking", "multiclass", "accuracy", 2),
        ("ogbn_arxiv", "node", BINARY, "time", "multiclass", "accuracy", 1),
        ("renamed", "node", BINARY, "time", "multiclass", None, 1),
    ],
)
def test_ogb_sets_have_their_metric_and_inverse_edges(
    tmp_path, name, level, labels, split_name, task, metric, arcs_per_edge
):
    write_ogb(tmp_path / name, level, labels, split_name)
    preprocess(tmp_path / name, tmp_path / "store", directed=True, walk_sets=1)
    store = Store.open(tmp_path / "store")
    assert (store.task, store.metric, store.arc_count) == (task, metric, arcs_per_edge * (6 if level == "graph" else 1))


def test_the_memory_of_a_compressed_matrix_follows_its_cells(tmp_path):
    values = np.random.default_rng(0).normal(size=(2000, 50)).round(6)
    np.savetxt(path := tmp_path / "node-feat.csv.gz", values, "%.6f", ",")
    np.testing.assert_array_equal(try_read_numbers(path, int(2.1 * values.nbytes)), values)
    path.write_bytes(gzip.compress((b"0," * 49 + b"0\n") * 2000))
    with pytest.raises(PathGCNError, match="Raise --memory"):
        try_read_numbers(path, values.nbytes)


def test_a_heterogeneous_ogb_set_is_refused(tmp_path):
    (tmp_path / "mag/raw").mkdir(parents=True)
    (tmp_path / "mag/raw/triplet-type-list.csv.gz").write_bytes(gzip.compress(b"author,writes,paper\n"))
    with pytest.raises(PathGCNError, match="heterogeneous OGB set"):
        preprocess(tmp_path / "mag", tmp_path / "store")


@pytest.mark.parametrize("sizes", [(3, 3), (3, 3, 3, 3), (2, 5, 3)])
def test_tu_nodes_numbered_within_each_graph_are_refused(tmp_path, sizes):
    (directory := tmp_path / "T").mkdir()
    np.savetxt(directory / "T_graph_indicator.txt", np.repeat(np.arange(len(sizes)) + 1, sizes), "%d")
    np.savetxt(directory / "T_A.txt", [(node, node + 1) for size in sizes for node in range(1, size)], "%d", ",")
    with pytest.raises(PathGCNError, match="numbered within each graph"):
        preprocess(directory, tmp_path / "store")
    np.savetxt(directory / "T_A.txt", [(last - 1, last) for last in np.cumsum(sizes)], "%d", ",")
    assert preprocess(directory, tmp_path / "store", walk_sets=1)["arcs"] == 2 * len(sizes)
