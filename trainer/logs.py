"""A run's `metrics.jsonl` and TensorBoard events."""

import json
import tempfile
from pathlib import Path

import msgspec

from pathgcn.pipeline.common.storage import Directory, compute_checksum
from pathgcn.trainer.records import EpochMetrics

_METRICS_FILE = "metrics.jsonl"
_EVENTS_FILE = "tensorboard/events.out.tfevents.pathgcn"


def write_logs(directory: Directory, history: list[EpochMetrics]) -> None:
    """Rewrite both logs from a checkpointed history, so that a resumed run has no gap and no duplicate."""
    directory.write(_METRICS_FILE, _serialize_metrics(history))
    directory.write(_EVENTS_FILE, _serialize_events(history))


def verify_metrics_file(directory: Directory, history: list[EpochMetrics]) -> None:
    """Raise `CorruptDataError` unless the file matches `history`."""
    directory.read(_METRICS_FILE, compute_checksum(_serialize_metrics(history)))


def _serialize_metrics(history: list[EpochMetrics]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in msgspec.to_builtins(history)).encode()


def _serialize_events(history: list[EpochMetrics]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "events")
        writer = RecordWriter(str(path))
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for metrics in history:
            event = Event(wall_time=metrics.time, step=metrics.epoch)
            event.summary.value.add(tag="train/loss", simple_value=metrics.loss)
            for name, value in metrics.valid.items():
                event.summary.value.add(tag=f"valid/{name}", simple_value=value)
            writer.write(event.SerializeToString())
        writer.close()
        return path.read_bytes()
