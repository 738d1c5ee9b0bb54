"""Extend a trained model's encoding to the categories, words and classes of a store. Fitted scales do not change."""

import logging
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pathgcn.pipeline.common.values import format_names
from pathgcn.pipeline.store.manifest import FeatureColumn, FeatureSchema
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.alignment import ColumnAligner, match_columns
from pathgcn.trainer.data.encoding import fit_sparse_inputs, fit_targets
from pathgcn.trainer.data.label_summary import summarize_training_labels
from pathgcn.trainer.data.target_fit import list_target_scales
from pathgcn.trainer.names import match_names
from pathgcn.trainer.records import Encoding, Scaling
from pathgcn.trainer.tasks.registry import create_task

log = logging.getLogger("pathgcn")


class ExtendedEncoding(NamedTuple):
    encoding: Encoding
    input_indices: np.ndarray  # For each input of the parent: its index in `encoding`.
    parent_classes: np.ndarray  # For each class of `encoding`: its index in the parent, or -1.


def extend_encoding(parent: Encoding, store: Store, split: str) -> ExtendedEncoding:
    """The result has the parent's columns and the store's classes. Raises if the store lacks one of those columns."""
    ColumnAligner(store.feature_columns, parent.columns, str(store.directory))
    sources = [store.feature_columns[index] for index in match_columns(parent.columns, store.feature_columns)]
    columns = [_extend_column(column, source) for column, source in zip(parent.columns, sources, strict=True)]
    encoding, dense_indices = _extend_dense_inputs(parent, replace(parent, columns=columns))
    encoding, sparse_indices = _extend_sparse_inputs(parent, encoding, store, split)
    parent_classes = create_task(parent).match_classes(store.classes)
    scales = dict(enumerate(list_target_scales(parent.target_scaling)))
    known_targets = {index: scales[known] for index, known in enumerate(parent_classes.tolist()) if known in scales}
    encoding = replace(
        encoding,
        input_width=_count_dense_inputs(parent) + _count_added_dense(parent, encoding) + len(_list_used(encoding)),
        classes=store.classes,
        label_summary=summarize_training_labels(store, split),
        target_scaling=fit_targets(store.training, split, known_targets),
    )
    input_indices = np.concatenate([dense_indices, _count_dense_inputs(encoding) + sparse_indices])
    return ExtendedEncoding(encoding, input_indices, parent_classes)


def log_changes(parent: Encoding, extended: ExtendedEncoding, store: Store) -> None:
    encoding, _, parent_classes = extended
    source_indices = match_columns(parent.columns, store.feature_columns).tolist()
    if names := [column.name for index, column in enumerate(store.feature_columns) if index not in source_indices]:
        log.warning("The model does not read the new columns %s. To use them, omit --init-from.", format_names(names))
    for column, index in zip(parent.columns, source_indices, strict=True):
        if column.kind == "category" and store.feature_columns[index].kind != "category":
            log.warning("To add new categories of %r, preprocess with --categorical %s.", column.name, column.name)
    if names := [name for index, name in enumerate(parent.classes) if index not in parent_classes]:
        log.warning("%s lacks the classes or targets %s, so they are dropped.", store.directory, format_names(names))
    if names := [name for name, index in zip(encoding.classes, parent_classes, strict=True) if index < 0]:
        log.info("Adding the classes or targets %s.", format_names(names))
    if added_count := encoding.input_width - parent.input_width:
        log.info("Adding %d inputs for new categories and words.", added_count)


def _extend_column(column: FeatureColumn, source: FeatureColumn) -> FeatureColumn:
    """New categories and indices follow the known ones. The store's name of a position column includes its seed."""
    column = replace(column, name=source.name)
    if column.kind == source.kind == "indices":
        return replace(column, width=max(column.width, source.width))
    if column.kind == source.kind == "category":
        known, found = column.categories or [], source.categories or []
        categories = known + [name for name, index in zip(found, match_names(found, known), strict=True) if index < 0]
        return replace(column, width=len(categories), categories=categories)
    return column


def _map_columns(parent: Encoding, encoding: Encoding, block: str) -> np.ndarray:
    """For each of the parent's columns in `block`: its index in that block of `encoding`."""
    spans = zip(*(FeatureSchema(each.columns).list_spans(block) for each in (parent, encoding)), strict=True)
    ranges = [span.start + np.arange(column.width) for (column, _), (_, span) in spans]
    return np.concatenate([np.empty(0, np.int64), *ranges])


def _list_used(encoding: Encoding) -> np.ndarray:
    """The sparse columns that are inputs."""
    if encoding.used_sparse_columns is None:
        return np.arange(FeatureSchema(encoding.columns).get_width("sparse"))
    return np.array(encoding.used_sparse_columns, np.int64)


def _count_dense_inputs(encoding: Encoding) -> int:
    return encoding.input_width - len(_list_used(encoding))


def _count_added_dense(parent: Encoding, encoding: Encoding) -> int:
    return len(encoding.dense_scaling.mean) - len(parent.dense_scaling.mean)


def _extend_dense_inputs(parent: Encoding, encoding: Encoding) -> tuple[Encoding, np.ndarray]:
    """With the new index of each of the parent's dense inputs. Only the shares of an edge column's categories grow;
    new ones lie between 0 and 1, and are not scaled."""
    indices, width = _map_columns(parent, encoding, "dense"), FeatureSchema(encoding.columns).get_width("dense")
    mean, std = np.zeros(width), np.ones(width)
    mean[indices], std[indices] = parent.dense_scaling.mean, parent.dense_scaling.std
    encoding = replace(
        encoding,
        dense_scaling=Scaling(mean.tolist(), std.tolist()),
        quantile_scales=[replace(scale, column=int(indices[scale.column])) for scale in parent.quantile_scales],
        indicator_columns=indices[parent.indicator_columns].tolist(),
        cycles=[replace(cycle, column=int(indices[cycle.column])) for cycle in parent.cycles],
    )
    derived_indices = width + np.arange(_count_dense_inputs(parent) - len(indices))  # They follow the columns.
    return encoding, np.concatenate([indices, derived_indices])


def _extend_sparse_inputs(
    parent: Encoding, encoding: Encoding, store: Store, split: str
) -> tuple[Encoding, np.ndarray]:
    """With the new index of each of the parent's sparse inputs. Known terms keep their inverse document frequency."""
    known_columns = _map_columns(parent, encoding, "sparse")[_list_used(parent)]
    used_columns, term_weights = fit_sparse_inputs(store, split, encoding.columns, known_columns)
    encoding = replace(encoding, used_sparse_columns=used_columns, term_weights=term_weights)
    indices = np.searchsorted(_list_used(encoding), known_columns)
    for known, fitted in zip(parent.term_weights, term_weights, strict=True):
        for index, weight in enumerate(known.weights, known.start):
            fitted.weights[indices[index] - fitted.start] = weight
    return encoding, indices
