"""Typed, validated settings. The command line builds its flags from these fields, so this imports nothing heavy."""

import dataclasses
import difflib
import math
import os
import re
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pathgcn.pipeline.common.errors import PathGCNError


def define_option(
    default: Any, help: str, choices: tuple[str, ...] = (), low: float = 0, high: float = math.inf, path: bool = False
) -> Any:
    """A settings field. Numbers must lie in [low, high]; a default of None is resolved from the data."""
    metadata = {"help": help, "choices": choices, "low": low, "high": high, "path": path}
    return dataclasses.field(default=default, metadata=metadata)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_value_type(field: dataclasses.Field) -> type:
    return (typing.get_args(field.type) or (field.type,))[0]  # type: ignore[return-value]


def _build_constraint(field: dataclasses.Field) -> tuple[Any, str]:
    """The msgspec type of the field's valid values, and their description for an error message."""
    import msgspec

    value_type = get_value_type(field)
    choices, low, high = field.metadata["choices"], field.metadata["low"], field.metadata["high"]
    if choices:
        return Literal[choices], f"one of {', '.join(choices)}"
    if value_type not in (int, float):
        return value_type, f"of type {value_type.__name__}"
    if high != math.inf:
        return Annotated[value_type, msgspec.Meta(ge=low, le=high)], f"{low} to {high}"
    finite_limit = sys.float_info.max if value_type is float else None
    return Annotated[value_type, msgspec.Meta(ge=low, le=finite_limit)], f"at least {low}"


@dataclasses.dataclass(frozen=True)
class Options:
    """Validates every field's type, range and choices on construction."""

    # In `--help`: the heading that starts at each of these fields.
    HEADINGS: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        import msgspec  # `--help` reads only the fields.

        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            value_type = get_value_type(field)
            for target, requirement in ((value_type, f"of type {value_type.__name__}"), _build_constraint(field)):
                try:
                    value = msgspec.convert(value, target)
                except msgspec.ValidationError:
                    name = self.format_option_name(field.name)
                    raise PathGCNError(f"{name} must be {requirement}, not {value!r}.") from None
            object.__setattr__(self, field.name, value)

    @staticmethod
    def format_option_name(name: str) -> str:
        """A field's name as the user writes it."""
        return format_flag(name)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], origin: str = "") -> Self:
        """Build from a mapping in which None means the default. `origin` names a file in errors."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in names:
                matches = difflib.get_close_matches(name, names, 1)
                hint = f"Did you mean {matches[0]!r}?" if matches else f"The settings are: {', '.join(names)}."
                prefix = f"{origin}: " if origin else ""
                raise PathGCNError(f"{prefix}{name!r} is not a setting. {hint}")
        return cls(**{name: value for name, value in values.items() if value is not None})

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def describe_changes(new: Mapping[str, Any], old: Mapping[str, Any], resolved: Mapping[str, Any]) -> dict[str, str]:
    """Describe each setting that matches neither its `old` value nor the value that this `resolved` to."""

    def format_value(value: Any) -> str:
        return "the default" if value is None else str(value)

    changes = {}
    for name, value in new.items():
        previous = resolved.get(name, old.get(name))
        if value not in (old.get(name), previous):
            changes[name] = f"{format_flag(name)} was {format_value(previous)} and is now {format_value(value)}"
    return changes


@dataclasses.dataclass(frozen=True)
class Resources(Options):
    """Where a job runs. Once a job has started, none of these changes its result."""

    HEADINGS: ClassVar = {"workers": "Where it runs"}

    workers: int | None = define_option(
        None,
        "Ranks (default: one, or one per GPU); or preprocessing threads, or runs at a time (default: one per "
        "GPU, or all cores).",
        low=1,
        high=4096,
    )
    ray: str | None = define_option(
        None, "Run on Ray: 'local' starts a private instance; otherwise a cluster's address, or 'auto'."
    )
    memory: str | None = define_option(
        None, "Memory for the job on each host, such as 3GiB. Default: what the container or host allows."
    )
    scratch: str | None = define_option(
        None,
        "Temporary files; shared by the hosts for preprocess --ray. Default: in the store or ~/.cache/pathgcn.",
        path=True,
    )

    def __post_init__(self) -> None:
        if type(self.memory) is int:
            object.__setattr__(self, "memory", str(self.memory))
        super().__post_init__()
        if self.memory:
            parse_size(self.memory)

    @property
    def scratch_directory(self) -> Path:
        """Not /tmp, which may be held in memory and lets other users create a directory under a predictable name."""
        return Path(self.scratch or "~/.cache/pathgcn/scratch").expanduser().absolute()

    @property
    def memory_bytes(self) -> int:
        if self.memory:
            return parse_size(self.memory)
        import psutil

        files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
        limits = [file.read_text().strip() for file in files if file.exists()]
        return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def count_usable_cores() -> int:
    """Cores that this process may use, under its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise PathGCNError(f"--memory {text!r} is not a size. Write it like 512MiB, 3GiB or 16GB.")
    number, prefix, is_binary = match.groups()
    exponent = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** exponent)


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f}GiB" if size >= 2**30 else f"{size / 2**20:.0f}MiB"
