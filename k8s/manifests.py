"""Render a job as Kubernetes objects, and format them as YAML."""

import yaml

from pathgcn.k8s.indexed_job import render_indexed_job
from pathgcn.k8s.job_spec import JobSpec, Manifest
from pathgcn.k8s.kuberay import render_ray_job

_RENDERERS = {"rayjob": render_ray_job, "job": render_indexed_job}


class _NoAliasDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def render_manifests(job: JobSpec) -> list[Manifest]:
    """The job's own object comes first, followed by its dependent objects."""
    return _RENDERERS[job.settings.kind](job)


def format_yaml(manifests: list[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_NoAliasDumper, sort_keys=False, width=1 << 20)
