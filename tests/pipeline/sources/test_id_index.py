import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.sources.id_index import IdIndexWriter, compute_keys

ID_TEXT = st.text("0123456789-+ a", min_size=1, max_size=21) | st.integers(-(2**64), 2**64).map(str)


@given(st.lists(ID_TEXT, unique=True))
def test_different_ids_get_different_keys(ids):
    keys, _ = compute_keys(pa.array(ids, pa.string()))
    assert len(set(keys)) == len(ids)


@pytest.mark.parametrize("ids", [[5, 3, 4], [-1, 1, 0], [3, 5, 6], [2**63 - 1, 2**63 - 2], [-(2**63), 2**63 - 1]])
def test_integer_ids_are_found_with_or_without_gaps(tmp_path, ids):
    id_index = IdIndexWriter(StageWriter(tmp_path), "ids", 1 << 30)
    id_index.add(pa.array(ids))
    id_index.finish()
    queries = [*ids, *range(-3, 8), 2**32 + 4, -(2**63), 2**63 - 1]
    expected = [sorted(ids).index(query) if query in ids else -1 for query in queries]
    assert id_index.find_positions(pa.array(queries)).tolist() == expected
