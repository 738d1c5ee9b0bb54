"""`preprocess`: build, resume, repair or replace a store."""

import contextlib
import dataclasses
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.executors import TaskExecutor, open_executor
from pathgcn.pipeline.common.locks import LOCK_FILE, acquire_lock, list_contents, require_empty
from pathgcn.pipeline.common.options import Resources, describe_changes
from pathgcn.pipeline.common.ray_cluster import require_shared
from pathgcn.pipeline.common.scratch import StageOutput, require_disk, run_stage
from pathgcn.pipeline.common.settings import MAX_SHARDS, PreprocessSettings, compute_default_shard_nodes, resolve_walks
from pathgcn.pipeline.common.storage import Directory, compute_digest, compute_file_checksum
from pathgcn.pipeline.sources.edge_attributes import EDGE_ATTR_FINGERPRINT
from pathgcn.pipeline.sources.inputs import Inputs
from pathgcn.pipeline.sources.reader import Reader, Source
from pathgcn.pipeline.sources.registry import detect_source
from pathgcn.pipeline.sources.schema import StagedSource
from pathgcn.pipeline.stages.build import LayoutBuilder
from pathgcn.pipeline.stages.earlier_columns import restore_column_types
from pathgcn.pipeline.stages.estimate import estimate_resources
from pathgcn.pipeline.stages.runner import BuildStatistics, StageRunner
from pathgcn.pipeline.store.manifest import BUILD_REQUEST, MANIFEST, BuildRequest, Manifest, Part, ResolvedSettings
from pathgcn.pipeline.store.reader import Store
from pathgcn.pipeline.store.writer import is_part_directory_name, remove_unreferenced_files

_WORK_DIRECTORY_NAME = ".work"
_INPUT_DIRECTORY_NAME = "inputs"
_WALK_SETTINGS = ("preset", "walk_length", "walks", "walk_sets")
_EDGE_FEATURES = "edge_features"  # A manifest lacks this setting for as long as it keeps an earlier release's features.

log = logging.getLogger("pathgcn")


def preprocess(source: Any, out: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> dict[str, Any]:
    """Write the store `out` and return its summary. The same call resumes or repairs it.

    Args:
        source: a path, a URL, a data set's name, `synthetic:...`, a PyG `Data`, `Dataset` or list of `Data`, or edges
            as a DataFrame, an Arrow table, a NumPy array or a SciPy sparse adjacency matrix.
        overwrite: replace a store made from other inputs. Parts that did not change are kept.
        options: the command's flags, with underscores, such as `walk_length=5` or `memory="3GiB"`. `nodes` may also be
            a DataFrame or an Arrow table, and `features` a NumPy array or a SciPy sparse matrix.
    """
    resources = Resources.from_mapping(
        {field.name: options.pop(field.name, None) for field in dataclasses.fields(Resources)}
    )
    nodes, features = options.pop("nodes", None), options.pop("features", None)
    settings = PreprocessSettings.from_mapping(options)
    inputs = Inputs(source, nodes, features)
    directory = Directory(out)
    _require_store_or_empty(directory)
    existed = directory.is_remote or os.path.exists(directory.location)
    try:
        with (
            acquire_lock(directory) as check_lock,
            _open_work_root(directory, resources, check_lock) as work_root,
            inputs.open_local(work_root / _INPUT_DIRECTORY_NAME) as (location, paths),
        ):
            reader, detected = detect_source(location, dataclasses.replace(settings, **paths))
            with open_executor(resources) as executor:
                return _Job(reader, detected, directory, work_root, resources, executor, check_lock).run(overwrite)
    except PathGCNError:
        if not existed and set(directory.list_names()) <= {LOCK_FILE}:
            directory.remove("")
        raise


@contextlib.contextmanager
def _open_work_root(directory: Directory, resources: Resources, check_lock: Callable[[], None]) -> Iterator[Path]:
    """The scratch directory of the store `directory`. If the job rejects its inputs, their copies are deleted."""
    path = Path(directory.location) / _WORK_DIRECTORY_NAME
    if resources.scratch or directory.is_remote:
        path = resources.scratch_directory / f"pathgcn-{compute_digest(str(directory))}"
    path.mkdir(mode=0o700 if directory.is_remote else 0o777, parents=True, exist_ok=True)
    try:
        yield path
    except PathGCNError:
        check_lock()  # A job that has taken over the store may be reading these files.
        shutil.rmtree(path / _INPUT_DIRECTORY_NAME, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.rmdir()
        raise


def _require_store_or_empty(directory: Directory) -> None:
    names = list_contents(directory)
    if any(map(is_part_directory_name, names)):
        return
    if MANIFEST in names:
        if not directory.try_read_struct(MANIFEST, Manifest):
            raise PathGCNError(f"{directory.get_path(MANIFEST)} is not a store's manifest. Choose another --out.")
    elif not directory.try_read_struct(BUILD_REQUEST, BuildRequest):
        require_empty(directory, "a store", _WORK_DIRECTORY_NAME)


def _fill_default_settings(request: BuildRequest) -> BuildRequest:
    """A request lacks the settings that were added after the release that wrote it."""
    return msgspec.structs.replace(request, given=_get_recorded_settings(PreprocessSettings()) | request.given)


def _get_recorded_settings(settings: PreprocessSettings) -> dict[str, Any]:
    """Files are identified by their content, not by their path."""
    return {name: value for name, value in settings.as_dict().items() if name not in ("nodes", "features")}


def _differs_only_in_walks(request: BuildRequest, published: Manifest) -> bool:
    previous, walks = _fill_default_settings(published.request), dict.fromkeys(_WALK_SETTINGS)
    return request.sources == previous.sources and request.given | walks == previous.given | walks


def _log_statistics(statistics: BuildStatistics, manifest: Manifest) -> None:
    slow_stages = [f"{stage} {seconds:.1f} s" for stage, seconds in statistics.stage_seconds.items() if seconds >= 0.5]
    timings = f" ({', '.join(slow_stages)})" if slow_stages else ""
    shard_count = sum(len(part.shards) for part in manifest.list_parts())
    log.info("Wrote %d of %d shard parts%s.", statistics.written_shard_count, shard_count, timings)


@dataclasses.dataclass
class _Job:
    reader: Reader[Any]
    source: Source[Any]
    output_directory: Directory
    work_root: Path
    resources: Resources
    executor: TaskExecutor
    check_lock: Callable[[], None]
    keeps_features: bool = False  # Whether the job only repairs or extends a store that predates edge features.

    def run(self, overwrite: bool) -> dict[str, Any]:
        directory = self.output_directory
        published = directory.try_read_struct(MANIFEST, Manifest)
        unfinished = directory.try_read_struct(BUILD_REQUEST, BuildRequest)
        self._require_shared_storage()
        previous = unfinished if unfinished and (overwrite or not published) else published
        request = self._create_request(previous, published, overwrite)
        directory.remove_partial_files()
        if published and _fill_default_settings(published.request) == request:
            store = Store(directory, published)
            if not store.verify_checksums():
                log.info("%s is complete and intact.", directory)
                if not published.schema or self.keeps_features:
                    log.info("An earlier release made it. To read the source by the current rules, use another --out.")
                self._clean_up(published)
                return store.summarize()
        directory.write_record(BUILD_REQUEST, request)
        try:
            manifest = self._build_store(request, published, is_resuming=bool(published or unfinished))
        except PathGCNError as error:
            # Input that fails on its first attempt has to change, so its files are deleted. Earlier progress is kept.
            if not isinstance(error, CorruptDataError) and unfinished != request:
                self.check_lock()
                if published or not directory.exists(MANIFEST):
                    self._clean_up(published)
            raise
        self.check_lock()
        directory.write_record(MANIFEST, manifest)
        self._clean_up(manifest)
        return Store(directory, manifest).summarize()

    def _require_shared_storage(self) -> None:
        if not (ray := self.executor.ray):
            return
        require_shared(ray, self.output_directory, "--out")
        require_shared(ray, Directory(self.work_root), "--scratch")
        file_by_directory = {path.parent: path.name for path in self.source.files.values()}
        for directory, name in file_by_directory.items():
            require_shared(ray, Directory(directory), "the source", name)

    def _create_request(
        self, previous: BuildRequest | Manifest | None, published: Manifest | None, overwrite: bool
    ) -> BuildRequest:
        """Raises if the request differs from the `previous` one, unless `overwrite` is set."""
        files = self.source.files
        checksums = self.executor.map("checksum", compute_file_checksum, [(path,) for path in files.values()])
        sources = dict(zip(files, checksums, strict=True)) | self.source.fingerprints
        request = BuildRequest(_get_recorded_settings(self.source.settings), sources, self.resources.memory_bytes)
        if published and _EDGE_FEATURES not in published.given:
            earlier_request = BuildRequest(
                request.given | {_EDGE_FEATURES: request.given[_EDGE_FEATURES] or None},
                {name: value for name, value in sources.items() if name != EDGE_ATTR_FINGERPRINT},
                request.memory,
            )
            self.keeps_features = not overwrite or _differs_only_in_walks(earlier_request, published)
            request = earlier_request if self.keeps_features else request
        if previous is None:
            return request
        if not overwrite and (changes := self._list_changes(request, previous)):
            raise PathGCNError(
                f"{self.output_directory} was made from other inputs: {'; '.join(changes[:8])}. Add --overwrite to "
                "replace the parts that differ, or choose another --out."
            )
        if overwrite and self.resources.memory:
            return request
        return msgspec.structs.replace(request, memory=previous.memory)

    def _list_changes(self, request: BuildRequest, previous: BuildRequest | Manifest) -> list[str]:
        resolved = msgspec.structs.asdict(previous.resolved) if isinstance(previous, Manifest) else {}
        setting_changes = describe_changes(
            request.given, _get_recorded_settings(PreprocessSettings()) | previous.given, resolved
        )
        if (request.given["walk_sets"] or 0) > resolved.get("walk_sets", 0):
            setting_changes.pop("walk_sets", None)  # Adding walk sets replaces nothing.
        changes = list(setting_changes.values())
        for name in sorted(request.sources.keys() | previous.sources.keys()):
            if request.sources.get(name) != previous.sources.get(name):
                path = self.source.files.get(name)
                changes.append(f"{name} ({path}) has changed" if path else f"{name} has changed")
        return changes

    def _prepare_work_directory(self, request: BuildRequest) -> Path:
        """The scratch directory of `request`. Those of other requests are deleted."""
        paths = [str(path) for path in self.source.files.values()]
        name = compute_digest(
            _get_recorded_settings(self.source.settings) | {"walk_sets": None}, request.sources, paths, request.memory
        )
        for stale in self.work_root.iterdir():
            if stale.name not in (name, _INPUT_DIRECTORY_NAME):
                shutil.rmtree(stale, ignore_errors=True)
        return self.work_root / name

    def _stage_source(self, directory: Path) -> tuple[StageOutput, StagedSource]:
        arguments = (directory, self.reader.stage, self.source, self.resources.memory_bytes)
        if self.source.in_memory:
            nodes = run_stage(*arguments)
        else:
            nodes = self.executor.run_task("nodes", run_stage, *arguments)
        staged = msgspec.convert(nodes.result, StagedSource)
        for note in staged.notes:
            log.info("%s", note)
        if not self.source.settings.directed:
            log.info("Edges are symmetrised; --directed keeps their directions.")
        return nodes, staged

    def _select_kept_layouts(self, request: BuildRequest, published: Manifest | None) -> dict[str, dict[str, Part]]:
        """The parts to keep of a store without a schema, whose splits are stratified and whose values are raw.

        Runs depend on those parts, so they are replaced only if the inputs that determine them change.
        """
        if published is None or published.schema:
            return {}
        if request.memory != published.memory or not _differs_only_in_walks(request, published):
            log.warning("An earlier release made %s. Its generated splits are replaced.", self.output_directory)
            return {}
        kinds = ("graph", "features", "labels")
        return {name: {kind: parts[kind] for kind in kinds} for name, parts in published.layouts.items()}

    def _build_store(self, request: BuildRequest, published: Manifest | None, is_resuming: bool) -> Manifest:
        kept_layouts = self._select_kept_layouts(request, published)
        if kept_layouts:
            self.source = dataclasses.replace(
                self.source, settings=dataclasses.replace(self.source.settings, stratify=True)
            )
        given = request.given
        if published and self.keeps_features:
            settings = dataclasses.replace(restore_column_types(self.source.settings, published), edge_features=False)
            self.source = dataclasses.replace(self.source, settings=settings)
            given = {name: value for name, value in given.items() if name != _EDGE_FEATURES}
        settings, statistics, start = self.source.settings, BuildStatistics(), time.perf_counter()
        work_directory = self._prepare_work_directory(request)
        nodes, staged = self._stage_source(work_directory / "nodes")
        statistics.stage_seconds["nodes"] = time.perf_counter() - start
        if settings.inductive and "graph" in nodes:
            raise PathGCNError(
                "--inductive is for one graph. Separate graphs are held out whole already; leave it out."
            )
        shard_nodes = self._resolve_shard_nodes(nodes, staged, request.memory)
        self._check_resources(staged, nodes, shard_nodes, is_resuming)
        edge_checksums = [request.sources[name] for name in self.source.edge_file_names]
        published_parts = {part.directory_name: part for part in published.list_parts()} if published else {}
        layout_names = ("training", "whole") if settings.inductive else ("whole",)
        builders = {
            name: LayoutBuilder(
                output_directory=self.output_directory,
                runner=StageRunner(work_directory / name, self.executor, self.resources.memory_bytes, statistics),
                settings=settings,
                nodes=nodes,
                source=staged,
                edge_digest=compute_digest(nodes.compute_digest("edges"), edge_checksums),
                shard_nodes=shard_nodes,
                memory=request.memory,
                published_parts=published_parts,
                kept_parts=kept_layouts.get(name, {}),
                is_subgraph=name == "training",
            )
            for name in layout_names
        }
        training_graph = builders[layout_names[0]].graph
        node_count, arc_count = sum(training_graph.get_counts("nodes")), sum(training_graph.get_counts("arcs"))
        walks = resolve_walks(settings, staged.dataset, node_count, arc_count)
        resolved = ResolvedSettings(**walks, shard_nodes=shard_nodes)
        manifest = Manifest(
            given=given,
            sources=request.sources,
            memory=request.memory,
            resolved=resolved,
            dataset=staged.dataset,
            metric=published.metric if published and kept_layouts else staged.metric,
            layouts={name: builder.build_parts(resolved) for name, builder in builders.items()},
            schema=msgspec.UNSET if kept_layouts else staged.schema,
        )
        _log_statistics(statistics, manifest)
        return manifest

    def _resolve_shard_nodes(self, nodes: StageOutput, staged: StagedSource, memory: int) -> int:
        node_count = len(nodes["id_keys"])
        if self.source.settings.shard_nodes:
            shard_nodes = self.source.settings.shard_nodes
        elif "graph" in nodes and staged.labels.level == "node":
            shard_nodes = max(2048, node_count // 4096)  # These shards are the mini-batches.
        else:
            shard_nodes = compute_default_shard_nodes(memory)
        if node_count > shard_nodes * MAX_SHARDS:
            raise PathGCNError(f"A store holds at most {MAX_SHARDS:,} shards. Raise --shard-nodes.")
        return shard_nodes

    def _check_resources(self, staged: StagedSource, nodes: StageOutput, shard_nodes: int, is_resuming: bool) -> None:
        """Raise if memory or disk space is short, and limit the threads to those that fit in memory."""
        memory = self.resources.memory_bytes
        estimate = estimate_resources(staged, self.source.settings, nodes, shard_nodes)
        estimate.require_memory(memory)
        self.executor.threads = min(self.executor.threads, estimate.compute_max_threads(memory))
        if is_resuming:
            return
        for usage in sorted(estimate.disk_usages, key=sum, reverse=True):
            required_bytes = {self.work_root: usage.scratch_bytes}
            if not self.output_directory.is_remote:
                required_bytes[Path(self.output_directory.location)] = usage.store_bytes
            require_disk(required_bytes, "Free some space, move --out or --scratch, or lower --walks or --walk-sets.")

    def _clean_up(self, manifest: Manifest | None) -> None:
        """Delete the files that pathgcn wrote and `manifest` does not name."""
        remove_unreferenced_files(self.output_directory, manifest.list_parts() if manifest else [])
        shutil.rmtree(self.work_root, ignore_errors=True)
        self.output_directory.remove(BUILD_REQUEST)
