"""A stage whose arrays stay in memory, so that a small graph goes through the same code without scratch files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pathgcn.pipeline.common.scratch import StageOutput, StageWriter

_NO_PATH = Path("/dev/null")


@dataclass(frozen=True)
class MemoryOutput(StageOutput):
    arrays: dict[str, np.ndarray]

    def map_uncached(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def map_npy(self, path: str) -> np.ndarray:
        """The matrix that has been added to `arrays` under this name."""
        return self.arrays[path]


class MemoryWriter(StageWriter):
    def __init__(self) -> None:
        super().__init__(_NO_PATH)
        self._chunks: dict[str, list[np.ndarray]] = {}

    def _write_rows(self, name: str, rows: np.ndarray) -> None:
        self._chunks.setdefault(name, []).append(rows.copy())

    def read(self, name: str) -> np.ndarray:
        chunks = self._chunks[name]
        if len(chunks) > 1:
            chunks[:] = [np.concatenate(chunks)]
        chunks[0].flags.writeable = False  # As a mapped file is. Numba would compile its kernels again.
        return chunks[0]

    def _remove_rows(self, name: str) -> None:
        del self._chunks[name]

    def finish(self, result: Any = None) -> MemoryOutput:
        arrays = {name: self.read(name) for name in self.layout}
        return MemoryOutput(self.path, result, dict.fromkeys(arrays, ""), arrays)


def run_stage_in_memory(function: Callable[..., Any], *args: Any) -> StageOutput:
    """Run `function(writer, *args)`."""
    writer = MemoryWriter()
    return writer.finish(function(writer, *args))
