"""Summarise the labels of a split's training rows. No other row's label has a part in it."""

import numpy as np

from pathgcn.pipeline.store.reader import TRAIN, Store, has_label
from pathgcn.trainer.records import LabelSummary
from pathgcn.trainer.tasks.registry import get_task_class


def summarize_training_labels(whole_store: Store, split: str) -> LabelSummary:
    """Reads every shard's labels, one at a time, because a rare class may lie in a few shards."""
    store = whole_store.training
    row_counts = store.get_labelled_counts(split, TRAIN)

    def read_training_labels(shard: int) -> np.ndarray:
        labels, roles = store.read_labels(shard, split)
        return np.asarray(labels[has_label(labels) & (roles == TRAIN)])

    chunks = map(read_training_labels, np.flatnonzero(row_counts).tolist())
    return get_task_class(store).summarize_labels(chunks, int(row_counts.sum()), len(store.classes))


def choose_default_metric(store: Store, split: str) -> str:
    """The data set's own metric or else, as accuracy hides a model that never predicts a rare class, `pr-auc`."""
    if store.metric:
        return store.metric
    metrics = get_task_class(store.training).metrics
    return "pr-auc" if "pr-auc" in metrics and summarize_training_labels(store, split).is_rare else metrics[0]
