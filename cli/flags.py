"""Command-line flags generated from settings classes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from pathgcn.pipeline.common.options import Options, format_flag, get_value_type
from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.recipes import list_default_values

type Callback = Callable[..., Any]
type Decorator = Callable[[Callback], Callback]

_MAX_LISTED_CHOICES = 5
_FIRST_HEADING = "Options"

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


class _SectionedOption(click.Option):
    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class SectionedCommand(click.Command):
    """Lists the flags from `add_flags` under their headings, after the command's own."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {_FIRST_HEADING: []}
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(context)):
                heading = parameter.heading if isinstance(parameter, _SectionedOption) else _FIRST_HEADING
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def _describe_default(settings_class: type[Options], field: dataclasses.Field) -> str:
    """Empty if there is none, or if the field's help text describes it."""
    if "default:" in field.metadata["help"].lower() or field.default is False:
        return ""
    values = list_default_values(field.name) if settings_class is TrainSettings else [field.default]
    if not values or values[0] is None:
        return ""
    text = ("on" if values[0] else "off") if isinstance(values[0], bool) else str(values[0])
    return f" Default: {text}." if len(values) == 1 else f" Default: from the data, usually {text}."


def _create_flag(settings_class: type[Options], field: dataclasses.Field, heading: str) -> Decorator:
    flag, value_type, choices = format_flag(field.name), get_value_type(field), field.metadata["choices"]
    help_text = field.metadata["help"] + _describe_default(settings_class, field)
    create_option = functools.partial(click.option, cls=_SectionedOption, heading=heading, help=help_text)
    if value_type is bool:
        if field.default is None:
            flag = f"{flag}/--no-{flag.removeprefix('--')}"
        return create_option(flag, is_flag=True, default=None)
    metavar = None
    if field.metadata["path"]:
        metavar = "PATH"
    elif len(choices) > _MAX_LISTED_CHOICES:
        metavar = "NAME"
    parameter_type = click.Choice(choices, case_sensitive=False) if choices else value_type
    return create_option(flag, type=parameter_type, metavar=metavar)


def add_flags(*settings_classes: type[Options]) -> Decorator:
    """Add a flag for each field. An omitted flag is passed as None, so that the library supplies its default."""
    flags = []
    for settings_class in settings_classes:
        heading = _FIRST_HEADING
        for field in dataclasses.fields(settings_class):
            heading = settings_class.HEADINGS.get(field.name, heading)
            flags.append(_create_flag(settings_class, field, heading))

    def decorate(callback: Callback) -> Callback:
        for flag in reversed(flags):  # Decorators apply from the last to the first.
            callback = flag(callback)
        return callback

    return decorate
