"""Finish the labels and splits of a graph in tables, for --graph-column and --time-column too."""

from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.id_index import IdIndexWriter, compute_keys
from pathgcn.pipeline.sources.splits import ROLE_NAMES, split_by_time, write_splits
from pathgcn.pipeline.sources.tabular.graph_column import GraphGroups
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows
from pathgcn.pipeline.sources.tabular.time_column import read_times
from pathgcn.pipeline.store.manifest import LabelLevel

_TIME_SPLIT = "time"


class TableLabels(NamedTuple):
    level: LabelLevel
    splits: list[str]
    graphs: GraphGroups | None
    details: dict[str, str]  # What the schema says of the columns with the roles `graph` and `time`.


def _describe_time_split(roles: np.ndarray, times: np.ndarray) -> str:
    counts = np.bincount(roles, minlength=len(ROLE_NAMES) + 1)
    text = ", ".join(f"{counts[role]:,} {name}" for role, name in ROLE_NAMES.items())
    missing_count = int(np.isnan(times).sum())
    return f"{text}; {missing_count:,} without a time have no role" if missing_count else text


def write_table_labels(
    id_index: IdIndexWriter,
    table: NodeRows | None,
    given_splits: dict[str, np.ndarray],
    settings: PreprocessSettings,
    notes: list[str],
) -> TableLabels:
    """Write `y_roles`, and replace `y_labels` if they belong to graphs. `given_splits` covers the table's rows."""
    writer, node_count = id_index.writer, len(id_index.rows)
    splits = {name: np.pad(roles, (0, node_count - len(roles))) for name, roles in given_splits.items()}
    level: LabelLevel = "node"
    labels, row_order, graph_keys, details = writer.read("y_labels"), id_index.rows, None, {}
    graphs = GraphGroups.write(id_index, table, settings.graph_column) if settings.graph_column else None
    if graphs:
        if (graph_labels := graphs.try_group_labels(labels, settings.label_level)) is not None:
            level, labels = "graph", graph_labels
            row_order, graph_keys = np.arange(len(labels)), compute_keys(graphs.ids)[0]
            splits = {name: graphs.group_roles(roles, name) for name, roles in splits.items()}
            writer.discard("y_labels")
            writer.append("y_labels", labels)
        details["graph"] = f"{len(graphs.ids):,} graphs; labels by {level}"
    if table and settings.time_column:
        if _TIME_SPLIT in splits:
            raise PathGCNError(f"{table.path} has a split named {_TIME_SPLIT}, as that of --time-column is. Rename it.")
        times = read_times(table, table.reserved_columns["time"], settings.date_order)
        times = np.pad(times, (0, node_count - len(times)), constant_values=np.nan)
        if graphs and level == "graph":
            times = graphs.group_times(times)
        roles = split_by_time(times, labels, f"{table.path}, column {settings.time_column!r}")
        splits, details["time"] = {_TIME_SPLIT: roles} | splits, _describe_time_split(roles, times)
    names = write_splits(writer, labels, row_order, splits, settings, notes, level, graph_keys=graph_keys)
    return TableLabels(level, names, graphs, details)
