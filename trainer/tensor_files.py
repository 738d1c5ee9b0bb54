"""Checkpoints and models as `.pt` files that hold only tensors and plain values."""

import hashlib
import io
import pickle

import msgspec
import torch

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.storage import FORMAT_VERSION, Directory
from pathgcn.trainer.records import Checkpoint, InitialState, SavedModel, StateDict


def compute_weights_digest(weights: StateDict) -> str:
    digest = hashlib.sha256()
    for name, values in sorted(weights.items()):
        digest.update(name.encode() + values.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def serialize_tensor_file(content: Checkpoint | InitialState | SavedModel) -> bytes:
    fields = {
        name: msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else value
        for name, value in msgspec.structs.asdict(content).items()
    }
    buffer = io.BytesIO()
    torch.save({"version": FORMAT_VERSION, **fields}, buffer)
    return buffer.getvalue()


def read_verified_bytes(directory: Directory, name: str) -> bytes:
    """Read a file named `PREFIX-CHECKSUM.pt`, and verify the checksum."""
    return directory.read(name, name.removesuffix(".pt").rpartition("-")[2])


def load_tensor_file[T](directory: Directory, name: str, content_class: type[T]) -> T:
    buffer = io.BytesIO(read_verified_bytes(directory, name))
    path = directory.get_path(name)
    try:
        fields = torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise CorruptDataError(f"{path} holds something other than tensors, so it is not loaded.") from None
    if fields["version"] > FORMAT_VERSION:
        raise PathGCNError(f"{path} has a newer format version. Upgrade pathgcn.")
    try:
        return msgspec.convert(fields, content_class)
    except msgspec.ValidationError as error:
        raise CorruptDataError(f"{path} is corrupt: {error}.") from None
