"""A local directory or URL whose files are written atomically and verified when read."""

import contextlib
import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

import fsspec
import msgspec
import tenacity

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError

FORMAT_VERSION = 1
LOCK_FILE = ".lock"
PARTIAL_SUFFIX = ".partial"
_PARTIAL_NAME = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")
# `urlsplit` misses a password with a slash, as many of AWS's secret keys have. Digits before a slash are a port.
_URL_PASSWORD = re.compile(r"://[^/:]*:(?!\d+/)[^@]*@")
_MAX_ATTEMPTS = 4
_FIRST_RETRY_SECONDS = 0.25
_WRITE_RACE_SECONDS = 0.5
# The fields of fsspec's listings that change with a file's content, best first. Each backend has its own.
_VERSION_FIELDS = ("ETag", "generation", "etag", "mtime")


class FileStatus(NamedTuple):
    size: int
    version: str  # Empty if the backend reports none.


def compute_checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def compute_stream_checksum(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def compute_file_checksum(path: str | Path) -> str:
    with open(path, "rb") as file:
        return compute_stream_checksum(file)


def compute_digest(*values: Any) -> str:
    """A checksum of JSON values and records."""
    return compute_checksum(json.dumps(values, sort_keys=True, default=msgspec.to_builtins).encode())


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Write a local file that replaces `path` only once it is complete and synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _is_write_conflict(error: BaseException) -> bool:
    """Whether a conditional write was rejected. s3fs maps only some rejections to `FileExistsError`."""
    response = getattr(error.__cause__, "response", None)
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    return isinstance(error, FileExistsError) or status == HTTPStatus.PRECONDITION_FAILED


def _is_transient(error: BaseException) -> bool:
    """Each backend has its own exceptions for transient faults, so all but the known permanent errors count."""
    is_permanent = isinstance(error, FileNotFoundError | PermissionError) or _is_write_conflict(error)
    return isinstance(error, Exception) and not is_permanent


def _strip_file_scheme(location: str) -> str:
    if not location.startswith("file://"):
        return location
    host, separator, path = location.removeprefix("file://").partition("/")
    if host in (".", "..", "~"):
        return host + separator + path
    if host not in ("", "localhost"):
        raise PathGCNError(f"{location} names the host {host!r}. Write a local path, or file:///PATH.")
    return f"/{path}"


class Directory:
    """A local file is written under a temporary name and renamed. On an object store each file is one upload."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        text = _strip_file_scheme(os.fspath(location))
        self.is_remote = "://" in text
        if self.is_remote and (_URL_PASSWORD.search(text) or "?" in text or "::" in text):
            raise PathGCNError(
                "A URL may not hold credentials or options, because stores and runs record their locations. "
                "Set them in the environment, such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
            )
        self.location = text.rstrip("/") if self.is_remote else os.path.abspath(os.path.expanduser(text))

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Directory":
        return Directory(self.get_path(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (self.location,)

    def split_parent(self) -> tuple["Directory", str]:
        """This location as a directory and the name of a file in it."""
        parent, name = self.location.rsplit("/", 1)
        return Directory(parent or "/"), name

    def get_path(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise CorruptDataError(
                f"{self} names the file {name!r}, which lies outside it. pathgcn did not write that."
            )
        return f"{self.location}/{name}" if name else self.location

    @cached_property
    def _fs_and_root(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """The file system, configured with the URL's host, port and user, and this directory's path in it."""
        if not self.is_remote:
            return fsspec.filesystem("file"), self.location
        try:
            file_system, root = fsspec.url_to_fs(self.location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise PathGCNError(f"Cannot open {self}: {error}") from error
        return file_system, root

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        return self._fs_and_root[0]

    def _get_fs_path(self, name: str) -> str:
        suffix = self.get_path(name).removeprefix(self.location)
        return self._fs_and_root[1].rstrip("/") + suffix or "/"

    def _call_with_retries[T](self, operation: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if not self.is_remote:
            return operation(*args, **kwargs)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            wait=tenacity.wait_exponential(multiplier=_FIRST_RETRY_SECONDS),
        )
        try:
            return retrying(operation, *args, **kwargs)
        except PermissionError as error:
            raise PermissionError(f"{self} refused access ({error}). Check the credentials") from error
        except tenacity.RetryError as error:
            cause = error.last_attempt.exception()
            raise OSError(
                f"{self} failed {_MAX_ATTEMPTS} times: {cause}. Check the address and the credentials"
            ) from cause

    def exists(self, name: str) -> bool:
        try:
            self._call_with_retries(self._fs.info, self._get_fs_path(name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def get_file_size(self, name: str) -> int | None:
        """None if `name` is missing or a directory."""
        path = self._get_fs_path(name)
        if not self.is_remote:
            return os.path.getsize(path) if os.path.isfile(path) else None
        try:
            entry = self._call_with_retries(self._fs.info, path)
        except FileNotFoundError:
            return None
        return int(entry["size"]) if entry["type"] == "file" else None

    def open_file(self, name: str) -> IO[bytes]:
        """For reading a file that may be too large for memory."""
        return self._call_with_retries(self._fs.open, self._get_fs_path(name), "rb")

    def list_names(self) -> list[str]:
        """The files and directories directly inside."""
        if not self.is_remote and os.path.isfile(self.location):
            raise PathGCNError(f"{self} is a file. Name a directory.")
        try:
            paths = self._call_with_retries(self._fs.ls, self._get_fs_path(""), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rsplit("/", 1)[-1] for path in paths if not path.endswith("/"))

    def list_files(self) -> dict[str, FileStatus]:
        """The files at any depth, by relative path. If this location is a file, that has the path ""."""
        root = self._get_fs_path("")
        try:
            entry = self._call_with_retries(self._fs.info, root)
        except FileNotFoundError:
            return {}
        entries = {}
        if entry["type"] != "file" or not entry["size"]:  # An empty object may mark a directory.
            listing = self._call_with_retries(self._fs.find, root, detail=True)
            entries = {path.removeprefix(f"{root}/"): item for path, item in listing.items() if path != root}
        return {
            name: FileStatus(int(item["size"]), str(next(filter(None, map(item.get, _VERSION_FIELDS)), "")))
            for name, item in sorted((entries or {"": entry}).items())
            if item["type"] == "file" and not item["name"].endswith("/")
        }

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self._call_with_retries(self._fs.cat_file, self._get_fs_path(name), start=start, end=stop)

    def try_read(self, name: str) -> bytes | None:
        """The file's content, or None if it is missing."""
        try:
            return self._call_with_retries(self._fs.cat_file, self._get_fs_path(name))
        except FileNotFoundError:
            return None

    def read(self, name: str, expected: str | None = None) -> bytes:
        """The file's content, verified against the checksum `expected` if that is given."""
        data = self.try_read(name)
        if data is None:
            raise CorruptDataError(f"{self.get_path(name)} is missing.")
        if expected is not None and compute_checksum(data) != expected:
            raise CorruptDataError(f"{self.get_path(name)} is corrupt: it fails its checksum.")
        return data

    def write(self, name: str, data: bytes) -> None:
        if self.is_remote:
            self._call_with_retries(self._fs.pipe_file, self._get_fs_path(name), data)
        else:
            with write_atomically(Path(self.get_path(name))) as file:
                file.write(data)

    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        """Write a remote file only if it holds `expected`, or for None is missing. Returns whether it holds `data`.

        S3 makes this atomic. On other backends the last of two concurrent writes wins, and the result reports that.
        """
        path = self._get_fs_path(name)
        is_s3 = urlsplit(self.location).scheme in ("s3", "s3a")
        try:
            condition: dict[str, str] = {}
            if expected is None:
                condition["mode"] = "create"
            elif is_s3:
                condition["IfMatch"] = self._call_with_retries(self._fs.info, path)["ETag"]
            if self.try_read(name) != expected:
                return False
            self._call_with_retries(self._fs.pipe_file, path, data, **condition)
        except OSError as error:
            was_deleted = expected is not None and isinstance(error, FileNotFoundError)
            if not (was_deleted or _is_write_conflict(error)):
                raise
        if not is_s3:
            time.sleep(_WRITE_RACE_SECONDS)
        # A retried write conflicts with its own first attempt if only the response was lost, so the content decides.
        return self.try_read(name) == data

    def remove(self, name: str) -> None:
        """Delete a file or a directory tree, if it exists. The name is literal, never a pattern."""
        with contextlib.suppress(FileNotFoundError):
            if not self.is_remote:
                self._fs.rm(self.get_path(name), recursive=True)
                return
            for path in self._call_with_retries(self._fs.find, self._get_fs_path(name)):
                self._call_with_retries(self._fs.rm_file, path)

    def remove_if_empty(self) -> None:
        """Delete a local directory and its lock file. Raises `OSError` if it holds anything else."""
        if not self.is_remote:
            Path(self.get_path(LOCK_FILE)).unlink(missing_ok=True)
            os.rmdir(self.location)

    def remove_partial_files(self) -> None:
        """Delete the partial files of a killed job. Call it only while holding the directory's lock.

        A subdirectory with a lock of its own belongs to another job, and is skipped.
        """
        if self.is_remote:
            return
        for parent, subdirectories, names in Path(self.location).walk():
            subdirectories[:] = [name for name in subdirectories if not os.path.exists(parent / name / LOCK_FILE)]
            for name in filter(_PARTIAL_NAME.fullmatch, names):
                (parent / name).unlink(missing_ok=True)

    def write_record(self, name: str, record: dict[str, Any] | msgspec.Struct) -> None:
        """Write JSON that carries the format version and its own checksum."""
        fields = msgspec.to_builtins(record) if isinstance(record, msgspec.Struct) else record
        versioned = {"version": FORMAT_VERSION, **fields}
        self.write(name, json.dumps({**versioned, "checksum": compute_digest(versioned)}).encode())

    def read_record(self, name: str) -> dict[str, Any]:
        try:
            record = json.loads(self.read(name))
            version, expected = int(record["version"]), record.pop("checksum", None)
        except (ValueError, KeyError, TypeError):
            raise CorruptDataError(
                f"{self.get_path(name)} is corrupt: it is not the JSON that pathgcn wrote."
            ) from None
        if version > FORMAT_VERSION:
            raise PathGCNError(
                f"{self.get_path(name)} has format version {version}, newer than the version {FORMAT_VERSION} that "
                "this pathgcn reads. Upgrade pathgcn."
            )
        if compute_digest(record) != expected:
            raise CorruptDataError(f"{self.get_path(name)} is corrupt: it fails its checksum.")
        return dict(record)

    def try_read_record(self, name: str) -> dict[str, Any] | None:
        try:
            return self.read_record(name)
        except CorruptDataError:
            return None

    def read_struct[T](self, name: str, struct_type: type[T]) -> T:
        """`read_record` as a typed record."""
        try:
            return msgspec.convert(self.read_record(name), struct_type)
        except msgspec.ValidationError as error:
            raise CorruptDataError(f"{self.get_path(name)} is corrupt: {error}.") from None

    def try_read_struct[T](self, name: str, struct_type: type[T]) -> T | None:
        try:
            return self.read_struct(name, struct_type)
        except CorruptDataError:
            return None
