"""Compares a new reading with the checkpoint's own past: the same one, a new one, or half of each."""

from collections.abc import Callable

import xxhash

from ckptd.history.changes import written_at
from ckptd.layouts.dating import dating_members, shared_state
from ckptd.layouts.sidecars import is_named_as_a_sidecar
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.records import Baseline, Manifest, SeenBefore, VerifyResult, WriteOrder
from ckptd.model.structs import replace


def expected_digests(manifest: Manifest) -> dict[str, str]:
    """Return the digests of the members that nobody has saved again. Other bytes there are damage."""
    if not (baseline := manifest.baseline):
        return {}
    before = {(member.name, member.size, member.mtime_ns) for member in baseline.members}
    same = (
        member.name for member in manifest.members if (member.name, member.size, member.mtime_ns) in before
    )
    return {name: baseline.digests[name] for name in same if name in baseline.digests}


def apply_result(
    manifest: Manifest, reading: VerifyResult, is_restored: Callable[[str], bool], now: float
) -> Manifest:
    """Return the manifest with a new reading in it, and with the place in the order that this shows.

    `is_restored` says whether a signature or identity is that of a pruned checkpoint which has come back.
    """
    is_copy = manifest.sighting is not None and manifest.sighting.signature == reading.signature
    if manifest.sighting and is_copy:
        manifest = replace(manifest, place=manifest.sighting.place)
    elif reading.signature and not manifest.reading and is_restored(reading.signature):
        manifest = replace(manifest, place=replace(manifest.place, restored_at=now))

    if reading.has_sound_bytes:
        manifest = _compare_digests(manifest, reading, is_restored, now)
    elif reading.verified_at or reading.findings or not (manifest.reading and manifest.verified_at):
        manifest = replace(manifest, reading=replace(reading, digests={}))
    else:  # a probe must not replace a verdict
        old, new = manifest.reading.figures, reading.figures
        figures = replace(new, peaks=old.peaks) if old and new else new
        probed = replace(
            manifest.reading,
            description=reading.description,
            signature=reading.signature,
            figures=figures,
            training=reading.training,
            version=reading.version,
        )
        manifest = replace(manifest, reading=probed)
    return _with_sighting(manifest)


def _with_sighting(manifest: Manifest) -> Manifest:
    """Record where this signature stands. A copy that is still arriving must not replace the whole."""
    old, files, reading = manifest.sighting, len(dating_members(manifest.members)), manifest.reading
    if not reading or not reading.signature:
        return manifest
    if old and old.signature != reading.signature and (reading.findings or files < old.files):
        return manifest
    scores = old.logged_scores if old and old.signature == reading.signature else {}
    return replace(
        manifest, sighting=SeenBefore(reading.signature, files, manifest.place, written_at(manifest), scores)
    )


def _compare_digests(
    manifest: Manifest, reading: VerifyResult, is_restored: Callable[[str], bool], now: float
) -> Manifest:
    description, old, stored = reading.description, manifest.baseline, replace(reading, digests={})
    payload = {*description.weight_files, *description.moment_files} & reading.digests.keys()
    payload -= {member.name for member in shared_state(manifest.members)}
    shared = payload & old.digests.keys() if old else set()
    differing = sorted(file for file in shared if old and old.digests[file] != reading.digests[file])
    identity = xxhash.xxh3_128_hexdigest("".join(sorted(reading.digests[file] for file in payload)).encode())

    def incomplete(code: FindingCode, file: str, message: str) -> Manifest:
        findings = (*stored.findings, Finding(code, file, message, State.INCOMPLETE))
        return replace(manifest, reading=replace(stored, findings=findings))

    is_sighted = manifest.sighting is not None and manifest.sighting.signature == reading.signature
    if old and shared and not differing:
        if description.is_opaque and (lost := _lost_files(old, reading)):
            return incomplete(FindingCode.MISSING, min(lost), "is gone since the save was verified")
        if reading.digests == old.digests:  # in a guard copy, the names no longer show a shared optimizer
            identity = old.identity
        # A copy that arrives file by file is verified in part before it is known as one.
        place = manifest.place if is_sighted and manifest.place.sequence < old.place.sequence else old.place
        baseline = Baseline(manifest.members, reading.digests, identity, place)
        return replace(manifest, reading=stored, baseline=baseline, place=place)

    leftover = _leftover(manifest, old, reading, payload) if old and differing else None
    if leftover or (description.looks_mixed and not differing):
        newer = differing[0] if differing else "the weights"
        message = f"is from an earlier save than {newer}: a second save under this name stopped halfway"
        return incomplete(FindingCode.MIXED, leftover or description.marker or "", message)
    # It has its old place, and yet was saved again, with changes that the signature's samples missed.
    if old and differing and is_sighted and manifest.place == old.place:
        manifest = replace(manifest, place=WriteOrder(manifest.found_in), sighting=None)
    place = WriteOrder(manifest.place.sequence, now) if is_restored(identity) else manifest.place
    baseline = Baseline(manifest.members, reading.digests, identity, place)
    return replace(manifest, reading=stored, baseline=baseline, place=place, went_nonfinite=())


def _lost_files(old: Baseline, reading: VerifyResult) -> set[str]:
    lost = old.digests.keys() - reading.digests.keys() - {member.name for member in shared_state(old.members)}
    return {name for name in lost if not is_named_as_a_sidecar(name)}  # 0.2.0 took those for members


def _leftover(manifest: Manifest, old: Baseline, reading: VerifyResult, payload: set[str]) -> str | None:
    """Return a file that should have changed along with the others, and has not."""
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
