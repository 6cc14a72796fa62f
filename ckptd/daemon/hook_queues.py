"""Queues the calls of hooks, so that each hook handles its events one at a time and holds up no other."""

import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from ckptd.config.settings import Hook
from ckptd.daemon.hook_runner import HookRunner
from ckptd.events import log_event
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.tasks import TaskId
from ckptd.store.holds import Hold


class Call(Struct, eq=False):
    """One run of one hook for one event, which `token` tells from the run's other events."""

    hook: Hook
    values: dict[str, str]
    run: Path
    token: str
    hold: Hold | None = None
    error: str | None = None
    # Gives the checkpoint's path when the call starts, since a trainer may have removed it by then.
    find_checkpoint: Callable[[], str] | None = None

    @property
    def id(self) -> TaskId:
        return TaskId("hook", self.run, self.token, hash(self.hook))


class HookQueues:
    """Runs each hook's calls in order, on a thread of its own. It calls `ended` with the run after each."""

    def __init__(self, ended: Callable[[Path], None]) -> None:
        self._ended, self._runner = ended, HookRunner()
        self._queues: dict[Hook, queue.SimpleQueue[Call | None]] = {}
        self._finished: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._is_closed = False
        self.open: dict[TaskId, Call] = {}  # those that have not been collected
        self.problems: dict[Hook, Problem] = {}  # of the hooks whose last call failed

    def add(self, call: Call) -> None:
        if call.hold:
            call.hold.keep_alive()
        if call.hook not in self._queues:
            self._queues[call.hook] = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(self._queues[call.hook],), daemon=True).start()
        self.open[call.id] = call
        self._queues[call.hook].put(call)

    def collect(self) -> Iterator[Call]:
        """Yield the calls that have ended, after logging each or making a problem of it."""
        while not self._finished.empty():
            call = self._finished.get()
            self.open.pop(call.id, None)
            where, program = call.values["checkpoint"] or call.values["run"], call.hook.run[0]
            if call.error:
                fix = "run the command by hand to see why; ckptd keeps trying it, with longer pauses"
                problem = Problem(ProblemCode.HOOK_FAILED, where, f"{program} {call.error}", fix)
                # The first stays, so that a hook which fails for many saves is one problem.
                self.problems.setdefault(call.hook, problem)
            else:
                self.problems.pop(call.hook, None)
                log_event("hook", where, f"{program} has run for `{call.values['event']}`")
            yield call

    def close(self) -> None:
        self._is_closed = True
        for waiting in list(self._queues.values()):
            waiting.put(None)
        self._runner.kill_all()
        for call in list(self.open.values()):
            if call.hold:
                call.hold.release()

    def _serve(self, waiting: queue.SimpleQueue[Call | None]) -> None:
        while (call := waiting.get()) and not self._is_closed:
            if call.find_checkpoint:
                call.values["checkpoint"] = call.find_checkpoint()
            call.error = self._runner.run(call.hook, call.values)
            if call.hold:
                call.hold.release()
            self._finished.put(call)
            self._ended(call.run)
