"""The schema that is inferred for a node table, and the flags that override it."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_store_graph

from pathgcn.cli.output import print_result
from pathgcn.pipeline import PathGCNError, Store, preprocess


@pytest.fixture
def build_store(tmp_path):
    """`nodes` is text, a path, or columns to save with the ids from 0, which a path then joins."""

    def build_store(nodes, edges="source,target\n1,2\n2,3\n", **options):
        if isinstance(nodes, dict):
            frame = pd.DataFrame(nodes).rename_axis("id")
            nodes, edges = frame.to_csv(), "".join(f"{node},{node - 1}\n" for node in frame.index[1:])
        if isinstance(nodes, str):
            (tmp_path / "nodes.csv").write_text(nodes)
            nodes = tmp_path / "nodes.csv"
        (tmp_path / "edges.csv").write_text(edges)
        out = tmp_path / f"store{len(list(tmp_path.iterdir()))}"
        preprocess(tmp_path / "edges.csv", out, nodes=nodes, walk_sets=1, workers=1, **options)
        return out

    return build_store


def read_field(store, field):
    """One field of each node, in the order of the ids."""
    index = ("features", "label", "neighbours", "role").index(field)
    return [stored[index] for _, stored in sorted(read_store_graph(store).items())]


def list_feature_names(store):
    return [column.name for column in Store.open(store).feature_columns]


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ([0, 1, -1], {}, [0, 1, None]),
        ([0, 1, -1], {"missing_label": ""}, [0, 1, -1]),
        ([-1, 1, 0], {"missing_label": 0}, [-1, 1, None]),
        ([-1, 1, "?"], {}, [-1, 1, None]),
        ([-2, -1, 0, 1], {}, [-2, -1, 0, 1]),
        ([1, 2, -999, "Unknown"], {}, [1, 2, None, None]),
        (["pos", "neg", "NA", "?", "unknown", "-1"], {}, ["pos", "neg", None, None, None, None]),
        (["pos", "neg", "other", "?"], {"missing_label": "Other,?"}, ["pos", "neg", None, None]),
        (["None", "mild", "severe"], {"missing_label": ""}, ["None", "mild", "severe"]),
        (["True", "true", "FALSE"], {}, ["true", "true", "false"]),
        (["caf\u00e9", "cafe\u0301", "tea"], {}, ["caf\u00e9", "caf\u00e9", "tea"]),
        (["007", "7", "7.0"], {}, ["007", "7", "7"]),
        (["Arts, crafts", "Food", "Food"], {}, ["Arts, crafts", "Food", "Food"]),
        (["1,2", "2", "3", "NA"], {"task": "multilabel"}, [[1, 1, 0], [0, 1, 0], [0, 0, 1], [-1, -1, -1]]),
        (["1,5", "2", "3"], {"task": "regression"}, [[1.5], [2], [3]]),
        ([0.5, -1, -1, "unknown"], {"missing_label": "-1,unknown"}, [[0.5], [np.nan], [np.nan], [np.nan]]),
        (["Ash", "Birch", "Cedar", "Elm"], {}, [None] * 4),
        (["Ash", "Birch", "Cedar", "Elm"], {"task": "multiclass"}, ["Ash", "Birch", "Cedar", "Elm"]),
        ([5411, 5812, 7011, 4111, 5999, 8011] * 3, {}, [5411, 5812, 7011, 4111, 5999, 8011] * 3),
    ],
)
def test_labels(build_store, labels, options, expected):
    np.testing.assert_equal(
        read_field(build_store({"label": pd.Series(labels, dtype=object)}, **options), "label"), expected
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["None", "mild", "severe"]}, "--missing-label 'None'"),
        ({"label": ["NA", "EU", "AS"]}, "--missing-label 'NA'"),
        ({"label": ["fraud", "unknown", "unknown"]}, "--missing-label 'unknown'"),
        ({"label": [0.5, 2.5, -1, -1]}, "--missing-label '-1'"),
        ({"label": ["1,2", "2", "3"]}, "'1,2' may be several classes.*--task multilabel or regression"),
        ({"label": ["a,b", "a", "b"]}, "'a,b' may be one class or several"),
        ({"label": np.random.default_rng(0).lognormal(3, 1, 200).astype(int)}, "--task multiclass or regression"),
        ({"label": np.random.default_rng(0).poisson(3, 500)}, "--task multiclass or regression"),
        ({"label": np.resize(np.arange(18, 80), 500)}, "from 18 to 79.*--task multiclass or regression"),
        ({"label": [f"name {index % 25}" for index in range(30)]}, "20 of 30 labels occur only once"),
        ({"x": [0.5, 1.5, 3], "y": [2.5, 0.5, 1]}, "a coordinate.*--label none"),
        ({"x": [0, 1, 2, 3], "y": [3, 0, 2, 1]}, "a coordinate"),
        ({"part": ["train", "test", "holdout"]}, "'holdout' is not one.*--categorical"),
        ({"test_mask": [0, 1, 0]}, "no train_mask"),
        ({"pair": ["1,5", "2,5", "3,25"]}, "'1,5' may be two numbers.*--vector or --numeric"),
        ({"total": ["1,234.5", "2,000.25", "3,100.0"]}, "is not a plain number"),
        ({"total": ["1.234,5", "20,25", "3.100,0"]}, "is not a plain number"),
    ],
)
def test_ambiguous_columns_are_refused(build_store, columns, message):
    with pytest.raises(PathGCNError, match=message):
        build_store(columns)


def test_binary_label_columns_take_markers(build_store):
    columns = {"p": [1, 0, -1], "q": ["?", 1, 0]}
    assert read_field(build_store(columns, label="p,q"), "label") == [[1, -1], [0, 1], [-1, 0]]
    assert read_field(build_store({"p": [1, -1], "q": [-1, 1]}, label="p,q"), "label") == [[1, 0], [0, 1]]


def test_coordinates_are_features(build_store):
    columns = {"x": [0.5, 1.5, 3], "y": [2.5, 0.5, 1]}
    assert read_field(build_store(columns, label="none"), "features") == [[0.5, 2.5], [1.5, 0.5], [3, 1]]
    store = build_store(columns | {"class": list("aba")})
    assert (list_feature_names(store), read_field(store, "label")) == (["x", "y"], list("aba"))
    assert read_field(build_store(columns | {"y": [0, 1, 0]}), "label") == [0, 1, 0]


@pytest.mark.parametrize(
    "split",
    [
        {"train_mask": [1, 0, 0], "validation_mask": [0, 1, 0], "test_mask": [0, 0, 1]},
        {"is_training": [True, False, False], "is_dev": [False, True, False], "is_testing": [False, False, True]},
        {"train_mask_0": [1, 0, 0], "val_mask_0": [0, 1, 0], "test_mask_0": [0, 0, 1]},
        {"partition": ["Train", "dev", "TEST"]},
    ],
)
def test_splits_of_other_names_are_not_features(build_store, split):
    store = build_store({"label": list("aba"), "mode": ["train", "bus", "bus"]} | split)
    assert (read_field(store, "role"), list_feature_names(store)) == ([1, 2, 3], ["mode"])


def test_row_counters_and_label_copies_are_not_features(build_store):
    rng, classes = np.random.default_rng(0), np.arange(60) // 20
    leaks = {
        "index": rng.permutation(600)[:60],
        "Unnamed: 0.1": np.arange(60) % 30,
        "serial": rng.permutation(60) + 1,
        "kept_row": np.sort(rng.permutation(80)[:60]),
        "code": classes * 7.5,
        "label_1": classes == 1,
        "title": np.array(["cat", "dog", "owl"])[classes],
    }
    features = {"age": rng.integers(60, size=60), "almost": np.roll(classes, 1), "constant": 1}
    columns = leaks | features | {"label": np.where(np.arange(60) % 7, classes, -1)}
    assert list_feature_names(build_store(columns)) == list(features)
    kept = build_store(columns, numeric="serial,code", categorical="title")
    assert set(list_feature_names(kept)) == {*features, "serial", "code", "title"}


def test_a_monotonic_copy_of_a_target_is_not_a_feature(build_store):
    price, noise = np.random.default_rng(0).random((2, 40))
    assert list_feature_names(build_store({"label": price, "log": np.log(price), "area": price + noise})) == ["area"]


@pytest.mark.parametrize(
    ("nodes", "options", "features"),
    [
        ('node_id,feat\n1,"1,0"\n2,"0,1"\n3,"1,1"\n', {}, [[1, 0], [0, 1], [1, 1]]),
        ('id,p\n1,"1,0"\n2,"0,1"\n3,"1,1"\n', {"vector": "p"}, [[1, 0], [0, 1], [1, 1]]),
        ('id,p\n1,"1,5"\n2,"0,5"\n3,"1,25"\n', {"numeric": "p"}, [[1.5], [0.5], [1.25]]),
        ("id;p\n1;1,5\n2;0,5\n3;1,25\n", {}, [[1.5], [0.5], [1.25]]),
        ('id,p\n1,"0.5, 2, -1"\n2,"1, 0, 1e1"\n3,"0, 0, 0"\n', {}, [[0.5, 2, -1], [1, 0, 10], [0, 0, 0]]),
        ("id,p\n1,0.5 2\n2,1 0\n3,0 0\n", {}, [[0.5, 2], [1, 0], [0, 0]]),
        ("key:ID(User),p:int[],q:IGNORE\n1,1;2,5\n2,3;4,6\n3,5;6,8\n", {}, [[1, 2], [3, 4], [5, 6]]),
        (":ID,tags:string[],zip:string\n1,a;b,10\n2,b,20\n3,,10\n", {}, [[1, 1, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0]]),
        ("id,tags\n1,['a' 'b']\n2,['b']\n3,[]\n", {}, [[1, 1], [0, 1], [0, 0]]),
    ],
)
def test_vectors(build_store, nodes, options, features):
    assert read_field(build_store(nodes, **options), "features") == features


def test_snap_and_linqs_tables_need_no_header(build_store):
    assert read_field(build_store("0 1\n1 1\n2 9\n", "0 1\n1 2\n"), "label") == [1, 1, 9]
    store = build_store("ann\t0\t1\tAI\nbob\t1\t1\tDB\ncy\t1\t0\tAI\n", "source,target\nann,bob\nbob,cy\n")
    assert read_field(store, "features") == [[0, 1], [1, 1], [1, 0]]
    assert read_field(store, "label") == ["AI", "DB", "AI"]
    with pytest.raises(PathGCNError, match="column number with --label"):
        build_store("1,0,5\n2,1,6\n3,0,8\n")
    assert read_field(build_store("1,0,5\n2,1,6\n3,0,8\n", label="2"), "features") == [[5], [6], [8]]


@pytest.mark.parametrize(
    ("nodes", "edges"), [("user,group\nann,a\nbob,a\n", "source,target\nann,bob\n"), ("0,1\n1,0\n2,1\n", "1,2\n")]
)
def test_an_unfamiliar_header_does_not_become_a_node(build_store, nodes, edges):
    with pytest.raises(PathGCNError, match="--node-header"):
        build_store(nodes, edges)
    assert len(read_store_graph(build_store(nodes, edges, node_header=True, id="user" if "u" in nodes else "0"))) == 2


def test_labels_for_some_nodes(build_store, tmp_path):
    nodes = "id,label,split\n3,a,train\n1,b,test\n"
    store = build_store(nodes, "1,2\n2,3\n3,0\n")
    assert (read_field(store, "label"), read_field(store, "role")) == ([None, "b", None, "a"], [0, 3, 0, 1])
    np.save(tmp_path / "x.npy", [10.0, 11.0, 12.0, 13.0])
    (tmp_path / "x.json").write_text('{"2": [0], "3": [1], "1": []}')
    assert read_field(build_store(nodes, features=tmp_path / "x.npy"), "features") == [[10], [11], [12], [13]]
    assert read_field(build_store(nodes, features=tmp_path / "x.json"), "features") == [[0, 0], [1, 0], [0, 1]]
    with pytest.raises(PathGCNError, match=r"the id '1' is not among the nodes.*no edge names '4'"):
        build_store("id,label\n2,a\n3,b\n4,a\n")


def test_the_error_names_the_column_that_matches_the_edges(build_store):
    nodes = "id,label,new_id\n9001,a,1\n9002,b,2\n9003,a,3\n"
    with pytest.raises(PathGCNError, match="--id new_id"):
        build_store(nodes)
    assert read_field(build_store(nodes, id="new_id"), "label") == list("aba")


def test_long_form_labels(build_store):
    nodes = "id,age,label\n1,30,a\n2,40,a\n3,50,c\n2,40,b\n"
    with pytest.raises(PathGCNError, match="--task multilabel"):
        build_store(nodes)
    store = build_store(nodes, task="multilabel")
    assert read_field(store, "label") == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    assert read_field(store, "features") == [[30], [40], [50]]
    with pytest.raises(PathGCNError, match="line 5: the id '2' is repeated from line 3"):
        build_store(nodes.replace("40,b", "41,b"), task="multilabel")


@pytest.mark.parametrize(
    ("text", "features"),
    [
        ("node_id,feature_id,value\n3,0,1.5\n1,2,1\n3,1,2\n", [[0, 0, 1], [0, 0, 0], [1.5, 2, 0]]),
        ("3 0\n1 2\n3 1\n", [[0, 0, 1], [0, 0, 0], [1, 1, 0]]),
        ("word,id\nb,3\na,1\n", [[1, 0], [0, 0], [0, 1]]),
    ],
)
@pytest.mark.parametrize("nodes", [None, "id,label\n1,a\n2,b\n3,a\n"])
def test_long_form_features(build_store, tmp_path, text, features, nodes):
    (tmp_path / "x.csv").write_text(text)
    assert read_field(build_store(nodes, features=tmp_path / "x.csv"), "features") == features


def test_a_wide_table_is_not_read_as_long_form_features(build_store, tmp_path):
    (tmp_path / "x.csv").write_text("id,age,height\n1,30,1.5\n2,40,1.6\n3,50,1.7\n")
    with pytest.raises(PathGCNError, match="as --nodes"):
        build_store(None, features=tmp_path / "x.csv")


@pytest.mark.parametrize("index", [pd.Index([1, 2, 3], name="user"), pd.Index([1, 2, 3]), pd.RangeIndex(1, 4)])
def test_a_pandas_index_is_the_id(build_store, tmp_path, index):
    frame = pd.DataFrame({"age": [30, 40, 50]}, index)
    frame.to_parquet(tmp_path / "nodes.parquet")
    assert read_field(build_store(tmp_path / "nodes.parquet"), "features") == [[30], [40], [50]]
    if index.name is None:
        with pytest.raises(PathGCNError, match="--id account"):
            build_store(frame.assign(account=[3, 1, 2]).to_csv())


def test_ids_saved_as_floats_match_integers(build_store):
    assert read_field(build_store("id,label\n1.0,a\n2.0,b\n3.0,a\n"), "neighbours") == [{2: 1}, {1: 1, 3: 1}, {2: 1}]


def test_durations_are_seconds_and_unusable_types_are_named(build_store, tmp_path):
    durations = [datetime.timedelta(seconds=seconds) for seconds in (1.5, -60, 90_000)]
    pq.write_table(pa.table({"id": [1, 2, 3], "wait": durations}), path := tmp_path / "nodes.parquet")
    assert read_field(build_store(path), "features") == [[1.5], [-60], [90_000]]
    pq.write_table(pa.table({"id": [1, 2, 3], "grid": [[[1]], [[2]], [[3]]]}), path)
    with pytest.raises(PathGCNError, match=r"column 'grid'.*--ignore"):
        build_store(path)


def test_the_schema_is_recorded_and_printed(build_store, capsys):
    store = build_store("id,city,label,index\n1,Oslo,a,0\n2,Lima,?,1\n3,Oslo,b,2\n")
    print_result(Store.open(store).summarize(), as_json=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    expected = {
        "source source",
        "id id integer",
        "city feature category 2 values",
        "index ignored counts rows; --numeric keeps it",
        "labels: a (1), b (1); 1 unlabelled; read as missing: ?",
    }
    assert expected <= set(lines)


@pytest.mark.parametrize(("ids", "gap"), [([1, 2, 3], ""), ([1, 2, 3], "\n"), (["ann", "bo", "cy"], "")])
def test_pandas_header_of_one_column_is_not_a_title(build_store, ids, gap):
    nodes = pd.Series([30, 41, 30], ids, name="age").to_csv().replace("\n", f"\n{gap}", 1)
    store = Store.open(build_store(nodes, "source,target\n{0},{1}\n{1},{2}\n".format(*ids)))
    assert store.task is None and [column.name for column in store.feature_columns] == ["age"]
