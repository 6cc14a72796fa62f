"""Carries out a plan's deletions, and stops when they give no space back."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog.run import Run
from ckptd.events import log_event
from ckptd.history.selection import anchors_of
from ckptd.history.wording import describe_succession
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Member, path_in
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.records import FirstPruning
from ckptd.model.snapshot import RunSnapshot, Trashed
from ckptd.model.structs import replace
from ckptd.planner.attempts import DELETE_BACKOFF, Attempts, lock_id
from ckptd.planner.copies import Discard
from ckptd.planner.disk_plan import DiskPlan
from ckptd.planner.inputs import DiskKey, DiskSnapshot, Stall
from ckptd.planner.run_plan import RunPlan
from ckptd.planner.trash import is_pruned_before, rules_of
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.space import Deletion, Surplus
from ckptd.rights import rights_of
from ckptd.store.deletion import delete_checkpoint, discard_unless_held
from ckptd.store.files import sync_checkpoint
from ckptd.store.holds import Overtaken, Refused
from ckptd.store.locks import LockBusy
from ckptd.store.state import StateFolder
from ckptd.store.volumes import disk_usage
from ckptd.units import format_duration, format_size

# Rounding hides whether fewer bytes than this came back.
_MEASURABLE_BYTES = 32 << 10
# Other writers cannot hide whether this many came back.
_UNMISTAKABLE_BYTES = 64 << 20
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 60.0, 86400.0
# Older data has been written back by the kernel.
_MAY_BE_UNSYNCED_S = 3600.0
# A deletion that events overtook is no problem until that has happened this often.
_QUIET_ATTEMPTS = 5


class _Outcome(NamedTuple):
    reason: str
    is_in_trash: bool


def _note_first_pruning(state: StateFolder, plan: RunPlan, series: str) -> None:
    """Record which saves belong to it, since it may take many passes."""
    known, rules = state.last_pruning(), rules_of(plan.run.policy)
    if series not in known.first or known.first[series].rules != rules:
        saves = (*(surplus.checkpoint for surplus in plan.surplus), *plan.soon_surplus)
        up_to = max(save.time_and_step for save in saves if save.candidate.name.series == series)
        state.try_write_pruning(replace(known, first=known.first | {series: FirstPruning(rules, up_to)}))


def _anchors_in(snapshot: RunSnapshot) -> dict[str, list[Checkpoint]]:
    """Return those of each series as they lie on this disk, where that is only a node's share of each."""
    return {
        series.name: [snapshot.checkpoints[save.key] for save in anchors_of(series)]
        for series in snapshot.as_whole.series
    }


class Pruner:
    """Deletes for one volume. `keep_going` is called between steps, and returns False to stop."""

    def __init__(self, attempts: Attempts, keep_going: Callable[[], bool]) -> None:
        self._attempts, self._keep_going = attempts, keep_going
        self.stalls: dict[DiskKey, Stall] = {}
        # By disk:
        self.deleted: Counter[str] = Counter()
        self.freed: Counter[str] = Counter()
        self._synced: dict[Path, dict[str, tuple[Member, ...]]] = {}

    def sync_keepers(self, plan: RunPlan) -> None:
        """Force to disk what is to outlast the deletions, since trainers do not sync. Raises OSError."""
        snapshot, recent = plan.snapshot, time.time() - _MAY_BE_UNSYNCED_S
        keepers = [save for anchors in _anchors_in(snapshot).values() for save in anchors]
        kept = (save for key, save in snapshot.checkpoints.items() if save.usable and plan.reasons[key])
        keepers += [save for save in kept if save.candidate.changed > recent]
        synced = {keeper.key: keeper.candidate.members for keeper in keepers}
        known = self._synced.get(snapshot.path, {})
        for key, members in synced.items():
            if known.get(key) != members:
                with rights_of(snapshot.path):
                    sync_checkpoint(snapshot.checkpoints[key].candidate)
                self._keep_going()
        self._synced[snapshot.path] = synced

    def prune(self, plan: DiskPlan, runs: Mapping[Path, Run], deadline: float) -> None:
        """Make the due deletions in `runs`. Return at `deadline`, so that a long list holds nothing up."""
        disk, promised, gained = plan.disk, 0, 0
        plans = {run.snapshot.path: run for run in plan.runs}
        anchors: dict[Path, dict[str, list[Checkpoint]]] = {}
        for deletion in plan.due_deletions:
            path = deletion.checkpoint.candidate.run
            if path not in runs or not self._attempts.is_due(lock_id(path), time.time()):
                continue
            before = disk_usage(disk.path)
            try:
                if path not in anchors:
                    self.sync_keepers(plans[path])
                    anchors[path] = _anchors_in(plans[path].snapshot)
                outcome = self._delete(runs[path], plans[path], deletion.surplus, anchors[path])
            except LockBusy as busy:
                self._record_busy_lock(path, busy)
            except (Refused, OSError) as error:
                self._record_failure(deletion.surplus, error)
            else:
                self._record_success(disk, deletion, outcome)
                if deletion.surplus.waits_for_need and disk.key.limits.min_free and before:
                    promised += deletion.frees
                    gained += (disk_usage(disk.path) or before).free - before.free
                    if self._has_stalled(disk, promised, gained):
                        return
            if not self._keep_going() or time.monotonic() > deadline:
                return

    def _delete(
        self, run: Run, plan: RunPlan, surplus: Surplus, anchors: Mapping[str, list[Checkpoint]]
    ) -> _Outcome:
        save, series = surplus.checkpoint, surplus.checkpoint.candidate.name.series
        reason = why_surplus(save, plan.run.policy.keep)
        if surplus.gives_way:
            reason = "its guard copy gave way, since its room was needed"
        if surplus.awaits_mirror:
            reason += "; its room was needed before the mirror had it"
        keepers, record = anchors[series], reason
        if succession := plan.successors.get(save.key):
            keepers = list(dict.fromkeys([*keepers, plan.snapshot.checkpoints[succession.later.key]]))
            record += f"; {describe_succession(succession)}" if save.may_be_usable else ""
        sequence = plan.snapshot.last_sequence if surplus.to_trash else None
        is_in_trash = delete_checkpoint(run.state, save, keepers, record, sequence)
        run.forget(save)
        if not (save.origin or surplus.waits_for_need or is_pruned_before(plan.run, series)):
            _note_first_pruning(run.state, plan, series)
        if is_in_trash:
            reason += f"; it stays in the trash for up to {format_duration(plan.run.policy.trash)}"
        return _Outcome(reason, is_in_trash)

    def discard(self, state: StateFolder, discard: Discard, disk: DiskSnapshot) -> bool:
        """Remove an export, an unfinished copy or a save in the trash. Return False if it has to stay."""
        if not self._attempts.is_due(lock_id(state.run), time.time()):
            return False
        try:
            discard_unless_held(state, discard.folder, discard.key)
        except LockBusy as busy:
            self._record_busy_lock(state.run, busy)
        except (Refused, OSError):
            pass
        else:
            if discard.trashed:
                self._record_emptied(state, discard, discard.trashed, disk)
            return True
        return False

    def _record_emptied(
        self, state: StateFolder, discard: Discard, save: Trashed, disk: DiskSnapshot
    ) -> None:
        self.freed[str(disk.path)] += save.bytes
        message = f"it has left the trash ({format_size(save.bytes)})"
        log_event("purged", path_in(state.run, save.names[0]), message, step=save.step, bytes=save.bytes)
        if discard.pushed:
            sequence, credit = discard.pushed
            state.try_write_pruning(replace(state.last_pruning(), pushed_up_to=sequence, credit=credit))

    def _record_busy_lock(self, run: Path, busy: LockBusy) -> None:
        problem = None
        if self._attempts.count(lock_id(run)) >= _QUIET_ATTEMPTS:
            message = f"nothing in it can be deleted: {busy.filename}: {busy.strerror}"
            fix = "end the ckptd process that is suspended or hangs; other runs are not affected"
            problem = Problem(ProblemCode.RUN_LOCKED, str(run), message, fix)
        self._attempts.record(lock_id(run), time.time(), DELETE_BACKOFF, problem=problem)

    def _has_stalled(self, disk: DiskSnapshot, promised: int, gained: int) -> bool:
        if promised < _MEASURABLE_BYTES:
            return False
        earlier = self.stalls.pop(disk.key, None)
        if (gained if promised >= _UNMISTAKABLE_BYTES else abs(gained)) >= promised / 4:
            return False
        before = disk.free_plus_checkpoint_bytes
        last_pause = earlier.pause if earlier and not earlier.has_come_back(before) else 0.0
        pause = min(max(4 * last_pause, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        self.stalls[disk.key] = Stall(promised, before, pause, time.time() + pause)
        return True

    def _record_success(self, disk: DiskSnapshot, deletion: Deletion, outcome: _Outcome) -> None:
        checkpoint = deletion.checkpoint
        self._attempts.forget(lock_id(checkpoint.candidate.run))
        self.freed[str(disk.path)] += 0 if outcome.is_in_trash else deletion.frees
        if checkpoint.location is not Location.GUARD:
            self.deleted[str(disk.path)] += 1
        event = "deleted-copy" if checkpoint.location is Location.GUARD else "deleted"
        message = f"{outcome.reason} ({format_size(checkpoint.size)})"
        log_event(event, checkpoint.full_path, message, step=checkpoint.step, bytes=checkpoint.size)

    def _record_failure(self, surplus: Surplus, error: Refused | OSError) -> None:
        problem = None
        # The next listing shows what has overtaken it, and the next plan allows for that.
        is_overtaken = isinstance(error, FileNotFoundError | Overtaken)
        if not is_overtaken or self._attempts.count(surplus.deletion_id) >= _QUIET_ATTEMPTS:
            why = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
            fix = "it is tried again; check its permissions, and that no program has it open"
            path = str(surplus.checkpoint.full_path)
            problem = Problem(ProblemCode.DELETE_FAILED, path, f"cannot be deleted: {why}", fix)
        self._attempts.record(surplus.deletion_id, time.time(), DELETE_BACKOFF, problem=problem)
