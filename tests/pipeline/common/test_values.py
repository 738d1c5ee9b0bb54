import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathgcn.pipeline.common.values import canonicalize_array, canonicalize_value


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("true", [True, "True", "TRUE", " true"]),
        ("5411", [5411, 5411.0, "5411.0", "5411.00", Decimal("5411.00"), "5.411E+03"]),
        ("0", [-0.0, "0.0"]),
        ("0.00001", [1e-5, "1e-05"]),
        ("1000000000000000", [1e15, 10**15]),
        ("caf\u00e9", ["caf\u00e9", "cafe\u0301"]),
        ("2025-01-08", [datetime.date(2025, 1, 8), datetime.datetime(2025, 1, 8), "2025-01-08T00:00:00"]),
        ("2025-01-08 10:00:00.5Z", [datetime.datetime(2025, 1, 8, 10, 0, 0, 500_000, datetime.UTC)]),
        ("", [None, float("nan"), " "]),
    ],
)
def test_spellings_share_one_form(expected, spellings):
    for value in spellings:
        assert canonicalize_value(value) == expected
        assert canonicalize_array(pa.array([value])).to_pylist() == [expected]


def test_distinct_values_stay_distinct():
    values = ["007", "7", "+7", "07.0", "1.10", "1.1", "1e5", "100000", "Cat", "cat", "x\u00b2", "x2", "1", "true"]
    assert canonicalize_array(pa.array(values)).to_pylist() == values


@given(st.text() | st.floats() | st.datetimes() | st.from_regex(r"-?\d\.?\d*e[-+]\d", fullmatch=True))
def test_canonical_form_is_idempotent(value):
    assert canonicalize_value(canonicalize_value(value)) == canonicalize_value(value)
