"""The rows and column names of a node table, with or without a header, in one file or in parts."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.common.values import cast_to_text
from pathgcn.pipeline.sources.qualified_ids import parse_graph_ids, qualify_ids
from pathgcn.pipeline.sources.tabular.cells import convert_special_types, is_number_text
from pathgcn.pipeline.sources.tabular.multipart import list_part_files, read_parts
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.table import Table, is_pandas_index

ID_NAME = r"(node|vertex)?ids?|node|vertex"
LABEL_NAME = r"(ml|node|class)?(labels?|target|class)|y"
_NEO4J_FIELD = re.compile(
    r"([^:]*):(id|label|ignore|(?:byte|short|int|long|float|double|boolean|char|string)(?:\[\])?)(?:\(.*\))?(?:\{.*\})?"
)


def split_typed_name(name: str) -> tuple[str, str]:
    """The lower-case name and type of a Neo4j header field such as `age:int`. Other names have the type ""."""
    match = _NEO4J_FIELD.fullmatch(name.casefold())
    return (match[1], match[2]) if match else (name.casefold(), "")


def normalize_name(name: str) -> str:
    """What name patterns are matched with: lower-case letters and digits, without a Neo4j type."""
    base, field_type = split_typed_name(name)
    return field_type if field_type in ("id", "label") else re.sub(r"[\W_]", "", base)


def _has_name(names: list[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, normalize_name(name)) for name in names)


def _infer_header(table: Table, settings: PreprocessSettings) -> bool:
    """Whether the first row of a text table holds names."""
    names = table.names
    selectors = [selector for selector in (settings.id, settings.label) if selector and selector != "none"]
    selectors += filter(None, (settings.graph_column, settings.time_column))
    if _has_name(names, ID_NAME) or any(not selector.replace(",", "").isdecimal() for selector in selectors):
        return True
    if is_number_text(names[table.find_column(settings.id, "--id") if settings.id else 0]):
        return False
    if settings.id or is_pandas_index(names[0]) or _has_name(names, LABEL_NAME):
        return True
    rows = next(table.read(list(range(len(names)))), None)
    return rows is None or any(
        is_number_text(values[0].as_py()) and not is_number_text(name)
        for name, values in zip(names, rows.columns, strict=True)
    )


@dataclasses.dataclass(frozen=True)
class NodeRows:
    path: Path
    parts: list[Table]
    names: list[str]  # `column 1`, `column 2` and so on if there is no header.
    has_header: bool
    index_column: int | None = None  # The index of a pandas DataFrame.
    grouped_rows: RowBatch | None = None  # If set, it replaces the rows of `parts`.
    reserved_columns: dict[str, int] = dataclasses.field(default_factory=dict)  # Those of the roles `graph` and `time`.
    qualified_id_column: int | None = None  # If set, its cells are read as `GRAPH/ID`.
    # If set, the other columns are read as nulls. Each has its argument `keeps_text` of `convert_special_types`.
    selected_columns: dict[int, bool] | None = None

    @classmethod
    def open(cls, path: Path, settings: PreprocessSettings) -> Self:
        parts = [Table.open(part, settings.comments) for part in list_part_files(path)]
        table, names = parts[0], parts[0].names
        if table.is_text and not (
            _infer_header(table, settings) if settings.node_header is None else settings.node_header
        ):
            return cls(path, parts, [f"column {index + 1}" for index in range(len(names))], has_header=False)
        return cls(path, parts, names, True, table.find_pandas_index())

    @property
    def delimiter(self) -> str | None:
        return self.parts[0].delimiter

    @cached_property
    def normalized_names(self) -> list[str]:
        return list(map(normalize_name, self.names))

    @cached_property
    def column_by_name(self) -> dict[str, int]:
        """By lower-case name, with or without its Neo4j type. Raises for a duplicate."""
        columns: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if name and columns.setdefault(name.casefold(), index) != index:
                raise PathGCNError(f"{self.path} has two columns named {name!r}. Rename one.")
        return {split_typed_name(name)[0]: index for index, name in enumerate(self.names)} | columns

    def match_columns(self, pattern: str) -> list[int]:
        return [index for index, name in enumerate(self.normalized_names) if re.fullmatch(pattern, name)]

    def select_columns(self, selector: str | None, flag: str) -> list[int]:
        """The columns in a comma-separated `selector`, or the one column whose name is all of it."""
        if not selector:
            return []
        items = [selector] if selector.casefold() in self.column_by_name else selector.split(",")
        return [self.find_column(item, flag) for item in items]

    def find_column(self, selector: str, flag: str) -> int:
        """The index of a column, named in any letter case or numbered from 1."""
        if (index := self.column_by_name.get(selector.strip().casefold())) is not None:
            return index
        if selector.isdecimal() and 1 <= int(selector) <= len(self.names):
            return int(selector) - 1
        raise PathGCNError(
            f"{self.path} has no column {selector!r} for {flag}. Its first row is {self.parts[0].names[:20]}; if that "
            "is a title rather than the header, remove it."
        )

    def select_only(self, *columns: int) -> Self:
        return dataclasses.replace(self, selected_columns=dict.fromkeys(columns, False))

    def read(self) -> Iterator[RowBatch]:
        if self.grouped_rows:
            yield self.grouped_rows
            return
        selected = self.selected_columns or dict.fromkeys(range(len(self.names)), False)
        for rows in read_parts(self.parts, self.has_header, list(selected)):
            columns = [pa.nulls(len(rows))] * len(self.names)
            for (column, keeps_text), values in zip(selected.items(), rows.columns, strict=True):
                columns[column] = convert_special_types(values, keeps_text)
            rows = dataclasses.replace(rows, columns=columns)
            if (index := self.qualified_id_column) is not None:
                graph = self.reserved_columns["graph"]
                graph_ids = parse_graph_ids(rows, graph, self.names[graph])
                columns[index] = qualify_ids(graph_ids, rows.parse_ids(index, self.names[index]))
            yield rows

    def group_labels(self, label_column: int, unused_columns: Collection[int]) -> Self:
        """Merge the rows that differ only in `label_column` and `unused_columns`, in memory. Labels become lists."""
        unused_columns = set(unused_columns) - set(self.reserved_columns.values())
        keys = [str(index) for index in range(len(self.names)) if index != label_column and index not in unused_columns]
        tables = []
        for rows in self.read():
            columns = {key: cast_to_text(rows.columns[int(key)]) for key in keys}
            tables.append(
                pa.table(columns | {"label": cast_to_text(rows.columns[label_column]), "row": rows.row_numbers})
            )
        groups = pa.concat_tables(tables).group_by(keys, use_threads=False)
        table = groups.aggregate([("label", "list"), ("row", "min")])
        arrays = [pa.nulls(len(table))] * len(self.names)
        for key in keys:
            arrays[int(key)] = table[key].combine_chunks()
        arrays[label_column] = pc.split_pattern(pc.binary_join(table["label_list"].combine_chunks(), "|"), "|")
        grouped = RowBatch(str(self.path), rows.unit, arrays, np.asarray(table["row_min"]))
        return dataclasses.replace(self, grouped_rows=grouped)
