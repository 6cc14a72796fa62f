"""The daemon's part in one run: whether it owns the run, and what it has written there."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.catalog.index import build_index, encode_index
from ckptd.catalog.run import Run
from ckptd.config.settings import Watch
from ckptd.engine.policy_clash import OWNER_LOCK, PolicyClash
from ckptd.model.checkpoint import Location
from ckptd.model.findings import DAMAGED
from ckptd.model.mirror import MirrorPlace
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.records import Pruning
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.planner.run_plan import RunPlan
from ckptd.planner.trash import rules_of
from ckptd.retention.watched_run import Role
from ckptd.rights import rights_of
from ckptd.store import documents
from ckptd.store.deletion import has_leftovers, recover, remove_deleted
from ckptd.store.holds import drop_expired
from ckptd.store.locks import OUT_OF_SPACE, Lock, LockBusy
from ckptd.store.restoring import clean_up_restore
from ckptd.store.volumes import Mount

_STALE_TEMPORARY_S = 3600.0


class ManagedRun:
    """Holds a run's owner lock, cleans up after crashes, and publishes the index."""

    def __init__(self, run: Run, policy: Watch, mount: Mount, mirror: MirrorPlace | None) -> None:
        self.run, self._policy, self._mount = run, policy, mount
        self.role: Role = "observer"
        self._lock: Lock | None = None
        self._clash = PolicyClash(run.path, policy, mirror)
        self._claimed_for: RunSnapshot | None = None
        self._published: RunPlan | None = None
        self._index_stamp: tuple[int, int] | None = None
        self._claim_problem: Problem | None = None
        self._cleanup_problem: Problem | None = None
        self._publish_problem: Problem | None = None

    @property
    def problems(self) -> Iterator[Problem]:
        return filter(None, (self._claim_problem, self._cleanup_problem, self._publish_problem))

    def claim(self, snapshot: RunSnapshot, is_in_full_scan: bool) -> Role:
        """Become or stay the owner if that is possible, and return the role."""
        if snapshot is self._claimed_for and not is_in_full_scan and self.role != "follower":
            return self.role
        with rights_of(self.run.path):
            return self._claim(snapshot, is_in_full_scan)

    def _claim(self, snapshot: RunSnapshot, is_in_full_scan: bool) -> Role:
        self._claimed_for, was_owner = snapshot, self.role == "owner"
        if self._lock and (snapshot.would_publish_state or not self._lock.is_intact()):
            self.release()
        if not self._lock and (snapshot.listing.has_state or _has_a_checkpoint(snapshot)):
            self.role, self._claim_problem = self._take_lock(snapshot)
        if self.role == "owner" and not snapshot.state_error and (is_in_full_scan or not was_owner):
            self.clean_up()
            self._claim_problem = self._clash.with_follower(self.run.state.path)
        return self.role

    def unload(self, plan: RunPlan) -> None:
        """Publish the plan and, if that leaves nothing to report or clear away, unload the run.

        The owner lock stays.
        """
        self.publish(plan)
        is_clean = not (has_leftovers(self.run.state) or os.path.lexists(self.run.state.restoring))
        if self._published is plan and is_clean and not any(self.problems):
            self.run.unload(plan.snapshot, plan.changes_at)
        if self.run.is_unloaded:
            self._claimed_for = self._published = None

    def release(self) -> None:
        if self._lock:
            self._lock.release()
        self._clash.withdraw()
        self._lock = self._published = None
        self.role = "observer"

    def publish(self, plan: RunPlan, leaving: Collection[str] = (), dropped: Collection[Path] = ()) -> None:
        """Write the index and the manifests.

        The index must never name what is gone, so it omits the checkpoints with the keys in `leaving` and
        the exports in `dropped` before they go.
        """
        is_final = not (leaving or dropped)
        if (plan is self._published and is_final) or self.role != "owner" or plan.snapshot.state_error:
            return
        state, snapshot, is_indexed = self.run.state, plan.snapshot, False
        if dropped:
            snapshot = replace(
                snapshot, exports={k: v for k, v in snapshot.exports.items() if k not in dropped}
            )
        try:
            documents.replace_if_different(
                state.index, encode_index(build_index(snapshot, plan.keep_texts, leaving))
            )
            is_indexed, self._index_stamp = True, _stamp(state.index)
            documents.replace_if_different(state.options, documents.encode(self.run.options))
            documents.replace_if_different(state.rules, documents.encode(self._policy.rules))
            self._forget_other_rules(snapshot.pruning)
            self.run.flush()
        except OSError as error:
            if not is_indexed:
                # No index is better than one that names a checkpoint which is gone.
                with suppress(OSError):
                    state.remove_file(state.index)
            message = f"{state.path} cannot be written: {error.strerror}"
            fix = "make room, or run ckptd as the user who trains; `ckptd resume` works without the index"
            self._published, self._publish_problem = (
                None,
                self._problem(ProblemCode.CANNOT_WRITE, message, fix),
            )
        else:
            self._published, self._publish_problem = plan if is_final else None, None

    def _forget_other_rules(self, pruning: Pruning) -> None:
        """Have an earlier rule count as a new one, should it come back."""
        rules = rules_of(self._policy) if pruning.first else ""
        if any(first.rules != rules for first in pruning.first.values()):
            stored = self.run.state.last_pruning()
            first = {series: pruning for series, pruning in stored.first.items() if pruning.rules == rules}
            self.run.state.try_write_pruning(replace(stored, first=first))

    def _take_lock(self, snapshot: RunSnapshot) -> tuple[Role, Problem | None]:
        if self._mount.why_locks_fail and not self._policy.owner:
            message = f"ckptd only reads this run, because {self._mount.why_locks_fail}"
            fix = "set `owner: true` on exactly one instance"
            return "observer", self._problem(ProblemCode.LOCKS_UNRELIABLE, message, fix)
        if snapshot.state_error:
            return "observer", None
        try:
            with suppress(LockBusy):  # a move of the state folder can wait for the next scan
                self.run.create_state()
            documents.unshare(self.run.state.path / OWNER_LOCK)
            self._lock = Lock(self.run.state.path / OWNER_LOCK)
            self._lock.sign(self._clash.signature)
        except LockBusy:
            return "follower", self._clash.with_owner(self.run.state.path)
        except OSError as error:
            # Making room cannot wait for room, and two deleters are safe: the lock only saves them work.
            if error.errno in OUT_OF_SPACE or (self._policy.owner and self.run.state.exists()):
                return "owner", None
            cause = f"{error.filename or self.run.state.path}: {error.strerror}"
            message = f"ckptd only reads this run, because it cannot write {cause}"
            fix = "run ckptd as the user who trains, on a writable mount"
            is_there = os.path.isdir(self.run.path)
            return "observer", self._problem(ProblemCode.CANNOT_OWN, message, fix) if is_there else None
        return "owner", None

    def clean_up(self) -> None:
        """Finish what a crash or a busy file left behind."""
        with rights_of(self.run.path):
            self._clean_up()

    def _clean_up(self) -> None:
        state = self.run.state
        try:
            clean_up_restore(state)
            if has_leftovers(state):
                recover(state, is_daemon=True)
                remove_deleted(state)
                state.remove_stale_temporaries(time.time() - _STALE_TEMPORARY_S)
            for folder in self.run.cache.with_expired_holds:
                drop_expired(state, folder)
            self._cleanup_problem = None
        except LockBusy:
            pass  # what looks left behind is that process's work in progress
        except OSError as error:
            message = f"{error.filename} cannot be cleared away: {error.strerror}"
            fix = "it is tried again; close any program that has it open"
            self._cleanup_problem = self._problem(ProblemCode.CLEANUP_FAILED, message, fix)
        if _stamp(state.index) != self._index_stamp:
            self._published = None

    def _problem(self, code: ProblemCode, message: str, fix: str) -> Problem:
        return Problem(code, str(self.run.path), message, fix)


def _has_a_checkpoint(snapshot: RunSnapshot) -> bool:
    """Whether the run deserves a state folder. Names alone are not enough."""
    checkpoints = [save for save in snapshot.checkpoints.values() if save.location is not Location.LINK]
    if any(save.share for save in checkpoints):
        return True
    saves = [save for save in checkpoints if not save.is_final]
    if any(save.manifest.reading is None for save in saves):
        checkpoints = saves  # only they can say that their trainer would publish the folder
    return any(save.description.has_weights or (save.state in DAMAGED and save.size) for save in checkpoints)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_mtime_ns
