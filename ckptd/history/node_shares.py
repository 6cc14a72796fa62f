"""Follows the saves that a node writes under `exec --nodes`, and judges each as the save that it is part of.

Whatever the verdict on that whole save, the share itself is never good: no trainer could resume from it.
"""

from collections.abc import Container, Iterable, Sequence

from ckptd.history.digests import apply_result
from ckptd.history.evidence import Evidence
from ckptd.layouts.dating import dating_members
from ckptd.model.checkpoint import Checkpoint, Series, WholeVerdict
from ckptd.model.files import Candidate, Naming
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.nodes import Node, Share, WholeSave
from ckptd.model.records import Manifest, VerifyResult
from ckptd.model.scores import Metric
from ckptd.model.structs import replace
from ckptd.units import format_nodes


def share_after_change(
    candidate: Candidate, old: Manifest | None, node: Node | None, others: Iterable[Manifest]
) -> Share | None:
    """Return what a save is now that its files have changed. `node` is set if `exec --nodes` was at work."""
    share, before = old.share if old else None, {member[:3] for member in old.members} if old else set()
    new = [member for member in dating_members(candidate.members) if member[:3] not in before]
    if share and (not new or share.writer == node):
        stale = tuple(member for member in share.stale if member[:3] in {m[:3] for m in candidate.members})
        return replace(
            _unjudged(share, candidate, before), stale=stale, commit="none" if new else share.commit
        )
    if node and new:
        stale = tuple(member for member in candidate.members if member[:3] in before)
        is_alone = _has_saved_alone(node, candidate.name.series, others)
        return Share(node, stale, is_alone=is_alone, is_main=is_alone)
    if not share or share.is_alone or candidate.name.naming is Naming.FIXED:
        return None
    # Someone has copied in the files of other nodes, or else has only copied this share.
    is_gathered = any(member.name not in {name for name, _, _ in before} for member in new)
    return None if is_gathered else _unjudged(share, candidate, before)


def _unjudged(share: Share, candidate: Candidate, before: Container[object]) -> Share:
    untouched = (member.name for member in candidate.members if member[:3] in before)
    digests = {name: share.digests[name] for name in untouched if name in share.digests}
    return replace(share, digests=digests, whole=None, waits_for=())


def _has_saved_alone(node: Node, series: str, manifests: Iterable[Manifest]) -> bool:
    """Whether no other node had a part in the series' earlier saves of this attempt."""
    shares = [manifest.share for manifest in manifests if manifest.share and manifest.series == series]
    judged = [share for share in shares if share.writer == node and (share.is_alone or share.whole)]
    return bool(judged) and all(share.is_alone for share in judged)


def without_whole(manifest: Manifest, waits_for: tuple[int, ...]) -> Manifest:
    assert manifest.share
    baseline = None if manifest.share.whole else manifest.baseline
    share = replace(manifest.share, whole=None, waits_for=waits_for)
    return replace(manifest, reading=None, baseline=baseline, share=share)


def as_ordinary(manifest: Manifest, is_main: bool) -> Manifest:
    """Return the manifest of a share that has proved to be all there is of its save."""
    if not (share := manifest.node_share):
        return manifest
    alone = Share(share.writer, is_alone=True, is_main=is_main)
    return replace(without_whole(manifest, ()), share=alone)


def waiting_for(manifest: Manifest, ranks: tuple[int, ...]) -> Manifest:
    """Return the manifest of a share with the nodes that are still to send theirs."""
    share = manifest.node_share
    is_awaited = share is not None and share.whole is not None and share.commit != "present"
    return replace(manifest, share=replace(share, waits_for=ranks)) if share and is_awaited else manifest


def with_whole(
    manifest: Manifest, whole: WholeSave, reading: VerifyResult, is_main: bool, digests: dict[str, str]
) -> Manifest:
    """Return the manifest of a share with the reading of its whole save."""
    assert manifest.share
    if manifest.share.whole == whole and manifest.reading and manifest.reading.findings == reading.findings:
        return manifest
    share = replace(manifest.share, whole=whole, is_alone=False, is_main=is_main, waits_for=())
    own = {member.name: digests[member.name] for member in manifest.members if member.name in digests}
    share = replace(share, digests=own | share.digests)
    judged = apply_result(replace(manifest, reading=None, baseline=None), reading, lambda _: False, 0.0)
    return replace(judged, share=share)


def as_whole_evidence(evidence: Evidence, metrics: Sequence[Metric]) -> Evidence:
    """Return it with the files of all nodes. Until those are known, a share has no reading."""
    if not ((share := evidence.manifest.node_share) and (whole := share.whole)):
        return evidence
    candidate = replace(
        evidence.candidate,
        name=whole.name,
        entries=whole.entries,
        is_folder=whole.is_folder,
        members=whole.members,
    )
    # A score that came just before the commit was pruned has not reached this node, and was not the best.
    missed = metrics if share.commit == "gone" and not share.is_main else ()
    unmeasured = {metric.name: None for metric in missed if not metric.key_in(share.scores)}
    return replace(evidence, candidate=candidate, scores=share.scores | unmeasured)


def as_shares(judged: Sequence[Checkpoint], on_disk: dict[str, Candidate]) -> tuple[Checkpoint, ...]:
    """Return them as they lie on this disk. Each share keeps the verdict on its whole save for `as_whole`."""
    return tuple(_as_share(save, on_disk[save.key]) if save.share else save for save in judged)


def _as_share(save: Checkpoint, own: Candidate) -> Checkpoint:
    assert save.share
    finding = Finding(FindingCode.NODE_SHARE, "", _describe(save, save.share), State.UNREADABLE)
    is_entry_here = any(f"{save.path}/".startswith(f"{entry}/") for entry in own.entries)
    return replace(
        save,
        candidate=replace(own, name=save.candidate.name),
        description=save.description if is_entry_here else replace(save.description, path=own.entries[0]),
        state=State.UNREADABLE,
        findings=(finding, *save.findings),
        ever_whole=save.share.commit != "none",
        whole=WholeVerdict(save.candidate, save.description, save.state, save.findings),
    )


def gets_scores_from_another_node(every: Iterable[Series]) -> bool:
    """Whether another node commits the run's saves. That one has the logs, and notes their scores."""
    shares = (save.share for series in every for save in series.checkpoints if save.as_whole.usable)
    latest = next(filter(None, shares), None)
    return latest is not None and not latest.is_main


def _describe(save: Checkpoint, share: Share) -> str:
    own = f"the share of node {share.writer.rank} of {share.writer.nodes}"
    if share.commit == "present":
        return f"{own}, committed"
    if share.waits_for:
        return f"{own}, waiting for {format_nodes(share.waits_for)}"
    if not share.whole:
        return f"{own}, not checked with the others yet"
    return f"{own}, not in the mirror" if save.may_be_usable else f"{own}; as a whole, {save.state}"
