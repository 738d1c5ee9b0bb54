"""The package installed from a wheel or a git URL, and the documentation's examples."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TINY_MODEL, format_flags, run_cli

from pathgcn.pipeline.common.options import format_flag
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.trainer.config import TrainCompute, TrainSettings


def run_checked(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def test_pipeline_imports_neither_torch_nor_ray(tmp_path):
    code = "import sys, pathgcn.pipeline as p; p.preprocess('synthetic:nodes=50', sys.argv[1], walk_sets=1)"
    code += "; print({'torch', 'ray'} & set(sys.modules))"
    assert run_checked(sys.executable, "-c", code, tmp_path).stdout.strip() == "set()"


PYG_JOB = """
import torch
from torch_geometric.data import Data
from pathgcn.pipeline import preprocess

torch.manual_seed(0)
x = torch.randn(300, 8)
preprocess(Data(x, torch.randint(300, (2, 900)), y=(x[:, 0] > 0).long()), "store", walk_sets=1)
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_copy_reads_pyg_source(origin, tmp_path, program):
    """The dependencies are resolved from the package's metadata alone, into an empty environment."""
    source, environment, uv = tmp_path / "source", tmp_path / "env", program("uv")
    packages = ["cli", "k8s", "nn", "pipeline", "trainer"]
    for name in packages:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run_checked(uv, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, source)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        git = [program("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for argv in (["init"], ["add", "."], ["commit", "-m", "Add the source"]):
            run_checked(*git, *argv)
        requirement = f"git+file://{source}"
    run_checked(uv, "venv", "--python", sys.executable, environment)
    run_checked(uv, "pip", "install", "--python", environment, requirement, cwd=tmp_path)
    shutil.rmtree(source)

    installed = next(environment.glob("lib/*/site-packages/pathgcn"))
    modules = {path.relative_to(ROOT) for name in packages for path in (ROOT / name).rglob("*.py")}
    assert {path.relative_to(installed) for path in installed.rglob("*.py")} == modules
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    options = {"env": variables | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}, "cwd": tmp_path}
    location = run_checked(
        "python", "-c", PYG_JOB + "import pathgcn.cli; print(pathgcn.cli.__file__)", **options
    ).stdout
    assert location.startswith(str(installed))
    if origin == "wheel":  # Both have the same files, and compiling the training kernels takes a minute.
        flags = format_flags(TINY_MODEL | {"preset": "cora"})
        assert run_cli("train", "store", "--out", "run", *flags, "--json", **options)["epochs"] == 4
    shutil.rmtree(environment)  # It takes gigabytes.


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if extract_code_blocks(page, "(?:bash|python)")]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_documentation_examples_run(page, tmp_path):
    """`bash` and `python` blocks run in order in one directory. `sh` blocks need a cluster, data or a new host."""
    for script in extract_code_blocks(page, "bash"):
        run_checked("bash", "-euc", script, cwd=tmp_path)
    if code := extract_code_blocks(page, "python"):
        run_checked(sys.executable, "-c", "\n".join(code), cwd=tmp_path)


def test_documentation_lists_every_setting():
    settings = (ROOT / "docs/settings.md").read_text()
    names = [
        field.name
        for settings_class in (PreprocessSettings, TrainSettings, TrainCompute)
        for field in dataclasses.fields(settings_class)
    ]
    assert [name for name in names if f"`{format_flag(name)}`" not in settings] == []


def test_documentation_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert Path(page.parent, target).exists(), (page, target)
