"""The typed records that a run stores. `docs/store.md` describes the format.

`field(name=...)` gives the stored key where it differs from the attribute. Stored settings and encodings of format 1
may lack the fields that have defaults.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.trainer.config import TrainSettings

RECORD_FILE = "run.json"
SPLITS_FILE = "splits.json"
CHECKPOINT_DIRECTORY = "checkpoints"
TRAINING_ROWS_DIRECTORY = "training-rows"

type StateDict = dict[str, Any]
type Result = dict[str, Any]  # What `--json` prints.
type Scores = dict[str, float]  # By metric name, with "loss".
type Thresholds = list[float | None]  # The probability from which each class is predicted. None if it is not positive.


class ResolvedSettings(Struct, frozen=True, kw_only=True):
    """Every field of `TrainSettings` with its final value, and the validation mode."""

    preset: str | None
    split: str
    seed: int
    epochs: int
    patience: int
    eval_every: int
    metric: str
    layers: int
    channels: int
    variant: str
    block: str
    readout: str
    paths: str
    walk_length: int
    walks: int
    walk_sets: int
    dropout: float
    input_dropout: float
    dense_dropout: float | None = None  # None is `input_dropout`.
    node_dropout: float
    degree_power: float = 0.0
    feature_power: float = 1.0
    sparse_weight: float = 1.0
    counts: bool = False
    alpha: float
    theta: float
    consistency: float
    class_weight: float = 0.0
    lr: float
    kernel_lr: float
    weight_decay: float
    layer_decay: float
    decay_epochs: int
    average: bool
    precision: str
    batch_shards: int
    batch_nodes: int = 0  # 0 takes all the nodes of a batch's shards.
    batch_graphs: int
    step_batches: int
    parallel: str = "data"
    validation: Literal["exact", "sample"]

    @property
    def sample_count(self) -> int:
        """Samples of the paths in each batch. The consistency loss compares two."""
        return 2 if self.consistency else 1

    def describe_model(self) -> str:
        return f"{self.layers} {self.block} layers of {self.channels} channels on {self.paths} paths"


class TargetTransform(Struct, frozen=True):
    """A regression target is learned as `asinh(value / unit)`, and its predictions are clipped. None omits a step."""

    unit: float | None
    minimum: float | None
    maximum: float | None


class Scaling(Struct, frozen=True, array_like=True):
    """Each column is standardised as `(value - mean) / std`, after its transform if there are any."""

    mean: list[float]
    std: list[float]
    transforms: list[TargetTransform] = []


class QuantileScale(Struct, frozen=True):
    """One more input for a dense column with a heavy tail: its interpolation from `values` to `scores`."""

    column: int
    values: list[float]
    scores: list[float]


class Cycle(Struct, frozen=True):
    """Two more inputs: the sine and the cosine of a dense column's phase."""

    column: int
    period: float


class TermWeights(Struct, frozen=True):
    """The inverse document frequencies of one text column, whose terms are the used sparse columns from `start`."""

    start: int
    weights: list[float]


class DegreeScaling(Struct, frozen=True, array_like=True):
    """A node's features are multiplied by `(reference / (1 + degree)) ** power`."""

    reference: float
    power: float


class LabelSummary(Struct, frozen=True, kw_only=True):
    """The labels of the training rows. Baselines, class weights and the default metric follow from it."""

    means: list[float]  # Each class's share of the rows, or each target's mean.
    medians: list[float] = []  # Of regression targets.
    positive_classes: list[int] = []  # The indices of the classes to detect. Empty for many classes, unless `is_rare`.
    is_rare: bool = False  # Whether the positive classes are rare.


class Encoding(Struct, frozen=True, kw_only=True):
    """How feature columns and labels map to a model's inputs and outputs."""

    columns: list[FeatureColumn]
    used_sparse_columns: list[int] | None = field(name="sparse_used")  # None keeps every sparse column.
    input_width: int = field(name="inputs")
    median_graph_size: float | None = field(name="counts", default=None)  # None without --counts; 1 in node tasks.
    size_scaling: Scaling | None = None  # With --counts in node tasks: of `compute_log_sizes`.
    dense_scaling: Scaling = field(name="dense")
    quantile_scales: list[QuantileScale] = []
    indicator_columns: list[int] = []  # Each of these dense columns has one more input, which is 1 where it is missing.
    cycles: list[Cycle] = []
    term_weights: list[TermWeights] = []
    degree_scaling: DegreeScaling | None = field(name="degrees", default=None)
    feature_power: float = 1.0
    sparse_weight: float = 1.0
    target_scaling: Scaling = field(name="targets")
    task: str
    level: str
    classes: list[Any]
    label_summary: LabelSummary | None = None  # None in runs of version 0.1.0.


class RunRecord(Struct, frozen=True, kw_only=True):
    """The content of `run.json`."""

    format: str = "pathgcn-run"
    identity: str  # A digest of `part_digests` and of `settings` without `epochs`.
    store: str
    part_digests: dict[str, str] = field(name="parts")
    given: TrainSettings
    settings: ResolvedSettings
    encoding: Encoding
    result: Result | None = None  # None until the run has finished.
    model_file: str | UnsetType = field(name="model", default=UNSET)


class EpochMetrics(Struct, frozen=True, omit_defaults=True):
    """A line of `metrics.jsonl`."""

    epoch: int
    step: int
    loss: float
    time: float
    valid: Scores = {}  # Empty in an epoch without validation.


class CurveCounts(Struct, frozen=True):
    """The validation or the test rows of a `PrecisionRecallCurve`. The lists have an entry for each threshold."""

    row_count: int
    positive_count: int
    true_positives: list[int]
    predicted_positives: list[int]


class PrecisionRecallCurve(Struct, frozen=True):
    """One positive class against the rest."""

    class_index: int
    model_threshold: float  # One of `thresholds`.
    thresholds: list[float]  # Probabilities, in descending order.
    valid: CurveCounts
    test: CurveCounts


class Progress(Struct):
    """The position of the loop. All randomness derives from it and the seed, so no generator state is saved."""

    epoch: int = 0  # Finished epochs.
    epoch_step: int = field(name="position", default=0)  # Finished steps of the current epoch.
    steps: int = 0
    loss_sum: float = field(name="loss", default=0.0)  # Over the current epoch, like `labelled_count`.
    labelled_count: int = field(name="labelled", default=0)
    best_epoch: int = 0
    best_sort_key: list[float] | None = field(name="best_rank", default=None)  # Larger is better.
    history: list[EpochMetrics] = []
    seconds: dict[str, float] = {}
    class_scores: list[dict[str, Any]] | UnsetType = field(name="classes", default=UNSET)  # Of the final model.
    curves: list[PrecisionRecallCurve] | UnsetType = UNSET  # Of the final model.


class Checkpoint(Struct, frozen=True, kw_only=True):
    record: RunRecord
    progress: Progress
    model: StateDict
    average: StateDict
    optimizer: StateDict
    best: StateDict  # Empty before the first validation.


class SavedModel(Struct, frozen=True):
    weights: StateDict
    progress: Progress
    thresholds: Thresholds | None = None  # None if the run uses none, or is unfinished.
