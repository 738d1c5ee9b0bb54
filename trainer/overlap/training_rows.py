"""The rows that a run trained on, in its directory or in its store. `docs/store.md` describes the format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pathgcn.pipeline.common.errors import CorruptDataError
from pathgcn.pipeline.common.storage import Directory, compute_checksum
from pathgcn.pipeline.store.reader import TRAIN, Store, has_label
from pathgcn.trainer.overlap.fingerprints import FingerprintReader, Fingerprints, read_row_keys
from pathgcn.trainer.records import TRAINING_ROWS_DIRECTORY, RunRecord
from pathgcn.trainer.tasks.heads import HEADS

_INDEX_FILE = "index.json"
_FINGERPRINT_FILE = "fingerprints.parquet"
_MAX_BLOCK_ROWS = 1 << 22
_MAX_SAMPLE_NODES = 1 << 19  # In node tasks. The ids of graphs are only row numbers, so every graph has a fingerprint.


class TrainingSummary(msgspec.Struct, frozen=True):
    row_count: int
    node_count: int  # Of the whole store, like `arc_count`.
    arc_count: int


class _Index(msgspec.Struct, frozen=True):
    identity: str  # The run's.
    summary: TrainingSummary
    files: dict[str, str]  # Each file's checksum.


def group_shards(row_counts: np.ndarray) -> list[list[int]]:
    """The shards that have rows, in blocks of about `_MAX_BLOCK_ROWS` rows."""
    shards = np.flatnonzero(row_counts)
    block_numbers = np.cumsum(row_counts[shards]) // _MAX_BLOCK_ROWS
    return [shards[block_numbers == number].tolist() for number in np.unique(block_numbers)]


class TrainingRows(ABC):
    summary: TrainingSummary

    @abstractmethod
    def iterate_keys(self) -> Iterator[np.ndarray]:
        """The keys of all the rows' ids, in sorted blocks of bounded size."""

    @abstractmethod
    def read_sample(self) -> Fingerprints:
        """The fingerprints of all the rows or, in a large graph, of those in some shards. They are sorted by key."""


class StoreTrainingRows(TrainingRows):
    """Reads them from a store whose graph, features and labels are those that the run was trained on."""

    def __init__(self, store: Store, record: RunRecord) -> None:
        self._store = store
        self._encoding = record.encoding
        self._split = record.settings.split
        self._row_counts = store.get_labelled_counts(self._split, TRAIN)
        self.summary = TrainingSummary(int(self._row_counts.sum()), store.node_count, store.arc_count)

    def _find_rows(self, shard: int) -> np.ndarray:
        labels, roles = self._store.read_labels(shard, self._split)
        return np.flatnonzero(has_label(labels) & (roles == TRAIN))

    def iterate_keys(self) -> Iterator[np.ndarray]:
        for shards in group_shards(self._row_counts):
            keys = [read_row_keys(self._store, self._encoding.level, shard)[self._find_rows(shard)] for shard in shards]
            yield np.sort(np.concatenate(keys))

    def read_sample(self) -> Fingerprints:
        shards = np.flatnonzero(self._row_counts).tolist()
        if not HEADS[self._encoding.level].selects_graphs:
            shards = shards[:: math.ceil(self._store.shard_sizes[shards].sum() / _MAX_SAMPLE_NODES)]
        reader = FingerprintReader(self._store, self._encoding)
        sample = Fingerprints.concatenate([reader.read_shard(shard, self._find_rows(shard)) for shard in shards])
        return sample.select(sample.key.argsort())


class RecordedTrainingRows(TrainingRows):
    """Reads them from a run's directory. Raises `CorruptDataError` for a missing or corrupt file."""

    def __init__(self, run_directory: Directory, record: RunRecord) -> None:
        self._directory = run_directory / TRAINING_ROWS_DIRECTORY
        self._index = self._directory.read_struct(_INDEX_FILE, _Index)
        if self._index.identity != record.identity:
            raise CorruptDataError(f"{self._directory.get_path(_INDEX_FILE)} belongs to another run.")
        self.summary = self._index.summary

    def verify_checksums(self) -> None:
        for name, checksum in self._index.files.items():
            self._directory.read(name, checksum)

    def _read_columns(self, name: str) -> list[np.ndarray]:
        table = pq.ParquetFile(pa.BufferReader(self._directory.read(name, self._index.files[name]))).read()
        return [column.to_numpy() for column in table.columns]

    def iterate_keys(self) -> Iterator[np.ndarray]:
        return (self._read_columns(name)[0] for name in self._index.files if name != _FINGERPRINT_FILE)

    def read_sample(self) -> Fingerprints:
        return Fingerprints(*self._read_columns(_FINGERPRINT_FILE))


def find_recording_error(run_directory: Directory, record: RunRecord) -> str | None:
    """Describe the first file of the run's training rows that is missing or corrupt."""
    try:
        RecordedTrainingRows(run_directory, record).verify_checksums()
    except CorruptDataError as error:
        return str(error)
    return None


def write_training_rows(run_directory: Directory, record: RunRecord, rows: TrainingRows) -> None:
    """The index is written after the files that it names."""
    directory, checksums = run_directory / TRAINING_ROWS_DIRECTORY, {}

    def write_file(name: str, columns: Sequence[np.ndarray]) -> None:
        sink, table = pa.BufferOutputStream(), pa.table(dict(zip(Fingerprints._fields, columns, strict=False)))
        encodings = {"key": "DELTA_BINARY_PACKED"}
        pq.write_table(table, sink, compression="zstd", use_dictionary=False, column_encoding=encodings)
        data = sink.getvalue().to_pybytes()
        directory.write(name, data)
        checksums[name] = compute_checksum(data)

    for number, keys in enumerate(rows.iterate_keys()):
        write_file(f"keys-{number:05d}.parquet", [keys])
    write_file(_FINGERPRINT_FILE, rows.read_sample())
    directory.write_record(_INDEX_FILE, _Index(record.identity, rows.summary, checksums))
