"""The baseline models, built from PyG's layers."""

import itertools

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric import nn as geometric
from torch_geometric.data import Batch

_ATTENTION_HEADS = 8
_APPNP_STEPS = 10


class ModelSettings(msgspec.Struct, frozen=True, kw_only=True):
    layers: int
    channels: int
    dropout: float
    alpha: float = 0.1  # For APPNP and GCNII.
    theta: float = 0.5  # For GCNII.
    norm: str = "layer"  # For the tuned models: `layer` or `batch`.


class NodeModel(nn.Module):
    """`forward(x, *graph)` takes dense or sparse COO features, and passes `graph` to each convolution.

    `linears` and `convs` are separate because they can have different weight decays.
    """

    takes_edge_index = False  # Otherwise the graph is a normalised adjacency matrix.
    averages_neighbours = False  # Whether that matrix is a mean, rather than GCN's.

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.dropout = settings.dropout
        self.linears = nn.ModuleList()
        self.convs = nn.ModuleList()

    def apply_dropout(self, x: Tensor) -> Tensor:
        if not x.is_sparse:
            return functional.dropout(x, self.dropout, self.training)
        values = self.apply_dropout(x.values())
        return torch.sparse_coo_tensor(x.indices(), values, x.shape, is_coalesced=True, check_invariants=False)


class MLP(NodeModel):
    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.linears.extend([nn.Linear(in_channels, settings.channels), nn.Linear(settings.channels, class_count)])

    def project_input(self, x: Tensor) -> Tensor:
        return self.linears[0](self.apply_dropout(x)).relu()

    def project_output(self, x: Tensor) -> Tensor:
        return self.linears[1](self.apply_dropout(x))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        return self.project_output(self.project_input(x))


class APPNP(MLP):
    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__(in_channels, class_count, settings)
        self.convs.append(geometric.APPNP(_APPNP_STEPS, settings.alpha, normalize=False))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        return self.convs[0](super().forward(x), *graph)


class GCNII(MLP):
    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__(in_channels, class_count, settings)
        for layer in range(1, settings.layers + 1):
            self.convs.append(
                geometric.GCN2Conv(settings.channels, settings.alpha, settings.theta, layer, normalize=False)
            )

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        x = x_0 = self.project_input(x)
        for conv in self.convs:
            x = conv(self.apply_dropout(x), x_0, *graph).relu()
        return self.project_output(x)


class GCN(NodeModel):
    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__(settings)
        widths = [in_channels, *[settings.channels] * (settings.layers - 1), class_count]
        self.convs.extend(geometric.GCNConv(*shape, normalize=False) for shape in itertools.pairwise(widths))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        *hidden_convs, output_conv = self.convs
        for conv in hidden_convs:
            x = conv(self.apply_dropout(x), *graph).relu()
        return output_conv(self.apply_dropout(x), *graph)


class JKNet(GCN):
    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__(in_channels, settings.channels, settings)
        self.jumping_knowledge = geometric.JumpingKnowledge("cat")
        self.linears.append(nn.Linear(settings.layers * settings.channels, class_count))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        layer_outputs = []
        for conv in self.convs:
            x = conv(self.apply_dropout(x), *graph).relu()
            layer_outputs.append(x)
        return self.linears[0](self.apply_dropout(self.jumping_knowledge(layer_outputs)))


class GAT(NodeModel):
    takes_edge_index = True

    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__(settings)
        head_channels = settings.channels // _ATTENTION_HEADS
        self.convs.append(geometric.GATConv(in_channels, head_channels, _ATTENTION_HEADS, dropout=self.dropout))
        self.convs.append(geometric.GATConv(settings.channels, class_count, dropout=self.dropout))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        x = functional.elu(self.convs[0](self.apply_dropout(x), *graph))
        return self.convs[1](self.apply_dropout(x), *graph)


class TunedGCN(NodeModel):
    """GCN as Luo et al. (2024) tune it: each layer adds a linear map of its input, and is normalised."""

    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__(settings)
        for width in (in_channels, *[settings.channels] * (settings.layers - 1)):
            self.convs.append(geometric.GCNConv(width, settings.channels, normalize=False))
            norm = (nn.BatchNorm1d if settings.norm == "batch" else nn.LayerNorm)(settings.channels)
            self.linears.extend([nn.Linear(width, settings.channels), norm])
        self.linears.append(nn.Linear(settings.channels, class_count))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        *modules, output_map = self.linears
        for conv, skip, norm in zip(self.convs, modules[::2], modules[1::2], strict=True):
            x = self.apply_dropout(norm(conv(x, *graph) + skip(x)).relu())
        return output_map(x)


class TunedSAGE(TunedGCN):
    """The same with GraphSAGE's mean. The linear skip is also its map of the root node."""

    averages_neighbours = True


NODE_MODELS: dict[str, type[MLP | GCN | GAT | TunedGCN]] = {
    "MLP": MLP,
    "APPNP": APPNP,
    "GCNII": GCNII,
    "GCN": GCN,
    "DropEdge": GCN,  # It differs only in training.
    "JKNet": JKNet,
    "GAT": GAT,
    "TunedGCN": TunedGCN,
    "TunedSAGE": TunedSAGE,
}


class GIN(nn.Module):
    """GIN-0 (Xu et al. 2019). The logits are the sum of a linear head on each layer's pooled output."""

    def __init__(self, in_channels: int, class_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self.dropout = settings.dropout
        widths = [in_channels, *[settings.channels] * settings.layers]
        self.convs = nn.ModuleList(
            geometric.GINConv(geometric.MLP([in_width, out_width, out_width], plain_last=False))
            for in_width, out_width in itertools.pairwise(widths)
        )
        self.heads = nn.ModuleList(nn.Linear(width, class_count) for width in widths)

    def forward(self, batch: Batch) -> Tensor:
        x = batch.x
        logits = [self.heads[0](geometric.global_add_pool(x, batch.batch))]
        for conv, head in zip(self.convs, list(self.heads)[1:], strict=True):
            x = conv(x, batch.edge_index)
            logits.append(head(geometric.global_add_pool(x, batch.batch)))
        return functional.dropout(torch.stack(logits), self.dropout, self.training).sum(0)
