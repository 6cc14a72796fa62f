"""Runs the thread of one volume, which decides when to reconcile and when to stop."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ckptd.config.settings import Settings, Watch
from ckptd.daemon.hooks import Hooks
from ckptd.daemon.watcher import Watcher
from ckptd.daemon.workers import WorkerPool
from ckptd.engine.dry_run import DryRun
from ckptd.engine.reconciler import Finish, Reconciler
from ckptd.engine.thread_deaths import describe_bug
from ckptd.engine.throttle import Throttle
from ckptd.events import log_event
from ckptd.mirror.drain.wait import MirrorWait
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.status import Report
from ckptd.model.structs import replace
from ckptd.units import format_duration

# Free space is measured this often, since others write to the disk too.
_TICK_S = 5.0
_TICK_FOR_A_RUN_S = 0.02  # each pass plans for all runs, so very many get a longer tick
_MISSING_ROOT_TICK_S = 0.5
# Saving a checkpoint causes a burst of events, so wait this long for the rest.
_GATHER_S = 0.05
# Rest this many times as long as a pass took, so that a large tree costs a bounded share of a core.
_REST = 3.0
_LONGEST_REST_S = 5.0


class Loop:
    """Drives one `Reconciler`, with its workers, hooks and watcher. It calls `changed` on a new report."""

    def __init__(
        self,
        entries: Sequence[Watch],
        settings: Settings,
        kind: type[Reconciler],
        read_limit: Throttle,
        changed: Callable[[], None],
        watched_since: float,
        unloads: bool,
    ) -> None:
        self.path, self._rescan, self._changed = entries[0].path, settings.rescan, changed
        self._wake, self._stopping = threading.Event(), threading.Event()
        self.workers = WorkerPool(self._wake.set, read_limit, Throttle(settings.scrub_limit), settings.ray)
        self._hooks = Hooks(self.hint)
        may_unload = self._hooks.has_finished if unloads else None
        self.reconciler = kind(entries, settings, self.workers, self._hooks.announce, may_unload)
        self.reconciler.volume.watched_since = watched_since
        self.report = Report()
        self.crash: Problem | None = None
        self.mirror_wait = MirrorWait([] if kind is DryRun else entries, settings)
        self._is_finishing = False
        self._watcher: Watcher | None = None
        self.thread = threading.Thread(target=self._serve, daemon=True)

    def hint(self, path: Path | None) -> None:
        """Ask for a pass, because something may have changed at `path` or, with None, anywhere."""
        self.reconciler.hint(path)
        self._wake.set()

    def hint_mirror(self) -> None:
        self.reconciler.hint_mirror()
        self._wake.set()

    def finish(self, finish: Finish, deadline: float = math.inf) -> None:
        """End once the checkpoints that are there now have been dealt with."""
        self.workers.is_ending = deadline < math.inf
        self.mirror_wait.ends_a_job = finish is Finish.NO_SCRUBBING
        self.reconciler.finish(finish, deadline)
        self._is_finishing = self._hooks.is_finishing = True
        self._wake.set()

    def stop(self) -> None:
        """End now, and cancel the running tasks and hooks."""
        self._stopping.set()
        self._wake.set()
        self.reconciler.stop()
        self.workers.close()
        self._hooks.close()

    @property
    def has_ended(self) -> bool:
        return self._stopping.is_set()

    def _serve(self) -> None:
        reconciler, has_logged_wait = self.reconciler, False
        try:
            while not self._stopping.is_set():
                began, cpu_before, was_finishing = time.monotonic(), time.thread_time(), self._is_finishing
                self._wake.clear()
                began_at = time.time()
                self._pass(was_finishing)
                if was_finishing:
                    self.mirror_wait.begin(reconciler.plan, began_at)
                is_busy = self._hooks.is_busy or reconciler.has_work
                if was_finishing and (self.crash or not (is_busy or reconciler.awaits_settling)):
                    if self.crash or not self._waits_for_mirror():
                        break
                    continue
                if was_finishing and not is_busy and not has_logged_wait:
                    has_logged_wait = True
                    seconds = max(0.0, reconciler.changes_at - time.time())
                    log_event(
                        "waiting",
                        self.path,
                        f"{format_duration(seconds)}, to be sure that its newest saves are finished",
                    )
                self._rest(time.monotonic() - began, time.thread_time() - cpu_before)
                if self._wake.wait(self._time_to_next_pass()) and not self._is_finishing:
                    self._stopping.wait(_GATHER_S)
        finally:
            if self._watcher:
                self._watcher.close()
            reconciler.close()
            self.stop()
            self._changed()

    def _waits_for_mirror(self) -> bool:
        """Check the mirrors. If another try is worth it, pause, prepare that try and return True."""
        reconciler = self.reconciler
        pause = self.mirror_wait.check(reconciler.volume, reconciler.plan, is_draining=self.workers.is_ending)
        if pause is None:
            return False
        self._stopping.wait(pause)
        reconciler.try_mirrors_again()
        return True

    def _rest(self, took: float, cpu: float) -> None:
        """Pause after a pass that took this many seconds, and this many of CPU time."""
        rest = min(_REST * took, _LONGEST_REST_S) if took > _GATHER_S else 0.0
        # A long pass keeps the workers waiting, so they get at least as long again while they have tasks.
        until = time.monotonic() + max(rest, cpu)
        if not self._is_finishing:
            self._stopping.wait(rest)
        while time.monotonic() < until and self.workers.has_waiting_tasks() and not self.workers.is_ending:
            self._stopping.wait(_GATHER_S)

    def _pass(self, is_finishing: bool) -> None:
        """Reconcile once and update the report. An exception becomes a problem in the report."""
        try:
            if not is_finishing:
                self._watch()
            elif self._watcher:
                self._watcher.close()
                self._watcher = None
            self.reconciler.reconcile()
            self.crash = None
        except Exception as error:
            fix = "it is tried again at the next pass; please report this as a bug"
            self.crash = Problem(ProblemCode.INTERNAL_ERROR, str(self.path), describe_bug(error), fix)
            if not is_finishing:
                self._stopping.wait(_TICK_S)
        report = self.reconciler.report
        problems = [*report.problems, *self._hooks.problems]
        if self._watcher:
            problems += self._watcher.problems.values()
        if self.crash:
            problems.append(self.crash)
        before, self.report = self.report, replace(report, problems=tuple(problems))
        if replace(before, volumes=()) != replace(self.report, volumes=()):
            self._changed()

    def _watch(self) -> None:
        """Keep the watches on the roots, and ask for a full scan if one is due."""
        volume = self.reconciler.volume
        self._watcher = self._watcher or Watcher(self.hint)
        renewed = [self._watcher.follow(root) for root in volume.resolve_roots()]
        if any(renewed) or time.time() >= self._next_full_scan() or self.crash:
            self.reconciler.hint(None)

    def _next_full_scan(self) -> float:
        return min(self.reconciler.volume.scanned_at + self._rescan, self.reconciler.stalls_at)

    def _time_to_next_pass(self) -> float:
        volume = self.reconciler.volume
        if self.reconciler.has_hints:
            return 0.0
        is_missing = any(not os.path.isdir(root) for root in volume.policies)
        due = self.reconciler.changes_at
        if not self._is_finishing:
            due = min(due, self._next_full_scan(), self._hooks.next_retry)
        tick = (
            _MISSING_ROOT_TICK_S if is_missing else max(_TICK_S, len(volume.catalog.runs) * _TICK_FOR_A_RUN_S)
        )
        return max(0.01, min(due - time.time(), tick))
