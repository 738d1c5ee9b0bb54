"""Turn expected exceptions into a message and an exit status."""

import contextlib
import errno
import signal
from collections.abc import Iterator

import click

from pathgcn.pipeline.common.errors import Interrupted, PathGCNError

_DISK_FULL_HINT = "Free disk space, then run the same command again."
_ERRNO_HINTS: dict[int | None, str] = {
    errno.ENOSPC: _DISK_FULL_HINT,
    errno.EDQUOT: _DISK_FULL_HINT,
    errno.EROFS: "Choose a writable directory.",
    errno.EACCES: "Check its permissions.",
}


def get_signal_exit_code(signal_number: int) -> int:
    """The status that a shell reports for a process terminated by this signal."""
    return 128 + signal_number


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Report invalid input, resource errors and stop signals without a traceback."""
    try:
        yield
    except PathGCNError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"{error}. {_ERRNO_HINTS.get(error.errno, '')}".strip()) from None
    except ModuleNotFoundError as error:
        hint = "Install pathgcn's dependencies on this host; for a Ray job, use `pathgcn submit ray --install`."
        raise click.ClickException(f"{error}. {hint}") from None
    except MemoryError:
        raise click.ClickException("Out of memory. Set --memory to what is free on this host.") from None
    except Interrupted as interruption:
        signal_name = signal.Signals(interruption.signal_number).name
        click.echo(f"Stopped by {signal_name}. Run the same command again to resume.", err=True)
        raise click.exceptions.Exit(get_signal_exit_code(interruption.signal_number)) from None
