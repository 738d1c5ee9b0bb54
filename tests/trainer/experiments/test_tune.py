"""`tune`, on small graphs."""

import json
import subprocess
import tomllib

import psutil
import pytest
import torch
from faults import wait_for_exit
from support import SMALL, format_flags, run_cli, wait_until
from torch_geometric.data import Data

from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.trainer import train, tune
from pathgcn.trainer.experiments.tune import compute_smoothed_best

SHORT_RUN = {"epochs": 6, "channels": 8, "layers": 2, "eval_every": 2}


def test_test_labels_affect_neither_settings_nor_weights(tmp_path, read_results):
    torch.manual_seed(0)
    x, edge_index, role = torch.randn(150, 4), torch.randint(150, (2, 200)), torch.arange(150) % 3
    options = SHORT_RUN | {"epochs": 20}  # Enough for the candidates' scores to differ.
    outcomes, test_scores = [], []
    for shift in (0, 1):
        y = (x[:, :3].argmax(1) + shift * (role == 2)) % 3
        store, study, run = (tmp_path / f"{name}-{shift}" for name in ("store", "study", "run"))
        data = Data(x, edge_index, y=y, train_mask=role == 0, val_mask=role == 1, test_mask=role == 2)
        preprocess(data, store, walk_sets=2)
        tuned = tune(store, study, trials=10, repeats=1, workers=1 + shift, **options)

        trials = json.loads((study / "trials.json").read_text())
        finalists = [trial for trial in trials if "final" in trial]
        final_scores = [trial["final"] for trial in finalists]
        assert finalists[0] is trials[0]
        assert max(trials, key=lambda trial: trial["valid"]) in finalists
        assert len({json.dumps(trial["settings"]) for trial in finalists}) == 4
        assert tuned["valid"] == max(final_scores) > min(final_scores)
        assert all(result["test"] is None for result in read_results(study).values())
        best_settings = tomllib.loads((study / "best.toml").read_text())
        assert best_settings.items() >= options.items()

        trained = train(store, run, config=tuned["config"], seed=1, threads=1)
        epochs = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        curve = [epoch["valid"]["accuracy"] for epoch in epochs if epoch.get("valid")]
        assert compute_smoothed_best(curve, "accuracy") == tuned["valid"]  # The finalists' run has the next seed.
        outcomes.append((trials, best_settings, trained["digest"]))
        test_scores.append(trained["test"])
    assert outcomes[0] == outcomes[1]
    assert test_scores[0] != test_scores[1]


def test_smoothing_discounts_a_single_outlying_epoch():
    spiky, smooth = [0.5, 0.5, 0.9, 0.5, 0.5, 0.5, 0.5, 0.5], [0.1, 0.2, 0.3, 0.4, 0.8, 0.7, 0.6, 0.2]
    assert compute_smoothed_best(spiky, "accuracy") == pytest.approx(0.7)
    assert compute_smoothed_best(smooth, "accuracy") == pytest.approx(0.75)
    assert compute_smoothed_best(smooth, "mae") == pytest.approx(0.15)
    assert compute_smoothed_best([0.3], "accuracy") == 0.3


def test_killed_search_resumes_and_its_workers_exit(store, tmp_path, read_results):
    killed, reference = tmp_path / "killed", tmp_path / "reference"
    argv = ["tune", store, *format_flags(SHORT_RUN), "--trials", 6, "--repeats", 1, "--workers", 1, "--out"]
    process = psutil.Popen(["pathgcn", *map(str, argv), killed], stderr=subprocess.DEVNULL)
    results_before_kill = wait_until(lambda: read_results(killed))
    workers = process.children(recursive=True)
    process.kill()
    assert process.wait() and workers
    assert wait_for_exit(workers, 20)
    resumed, expected = run_cli(*argv, killed, "--json"), run_cli(*argv, reference, "--json")
    assert resumed | {"config": ""} == expected | {"config": ""}
    assert (killed / "trials.json").read_text() == (reference / "trials.json").read_text()
    assert read_results(killed).items() >= results_before_kill.items()


def test_rejects_nonempty_output_directory(store, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(PathGCNError, match=r"notes\.txt"):
        tune(store, tmp_path)


@pytest.mark.parametrize(("options", "message"), [({"trials": 0}, "at least 1"), ({"split": "fold-*"}, "random")])
def test_rejects_invalid_options_before_writing(store, tmp_path, options, message):
    with pytest.raises(PathGCNError, match=message):
        tune(store, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_reports_divergence_of_every_trial(store, tmp_path):
    with pytest.raises(PathGCNError, match="No trial"):
        tune(store, tmp_path, trials=2, lr=1e30, block="bare", workers=1, **SHORT_RUN)


def test_ray_matches_local_results(tmp_path, sandbox, read_results):
    preprocess(SMALL, tmp_path / "store", walk_sets=2, walks=4)
    argv = ["tune", tmp_path / "store", *format_flags(SHORT_RUN), "--trials", 2, "--repeats", 1, "--workers", 1]
    sandbox.cli(*argv, "--out", tmp_path / "ray", "--ray", "local")
    run_cli(*argv, "--out", tmp_path / "local")
    ray_digests, local_digests = (
        {key: result["digest"] for key, result in read_results(tmp_path / name).items()} for name in ("ray", "local")
    )
    assert len(local_digests) == 4 and ray_digests == local_digests
