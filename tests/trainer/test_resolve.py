import pytest
import torch
from support import create_ring_graph

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.trainer import train
from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.resolve import resolve_settings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"walks": 9}, "pathgcn preprocess SOURCE --out .* --walks 9"),
        ({"split": "fold-*"}, "Its splits are: random"),
        ({"metric": "mae"}, "--metric must be one of accuracy"),
        ({"dropout": 1}, r"--dropout must .*0\.99"),
        ({"layers": "3"}, "--layers must .*int"),
        ({"memory": "300MiB"}, "Raise --memory"),
        ({"config": "absent.toml"}, "Cannot read the settings file"),
    ],
)
def test_rejects_invalid_settings_before_writing(store, tmp_path, options, message):
    with pytest.raises(PathGCNError, match=message):
        train(store, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_rejects_store_without_labels(tmp_path):
    preprocess(create_ring_graph(y=None), tmp_path / "store", walk_sets=1)
    with pytest.raises(PathGCNError, match="has no labels"):
        train(tmp_path / "store", tmp_path / "run")


WORDS = torch.eye(200).repeat(10, 10)


@pytest.mark.parametrize(
    ("features", "inductive", "given", "expected"),
    [
        (WORDS, False, {}, {"counts": True, "dense_dropout": 0.0, "layers": 3}),
        (torch.randn(2000, 4), False, {}, {"counts": True, "layers": 10}),
        (torch.randn(2000, 4), True, {}, {"counts": False, "layers": 10}),
        (torch.randn(2000, 4), False, {"block": "residual"}, {"counts": False, "layers": 3}),
        (WORDS, False, {"preset": "cora-full"}, {"counts": False, "dense_dropout": None}),
    ],
)
def test_defaults_follow_the_features(tmp_path, features, inductive, given, expected):
    preprocess(create_ring_graph(2000, x=features), tmp_path, walk_sets=1, inductive=inductive)
    settings = resolve_settings(TrainSettings(split="random", **given), Store.open(tmp_path), World(), 1 << 33)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_counts_reveal_labels_that_normalised_rows_hide(tmp_path):
    """The label tells whether a node has 2 or 12 of 3,000 words, each of which is too rare to learn."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (2000,), generator=generator)
    words = torch.rand(2000, 3000, generator=generator).argsort(1) < (2 + 10 * labels)[:, None]
    preprocess(create_ring_graph(2000, x=words.float(), y=labels), tmp_path / "store", walk_sets=1)
    options = {"epochs": 30, "channels": 16, "layers": 1, "lr": 0.02}
    with_counts = train(tmp_path / "store", tmp_path / "with", **options)["valid"]
    assert with_counts > 0.98 > train(tmp_path / "store", tmp_path / "without", counts=False, **options)["valid"]


def test_deep_bare_model_trains(store, tmp_path):
    assert train(store, tmp_path, block="bare", layers=32, channels=16, epochs=30)["valid"] > 0.7
