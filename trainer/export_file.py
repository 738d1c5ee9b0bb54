"""A trained model as one file of JSON and raw numbers. `docs/store.md` describes the format."""

import hashlib
import json
import math
import struct
from typing import NamedTuple

import msgspec
import numpy as np

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.trainer.records import RunRecord, Thresholds

EXPORT_VERSION = 1

_MAGIC = b"\x89pathgcn model\r\n"
# Every version starts with these, and ends with the checksum: the magic, the version and the size of the file.
_PREFIX = struct.Struct(f"<{len(_MAGIC)}sIQ")
_HEADER_SIZE = struct.Struct("<Q")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WEIGHT_TYPE = np.dtype("<f4")
_REPAIR_HINT = "Copy it again in binary mode, or repeat `pathgcn export`."


class ExportedModel(NamedTuple):
    record: RunRecord  # It has `conventions`, and names no store or file.
    weights: dict[str, np.ndarray]
    thresholds: Thresholds | None
    has_excluded_rows: bool = False  # Whether an --init-from ancestor trained on validation or test rows.


class _Header(msgspec.Struct, frozen=True):
    run: RunRecord
    thresholds: Thresholds | None
    has_excluded_rows: bool
    shapes: dict[str, list[int]]  # Of the weights, in the order of their values.


def is_file(location: str) -> bool:
    """An export is a file, and a run is a directory."""
    directory, name = Directory(location).split_parent()
    return not directory.location.endswith(":") and directory.get_file_size(name) is not None


def serialize_export(model: ExportedModel) -> bytes:
    shapes = {name: list(values.shape) for name, values in model.weights.items()}
    header = _Header(model.record, model.thresholds, model.has_excluded_rows, shapes)
    text = json.dumps(msgspec.to_builtins(header)).encode()
    arrays = (values.astype(_WEIGHT_TYPE).tobytes() for values in model.weights.values())
    body = b"".join([_HEADER_SIZE.pack(len(text)), text, *arrays])
    data = _PREFIX.pack(_MAGIC, EXPORT_VERSION, _PREFIX.size + len(body) + _CHECKSUM_BYTES) + body
    return data + hashlib.sha256(data).digest()


def _read_magic(directory: Directory, name: str) -> bytes:
    with directory.open_file(name) as file:
        return file.read(len(_MAGIC))


def require_replaceable(location: str) -> None:
    """Raise unless `location` is missing, an empty file or an export."""
    directory, name = Directory(location).split_parent()
    size = directory.get_file_size(name)
    if size is None and directory.exists(name):
        raise PathGCNError(f"--out {location} is a directory. Name a file, such as model.pathgcn.")
    if size and _read_magic(directory, name) != _MAGIC:
        raise PathGCNError(
            f"{location} exists, and is not an exported model. Choose another --out, or delete the file."
        )


def write_export(location: str, model: ExportedModel) -> int:
    """Returns the size of the file."""
    directory, name = Directory(location).split_parent()
    data = serialize_export(model)
    require_replaceable(location)
    directory.write(name, data)
    return len(data)


def _verify_envelope(data: bytes, location: str) -> None:
    if len(data) < _PREFIX.size + _CHECKSUM_BYTES:
        raise CorruptDataError(f"{location} is truncated: it has only {len(data)} bytes. {_REPAIR_HINT}")
    _, version, size = _PREFIX.unpack_from(data)
    if hashlib.sha256(memoryview(data)[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
        if len(data) < size:
            raise CorruptDataError(f"{location} is truncated: it has {len(data):,} of {size:,} bytes. {_REPAIR_HINT}")
        raise CorruptDataError(f"{location} is corrupt: it fails its checksum. {_REPAIR_HINT}")
    if version > EXPORT_VERSION:
        raise PathGCNError(
            f"{location} has format version {version}, newer than the version {EXPORT_VERSION} that this pathgcn "
            "reads. Upgrade pathgcn."
        )


def read_export(location: str) -> ExportedModel:
    directory, name = Directory(location).split_parent()
    if not _MAGIC.startswith(_read_magic(directory, name)):  # Before a foreign file of any size is read whole.
        raise PathGCNError(
            f"{location} is not an exported model: it does not start as one. Name a run's directory, or a file from "
            "`pathgcn export`."
        )
    data = directory.read(name)
    _verify_envelope(data, location)
    try:
        start = _PREFIX.size + _HEADER_SIZE.size
        stop = start + _HEADER_SIZE.unpack_from(data, _PREFIX.size)[0]
        header = msgspec.convert(json.loads(data[start:stop]), _Header)
        values = np.frombuffer(memoryview(data)[stop:-_CHECKSUM_BYTES], _WEIGHT_TYPE)
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in header.shapes.values()])[:-1])
        weights = {
            name: part.reshape(shape).astype(np.float32)
            for (name, shape), part in zip(header.shapes.items(), parts, strict=True)
        }
    except (ValueError, msgspec.ValidationError) as error:
        raise CorruptDataError(f"{location} is corrupt: {error}. {_REPAIR_HINT}") from None
    return ExportedModel(header.run, weights, header.thresholds, header.has_excluded_rows)
