"""Another store is read by the run's column types and names, or refused."""

import shutil
import unicodedata

import msgspec
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from graph_tables import create_store
from support import TINY_MODEL
from table_stores import write_store

from pathgcn.pipeline import PathGCNError, Store
from pathgcn.pipeline.common.storage import compute_digest
from pathgcn.pipeline.store.manifest import FeatureColumn, FeatureSchema
from pathgcn.trainer import evaluate, predict, train
from pathgcn.trainer.data.alignment import ColumnAligner
from pathgcn.trainer.run import Run

NUMBER = FeatureColumn("zone", "vector", 1, "dense", None)


def describe_categories(names):
    return FeatureColumn("zone", "category", len(names), "sparse", names)


def align_categories(names, model_column):
    aligner = ColumnAligner([describe_categories(names)], [model_column], "new")
    return aligner.align_features(np.empty((len(names), 0), np.float32), sp.csr_array(np.eye(len(names), dtype="f")))


def align_numbers(numbers, categories, dtype=np.float32):
    aligner = ColumnAligner([NUMBER], [describe_categories(categories)], "new")
    return aligner.align_features(np.array(numbers, dtype)[:, None], sp.csr_array((len(numbers), 0), dtype="f"))


@pytest.mark.parametrize(
    ("names", "trained_names", "expected"),
    [
        (["true", "false"], ["False", "True"], [[0, 1], [1, 0]]),
        (["5411", "7"], ["007", "5411.0"], [[0, 1], [0, 0]]),
        (["é"], ["e", unicodedata.normalize("NFD", "é")], [[0, 1]]),
        (["true", "TRUE"], ["True", "true"], [[0, 1], [1, 0]]),
    ],
)
def test_matches_categories_by_canonical_form(names, trained_names, expected):
    assert align_categories(names, describe_categories(trained_names)).sparse.toarray().tolist() == expected


def test_reads_numbers_as_the_models_categories():
    aligned = align_numbers([10, 0, 2.1, 3], ["0", "10.0", "2.1", "x7"])
    assert aligned.sparse.toarray().tolist() == [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    assert align_numbers([1, 0], ["False", "True"]).sparse.toarray().tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("number", "categories", "dtype"),
    [(7, ["007"], "f"), (1.1, ["1.1", "1.10"], "f"), (2**24 + 1, [str(2**24)], "f"), (5411, ["5412"], np.float16)],
)
def test_refuses_numbers_that_do_not_determine_their_category(number, categories, dtype):
    with pytest.raises(PathGCNError, match="--categorical zone"):
        align_numbers([number], [*categories, "x7"], dtype)


def test_reads_categories_as_the_models_numbers():
    assert align_categories(["-2.5", "0", "10"], NUMBER).dense.tolist() == [[-2.5], [0], [10]]
    with pytest.raises(PathGCNError, match=r"'x7'.* --categorical zone"):
        align_categories(["10", "x7"], NUMBER)
    aligner = ColumnAligner([describe_categories(["10"])], [NUMBER], "new")
    aligned = aligner.align_features(np.empty((2, 0), np.float32), sp.csr_array(np.float32([[1], [0]])))
    np.testing.assert_array_equal(aligned.dense, [[10], [np.nan]])
    np.testing.assert_array_equal(align_categories(["NA", "Y"], NUMBER).dense, [[np.nan], [1]])


def test_missing_number_is_no_category_unless_it_may_be_one():
    assert align_numbers([np.nan, 1], ["No", "Yes"]).sparse.toarray().tolist() == [[0, 0], [0, 1]]
    with pytest.raises(PathGCNError, match=r"a missing value may or may not be the category 'NA'.*--categorical zone"):
        align_numbers([np.nan, 1], ["NA", "No", "Yes"])


def test_single_letter_is_not_a_boolean():
    assert align_numbers([0, 1], ["F", "M"]).sparse.nnz == 0
    assert align_numbers([0, 1], ["F", "T"]).sparse.toarray().tolist() == [[1, 0], [0, 1]]


ROWS = np.arange(60)
COLUMNS = {
    "id": ROWS,
    "zone": np.array(["10", "20", "x7", "x8", "x9"])[ROWS % 5],
    "flag": np.where(ROWS % 7 < 3, "True", "False"),
    "label": np.where(ROWS % 2, "True", "False"),
}


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    """Its record spells values as the source does, like a run of version 0.1.0."""
    directory = tmp_path_factory.mktemp("table_run")
    run = Run(directory / "run")
    train(create_store(directory / "store", COLUMNS, categorical="flag"), str(run.directory), **TINY_MODEL)
    record = msgspec.to_builtins(run.read_record())
    record["encoding"]["classes"] = record["encoding"]["columns"][0]["categories"] = ["False", "True"]
    run.directory.write_record("run.json", record)
    return directory / "run"


def test_parquet_booleans_score_as_csv_text(table_run, tmp_path):
    columns = COLUMNS | {name: COLUMNS[name] == "True" for name in ("flag", "label")}
    store = create_store(tmp_path / "store", columns, file_format="parquet")
    assert evaluate(table_run, store=store)["scores"] == Run(table_run).read_record().result["scores"]


def test_predicts_on_numeric_looking_categories_without_edges_or_labels(table_run, tmp_path):
    columns, tables = {"id": ["a", "b"], "zone": [10, 20], "flag": [True, True]}, []
    for categorical in (None, "zone"):
        store = create_store(tmp_path / "store", columns, edges=[], categorical=categorical)
        assert predict(table_run, tmp_path / "out.parquet", store=store)["rows"] == 2
        tables.append(pq.read_table(tmp_path / "out.parquet"))
    assert tables[0] == tables[1] and len(set(tables[0]["probability_True"].to_pylist())) == 2


@pytest.mark.parametrize("values", [["X7", "X8", "x9"], [11, 21, 10]])
def test_refuses_mostly_unseen_column(table_run, tmp_path, values):
    store, out = create_store(tmp_path / "store", COLUMNS | {"zone": values * 20}, shard_nodes=25), tmp_path / "out.csv"
    with pytest.raises(PathGCNError, match=r"40 of the 60 values of 'zone'.* --allow-unseen zone"):
        predict(table_run, out, store=store, allow_unseen="flag")
    with pytest.raises(PathGCNError, match="must name category columns"):
        predict(table_run, out, store=store, allow_unseen="zoen")
    assert predict(table_run, out, store=store, allow_unseen="flag,Zone")["rows"] == 60


@pytest.mark.parametrize("labels", [["False", "yes"], ["False", "True", "new", "new", "new"]])
def test_refuses_renamed_or_mostly_unseen_classes(table_run, tmp_path, labels):
    store = create_store(tmp_path / "store", COLUMNS | {"label": np.resize(labels, 60)})
    with pytest.raises(PathGCNError, match=rf"never saw, '{labels[-1]}'.* --allow-unseen-classes"):
        evaluate(table_run, store=store, split="all")
    assert evaluate(table_run, store=store, split="all", allow_unseen_classes=True)["test"] <= 0.5


def remove_seed_from_names(run, store):
    """Rewrite the run's record as version 0.1.0 would have written it."""
    record = Run(run).read_record()
    columns = [
        msgspec.structs.replace(column, name=column.name.split(", seed")[0]) for column in record.encoding.columns
    ]
    digests = Store.open(store).parts["features"].get_counts("digest")
    record.part_digests["features"] = compute_digest(FeatureSchema(columns), digests)
    record.encoding.columns[:] = columns
    Run(run).write_record(record)


def test_refuses_position_features_of_other_seed_or_graph(tmp_path):
    columns = {"id": ROWS, "label": COLUMNS["label"]}
    store, run = create_store(tmp_path / "store", columns), tmp_path / "run"
    result = train(store, run, **TINY_MODEL)
    old_run = shutil.copytree(run, tmp_path / "old")
    remove_seed_from_names(old_run, store)
    other_seed = create_store(tmp_path / "seed", columns, seed=1)
    other_graph = create_store(tmp_path / "graph", columns, edges=[(0, 1)])
    edges = pd.read_csv(tmp_path / "store-source/edges.csv").assign(amount=1.5)
    write_store(tmp_path / "aggregates", edges, tmp_path / "store-source/nodes.csv")
    for trained_run in (run, old_run):
        assert evaluate(trained_run, store=store)["scores"] == result["scores"]
        assert evaluate(trained_run, store=tmp_path / "aggregates")["scores"] == result["scores"]
        with pytest.raises(PathGCNError, match="--seed"):
            predict(trained_run, tmp_path / "out.csv", store=other_seed)
        with pytest.raises(PathGCNError, match="positions in its own graph"):
            evaluate(trained_run, store=other_graph)


def test_rejects_a_store_with_other_edge_directions(tmp_path):
    columns = {"id": range(40), "size": np.arange(40) % 7 / 2, "label": np.arange(40) % 3}
    train(create_store(tmp_path / "directed", columns, directed=True), tmp_path / "run", **TINY_MODEL)
    with pytest.raises(PathGCNError, match="Preprocess it with --directed"):
        predict(tmp_path / "run", tmp_path / "out.csv", store=create_store(tmp_path / "symmetric", columns))
