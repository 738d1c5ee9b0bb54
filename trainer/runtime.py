"""Settings of the whole process: logging, garbage collection and memory allocators."""

import ctypes
import gc
import logging
import os
import platform

_ALLOCATOR_VARIABLES = {
    # Huge pages avoid most page faults of large tensors.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN caches a bfloat16 kernel and its buffers for up to 1,024 shapes, and every batch has new shapes.
    "LRU_CACHE_CAPACITY": "32",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
}
_MIN_RETAINING_BYTES = 2 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.


def log_to_stderr(level: int = logging.INFO) -> None:
    logger = logging.getLogger("pathgcn")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(level)


def raise_gc_threshold() -> None:
    """For pathgcn's own processes. Scanning torch's million objects for cycles takes seconds of a short job."""
    gc.set_threshold(*gc.get_threshold()[:2], 200)


def set_allocator_variables() -> None:
    """Set torch's allocator variables, unless the user has. torch reads them when it creates its first tensor."""
    for name, value in _ALLOCATOR_VARIABLES.items():
        os.environ.setdefault(name, value)


def retain_freed_memory(memory_bytes: int) -> None:
    """By default glibc returns a step's activations to the kernel, and the next step faults them in again.

    Batches of varying sizes fragment the retained memory, so a process with few `memory_bytes` retains no large block.
    """
    if platform.libc_ver()[0] == "glibc":
        libc, is_ample = ctypes.CDLL(None), memory_bytes >= _MIN_RETAINING_BYTES
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20 if is_ample else 16 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20 if is_ample else 2 << 20)
        libc.mallopt(_M_ARENA_MAX, 2)
