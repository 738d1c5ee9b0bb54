"""Pass a Python stream to Arrow's CSV reader, for the codecs that Arrow lacks."""

import atexit
import threading
import time
import weakref
from typing import Any, BinaryIO

import pyarrow as pa

from pathgcn.pipeline.sources.files import open_decompressed

_DRAIN_SECONDS = 0.25


class _StoppableStream:
    """Arrow reads ahead on its own thread, even after an error. At exit, such a read would hang the interpreter."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._is_stopped = False

    def read(self, size: int = -1) -> bytes:
        with self._lock:
            return b"" if self._is_stopped else self._file.read(size)

    def close(self) -> None:
        """Wait for the current read, and make later ones return the end of the file."""
        self._is_stopped = True
        with self._lock:
            self._file.close()


_open_streams: weakref.WeakSet[_StoppableStream] = weakref.WeakSet()


@atexit.register
def _stop_streams() -> None:
    if streams := list(_open_streams):
        for stream in streams:
            stream.close()
        time.sleep(_DRAIN_SECONDS)  # Arrow's threads take the GIL to see the end and to free their buffers.


def open_arrow_stream(path: str) -> Any:
    """The decompressed content of `path`."""
    file = open_decompressed(path)
    if isinstance(file, pa.NativeFile):
        return file
    stream = _StoppableStream(file)
    _open_streams.add(stream)
    return stream
