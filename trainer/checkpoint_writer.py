"""Write checkpoints on a background thread, one at a time."""

from concurrent.futures import Future, ThreadPoolExecutor

from pathgcn.trainer.records import Checkpoint
from pathgcn.trainer.run import Run
from pathgcn.trainer.tensor_files import serialize_tensor_file


class CheckpointWriter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def submit(self, checkpoint: Checkpoint) -> None:
        """Serialise now and write later. A write error is raised by the next `submit` or `flush`."""
        data = serialize_tensor_file(checkpoint)
        self.flush()
        self._pending = self._executor.submit(self._run.write_checkpoint, data, list(checkpoint.progress.history))

    def flush(self) -> None:
        if self._pending:
            self._pending.result()
