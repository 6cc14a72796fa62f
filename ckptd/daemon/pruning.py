"""Carries out a pool's plan, and stops when deleting gives no space back."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptd.daemon.log import log_event
from ckptd.daemon.pools import Pool
from ckptd.daemon.ward import Ward
from ckptd.history.selection import anchors_of
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Candidate, Member
from ckptd.model.problems import Problem, ProblemCode
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.space import Deletion, SpacePlan
from ckptd.store import journal
from ckptd.store.deletion import delete_save, pause_file, sync_checkpoint
from ckptd.store.holds import Overtaken, Refused
from ckptd.store.quarantine import delete_quarantined
from ckptd.units import format_size

# Below this, rounding hides whether space came back. Above the second, other writers cannot.
_MEASURABLE_BYTES, _UNMISTAKABLE_BYTES = 32 << 10, 64 << 20
_FIRST_WAIT_S, _LONGEST_WAIT_S = 60.0, 86400.0
# Older data has been written back by the kernel.
_MAY_BE_UNSYNCED_S = 3600.0
_RETRY_S = 60.0
_TRIES = 20


@dataclass
class Stall:
    """Ends at once if the next listing shows that a trainer took the space as it came back."""

    promised: int
    free_and_listed: int  # before the deletions
    wait: float
    since: float

    def has_come_back(self, free_and_listed: int) -> bool:
        return free_and_listed >= self.free_and_listed - 0.75 * self.promised

    def is_over(self, pool: Pool) -> bool:
        return self.has_come_back(pool.free_and_listed) or time.monotonic() > self.since + self.wait


class Pruner:
    def __init__(self, progress: Callable[[], None]) -> None:
        self._progress = progress
        self.stall: Stall | None = None
        self.deleted = self.freed = 0
        self._synced: dict[Path, dict[str, tuple[Member, ...]]] = defaultdict(dict)
        self._refused: dict[tuple[Path, str], float] = {}
        self._overtaken: Counter[Path] = Counter()

    def possible(self, pool: Pool, plan: SpacePlan) -> list[Deletion]:
        now = time.monotonic()
        self._refused = {save: until for save, until in self._refused.items() if until > now}
        is_stalled = self.stall and not self.stall.is_over(pool)
        paused = {run for run in {each.surplus.run for each in plan.deletions} if pause_file(run)}
        return [
            each
            for each in plan.deletions
            if not (is_stalled and each.surplus.waits_for_need)
            and each.surplus.run not in paused
            and (each.surplus.run, each.surplus.checkpoint.key) not in self._refused
        ]

    def prune(self, pool: Pool, deletions: list[Deletion], seconds: float) -> None:
        """Returns after about `seconds`, so that a long list holds nothing else up."""
        wards = {ward.run.path: ward for ward in pool.wards}
        leaving: dict[Path, set[str]] = defaultdict(set)
        for each in deletions:
            leaving[each.surplus.run].add(each.surplus.checkpoint.key)
        anchors: dict[Path, dict[str, list[Candidate]]] = {}
        before = pool.free_and_listed
        deadline, promised, gained = time.monotonic() + seconds, 0, 0
        for each in deletions:
            ward, checkpoint = wards[each.surplus.run], each.surplus.checkpoint
            try:
                if ward.run.path not in anchors:
                    ward.publish(leaving[ward.run.path])
                    anchors[ward.run.path] = self._sync_keepers(ward)
                pool.measure(pool.space.used_by_runs)
                free = pool.space.free
                self._delete(ward, checkpoint, anchors[ward.run.path].get(each.surplus.series, []))
            except (Refused, OSError) as error:
                self._refuse(ward, checkpoint, error)
                continue
            self.deleted, self.freed = self.deleted + 1, self.freed + each.frees
            pool.measure(pool.space.used_by_runs - each.frees)
            self._progress()
            if each.surplus.waits_for_need and pool.disk.min_free:
                promised, gained = promised + each.frees, gained + pool.space.free - free
                if self._has_stalled(promised, gained, before):
                    return
            if time.monotonic() > deadline:
                return

    def _has_stalled(self, promised: int, gained: int, before: int) -> bool:
        if promised < _MEASURABLE_BYTES:
            return False
        if (gained if promised >= _UNMISTAKABLE_BYTES else abs(gained)) >= promised / 4:
            self.stall = None
            return False
        earlier = self.stall.wait if self.stall and not self.stall.has_come_back(before) else 0.0
        self.stall = Stall(
            promised, before, min(max(4 * earlier, _FIRST_WAIT_S), _LONGEST_WAIT_S), time.monotonic()
        )
        return True

    def _sync_keepers(self, ward: Ward) -> dict[str, list[Candidate]]:
        """Returns each series' anchors."""
        run, recent = ward.run, time.time() - _MAY_BE_UNSYNCED_S
        anchors = {
            series.name: [run.candidates[each.key] for each in anchors_of(series)] for series in ward.series
        }
        keepers = [
            run.candidates[key] for key, each in ward.checkpoints.items() if each.usable and ward.reasons[key]
        ]
        known, synced = self._synced[run.path], {}
        for save in (
            *(each for saves in anchors.values() for each in saves),
            *(k for k in keepers if k.changed > recent),
        ):
            if save.key not in synced and known.get(save.key) != save.members:
                sync_checkpoint(save)
                self._progress()
            synced[save.key] = save.members
        self._synced[run.path] = synced
        return anchors

    def _delete(self, ward: Ward, checkpoint: Checkpoint, anchors: list[Candidate]) -> None:
        run, reason = ward.run, why_surplus(checkpoint, ward.policy.keep)
        identity = run.identity(checkpoint.key)

        def record(names: tuple[str, ...]) -> None:
            entry = journal.JournalEntry(
                time.time(), "deleted", names, reason, checkpoint.step, checkpoint.size, identity
            )
            journal.append(run.state, entry)

        if checkpoint.location is Location.QUARANTINE:
            item = next(
                item for item in run.memory.records.quarantined if item.checkpoint.key == checkpoint.key
            )
            delete_quarantined(run.state, item)
            with suppress(OSError):
                record(item.checkpoint.names)
        else:
            victim = run.candidates[checkpoint.key]
            delete_save(run.state, victim, anchors, lambda: record(victim.entries))
            run.memory.pruned().update(filter(None, [identity]))
            run.memory.forget(checkpoint.key)
        ward.obstacles.pop("delete", None)
        self._overtaken.pop(run.path / checkpoint.path, None)
        message = f"{reason} ({format_size(checkpoint.size)})"
        log_event("deleted", run.path / checkpoint.path, message, step=checkpoint.step, bytes=checkpoint.size)

    def _refuse(self, ward: Ward, checkpoint: Checkpoint, error: Refused | OSError) -> None:
        path = ward.run.path / checkpoint.path
        self._overtaken[path] += 1
        if isinstance(error, FileNotFoundError | Overtaken) and self._overtaken[path] <= _TRIES:
            # The next listing shows why, and the next plan allows for it.
            self._refused[ward.run.path, checkpoint.key] = time.monotonic() + 0.2
            return
        self._refused[ward.run.path, checkpoint.key] = time.monotonic() + _RETRY_S
        why = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
        fix = "it is tried again; check its permissions, and that no program has it open"
        ward.obstacles["delete"] = Problem(
            ProblemCode.DELETE_FAILED, str(path), f"cannot be deleted: {why}", fix
        )
