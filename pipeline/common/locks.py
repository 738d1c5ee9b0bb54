"""One writer for each store or run. A lock does not outlive a killed holder."""

import contextlib
import errno
import itertools
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import LOCK_FILE as LOCK_FILE
from pathgcn.pipeline.common.storage import PARTIAL_SUFFIX, Directory

_RECORD_PREFIX = b'{"version": '
_FILE_LOCK_TIMEOUT_SECONDS = 3
_HEARTBEAT_SECONDS = 2.0
_LEASE_SECONDS = 12.0
_POLL_SECONDS = 0.5

log = logging.getLogger("pathgcn")


def list_contents(directory: Directory) -> list[str]:
    """The names in `directory`, except its lock, partial files and `lost+found`."""
    return [
        name
        for name in directory.list_names()
        if name not in (LOCK_FILE, "lost+found") and not name.endswith(PARTIAL_SUFFIX)
    ]


def require_empty(directory: Directory, owner: str, *allowed: str) -> None:
    """Raise if `directory` holds a name outside `allowed`. `owner` describes the output, such as "a store"."""
    if unexpected := [name for name in list_contents(directory) if name not in allowed]:
        raise PathGCNError(
            f"{directory} holds files that are not {owner}'s, such as {unexpected[0]}. Choose another --out."
        )


def holds_own_record(directory: Directory, name: str) -> bool:
    """Whether the file `name` is a record that pathgcn wrote, even a corrupt one, and not a user's file."""
    data = directory.try_read(name)
    if data is None or not _RECORD_PREFIX.startswith(data[: len(_RECORD_PREFIX)]):
        return False
    try:
        return "checksum" in json.loads(data)
    except ValueError:
        return True


def acquire_lock(directory: Directory) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Hold the lock of `directory`. Yields a function to call before each commit; it raises if the lock was lost."""
    return _hold_lease(directory) if directory.is_remote else _hold_file_lock(directory)


def _create_locked_error(directory: Directory) -> PathGCNError:
    return PathGCNError(f"Another job is writing to {directory}. Wait for it to end, or choose another --out.")


@contextlib.contextmanager
def _hold_file_lock(directory: Directory) -> Iterator[Callable[[], None]]:
    Path(directory.location).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory.get_path(LOCK_FILE), thread_local=False, fallback_to_soft=False)
    try:
        acquired = lock.acquire(timeout=_FILE_LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise _create_locked_error(directory) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise PathGCNError(
            f"The file system of {directory} does not support flock ({os.strerror(error.errno)}). Mount it with locks "
            "enabled, or set --out to another file system or to a URL."
        ) from error
    with acquired:
        yield lambda: None


def _wait_for_lease_expiry(directory: Directory) -> bytes | None:
    """The content of an expired lease, or None if there is no lease. Raises if the holder renews it."""
    lease = directory.try_read(LOCK_FILE)
    if lease is None:
        return None
    log.info("%s is locked; waiting %.0f s for the lease to expire.", directory, _LEASE_SECONDS)
    deadline = time.monotonic() + _LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        current = directory.try_read(LOCK_FILE)
        if current is None:
            return None
        if current != lease:
            raise _create_locked_error(directory)
    return lease


@contextlib.contextmanager
def _hold_lease(directory: Directory) -> Iterator[Callable[[], None]]:
    """Object stores have no locks, so the holder rewrites a file, and a file that stops changing is taken over."""
    token = uuid.uuid4().hex.encode()
    released = threading.Event()

    def read_own_lease() -> bytes:
        lease = directory.try_read(LOCK_FILE)
        if lease is None or not lease.startswith(token):
            raise PathGCNError(f"Another job has taken over {directory}, so this one stops writing to it.")
        return lease

    def check_lease() -> None:
        read_own_lease()

    def send_heartbeats() -> None:
        serials = itertools.count()
        while not released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError, PathGCNError):
                directory.compare_and_swap(LOCK_FILE, read_own_lease(), b"%b %d" % (token, next(serials)))

    if not directory.compare_and_swap(LOCK_FILE, _wait_for_lease_expiry(directory), token):
        raise _create_locked_error(directory)
    heartbeat = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat.start()
    try:
        yield check_lease
    finally:
        released.set()
        heartbeat.join()
        with contextlib.suppress(OSError, PathGCNError):
            check_lease()
            directory.remove(LOCK_FILE)
