"""Compares a new reading with the save's own past: the same save, a new one, or half of each."""

from collections.abc import Callable
from dataclasses import replace

import xxhash

from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.records import Baseline, Manifest, VerifyResult, WriteOrder


def expected_digests(manifest: Manifest) -> dict[str, str]:
    """The members that nobody has saved again, so that other bytes in them can only be damage."""
    if not manifest.baseline:
        return {}
    before = {member.name: member for member in manifest.baseline.members}
    known = [member for member in manifest.members if member.name in manifest.baseline.digests]
    same = [m for m in known if (m.size, m.mtime_ns) == (before[m.name].size, before[m.name].mtime_ns)]
    changed = [member for member in known if member not in same] if len(known) == len(same) + 1 else []
    # safetensors files are replaced when saved, so one that alone changed in place was scribbled on.
    for member in changed if same else ():
        if member.name.endswith(".safetensors") and member.inode == before[member.name].inode:
            same += [member] if member.size == before[member.name].size and len(same) > 1 else []
    return {member.name: manifest.baseline.digests[member.name] for member in same}


def apply_result(
    manifest: Manifest, reading: VerifyResult, is_back: Callable[[str], bool], now: float
) -> Manifest:
    """`is_back` says whether an identity is that of a save which was pruned and has been restored."""
    if reading.verified_at is None:
        has_better = manifest.reading and manifest.reading.verified_at and not reading.findings
        return manifest if has_better else replace(manifest, reading=reading)
    stored = replace(reading, digests={})
    if not reading.has_sound_bytes:
        return replace(manifest, reading=stored)

    description, old = reading.description, manifest.baseline
    payload = {*description.weight_files, *description.moment_files} & reading.digests.keys()
    shared = payload & old.digests.keys() if old else set()
    differing = sorted(file for file in shared if old and old.digests[file] != reading.digests[file])
    identity = xxhash.xxh3_128_hexdigest("".join(sorted(reading.digests[file] for file in payload)).encode())
    if old and shared and not differing:
        if description.is_opaque and (lost := old.digests.keys() - reading.digests.keys()):
            finding = Finding(
                FindingCode.MISSING, min(lost), "is gone since the save was verified", State.INCOMPLETE
            )
            return replace(manifest, reading=replace(stored, findings=(*stored.findings, finding)))
        baseline = Baseline(manifest.members, reading.digests, identity, old.place)
        return replace(manifest, reading=stored, baseline=baseline, place=old.place)

    leftover = _leftover(manifest, old, reading, payload) if old and differing else None
    if leftover or (description.looks_mixed and not differing):
        newer = differing[0] if differing else "the weights"
        message = f"is from an earlier save than {newer}: a second save under this name stopped halfway"
        finding = Finding(FindingCode.MIXED, leftover or description.marker or "", message, State.INCOMPLETE)
        return replace(manifest, reading=replace(stored, findings=(*stored.findings, finding)))
    place = WriteOrder(manifest.place.sequence, now) if is_back(identity) else manifest.place
    baseline = Baseline(manifest.members, reading.digests, identity, place)
    return replace(manifest, reading=stored, baseline=baseline, place=place, went_nonfinite=())


def _leftover(manifest: Manifest, old: Baseline, reading: VerifyResult, payload: set[str]) -> str | None:
    """A file that should have changed along with the others, and has not."""
    description = reading.description
    before = {(member.name, member.size, member.mtime_ns) for member in old.members}
    untouched = {m.name for m in manifest.members if (m.name, m.size, m.mtime_ns) in before}
    # After a copy every time is new, but no two steps share their optimizer moments.
    stale = [file for file in description.moment_files if old.digests.get(file) == reading.digests.get(file)]
    if description.marker in untouched:
        return description.marker
    if stale and len(stale) == len(description.moment_files):
        return stale[0]
    return None if description.marker else min(untouched & payload, default=None)
