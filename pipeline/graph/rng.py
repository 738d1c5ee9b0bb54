"""Counter-based random numbers: each is a pure function of a key and a counter."""

import numpy as np
from numba import njit

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@njit(nogil=True, cache=True)
def compute_splitmix64(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 stream `key`."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * GOLDEN_GAMMA
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@njit(nogil=True, cache=True)
def compute_uniform(key: np.uint64, counter: int) -> float:
    return np.int64(compute_splitmix64(key, counter) >> np.uint64(11)) * 2.0**-53


def derive_seed(*parts: int) -> int:
    """One 63-bit seed from several non-negative integers."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> np.uint64(1))
