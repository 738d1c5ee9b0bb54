"""Find a user's edge tables, node table and feature file."""

import dataclasses
from pathlib import Path
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import format_flag
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.reader import Reader, Source
from pathgcn.pipeline.sources.schema import StagedSource
from pathgcn.pipeline.sources.tabular.directory import scan_directory
from pathgcn.pipeline.sources.tabular.multipart import list_part_files
from pathgcn.pipeline.sources.tabular.staging import stage_tables


class TableReader(Reader[list[Path]]):
    """An edge table, or a directory of tables. The handle lists the edge files."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[list[Path]] | None:
        if not isinstance(location, Path):
            return None
        edge_files = [location]
        if location.is_dir():
            edge_files, settings = scan_directory(location, settings)
        files = {f"edge file {number}": path for number, path in enumerate(edge_files, 1)}
        edge_file_names = list(files)
        absolute_paths: dict[str, Any] = {}
        for name in ("nodes", "features"):
            if not (text := getattr(settings, name)):
                continue
            path = Path(text).expanduser().absolute()
            if name == "nodes" and path.is_dir():
                files |= {f"node file {number}": part for number, part in enumerate(list_part_files(path), 1)}
            elif path.is_file():
                files[format_flag(name)] = path
            else:
                raise PathGCNError(f"{format_flag(name)} {text} is not a file. Check the path.")
            absolute_paths[name] = str(path)
        settings = dataclasses.replace(settings, **absolute_paths)
        return Source(edge_files, settings, files, edge_file_names=edge_file_names)

    def stage(self, writer: StageWriter, source: Source[list[Path]], memory: int) -> StagedSource:
        return stage_tables(writer, source.handle, source.settings, memory)
