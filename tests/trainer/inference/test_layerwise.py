import shutil

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from support import TINY_MODEL, compute_layerwise_memory, create_ring_graph, read_store_graph

from pathgcn.pipeline import preprocess
from pathgcn.trainer import evaluate, load_model, predict, train
from pathgcn.trainer.inference.layerwise import LayerwisePasses, split_channels
from pathgcn.trainer.inference.spilled_propagator import SpilledPropagator


def read_columns(path, prefix):
    table = pq.read_table(path).sort_by("id")
    names = [name for name in table.column_names if name.startswith(prefix)]
    return np.column_stack([np.array(table[name].to_pylist()) for name in names])


@pytest.mark.parametrize(("block", "workers"), [("residual", 2), ("initial", 1), ("bare", 1)])
def test_layerwise_and_in_memory_inference_match_model(store, tmp_path, block, workers):
    run = tmp_path / "run"
    result = train(store, run, **TINY_MODEL | {"block": block, "layers": 3}, walk_length=4)
    nodes = dict(sorted(read_store_graph(store).items()))
    x = torch.tensor([features for features, *_ in nodes.values()])
    edges = torch.tensor([(source, node) for node, (_, _, sources, _) in nodes.items() for source in sources]).t()
    expected = load_model(run).embed((x - x.mean(0)) / x.std(0, correction=0), edges).detach().numpy()
    layerwise = {"memory": compute_layerwise_memory(run, workers), "workers": workers, "scratch": tmp_path / "scratch"}
    for name, options in (("memory.parquet", {}), ("layerwise.parquet", layerwise)):
        predict(run, tmp_path / name, embeddings=True, **options)
        assert read_columns(tmp_path / name, "embedding") == pytest.approx(expected, abs=1e-4)
    probabilities = read_columns(tmp_path / "memory.parquet", "probability")
    assert read_columns(tmp_path / "layerwise.parquet", "probability") == pytest.approx(probabilities, abs=1e-5)
    if workers > 1:
        predict(run, tmp_path / "partitioned.parquet", embeddings=True, workers=3)
        assert read_columns(tmp_path / "partitioned.parquet", "embedding") == pytest.approx(expected, abs=1e-4)
    assert list((tmp_path / "scratch").iterdir()) == []
    if workers == 1:
        scores = result["scores"]["test"]
        assert evaluate(run, **layerwise)["scores"]["test"] == pytest.approx(scores, abs=1e-4)
        stochastic = evaluate(run, inference="stochastic", **layerwise)
        assert stochastic["scores"]["test"]["loss"] == pytest.approx(scores["loss"], abs=0.02)


def test_multi_file_prediction_resumes(run, tmp_path, monkeypatch):
    out = tmp_path / "out.parquet"
    options = {"memory": compute_layerwise_memory(run), "scratch": tmp_path, "file_rows": 500}
    convolve_tile, tile_layers = LayerwisePasses.convolve_tile, []
    (out / "lost+found").mkdir(parents=True)  # As on a new volume.

    def fail_once(self, layer, *arguments):
        tile_layers.append(layer)
        if layer == 1 and tile_layers.count(1) == 1:
            raise OSError("injected disk failure")
        return convolve_tile(self, layer, *arguments)

    monkeypatch.setattr(LayerwisePasses, "convolve_tile", fail_once)
    with pytest.raises(OSError, match="injected"):
        predict(run, out, **options)
    first_attempt_tiles = len(tile_layers)
    assert predict(run, out, **options)["files"] == 5
    assert set(tile_layers[first_attempt_tiles:]) == {1}
    modified_at = (out / "part-00000.parquet").stat().st_mtime_ns
    (out / "part-00001.parquet").unlink()
    (out / "part-00002.parquet").write_bytes(b"truncated")
    predict(run, out, **options)
    assert (out / "part-00000.parquet").stat().st_mtime_ns == modified_at
    predict(run, tmp_path / "single.parquet")
    expected = read_columns(tmp_path / "single.parquet", "probability")
    assert read_columns(out, "probability") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("max_width", "widths"), [(99, [70]), (40, [32, 32, 6]), (15, [8] * 8 + [6]), (7, [7] * 10)])
def test_tiles_cover_the_channels(max_width, widths):
    tiles = split_channels(70, max_width)
    assert [tile.stop - tile.start for tile in tiles] == widths
    assert [channel for tile in tiles for channel in range(70)[tile]] == list(range(70))


@pytest.mark.parametrize("workers", [1, 2])
def test_few_scored_rows_prune_the_last_hops(tmp_path, monkeypatch, workers):
    nodes = torch.arange(3000)
    graph = create_ring_graph(3000, train_mask=nodes % 20 > 1, val_mask=nodes % 160 == 0, test_mask=nodes % 60 == 1)
    preprocess(graph, tmp_path / "store", shard_nodes=300, walk_sets=1)
    expected = train(tmp_path / "store", tmp_path / "run", **TINY_MODEL | {"layers": 3})["scores"]
    hop, entry_counts = SpilledPropagator.hop, []

    def count_entries(self, *arguments):
        entry_counts.append(sum(len(block[0].cols) for block in self.blocks))
        hop(self, *arguments)

    monkeypatch.setattr(SpilledPropagator, "hop", count_entries)
    memory = compute_layerwise_memory(tmp_path / "run", workers)
    scores = evaluate(tmp_path / "run", memory=memory, workers=workers, scratch=tmp_path)["scores"]
    for role in ("valid", "test"):
        assert scores[role] == pytest.approx(expected[role], abs=1e-5)
    if workers == 1:
        assert entry_counts[-1] <= entry_counts[0] / 4


def test_scratch_files_are_closed_before_removal(run, tmp_path, monkeypatch):
    """NFS renames a file that is removed while open or mapped, and its directory then cannot be removed."""
    remove_tree, held_paths = shutil.rmtree, []

    def record_held_paths(path, **options):
        files = [*psutil.Process().open_files(), *psutil.Process().memory_maps()]
        held_paths.append([file.path for file in files if file.path.startswith(str(path))])
        remove_tree(path, **options)

    monkeypatch.setattr(shutil, "rmtree", record_held_paths)
    evaluate(run, memory=compute_layerwise_memory(run), scratch=tmp_path)
    assert held_paths and not any(held_paths)
