"""Runs hooks on the events of checkpoints. Handled ones are stored, so that no restart repeats them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from ckptd.daemon.hook_queues import Call, HookQueues
from ckptd.discover.members import relist
from ckptd.history.ranking import best
from ckptd.history.wording import describe_findings
from ckptd.layouts.dating import dating_members
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import hashed_id
from ckptd.model.findings import DAMAGED, State
from ckptd.model.problems import Problem
from ckptd.model.tasks import TaskId
from ckptd.planner.attempts import HOOK_BACKOFF, Attempts
from ckptd.planner.plan import Plan
from ckptd.planner.run_plan import RunPlan
from ckptd.store import documents
from ckptd.store.guard import guard_folder, key_of_copy, path_in_copy
from ckptd.store.holds import RENEWED_LEASE_S, BeingMoved, Hold, holder
from ckptd.store.state import StateFolder


class Announced(Struct, frozen=True):
    """The events of a run that hooks have handled, and those that still wait, as they are stored."""

    tokens: tuple[str, ...] = ()
    pending: tuple[str, ...] = ()


class Hooks:
    """Makes the calls for one volume's checkpoints.

    It calls `hint` with a run when a call has ended, since a hold there may have ended with it.
    """

    def __init__(self, hint: Callable[[Path], None]) -> None:
        self._started, self._queues = time.time(), HookQueues(hint)
        self.is_finishing = False  # then a failed call is left for the next start
        self._attempts = Attempts()
        self._retries: dict[TaskId, float] = {}  # when each failed call is due again
        self._seen: dict[Path, RunPlan] = {}
        self._done: dict[Path, set[str]] = {}
        self._pending: dict[Path, set[str]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._queues.open)

    @property
    def problems(self) -> list[Problem]:
        return list(self._queues.problems.values())

    @property
    def next_retry(self) -> float:
        return min(self._retries.values(), default=math.inf)

    def announce(self, plan: Plan) -> set[Path]:
        """Queue a call for each new or failed event, and return the runs in which that has taken a hold."""
        for call in self._queues.collect():
            self._take_result(call, plan)
        calls, now = [], time.time()
        due = {call for call, when in self._retries.items() if when <= now and not self.is_finishing}
        self._retries = {call: when for call, when in self._retries.items() if call not in due}
        to_retry = {call.run for call in due}
        with_hooks = {
            path: run for path, run in plan.runs.items() if run.run.policy.hooks and run.run.role == "owner"
        }
        for path, run in with_hooks.items():
            is_due = run is not self._seen.get(path) or path in to_retry
            if is_due and (new := list(self._checkpoint_calls(run))):
                calls += new
                self._pending[path] |= {call.token for call in new}
                self._store(run)
        self._seen = with_hooks
        for call in calls:
            self._queues.add(call)
        self._attempts.forget_unless(lambda call: call in self._retries or call in self._queues.open)
        # Nothing is left to fail once the checkpoints of a hook's failed calls are gone.
        waiting = {call.fingerprint for call in (*self._retries, *self._queues.open)}
        for hook in [hook for hook in self._queues.problems if hash(hook) not in waiting]:
            del self._queues.problems[hook]
        return {call.run for call in calls if call.hold}

    def has_finished(self, plan: RunPlan) -> bool:
        """Whether every call for the run's present events has been made, and has succeeded."""
        return not (plan.run.policy.hooks and any(self._unhandled(plan)))

    def close(self) -> None:
        self._queues.close()

    def _checkpoint_calls(self, plan: RunPlan) -> Iterator[Call]:
        """Yield the calls for a run's new events. A good checkpoint is held until its call ends."""
        for call, checkpoint in self._unhandled(plan):
            if call.id in self._queues.open or call.id in self._retries:
                continue
            with suppress(BeingMoved, OSError):
                if call.values["event"] != "damage":
                    call.hold = Hold(_state_of(plan), checkpoint.key, holder("a hook"), RENEWED_LEASE_S)
                if call.hold and (baseline := checkpoint.manifest.baseline):
                    folder = guard_folder(_state_of(plan), checkpoint.key, baseline)
                    call.hold.extend_to(key_of_copy(folder))
                    call.values["identity"] = baseline.identity
                    call.find_checkpoint = partial(_present_path, checkpoint, folder)
                yield call

    def _unhandled(self, plan: RunPlan) -> Iterator[tuple[Call, Checkpoint]]:
        run = plan.snapshot.path
        if run not in self._done:
            stored = Announced()
            with suppress(OSError, ValueError, documents.NewerSchema):
                stored = documents.read(_state_of(plan).announced, Announced)
            self._done[run], self._pending[run] = set(stored.tokens), set(stored.pending)
        pending = set(map(_checkpoint_of, self._pending[run]))
        for event, checkpoint, message in _events(plan, self._started, pending):
            for hook in (hook for hook in plan.run.policy.hooks if event in hook.when):
                which = checkpoint.manifest.identity or checkpoint.written
                token = f"{hashed_id(checkpoint.key)}.{hashed_id(f'{event} {which} {hook.run}')}"
                step = "" if checkpoint.step is None else str(checkpoint.step)
                values = {"event": event, "checkpoint": str(checkpoint.full_path), "run": str(run)}
                code = checkpoint.state if event == "damage" else ""
                call = Call(hook, values | {"step": step, "message": message, "code": code}, run, token)
                if token not in self._done[run]:
                    yield call, checkpoint

    def _take_result(self, call: Call, plan: Plan) -> None:
        if call.error:
            self._retries[call.id] = self._attempts.record(call.id, time.time(), HOOK_BACKOFF)
        elif run := plan.runs.get(call.run):
            self._done[call.run].add(call.token)
            self._store(run)

    def _store(self, plan: RunPlan) -> None:
        """Write a run's handled and pending events, without those of checkpoints that are gone."""
        run, present = plan.snapshot.path, set(map(hashed_id, plan.snapshot.checkpoints))
        done = self._done[run] = {call for call in self._done[run] if _checkpoint_of(call) in present}
        self._pending[run] = {call for call in self._pending[run] - done if _checkpoint_of(call) in present}
        content = documents.encode(Announced(tuple(sorted(done)), tuple(sorted(self._pending[run]))))
        with suppress(OSError):
            documents.replace_file(_state_of(plan).announced, content)


def _present_path(checkpoint: Checkpoint, copy: Path) -> str:
    """Return its own path while it is unchanged, and after that the path of its guard copy if it has one."""
    is_there = set(dating_members(checkpoint.candidate.members)) <= set(relist(checkpoint.candidate).members)
    return str(checkpoint.full_path if is_there else path_in_copy(copy, checkpoint) or checkpoint.full_path)


def _state_of(plan: RunPlan) -> StateFolder:
    return StateFolder(plan.snapshot.path, plan.snapshot.state_folder)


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
        whole = {save for save in own if save.settled or save.description.knows_its_files}
        if series.is_final:  # a hook for `good` or `best` expects a save, with a step
            whole = set()
        for save in own:
            is_due = plan.reasons[save.key] or save.written >= started or hashed_id(save.key) in pending
            if save.usable and save in whole and is_due:
                yield "good", save, "a new good save"
            elif save.state in DAMAGED and not save.rejected:
                yield "damage", save, f"{save.state}: {describe_findings(save)}"
        top = best(series, plan.snapshot.options.metrics)
        if top and top in whole and all(save.state is not State.UNVERIFIED for save in own):
            yield "best", top, "a new best save"
