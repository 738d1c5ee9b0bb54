"""Read the encoded features of shards."""

import numpy as np
import torch

from pathgcn.nn.model import Features
from pathgcn.nn.sparse import StackedCSR
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.alignment import FeatureMatrices
from pathgcn.trainer.data.assembler import RowSource
from pathgcn.trainer.data.encoder import FeatureEncoder
from pathgcn.trainer.data.rows import NodeRows, Ragged
from pathgcn.trainer.data.tensors import upload
from pathgcn.trainer.records import Encoding
from pathgcn.trainer.tasks.heads import HEADS


class FeatureSource(RowSource):
    name = "features"
    holds_node_numbers = False

    def __init__(self, store: Store, encoding: Encoding) -> None:
        self._store = store
        self._head = HEADS[encoding.level]
        self.input_width = encoding.input_width
        self._encoder = FeatureEncoder(encoding, store.feature_columns, str(store.directory))

    def read_shard(self, shard: int, rows: np.ndarray | None = None) -> NodeRows:
        """All the shard's nodes or, in a node task, its `rows`."""
        store, encoder = self._store, self._encoder
        degrees = store.read_degrees(shard, rows) if encoder.needs_degrees else None
        graph_index = self._head.read_graph_index(store, shard) if encoder.adds_counts else None
        return wrap_features(encoder.encode_features(*store.read_features(shard, rows), degrees, graph_index))

    def convert_rows(self, rows: NodeRows) -> Features:
        """The model's input."""
        return convert_feature_rows(rows, self.input_width)


def wrap_features(features: FeatureMatrices) -> NodeRows:
    dense, sparse = features
    return NodeRows(torch.from_numpy(dense), Ragged.from_scipy(sparse) if sparse.shape[1] else None)


def convert_feature_rows(rows: NodeRows, input_width: int) -> Features:
    dense, ragged = rows
    assert dense is not None
    if ragged is None:
        return Features(dense, None)
    assert ragged.values is not None
    indptr, sparse_width = upload(ragged.indptr, dense.device), input_width - dense.shape[1]
    return Features(dense, StackedCSR(indptr, ragged.cols, ragged.values, 1, sparse_width))
