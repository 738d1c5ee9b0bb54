"""Find a source's files, and load those that are read whole."""

import codecs
import contextlib
import lzma
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import format_size
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.store.writer import is_part_directory_name

PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".arrow", ".feather", ".ipc")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4", ".xz", ".zip")
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".edges", ".edgelist", ".el", ".cites", ".content", ".mtx")

# A directory with one of these entries keeps deleted rows in its data files.
_TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def is_hidden(name: str) -> bool:
    """Whether a file or directory is metadata, such as Spark's `_SUCCESS` and `.crc` files."""
    return name.startswith((".", "_"))


def is_documentation(name: str) -> bool:
    return bool(re.match(r"readme|licen[cs]e|citing|citation(s?\.|$)", name.lower()))


def split_words(name: str) -> list[str]:
    """The lower-case words of a file or column name: `user`, `id` for both `user_id` and `userID`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_table_file(path: Path) -> bool:
    if is_documentation(path.name):
        return False
    suffixes = PARQUET_SUFFIXES + ARROW_SUFFIXES + TEXT_SUFFIXES + COMPRESSED_SUFFIXES
    return path.suffix.lower() in suffixes or path.name.startswith(("part-", "out."))  # Spark's and KONECT's names.


def list_unassigned_files(directory: Path, settings: PreprocessSettings) -> list[Path]:
    """The files under `directory`, except hidden ones, a store's, and those that `--nodes` or `--features` name."""
    assigned = {Path(name).resolve() for name in (settings.nodes, settings.features) if name}
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and assigned.isdisjoint((path.resolve(), path.parent.resolve()))
        and not any(is_hidden(name) or is_part_directory_name(name) for name in path.relative_to(directory).parts)
    ]


def find_single_file(location: object, settings: PreprocessSettings, suffix: str) -> Path | None:
    """`location` if it has `suffix`, or the one such file of a directory that holds no table."""
    if not isinstance(location, Path):
        return None
    files = list_unassigned_files(location, settings) if location.is_dir() else [location]
    matches = [path for path in files if path.suffix.lower() == suffix]
    return matches[0] if len(matches) == 1 and not (location.is_dir() and any(map(is_table_file, files))) else None


def reject_transactional_table(directory: Path) -> None:
    """Raise if a transaction log says which of the files in `directory` are current."""
    for pattern, format_name in _TRANSACTION_LOGS.items():
        if any(directory.glob(pattern)):
            raise PathGCNError(
                f"{directory} is a table in the {format_name} format, whose files include deleted rows. Export its "
                "current version as plain Parquet."
            )


def _find_zip_member(path: Path) -> str:
    """The name of the one data file in a zip archive."""
    with zipfile.ZipFile(path) as archive:
        members = [PurePosixPath(member.filename) for member in archive.infolist() if not member.is_dir()]
    names = [str(name) for name in members if not any(map(is_hidden, name.parts)) and not is_documentation(name.name)]
    if len(names) != 1:
        raise PathGCNError(f"{path} holds {len(names)} data files, {names[:5]}. Unpack it and name the directory.")
    return names[0]


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED_SUFFIXES


def get_content_suffix(path: Path) -> str:
    """The lower-case suffix of the file after decompression: `.csv` for `edges.csv.gz`."""
    if path.suffix.lower() == ".zip":
        with translate_read_errors(path):
            return PurePosixPath(_find_zip_member(path)).suffix.lower()
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def open_decompressed(path: str | Path) -> Any:
    """A binary stream of the file's content. The suffix selects the codec."""
    match Path(path).suffix.lower():
        case ".xz":
            return lzma.open(path)
        case ".zip":
            with zipfile.ZipFile(path) as archive:
                return archive.open(_find_zip_member(Path(path)))
        case _:
            return pa.input_stream(str(path))


def read_head(path: Path) -> bytes:
    """The first bytes of the file's content, without a byte-order mark."""
    with translate_read_errors(path), open_decompressed(path) as file:
        return file.read(4096).removeprefix(codecs.BOM_UTF8)


def estimate_content_size(path: Path) -> int:
    """The approximate size in bytes of the file after decompression."""
    return path.stat().st_size * (3 if is_compressed(path) else 1)


def create_encoding_error(path: str | Path, reason: object) -> PathGCNError:
    return PathGCNError(f"{path} is not UTF-8 text ({reason}). Save it with the UTF-8 encoding.")


@contextlib.contextmanager
def translate_read_errors(path: str | Path) -> Iterator[None]:
    """Turn a library's exception about the content of `path` into a `PathGCNError` that names the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise create_encoding_error(path, error.reason) from error
    except (PathGCNError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise PathGCNError(
            f"Cannot read {path}: {type(error).__name__}: {error}. It may be empty, truncated or in another format; "
            "export it again."
        ) from error


def require_memory(required_bytes: float, memory: int, path: Path) -> None:
    """Raise if reading all of `path` takes more than `memory` bytes."""
    if required_bytes > memory:
        raise PathGCNError(
            f"{path} is read whole, which takes about {format_size(required_bytes)}, but --memory is "
            f"{format_size(memory)}. Raise --memory, or save the graph as Parquet tables and a .npy file, which are "
            "streamed."
        )


def open_npz(path: Path, memory: int, copy_count: float = 4) -> Any:
    """Open an `.npz` archive if `copy_count` times its content fits in `memory`. Pickled members are never loaded."""
    with zipfile.ZipFile(path) as archive:
        require_memory(copy_count * sum(member.file_size for member in archive.infolist()), memory, path)
    return np.load(path, allow_pickle=False)


def load_sparse_matrix(path: Path, memory: int) -> sp.csr_array:
    with translate_read_errors(path):
        with open_npz(path, memory) as archive:
            if "format" not in archive:
                raise PathGCNError(f"{path} is not from scipy.sparse.save_npz. Save a dense matrix as .npy.")
        matrix = sp.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        return sp.csr_array(matrix)
