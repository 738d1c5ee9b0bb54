"""The training loop. One process, `--workers`, torchrun and Ray Train all run this."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import msgspec
import torch

from pathgcn.nn import PathGCN
from pathgcn.pipeline.common.errors import DivergedError
from pathgcn.pipeline.common.executors import create_progress_bar
from pathgcn.trainer.checkpoint_writer import CheckpointWriter
from pathgcn.trainer.data.batch import Batch, BatchSpec
from pathgcn.trainer.data.schedule import Schedule
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.jobs import EpochCallback
from pathgcn.trainer.records import Checkpoint, EpochMetrics, Progress, RunRecord, Scores, StateDict
from pathgcn.trainer.run import Run
from pathgcn.trainer.step import StepExecutor
from pathgcn.trainer.tasks.metrics import orient_score

_WARMUP_STEPS = 10
_AVERAGE_WINDOW = 1 / 16  # The running average spans about this fraction of the steps so far.
_MAX_WARM_AVERAGE_WEIGHT = 0.1  # With --init-from. The first steps of a new optimiser make a trained model worse.


class Trainer:
    def __init__(
        self,
        *,
        run: Run,
        record: RunRecord,
        world: World,
        executor: StepExecutor,
        schedule: Schedule,
        load_batches: Callable[[Iterable[BatchSpec]], Generator[Batch]],
        validate: Callable[[PathGCN], Scores],
        callback: EpochCallback | None = None,
    ) -> None:
        self._record = record
        self._settings = record.settings
        self._world = world
        self._schedule = schedule
        self._load_batches = load_batches
        self._validate = validate
        self._callback = callback if world.is_rank_zero else None
        self._writer = CheckpointWriter(run)
        self.executor = executor
        self.best_weights: StateDict = {}
        self.progress = Progress()
        # The loss and the labelled count of each step that the device may still be running. `progress` excludes them.
        self._pending_steps: list[tuple[torch.Tensor, int]] = []

    def load_initial_weights(self, weights: StateDict) -> None:
        self.executor.model.load_state_dict(weights)
        self.executor.average.load_state_dict(weights)

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.executor.model.load_state_dict(checkpoint.model)
        self.executor.average.load_state_dict(checkpoint.average)
        self.executor.optimizer.load_state_dict(checkpoint.optimizer)
        self.best_weights = checkpoint.best
        self.progress = checkpoint.progress

    def _save_checkpoint(self) -> None:
        """Every rank holds the same state, so rank 0 saves it without a collective."""
        if not self._world.is_rank_zero:
            return
        with self.measure_time("checkpoints"):
            checkpoint = Checkpoint(
                record=self._record,
                progress=self.progress,
                model=self.executor.model.state_dict(),
                average=self.executor.average.state_dict(),
                optimizer=self.executor.optimizer.state_dict(),
                best=self.best_weights,
            )
            self._writer.submit(checkpoint)

    @contextlib.contextmanager
    def measure_time(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = self.progress.seconds
        seconds[activity] = seconds.get(activity, 0.0) + time.perf_counter() - start

    def _is_finished(self) -> bool:
        progress, settings = self.progress, self._settings
        if progress.epoch >= settings.epochs:
            return True
        if not settings.patience or progress.best_sort_key is None:
            return False
        last_validated_epoch = next((metrics.epoch for metrics in reversed(progress.history) if metrics.valid), 0)
        return last_validated_epoch - progress.best_epoch >= settings.patience

    def fit(self, checkpoint_seconds: float) -> None:
        if not self._is_finished():
            with self._world.synchronize_stop():
                if self._record.origin and self.progress.initial_scores is msgspec.UNSET:
                    self._validate_initial_model()
                self._run_epochs(checkpoint_seconds)

    def _validate_initial_model(self) -> None:
        """It is the best model until an epoch has a better score."""
        with self.measure_time("validation"):
            scores = self._validate(self.executor.average)
        self.progress.initial_scores = scores
        if scores:
            self._update_best_model(scores)

    def _run_epochs(self, checkpoint_seconds: float) -> None:
        progress = self.progress
        total_steps = len(self._schedule.list_steps(0)) * self._settings.epochs
        batches = self._load_batches(self._iterate_local_specs(progress.epoch, progress.epoch_step))
        saved_at = time.monotonic()
        try:
            with create_progress_bar("train", total_steps, progress.steps, "step") as bar:
                while not self._is_finished():
                    steps = self._schedule.list_steps(progress.epoch)
                    for specs in steps[progress.epoch_step :]:
                        self._world.raise_if_stopped()
                        if time.monotonic() - saved_at >= checkpoint_seconds and not self._writer.is_busy:
                            self._commit_steps()
                            self._save_checkpoint()
                            saved_at = time.monotonic()
                        self._run_step(specs, batches, len(steps))
                        bar.update()
                    self._finish_epoch()
                    bar.set_postfix(self._describe_progress(), refresh=False)
        finally:
            # Whatever ended the loop, the state is that of the last complete step.
            batches.close()
            self._record_finite_steps()
            self._save_checkpoint()
            self._writer.flush()

    def _select_local_specs(self, specs: list[BatchSpec]) -> Sequence[BatchSpec]:
        return specs if self._settings.parallel == "graph" else self._world.select_local(specs)

    def _iterate_local_specs(self, first_epoch: int, first_step: int) -> Iterator[BatchSpec]:
        for epoch in range(first_epoch, self._settings.epochs):
            for specs in self._schedule.list_steps(epoch)[first_step if epoch == first_epoch else 0 :]:
                yield from self._select_local_specs(specs)

    def _run_step(self, specs: list[BatchSpec], batches: Iterator[Batch], epoch_length: int) -> None:
        executor, batch_count = self.executor, len(self._select_local_specs(specs))
        labelled_count = sum(spec.labelled_count for spec in specs)
        step = self.progress.steps + len(self._pending_steps)
        epoch_fraction = (self.progress.epoch_step + len(self._pending_steps)) / epoch_length
        executor.clear_gradients()
        for index in range(max(batch_count, 1)):
            with self.measure_time("waiting for data"):
                batch = next(batches) if batch_count else None
            with self.measure_time("steps"):
                executor.accumulate_gradients(batch, step, labelled_count, is_last=index >= batch_count - 1)
        with self.measure_time("steps"):
            executor.reduce_loss()
            average_weight = self._compute_average_weight(step)
            with self._world.stop.defer_signals():
                loss = executor.apply_update(self._compute_learning_rate(step, epoch_fraction), average_weight)
                self._pending_steps.append((loss, labelled_count))
        if len(self._pending_steps) >= executor.max_pending_steps:
            self._commit_steps()

    def _commit_steps(self) -> None:
        with self._world.stop.defer_signals(), self.measure_time("steps"):
            is_finite = self._record_finite_steps()
        if not is_finite:
            raise DivergedError(
                f"The loss is not finite in epoch {self.progress.epoch + 1}, so training has stopped. Start a new run "
                "with a lower --lr, or with --block residual."
            )

    def _record_finite_steps(self) -> bool:
        """Wait for the pending steps, and add those that were applied to `progress`. Returns whether all were."""
        progress, steps, self._pending_steps = self.progress, self._pending_steps, []
        losses = torch.stack([loss for loss, _ in steps]).tolist() if steps else []
        for loss, (_, labelled_count) in zip(losses, steps, strict=True):
            if not math.isfinite(loss):
                return False
            progress.epoch_step += 1
            progress.steps += 1
            progress.loss_sum += loss
            progress.labelled_count += labelled_count
        return True

    def _compute_average_weight(self, step: int) -> float:
        if not self._settings.average:
            return 1.0
        return min(1 / (1 + step * _AVERAGE_WINDOW), _MAX_WARM_AVERAGE_WEIGHT if self._record.origin else 1.0)

    def _compute_learning_rate(self, step: int, epoch_fraction: float) -> float:
        """A linear warm-up, times any cosine decay to 1% of `lr`."""
        settings = self._settings
        rate = settings.lr * min((step + 1) / _WARMUP_STEPS, 1)
        if settings.decay_epochs:
            fraction = min((self.progress.epoch + epoch_fraction) / settings.decay_epochs, 1)
            rate *= 0.01 + 0.99 * (1 + math.cos(math.pi * fraction)) / 2
        return rate

    def _finish_epoch(self) -> None:
        self._commit_steps()
        progress, settings = self.progress, self._settings
        epoch = progress.epoch + 1
        scores: Scores = {}
        if epoch % settings.eval_every == 0 or epoch == settings.epochs:
            with self.measure_time("validation"):
                scores = self._validate(self.executor.average)
        with self._world.stop.defer_signals():
            mean_loss = progress.loss_sum / progress.labelled_count
            progress.history.append(EpochMetrics(epoch, progress.steps, mean_loss, time.time(), scores))
            progress.epoch = epoch
            progress.epoch_step = 0
            progress.loss_sum = 0.0
            progress.labelled_count = 0
            if scores:
                self._update_best_model(scores)
        if self._callback is not None:
            self._callback(
                msgspec.structs.asdict(progress.history[-1]) | {"valid": dict(scores), "split": settings.split}
            )

    def _update_best_model(self, scores: Scores) -> None:
        """The validation loss breaks ties in the metric."""
        progress, metric = self.progress, self._settings.metric
        sort_key = [orient_score(metric, scores.get(metric, 0.0)), -scores["loss"]]
        if progress.best_sort_key is None or sort_key > progress.best_sort_key:
            progress.best_sort_key = sort_key
            progress.best_epoch = progress.epoch
            weights = self.executor.average.state_dict()
            self.best_weights = {name: values.cpu().clone() for name, values in weights.items()}

    def _describe_progress(self) -> dict[str, float]:
        progress = self.progress
        description = {"epoch": progress.epoch, "loss": progress.history[-1].loss}
        if progress.best_sort_key:
            description["best"] = abs(progress.best_sort_key[0])
        return description
