"""The task class for each task name."""

import torch

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.records import Encoding
from pathgcn.trainer.tasks.base import Task
from pathgcn.trainer.tasks.classification import MulticlassTask, MultilabelTask
from pathgcn.trainer.tasks.regression import RegressionTask

_TASK_CLASSES: tuple[type[Task], ...] = (MulticlassTask, MultilabelTask, RegressionTask)
TASKS = {task_class.name: task_class for task_class in _TASK_CLASSES}


def get_task_class(store: Store) -> type[Task]:
    if store.task is None:
        raise PathGCNError(f"{store.directory} has no labels. Preprocess it with --nodes TABLE --label COLUMN.")
    return TASKS[store.task]


def create_task(encoding: Encoding, device: torch.device | str = "cpu", class_weight: float = 0.0) -> Task:
    """`class_weight` is for the training loss. Scores use a task without it."""
    task = TASKS[encoding.task](encoding.classes, encoding.target_scaling, torch.device(device))
    task.label_summary = encoding.label_summary
    if class_weight:
        task.set_class_weights(class_weight, torch.device(device))
    return task
