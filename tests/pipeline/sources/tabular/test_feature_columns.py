"""The type that each feature column is given, and the values that the store holds for it."""

import numpy as np
import pytest
from graph_tables import create_store
from support import read_store_graph

from pathgcn.pipeline import PathGCNError, Store
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.stages.earlier_columns import restore_column_types


@pytest.fixture
def build_store(tmp_path):
    def build_store(cells, **options):
        return create_store(tmp_path / "store", {"id": np.arange(len(cells)), "value": cells}, **options)

    return build_store


def read_schema(store):
    column = Store.open(store).schema.tables[-1].columns[-1]
    return f"{column.role} {column.type} {column.detail}".strip()


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("cells", "schema", "expected"),
    [
        ([1.5, None, np.nan, -np.inf], "feature number 3 missing", [[1.5], [np.nan], [np.nan], [np.nan]]),
        (["NA", "\\N", "2"], "feature number 2 missing", [[np.nan], [np.nan], [2]]),
        ([True, None, False], "feature boolean", [[1], [np.nan], [0]]),
        (["Yes", "no", "1", "0", "0", "N/A"], "feature boolean", [[1], [0], [1], [0], [0], [np.nan]]),
        (["t", "f"], "feature boolean", [[1], [0]]),
        (["F", "F"], "feature category 1 values", [[1], [1]]),
        (["2025-01-08 00:00:01.25", None], "feature date", [[20_096, 1.25], [np.nan, np.nan]]),
        (["1969-12-31 23:00"] * 2, "feature date", [[-1, 82_800]] * 2),
        (["01:00", "23:59"], "feature time", [[3600], [86_340]]),
        ([None, "1 days 00:00:01"], "feature duration", [[np.nan], [86_401]]),
        (["[1, 2]", None], "feature vector 2 dense columns", [[1, 2], [np.nan, np.nan]]),
        ([None, "0.5 2"], "feature vector 2 dense columns", [[np.nan, np.nan], [0.5, 2]]),
    ],
)
def test_stores_raw_values(build_store, cells, schema, expected, file_format):
    store = build_store(cells, file_format=file_format)
    assert read_schema(store) == schema
    np.testing.assert_equal([node[0] for _, node in sorted(read_store_graph(store).items())], expected)


@pytest.mark.parametrize(
    ("template", "distinct_count", "row_count", "options", "schema"),
    [
        ("a note on item {}", 20, 20, {}, "feature text"),
        ("商品についての{}のメモ", 20, 20, {}, "feature text"),
        ("a note on item {}", 5, 20, {}, "feature category 5 values"),
        ("Ann Lee{}", 20, 20, {}, "ignored  almost no repeats; --categorical or --text keeps it"),
        ("Ann Lee{}", 20, 20, {"text": "value"}, "feature text"),
        ("shop{}", 11_000, 33_000, {}, "feature category over 10,000 values, hashed"),
        ("shop{}", 11_000, 12_000, {}, "ignored  almost no repeats; --categorical or --text keeps it"),
        ("{}", 11_000, 11_000, {"categorical": "value"}, "feature category over 10,000 values, hashed"),
        ("['a{}', 'b']", 11_000, 11_000, {}, "feature category over 10,000 values, hashed"),
    ],
)
def test_text_or_categories(build_store, template, distinct_count, row_count, options, schema):
    cells = [template.format(row % distinct_count) for row in range(row_count)]
    assert read_schema(build_store(cells, **options)) == schema


def test_date_order_settles_ambiguous_dates(build_store):
    with pytest.raises(PathGCNError, match=r"line 2, column 'value'.*--date-order"):
        build_store(["01/02/1970", "01/03/1970"])
    assert read_store_graph(build_store(["01/02/1970", "01/03/1970"], date_order="mdy"))[1][0] == [2, 0]


@pytest.mark.parametrize(
    ("cells", "message"), [([None, 1e6], "does not fit in float16"), (["2025-01-08"] * 2, "float16 cannot represent")]
)
def test_float16_refuses_what_it_cannot_hold(build_store, cells, message):
    with pytest.raises(PathGCNError, match=message):
        build_store(cells, float16=True)


def test_restored_flags_reproduce_an_earlier_store(tmp_path):
    columns = {"id": np.arange(20), "day": ["01/02/2025", "01/03/2025"] * 10, "flag": ["yes", "no"] * 10}
    columns["note"] = [f"a note on item {row}" for row in range(20)]
    earlier = Store.open(create_store(tmp_path / "earlier", columns, categorical="day,flag", ignore="note"))
    settings = restore_column_types(PreprocessSettings(), earlier.manifest)
    restored = create_store(tmp_path / "restored", columns, categorical=settings.categorical, ignore=settings.ignore)
    assert Store.open(restored).digest == earlier.digest
