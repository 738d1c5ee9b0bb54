"""What a run fits for each type of column, and how it reads other stores."""

import msgspec
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.stats
import torch
from graph_tables import create_store
from sklearn.feature_extraction.text import TfidfVectorizer
from support import TINY_MODEL

from pathgcn.pipeline import PathGCNError, Store
from pathgcn.trainer import TrainSettings, evaluate, predict, train
from pathgcn.trainer.data import sparse_fit
from pathgcn.trainer.data.encoder import FeatureEncoder
from pathgcn.trainer.data.encoding import fit_encoding
from pathgcn.trainer.data.input_width import estimate_input_widths
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.resolve import resolve_settings
from pathgcn.trainer.run import Run
from pathgcn.trainer.tasks.registry import create_task

ROW_COUNT = 600
ROWS = np.arange(ROW_COUNT)
IS_TRAINING = ROWS % 5 < 3


def create_columns(seed=0, row_count=ROW_COUNT):
    rng, rows = np.random.default_rng(seed), np.arange(row_count)
    start = np.datetime64("2020-01-01T00:00:00")
    return {
        "id": rows,
        "split": np.array(["train", "train", "train", "valid", "test"])[rows % 5],
        "label": rng.lognormal(3, 2, row_count),
        "age": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(40, 9, row_count)),
        "amount": rng.lognormal(0, 2, row_count),
        "height": rng.normal(170, 9, row_count),
        "opened": start + rng.integers(1500 * 86_400, size=row_count),
        "active": rng.choice(["yes", "no", ""], row_count),
        "note": [" ".join(f"w{word}" for word in rng.zipf(1.5, 6) % 15) for _ in rows],
    }


def select_columns(*names, **other_columns):
    columns = create_columns()
    return {name: columns[name] for name in ("id", "split", "label", *names)} | other_columns


def fit_store(path, columns, **options):
    store = Store.open(create_store(path, columns, **options))
    settings = resolve_settings(TrainSettings(counts=False), store, World(), 4 << 30)
    return store, fit_encoding(store, settings)


def encode_store(store, encoding):
    """The model's inputs, in the order of the ids."""
    encoder = FeatureEncoder(encoding, store.feature_columns, "store")
    dense, sparse = encoder.encode_features(*store.read_features(0))
    order = np.argsort(store.shard("graph", 0).read_table()["id"].to_numpy())
    assert dense.shape[1] + sparse.shape[1] == encoding.input_width <= sum(estimate_input_widths(store))
    return np.hstack([dense, sparse.toarray()])[order]


def read_predictions(run, store):
    predict(run, out := store.with_suffix(".parquet"), store=store)
    return pq.read_table(out).sort_by("id")["prediction"].to_numpy()


@pytest.mark.parametrize("changed_names", [["label"], ["age", "amount", "height", "opened", "active", "note"]])
def test_held_out_rows_change_no_fitted_transform(tmp_path, changed_names):
    columns, other = create_columns(row_count=33_000), create_columns(seed=1, row_count=33_000)
    columns["shop"] = [f"s{row // 3}" for row in columns["id"]]
    other["label"] = np.where(columns["id"] % 2, -1e6 * other["label"], np.nan)
    is_training = columns["split"] == "train"

    def fit_changed(is_changed):
        changes = {name: np.where(is_changed, other[name], columns[name]) for name in changed_names}
        return fit_store(tmp_path / "store", columns | changes, file_format="csv", shard_nodes=9000)[1]

    encoding = fit_changed(False)
    assert encoding.quantile_scales and encoding.indicator_columns and encoding.cycles and encoding.term_weights
    assert encoding.target_scaling.transforms[0].unit and encoding.columns[-1].kind == "hashed"
    assert fit_changed(~is_training) == encoding
    assert fit_changed(is_training & (columns["id"] < 99)) != encoding


def test_missing_numbers_get_the_training_mean_and_one_indicator_for_each_pattern(tmp_path):
    columns = select_columns("age", "height")
    columns["age2"] = 2 * columns["age"]
    inputs, age = encode_store(*fit_store(tmp_path / "store", columns)), pd.Series(columns["age"])
    scaled_age = ((age - age[IS_TRAINING].mean()) / age[IS_TRAINING].std(ddof=0)).fillna(0)
    scaled_height = scipy.stats.zmap(columns["height"], columns["height"][IS_TRAINING])
    np.testing.assert_allclose(inputs.T, [scaled_age, scaled_age, scaled_height, age.isna()], atol=1e-4)


def test_heavy_tail_is_clipped_and_gets_normal_scores(tmp_path):
    columns = select_columns("amount")
    columns["amount"][4] = 1e30  # A test row.
    standardised, inputs = encode_store(*fit_store(tmp_path / "store", columns)).T
    expected = scipy.stats.zmap(columns["amount"], columns["amount"][IS_TRAINING]).clip(max=5)
    np.testing.assert_allclose(standardised, expected, atol=1e-4)
    ranks = scipy.stats.rankdata(columns["amount"][IS_TRAINING]) - 0.5
    np.testing.assert_allclose(inputs[IS_TRAINING], scipy.stats.norm.ppf(ranks / len(ranks)), atol=0.2)
    assert inputs[4] == inputs[IS_TRAINING].max()


def test_vectors_are_only_standardised(tmp_path):
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).lognormal(0, 2, (ROW_COUNT, 3)))
    inputs = encode_store(*fit_store(tmp_path / "store", select_columns(), features=tmp_path / "x.npy"))
    np.testing.assert_allclose(inputs, scipy.stats.zscore(x), atol=1e-4)


def test_dates_have_phases_in_the_week_the_year_and_the_day(tmp_path):
    columns = select_columns("opened")
    inputs, dates = encode_store(*fit_store(tmp_path / "store", columns)), pd.DatetimeIndex(columns["opened"])
    turns = [(dates.day_of_week - 3) / 7, (dates.day_of_year - 1) / 365.25, (dates.hour + dates.minute / 60) / 24]
    expected = [function(2 * np.pi * values) for values in turns for function in (np.sin, np.cos)]
    np.testing.assert_allclose(inputs[:, 2:].T, expected, atol=0.02)
    assert np.corrcoef(inputs[:, 0], dates.asi8)[0, 1] > 0.9999


def test_model_of_plain_dates_ignores_times(tmp_path):
    columns = select_columns("opened")
    store, encoding = fit_store(tmp_path / "dates", columns | {"opened": columns["opened"].astype("M8[D]")})
    with_times = Store.open(create_store(tmp_path / "times", columns))
    np.testing.assert_allclose(encode_store(with_times, encoding), encode_store(store, encoding), atol=1e-20)


def test_text_matches_scikit_learn(tmp_path):
    columns = select_columns("note")
    inputs = encode_store(*fit_store(tmp_path / "store", columns))
    notes = np.char.add("start ", columns["note"])
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2).fit(notes[IS_TRAINING]).vocabulary_.keys() - {"start"}
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, vocabulary=terms).fit(notes[IS_TRAINING])
    expected = vectorizer.transform(notes).toarray()
    assert inputs.shape == expected.shape
    np.testing.assert_allclose(inputs @ inputs.T, expected @ expected.T, atol=1e-4)


def test_most_frequent_words_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_fit, "MAX_HASHED_INPUTS", 2)
    notes = [f"row{row} every group{row % 7} {'half' * (row % 2)}" for row in ROWS]
    inputs = encode_store(*fit_store(tmp_path / "store", select_columns(note=notes)))
    assert sorted(np.count_nonzero(inputs, axis=0)) == [ROW_COUNT // 2, ROW_COUNT]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ["label", "height"])
def test_predictions_keep_the_sign_of_the_targets(tmp_path, name, sign):
    columns = select_columns("amount", label=sign * create_columns()[name])
    task = create_task(fit_store(tmp_path / "store", columns)[1])
    predictions = task.build_output_columns(torch.tensor([[-1e4], [-30], [0], [30], [1e4]]))["prediction"]
    assert (np.sign(predictions) == sign).all() and np.isfinite(predictions).all()


def test_heavy_tailed_target_is_learned_at_every_magnitude(tmp_path):
    columns = select_columns("amount")
    columns["label"] = columns["amount"] * np.random.default_rng(1).lognormal(0, 0.05, ROW_COUNT)
    store = create_store(tmp_path / "store", columns, edges=[])
    result = train(store, tmp_path / "run", **TINY_MODEL | {"epochs": 150, "dropout": 0.0, "lr": 0.01})
    predictions, is_test = read_predictions(tmp_path / "run", store), columns["split"] == "test"
    assert np.median(np.abs(np.log(predictions / columns["label"]))[is_test]) < 0.2
    assert result["test"] == pytest.approx(np.abs(predictions - columns["label"])[is_test].mean(), rel=1e-3)


def test_few_rows_are_read_as_in_training(tmp_path):
    """In three rows, free text and hashed categories look like plain categories."""
    columns = create_columns(row_count=11_000) | {"shop": [f"s{max(row, 2)}" for row in range(11_000)]}
    store, run = create_store(tmp_path / "store", columns, edges=[], categorical="shop"), tmp_path / "run"
    train(store, run, **TINY_MODEL | {"epochs": 1})
    few_columns = {name: values[:3] for name, values in columns.items() if name not in ("label", "split")}
    few_rows = create_store(tmp_path / "few", few_columns, edges=[])
    assert [column.name for column in Store.open(few_rows).feature_columns if column.categories] == ["note", "shop"]
    np.testing.assert_allclose(read_predictions(run, few_rows), read_predictions(run, store)[:3], rtol=1e-4)


def test_training_rows_with_missing_values_are_found_under_other_ids(tmp_path):
    columns = create_columns()
    train(create_store(tmp_path / "store", columns), tmp_path / "run", **TINY_MODEL)
    renamed = columns | {"id": ROWS + 10_000, "split": np.roll(columns["split"], -1)}
    assert evaluate(tmp_path / "run", store=create_store(tmp_path / "renamed", renamed))["excluded_rows"] == 120


def train_format_1(store, run):
    """A run whose record has only the fields of format 1."""
    train(store, run, **TINY_MODEL)
    record = msgspec.to_builtins(Run(run).read_record())
    for key in ("quantile_scales", "indicator_columns", "cycles", "term_weights"):
        assert not record["encoding"].pop(key)
    record["encoding"] |= {key: record["encoding"][key][:2] for key in ("dense", "targets")}
    Run(run).directory.write_record("run.json", record)
    return read_predictions(run, store)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["Yes", "No", ""], None),
        (["2025-01-08", "2025-01-09"], "holds 'value' as dates, and the model reads it as categories"),
        ([f"a long note {number}" for number in range(400)], "holds 'value' as free text"),
    ],
)
def test_format_1_run_on_a_column_that_had_categories(tmp_path, cells, message):
    columns = select_columns("height", value=np.resize(cells, ROW_COUNT))
    expected = train_format_1(create_store(tmp_path / "old", columns, categorical="value"), tmp_path / "run")
    store = create_store(tmp_path / "new", columns)
    if message:
        with pytest.raises(PathGCNError, match=f"{message}.*--categorical value"):
            read_predictions(tmp_path / "run", store)
    else:
        np.testing.assert_array_equal(read_predictions(tmp_path / "run", store), expected)


def test_format_1_run_on_columns_that_were_left_out(tmp_path):
    columns = select_columns("height", "note", "opened")
    expected = train_format_1(create_store(tmp_path / "old", columns, ignore="note,opened"), tmp_path / "run")
    store = create_store(tmp_path / "new", columns)
    np.testing.assert_array_equal(read_predictions(tmp_path / "run", store), expected)
    train(create_store(tmp_path / "bare", columns, ignore="height,note,opened"), tmp_path / "generated", **TINY_MODEL)
    with pytest.raises(PathGCNError, match=r"generated from a graph that had none.*--ignore height,note,opened"):
        read_predictions(tmp_path / "generated", store)
