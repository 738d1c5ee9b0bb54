"""`reproduce`, with short runs."""

import json

import msgspec
import numpy as np
import pytest
from support import run_cli

from pathgcn.pipeline import PathGCNError, Store
from pathgcn.pipeline.store.reader import TEST, TRAIN, VALID
from pathgcn.trainer import reproduce
from pathgcn.trainer.config import TABLES, TrainSettings
from pathgcn.trainer.experiments.protocols import ProtocolStore
from pathgcn.trainer.experiments.records import PATHGCN, Trial, TrialResult
from pathgcn.trainer.experiments.tables import list_cells, read_packaged_toml


@pytest.mark.parametrize(
    ("table", "patterns", "message"),
    [
        ("semis", [], "semi, inference"),
        ("semi", [], "no directory named Cora"),
        ("semi", ["Kora/*"], "matches no cell"),
    ],
)
def test_rejects_invalid_arguments_before_writing(tmp_path, table, patterns, message):
    with pytest.raises(PathGCNError, match=message):
        reproduce(table, tmp_path, tmp_path / "out", only=patterns)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("table", TABLES)
def test_empty_table_is_well_formed(table, tmp_path):
    cells = list_cells(table)
    assert len({cell.name for cell in cells}) == len(cells)
    for cell in cells:
        settings = cell.expand_settings({})
        assert TrainSettings.from_mapping(settings) if cell.method == PATHGCN else settings["epochs"]
    assert reproduce(table, tmp_path, tmp_path / "out", runs=0)["filled"] == 0
    markdown = (tmp_path / f"out/{table}.md").read_text()
    assert markdown.count("not run") == len(cells)
    for paragraph in markdown.split("\n\n"):
        assert len({line.count("|") for line in paragraph.splitlines()}) == 1


def test_quoted_figures_match_slides(shared):
    lines = (shared / "pathgcn-slides.txt").read_text().replace("\\pm", "±").splitlines()
    for panels in read_packaged_toml("slides.toml").values():
        for rows in panels.values():
            for values in rows.values():
                assert any(all(value in line for value in values) for line in lines), values


def test_result_format_is_stable():
    trial = {"store": "/store", "digest": "0" * 32, "method": PATHGCN, "settings": {"layers": 2, "lr": 0.01}}
    trial |= {"protocol": "test", "stochastic": True}
    record = {"valid": 0.5, "test": 0.25, "best_epoch": 1, "curve": [0.5], "settings": {}, "trial": trial, "wall": 1.0}
    record |= {"stochastic": {"mean": 0.5, "std": 0.0}, "many walks": {"mean": 0.25, "std": 0.0}}
    assert msgspec.to_builtins(msgspec.convert(record, TrialResult)) == record
    assert msgspec.convert(trial, Trial).key == "04cf1b0e2745b206dd3b2727047f9e75"


def test_tables_share_runs(shared, tmp_path, read_results):
    flags = ["--data", shared / "data", "--out", tmp_path, "--epochs", 5, "--channels", 8, "--runs", 2]
    flags += ["--workers", 1, "--json"]
    patterns = ["--only", "*tic/cora", "--only", "*p=64/cora"]
    assert run_cli("reproduce", "inference", *flags, *patterns)["runs"] == 6
    inference_results = read_results(tmp_path)
    assert len(inference_results) == 2
    depth = next(iter(inference_results.values()))["settings"]["layers"]
    patterns = ["--only", f"Cora/pathGCN/{depth}", "--only", "Cora/GCN/2"]
    assert run_cli("reproduce", "semi", *flags, *patterns)["filled"] == 2
    all_results = read_results(tmp_path)
    assert len(all_results) == 4 and all_results.items() >= inference_results.items()
    scores = [result["test"] for result in inference_results.values()]
    expected_cell = f"{100 * np.mean(scores):.1f} ± {100 * np.std(scores):.1f} (2)"
    assert all(expected_cell in (tmp_path / f"{table}.md").read_text() for table in ("semi", "inference"))
    assert (tmp_path / "semi.png").read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.glob("runs/*"))


def test_graph_classification_protocols(shared, tmp_path, read_results):
    options = {"runs": 3, "epochs": 4, "channels": 8, "workers": 1, "memory": "3GiB"}
    reproduce("graphs", shared / "data", tmp_path, only=["*/MUTAG"], **options)
    cells = [cell for cell in json.loads((tmp_path / "graphs.json").read_text())["cells"] if cell["runs"]]
    assert [cell["runs"] for cell in cells] == [3] * 6
    held_out_results = [
        result for result in read_results(tmp_path).values() if result["trial"]["protocol"] == "held-out"
    ]
    for cell in (cells[0], cells[2]):
        curves = [
            result["curve"]
            for result in held_out_results
            if result["trial"]["method"] == cell["row"] and result["settings"].get("paths") != "stored"
        ]
        assert cell["mean"] == pytest.approx(max(sum(scores) / 3 for scores in zip(*curves, strict=True)))

    assert cells[1]["settings"]["paths"] == "stored" and cells[1]["kernel_change"] > 0

    store = Store.open(tmp_path / "stores/MUTAG")
    assert store.manifest.memory == 3 * 2**30
    _, stored_roles = store.read_labels(0, "fold-1")
    _, held_out_roles = ProtocolStore(store, "held-out").read_labels(0, "fold-1")
    np.testing.assert_array_equal(held_out_roles, np.where(stored_roles == TEST, VALID, TRAIN))
