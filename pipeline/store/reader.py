"""Read a store. `docs/store.md` describes the format."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.storage import Directory, compute_digest
from pathgcn.pipeline.graph.csr import Adjacency
from pathgcn.pipeline.store.manifest import BUILD_REQUEST, MANIFEST, FeatureSchema, LabelSchema, Manifest
from pathgcn.pipeline.store.shard import REPAIR_HINT, Shard, open_shard, to_numpy

NONE, TRAIN, VALID, TEST = range(4)  # A node's or graph's role in a split.


def has_label(labels: np.ndarray) -> np.ndarray:
    """Which rows have at least one label. A missing label is -1, or NaN in regression."""
    is_present = ~np.isnan(labels) if labels.dtype.kind == "f" else labels >= 0
    return np.asarray(is_present if is_present.ndim == 1 else is_present.any(1))


class Store:
    """A complete store. Nodes are renumbered so that shard i holds `bounds[i]:bounds[i + 1]`."""

    def __init__(self, directory: Directory, manifest: Manifest, layout: str = "whole") -> None:
        self.directory = directory
        self.manifest = manifest
        self.parts = manifest.layouts[layout]
        self.metric = manifest.metric
        self.schema = manifest.schema or None
        self._feature_schema = msgspec.convert(self.parts["features"].metadata, FeatureSchema)
        self.feature_columns = self._feature_schema.columns
        label_schema = msgspec.convert(self.parts["labels"].metadata, LabelSchema)
        self.task: str | None = label_schema.task
        self.level: str = label_schema.level
        self.classes = label_schema.classes
        self.splits = label_schema.splits
        self.walk_length = manifest.resolved.walk_length
        self.walk_count = manifest.resolved.walks
        self.walk_set_count = manifest.resolved.walk_sets
        self.shard_sizes = self.get_counts("graph", "nodes")
        self.bounds = np.concatenate([[0], np.cumsum(self.shard_sizes)])
        self.shard_count, self.node_count = len(self.shard_sizes), int(self.bounds[-1])
        self.arc_count = int(self.get_counts("graph", "arcs").sum())
        self.graph_count = int(self.get_counts("graph", "graphs").sum()) or 1
        self.has_no_cut_edges = not self.get_counts("graph", "leaving").any()

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "Store":
        directory = Directory(location)
        if not directory.exists(MANIFEST):
            if any(name == BUILD_REQUEST or name.startswith("graph-") for name in directory.list_names()):
                raise PathGCNError(
                    f"The store {directory} is incomplete: it has no {MANIFEST}. Run the same `pathgcn preprocess` "
                    "command again to finish it."
                )
            raise PathGCNError(
                f"There is no store at {directory}. Make one with `pathgcn preprocess SOURCE --out STORE`."
            )
        try:
            return cls(directory, directory.read_struct(MANIFEST, Manifest))
        except CorruptDataError as error:
            raise CorruptDataError(f"{error} {REPAIR_HINT}") from None

    @cached_property
    def training(self) -> "Store":
        """What training reads: in an inductive store the training subgraph, and otherwise the store itself."""
        return Store(self.directory, self.manifest, "training") if "training" in self.manifest.layouts else self

    @property
    def digest(self) -> str:
        part_digests = {
            layout: {name: part.digest for name, part in parts.items()}
            for layout, parts in self.manifest.layouts.items()
        }
        return compute_digest(part_digests)

    def get_part_digest(self, part: str) -> str:
        """The digest of a part such as `graph` or `walks-0`, or "" if the store lacks it."""
        return self.parts[part].digest if part in self.parts else ""

    def get_counts(self, part: str, name: str) -> np.ndarray:
        """The `ShardEntry` field `name` of each shard."""
        return np.array(self.parts[part].get_counts(name), np.int64)

    def get_labelled_counts(self, split: str, role: int) -> np.ndarray:
        """Labelled nodes or graphs of that role in each shard."""
        return self.get_counts("labels", "labelled")[:, self.splits.index(split), role]

    def get_feature_width(self, block: str) -> int:
        return self._feature_schema.get_width(block)

    def shard(self, part: str, index: int) -> Shard:
        return open_shard(self.directory, self.parts[part], index)

    def read_adjacency(self, index: int, rows: np.ndarray | None = None) -> Adjacency:
        """All or some of the shard's `rows`, with neighbours in the store's numbering."""
        return self.shard("graph", index).read_adjacency(rows)

    def read_degrees(self, index: int, rows: np.ndarray | None = None) -> np.ndarray:
        return np.diff(self.shard("graph", index).read_offsets(rows)[0])

    def read_walks(self, index: int, walk_set: int) -> np.ndarray:
        return self.shard(f"walks-{walk_set}", index).read_array("walks")

    def read_features(self, index: int, rows: np.ndarray | None = None) -> tuple[np.ndarray, sp.csr_array]:
        """Of all the shard's nodes, or of its `rows`."""
        shard, sparse_width = self.shard("features", index), self.get_feature_width("sparse")
        row_count = int(self.shard_sizes[index]) if rows is None else len(rows)
        has_dense = self.get_feature_width("dense")
        dense = shard.read_array("dense", rows) if has_dense else np.empty((row_count, 0), np.float32)
        if not sparse_width:
            return dense, sp.csr_array((row_count, 0), dtype=np.float32)
        indptr, entries = shard.read_offsets(rows)
        arrays = shard.read_array("values", entries), shard.read_array("indices", entries), indptr
        sparse = sp.csr_array(arrays, shape=(row_count, sparse_width))
        sparse.check_format()
        return dense, sparse

    def read_labels(self, index: int, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Each node's or graph's label, and its role in the split."""
        table = self.shard("labels", index).read_table()
        return to_numpy(table["label"]), to_numpy(table["roles"])[:, self.splits.index(split)]

    def read_graph_index(self, index: int) -> np.ndarray:
        """For a store of many graphs, each node's graph, numbered from 0 in the shard."""
        graph_ids = to_numpy(self.shard("graph", index).read_table()["graph"])
        return np.cumsum(np.diff(graph_ids, prepend=-1) != 0) - 1

    def verify_checksums(self) -> list[str]:
        """Read every file, and return an error message for each that is missing or corrupt."""
        views = {self, self.training}
        shards = [view.shard(part, index) for view in views for part in view.parts for index in range(view.shard_count)]
        with ThreadPoolExecutor(8) as pool:
            return sorted(error for errors in pool.map(Shard.verify_checksums, shards) for error in errors)

    def summarize(self) -> dict[str, Any]:
        steps = self.node_count * (self.walk_length - 1) * self.walk_count
        leaving_steps = self.get_counts("walks-0", "leaving").sum() if self.walk_set_count else 0
        entries = [entry for part in self.manifest.list_parts() for entry in part.shards]
        return {
            "nodes": self.node_count,
            "arcs": self.arc_count,
            "features": self.get_feature_width("dense") + self.get_feature_width("sparse"),
            "classes": 0 if self.task == "regression" else len(self.classes),
            "graphs": self.graph_count,
            "shards": self.shard_count,
            "largest_shard": int(self.shard_sizes.max()),
            "task": f"{self.level} {self.task}" if self.task else None,
            "splits": self.splits,
            "inductive": self.training is not self,
            "walk_length": self.walk_length,
            "walks": self.walk_count,
            "walk_sets": self.walk_set_count,
            "arcs_leaving_shard": float(self.get_counts("graph", "leaving").sum() / max(self.arc_count, 1)),
            "walk_steps_leaving_shard": float(leaving_steps / steps),
            "bytes": sum(size for entry in entries for size, _ in entry.files.values()),
            "digest": self.digest,
            "schema": msgspec.to_builtins(self.schema),
        }
