"""Reads this node's shares of a save, and makes its part of them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ckptd.discover.members import relist
from ckptd.formats.defects import Defect, io_finding
from ckptd.layouts.describe import describe
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Candidate, Member, Naming
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.structs import replace
from ckptd.names.kinds import is_temporary
from ckptd.nodes.local import OwnSave
from ckptd.nodes.messages import OfferedSave, Part
from ckptd.verify.examine import digest_findings
from ckptd.verify.outlines import Outline, outline_of
from ckptd.verify.page_cache import sparing_the_cache
from ckptd.verify.sweep import Progress


class PartReader:
    """Reads each file once, however often its share grows."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._outlines: dict[str, dict[tuple[Path, Member], Outline]] = {}  # by label

    def keep_only(self, labels: Collection[str]) -> None:
        self._outlines = {label: found for label, found in self._outlines.items() if label in labels}

    def part_of(self, shares: Sequence[OwnSave], has_ended: bool) -> Part | None:
        """Return None while any of them may still be growing."""
        saves = []
        for own in shares:
            known = self._outlines.setdefault(own.label, {})
            if not (offered := self._offer(own.save, known, has_ended or own.save.settled)):
                return None
            saves.append(offered)
        return Part(shares[0].share.writer, shares[0].save.candidate.run.name, tuple(saves))

    def _offer(
        self, save: Checkpoint, known: dict[tuple[Path, Member], Outline], is_settled: bool
    ) -> OfferedSave | None:
        candidate, name, own = save.candidate, save.candidate.name, _without_stale_files(save)
        step = describe(own).description.step if name.step is None and name.number is None else None
        # Only a pause shows that all nodes have finished overwriting it.
        is_overwritten = name.naming is Naming.FIXED and candidate.is_folder and step is None
        if not is_settled and (is_overwritten or any(is_temporary(m.name) for m in candidate.members)):
            return None
        outlines, findings = [], [candidate.listing_error] if candidate.listing_error else []
        with sparing_the_cache(candidate, self._progress) as progress:
            for member in (member for member in own.members if not is_temporary(member.name)):
                try:
                    outline = known.get((candidate.run, member))
                    if not (outline := outline or outline_of(candidate.run, member, is_settled, progress)):
                        return None
                except (Defect, OSError) as error:
                    if not is_settled:
                        return None
                    findings.append(
                        error.finding(member.name)
                        if isinstance(error, Defect)
                        else io_finding(member.name, error)
                    )
                else:
                    outlines.append(known.setdefault((candidate.run, member), outline))
        if relist(candidate).members != candidate.members:
            return None
        digests = {outline.member.name: outline.digest for outline in outlines}
        before = save.manifest.share.digests if save.manifest.share else {}
        findings += digest_findings(digests, before, "verified", ())
        if save.rejected and save.share and save.share.commit != "present":  # so no note can say it
            message = f"was rejected on node {save.share.writer.rank}"
            findings.append(Finding(FindingCode.REJECTED, "", message, State.INCOMPLETE))
        return OfferedSave(
            candidate.key, name, own.entries, candidate.declared, step, tuple(outlines), tuple(findings)
        )


def _without_stale_files(save: Checkpoint) -> Candidate:
    """Leave out the files from before this attempt, such as the restored ones of other ranks."""
    stale = {member.name for member in save.manifest.share.stale} if save.manifest.share else set()
    members = tuple(member for member in save.candidate.members if member.name not in stale)
    entries = tuple(entry for entry in save.candidate.entries if entry not in stale)
    return replace(save.candidate, members=members, entries=entries or save.candidate.entries)
