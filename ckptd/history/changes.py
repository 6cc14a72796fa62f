"""Keeps manifests in step with the disk, and gives each new save its place in the order of writing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ckptd.layouts.names import is_temporary, is_tensor_file
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Candidate, Member, Naming
from ckptd.model.findings import State
from ckptd.model.records import Manifest, WriteOrder

# Hosts that share a volume may disagree about the time by this much.
_CLOCK_SKEW_S = 60.0
# How many of the newest checkpoints show the rate at which a series grows.
RECENT_WRITES = 4


def tensor_times(members: Iterable[Member]) -> list[int]:
    """The mtimes that date a save. A note that someone drops in beside the weights does not."""
    lasting = [member for member in members if not is_temporary(member.name)]
    return [m.mtime_ns for m in lasting if is_tensor_file(m.name)] or [m.mtime_ns for m in lasting]


def written_at(manifest: Manifest) -> float:
    """Never later than it was seen: one mtime in the future must not make every later save look old."""
    times = tensor_times(manifest.members)
    return min(max(times) / 1e9, manifest.quiet_since) if times else manifest.quiet_since


def restored_at(manifest: Manifest) -> float | None:
    """A save that was touched keeps no such mark: it is unknown until it has been read again."""
    is_decided = manifest.baseline is None or manifest.baseline.place == manifest.place
    return manifest.place.restored_at if is_decided else None


def sequence_of(manifest: Manifest) -> int:
    return manifest.place.sequence if restored_at(manifest) is None else 0


def detect_changes(
    candidates: Mapping[str, Candidate], manifests: Mapping[str, Manifest], now: float, used: int = 0
) -> list[Manifest]:
    """The manifests that must change. Everything that is new in one call was found together, after `used`."""
    changes = [
        replace(manifest, missing_since=None if key in candidates else now)
        for key, manifest in manifests.items()
        if (key in candidates) == (manifest.missing_since is not None)
    ]
    unchanged: list[Candidate] = []
    changed: list[Candidate] = []
    for key, candidate in candidates.items():
        is_same = key in manifests and manifests[key].members == candidate.members
        (unchanged if is_same else changed).append(candidate)
    if not changed:
        return changes

    latest: dict[str, Candidate] = {}
    for candidate in sorted(unchanged, key=lambda c: (sequence_of(manifests[c.key]), _numbers(c))):
        if candidate.name.naming is not Naming.FIXED:
            latest[candidate.name.series] = candidate
    sequence = 1 + max([used, *(manifest.place.sequence for manifest in manifests.values())])
    for candidate in changed:
        old = manifests.get(candidate.key)
        new = Manifest(
            candidate.key,
            candidate.name.series,
            candidate.members,
            quiet_since=min(candidate.changed, now),
            place=WriteOrder(sequence),
            baseline=old.baseline if old else None,
            files_agreed=bool(old and old.files_agreed and _names(old.members) <= _names(candidate.members)),
            went_nonfinite=old.went_nonfinite if old else (),
            was_nonfinite=bool(
                old
                and (old.reading.nonfinite if old.reading and old.reading.verified_at else old.was_nonfinite)
            ),
        )
        head = latest.get(candidate.name.series)
        if old and not _was_saved_again(old, candidate):
            new = replace(new, place=old.place)
        elif head and _is_from_before(candidate, new, head, manifests[head.key]):
            new = replace(new, place=WriteOrder(sequence, restored_at=now))
        changes.append(new)
    return changes


def _names(members: Iterable[Member]) -> set[str]:
    return {member.name for member in members}


def _numbers(candidate: Candidate) -> tuple[int, ...]:
    return candidate.name.epoch or 0, candidate.name.step or 0, candidate.name.number or 0


def _was_saved_again(old: Manifest, candidate: Candidate) -> bool:
    """Provisional where there is a baseline: equal digests put the save back in its old place."""
    before, after = tensor_times(old.members), tensor_times(candidate.members)
    if old.baseline:
        kept = {(member.name, member.mtime_ns) for member in old.members}
        names = {name for name, _ in kept}
        return any(
            is_tensor_file(m.name) and m.name in names and (m.name, m.mtime_ns) not in kept
            for m in candidate.members
        )
    # A slow rank that adds its file late has not begun a new save.
    return min(before, default=0) != min(after, default=0)


def _is_from_before(
    candidate: Candidate, manifest: Manifest, head: Candidate, head_manifest: Manifest
) -> bool:
    if candidate.name.naming is Naming.FIXED:
        return False
    slack = _CLOCK_SKEW_S if _numbers(candidate) > _numbers(head) else 0.0
    return written_at(manifest) + slack < written_at(head_manifest)


def recent_writes(checkpoints: Sequence[Checkpoint], known: Mapping[str, float]) -> dict[str, float]:
    """Return, by key, when the last few good checkpoints were written. `known` has those now pruned."""
    newest = (each for each in checkpoints[:RECENT_WRITES] if each.state is State.GOOD and each.position)
    times = {**known, **{each.key: each.written for each in newest}}
    return dict(sorted(times.items(), key=lambda pair: pair[1])[-RECENT_WRITES:])
