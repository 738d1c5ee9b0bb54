"""The interface of a reader of one source format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.schema import StagedSource


@dataclass(frozen=True)
class Source[T]:
    """What a reader detected. A store is rebuilt when its `files`, `fingerprints` or `settings` change."""

    handle: T  # What the reader needs to stage the source, such as a path.
    settings: PreprocessSettings  # The user's settings, plus the paths that the reader found.
    files: dict[str, Path] = field(default_factory=dict)  # Keyed by names that do not change when the files move.
    fingerprints: dict[str, str] = field(default_factory=dict)  # Checksums of the inputs that are not files.
    edge_file_names: list[str] = field(default_factory=list)  # The keys of the `files` that edge pieces refer to.
    in_memory: bool = False  # If set, the source is staged in the calling process instead of in a task.


class Reader[T](ABC):
    """Readers are listed in `registry.READERS`. A reader and its `Source` must be picklable, to run on Ray."""

    @abstractmethod
    def detect(self, location: object, settings: PreprocessSettings) -> Source[T] | None:
        """Describe the source, or return None if it has another format.

        `location` is an existing absolute `Path`, a `synthetic:...` string, or the object passed to `preprocess`.
        """

    @abstractmethod
    def stage(self, writer: StageWriter, source: Source[T], memory: int) -> StagedSource:
        """Write the arrays that `schema.py` lists, using at most `memory` bytes."""
