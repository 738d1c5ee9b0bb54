"""The cells of each table of `reproduce`."""

import functools
import itertools
import tomllib
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from typing import Any, Literal

import msgspec

from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.experiments.records import MANY_WALKS, PATHGCN, SettingValues, SplitProtocol, expand_preset

type ScoreField = Literal["test", "stochastic", "many_walks"]  # A field of `TrialResult`.

_DEPTHS = (2, 4, 8, 16, 32, 64)
_CITATION_DATASETS = ("Cora", "CiteSeer", "PubMed")
_FULLY_SUPERVISED_DATASETS = (*_CITATION_DATASETS, "Chameleon", "Cornell", "Texas", "Wisconsin")
_GRAPH_DATASET_PRESETS = {"MUTAG": "mutag", "PTC_MR": "ptc", "PROTEINS": "proteins", "NCI1": "nci1"}
_DEEP_BASELINES = ("GCNII", "GCN", "DropEdge", "JKNet")
_SHALLOW_BASELINES = ("MLP", "GAT", "APPNP")
_TUNED_DATASET_PRESETS = {"minesweeper": "minesweeper", "squirrel_filtered": "squirrel", "amazon_photo": "photo"}
_STORED_ROW = f"{PATHGCN}, stored walks"
_FROZEN_ROW = f"{PATHGCN}, frozen kernels"
_MIN_LEARNED_LENGTH, _MIN_LEARNED_KERNEL_LR = 3, 1.0


@functools.cache
def read_packaged_toml(file_name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(file_name).read_text("utf-8"))


class Repetition(msgspec.Struct, frozen=True):
    """The settings that differ between a cell's runs."""

    split: str
    seed: int


class Cell(msgspec.Struct, frozen=True):
    panel: str
    row: str
    column: str
    dataset: str
    preset: str | None
    repetitions: list[Repetition]
    method: str = PATHGCN
    changes: SettingValues = {}  # Override the preset.
    protocol: SplitProtocol = "test"
    score_field: ScoreField = "test"

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.panel, self.row, self.column)))

    @property
    def scores_stochastic_inference(self) -> bool:
        """Whether the `inference` table shares this cell's runs."""
        if self.method != PATHGCN or self.dataset not in _CITATION_DATASETS or self.preset != self.dataset.lower():
            return False
        values = expand_preset(TrainSettings(preset=self.preset))
        return self.expand_settings({}) in (values, values | _require_learned_kernels(self.preset))

    def expand_settings(self, overrides: SettingValues) -> SettingValues:
        """Includes the preset's values, so that cells with equal settings share their runs."""
        if self.method == PATHGCN:
            return expand_preset(TrainSettings.from_mapping({"preset": self.preset, **self.changes, **overrides}))
        published = read_packaged_toml("baselines.toml")[self.method]
        return published["all"] | published.get(self.preset, {}) | self.changes | overrides


def _repeat_over_seeds(seed_count: int, split: str = "public") -> list[Repetition]:
    return [Repetition(split, seed) for seed in range(seed_count)]


def _repeat_over_splits(prefix: str) -> list[Repetition]:
    return [Repetition(f"{prefix}-{index}", index) for index in range(10)]


def _require_learned_kernels(preset: str) -> SettingValues:
    """The least changes to `preset` that give stored walks of 3 or more nodes, and kernels that learn."""
    values = expand_preset(TrainSettings(preset=preset))
    changes: SettingValues = {"walk_length": max(values["walk_length"], _MIN_LEARNED_LENGTH)}
    if "paths" in values:
        changes["paths"] = "stored"
    if "kernel_lr" in values:
        changes["kernel_lr"] = max(values["kernel_lr"], _MIN_LEARNED_KERNEL_LR)
    return changes


def _add_stored_walk_row(cells: Iterable[Cell]) -> Iterator[Cell]:
    """After each panel's row of presets, the same cells with `_require_learned_kernels`."""
    for (_, row), group in itertools.groupby(cells, lambda cell: (cell.panel, cell.row)):
        row_cells = list(group)
        yield from row_cells
        for cell in row_cells if row == PATHGCN else ():
            assert cell.preset is not None
            changes = cell.changes | _require_learned_kernels(cell.preset)
            yield msgspec.structs.replace(cell, row=_STORED_ROW, changes=changes)


def _generate_semi_cells() -> Iterator[Cell]:
    repetitions = _repeat_over_seeds(5)
    for dataset in _CITATION_DATASETS:
        for method in (PATHGCN, *_DEEP_BASELINES, *_SHALLOW_BASELINES):
            depths = _DEPTHS[:1] if method in _SHALLOW_BASELINES else _DEPTHS
            for depth in depths:
                yield Cell(
                    dataset, method, str(depth), dataset, dataset.lower(), repetitions, method, {"layers": depth}
                )


def _generate_inference_cells() -> Iterator[Cell]:
    score_fields: dict[str, ScoreField] = {
        "deterministic": "test",
        "stochastic": "stochastic",
        f"stochastic, p={MANY_WALKS}": "many_walks",
    }
    for row, score_field in score_fields.items():
        for dataset in _CITATION_DATASETS:
            yield Cell("", row, dataset, dataset, dataset.lower(), _repeat_over_seeds(5), score_field=score_field)
    for row in ("deterministic", "stochastic"):
        for dataset in _CITATION_DATASETS:
            preset, changes = dataset.lower(), _require_learned_kernels(dataset.lower())
            cell = Cell("", f"{row}, stored walks", dataset, dataset, preset, _repeat_over_seeds(5), changes=changes)
            yield msgspec.structs.replace(cell, score_field=score_fields[row])


def _generate_full_cells() -> Iterator[Cell]:
    for method in (PATHGCN, *_SHALLOW_BASELINES, *_DEEP_BASELINES):
        for dataset in _FULLY_SUPERVISED_DATASETS:
            yield Cell("", method, dataset, dataset, f"{dataset.lower()}-full", _repeat_over_splits("geom-gcn"), method)


def _generate_ppi_cells() -> Iterator[Cell]:
    for row, preset, paths in (("preset", "ppi", "exact"), ("preset", "ppi", "stored"), ("defaults", None, "stored")):
        yield Cell("", f"{PATHGCN}, {row}", paths, "PPI", preset, _repeat_over_seeds(3), changes={"paths": paths})
    changes = _require_learned_kernels("ppi")
    yield Cell("", f"{PATHGCN}, preset with k=3", "stored", "PPI", "ppi", _repeat_over_seeds(3), changes=changes)


def _generate_graph_cells() -> Iterator[Cell]:
    protocols: dict[str, SplitProtocol] = {"GIN protocol": "held-out", "inner validation": "test"}
    for panel, protocol in protocols.items():
        for method in (PATHGCN, "GIN"):
            # The GIN protocol averages the folds' scores at every epoch.
            changes = {"eval_every": 1, "patience": 0} if method == PATHGCN and protocol == "held-out" else {}
            for dataset, preset in _GRAPH_DATASET_PRESETS.items():
                yield Cell(
                    panel, method, dataset, dataset, preset, _repeat_over_splits("fold"), method, changes, protocol
                )


def _generate_kernel_cells(prefix: str, dataset: str, preset: str, repetitions: list[Repetition]) -> Iterator[Cell]:
    """Each variant and length, with kernels that learn and with kernels that keep their initial values."""
    panels: dict[str, dict[str, SettingValues]] = {
        "variant": {
            name: {} if name == "depthwise" else {"variant": name} for name in ("global", "layer", "depthwise")
        },
        "k": {str(k): {"walk_length": k} for k in (2, 3, 5)},
    }
    for panel, columns in panels.items():
        for row, row_changes in ((PATHGCN, {}), (_FROZEN_ROW, {"kernel_lr": 0.0})):
            for column, column_changes in columns.items():
                if (row, column) != (_FROZEN_ROW, "layer"):  # That is the same model as a frozen global kernel.
                    changes = _require_learned_kernels(preset) | column_changes | row_changes
                    yield Cell(prefix + panel, row, column, dataset, preset, repetitions, changes=changes)


def _generate_ablation_cells() -> Iterator[Cell]:
    yield from _generate_kernel_cells("", "Cora", "cora", _repeat_over_seeds(5))
    yield from _generate_kernel_cells("Chameleon, ", "Chameleon", "chameleon-full", _repeat_over_splits("geom-gcn"))
    no_additions: SettingValues = {"consistency": 0.0, "node_dropout": 0.0, "average": False}
    # The preset's `layer_decay` would drive the channel maps of the other blocks to zero.
    bare_layer = no_additions | {"block": "bare", "layer_decay": 5e-4}
    panels: dict[str, dict[str, SettingValues]] = {
        "p": {str(p): {"walks": p, "paths": "fresh"} for p in (1, 2, 4, 16)},
        "paths": {name: {"paths": name} for name in ("stored", "fresh", "exact")},
        "additions": {
            "bare layer": bare_layer | {"dropout": 0.0, "layer_decay": 0.0},
            "pre-norm residual": bare_layer | {"block": "residual"},
            "initial residual": no_additions,
            "and averaging": no_additions | {"average": True},
            "and node dropout": {"consistency": 0.0},
            "and consistency": {},
        },
    }
    for panel, columns in panels.items():
        for column, changes in columns.items():
            yield Cell(panel, PATHGCN, column, "Cora", "cora", _repeat_over_seeds(5), changes=changes)


def _generate_tuned_cells() -> Iterator[Cell]:
    """Graphs for which Luo et al. (2024) tuned GCN and GraphSAGE."""
    rows: dict[str, tuple[str, SettingValues]] = {
        PATHGCN: (PATHGCN, {}),
        _FROZEN_ROW: (PATHGCN, {"variant": "global", "kernel_lr": 0.0}),
        "TunedGCN": ("TunedGCN", {}),
        "TunedSAGE": ("TunedSAGE", {}),
    }
    for row, (method, changes) in rows.items():
        for dataset, preset in _TUNED_DATASET_PRESETS.items():
            repetitions = _repeat_over_seeds(5, "split") if preset == "photo" else _repeat_over_splits("public")
            yield Cell("", row, dataset, dataset, preset, repetitions, method, changes)


_CELL_GENERATORS: dict[str, Callable[[], Iterator[Cell]]] = {
    "semi": lambda: _add_stored_walk_row(_generate_semi_cells()),
    "inference": _generate_inference_cells,
    "full": lambda: _add_stored_walk_row(_generate_full_cells()),
    "ppi": _generate_ppi_cells,
    "graphs": lambda: _add_stored_walk_row(_generate_graph_cells()),
    "ablation": _generate_ablation_cells,
    "tuned": _generate_tuned_cells,
}


def list_cells(table: str) -> list[Cell]:
    return list(_CELL_GENERATORS[table]())


def read_quoted_rows(table: str, panel: str) -> dict[str, list[str]]:
    """The slides' figures for a panel, by row."""
    return dict(read_packaged_toml("slides.toml").get(table, {}).get(panel, {}))
