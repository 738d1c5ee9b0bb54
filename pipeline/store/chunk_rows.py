"""Decode some rows of an array's chunk. Blosc compresses a chunk in independent blocks, and Zarr decodes them all.

The layout is that of c-blosc's README_CHUNK_FORMAT: a header, each block's offset, and the blocks.
"""

import struct

import numpy as np
from numcodecs import blosc

_HEADER = struct.Struct("<2sBBIII")  # Versions, flags, item size, decoded size, block size, encoded size.
_UNCOMPRESSED_FLAG = 0x2


def decode_rows(chunk: bytes, row_bytes: int, rows: np.ndarray) -> np.ndarray:
    """The bytes of the `rows` of a Blosc `chunk`, as uint8 [rows, row_bytes]."""
    versions, flags, item_size, size, block_size, _ = _HEADER.unpack_from(chunk)
    block_count = -(-size // block_size)
    first_blocks, last_blocks = rows * row_bytes // block_size, ((rows + 1) * row_bytes - 1) // block_size
    changes = np.bincount(first_blocks, minlength=block_count + 1)
    changes -= np.bincount(last_blocks + 1, minlength=block_count + 1)
    is_needed = np.cumsum(changes[:-1]) > 0
    is_needed[0] |= not is_needed[:-1].any()  # Blosc requires one whole block.
    if flags & _UNCOMPRESSED_FLAG:
        is_needed[:] = True
    if not is_needed.all():
        starts = np.frombuffer(chunk, "<i4", block_count, _HEADER.size)
        bounds = np.sort(np.append(starts, len(chunk)))  # Threads write blocks in any order.
        stops = bounds[np.searchsorted(bounds, starts, "right")]
        starts, stops = starts[is_needed], stops[is_needed]
        offsets = _HEADER.size + 4 * len(starts) + np.concatenate([[0], np.cumsum(stops - starts)])
        size = len(starts) * block_size - (block_count * block_size - size if is_needed[-1] else 0)
        header = _HEADER.pack(versions, flags, item_size, size, block_size, offsets[-1])
        blocks = (memoryview(chunk)[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))
        chunk = b"".join([header, offsets[:-1].astype("<i4").tobytes(), *blocks])
    decoded = np.frombuffer(blosc.decompress(chunk), np.uint8)
    skipped_bytes = np.cumsum(~is_needed)[first_blocks] * block_size
    return np.lib.stride_tricks.sliding_window_view(decoded, row_bytes)[rows * row_bytes - skipped_bytes]
