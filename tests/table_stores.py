"""Stores from pandas tables, and their contents as pandas tables."""

import numpy as np
import pandas as pd

from pathgcn.pipeline import Store, preprocess


def write_store(path, edges, nodes=None, **options):
    """`edges` and `nodes` are tables, which are saved as CSV beside `path`, or paths."""
    sources = {"edges": edges, "nodes": nodes}
    for name, table in sources.items():
        if isinstance(table, pd.DataFrame):
            sources[name] = path.with_name(f"{path.name}-{name}.csv")
            table.to_csv(sources[name], index=False)
    preprocess(sources["edges"], path, nodes=sources["nodes"], walk_sets=1, walks=2, **options)
    return Store.open(path)


def read_ids(store):
    tables = (store.shard("graph", shard).read_table() for shard in range(store.shard_count))
    return [value for table in tables for value in table["id"].to_pylist()]


def read_features(store):
    """By id. A category's column is named `COLUMN=VALUE`, and that of a vector `COLUMN=INDEX`."""
    names = []
    for column in sorted(store.feature_columns, key=lambda column: column.block == "sparse"):
        is_number = column.width == 1 and not column.categories
        names += (
            [column.name] if is_number else [f"{column.name}={key}" for key in column.categories or range(column.width)]
        )
    blocks = map(store.read_features, range(store.shard_count))
    values = np.vstack([np.hstack([dense, sparse.toarray()]) for dense, sparse in blocks])
    return pd.DataFrame(values, read_ids(store), names)


def read_columns(store, table_name):
    """The schema of each column of a source table, by name."""
    return {
        column.name: column for table in store.schema.tables if table.name == table_name for column in table.columns
    }
