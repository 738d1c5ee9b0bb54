"""Score a model on the validation and test rows of a store."""

import functools
import io
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn import PathGCN
from pathgcn.pipeline.store.reader import TEST, VALID
from pathgcn.trainer.data.labels import Labels
from pathgcn.trainer.data.schedule import shuffle_into_subgraphs
from pathgcn.trainer.data.subgraph import Subgraph
from pathgcn.trainer.inference.engine import InferenceEngine
from pathgcn.trainer.records import PrecisionRecallCurve, Scores, Thresholds
from pathgcn.trainer.tasks.base import Task
from pathgcn.trainer.tasks.metrics import RANKING_METRICS, MetricAccumulator
from pathgcn.trainer.tasks.thresholds import DEFAULT_THRESHOLD, build_curve, choose_threshold

_MAX_RANKED_CELLS = 1 << 22  # Nodes x classes. Above it, a ranking metric is computed only if it is --metric.
_MAX_BUFFERED_CELLS = 1 << 22  # Nodes x classes. Above it, outputs are buffered in a scratch file.
_MAX_CURVES = 8
_VALIDATION_SAMPLE_DIVISOR = 20

type _RoleRows = tuple[int, Tensor, np.ndarray]  # A role, and the outputs and labels of one shard's rows that have it.


class Evaluation(NamedTuple):
    valid: MetricAccumulator
    test: MetricAccumulator

    def build_curves(self, task: Task) -> list[PrecisionRecallCurve]:
        """For the most frequent of the positive classes that occur in these rows."""
        valid, test, summary = self.valid.ranking, self.test.ranking, task.label_summary
        if not (valid and test and summary):
            return []
        curves = (
            build_curve(
                index,
                (task.thresholds and task.thresholds[index]) or DEFAULT_THRESHOLD,
                valid.compute_histogram(index),
                test.compute_histogram(index),
            )
            for index in sorted(summary.positive_classes, key=lambda index: -summary.means[index])
        )
        occurring_curves = (curve for curve in curves if curve.valid.positive_count or curve.test.positive_count)
        return list(itertools.islice(occurring_curves, _MAX_CURVES))


def _merge_over_ranks(engine: InferenceEngine, accumulator: MetricAccumulator) -> MetricAccumulator:
    if accumulator.ranking:  # Before the rows are gathered, so that their size does not grow with the ranks.
        accumulator.ranking.limit_memory(sum(engine.world.all_gather(accumulator.row_count)))
    return functools.reduce(MetricAccumulator.merge, engine.world.all_gather(accumulator))


@torch.no_grad()
def evaluate_model(
    engine: InferenceEngine,
    model: PathGCN,
    draw: int | None = None,
    excluded_rows: Mapping[int, np.ndarray] | None = None,
) -> Evaluation:
    """`excluded_rows` holds, for some shards, a mask of the rows to leave out, as from `np.packbits`."""
    loader = engine.loader
    is_small = loader.store.node_count * len(loader.store.classes) <= _MAX_RANKED_CELLS
    with_ranking = is_small or loader.settings.metric in RANKING_METRICS
    rows = _iterate_rows(engine, model, (VALID, TEST), draw, excluded_rows or {})
    return Evaluation(*_score_rows(engine, rows, (VALID, TEST), with_ranking))


@torch.no_grad()
def fit_thresholds_and_evaluate(engine: InferenceEngine, model: PathGCN) -> Evaluation:
    """Set the thresholds of the engine's task from the validation rows, if the run needs any, and score with them.

    The outputs are buffered until the thresholds are known, so inference runs once.
    """
    task = engine.loader.task
    if not task.needs_thresholds(engine.loader.settings.metric):
        return evaluate_model(engine, model)
    with _open_buffer(engine) as buffer:
        chunk_roles = []
        for role, outputs, labels in _iterate_rows(engine, model, (VALID, TEST), None, {}):
            chunk_roles.append(role)
            np.save(buffer, outputs.cpu().numpy())
            np.save(buffer, labels)

        def read_rows() -> Iterator[_RoleRows]:
            buffer.seek(0)
            for role in chunk_roles:
                yield role, torch.from_numpy(np.load(buffer)).to(engine.world.device), np.load(buffer)

        task.thresholds = _choose_thresholds(task, *_score_rows(engine, read_rows(), (VALID,), with_ranking=True))
        return Evaluation(*_score_rows(engine, read_rows(), (VALID, TEST), with_ranking=True))


def _open_buffer(engine: InferenceEngine) -> IO[bytes]:
    store = engine.loader.store
    if store.node_count * len(store.classes) <= _MAX_BUFFERED_CELLS:
        return io.BytesIO()
    engine.scratch_directory.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=engine.scratch_directory)


def _choose_thresholds(task: Task, valid: MetricAccumulator) -> Thresholds:
    """A class without training rows keeps the default, because the model cannot rank its rows."""
    assert valid.ranking and task.label_summary
    thresholds: Thresholds = [None] * len(task.classes)
    for index in task.positive_classes:
        is_trained = task.label_summary.means[index] > 0
        histogram = valid.ranking.compute_histogram(index)
        thresholds[index] = choose_threshold(histogram) if is_trained else DEFAULT_THRESHOLD
    return thresholds


def _score_rows(
    engine: InferenceEngine, rows: Iterable[_RoleRows], roles: tuple[int, ...], with_ranking: bool
) -> list[MetricAccumulator]:
    """A collective. Rows of other roles are skipped."""
    loader = engine.loader
    accumulators = {role: MetricAccumulator(loader.task, with_ranking, loader.settings.metric) for role in roles}
    for role, outputs, labels in rows:
        if role in accumulators:
            accumulators[role].add_rows(outputs, labels)
    return [_merge_over_ranks(engine, accumulator) for accumulator in accumulators.values()]


def _iterate_rows(
    engine: InferenceEngine,
    model: PathGCN,
    roles: tuple[int, ...],
    draw: int | None,
    excluded_rows: Mapping[int, np.ndarray],
) -> Iterator[_RoleRows]:
    """A collective that yields this rank's share of the rows."""
    loader = engine.loader

    @functools.lru_cache(1)
    def load_labels(shard: int) -> tuple[Labels, np.ndarray]:
        """With the mask of the rows to score."""
        labels = loader.labels.load_labels(Subgraph((shard,)))
        is_scored = np.isin(labels.roles, roles)
        if shard in excluded_rows:
            is_scored &= np.unpackbits(excluded_rows[shard], count=len(is_scored)) == 0
        return labels, is_scored

    shards = loader.labels.find_shards(*roles)
    for shard, embeddings in engine.embed_shards(model, shards, lambda shard: load_labels(shard)[1], draw):
        outputs, (labels, is_scored) = model.project_output(embeddings), load_labels(shard)
        for role in roles:
            has_role = labels.roles[is_scored] == role
            yield role, outputs[has_role], labels.values[is_scored][has_role]


@torch.no_grad()
def validate_model(engine: InferenceEngine, model: PathGCN) -> Scores:
    """The validation scores during training. A large graph is scored on a fixed twentieth of its batches."""
    loader, settings = engine.loader, engine.loader.settings
    with_ranking = settings.metric in RANKING_METRICS
    if settings.validation == "exact" and engine.plan.mode != "groups":
        [valid] = _score_rows(engine, _iterate_rows(engine, model, (VALID,), None, {}), (VALID,), with_ranking)
        return valid.compute_scores()

    def has_validation_rows(subgraph: Subgraph) -> bool:
        return subgraph.ranges is None or VALID in loader.labels.load_labels(subgraph).roles

    shards_with_rows = loader.labels.find_shards(VALID)
    if settings.validation == "sample" and shards_with_rows:
        subgraphs = list(shuffle_into_subgraphs(loader.store, np.array(shards_with_rows), settings, settings.seed))
        sample_size = math.ceil(len(subgraphs) / _VALIDATION_SAMPLE_DIVISOR)
        # A shard with validation rows can have ranges without any.
        subgraphs = list(itertools.islice(filter(has_validation_rows, subgraphs), sample_size))
    else:
        subgraphs = [Subgraph(shards) for shards in engine.group_shards(shards_with_rows)]
    accumulator = MetricAccumulator(loader.task, with_ranking, settings.metric)
    for subgraph in engine.world.select_local(subgraphs):
        labels = loader.labels.load_labels(subgraph)
        rows = np.flatnonzero(labels.roles == VALID)
        embeddings = engine.embed_subgraph(model, subgraph, len(labels.roles), rows)
        accumulator.add_rows(model.project_output(embeddings), labels.values[rows])
    return _merge_over_ranks(engine, accumulator).compute_scores()
