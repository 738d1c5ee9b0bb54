"""A seeded graph with communities, skewed degrees, shuffled ids and noisy features, written in bounded memory."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import Options, define_option
from pathgcn.pipeline.common.scratch import StageWriter, require_disk
from pathgcn.pipeline.common.settings import MAX_CLASSES, MAX_NODES, PreprocessSettings
from pathgcn.pipeline.common.storage import compute_digest
from pathgcn.pipeline.sources.reader import Reader, Source
from pathgcn.pipeline.sources.schema import StagedSource
from pathgcn.pipeline.sources.tabular.staging import stage_tables

_BATCH_EDGES = 1 << 20
_BATCH_CELLS = 8 << 20


def is_synthetic_spec(text: str) -> bool:
    return text.startswith("synthetic:") or (text == "synthetic" and not os.path.exists(text))


def _parse_number(text: str) -> int | float:
    """A whole number such as `1e6` becomes an int."""
    value = float(text)
    if value >= 2**53:
        return int(text)  # The float is inexact.
    return int(value) if value.is_integer() else value


def _write_in_background[T](write: Callable[[T], object], batches: Iterable[T]) -> None:
    """Write each of `batches` while the next one is generated."""
    with ThreadPoolExecutor(1) as pool:
        pending = None
        for batch in batches:
            if pending:
                pending.result()
            pending = pool.submit(write, batch)
        if pending:
            pending.result()


@dataclass(frozen=True)
class Synthetic(Options):
    nodes: int = define_option(10_000, "Nodes.", low=2, high=MAX_NODES)
    degree: float = define_option(10.0, "Mean degree: there are nodes * degree / 2 edges.", low=0.01, high=10_000)
    features: int = define_option(32, "Feature columns.", high=65_536)
    classes: int = define_option(8, "Classes.", low=2, high=MAX_CLASSES)
    seed: int = define_option(0, "Seed.")

    @staticmethod
    def format_option_name(name: str) -> str:
        return name

    @classmethod
    def parse(cls, spec: str) -> Self:
        """Parse `synthetic:NAME=NUMBER,...`."""
        values: dict[str, int | float] = {}
        for item in filter(None, spec.partition(":")[2].split(",")):
            name, _, text = item.partition("=")
            try:
                values[name.strip()] = _parse_number(text)
            except ValueError:
                raise PathGCNError(
                    f"{spec}: {item!r} is not NAME=NUMBER. Try synthetic:nodes=10000,degree=10."
                ) from None
        try:
            return cls.from_mapping(values)
        except PathGCNError as error:
            raise PathGCNError(f"{spec}: {error}") from None

    @property
    def _edge_count(self) -> int:
        return max(round(self.nodes * self.degree / 2), 1)

    @property
    def _community_size(self) -> int:
        return max(min(1000, self.nodes // (4 * self.classes)), 1)

    @property
    def _id_stride(self) -> int:
        """Communities are ranges of node indices. The node with index i has the id `i * stride % nodes`."""
        return next(step for step in itertools.count(int(self.nodes * 0.618) + 1) if math.gcd(step, self.nodes) == 1)

    def write(self, directory: Path) -> tuple[Path, Path, Path | None]:
        """Write `edges.parquet`, `nodes.parquet` and `features.npy`.

        Four in five edges stay in a community, whose nodes mostly share a class. One node's features predict its class
        only weakly, so a model has to use the graph.
        """
        required_bytes = 12 * self._edge_count + self.nodes * (4 * self.features + 60)
        require_disk({directory: required_bytes}, "Ask for a smaller graph or move --scratch.")
        edge_file, node_file = directory / "edges.parquet", directory / "nodes.parquet"
        feature_file = directory / "features.npy"
        rng = np.random.default_rng(self.seed)
        self._write_edges(edge_file, rng)
        self._write_nodes(node_file, feature_file, rng)
        return edge_file, node_file, feature_file if self.features else None

    def _write_edges(self, path: Path, rng: np.random.Generator) -> None:
        node_count, community_size, stride = self.nodes, self._community_size, self._id_stride
        schema = pa.schema({"source": pa.int64(), "target": pa.int64()})

        def generate_batches() -> Iterator[pa.Table]:
            for low in range(0, self._edge_count, _BATCH_EDGES):
                count = min(_BATCH_EDGES, self._edge_count - low)
                source = rng.integers(node_count, size=count)
                random_community = rng.integers(node_count, size=count) // community_size
                community = np.where(rng.random(count) < 0.8, source // community_size, random_community)
                offset = (community_size * rng.random(count) ** 2).astype(np.int64)  # Skews the degrees.
                target = np.minimum(community * community_size + offset, node_count - 1)
                yield pa.table([source * stride % node_count, target * stride % node_count], schema=schema)

        with pq.ParquetWriter(path, schema, use_dictionary=False) as file:
            _write_in_background(file.write_table, generate_batches())

    def _write_nodes(self, node_path: Path, feature_path: Path, rng: np.random.Generator) -> None:
        node_count, width = self.nodes, self.features
        inverse_stride = pow(self._id_stride, -1, node_count)
        centres = rng.standard_normal((self.classes, width), np.float32) / max(width, 1) ** 0.5
        batch_size = max(_BATCH_CELLS // max(width, 8), 1)
        schema = pa.schema({"id": pa.int64(), "label": pa.int64()})
        with pq.ParquetWriter(node_path, schema) as node_file, open(feature_path, "wb") as feature_file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (node_count, width)}
            np.lib.format.write_array_header_1_0(feature_file, header)
            for low in range(0, node_count, batch_size):
                ids = np.arange(low, min(low + batch_size, node_count))
                community_class = ids * inverse_stride % node_count // self._community_size % self.classes
                is_typical = rng.random(len(ids)) < 0.9
                labels = np.where(is_typical, community_class, rng.integers(self.classes, size=len(ids)))
                node_file.write_table(pa.table([ids, labels], schema=schema))
                feature_file.write((centres[labels] + rng.standard_normal((len(ids), width), np.float32)).tobytes())


class SyntheticReader(Reader[Synthetic]):
    def detect(self, location: object, settings: PreprocessSettings) -> Source[Synthetic] | None:
        if not isinstance(location, str) or not is_synthetic_spec(location):
            return None
        synthetic = Synthetic.parse(location)
        return Source(synthetic, settings, fingerprints={"the source": compute_digest(synthetic.as_dict())})

    def stage(self, writer: StageWriter, source: Source[Synthetic], memory: int) -> StagedSource:
        edge_file, node_file, feature_file = source.handle.write(writer.path)
        features = str(feature_file) if feature_file else None
        settings = replace(source.settings, nodes=str(node_file), features=features, task="multiclass")
        return stage_tables(writer, [edge_file], settings, memory, is_generated=True)
