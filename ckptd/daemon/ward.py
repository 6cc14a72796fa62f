"""A run in the daemon's care: who owns it, what its policy makes of it, and what has been published."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from ckptd.config.settings import Watch
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import DAMAGED
from ckptd.model.problems import Problem, ProblemCode
from ckptd.retention.forecast import once_settled
from ckptd.retention.keep_set import reasons_to_keep, to_archive
from ckptd.retention.space import SaveRate, Surplus, recent_times, save_rate
from ckptd.store import documents
from ckptd.store.deletion import empty_trash, has_leftovers, recover
from ckptd.store.holds import drop_expired
from ckptd.store.locks import OUT_OF_SPACE, Lock, lock_as_owner
from ckptd.store.volumes import Mount
from ckptd.survey.index import build_index
from ckptd.survey.problems import run_problems
from ckptd.survey.run import Run

Role = Literal["owner", "follower", "observer"]

_STALE_TEMPORARY_S = 3600.0
# Indenting takes five times the time and memory, and nobody reads a longer index by eye.
_MOST_INDENTED = 200


class Ward:
    """An owner reads, writes and deletes. An observer only reads. A follower trusts the owner."""

    def __init__(self, run: Run, policy: Watch, mount: Mount, preview: bool) -> None:
        self.run, self.policy, self.mount, self.preview = run, policy, mount, preview
        self.role: Role = "observer"
        self.series: list[Series] = []
        self.checkpoints: dict[str, Checkpoint] = {}
        self.reasons: dict[str, list[str]] = {}
        self.surplus: list[Surplus] = []
        self.unarchived: list[Surplus] = []
        self.paces: dict[str, SaveRate] = {}
        self.archived: set[str] = set()  # identities
        self.failed: dict[object, float] = {}  # when each job last did
        self.just_verified: set[str] = set()
        self.findings: list[Problem] = []
        # Obstacles that this process has met, by what it was trying to do.
        self.obstacles: dict[object, Problem] = {}
        # Rises whenever the plan is made anew, so that what follows from it can be cached.
        self.revision = 0
        self._judged: list[Series] | None = None
        self._lock: Lock | None = None
        self._recent: dict[str, dict[str, float]] = {}
        self._published_revision: int | None = None
        self._index_hash: int | None = None  # of what is on disk

    def update(self) -> None:
        if self.run.series is self._judged:
            return
        self._judged = self.run.series
        self.series = [once_settled(series) for series in self._judged] if self.preview else self._judged
        self.checkpoints = {each.key: each for series in self.series for each in series.checkpoints}
        self.revision += 1
        self.reasons, self.surplus, self.unarchived, self.paces = {}, [], [], {}
        for series in self.series:
            self._plan(series)
        self.findings = list(run_problems(self.run, self.policy, self.reasons))
        self.claim()

    def reconsider(self) -> None:
        self._judged = None

    def look_at_the_clock(self) -> None:
        """Only the keeping of a restored save ends with time alone."""
        if any(each.restored_at is not None and self.reasons[key] for key, each in self.checkpoints.items()):
            self.reconsider()

    def provisional(self, and_verified: bool) -> list[Checkpoint]:
        """The saves that are kept only until others have settled or, if asked, been verified."""
        found = []
        for series in self.series if self.policy.keep.prunes and self.policy.prune != "never" else ():
            soon = once_settled(series, and_verified)
            if soon != series:
                reasons = reasons_to_keep(soon, self.policy, time.time())
                found += [
                    each for each in series.checkpoints if self.reasons[each.key] and not reasons[each.key]
                ]
        return found

    def claim(self) -> None:
        if self._lock and not self._lock.is_intact():
            self.release()
        if self._lock or self.preview or not (self.run.listing.has_state or self._has_a_checkpoint()):
            return
        before, self.role = self.role, "observer"
        self.obstacles.pop("claim", None)
        if self.mount.why_locks_fail and not self.policy.owner:
            fix = "set `owner: true` on exactly one instance"
            self._obstacle(
                "claim",
                ProblemCode.LOCKS_UNRELIABLE,
                f"only observed, because {self.mount.why_locks_fail}",
                fix,
            )
        elif not self.run.memory.records.error:
            self._take_lock()
        if self.role != before:
            self.revision += 1
            self.tidy()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock, self.role = None, "observer"
        self._published_revision = self._index_hash = None

    def tidy(self) -> None:
        """Finish what a crash or a busy file left behind."""
        if self.role != "owner" or self.run.memory.records.error:
            return
        state = self.run.state
        try:
            if has_leftovers(state):
                recover(state)
                empty_trash(state)
                state.remove_stale_temporaries(time.time() - _STALE_TEMPORARY_S)
            for key in self.run.candidates if self.run.memory.has_expired_holds else ():
                drop_expired(state, key)
            self.obstacles.pop("tidy", None)
        except OSError as error:
            message = f"{error.filename} cannot be cleared away: {error.strerror}"
            self._obstacle(
                "tidy",
                ProblemCode.CLEANUP_FAILED,
                message,
                "it is tried again; close any program that has it open",
            )
        if not os.path.lexists(state.index):
            self._published_revision = self._index_hash = None

    def publish(self, leaving: Collection[str] = ()) -> None:
        is_current = self._published_revision == self.revision and not leaving
        if is_current or self.role != "owner" or self.run.memory.records.error:
            return
        state, self._published_revision = self.run.state, None
        indent = 1 if len(self.checkpoints) <= _MOST_INDENTED else None
        content = documents.encode(build_index(self.run, self.reasons, leaving), indent)
        try:
            if self._index_hash is None:
                documents.replace_if_different(state.options, documents.encode(self.run.view))
            if self._index_hash != hash(content):
                documents.replace_if_different(state.index, content)
            self._index_hash = hash(content)
            self.run.remember()
        except OSError as error:
            if self._index_hash != hash(content):
                # No index is better than one that names a save which is gone.
                with suppress(OSError):
                    state.index.unlink()
                self._index_hash = None
            message = f"{state.path} cannot be written: {error.strerror}"
            fix = "make room, or run ckptd as the user who trains; `ckptd resume` works without the index"
            self._obstacle("publish", ProblemCode.CANNOT_WRITE, message, fix)
        else:
            self._published_revision = None if leaving else self.revision
            self.obstacles.pop("publish", None)

    def _plan(self, series: Series) -> None:
        policy = self.policy
        reasons = reasons_to_keep(series, policy, time.time())
        self.reasons |= {key: [reason.text for reason in found] for key, found in reasons.items()}
        wanted = to_archive(series, policy)
        waits = policy.disk.has_threshold and policy.prune != "always"
        for checkpoint in reversed(series.checkpoints) if policy.prune != "never" else ():
            if waits and not checkpoint.probed:
                break  # the oldest history must pay first, and a probe is quick
            if not reasons[checkpoint.key] and checkpoint.location is not Location.GUARD:
                is_owed = checkpoint.key in wanted and self.run.identity(checkpoint.key) not in self.archived
                target = self.unarchived if is_owed and not self.preview else self.surplus
                target.append(Surplus(self.run.path, series.name, checkpoint, waits))
        recent = self._recent[series.name] = recent_times(series, self._recent.get(series.name, {}))
        if pace := save_rate(series, list(recent.values())):
            self.paces[series.name] = pace

    def _has_a_checkpoint(self) -> bool:
        return any(
            c.description.has_weights or (c.state in DAMAGED and c.size) for c in self.checkpoints.values()
        )

    def _take_lock(self) -> None:
        try:
            self._lock, self.role = lock_as_owner(self.run.state), "owner"
        except BlockingIOError:
            self.role = "follower"
        except OSError as error:
            # Making room cannot wait for room, and two deleters are safe: the lock only saves them work.
            if error.errno in OUT_OF_SPACE or (self.policy.owner and self.run.state.exists()):
                self.role = "owner"
            elif os.path.isdir(self.run.path):
                message = f"only observed, because {error.filename or self.run.state.path}: {error.strerror}"
                self._obstacle(
                    "claim",
                    ProblemCode.CANNOT_OWN,
                    message,
                    "run ckptd as the user who trains, on a writable mount",
                )

    def _obstacle(self, attempt: str, code: str, message: str, fix: str) -> None:
        self.obstacles[attempt] = Problem(code, str(self.run.path), message, fix)
