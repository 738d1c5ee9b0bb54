"""`tune`: search for a store's settings with Optuna, using only validation rows."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import optuna
import tomli_w
from msgspec import UNSET, UnsetType

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.store.reader import VALID, Store
from pathgcn.trainer.config import StudyCompute, TrainSettings
from pathgcn.trainer.data.label_summary import summarize_training_labels
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.experiments.records import PATHGCN, SettingValues, Trial, expand_preset
from pathgcn.trainer.experiments.search_space import SearchSpace, build_search_space
from pathgcn.trainer.experiments.study import Study, open_study
from pathgcn.trainer.records import ResolvedSettings
from pathgcn.trainer.resolve import match_splits, resolve_settings
from pathgcn.trainer.tasks.metrics import orient_score

_BEST_SETTINGS_FILE = "best.toml"
_CANDIDATES_FILE = "trials.json"
_BATCH_SIZE = 4  # Candidates proposed together. It is constant, so that the search does not depend on --workers.
_STARTUP_CANDIDATES = 2 * _BATCH_SIZE
_NEIGHBOUR_OFFSETS = [-2, -1, -1, 0, 0, 0, 1, 1, 2]
_FINALIST_COUNT = 4  # Including the initial settings.

log = logging.getLogger("pathgcn")


class Candidate(msgspec.Struct, frozen=True):
    """An entry of trials.json. A score is None if one of its runs diverged."""

    settings: SettingValues
    valid: float | None
    final: float | UnsetType | None = UNSET  # Only for a finalist: its score on new seeds.


def compute_smoothed_best(curve: Sequence[float | None], metric: str) -> float:
    """The best moving average over a quarter of the `curve`. The best single score would favour noisy runs."""
    windows = np.lib.stride_tricks.sliding_window_view(np.array(curve), max(len(curve) // 4, 1))
    return float(max(windows.mean(1), key=lambda score: orient_score(metric, score)))


@dataclass(frozen=True)
class _Evaluator:
    """Scores candidate settings on the validation rows."""

    study: Study
    store: Store
    base_values: SettingValues  # From the preset, the configuration file and the flags.
    splits: list[str]
    initial: ResolvedSettings

    @property
    def metric(self) -> str:
        return self.initial.metric

    def evaluate(self, candidates: list[SettingValues], repetitions: range) -> list[float | None]:
        """Each candidate's mean score over the `repetitions`."""
        groups = [[self._create_trial(values, index) for index in repetitions] for values in candidates]
        self.study.run_trials([trial for group in groups for trial in group])
        return [self._compute_mean_score(group) for group in groups]

    def _create_trial(self, values: SettingValues, repetition: int) -> Trial:
        split, seed = self.splits[repetition % len(self.splits)], self.initial.seed + repetition
        settings = self.base_values | values | {"split": split, "seed": seed}
        return Trial(str(self.store.directory), self.store.digest, PATHGCN, settings, "blind")

    def _compute_mean_score(self, trials: list[Trial]) -> float | None:
        scores = []
        for result in map(self.study.read_result, trials):
            if result is None or result.valid is None or None in result.curve:
                return None
            scores.append(compute_smoothed_best(result.curve, self.metric))
        return float(np.mean(scores))


def _create_optuna_study(space: SearchSpace, initial: ResolvedSettings) -> optuna.Study:
    """Each parameter is an index into a setting's values.

    The first candidates are the initial settings and their neighbours, since most random settings are far worse.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_CANDIDATES, seed=initial.seed % 2**32)
    optuna_study = optuna.create_study(sampler=sampler, direction="maximize")
    initial_indices = [values.index(getattr(initial, name)) for name, values in space.items()]
    last_indices = [len(values) - 1 for values in space.values()]
    offsets = np.random.default_rng(initial.seed).choice(_NEIGHBOUR_OFFSETS, (_STARTUP_CANDIDATES - 1, len(space)))
    neighbours = np.clip(initial_indices + offsets, 0, last_indices).tolist()
    for indices in [initial_indices, *neighbours]:
        optuna_study.enqueue_trial(dict(zip(space, indices, strict=True)))
    return optuna_study


def _suggest_values(proposal: optuna.Trial, space: SearchSpace) -> SettingValues:
    return {name: values[proposal.suggest_int(name, 0, len(values) - 1)] for name, values in space.items()}


def _generate_batches(
    space: SearchSpace, evaluator: _Evaluator, candidate_count: int, repeats: int
) -> Iterator[list[Candidate]]:
    optuna_study = _create_optuna_study(space, evaluator.initial)
    for start in range(0, candidate_count, _BATCH_SIZE):
        proposals = [optuna_study.ask() for _ in range(min(_BATCH_SIZE, candidate_count - start))]
        batch = [_suggest_values(proposal, space) for proposal in proposals]
        scores = evaluator.evaluate(batch, range(repeats))
        for proposal, score in zip(proposals, scores, strict=True):
            if score is None:
                optuna_study.tell(proposal, state=optuna.trial.TrialState.FAIL)
            else:
                optuna_study.tell(proposal, orient_score(evaluator.metric, score))
        yield [Candidate(values, score) for values, score in zip(batch, scores, strict=True)]


def _rank_scores(scores: Sequence[float | UnsetType | None], metric: str) -> list[int]:
    """The indices of the scores that exist, best first. Ties keep their order."""
    losses = {index: -orient_score(metric, score) for index, score in enumerate(scores) if isinstance(score, float)}
    return sorted(losses, key=lambda index: losses[index])


def _score_finalists(candidates: list[Candidate], evaluator: _Evaluator, repeats: int) -> list[Candidate]:
    """Set `final` for the initial settings and the best distinct candidates, whose scores have a selection bias."""
    finalists = {0: candidates[0].settings}
    for index in _rank_scores([candidate.valid for candidate in candidates], evaluator.metric):
        if len(finalists) < _FINALIST_COUNT and candidates[index].settings not in finalists.values():
            finalists[index] = candidates[index].settings
    scores = evaluator.evaluate(list(finalists.values()), range(repeats, 2 * repeats))
    updated = list(candidates)
    for index, score in zip(finalists, scores, strict=True):
        updated[index] = msgspec.structs.replace(candidates[index], final=score)
    return updated


def _save_progress(
    evaluator: _Evaluator, candidates: list[Candidate], scores: Sequence[float | UnsetType | None]
) -> Candidate | None:
    """Write the candidates, and the settings of the one with the best of `scores`, which is returned."""
    directory = evaluator.study.directory
    directory.write(_CANDIDATES_FILE, json.dumps(msgspec.to_builtins(candidates), indent=1).encode())
    ranking = _rank_scores(scores, evaluator.metric)
    if not ranking:
        return None
    best = candidates[ranking[0]]
    directory.write(_BEST_SETTINGS_FILE, tomli_w.dumps(evaluator.base_values | best.settings).encode())
    return best


def search_settings(
    location: str | os.PathLike[str],
    out: str | os.PathLike[str],
    base: TrainSettings,
    fixed: set[str],
    trials: int,
    repeats: int,
    compute: StudyCompute,
) -> dict[str, Any]:
    """Score `trials` candidates with `repeats` runs each.

    The search is seeded and each run's result is kept, so a second call replays it up to where it stopped.
    """
    store = Store.open(location)
    base_values = expand_preset(base)
    splits = match_splits(store, base_values.get("split"))
    for split in splits:
        if not store.get_labelled_counts(split, VALID).any():
            raise PathGCNError(
                f"The split {split!r} has no labelled validation rows to tune on. Choose another --split."
            )
    initial = resolve_settings(replace(base, split=splits[0]), store, World(), compute.memory_bytes)
    if any(summarize_training_labels(store, split).is_rare for split in splits):
        base_values |= {"metric": initial.metric}  # The default could differ between the splits.
    space = build_search_space(initial, store, fixed)
    with open_study(out, compute) as study:
        evaluator = _Evaluator(study, store, base_values, splits, initial)
        candidates: list[Candidate] = []
        for batch in _generate_batches(space, evaluator, trials, repeats):
            candidates += batch
            best = _save_progress(evaluator, candidates, [candidate.valid for candidate in candidates])
            if best:
                log.info(
                    "%d of %d trials: best validation %s %.4f", len(candidates), trials, initial.metric, best.valid
                )
        candidates = _score_finalists(candidates, evaluator, repeats)
        best = _save_progress(evaluator, candidates, [candidate.final for candidate in candidates])
    if best is None:
        raise PathGCNError("No trial could be scored. Set a lower --lr, or choose another --metric.")
    return {
        "metric": initial.metric,
        "valid": best.final,
        "starting_valid": candidates[0].final,
        "trials": trials,
        "config": study.directory.get_path(_BEST_SETTINGS_FILE),
        "settings": base_values | best.settings,
    }
