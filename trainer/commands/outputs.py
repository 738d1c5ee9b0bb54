"""Recognise pathgcn's own earlier output, which is all that `predict` and `report` may replace."""

import csv
import re
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import Directory, compute_checksum, compute_stream_checksum
from pathgcn.trainer.inference.tables import PARQUET_METADATA

_MAX_HEAD_BYTES = 1 << 22
# The column names, each followed by a null character.
_PREDICTION_COLUMNS = re.compile(
    r"id\0(prediction\0(probability_[^\0]*\0)*|(prediction_[^\0]*\0){2,})(embedding(_\d+)?\0)*"
)
_REPORT_HEAD = re.compile(rb'<!doctype html><html lang="en"><head><meta .*?: pathgcn report</title>', re.DOTALL)


class OutputFile:
    """A `.csv`, `.parquet` or `.html` file at a path that the user chose.

    A CSV file has no room for a mark, so its checksum is in a hidden file beside it.
    """

    def __init__(self, location: str) -> None:
        self._directory, self._name = Directory(location).split_parent()
        self._suffix = self._name.rsplit(".", 1)[-1].lower()
        self._checksum_name = f".{self._name}.pathgcn"

    def exists(self) -> bool:
        return self._directory.get_file_size(self._name) is not None

    def require_replaceable(self) -> None:
        """Raise unless the file is missing, is empty or was written by pathgcn."""
        if not self._directory.get_file_size(self._name):
            return
        with self._directory.open_file(self._name) as file:
            if self._suffix == "csv":
                is_own = self._is_own_csv(file)
            elif self._suffix == "parquet":
                is_own = _is_own_parquet(file)
            else:
                is_own = bool(_REPORT_HEAD.match(file.read(_MAX_HEAD_BYTES)))
        if not is_own:
            raise PathGCNError(
                f"{self._directory.get_path(self._name)} exists, and is not recognisable as pathgcn's own unchanged "
                "output. Choose another --out, or delete the file."
            )

    def _is_own_csv(self, file: IO[bytes]) -> bool:
        if record := self._directory.try_read_record(self._checksum_name):
            return compute_stream_checksum(file) in record["files"]
        # Version 0.1.0 wrote no checksum. It quoted every name, and its lines ended in a line feed.
        header = file.readline(_MAX_HEAD_BYTES).decode(errors="replace")
        if not re.fullmatch(r'"id"(,"([^"\r]|"")*")+\n', header):
            return False
        return _has_distinctive_columns(next(csv.reader([header])))

    def write(self, data: bytes) -> None:
        self.require_replaceable()
        if self._suffix != "csv":
            self._directory.write(self._name, data)
            return
        checksums = [compute_checksum(data)]
        if self.exists():  # It stays recognisable if the job is killed between the next two writes.
            with self._directory.open_file(self._name) as file:
                checksums.append(compute_stream_checksum(file))
        self._directory.write_record(self._checksum_name, {"files": checksums})
        self._directory.write(self._name, data)

    def remove(self) -> None:
        if self.exists():
            self.require_replaceable()
            self._directory.remove(self._name)
            self._directory.remove(self._checksum_name)


def _has_prediction_columns(names: list[str]) -> bool:
    return bool(_PREDICTION_COLUMNS.fullmatch("".join(f"{name}\0" for name in names)))


def _has_distinctive_columns(names: list[str]) -> bool:
    """Any program may write just `id` and `prediction`."""
    return len(names) > 2 and _has_prediction_columns(names)


def _is_own_parquet(file: IO[bytes]) -> bool:
    """Arrow keeps the metadata when a user adds columns, so the columns are checked too."""
    try:
        schema = pq.read_schema(file)
    except (pa.ArrowException, OSError):
        return False
    if schema.metadata:
        return schema.metadata == PARQUET_METADATA and _has_prediction_columns(schema.names)
    # Version 0.1.0 wrote no metadata.
    return _has_distinctive_columns(schema.names) and pa.float64() not in schema.types
