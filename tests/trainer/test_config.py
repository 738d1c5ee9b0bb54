import dataclasses
import os
import subprocess
import sys

import pytest

from pathgcn.pipeline.common.settings import PRESETS, PreprocessSettings, resolve_walks
from pathgcn.trainer.config import METRICS, TrainSettings, apply_preset, load_settings
from pathgcn.trainer.records import ResolvedSettings
from pathgcn.trainer.tasks.registry import TASKS


def test_flags_override_file_and_file_overrides_preset(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text('preset = "cora"\nlayers = 3\nwalk-length = 2\nlr = 1')
    settings = apply_preset(load_settings({"layers": 5, "channels": None}, path))
    assert (settings.layers, settings.walk_length, settings.lr, settings.block) == (5, 2, 1.0, "initial")


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_exists_and_fits_default_walks(preset):
    settings = apply_preset(TrainSettings(preset=preset))
    walks = resolve_walks(PreprocessSettings(), preset.removesuffix("-full"), 3000, 6000)
    assert settings.layers and settings.walk_length <= walks["walk_length"] and (settings.walks or 1) <= walks["walks"]


def test_every_setting_is_resolved():
    names = {field.name for field in dataclasses.fields(TrainSettings)}
    assert set(ResolvedSettings.__struct_fields__) == names | {"validation"}


def test_metric_choices_match_tasks():
    assert set(METRICS) == {metric for task_class in TASKS.values() for metric in task_class.metrics}


def test_allocator_variables_are_set_by_a_job_and_not_on_import():
    code = """
import os, sys
before = dict(os.environ)
from pathgcn.trainer.commands import dispatch
from pathgcn.trainer.config import Compute
from pathgcn.trainer.distributed.launch import launch_job
from pathgcn.trainer.jobs import EvaluateJob
assert os.environ == before and "torch" not in sys.modules
print(launch_job(EvaluateJob(compute=Compute(), run=""), lambda *_: os.environ["THP_MEM_ALLOC_ENABLE"]))
"""
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    assert subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True).strip() == "1"
