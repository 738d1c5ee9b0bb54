"""Call a function on static buffers, and replay it from a CUDA graph."""

import gc
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from pathgcn.trainer.data.tensors import list_tensors, map_tensors

_MAX_GRAPHS = 64


def _is_constant(tensor: Tensor) -> bool:
    """Whether it is the expanded weight of sampled paths, which depends only on the settings."""
    return tensor.stride() == (0,)


class _StaticCall:
    """The function with buffers for arguments of one set of shapes."""

    def __init__(self, function: Callable[[Any], None], arguments: Any, pool: Any) -> None:
        self._function, self._pool = function, pool
        self._arguments = map_tensors(lambda tensor: tensor if _is_constant(tensor) else tensor.clone(), arguments)
        self._buffers = list_tensors(self._arguments)
        self._sources = [weakref.ref(tensor) for tensor in list_tensors(arguments)]
        self._is_warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def load_arguments(self, tensors: list[Tensor]) -> None:
        """A tensor that the last call had too is not copied again, so arguments must not be changed in place."""
        for index, (buffer, tensor) in enumerate(zip(self._buffers, tensors, strict=True)):
            if self._sources[index]() is not tensor and not _is_constant(buffer):
                buffer.copy_(tensor)
                self._sources[index] = weakref.ref(tensor)

    def run(self) -> None:
        """The first call compiles kernels and initialises libraries, which a capture does not allow."""
        if self._pool is None or not self._is_warm:
            self._call_function()
            self._is_warm = True
            return
        if self._graph is None:
            self._graph = self._capture_graph()
        self._graph.replay()

    def _call_function(self) -> None:
        # New index objects, so that the transposes that the function caches in them are built again.
        self._function(map_tensors(lambda tensor: tensor, self._arguments))

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Destroying an earlier run's graph would invalidate the capture.
        try:
            # The loader's thread may use the GPU meanwhile.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                self._call_function()
        finally:
            if was_collecting:
                gc.enable()
        return graph


class Replayer:
    """Calls `function(arguments)`, from a CUDA graph once it has seen the arguments' shapes before.

    The function must depend only on the tensors in `arguments` and on tensors that never move, and write its results
    to the latter. On the CPU it runs on the same buffers, without a graph. Arguments whose buffers would exceed
    `max_buffer_bytes` in total go to the function directly.
    """

    def __init__(self, function: Callable[[Any], None], device: torch.device, max_buffer_bytes: float) -> None:
        self._function = function
        self._free_bytes = max_buffer_bytes
        # The graphs run one at a time and keep no result in their own memory, so they can share it.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._calls: dict[Hashable, _StaticCall] = {}

    def run(self, arguments: Any) -> None:
        tensors = list_tensors(arguments)
        shapes = tuple(tensor.shape for tensor in tensors)
        call = self._calls.get(shapes)
        if call is None:
            size = sum(tensor.nbytes for tensor in tensors)
            if size > self._free_bytes or len(self._calls) == _MAX_GRAPHS:
                self._function(map_tensors(lambda tensor: tensor, arguments))
                return
            self._free_bytes -= size
            call = self._calls[shapes] = _StaticCall(self._function, arguments, self._pool)
        call.load_arguments(tensors)
        call.run()
