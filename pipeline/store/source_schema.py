"""How `preprocess` interpreted a source. The manifest records it, and `preprocess` and `info` print it."""

import itertools

import msgspec

_MAX_LISTED_COLUMNS = 8  # Of each role.
_MAX_LISTED_CLASSES = 20


class ColumnSchema(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    role: str  # `id`, `label`, `split`, `feature`, `source`, `target`, `weight`, `graph`, `time` or `ignored`.
    type: str = ""
    detail: str = ""  # Such as the number of categories, or why the column is ignored.
    date_order: str = ""  # Of a date feature, if a flag or its cells settled it.
    has_lists: bool = False  # Whether a feature's cells are vectors or sets of categories.


class TableSchema(msgspec.Struct, frozen=True):
    name: str  # `edges`, `nodes`, `features` or, for a source that is not a table, `graph`.
    layout: str
    columns: list[ColumnSchema]


class LabelCounts(msgspec.Struct, frozen=True):
    classes: dict[str, int]  # The rows of each class; in regression, the rows that have each target.
    unlabelled: int
    missing_markers: list[str]  # The values that were read as missing labels.


class SourceSchema(msgspec.Struct, frozen=True):
    tables: list[TableSchema]
    labels: LabelCounts


def _escape(text: str) -> str:
    """Names come from the source, and may hold line breaks or a terminal's control codes."""
    return text if text.isprintable() else repr(text)


def _format_table(table: TableSchema) -> list[str]:
    roles = list(dict.fromkeys(column.role for column in table.columns))
    columns = sorted(table.columns, key=lambda column: roles.index(column.role))
    rows = []
    for role, group in itertools.groupby(columns, lambda column: column.role):
        cells = [(_escape(column.name), role, column.type, column.detail) for column in group]
        rows += cells[:_MAX_LISTED_COLUMNS]
        if len(cells) > _MAX_LISTED_COLUMNS:
            rows.append((f"{len(cells) - _MAX_LISTED_COLUMNS:,} more", role, "", ""))
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows]
    return [f"{table.name}: {table.layout}", *lines]


def _format_labels(labels: LabelCounts) -> str:
    counts = [f"{_escape(name)} ({count:,})" for name, count in labels.classes.items()]
    text = ", ".join(counts[:_MAX_LISTED_CLASSES]) or "none"
    if len(counts) > _MAX_LISTED_CLASSES:
        text += f" and {len(counts) - _MAX_LISTED_CLASSES:,} more"
    markers = f"; read as missing: {', '.join(labels.missing_markers)}" if labels.missing_markers else ""
    return f"labels: {text}; {labels.unlabelled:,} unlabelled{markers}"


def format_schema(schema: SourceSchema) -> str:
    """A short table: long lists of columns and classes are truncated."""
    return "\n".join([*itertools.chain.from_iterable(map(_format_table, schema.tables)), _format_labels(schema.labels)])
