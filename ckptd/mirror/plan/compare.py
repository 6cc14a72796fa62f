"""Compares a run with its mirror: which saves are in both, and what the notes of all should say."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from ckptd.history.series import mark_superseded
from ckptd.mirror.plan.commit_names import commits_as_understood
from ckptd.mirror.plan.commits import (
    after_cutoffs,
    checkpoint_for,
    has_all_of,
    identifier_of,
    is_same_save,
    sequence_at,
)
from ckptd.mirror.plan.comparison import Comparison
from ckptd.mirror.plan.notes import (
    NoteTaker,
    checkpoint_marks,
    marks_of,
    merge_marks,
    series_identifier,
    with_marks,
)
from ckptd.mirror.plan.order import SeriesPlacer
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Naming
from ckptd.model.findings import State
from ckptd.model.mirror import Commit, Marks, MirrorListing, MirrorView, Note
from ckptd.model.records import Annotation, Cutoff, deleted_annotation_key
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace


def compare(
    snapshot: RunSnapshot,
    view: MirrorView,
    other_cutoffs: Sequence[Cutoff] = (),
    counts_guard_copies: bool = True,
) -> Comparison:
    """Compare them. `other_cutoffs` are those of the run's other launches.

    Without `counts_guard_copies`, the disk counts as lacking a save of which it has only a guard copy.
    """
    listing, result, taker = view.listing or MirrorListing(), Comparison(), NoteTaker(snapshot)
    result.is_up_to_date = bool(snapshot.series)
    result.commits, result.notes = commits_as_understood(snapshot, listing)
    commits: dict[str, list[Commit]] = {series.name: [] for series in snapshot.series}
    for commit in result.commits.values():
        commits.setdefault(commit.name.series, []).append(commit)
    for name in sorted(commits):
        own = snapshot.series_named(name) or Series(name, ())
        comparer = _SeriesComparer(snapshot, view, taker, own, result)
        comparer.compare(commits[name], other_cutoffs, counts_guard_copies)
    return result


def in_order(checkpoints: Iterable[Checkpoint]) -> tuple[Checkpoint, ...]:
    """Return them the last written first, with those marked that a rollback has left behind."""
    newest_first = sorted(
        (replace(save, superseded_by=None) if save.superseded_by else save for save in checkpoints),
        key=lambda save: (save.sequence, save.position.unknown_last, save.written, save.candidate.changed),
        reverse=True,
    )
    return tuple(mark_superseded(newest_first))


class _SeriesComparer:
    """Adds one series to a comparison."""

    def __init__(
        self, snapshot: RunSnapshot, view: MirrorView, taker: NoteTaker, own: Series, result: Comparison
    ) -> None:
        self._snapshot, self._view, self._taker, self._result = snapshot, view, taker, result
        self._listing, self._name = view.listing or MirrorListing(), own.name
        self._own = [save for save in own.checkpoints if save.location is not Location.LINK]
        self._links = own.at(Location.LINK)
        identifier = series_identifier(own.name)
        stored = self._listing.note_of(identifier)
        before = self._marks_last_seen(identifier)
        self._said = (
            merge_marks(marks_of(own.annotation), before, stored.marks) if self._own else stored.marks
        )
        if self._own:
            # Only a disk that has known of a pause can lift it.
            is_paused = view.is_paused_here or (stored.marks.paused and not (before and before.paused))
            self._said = replace(self._said, paused=is_paused)
            result.notes[identifier] = Note(self._said)
        self._new_cutoffs = set(self._said.cutoffs) - set(marks_of(own.annotation).cutoffs)
        self._marks: dict[str, Marks] = {}  # by key
        self._represented: set[str] = set()  # the commits for which a checkpoint on the disk stands

    def compare(
        self, commits: list[Commit], other_cutoffs: Sequence[Cutoff], counts_guard_copies: bool
    ) -> None:
        self._pair(commits, (*self._said.cutoffs, *other_cutoffs), counts_guard_copies)
        self._mark_unsent()
        stored = in_order(map(self._checkpoint, commits))
        SeriesPlacer(self._own, stored, self._view, self._result).place()
        only_stored = [save for save in stored if identifier_of(save) not in self._represented]
        together = in_order([*map(self._in_its_place, self._own), *self._links, *only_stored])
        self._result.together.append(Series(self._name, together))
        if stored:
            self._result.stored.append(Series(self._name, stored))

    def _marks_last_seen(self, identifier: str) -> Marks | None:
        """Return what the disk and the mirror last agreed on. A note that is lost has taken nothing back."""
        seen = self._view.link.marks.get(identifier)
        is_lost = seen and identifier not in self._listing.notes
        return self._listing.note_of(identifier).marks if is_lost else seen

    def _note_of(self, identifier: str) -> Note:
        return self._result.notes.get(identifier) or self._listing.note_of(identifier)

    def _pair(self, commits: list[Commit], cutoffs: Sequence[Cutoff], counts_guard_copies: bool) -> None:
        """Find the commits that are of saves on the disk, and bring the notes of all up to date."""
        result, by_entry = self._result, defaultdict(list)
        for checkpoint in sorted(self._own, key=lambda save: save.location is not Location.RUN):
            for name in checkpoint.as_whole.names:
                by_entry[name].append(checkpoint)
        for commit in sorted(commits, key=lambda commit: (commit.order, commit.committed)):
            identifier, stored = commit.identifier, self._note_of(commit.identifier)
            if not (same := [save for save in by_entry[commit.entries[0]] if is_same_save(save, commit)]):
                marks = self._with_twins_verdict(self._with_late_rejection(stored.marks, commit), commit)
                marks = after_cutoffs(marks, cutoffs, commit)
                if marks != stored.marks:
                    result.notes[identifier] = replace(stored, marks=marks)
                continue
            first, before = same[0], self._marks_last_seen(identifier)
            result.on_disk[identifier] = first
            result.orders |= {save.key: commit.order for save in same}
            if identifier in self._listing.damaged:
                continue
            # Its files may show only once they are read that an annotation is about them.
            is_known = first.probed and not first.awaits_digest
            note = stored
            if is_known:
                note = self._taker.note_of(first, before, stored, commit.writer == self._view.link.writer)
                note = replace(note, marks=after_cutoffs(note.marks, cutoffs, commit))
                result.notes[identifier], self._marks[first.key] = note, note.marks
            for other in same if not note.damage else ():
                if has_all_of(commit, other):
                    result.mirrored[other.key] = identifier
                is_sound = (
                    other.state in (State.GOOD, State.UNVERIFIED)
                    and other.location is not Location.QUARANTINE
                )
                # One that has lost the optimizer which every save overwrites is no longer what was committed.
                has_as_much = other.resumable or not commit.description.resumable or not other.probed
                counts = not other.origin or (counts_guard_copies and not other.is_withdrawn)
                if is_sound and has_as_much and counts:
                    self._represented.add(identifier)

    def _mark_unsent(self) -> None:
        """Apply the cutoffs that this disk has just learnt of to its saves that have no commit."""
        for save in self._own if self._new_cutoffs else ():
            if save.key not in self._marks and save.location is not Location.QUARANTINE:
                marks = after_cutoffs(checkpoint_marks(save), self._new_cutoffs, save)
                if marks.rejected != save.rejected:
                    self._marks[save.key] = self._result.unsent_marks[save.key] = marks

    def _with_late_rejection(self, marks: Marks, commit: Commit) -> Marks:
        """Add the rejection of a save that left the disk before the mirror was told."""
        keys = deleted_annotation_key(commit.signature or ""), *commit.entries
        for said in filter(None, map(self._snapshot.annotations.get, keys)):
            # Saves of a mostly frozen model can share a signature, so a digest decides where there is one.
            is_about_it = (
                said.identity == commit.identity
                if said.identity
                else said.signature == (commit.signature or "")
            )
            if is_about_it and said.rejected and said.judged_at >= marks.judged_at:
                return replace(marks, rejected=said.rejected, judged_at=said.judged_at)
        return marks

    def _with_twins_verdict(self, marks: Marks, commit: Commit) -> Marks:
        """Give a fixed name the later rejection or acceptance that the disk has for the same save."""
        if commit.name.naming is Naming.FIXED:
            twin = self._marks_of_sound_saves.get((commit.identity, commit.step))
            if twin and twin.judged_at > marks.judged_at:
                return replace(marks, rejected=twin.rejected, judged_at=twin.judged_at)
        return marks

    @cached_property
    def _marks_of_sound_saves(self) -> dict[tuple[str | None, int | None], Marks]:
        """By identity and step. Of a save with several names, the one that was judged last counts."""
        sound = [save for save in self._own if save.annotation and save.state is State.GOOD]
        sound.sort(key=lambda save: checkpoint_marks(save).judged_at)
        return {(save.manifest.identity, save.step): checkpoint_marks(save) for save in sound}

    def _checkpoint(self, commit: Commit) -> Checkpoint:
        is_note_damaged = commit.identifier in self._listing.damaged
        checkpoint = checkpoint_for(
            self._snapshot.path, commit, self._note_of(commit.identifier), is_note_damaged
        )
        return self._with_open_suspicions(checkpoint)

    def _in_its_place(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = replace(checkpoint, sequence=sequence_at(self._result.orders[checkpoint.key]))
        if (marks := self._marks.get(checkpoint.key)) and marks != checkpoint_marks(checkpoint):
            annotation = with_marks(checkpoint.annotation or Annotation(checkpoint.key), marks)
            checkpoint = replace(checkpoint, annotation=annotation, metrics=checkpoint.metrics | marks.scores)
        return self._with_open_suspicions(checkpoint)

    def _with_open_suspicions(self, checkpoint: Checkpoint) -> Checkpoint:
        """Drop those that were accepted, and date the others by this order. Each arose no later than it."""
        if not checkpoint.suspicions:
            return checkpoint
        still_open = (
            suspicion
            for suspicion in checkpoint.suspicions
            if suspicion.identifier not in self._said.accepted
        )
        dated = tuple(replace(suspicion, sequence=checkpoint.sequence) for suspicion in still_open)
        return replace(checkpoint, suspicions=() if checkpoint.is_set_aside else dated)
