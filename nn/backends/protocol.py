"""What a device must provide. Tensors are contiguous and on one device, and no operation checks its arguments."""

from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from pathgcn.pipeline.graph.csr import Adjacency

# A seed in an int64 tensor of one element is read by the kernels, so a replayed CUDA graph sees its current value.
type Seed = int | Tensor

LAYER_NORM_EPSILON = 1e-5  # That of torch's LayerNorm.
GATE_WORD_BITS = 64
# Dropout keeps element i if the hash of `key + i * MASK_STRIDE` reaches a threshold. Each round of the hash is
# `bits = (bits ^ bits >> shift) * factor` in 32 bits.
MASK_STRIDE = 0x9E3779B9
MASK_HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))


class TensorAdjacency(NamedTuple):
    """Row j lists the nodes that a walk at j can step to."""

    indptr: Tensor  # int64 [n + 1]
    indices: Tensor  # int32 [arcs]
    weights: Tensor | None = None  # positive float32 [arcs]

    @classmethod
    def from_numpy(cls, adjacency: Adjacency) -> Self:
        indptr, indices, weights = adjacency
        weight_tensor = None if weights is None else torch.from_numpy(weights)
        return cls(torch.from_numpy(indptr), torch.from_numpy(indices), weight_tensor)

    @property
    def node_count(self) -> int:
        return len(self.indptr) - 1


class CSR(NamedTuple):
    """The arrays of a `StackedCSR`. Entries after `indptr[-1]` are padding."""

    indptr: Tensor
    cols: Tensor
    weights: Tensor  # An expanded scalar if all entries have one weight.
    step_count: int
    column_count: int
    row_length: int | None = None  # Set if every CSR row has this many entries.
    schedule: Tensor | None = None  # From `Backend.schedule_rows`.


class DropoutMask(NamedTuple):
    """A mask that is a function of `seed + stream` and each element's index, the same on every device.

    Rows are numbered from `first_row`, so a part of a matrix gets the mask that it has in the whole matrix.
    """

    rate: float
    seed: Seed = 0
    stream: int = 0
    first_row: int = 0

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate)

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32)

    def offset_stream(self, offset: int) -> "DropoutMask":
        return DropoutMask(self.rate, self.seed, self.stream + offset, self.first_row)


class Update(NamedTuple):
    """The residual update `dropout(relu(mapped + bias))`."""

    mapped: Tensor  # [n, c]
    bias: Tensor  # [c]
    mask: DropoutMask
    gates: Tensor  # int64 [n, ceil(c / 64)]. Receives a bit for each element that passed the ReLU and the mask.
    out: Tensor  # Receives the updated state. It may be the state.


class Normalized(NamedTuple):
    """The result of LayerNorm without gain and shift."""

    values: Tensor  # [n, c]
    inverse_std: Tensor  # [n]


class Backend(Protocol):
    """Every operation is deterministic. Weights over channels are float32, or float64 for float64 features."""

    def allocate_rows(self, row_count: int, like: Tensor) -> Tensor:
        """An uninitialised [row_count, c] tensor with the width, type and device of `like`."""

    def group_edges(self, source: Tensor, target: Tensor, node_count: int, weights: Tensor | None) -> TensorAdjacency:
        """Group edges by target, in their order, without those of weight zero."""

    def sample_walks(self, adjacency: TensorAdjacency, length: int, count: int, seed: int, starts: range) -> Tensor:
        """The int32 walks [starts, length, count] that `pipeline.graph.walks` defines for `seed`."""

    def index_walks(self, walks: Tensor, column_count: int) -> CSR:
        """Matrix i averages the nodes in `walks[:, i + 1]`, for int32 `walks` [rows, k, p] with k at least 2."""

    def index_transition(self, adjacency: TensorAdjacency, column_count: int, first_row: int) -> CSR:
        """D^-1 A. A row j with no neighbours gets the single column `first_row + j`."""

    def relabel_nodes(self, nodes: Tensor, spans: Tensor, node_count: int, first_landmark: int, shift: int) -> None:
        """Add its span's offset to each of the int32 `nodes`, which are below `node_count`, in place.

        `spans` is int64 [3, spans]: ascending starts, stops and offsets. A node in no span becomes its landmark,
        `first_landmark + (node >> shift)`.
        """

    def transpose(self, matrix: CSR) -> CSR:
        """Transpose each matrix, keeping the entries of a column in row order. Weights may have any type."""

    def schedule_rows(self, matrix: CSR) -> Tensor | None:
        """What the gathers need to balance rows of unequal length. It does not depend on the weights."""

    def gather(
        self,
        matrix: CSR,
        own_weights: Tensor | None,
        step_weights: Tensor | None,
        own: Tensor | None,
        source: Tensor,
        skip: Tensor | None,
        skip_weight: float,
        out: Tensor,
    ) -> None:
        """`out = own_weights * own + sum_i step_weights[i] * (matrix_i @ source) + skip_weight * skip`.

        `own_weights` is [c] and `step_weights` [steps, c]; None means ones. An `own` or `skip` of None is left out.
        `out` may be `own`.
        """

    def gather_backward(
        self,
        matrix: CSR,
        own_weights: Tensor | None,
        step_weights: Tensor,
        own: Tensor,
        source: Tensor,
        x: Tensor,
        carry: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        """As `gather`, and with `g = [own, matrix_0 @ source, ...]` return `sum_rows g[i] * x` as [steps + 1, c].

        `carry` receives the last product. `out` may be `own`.
        """

    def apply_dropout(
        self, x: Tensor, gate: Tensor | None, scale: float, mask: DropoutMask | None, out: Tensor
    ) -> None:
        """`out = scale * x` where `gate` is positive or NaN and `mask` keeps the element, and 0 elsewhere."""

    def add_and_normalize(self, state: Tensor, update: Update | None, normalized: Normalized | None) -> None:
        """Add `update` to `state`, and write the LayerNorm of the sum. `normalized.values` may be `update.mapped`."""

    def add_and_normalize_backward(
        self,
        grad_state: Tensor,
        grad_normalized: Tensor | None,
        normalized: Normalized | None,
        gates: Tensor | None,
        scale: float,
        grad_state_out: Tensor,
        grad_mapped_out: Tensor,
    ) -> Tensor | None:
        """The backward pass of `add_and_normalize`. It may work in place.

        With `grad_normalized`, write the total gradient of the state to `grad_state_out`. With `gates`, write that
        of `mapped` to `grad_mapped_out`, and return partial sums [parts, c] of the gradient of the bias.
        """
