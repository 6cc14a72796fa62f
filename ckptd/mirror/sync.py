"""Changes a run's records in the mirror: claims a generation, sends notes, and deletes saves."""

import time
from collections.abc import Iterable
from dataclasses import replace

from ckptd.mirror.parallel import Progress
from ckptd.mirror.records import RunMirror
from ckptd.model.mirror import MirrorListing
from ckptd.model.tasks import Sync, Synced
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
    if listing != task.known:
        return Synced(listing)
    if not _are_whole(mirror, listing, task.checks):
        return Synced(mirror.listing(listing))
    if not (task.notes or task.wants_claim or task.deletions):
        return Synced(listing)
    for identifier, note in task.notes.items():
        mirror.write_note(identifier, note)
        progress(0)
    claim = mirror.claim(listing.generation) if task.wants_claim else None
    deleted = _delete(mirror, task, listing, progress) if task.deletions else []
    return Synced(mirror.listing(listing), claim, task.notes, tuple(deleted))


def _are_whole(mirror: RunMirror, listing: MirrorListing, identifiers: Iterable[str]) -> bool:
    """Whether these saves have all their files. The first that has not gets a note that says so."""
    for identifier in identifiers:
        if missing := mirror.what_is_missing(listing.commits[identifier]):
            mirror.write_note(identifier, replace(listing.note_of(identifier), damage=missing))
            return False
    return True


def _delete(mirror: RunMirror, task: Sync, listing: MirrorListing, progress: Progress) -> list[str]:
    """Delete saves, each after the same last check as on a disk. Return their identifiers."""
    assert task.claim
    if not _are_whole(mirror, listing, {anchor for each in task.deletions for anchor in each.anchors}):
        return []
    deleted: list[str] = []
    for deletion in task.deletions[:_MOST_DELETIONS]:
        commit, now = listing.commits[deletion.identifier], mirror.listing(listing)
        is_unchanged = now.generation == task.claim.generation and all(
            each in now.commits and now.note_of(each) == listing.note_of(each)
            for each in (commit.identifier, *deletion.anchors)
        )
        if not is_unchanged or pause_files([task.run]) or not mirror.is_claimed_by(task.claim):
            return deleted
        if not deletion.anchors or commit.identifier in (*deletion.anchors, *now.held):
            continue
        mirror.delete_records(commit.identifier)
        state = StateFolder(task.run, task.state_folder)
        journal.record(state, "deleted-in-mirror", commit.entries, deletion.reason, commit.step)
        deleted.append(commit.identifier)
        if commit.identifier not in mirror.held():
            mirror.store.delete_below(f"{mirror.saves}/{commit.identifier}")
        progress(0)
    _delete_leftovers(mirror, task)
    return deleted


def _delete_leftovers(mirror: RunMirror, task: Sync) -> None:
    """Remove the files that a lost machine left without a commit, in an upload or in a deletion."""
    folders, listing = mirror.store.children(mirror.saves)[1], mirror.listing(task.known)
    in_use = {*listing.commits, *listing.damaged, *listing.held, *task.uploads}
    for folder in (f"{mirror.saves}/{name}" for name in folders if name not in in_use):
        if all(each.modified < time.time() - ABANDONED_S for each in mirror.store.walk(folder).values()):
            mirror.store.delete_below(folder)
    mirror.delete_stale_records(listing)
