"""The random numbers of `pipeline.graph.rng` and the dropout mask, as Triton device functions."""

import triton
import triton.language as tl

from pathgcn.nn.backends.protocol import MASK_HASH_ROUNDS, MASK_STRIDE
from pathgcn.pipeline.graph import rng

GOLDEN_GAMMA = tl.constexpr(int(rng.GOLDEN_GAMMA))
_MASK_STRIDE = tl.constexpr(MASK_STRIDE)
_FIRST_SHIFT, _FIRST_FACTOR = map(tl.constexpr, MASK_HASH_ROUNDS[0])
_SECOND_SHIFT, _SECOND_FACTOR = map(tl.constexpr, MASK_HASH_ROUNDS[1])


@triton.jit
def load_seed(seed_pointer, seed_offset):
    seed = seed_offset.to(tl.int64)
    if seed_pointer is not None:
        seed += tl.load(seed_pointer)
    return seed.to(tl.uint64)


@triton.jit
def compute_splitmix64(key, counter):
    """Output number `counter` of the SplitMix64 stream `key`. Both are uint64."""
    z = key + (counter + 1) * GOLDEN_GAMMA
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def compute_uniform(key, counter):
    return (compute_splitmix64(key, counter) >> 11).to(tl.int64).to(tl.float64) * 2.0**-53


@triton.jit
def compute_keep_mask(seed_pointer, seed_offset, threshold, offset):
    """Whether dropout keeps the elements at `offset`."""
    key = compute_splitmix64(load_seed(seed_pointer, seed_offset), tl.full([], 0, tl.uint64))
    bits = key.to(tl.uint32) + offset.to(tl.uint32) * _MASK_STRIDE
    bits = (bits ^ (bits >> _FIRST_SHIFT)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> _SECOND_SHIFT)) * _SECOND_FACTOR
    return bits >= threshold.to(tl.uint32)
