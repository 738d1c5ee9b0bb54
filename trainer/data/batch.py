"""What the training loop asks a loader for, and what it gets."""

from typing import NamedTuple

from torch import Tensor

from pathgcn.nn.backends.protocol import Seed
from pathgcn.nn.model import Features
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR
from pathgcn.trainer.data.subgraph import NodeRange, Shards


class GraphSlice(NamedTuple):
    """The elements `[start::stride]` of the shards' training graphs, after a shuffle with `seed`."""

    seed: int
    start: int
    stride: int


class BatchSpec(NamedTuple):
    """Determines one batch completely."""

    shards: Shards
    labelled_count: int  # Its labelled training nodes or graphs.
    seed: int  # For paths and dropout.
    repetition: int  # How often the shards have been drawn before. It selects the stored walk sets.
    graph_slice: GraphSlice | None = None  # None takes every training graph of the shards.
    ranges: tuple[NodeRange, ...] | None = None  # None takes every node of the shards.


class ModelInput(NamedTuple):
    """Its nodes are those of the subgraph, then any landmarks, then any padding."""

    features: Features
    propagators: tuple[Propagator, ...]  # One for each sample of the paths.
    membership: StackedCSR | None  # In graph tasks, from `index_graphs`.


class Batch(NamedTuple):
    """On the training device. In a step of static shapes the numbers are scalar tensors there too."""

    inputs: ModelInput
    rows: Tensor  # The labelled training nodes or graphs. Padding repeats row 0, with a label that has no loss.
    labels: Tensor
    seed: Seed
    row_count: int | Tensor  # Its nodes or graphs, without landmarks and padding.
    labelled_count: float | Tensor  # It weights the consistency loss. A part of a graph has its nodes' share.
