"""Corrupt files, full disks and format versions of a run."""

import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
from faults import read_metrics
from support import CORRUPTIONS, ROOT, SMALL, TINY_MODEL, flip_bit, format_flags, read_files

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.trainer import evaluate, train
from pathgcn.trainer.run import Run
from pathgcn.trainer.tensor_files import serialize_tensor_file


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_run_file_is_detected_and_restored(store, run, tmp_path, corruption):
    expected = Run(run).read_record().result
    names = list(read_files(run))
    assert len(names) == 10  # The record, the model, two logs, three checkpoints and three files of training rows.
    for index, name in enumerate(names):
        copy = shutil.copytree(run, tmp_path / str(index))
        CORRUPTIONS[corruption](copy / name)
        if name == "run.json" or name.startswith("model-"):
            with pytest.raises(PathGCNError, match=re.escape(name)):
                evaluate(copy)
        else:
            assert evaluate(copy)["scores"] == expected["scores"]

        if name == "run.json":
            with pytest.raises(PathGCNError, match=re.escape(name)):
                Run(copy).verify_checksums()
        elif name.startswith("tensorboard") or (name.startswith("checkpoints") and corruption == "deleted"):
            assert Run(copy).verify_checksums() == []  # Nothing refers to these files.
        else:
            [error] = Run(copy).verify_checksums()
            assert name in error

        restored = train(store, copy, **TINY_MODEL | {"epochs": 12})
        assert (restored["digest"], restored["scores"]) == (expected["digest"], expected["scores"])
        assert read_metrics(copy) == read_metrics(run)
        assert Run(copy).verify_checksums() == []


def test_corrupt_latest_checkpoint_falls_back_with_warning(store, run, tmp_path, caplog):
    corrupt, intact = (shutil.copytree(run, tmp_path / name) for name in ("corrupt", "intact"))
    assert len(Run(run).list_checkpoints()) == 3
    flip_bit(corrupt / Run(run).list_checkpoints()[0])
    options = TINY_MODEL | {"epochs": 14}
    assert train(store, corrupt, **options)["digest"] == train(store, intact, **options)["digest"]
    assert "Falling back to the previous checkpoint" in caplog.text


def test_rejects_newer_format_without_modifying_it(store, run, tmp_path):
    for original, name, command in (
        (store, "manifest.json", lambda copy: preprocess(SMALL, copy, overwrite=True)),
        (run, "run.json", lambda copy: train(store, copy)),
    ):
        copy = shutil.copytree(original, tmp_path / name)
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | {"version": 2}))
        files = read_files(copy)
        with pytest.raises(PathGCNError, match="Upgrade pathgcn"):
            command(copy)
        assert read_files(copy) == files


def test_full_or_read_only_disk_reports_error_and_run_resumes(store, run, tmp_path, sandbox):
    """On a small file system that is mounted in its own namespace."""
    script = """
        mount -t tmpfs -o size=4m tmpfs "$1" && cp -r "$2" "$1/run" && disk=$1 store=$3 && shift 3
        run_train() { pathgcn train "$store" --out "$disk/run" "$@" --epochs 14 --json 2>&1 | tail -1; }
        cat /dev/zero >"$disk/filler" 2>/dev/null; run_train "$@"; rm "$disk/filler"
        mount -o remount,ro "$disk"; pathgcn preprocess synthetic: --out "$disk/store" 2>&1 | tail -1
        mount -o remount,rw "$disk"; run_train "$@"
    """
    disk = tmp_path / "disk"
    disk.mkdir()
    completed = sandbox.run("unshare", "--mount", "sh", "-c", script, "sh", disk, run, store, *format_flags(TINY_MODEL))
    full, read_only, resumed = completed.stdout.splitlines()
    assert re.match(r"Error: .*No space left.*Free .*space", full)
    assert re.match(r"Error: .*Read-only file system", read_only)
    assert json.loads(resumed)["digest"] == train(store, tmp_path / "clean", **TINY_MODEL | {"epochs": 14})["digest"]


@pytest.fixture
def format_1(tmp_path):
    """Never regenerate these files: they represent the stores and runs that users have."""
    return shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy")


def test_format_1_opens_and_resumes(format_1):
    store, run = format_1 / "store", format_1 / "run"
    expected = json.loads((format_1 / "expected.json").read_text())
    identity = Run(run).read_record().identity
    assert Store.open(store).digest == expected["store"]
    assert Store.open(store).verify_checksums() == Run(run).verify_checksums() == []
    assert evaluate(run, store=store)["scores"]["test"] == pytest.approx(expected["test"], abs=1e-4)
    history = read_metrics(run)
    continued = train(store, run, **expected["options"] | {"epochs": 6})
    assert continued["epochs"] == 6 and np.isfinite(continued["scores"]["test"]["loss"])
    assert [row["epoch"] for row in read_metrics(run)] == [1, 2, 3, 4, 5, 6]
    assert read_metrics(run)[:3] == history
    assert Run(run).read_record().identity == identity
    assert continued["test_baseline"] is None and "threshold" not in continued


def test_checkpoint_is_serialized_with_format_1_keys(format_1):
    run = Run(format_1 / "run")
    stored = torch.load(format_1 / "run" / run.list_checkpoints()[0], weights_only=True)
    rewritten = torch.load(io.BytesIO(serialize_tensor_file(run.load_latest_checkpoint())), weights_only=True)
    assert rewritten.keys() == stored.keys()
    assert rewritten["progress"] == stored["progress"]
    assert rewritten["record"].keys() == stored["record"].keys() - {"version"}
    for name in ("given", "settings", "encoding"):
        actual = json.loads(json.dumps(rewritten["record"][name]))
        if name == "encoding":  # A scaling has gained a third element.
            actual |= {key: actual[key][:2] for key in ("dense", "targets")}
        assert stored["record"][name].items() <= actual.items()
