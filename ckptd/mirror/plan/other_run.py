"""Tells when a mirror holds another run than the disk does, as it may after a folder was renamed."""

from ckptd.mirror.plan.commits import is_same_save
from ckptd.model.mirror import MirrorLink, MirrorListing, MirrorPlace
from ckptd.model.snapshot import RunSnapshot


def is_of_another_run(listing: MirrorListing, snapshot: RunSnapshot, earlier: MirrorLink) -> bool:
    """Whether nothing ties these commits to a run that was mirrored elsewhere, as its `earlier` link says."""
    commits = list(listing.commits.values())
    if not (commits and snapshot.has_own_checkpoints):
        return False
    if {earlier.writer, *earlier.former_writers}.intersection(commit.writer for commit in commits):
        return False
    if earlier.run not in ("", str(snapshot.path)):
        # A folder that was moved here may have begun as a copy of the one before, and share its early saves.
        commits = [max(commits, key=lambda commit: commit.order)]
    on_disk = {name: save for save in snapshot.checkpoints.values() for name in save.names if not save.origin}
    return not any(
        commit.entries[0] in on_disk and is_same_save(on_disk[commit.entries[0]], commit)
        for commit in commits
    )


def describe_other_run(place: MirrorPlace, snapshot: RunSnapshot, evidence: str) -> tuple[str, str]:
    """Return what is wrong, and what to do."""
    return (
        f"{place} seems to hold another run than {snapshot.path}, which {evidence}",
        "give this run a URL of its own, or move that one's `ckptd-mirror` folder away; "
        "if they are one run, `ckptd restore` the mirror's save into it",
    )
