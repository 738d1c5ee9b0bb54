"""A bounded cache of what is read from shards and of what is merged from them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR
from pathgcn.trainer.data.prefetch import prefetch_map
from pathgcn.trainer.data.subgraph import Shards
from pathgcn.trainer.data.tensors import list_tensors, map_tensors, upload_nested

_WINDOW_ENTRIES = 5  # Features, labels, graph offsets and two sets of walks.


@dataclass(frozen=True)
class CacheLimits:
    host_bytes: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    device_bytes: int = 0  # On a GPU.
    is_resident: bool = False  # Whether `device_bytes` holds all the training data.
    reader_count: int = 1  # Shards that are read at the same time.


def _estimate_bytes(value: Any) -> int:
    if isinstance(value, Propagator):
        return _estimate_bytes(value.index)
    if isinstance(value, StackedCSR):
        return 3 * value.nbytes  # With its transpose and the unused capacity of its buffers.
    if isinstance(value, tuple):
        return sum(map(_estimate_bytes, value))
    return value.nbytes if isinstance(value, Tensor | np.ndarray) else 0


class ShardCache:
    """Returns values whose tensors are on the device.

    It fills the GPU and then pinned host memory once, and never evicts: under a new shuffle in each epoch, no policy
    has a higher hit rate. Besides, it holds the values of one group of shards, the window, while batches are taken
    from that group.
    """

    def __init__(self, limits: CacheLimits) -> None:
        self.device = limits.device
        self._reader_count = limits.reader_count
        self._limits = limits
        self.clear()

    def clear(self) -> None:
        self._free_host_bytes, self._free_device_bytes = self._limits.host_bytes, self._limits.device_bytes
        self._entries: dict[Hashable, Any] = {}
        self._window: tuple[Shards, dict[Hashable, Any]] = (), {}

    def load_shards[T](
        self, name: Hashable, shards: Sequence[int], read: Callable[[int], T], is_cacheable: bool
    ) -> Iterator[T]:
        """Yield `read(shard)`, whose tensors are on the host, for each shard."""
        missing = [shard for shard in shards if (name, shard) not in self._entries]
        if self._reader_count > 1 and len(missing) > 1:
            values: Iterator[T] = prefetch_map(read, missing, self._reader_count)
        else:
            values = map(read, missing)
        missing_shards = set(missing)
        for shard in shards:
            is_missing = shard in missing_shards
            value = next(values) if is_missing else self._entries[name, shard]
            if is_cacheable and is_missing:
                value = self._insert((name, shard), value)
            yield upload_nested(value, self.device)

    def load_merged[T](self, key: Hashable, merge: Callable[[], T]) -> T:
        """`merge()`, whose tensors are on the device."""
        if key in self._entries:
            return cast(T, self._entries[key])
        return self._insert(key, merge())

    def load_in_window[T](self, name: Hashable, shards: Shards, load: Callable[[], T]) -> T:
        """`load()`, kept until another group of shards is loaded this way."""
        window_shards, entries = self._window
        if window_shards != shards:
            entries = {}
            self._window = shards, entries
        value = entries.pop(name) if name in entries else load()
        entries[name] = value
        for oldest in list(entries)[:-_WINDOW_ENTRIES]:
            entries.pop(oldest, None)
        return cast(T, value)

    def _insert[T](self, key: Hashable, value: T) -> T:
        size, tensors = _estimate_bytes(value), list_tensors(value)
        if self.device.type == "cpu" or not tensors:
            if size <= self._free_host_bytes:
                self._free_host_bytes -= size
                self._entries[key] = value
        elif size <= self._free_device_bytes:
            self._free_device_bytes -= size
            self._entries[key] = value = map_tensors(lambda tensor: tensor.to(self.device), value)
        elif not tensors[0].is_cuda and 2 * size <= self._free_host_bytes:
            self._free_host_bytes -= 2 * size  # Pinned blocks are rounded up to a power of two.
            with torch.cuda.device(self.device):
                self._entries[key] = value = map_tensors(Tensor.pin_memory, value)
        return value
