"""Which hooks run on which events. What has been announced is remembered, so a restart repeats nothing."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptd.config.settings import Hook, Policy
from ckptd.daemon.hook_runner import HookRunner
from ckptd.daemon.log import log_event
from ckptd.daemon.ward import Ward
from ckptd.history.selection import best
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import hashed_id
from ckptd.model.findings import DAMAGED, State
from ckptd.model.problems import Problem, ProblemCode
from ckptd.store import documents
from ckptd.store.holds import RENEWED_LEASE_S, BeingMoved, Hold, holder


@dataclass(frozen=True)
class Announced:
    tokens: tuple[str, ...] = ()


@dataclass
class _Call:
    hook: Hook
    values: dict[str, str]
    hold: Hold | None = None
    ward: Ward | None = None
    token: str = ""
    error: str | None = None


class Hooks:
    """Each hook runs its calls one at a time, in order, on a thread of its own."""

    def __init__(self, wake: Callable[[], None], started: float) -> None:
        self._wake, self._started = wake, started
        self._queues: dict[Hook, queue.SimpleQueue[_Call | None]] = {}
        self._finished: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._open: list[_Call] = []
        self._commands = HookRunner()
        self._done: dict[Path, set[str]] = {}
        self._tried: dict[Path, set[str]] = {}
        self._is_closed = False
        self.problems: dict[Hook, Problem] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def announce(self, ward: Ward) -> bool:
        """Whether any save is now held for a hook."""
        if not ward.policy.hooks or ward.role != "owner":
            return False
        run, before = ward.run, len(self._open)
        if run.path not in self._done:
            self._done[run.path] = set()
            with suppress(OSError, ValueError, documents.NewerSchema):
                self._done[run.path] = set(documents.read(run.state.announced, Announced).tokens)
        tried = self._tried.setdefault(run.path, set())
        for event, checkpoint, message in self._events(ward):
            for hook in (hook for hook in ward.policy.hooks if event in hook.when):
                which = run.identity(checkpoint.key) or checkpoint.written
                token = f"{hashed_id(checkpoint.key)}.{hashed_id(f'{event} {which} {hook.run}')}"
                if token in tried or token in self._done[run.path]:
                    continue
                try:
                    hold = (
                        Hold(run.state, checkpoint.key, holder("a hook"), RENEWED_LEASE_S)
                        if event != "damage"
                        else None
                    )
                except (BeingMoved, OSError):
                    continue
                tried.add(token)
                step = "" if checkpoint.step is None else str(checkpoint.step)
                values = {"event": event, "checkpoint": str(run.path / checkpoint.path), "run": str(run.path)}
                self._enqueue(_Call(hook, values | {"step": step, "message": message}, hold, ward, token))
        return len(self._open) > before

    def announce_blocked(self, entries: Iterable[Policy], problem: Problem) -> None:
        values = {
            "event": "blocked",
            "checkpoint": "",
            "run": problem.path,
            "step": "",
            "message": problem.message,
        }
        for hook in {hook for entry in entries for hook in entry.hooks if "blocked" in hook.when}:
            self._enqueue(_Call(hook, values))

    def collect(self) -> set[Path]:
        """The runs whose holds have changed."""
        runs = set()
        while not self._finished.empty():
            call = self._finished.get()
            self._open = [each for each in self._open if each is not call]
            where = call.values["checkpoint"] or call.values["run"]
            if call.error:
                fix = "run the command by hand; it is tried again when ckptd restarts or reloads"
                self.problems[call.hook] = Problem(
                    ProblemCode.HOOK_FAILED, where, f"{call.hook.run[0]} {call.error}", fix
                )
            else:
                self.problems.pop(call.hook, None)
                log_event("hook", where, f"{call.hook.run[0]} has run for `{call.values['event']}`")
            if call.ward:
                runs.add(call.ward.run.path)
                self._remember(call.ward, set() if call.error else {call.token})
        return runs

    def close(self) -> None:
        self._is_closed = True
        for waiting in list(self._queues.values()):
            waiting.put(None)
        self._commands.kill_all()
        for call in self._open:
            if call.hold:
                call.hold.release()

    def _events(self, ward: Ward) -> Iterator[tuple[str, Checkpoint, str]]:
        for series in ward.series:
            saves = [
                each
                for each in reversed(series.checkpoints)
                if each.location is not Location.QUARANTINE and each.location is not Location.GUARD
            ]
            # A layout that cannot tell its own end may still be adding files.
            final = {each.key for each in saves if each.settled or each.description.knows_its_files}
            for each in saves:
                if (
                    each.usable
                    and each.key in final
                    and (ward.reasons[each.key] or each.written >= self._started)
                ):
                    yield "good", each, "a new good checkpoint"
                elif each.state in DAMAGED and not each.rejected:
                    yield "damage", each, f"{each.state}: {describe_findings(each)}"
            top = best(series, ward.run.view.metrics)
            if top and top.key in final and all(each.state is not State.UNVERIFIED for each in saves):
                yield "best", top, "a new best checkpoint"

    def _remember(self, ward: Ward, tokens: set[str]) -> None:
        run = ward.run
        present = {hashed_id(key) for key in run.memory.manifests}
        for known in (self._done, self._tried):
            known[run.path] = {
                token for token in known[run.path] | tokens if token.partition(".")[0] in present
            }
        with suppress(OSError):
            documents.replace_file(
                run.state.announced, documents.encode(Announced(tuple(sorted(self._done[run.path]))))
            )

    def _enqueue(self, call: _Call) -> None:
        if call.hold:
            call.hold.keep_alive()
        if call.hook not in self._queues:
            self._queues[call.hook] = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(self._queues[call.hook],), daemon=True).start()
        self._open.append(call)
        self._queues[call.hook].put(call)

    def _serve(self, waiting: queue.SimpleQueue[_Call | None]) -> None:
        while (call := waiting.get()) and not self._is_closed:
            call.error = self._commands.run(call.hook, call.values)
            if call.hold:
                call.hold.release()
            self._finished.put(call)
            self._wake()
