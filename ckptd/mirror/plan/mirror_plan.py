"""The plan for one run's mirror: what to upload, what to note and what to delete there."""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ckptd.history.selection import anchors_of
from ckptd.mirror.plan.commits import identifier_of, key_of
from ckptd.mirror.plan.compare import compare, in_order
from ckptd.mirror.plan.comparison import Comparison
from ckptd.mirror.plan.keep_set import MirrorKeepSet, keep_in_mirror, mirror_policy
from ckptd.mirror.plan.uploads import asset_search, is_ready, upload_tasks
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.model.mirror import MirrorListing, MirrorView, Note
from ckptd.model.reasons import Held, Reason
from ckptd.model.structs import replace
from ckptd.model.tasks import MirrorDeletion, MirrorTask, Sync
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.missing_scores import why_best_is_unknown
from ckptd.retention.unscored_saves import awaiting_scores
from ckptd.retention.watched_run import WatchedRun

# A mirror that nothing is sent to is listed again after this long, since other machines may change it.
RELIST_S = 600.0


class MirrorPlan(Struct, frozen=True, eq=False):
    """The plan for one run's mirror."""

    view: MirrorView
    comparison: Comparison
    reasons: dict[str, list[Reason]]  # by the key of each commit's checkpoint; one that has none is surplus
    unsent: list[Checkpoint]  # those on the disk that the mirror wants and lacks
    awaited: frozenset[str]  # the keys of those that stay on the disk until the mirror has all about them
    notes: dict[str, Note]  # those that are to be sent
    may_prune: bool  # the rules ask for it, and nothing forbids it
    deletions: tuple[MirrorDeletion, ...]
    tasks: tuple[MirrorTask, ...]
    valid_until: float
    is_led_elsewhere: bool = False  # another node of the job commits the new saves, and prunes the mirror

    @property
    def is_current(self) -> bool:
        return self.view.listing is not None and not (self.unsent or self.notes or self.is_overtaken)

    @property
    def is_overtaken(self) -> bool:
        """Whether another machine has taken the run over."""
        if self.is_led_elsewhere:
            return False
        claim, listing = self.view.claim, self.view.listing
        return self.comparison.is_overtaken or bool(
            claim and listing and listing.generation > claim.generation
        )

    @property
    def to_check(self) -> tuple[str, ...]:
        """The commits whose files must be there: the anchors, and those that the disk could send again."""
        if self.is_led_elsewhere:
            return ()
        anchors = {identifier_of(save) for series in self.comparison.stored for save in anchors_of(series)}
        return tuple(sorted(anchors | (set(self.comparison.mirrored.values()) - self.view.checked)))

    @property
    def awaits_settling(self) -> bool:
        """Whether an upload waits only for its checkpoint to settle."""
        return self.view.listing is not None and any(
            save.usable and not is_ready(save, self.comparison, self.view) for save in self.unsent
        )


def plan_mirror(run: WatchedRun, view: MirrorView, now: float) -> MirrorPlan:
    run = replace(run, snapshot=run.snapshot.as_whole)
    snapshot, listing = run.snapshot, view.listing
    with_disk_policy = run
    run = replace(run, policy=mirror_policy(run.policy, any(series.has_shares for series in snapshot.series)))
    comparison = compare(snapshot, view)
    wanted, kept = (_keep_set(run, view, series, now) for series in (comparison.together, comparison.stored))
    unscored = {save.key for series in snapshot.series for save, _ in awaiting_scores(run, series, now)}
    own = [save for series in snapshot.series for save in series.at(Location.RUN, Location.GUARD)]
    unsent = [
        save
        for save in own
        if save.may_be_usable and save.key not in comparison.mirrored and wanted.reasons[save.key]
    ]
    is_led_elsewhere = _is_led_elsewhere(own, view, comparison)
    notes = dict(_notes_to_send(comparison, listing, is_led_elsewhere)) if listing else {}
    # A commit goes only if the mirror can spare it now, and would not want it back once all has been sent.
    reasons: dict[str, list[Reason]] = {}
    if_sound = _reasons_if_sound(run, view, comparison, now)
    for stored in (save for series in comparison.stored for save in series.checkpoints):
        twin = comparison.on_disk.get(identifier := identifier_of(stored))
        is_its_copy = twin is not None and comparison.mirrored.get(twin.key) == identifier
        reasons[stored.key] = (
            kept.reasons[stored.key] or wanted.reasons[stored.key] or if_sound.get(stored.key, [])
        )
        if twin and is_its_copy and not reasons[stored.key]:
            reasons[stored.key] = wanted.reasons[twin.key]
    awaited = {save.key for save in unsent} | (unscored if run.policy.keep.prunes else set())
    awaited |= {comparison.on_disk[note].key for note in notes if note in comparison.on_disk}
    has_a_good_save = any(save.usable and not save.is_withdrawn for save in own)
    may_prune = has_a_good_save and not is_led_elsewhere and _may_prune(run, comparison)
    plan = MirrorPlan(
        view=view,
        comparison=comparison,
        reasons=reasons,
        unsent=unsent,
        awaited=frozenset({*awaited, *view.sending}),
        notes=notes,
        may_prune=may_prune,
        deletions=tuple(_deletions(run, comparison, reasons, kept)) if may_prune else (),
        tasks=(),
        valid_until=view.listed_at + RELIST_S if listing else math.inf,
        is_led_elsewhere=is_led_elsewhere,
    )
    return replace(plan, tasks=tuple(_tasks(with_disk_policy, plan, now)))


def _is_led_elsewhere(own: Sequence[Checkpoint], view: MirrorView, comparison: Comparison) -> bool:
    """Whether this is the disk of one of several nodes, and not of the one that commits their saves."""
    marker = view.marker
    good = (c for c in own if c.usable and (c.manifest.share if marker else not c.is_final))
    latest = max(good, key=lambda save: (save.sequence, save.written), default=None)
    if not (latest and (share := latest.manifest.share)):
        return marker is not None
    # In an earlier attempt, this disk may have had another rank.
    is_over = marker and share.writer.attempt != marker.node.attempt and latest.key not in comparison.ahead
    return not share.is_main or bool(is_over)


def _notes_to_send(
    comparison: Comparison, listing: MirrorListing, only_marks: bool
) -> Iterator[tuple[str, Note]]:
    for identifier, note in comparison.notes.items():
        stored = listing.note_of(identifier)
        wanted = replace(stored, marks=note.marks, was_unpinned=note.was_unpinned) if only_marks else note
        if wanted != stored and identifier not in listing.damaged:
            yield identifier, wanted


def _reasons_if_sound(
    run: WatchedRun, view: MirrorView, comparison: Comparison, now: float
) -> dict[str, list[Reason]]:
    """Return why damaged saves without a sound copy would stay. Their files may only have been absent."""
    stored = [save for series in comparison.stored for save in series.checkpoints]
    sound = {save.manifest.identity for save in stored if save.state is State.GOOD}
    damaged = {c.key for c in stored if c.state is State.CORRUPT and c.manifest.identity not in sound}
    if not damaged:
        return {}
    every = [
        Series(
            series.name,
            in_order(
                replace(c, state=State.GOOD, findings=()) if c.key in damaged else c
                for c in series.checkpoints
            ),
        )
        for series in comparison.stored
    ]
    return {key: found for key, found in _keep_set(run, view, every, now).reasons.items() if key in damaged}


def _keep_set(run: WatchedRun, view: MirrorView, every: list[Series], now: float) -> MirrorKeepSet:
    """Apply the mirror's rules. Of the holds on the disk, only pins count there."""
    held = set(map(key_of, view.listing.held)) if view.listing else set()

    def with_pins(save: Checkpoint) -> Checkpoint:
        if save.location is Location.MIRROR:
            return replace(save, holds=(*save.holds, Held("is being restored"))) if save.key in held else save
        return replace(save, holds=tuple(hold for hold in save.holds if hold.is_pin)) if save.holds else save

    every = [Series(series.name, tuple(map(with_pins, series.checkpoints))) for series in every]
    unknown = {
        series.name for series in every if run.snapshot.score_error or why_best_is_unknown(run, series)
    }
    unscored = (match for series in every for match in awaiting_scores(run, series, now))
    return keep_in_mirror(every, run.policy, now, unknown, unscored)


def _may_prune(run: WatchedRun, comparison: Comparison) -> bool:
    is_paused = any(note.marks.paused for note in comparison.notes.values())
    return (
        run.policy.prune != "never" and run.policy.keep.prunes and comparison.is_up_to_date and not is_paused
    )


def _deletions(
    run: WatchedRun, comparison: Comparison, reasons: Mapping[str, list[Reason]], kept: MirrorKeepSet
) -> Iterator[MirrorDeletion]:
    stored = {save.key: save for series in comparison.stored for save in reversed(series.checkpoints)}
    for key, save in stored.items():
        if not reasons[key] and (anchors := kept.anchors.get(key)):
            identifiers = tuple(identifier_of(stored[anchor]) for anchor in dict.fromkeys(anchors))
            yield MirrorDeletion(identifier_of(save), identifiers, why_surplus(save, run.policy.keep))


def _tasks(run: WatchedRun, plan: MirrorPlan, now: float) -> Iterator[MirrorTask]:
    """Yield the uploads, and the one `Sync` that is the most pressing. Notes go ahead of data."""
    view, snapshot, claim = plan.view, run.snapshot, plan.view.claim
    sync = Sync(
        run=snapshot.path,
        state_folder=snapshot.state_folder,
        place=view.place,
        known=view.listing,
        is_urgent=True,
    )
    if view.listing is None:
        yield sync
        return
    uploads = list(upload_tasks(run, view, plan.comparison, plan.unsent))
    if plan.is_led_elsewhere:  # then it sends only the earlier saves that no other node can
        own = {save.key for save in plan.unsent if save.manifest.share}
        earlier = (task for task in uploads if task.key in own and not task.is_ahead)
        uploads = [task if task.whole else replace(task, marker=None) for task in earlier]
    may_prune = plan.may_prune and not plan.is_overtaken
    may_prune &= not claim or claim.is_exclusive or bool(run.policy.owner)
    deletions = plan.deletions if may_prune else ()
    wants_claim = not claim and (bool(deletions) or any(upload.is_ahead for upload in uploads))
    yield from (upload for upload in uploads if claim or not upload.is_ahead)
    spared = frozenset(upload.commit.identifier for upload in uploads)
    sync = replace(sync, claim=claim, deletions=deletions, uploads=spared, tidies=may_prune)
    if not (uploads or plan.unsent or plan.is_overtaken or view.is_ending):
        sync = replace(sync, assets=asset_search(run), writer=view.link.writer)
    if plan.notes or wants_claim:
        # It deletes only if the mirror is too full for these records.
        yield replace(
            sync, notes=plan.notes, wants_claim=wants_claim, tidies=may_prune and not view.is_ending
        )
    elif deletions:
        yield replace(sync, is_urgent=False, priority=(1,))
    elif view.is_stale or now > plan.valid_until:
        yield replace(sync, checks=plan.to_check, is_urgent=False, priority=(2,))
