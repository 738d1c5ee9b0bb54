"""Download the data sets that can be named as a source."""

import os
import tempfile
from pathlib import Path
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.pyg import import_pyg

PLANETOID_NAMES = ("cora", "citeseer", "pubmed")
WEBKB_NAMES = ("cornell", "texas", "wisconsin")
WIKIPEDIA_NAMES = ("chameleon", "squirrel")
_TU_NAMES = {"mutag": "MUTAG", "ptc": "PTC_MR", "ptc_mr": "PTC_MR", "proteins": "PROTEINS", "nci1": "NCI1"}
DATASET_NAMES = (*PLANETOID_NAMES, *WEBKB_NAMES, *WIKIPEDIA_NAMES, "ppi", *_TU_NAMES)


class _DownloadComplete(Exception):
    """Ends PyG's constructor before it processes, and so unpickles, the downloaded files."""


def _stop_before_processing(_: Any) -> None:
    raise _DownloadComplete


def get_dataset_class(name: str) -> tuple[Any, list[str]]:
    """PyG's class for one of `DATASET_NAMES`, and its arguments after `root`."""
    datasets = import_pyg().datasets
    if name in PLANETOID_NAMES:
        return datasets.Planetoid, [name, "geom-gcn"]
    if name in WEBKB_NAMES:
        return datasets.WebKB, [name]
    if name in WIKIPEDIA_NAMES:
        return datasets.WikipediaNetwork, [name]
    if name == "ppi":
        return datasets.PPI, []
    return datasets.TUDataset, [_TU_NAMES[name]]


def download_dataset(name: str) -> Path:
    """The directory of a data set's raw files. PyG downloads them unless they are cached."""
    cache_directory = Path(os.environ.get("PATHGCN_DATA") or Path.home() / ".cache" / "pathgcn")
    directory = cache_directory / name
    if directory.is_dir():
        return directory
    dataset_class, arguments = get_dataset_class(name)
    download_only_class = type(dataset_class.__name__, (dataset_class,), {"process": _stop_before_processing})
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory) as root:
        try:
            download_only_class(str(Path(root, "data")), *arguments)
        except _DownloadComplete:
            next(Path(root).glob("**/raw")).rename(directory)
        except Exception as error:
            raise PathGCNError(
                f"Could not download {name}: {type(error).__name__}: {error}. Check the network, or pass the "
                "directory of a copy."
            ) from error
    return directory
