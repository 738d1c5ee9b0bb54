import hashlib
import json
import shutil
import struct

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from serving_tables import assert_same_predictions, create_tables, write_tables
from support import ROOT, TINY_MODEL, flip_bit, read_store_graph, run_cli

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.pipeline.common.errors import CorruptDataError
from pathgcn.trainer import Predictor, evaluate, export, load_model, predict, train
from pathgcn.trainer.run import Run

FIXTURE = ROOT / "tests/fixtures/export-1"  # Never regenerate it: it represents the files that users have.


@pytest.fixture
def file(tmp_path):
    return shutil.copy(FIXTURE / "model.pathgcn", tmp_path / "model.pathgcn")


def test_format_1_file_gives_its_stored_predictions():
    table = Predictor.load(FIXTURE / "model.pathgcn").predict(
        *map(pd.read_csv, (FIXTURE / "edges.csv", FIXTURE / "nodes.csv"))
    )
    assert_same_predictions(table, pq.read_table(FIXTURE / "predictions.parquet"))
    assert table.to_pandas().query("prediction == 'fraud'")["probability_fraud"].min() < 0.5  # The threshold decided.


def test_info_describes_an_export():
    summary = run_cli("info", FIXTURE / "model.pathgcn", "--verify", "--json")
    assert (summary["task"], summary["classes"], summary["weighted"]) == ("node multiclass", ["fine", "fraud"], True)
    assert summary["thresholds"]["fraud"] == summary["threshold"] and "income" in summary["columns"]
    assert "exported model, version 1" in run_cli("info", FIXTURE / "model.pathgcn")


def rewrite_with_checksum(path, edit):
    data = edit(path.read_bytes()[:-32])
    path.write_bytes(data + hashlib.sha256(data).digest())


def set_version(data):
    return data[:16] + struct.pack("<I", 2) + data[20:]


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (flip_bit, CorruptDataError, "fails its checksum"),
        (lambda path: path.write_bytes(set_version(path.read_bytes())), CorruptDataError, "fails its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), CorruptDataError, r"truncated: it has [\d,]+ of"),
        (lambda path: path.write_bytes(b""), CorruptDataError, "truncated: it has only 0 bytes"),
        (lambda path: rewrite_with_checksum(path, lambda data: data[:-4]), CorruptDataError, "is corrupt"),
        (lambda path: rewrite_with_checksum(path, set_version), PathGCNError, "format version 2, newer"),
        (lambda path: torch.save({"weights": torch.ones(3)}, path), PathGCNError, "is not an exported model"),
        (lambda path: path.unlink(), PathGCNError, "There is no run"),
    ],
)
def test_corrupt_and_foreign_files_are_rejected(corrupt, error, message, file):
    corrupt(file)
    with pytest.raises(error, match=message):
        Predictor.load(file)


def test_export_replaces_only_an_export(run, file, tmp_path):
    (other := tmp_path / "notes.txt").write_text("notes")
    for out, message in ((other, "is not an exported model"), (tmp_path, "is a directory")):
        with pytest.raises(PathGCNError, match=message):
            export(run, out)
    assert other.read_text() == "notes"
    assert export(run, file) == {"out": str(file), "bytes": file.stat().st_size}
    torch.testing.assert_close(load_model(file).state_dict(), load_model(run).state_dict(), rtol=0, atol=0)
    assert str(run.parent.parent).encode() not in file.read_bytes()


def test_export_is_written_to_and_read_from_a_url(run, tmp_path):
    url = f"memory://{tmp_path.name}/model.pathgcn"
    export(run, url)
    assert torch.equal(Predictor.load(url).model.s, load_model(run).s)


def test_export_predicts_and_evaluates_on_a_store(run, store, tmp_path):
    export(run, file := tmp_path / "model.pathgcn")
    predict(run, tmp_path / "expected.parquet")
    predict(file, tmp_path / "actual.parquet", store=store)
    assert pq.read_table(tmp_path / "actual.parquet") == pq.read_table(tmp_path / "expected.parquet")
    assert evaluate(file, store=store) == evaluate(run)
    preprocess("synthetic:nodes=200,features=12,classes=3", other := tmp_path / "other", walk_sets=1)
    with pytest.raises(PathGCNError, match="does not list the rows that it trained on"):
        evaluate(file, store=other)
    assert evaluate(file, store=other, overlap="none") == evaluate(run, store=other, overlap="none")


def test_run_of_format_1_exports_with_its_store(store, tmp_path):
    directory, file = ROOT / "tests/fixtures/format-1", tmp_path / "model.pathgcn"
    with pytest.raises(PathGCNError, match="--store STORE"):
        export(directory / "run", file)
    with pytest.raises(PathGCNError, match="does not have the graph and the features"):
        export(directory / "run", file, store=store)
    export(directory / "run", file, store=directory / "store")
    predict(directory / "run", tmp_path / "expected.parquet", store=directory / "store")
    graph = dict(sorted(read_store_graph(directory / "store").items()))
    edge_index = np.array([(source, target) for target, values in graph.items() for source in values[2]]).T
    actual = Predictor.load(file).predict(edge_index, features=np.array([values[0] for values in graph.values()]))
    assert_same_predictions(actual, pq.read_table(tmp_path / "expected.parquet"))


def test_unfinished_run_gets_the_thresholds_of_predict(tmp_path):
    edges, nodes = create_tables()
    files = write_tables(tmp_path, edges, nodes.assign(label=(nodes.index % 13 == 0).astype(int)))
    preprocess(files["source"], tmp_path / "store", nodes=files["nodes"], walk_sets=1)
    threshold = train(tmp_path / "store", run := tmp_path / "run", **TINY_MODEL)["threshold"]
    record = json.loads((run / "run.json").read_text())
    Run(run).directory.write_record("run.json", {key: record[key] for key in record.keys() - {"result", "checksum"}})
    predict(run, tmp_path / "expected.parquet")
    assert_same_predictions(Predictor.load(run).predict(edges, nodes), pq.read_table(tmp_path / "expected.parquet"))
    shutil.move(tmp_path / "store", tmp_path / "moved")
    with pytest.raises(PathGCNError, match="is unfinished"):
        export(run, tmp_path / "model.pathgcn")
    export(run, tmp_path / "model.pathgcn", store=tmp_path / "moved")
    summary = run_cli("info", tmp_path / "model.pathgcn", "--json")
    assert not summary["finished"] and summary["thresholds"]["1"] == pytest.approx(threshold)
