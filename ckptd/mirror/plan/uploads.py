"""Which of the saves that a mirror lacks can be uploaded now, and in which order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ckptd.history.selection import resume_order
from ckptd.mirror.plan.commits import commit_for
from ckptd.mirror.plan.comparison import Comparison
from ckptd.mirror.plan.notes import NoteTaker
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.findings import State
from ckptd.model.mirror import Commit, MirrorListing, MirrorView
from ckptd.model.structs import replace
from ckptd.model.tasks import AssetSearch, Upload
from ckptd.retention.safeguards import recorded_best
from ckptd.retention.watched_run import WatchedRun

# An older file has had longer to be damaged unnoticed, so nothing is copied from it.
_FRESH_S = 3600.0
_MOST_TWINS = 3


def upload_tasks(
    run: WatchedRun, view: MirrorView, comparison: Comparison, unsent: list[Checkpoint]
) -> Iterator[Upload]:
    """Yield them with the resume points first, then what a trainer needs beside those, then the newest."""
    tasks = list(_uploads(run, view, comparison, unsent))
    can_copy = tasks and view.place.root.startswith("s3://")
    by_identity = _fresh_commits(view, comparison, (task.commit for task in tasks)) if can_copy else {}
    for task in tasks:
        twins = tuple(c for c in by_identity.get(task.commit.identity, ()) if c is not task.commit)
        yield replace(task, twins=twins[:_MOST_TWINS]) if twins and not task.whole else task


def _fresh_commits(
    view: MirrorView, comparison: Comparison, planned: Iterable[Commit]
) -> dict[str, list[Commit]]:
    """Return, by identity, what this disk has just sent or is about to, unless a copy of it is damaged."""
    listing, found = view.listing or MirrorListing(), defaultdict(list)
    stored = listing.commits.values()
    own = (c for c in stored if c.writer == view.link.writer and c.committed > view.listed_at - _FRESH_S)
    for commit in (*own, *planned):
        found[commit.identity].append(commit)
    for commit in stored:
        if (comparison.notes.get(commit.identifier) or listing.note_of(commit.identifier)).damage:
            found.pop(commit.identity, None)
    return found


def _uploads(
    run: WatchedRun, view: MirrorView, comparison: Comparison, unsent: list[Checkpoint]
) -> Iterator[Upload]:
    snapshot = run.snapshot
    ready = {save for save in unsent if _can_be_sent(run, save, view) and is_ready(save, comparison, view)}
    if not ready:
        return
    taker, assets = NoteTaker(snapshot), asset_search(run)
    best, points = recorded_best(snapshot.series), comparison.resume_points()
    on_disk = {candidate.key: candidate for candidate in snapshot.listing.candidates}
    for series in snapshot.series:
        copies = series.current_copies
        order = [save for save in _worth_sending_now(series, comparison) if save in ready]
        first = next((save for save in order if save.resumable), order[0] if order else None)
        for rank, save in enumerate(order):
            source, is_ahead = copies.get(save.key, save), save.key in comparison.ahead
            if (
                view.was_overwritten
                and run.policy.guard is True
                and save.has_fixed_name
                and not (source.origin or save.is_final)
            ):
                continue  # its guard copy is being made, and stays as it is
            if save.share:
                source = replace(source, candidate=on_disk[save.key])
            is_needed = save.has_fixed_name or save.names[0] in best
            comes_first = (is_ahead and save is first) or save.key in points
            yield Upload(
                candidate=source.candidate,
                place=view.place,
                commit=commit_for(save, snapshot, view, comparison.orders[save.key], taker.note_of(save)),
                key=save.key,
                sources={
                    source.candidate.original_name(member.name): member for member in source.candidate.members
                },
                names=source.candidate.names_by_entry,
                assets=assets,
                limit=run.policy.mirror.limit,
                is_ahead=is_ahead,
                marker=view.marker,
                whole=save.share.whole if save.share else None,
                is_urgent=comes_first or (is_ahead and save.has_fixed_name and save.resumable),
                priority=(0 if comes_first else 1 if is_needed else 2, rank, -save.written),
            )


def _worth_sending_now(series: Series, comparison: Comparison) -> Iterator[Checkpoint]:
    """Yield its saves in resume order, but not the old ones that come after an unread, mirrored save.

    An unread save cannot be the resume point, so an older one that the mirror has pruned seems to be.
    """
    may_be_needless = False
    for save in resume_order(series):
        if save.key in comparison.ahead or not may_be_needless:
            yield save
        is_unread = save.state is State.UNVERIFIED and not save.probed
        may_be_needless |= is_unread and save.key in comparison.mirrored


def asset_search(run: WatchedRun) -> AssetSearch:
    path, listing = run.snapshot.path, run.snapshot.listing
    saves = (c for c in listing.candidates if not c.name.is_final)
    # What was taken for a final model and holds none is just another file.
    models = (c for c in listing.candidates if c.name.is_final and c.key in run.snapshot.checkpoints)
    return AssetSearch(
        run=path,
        saves=frozenset(entry for save in saves for entry in save.entries),
        taken=frozenset(entry for model in models for entry in model.entries).union(listing.pointers),
        include=run.policy.mirror.include,
        has_parent=path != run.root,
    )


def _can_be_sent(run: WatchedRun, checkpoint: Checkpoint, view: MirrorView) -> bool:
    share, room = checkpoint.share, view.marker.room if view.marker else None
    if share and not (share.is_main and share.was_judged_in(room)):
        return False  # the other nodes must be there to send theirs
    return checkpoint.usable and why_not_mirrored(run, checkpoint) is None


def why_not_mirrored(run: WatchedRun, checkpoint: Checkpoint) -> str | None:
    """Return what keeps a good checkpoint from ever being uploaded."""
    if not checkpoint.manifest.identity:
        return "it was accepted with damaged bytes, so a copy could not be checked"
    if run.snapshot.path == run.root and any(name.startswith("../") for name in checkpoint.names):
        return f"a part of it lies outside the watched path; watch {run.root.parent}"
    return None


def is_ready(checkpoint: Checkpoint, comparison: Comparison, view: MirrorView) -> bool:
    """Whether there is reason to think that no more files will come."""
    if checkpoint.settled or view.is_ending:
        return True
    if checkpoint.is_final:  # its tokenizer is written after it
        return False
    committed = (
        view.listing.commits[i]
        for i, other in comparison.on_disk.items()
        if view.listing and other is checkpoint
    )
    if earlier := next(committed, None):
        return len(checkpoint.candidate.members) > len(earlier.files)
    is_one_file = len(checkpoint.candidate.members) == 1 and not checkpoint.candidate.is_folder
    if checkpoint.description.knows_its_files or (
        is_one_file and (checkpoint.resumable or checkpoint.has_fixed_name)
    ):
        return True
    # Otherwise only an earlier save can show that this one is whole.
    series = next(series for series in comparison.together if series.name == checkpoint.candidate.name.series)
    return any(
        other.usable and other.key != checkpoint.key and other.written < checkpoint.written
        for other in series.checkpoints
    )
