"""Resize a trained model's input and output maps for an extended encoding."""

import torch

from pathgcn.trainer.records import StateDict
from pathgcn.trainer.tasks.registry import create_task
from pathgcn.trainer.warm_start.encoding import ExtendedEncoding


def extend_weights(parent: StateDict, extended: ExtendedEncoding) -> StateDict:
    """A new input has zero weights. The task initialises a new class."""
    encoding, input_indices, parent_classes = extended
    input_map = parent["opening"].new_zeros(encoding.input_width, parent["opening"].shape[1])
    input_map[input_indices] = parent["opening"]

    task = create_task(encoding)
    parent_outputs = torch.column_stack([parent["closing.weight"], parent["closing.bias"]])
    known_outputs = parent_outputs[parent_classes[parent_classes >= 0]]
    outputs = torch.stack(
        [
            parent_outputs[parent_index] if parent_index >= 0 else task.initialize_new_output(index, known_outputs)
            for index, parent_index in enumerate(parent_classes.tolist())
        ]
    )
    resized = {"opening": input_map, "closing.weight": outputs[:, :-1], "closing.bias": outputs[:, -1]}
    return parent | {name: values.clone() for name, values in resized.items()}
