"""Defines the type of an executor, and the one that reads blocks in this process's threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, groupby, islice
from typing import TypeVar

from ckptd.verify.blocks import Block, BlockResult, Sink, read_block

# Runs `read_block` on each block and yields the results in order.
Executor = Callable[[Iterable[Block]], Iterator[BlockResult]]

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 16
# With this many small tensors in a block, threads would only wait for the GIL, and their spans fill memory.
_MANY_SPANS = 1000


def thread_count() -> int:
    """Return the number of threads. It exceeds the cores, because some threads wait for the disk."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores + (cores + 1) // 2, _MOST_THREADS)


def in_threads(blocks: Iterable[Block], sink: Sink | None = None) -> Iterator[BlockResult]:
    for has_many, some in groupby(blocks, key=lambda block: len(block.spans) >= _MANY_SPANS):
        apply = map if has_many else partial(map_in_threads, threads=thread_count())
        yield from apply(partial(read_block, sink=sink), some)


def map_in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Yield the results in order. Unlike the standard `map` of a pool, this stays only a few items ahead."""
    first = list(islice(items := iter(items), 2))
    if len(first) < 2:  # a thread would only add to the time
        yield from map(work, first)
        return
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[Result]] = deque()
    try:
        for item in chain(first, items):
            running.append(pool.submit(work, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
