"""PyG from files to a scored model, for speed_jobs.py. It stops at the first epoch that reaches TARGET on validation.

python benchmarks/peer_training.py ppi|neighbor|cluster DIRECTORY TARGET
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.datasets import PPI
from torch_geometric.loader import ClusterData, ClusterLoader, NeighborLoader
from torch_geometric.nn import GraphSAGE, SAGEConv
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

TRAIN, VALID, TEST = range(3)


class ResidualSAGE(nn.Module):
    """The PPI preset's architecture with `SAGEConv` layers."""

    def __init__(self, width=512, layers=4):
        super().__init__()
        self.input_projection = nn.Linear(50, width)
        self.output_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 121))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.convs = nn.ModuleList(SAGEConv(width, width) for _ in range(layers))

    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, data):
        x = self.input_projection(data.x)
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = x + functional.dropout(conv(norm(x), data.adjacency).relu(), 0.1, self.training)
        return self.output_projection(x).float()


def train_ppi(directory, target):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(directory / "ppi_raw.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
        train, valid, test = (list(PPI(scratch, split)) for split in ("train", "val", "test"))
    for name, graphs in (("train", train), ("valid", valid), ("test", test)):
        label_mask = torch.from_numpy(np.load(directory / "label_exact_mask.npz")[name]).split(
            [len(g.x) for g in graphs]
        )
        for graph, rows in zip(graphs, label_mask, strict=True):
            graph.label_mask, graph.adjacency = rows, to_torch_csr_tensor(graph.edge_index, size=len(rows)).bfloat16()
    model = ResidualSAGE()
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda mean, new, n: mean.lerp(new, 1 / (1 + n / 16)))
    optimizer = torch.optim.Adam(model.parameters(), 0.005, (0.9, 0.99), fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)

    @torch.no_grad()
    def compute_score(graphs):
        predicted = torch.cat([average.eval()(graph)[graph.label_mask] > 0 for graph in graphs])
        y = torch.cat([graph.y[graph.label_mask] for graph in graphs])
        return (2 * (predicted * y).sum() / (predicted.sum() + y.sum())).item()

    for epoch in range(1, 201):
        for graph in (train[i] for i in torch.randperm(len(train))):
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(
                model(graph)[graph.label_mask], graph.y[graph.label_mask]
            ).backward()
            optimizer.step()
            warm_up.step()
            average.update_parameters(model)
        if epoch % 2 == 0:
            valid_score = compute_score(valid)
            print(epoch, valid_score, file=sys.stderr, flush=True)
            if valid_score >= target:
                break
    return {"valid": valid_score, "test": compute_score(test), "epochs": epoch}


def train_with_loader(kind, directory, target):
    """Two GraphSAGE layers, trained and scored through the loader."""
    import pyarrow.parquet as pq

    edges = torch.from_numpy(np.stack([column.to_numpy() for column in pq.read_table(directory / "edges.parquet")]))
    x, y = np.load(directory / "features.npy"), pq.read_table(directory / "nodes.parquet")["label"].to_numpy().copy()
    role = torch.tensor([TRAIN, TRAIN, TRAIN, VALID, TEST])[torch.randperm(len(x)) % 5]
    data = Data(torch.from_numpy(x), to_undirected(edges), y=torch.from_numpy(y), role=role)
    del edges, x
    if kind == "cluster":
        loader = ClusterLoader(ClusterData(data, 256, log=False), batch_size=4, shuffle=True)
        loaders = [loader] * 3
    else:
        loaders = [NeighborLoader(data, [10, 10], role == TRAIN, batch_size=1024, shuffle=True)]
        sampler = loaders[0].node_sampler
        loaders += [
            NeighborLoader(data, [10, 10], role == n, batch_size=4096, neighbor_sampler=sampler) for n in (VALID, TEST)
        ]
    model = GraphSAGE(64, 64, 2, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)

    def iterate_outputs(split):
        for batch in loaders[split]:
            if kind == "cluster":
                rows, out = batch.role == split, model(batch.x, batch.edge_index)
            else:
                hops = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
                hops["num_sampled_edges_per_hop"] = batch.num_sampled_edges
                rows, out = slice(batch.batch_size), model(batch.x, batch.edge_index, **hops)
            yield out[rows], batch.y[rows]

    @torch.no_grad()
    def compute_score(split):
        return torch.cat([out.argmax(1) == labels for out, labels in iterate_outputs(split)]).float().mean().item()

    for epoch in range(1, 4):  # noqa: B007
        for out, labels in iterate_outputs(TRAIN):
            optimizer.zero_grad()
            functional.cross_entropy(out, labels).backward()
            optimizer.step()
        valid_score = compute_score(VALID)
        if valid_score >= target:
            break
    return {"valid": valid_score, "test": compute_score(TEST), "epochs": epoch}


if __name__ == "__main__":
    kind, directory, target = sys.argv[1:]
    torch.manual_seed(0)
    if kind == "ppi":
        result = train_ppi(Path(directory), float(target))
    else:
        result = train_with_loader(kind, Path(directory), float(target))
    print(json.dumps(result))
