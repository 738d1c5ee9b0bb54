"""Stores whose manifest has no schema: their splits are stratified, and runs depend on their parts."""

import shutil

import numpy as np
import pytest
import torch
from support import ROOT, create_ring_graph, read_files

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.manifest import MANIFEST

SOURCE = "synthetic:nodes=120,degree=4,features=4,classes=2"
OPTIONS = {"walk_length": 3, "walks": 2, "walk_sets": 1, "shard_nodes": 60}


@pytest.fixture
def earlier_store(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-1/store", tmp_path / "store")


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_same_command_changes_nothing(earlier_store, overwrite):
    before = read_files(earlier_store)
    assert preprocess(SOURCE, earlier_store, overwrite=overwrite, **OPTIONS)["schema"] is None
    assert read_files(earlier_store) == before


def test_repair_and_extension_keep_every_part(earlier_store):
    before = {name: part.digest for name, part in Store.open(earlier_store).parts.items()}
    for shard in earlier_store.glob("*/00001"):
        shutil.rmtree(shard)
    preprocess(SOURCE, earlier_store, **OPTIONS | {"walk_sets": 2})
    store = Store.open(earlier_store)
    assert {name: store.get_part_digest(name) for name in before} == before
    assert (store.walk_set_count, store.schema, store.verify_checksums()) == (2, None, [])


def test_other_inputs_give_the_store_of_a_new_directory(earlier_store, tmp_path):
    with pytest.raises(PathGCNError, match="--float16 was False"):
        preprocess(SOURCE, earlier_store, float16=True, **OPTIONS)
    replaced = preprocess(SOURCE, earlier_store, float16=True, overwrite=True, **OPTIONS)
    assert replaced == preprocess(SOURCE, tmp_path / "new", float16=True, memory="3GiB", **OPTIONS)


def test_a_part_that_now_reads_differently_is_kept_but_not_repaired(tmp_path):
    graph = create_ring_graph(y=torch.arange(120) % 3 - 1)
    preprocess(graph, tmp_path, missing_label="", stratify=True, walk_sets=1)
    record = Directory(tmp_path).read_record(MANIFEST)
    del record["schema"], record["given"]["missing_label"], record["given"]["stratify"]
    Directory(tmp_path).write_record(MANIFEST, record)
    assert preprocess(graph, tmp_path, walk_sets=2)["classes"] == 3
    shutil.rmtree(Store.open(tmp_path).shard("labels", 0).folder.location)
    with pytest.raises(PathGCNError, match="Preprocess into a new --out"):
        preprocess(graph, tmp_path, walk_sets=2)


def test_the_folds_of_a_set_of_graphs_are_the_stratified_ones(tmp_path):
    graphs = [create_ring_graph(5, y=torch.tensor([index % 3])) for index in range(40)]
    roles = []
    for stratify in (False, True):
        preprocess(graphs, tmp_path / str(stratify), stratify=stratify, walk_sets=1)
        roles.append([Store.open(tmp_path / str(stratify)).read_labels(0, f"fold-{fold}")[1] for fold in range(10)])
    np.testing.assert_array_equal(*roles)
