import datetime

import numpy as np
import pyarrow as pa
import pytest

from pathgcn.pipeline import PathGCNError
from pathgcn.pipeline.sources.tabular.cells import convert_special_types
from pathgcn.pipeline.sources.tabular.dates import DateProfile, parse_dates
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch

START = datetime.datetime(1999, 12, 1, tzinfo=datetime.UTC)
MOMENTS = [START + datetime.timedelta(days=17 * step, seconds=9973 * step) for step in range(60)]


def read_column(cells, batch_rows=7, **options):
    """The kind and the seconds of each cell, or None."""
    values, profile = pa.array(cells), DateProfile("when", **options)
    batches = [
        RowBatch("f", "line", [convert_special_types(chunk)], 1 + start + np.arange(len(chunk)))
        for start in range(0, len(values), batch_rows)
        if len(chunk := values[start : start + batch_rows])
    ]
    for rows in batches:
        profile.update(rows, 0)
    if date_format := profile.infer_format():
        return date_format.kind, np.concatenate([parse_dates(rows, 0, "when", date_format) for rows in batches])
    return None


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y"),
        *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%A, %B %d, %Y", "%b-%Y", "%d%b%Y", "%Y-%b-%d"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S.%f UTC", "%m/%d/%Y %I:%M:%S %p", "%Y%m%dT%H%M%SZ"),
        *("%Y-%m-%dT%H:%M:%S%z", "%a, %d %b %Y %H:%M:%S %z", "%a %b %d %H:%M:%S %z %Y"),
    ],
)
def test_dates_match_strptime(spelling):
    zone = datetime.timezone(-datetime.timedelta(hours=3, minutes=30))
    cells = [moment.astimezone(zone).strftime(spelling) for moment in MOMENTS]
    parsed = [datetime.datetime.strptime(cell, spelling) for cell in cells]
    expected = [moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() for moment in parsed]
    np.testing.assert_equal(read_column([""] * 8 + ["NaT", *cells]), ("date", [np.nan] * 9 + expected))


@pytest.mark.parametrize(
    ("cells", "options", "kind", "seconds"),
    [
        ([datetime.date(1969, 12, 31), None], {}, "date", [-86_400, np.nan]),
        (pa.array([1_500_000_000], pa.timestamp("ns", "Asia/Tokyo")), {}, "date", [1.5]),
        (pa.array([61], pa.time32("s")), {}, "time", [61]),
        (["02/01/1970"], {"order": "dmy"}, "date", [86_400]),
        (["02/01/1970"], {"order": "mdy"}, "date", [31 * 86_400]),
        (["70/01/02"], {"order": "ymd"}, "date", [86_400]),
        (["02.01.1970"], {}, "date", [86_400]),
        ([19700102, None], {"is_forced": True}, "date", [86_400, np.nan]),
        (["12:05 AM", "12:05 pm", "13:00"], {}, "time", [300, 43_500, 46_800]),
        (["0:00:05", "36:10:00", "-0:01:00"], {}, "duration", [5, 130_200, -60]),
        (["", "1 day, 0:00:01", "PT1M30.5S", "P2D"], {}, "duration", [np.nan, 86_401, 90.5, 172_800]),
        (["1 days 00:00:00", "0:00:09"], {"batch_rows": 1}, "duration", [86_400, 9]),
    ],
)
def test_types_orders_times_and_durations(cells, options, kind, seconds):
    np.testing.assert_equal(read_column(cells, **options), (kind, seconds))


@pytest.mark.parametrize(
    "cells", [["20250108"], ["1.5"], ["PT", "ES"], ["May", "June"], ["1.2.10"], ["123-45-6789"], ["2019-20"], [""]]
)
def test_other_cells_are_not_dates(cells):
    assert read_column(cells) is None


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["01/01/2025", "01/02/2025"], {}, r"line 2, column 'when': '01/02/2025'.*--date-order dmy or mdy"),
        (["13/01/2025", "01/13/2025"], {}, "line 2.*cannot start with the day.*line 1.*cannot start with the month"),
        (["25/01/08", "25/01/30"], {}, "may start or end with the year"),
        (["13/01/55"], {}, "either century"),
        (["2025-02-27", "2025-02-28", "2025-02-29"], {}, "line 3.*'2025-02-29' is not a date"),
        (["2025-02-27", "2025-02-28", "13:45"], {}, "line 3.*'13:45' is not a date"),
        (["13/01/2025"], {"order": "mdy"}, "not a date in the order mdy"),
        (["3:45", "1:02:03"], {}, "hours and minutes, or minutes and seconds"),
    ],
)
def test_ambiguous_and_invalid_cells_are_refused(cells, options, message):
    with pytest.raises(PathGCNError, match=message):
        read_column(cells, **options)
