"""Guards on listings that SeaweedFS cannot produce, on fsspec's file system in memory. See also `test_s3.py`."""

import shutil

import fsspec
import pytest
from support import run_cli

from pathgcn.pipeline import PathGCNError, preprocess

EDGES = b"source,target\n0,1\n1,2\n"


@pytest.fixture
def file_system():
    file_system = fsspec.filesystem("memory")
    file_system.pipe_file("/graph/edges.csv", EDGES)
    yield file_system
    file_system.store.clear()


@pytest.mark.parametrize("key", ["../../../../../escaped.csv", "a/../../escaped.csv", "a//edges.csv"])
def test_rejects_keys_that_are_not_local_paths(tmp_path, file_system, key):
    file_system.pipe_file(f"/graph/{key}", EDGES)
    with pytest.raises(PathGCNError, match="Rename the object"):
        preprocess("memory://graph", tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_checks_disk_space_before_downloading(tmp_path, file_system, monkeypatch, caplog):
    caplog.set_level("INFO", "pathgcn")
    usage = shutil.disk_usage(tmp_path)._replace(free=len(EDGES) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(PathGCNError, match="Inputs at URLs are downloaded there"):
        preprocess("memory://graph", tmp_path / "store")
    assert "Downloading" not in caplog.text and not list(tmp_path.iterdir())


def test_submit_passes_urls_through():
    urls = ["s3://graphs/edges", "--nodes", "s3://graphs/nodes.parquet", "--features", "gs://graphs/x.npy"]
    argv = ["submit", "k8s", "--kind", "job", "--image", "image", "--dry-run", "--", "preprocess", *urls]
    manifest = run_cli(*argv, "--out", "s3://graphs/store")
    assert all(url in manifest for url in urls)
