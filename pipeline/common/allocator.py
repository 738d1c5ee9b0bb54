"""Return freed memory to the operating system."""

import ctypes
import sys

import pyarrow as pa


def release_free_memory() -> None:
    """Arrow and glibc keep freed memory for each thread, where it counts towards --memory."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
