"""The commands that run on this host. Each parses, calls the library and prints; heavy imports happen inside it."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from pathgcn.cli.flags import SectionedCommand, add_flags, json_flag
from pathgcn.cli.output import print_result
from pathgcn.pipeline.common.errors import CorruptDataError
from pathgcn.pipeline.common.options import Resources
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.trainer.config import OVERLAP_MODES, TABLES, Compute, StudyCompute, TrainCompute, TrainSettings
from pathgcn.trainer.runtime import raise_gc_threshold

_MAX_LISTED_ERRORS = 20

_allow_unseen_flag = click.option(
    "--allow-unseen", metavar="COLUMNS", help="Accept these columns although training never saw most of their values."
)


def _run_trainer_command(function: Callable[..., dict[str, Any]], options: dict[str, Any], as_json: bool) -> None:
    raise_gc_threshold()
    with contextlib.redirect_stdout(sys.stderr):  # Ray echoes its workers' output to stdout.
        result = function(**options)
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, every rank runs the command.
        print_result(result, as_json)


@click.command(cls=SectionedCommand)
@click.argument("source")
@click.option("--out", required=True, metavar="STORE", help="The store's directory or URL.")
@click.option("--overwrite", is_flag=True, help="Replace a store made from other inputs, keeping unchanged parts.")
@add_flags(PreprocessSettings, Resources)
@json_flag
def preprocess(as_json: bool, **options: Any) -> None:
    """Turn SOURCE into a sharded store of walks. Run it again to resume or repair.

    SOURCE is an edge table, a directory of them, a data set's directory, an .npz file, a data set's name to download,
    or synthetic:nodes=N,degree=D,features=F,classes=C. SOURCE, --nodes and --features may be URLs.
    """
    from pathgcn.pipeline import preprocess

    with contextlib.redirect_stdout(sys.stderr):
        result = preprocess(**options)
    print_result(result, as_json)


@click.command(cls=SectionedCommand)
@click.argument("store")
@click.option("--out", required=True, metavar="RUN", help="The run's directory or URL.")
@click.option("--config", metavar="FILE", help="A TOML file of settings. Flags override it.")
@click.option("--init-from", metavar="RUN", help="Start from this run's best weights, encoding and settings.")
@click.option(
    "--overlap",
    type=click.Choice(OVERLAP_MODES),
    default="auto",
    help="The rows that the run of --init-from trained on: inferred (default), those with their ids, or none.",
)
@click.option("--cross-validate", is_flag=True, help="Train on each of the store's folds: --split 'fold-*'.")
@add_flags(TrainSettings, TrainCompute)
@json_flag
def train(as_json: bool, cross_validate: bool, **options: Any) -> None:
    """Train on STORE and score the best model. Run it again to resume."""
    from pathgcn.trainer import train

    if cross_validate:
        if options["split"]:
            raise click.UsageError("Give --cross-validate or --split, not both.")
        options["split"] = "fold-*"
    _run_trainer_command(train, options, as_json)


@click.command(cls=SectionedCommand)
@click.argument("run", metavar="RUN|FILE")
@click.option("--store", help="Another store to score the model on.")
@click.option("--split", help="Another split; 'all' tests every labelled row.")
@click.option(
    "--inference",
    type=click.Choice(["deterministic", "stochastic"]),
    default="deterministic",
    help="The exact operator (default), or the mean score over samples of paths.",
)
@click.option("--walks", type=int, help="Paths from each node in stochastic inference. Default: as in training.")
@click.option(
    "--overlap",
    type=click.Choice(OVERLAP_MODES),
    default="auto",
    help="The rows of --store that the run trained on: inferred (default), those with a training row's id, or none.",
)
@_allow_unseen_flag
@click.option("--allow-unseen-classes", is_flag=True, help="Accept class names that differ from those in training.")
@add_flags(Compute)
@json_flag
def evaluate(as_json: bool, **options: Any) -> None:
    """Score RUN's best model on the whole graph, without the rows that it trained on."""
    from pathgcn.trainer import evaluate

    _run_trainer_command(evaluate, options, as_json)


@click.command(cls=SectionedCommand)
@click.argument("run", metavar="RUN|FILE")
@click.option("--out", required=True, metavar="FILE", help="A .parquet or .csv file.")
@click.option("--store", help="Another store to predict on, labelled or not.")
@click.option("--source", metavar="EDGES", help="New edges to predict on, read as the training source was.")
@click.option("--nodes", metavar="TABLE", help="With --source, the node table.")
@click.option("--features", metavar="FILE", help="With --source, the feature file, if training had one.")
@click.option(
    "--feature-rows",
    type=click.Choice(["id", "table"]),
    help="Whether row i of --features is the node with id i or the table's row i.",
)
@click.option("--ids", metavar="FILE", help="A table of the nodes or graphs to predict. Default: all of them.")
@click.option("--embeddings", is_flag=True, help="Add the last layer's output.")
@click.option(
    "--file-rows",
    type=click.IntRange(1),
    default=1_000_000,
    show_default=True,
    help="With more rows, --out is a directory of files.",
)
@_allow_unseen_flag
@add_flags(Compute)
@json_flag
def predict(as_json: bool, **options: Any) -> None:
    """Write the predictions of a run or an exported model, one row for each node or graph."""
    from pathgcn.trainer import predict

    _run_trainer_command(predict, options, as_json)


@click.command()
@click.argument("run")
@click.option("--out", required=True, metavar="FILE", help="The file or URL to write, such as model.pathgcn.")
@click.option("--store", help="Where the run's store is now. Only unfinished runs and earlier releases' need it.")
@json_flag
def export(as_json: bool, **options: Any) -> None:
    """Write RUN's best model to one file, with its encoding, for `predict` and Python's Predictor."""
    from pathgcn.trainer import export

    _run_trainer_command(export, options, as_json)


@click.command(cls=SectionedCommand)
@click.argument("store")
@click.option("--out", required=True, metavar="DIRECTORY", help="The directory for the results and best.toml.")
@click.option("--trials", default=32, show_default=True, help="Settings to try. Raise it later to continue.")
@click.option("--repeats", default=2, show_default=True, help="Seeds for each, over the splits that --split matches.")
@click.option("--config", metavar="FILE", help="A TOML file of settings to start from.")
@add_flags(TrainSettings, StudyCompute)
@json_flag
def tune(as_json: bool, **options: Any) -> None:
    """Search STORE's validation rows for settings, for `train --config`. Settings given as flags stay fixed."""
    from pathgcn.trainer import tune

    _run_trainer_command(tune, options, as_json)


@click.command(cls=SectionedCommand)
@click.argument("table", type=click.Choice(TABLES), metavar="TABLE")
@click.option("--data", required=True, metavar="DIRECTORY", help="Contains a directory named after each data set.")
@click.option("--out", required=True, metavar="DIRECTORY", help="For stores, results and tables. Tables can share it.")
@click.option("--only", multiple=True, metavar="PATTERN", help="Run only matching cells, such as 'Cora/pathGCN/*'.")
@click.option("--runs", type=int, help="The most seeds or splits to run for each cell; 0 only writes the table.")
@click.option("--epochs", type=int, help="Override every cell's epochs, for a quick run.")
@click.option("--channels", type=int, help="Override every cell's width.")
@add_flags(StudyCompute)
@json_flag
def reproduce(as_json: bool, **options: Any) -> None:
    """Fill a table of results: semi, inference, full, ppi, graphs, ablation or tuned. Run it again to resume."""
    from pathgcn.trainer import reproduce

    _run_trainer_command(reproduce, options, as_json)


@click.command()
@click.argument("location", metavar="STORE|RUN|FILE")
@click.option("--verify", is_flag=True, help="Verify the checksum of every file.")
@json_flag
def info(location: str, verify: bool, as_json: bool) -> None:
    """Describe a store, a run or an exported model."""
    from pathgcn.trainer.commands.info import describe_location

    summary, errors, repair_command = describe_location(location, verify)
    if errors:
        lines = errors[:_MAX_LISTED_ERRORS]
        if len(errors) > _MAX_LISTED_ERRORS:
            lines.append(f"... and {len(errors) - _MAX_LISTED_ERRORS} more.")
        lines.append(f"Run the same `pathgcn {repair_command}` command again to repair it.")
        raise CorruptDataError("\n".join(lines))
    if verify:
        summary["verified"] = True
    print_result(summary, as_json)


@click.command()
@click.argument("run")
@click.option("--out", required=True, metavar="FILE", help="The HTML file to write.")
def report(run: str, out: str) -> None:
    """Write one self-contained page about RUN: curves, classes, kernels and time."""
    from pathgcn.trainer.commands.report import write_report

    write_report(run, out)
    click.echo(f"Wrote {out}.", err=True)


COMMANDS = {
    str(command.name): command
    for command in (preprocess, train, evaluate, predict, export, tune, reproduce, info, report)
}
