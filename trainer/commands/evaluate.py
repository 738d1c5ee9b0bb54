"""What each rank does for `evaluate`."""

import logging
import statistics
from collections.abc import Sequence
from typing import Any

from pathgcn.pipeline.store.reader import TEST
from pathgcn.trainer.commands.compatibility import require_matching_classes
from pathgcn.trainer.commands.exclusion import (
    count_masked_rows,
    create_no_rows_error,
    find_excluded_rows,
    require_unseen_rows,
)
from pathgcn.trainer.commands.results import average_results, summarize_evaluation
from pathgcn.trainer.commands.trained import open_trained_run
from pathgcn.trainer.config import omit_unset
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.inference.scoring import evaluate_model
from pathgcn.trainer.jobs import EvaluateJob
from pathgcn.trainer.records import Result

_DRAW_COUNT = 10

log = logging.getLogger("pathgcn")


def run_evaluate_job(job: EvaluateJob, world: World) -> Result:
    stored, model, engine = open_trained_run(
        job,
        world,
        job_name=f"evaluate {job.run}",
        required_parts=("graph", "features", "labels"),
        split=job.split,
        walks=job.walks,
    )
    loader = engine.loader
    store, split = loader.store, loader.settings.split
    loader.labels.require_matching_task()
    if not job.allow_unseen_classes:
        world.run_and_broadcast(lambda: require_matching_classes(loader.task, store))
    if stored.is_export:
        require_unseen_rows(job, stored.record, stored.has_excluded_rows, store, split)
    excluded_rows = {} if stored.is_export else find_excluded_rows(job, stored.record, store, split, world)
    if excluded_count := count_masked_rows(excluded_rows):
        log.info("Leaving out %d validation and test rows that this run or an ancestor trained on.", excluded_count)

    def score_draw(draw: int | None) -> Result:
        evaluation = evaluate_model(engine, model, draw, excluded_rows)
        if excluded_count and not evaluation.test.row_count and store.get_labelled_counts(split, TEST).any():
            raise create_no_rows_error(store, split, "test")
        return summarize_evaluation(loader.settings, loader.task, evaluation) | {
            "inference": job.inference,
            "valid_rows": evaluation.valid.row_count,
            "test_rows": evaluation.test.row_count,
            "excluded_rows": excluded_count,
        }

    if job.inference == "deterministic":
        return score_draw(None)
    draw_count = min(store.walk_set_count, _DRAW_COUNT) if engine.plan.mode == "layerwise" else _DRAW_COUNT
    results = [score_draw(draw) for draw in range(draw_count)]
    return dict(_average_draws(results)) | {"draws": draw_count} | omit_unset(average_results(results))


def _average_draws(values: Sequence[Any]) -> Any:
    """The mean of each score in results of one structure. Names and counts are the same in every draw."""
    first = values[0]
    if isinstance(first, dict):
        return {key: _average_draws([value[key] for value in values]) for key in first}
    if isinstance(first, list):
        return [_average_draws(items) for items in zip(*values, strict=True)]
    scores = [value for value in values if isinstance(value, float)]
    return statistics.mean(scores) if scores else first
