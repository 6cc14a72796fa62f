"""Keeps manifests in step with the disk, and gives each new checkpoint its place in the order of writing."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ckptd.history.selection import CLEAR_GAP_S
from ckptd.layouts.dating import dating_members, is_long_after
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Candidate, Member, Naming
from ckptd.model.findings import State
from ckptd.model.records import Manifest, WriteOrder
from ckptd.model.structs import replace
from ckptd.names.kinds import is_container, is_tensor_file

# How many of the newest checkpoints show the rate at which a series grows.
RECENT_WRITES = 4


def tensor_times(members: Iterable[Member]) -> list[int]:
    return [member.mtime_ns for member in dating_members(members)]


def written_at(manifest: Manifest) -> float:
    """Return when it was saved. For a copy that is known as one, that is when its original was."""
    if sighting := manifest.current_sighting:
        return sighting.written
    times = tensor_times(manifest.members)
    # Never later than it was seen: one mtime in the future must not make every later checkpoint look old.
    return min(max(times) / 1e9, manifest.quiet_since) if times else manifest.quiet_since


def started_at(manifest: Manifest) -> float:
    """Return when its first file was saved. Files that someone adds to it later do not move that."""
    return min(written_at(manifest), min(tensor_times(manifest.members), default=math.inf) / 1e9)


def restored_at(manifest: Manifest) -> float | None:
    """Return when it came back from a backup. For one that was touched, that is unknown until it is read."""
    is_decided = manifest.baseline is None or manifest.baseline.place == manifest.place
    return manifest.place.restored_at if is_decided else None


def sequence_of(manifest: Manifest) -> int:
    """Return its sequence, or 0 if it was restored, since the time of its return says nothing."""
    return manifest.place.sequence if restored_at(manifest) is None else 0


def detect_changes(
    candidates: Mapping[str, Candidate],
    manifests: Mapping[str, Manifest],
    now: float,
    used: int = 0,
    guarded: Sequence[tuple[str, int]] = (),
) -> list[Manifest]:
    """Return the manifests that must change. All that is new in one call gets one sequence, above `used`.

    `guarded` has the series and the sequence of each guard copy.
    """
    updated = ((old, _as_listed(old, candidates.get(key), now)) for key, old in manifests.items())
    changes = [new for old, new in updated if new is not old]
    unchanged: list[Candidate] = []
    changed: list[Candidate] = []
    for key, candidate in candidates.items():
        is_same = key in manifests and manifests[key].members == candidate.members
        (unchanged if is_same else changed).append(candidate)
    if not changed:
        return changes

    latest = _latest_of_each_series(unchanged, manifests)
    # After a run was copied, all its files have changed, and a new save must still find its place among them.
    latest_of_copies = _latest_of_each_series(_with_the_same_sizes(changed, manifests), manifests)
    copied = _copied_together(changed, manifests) - latest.keys()
    sequence = 1 + max(
        [used, *(max(manifest.place.sequence, manifest.found_in) for manifest in manifests.values())]
    )
    # Those with a higher step than the latest of their series, by the key of that one.
    further: dict[str, list[Manifest]] = defaultdict(list)
    for candidate in changed:
        old, head = manifests.get(candidate.key), latest.get(candidate.name.series)
        if not old:
            head = head or latest_of_copies.get(candidate.name.series)
        new = _manifest_for(candidate, old, sequence, now)
        if old:
            has_successor = bool(head and head.name.counters > candidate.name.counters)
            conversions = tuple(name for name in old.conversions if name in _names(candidate.members))
            new = replace(new, additions=_additions(old, candidate, has_successor), conversions=conversions)
        # An NFS cache can show the end of one checkpoint later than the start of the next.
        ended_first = head and old and not old.baseline and new.quiet_since < started_at(manifests[head.key])
        # No bytes are known that could tell a copy from a new save.
        is_unread_copy = old and candidate.name.series in copied and not _has_known_bytes(old)
        if old and (ended_first or is_unread_copy or not _was_saved_again(old, candidate)):
            new = replace(new, place=old.place, has_copied_times=bool(is_unread_copy) or old.has_copied_times)
        elif head and candidate.name.naming is not Naming.FIXED:
            if candidate.name.counters > head.name.counters:
                further[head.key].append(new)
                continue
            # No trainer restarts within one tick of the clock, so an equal time shows no rollback either.
            if written_at(new) <= written_at(manifests[head.key]) or _has_future_times(candidate, now):
                new = replace(new, place=replace(new.place, restored_at=now))
        changes.append(new)
    # One that has been removed or overwritten since may live on as a guard copy.
    gone = [manifests[key] for key in manifests.keys() - {save.key for save in unchanged}]
    places = [*((manifest.series, manifest.place.sequence) for manifest in gone), *guarded]
    for key, saves in further.items():
        # If the latest has changed too, it may have been saved again, and they must not go before it.
        has_changed = manifests[key].members != candidates[key].members
        changes += saves if has_changed else _placed_after(manifests[key], saves, places)
    return changes


def _has_future_times(candidate: Candidate, now: float) -> bool:
    """Whether a tool must have set its mtimes, since they are ahead of both its ctime and this clock."""
    return min(tensor_times(candidate.members), default=0) / 1e9 > max(candidate.changed, now) + CLEAR_GAP_S


def _as_listed(manifest: Manifest, candidate: Candidate | None, now: float) -> Manifest:
    """Return the manifest with whether its checkpoint is there, and with what that is now taken for."""
    if candidate is None:
        return replace(manifest, missing_since=now) if manifest.missing_since is None else manifest
    # If the clock has gone back, the checkpoint must not wait for it to catch up before it settles.
    if manifest.quiet_since > now + CLEAR_GAP_S:
        manifest = replace(manifest, quiet_since=now)
    if manifest.declared != candidate.declared:
        manifest = replace(manifest, declared=candidate.declared, reading=None)
    if manifest.missing_since is None and manifest.series == candidate.name.series:
        return manifest
    return replace(manifest, missing_since=None, series=candidate.name.series)


def _latest_of_each_series(saves: list[Candidate], manifests: Mapping[str, Manifest]) -> dict[str, Candidate]:
    in_order = sorted(saves, key=lambda save: (sequence_of(manifests[save.key]), save.name.counters))
    return {save.name.series: save for save in in_order if save.name.naming is not Naming.FIXED}


def _manifest_for(candidate: Candidate, old: Manifest | None, sequence: int, now: float) -> Manifest:
    """Return a manifest for new files, with all that outlasts a change of fingerprint."""
    since, place = min(candidate.changed, now), WriteOrder(sequence)
    new = Manifest(candidate.key, candidate.name.series, candidate.members, since, place, found_in=sequence)
    new = replace(new, declared=candidate.declared)
    if old is None:
        return new
    return replace(
        new,
        baseline=old.baseline,
        sighting=old.sighting,
        health=old.health,
        reference=old.reference,
        smaller_versions=old.smaller_versions,
        files_agreed=old.files_agreed and _names(old.members) <= _names(candidate.members),
        went_nonfinite=old.went_nonfinite,
        repeats_values=old.repeats_values,
        share=old.share,
        was_nonfinite=bool(old.reading.nonfinite) if old.reading and old.verified_at else old.was_nonfinite,
    )


def _additions(old: Manifest, candidate: Candidate, has_successor: bool) -> tuple[str, ...]:
    """Return the members that someone has added to a finished checkpoint, such as converted weights."""
    known = _names(old.members)
    new = [member for member in candidate.members if member.name not in known and is_tensor_file(member.name)]
    added = set(old.additions) & _names(candidate.members)
    if old.baseline:
        added |= {member.name for member in candidate.members if member.name not in known} - _names(new)
    if old.baseline and new and set(dating_members(old.members)) <= set(candidate.members):
        first = min(new, key=lambda member: member.mtime_ns)
        if has_successor or is_long_after(first, max(tensor_times(old.members), default=0)):
            added |= _names(new)
    return tuple(sorted(added))


def _has_known_bytes(manifest: Manifest) -> bool:
    """Whether a copy of it would be recognised. In a run that was emptied, only its sighting is left."""
    sighting = manifest.sighting if manifest.missing_since else manifest.current_sighting
    return bool(manifest.identity or sighting)


def _copied_together(changed: list[Candidate], manifests: Mapping[str, Manifest]) -> set[str]:
    """Return the series in which several checkpoints have changed at once, and kept their names and sizes."""
    saves = _with_the_same_sizes(changed, manifests)
    counts = Counter((save.name.series, manifests[save.key].missing_since is None) for save in saves)
    return {series for (series, _), count in counts.items() if count > 1}


def _with_the_same_sizes(changed: list[Candidate], manifests: Mapping[str, Manifest]) -> list[Candidate]:
    known = (save for save in changed if save.key in manifests)
    return [save for save in known if _sizes(save.members) == _sizes(manifests[save.key].members)]


def _sizes(members: Iterable[Member]) -> list[tuple[str, int]]:
    return [(member.name, member.size) for member in members]


def _names(members: Iterable[Member]) -> set[str]:
    return {member.name for member in members}


def _was_saved_again(old: Manifest, candidate: Candidate) -> bool:
    """Whether it counts as newly written. If its bytes then prove the same, it gets its old place back."""
    if old.baseline:
        kept = {(member.name, member.mtime_ns) for member in old.members}
        names = {name for name, _ in kept}
        return any(
            (is_tensor_file(member.name) or is_container(member.name) or member.name == candidate.key)
            and member.name in names
            and (member.name, member.mtime_ns) not in kept
            for member in dating_members(candidate.members)
        )
    # A slow rank that adds its file late has not begun a new checkpoint.
    return min(tensor_times(old.members), default=0) != min(tensor_times(candidate.members), default=0)


def _placed_after(head: Manifest, further: list[Manifest], places: list[tuple[str, int]]) -> list[Manifest]:
    """Return the checkpoints with higher steps that have appeared after `head`, each in its place.

    `places` has the series and the sequence of each checkpoint that is gone or guarded.
    """
    if all(written_at(head) - written_at(new) <= CLEAR_GAP_S for new in further):
        return further
    # A writer's clock is behind. So they all count as found together with the latest, and their steps decide.
    latest = max([head.place.sequence, *(sequence for series, sequence in places if series == head.series)])
    return [replace(new, place=WriteOrder(latest)) for new in further]


def recent_writes(checkpoints: Sequence[Checkpoint], known: Mapping[str, float]) -> dict[str, float]:
    """Return, by key, when the last few good checkpoints were written. `known` has those now pruned."""
    newest = (save for save in checkpoints[:RECENT_WRITES] if save.state is State.GOOD and save.position)
    times = {**known, **{save.key: save.written for save in newest}}
    return dict(sorted(times.items(), key=lambda pair: pair[1])[-RECENT_WRITES:])
