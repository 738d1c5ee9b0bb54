"""The raw directories that PyTorch Geometric's own data set classes parse.

Raw files are first copied to a temporary directory. The source is therefore never written to, no `processed/` file of
unknown origin is loaded, and Planetoid's pickles can be replaced by sanitized ones.
"""

import shutil
import tarfile
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.pyg import import_pyg
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.datasets.download import WEBKB_NAMES, WIKIPEDIA_NAMES, get_dataset_class
from pathgcn.pipeline.sources.datasets.layout import collect_files, find_raw_file
from pathgcn.pipeline.sources.datasets.pyg_data import MASK_NAMES, convert_pyg_data
from pathgcn.pipeline.sources.datasets.safe_pickle import copy_sanitized_pickle
from pathgcn.pipeline.sources.files import translate_read_errors
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source
from pathgcn.pipeline.sources.splits import build_roles
from pathgcn.pipeline.store.reader import TEST, TRAIN, VALID

_PPI_ARCHIVE = "ppi_raw.tar.xz"


def _open_dataset(dataset_class: Any, root: str, origin: Path, *args: Any) -> Any:
    """Construct one of PyG's data sets without log output. A missing raw file is an error instead of a download."""

    def raise_missing_files(dataset: Any) -> None:
        missing = [Path(path).name for path in dataset.raw_paths if not Path(path).exists()]
        raise PathGCNError(f"{origin} lacks {', '.join(missing[:5])}. Restore the data set's raw files.")

    overrides = {"download": raise_missing_files, "log": property(lambda _: False, lambda *_: None)}
    offline_class = type(dataset_class.__name__, (dataset_class,), overrides)
    with translate_read_errors(origin), warnings.catch_warnings(action="ignore"):
        return offline_class(root, *args)


class PlanetoidReader(MemoryGraphReader[tuple[Path, Path]]):
    """Cora, CiteSeer and PubMed. The handle is the source directory and its `ind.NAME.graph` file."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[tuple[Path, Path]] | None:
        if not isinstance(location, Path) or not (graph_file := find_raw_file(location, "ind.*.graph")):
            return None
        return Source((location, graph_file), settings, collect_files(location, ["ind.*", "*_split_*.npz"]))

    def read(self, handle: tuple[Path, Path], memory: int) -> MemoryGraph:
        directory, graph_file = handle
        name = graph_file.name.split(".")[1]
        with tempfile.TemporaryDirectory() as root:
            raw_directory = Path(root, name, "raw")
            raw_directory.mkdir(parents=True)
            for path in graph_file.parent.glob(f"ind.{name}.*"):
                if path.suffix == ".index":
                    shutil.copyfile(path, raw_directory / path.name)
                else:
                    copy_sanitized_pickle(path, raw_directory / path.name)
            data = _open_dataset(import_pyg().datasets.Planetoid, root, directory, name)[0]
        graph = convert_pyg_data(data, str(directory))
        for path in sorted(directory.glob(f"**/{name}_split_0.6_0.2_?.npz")):
            with translate_read_errors(path), np.load(path, allow_pickle=False) as archive:
                masks = [archive[mask_name].astype(bool) for mask_name in MASK_NAMES]
            graph.splits[f"geom-gcn-{path.stem[-1]}"] = build_roles(masks, graph.node_count, str(path))
        graph.dataset = name
        return graph


class GeomGcnReader(MemoryGraphReader[Path]):
    """WebKB and WikipediaNetwork, which share a layout."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[Path] | None:
        if not isinstance(location, Path) or not (edge_file := find_raw_file(location, "out1_graph_edges.txt")):
            return None
        return Source(edge_file.parent, settings, collect_files(location, ["out1_*", "*_split_*.npz"]))

    def read(self, directory: Path, memory: int) -> MemoryGraph:
        name = next((path.name.split("_split_")[0] for path in directory.glob("*_split_0.6_0.2_?.npz")), "")
        known_names = WEBKB_NAMES + WIKIPEDIA_NAMES
        if name not in known_names:
            raise PathGCNError(f"{directory} lacks the split files of any of {', '.join(known_names)}. Restore them.")
        with tempfile.TemporaryDirectory() as root:
            raw_directory = Path(root, name, "raw" if name in WEBKB_NAMES else "geom_gcn/raw")
            raw_directory.mkdir(parents=True)
            for path in directory.glob("*.npz"):
                shutil.copyfile(path, raw_directory / path.name)
            for path in directory.glob("out1_*.txt"):  # PyG drops a last line that has no newline.
                (raw_directory / path.name).write_bytes(path.read_bytes().rstrip() + b"\n")
            dataset_class, arguments = get_dataset_class(name)
            data = _open_dataset(dataset_class, root, directory, *arguments)[0]
        graph = convert_pyg_data(data, str(directory), "geom-gcn")
        graph.dataset = name
        return graph


def _copy_ppi_files(directory: Path, raw_directory: Path) -> None:
    if graph_file := next(directory.glob("**/train_graph.json"), None):
        for path in (*graph_file.parent.glob("*.json"), *graph_file.parent.glob("*.npy")):
            shutil.copyfile(path, raw_directory / path.name)
        return
    archive_path = directory / _PPI_ARCHIVE
    with translate_read_errors(archive_path), tarfile.open(archive_path) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                with open(raw_directory / Path(member.name).name, "wb") as file:
                    shutil.copyfileobj(content, file)


class PpiReader(MemoryGraphReader[Path]):
    """`label_exact_mask.npz`, if present, marks the rows whose labels are published; the rest count as unlabelled."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[Path] | None:
        if not isinstance(location, Path):
            return None
        if not any(find_raw_file(location, name) for name in (_PPI_ARCHIVE, "train_graph.json")):
            return None
        return Source(location, settings, collect_files(location, [_PPI_ARCHIVE, "*_graph.json", "*.np[yz]"]))

    def read(self, directory: Path, memory: int) -> MemoryGraph:
        dataset_class = import_pyg().datasets.PPI
        with tempfile.TemporaryDirectory() as root:
            raw_directory = Path(root, "raw")
            raw_directory.mkdir()
            _copy_ppi_files(directory, raw_directory)
            subsets = [list(_open_dataset(dataset_class, root, directory, split)) for split in ("train", "val", "test")]
        graph = convert_pyg_data([data for subset in subsets for data in subset], str(directory))
        node_counts = [sum(data.num_nodes for data in subset) for subset in subsets]
        graph.splits = {"public": np.repeat(np.array([TRAIN, VALID, TEST], np.int8), node_counts)}
        graph.dataset = "ppi"
        if (path := directory / "label_exact_mask.npz").exists() and graph.y is not None:
            with translate_read_errors(path), np.load(path, allow_pickle=False) as archive:
                is_published = np.concatenate([archive[split] for split in ("train", "valid", "test")])
                graph.y[~is_published] = np.nan
        return graph
