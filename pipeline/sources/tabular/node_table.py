"""A node table, read in two streaming passes: `scan_node_table` infers its schema, and `convert` writes arrays."""

import bisect
import re
from collections import defaultdict
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.files import require_memory
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.labels import LabelEncoder
from pathgcn.pipeline.sources.tabular.cell_parser import append_features
from pathgcn.pipeline.sources.tabular.column_roles import assign_roles
from pathgcn.pipeline.sources.tabular.feature_columns import FeatureParser
from pathgcn.pipeline.sources.tabular.label_columns import LabelColumns
from pathgcn.pipeline.sources.tabular.leaks import CopyDetector
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.split_columns import holds_roles, parse_masks, parse_roles
from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.pipeline.store.source_schema import ColumnSchema, TableSchema

_SAMPLE_ROWS = 256


class IndexedNodes(Protocol):
    """A node table whose ids are indexed and whose columns' types are known."""

    rows: NodeRows
    id_index: IdIndexWriter

    @property
    def id_column(self) -> int: ...

    @property
    def encoder(self) -> LabelEncoder: ...

    @property
    def feature_columns(self) -> list[FeatureColumn]: ...

    @property
    def may_omit_nodes(self) -> bool:
        """A table of labels without features need not list every node."""

    def convert(self, extra_features: sp.csr_array | None) -> dict[str, np.ndarray]: ...


class NodeTable:
    def __init__(self, rows: NodeRows, settings: PreprocessSettings, writer: StageWriter, memory: int) -> None:
        self.rows, self._settings, self._writer = rows, settings, writer
        self.roles = roles = assign_roles(rows, settings)
        self.labels = LabelColumns({index: rows.names[index] for index in roles.labels}, settings, rows)
        self.id_index = IdIndexWriter(writer, str(rows.path), memory)
        self._parsers = [
            FeatureParser(index, rows.names[index], rows.delimiter, roles.forced_types.get(index), settings)
            for index in roles.candidates
        ]
        self._inferred_splits: list[int] = []

    @property
    def feature_columns(self) -> list[FeatureColumn]:
        return [parser.column for parser in self._parsers if parser.column]

    @property
    def id_column(self) -> int:
        return self.roles.id

    @property
    def encoder(self) -> LabelEncoder:
        return self.labels.encoder

    @property
    def may_omit_nodes(self) -> bool:
        return bool(self.roles.labels) and not self.feature_columns

    @property
    def has_scalar_cells(self) -> bool:
        """Whether no label or feature is a list."""
        profiles = [*self.labels.profiles.values(), *(parser.profile for parser in self._parsers)]
        return not any(profile.list_count for profile in profiles)

    def try_scan(self) -> PathGCNError | None:
        """Write the id index and profile the columns. If an id is repeated, return the error that describes it."""
        id_index, id_column = self.id_index, self.roles.id
        first_row_by_file: dict[str, int] = {}
        for rows in self.rows.read():
            first_row_by_file.setdefault(rows.origin, id_index.count)
            id_index.add(rows.parse_ids(id_column, self.rows.names[id_column]))
            self._writer.append("lines", rows.row_numbers)
            self.labels.update(rows)
            for parser in self._parsers:
                parser.update(rows)
        if not id_index.count:
            raise PathGCNError(f"{self.rows.path} is empty: it has a header but no nodes. Export it again.")
        reject_totals_row(id_index, rows, self.rows.delimiter)
        if duplicate_rows := id_index.finish():
            return self._create_duplicate_error(duplicate_rows, first_row_by_file, rows.unit)
        self._writer.discard("lines")
        return None

    def _create_duplicate_error(
        self, rows: tuple[int, int], first_row_by_file: dict[str, int], unit: str
    ) -> PathGCNError:
        """The error for two `rows` of the whole table with the same id."""
        row_numbers = self._writer.read("lines")
        files, first_rows = list(first_row_by_file), list(first_row_by_file.values())
        first_file, second_file = (files[bisect.bisect(first_rows, row) - 1] for row in rows)
        repeated_id = self.id_index.get_id_text(rows[1])
        first_location = f"{unit} {row_numbers[rows[0]]}"
        if first_file != second_file:
            first_location = f"{first_file}, {first_location}"
        second_location = f"{second_file}, {unit} {row_numbers[rows[1]]}"
        hints = ["Keep one row for each node."]
        if not self.rows.has_header and rows[0] == 0:
            hints.append("If the first row is a header, add --node-header.")
        if len(self.roles.labels) == 1 and self._settings.task is None:
            hints.append("If each row is one of a node's labels, add --task multilabel.")
        if self.rows.qualified_id_column is None and (
            self._settings.graph_column or self.rows.match_columns(".*graph.*")
        ):
            hints.append("If ids restart in each graph, name a column of both tables with --graph-column.")
        if len(self.rows.names) <= 3:
            hints.append("If each row is one of a node's features, give the file as --features.")
        return PathGCNError(
            f"{second_location}: the id {repeated_id!r} is repeated from {first_location}. {' '.join(hints)}"
        )

    def fit(self) -> None:
        """Infer the task and the type of each feature from the profiles."""
        x_columns = self.rows.match_columns("x")
        self.labels.fit(next((parser.profile for parser in self._parsers if parser.index in x_columns), None))
        origin = str(self.rows.path)
        for parser in self._parsers:
            if parser.forced_type is None and holds_roles(parser.profile, origin):
                parser.ignore_reason = "not in --split-column"
                if not self._settings.split_column:
                    self._inferred_splits.append(parser.index)
            else:
                parser.fit(origin)
        self._ignore_label_copies()

    def _ignore_label_copies(self) -> None:
        """Reads only until every column has contradicted the labels, which most do in the first rows."""
        encoder = self.labels.encoder
        if encoder.task is None or (encoder.task == "multilabel" and len(self.roles.labels) == 1):
            return
        candidates = [
            (parser, target, CopyDetector(encoder.task == "regression", parser.name.startswith(f"{label.name}_")))
            for parser in self._parsers
            if parser.column and parser.column.kind != "text" and parser.is_scalar and parser.forced_type is None
            for target, label in enumerate(self.labels.profiles.values())
        ]
        batches = self.rows.read()
        while candidates and (rows := next(batches, None)):
            labels = self.labels.encode(rows).reshape(len(rows), -1).astype(np.float64)
            if encoder.task != "regression":
                labels[labels < 0] = np.nan
            for parser, target, detector in candidates:
                _compare_with_labels(detector, parser, rows, labels[:, target])
            candidates = [candidate for candidate in candidates if not candidate[2].is_rejected]
        for parser, _, detector in candidates:
            if parser.column and detector.is_copy(is_numeric=parser.column.block == "dense"):
                flag = "--numeric" if parser.column.block == "dense" else "--categorical"
                parser.column, parser.ignore_reason = None, f"a copy of the label; {flag} keeps it"

    def describe(self, added_node_count: int) -> TableSchema:
        rows, roles, names = self.rows, self.roles, self.rows.names
        id_type = "integer" if self.id_index.all_integers else "text"
        id_detail = f"{added_node_count:,} more nodes have no row" if added_node_count else ""
        masks = [index for columns in roles.masks.values() for index in columns.values()]
        columns = [ColumnSchema(names[roles.id], "id", id_type, id_detail), *self.labels.describe()]
        columns += [ColumnSchema(names[index], "split", "roles") for index in roles.splits + self._inferred_splits]
        columns += [ColumnSchema(names[index], "split", "mask") for index in masks]
        is_stored = not rows.parts[0].range_index
        ignored = {index: reason for index, reason in roles.ignored.items() if is_stored or index != rows.index_column}
        for parser in self._parsers:
            if parser.column:
                columns.append(parser.describe())
            elif parser.index not in self._inferred_splits:
                ignored[parser.index] = parser.ignore_reason
        columns += [ColumnSchema(names[index], "ignored", "", reason) for index, reason in ignored.items()]
        layout = "a row for each label" if rows.grouped_rows else "a row for each node"
        return TableSchema("nodes", layout if rows.has_header else f"{layout}, no header", columns)

    def convert(self, extra_features: sp.csr_array | None) -> dict[str, np.ndarray]:
        """The second pass. Writes the labels and the features, and returns the roles of each split.

        `extra_features` has a row for each row of the table, and is appended to the sparse features.
        """
        writer, names = self._writer, self.rows.names
        splits: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        first_row = 0
        for rows in self.rows.read():
            writer.append("y_labels", self.labels.encode(rows))
            for index in self.roles.splits:
                splits[names[index].casefold()].append(parse_roles(rows, index, names[index]))
            for name, column_by_role in self.roles.masks.items():
                splits[name].append(parse_masks(rows, column_by_role, names))
            for index in self._inferred_splits:
                splits[names[index].casefold()].append(parse_roles(rows, index, names[index]))
            append_features(writer, self._parsers, rows, extra_features, first_row)
            first_row += len(rows)
        return {name: np.concatenate(roles) for name, roles in splits.items()}


def reject_totals_row(id_index: IdIndexWriter, last_rows: RowBatch, delimiter: str | None) -> None:
    """Raise if a text table, whose ids have all been added, ends with a spreadsheet's row of totals."""
    if delimiter and re.fullmatch(r"(grand )?(totals?|sum):?", id_index.get_id_text(id_index.count - 1).casefold()):
        raise PathGCNError(
            f"{last_rows.format_location(len(last_rows) - 1)} looks like a row of totals. Remove it or, if it is a "
            "node, move it up."
        )


def _compare_with_labels(detector: CopyDetector, parser: FeatureParser, rows: RowBatch, labels: np.ndarray) -> None:
    """`labels` is NaN where missing."""
    if parser.column and parser.column.block == "dense":
        values = parser.parse_scalars(rows)
        is_present = np.isfinite(values)
    else:
        values = parser.encode_categories(rows.columns[parser.index])
        is_present = values >= 0
    compared = np.flatnonzero(is_present & ~np.isnan(labels))
    for block in (compared[:_SAMPLE_ROWS], compared[_SAMPLE_ROWS:]):
        if not detector.is_rejected:
            detector.update(labels[block], values[block])


def scan_node_table(writer: StageWriter, rows: NodeRows, settings: PreprocessSettings, memory: int) -> NodeTable:
    """The first pass, which writes the id index. With `--task multilabel`, a node may have a row for each label."""
    table = NodeTable(rows, settings, writer, memory)
    error = table.try_scan()
    if error and settings.task == "multilabel" and len(table.roles.labels) == 1 and table.has_scalar_cells:
        require_memory(128 * table.id_index.count * len(table.rows.names), memory, rows.path)
        for name in list(writer.layout):
            writer.discard(name)
        table = NodeTable(table.rows.group_labels(table.roles.labels[0], table.roles.ignored), settings, writer, memory)
        error = table.try_scan()
    if error:
        raise error
    table.fit()
    return table
