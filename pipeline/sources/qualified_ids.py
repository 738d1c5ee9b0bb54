"""Ids of the form `GRAPH/ID`, which are distinct although node ids restart in each graph."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.values import canonicalize_array
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch

_ESCAPES = (("%", "%25"), ("/", "%2F"))


def parse_graph_ids(rows: RowBatch, index: int, name: str) -> pa.Array:
    """The canonical text of each row's graph."""
    graph_ids = canonicalize_array(rows.parse_ids(index, name))
    is_empty = np.asarray(pc.equal(graph_ids, ""))
    rows.raise_if_invalid(is_empty, index, name, "the graph is empty. Fill it in or remove the row.")
    return graph_ids


def qualify_ids(graph_ids: pa.Array, node_ids: pa.Array) -> pa.Array:
    """A node id such as `7.0`, which pandas writes for a column that once had a missing value, is `7`."""
    for character, escape in _ESCAPES:
        graph_ids = pc.replace_substring(graph_ids, character, escape)
    node_ids = pc.replace_substring_regex(node_ids.cast(pa.string()), r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1")
    return pc.binary_join_element_wise(graph_ids, node_ids, "/")


def split_qualified_ids(ids: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The graph ids and the node ids."""
    parts = pc.split_pattern(ids, "/", max_splits=1)
    graph_ids = pc.list_element(parts, 0)
    for character, escape in reversed(_ESCAPES):
        graph_ids = pc.replace_substring(graph_ids, escape, character)
    return graph_ids, pc.list_element(parts, 1)
