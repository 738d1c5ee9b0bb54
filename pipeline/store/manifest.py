"""The typed records of a store's manifest. `docs/store.md` describes the format.

Digests and checksums cover the JSON form of these records, so a change to a key or a default is a new format.
"""

import itertools
from typing import Any, Literal

import msgspec

from pathgcn.pipeline.store.source_schema import SourceSchema

MANIFEST = "manifest.json"
BUILD_REQUEST = "building.json"

type TaskName = Literal["multiclass", "multilabel", "regression"]
type LabelLevel = Literal["node", "graph"]
type FeatureKind = Literal["vector", "indices", "category", "hashed", "text", "date", "time"]
type FeatureBlock = Literal["dense", "sparse"]


class FeatureColumn(msgspec.Struct, frozen=True):
    """A group of feature columns. In the dense block, NaN is a missing value.

    - `vector`: a fixed number of numbers. `indices`: any number of them. `category`: one-hot, by `categories`.
    - `hashed`: one-hot, by the hash of the category. `text`: the counts of words and word pairs, by hash.
    - `date`: days since 1970, then seconds since midnight. `time`: seconds since midnight.
    """

    name: str
    kind: FeatureKind
    width: int
    block: FeatureBlock
    categories: list[str] | None


class FeatureSchema(msgspec.Struct, frozen=True):
    """The metadata of the `features` part."""

    columns: list[FeatureColumn]

    def get_width(self, block: str) -> int:
        return sum(column.width for column in self.columns if column.block == block)

    def list_spans(self, block: str) -> list[tuple[FeatureColumn, range]]:
        """The block's groups of columns, each with its indices in the block."""
        columns = [column for column in self.columns if column.block == block]
        starts = itertools.accumulate((column.width for column in columns), initial=0)
        return [(column, range(start, start + column.width)) for column, start in zip(columns, starts, strict=False)]


class LabelSchema(msgspec.Struct, frozen=True):
    """The metadata of the `labels` part."""

    task: TaskName | None  # None if no row has a label.
    level: LabelLevel
    classes: list[Any]  # The names of the classes or regression targets: all integers or all strings.
    splits: list[str]  # The default split is the first.


class ShardEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One shard of one part. Each kind of part sets its own counts."""

    files: dict[str, tuple[int, str]]  # Each file's size and checksum.
    digest: str  # Covers the values, not their encoding.
    nodes: int | None = None
    arcs: int | None = None
    graphs: int | None = None
    leaving: int | None = None  # Arcs or walk steps that end outside the shard.
    entries: int | None = None  # Stored values of the sparse features.
    labelled: list[list[int]] | None = None  # Labelled rows, [split, role].


class Part(msgspec.Struct, frozen=True, rename={"directory_name": "folder", "metadata": "meta"}):
    """The graph, the features, the labels or one walk set."""

    directory_name: str
    digest: str
    metadata: dict[str, Any]  # The JSON form of a `FeatureSchema` or a `LabelSchema`; otherwise empty.
    shards: list[ShardEntry]

    def get_counts(self, name: str) -> list[Any]:
        """The `ShardEntry` field `name` of each shard."""
        return [getattr(entry, name) for entry in self.shards]


class BuildRequest(msgspec.Struct, frozen=True):
    """The inputs that determine a store."""

    given: dict[str, Any]  # The fields of `PreprocessSettings` in the release that wrote it, except the paths.
    sources: dict[str, str]  # The checksum of each input.
    memory: int


class ResolvedSettings(msgspec.Struct, frozen=True):
    """The values of the settings whose defaults depend on the data."""

    walk_length: int
    walks: int
    walk_sets: int
    shard_nodes: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """A complete store: its build request and its parts."""

    format: Literal["pathgcn-store"] = "pathgcn-store"
    given: dict[str, Any]
    sources: dict[str, str]
    memory: int
    resolved: ResolvedSettings
    dataset: str
    metric: str | None
    layouts: dict[str, dict[str, Part]]  # `whole`, and in an inductive store `training`; then parts by name.
    schema: SourceSchema | msgspec.UnsetType = msgspec.UNSET  # Absent in a store that predates this field.

    @property
    def request(self) -> BuildRequest:
        return BuildRequest(self.given, self.sources, self.memory)

    def list_parts(self) -> list[Part]:
        return [part for layout in self.layouts.values() for part in layout.values()]
