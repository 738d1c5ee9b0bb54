"""A table of sparse features in long form: each row is a node, a feature and optionally a value."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.values import canonicalize_array
from pathgcn.pipeline.sources.features import is_finite_float32
from pathgcn.pipeline.sources.files import require_memory
from pathgcn.pipeline.sources.schema import check_feature_width
from pathgcn.pipeline.sources.tabular.cells import ColumnProfile, is_number_text, parse_numbers
from pathgcn.pipeline.sources.tabular.node_rows import ID_NAME, normalize_name
from pathgcn.pipeline.sources.tabular.table import Table, is_pandas_index

_FEATURE_NAME = r"(feat|feature|attr|attribute|word|term|token|tag|col|column)(id|idx|index|name)?|variable|key"
_ENTRY_BYTES = 200


class LongFeatures(NamedTuple):
    matrix: sp.csr_array
    ids: pa.Array  # Of each row.
    names: list[str] | None  # Of each column, unless the features are numbered.


def _create_layout_error(path: Path) -> PathGCNError:
    return PathGCNError(
        f"{path}: a table in --features needs a row for each node and feature, with the columns node_id, feature_id "
        "and optionally value. Pass a table with a row for each node as --nodes."
    )


def _select_columns(table: Table, has_header: bool) -> list[int]:
    """The node's, the feature's and, if there is one, the value's."""
    columns = [index for index, name in enumerate(table.names) if not is_pandas_index(name)]
    if len(columns) not in (2, 3):
        raise _create_layout_error(Path(table.path))
    for position, pattern in enumerate((ID_NAME, _FEATURE_NAME) if has_header else ()):
        if matches := [index for index in columns if re.fullmatch(pattern, normalize_name(table.names[index]))]:
            columns.remove(matches[0])
            columns.insert(position, matches[0])
    return columns


def _read_entries(table: Table, columns: list[int], has_header: bool) -> pa.Table:
    names = [table.names[index] if has_header else str(index + 1) for index in columns]
    value_profile, batches = ColumnProfile(names[-1], table.delimiter), []
    for rows in table.read(columns, has_header):
        features, values = canonicalize_array(rows.columns[1]), np.ones(len(rows))
        rows.raise_if_invalid(pc.equal(features, ""), 1, names[1], "the feature is empty. Fill it in.")
        if len(columns) == 3:
            value_profile.update(rows, 2)
            values = parse_numbers(rows, 2, names[2])
            rows.raise_if_invalid(~is_finite_float32(values), 2, names[2], "{} is not a finite number. Correct it.")
        ids = rows.parse_ids(0, names[0]).cast(pa.large_string())
        batches.append(pa.table({"id": ids, "feature": features, "value": values}))
    value_profile.require_numbers("")
    if not batches:
        raise PathGCNError(f"{table.path} is empty: it has a header but no features. Export it again.")
    return pa.concat_tables(batches)


def read_long_features(path: Path, has_comments: bool | None, memory: int) -> LongFeatures:
    table = Table.open(path, has_comments)
    require_memory(_ENTRY_BYTES * table.row_count, memory, path)
    # A header has no number, and either a familiar name or a name for the values.
    has_header = not table.is_text or (
        not any(map(is_number_text, table.names))
        and (len(table.names) > 2 or bool(table.match_columns(f"{ID_NAME}|{_FEATURE_NAME}")))
    )
    if not has_header and not any(map(is_number_text, table.names)):
        raise _create_layout_error(path)
    columns = _select_columns(table, has_header)
    entries = _read_entries(table, columns, has_header)
    nodes, features = (entries[name].combine_chunks().dictionary_encode() for name in ("id", "feature"))
    is_named = has_header and re.fullmatch(_FEATURE_NAME, normalize_name(table.names[columns[1]]))
    if len(nodes.dictionary) == len(entries) and not is_named:
        raise _create_layout_error(path)
    distinct, names = features.dictionary.to_pylist(), None
    if all(re.fullmatch(r"0|[1-9][0-9]{0,17}", name) for name in distinct):
        indices = np.array(list(map(int, distinct)))
    else:
        names = sorted(distinct)
        indices = np.asarray(pc.index_in(features.dictionary, pa.array(names)))
    shape = len(nodes.dictionary), int(indices.max()) + 1
    check_feature_width(shape[1], str(path))
    coordinates = np.asarray(nodes.indices), indices[np.asarray(features.indices)]
    matrix = sp.csr_array((np.asarray(entries["value"], np.float32), coordinates), shape=shape)
    if matrix.nnz < len(entries):
        if len(columns) == 3:
            raise PathGCNError(f"{path} has several values for one node and feature. Keep one row for each pair.")
        matrix.data[:] = 1
    return LongFeatures(matrix, nodes.dictionary, names)
