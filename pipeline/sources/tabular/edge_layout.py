"""Infer how a table holds edges: its header and the role of each column. Flags override every inference."""

import itertools
import re
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.files import split_words
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.tabular.dialect import WHITESPACE
from pathgcn.pipeline.sources.tabular.table import Table, is_integer, is_pandas_index

type EdgeForm = Literal["list", "transposed", "matrix"]

_SAMPLE_ROWS = 20_000
_MIN_OVERLAP = 0.2  # The Jaccard index above which two columns hold ids of the same nodes.
_ID = r"(node)?(id)?"
_ACCOUNT = r"(account|acct|address|user|customer)?(id)?"
# The names of the source and the target. The first pair that a header has is used.
_ENDPOINT_NAMES = [
    (f"(source|src){_ID}", f"(target|dst|dest|destination|tgt){_ID}"),
    (f"from{_ID}", f"to{_ID}"),
    (f"head{_ID}", f"tail{_ID}"),
    ("(node|id|nodeid|vertex|user)[1a]|u", "(node|id|nodeid|vertex|user)[2b]|v"),
    (f"start{_ID}|startid.*", f"end{_ID}|endid.*"),  # Neo4j's `:START_ID(Person)`.
    (
        f"(source|src|from|sender|payer){_ACCOUNT}",
        f"(target|dst|dest|destination|to|receiver|recipient|payee){_ACCOUNT}",
    ),
]
_SOURCE_NAME, _TARGET_NAME = ("|".join(names) for names in zip(*_ENDPOINT_NAMES, strict=True))
_WEIGHT_NAME = r"(edge)?weights?(float|double|int|long)?"
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


class EdgeLayout(msgspec.Struct, frozen=True):
    """How a file holds its edges. `source`, `target`, `weight` and `graph` are indices into `names`."""

    path: str
    form: EdgeForm
    has_header: bool
    names: list[str]
    source: int = 0
    target: int = 1
    weight: int | None = None
    graph: int | None = None

    @property
    def columns(self) -> list[int]:
        return [self.source, self.target] + ([] if self.weight is None else [self.weight])


def _is_row_counter(name: str) -> bool:
    return is_pandas_index(name) or name.casefold() == "index"


def has_endpoint_names(table: Table) -> bool:
    return bool(table.match_columns(_SOURCE_NAME) and table.match_columns(_TARGET_NAME))


def has_default_header(names: list[str]) -> bool:
    """Whether `names` are 0, 1, ..., as pandas names the columns of an array, after any unnamed index."""
    names = names[1:] if names[0] == "" else names
    return len(names) > 1 and names == list(map(str, range(len(names))))


def _read_sample(table: Table, columns: list[int]) -> list[list[str]]:
    """The first cells of each column, below the first row."""
    batch = next(table.read(columns), None)
    return [cells[:_SAMPLE_ROWS].to_pylist() for cells in batch.columns] if batch else [[] for _ in columns]


def _are_numbers(cells: list[str]) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _find_rival_endpoints(table: Table) -> tuple[int, int] | None:
    """Two of the first three columns that look more like ends of edges than the first two do."""
    sample = _read_sample(table, [0, 1, 2])
    cells = [{name, *column} for name, column in zip(table.names, sample, strict=False)]

    def measure_overlap(pair: tuple[int, int]) -> float:
        first, second = (cells[index] for index in pair)
        overlap = len(first & second) / len(first | second) if len(first & second) > 1 else 0
        # A few small integers, such as ratings, are among the ids by chance.
        other = cells[1 - pair[0]]
        is_plausible = overlap >= _MIN_OVERLAP or len(second) > len(other) or len(other) > len(sample[0])
        return overlap if is_plausible else 0

    rival = max((0, 2), (1, 2), key=measure_overlap)
    if measure_overlap(rival) > len(cells[0] & cells[1]) / len(cells[0] | cells[1]):
        return rival
    first_is_number, second_is_number, third_is_number = map(_are_numbers, sample)
    is_relation = not second_is_number and cells[1].isdisjoint(cells[0]) and len(cells[1]) <= len(cells[2])
    return (0, 2) if is_relation and first_is_number == third_is_number else None


def _contains_any_id(table: Table, columns: list[int], ids: list[str]) -> bool:
    """Whether a row below the first has one of `ids`."""

    batches = (cells for rows in table.read(columns) for cells in rows.columns)
    return any(pc.any(pc.is_in(cells, pa.array(ids))).as_py() for cells in batches)


def _create_header_error(table: Table, first_row: list[str]) -> PathGCNError:
    return PathGCNError(
        f"{table.path}, line {table.skip_lines + 1}: cannot tell whether {first_row} is a header or an edge. Say which "
        "with --header or --no-header. If it is a title, remove it."
    )


def _detect_default_header(table: Table, columns: list[int], id_index: IdIndexWriter | None) -> bool:
    """Whether a first row 0, 1, ... is pandas' header. It is an edge if the graph has another trace of its ends."""
    if table.names[0] == "":
        return True
    first_row, sample = [table.names[index] for index in columns], _read_sample(table, columns)
    if sample[0] and not any(map(_NUMBER.fullmatch, itertools.chain(*sample))):
        return True
    if id_index:
        is_known = id_index.find_positions(pa.array(first_row)) >= 0
        unknown_ids = [text for text, known in zip(first_row, is_known, strict=True) if not known]
        is_edge = all(_contains_any_id(table, columns, [text]) for text in unknown_ids)
    else:
        # Under pandas' header, ids that count from 1 have a 1 but no 0. So does a path from 0, which is an edge list.
        is_path = all(row == (str(index), str(index + 1)) for index, row in enumerate(zip(*sample, strict=True), 1))
        is_like_pandas = table.delimiter != WHITESPACE and not table.skip_lines
        is_edge = is_path or _contains_any_id(table, columns, first_row[:1] if is_like_pandas else first_row)
    # pandas writes a column of floats with a decimal point in every cell, unlike that column's name.
    other_columns = _read_sample(table, list(range(2, min(len(table.names), 8))))
    if not is_edge or any(cells and not any(map(is_integer, cells)) for cells in other_columns):
        raise _create_header_error(table, table.names[:8])
    return False


def _is_size_line(table: Table, later_cells: list[str]) -> bool:
    """Whether the first row gives a node count that bounds `later_cells`, and then the number of other rows."""
    if len(table.names) > 3 or len(later_cells) < 6 or not all(map(str.isdecimal, (*table.names, *later_cells))):
        return False
    node_count, edge_count = int(table.names[0]), int(table.names[-1])
    if node_count < max(map(int, later_cells)) or not table.row_count / 8 <= edge_count <= 8 * table.row_count:
        return False
    return sum(map(len, table.read([0]))) == edge_count


def _find_graph_column(table: Table, settings: PreprocessSettings) -> int | None:
    """An edge table needs no graph column, so it is found only by its name."""
    name = (settings.graph_column or "").strip().casefold()
    return table.find_column(name, "--graph-column") if name and name in map(str.casefold, table.names) else None


def _detect_header(table: Table, settings: PreprocessSettings, id_index: IdIndexWriter | None) -> bool:
    if not table.is_text:
        return True
    if settings.header is not None:
        return settings.header
    selectors = (settings.source_column, settings.target_column, settings.weight_column)
    if any(selector and selector != "none" and not selector.isdecimal() for selector in selectors):
        return True
    if _find_graph_column(table, settings) is not None and not is_integer(settings.graph_column or ""):
        return True
    numbered = _number_columns(table)
    columns = [
        numbered.find_column(settings.source_column or "1", "--source-column"),
        numbered.find_column(settings.target_column or "2", "--target-column"),
    ]
    if has_default_header(table.names):
        return _detect_default_header(table, columns, id_index)
    first_row = [table.names[index] for index in columns]
    later_cells = list(itertools.chain(*_read_sample(table, columns)))
    if id_index:
        has_id = bool((id_index.find_positions(pa.array(first_row)) >= 0).any())
    else:
        has_id = not set(later_cells).isdisjoint(first_row)
    if _is_size_line(table, later_cells):
        raise PathGCNError(
            f"{table.path}, line {table.skip_lines + 1}: {table.names} may count the nodes and the edges. Skip it with "
            "--header or, if it is an edge, pass --no-header."
        )
    has_names = has_endpoint_names(table)
    if _are_numbers(first_row) or (has_id and not has_names):
        return False
    is_text_above_numbers = bool(later_cells) and _are_numbers(later_cells) and not any(map(is_integer, first_row))
    is_marked = first_row[1].startswith("#")  # An edge between two tags.
    has_names = has_names or table.names[0] == "" or all(split_words(name)[1:][-1:] == ["id"] for name in first_row)
    if not has_id and (has_names or (is_text_above_numbers and not is_marked)):
        return True
    raise _create_header_error(table, first_row)


def _number_columns(table: Table) -> Table:
    return msgspec.structs.replace(table, names=[f"column {index + 1}" for index in range(len(table.names))])


def _select_endpoints(header: Table, settings: PreprocessSettings) -> list[int | None]:
    """The source and the target, where a flag or a name gives them."""
    for patterns in [*_ENDPOINT_NAMES, (_SOURCE_NAME, _TARGET_NAME)]:
        matches = [header.match_columns(pattern) for pattern in patterns]
        if all(matches):
            break
    selectors = {"--source-column": settings.source_column, "--target-column": settings.target_column}
    return [
        header.find_column(selector, flag) if selector else next(iter(columns), None)
        for (flag, selector), columns in zip(selectors.items(), matches, strict=True)
    ]


def infer_list_layout(table: Table, settings: PreprocessSettings, id_index: IdIndexWriter | None) -> EdgeLayout:
    """The layout of a table with an edge in each row. `id_index`, if there is one yet, helps to detect the header."""
    if len(table.names) < 2:
        raise PathGCNError(f"{table.path} has one column, {table.names}. An edge table needs a source and a target.")
    has_header = _detect_header(table, settings, id_index)
    if not has_header and table.dialect and table.dialect.has_title and settings.header is None:
        raise PathGCNError(
            f"{table.path}: a line before line {table.skip_lines + 1} is not an edge. If it is a title, remove it or "
            "skip it with --no-header."
        )
    is_selected = settings.source_column or settings.target_column
    if not has_header and not is_selected and len(table.names) > 2 and (rival := _find_rival_endpoints(table)):
        raise PathGCNError(
            f"{table.path} has no header, and columns {rival[0] + 1} and {rival[1] + 1} look more like the ends of "
            f"edges than columns 1 and 2, as in triples or after a row index. Pass --source-column {rival[0] + 1} "
            f"--target-column {rival[1] + 1}, or --target-column 2 for the first two."
        )
    # A name that is a number would hide the column with that number from the flags.
    is_numbered = not has_header or all(is_integer(name) or is_pandas_index(name) for name in table.names)
    header = _number_columns(table) if is_numbered else table
    weight = None
    if not settings.weight_column:
        weight = next(iter(header.match_columns(_WEIGHT_NAME)), None)
    elif settings.weight_column != "none":
        weight = header.find_column(settings.weight_column, "--weight-column")
    endpoints = _select_endpoints(header, settings)
    graph = _find_graph_column(header, settings)
    unused = [index for index in range(len(table.names)) if index not in (*endpoints, weight, graph)]
    missing_count = endpoints.count(None)
    if has_header:
        named = [index for index in unused if not _is_row_counter(table.names[index])]
        unused = named if len(named) >= missing_count else [i for i in unused if not is_pandas_index(table.names[i])]
    has_label = not set(unused).isdisjoint(header.match_columns("labels?|class"))  # As a node table has.
    if len(unused) < missing_count or (has_header and missing_count and (has_label or missing_count < len(unused))):
        raise PathGCNError(
            f"{table.path}: cannot tell the source and target among the columns {table.names[:20]}. Name them with "
            "--source-column and --target-column."
        )
    source, target = (unused.pop(0) if index is None else index for index in endpoints)
    names = table.names if has_header else header.names
    layout = EdgeLayout(table.path, "list", has_header, names, source, target, weight, graph)
    if len(set(layout.columns)) < len(layout.columns) or graph in layout.columns:
        raise PathGCNError(f"{table.path}: the source, target, weight and graph must be different columns.")
    return layout
