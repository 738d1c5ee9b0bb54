"""Reading some rows of a shard, against Zarr's reading of all of them."""

import numpy as np
import pytest
from numcodecs import blosc

from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store import writer
from pathgcn.pipeline.store.chunk_rows import decode_rows
from pathgcn.pipeline.store.shard import Shard


@pytest.mark.parametrize("seed", range(12))
def test_rows_match_the_whole_array(tmp_path, monkeypatch, seed):
    """Rows that are smaller or larger than a block, in one or several chunks, compressible or not."""
    rng = np.random.default_rng(seed)
    shape = [(100_003,), (3001, 37), (9, 20_000), (5,), (700, 5, 11), (16_384, 4)][seed % 6]
    dtype = (np.int32, np.float16, np.int64, np.float32)[seed % 4]
    values = rng.integers(50, size=shape).astype(dtype)
    if seed % 4 == 0:
        values = rng.integers(-(2**31), 2**31, shape, dtype)
    if seed >= 6:
        monkeypatch.setattr(writer, "_CHUNK_BYTES", 170_000)
    shard = Shard(Directory(tmp_path), writer.write_shard(Directory(tmp_path), {"values": values}))
    for rows in ([], [0], [len(values) - 1], rng.integers(len(values), size=3), rng.permutation(len(values))):
        rows = np.array(rows, np.int32)
        np.testing.assert_array_equal(shard.read_array("values", rows), values[rows], strict=True)


def test_decodes_only_the_blocks_of_the_rows():
    values = np.arange(1 << 17, dtype=np.int32)
    chunk = bytearray(blosc.compress(values, b"zstd", 1, blocksize=1 << 15))
    last_block = np.frombuffer(chunk, "<i4", 16, 16).max()
    chunk[last_block:] = b"\xff" * (len(chunk) - last_block)
    with pytest.raises((RuntimeError, ValueError)):
        blosc.decompress(chunk)
    rows = np.array([9000, 3])
    np.testing.assert_array_equal(decode_rows(bytes(chunk), 4, rows).view(np.int32)[:, 0], rows)
