"""A volume's thread: when to reconcile, and when to stop."""

import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace

from ckptd.daemon.agenda import LastPass
from ckptd.daemon.volume import Volume
from ckptd.daemon.watcher import Watcher
from ckptd.model.findings import State
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.status import Report

# Free space is measured this often, since others write to the disk too.
_TICK_S = 5.0
_MISSING_ROOT_TICK_S = 0.5
# One save is a burst of events.
_GATHER_S = 0.05
# Rest this many times as long as a pass took, so that a large tree costs a bounded share of a core.
_REST = 3.0
_LONGEST_REST_S = 5.0


class Loop:
    def __init__(self, volume: Volume, changed: Callable[[], None]) -> None:
        self.volume, self._changed = volume, changed
        self.report = Report()
        self.crash: Problem | None = None
        self._finishing = False
        self._stopping = threading.Event()
        self._watcher: Watcher | None = None
        self.thread = threading.Thread(target=self._serve, daemon=True)

    def finish(self, last_pass: LastPass) -> None:
        """End once the saves that are there now have been dealt with."""
        self.volume.last_pass = last_pass
        self.volume.hint(None)
        self._finishing = True

    def stop(self) -> None:
        self._stopping.set()
        self.volume.wake.set()
        self.volume.crew.close()
        self.volume.hooks.close()

    def _serve(self) -> None:
        volume = self.volume
        try:
            while not self._stopping.is_set():
                began, was_finishing = time.monotonic(), self._finishing
                volume.wake.clear()
                self._pass(was_finishing)
                if was_finishing and (self.crash or self._is_done()):
                    break
                took = time.monotonic() - began
                is_unhurried = volume.crew.is_busy or not self._finishing
                self._stopping.wait(
                    min(_REST * took, _LONGEST_REST_S) if is_unhurried and took > _GATHER_S else 0
                )
                if volume.wake.wait(self._time_to_next_pass()) and not self._finishing:
                    self._stopping.wait(_GATHER_S)
        finally:
            volume.close()
            if self._watcher:
                self._watcher.close()
            self._stopping.set()
            self._changed()

    @property
    def has_ended(self) -> bool:
        return self._stopping.is_set()

    def _pass(self, is_finishing: bool) -> None:
        volume = self.volume
        try:
            if is_finishing and self._watcher:
                self._watcher.close()
                self._watcher = None
            if not is_finishing:
                self._watcher = self._watcher or Watcher(volume.hint)
                renewed = [self._watcher.follow(root) for root in volume.roster.roots()]
                if any(renewed) or time.time() >= volume.last_scan + volume.settings.rescan or self.crash:
                    volume.hint(None)
                    volume.wake.clear()
            volume.reconcile()
            if is_finishing and volume.not_after == math.inf:
                volume.not_after = time.time() + max(
                    (ward.run.settle for ward in volume.wards.values()), default=0
                )
            self.crash = None
        except Exception:
            message = " ".join(traceback.format_exc(limit=-3).split())
            fix = "it is tried again at the next pass; please report this as a bug"
            self.crash = Problem(ProblemCode.INTERNAL_ERROR, str(volume.entries[0].path), message, fix)
            self._stopping.wait(0 if is_finishing else _TICK_S)
        extra = (*(self._watcher.problems.values() if self._watcher else ()), *filter(None, [self.crash]))
        before, self.report = self.report, replace(volume.report, problems=(*volume.report.problems, *extra))
        if replace(before, volumes=()) != replace(self.report, volumes=()):
            self._changed()

    def _is_done(self) -> bool:
        volume = self.volume
        if volume.crew.is_busy or volume.hooks.is_busy:
            return False
        if volume.has_hints:
            return False
        if volume.last_pass == "newest-only" or volume.preview or volume.changes_at > volume.not_after:
            return True
        return not any(
            ward.provisional(and_verified=False)
            or any(each.state is State.WRITING for each in ward.checkpoints.values())
            or (ward.policy.hooks and not all(each.settled for each in ward.checkpoints.values()))
            for ward in volume.wards.values()
            if ward.role == "owner" or not ward.run.listing.has_state
        )

    def _time_to_next_pass(self) -> float:
        volume = self.volume
        is_missing = any(not os.path.isdir(root) for root in volume.roster.policies)
        due = (
            volume.changes_at
            if self._finishing
            else min(volume.changes_at, volume.last_scan + volume.settings.rescan)
        )
        return max(0.01, min(due - time.time(), _MISSING_ROOT_TICK_S if is_missing else _TICK_S))
