"""Edge files in every layout give their graph, or a refusal that names the flag that settles it."""

import bz2
import gzip
import io
import itertools
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse as sp
from support import read_store_graph

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.sources.id_index import compute_keys
from pathgcn.pipeline.sources.tabular.table import Table


@pytest.fixture
def read_graph(tmp_path):
    """Write `files`, and return {target: {source: weight}} of the directed store of the first, or of `source`."""
    counter = itertools.count()

    def read_graph(files, source=None, **options):
        files = files if isinstance(files, dict) else {"edges.csv": files}
        directory = tmp_path / str(next(counter))
        for name, content in files.items():
            (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, np.ndarray):
                np.save(path, content)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        paths = {name: directory / options[name] for name in ("nodes", "features") if name in options}
        store = directory.with_suffix(".store")
        preprocess(directory / (source or next(iter(files))), store, directed=True, walk_sets=1, **options | paths)
        return {node: row[2] for node, row in read_store_graph(store).items()}

    return read_graph


def create_graph(*edges, isolated=()):
    """Each edge is (source, target) or (source, target, weight)."""
    graph = {node: {} for node in (*isolated, *(node for edge in edges for node in edge[:2]))}
    for source, target, *weight in edges:
        graph[target][source] = weight[0] if weight else 1
    return graph


def format_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


TRIANGLE = create_graph((10, 11), (11, 12), (12, 10))
RING = np.stack([np.arange(10, 22), np.roll(np.arange(10, 22), 1)])
RING_GRAPH = create_graph(*RING.T.tolist())
MATRIX = "0,1,0,0\n0,0,1,0\n1,0,0,0\n0,0,0,0\n"
MATRIX_GRAPH = create_graph((0, 1), (1, 2), (2, 0), isolated=[3])

UNAMBIGUOUS_TEXT = {
    "repeated cell in the first row": ("1 2 1\n2 3 1\n3 1 1\n", create_graph((1, 2), (2, 3), (3, 1))),
    "first edge 0,1": ("0,1\n1,2\n", create_graph((0, 1), (1, 2))),
    "pandas index and header": (",0,1\n0,10,11\n1,11,12\n2,12,10\n", TRIANGLE),
    "reset index": ("index,a,b\n0,10,11\n1,11,12\n2,12,10\n", TRIANGLE),
    "pandas header above text": ("0,1\na,b\nc,d\n", create_graph("ab", "cd")),
    "named triples": ("head,relation,tail\na,knows,b\n", create_graph("ab")),
    "interval before the ends": ("start,end,source,target\n1,2,a,b\n", create_graph("ab")),
    "neo4j": (":START_ID(User),:END_ID(User),:TYPE\n1,2,KNOWS\n", create_graph((1, 2))),
    "whole floats": ("source,target\n10.0,11.0\n11.0,12.0\n12.0,10.0\n", TRIANGLE),
    "whole floats, no header": ("10.0,11.0\n11.0,12.0\n12.0,10.0\n", TRIANGLE),
    "one float column": ("source,target\n10,11.0\n11,12.0\n12,10.0\n", TRIANGLE),
    "savetxt": (format_rows(([f"{node:.18e}" for node in edge] for edge in RING.T), " "), RING_GRAPH),
    "exponents": ("source,target\n99999,1e+05\n1e+05,7\n", create_graph((99999, 100000), (100000, 7))),
    "versions": ("source,target\n1.0,1.1\n1.1,1.10\n", create_graph(("1.0", "1.1"), ("1.1", "1.10"))),
    "tags": ("source,target\n#py,#ml\n#ml,#ai\n7,8\n", create_graph(("#py", "#ml"), ("#ml", "#ai"), "78")),
    "tags, no header": ("#py #ml\n#ml 7\n7 8\n", create_graph(("#py", "#ml"), ("#ml", "7"), "78")),
    "tag as a target": ("source,target\n7,#py\n#py,7\n", create_graph(("7", "#py"), ("#py", "7"))),
    "numbered tags": ("source,target\n#1,a\n#2,a\n", create_graph(("#1", "a"), ("#2", "a"))),
    "tags as sources": ("source,target\n#a,7\n#b,7\n7,8\n", create_graph(("#a", "7"), ("#b", "7"), "78")),
    "ratings": (
        format_rows((u, 100 + u, u % 3 + 1) for u in [*range(30), 0]),
        create_graph(*((u, 100 + u) for u in range(30))),
    ),
    "lone mark": ("source,target\n#,a\na,%\n%,#\n", create_graph("#a", "a%", "%#")),
    "comments of any width": ("#made by hand today\n#From To\n1 2\n# 5\n2 3\n", create_graph((1, 2), (2, 3))),
    "quoted spaces": (
        'source target\n"New York" "Oslo"\nOslo Lima\n',
        create_graph(("New York", "Oslo"), ("Oslo", "Lima")),
    ),
    "networkx attributes": ("1 2 {'a': 1, 'b': 2}\n2 3 {'a': 3, 'b': 4}\n", create_graph((1, 2), (2, 3))),
    "line breaks": ('source,target,"a\nnote"\n1,2,"x\n#y\n3,4,z"\n2,3,"x\ny\nz"\n', create_graph((1, 2), (2, 3))),
    "binary matrix": (MATRIX, MATRIX_GRAPH),
    "matrix with pandas' header": ("0,1,2,3\n" + MATRIX, MATRIX_GRAPH),
    "matrix with pandas' index": (",0,1,2,3\n0,0,1,0,0\n1,0,0,1,0\n2,1,0,0,0\n3,0,0,0,0\n", MATRIX_GRAPH),
    "labelled matrix": (",a,b,c\nb,0,0,2.5\na,0,1,0\nc,0,0,0\n", create_graph("ab", ("b", "c", 2.5))),
    "matrix with names above": ("a,b,c\n0,1,0\n0,0,1\n0,0,0\n", create_graph("ab", "bc")),
    "edge index": (format_rows(RING), RING_GRAPH),
    "edge index with pandas' header": (format_rows([range(12), *RING]), RING_GRAPH),
    "edge index with pandas' index": (format_rows([["", *range(12)], [0, *RING[0]], [1, *RING[1]]]), RING_GRAPH),
    "one kind under two names": ("user_id,friend_id\n1,2\n2,3\n", create_graph((1, 2), (2, 3))),
    "citations": ("paper_id,cited_paper_id\n1,2\n2,3\n", create_graph((1, 2), (2, 3))),
    "disjoint id spaces": ("user_id,item_id\nu1,i1\nu2,i1\n", create_graph(("u1", "i1"), ("u2", "i1"))),
}


@pytest.mark.parametrize("name", UNAMBIGUOUS_TEXT)
def test_unambiguous_text_needs_no_flag(read_graph, name):
    text, expected = UNAMBIGUOUS_TEXT[name]
    assert read_graph(text) == expected


CYCLE = create_graph((1, 2), (2, 3), (3, 1))
AMBIGUOUS_TEXT = {
    "triples": ("a\tknows\tb\nb\thelps\tc\nc\tknows\ta\n", {"target_column": "3"}, create_graph("ab", "bc", "ca")),
    "numbered triples": (
        "1 0 2\n2 0 3\n3 1 1\n4 0 1\n",
        {"target_column": "3"},
        create_graph((1, 2), (2, 3), (3, 1), (4, 1)),
    ),
    "index without header": ("0,10,11\n1,11,12\n2,12,10\n", {"source_column": "2", "target_column": "3"}, TRIANGLE),
    "pandas header": ("0,1\n10,11\n11,12\n12,10\n", {"header": True}, TRIANGLE),
    "pandas header above ids from 1": ("0,1\n1,2\n2,3\n3,1\n", {"header": True}, CYCLE),
    "size line": ("4 3\n1 2\n2 3\n3 1\n", {"header": True}, CYCLE),
    "time first": ("50 10 11\n50 11 12\n70 12 10\n", {"source_column": "2", "target_column": "3"}, TRIANGLE),
    "isolated first edge": ("0,1\n2,3\n", {"header": False}, create_graph((0, 1), (2, 3))),
    "tags above numbers": ("#py,#ml\n7,8\n", {"header": False}, create_graph(("#py", "#ml"), "78")),
    "edge commented out": ("source,target\n1,2\n#5,6\n2,3\n3,1\n", {"comments": True}, CYCLE),
    "tag after the sample": ("1,2\n" * 500 + "#py,1\n", {"comments": False}, create_graph("12", ("#py", "1"))),
    "tag after a comment": ("# tags\n1 2\n1 2\n#py 1\n1 2\n", {"comments": True}, create_graph((1, 2))),
    "weighted matrix": (
        "0 2 0\n0 0 3\n4 0 0\n",
        {"edge_layout": "matrix"},
        create_graph((0, 1, 2), (1, 2, 3), (2, 0, 4)),
    ),
    "short edge index": ("1,2,3\n2,3,1\n", {"edge_layout": "transposed"}, CYCLE),
    "text edge index": (
        format_rows(["abcdefghi", "bcdefghia"]),
        {"edge_layout": "transposed"},
        create_graph(*zip("abcdefghi", "bcdefghia", strict=True)),
    ),
    "square list": ("1 2 5 9\n2 3 5 9\n3 1 5 9\n1 2 6 9\n", {"edge_layout": "list"}, CYCLE),
    "users and items": ("user_id,item_id\n1,2\n2,3\n3,1\n", {"bipartite": False}, CYCLE),
    "camel case": ("customerID,widgetID\n1,2\n2,3\n3,1\n", {"bipartite": False}, CYCLE),
    "bare kinds": ("paper,author\n1,2\n2,3\n3,1\n", {"bipartite": False}, CYCLE),
    "neo4j id spaces": (":START_ID(User),:END_ID(Movie)\n1,2\n2,3\n3,1\n", {"bipartite": False}, CYCLE),
    "konect": ("% bip unweighted\n% 3 3 3\n1 2\n2 3\n3 1\n", {"bipartite": False}, CYCLE),
}


@pytest.mark.parametrize("name", AMBIGUOUS_TEXT)
def test_ambiguous_text_is_refused_with_the_flag_that_settles_it(read_graph, name):
    text, options, expected = AMBIGUOUS_TEXT[name]
    with pytest.raises(PathGCNError) as error:
        read_graph(text)
    for option, value in options.items():
        flag = option.replace("_", "-")
        assert {True: f"--{flag}", False: f"--no-{flag}"}.get(value, f"--{flag} {value}") in str(error.value)
    assert read_graph(text, **options) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0,1,0\n1,0,0\n0,0,1\n1,1,0\n", {}, "not square"),
        (",x,y,z\na,0,1,0\nb,1,0,0\nc,0,0,1\n", {}, "different labels"),
        ("1,2\n2,3\n3,1\n", {"edge_layout": "matrix"}, "must be square"),
        ("1,2\n2,3\n3,1\n", {"edge_layout": "transposed"}, "must have 2 rows"),
        ("source,target\n1,2\n2,3\n", {"bipartite": True}, "the id '2' is in both"),
        ("source,target\n", {}, "has no edges"),
        ("id,label\n1,0\n2,1\n", {}, "cannot tell the source and target"),
        ("source,target\n1.0,2.0\n2.0,NaN\n", {}, "'NaN' is a missing value"),
        ('source,target\n1,2\n2,"1,003"\n', {}, "'1,003' is a missing value or a formatted number"),
        ("source,target\n1.23457E+15,1.23458E+15\n", {}, "rounded by a spreadsheet"),
        ("source,target\nZo\u00eb,a\na,Zoe\u0308\n", {}, "two Unicode forms"),
        ('source,target,note\n1,2,x\n2,3,"y\n3,4,z\n', {}, "line 3: a quote is never closed"),
    ],
)
def test_text_that_is_no_graph_is_refused(read_graph, text, options, message):
    with pytest.raises(PathGCNError, match=message):
        read_graph(text, **options)


def test_float_ids_match_integer_ids_in_the_other_table(read_graph):
    for edges, nodes in (("0.0,1.0", "0,5\n1,6"), ("0,1", "0.0,5\n1.0,6"), ("0.0,1.0", "0.0,5\n1.0,6")):
        files = {"edges.csv": f"source,target\n{edges}\n", "nodes.csv": f"id,x\n{nodes}\n"}
        assert read_graph(files, nodes="nodes.csv") == create_graph((0, 1))
    files = {"edges.csv": "source,target\n1,1.0\n", "nodes.csv": "id,x\n1,5\n1.0,6\n"}
    assert read_graph(files, nodes="nodes.csv") == create_graph(("1", "1.0"))


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda content: create_zip({"readme.html": "", "__MACOSX/._data": "", "set/data": content}),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_tables_and_matrices_are_read(read_graph, suffix):
    compress = COMPRESSORS[suffix]
    files = {
        f"edges.csv.{suffix}": compress(b"src,dst\n1,2\n"),
        f"nodes.csv.{suffix}": compress(b"id,x\n1,7\n2,5\n3,6\n"),
    }
    assert read_graph(files, ".") == create_graph((1, 2), isolated=[3])
    matrix = b"%%MatrixMarket matrix coordinate pattern general\n3 3 1\n1 2\n"
    assert read_graph({f"g.mtx.{suffix}": compress(matrix)}) == create_graph((1, 2), isolated=[3])
    with pytest.raises(PathGCNError, match="Cannot read"):
        read_graph({f"edges.csv.{suffix}": compress(format_rows(RING.T).encode())[:-30]})


def test_the_process_exits_while_a_long_xz_file_is_read_ahead(tmp_path):
    rows = format_rows(np.random.default_rng(0).integers(10**6, size=(100_000, 2)).tolist()).encode()
    (path := tmp_path / "edges.csv.xz").write_bytes(lzma.compress(b"a,b\n1,2,3\n") + 60 * lzma.compress(rows, preset=0))
    command = [sys.executable, "-P", "-m", "pathgcn.cli", "preprocess", path, "--out", tmp_path / "store"]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (completed.returncode, "line 2: 3 columns" in completed.stderr) == (1, True)


def test_a_zip_of_several_tables_is_refused(read_graph):
    with pytest.raises(PathGCNError, match=r"2 data files.*Unpack"):
        read_graph({"graph.zip": create_zip({"edges.csv": "1,2\n", "nodes.csv": "id\n1\n2\n"})})


def format_matrix_market(matrix, **options):
    buffer = io.BytesIO()
    scipy.io.mmwrite(buffer, matrix, **options)
    return buffer.getvalue()


def test_matrix_market_has_its_size_weights_and_symmetry(read_graph):
    dense = np.array([[0, 0.5, 0], [2, 0, 0], [0, 0, 0]])
    expected = create_graph((1, 2, 0.5), (2, 1, 2), isolated=[3])
    files = {"g.txt": format_matrix_market(sp.coo_array(dense))}
    assert read_graph(files) == read_graph({"g.mtx": format_matrix_market(dense)}) == expected
    symmetric = format_matrix_market(sp.coo_array(dense + dense.T), symmetry="symmetric")
    assert read_graph({"g.mtx": symmetric}) == create_graph((1, 2, 2.5), (2, 1, 2.5), isolated=[3])
    ring = "%MatrixMarket matrix coordinate pattern general\n900 900 900\n" + format_rows(
        ((i + 1, (i + 1) % 900 + 1) for i in range(900)), " "
    )
    assert read_graph({"g.mtx": ring}) == create_graph(*((i + 1, (i + 1) % 900 + 1) for i in range(900)))
    assert read_graph(files | {"n.csv": "id,x\n1,4\n2,9\n3,5\n"}, nodes="n.csv") == expected
    from_zero = create_graph((0, 1, 0.5), (1, 0, 2), isolated=[2])
    assert read_graph(files | {"x.npy": np.ones((3, 2))}, features="x.npy") == from_zero
    with pytest.raises(PathGCNError, match="the id '3' is not among the nodes"):
        read_graph(files | {"n.csv": "id,x\n1,4\n2,9\n"}, nodes="n.csv")
    with pytest.raises(PathGCNError, match=r"2 x 3 matrix.*--no-bipartite"):
        read_graph({"g.mtx": format_matrix_market(sp.coo_array(dense[:2]))})
    with pytest.raises(PathGCNError, match="--weight-column none"):
        read_graph({"g.mtx": format_matrix_market(sp.coo_array(-dense))})
    with pytest.raises(PathGCNError, match="lacks the %%MatrixMarket line"):
        read_graph({"g.mtx": "3 3 1\n1 2 1\n"})


def test_numpy_arrays_are_read_by_their_shape(read_graph):
    for array in (RING, RING.T, RING.astype(">f8")):
        assert read_graph({"graph.npy": array}) == RING_GRAPH
    assert read_graph({"adj.npy": np.loadtxt(io.StringIO(MATRIX), delimiter=",").astype(bool)}) == MATRIX_GRAPH
    assert read_graph({"edge_index.npy": RING[:, :2]}) == create_graph((10, 21), (11, 10))
    files = {"edge_index.npy": np.array([[0], [1]]), "nodes.csv": "id,x\n0,4\n1,9\n2,5\n"}
    assert read_graph(files, ".") == create_graph((0, 1), isolated=[2])
    for array, message in ((RING[:, :2], "--edge-layout"), (RING[0], "shape"), (RING + 0.5, "is a float")):
        with pytest.raises(PathGCNError, match=message):
            read_graph({"graph.npy": array})


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("g.gexf", "<gexf/>", "GEXF"),
        ("g.txt", "<?xml version='1.0'?>\n<a b='1'/>\n<a b='2'/>\n", "XML"),
        ("g.net", "*Vertices 2\n1 a\n2 b\n*Edges\n1 2\n", "Pajek"),
        ("g.gr", "c roads\np sp 2 1\na 1 2 5\n", "DIMACS"),
        ("g.txt", "digraph G {\na -> b;\n}\n", "DOT"),
        ("g.txt", '{"source": 1, "target": 2}\n{"source": 2, "target": 3}\n', "JSON"),
        ("g.adjlist", "1 2\n2 3\n", "adjacency list"),
        ("g.data", b"\x80\x04N.", "pickle"),
        ("g.pt", create_zip({"a": ""}), "PyTorch"),
        ("g.xlsx", create_zip({"a": ""}), "spreadsheet"),
        ("g.tar.gz", gzip.compress(b"a"), "tar archive"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_the_refusal_names_another_format(read_graph, name, content, format_name):
    with pytest.raises(PathGCNError, match=f"{name} is an? .*{format_name}"):
        read_graph({name: content})


@pytest.mark.parametrize(
    "node_name", ["knowledge_nodes.csv", "edge_nodes.csv", "HedgeLabels.csv", "edge_data/nodes.csv"]
)
def test_a_name_that_contains_edge_may_be_the_node_table(read_graph, node_name):
    files = {"edges.csv": "source,target\na,b\n", node_name: "id,label\na,x\nb,y\nc,x\n"}
    assert read_graph(files, ".") == create_graph("ab", isolated="c")


@pytest.mark.parametrize(
    "files",
    [
        {"edges.txt": "1 2\n", "ledger.txt": "1 9\n"},
        {"edges.txt": "1 2\n", "edge_labels.txt": "0 9\n"},
        {"graph.txt": "1 2\n", "communities.txt": "1 9\n"},
        {"edges.csv": "source,target\n1,2\n", "cutting_edge_products.csv": "sku,price\n1,9\n"},
    ],
    ids=lambda files: list(files)[1],
)
def test_another_table_in_the_directory_is_not_read_as_edges(read_graph, files):
    with pytest.raises(PathGCNError, match=f"Cannot tell whether .*{list(files)[1]}"):
        read_graph(files, ".")


def test_edge_parts_are_joined(read_graph):
    files = {"train_edges.csv": "src,dst\n1,2\n", "edges/part-0.csv": "from,to\n2,3\n", "edges/part-1.csv": ""}
    assert (
        read_graph(files, ".")
        == read_graph({"train.txt": "1 2\n", "test.txt": "2 3\n"}, ".")
        == create_graph((1, 2), (2, 3))
    )


@pytest.mark.parametrize(
    ("log", "format_name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_with_a_transaction_log_is_refused(read_graph, log, format_name):
    edges = {"edges/day=1/part-0.csv": "src,dst\n1,2\n", f"edges/{log}": "{}"}
    nodes = {"edges.csv": "src,dst\n1,2\n", "people/part-0.csv": "id\n1\n2\n", f"people/{log}": "{}"}
    for files, source, options in ((edges, "edges", {}), (edges, ".", {}), (nodes, None, {"nodes": "people"})):
        with pytest.raises(PathGCNError, match=format_name):
            read_graph(files, source, **options)


def test_a_store_inside_its_source_is_not_an_input(tmp_path):
    (tmp_path / "edges.csv").write_text("1,2\n2,3\n")
    digests = {preprocess(tmp_path, tmp_path / name, walk_sets=1)["digest"] for name in ("store", "store", "other")}
    assert len(digests) == 1


@pytest.mark.parametrize("shard_nodes", [4, 100])
def test_a_graph_may_have_no_edges(read_graph, shard_nodes):
    nodes = {"nodes.csv": format_rows([["id"], *zip(range(20))])}
    buffer = io.BytesIO()
    pq.ParquetWriter(buffer, pa.schema({"source": pa.int64(), "target": pa.int64()})).close()
    for edges in ({"e.csv": "source,target"}, {"e.parquet": buffer.getvalue()}, {"e.npy": np.empty((2, 0), int)}):
        assert read_graph(edges | nodes, nodes="nodes.csv", shard_nodes=shard_nodes) == create_graph(isolated=range(20))


@pytest.mark.parametrize("write", [pq.write_table, pa.feather.write_feather])
def test_a_pandas_range_index_is_a_column(tmp_path, write):
    pandas = pytest.importorskip("pandas")
    path = tmp_path / ("nodes.parquet" if write is pq.write_table else "nodes.arrow")
    frame = pandas.DataFrame({"x": [0.5, 1.5, 2.5]}, pandas.RangeIndex(10, 16, 2, name="id"))
    write(pa.Table.from_pandas(frame), path)
    edges = tmp_path / "edges.parquet"
    pandas.DataFrame({"a": [10], "b": [14]}).to_parquet(edges)
    preprocess(edges, tmp_path / "store", nodes=path, walk_sets=1)
    stored = {node: (row[0], row[2]) for node, row in read_store_graph(tmp_path / "store").items()}
    assert stored == {10: ([0.5], {14: 1}), 12: ([1.5], {}), 14: ([2.5], {10: 1})}


def test_a_headerless_table_yields_its_first_row(tmp_path):
    (path := tmp_path / "labels.txt").write_text("# node label\n0 7\n\n1 9")
    (rows,) = Table.open(path).read([1, 0], has_header=False)
    assert ([cells.to_pylist() for cells in rows.columns], rows.row_numbers.tolist()) == (
        [["7", "9"], ["0", "1"]],
        [2, 4],
    )


COLLIDING_IDS = ["dTIstQYaWc0", "C29eTtoPvo1"]


def test_ids_with_one_key_are_different_nodes(read_graph):
    first_key, second_key = compute_keys(pa.array(COLLIDING_IDS))[0]
    assert first_key == second_key
    first, second, number = *COLLIDING_IDS, str(first_key)
    edges = [(first, second), (second, number), ("z", first)]
    files = {"edges.csv": format_rows([("source", "target"), *edges])}
    assert read_graph(files) == create_graph(*edges)
    parts = {f"part-{index}.csv": format_rows([("source", "target"), edge]) for index, edge in enumerate(edges)}
    assert read_graph(parts, ".") == create_graph(*edges)
    nodes = format_rows([("id", "x"), (second, 5), (number, 3), ("z", 9), (first, 1)])
    assert read_graph(files | {"n.csv": nodes}, nodes="n.csv") == create_graph(*edges)
    for known_id in (second, number):
        files = {"edges.csv": f"source,target\n{first},{known_id}\n", "n.csv": f"id,x\n{known_id},5\n"}
        with pytest.raises(PathGCNError, match=f"the id '{first}' is not among the nodes"):
            read_graph(files, nodes="n.csv")


def test_a_held_out_id_does_not_match_a_training_id_with_its_key(tmp_path):
    first, second = COLLIDING_IDS
    (tmp_path / "edges.csv").write_text(f"source,target\n{second},z\n")
    digests = set()
    for rows in itertools.permutations([f"{first},5,a,train\n", f"{second},2,b,test\nz,7,b,train\n"]):
        (tmp_path / "nodes.csv").write_text("id,x,label,split\n" + "".join(rows))
        digests.add(preprocess(tmp_path, tmp_path / "store", inductive=True, overwrite=True)["digest"])
        layouts = Store.open(tmp_path / "store").manifest.layouts
        assert [layouts[name]["graph"].get_counts("arcs") for name in ("training", "whole")] == [[0], [2]]
    assert len(digests) == 1
