"""Guards a trainer's new saves while it runs, for an `exec` that has no daemon of its own."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptd.catalog.job_records import record_job_start
from ckptd.catalog.run import Run
from ckptd.engine.policy_clash import OWNER_LOCK
from ckptd.engine.reader import Reader
from ckptd.errors import CkptdError
from ckptd.events import log
from ckptd.history.wording import describe_findings
from ckptd.job.guarding import drop_old_copies, plan_for
from ckptd.job.start import ExecRequest
from ckptd.model.findings import State
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.tasks import Guard, Probe, TaskId, Verify
from ckptd.resume.target import Target, locate
from ckptd.store.locks import Lock, LockBusy
from ckptd.store.volumes import mount_of

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
# Looking takes a hundredth of a core, and keeps a slow filesystem busy for a fifth of the time.
_PAUSE_IN_CPU_TIMES, _PAUSE_IN_DURATIONS = 100, 4
_NICENESS = 10
_PATIENCE_S = 10.0


class _Stopped(BaseException):
    """The trainer has ended."""


def pause_after(duration: float, cpu_time: float) -> float:
    """Return how long to rest after a scan. Beside a busy trainer, most of its duration is waiting."""
    pause = max(cpu_time * _PAUSE_IN_CPU_TIMES, duration * _PAUSE_IN_DURATIONS, _SHORTEST_PAUSE_S)
    return min(pause, _LONGEST_PAUSE_S)


class Guardian:
    """Verifies and copies the saves of one launch, on a thread. It leaves a run to any daemon that owns it.

    It never owns a run itself, since that would keep a daemon or `run --once` from pruning there.
    """

    def __init__(self, request: ExecRequest, before: Target) -> None:
        self._request = request
        self._old = {save.version for run in before.runs for save in run.listing.candidates}
        self._reader = Reader(progress_bar=self._unless_stopped)
        self._target: Target | None = None
        self._seen: dict[Path, RunSnapshot] = {}
        self._guarded: set[Path] = set()
        self._tried: set[TaskId] = set()
        self._warned_of: set[object] = set()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> dict[Path, tuple[Target, Run]]:
        """Return the runs that it has worked on, by their paths."""
        self._ended.set()
        self._thread.join(_PATIENCE_S)
        if self._thread.is_alive() or not (target := self._target):
            return {}
        return {run.path: (target, run) for run in target.runs if run.path in self._guarded}

    def _watch(self) -> None:
        pause = _SHORTEST_PAUSE_S
        with suppress(_Stopped):
            while not self._ended.wait(pause):
                with suppress(CkptdError, OSError):  # as when a mount is away; the next look tries again
                    began, cpu_before = time.monotonic(), time.thread_time()
                    target = self._scanned()
                    pause = pause_after(time.monotonic() - began, time.thread_time() - cpu_before)
                    for run in filter(self._has_news, target.runs):
                        self._seen[run.path] = run.snapshot()
                        if self._is_to_be_guarded(run):
                            self._guard(target, run)

    def _scanned(self) -> Target:
        """List the runs again. The first call also lowers this thread's priority."""
        if self._target:
            self._target.catalog.scan()
        else:
            with suppress(OSError):  # on Linux, this holds for one thread and those that it starts
                os.nice(_NICENESS)
            self._target = locate(self._request.path, self._request.query.options)
        return self._target

    def _has_news(self, run: Run) -> bool:
        """Whether it has a save of this launch, and has changed since the last look."""
        has_saved = any(save.version not in self._old for save in run.listing.candidates)
        return has_saved and run.snapshot() is not self._seen.get(run.path)

    def _is_to_be_guarded(self, run: Run) -> bool:
        policy = self._request.policy.with_folder_rules(run.rules)
        # Where locks fail, a daemon would only read the run too.
        return bool(policy.guard) and (policy.owner or not mount_of(run.path).why_locks_fail)

    def _guard(self, target: Target, run: Run) -> None:
        # Only a whole save shows where the state folder belongs.
        if not run.state.exists():
            saves = self._request.query.prober.probe(run).checkpoints.values()
            if not any(c.may_be_usable and c.description.has_weights and not c.is_final for c in saves):
                return
            run.try_flush(create=True)
        with suppress(LockBusy):  # a daemon, or the `exec` of another task, is at work
            Lock(run.state.path / OWNER_LOCK).release()  # only to see that no daemon owns the run
            with Lock(run.state.path / "guardian.lock"):
                if run.path not in self._guarded:
                    self._guarded.add(run.path)
                    record_job_start(run)
                while target.rescan(run) and (task := self._next_task(run)):
                    self._perform(run, task)
                drop_old_copies(target, run, self._request.policy, self._reader, may_read=False)

    def _next_task(self, run: Run) -> Probe | Verify | Guard | None:
        """Return the most pressing of the daemon's tasks, but none that only reads an old save."""
        tasks = [
            task
            for task in plan_for(run, self._request.policy).tasks
            if isinstance(task, Probe | Verify | Guard)
            and task.id not in self._tried
            and (isinstance(task, Guard) or task.candidate.version not in self._old)
        ]
        return min(tasks, key=lambda task: task.priority, default=None)

    def _perform(self, run: Run, task: Probe | Verify | Guard) -> None:
        self._tried.add(task.id)
        if not isinstance(task, Guard):
            self._reader.read(run, task)
            run.try_flush()
            save = run.snapshot().checkpoints.get(task.candidate.key)
            if save and save.state is State.NONFINITE:
                warning = f"the trainer saved {save.full_path}, in which {describe_findings(save)}"
                self._warn_once((run.path, save.state), warning)
            return
        try:
            self._reader.perform(task)
        except CkptdError:
            pass  # the trainer has overwritten it meanwhile, and that version is next
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                warning = f"the saves in {run.path} get no guard copy: {error.strerror}"
                self._warn_once((run.path, error.errno), warning)

    def _warn_once(self, subject: object, warning: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            log.warning(warning)

    @contextmanager
    def _unless_stopped(self, label: str, size: int) -> Iterator[Callable[[int], None]]:
        """Stand in for a progress bar, and end a read as soon as the trainer has ended."""

        def check(_: int) -> None:
            if self._ended.is_set():
                raise _Stopped

        check(0)
        yield check
