"""What importing `pathgcn.pipeline` loads."""

import subprocess
import sys

import pytest

import pathgcn.pipeline


def test_settings_import_no_array_library():
    code = "import sys, pathgcn.pipeline.common.settings; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "pathgcn.pipeline.common.options" in modules
    assert not {"numpy", "numba", "pyarrow", "zarr"} & set(modules)


def test_unknown_attribute_raises():
    with pytest.raises(AttributeError, match="no attribute 'train'"):
        _ = pathgcn.pipeline.train
