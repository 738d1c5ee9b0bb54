"""Users' edge tables, node tables and feature files."""

import gzip
import json
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from support import read_files, read_store_graph

from pathgcn.pipeline import PathGCNError, Store, preprocess

EDGES = "source,target,weight\n007,7,1.5\n7,NA,2\nNA,b,0.25\nb,c,1\n"
NODES = """id,age,colour,label,split
007,1.5,red,cat,train
7,2.25,blue,dog,train
NA,-3,red,cat,valid
b,4,blue,,
c,5,,dog,test
"""


@pytest.fixture
def build_store(tmp_path):
    """Write the tables and preprocess them into a new store."""

    def build_store(edges=EDGES, nodes=NODES, out=None, **options):
        for name, text in (("edges.csv", edges), ("nodes.csv", nodes)):
            if text is not None:
                (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        out = out or tmp_path / f"store{len(list(tmp_path.iterdir()))}"
        preprocess(
            tmp_path / "edges.csv", out, nodes=None if nodes is None else tmp_path / "nodes.csv", walk_sets=1, **options
        )
        return out

    return build_store


def test_tables_are_read_as_written(build_store):
    assert read_store_graph(build_store()) == {
        "007": ([1.5, 0, 1], "cat", {"7": 1.5}, 1),
        "7": ([2.25, 1, 0], "dog", {"007": 1.5, "NA": 2}, 1),
        "NA": ([-3, 0, 1], "cat", {"7": 2, "b": 0.25}, 2),
        "b": ([4, 1, 0], None, {"NA": 0.25, "c": 1}, 0),
        "c": ([5, 0, 0], "dog", {"b": 1}, 3),
    }
    assert read_store_graph(build_store(directed=True))["7"][2] == {"007": 1.5}


def change_letter_case(text):
    head, rest = text.split("\n", 1)
    return f"{head.upper()}\n{rest.replace('train', 'Train')}"


def map_lines(transform):
    return lambda text: "".join(transform(number, line) + "\n" for number, line in enumerate(text.splitlines()))


DIALECTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": map_lines(
        lambda _, line: ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(","))
    ),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "letter case": change_letter_case,
    "spaces": lambda text: text.replace(",", " , "),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n", 2) + "\n \n",
    "title": lambda text: "Exported on Monday\n\n" + text,
    "padded title": lambda text: "Export" + "," * text.split("\n")[0].count(",") + "\n" + text,
    "comments": lambda text: "# made, by, hand\n" + text.replace("\n", "\n# a note\n", 2),
    "no last newline": str.rstrip,
    "pandas index": map_lines(lambda number, line: f"{number - 1 if number else ''},{line}"),
    "columns reversed": map_lines(lambda _, line: ",".join(line.split(",")[::-1])),
    "rows reversed": lambda text: "\n".join([text.split("\n")[0], *text.splitlines()[:0:-1]]),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_give_the_same_store(build_store, dialect):
    assert (
        Store.open(build_store(DIALECTS[dialect](EDGES), DIALECTS[dialect](NODES))).digest
        == Store.open(build_store()).digest
    )


def test_every_format_gives_the_same_store(build_store, tmp_path):
    expected, text = Store.open(build_store()).digest, dict.fromkeys(("id", "source", "target"), pa.string())
    tables = {
        name: pa.csv.read_csv(tmp_path / f"{name}.csv", convert_options=pa.csv.ConvertOptions(column_types=text))
        for name in ("edges", "nodes")
    }
    writers = {
        "parquet": pq.write_table,
        "arrow": pa.feather.write_feather,
        "csv.gz": lambda _, path: path.write_bytes(gzip.compress((tmp_path / f"{path.name[:5]}.csv").read_bytes())),
    }
    for suffix, write in writers.items():
        (directory := tmp_path / suffix).mkdir()
        for name, table in tables.items():
            write(table, directory / f"{name}.{suffix}")
        assert preprocess(directory, tmp_path / f"from-{suffix}", walk_sets=1)["digest"] == expected
    (parts := tmp_path / "parts").mkdir()
    for row in range(4):
        pq.write_table(tables["edges"][row : row + 1], parts / f"part-{row}.parquet")
    assert preprocess(parts, tmp_path / "from-parts", nodes=tmp_path / "nodes.csv", walk_sets=1)["digest"] == expected


def write_parts(directory, suffix, text=NODES):
    """As Spark saves a table, with an empty part."""
    table = pa.csv.read_csv(pa.py_buffer(text.encode()))
    directory.mkdir(parents=True)
    (directory / "_SUCCESS").touch()
    (directory / f".part-0.{suffix}.crc").write_bytes(b"crc\0")
    for number, part in enumerate([table[:0], table[:2], table[2:]]):
        (pq.write_table if suffix == "parquet" else pa.csv.write_csv)(part, directory / f"part-{number}.{suffix}")
    return directory


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_node_table_in_parts_gives_the_same_store(build_store, tmp_path, suffix):
    expected, nodes = Store.open(build_store()).digest, write_parts(tmp_path / "graph/nodes", suffix)
    (tmp_path / "graph/links.csv").write_text(EDGES)
    assert preprocess(tmp_path / "graph", tmp_path / "detected", walk_sets=1)["digest"] == expected
    nodes = nodes.rename(tmp_path / "graph/people")
    assert preprocess(tmp_path / "graph", tmp_path / "named", nodes=nodes, walk_sets=1)["digest"] == expected
    (nodes / f"part-2.{suffix}").unlink()
    with pytest.raises(PathGCNError, match="node file 3 has changed"):
        preprocess(tmp_path / "graph", tmp_path / "named", nodes=nodes, walk_sets=1)


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("part-3", lambda rows: rows, r"part-3.parquet, row 1: the id 'b' is repeated from .*part-2.parquet, row 2"),
        ("part-3", lambda rows: rows.drop_columns("age"), r"part-3.parquet differs from .* in its header"),
        ("part-3", lambda rows: rows.set_column(1, "age", [["old"]]), "column 'age' is string, but double"),
        ("label=cat/part-0", lambda rows: rows, "label=cat is a directory inside a table"),
    ],
)
def test_rejects_inconsistent_parts(tmp_path, name, transform, message):
    nodes = write_parts(tmp_path / "nodes", "parquet")
    (edges := tmp_path / "edges.csv").write_text(EDGES)
    (nodes / name).parent.mkdir(exist_ok=True)
    pq.write_table(transform(pq.read_table(nodes / "part-2.parquet")[1:2]), nodes / f"{name}.parquet")
    with pytest.raises(PathGCNError, match=message):
        preprocess(edges, tmp_path / "store", nodes=nodes)


def test_feature_matrix_with_node_parts_requires_rows_by_id(tmp_path):
    (edges := tmp_path / "edges.csv").write_text("0,1\n1,2\n")
    np.save(features := tmp_path / "x.npy", [10.0, 11.0, 12.0])
    options = {"nodes": write_parts(tmp_path / "nodes", "csv", "id,label\n2,a\n0,b\n1,a\n"), "features": features}
    with pytest.raises(PathGCNError, match="in different orders"):
        preprocess(edges, tmp_path / "store", feature_rows="table", **options)
    preprocess(edges, tmp_path / "store", feature_rows="id", **options)
    stored = {node: row[:2] for node, row in read_store_graph(tmp_path / "store").items()}
    assert stored == {0: ([10], "b"), 1: ([11], "a"), 2: ([12], "a")}


@pytest.mark.parametrize(
    "text",
    [
        "1,2\n2,3\n",
        "from,to\n1,2\n2,3\n",
        "paper,cites\n1,2\n2,3\n",
        "# Directed graph\n#FromNodeId\tToNodeId\n1\t2\n#x\ty\n2\t3\n",
        "% sym\n 1   2\n2 3 \n",
        "1 2 99\n2 3 98\n",
    ],
)
def test_a_first_row_is_an_edge_exactly_when_it_is_no_header(build_store, text):
    assert {node: set(stored[2]) for node, stored in read_store_graph(build_store(text, None)).items()} == {
        1: {2},
        2: {1, 3},
        3: {2},
    }


def test_an_ambiguous_first_row_needs_a_flag(build_store):
    with pytest.raises(PathGCNError, match="--header or --no-header"):
        build_store("ann,bob\ncat,dan\n", None)
    assert set(read_store_graph(build_store("ann,bob\ncat,dan\n", None, header=True))) == {"cat", "dan"}
    assert set(read_store_graph(build_store("ann,bob\ncat,dan\n", None, header=False))) == {"ann", "bob", "cat", "dan"}
    assert set(read_store_graph(build_store("ann,bob\nbob,dan\n", None))) == {"ann", "bob", "dan"}


def test_node_data_is_invariant_to_row_order_and_id_format(build_store):
    rng = random.Random(0)
    pairs, results = [(rng.randrange(60), rng.randrange(60)) for _ in range(150)], []
    for name in (str, lambda node: f"user {node * 7919 % 1000}", lambda node: str(10**18 - node**5)):
        rows = [f"{name(node)},{node / 8},c{node % 4}" for node in rng.sample(range(60), 60)]
        lines = [f"{name(a)},{name(b)}" for a, b in rng.sample(pairs, 150)]
        node_by_id = {name(node): node for node in range(60)}
        stored = read_store_graph(
            build_store("\n".join(["src,dst", *lines]), "\n".join(["id,x,label", *rows]), shard_nodes=16)
        )
        results.append(
            {
                node_by_id[str(key)]: (x, y, {node_by_id[str(other)] for other in neighbours})
                for key, (x, y, neighbours, _) in stored.items()
            }
        )
    assert results[0] == results[1] == results[2] and results[0][9][:2] == ([9 / 8], "c1")


def test_huge_ids_cost_no_more_memory(build_store):
    peaks = []
    for base in (0, 0, 10**18):  # The first run loads the kernels.
        tracemalloc.start()
        store = build_store("".join(f"{base + i},{base + i + 1}\n" for i in range(10)), None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**20 and max(read_store_graph(store)) == 10**18 + 10


@pytest.mark.parametrize(
    ("edges", "nodes", "message"),
    [
        (EDGES + "\nb,zed,1\n", NODES, r"edges.csv, line 7: the id 'zed' is not among the nodes"),
        (EDGES, NODES + "b,1,red,cat,\n", r"nodes.csv, line 7: the id 'b' is repeated from line 5"),
        (EDGES, NODES.replace("2.25", "1e60"), r"line 3, column 'age'"),
        (EDGES, NODES.replace("2.25", "two"), r"line 3, column 'age': 'two' is not a plain number"),
        (EDGES, NODES.replace("2.25", '"1,234"'), r"'1,234' is ambiguous"),
        (EDGES.replace("0.25", "-1"), NODES, r"line 4, column 'weight': the weight '-1' is negative"),
        (EDGES, NODES.replace("train", "test"), "training split of 'split' is empty"),
        (EDGES, NODES.replace("valid", "holdout"), "line 4, column 'split': 'holdout' is not a split"),
        (EDGES, NODES.replace("cat,valid", "Cat,valid"), "differ only in case"),
        ("1,2\n", "id,y,train_mask,test_mask\n1,a,1,0\n2,b,1,1\n", "line 3.*overlap"),
        (EDGES, NODES.replace("cat,valid", "cat.,valid"), "'cat' and 'cat.' differ only"),
        (EDGES, NODES + "Total,9.75,,,\n", "line 7 looks like a row of totals"),
        ("source,target\n1,2\n2.0,3\n", None, "both the ids 2 and 2.0"),
        ("", NODES, "edges.csv is empty"),
        ("source,target\n", None, "edges.csv is empty"),
        ("source,target", None, "edges.csv is empty"),
        (b"1,2\n" * 5000 + "rød,2\n".encode("latin1"), None, "edges.csv is not UTF-8"),
        (EDGES, "id,label\n", "nodes.csv is empty"),
        (EDGES + "c", NODES, "line 6: 1 columns where 3 are expected"),
        (EDGES + "c,,1", NODES, "line 6, column 'target': the id is empty"),
        (EDGES + EDGES, NODES, "line 6.*header is repeated"),
        (EDGES.encode("utf-16"), NODES, "UTF-8"),
        (EDGES, NODES.replace("red", "rød").encode("latin1"), "UTF-8"),
        (EDGES, NODES.split("\n", 1)[1], "header"),
        ("a,b,c\n1,2,3\n", None, "--source-column"),
        ("My graph\n1,2\n2,3\n", None, "title"),
        (f"source,target\n{'x' * 2000},b\n", None, "limit of 1024 bytes"),
        ("1,2\n", "id,label\n" + "".join(f"{i},c{i}\n" for i in range(10_001)), "more than 10,000 classes"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_invalid_input_raises_and_preserves_the_store(build_store, edges, nodes, message):
    before = read_files(store := build_store())
    with pytest.raises(PathGCNError, match=message):
        build_store(edges, nodes, store, overwrite=True)
    assert read_files(store) == before


@pytest.mark.parametrize("name", ["edges.parquet", "edges.arrow", "edges.csv.gz", "graph.npz"])
def test_error_names_a_truncated_file(tmp_path, name):
    table, path = pa.table({"source": range(5000), "target": range(1, 5001)}), tmp_path / name
    if name == "graph.npz":
        sp.save_npz(path, sp.eye_array(50, format="csr"))
    elif name.endswith("gz"):
        path.write_bytes(gzip.compress("".join(f"{i},{i + 1}\n" for i in range(5000)).encode()))
    else:
        (pq.write_table if name.endswith("parquet") else pa.feather.write_feather)(table, path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(PathGCNError, match=f"Cannot read .*{name}"):
        preprocess(path, tmp_path / "store")


def test_feature_rows_are_aligned_with_ids(build_store, tmp_path):
    x = np.array([[10, 0], [11, 1], [12, 0]], np.float32)
    np.save(tmp_path / "x.npy", x)
    sp.save_npz(tmp_path / "x.npz", sp.csr_array(x))

    def read_first_column(nodes, **options):
        edges = "source,target\n" + ("a,b\n" if nodes and "a" in nodes else "0,1\n")
        return {key: stored[0][0] for key, stored in read_store_graph(build_store(edges, nodes, **options)).items()}

    for path in (tmp_path / "x.npy", tmp_path / "x.npz"):
        assert read_first_column(None, features=path) == {0: 10, 1: 11, 2: 12}
        assert read_first_column("id\nb\nc\na\n", features=path) == {"b": 10, "c": 11, "a": 12}
        assert read_first_column("id\n2\n0\n1\n", features=path, feature_rows="id") == {0: 10, 1: 11, 2: 12}
        assert read_first_column("id\n2\n0\n1\n", features=path, feature_rows="table") == {2: 10, 0: 11, 1: 12}
        for nodes, message in (
            ("id\n2\n0\n1\n", "--feature-rows id or"),
            ("id\n0\n1\n", "has 3 rows, but .* has 2 nodes"),
        ):
            with pytest.raises(PathGCNError, match=message):
                read_first_column(nodes, features=path)
    (tmp_path / "x.json").write_text(json.dumps({"b": [0], "a": [2, 2], "c": []}))
    for nodes in (None, "id\nc\na\nb\n"):
        assert read_first_column(nodes or "id\na\nb\nc\n", features=tmp_path / "x.json") == {"a": 0, "b": 1, "c": 0}
    assert read_store_graph(build_store("a,b\nb,c\n", None, features=tmp_path / "x.json"))["a"][0] == [0, 0, 1]
    with pytest.raises(PathGCNError, match="no entry for the id 'd'"):
        read_first_column("id\na\nb\nc\nd\n", features=tmp_path / "x.json")
    x[2, 1] = np.nan
    np.save(tmp_path / "x.npy", x)
    with pytest.raises(PathGCNError, match=r"x\.npy, row 2, column 1"):
        read_first_column(None, features=tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("nodes", "options", "task", "classes", "labels"),
    [
        ("id,y\n1,-1\n2,1.0\n3,NA\n", {}, "multiclass", [-1, 1], [-1, 1, None]),
        ("id,y\n1,NA\n2,EU\n3,\n", {}, "multiclass", ["EU", "NA"], ["NA", "EU", None]),
        ("id,y\n1,0.5\n2,3\n3,7\n", {}, "regression", ["y"], [[0.5], [3], [7]]),
        ("id,y\n1,a|b\n2,b\n3,\n", {"task": "multilabel"}, "multilabel", ["a", "b"], [[1, 1], [0, 1], [-1, -1]]),
        ("id,y\n1,\"['a', 'b']\"\n2,[]\n3,['b']\n", {}, "multilabel", ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        ("id,p,q\n1,1,0\n2,,true\n3,0,0\n", {"label": "p,q"}, "multilabel", ["p", "q"], [[1, 0], [-1, 1], [0, 0]]),
    ],
)
def test_label_task_and_classes_are_inferred(build_store, nodes, options, task, classes, labels):
    store = build_store("1,2\n2,3\n", nodes, **options)
    assert (Store.open(store).task, Store.open(store).classes) == (task, classes)
    assert [stored[1] for stored in read_store_graph(store).values()] == labels
    assert Store.open(store).feature_columns[0].name == "degree"  # No label became a feature.


def test_list_and_forced_categorical_columns(build_store, tmp_path):
    store = build_store(
        "1,2\n",
        'id,v,tags,zip,junk\n1,"[1, 2.5]","[a, b]",10,5\n2,"[3, 4]",[b],20,6\n',
        categorical="zip",
        ignore="junk",
    )
    assert [stored[0] for stored in read_store_graph(store).values()] == [[1, 2.5, 1, 1, 1, 0], [3, 4, 0, 1, 0, 1]]
    pq.write_table(
        pa.table({"id": [1, 2], "v": [[1, 2.5], [3, 4]], "tags": [["a", "b"], ["b"]], "zip": [10, 20]}),
        tmp_path / "n.parquet",
    )
    typed = preprocess(
        tmp_path / "edges.csv", tmp_path / "typed", nodes=tmp_path / "n.parquet", categorical="zip", walk_sets=1
    )
    assert typed["digest"] == Store.open(store).digest
