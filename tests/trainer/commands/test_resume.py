"""Continuing a run: after a kill, with more epochs, and with changed settings."""

import faults
import pytest
from support import (
    LONG_RUN,
    SMALL,
    TINY_MODEL,
    count_checkpoint_steps,
    read_files,
    run_cli,
    start_training,
)

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.common.locks import acquire_lock
from pathgcn.pipeline.common.storage import Directory
from pathgcn.trainer import train
from pathgcn.trainer.config import load_presets
from pathgcn.trainer.run import Run


@pytest.mark.parametrize("workers", [1, 2])
def test_preprocess_completes_after_sigkill_at_random_time(tmp_path, workers):
    """`kill_preprocess` itself compares the store with that of an uninterrupted job."""
    faults.kill_preprocess(tmp_path, workers, kills=1, seed=workers)
    [manifest] = tmp_path.rglob("manifest.json")
    assert Store.open(manifest.parent).verify_checksums() == []
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("workers", [1, 2])
def test_train_completes_after_sigkill_at_random_time(tmp_path, workers):
    """`kill_train` itself compares the weights and the metrics with those of an uninterrupted job."""
    faults.kill_train(tmp_path, workers, kills=1, seed=workers)
    [record] = tmp_path.rglob("run.json")
    run = Run(record.parent)
    assert run.read_record().result and run.verify_checksums() == []
    assert not list(tmp_path.rglob("*.partial"))


def test_killed_run_resumes_from_checkpoint_bit_for_bit(store, reference_run, tmp_path):
    process = start_training(store, tmp_path, LONG_RUN)
    process.kill()
    process.communicate()
    assert Run(tmp_path).read_record().result is None
    assert 0 < count_checkpoint_steps(tmp_path) < 300
    history = Run(tmp_path).load_latest_checkpoint().progress.history
    assert train(store, tmp_path, **LONG_RUN)["digest"] == Run(reference_run).read_record().result["digest"]
    assert faults.read_metrics(tmp_path) == faults.read_metrics(reference_run)
    # The timestamps show that these epochs were not trained again.
    assert Run(tmp_path).load_latest_checkpoint().progress.history[: len(history)] == history


def test_rejects_nonempty_output_directory(store, run, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    for command in (
        lambda: preprocess(SMALL, tmp_path, overwrite=True),
        lambda: train(store, tmp_path),
        lambda: train(store, store),
        lambda: preprocess(SMALL, run),
    ):
        with pytest.raises(PathGCNError, match="--out"):
            command()
    assert read_files(tmp_path) == {"notes.txt": b"user data"}


def test_rejects_locked_output_directory(store, run):
    files = read_files(store), read_files(run)
    for directory, argv in ((store, ["preprocess", SMALL]), (run, ["train", store])):
        with acquire_lock(Directory(directory)):
            assert "another job" in run_cli(*argv, "--out", directory, fails=True).lower()
    assert (read_files(store), read_files(run)) == files


def test_continues_with_more_epochs_and_rejects_other_changes(store, run, tmp_path):
    train(store, tmp_path, **TINY_MODEL)
    files = read_files(tmp_path)
    for options, message in (({"lr": 0.5}, r"--lr .*0\.005.*0\.5"), ({"epochs": 2}, "--epochs .*4.*2")):
        with pytest.raises(PathGCNError, match=message):
            train(store, tmp_path, **TINY_MODEL | options)
    assert read_files(tmp_path) == files
    assert train(store, tmp_path, **TINY_MODEL | {"epochs": 12})["digest"] == Run(run).read_record().result["digest"]


def test_run_keeps_its_settings_when_preset_changes(store, tmp_path, monkeypatch):
    options = TINY_MODEL | {"preset": "cora"}
    expected = train(store, tmp_path / "reference", **options)["digest"]
    train(store, tmp_path / "run", **options | {"epochs": 2})
    monkeypatch.setitem(load_presets(), "cora", {"lr": 0.2})
    assert train(store, tmp_path / "run", **options)["digest"] == expected
    assert train(store, tmp_path / "new", **options)["digest"] != expected
