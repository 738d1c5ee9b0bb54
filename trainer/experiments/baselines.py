"""Train a baseline model on a store's graph and splits."""

import itertools
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.utils import dropout_edge

from pathgcn.pipeline.store.reader import TEST, TRAIN, VALID, Store
from pathgcn.trainer.experiments.fast_kernels import FastKernels
from pathgcn.trainer.experiments.pyg_data import load_whole_graph, normalize_adjacency, split_graphs
from pathgcn.trainer.experiments.pyg_models import GIN, NODE_MODELS, ModelSettings
from pathgcn.trainer.experiments.records import SettingValues, TrialResult


class _TrainingSettings(ModelSettings, frozen=True, kw_only=True):
    seed: int
    split: str
    lr: float
    epochs: int
    normalize_features: bool = True


class _NodeSettings(_TrainingSettings, frozen=True, kw_only=True):
    patience: int
    weight_decay: float
    layer_decay: float | None = None  # For the convolutions. Default: `weight_decay`.
    edge_dropout: float = 0.0
    metric: str | None = None  # `accuracy` or `roc-auc` selects the epoch. By default the loss does, for accuracy.


class _GraphSettings(_TrainingSettings, frozen=True, kw_only=True):
    batch_graphs: int
    epoch_batches: int


class _EpochScores(NamedTuple):
    criterion: float  # The best epoch is the one that maximises this.
    valid: float
    test: float | None


def _find_best_epoch(history: list[_EpochScores]) -> int:
    return int(np.argmax([scores.criterion for scores in history]))


def _compute_accuracy(logits: Tensor, labels: Tensor) -> float:
    return (logits.argmax(1) == labels).double().mean().item()


def _compute_roc_auc(logits: Tensor, labels: Tensor) -> float:
    """Of two classes, by the Mann-Whitney statistic."""
    margins, is_positive = (logits[:, 1] - logits[:, 0]).cpu().numpy(), labels.cpu().numpy() == 1
    statistic = mannwhitneyu(margins[is_positive], margins[~is_positive]).statistic
    return float(statistic / (is_positive.sum() * (~is_positive).sum()))


def _fit_node_model(store: Store, data: Data, method: str, settings: _NodeSettings) -> list[_EpochScores]:
    compute_score = _compute_roc_auc if settings.metric == "roc-auc" else _compute_accuracy
    model = NODE_MODELS[method](data.x.shape[1], len(store.classes), settings).to(data.y.device)
    layer_decay = settings.weight_decay if settings.layer_decay is None else settings.layer_decay
    parameter_groups = [
        {"params": model.linears.parameters(), "weight_decay": settings.weight_decay},
        {"params": model.convs.parameters(), "weight_decay": layer_decay},
    ]
    optimizer = torch.optim.Adam(parameter_groups, settings.lr)
    graph = data.edge_index
    if not model.takes_edge_index:
        graph = normalize_adjacency(graph, store.node_count, model.averages_neighbours)
    train_mask, valid_mask, test_mask = (data.roles == role for role in (TRAIN, VALID, TEST))
    history: list[_EpochScores] = []
    for epoch in range(settings.epochs):
        training_graph = graph
        if settings.edge_dropout:
            kept_edges, _ = dropout_edge(data.edge_index, settings.edge_dropout, force_undirected=True)
            training_graph = normalize_adjacency(kept_edges, store.node_count)
        optimizer.zero_grad()
        functional.cross_entropy(model.train()(data.x, training_graph)[train_mask], data.y[train_mask]).backward()
        optimizer.step()
        with torch.no_grad():
            logits = model.eval()(data.x, graph)
        valid_loss = functional.cross_entropy(logits[valid_mask], data.y[valid_mask]).item()
        valid_score, test_score = (compute_score(logits[mask], data.y[mask]) for mask in (valid_mask, test_mask))
        history.append(_EpochScores(valid_score if settings.metric else -valid_loss, valid_score, test_score))
        if epoch - _find_best_epoch(history) >= settings.patience:
            break
    return history


def _fit_graph_model(store: Store, data: Data, settings: _GraphSettings) -> list[_EpochScores]:
    """The criterion is the validation accuracy."""
    graphs = split_graphs(store, data)
    train_graphs, valid_graphs, test_graphs = (
        list(itertools.compress(graphs, (data.roles == role).tolist())) for role in (TRAIN, VALID, TEST)
    )
    valid_batch = Batch.from_data_list(valid_graphs)
    test_batch = Batch.from_data_list(test_graphs) if test_graphs else None
    model = GIN(data.x.shape[1], len(store.classes), settings).to(data.y.device)
    optimizer = torch.optim.Adam(model.parameters(), settings.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=50, gamma=0.5)
    history = []
    for _ in range(settings.epochs):
        model.train()
        for _ in range(settings.epoch_batches):
            indices = torch.randperm(len(train_graphs))[: settings.batch_graphs]
            batch = Batch.from_data_list([train_graphs[index] for index in indices.tolist()])
            optimizer.zero_grad()
            functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            valid_accuracy = _compute_accuracy(model(valid_batch), valid_batch.y)
            test_accuracy = None if test_batch is None else _compute_accuracy(model(test_batch), test_batch.y)
        history.append(_EpochScores(valid_accuracy, valid_accuracy, test_accuracy))
    return history


def train_baseline(store: Store, method: str, values: SettingValues, device: torch.device) -> TrialResult:
    """Return the scores of the best epoch. Entries of `values` that `method` does not use are ignored."""
    settings = msgspec.convert(values, _TrainingSettings)
    torch.manual_seed(settings.seed)
    data = load_whole_graph(store, settings.split, settings.normalize_features).to(device)
    if method in NODE_MODELS:
        with FastKernels():
            history = _fit_node_model(store, data, method, msgspec.convert(values, _NodeSettings))
    else:
        history = _fit_graph_model(store, data, msgspec.convert(values, _GraphSettings))
    best_epoch = _find_best_epoch(history)
    return TrialResult(
        valid=history[best_epoch].valid,
        test=history[best_epoch].test,
        best_epoch=best_epoch + 1,
        curve=[scores.valid for scores in history],
        settings=values,
    )
