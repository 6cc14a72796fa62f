"""Changes a run's records in the mirror: claims a generation, sends notes, and deletes saves."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ckptd.mirror.remote.parallel import Progress
from ckptd.mirror.remote.records import RunMirror
from ckptd.mirror.remote.send_assets import catch_up
from ckptd.mirror.remote.stores import AccessRefused, MirrorFull
from ckptd.model.mirror import Claim, MirrorListing
from ckptd.model.structs import replace
from ckptd.model.tasks import MirrorDeletion, Sync, Synced
from ckptd.store import journal
from ckptd.store.deletion import pause_files
from ckptd.store.state import StateFolder

# Files without a commit may be another writer's upload until they have been quiet for this long.
ABANDONED_S = 86400.0
# Notes and uploads wait for the deletions of one task.
_MOST_DELETIONS = 50


def sync(task: Sync, progress: Progress) -> Synced:
    """List the mirror and, if it is still as it was planned on, make the changes. Raises a CkptdError."""
    mirror = RunMirror(task.place)
    listing = mirror.listing(task.known)
    mirror.end_first_upload(listing)
    has_changed, left_out = catch_up(mirror, task, listing, progress) if task.assets else (False, {})
    if has_changed or listing != task.known:
        return Synced(mirror.listing(listing) if has_changed else listing, left_out=left_out)
    return _change(mirror, task, listing, progress)._replace(left_out=left_out)


def _change(mirror: RunMirror, task: Sync, listing: MirrorListing, progress: Progress) -> Synced:
    if not _are_whole(mirror, task, listing, task.checks):
        return Synced(mirror.listing(listing))
    if task.tidies:
        _delete_leftovers(mirror, task, listing)
    if task.notes or task.wants_claim:
        try:
            claim = _write_records(mirror, task, listing, progress)
        except MirrorFull:
            if not (deleted := _make_room(mirror, task, listing, progress)):
                raise
            return Synced(mirror.listing(listing), deleted=deleted)
        return Synced(mirror.listing(listing), claim, task.notes)
    if not task.deletions:
        return Synced(listing)
    assert task.claim
    if not mirror.is_claimed_by(task.claim):  # the mirror was emptied, and another writer has that number now
        return Synced(listing, has_lost_claim=True)
    deleted = _delete(mirror, task, task.deletions[:_MOST_DELETIONS], listing, progress)
    return Synced(mirror.listing(listing), deleted=deleted)


def _write_records(mirror: RunMirror, task: Sync, listing: MirrorListing, progress: Progress) -> Claim | None:
    for identifier, note in task.notes.items():
        mirror.write_note(identifier, note, task.run)
        progress(0)
    if not task.wants_claim:
        return None
    mirror.begin_first_upload(listing)
    return mirror.claim(listing.generation)


def _make_room(mirror: RunMirror, task: Sync, listing: MirrorListing, progress: Progress) -> tuple[str, ...]:
    """Delete one surplus save, so that the notes and the claim that otherwise come first can be written.

    It must not rest on an acceptance that is among those notes.
    """
    safe = [
        deletion
        for deletion in task.deletions
        if deletion.identifier not in listing.held
        and not any(listing.note_of(anchor).marks.rejected for anchor in deletion.anchors)
    ]
    return _delete(mirror, task, safe[:1], listing, progress)


def _are_whole(mirror: RunMirror, task: Sync, listing: MirrorListing, identifiers: Iterable[str]) -> bool:
    """Whether these saves have all their files. Each that has not gets a note that says so."""
    incomplete = mirror.incomplete_among(listing, identifiers)
    for commit, missing in incomplete:
        note = replace(listing.note_of(commit.identifier), damage=missing)
        mirror.write_note(commit.identifier, note, task.run)
    return not incomplete


def _delete(
    mirror: RunMirror,
    task: Sync,
    deletions: Sequence[MirrorDeletion],
    listing: MirrorListing,
    progress: Progress,
) -> tuple[str, ...]:
    """Delete saves, each after the same last check as on a disk. Return their identifiers."""
    anchors = {anchor for deletion in deletions for anchor in deletion.anchors}
    if not _are_whole(mirror, task, listing, anchors):
        return ()
    deleted: list[str] = []
    for deletion in deletions:
        commit, now = listing.commits[deletion.identifier], mirror.listing(listing)
        is_unchanged = now.generation == (task.claim or listing).generation and all(
            name in now.commits and now.note_of(name) == listing.note_of(name)
            for name in (commit.identifier, *deletion.anchors)
        )
        if (
            not is_unchanged
            or pause_files([task.run])
            or (task.claim and not mirror.is_claimed_by(task.claim))
        ):
            break
        if not deletion.anchors or commit.identifier in (*deletion.anchors, *now.held):
            continue
        mirror.delete_records(commit.identifier)
        state = StateFolder(task.run, task.state_folder)
        journal.record(state, "deleted-in-mirror", commit.entries, deletion.reason, commit.step)
        deleted.append(commit.identifier)
        if commit.identifier not in mirror.held():
            mirror.store.delete_below(f"{mirror.saves}/{commit.identifier}")
        progress(0)
    return tuple(deleted)


def _delete_leftovers(mirror: RunMirror, task: Sync, known: MirrorListing) -> None:
    """Remove the files that a lost machine left without a commit, in an upload or in a deletion.

    Those of a step that training has not reached again stay, since they may be a save that lost its record.
    """
    folders, listing = mirror.store.children(mirror.saves)[1], mirror.listing(known)
    if pause_files([task.run]) or mirror.unrecorded_saves(listing):
        return
    in_use = {*listing.commits, *listing.damaged, *listing.held, *task.uploads}
    reached = max(map(_step_in, (*listing.commits, *task.uploads)), default=0)
    leftovers = [name for name in folders if name not in in_use and _step_in(name) <= reached]
    # Without the right to delete, the notes and the claim must still be written.
    with suppress(AccessRefused):
        for folder in (f"{mirror.saves}/{name}" for name in leftovers):
            if all(file.modified < time.time() - ABANDONED_S for file in mirror.store.walk(folder).values()):
                mirror.store.delete_below(folder)
        mirror.delete_stale_records(listing)


def _step_in(identifier: str) -> int:
    step = identifier.partition("-")[0]
    return int(step) if step.isdecimal() else 0
