"""Apply a trained model to tables in memory."""

import contextlib
import copy
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from pathgcn.nn import PathGCN
from pathgcn.nn.model import Features
from pathgcn.nn.sparse import index_graphs
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.sources.input_schema import InputSchema
from pathgcn.pipeline.stages.in_memory import MemoryShard, build_shard, open_tables
from pathgcn.pipeline.stages.memory_rows import select_output_rows
from pathgcn.trainer.commands.compatibility import select_unseen_columns
from pathgcn.trainer.commands.export import read_portable_model
from pathgcn.trainer.commands.trained import StoredModel
from pathgcn.trainer.data.encoder import FeatureEncoder
from pathgcn.trainer.data.features import convert_feature_rows, wrap_features
from pathgcn.trainer.inference.receptive_field import MAX_FIELD_SHARE, build_exact_propagator, find_receptive_field
from pathgcn.trainer.inference.tables import build_prediction_table
from pathgcn.trainer.model import restore_model
from pathgcn.trainer.tasks.registry import create_task

_MIN_JUDGED_VALUES = 20  # Of a column. Fewer may all be new categories by chance.


class Predictor:
    """A trained model with its encoding, on the CPU. Create it with `load`. Threads may share it."""

    def __init__(self, stored: StoredModel) -> None:
        record, encoding = stored.record, stored.record.encoding
        assert record.conventions
        self._record = record
        self._schema = InputSchema(record.conventions, encoding.columns, encoding.level)
        self._encoder = FeatureEncoder(encoding, encoding.columns, "the new data")
        self._task = create_task(encoding)
        self._task.thresholds = stored.thresholds
        self.model: PathGCN = restore_model(record.settings, encoding, stored.weights)
        self.classes: list[Any] = list(encoding.classes)

    @classmethod
    def load(cls, location: str | os.PathLike[str]) -> Self:
        """`location` is the path or URL of an exported file or of a run."""
        return cls(read_portable_model(str(Directory(location))))

    def predict(
        self,
        edges: Any,
        nodes: Any = None,
        ids: Any = None,
        *,
        features: Any = None,
        feature_rows: str | None = None,
        embeddings: bool = False,
        allow_unseen: str | Sequence[str] | None = None,
    ) -> pa.Table:
        """The table that `pathgcn predict` writes, for the graph of these tables.

        Args:
            edges: a DataFrame, an Arrow table or a mapping of columns, with the training table's columns; a sparse
                adjacency matrix; or an array or tensor [2, m] of sources and targets.
            nodes: a table with the id and the model's feature columns. Other columns are ignored.
            ids: the nodes or graphs to predict, in the order of the output. Default: all, sorted by id.
            features: the dense or sparse matrix of a model that was trained with one, or the path of a feature file.
            feature_rows: `id` or `table`, as `preprocess --feature-rows`.
            embeddings: whether to add the last layer's output.
            allow_unseen: columns whose values may be mostly categories that training never saw.
        """
        if feature_rows not in (None, "id", "table"):
            raise PathGCNError(f"feature_rows must be id or table, not {feature_rows!r}.")
        schema = self._schema
        selectors = [allow_unseen] if isinstance(allow_unseen, str) else allow_unseen or []
        allowed = [name for selector in selectors for name in select_unseen_columns(self._record, selector)]
        tables = open_tables(schema, edges, nodes, features, feature_rows)
        shard = build_shard(tables, schema, schema.create_unseen_values(allowed, _MIN_JUDGED_VALUES))
        rows, id_columns = select_output_rows(shard.nodes, schema, ids)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _use_cpu_by_default():
            values = self._embed_rows(shard, rows, is_subset=ids is not None)
            outputs = self.model.project_output(values)
            return build_prediction_table(self._task, id_columns, outputs, values if embeddings else None)

    def _embed_rows(self, shard: MemoryShard, rows: np.ndarray, is_subset: bool) -> Tensor:
        """`rows` are nodes or, in a graph task, graphs."""
        adjacency, nodes = shard.adjacency, None
        graph_index = shard.nodes["graph"] if self._schema.level == "graph" else None
        if is_subset:
            requested_nodes = rows if graph_index is None else np.flatnonzero(np.isin(graph_index, rows))
            if field := find_receptive_field(
                self.model,
                requested_nodes,
                lambda frontier: [shard.adjacency.select_rows(frontier)],
                MAX_FIELD_SHARE * adjacency.node_count,
                np.inf,
            ):
                adjacency, nodes = field.adjacency, field.nodes
                if graph_index is None:
                    rows = field.requested_rows
                else:
                    graphs, graph_index = np.unique(graph_index[nodes], return_inverse=True)
                    rows = np.searchsorted(graphs, rows)
        membership = None
        if graph_index is not None:
            membership = index_graphs(torch.from_numpy(graph_index.copy()), int(graph_index.max(initial=-1)) + 1)
        inputs = self._encode_features(shard, nodes, graph_index)
        # torch cannot wrap the staged arrays, which are read-only.
        propagator = build_exact_propagator(copy.deepcopy(adjacency), inputs.dense.device)
        return self.model.embed(inputs, propagator, membership)[torch.from_numpy(rows)]

    def _encode_features(
        self, shard: MemoryShard, nodes: np.ndarray | None, graph_index: np.ndarray | None
    ) -> Features:
        """Of `nodes`, or of all."""
        encoding, encoder = self._record.encoding, self._encoder
        if shard.columns != encoding.columns:
            encoder = encoder.for_columns(shard.columns, "the new data")
        dense, sparse, degrees = shard.dense, shard.sparse, np.diff(shard.adjacency.indptr)
        if nodes is not None:
            dense, sparse, degrees = dense[nodes], sparse[nodes], degrees[nodes]
        rows = wrap_features(encoder.encode_features(dense, sparse, degrees, graph_index))
        return convert_feature_rows(rows, encoding.input_width)


def _use_cpu_by_default() -> contextlib.AbstractContextManager[Any]:
    """A device's context slows down every torch call, so it is entered only if the caller has set another device."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
