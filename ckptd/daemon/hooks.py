"""Runs hooks on events. Handled events are stored, so that a restart does not repeat them."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptd.config.settings import Hook, Watch
from ckptd.daemon.hook_runner import HookRunner
from ckptd.engine.events import log_event
from ckptd.history.selection import best
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import hashed_id
from ckptd.model.findings import DAMAGED, State
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.tasks import TaskId
from ckptd.planner.attempts import COPY_BACKOFF, Attempts
from ckptd.planner.plan import Plan
from ckptd.planner.report import disk_problem
from ckptd.planner.run_plan import RunPlan
from ckptd.store import documents
from ckptd.store.holds import RENEWED_LEASE_S, BeingMoved, Hold, holder
from ckptd.store.state import StateFolder


@dataclass(frozen=True)
class Announced:
    """The events of a run that hooks have handled, and those that still wait, as they are stored."""

    tokens: tuple[str, ...] = ()
    pending: tuple[str, ...] = ()


@dataclass(eq=False)
class _Call:
    """One run of one hook for one event. `token` identifies the event in `Announced`."""

    hook: Hook
    values: dict[str, str]
    run: Path
    token: str | None = None  # set for the event of a checkpoint
    hold: Hold | None = None
    error: str | None = None

    @property
    def id(self) -> TaskId:
        return TaskId("hook", self.run, self.token or "", hash(self.hook))


class Hooks:
    """Runs each hook's calls one at a time, in order, on a thread of its own.

    It calls `hint` with a run when a call has ended, since a hold there may have ended with it.
    """

    def __init__(self, entries: Sequence[Watch], hint: Callable[[Path], None]) -> None:
        self._entries, self._hint, self._started = entries, hint, time.time()
        self._queues: dict[Hook, queue.SimpleQueue[_Call | None]] = {}
        self._finished: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._open: dict[TaskId, _Call] = {}
        self._runner = HookRunner()
        self._attempts = Attempts()
        self._seen: dict[Path, RunPlan] = {}
        self._done: dict[Path, set[str]] = {}
        self._pending: dict[Path, set[str]] = {}
        self._blocked: set[str] = set()
        self._problems: dict[Hook, Problem] = {}
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    @property
    def problems(self) -> list[Problem]:
        return list(self._problems.values())

    def announce(self, plan: Plan) -> set[Path]:
        """Queue a call for each new event, and return the runs in which that has taken a hold."""
        while not self._finished.empty():
            self._collect(self._finished.get(), plan)
        calls = list(self._disk_calls(plan))
        with_hooks = {
            path: run for path, run in plan.runs.items() if run.run.policy.hooks and run.run.role == "owner"
        }
        for path, run in with_hooks.items():
            if run is not self._seen.get(path) and (new := list(self._checkpoint_calls(run))):
                calls += new
                self._pending[path] |= {call.token for call in new if call.token}
                self._store(run)
        self._seen = with_hooks
        for call in calls:
            self._enqueue(call)
        return {call.run for call in calls if call.hold}

    def close(self) -> None:
        self._is_closed = True
        for waiting in list(self._queues.values()):
            waiting.put(None)
        self._runner.kill_all()
        for call in list(self._open.values()):
            if call.hold:
                call.hold.release()

    def _disk_calls(self, plan: Plan) -> Iterator[_Call]:
        """Yield the calls for each disk that has become blocked since the last plan."""
        problems = list(filter(None, map(disk_problem, plan.disks)))
        hooks = {hook for entry in self._entries for hook in entry.hooks if "blocked" in hook.when}
        for problem in (each for each in problems if each.path not in self._blocked):
            values = {
                "event": "blocked",
                "checkpoint": "",
                "run": problem.path,
                "step": "",
                "message": problem.message,
            }
            yield from (_Call(hook, values, Path(problem.path)) for hook in hooks)
        self._blocked = {problem.path for problem in problems}

    def _checkpoint_calls(self, plan: RunPlan) -> Iterator[_Call]:
        """Yield the calls for a run's new events. A good checkpoint is held until its call ends."""
        run, state = plan.snapshot.path, StateFolder(plan.snapshot.path, plan.snapshot.state_folder)
        if run not in self._done:
            stored = Announced()
            with suppress(OSError, ValueError, documents.NewerSchema):
                stored = documents.read(state.announced, Announced)
            self._done[run], self._pending[run] = set(stored.tokens), set(stored.pending)
        pending = set(map(_checkpoint_of, self._pending[run]))
        for event, checkpoint, message in _events(plan, self._started, pending):
            for hook in (hook for hook in plan.run.policy.hooks if event in hook.when):
                which = checkpoint.manifest.identity or checkpoint.written
                token = f"{hashed_id(checkpoint.key)}.{hashed_id(f'{event} {which} {hook.run}')}"
                step = "" if checkpoint.step is None else str(checkpoint.step)
                values = {"event": event, "checkpoint": str(checkpoint.full_path), "run": str(run)}
                call = _Call(hook, values | {"step": step, "message": message}, run, token)
                if token in self._done[run] or call.id in self._open or self._attempts.count(call.id):
                    continue
                with suppress(BeingMoved, OSError):
                    if event != "damage":
                        call.hold = Hold(state, checkpoint.key, holder("a hook"), RENEWED_LEASE_S)
                    yield call

    def _collect(self, call: _Call, plan: Plan) -> None:
        """Record a call that has ended: as a problem if it failed, and otherwise as handled."""
        self._open.pop(call.id, None)
        where, program = call.values["checkpoint"] or call.values["run"], call.hook.run[0]
        if call.error:
            fix = "run the command by hand; it is tried again when ckptd restarts or reloads"
            self._problems[call.hook] = Problem(
                ProblemCode.HOOK_FAILED, where, f"{program} {call.error}", fix
            )
            self._attempts.record(call.id, time.time(), COPY_BACKOFF)
            return
        self._problems.pop(call.hook, None)
        log_event("hook", where, f"{program} has run for `{call.values['event']}`")
        if call.token and (run := plan.runs.get(call.run)):
            self._done[call.run].add(call.token)
            self._store(run)

    def _store(self, plan: RunPlan) -> None:
        """Write a run's handled and pending events, without those of checkpoints that are gone."""
        run, present = plan.snapshot.path, set(map(hashed_id, plan.snapshot.checkpoints))
        done = self._done[run] = {each for each in self._done[run] if _checkpoint_of(each) in present}
        self._pending[run] = {each for each in self._pending[run] - done if _checkpoint_of(each) in present}
        content = documents.encode(Announced(tuple(sorted(done)), tuple(sorted(self._pending[run]))))
        with suppress(OSError):
            documents.replace_file(StateFolder(run, plan.snapshot.state_folder).announced, content)

    def _enqueue(self, call: _Call) -> None:
        if call.hold:
            call.hold.keep_alive()
        if call.hook not in self._queues:
            self._queues[call.hook] = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(self._queues[call.hook],), daemon=True).start()
        self._open[call.id] = call
        self._queues[call.hook].put(call)

    def _serve(self, waiting: queue.SimpleQueue[_Call | None]) -> None:
        while (call := waiting.get()) and not self._is_closed:
            call.error = self._runner.run(call.hook, call.values)
            if call.hold:
                call.hold.release()
            self._finished.put(call)
            self._hint(call.run)


def _checkpoint_of(token: str) -> str:
    """Return the hashed key of the checkpoint that a token is about."""
    return token.partition(".")[0]


def _events(plan: RunPlan, started: float, pending: set[str]) -> Iterator[tuple[str, Checkpoint, str]]:
    """Yield each event that holds now, with its checkpoint and message.

    Surplus from before the start has none, unless its hashed key is in `pending` because a call was cut off.
    """
    for series in plan.snapshot.series:
        own = series.at(Location.RUN)[::-1]
        # Unless its layout knows which files to expect, an unsettled checkpoint may still gain some.
        final = {each for each in own if each.settled or each.description.knows_its_files}
        for each in own:
            is_due = plan.reasons[each.key] or each.written >= started or hashed_id(each.key) in pending
            if each.usable and each in final and is_due:
                yield "good", each, "a new good checkpoint"
            elif each.state in DAMAGED and not each.rejected:
                yield "damage", each, f"{each.state}: {describe_findings(each)}"
        top = best(series, plan.snapshot.options.metrics)
        if top and top in final and all(each.state is not State.UNVERIFIED for each in own):
            yield "best", top, "a new best checkpoint"
