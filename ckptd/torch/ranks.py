"""Runs a function on the ranks of a job, so that either all of them go on or all of them raise."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ckptd.errors import CkptdError

Result = TypeVar("Result")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def on_every_rank(step: Callable[[], Result]) -> list[Result]:
    """Call `step` on every rank, and return the results by rank. If it raises on one, raise on all.

    A rank that raised alone would leave the others waiting at their next collective.
    """
    if not is_distributed():
        return [step()]
    own: tuple[Result | None, CkptdError | None]
    cause = None
    try:
        own = step(), None
    except Exception as error:
        cause = error
        own = None, error if isinstance(error, CkptdError) else CkptdError(f"rank {rank()}: {error!r}")
    gathered: list[Any] = [None] * world_size()
    dist.all_gather_object(gathered, own)
    if failure := cause or next((error for _, error in gathered if error), None):
        raise failure
    return [result for result, _ in gathered]


def on_rank_zero(step: Callable[[], Result]) -> Result:
    """Call `step` on rank 0, and return its result on every rank. Every rank must call this."""
    results: list[Any] = on_every_rank(lambda: step() if rank() == 0 else None)
    first: Result = results[0]
    return first
