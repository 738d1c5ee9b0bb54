"""Rare classes from a node table to the predictions and the report."""

import html
import shutil

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from graph_tables import create_store
from sklearn import metrics
from support import TINY_MODEL, compute_layerwise_memory, run_cli

from pathgcn.cli.output import print_result
from pathgcn.pipeline import PathGCNError, Store
from pathgcn.trainer import evaluate, predict, train
from pathgcn.trainer.commands.info import describe_location
from pathgcn.trainer.commands.report import write_report
from pathgcn.trainer.experiments.search_space import build_search_space
from pathgcn.trainer.run import Run

FRAUD = "<b>$\\fraud$\x1b"  # It sorts before "ok", and is markup to HTML, Matplotlib and a terminal.
OPTIONS = TINY_MODEL | {"epochs": 15, "lr": 0.02, "batch_shards": 5}
ROW_COUNT = 3000
SPLIT = np.resize(["train", "train", "valid", "test"], ROW_COUNT)
IS_VALID, IS_TEST = SPLIT == "valid", SPLIT == "test"
RISK, AMOUNT, NOISE = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
IS_FRAUD, IS_SPAM = RISK + NOISE > 2.4, AMOUNT - NOISE > 2.4
LABELS = np.where(IS_FRAUD, FRAUD, "ok")


def create_labelled_store(path, labels=LABELS, split=SPLIT, **options):
    columns = {"id": np.arange(ROW_COUNT), "risk": RISK, "amount": AMOUNT, "label": labels, "split": split}
    return create_store(path, columns, file_format="parquet", shard_nodes=600, **options)


def read_predictions(run, out, **options):
    predict(run, out, **options)
    return pq.read_table(out).sort_by("id").to_pandas()


@pytest.fixture(scope="module")
def fraud_store(tmp_path_factory):
    return create_labelled_store(tmp_path_factory.mktemp("fraud") / "store")


@pytest.fixture(scope="module")
def fraud_run(fraud_store):
    train(fraud_store, fraud_store.with_name("run"), **OPTIONS)
    return fraud_store.with_name("run")


def test_train_evaluate_and_predict_share_the_validation_threshold(fraud_run, tmp_path):
    result, table = Run(fraud_run).read_record().result, read_predictions(fraud_run, tmp_path / "out.parquet")
    probabilities, is_flagged = table[f"probability_{FRAUD}"].to_numpy(), (table["prediction"] == FRAUD).to_numpy()
    assert (result["metric"], result["positive_class"]) == ("pr-auc", FRAUD)
    np.testing.assert_array_equal(is_flagged, probabilities >= result["threshold"])

    precision, recall, _ = metrics.precision_recall_curve(IS_FRAUD[IS_VALID], probabilities[IS_VALID])
    best_f1 = (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()
    assert metrics.f1_score(IS_FRAUD[IS_VALID], is_flagged[IS_VALID]) == pytest.approx(best_f1, abs=0.005)
    labels = IS_FRAUD[IS_TEST]
    assert result["test"] == pytest.approx(metrics.average_precision_score(labels, probabilities[IS_TEST]))
    assert result["test_baseline"] == pytest.approx(labels.mean()) and result["test"] > 3 * labels.mean()
    fraud_scores = result["class_scores"]["test"][0]
    for name, score in (("precision", metrics.precision_score), ("recall", metrics.recall_score)):
        assert result[f"test_{name}"] == fraud_scores[name] == pytest.approx(score(labels, is_flagged[IS_TEST]))
    assert result["test_recall"] > metrics.recall_score(labels, probabilities[IS_TEST] > 0.5)

    evaluation = evaluate(fraud_run)
    assert all(evaluation[key] == result[key] for key in result.keys() & evaluation.keys())
    stochastic = evaluate(fraud_run, inference="stochastic")
    assert all(stochastic[key] == result[key] for key in ("threshold", "test_baseline", "baseline_scores"))


def test_test_labels_change_nothing_that_is_fitted(fraud_run, tmp_path):
    """The rare class becomes the majority of the test rows, and is no longer rare overall."""
    store = create_labelled_store(tmp_path / "store", np.where(IS_FRAUD ^ IS_TEST, FRAUD, "ok"))
    result, expected = train(store, tmp_path / "run", **OPTIONS), Run(fraud_run).read_record()
    assert Run(tmp_path / "run").read_record().encoding == expected.encoding
    for key in ("metric", "positive_class", "threshold", "valid", "valid_baseline", "digest"):
        assert result[key] == expected.result[key]
    assert result["baseline_scores"]["test"]["accuracy"] == pytest.approx(IS_FRAUD[IS_TEST].mean())


def test_class_weights_ignore_held_out_labels_and_keep_probabilities_calibrated(fraud_store, fraud_run, tmp_path):
    options = OPTIONS | {"epochs": 60, "eval_every": 60, "class_weight": 1.0, "dropout": 0.0}
    store = create_labelled_store(tmp_path / "store", np.where(IS_FRAUD ^ (IS_TEST | IS_VALID), FRAUD, "ok"))
    digest = train(fraud_store, tmp_path / "run", **options)["digest"]
    assert train(store, tmp_path / "other", **options)["digest"] == digest
    assert train(store, tmp_path / "unweighted", **options | {"class_weight": 0.0})["digest"] != digest
    probabilities = read_predictions(tmp_path / "run", tmp_path / "out.parquet")[f"probability_{FRAUD}"]
    assert probabilities.mean() == pytest.approx(IS_FRAUD.mean(), rel=0.3)
    assert "class_weight" in build_search_space(Run(fraud_run).read_record().settings, Store.open(store), set())


def test_two_ranks_give_one_ranks_threshold(fraud_store, fraud_run, tmp_path):
    result, expected = train(fraud_store, tmp_path / "run", **OPTIONS, workers=2), Run(fraud_run).read_record().result
    assert result["threshold"] == pytest.approx(expected["threshold"], rel=0.01)
    assert result["baseline_scores"] == expected["baseline_scores"]
    assert result["test_recall"] == expected["test_recall"]


def test_unfinished_run_chooses_the_same_threshold_in_bounded_memory(fraud_run, tmp_path, monkeypatch):
    monkeypatch.setattr("pathgcn.trainer.tasks.ranking._MAX_EXACT_CELLS", 100)
    monkeypatch.setattr("pathgcn.trainer.inference.scoring._MAX_BUFFERED_CELLS", 100)
    run = Run(shutil.copytree(fraud_run, tmp_path / "run"))
    record = run.read_record()
    run.write_record(msgspec.structs.replace(record, result=None))
    result = evaluate(tmp_path / "run", memory=compute_layerwise_memory(fraud_run), scratch=tmp_path / "scratch")
    assert result["threshold"] == record.result["threshold"]
    assert result["test"] == pytest.approx(record.result["test"], abs=0.005)

    other_store = create_labelled_store(tmp_path / "store", LABELS[::-1])
    assert evaluate(tmp_path / "run", store=other_store)["threshold"] == record.result["threshold"]
    run.write_record(msgspec.structs.replace(record, result=None, store=str(tmp_path / "absent")))
    with pytest.raises(PathGCNError, match="has no threshold"):
        predict(tmp_path / "run", tmp_path / "out.parquet", store=other_store)


def test_another_threshold_rewrites_a_directory_of_predictions(fraud_run, tmp_path):
    run = Run(shutil.copytree(fraud_run, tmp_path / "run"))
    assert (read_predictions(tmp_path / "run", tmp_path / "out.parquet", file_rows=1)["prediction"] == "ok").any()
    record = run.read_record()
    model = msgspec.structs.replace(run.load_best_model(record), thresholds=[1e-30, None])
    run.write_result(record, model, record.result)
    assert (read_predictions(tmp_path / "run", tmp_path / "out.parquet", file_rows=1)["prediction"] == FRAUD).all()


def test_text_and_report_show_baselines_and_keep_class_names_as_text(fraud_run, tmp_path, capsys):
    result = describe_location(str(fraud_run), verify=True).summary
    print_result(result, as_json=False)
    fields = {
        name: value.strip() for name, value in (line.split("  ", 1) for line in capsys.readouterr().out.splitlines())
    }
    assert fields["test baseline"] == f"{IS_FRAUD[IS_TEST].mean():.4f}" and fields["positive class"] == repr(FRAUD)
    write_report(str(fraud_run), str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert f"<h3>{html.escape(FRAUD)}</h3>" in page and "<b>" not in page and "Precision-recall curve" in page
    assert f"<td>{result['test']:.4f}</td><td>{result['test_baseline']:.4f}</td>" in page
    threshold_row = page.split(f"{result['threshold']:.6g} (used)")[1].split("</tr>")[0]
    assert f"<td>{result['test_precision']:.4f}</td><td>{result['test_recall']:.4f}</td>" in threshold_row


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_each_of_several_rare_classes_is_predicted(tmp_path, task):
    labels = [["fraud"] * int(fraud) + ["spam"] * int(spam) for fraud, spam in zip(IS_FRAUD, IS_SPAM, strict=True)]
    cells = labels if task == "multilabel" else [[*names, "ok"][0] for names in labels]
    result = train(create_labelled_store(tmp_path / "store", cells), tmp_path / "run", **OPTIONS | {"epochs": 40})
    predictions = read_predictions(tmp_path / "run", tmp_path / "out.parquet")["prediction"][IS_TEST]
    assert result["metric"] == "pr-auc" and result["test"] > 3 * result["test_baseline"]
    for row in result["class_scores"]["test"]:
        actual = [row["class"] in cell for cell, is_test in zip(cells, IS_TEST, strict=True) if is_test]
        assert row["f1"] == pytest.approx(metrics.f1_score(actual, [row["class"] in cell for cell in predictions]))
        assert row["f1"] > 0.15 and (row["threshold"] is None) == (row["class"] == "ok")
    write_report(str(tmp_path / "run"), str(tmp_path / "report.html"))
    assert (tmp_path / "report.html").read_text().count("(used)") == 2


def test_accuracy_keeps_the_most_probable_class_and_warns_at_the_baseline(tmp_path, caplog):
    store = create_labelled_store(tmp_path / "store", np.where(NOISE > 2, FRAUD, "ok"))
    result = train(store, tmp_path / "run", **OPTIONS, metric="accuracy")
    assert "threshold" not in result and "no better than that of the majority class" in caplog.text
    assert result["test"] == result["test_baseline"] == pytest.approx((NOISE[IS_TEST] <= 2).mean())


def test_validation_rows_without_a_positive_keep_one_half(tmp_path, caplog):
    store = create_labelled_store(tmp_path / "store", np.where(IS_FRAUD & ~IS_VALID, FRAUD, "ok"))
    result = train(store, tmp_path / "run", **OPTIONS)
    assert (result["valid"], result["threshold"]) == (None, 0.5) and "--stratify" in caplog.text
    write_report(str(tmp_path / "run"), str(tmp_path / "report.html"))
    assert "0.5 (used)" in (tmp_path / "report.html").read_text()


def test_folds_share_a_metric_and_average_their_baselines(tmp_path):
    """With 15% positive rows, the class is rare in only some folds."""
    store = create_labelled_store(tmp_path / "store", np.quantile(RISK, 0.85) < RISK, folds=4)
    result = train(store, tmp_path / "run", **OPTIONS | {"epochs": 2}, split="fold-*")
    records = [Run(tmp_path / "run" / fold).read_record() for fold in result["runs"]]
    assert {record.encoding.label_summary.is_rare for record in records} == {False, True}
    assert {record.settings.metric for record in records} == {result["metric"]}
    assert result["test_baseline"] == pytest.approx(np.mean([record.result["test_baseline"] for record in records]))
    assert run_cli("info", tmp_path / "run", "--json")["test_baseline"] == result["test_baseline"]


def test_regression_shows_the_training_median_and_rejects_class_weights(tmp_path):
    targets = np.exp(RISK)
    store = create_labelled_store(tmp_path / "store", targets)
    with pytest.raises(PathGCNError, match="--class-weight"):
        train(store, tmp_path / "run", **OPTIONS, class_weight=1.0)
    result = train(store, tmp_path / "run", **OPTIONS | {"epochs": 1})
    expected = np.abs(targets[IS_TEST] - np.median(targets[SPLIT == "train"])).mean()
    assert (result["baseline"], result["test_baseline"]) == ("training median", pytest.approx(expected, rel=1e-5))
