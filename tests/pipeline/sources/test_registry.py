from pathlib import Path

import numpy as np
import pytest
from support import read_store_graph

from pathgcn.pipeline import preprocess
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources import registry
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["raw/ind.cora.graph", "edges.csv"], "PlanetoidReader"),
        (["geom_gcn/raw/out1_graph_edges.txt"], "GeomGcnReader"),
        (["train_graph.json"], "PpiReader"),
        (["toy_A.txt"], "TuReader"),
        (["adj_full.npz"], "GraphSaintReader"),
        (["raw/data.npz"], "OgbReader"),
        (["graph.npz", "README.txt", "_logs/run.csv", ".hidden.csv"], "NpzReader"),
        (["features.npz", "edges.csv"], "TableReader"),
    ],
)
def test_file_names_select_the_reader(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    reader, _ = registry.detect_source(tmp_path, PreprocessSettings())
    assert type(reader).__name__ == expected


class RingReader(MemoryGraphReader[Path]):
    """A `.ring` file holds the node count of a cycle."""

    def detect(self, location, settings):
        if isinstance(location, Path) and location.suffix == ".ring":
            return Source(location, settings, {"the source": location})
        return None

    def read(self, path, memory):
        nodes = np.arange(int(path.read_text()))
        return MemoryGraph(str(path), len(nodes), np.stack([nodes, np.roll(nodes, 1)]))


def test_a_listed_reader_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "READERS", [RingReader(), *registry.READERS])
    (tmp_path / "graph.ring").write_text("5")
    preprocess(tmp_path / "graph.ring", tmp_path / "store", walk_sets=1)
    neighbours = {node: set(row[2]) for node, row in read_store_graph(tmp_path / "store").items()}
    assert neighbours == {node: {(node - 1) % 5, (node + 1) % 5} for node in range(5)}
