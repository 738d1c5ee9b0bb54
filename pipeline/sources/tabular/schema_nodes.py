"""A node table of new data, whose columns are found and parsed by a model's schema."""

import dataclasses
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.values import format_names
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.input_schema import InputSchema
from pathgcn.pipeline.sources.labels import LabelEncoder
from pathgcn.pipeline.sources.tabular.cell_parser import append_features
from pathgcn.pipeline.sources.tabular.multipart import list_part_files
from pathgcn.pipeline.sources.tabular.node_rows import ID_NAME, NodeRows, split_typed_name
from pathgcn.pipeline.sources.tabular.node_table import reject_totals_row
from pathgcn.pipeline.sources.tabular.schema_cells import UnseenValues
from pathgcn.pipeline.sources.tabular.table import Table, is_pandas_index
from pathgcn.pipeline.store.manifest import FeatureColumn


def open_node_file(path: Path, schema: InputSchema) -> NodeRows:
    """A text file has a header if its first row names a column of the training table, and otherwise as that did."""
    has_header = None
    if any(map(schema.has_node_column, Table.open(list_part_files(path)[0], schema.settings.comments).names)):
        has_header = True
    elif schema.node_parsers or schema.has_numbered_nodes:
        has_header = not schema.has_numbered_nodes
    return NodeRows.open(path, schema.replace_settings(id=None, graph_column=None, node_header=has_header))


def open_node_frame(table: Table, schema: InputSchema) -> NodeRows:
    """pandas numbers the columns of a file without a header from 0."""
    names = table.names
    if schema.has_numbered_nodes:
        names = [f"column {int(name) + 1}" if name.isdecimal() else name for name in names]
    return NodeRows(Path(table.path), [table], names, True, table.find_pandas_index())


def _find_named_column(rows: NodeRows, name: str) -> int | None:
    """Neo4j's `age:int` and `age` are one column."""
    index = rows.column_by_name.get(name.casefold())
    base_name = split_typed_name(name)[0]
    return rows.column_by_name.get(base_name) if index is None and base_name else index


def _find_id_column(rows: NodeRows, schema: InputSchema) -> int:
    """An unnamed index may be mere row numbers, so it holds the ids only if it did in training."""
    name = schema.id_column.name if schema.id_column else schema.settings.id
    if name and not is_pandas_index(name) and (index := _find_named_column(rows, name)) is not None:
        return index
    candidates = [index for index in rows.match_columns(ID_NAME) if not schema.has_node_column(rows.names[index])]
    may_be_index = name is None or is_pandas_index(name)
    if len(candidates) == 1:
        return candidates[0]
    if not rows.has_header:
        return rows.find_column(schema.settings.id or "1", "--id")
    if may_be_index and rows.index_column is not None:
        return rows.index_column
    raise PathGCNError(
        f"{rows.path} lacks the id column {'id' if may_be_index else name!r}. Its columns are {rows.names[:20]}."
    )


class SchemaNodeTable:
    """Reads only the id, the graph and the model's features. Labels, splits and other columns are ignored."""

    def __init__(
        self,
        writer: StageWriter,
        rows: NodeRows,
        schema: InputSchema,
        unseen: UnseenValues,
        has_qualified_ids: bool,
        memory: int,
    ) -> None:
        indices = [_find_named_column(rows, parser.name) for parser in schema.node_parsers]
        self.id_column = _find_id_column(rows, schema)
        self._parsers = [
            parser.bind(index, rows.delimiter, unseen)
            for parser, index in zip(schema.node_parsers, indices, strict=True)
            if index is not None
        ]
        missing = [parser.name for parser, index in zip(schema.node_parsers, indices, strict=True) if index is None]
        reserved = {}
        if graph_name := schema.settings.graph_column:
            if not graph_name.isdecimal() and _find_named_column(rows, graph_name.strip()) is None:
                missing.append(graph_name)
            else:
                reserved["graph"] = rows.find_column(graph_name, "--graph-column")
        if missing:
            raise PathGCNError(
                f"{rows.path} lacks the column{'s' * (len(missing) > 1)} {format_names(missing)}, which the model "
                f"reads. Its columns are {rows.names[:20]}."
            )
        selected = {parser.index: parser.keeps_text for parser in self._parsers}
        self.rows = dataclasses.replace(
            rows,
            reserved_columns=reserved,
            qualified_id_column=self.id_column if has_qualified_ids else None,
            selected_columns=selected | dict.fromkeys((self.id_column, *reserved.values()), False),
        )
        self.encoder, self.may_omit_nodes = LabelEncoder(), schema.has_only_labels
        self.id_index = IdIndexWriter(writer, str(rows.path), memory, schema.has_text_ids)
        self._index_ids()

    @property
    def feature_columns(self) -> list[FeatureColumn]:
        return [parser.column for parser in self._parsers]

    def _index_ids(self) -> None:
        id_index, index = self.id_index, self.id_column
        id_rows = self.rows.select_only(index, *self.rows.reserved_columns.values())
        for rows in id_rows.read():
            id_index.add(rows.parse_ids(index, self.rows.names[index]))
        if not id_index.count:
            raise PathGCNError(f"{self.rows.path} is empty: it has columns but no nodes.")
        reject_totals_row(id_index, rows, self.rows.delimiter)
        if duplicate_rows := id_index.finish():
            first, second = (self._format_location(id_rows, row) for row in duplicate_rows)
            raise PathGCNError(
                f"{second}: the id {id_index.get_id_text(duplicate_rows[1])!r} is repeated from {first}. Keep one row "
                "for each node."
            )

    @staticmethod
    def _format_location(id_rows: NodeRows, row: int) -> str:
        for rows in id_rows.read():
            if row < len(rows):
                break
            row -= len(rows)
        return rows.format_location(row)

    def convert(self, extra_features: sp.csr_array | None) -> dict[str, np.ndarray]:
        """Write the features, and a missing label for each row. There are no splits to return."""
        writer, first_row = self.id_index.writer, 0
        for rows in self.rows.read():
            writer.append("y_labels", self.encoder.encode_unlabelled(len(rows)))
            append_features(writer, self._parsers, rows, extra_features, first_row)
            first_row += len(rows)
        return {}
