"""`pathgcn submit`: the same commands on a cluster."""

import dataclasses
import shlex
from typing import Any

import click

from pathgcn.cli.commands import COMMANDS
from pathgcn.cli.errors import get_signal_exit_code
from pathgcn.cli.flags import SectionedCommand, add_flags, json_flag
from pathgcn.cli.output import print_result
from pathgcn.k8s.command import Command
from pathgcn.k8s.job_client import JobClient
from pathgcn.k8s.settings import KubernetesTarget, PodSettings
from pathgcn.pipeline.common.errors import Interrupted
from pathgcn.trainer.config import TrainSettings, pop_options

_command_argument = click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
_address_flag = click.option(
    "--address", metavar="URL", help="Ray's Jobs server. Without it, the job is on Kubernetes."
)


def _parse_command(argv: tuple[str, ...]) -> Command:
    """Parse `argv` as the cluster will, so that an invalid command fails before it is submitted."""
    if argv[0] == "pathgcn" and len(argv) > 1:
        argv = argv[1:]
    name = argv[0]
    if name not in COMMANDS:
        raise click.UsageError(f"{name!r} is not a command that can be submitted. Try one of: {', '.join(COMMANDS)}.")
    options = COMMANDS[name].make_context(f"pathgcn {name}", list(argv[1:])).params
    if name in ("train", "tune"):
        pop_options(TrainSettings, dict(options))  # Validates the values' ranges.
    from pathgcn.pipeline.common.storage import Directory

    for value in options.values():
        if isinstance(value, str) and "://" in value:
            Directory(value)  # Rejects credentials, which would be stored in the job's description.
    return Command(argv, options)


def _create_job_client(address: str | None, target_options: dict[str, Any]) -> JobClient:
    if address:
        from pathgcn.k8s.ray_client import RayClient

        return RayClient(address)
    from pathgcn.k8s.kubernetes_client import KubernetesClient

    return KubernetesClient(KubernetesTarget.from_mapping(target_options))


def _find_json_result(job_output: str) -> str:
    """The last line that holds a JSON object. Ray merges a job's stdout and stderr."""
    return next((line for line in reversed(job_output.splitlines()) if line.startswith('{"')), "{}")


@click.group()
def submit() -> None:
    """Run a command on a Ray or Kubernetes cluster."""


submit.command_class = SectionedCommand


@submit.command("ray")
@click.option("--address", required=True, metavar="URL", help="Ray's Jobs server, such as http://HEAD:8265.")
@click.option("--name", help="The job's name. Default: a generated one.")
@click.option("--detach", is_flag=True, help="Print the job's name and return immediately.")
@click.option("--install", is_flag=True, help="Have Ray install pathgcn's dependencies for this job.")
@_command_argument
def submit_to_ray(address: str, name: str | None, detach: bool, install: bool, argv: tuple[str, ...]) -> None:
    """Run COMMAND as a Ray job, follow its output and exit with its status."""
    from pathgcn.k8s.ray_client import RayClient

    command = _parse_command(argv)
    client = RayClient(address)
    name = client.submit_job(command, name, install)
    click.echo(f"Submitted {name}.", err=True)
    if detach:
        click.echo(name)
        return
    as_json = command.options.get("as_json", False)
    log_chunks = []
    try:
        for chunk in client.stream_logs(name, follow=True):
            log_chunks.append(chunk)
            click.echo(chunk, nl=False, err=as_json)
    except Interrupted as interruption:
        stop_command = shlex.join(["pathgcn", "submit", "stop", name, "--address", address])
        click.echo(f"{name} is still running. To stop it: {stop_command}", err=True)
        raise SystemExit(get_signal_exit_code(interruption.signal_number)) from None
    job = client.get_status(name)
    if job.status != "succeeded":
        click.echo(f"{name} {job.status}: {job.message}", err=True)
        exit_code = job.exit_code or 1  # Negative if a signal terminated the driver.
        raise SystemExit(exit_code if exit_code > 0 else get_signal_exit_code(-exit_code))
    if as_json:
        click.echo(_find_json_result("".join(log_chunks)))


@submit.command("k8s")
@click.option("--image", required=True, help="An image with pathgcn installed; see k8s/Dockerfile.")
@click.option("--dry-run", is_flag=True, help="Print the YAML and contact no cluster.")
@add_flags(PodSettings, KubernetesTarget)
@click.option(
    "--node-selector", multiple=True, metavar="KEY=VALUE", help="Run only on nodes with this label. May be repeated."
)
@click.option(
    "--toleration", multiple=True, metavar="KEY[=VALUE][:EFFECT]", help="Tolerate this taint. May be repeated."
)
@_command_argument
def submit_to_kubernetes(
    image: str,
    dry_run: bool,
    node_selector: tuple[str, ...],
    toleration: tuple[str, ...],
    argv: tuple[str, ...],
    **options: Any,
) -> None:
    """Run COMMAND as a Kubernetes job, and print the job's name."""
    from pathgcn.k8s.job_spec import create_job_spec
    from pathgcn.k8s.manifests import format_yaml, render_manifests

    target = KubernetesTarget.from_mapping(pop_options(KubernetesTarget, options))
    command = _parse_command(argv)
    settings = PodSettings.from_mapping(options)
    manifests = render_manifests(create_job_spec(command, image, settings, target.namespace, node_selector, toleration))
    if dry_run:
        click.echo(format_yaml(manifests), nl=False)
        return
    from pathgcn.k8s.kubernetes_client import KubernetesClient

    click.echo(KubernetesClient(target).submit_job(manifests))


@submit.command("status")
@click.argument("name")
@_address_flag
@add_flags(KubernetesTarget)
@json_flag
def print_status(name: str, address: str | None, as_json: bool, **target_options: Any) -> None:
    """Print whether the job NAME is pending, running, succeeded, failed or stopped."""
    job = _create_job_client(address, target_options).get_status(name)
    print_result(dataclasses.asdict(job), as_json)


@submit.command("logs")
@click.argument("name")
@click.option("--follow", is_flag=True, help="Keep printing until the job ends.")
@_address_flag
@add_flags(KubernetesTarget)
def print_logs(name: str, follow: bool, address: str | None, **target_options: Any) -> None:
    """Print the output of the job NAME."""
    for chunk in _create_job_client(address, target_options).stream_logs(name, follow):
        click.echo(chunk, nl=False)


@submit.command("stop")
@click.argument("name")
@_address_flag
@add_flags(KubernetesTarget)
def stop_job(name: str, address: str | None, **target_options: Any) -> None:
    """Stop the job NAME. Submitting its command again resumes the work."""
    _create_job_client(address, target_options).stop_job(name)
    click.echo(f"Asked {name} to stop.", err=True)
