"""Print a command's result as text or JSON."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import click


def _format_value(name: str, value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, float):
        return f"{value:.6g}" if name == "threshold" else f"{value:.4f}"
    text = ", ".join(value) if isinstance(value, list) else str(value)
    return text if text.isprintable() else repr(text)  # A class name may hold a terminal's control characters.


def _echo_text(text: str) -> None:
    click.echo(text.encode(sys.stdout.encoding, "backslashreplace"))


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    """The text form omits nested dictionaries, except a store's schema, which comes first."""
    if as_json:
        click.echo(json.dumps(result))
        return
    if schema := result.get("schema"):
        import msgspec

        from pathgcn.pipeline.store.source_schema import SourceSchema, format_schema

        table = format_schema(msgspec.convert(schema, SourceSchema))
        _echo_text(f"{table}\n")
    fields = {name: value for name, value in result.items() if name != "schema" and not isinstance(value, dict)}
    name_width = max(map(len, fields), default=0)
    for name, value in fields.items():
        _echo_text(f"{name.replace('_', ' '):{name_width}}  {_format_value(name, value)}")
