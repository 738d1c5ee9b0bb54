"""What `info` reports about a store, a run or an exported model."""

from typing import Any, NamedTuple

import msgspec

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.export_file import EXPORT_VERSION, is_file, read_export
from pathgcn.trainer.records import CHECKPOINT_DIRECTORY, RECORD_FILE, SPLITS_FILE


class Description(NamedTuple):
    summary: dict[str, Any]
    errors: list[str]  # Missing or corrupt files, if they were verified.
    repair_command: str


def describe_location(location: str, verify: bool) -> Description:
    directory = Directory(location)
    if is_file(location):
        return _describe_export(str(directory))
    names = directory.list_names()
    if not names:
        raise PathGCNError(f"There is no store or run at {directory}. Check the path.")
    if SPLITS_FILE in names:
        return _describe_cross_validation(directory, verify)
    if RECORD_FILE in names or CHECKPOINT_DIRECTORY in names:
        return _describe_run(location, verify)
    store = Store.open(location)
    return Description(store.summarize(), store.verify_checksums() if verify else [], "preprocess")


def _describe_export(location: str) -> Description:
    """Reading it verifies its checksum."""
    record, weights, thresholds, _ = read_export(location)
    encoding, settings, conventions = record.encoding, msgspec.to_builtins(record.settings), record.conventions
    assert conventions
    summary = {
        "format": f"exported model, version {EXPORT_VERSION}",
        "finished": bool(record.result),
        "task": f"{encoding.level} {encoding.task}",
        "classes": list(map(str, encoding.classes)),
        "columns": [column.name for column in encoding.columns],
        "directed": bool(conventions.settings.get("directed")),
        "weighted": conventions.is_weighted,
        "parameters": sum(values.size for values in weights.values()),
        **{name: settings[name] for name in ("layers", "channels", "block", "variant", "walk_length", "metric")},
        **{name: value for name, value in (record.result or {}).items() if name in ("valid", "test", "threshold")},
        "thresholds": dict(zip(map(str, encoding.classes), thresholds or [], strict=False)),
        "settings": settings,
        "conventions": msgspec.to_builtins(conventions),
    }
    return Description(summary, [], "export")


def _describe_cross_validation(directory: Directory, verify: bool) -> Description:
    record = directory.read_record(SPLITS_FILE)
    summary = {"finished": "result" in record, "splits": record["splits"], **record.get("result", {})}
    errors = []
    for split in record["splits"]:
        if verify and directory.exists(split):
            errors += _describe_run(directory.get_path(split), verify).errors
    return Description(summary, errors, "train")


def _describe_run(location: str, verify: bool) -> Description:
    from pathgcn.trainer.run import Run  # It imports torch, which describing a store does not need.

    run = Run(location)
    record = run.read_record()
    summary: dict[str, Any] = {"finished": bool(record.result), "store": record.store}
    if record.origin:
        summary["init_from"] = record.origin.run
    if record.result:
        summary |= record.result
    elif checkpoint := run.load_latest_checkpoint(record.identity):
        summary |= {"epochs": checkpoint.progress.epoch, "steps": checkpoint.progress.steps}
    settings = msgspec.to_builtins(record.settings)
    summary |= {name: settings[name] for name in ("layers", "channels", "block", "variant", "paths")}
    summary |= {"checkpoints": len(run.list_checkpoints()), "settings": settings}
    return Description(summary, run.verify_checksums() if verify else [], "train")
