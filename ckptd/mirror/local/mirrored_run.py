"""The daemon's part in one run's mirror: what it knows of it, and what the results of tasks add to that."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from ckptd.catalog.run import Run
from ckptd.events import log_event
from ckptd.mirror.local.left_out import name_left_out
from ckptd.mirror.local.link import link_to_elsewhere, new_writer, read_link, write_link
from ckptd.mirror.local.marks import adopt_marks
from ckptd.mirror.plan.commits import earlier_copies
from ckptd.mirror.plan.other_run import describe_other_run, is_of_another_run
from ckptd.model.mirror import Commit, Marks, MirrorLink, MirrorListing, MirrorPlace, MirrorView
from ckptd.model.nodes import NodeMarker
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.structs import replace
from ckptd.model.tasks import MirrorFailure, MirrorTask, Sync, Synced, TaskId, TaskResult, Upload, Uploaded
from ckptd.planner.attempts import COPY_BACKOFF, MIRROR_BACKOFF, Attempts, Backoff, mirror_id
from ckptd.planner.run_plan import RunPlan
from ckptd.rights import rights_of
from ckptd.store import journal
from ckptd.store.deletion import pause_files
from ckptd.units import format_duration, format_size

# The time that a smaller upload takes says little about the link's speed.
_MEASURABLE_BYTES = 8 << 20
# A mirror that takes no change after this many tasks in a row is not asked again at once.
_MOST_IDLE_SYNCS = 5
# A save that is still not in the mirror after this many whole uploads would not be after any number.
_MOST_UPLOADS = 3
# Pinning and unpinning prunes one save a few times. This many mean that it is sent and pruned in a loop.
_MOST_PRUNINGS = 20
# The files of all saves that the disk could send again are checked this often.
_CHECK_ALL_S = 86400.0
_GIVEN_UP = Backoff(86400.0, 86400.0)


class MirroredRun:
    """Keeps the `MirrorView` of a run that this daemon owns."""

    def __init__(self, run: Run, place: MirrorPlace, attempts: Attempts) -> None:
        self._run, self._attempts = run, attempts
        self.bytes_per_s: float | None = None
        self._uploads: Counter[int] = Counter()  # by the hash of a save's files
        self._prunings: Counter[int] = Counter()  # likewise
        self._begin(place)
        self._assigned: dict[TaskId, Upload] = {}
        self._adopted_for: RunPlan | None = None
        self._idle_syncs = 0
        self._check_all_at = 0.0

    def _begin(self, place: MirrorPlace) -> None:
        """Start with no knowledge of the mirror. A link to another place stays until this one is listed."""
        state = self._run.state
        self.view = MirrorView(place, read_link(state, place), since=time.time())
        self._is_link_stored = bool(link_to_elsewhere(state, place)) or write_link(state, self.view.link)

    def _begin_again_if_replaced(self) -> bool:
        """Forget the mirror if another run has been moved to this path, and return whether one has."""
        if self.view.listing is None or not self._is_link_stored:
            return False
        other = link_to_elsewhere(self._run.state, self.view.place)
        if is_replaced := other is not None and other.run not in ("", str(self._run.path)):
            self._begin(self.view.place)
        return is_replaced

    def refresh(self, running: Collection[TaskId], is_ending: bool, marker: NodeMarker | None) -> MirrorView:
        """Return the view, with the uploads that are under way."""
        sending = frozenset(task.key for task_id, task in self._assigned.items() if task_id in running)
        view, is_paused = self.view, bool(pause_files([self._run.path]))
        before = view.sending, view.is_ending, view.is_paused_here, view.marker
        if (sending, is_ending, is_paused, marker) != before:
            self.view = replace(
                view, sending=sending, is_ending=is_ending, is_paused_here=is_paused, marker=marker
            )
        return self.view

    def note_assigned(self, uploads: Sequence[Upload], running: Collection[TaskId]) -> None:
        """Remember the uploads that may start before the next pass, and those that have."""
        started = {task_id: task for task_id, task in self._assigned.items() if task_id in running}
        self._assigned = {task.id: task for task in uploads} | started

    def list_again(self) -> None:
        self.view = replace(self.view, is_stale=True, checked=frozenset())

    def upload_with(self, task: TaskId) -> Upload | None:
        return self._assigned.get(task)

    def adopt(self, plan: RunPlan) -> bool:
        """Take in the marks that other machines have set. Return True if the run must be listed again."""
        if plan is self._adopted_for or not (plan.mirror and plan.mirror.view.listing):
            return False
        self._adopted_for = plan
        if self._begin_again_if_replaced():
            return True
        if plan.mirror.comparison.has_gone_back:
            # Under a new name, it stays a stranger to its own commits once its sequence has passed theirs.
            self._set_link(replace(self._link(), writer=new_writer()))
            return True
        # `resume` may have restored a save since, and then the plan rests on an old link.
        if (link := self._read_link_anew()) != plan.mirror.view.link:
            self._set_link(link)
            return True
        with suppress(OSError), rights_of(self._run.path):
            link, has_changed = adopt_marks(
                self._run, plan.snapshot, plan.mirror.view, plan.mirror.comparison
            )
            if link != self.view.link:
                self._set_link(link)
            return has_changed
        return False

    def give_up_endless_uploads(self, plan: RunPlan) -> bool:
        """Stop sending the saves that the mirror keeps losing. Return True if that changes the plan."""
        if not (plan.mirror and (listing := plan.mirror.view.listing)):
            return False
        now = time.time()
        endless = [
            task
            for task in plan.mirror.tasks
            if isinstance(task, Upload)
            and self._attempts.is_due(task.id, now)
            and max(self._uploads[hash(task.commit.files)], earlier_copies(task.commit, listing))
            >= _MOST_UPLOADS
        ]
        for task in endless:
            message = (
                f"{task.commit.description.path} was sent {_MOST_UPLOADS} times and {task.place} has no "
                "sound copy of it, so it is not sent again"
            )
            fix = "check the mirror with `ckptd doctor`, remove that save's records there, and restart ckptd"
            problem = Problem(ProblemCode.MIRROR_BEHIND, str(task.run), message, fix)
            self._attempts.record(task.id, now, _GIVEN_UP, problem=problem)
        return bool(endless)

    def take_result(self, task: MirrorTask, result: TaskResult) -> None:
        if self._begin_again_if_replaced():
            return
        match task, result.mirror:
            case Sync(), Synced() as synced:
                name_left_out(self._run.state, synced.left_out)
                self._take_synced(task, synced)
            case Upload(), Uploaded(commit, seconds, left_out):
                name_left_out(self._run.state, left_out)
                self._take_uploaded(task, commit, seconds)
            case _, MirrorFailure() as failure:
                self._take_failure(task, failure)
            case _:
                self._take_failure(task, MirrorFailure("unreachable", result.error or "no answer"))

    def _take_synced(self, task: Sync, synced: Synced) -> None:
        listing, before = synced.listing, self.view.listing
        if before is None and (earlier := link_to_elsewhere(self._run.state, task.place)):
            if is_of_another_run(listing, snapshot := self._run.snapshot(), earlier):
                message, fix = describe_other_run(task.place, snapshot, f"was mirrored to {earlier.url}")
                problem = Problem(ProblemCode.MIRROR_BEHIND, str(task.run), message, fix)
                self._attempts.forget(mirror_id(task.run))
                self._attempts.record(task.id, time.time(), COPY_BACKOFF, problem=problem)
                return
            self._set_link(self.view.link)
        # An upload may have been committed after this listing was taken.
        newer = before.commits.keys() - task.known.commits.keys() if before and task.known else set()
        if before and (
            missed := {
                identifier: before.commits[identifier]
                for identifier in newer - listing.commits.keys() - listing.damaged
            }
        ):
            listing = replace(listing, commits=listing.commits | missed)
        claim = self.view.claim
        is_lost = claim and before and claim.generation in before.claims - listing.claims
        if claim and (is_lost or synced.has_lost_claim) and listing.generation <= claim.generation:
            claim = None  # the mirror was emptied or put back, and nothing is deleted there without a claim
        if synced.claim and before:  # no listing means that the view was reset while this task ran
            claim = synced.claim
        self._take_check(task, synced.listing)
        self.view = replace(self.view, listing=listing, listed_at=time.time(), claim=claim)
        self._remember({identifier: note.marks for identifier, note in synced.notes.items()})
        for deletion in (done for done in task.deletions if done.identifier in synced.deleted):
            assert task.known
            commit = task.known.commits[deletion.identifier]
            if not task.known.note_of(deletion.identifier).damage:
                self._count_pruning(hash(commit.files))
            path, message = (
                f"{task.place}/{commit.description.path}",
                f"{deletion.reason} ({format_size(commit.size)})",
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

    def _count_pruning(self, files: int) -> None:
        """Forget the uploads of a pruned save, since the mirror has not lost it."""
        self._prunings[files] += 1
        if self._prunings[files] <= _MOST_PRUNINGS:
            del self._uploads[files]

    def _take_check(self, task: Sync, listing: MirrorListing) -> None:
        """Note which saves still have their files. The view stays stale until a check finds nothing new."""
        before, checked = self.view.listing, self.view.checked
        # A mirror that has lost one save may have lost any.
        if (before and _damaged_in(listing) - _damaged_in(before)) or time.time() > self._check_all_at:
            checked, self._check_all_at = frozenset(), time.time() + _CHECK_ALL_S
        is_check = not (task.notes or task.wants_claim or task.deletions)
        if is_check and listing == task.known == before:
            self.view = replace(self.view, is_stale=False, checked=checked.union(task.checks))
        else:
            self.view = replace(self.view, is_stale=self.view.is_stale or is_check, checked=checked)

    def _take_uploaded(self, task: Upload, commit: Commit | None, seconds: float) -> None:
        self._attempts.forget(mirror_id(task.run))
        self._uploads[hash(task.commit.files)] += 1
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
        link = self._read_link_anew()
        link = replace(link, marks={k: v for k, v in (link.marks | marks).items() if v != Marks()})
        if latest and latest.order > (link.seen or (0, 0)):
            link = replace(link, seen=latest.order, seen_at_sequence=latest.manifest.place.sequence)
        self._set_link(link)

    def _read_link_anew(self) -> MirrorLink:
        """Return the stored link. If another process has changed it, drop the outdated listing or claim."""
        link, view = self._link(), self.view
        if link.writer != view.link.writer:  # the state folder was made anew
            self.view = replace(view, listing=None, claim=None)
        elif link.seen and link.seen != view.link.seen:
            # The disk has caught up with another writer, so it may take the run over again.
            is_overtaken = view.claim is not None and view.claim.generation < link.seen.generation
            self.view = replace(view, listing=None, claim=None if is_overtaken else view.claim)
        return link

    def _link(self) -> MirrorLink:
        known = self.view.link
        return read_link(self._run.state, self.view.place, known) if self._is_link_stored else known

    def _set_link(self, link: MirrorLink) -> None:
        self._is_link_stored = write_link(self._run.state, link)
        self.view = replace(self.view, link=link)


def _damaged_in(listing: MirrorListing) -> set[str]:
    return {identifier for identifier, note in listing.notes.items() if note.damage}
