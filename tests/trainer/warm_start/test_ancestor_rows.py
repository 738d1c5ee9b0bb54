"""No score of a run that started from another counts a row that an ancestor trained on."""

import shutil

import numpy as np
import pytest
from growing_graph import FROZEN, NODE_COUNT, OLD_NODE_COUNT, draw_columns, draw_roles, read_record, write_graph
from support import ROOT

from pathgcn.pipeline import PathGCNError
from pathgcn.trainer import evaluate, train
from pathgcn.trainer.run import Run

IS_OLD_TRAINING_ROW = (draw_roles(0) == "train") & (np.arange(NODE_COUNT) < OLD_NODE_COUNT)


def write_split(directory, seed):
    return write_graph(directory / f"store-{seed}", draw_columns() | {"split": draw_roles(seed)})


def assert_scored_rows(result, roles, is_trained):
    assert result["excluded_rows"] == np.count_nonzero(is_trained & (roles != "train")) > 0
    for role in ("valid", "test"):
        row_count = sum(row["rows"] for row in result["class_scores"][role])
        assert row_count == np.count_nonzero(~is_trained & (roles == role))


def test_scores_leave_out_the_rows_of_every_deleted_ancestor(old_run, tmp_path):
    parent, child, grandchild = shutil.copytree(old_run, tmp_path / "parent"), tmp_path / "child", tmp_path / "last"
    stores = {seed: write_split(tmp_path, seed) for seed in (1, 2, 3)}
    result = train(stores[1], child, init_from=parent, **FROZEN)
    shutil.rmtree(parent)
    assert_scored_rows(result, draw_roles(1), IS_OLD_TRAINING_ROW)
    assert result["initial_valid"] == result["valid"] == evaluate(old_run, store=stores[1])["valid"]

    is_trained = IS_OLD_TRAINING_ROW | (draw_roles(1) == "train")
    result = train(stores[2], grandchild, init_from=child, **FROZEN)
    shutil.rmtree(child)
    assert_scored_rows(result, draw_roles(2), is_trained)
    assert evaluate(grandchild)["scores"] == result["scores"]
    assert_scored_rows(evaluate(grandchild, store=stores[3]), draw_roles(3), is_trained | (draw_roles(2) == "train"))


def test_ancestor_is_not_copied_if_the_run_trains_on_all_its_rows(old_run, grown_store, tmp_path):
    assert train(grown_store, tmp_path, init_from=old_run, **FROZEN)["excluded_rows"] == 0
    assert read_record(tmp_path).origin.ancestors == []


def test_another_graph_with_the_same_ids_loses_no_rows(old_run, tmp_path):
    store = write_graph(tmp_path / "store", draw_columns(5) | {"split": draw_roles(1)}, seed=5)
    assert train(store, tmp_path / "new", init_from=old_run, **FROZEN)["excluded_rows"] == 0
    result = evaluate(tmp_path / "new", store=write_split(tmp_path, 2))
    assert_scored_rows(result, draw_roles(2), IS_OLD_TRAINING_ROW)
    result = train(store, tmp_path / "by-id", init_from=old_run, overlap="ids", **FROZEN)
    assert_scored_rows(result, draw_roles(1), IS_OLD_TRAINING_ROW)


def test_rejects_split_without_unseen_validation_rows(old_run, tmp_path):
    store = write_graph(tmp_path / "store", draw_columns() | {"split": np.where(IS_OLD_TRAINING_ROW, "valid", "train")})
    with pytest.raises(PathGCNError, match="trained on all the validation rows"):
        train(store, tmp_path / "new", init_from=old_run)


def test_test_score_is_undefined_without_unseen_test_rows(old_run, tmp_path):
    roles = np.where(IS_OLD_TRAINING_ROW, "test", np.where(draw_roles(0) == "valid", "valid", "train"))
    store = write_graph(tmp_path / "store", draw_columns() | {"split": roles})
    result = train(store, tmp_path / "new", init_from=old_run, **FROZEN)
    assert result["test"] is None and result["valid"] is not None


def test_starts_from_format_1_run(tmp_path):
    directory = ROOT / "tests/fixtures/format-1"
    result = train(directory / "store", tmp_path, init_from=directory / "run", threads=1)
    assert result["valid"] >= result["initial_valid"] == read_record(directory / "run").result["valid"]
    assert Run(tmp_path).verify_checksums() == []


def test_unknown_training_rows_are_an_error_unless_overlap_is_none(old_run, grown_store, tmp_path):
    store = shutil.copytree(read_record(old_run).store, tmp_path / "store")
    train(store, tmp_path / "old", layers=1, channels=4, epochs=1, threads=1)
    for path in (store, tmp_path / "old/training-rows"):
        shutil.rmtree(path)
    with pytest.raises(PathGCNError, match="trained on are unknown"):
        train(grown_store, tmp_path / "new", init_from=tmp_path / "old")
    train(grown_store, tmp_path / "new", init_from=tmp_path / "old", overlap="none", **FROZEN)
    assert Run(tmp_path / "new").verify_checksums() == []
    resplit = write_graph(tmp_path / "resplit", draw_columns() | {"split": draw_roles(1)}, OLD_NODE_COUNT - 10)
    with pytest.raises(PathGCNError, match="trained on are unknown"):
        evaluate(tmp_path / "new", store=resplit)
