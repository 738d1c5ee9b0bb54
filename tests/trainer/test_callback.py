"""`train(callback=...)`."""

import json

import pytest
from support import TINY_MODEL

from pathgcn.pipeline import PathGCNError
from pathgcn.trainer import train


def test_callback_receives_each_epoch(store, tmp_path):
    calls = []
    train(store, tmp_path, callback=calls.append, eval_every=2, **TINY_MODEL)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert calls == [{"valid": {}, "split": "random"} | row for row in rows]
    assert [bool(metrics["valid"]) for metrics in calls] == [False, True, False, True]


def test_exception_stops_the_run_and_resuming_reports_the_remaining_epochs(store, tmp_path):
    def raise_in_second_epoch(metrics):
        if metrics["epoch"] == 2:
            raise LookupError("tracker failed")

    with pytest.raises(LookupError, match="tracker failed"):
        train(store, tmp_path / "run", callback=raise_in_second_epoch, **TINY_MODEL)
    calls = []
    result = train(store, tmp_path / "run", callback=calls.append, **TINY_MODEL)
    assert [metrics["epoch"] for metrics in calls] == [3, 4]
    assert result["digest"] == train(store, tmp_path / "reference", **TINY_MODEL)["digest"]


def test_rejects_callback_with_ray_and_one_that_is_not_callable(store, tmp_path):
    with pytest.raises(PathGCNError, match="callback is not supported with ray"):
        train(store, tmp_path, callback=print, ray="local")
    with pytest.raises(PathGCNError, match="callback must be a function"):
        train(store, tmp_path, callback="wandb")
