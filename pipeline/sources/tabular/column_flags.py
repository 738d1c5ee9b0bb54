"""Divide the columns that flags such as --ignore name between the node table and the edge tables."""

import dataclasses
from collections.abc import Collection
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.edge_columns import EDGE_COLUMN_PREFIX
from pathgcn.pipeline.sources.tabular.edge_layout import EdgeLayout

COLUMN_FLAGS = ("ignore", "categorical", "numeric", "date")


def divide_column_flags(
    settings: PreprocessSettings, node_names: Collection[str] | None, edge_names: Collection[str]
) -> tuple[PreprocessSettings, dict[str, str]]:
    """The settings for the node table, and the flag that names each edge column. All names are case-folded.

    A name that both tables have means both columns in --ignore, and otherwise the node table's, so that keeping one
    never keeps a leak in the other. `edges.NAME` means the edge column. `node_names` is None without a node table.
    """
    node_selectors: dict[str, Any] = {}
    flag_by_column: dict[str, str] = {}
    for flag in COLUMN_FLAGS:
        if not (selector := getattr(settings, flag)):
            continue
        is_one_name = selector.casefold() in (node_names or ()) or selector.casefold() in edge_names
        node_items = []
        for item in [selector] if is_one_name else selector.split(","):
            name = item.strip().casefold()
            is_node_column = node_names is not None and (name in node_names or name.isdecimal())
            if name not in edge_names and not is_node_column:
                name = name.removeprefix(EDGE_COLUMN_PREFIX)
            if name.isdecimal() and not is_node_column:
                name = f"column {name}"
            is_edge_column = name in edge_names and (not is_node_column or (flag == "ignore" and not name.isdecimal()))
            if is_edge_column and flag_by_column.setdefault(name, flag) not in (flag, "ignore"):
                raise PathGCNError(f"--{flag_by_column[name]} and --{flag} both name the column {item!r}. Keep one.")
            if is_node_column or not is_edge_column:
                node_items.append(item)
        if node_items and node_names is None:
            raise PathGCNError(
                f"The edges have no column {node_items[0]!r} for --{flag}. A column of nodes needs a node table, given "
                "with --nodes."
            )
        node_selectors[flag] = ",".join(node_items) or None
    return dataclasses.replace(settings, **node_selectors), flag_by_column


def require_edge_columns(flag_by_column: dict[str, str], layouts: list[EdgeLayout], names: Collection[str]) -> None:
    """Raise if a flag would have no effect: it names an edge column that is not among the `names` of candidates."""
    usable_names = set(names)
    for layout in layouts:
        usable_names |= {f"column {index + 1}" for index, name in enumerate(layout.names) if name.casefold() in names}
    for name, flag in flag_by_column.items():
        if name not in usable_names:
            raise PathGCNError(
                f"--{flag} names {name!r}, which is not a column of the edges besides their ends, weight and graph. "
                "Leave it out; --weight-column none turns off weights."
            )
