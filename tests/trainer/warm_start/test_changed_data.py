"""What --init-from does with new, missing and reordered categories, words, columns and classes."""

import numpy as np
import pandas as pd
import pytest
import torch
from growing_graph import (
    FROZEN,
    NODE_COUNT,
    OLD_NODE_COUNT,
    OPTIONS,
    draw_columns,
    read_record,
    train_old_run,
    write_graph,
)
from table_stores import write_store

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.trainer import load_model, predict, train

IS_NEW = np.arange(NODE_COUNT) >= OLD_NODE_COUNT


def read_predictions(run, store, path):
    predict(run, path, store=store, threads=1)
    return pd.read_parquet(path).set_index("id").sort_index()


def assert_same_outputs(old_run, new_run, store, directory):
    expected, actual = (read_predictions(run, store, directory / "out.parquet") for run in (old_run, new_run))
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-5)


@pytest.mark.parametrize("inductive", [False, True])
def test_known_categories_and_words_keep_their_weights(tmp_path, inductive):
    rng, columns = np.random.default_rng(0), draw_columns()
    words = [f"word{index}" for index in range(12)]
    columns["note"] = np.array([" ".join(rng.choice(words[6 * new : 6 * new + 6], 3)) for new in IS_NEW])
    options = {"text": "note", "inductive": inductive}
    old_run = train_old_run(tmp_path, columns, **options)
    columns["colour"] = np.where(IS_NEW, "blue", np.where(columns["colour"] == "green", "red", "blue"))
    store = write_graph(tmp_path / "store", dict(reversed(columns.items())), **options)
    train(store, tmp_path / "new", init_from=old_run, **FROZEN)

    old, new = read_record(old_run).encoding, read_record(tmp_path / "new").encoding
    assert [column.categories for column in new.columns if column.name == "colour"] == [["green", "red", "blue"]]
    assert new.input_width >= old.input_width + 1 + 6
    assert (new.dense_scaling, new.quantile_scales) == (old.dense_scaling, old.quantile_scales)
    assert (load_model(tmp_path / "new").opening == 0).all(1).sum() == new.input_width - old.input_width
    assert_same_outputs(old_run, tmp_path / "new", tmp_path / "old-store", tmp_path)


def test_new_category_of_an_edge_column_keeps_the_other_dense_inputs(tmp_path):
    rng, nodes = np.random.default_rng(0), pd.DataFrame(draw_columns())
    edges = pd.DataFrame(rng.integers(NODE_COUNT, size=(600, 2)), columns=["source", "target"])
    edges = edges.assign(kind=rng.choice(["call", "mail", "wire"], 600), amount=rng.lognormal(0, 2, 600))
    write_store(tmp_path / "old-store", edges[edges["kind"] != "call"], nodes)
    write_store(tmp_path / "store", edges, nodes)
    train(tmp_path / "old-store", tmp_path / "old", **OPTIONS)
    train(tmp_path / "store", tmp_path / "new", init_from=tmp_path / "old", overlap="ids", **FROZEN)
    old, new = (read_record(tmp_path / name).encoding for name in ("old", "new"))
    assert len(new.dense_scaling.mean) > len(old.dense_scaling.mean)
    assert_same_outputs(tmp_path / "old", tmp_path / "new", tmp_path / "old-store", tmp_path)


def test_new_class_is_neutral_and_is_learned_from_a_new_category(old_run, tmp_path):
    columns = draw_columns()
    columns["colour"] = np.where(IS_NEW, "blue", columns["colour"])
    columns["label"] = np.where(IS_NEW, "extra", columns["label"])
    store = write_graph(tmp_path / "store", columns)
    train(store, tmp_path / "frozen", init_from=old_run, **FROZEN)
    assert read_record(tmp_path / "frozen").encoding.classes == ["extra", "high", "low"]
    old_store = read_record(old_run).store
    expected, actual = (
        read_predictions(run, old_store, tmp_path / "out.parquet") for run in (old_run, tmp_path / "frozen")
    )
    assert actual["prediction"].equals(expected["prediction"])

    result = train(store, tmp_path / "new", init_from=old_run, epochs=30, threads=1)
    assert result["valid"] > result["initial_valid"]
    predictions = read_predictions(tmp_path / "new", store, tmp_path / "out.parquet")["prediction"]
    assert (predictions[IS_NEW] == "extra").mean() > 0.8


def test_missing_class_is_dropped_and_new_column_is_ignored(old_run, tmp_path, caplog):
    columns = draw_columns()
    columns |= {"label": np.where(columns["label"] == "high", "top", "low"), "z": columns["x"] ** 2}
    train(write_graph(tmp_path / "store", columns), tmp_path / "new", init_from=old_run, **FROZEN)
    assert "'high', so they are dropped" in caplog.text and "new columns 'z'" in caplog.text
    old, new = load_model(old_run), load_model(tmp_path / "new")
    assert torch.equal(new.closing.weight[0], old.closing.weight[1]) and torch.equal(new.opening, old.opening)


def test_regression_keeps_scales_by_name_and_widens_the_range(tmp_path):
    columns = draw_columns()
    del columns["label"]
    columns |= {"cost": np.where(IS_NEW, -5, np.abs(columns["x"])), "size": 100 * columns["x"] + columns["y"]}
    old_run = train_old_run(tmp_path, columns, label="cost,size")
    store = write_graph(tmp_path / "store", columns | {"age": 1000 + np.sin(columns["y"])}, label="age,size,cost")
    train(store, tmp_path / "new", init_from=old_run, overlap="ids", **FROZEN)
    old, new = read_record(old_run).encoding, read_record(tmp_path / "new").encoding
    indices = [new.classes.index(name) for name in old.classes]
    assert [new.target_scaling.std[index] for index in indices] == old.target_scaling.std
    assert old.target_scaling.transforms[0].minimum >= 0 and new.target_scaling.transforms[indices[0]].minimum is None
    expected, actual = (read_predictions(run, store, tmp_path / "out.parquet") for run in (old_run, tmp_path / "new"))
    np.testing.assert_allclose(actual["prediction_size"], expected["prediction_size"], rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(actual["prediction_age"], 1000, atol=0.5)


def test_new_label_starts_at_its_training_share(tmp_path):
    columns = draw_columns()
    del columns["label"]
    columns |= {name: (columns["x"] > limit).astype(int) for name, limit in (("a", 0), ("b", 0.5))}
    old_run = train_old_run(tmp_path, columns, label="a,b")
    columns["c"] = (columns["y"] > 5).astype(int)
    store = write_graph(tmp_path / "store", columns, label="c,b,a")
    train(store, tmp_path / "new", init_from=old_run, **FROZEN)
    expected, actual = (read_predictions(run, store, tmp_path / "out.parquet") for run in (old_run, tmp_path / "new"))
    np.testing.assert_allclose(actual["probability_a"], expected["probability_a"], atol=1e-5)
    np.testing.assert_allclose(actual["probability_c"], columns["c"][columns["split"] == "train"].mean(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ignore": "shape"}, "it lacks 'shape'"), ({"label": "y", "ignore": "label"}, "has regression labels of nodes")],
)
def test_rejects_missing_column_and_other_task(old_run, tmp_path, options, message):
    store = write_graph(tmp_path / "store", draw_columns(), **options)
    with pytest.raises(PathGCNError, match=f"Cannot use --init-from .*{message}"):
        train(store, tmp_path / "new", init_from=old_run)
    assert not (tmp_path / "new").exists()


def test_position_features_need_the_same_graph(tmp_path):
    columns = {name: draw_columns()[name] for name in ("id", "label", "split")}
    old_run = train_old_run(tmp_path, columns)
    assert train(tmp_path / "old-store", tmp_path / "same", init_from=old_run, **FROZEN)["best_epoch"] == 0
    with pytest.raises(PathGCNError, match=r"Cannot use --init-from .*positions in its own graph"):
        train(write_graph(tmp_path / "store", columns), tmp_path / "new", init_from=old_run)


def test_graph_task_starts_from_the_same_fold(old_run, tmp_path):
    from torch_geometric.data import Data

    torch.manual_seed(0)
    graphs = [Data(torch.randn(4, 3), torch.randint(4, (2, 6)), y=torch.tensor([index % 2])) for index in range(60)]
    preprocess(graphs, tmp_path / "store", folds=3, walk_sets=1)
    old = train(tmp_path / "store", tmp_path / "old", split="fold-*", **OPTIONS | {"epochs": 2})
    new = train(tmp_path / "store", tmp_path / "new", split="fold-*", init_from=tmp_path / "old", **FROZEN)
    for split, result in new["runs"].items():
        assert (result["init_from"], result["excluded_rows"]) == (str(tmp_path / "old" / split), 0)
        assert result["initial_valid"] == old["runs"][split]["valid"]
    with pytest.raises(PathGCNError, match=r"labels of nodes, but .* labels of graphs"):
        train(tmp_path / "store", tmp_path / "other", init_from=old_run)
