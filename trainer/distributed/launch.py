"""Choose where a job's ranks run: under torchrun, on Ray, in child processes or in this process."""

import logging
import os
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.trainer.distributed.rank import Command, RankRequest, run_rank
from pathgcn.trainer.distributed.supervisor import run_local_ranks
from pathgcn.trainer.jobs import Job
from pathgcn.trainer.runtime import set_allocator_variables


def launch_job(job: Job, command: Command) -> dict[str, Any]:
    """Call `command` on every rank, and return its result."""
    set_allocator_variables()
    compute = job.compute
    request = RankRequest(job, command, logging.getLogger("pathgcn").getEffectiveLevel())
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if compute.ray or compute.workers not in (None, int(os.environ["WORLD_SIZE"])):
            raise PathGCNError("Under torchrun the ranks exist already. Omit --workers and --ray.")
        return run_rank(request)
    if compute.ray:
        from pathgcn.trainer.distributed.ray_train import run_ray_ranks

        return run_ray_ranks(request)
    rank_count = compute.workers
    if rank_count is None:
        from pathgcn.trainer.distributed.world import count_gpus

        rank_count = count_gpus(compute.device)
    return run_local_ranks(request, rank_count) if rank_count > 1 else run_rank(request)
