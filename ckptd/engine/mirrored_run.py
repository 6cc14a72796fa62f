"""The daemon's part in one run's mirror: what it knows of it, and what the results of tasks add to that."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from ckptd.catalog.mirror_marks import adopt_marks
from ckptd.catalog.run import Run
from ckptd.engine.events import log_event
from ckptd.model.mirror import Commit, Marks, MirrorLink, MirrorPlace, MirrorView
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.tasks import MirrorFailure, MirrorTask, Sync, Synced, TaskId, TaskResult, Upload, Uploaded
from ckptd.planner.attempts import COPY_BACKOFF, MIRROR_BACKOFF, Attempts, mirror_id
from ckptd.planner.run_plan import RunPlan
from ckptd.store import journal
from ckptd.store.deletion import pause_files
from ckptd.store.mirror_link import read_link, write_link
from ckptd.units import format_duration, format_size

# The time that a smaller upload takes says little about the link's speed.
_MEASURABLE_BYTES = 8 << 20
# A mirror that takes no change after this many tasks in a row is not asked again at once.
_MOST_IDLE_SYNCS = 5


class MirroredRun:
    """Keeps the `MirrorView` of a run that this daemon owns."""

    def __init__(self, run: Run, place: MirrorPlace, attempts: Attempts) -> None:
        self._run, self._attempts = run, attempts
        self.view = MirrorView(place, read_link(run.state, place), since=time.time())
        self.bytes_per_s: float | None = None
        self._is_link_stored = write_link(run.state, self.view.link)
        self._assigned: dict[TaskId, Upload] = {}
        self._adopted_for: RunPlan | None = None
        self._idle_syncs = 0

    def refresh(self, running: Collection[TaskId], is_ending: bool) -> MirrorView:
        """Return the view, with the uploads that are under way."""
        sending = frozenset(task.key for each, task in self._assigned.items() if each in running)
        view, is_paused = self.view, bool(pause_files([self._run.path]))
        if (sending, is_ending, is_paused) != (view.sending, view.is_ending, view.is_paused_here):
            self.view = replace(view, sending=sending, is_ending=is_ending, is_paused_here=is_paused)
        return self.view

    def note_assigned(self, uploads: Sequence[Upload], running: Collection[TaskId]) -> None:
        """Remember the uploads that may start before the next pass, and those that have."""
        started = {each: task for each, task in self._assigned.items() if each in running}
        self._assigned = {task.id: task for task in uploads} | started

    def list_again(self) -> None:
        self.view = replace(self.view, is_stale=True)

    def upload_with(self, task: TaskId) -> Upload | None:
        return self._assigned.get(task)

    def adopt(self, plan: RunPlan) -> bool:
        """Take in the marks that other machines have set. Return True if the run must be listed again."""
        if plan is self._adopted_for or not (plan.mirror and plan.mirror.view.listing):
            return False
        self._adopted_for = plan
        # `resume` may have restored a save since, and then the plan rests on an old link.
        if (link := self._link()) != plan.mirror.view.link:
            if link.seen and link.seen != self.view.link.seen:
                # The disk has caught up with another writer, so it may take the run over again.
                claim = self.view.claim
                is_overtaken = claim is not None and claim.generation < link.seen.generation
                self.view = replace(self.view, listing=None, claim=None if is_overtaken else claim)
            self._set_link(link)
            return True
        with suppress(OSError):
            link, has_changed = adopt_marks(
                self._run, plan.snapshot, plan.mirror.view, plan.mirror.comparison
            )
            if link != self.view.link:
                self._set_link(link)
            return has_changed
        return False

    def take_result(self, task: MirrorTask, result: TaskResult) -> None:
        match task, result.mirror:
            case Sync(), Synced() as synced:
                self._take_synced(task, synced)
            case Upload(), Uploaded(commit, seconds):
                self._take_uploaded(task, commit, seconds)
            case _, MirrorFailure() as failure:
                self._take_failure(task, failure)
            case _:
                self._take_failure(task, MirrorFailure("unreachable", result.error or "no answer"))

    def _take_synced(self, task: Sync, synced: Synced) -> None:
        listing, before = synced.listing, self.view.listing
        # An upload may have been committed after this listing was taken.
        newer = before.commits.keys() - task.known.commits.keys() if before and task.known else set()
        if before and (missed := {each: before.commits[each] for each in newer - listing.commits.keys()}):
            listing = replace(listing, commits=listing.commits | missed)
        self.view = replace(
            self.view,
            listing=listing,
            listed_at=time.time(),
            is_stale=task.known is None,
            claim=synced.claim or self.view.claim,
        )
        self._remember({identifier: note.marks for identifier, note in synced.notes.items()})
        for each in (each for each in task.deletions if each.identifier in synced.deleted):
            assert task.known
            commit = task.known.commits[each.identifier]
            path, message = (
                f"{task.place}/{commit.description.path}",
                f"{each.reason} ({format_size(commit.size)})",
            )
            log_event("deleted-in-mirror", path, message, step=commit.step, bytes=commit.size)
        is_idle = listing == task.known and bool(task.notes or task.deletions)
        self._idle_syncs = self._idle_syncs + 1 if is_idle else 0
        self._attempts.forget(task.id)
        self._attempts.forget(mirror_id(task.run))
        if self._idle_syncs >= _MOST_IDLE_SYNCS:
            self._take_failure(
                task, MirrorFailure("other", f"{task.place} does not take changes to its records")
            )

    def _take_uploaded(self, task: Upload, commit: Commit | None, seconds: float) -> None:
        self._attempts.forget(mirror_id(task.run))
        # Should the mirror drop it again, that is no reason to send it without end.
        self._attempts.record(task.id, time.time(), MIRROR_BACKOFF, succeeded=True)
        if not (commit and (listing := self.view.listing)):
            self.view = replace(self.view, listing=None)
            return
        # It is listed again all the same, since another writer may have come.
        listing = replace(listing, commits=listing.commits | {commit.identifier: commit})
        self.view = replace(self.view, listing=listing, is_stale=True, overwritten_in_a_row=0)
        self._remember({commit.identifier: commit.note.marks}, commit if task.is_ahead else None)
        if commit.size >= _MEASURABLE_BYTES:
            self.bytes_per_s = commit.size / seconds
        message = f"to {task.place} ({format_size(commit.size)} in {format_duration(seconds)})"
        log_event(
            "mirrored", task.run / commit.description.path, message, step=commit.step, bytes=commit.size
        )
        journal.record(self._run.state, "mirrored", commit.entries, f"to {task.place}", commit.step)

    def _take_failure(self, task: MirrorTask, failure: MirrorFailure) -> None:
        path, now = str(task.run), time.time()
        if failure.cause == "unreachable":
            fix = "check the URL and any credentials; it is tried again, and training goes on"
            problem = Problem(ProblemCode.MIRROR_UNREACHABLE, path, failure.message, fix)
            self._attempts.record(mirror_id(task.run), now, MIRROR_BACKOFF, problem=problem)
        elif failure.cause == "overwritten":
            self.view = replace(
                self.view, was_overwritten=True, overwritten_in_a_row=self.view.overwritten_in_a_row + 1
            )
            log_event("not-mirrored", path, f"{failure.message}; a guard copy would have kept it")
            self._attempts.record(task.id, now, MIRROR_BACKOFF)
        else:
            fix = "it is tried again; `ckptd verify` checks a save, and `ckptd doctor` the mirror"
            problem = Problem(ProblemCode.MIRROR_BEHIND, path, failure.message, fix)
            self._attempts.record(task.id, now, COPY_BACKOFF, problem=problem)

    def _remember(self, marks: dict[str, Marks], latest: Commit | None = None) -> None:
        """Record the marks that the mirror has taken, and the latest save if that came from here."""
        link = self._link()
        link = replace(link, marks={k: v for k, v in (link.marks | marks).items() if v != Marks()})
        if latest and latest.order > (link.seen or (0, 0)):
            link = replace(link, seen=latest.order, seen_at_sequence=latest.manifest.place.sequence)
        self._set_link(link)

    def _link(self) -> MirrorLink:
        known = self.view.link
        return read_link(self._run.state, self.view.place, known) if self._is_link_stored else known

    def _set_link(self, link: MirrorLink) -> None:
        self._is_link_stored = write_link(self._run.state, link)
        self.view = replace(self.view, link=link)
