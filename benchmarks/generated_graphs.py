"""Seeded collections of graphs that stand in for data sets."""

import torch
from torch_geometric.data import Data


def generate_labelled_graphs(graph_count, mean_nodes, category_count):
    """Molecule-like graphs: a path with a few more edges, one-hot nodes, and a label that follows from those."""
    torch.manual_seed(0)
    graphs = []
    for node_count in torch.randint(mean_nodes // 3, 5 * mean_nodes // 3, (graph_count,)).tolist():
        path = torch.arange(node_count - 1)
        edges = torch.cat([torch.stack([path, path + 1]), torch.randint(node_count, (2, node_count // 8))], 1)
        categories = torch.randint(category_count, (node_count,))
        label = (categories.float().mean(0, keepdim=True) > (category_count - 1) / 2).long()
        graphs.append(Data(torch.eye(category_count)[categories], edges, y=label))
    return graphs


def generate_multilabel_graphs():
    """24 graphs with PPI's sizes, degrees, features and labels. The first 20 are for training."""
    torch.manual_seed(0)
    graphs = []
    for index, node_count in enumerate(torch.randint(1200, 3500, (24,)).tolist()):
        ends = torch.rand(2, 14 * node_count) ** torch.tensor([[1], [3]])
        x = torch.randn(node_count, 50)
        roles = {"train_mask": index < 20, "val_mask": 20 <= index < 22, "test_mask": index >= 22}
        masks = {name: torch.full((node_count,), value) for name, value in roles.items()}
        graphs.append(Data(x, (ends * node_count).long(), y=(x.repeat(1, 3)[:, :121] > 0.5).long(), **masks))
    return graphs
