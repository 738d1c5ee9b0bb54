"""Reconcile the ids of a node table or feature file with those that the edges name."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.common.values import canonicalize_array
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_ids import add_edge_ids
from pathgcn.pipeline.sources.tabular.edge_layout import has_default_header
from pathgcn.pipeline.sources.tabular.edge_rows import read_edge_batches
from pathgcn.pipeline.sources.tabular.node_table import IndexedNodes
from pathgcn.pipeline.sources.tabular.table import is_integer, is_pandas_index

_SAMPLE_EDGES = 10_000


def _read_edge_ends(pieces: list[EdgePiece]) -> Iterator[pa.Array]:
    for batch in itertools.chain.from_iterable(map(read_edge_batches, pieces)):
        yield batch.source
        yield batch.target


def _find_matching_column(table: IndexedNodes, ends: pa.Array) -> str | None:
    """The name of a column, other than the id, that holds each of the distinct `ends` exactly once."""
    ends = pc.unique(canonicalize_array(ends))
    matches: dict[int, list[str]] = {index: [] for index in range(len(table.rows.names)) if index != table.id_column}
    for rows in table.rows.read():
        for index in list(matches):
            values = rows.columns[index]
            if pa.types.is_nested(values.type) or pa.types.is_binary(values.type) or len(matches[index]) > len(ends):
                del matches[index]
                continue
            text = canonicalize_array(values)
            matches[index] += text.filter(pc.is_in(text, ends)).to_pylist()
    return next(
        (table.rows.names[index] for index, found in matches.items() if len(set(found)) == len(found) == len(ends)),
        None,
    )


def check_id_column(table: IndexedNodes, pieces: list[EdgePiece], settings: PreprocessSettings) -> None:
    """Raise if the edges contradict an inferred header, or refer to another column than the id."""
    rows, id_index, id_name = table.rows, table.id_index, table.rows.names[table.id_column]
    first_row = rows.parts[0].names
    if not rows.has_header and settings.node_header is None:
        position = int(id_index.rows.argmin())
        is_certain = is_integer(first_row[table.id_column].removesuffix(".0")) and not has_default_header(first_row)
        if not is_certain and not any(position in id_index.find_positions(ids) for ids in _read_edge_ends(pieces)):
            raise PathGCNError(
                f"{rows.path}: its first row, {first_row[:8]}, has no column named id, and no edge names it as a node. "
                "If it is the header, name the id column with --id and add --node-header; if it is a node, add "
                "--no-node-header."
            )
    sample = [ids[:_SAMPLE_EDGES].cast(pa.string()) for ids in itertools.islice(_read_edge_ends(pieces), 2)]
    ends = pc.unique(pa.chunked_array(sample, pa.string()))
    unknown = ends.filter(id_index.find_positions(ends) < 0)
    is_default_index = is_pandas_index(id_name) and not settings.id
    if not len(ends) or not (len(unknown) or is_default_index):
        return
    if (name := _find_matching_column(table, ends)) is not None:
        cause = "no column is named id"
        if len(unknown):
            cause = f"the edges name the id {unknown[0].as_py()!r}, which is not in the column {id_name!r}"
        selector = name or rows.names.index(name) + 1
        raise PathGCNError(
            f"{rows.path}: {cause}, but the column {name!r} matches the edges' ends. If it is the id, add "
            f"--id {selector}."
        )


def add_edge_only_nodes(id_index: IdIndexWriter, pieces: list[EdgePiece]) -> None:
    """Add the ids that only edges name. Raises if they seem to be other spellings of ids that no edge names."""
    known_count = id_index.count
    if not (added_count := add_unknown_nodes(id_index, pieces)):
        return
    has_edges = np.zeros(id_index.count, bool)
    for ids in _read_edge_ends(pieces):
        has_edges[id_index.rows[id_index.find_positions(ids)]] = True
    isolated_count = int((~has_edges).sum())
    if isolated_count >= added_count or 2 * isolated_count > known_count:
        added_id, isolated_id = map(id_index.get_id_text, (known_count, int(has_edges.argmin())))
        raise PathGCNError(
            f"The ids of {id_index.origin} do not match the edges: the id {added_id!r} is not among the nodes "
            f"({added_count:,} such ids), and no edge names {isolated_id!r} ({isolated_count:,} such ids). Spell and "
            "number them alike, give each node a row, or pass --unknown-nodes add."
        )


def add_unknown_nodes(id_index: IdIndexWriter, pieces: list[EdgePiece]) -> int:
    """Add the ids that only edges name, however they are spelled, and return their count."""
    return add_edge_ids(id_index, pieces, pieces[0].table.path) if pieces else 0


def add_nodes(id_index: IdIndexWriter, ids: pa.Array) -> None:
    """Add those of the distinct `ids` that the finished index lacks."""
    if len(new_ids := ids.filter(id_index.find_positions(ids) < 0)):
        id_index.reopen()
        id_index.add(new_ids)
        id_index.finish()
