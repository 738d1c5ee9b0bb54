"""The role of each column of a node table, from the flags and the names. Columns are identified by their index."""

from dataclasses import dataclass

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.files import split_words
from pathgcn.pipeline.sources.tabular.cells import is_number_text
from pathgcn.pipeline.sources.tabular.node_rows import ID_NAME, LABEL_NAME, NodeRows, split_typed_name
from pathgcn.pipeline.sources.tabular.split_columns import find_mask_columns
from pathgcn.pipeline.sources.tabular.table import is_pandas_index


@dataclass(frozen=True)
class ColumnRoles:
    id: int
    labels: list[int]
    splits: list[int]
    masks: dict[str, dict[int, int]]  # For each split, the mask column of each role.
    ignored: dict[int, str]  # With the reason.
    candidates: list[int]  # The other columns, which are features unless their values rule that out.
    forced_types: dict[int, str]  # `categorical`, `numeric`, `vector`, `text` or `date`: the flag that names it.


def _require_at_most_one(table: NodeRows, candidates: list[int], role: str) -> None:
    if len(candidates) > 1:
        names = [table.names[index] for index in candidates]
        raise PathGCNError(f"{table.path}: any of {names} may be the {role}. Choose with --{role}.")


def _select_id_column(table: NodeRows, selector: str | None) -> int:
    if selector:
        return table.find_column(selector, "--id")
    if not table.has_header:
        return 0
    candidates = table.match_columns(ID_NAME)
    candidates = [index for index in candidates if split_typed_name(table.names[index])[1] == "id"] or candidates
    _require_at_most_one(table, candidates, "id")
    if candidates:
        return candidates[0]
    if table.index_column is None:
        if split_words(table.names[0])[1:][-1:] == ["id"] and 0 not in table.reserved_columns.values():
            return 0  # Such as `account_id`. The edges' ends are checked against it.
        raise PathGCNError(
            f"{table.path}: none of the columns {table.names[:20]} is named id. Name the id column with --id. If that "
            "row is a title, remove it; if it is a node, add --no-node-header."
        )
    return table.index_column


def _select_unnamed_label_column(table: NodeRows, candidates: list[int]) -> list[int]:
    """Without a header, the label is the only other column, or the last one if it is text after numbers."""
    first_row = table.parts[0].names
    is_number = [is_number_text(first_row[index]) for index in candidates]
    if len(candidates) <= 1 or (all(is_number[:-1]) and not is_number[-1]):
        return candidates[-1:]
    raise PathGCNError(
        f"{table.path} seems to have no header: its first row is {first_row[:8]}. Give the label's column number with "
        "--label, or --label none. If that row is the header, name the id column with --id."
    )


def _select_label_columns(table: NodeRows, selector: str | None, excluded: set[int]) -> list[int]:
    if selector == "none":
        return []
    if selector:
        return table.select_columns(selector, "--label")
    if not table.has_header:
        return _select_unnamed_label_column(table, sorted(set(range(len(table.names))) - excluded))
    candidates = [index for index in table.match_columns(LABEL_NAME) if index not in excluded]
    # A coordinate and Neo4j's node type give way to any other candidate.
    secondary = set(table.match_columns("y")) if table.match_columns("x") else set()
    secondary |= {index for index in candidates if split_typed_name(table.names[index])[1] == "label"}
    candidates = [index for index in candidates if index not in secondary] or candidates
    _require_at_most_one(table, candidates, "label")
    return candidates


def _select_forced_types(table: NodeRows, settings: PreprocessSettings) -> dict[int, str]:
    forced_types: dict[int, str] = {}
    for name in ("categorical", "numeric", "vector", "text", "date"):
        for index in table.select_columns(getattr(settings, name), f"--{name}"):
            if forced_types.setdefault(index, name) != name:
                raise PathGCNError(
                    f"--{forced_types[index]} and --{name} both name the column {table.names[index]!r}. Keep one."
                )
    return forced_types


def assign_roles(table: NodeRows, settings: PreprocessSettings) -> ColumnRoles:
    forced_types = _select_forced_types(table, settings)
    ignored = {
        index: "pandas index" if is_pandas_index(name) else "Neo4j's IGNORE"
        for index, name in enumerate(table.names)
        if (is_pandas_index(name) or split_typed_name(name)[1] == "ignore") and index not in forced_types
    }
    ignored |= dict.fromkeys(table.select_columns(settings.ignore, "--ignore"), "--ignore")
    ignored |= {index: f"--{role}-column" for role, index in table.reserved_columns.items()}
    id_column = _select_id_column(table, settings.id)
    named_splits = table.match_columns("split")
    splits = table.select_columns(settings.split_column, "--split-column") or named_splits
    numeric = {index for index, name in forced_types.items() if name != "categorical"}
    labels = _select_label_columns(table, settings.label, {id_column, *splits, *ignored, *numeric})
    if id_column in labels or {id_column, *labels} & set(splits):
        raise PathGCNError(f"{table.path}: --id, --label and --split-column must name different columns.")
    assigned = {id_column, *labels, *splits}
    masks = find_mask_columns(table, {*assigned, *ignored, *forced_types})
    assigned |= {index for columns in masks.values() for index in columns.values()}
    ignored |= dict.fromkeys(named_splits, "not in --split-column")
    ignored = {index: reason for index, reason in ignored.items() if index not in assigned}
    candidates = [index for index in range(len(table.names)) if index not in assigned and index not in ignored]
    if table.has_header:
        candidates.sort(key=lambda index: table.names[index].casefold())
    return ColumnRoles(id_column, labels, splits, masks, ignored, candidates, forced_types)
