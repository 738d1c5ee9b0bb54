import csv
import itertools
import subprocess
import sys
from typing import NamedTuple

import pyarrow.parquet as pq
import pytest
from support import SMALL, TINY_MODEL

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.trainer import evaluate, predict, train
from pathgcn.trainer.commands.report import write_report

IDS = ["=1+1", "<b>", "007", "7", "NA", "-5", "a,b", '@"x"', "+cmd", "é"]
CLASSES = ["<script>alert(1)</script>", "=SUM(A1)"]
NODE_ROWS = [(name, 100 + i * i, ["red", "green", "blue"][i % 3], CLASSES[i % 2]) for i, name in enumerate(IDS)]


class TrainedRun(NamedTuple):
    path: object
    predictions: dict


def create_store(directory, header, rows):
    """A path through `IDS`, with this node table."""
    directory.mkdir()
    tables = {"edges": [("source", "target"), *itertools.pairwise(IDS)], "nodes": [header, *rows]}
    for name, lines in tables.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    store = directory.with_suffix(".store")
    preprocess(directory, store, walk_sets=1)
    return store


def predict_by_id(run, path, **options):
    predict(run, path, **options)
    return {row["id"]: row for row in pq.read_table(path).to_pylist()}


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    """A run whose name, ids and labels need escaping."""
    directory = tmp_path_factory.mktemp("text_run")
    run = directory / "<i>run"
    train(create_store(directory / "graph", ["id", "age", "colour", "label"], NODE_ROWS), run, **TINY_MODEL)
    return TrainedRun(run, predict_by_id(run, directory / "out.parquet"))


def test_escapes_user_text_in_csv_and_html(text_run, tmp_path):
    assert set(text_run.predictions) == set(IDS)
    assert all(row[f"probability_{row['prediction']}"] >= 0.5 for row in text_run.predictions.values())
    predict(text_run.path, tmp_path / "out.csv", embeddings=True)
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["id"] for row in rows} == {"'=1+1", "<b>", "007", "7", "NA", "-5", "a,b", '\'@"x"', "'+cmd", "é"}
    assert not any(row["prediction"].startswith("=") for row in rows) and "embedding_15" in rows[0]
    write_report(str(text_run.path), str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "<i>" not in page


def test_other_store_uses_training_encoding(text_run, tmp_path):
    """The same graph plus an isolated node, which has a new category, a new class and an extreme age."""
    run, expected = text_run
    rows = [(label, colour, name, age) for name, age, colour, label in NODE_ROWS]
    rows.append(("!new", "amber", "extra", 1e6))
    labelled = create_store(tmp_path / "labelled", ["label", "Colour", "id", "age"], rows)
    unlabelled = create_store(tmp_path / "unlabelled", ["colour", "id", "age"], [row[1:] for row in rows])
    for store in (labelled, unlabelled):
        actual = predict_by_id(run, tmp_path / "out.parquet", store=store)
        assert all(actual[name] == pytest.approx(expected[name], abs=1e-5) for name in IDS) and "extra" in actual
    correct_count = sum(expected[name]["prediction"] == label for name, *_, label in NODE_ROWS)
    assert evaluate(run, store=labelled, split="all")["test"] == pytest.approx(correct_count / 11)
    with pytest.raises(PathGCNError, match="use `pathgcn predict`"):
        evaluate(run, store=unlabelled)


def test_rejects_store_with_other_features(text_run, run, store, tmp_path):
    preprocess(SMALL.replace("=12", "=13"), tmp_path / "wider", walk_sets=1)
    for trained_run, other_store in ((text_run.path, store), (run, tmp_path / "wider")):
        with pytest.raises(PathGCNError, match="has other features than the model"):
            predict(trained_run, tmp_path / "out.csv", store=other_store)
    assert not (tmp_path / "out.csv").exists()


def test_predict_imports_no_compiler(run, tmp_path):
    """Importing `torch._dynamo` or PyG takes seconds."""
    code = "import sys, pathgcn.trainer as t; t.predict(*sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code, run, tmp_path / "out.csv"], text=True).split()
    assert "torch" in modules and not {"torch._dynamo", "torch_geometric"} & set(modules)
