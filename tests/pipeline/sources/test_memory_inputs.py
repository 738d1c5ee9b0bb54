"""`preprocess` on DataFrames, Arrow tables, arrays and sparse matrices, against the same data in files."""

import copy
import datetime
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
from support import read_store_graph
from table_stores import read_features

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.stages.build import LayoutBuilder

NODE_COUNT = 40
IDS = np.arange(NODE_COUNT)
RNG = np.random.default_rng(0)
VALUES = RNG.random((NODE_COUNT, 3))
EDGES = pd.DataFrame({"source": IDS, "target": (IDS + 1) % NODE_COUNT})
NODES = pd.DataFrame({"id": IDS, "label": IDS % 3, "score": VALUES[:, 0]})
TYPED_NODES = NODES.assign(
    colour=pd.Categorical(["red", "blue", None, "green"] * 10),
    count=pd.array([1, None, 3, 9] * 10, "Int64"),
    is_open=pd.array([True, None, False, False] * 10, "boolean"),
    created=pd.date_range("2020", periods=NODE_COUNT, freq="37h", tz="Europe/Paris"),
    embedding=list(VALUES),
    tags=[["a"], ("b", "c")] * 20,
)
# The entry (0, 1) is repeated, (2, 3) is an explicit zero, and the nodes from 5 are isolated.
ADJACENCY = sp.coo_array(([1.0, 2, 1, 0, 1], ([0, 0, 1, 2, 3], [1, 1, 2, 3, 4])), shape=(NODE_COUNT, NODE_COUNT))
OPTIONS = {"walks": 2, "walk_sets": 1}


def save_input(value, path):
    if isinstance(value, pd.DataFrame):
        value.to_parquet(path := path.with_suffix(".parquet"))
    elif sp.issparse(value):
        sp.save_npz(path := path.with_suffix(".npz"), value)
    else:
        np.save(path := path.with_suffix(".npy"), value)
    return path


@pytest.mark.parametrize(
    "inputs",
    [
        {"source": EDGES.assign(amount=VALUES[:, 1]), "nodes": TYPED_NODES},
        {"source": EDGES.assign(weight=VALUES[:, 1]).set_index(["source", "target"]), "nodes": NODES.set_index("id")},
        {"source": pd.DataFrame(EDGES.to_numpy()), "nodes": pd.DataFrame(VALUES)},
        {"source": EDGES[:0], "nodes": NODES},
        {"source": EDGES.to_numpy().T, "features": np.asfortranarray(VALUES)},
        {"source": ADJACENCY},
        {"source": sp.csc_matrix(ADJACENCY), "nodes": NODES, "features": sp.coo_array(VALUES * (VALUES > 0.5))},
    ],
    ids=["dtypes", "indices", "integer-labels", "no-edges", "arrays", "matrix", "matrix-and-nodes"],
)
def test_store_equals_that_of_files_and_inputs_are_unchanged(tmp_path, inputs):
    paths = {name: save_input(value, tmp_path / name) for name, value in inputs.items()}
    expected = preprocess(out=tmp_path / "expected", **paths, **OPTIONS)
    originals = copy.deepcopy(inputs)
    assert preprocess(out=tmp_path / "store", **inputs, **OPTIONS, workers=2)["digest"] == expected["digest"]
    assert Store.open(tmp_path / "store").schema == Store.open(tmp_path / "expected").schema
    assert not (tmp_path / "store/.work").exists()
    for name, value in inputs.items():
        if isinstance(value, pd.DataFrame):
            pd.testing.assert_frame_equal(value, originals[name])
        else:
            assert pickle.dumps(copy.deepcopy(value)) == pickle.dumps(originals[name])


@pytest.mark.parametrize("nodes", [None, NODES], ids=["alone", "with-nodes"])
def test_matrix_sums_duplicates_drops_zeros_and_keeps_isolated_nodes(tmp_path, nodes):
    preprocess(ADJACENCY, tmp_path, nodes=nodes, directed=True, **OPTIONS)
    graph = read_store_graph(tmp_path)
    assert sorted(graph) == list(IDS)
    assert {node: row[2] for node, row in graph.items() if row[2]} == {1: {0: 3}, 2: {1: 1}, 4: {3: 1}}


def test_index_of_a_filtered_frame_is_neither_an_id_nor_a_feature(tmp_path):
    padded = pd.concat([NODES.assign(id=-1), NODES], ignore_index=True).sample(frac=1, random_state=0)
    nodes = padded[padded["id"] >= 0]
    expected = preprocess(EDGES, tmp_path / "expected", nodes=NODES, **OPTIONS)["digest"]
    edges = EDGES.sample(frac=1, random_state=0)
    assert preprocess(edges, tmp_path / "store", nodes=nodes, **OPTIONS)["digest"] == expected
    with pytest.raises(PathGCNError, match=r"^the nodes table: .* add --id account"):
        preprocess(EDGES, tmp_path / "other", nodes=nodes.rename(columns={"id": "account"}))


def test_arrow_streams_with_view_types_mix_with_paths(tmp_path):
    """These are the types that Polars exports."""
    edges, nodes = EDGES.astype(str), TYPED_NODES[["id", "label", "colour", "tags"]].astype({"id": str})
    expected = preprocess(edges, tmp_path / "expected", nodes=nodes, features=VALUES, **OPTIONS)
    text, plain = pa.string_view(), pa.Table.from_pandas(nodes)
    colours = plain["colour"].combine_chunks()
    table = pa.table(
        {
            "id": plain["id"].cast(text),
            "label": plain["label"],
            "colour": pa.DictionaryArray.from_arrays(colours.indices, colours.dictionary.cast(text)),
            "tags": pa.array(nodes["tags"], pa.large_list(text)),
        }
    )
    features = save_input(VALUES, tmp_path / "x").as_uri()
    result = preprocess(edges.to_numpy(), tmp_path / "store", nodes=table.to_reader(7), features=features, **OPTIONS)
    assert result["digest"] == expected["digest"]


def test_reads_binned_and_sparse_columns(tmp_path):
    nodes = NODES.assign(bin=pd.cut(VALUES[:, 1], [0, 0.5, 1]), rare=pd.arrays.SparseArray([0, 1.5, 0, 0] * 10))
    original = nodes.copy()
    preprocess(EDGES, tmp_path, nodes=nodes, **OPTIONS)
    features = read_features(Store.open(tmp_path)).sort_index()
    assert features["bin=(0.5, 1.0]"].tolist() == list(VALUES[:, 1] > 0.5)
    assert features["rare"].tolist() == [0, 1.5, 0, 0] * 10
    pd.testing.assert_frame_equal(nodes, original)


def test_second_call_finds_the_store_intact_and_rejects_changed_data(tmp_path, caplog):
    caplog.set_level("INFO", "pathgcn")
    store, options = tmp_path / "store", OPTIONS | {"scratch": tmp_path / "scratch"}
    first = preprocess(ADJACENCY, store, nodes=pa.table(NODES), features=VALUES, **options)
    chunked = pa.Table.from_batches(pa.table(NODES).to_batches(7))
    assert preprocess(ADJACENCY.tolil(), store, nodes=chunked, features=np.asfortranarray(VALUES), **options) == first
    assert "complete and intact" in caplog.text
    changed = NODES.assign(score=VALUES[:, 1])
    with pytest.raises(PathGCNError, match=re.escape("other inputs: --nodes (the nodes table) has changed.")):
        preprocess(ADJACENCY, store, nodes=changed, features=VALUES, **options)
    assert not list((tmp_path / "scratch").iterdir())
    assert preprocess(ADJACENCY, store, nodes=changed, features=VALUES, overwrite=True, **options) != first
    assert not list((tmp_path / "scratch").iterdir()) and "scratch" not in (store / "manifest.json").read_text()


def test_interrupted_call_deletes_its_copies_and_resumes(tmp_path, monkeypatch):
    store, markers = tmp_path / "store", []

    def interrupt(*_):
        (marker,) = store.glob(".work/*/nodes/receipt.json")
        markers.append((marker, marker.stat().st_mtime_ns))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(LayoutBuilder, "build_parts", interrupt)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                preprocess(EDGES, store, nodes=NODES, **OPTIONS)
    assert markers[0] == markers[1] and not list(store.glob(".work/inputs/*"))
    expected = preprocess(EDGES, tmp_path / "expected", nodes=NODES, **OPTIONS)
    assert preprocess(EDGES, store, nodes=NODES, **OPTIONS)["digest"] == expected["digest"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"nodes": NODES.assign(code=[1, "a"] * 20)}, "the column 'code' of the nodes table, which holds int, str"),
        ({"nodes": NODES.assign(day=[datetime.date(2020, 1, 1), 5] * 20)}, "the column 'day' of the nodes table"),
        ({"nodes": NODES.assign(image=[VALUES] * NODE_COUNT)}, "the column 'image' of the nodes table"),
        ({"nodes": NODES.set_axis([1, "a"] * 20)}, "the index of the nodes table"),
        ({"nodes": NODES[["id", "score", "score"]]}, "2 columns named 'score' in the nodes table"),
        ({"nodes": NODES[:0]}, "the nodes table is empty"),
        ({"nodes": NODES[1:]}, "the edges table, row 1"),
        ({"nodes": VALUES}, "nodes must be a path, a URL, a DataFrame or an Arrow table, not ndarray"),
        ({"features": NODES}, "not a DataFrame. Add its columns to the nodes table"),
        ({"features": VALUES[1:], "nodes": NODES}, "the features array has 39 rows, but the nodes table has 40"),
        ({"features": np.ma.masked_greater(VALUES, 0.5)}, "masked values in the features array"),
        ({"source": pd.DataFrame()}, "no columns in the edges table"),
        ({"source": np.array([[1, "a"]] * 3, object)}, "objects in the edges array are int, str"),
        ({"source": ADJACENCY.tocsr()[:5]}, "the edges matrix: an adjacency matrix must be square"),
        ({"source": ADJACENCY.tocsr()[:5], "nodes": NODES}, "the edges matrix: an adjacency matrix must be square"),
        ({"source": ADJACENCY * 1j}, "the edges matrix holds complex numbers"),
    ],
)
def test_errors_name_the_input_and_leave_no_files(tmp_path, inputs, message):
    with pytest.raises(PathGCNError, match=re.escape(message)) as caught:
        preprocess(out=tmp_path / "store", **{"source": EDGES} | inputs)
    assert str(tmp_path) not in str(caught.value) and not list(tmp_path.iterdir())


def test_arrow_tables_need_no_pandas(tmp_path):
    script = """
import sys
class PandasBlocker:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, PandasBlocker())
import pyarrow as pa
from pathgcn.pipeline import preprocess
print(preprocess(pa.table({"source": [0, 1, 2], "target": [1, 2, 3]}), sys.argv[1], walk_sets=1)["nodes"])
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "4\n"


def test_ray_tasks_read_the_copies(tmp_path, sandbox):
    expected = preprocess(EDGES, tmp_path / "expected", nodes=NODES, features=VALUES, **OPTIONS)
    (tmp_path / "inputs").write_bytes(pickle.dumps({"source": EDGES, "nodes": NODES, "features": VALUES} | OPTIONS))
    script = """
import json, pickle, sys
from pathgcn.pipeline import preprocess
inputs = pickle.load(open(sys.argv[1], "rb"))
print(json.dumps(preprocess(out=sys.argv[2], ray="local", workers=1, **inputs)))
"""
    output = sandbox.python(script, tmp_path / "inputs", tmp_path / "store")
    assert json.loads(output.splitlines()[-1])["digest"] == expected["digest"]
