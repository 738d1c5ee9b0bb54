"""Hash categories and words to sparse columns. Stores hold the results, so a change here is a new format."""

import re
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from pathgcn.pipeline.common.values import canonicalize_array, cast_to_text
from pathgcn.pipeline.graph.rng import GOLDEN_GAMMA
from pathgcn.pipeline.sources.id_index import compute_keys, create_text_array, get_text_buffers

_HASH_BITS = 20
HASH_WIDTH = 1 << _HASH_BITS

_SKETCH_SIZE = 1024  # The distinct count's relative error is its inverse square root.
_CHUNK_BYTES = 1 << 20  # Of text. Splitting it takes about 30 times as much memory.
_SEPARATOR = r"[^\pL\pN\pM]+"
_UNSPACED_CHARACTER = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"  # These scripts put no spaces between words.
_ASCII_FOLDING = np.frombuffer(re.sub(rb"[^a-z0-9]", b" ", bytes(range(256)).lower()), np.uint8)


def _compute_hashes(text: pa.Array) -> np.ndarray:
    """A uint64 for each value. The product spreads the keys of integers, which are their values."""
    return np.asarray(compute_keys(text)[0].view(np.uint64) * GOLDEN_GAMMA)


def _select_columns(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _HASH_BITS)).astype(np.int32)


def _is_ascii(text: pa.Array) -> bool:
    return pc.all(pc.string_is_ascii(text)).as_py() is not False


def hash_categories(values: pa.Array) -> np.ndarray:
    """The column of each value's canonical form, or -1 for an empty cell."""
    text = canonicalize_array(values)
    return np.where(np.asarray(pc.binary_length(text)) > 0, _select_columns(_compute_hashes(text)), -1)


def _split_words(text: pa.Array) -> pa.Array:
    """Lists of the lower-case runs of letters and digits. They may include empty strings."""
    if _is_ascii(text):  # A look-up table is faster than the regular expression.
        offsets, data = get_text_buffers(text)
        folded = _ASCII_FOLDING[data[offsets[0] : offsets[-1]]]
        return pc.ascii_split_whitespace(create_text_array(offsets - offsets[0], folded))
    text = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(text, "NFKD")), _SEPARATOR, " ")
    return pc.ascii_split_whitespace(pc.replace_substring_regex(text, _UNSPACED_CHARACTER, r" \1 "))


def _count_chunk_terms(text: pa.Array) -> sp.csr_array:
    lists = _split_words(text)
    words = lists.flatten()
    is_word = np.asarray(pc.binary_length(words)) > 0
    rows = np.repeat(np.arange(len(text), dtype=np.int32), np.asarray(pc.list_value_length(lists)))[is_word]
    hashes = _compute_hashes(words)[is_word]
    previous_hashes = np.where(np.diff(rows, prepend=-1) == 0, np.roll(hashes, 1), np.uint64(0))
    pair_hashes = (((previous_hashes >> np.uint64(7)) + np.uint64(1)) ^ hashes) * GOLDEN_GAMMA
    columns = _select_columns(np.concatenate([hashes, pair_hashes]))
    entries = np.ones(len(columns), np.float32), (np.tile(rows, 2), columns)
    return sp.csr_array(entries, shape=(len(text), HASH_WIDTH))


def count_terms(values: pa.Array) -> sp.csr_array:
    """[cells, HASH_WIDTH]: the counts of each word, and of its pair with the previous word or the cell's start."""
    text = cast_to_text(values)
    chunk_numbers = np.cumsum(np.asarray(pc.binary_length(text))) // _CHUNK_BYTES
    bounds = [0, *(np.flatnonzero(np.diff(chunk_numbers)) + 1).tolist(), len(text)]
    return sp.vstack([_count_chunk_terms(text[low:high]) for low, high in pairwise(bounds)], format="csr")


class WordProfile:
    """Counts a text column's words and estimates its distinct values, in constant memory."""

    def __init__(self) -> None:
        self.filled_count = 0
        self.word_count = 0.0
        self._smallest_hashes = np.empty(0, np.uint64)

    def update(self, values: pa.Array) -> None:
        text = cast_to_text(values)
        text = text.filter(pc.not_equal(text, ""))
        self.filled_count += len(text)
        self.word_count += len(text) + int(np.asarray(pc.count_substring(text, " ")).sum())
        if not _is_ascii(text):
            self.word_count += np.asarray(pc.count_substring_regex(text, _UNSPACED_CHARACTER)).sum() / 2
        hashes = _compute_hashes(pc.unique(text))
        if len(self._smallest_hashes) == _SKETCH_SIZE:
            hashes = hashes[hashes < self._smallest_hashes[-1]]
        self._smallest_hashes = np.union1d(self._smallest_hashes, hashes)[:_SKETCH_SIZE]

    def estimate_distinct_count(self) -> float:
        """The k-minimum-values estimate, which is exact below `_SKETCH_SIZE`."""
        if len(self._smallest_hashes) < _SKETCH_SIZE:
            return len(self._smallest_hashes)
        return (_SKETCH_SIZE - 1) * 2.0**64 / float(self._smallest_hashes[-1])
