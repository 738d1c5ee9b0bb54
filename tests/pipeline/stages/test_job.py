"""Resuming, extending and overwriting a store, and invalid requests."""

import shutil
from unittest.mock import Mock

import pytest
from support import SMALL, TINY_MODEL

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.stages import job, partition, shard_tasks
from pathgcn.trainer import evaluate, predict, train

STORE_OPTIONS = {"shard_nodes": 300, "walks": 6, "walk_sets": 2}


def forbid_call(monkeypatch, module, name):
    monkeypatch.setattr(module, name, Mock(side_effect=AssertionError(f"{name} was called")))


def test_resume_runs_only_unfinished_work(store, tmp_path, monkeypatch, count_written_shards):
    write_walk_shard = shard_tasks.write_walk_shard

    def fail_in_second_walk_set(*args):
        if args[-1] == 1:
            raise OSError("No space left on device")
        return write_walk_shard(*args)

    with monkeypatch.context() as patch:
        patch.setattr(shard_tasks, "write_walk_shard", fail_in_second_walk_set)
        with pytest.raises(OSError, match="No space"):
            preprocess(SMALL, tmp_path, **STORE_OPTIONS)
    with pytest.raises(PathGCNError, match="is incomplete"):
        train(tmp_path, tmp_path / "run")
    with pytest.raises(PathGCNError, match="--walks was 6 and is now 7"):
        preprocess(SMALL, tmp_path, **STORE_OPTIONS | {"walks": 7})
    with pytest.raises(PathGCNError, match="Raise --memory"):
        preprocess(SMALL, tmp_path, memory="10MiB", **STORE_OPTIONS)
    forbid_call(monkeypatch, partition, "partition_graph")
    assert preprocess(SMALL, tmp_path, **STORE_OPTIONS)["digest"] == Store.open(store).digest
    assert count_written_shards() == 5
    forbid_call(monkeypatch, job, "run_stage")  # A finished store needs no stage.
    assert preprocess(SMALL, tmp_path, **STORE_OPTIONS)["digest"] == Store.open(store).digest


def test_parts_are_added_and_replaced_without_partitioning(tmp_path, monkeypatch, count_written_shards):
    edges, nodes, store, run = (tmp_path / name for name in ("edges.csv", "nodes.csv", "store", "run"))

    def write_nodes(class_count, offset=0):
        nodes.write_text("id,x,label\n" + "".join(f"{i},{i % 5 + offset},{i % class_count}\n" for i in range(90)))

    def build_store(walk_sets=2, overwrite=False):
        return preprocess(edges, store, nodes=nodes, shard_nodes=30, walk_sets=walk_sets, overwrite=overwrite)

    edges.write_text("".join(f"{i},{(i + 1) % 90}\n" for i in range(90)))
    write_nodes(2)
    build_store(walk_sets=1)
    (store / "notes.txt").write_text("user data")
    result = train(store, run, **TINY_MODEL)
    forbid_call(monkeypatch, partition, "partition_graph")
    assert build_store()["walk_sets"] == 2 and count_written_shards() == 3
    assert train(store, run, **TINY_MODEL) == result

    write_nodes(3)
    with pytest.raises(PathGCNError, match=r"--nodes \(.*nodes.csv\) has changed"):
        build_store()
    assert build_store(overwrite=True)["classes"] == 3 and count_written_shards() == 3
    assert predict(run, tmp_path / "out.csv")["rows"] == 90
    with pytest.raises(PathGCNError, match=r"labels of .* changed"):
        evaluate(run)
    with pytest.raises(PathGCNError, match=r"labels of .* changed"):
        train(store, run, **TINY_MODEL)

    write_nodes(3, offset=1)
    build_store(overwrite=True)
    assert count_written_shards() == 3 and (store / "notes.txt").read_text() == "user data"
    assert len([path for path in store.iterdir() if path.is_dir()]) == 5


def test_failed_overwrite_preserves_the_old_store(store, tmp_path, monkeypatch):
    copy = shutil.copytree(store, tmp_path / "store")
    monkeypatch.setattr(shard_tasks, "write_walk_shard", Mock(side_effect=RuntimeError("injected")))
    with pytest.raises(RuntimeError, match="injected"):
        preprocess(SMALL, copy, seed=5, overwrite=True, **STORE_OPTIONS)
    assert Store.open(copy).digest == Store.open(store).digest and not Store.open(copy).verify_checksums()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (SMALL, {"walk_length": 65}, "--walk-length must be 2 to 64"),
        (SMALL, {"walk_lenght": 5}, "Did you mean 'walk_length'"),
        (SMALL, {"memory": "lots"}, "not a size"),
        (SMALL, {"memory": "100MiB"}, "Raise --memory"),
        (SMALL, {"label": "y"}, "--label needs an edge table"),
        ("synthetic:nodes=2000000000,degree=5000", {}, "on the disk of"),
        ("synthetic:nodes=ten", {}, "not NAME=NUMBER"),
        ("synthetic:nodes=1", {}, "synthetic:nodes=1: nodes must be 2 to"),
        ("no/such/file.csv", {}, "does not exist"),
    ],
)
def test_invalid_request_leaves_no_files(tmp_path, source, options, message):
    with pytest.raises(PathGCNError, match=message):
        preprocess(source, tmp_path / "store", **options)
    assert not list(tmp_path.iterdir())


def test_a_users_file_named_like_the_build_request_is_kept(tmp_path):
    (path := tmp_path / "building.json").write_text('{"floors": 3}')
    with pytest.raises(PathGCNError, match="a store"):
        preprocess(SMALL, tmp_path)
    assert path.read_text() == '{"floors": 3}'
