"""The settings, the first validation, the ranks and the recovery of a run that starts from another."""

import shutil

import pytest
import torch
from growing_graph import FROZEN, OPTIONS, draw_columns, draw_roles, read_record, write_graph
from support import assert_same_weights, flip_bit, read_files, run_cli, start_training

from pathgcn.pipeline import PathGCNError
from pathgcn.trainer import evaluate, load_model, train
from pathgcn.trainer.commands.report import write_report
from pathgcn.trainer.run import Run


def test_inherits_settings_and_records_its_origin(old_run, grown_store, tmp_path):
    files = read_files(old_run)
    result = train(grown_store, tmp_path, init_from=old_run, epochs=4, dropout=0.1, layers=2, threads=1)
    settings = read_record(tmp_path).settings
    assert (settings.epochs, settings.dropout) == (4, 0.1)
    assert (settings.channels, settings.lr, settings.eval_every, settings.batch_shards) == (16, 0.03, 2, 2)
    assert result["initial_valid"] == evaluate(old_run, store=grown_store)["valid"]
    assert result["init_from"] == str(old_run)
    assert read_record(tmp_path).origin.identity == read_record(old_run).identity
    assert read_files(old_run) == files


def test_keeps_the_initial_model_if_training_makes_it_worse(old_run, grown_store, tmp_path):
    result = train(grown_store, tmp_path / "new", init_from=old_run, lr=50.0, weight_decay=100.0, patience=4, threads=1)
    assert (result["best_epoch"], result["epochs"], result["valid"]) == (0, 4, result["initial_valid"])
    torch.testing.assert_close(load_model(tmp_path / "new").state_dict(), load_model(old_run).state_dict())
    write_report(str(tmp_path / "new"), str(tmp_path / "report.html"))
    assert "the best being 0" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 8}, "--channels was 16 and is now 8"),
        ({"preset": "cora"}, "--block was residual and is now initial"),
        ({"degree_power": 0.5}, "--degree-power was 0.0 and is now 0.5"),
        ({"init_from": "absent"}, "Cannot use --init-from .* There is no run at"),
        ({"init_from": None, "overlap": "ids"}, "Add --init-from"),
    ],
)
def test_rejects_invalid_options(old_run, grown_store, tmp_path, options, message):
    with pytest.raises(PathGCNError, match=message):
        train(grown_store, tmp_path / "new", **{"init_from": old_run} | options)
    assert not (tmp_path / "new").exists()


def test_rejects_output_in_the_old_run(old_run, grown_store, tmp_path):
    (tmp_path / "link").symlink_to(old_run)
    for out in (old_run, old_run / "next", tmp_path / "link"):
        with pytest.raises(PathGCNError, match="must be separate directories"):
            train(grown_store, out, init_from=old_run)


def test_rejects_another_origin_on_resume(old_run, grown_store, tmp_path):
    train(grown_store, tmp_path / "fresh", **OPTIONS)
    with pytest.raises(PathGCNError, match="was started without --init-from"):
        train(grown_store, tmp_path / "fresh", init_from=old_run, **OPTIONS)
    result = train(grown_store, tmp_path / "new", init_from=old_run, **FROZEN)
    with pytest.raises(PathGCNError, match=f"was started with --init-from {old_run}"):
        train(grown_store, tmp_path / "new", init_from=tmp_path / "fresh", **FROZEN)
    for location in (shutil.copytree(old_run, tmp_path / "moved"), None):
        assert train(grown_store, tmp_path / "new", init_from=location, **FROZEN) == result


def test_killed_run_resumes_bit_for_bit_without_the_old_run(old_run, grown_store, tmp_path):
    options = {"init_from": shutil.copytree(old_run, tmp_path / "old"), "epochs": 80, "patience": 0, "threads": 1}
    expected = train(grown_store, tmp_path / "reference", **options)
    process = start_training(grown_store, tmp_path / "new", options)
    process.kill()
    process.communicate()
    assert read_record(tmp_path / "new").result is None
    shutil.copytree(tmp_path / "new", tmp_path / "no-checkpoint", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.rmtree(tmp_path / "old")
    for name in ("new", "no-checkpoint"):
        assert train(grown_store, tmp_path / name, **options) | {"seconds": None} == expected | {"seconds": None}


def test_cross_validation_resumes_without_the_old_run(old_run, tmp_path):
    def raise_error(metrics):
        raise LookupError

    store = write_graph(tmp_path / "store", draw_columns(), folds=3)
    options = FROZEN | {"init_from": shutil.copytree(old_run, tmp_path / "old"), "split": "fold-*"}
    with pytest.raises(LookupError):
        train(store, tmp_path / "new", callback=raise_error, **options)
    shutil.rmtree(tmp_path / "old")
    results = train(store, tmp_path / "new", **options)["runs"]
    assert len(results) == 3 and all(result["excluded_rows"] for result in results.values())


def test_origin_files_are_verified_restored_and_replaced(old_run, grown_store, tmp_path):
    run = tmp_path / "new"
    result = train(grown_store, run, init_from=old_run, **FROZEN)
    [state_file] = run.glob("origin-*/initial-*.pt")
    flip_bit(state_file)
    assert state_file.name in Run(run).verify_checksums()[0]
    with pytest.raises(PathGCNError, match="To restore it"):
        train(grown_store, run, **FROZEN)
    assert train(grown_store, run, init_from=old_run, **FROZEN) == result and Run(run).verify_checksums() == []

    # What a job leaves if it is killed before it writes its record.
    stale_directory = shutil.copytree(state_file.parent, tmp_path / "restarted" / state_file.parent.name)
    train(grown_store, tmp_path / "restarted", init_from=old_run, seed=1, **FROZEN)
    assert not stale_directory.exists()


@pytest.mark.parametrize("parallel", ["data", "graph"])
def test_two_ranks_match_one_and_call_back_in_the_callers_process(old_run, tmp_path, parallel):
    store = write_graph(tmp_path / "store", draw_columns() | {"split": draw_roles(1)})
    options = {"init_from": old_run, "epochs": 2, "parallel": parallel, "threads": 1}
    options |= {"batch_shards": 1, "step_batches": 2} if parallel == "data" else {}
    one = train(store, tmp_path / "1", **options)
    epochs = []
    two = train(store, tmp_path / "2", workers=2, callback=lambda metrics: epochs.append(metrics["epoch"]), **options)
    assert epochs == [1, 2]
    assert_same_weights(tmp_path / "1", tmp_path / "2")
    assert two["initial_valid"] == one["initial_valid"] and two["class_scores"] == one["class_scores"]


def test_submit_requires_the_old_run_on_shared_storage():
    argv = ["submit", "k8s", "--image", "pathgcn", "--dry-run", "--volume-claim", "data", "--"]
    argv += ["train", "store", "--out", "new", "--init-from"]
    assert "--init-from" in run_cli(*argv, "old")
    assert "/home/old would be on a pod's own disk" in run_cli(*argv, "/home/old", fails=True)
