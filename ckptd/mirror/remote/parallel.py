"""Runs requests side by side, on threads that are given up if the mirror stops answering."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptd.errors import MirrorUnreachable
from ckptd.mirror.remote.traffic import Traffic

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int], None]

STALLED_S = 240.0
# A transfer may be silent for this long, plus the time that the bytes under way need.
SILENT_S = 40.0
_MOST_UNDER_WAY = 96 << 20
_SLOWEST_BYTES_PER_S = 400_000
_LOOK_S = 0.2
# After a failure, the others get this long to withdraw their unfinished uploads.
_GRACE_S = 2.0


class _Stopped(BaseException):
    """Another thread has failed."""


def in_parallel(
    work: Callable[[Item, Progress], Result],
    items: Sequence[Item],
    threads: int,
    progress: Progress = lambda _: None,
    patience: float | None = None,
) -> list[Result]:
    """Return the result for each item, or raise the first error. `progress` is never called twice at once.

    It gives up after `patience` seconds without progress or, by default, once a transfer seems to hang.
    The standard executor would wait at exit for a thread that hangs on a dead mount.
    """
    waiting, lock = deque(enumerate(items)), threading.Lock()
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    began = last_progress = time.monotonic()
    moved = 0

    def advance(count: int) -> None:
        nonlocal last_progress, moved
        with lock:
            if errors:
                raise _Stopped
            progress(count)
            last_progress, moved = time.monotonic(), moved + count

    def serve() -> None:
        try:
            while True:
                with lock:
                    if not waiting:
                        return
                    index, item = waiting.popleft()
                results[index] = work(item, advance)
                advance(0)
        except BaseException as error:
            errors.append(error)

    started = [threading.Thread(target=serve, daemon=True) for _ in range(min(threads, len(items)))]
    for thread in started:
        thread.start()
    try:
        traffic = Traffic()
        for thread in started:
            while thread.is_alive() and not errors:
                thread.join(_LOOK_S)
                with lock:
                    progress(0)
                    limit = patience or allowed_silence(moved, last_progress - began)
                    if not patience and traffic.has_stood_still(last_progress, SILENT_S):
                        limit = SILENT_S
                    if time.monotonic() > last_progress + limit:
                        raise MirrorUnreachable(f"the mirror has not answered for {limit:.0f} s")
    except BaseException as error:
        errors.append(error)
    if errors:
        deadline = time.monotonic() + _GRACE_S
        for thread in started:
            thread.join(max(0.0, deadline - time.monotonic()))
        raise errors[0]
    return [results[index] for index in range(len(items))]


def allowed_silence(moved: int, seconds: float) -> float:
    """Return how long to wait for a transfer that has taken `moved` bytes in `seconds`.

    An upload counts its bytes as it hands them over. So the last of them may still be under way, at the
    speed that the earlier ones have shown, or a quarter of it.
    """
    under_way = min(moved, _MOST_UNDER_WAY)
    speed = max(_SLOWEST_BYTES_PER_S, (moved - under_way) / max(seconds, 1.0) / 4)
    return min(SILENT_S + under_way / speed, STALLED_S)


def with_timeout(request: Callable[[], Result], seconds: float) -> Result:
    """Make one request. Raises MirrorUnreachable if it takes longer."""
    return in_parallel(lambda *_: request(), [None], 1, patience=seconds)[0]
