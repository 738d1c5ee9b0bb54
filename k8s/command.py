"""The pathgcn command that is to run on a cluster."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

OUTPUT_OPTIONS = ("store", "run", "location", "out", "scratch", "init_from")  # Written by pathgcn's commands.
INPUT_OPTIONS = ("source", "nodes", "features", "config", "data")

_MULTI_RANK_COMMANDS = ("train", "evaluate", "predict")
_STUDY_COMMANDS = ("tune", "reproduce")
_DISTRIBUTED_COMMANDS = ("preprocess", *_MULTI_RANK_COMMANDS, *_STUDY_COMMANDS)
_NON_PATH_PREFIX = re.compile(r"\w+://|synthetic:")


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]  # As typed, without the leading `pathgcn`.
    options: Mapping[str, Any] = field(default_factory=dict)  # As parsed by click.

    @property
    def name(self) -> str:
        return self.argv[0]

    @property
    def uses_ranks(self) -> bool:
        return self.name in _MULTI_RANK_COMMANDS

    @property
    def runs_trials(self) -> bool:
        return self.name in _STUDY_COMMANDS

    @property
    def uses_device(self) -> bool:
        return self.uses_ranks or self.runs_trials

    def with_defaults(self, **defaults: str | int) -> Self:
        """Add the flags that the user omitted. A command that is not distributed is returned unchanged."""
        if self.name not in _DISTRIBUTED_COMMANDS:
            return self
        added = {name: value for name, value in defaults.items() if self.options.get(name) is None}
        flags = [f"--{name}={value}" for name, value in added.items()]
        # The flags go first, because `argv` may contain `--`.
        return type(self)((self.name, *flags, *self.argv[1:]), {**self.options, **added})

    def get_local_paths(self, option_names: Sequence[str]) -> dict[str, str]:
        """The values of these options, except URLs and synthetic sources."""
        values = {name: self.options.get(name) for name in option_names}
        return {name: value for name, value in values.items() if value and not _NON_PATH_PREFIX.match(value)}

    def generate_job_name(self) -> str:
        return f"pathgcn-{self.name}-{secrets.token_hex(3)}"
