import dataclasses
import math
import re
from pathlib import Path

import pytest

from pathgcn.pipeline import PathGCNError
from pathgcn.pipeline.common.options import Options, define_option, describe_changes, parse_size


@dataclasses.dataclass(frozen=True)
class Example(Options):
    row_count: int | None = define_option(None, "", low=1)
    seed: int = define_option(0, "", high=2**63 - 1)
    rate: float = define_option(0.5, "", high=0.99)
    scale: float = define_option(1.0, "")
    mode: str = define_option("a", "", ("a", "b"))
    path: str | None = define_option(None, "", path=True)
    verbose: bool = define_option(False, "")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"row_count": 0}, "--row-count must be at least 1, not 0."),
        ({"row_count": "3"}, "--row-count must be of type int, not '3'."),
        ({"row_count": 2.0}, "--row-count must be of type int, not 2.0."),
        ({"row_count": True}, "--row-count must be of type int, not True."),
        ({"seed": None}, "--seed must be of type int, not None."),
        ({"seed": 2**63}, f"--seed must be 0 to {2**63 - 1}, not {2**63}."),
        ({"seed": 2**70}, f"--seed must be 0 to {2**63 - 1}, not {2**70}."),
        ({"rate": 1}, "--rate must be 0 to 0.99, not 1.0."),
        ({"rate": math.nan}, "--rate must be 0 to 0.99, not nan."),
        ({"scale": math.nan}, "--scale must be at least 0, not nan."),
        ({"scale": math.inf}, "--scale must be at least 0, not inf."),
        ({"mode": "c"}, "--mode must be one of a, b, not 'c'."),
        ({"verbose": 1}, "--verbose must be of type bool, not 1."),
    ],
)
def test_error_names_flag_limit_and_value(values, message):
    with pytest.raises(PathGCNError, match=re.escape(message)):
        Example(**values)


def test_integers_become_floats_and_paths_become_strings():
    options = Example.from_mapping({"scale": 2, "path": Path("a/b"), "row_count": 2**70, "mode": None})
    assert (repr(options.scale), options.path, options.row_count, options.mode) == ("2.0", "a/b", 2**70, "a")


def test_unknown_name_gets_a_suggestion():
    with pytest.raises(PathGCNError, match=r"x\.toml: 'sede' is not a setting\. Did you mean 'seed'"):
        Example.from_mapping({"sede": 1}, "x.toml")


def test_a_value_equal_to_the_resolved_default_is_no_change():
    old, resolved = {"walks": None, "seed": 0}, {"walks": 8}
    assert describe_changes({"walks": 8, "seed": 0}, old, resolved) == {}
    assert describe_changes({"walks": None, "seed": 1}, old, resolved) == {"seed": "--seed was 0 and is now 1"}
    assert describe_changes({"walks": 9}, old, resolved) == {"walks": "--walks was 8 and is now 9"}


@pytest.mark.parametrize(("text", "expected"), [("512", 512), ("2kb", 2000), ("1.5 GiB", 3 << 29), ("1T", 10**12)])
def test_parse_size(text, expected):
    assert parse_size(text) == expected
