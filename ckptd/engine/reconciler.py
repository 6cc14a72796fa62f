"""Takes a volume from what is on disk to what should be there: scan, plan, apply, publish."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Protocol

from ckptd.catalog.run import Run
from ckptd.config.settings import Settings, Watch
from ckptd.engine.managed_run import ManagedRun
from ckptd.engine.pruner import Pruner
from ckptd.engine.results import log_vanished, log_verified, take_result
from ckptd.engine.unloader import Unloader
from ckptd.engine.volume import Volume
from ckptd.mirror.local.mirrors import Mirrors
from ckptd.model.findings import State
from ckptd.model.mirror import MirrorView
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.status import Report
from ckptd.model.structs import replace
from ckptd.model.tasks import Guard, MirrorTask, Probe, Scrub, Sync, Task, TaskId, TaskResult, Upload, Verify
from ckptd.planner.attempts import Attempts
from ckptd.planner.copies import Discard
from ckptd.planner.disk_plan import DiskPlan
from ckptd.planner.inputs import VolumeSnapshot
from ckptd.planner.plan import Plan, make_plan
from ckptd.planner.report import build_report
from ckptd.planner.run_plan import RunPlan
from ckptd.retention.watched_run import Role
from ckptd.store.node_marker import marker_at

_PRUNING_SLICE_S = 2.0
# Each slice of deletions costs about three scans, which in a very large run must not outweigh it.
_SCANS_IN_A_SLICE = 12


class TaskRunner(Protocol):
    """Runs tasks in the background."""

    def assign(self, tasks: Sequence[Task], is_wanted: Callable[[TaskId], bool]) -> None:
        """Replace the waiting tasks, and cancel any running one that is no longer wanted."""

    def collect(self) -> list[tuple[Task, TaskResult]]:
        """Return the tasks that have ended since the last call."""

    def running(self) -> set[TaskId]:
        """Return the tasks that have started and have not been collected."""


class Finish(Enum):
    """Which work is still worth doing before the daemon exits."""

    EVERYTHING = auto()  # `run --once`
    NO_SCRUBBING = auto()  # the trainer has ended, and its GPUs must not wait
    NEWEST_ONLY = auto()  # after SIGTERM


class Reconciler:
    """Applies the planner's plans to one volume. All but the hints, `finish` and `stop` belong to one thread.

    `announce` sees each plan before it is applied, and returns the runs in which it has taken holds.
    With `may_unload`, quiet runs for whose plans it is true leave memory if the volume is large.
    """

    def __init__(
        self,
        entries: Sequence[Watch],
        settings: Settings,
        runner: TaskRunner,
        announce: Callable[[Plan], Collection[Path]] = lambda _: (),
        may_unload: Callable[[RunPlan], bool] | None = None,
    ) -> None:
        self._runner, self._announce = runner, announce
        self.volume = Volume(entries, settings, progress=self._note_progress)
        self.plan = Plan(VolumeSnapshot((), 0.0), {}, ())
        self.report = Report()
        self.last_progress = time.monotonic()
        self._attempts = Attempts()
        self._pruner = Pruner(self._attempts, self._keep_going)
        self._mirrors = Mirrors(self._attempts)
        self._unloader = Unloader(self.volume, may_unload)
        self._managed: dict[Path, ManagedRun] = {}
        self._hints: set[Path | None] = {None}
        self._hints_lock = threading.Lock()
        self._has_mirror_hint = False
        self._tasks: list[Task] = []
        self._finish: Finish | None = None
        self._cutoff_time = math.inf  # while finishing: checkpoints that change later are left for next time
        self._is_stopped = False

    def hint(self, path: Path | None) -> None:
        """Say that something at `path` may have changed or, with None, anywhere."""
        with self._hints_lock:
            self._hints.add(path)

    def hint_mirror(self) -> None:
        """Say that another machine may have changed a mirror."""
        self._has_mirror_hint = True

    def finish(self, finish: Finish, deadline: float = math.inf) -> None:
        """Do only what is left to do. After SIGTERM, it all ends at `deadline` on the monotonic clock."""
        self._finish, self._mirrors.ends_at = finish, deadline
        self._unloader.scrubs_in_turns = False
        self.hint(None)

    def try_mirrors_again(self) -> None:
        """Have the next pass list each mirror, and repeat what has failed there without further pause."""
        self._mirrors.try_again(self.plan)
        self.hint(None)

    def stop(self) -> None:
        """Make no further deletion, even of a plan that is being applied."""
        self._is_stopped = True

    def close(self) -> None:
        for managed in self._managed.values():
            managed.release()

    @property
    def changes_at(self) -> float:
        """When the next checkpoint will have settled."""
        return min((run.snapshot.changes_at for run in self.plan.runs.values()), default=math.inf)

    @property
    def stalls_at(self) -> float:
        """When a full scan will show the next run to be stalled, unless it has saved by then."""
        times = (run.stalls_at for run in self.plan.runs.values())
        return min((due for due in times if due > self.volume.scanned_at), default=math.inf)

    @property
    def has_hints(self) -> bool:
        return bool(self._hints)

    @property
    def has_work(self) -> bool:
        """Whether another pass is due at once, or as soon as a task ends."""
        return bool(self._hints or self._tasks or self._runner.running())

    @property
    def awaits_settling(self) -> bool:
        """Whether finishing should wait, because checkpoints that settle soon will change what is done."""
        if self._finish is Finish.NEWEST_ONLY or self.changes_at > self._cutoff_time:
            return False
        return any(
            run.soon_deleted
            or (run.mirror and run.mirror.awaits_settling)
            or any(
                c.state is State.WRITING or (run.run.policy.hooks and not c.settled)
                for c in run.snapshot.checkpoints.values()
            )
            for run in self.plan.runs.values()
            if run.run.role == "owner" or not run.snapshot.listing.has_state
        )

    def how_far(self) -> Counter[str]:
        """Count the saves that are `checked`, `waiting` and `deleted`. Any thread may call this."""
        states = [totals.status.states for disk in self.plan.disks for totals in disk.totals]
        unread = sum(counts.get(State.UNVERIFIED, 0) for counts in states)
        return Counter(
            checked=sum(sum(counts.values()) for counts in states) - unread,
            waiting=unread + self._unloader.waiting_checkpoints,
            deleted=sum(self._pruner.deleted.copy().values()),  # its thread may add a disk meanwhile
        )

    @property
    def waiting_runs(self) -> int:
        """The number of runs that the first pass has not come to, and that no report includes."""
        return len(self._unloader.waiting)

    def reconcile(self) -> None:
        """Make one pass."""
        began, began_at, is_finishing = time.monotonic(), time.time(), self._finish is not None
        with self._hints_lock:
            hints, self._hints = self._hints, set()
        results = self._runner.collect()
        due = {path for path, run in self.plan.runs.items() if run.snapshot.changes_at <= time.time()}
        with_results = {task.run for task, _ in results}
        changed = {*filter(None, hints), *due, *with_results}
        if None in hints and not is_finishing:
            self._unloader.expire_for_scrubbing(self.plan)
        self.volume.scan(None if None in hints else changed)
        for task, result in results:
            if isinstance(task, MirrorTask):
                self._mirrors.take_result(task, result)
            elif run := self.volume.catalog.runs.get(task.run):
                take_result(run, task, result, self._attempts, self.plan.runs.get(run.path))
        if is_finishing and self._cutoff_time == math.inf:
            self._mirrors.try_again(self.plan)
        if self._has_mirror_hint:
            self._has_mirror_hint = False
            self._mirrors.mark_stale()
        if self._takes_turns:
            claim = partial(self._claim, is_full_scan=True)
            if None in hints:
                self._unloader.after_full_scan(self.plan, claim, with_results)
            self._unloader.take_turns(self.plan, claim, with_results | self._runs_with_work(), began_at)
        self._replan(is_full_scan=None in hints)
        self._rescan(self._mirrors.adopt(self.plan))
        log_verified(self.plan, (task for task, _ in results))
        if is_finishing and self._cutoff_time == math.inf:
            self._cutoff_time = time.time() + max(
                (run.snapshot.settle for run in self.plan.runs.values()), default=0
            )
        self._apply(max(_PRUNING_SLICE_S, _SCANS_IN_A_SLICE * (time.monotonic() - began)))
        self._tasks = self._tasks_to_start()
        self._runner.assign(self._tasks, self._is_wanted)
        self._mirrors.note_assigned(self._tasks, self._runner.running())
        self._attempts.forget_unless(self.plan.wants)
        self._publish()
        waiting = next(iter(self._unloader.waiting), None)
        if waiting and self._takes_turns and self._unloader.room_beside(self._runs_with_work()) > 0:
            self.hint(waiting)
        self._note_progress()

    @property
    def _takes_turns(self) -> bool:
        """Whether runs are still unloaded and waiting ones taken on. A daemon that is ending does neither."""
        return self._finish in (None, Finish.EVERYTHING)

    def _runs_with_work(self) -> set[Path]:
        deletions = (deletion for disk in self.plan.disks for deletion in disk.due_deletions)
        return {
            *(task.run for task in (*self._tasks, *self._runner.running())),
            *(deletion.checkpoint.candidate.run for deletion in deletions),
        }

    def _replan(self, is_full_scan: bool = False) -> None:
        running = self._runner.running()
        runs = list(self._claim_runs(is_full_scan))
        snapshot = self.volume.snapshot(
            runs, self._pruner.stalls, self._mirror_views(running), self._unloader.totals()
        )
        before, self.plan = self.plan, make_plan(snapshot, self._attempts, running, time.time(), self.plan)
        log_vanished(before, self.plan)
        self._rescan(self._unloader.expire_for_room(self.plan))

    def _mirror_views(self, running: Collection[TaskId]) -> dict[Path, MirrorView]:
        owned = (managed.run for managed in self._managed.values() if managed.role == "owner")
        places = {run: place for run in owned if (place := self.volume.mirror_of(run))}
        roots = self.volume.policies if places else ()
        markers = {root: marker for root in roots if (marker := marker_at(root, time.time()))}
        return self._mirrors.views(places, running, markers)

    def _rescan(self, folders: Collection[Path]) -> None:
        if folders:
            self.volume.scan(folders)
            self._replan()

    def _claim_runs(self, is_full_scan: bool) -> Iterator[tuple[RunSnapshot, Role]]:
        runs = self.volume.catalog.runs
        for path in [path for path in self._managed if path not in runs]:
            self._managed.pop(path).release()
        for run in runs.values():
            if is_full_scan:
                run.state.limit_access()
            if not (run.is_unloaded or run.path in self._unloader.waiting):
                role = self._claim(run, is_full_scan).role
                yield run.snapshot(), role  # claiming may have moved the state folder

    def _claim(self, run: Run, is_full_scan: bool) -> ManagedRun:
        managed = self._managed.get(run.path)
        if not managed or managed.run is not run:
            if managed:
                managed.release()
            volume = self.volume
            managed = ManagedRun(
                run, volume.policy_of(run), volume.mount_of(run.listing), volume.mirror_of(run)
            )
            self._managed[run.path] = managed
        managed.claim(run.snapshot(), is_full_scan and run.listed_at >= self.volume.scanned_at)
        self._note_progress()
        return managed

    def _apply(self, seconds: float) -> None:
        self._rescan(self._announce(self.plan))
        # `run --once` reads and guards everything first, so that it makes the same plan as its dry run.
        if self._finish is Finish.EVERYTHING and (self._is_reading_or_guarding() or self.awaits_settling):
            return
        self._rescan({path for disk in self.plan.disks for path in self._discard(disk)})
        due = {
            due_deletion.checkpoint.candidate.run
            for disk in self.plan.disks
            for due_deletion in disk.due_deletions
        }
        if not due:
            return
        for path in due & self.plan.runs.keys():
            with suppress(OSError):  # the pruner tries again, and reports it
                self._pruner.sync_keepers(self.plan.runs[path])
        # The plan may rest on a listing as old as `rescan`, so only what survives a new one is done.
        # A link from any other folder may have come to protect a checkpoint, too.
        self._rescan(due | self.volume.catalog.changed_folders())
        owned = {path for path, run in self.plan.runs.items() if run.run.role == "owner"}
        runs = {path: self._managed[path].run for path in due & owned}
        leaving: dict[Path, set[str]] = defaultdict(set)
        for deletion in (due_deletion for disk in self.plan.disks for due_deletion in disk.due_deletions):
            leaving[deletion.checkpoint.candidate.run].add(deletion.checkpoint.key)
            if deletion.surplus.awaits_mirror:
                self._mirrors.abandon(
                    deletion.checkpoint.candidate.run, deletion.checkpoint.key, self._runner.running()
                )
        for path in runs:
            self._managed[path].publish(self.plan.runs[path], leaving[path])
        deadline = time.monotonic() + seconds
        for disk in self.plan.disks:
            if self._keep_going():
                self._pruner.prune(disk, runs, deadline)
        for path in runs:
            self._managed[path].clean_up()
        self._rescan(self.plan.runs.keys() if self._pruner.stalls else due)
        self.hint(min(due))

    def _discard(self, disk: DiskPlan) -> set[Path]:
        """Make the discards, and return the runs that have changed."""
        by_run: dict[Path, list[Discard]] = defaultdict(list)
        for discard in disk.discards:
            by_run[discard.run].append(discard)
        changed = set()
        for path, found in by_run.items():
            managed = self._managed[path]
            managed.publish(self.plan.runs[path], dropped={copy.folder for copy in found})
            changed |= {path for copy in found if self._pruner.discard(managed.run.state, copy, disk.disk)}
        return changed

    def _is_reading_or_guarding(self) -> bool:
        tasks = (*self._runner.running(), *(task.id for task in self._tasks_to_start()))
        return any(task.kind in (Probe.kind, Verify.kind, Guard.kind) for task in tasks)

    def _tasks_to_start(self) -> list[Task]:
        tasks = (task for task in self.plan.tasks if not self._came_too_late(task))
        if self._finish is Finish.NEWEST_ONLY:
            return [task for task in tasks if task.is_urgent]
        return [
            task for task in tasks if self._finish is not Finish.NO_SCRUBBING or not isinstance(task, Scrub)
        ]

    def _came_too_late(self, task: Task) -> bool:
        """Whether its checkpoint was written while finishing. A new ctime may be only a guard link's."""
        if isinstance(task, Sync) or task.candidate.changed <= self._cutoff_time:
            return False
        key = task.key if isinstance(task, Upload) else task.candidate.key
        checkpoint = self.plan.runs[task.run].snapshot.candidates[key]
        return checkpoint.manifest.quiet_since > self._cutoff_time

    def _is_wanted(self, task: TaskId) -> bool:
        if task.kind in (Upload.kind, Sync.kind):
            return task.kind == Sync.kind or self._mirrors.goes_on(task, self.plan)
        if self._finish is Finish.NEWEST_ONLY:
            return any(
                planned.id == task and planned.is_urgent
                for run in self.plan.runs.values()
                for planned in run.tasks
            )
        return self.plan.wants(task) and not (self._finish is Finish.NO_SCRUBBING and task.kind == Scrub.kind)

    def _publish(self) -> None:
        for path, run in self.plan.runs.items():
            if managed := self._managed.get(path):
                managed.publish(run)
        report, pruner = build_report(self.plan), self._pruner
        own = (problem for managed in self._managed.values() for problem in managed.problems)
        self.report = replace(
            report,
            ready=(report.ready and not self._unloader.waiting) or self.report.ready,
            volumes=tuple(
                replace(v, deleted=pruner.deleted[v.path], deleted_bytes=pruner.freed[v.path])
                for v in report.volumes
            ),
            problems=(*report.problems, *own, *self._attempts.problems),
        )

    def _note_progress(self) -> None:
        self.last_progress = time.monotonic()

    def _keep_going(self) -> bool:
        self._note_progress()
        return not self._is_stopped
