import subprocess
import sys

SCRIPT = """
import warnings
from pathgcn.pipeline.common.pyg import import_pyg

assert import_pyg().data.Data
warnings.warn("`torch.jit.script` is called by the user", FutureWarning)
"""


def test_import_pyg_hides_only_the_warning_of_the_import():
    result = subprocess.run([sys.executable, "-P", "-c", SCRIPT], capture_output=True, text=True, check=True)
    warnings = [line for line in result.stderr.splitlines() if "FutureWarning: " in line]
    assert len(warnings) == 1 and "called by the user" in warnings[0]
