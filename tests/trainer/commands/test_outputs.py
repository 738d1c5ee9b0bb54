"""A command replaces only pathgcn's own output, and changes nothing when it refuses."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SMALL, TINY_MODEL, read_files

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.pipeline.common.locks import acquire_lock
from pathgcn.pipeline.common.storage import Directory
from pathgcn.trainer import predict, train, tune
from pathgcn.trainer.commands.outputs import OutputFile
from pathgcn.trainer.commands.report import write_report

PARTIAL_NAME = f".{'0' * 32}.partial"


def assert_refuses_without_changes(directory, command, match="Choose another --out"):
    files = read_files(directory)
    with pytest.raises(PathGCNError, match=match):
        command()
    assert read_files(directory) == files


@pytest.mark.parametrize("file_rows", [500, 5000])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("nodes.csv", b"id,age,label\n0,77,a\n"),
        ("baseline.csv", b'"id","prediction"\n0,0.5\n'),
        ("pandas.csv", b"id,prediction,probability_a\n0,a,0.5\n"),
        ("text.parquet", b"not Parquet"),
        ("table.parquet/part-00000.parquet", b"from Spark"),
    ],
)
def test_predict_keeps_users_file(run, tmp_path, name, content, file_rows):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    out = tmp_path / name.split("/")[0]
    assert_refuses_without_changes(tmp_path, lambda: predict(run, out, file_rows=file_rows))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predict_replaces_own_file_or_directory(run, tmp_path, suffix):
    out = tmp_path / f"out[1].{suffix}"
    out.touch()
    predict(run, out)
    expected = out.read_bytes()
    predict(run, out, embeddings=True)
    assert len(out.read_bytes()) > len(expected)
    assert predict(run, out, file_rows=500)["files"] == len(list(out.glob("part-*"))) == 5
    (out / "notes.txt").write_text("mine")
    assert_refuses_without_changes(tmp_path, lambda: predict(run, out))
    (out / "notes.txt").unlink()
    predict(run, out)
    assert out.read_bytes() == expected


def test_predict_keeps_output_that_user_extended(run, tmp_path):
    csv, parquet = tmp_path / "out.csv", tmp_path / "out.parquet"
    for out in (csv, parquet):
        predict(run, out)
    csv.write_bytes(csv.read_bytes() + b"1500,0,1,0,0\n")
    table = pq.read_table(parquet)
    pq.write_table(table.append_column("checked", pa.array([True] * len(table))), parquet)
    for out in (csv, parquet):
        assert_refuses_without_changes(tmp_path, lambda out=out: predict(run, out))


def test_predict_replaces_unmarked_output_of_first_release(run, tmp_path):
    csv, parquet = tmp_path / "out.csv", tmp_path / "out.parquet"
    for out in (csv, parquet):
        predict(run, out, embeddings=True)
    (tmp_path / ".out.csv.pathgcn").unlink()
    pq.write_table(pq.read_table(parquet).replace_schema_metadata(), parquet)
    for out in (csv, parquet):
        predict(run, out)
        assert b"embedding" not in out.read_bytes()


def test_csv_with_two_columns_is_recognised_by_checksum(tmp_path):
    output = OutputFile(str(tmp_path / "out.csv"))
    for value in (b"1", b"2"):
        output.write(b'"id","prediction"\n0,' + value)
    assert (tmp_path / "out.csv").read_bytes().endswith(b"0,2")


def test_predict_deletes_partial_files_only_under_lock(run, tmp_path, monkeypatch):
    monkeypatch.setattr("pathgcn.pipeline.common.locks._FILE_LOCK_TIMEOUT_SECONDS", 0)
    out = tmp_path / "out.parquet"
    with acquire_lock(Directory(out)):
        (out / PARTIAL_NAME).write_bytes(b"in progress")
        for file_rows in (500, 5000):
            assert_refuses_without_changes(out, lambda rows=file_rows: predict(run, out, file_rows=rows), "Another job")
        Directory(tmp_path).remove_partial_files()
        assert (out / PARTIAL_NAME).exists()
    predict(run, out, file_rows=500)
    assert not (out / PARTIAL_NAME).exists()


def test_report_replaces_only_a_report(run, tmp_path):
    out = tmp_path / "index.html"
    out.write_text("<!doctype html><title>Mine</title>")
    assert_refuses_without_changes(tmp_path, lambda: write_report(str(run), str(out)))
    out.unlink()
    write_report(str(run), str(out))
    out.write_bytes(out.read_bytes()[:2000])
    write_report(str(run), str(out))
    assert out.read_text().endswith("</html>")


@pytest.mark.parametrize(
    ("name", "command", "options"),
    [("run.json", train, {}), ("splits.json", train, {"split": "r*"}), ("study.json", tune, {})],
)
def test_keeps_users_file_named_like_a_record(store, tmp_path, name, command, options):
    (tmp_path / name).write_text('{"version": 1, "owner": "me"}')
    assert_refuses_without_changes(tmp_path, lambda: command(store, tmp_path, epochs=1, **options))


def test_refused_rerun_keeps_cross_validation(tmp_path):
    store, out = tmp_path / "store", tmp_path / "run"
    preprocess(SMALL.replace("1500", "100"), store, folds=2, walk_sets=1)
    options = TINY_MODEL | {"split": "fold-*"}
    with pytest.raises(PathGCNError, match="--metric"):
        train(store, out, **options, metric="mae")
    assert not out.exists()
    result = train(store, out, **options)
    for changes, match in (({"lr": 0.5}, "other settings"), ({"split": "fold-[0]"}, "finished cross-validation")):
        assert_refuses_without_changes(out, lambda changes=changes: train(store, out, **options | changes), match)
    assert train(store, out, **options) == result

    shutil.rmtree(out / "fold-0")  # The first run would accept any settings.
    assert_refuses_without_changes(out, lambda: train(store, out, **options, lr=0.5), "other settings")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predict_replaces_only_own_output_at_url(run, tmp_path, suffix):
    directory = Directory(f"memory://{tmp_path}")
    for _ in range(2):
        assert predict(run, directory.get_path(f"out.{suffix}"))["rows"] == 1500
    directory.write(f"out.{suffix}", b"id,age\n")
    with pytest.raises(PathGCNError, match="Choose another --out"):
        predict(run, directory.get_path(f"out.{suffix}"))
    assert directory.read(f"out.{suffix}") == b"id,age\n"
