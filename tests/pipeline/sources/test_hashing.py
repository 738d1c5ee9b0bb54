import numpy as np
import pyarrow as pa
import pytest

from pathgcn.pipeline.sources.hashing import WordProfile, count_terms, hash_categories

CAT, SEVEN = 274_722, 342_085
PAIRS = 23_481, 66_389, 542_524


def read_counts(*cells):
    return [dict(zip(row.indices.tolist(), row.data.tolist(), strict=True)) for row in count_terms(pa.array(cells))]


def test_hashes_are_those_of_existing_stores():
    assert hash_categories(pa.array(["cat", "7.0", ""])).tolist() == [CAT, SEVEN, -1]
    assert read_counts("Cat, 7 cat!") == [{CAT: 2, SEVEN: 1} | dict.fromkeys(PAIRS, 1)]


def test_words_do_not_depend_on_the_other_cells():
    cells = ["It's a_b (x2)\n--", "", "  "]
    assert read_counts(*cells, "é")[:-1] == read_counts(*cells) == [*read_counts("it s a b x2"), {}, {}]
    assert read_counts("CAFÉ 東京") == read_counts("café 東 京") != read_counts("cafe 東京")


def test_long_column_is_counted_in_chunks():
    counts = count_terms(pa.array([f"w{row} " * (row % 500) for row in range(3000)]))
    assert counts.sum(1).tolist() == [2 * (row % 500) for row in range(3000)]


@pytest.mark.parametrize("prefix", ["", "shop "])
@pytest.mark.parametrize("distinct_count", [700, 30_000])
def test_estimates_distinct_count(prefix, distinct_count):
    profile = WordProfile()
    for batch in np.array_split(np.arange(60_000) % distinct_count, 5):
        profile.update(pa.array([f"{prefix}{value}" for value in batch]))
    assert profile.estimate_distinct_count() == pytest.approx(distinct_count, rel=0.1)
