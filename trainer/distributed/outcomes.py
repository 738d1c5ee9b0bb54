"""Run a function that may refuse its input on every rank."""

from collections.abc import Callable

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.trainer.distributed.world import World


def run_and_gather[T](world: World, function: Callable[[], T]) -> list[T]:
    """Every rank returns the results of all ranks, or raises the first rank's error."""
    outcome: T | PathGCNError
    try:
        outcome = function()
    except PathGCNError as error:
        outcome = error
    results = []
    for rank_outcome in world.all_gather(outcome):
        if isinstance(rank_outcome, PathGCNError):
            raise rank_outcome
        results.append(rank_outcome)
    return results
