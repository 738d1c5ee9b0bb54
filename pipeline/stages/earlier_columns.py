"""Read a node table as an earlier release did, to repair or extend the store that it made."""

import dataclasses

import msgspec

from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.store.manifest import FeatureSchema, Manifest

# How a schema describes the text columns that were left out, and that may now be dates, free text or hashed.
_IGNORE_REASONS = ("almost no repeats", "over ", "--ignore")


def restore_column_types(settings: PreprocessSettings, published: Manifest) -> PreprocessSettings:
    """`settings` with flags that keep booleans, dates and text as the categories or the ignored columns they were."""
    columns = msgspec.convert(published.layouts["whole"]["features"].metadata, FeatureSchema).columns
    tables = published.schema.tables if published.schema else []
    categorical = [column.name for column in columns if column.kind == "category" and column.name != "features"]
    ignored = [
        column.name
        for table in tables
        for column in table.columns
        if table.name == "nodes" and column.role == "ignored" and column.detail.startswith(_IGNORE_REASONS)
    ]

    def join_names(selector: str | None, names: list[str]) -> str | None:
        """A list cannot hold a name with a comma."""
        items = [selector or "", *(name for name in names if "," not in name)]
        return ",".join(filter(None, items)) or None

    return dataclasses.replace(
        settings, categorical=join_names(settings.categorical, categorical), ignore=join_names(settings.ignore, ignored)
    )
