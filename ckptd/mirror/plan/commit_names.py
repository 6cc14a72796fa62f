"""Keeps a commit in the series that its save is in on the disk, which later siblings may have changed.

`ep0-ba1000.pt` alone is a series called `ba1000`. Only the next save shows that the number is its step.
"""

from ckptd.mirror.plan.commits import recognition_of
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.mirror import Commit, MirrorListing, Note, Recognised
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace


def commits_as_understood(
    snapshot: RunSnapshot, listing: MirrorListing
) -> tuple[dict[str, Commit], dict[str, Note]]:
    """Return the commits with their names as they are understood now, and the notes that would record it."""
    by_entry: dict[str, Checkpoint] = {}
    with_siblings = set()
    for series in snapshot.series:
        by_entry |= {name: save for save in series.available for name in save.names}
        if sum(not save.has_fixed_name for save in series.available) > 1:
            with_siblings.add(series.name)
    commits, notes, renamed = {}, {}, {}
    for identifier, commit in listing.commits.items():
        note = listing.note_of(identifier)
        commits[identifier] = commit = _as_recognised(commit, note.recognised)
        if not (namesake := by_entry.get(commit.entries[0])):
            continue
        now = _for_its_version(recognition_of(namesake), namesake, commit)
        if now.name.series not in with_siblings:
            # A save that was restored without its siblings shows less than they did.
            renamed[commit.name.series] = now.name.series
        elif namesake.usable and (changed := _as_recognised(commit, now)) != commit:
            commits[identifier], notes[identifier] = changed, replace(note, recognised=now)
    for identifier, commit in commits.items():
        name = commit.name.series
        if renamed.get(name, name) != name and not snapshot.series_named(name):
            commits[identifier] = replace(commit, name=replace(commit.name, series=renamed[name]))
    return commits, notes


def _for_its_version(now: Recognised, namesake: Checkpoint, commit: Commit) -> Recognised:
    if not namesake.has_fixed_name:
        return now
    return replace(now, step=commit.step, epoch=commit.epoch, position=commit.position)


def _as_recognised(commit: Commit, now: Recognised | None) -> Commit:
    if now is None:
        return commit
    manifest = replace(commit.manifest, series=now.name.series)
    step, position = now.step, now.position
    # A name without a step, such as an epoch's, may since have been saved again at another one.
    if now.name.step is None and commit.description.step not in (None, step):
        step, position = commit.description.step, commit.position
    return replace(commit, name=now.name, step=step, epoch=now.epoch, position=position, manifest=manifest)
