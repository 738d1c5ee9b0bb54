import pytest
from faults import read_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_reads_events(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    expected = [(row["epoch"], pytest.approx(row["loss"])) for row in read_metrics(run)]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == expected
    assert len(events.Scalars("valid/accuracy")) == 3
