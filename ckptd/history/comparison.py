"""Compares a run with its mirror, and puts the saves of both into one order.

A save that is in the mirror has its commit's order. Those that the disk has written since come after them,
unless another machine has gone on from there in the meantime.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ckptd.history.commit_names import commits_as_understood
from ckptd.history.commits import (
    after_cutoffs,
    checkpoint_for,
    has_all_of,
    identifier_of,
    is_same_save,
    sequence_at,
)
from ckptd.history.mirror_notes import NoteTaker, marks_of, merge_marks, series_identifier, with_marks
from ckptd.history.selection import has_trained_longer, is_on_current_branch
from ckptd.history.series import mark_superseded
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.model.mirror import Commit, Marks, MirrorListing, MirrorView, Note, Order
from ckptd.model.records import Annotation, Cutoff, deleted_annotation_key
from ckptd.model.snapshot import RunSnapshot

_LEFT_BEHIND = "another machine started afresh without it, and it does not say its step"


@dataclass
class Comparison:
    """A run and its mirror. Commits go by their identifiers, and the disk's checkpoints by their keys."""

    together: list[Series] = field(default_factory=list)  # a save that is in both appears as the disk's
    stored: list[Series] = field(default_factory=list)  # only the commits
    commits: dict[str, Commit] = field(default_factory=dict)  # as their names are understood now
    on_disk: dict[str, Checkpoint] = field(default_factory=dict)  # by commit
    mirrored: dict[str, str] = field(default_factory=dict)  # by key, the commit that has all its files
    orders: dict[str, Order] = field(default_factory=dict)  # by key
    ahead: set[str] = field(default_factory=set)  # the keys of those that are later than all commits
    notes: dict[str, Note] = field(default_factory=dict)  # as they should be, those of series too
    # The disk has saves of its own, but another machine has written later ones.
    is_overtaken: bool = False
    # The latest commit of each series is from this disk or on it, or the disk has gone beyond it.
    is_up_to_date: bool = True


def compare(snapshot: RunSnapshot, view: MirrorView, other_cutoffs: Sequence[Cutoff] = ()) -> Comparison:
    """Compare them. `other_cutoffs` are those of the run's other launches."""
    listing, result, taker = view.listing or MirrorListing(), Comparison(), NoteTaker(snapshot)
    result.commits, result.notes = commits_as_understood(snapshot, listing)
    commits: dict[str, list[Commit]] = {series.name: [] for series in snapshot.series}
    for commit in result.commits.values():
        commits.setdefault(commit.name.series, []).append(commit)
    for name in sorted(commits):
        own = snapshot.series_named(name) or Series(name, ())
        comparer = _SeriesComparer(snapshot, view, taker, own, result)
        comparer.compare(commits[name], other_cutoffs)
    return result


def in_order(checkpoints: Iterable[Checkpoint]) -> tuple[Checkpoint, ...]:
    """Return them the last written first, with those marked that a rollback has left behind."""
    newest_first = sorted(
        (replace(each, superseded_by=None) if each.superseded_by else each for each in checkpoints),
        key=lambda each: (each.sequence, each.position or (math.inf,), each.written, each.candidate.changed),
        reverse=True,
    )
    return tuple(mark_superseded(newest_first))


def _has_come_as_far(one: Checkpoint, other: Checkpoint) -> bool:
    pairs = ((one.step, other.step), (one.epoch, other.epoch))
    return next((own >= others for own, others in pairs if own is not None and others is not None), False)


class _SeriesComparer:
    """Adds one series to a comparison."""

    def __init__(
        self, snapshot: RunSnapshot, view: MirrorView, taker: NoteTaker, own: Series, result: Comparison
    ) -> None:
        self._snapshot, self._view, self._taker, self._result = snapshot, view, taker, result
        self._listing, self._name = view.listing or MirrorListing(), own.name
        self._own = [each for each in own.checkpoints if each.location is not Location.LINK]
        self._links = own.at(Location.LINK)
        identifier = series_identifier(own.name)
        stored = self._listing.note_of(identifier)
        before = view.link.marks.get(identifier)
        self._said = (
            merge_marks(marks_of(own.annotation), before, stored.marks) if self._own else stored.marks
        )
        if self._own:
            result.notes[identifier] = Note(self._said)
        self._marks: dict[str, Marks] = {}  # by key
        self._represented: set[str] = set()  # the commits for which a checkpoint on the disk stands

    def compare(self, commits: list[Commit], other_cutoffs: Sequence[Cutoff]) -> None:
        self._pair(commits, (*self._said.cutoffs, *other_cutoffs))
        stored = in_order(map(self._checkpoint, commits))
        self._place(stored)
        only_stored = [each for each in stored if identifier_of(each) not in self._represented]
        together = in_order([*map(self._in_its_place, self._own), *self._links, *only_stored])
        self._result.together.append(Series(self._name, together))
        if stored:
            self._result.stored.append(Series(self._name, stored))

    def _note_of(self, identifier: str) -> Note:
        return self._result.notes.get(identifier) or self._listing.note_of(identifier)

    def _pair(self, commits: list[Commit], cutoffs: Sequence[Cutoff]) -> None:
        """Find the commits that are of saves on the disk, and bring the notes of all up to date."""
        result, by_entry = self._result, defaultdict(list)
        for checkpoint in sorted(self._own, key=lambda each: each.location is not Location.RUN):
            for name in checkpoint.names:
                by_entry[name].append(checkpoint)
        for commit in sorted(commits, key=lambda each: (each.order, each.committed)):
            identifier, stored = commit.identifier, self._note_of(commit.identifier)
            if not (same := [each for each in by_entry[commit.entries[0]] if is_same_save(each, commit)]):
                marks = after_cutoffs(self._with_late_rejection(stored.marks, commit), cutoffs, commit)
                if marks != stored.marks:
                    result.notes[identifier] = replace(stored, marks=marks)
                continue
            first, before = same[0], self._view.link.marks.get(identifier)
            result.on_disk[identifier] = first
            result.orders |= {each.key: commit.order for each in same}
            if identifier in self._listing.damaged:
                continue
            # Its files may show only once they are read that an annotation is about them.
            is_known = first.probed and not first.awaits_digest
            note = stored
            if is_known:
                note = self._taker.note_of(first, before, stored, commit.writer == self._view.link.writer)
                note = replace(note, marks=after_cutoffs(note.marks, cutoffs, commit))
                result.notes[identifier], self._marks[first.key] = note, note.marks
            for each in same if not note.damage else ():
                if has_all_of(commit, each):
                    result.mirrored[each.key] = identifier
                is_sound = (
                    each.state in (State.GOOD, State.UNVERIFIED) and each.location is not Location.QUARANTINE
                )
                # One that has lost the optimizer which every save overwrites is no longer what was committed.
                has_as_much = each.resumable or not commit.description.resumable or not each.probed
                if is_sound and has_as_much:
                    self._represented.add(identifier)

    def _with_late_rejection(self, marks: Marks, commit: Commit) -> Marks:
        """Add the rejection of a save that left the disk before the mirror was told."""
        keys = deleted_annotation_key(commit.signature or ""), commit.manifest.key
        for said in filter(None, map(self._snapshot.annotations.get, keys)):
            is_about_it = said.identity == commit.identity or said.signature == (commit.signature or "")
            if is_about_it and said.rejected and said.judged_at >= marks.judged_at:
                return replace(marks, rejected=said.rejected, judged_at=said.judged_at)
        return marks

    def _checkpoint(self, commit: Commit) -> Checkpoint:
        is_note_damaged = commit.identifier in self._listing.damaged
        checkpoint = checkpoint_for(
            self._snapshot.path, commit, self._note_of(commit.identifier), is_note_damaged
        )
        return self._with_open_suspicions(checkpoint)

    def _place(self, stored: Sequence[Checkpoint]) -> None:
        """Give an order to each checkpoint on the disk that has no commit."""
        result, commits = self._result, self._result.commits
        latest = next((each for each in stored if each.usable), None)
        rival = commits[identifier_of(latest)] if latest else None
        paired = [index for index, each in enumerate(self._own) if each.key in result.orders]
        since, is_ahead = self._own[: min(paired, default=None)], False
        is_own = rival is None or rival.writer == self._view.link.writer or rival.identifier in result.on_disk
        for each in reversed(since):
            if is_ahead := is_ahead or not (latest and rival) or self._is_ahead(each, latest, rival):
                result.ahead.add(each.key)
                result.orders[each.key] = self._order_ahead(each, rival)
            elif rival:
                start = Order(rival.order.generation, 0)
                result.orders[each.key] = self._order_before(each, rival.order, stored) if is_own else start
        if (
            is_ahead
            and rival
            and not is_own
            and not self._has_seen(rival)
            and (rival.step, rival.epoch) == (None, None)
        ):
            # No step will ever show that the new start has passed it.
            note = self._note_of(rival.identifier)
            result.notes[rival.identifier] = replace(
                note, doubts=tuple(dict.fromkeys([*note.doubts, _LEFT_BEHIND]))
            )
        if not (is_own or is_ahead):
            result.is_up_to_date = False
            newest = next((each for each in self._own if each.usable), None)
            result.is_overtaken |= newest is not None and self._counts_as_older(newest)
        limit = Order(0, 0)
        for each in self._own[len(since) :]:
            if each.key in result.orders:
                limit = result.orders[each.key]
            else:
                result.orders[each.key] = self._order_before(each, limit, stored)

    def _counts_as_older(self, checkpoint: Checkpoint) -> bool:
        """Whether it has been put at the very start of another writer's generation."""
        order = self._result.orders.get(checkpoint.key)
        return order is not None and order.sequence == 0

    def _is_ahead(self, checkpoint: Checkpoint, latest: Checkpoint, rival: Commit) -> bool:
        """Whether it was written after `latest`, the mirror's latest save, whose commit is `rival`."""
        link, is_later = self._view.link, checkpoint.written > rival.written
        if rival.writer == link.writer:
            further = (checkpoint.sequence, checkpoint.position or ()) > (
                rival.manifest.place.sequence,
                rival.position or (),
            )
            return further or (is_later and not has_trained_longer(latest, checkpoint))
        if rival.identifier in self._result.on_disk or self._view.claim:
            return True
        if self._has_seen(rival) and checkpoint.sequence > link.seen_at_sequence:
            return True
        if not link.seen and min(link.since, *(each.written for each in self._own)) > rival.written:
            return True  # a start from scratch, which counts as a rollback does on a disk
        # Two machines have each gone their own way. One that fell behind must not take the run back.
        return is_later and _has_come_as_far(checkpoint, latest)

    def _has_seen(self, commit: Commit) -> bool:
        return self._view.link.seen is not None and commit.order <= self._view.link.seen

    def _order_ahead(self, checkpoint: Checkpoint, rival: Commit | None) -> Order:
        claim = self._view.claim
        order = Order(claim.generation if claim else self._listing.generation + 1, checkpoint.sequence)
        if rival and rival.order.generation == order.generation and order < rival.order:
            return Order(order.generation, rival.order.sequence + order.sequence)  # the disk counts afresh
        return order

    def _order_before(self, checkpoint: Checkpoint, limit: Order, stored: Sequence[Checkpoint]) -> Order:
        """Return the order of a save that is mirrored after later ones, and is no later than `limit`."""
        own = checkpoint.sequence, checkpoint.position or ()
        commits = (self._result.commits[identifier_of(each)] for each in stored)
        later = (
            each.order
            for each in commits
            if each.writer == self._view.link.writer
            and (each.manifest.place.sequence, each.position or ()) >= own
        )
        if (following := min(later, default=None)) and following <= limit:
            return Order(following.generation, min(following.sequence, checkpoint.sequence))
        # Other writers count differently, so among their saves it goes just before the next higher step.
        if checkpoint.has_fixed_name:
            return limit
        orders = (
            self._listing.commits[identifier_of(each)].order
            for each in stored
            if is_on_current_branch(each) and (each.position or ()) > (checkpoint.position or ())
        )
        higher = [] if checkpoint.superseded_by else [each for each in orders if each <= limit]
        return min(higher, default=Order(limit.generation, 0))

    def _in_its_place(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = replace(checkpoint, sequence=sequence_at(self._result.orders[checkpoint.key]))
        if (marks := self._marks.get(checkpoint.key)) and marks != self._taker.marks_of(checkpoint):
            annotation = with_marks(checkpoint.annotation or Annotation(checkpoint.key), marks)
            checkpoint = replace(checkpoint, annotation=annotation, metrics=checkpoint.metrics | marks.scores)
        return self._with_open_suspicions(checkpoint)

    def _with_open_suspicions(self, checkpoint: Checkpoint) -> Checkpoint:
        """Drop those that were accepted, and date the others by this order. Each arose no later than it."""
        if not checkpoint.suspicions:
            return checkpoint
        still_open = (each for each in checkpoint.suspicions if each.identifier not in self._said.accepted)
        dated = tuple(replace(each, sequence=checkpoint.sequence) for each in still_open)
        return replace(checkpoint, suspicions=() if checkpoint.is_set_aside else dated)
