"""The one record of what has been tried, and of when it may be tried again."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptd.model.problems import Problem
from ckptd.model.tasks import TaskId


class Backoff(NamedTuple):
    """The pause after a first attempt, which doubles with each further one up to `longest`."""

    first: float
    longest: float


READ_BACKOFF = Backoff(5.0, 60.0)
COPY_BACKOFF = Backoff(60.0, 600.0)
DELETE_BACKOFF = Backoff(0.2, 60.0)
HOOK_BACKOFF = Backoff(2.0, 3600.0)
MIRROR_BACKOFF = Backoff(2.0, 60.0)


def mirror_id(run: Path) -> TaskId:
    """Return the id of the attempts to reach a run's mirror, for which all tasks on it wait."""
    return TaskId("mirror", run, "", 0)


def lock_id(run: Path) -> TaskId:
    """Return the id of the attempts to take a run's move lock, without which nothing in it can go."""
    return TaskId("lock", run, "", 0)


class Attempt(Struct, frozen=True):
    """The latest of `count` attempts at one piece of work."""

    count: int
    ended_at: float
    next_at: float
    succeeded: bool = False
    problem: Problem | None = None


class Attempts:
    """The latest attempt at each piece of work. Even success gets a pause, to rule out busy loops."""

    def __init__(self) -> None:
        self._latest: dict[TaskId, Attempt] = {}

    def record(
        self,
        task: TaskId,
        now: float,
        backoff: Backoff,
        succeeded: bool = False,
        problem: Problem | None = None,
    ) -> float:
        """Record an attempt, and return when the next is due."""
        earlier = self.count(task)
        pause = min(backoff.first * 2 ** min(earlier, 30), backoff.longest)
        self._latest[task] = Attempt(earlier + 1, now, now + pause, succeeded, problem)
        return now + pause

    def forget(self, task: TaskId) -> None:
        self._latest.pop(task, None)

    def forget_unless(self, is_wanted: Callable[[TaskId], bool]) -> None:
        self._latest = {task: attempt for task, attempt in self._latest.items() if is_wanted(task)}

    def count(self, task: TaskId) -> int:
        return self._latest[task].count if task in self._latest else 0

    def is_due(self, task: TaskId, now: float) -> bool:
        return task not in self._latest or self._latest[task].next_at <= now

    def is_blocked(self, task: TaskId, now: float) -> bool:
        """Whether it has failed with a problem, and is not due again yet."""
        return self.has_failed(task) and not self.is_due(task, now)

    def has_succeeded(self, task: TaskId, since: float = 0.0) -> bool:
        attempt = self._latest.get(task)
        return attempt is not None and attempt.succeeded and attempt.ended_at >= since

    def has_failed(self, task: TaskId) -> bool:
        return task in self._latest and self._latest[task].problem is not None

    @property
    def problems(self) -> list[Problem]:
        return [attempt.problem for attempt in self._latest.values() if attempt.problem]
