"""Missing and corrupt files of a store."""

import re
import shutil

import pytest
from support import CORRUPTIONS, TINY_MODEL, flip_bit, read_files

from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.trainer import train


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_of_any_store_file_is_detected_and_repaired(tmp_path, corruption, count_written_shards):
    edges, nodes, store, run = (tmp_path / name for name in ("edges.csv", "nodes.csv", "store", "run"))
    edges.write_text("source,target,weight\n" + "".join(f"{i},{(i + 1) % 40},{i + 1}\n" for i in range(40)))
    nodes.write_text("id,x,kind,label\n" + "".join(f"{i},{i % 7},{'ab'[i % 2]},{i % 3}\n" for i in range(40)))
    options = {"nodes": nodes, "shard_nodes": 20, "walk_sets": 1}
    preprocess(edges, store, **options)
    expected_files, expected_digest = read_files(store), train(store, run, **TINY_MODEL)["digest"]
    names = [name for name in expected_files if "/00000/" not in name]
    assert len(names) > 20 and "manifest.json" in names
    for name in names:
        CORRUPTIONS[corruption](store / name)
        if name == "manifest.json":
            with pytest.raises(PathGCNError, match=re.escape(name)):
                Store.open(store)
        else:
            [message] = Store.open(store).verify_checksums()
            assert name in message
        shutil.rmtree(run, ignore_errors=True)
        try:
            # Training succeeds only if it does not read the file.
            assert train(store, run, **TINY_MODEL)["digest"] == expected_digest
        except PathGCNError as error:
            assert name in str(error) and "pathgcn preprocess" in str(error)
        preprocess(edges, store, **options)
        assert read_files(store) == expected_files
        assert count_written_shards() == (8 if name == "manifest.json" else 1)


def test_reading_a_corrupt_array_raises(store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "store")
    for path in copy.glob("walks-*/00001/walks/c/0/0/0"):
        flip_bit(path)
    with pytest.raises(CorruptDataError, match=r"00001/walks/c/0/0/0 is corrupt.*pathgcn preprocess"):
        Store.open(copy).read_walks(1, 0)
