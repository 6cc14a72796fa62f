"""Defines the type of an executor, and the one that reads blocks in this process's threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ckptd.verify.blocks import Block, BlockResult, read_block

# Runs `read_block` on each block and yields the results in order.
Executor = Callable[[Iterable[Block]], Iterator[BlockResult]]

_MOST_THREADS = 16


def thread_count() -> int:
    """Return the number of threads. It exceeds the cores, because some threads wait for the disk."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores + (cores + 1) // 2, _MOST_THREADS)


def in_threads(blocks: Iterable[Block]) -> Iterator[BlockResult]:
    """Read the blocks in a pool of threads, and yield their results in order."""
    threads = thread_count()
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[BlockResult]] = deque()
    try:
        for block in blocks:
            running.append(pool.submit(read_block, block))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
