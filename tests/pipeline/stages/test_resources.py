"""The memory and the disk space of `preprocess`."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.graph import partition
from pathgcn.pipeline.sources import id_index
from pathgcn.pipeline.stages import build, edge_sort, generated_features, runner, shard_tasks

FEATURELESS = "synthetic:nodes=900,features=0,classes=3"
OPTIONS = {"shard_nodes": 300, "walks": 2, "walk_sets": 1}


def write_edges(path, source, target, **columns):
    pq.write_table(pa.table({"source": source, "target": target, **columns}), path)
    return path


@pytest.fixture(scope="module")
def expected_digest(tmp_path_factory):
    return preprocess(FEATURELESS, tmp_path_factory.mktemp("reference"), **OPTIONS)["digest"]


@pytest.mark.parametrize(
    ("module", "failing_task", "expected_stages"),
    [
        (build, "concatenate_buckets", {"sort", "join"}),
        (shard_tasks, "write_graph_shard", {"join", "partition"}),
        (shard_tasks, "write_generated_feature_shard", {"partition", "link", "embed"}),
        (shard_tasks, "write_walk_shard", {"partition", "link"}),
    ],
)
def test_scratch_files_are_deleted_and_not_recomputed_on_resume(
    tmp_path, monkeypatch, expected_digest, module, failing_task, expected_stages
):
    with monkeypatch.context() as patch:
        patch.setattr(module, failing_task, Mock(side_effect=OSError("injected")))
        with pytest.raises(OSError, match="injected"):
            preprocess(FEATURELESS, tmp_path, **OPTIONS)
    stages = [path.name.partition("-")[0] for path in tmp_path.glob(".work/*/whole/*")]
    assert sorted(stages) == sorted(expected_stages)
    monkeypatch.setattr(edge_sort, "scatter_piece", Mock(side_effect=AssertionError("the edges were read again")))
    if "link" in expected_stages:
        monkeypatch.setattr(generated_features, "smooth_positions", Mock(side_effect=AssertionError("hop repeated")))
    assert preprocess(FEATURELESS, tmp_path, **OPTIONS)["digest"] == expected_digest


def test_a_corrupt_stage_is_rebuilt_from_the_source_after_its_input_is_deleted(tmp_path, monkeypatch, expected_digest):
    with monkeypatch.context() as patch:
        patch.setattr(shard_tasks, "write_graph_shard", Mock(side_effect=OSError("injected")))
        with pytest.raises(OSError, match="injected"):
            preprocess(FEATURELESS, tmp_path, **OPTIONS)
    (indices,) = tmp_path.glob(".work/*/whole/join/0/indices")
    indices.write_bytes(bytes(indices.stat().st_size))
    assert preprocess(FEATURELESS, tmp_path, **OPTIONS)["digest"] == expected_digest


@pytest.mark.parametrize(("feature_count", "is_weighted"), [(0, False), (32, False), (1, True)])
def test_disk_estimate_is_close_to_the_peak(tmp_path, monkeypatch, feature_count, is_weighted):
    node_count, rng, store = 10_000, np.random.default_rng(0), tmp_path / "store"
    source, target = rng.integers(node_count, size=(2, 10 * node_count))
    weights = {"weight": rng.random(len(source))} if is_weighted else {}
    edges = write_edges(tmp_path / "edges.parquet", source, target, **weights)
    options = {"shard_nodes": node_count, "walks": 5, "walk_sets": 1}
    if feature_count:
        np.save(features := tmp_path / "x.npy", rng.random((node_count, feature_count), np.float32))
        options["features"] = features
    sizes, remove_stages = [], runner.StageRunner.remove_stages

    def record_size_and_remove(self, name):
        files = [path for path in store.rglob("*") if path.is_file() and path.parent.name != "nodes"]
        sizes.append(sum(path.stat().st_size for path in files))
        maps = Path("/proc/self/maps")
        remove_stages(self, name)
        assert not maps.exists() or str(self.work_directory / name) + "/" not in maps.read_text()

    with monkeypatch.context() as patch:
        patch.setattr(runner.StageRunner, "remove_stages", record_size_and_remove)
        preprocess(edges, store, **options)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0.95 * max(sizes)))
    with pytest.raises(PathGCNError, match="on the disk of"):
        preprocess(edges, tmp_path / "too-large", **options)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1.25 * max(sizes)))
    assert preprocess(edges, tmp_path / "fits", **options)["nodes"] == node_count


@pytest.mark.parametrize(("free_bytes", "expected"), [(3000, 2), (1999, 1), (999, None)])
def test_the_largest_task_limits_the_threads(tmp_path, free_bytes, expected):
    executor = runner.TaskExecutor(2)
    stages = runner.StageRunner(tmp_path, executor, runner.BASE_BYTES + free_bytes, runner.BuildStatistics())
    if expected:
        assert stages.run_tasks("sort", lambda: executor.threads, [()], task_bytes=1000) == [expected]
    else:
        with pytest.raises(PathGCNError, match=r"in the sort stage.*Raise --memory"):
            stages.run_tasks("sort", lambda: executor.threads, [()], task_bytes=1000)
    assert executor.threads == 2


def test_a_hub_that_exceeds_the_memory_is_rejected(tmp_path):
    edges = write_edges(tmp_path / "star.parquet", np.zeros(60_000, int), np.arange(1, 60_001))
    np.save(features := tmp_path / "x.npy", np.ones((60_001, 1), np.float32))
    # The estimates for the nodes, 2.9 MB, and for a mean shard fit. Sorting 120,000 arcs takes 3.6 MB.
    with pytest.raises(PathGCNError, match="in the sort stage"):
        preprocess(edges, tmp_path / "store", features=features, memory="259MiB")


def test_too_many_ids_are_rejected_before_they_are_indexed(tmp_path, monkeypatch):
    edges = write_edges(tmp_path / "pairs.parquet", np.arange(400_000), np.arange(400_000, 800_000))
    monkeypatch.setattr(id_index, "write_index", Mock(side_effect=AssertionError("the index was built")))
    with pytest.raises(PathGCNError, match=r"at least 800,000 nodes.*Raise --memory"):
        preprocess(edges, tmp_path / "store", memory="270MiB")


def test_memory_limits_the_coarse_graph_but_not_that_of_a_published_store(tmp_path, monkeypatch):
    edges = write_edges(tmp_path / "edges.parquet", *np.random.default_rng(0).integers(4000, size=(2, 40_000)))
    np.save(features := tmp_path / "x.npy", np.ones((4000, 1), np.float32))
    options = {"features": features, "partitioner": "out-of-core", "shard_nodes": 500, "memory": "258MiB", "walks": 1}
    monkeypatch.setattr(partition.pymetis, "part_graph", part_graph := Mock(wraps=partition.pymetis.part_graph))
    with monkeypatch.context() as patch:
        patch.setattr(build, "compute_coarse_limit", lambda *_: partition.MAX_COARSE_ARCS)  # An earlier release.
        preprocess(edges, earlier := tmp_path / "earlier", walk_sets=1, **options)
    preprocess(edges, tmp_path / "store", walk_sets=1, **options)
    unlimited_arcs, limited_arcs = (len(call.args[1].adjacent) for call in part_graph.call_args_list)
    assert 128 * limited_arcs <= 2 << 20 < 128 * unlimited_arcs
    expected = Store.open(earlier).digest
    next(earlier.glob("graph-*/00001/table.arrow")).unlink()
    assert preprocess(edges, earlier, walk_sets=1, **options)["digest"] == expected
