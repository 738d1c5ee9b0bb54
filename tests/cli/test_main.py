"""The command line's imports, error reporting and output."""

import errno
import json
import re
import signal
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from pathgcn.cli.errors import translate_errors
from pathgcn.cli.main import main
from pathgcn.cli.output import print_result
from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.common.errors import Interrupted, PathGCNError
from pathgcn.pipeline.common.options import format_flag
from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.resolve import resolve_settings


@pytest.mark.parametrize("argv", [[], ["train"], ["submit", "k8s"]])
def test_help_imports_no_heavy_library(argv):
    command = [sys.executable, "-P", "-X", "importtime", "-m", "pathgcn.cli", *argv, "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rsplit("|", 1)[1].strip().split(".")[0] for line in import_log.splitlines() if "|" in line}
    assert "click" in imported
    assert not imported & {"torch", "ray", "numpy", "numba", "pyarrow", "zarr", "msgspec"}


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (PathGCNError("Invalid input."), 1, "Error: Invalid input."),
        (OSError(errno.ENOSPC, "No space left"), 1, "No space left. Free disk space"),
        (OSError("Timed out"), 1, "Error: Timed out.\n"),
        (ModuleNotFoundError("No module named 'torch'"), 1, "submit ray --install"),
        (MemoryError(), 1, "Set --memory"),
        (Interrupted(signal.SIGTERM), 143, "Stopped by SIGTERM"),
    ],
)
def test_expected_errors_become_messages(error, exit_code, message):
    @click.command()
    def raise_error():
        with translate_errors():
            raise error

    result = CliRunner().invoke(raise_error, catch_exceptions=False)
    assert result.exit_code == exit_code
    assert message in result.stderr


def test_only_json_output_includes_nested_values(capsys):
    result = {"best_epoch": 3, "test": 0.5, "valid": None, "splits": ["a", "b"], "seconds": {"steps": 1.0}}
    print_result(result, as_json=False)
    assert capsys.readouterr().out == "best epoch  3\ntest        0.5000\nvalid       none\nsplits      a, b\n"
    print_result(result, as_json=True)
    assert json.loads(capsys.readouterr().out) == result


def read_help_sections(*argv):
    """By heading, the text of each flag."""
    text = CliRunner().invoke(main, [*argv, "--help"], terminal_width=400).output
    sections = re.findall(r"^(\w[^\n]*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {
        heading: {row.split()[0]: " ".join(row.split()) for row in re.split(r"\n(?=  -)", body)}
        for heading, body in sections
    }


@pytest.mark.parametrize(
    ("argv", "flag", "heading"),
    [
        (["train"], "--alpha", "Model"),
        (["train"], "--init-from", "Options"),
        (["train"], "--threads", "Where it runs"),
        (["tune"], "--lr", "Loss and optimiser"),
        (["preprocess"], "--directed", "Edge table"),
        (["evaluate"], "--workers", "Where it runs"),
        (["submit", "k8s"], "--namespace", "Kubernetes cluster"),
    ],
)
def test_help_groups_flags_under_headings(argv, flag, heading):
    sections = read_help_sections(*argv)
    assert [name for name, flags in sections.items() if flag in flags] == [heading]
    assert max(map(len, sections.values())) <= 15


def test_help_shows_the_defaults_that_train_resolves(tmp_path):
    preprocess("synthetic:nodes=2000,features=20", tmp_path, walk_sets=1)
    settings = resolve_settings(TrainSettings(), Store.open(tmp_path), World(), 8 << 30)
    rows = {flag: row for flags in read_help_sections("train").values() for flag, row in flags.items()}
    compared_names = set()
    for name in TrainSettings().as_dict():
        default = re.search(r"Default: (?:from the data, usually )?(.*)\.$", rows[format_flag(name)])[1]
        if re.fullmatch(r"[\w.]+", default) and default not in ("none", "all"):
            value = getattr(settings, name)
            assert default == ("on" if value is True else str(value)) or float(default) == value, name
            compared_names.add(name)
    assert {"layers", "lr", "epochs", "variant", "counts", "class_weight"} <= compared_names
    assert "from the data" in rows["--layers"] and "from the data" not in rows["--variant"]
