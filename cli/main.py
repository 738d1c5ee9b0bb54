"""The entry point of the `pathgcn` command."""

from typing import Any

import click

from pathgcn.cli.commands import COMMANDS
from pathgcn.cli.errors import translate_errors
from pathgcn.cli.submit import submit
from pathgcn.trainer.distributed.signals import handle_stop_signals
from pathgcn.trainer.runtime import log_to_stderr


class _RootGroup(click.Group):
    """Sets up logging, signal handling and error reporting for every command."""

    def invoke(self, context: click.Context) -> Any:
        log_to_stderr()
        with translate_errors(), handle_stop_signals():
            return super().invoke(context)


@click.group(
    cls=_RootGroup,
    commands=[*COMMANDS.values(), submit],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="pathgcn")
def main() -> None:
    """Train pathGCN: `preprocess` a graph into a store, `train` on it, then `evaluate` or `predict`."""
