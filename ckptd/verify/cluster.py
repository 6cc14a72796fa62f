"""Reads blocks on a Ray cluster whose nodes share the storage.

Whatever fails on the cluster is read again on this host, so a lost node never counts as damage.
"""

import functools
import itertools
import logging
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ckptd.verify.blocks import Block, BlockResult
from ckptd.verify.executor import Executor, in_threads

# 256 MiB: long enough to hide Ray's cost for each task, short enough to be cheap to repeat.
_BLOCKS_IN_A_TASK = 16
_TASKS_FOR_EACH_CPU = 2
_CONNECT_S = 3.0
# A cluster that is full of training may never schedule a task.
_TASK_TIMEOUT_S = 120.0

log = logging.getLogger("ckptd")


def read_batch(blocks: list[Block], stamps: dict[str, tuple[int, int]]) -> list[BlockResult]:
    """Read blocks on a node. Raises FileNotFoundError if it sees other files, or a stale view of these."""
    if any(_stamp(path) != stamp for path, stamp in stamps.items()):
        raise FileNotFoundError(f"{socket.gethostname()} does not see the same files")
    return list(in_threads(blocks))


def executor_for(address: str | None) -> Executor:
    """Return an executor for the cluster at `address` or, without one, for this host's threads."""
    if not address:
        return in_threads

    def execute(blocks: Iterable[Block]) -> Iterator[BlockResult]:
        remaining = iter(blocks)
        head = list(itertools.islice(remaining, _BLOCKS_IN_A_TASK))
        everything = itertools.chain(head, remaining)
        ray = _connect(address) if len(head) == _BLOCKS_IN_A_TASK else None
        return _read_on_cluster(ray, everything) if ray else in_threads(everything)

    return execute


def _stamp(path: str) -> tuple[int, int]:
    info = os.stat(path)
    return info.st_size, info.st_mtime_ns


def _connect(address: str) -> Any:
    """Return the `ray` module once it is connected, or log a warning and return None."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray

        if not ray.is_initialized():
            host, _, port = address.removeprefix("ray://").rpartition(":")
            if port.isdigit():  # Ray itself would keep trying for minutes
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
            elif address != "auto":
                raise ValueError("write HOST:PORT, ray://HOST:PORT or auto")
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ImportError:
        log.warning("reading on this host, because the package ray is not installed beside ckptd")
    except Exception as error:
        log.warning(f"reading on this host, because the Ray cluster at {address} cannot be reached: {error}")
    else:
        return ray
    return None


def _read_on_cluster(ray: Any, blocks: Iterator[Block]) -> Iterator[BlockResult]:
    """Yield the blocks' results in order. If Ray fails, read the remaining blocks on this host."""
    sent: deque[tuple[list[Block], Any]] = deque()
    unsent: list[Block] = []
    try:
        task = ray.remote(num_cpus=1, max_retries=3, scheduling_strategy="SPREAD")(read_batch)
        window = max(2, int(_TASKS_FOR_EACH_CPU * ray.cluster_resources().get("CPU", 1)))
        stamp = functools.cache(_stamp)
        while (unsent := list(itertools.islice(blocks, _BLOCKS_IN_A_TASK))) or sent:
            if unsent:
                sent.append(
                    (unsent, task.remote(unsent, {block.path: stamp(block.path) for block in unsent}))
                )
            is_last, unsent = not unsent, []
            if is_last or len(sent) >= window:
                results = ray.get(sent[0][1], timeout=_TASK_TIMEOUT_S)
                sent.popleft()
                yield from results
    except Exception as error:
        log.warning(
            f"reading the rest on this host, because Ray failed: {str(error).strip().splitlines()[-1:]}"
        )
    finally:
        for _, reference in sent:
            with suppress(Exception):
                ray.cancel(reference)
    yield from in_threads(itertools.chain(*(batch for batch, _ in sent), unsent, blocks))
