"""Turn SIGTERM and SIGINT into an exception, at points where the run's state is consistent."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from pathgcn.pipeline.common.errors import Interrupted


class StopSignal:
    """Raises `Interrupted` once, in the main thread. Later signals are ignored, so that the checkpoint is written."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._deferral_depth = 0

    def handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        if self.signal_number is None:
            self.signal_number = signal_number
            if not self._deferral_depth:
                raise Interrupted(signal_number)

    def raise_if_received(self) -> None:
        """For a `signal_number` that another thread set, or whose exception was lost, as it is in a finaliser."""
        if self.signal_number is not None:
            raise Interrupted(self.signal_number)

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """A signal that arrives meanwhile is raised when the outermost such block ends."""
        self._deferral_depth += 1
        try:
            yield
        finally:
            self._deferral_depth -= 1
        if not self._deferral_depth:
            self.raise_if_received()


@contextlib.contextmanager
def handle_stop_signals(stop: StopSignal | None = None) -> Iterator[StopSignal]:
    stop = stop or StopSignal()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handlers[signal_number] = signal.signal(signal_number, stop.handle_signal)
    try:
        yield stop
    except Exception:
        stop.raise_if_received()  # A library may have wrapped `Interrupted` in an exception of its own.
        raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
