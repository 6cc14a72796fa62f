"""Runs hooks on problems. The main thread drives it, so that even a volume that hangs is reported."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ckptd.config.settings import Hook, Watch
from ckptd.daemon.hook_queues import Call, HookQueues
from ckptd.model.findings import State
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.status import Status
from ckptd.model.tasks import TaskId
from ckptd.planner.attempts import HOOK_BACKOFF, Attempts

_BLOCKED = (ProblemCode.DISK_BLOCKED, ProblemCode.SPACE_NOT_RETURNED)
_MOST_RETRIES = 1000


class ProblemHooks:
    """Calls the `problem` and `blocked` hooks once each time that a problem arises."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._queues, self._attempts = HookQueues(lambda _: wake()), Attempts()
        self._retries: dict[TaskId, tuple[float, Call]] = {}
        self._announced: set[tuple[Hook, str, str]] = set()  # with the code and path of an open problem
        self.is_finishing = False  # then a failed call is not waited for

    @property
    def is_busy(self) -> bool:
        return bool(self._queues.open)

    @property
    def problems(self) -> list[Problem]:
        return list(self._queues.problems.values())

    @property
    def next_retry(self) -> float:
        times = (when for when, _ in self._retries.values() if not self.is_finishing)
        return min(times, default=math.inf)

    def update(
        self, status: Status, policies: Mapping[Path, Watch], passing: list[Problem], is_complete: bool
    ) -> None:
        """Call the hooks for what is new in `status`, and for all of `passing`. `policies` go by root."""
        hooks = {hook for policy in policies.values() for hook in policy.hooks}
        if not self.is_finishing:
            self._retry(hooks)
        if not any({"problem", "blocked"} & set(hook.when) for hook in hooks):
            return
        roles, current = {Path(run.path): run.role for run in status.runs}, set()
        for problem in (*status.problems, *passing):
            path, is_passing = Path(problem.path), problem in passing
            run = next((folder for folder in (path, *path.parents) if folder in roles), path)
            if roles.get(run) == "follower" and not is_passing and problem.code != ProblemCode.POLICY_CLASH:
                continue  # its owner reports it
            for call in _calls(problem, run, policies):
                current.add(key := (call.hook, problem.code, problem.path))
                is_its_own = self._queues.problems.get(call.hook) == problem
                if (is_passing or key not in self._announced) and not is_its_own:
                    self._queues.add(call)
        # After a reload there are no problems, until the first pass finds the same ones again.
        self._announced = current if is_complete else current | self._announced

    def collect(self) -> None:
        for call in self._queues.collect():
            if call.error and len(self._retries) < _MOST_RETRIES:
                self._retries[call.id] = self._attempts.record(call.id, time.time(), HOOK_BACKOFF), call
            else:
                self._attempts.forget(call.id)

    def close(self) -> None:
        self._queues.close()

    def _retry(self, hooks: set[Hook]) -> None:
        """Queue the failed calls that are due, and drop those of hooks that a reload has removed."""
        for when, call in list(self._retries.values()):
            if call.hook not in hooks:
                del self._retries[call.id]
                self._queues.problems.pop(call.hook, None)
            elif when <= time.time():
                del self._retries[call.id]
                self._queues.add(call)


def _calls(problem: Problem, run: Path, policies: Mapping[Path, Watch]) -> Iterator[Call]:
    """Yield a call for each hook of the watched path that the problem lies in, or else of every path."""
    path, is_blocked = Path(problem.path), problem.code in _BLOCKED
    own = next(([policies[folder]] for folder in (path, *path.parents) if folder in policies), None)
    concerned = own if own and not is_blocked else policies.values()  # other paths may share the disk
    values = {
        "checkpoint": problem.path if problem.code in set(State) else "",
        "run": str(run),
        "step": "",
        "code": problem.code,
    }
    for hook in dict.fromkeys(hook for policy in concerned for hook in policy.hooks):
        if is_blocked and "blocked" in hook.when:
            event, message = "blocked", problem.message
        elif "problem" in hook.when:
            event, message = "problem", f"{problem.message}. Fix: {problem.fix}"
        else:
            continue
        yield Call(
            hook,
            values | {"event": event, "message": message},
            run,
            f"{problem.code} {problem.path} {message}",
        )
