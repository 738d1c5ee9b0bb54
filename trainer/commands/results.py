"""The parts of a result that `train` and `evaluate` share."""

import logging
import statistics
from collections.abc import Sequence

from pathgcn.trainer.inference.scoring import Evaluation
from pathgcn.trainer.records import ResolvedSettings, Result
from pathgcn.trainer.tasks.base import Task
from pathgcn.trainer.tasks.metrics import orient_score

log = logging.getLogger("pathgcn")


def summarize_evaluation(settings: ResolvedSettings, task: Task, evaluation: Evaluation) -> Result:
    metric, roles = settings.metric, evaluation._asdict()
    scores = {role: accumulator.compute_scores() for role, accumulator in roles.items()}
    baseline_scores = {role: accumulator.compute_baseline_scores() for role, accumulator in roles.items()}
    result: Result = {"metric": metric}
    for role in roles:
        result |= {role: scores[role].get(metric), f"{role}_baseline": baseline_scores[role].get(metric)}
    result["baseline"] = task.describe_baseline(metric) if task.label_summary else None
    if task.thresholds:
        if len(task.positive_classes) == 1:
            [index] = task.positive_classes
            result |= {"positive_class": task.classes[index], "threshold": task.thresholds[index]}
        positive_scores = evaluation.test.compute_positive_scores()
        result |= {f"test_{name}": positive_scores.get(name) for name in ("precision", "recall")}
    return result | {
        "split": settings.split,
        "paths": settings.paths,
        "scores": scores,
        "baseline_scores": baseline_scores,
        "class_scores": {role: accumulator.compute_class_scores() for role, accumulator in roles.items()},
    }


def average_results(results: Sequence[Result]) -> dict[str, float | None]:
    """The mean and standard deviation of the `valid` and `test` scores and the mean of their baselines, or None where
    no result has one."""
    averages = {}
    for role in ("valid", "test"):
        scores, baselines = _collect_values(results, role), _collect_values(results, f"{role}_baseline")
        averages[role] = statistics.fmean(scores) if scores else None
        averages[f"{role}_std"] = statistics.pstdev(scores) if scores else None
        averages[f"{role}_baseline"] = statistics.mean(baselines) if baselines else None
    return averages


def _collect_values(results: Sequence[Result], key: str) -> list[float]:
    return [result[key] for result in results if result.get(key) is not None]


def warn_about_validation(result: Result, task: Task) -> None:
    """Warn if the validation rows could not score the model, or show that it is no better than its baseline."""
    metric, score, baseline = result["metric"], result["valid"], result["valid_baseline"]
    if score is None and task.thresholds:
        log.warning(
            "The split %r lacks positive or negative validation rows, so %s is undefined there and the threshold is "
            "0.5. Choose another --split or, for a generated split, preprocess with --stratify.",
            result["split"],
            metric,
        )
    elif None not in (score, baseline) and orient_score(metric, score) <= orient_score(metric, baseline):
        log.warning(
            "The validation %s, %.4f, is no better than that of the %s, %.4f.",
            metric,
            score,
            result["baseline"],
            baseline,
        )
