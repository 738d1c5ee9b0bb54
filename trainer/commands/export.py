"""Collect everything that predicting on new data needs, from a run or from an exported file."""

import msgspec

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.sources.conventions import SourceConventions, read_conventions
from pathgcn.pipeline.store.manifest import MANIFEST
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.commands.trained import StoredModel, choose_thresholds, read_stored_model
from pathgcn.trainer.config import Compute
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.export_file import ExportedModel, require_replaceable, write_export
from pathgcn.trainer.jobs import EvaluateJob
from pathgcn.trainer.records import Result, RunRecord


def find_conventions(location: str, record: RunRecord, store_location: str | None = None) -> SourceConventions:
    """Runs of earlier releases do not record them, and need their store."""
    if record.conventions:
        return record.conventions
    if not (store_location or Directory(record.store).exists(MANIFEST)):
        raise PathGCNError(
            f"An earlier release made {location}, so only its store records how the source was read, and that is no "
            f"longer at {record.store}. Export the run with `pathgcn export RUN --store STORE --out FILE`, and use "
            "that file."
        )
    store = Store.open(store_location or record.store)
    if any(store.get_part_digest(name) != record.part_digests[name] for name in ("graph", "features")):
        raise PathGCNError(
            f"{store.directory} does not have the graph and the features that {location} was trained on. Give "
            "`pathgcn export` a copy of the training store as --store."
        )
    return read_conventions(store)


def read_portable_model(location: str, store_location: str | None = None) -> StoredModel:
    """The model of a run or an export, with its conventions and thresholds."""
    stored = read_stored_model(location)
    conventions = find_conventions(location, stored.record, store_location)
    job = EvaluateJob(compute=Compute(), run=location, store=store_location)
    thresholds = choose_thresholds(job, World(), stored, Store.open(store_location) if store_location else None)
    return stored._replace(
        record=msgspec.structs.replace(stored.record, conventions=conventions), thresholds=thresholds
    )


def export_model(location: str, out: str, store_location: str | None) -> Result:
    require_replaceable(out)
    stored = read_portable_model(location, store_location)
    record = msgspec.structs.replace(stored.record, store="", origin=msgspec.UNSET, model_file=msgspec.UNSET)
    weights = {name: values.numpy() for name, values in stored.weights.items()}
    size = write_export(out, ExportedModel(record, weights, stored.thresholds, stored.has_excluded_rows))
    return {"out": out, "bytes": size}
