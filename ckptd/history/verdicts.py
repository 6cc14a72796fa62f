"""The state of each checkpoint in a series: its own reading, and how it compares with the last good one."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from ckptd.history.changes import tensor_times
from ckptd.history.contents import (
    SAVES_TO_AGREE,
    agreeing,
    file_kinds,
    is_cut_short,
    lacking_files,
    lacking_tensors,
    later_additions,
    saved_with,
    small_files,
    why_hollow,
)
from ckptd.history.evidence import Evidence
from ckptd.history.shares import as_a_share, shares_among
from ckptd.model.files import Member
from ckptd.model.findings import SMALLER, Finding, FindingCode, State
from ckptd.model.records import Manifest, Nonfinite, TensorCounts
from ckptd.model.structs import replace

_WORST_FIRST = (State.CORRUPT, State.INCOMPLETE, State.UNREADABLE, State.NONFINITE)


class Verdict(Struct, frozen=True):
    """A checkpoint's state. Its manifest records what must outlast the pruning of its neighbours."""

    state: State
    findings: tuple[Finding, ...]
    manifest: Manifest
    smaller_than: str | None = None  # the key of the last good checkpoint, if this one holds less


def verdicts(
    oldest_first: Sequence[Evidence], excused: Collection[str], settled_before: float
) -> Iterator[Verdict]:
    """Judge each in turn. `excused` names the tensors that may be non-finite."""
    files = list(map(file_kinds, oldest_first))
    agreed, judge = agreeing(oldest_first, files), _Judge(excused, settled_before)
    shares = shares_among(oldest_first)
    for index, evidence in enumerate(oldest_first):
        yield judge.next(evidence, files[index], is_agreed=index in agreed, is_share=evidence.key in shares)


class _Judge:
    """Remembers what the last good step-named checkpoint was like."""

    def __init__(self, excused: Collection[str], settled_before: float) -> None:
        self._excused, self._settled_before = excused, settled_before
        self._key: str | None = None
        self._files: set[str] | None = None  # the kinds of file that the next one must have too
        self._all_files: set[str] = set()
        self._added: dict[str, float] = {}  # by kind of file, when it was put into the last good one
        # The small files of the last two, since the next one need only have those that both had.
        self._small_files: deque[dict[str, Member]] = deque(maxlen=2)
        self._all_small_files: Collection[str] = ()
        self._parsed: Collection[str] = ()  # those of the last one that are in a known format
        # The last good ones. Resumable checkpoints and weights-only ones rightly differ, so they are apart.
        self._references: dict[bool, deque[Evidence]] = defaultdict(lambda: deque(maxlen=SAVES_TO_AGREE))
        self._fixed_copies: list[Evidence] = []  # the sound guard copies of fixed names
        self._was_agreed = False
        self._with_inf: set[str] | None = None  # the tensors in which the last good one had an Inf
        self._is_unread = False  # the last one has not been verified, so `_with_inf` is not known yet

    def next(self, evidence: Evidence, files: set[str], is_agreed: bool, is_share: bool) -> Verdict:
        manifest, reading = evidence.manifest, evidence.manifest.reading
        if reading is None:
            self._is_unread |= not evidence.has_fixed_name
            return Verdict(State.UNVERIFIED, (), manifest)
        findings, smaller_than = [*reading.findings, *evidence.findings], None
        if is_share:
            findings = [
                as_a_share(evidence),
                *(finding for finding in findings if finding.code != FindingCode.MISSING),
            ]
        if not findings:
            findings, manifest, smaller_than = self._check_contents(evidence, files, is_agreed)
        nonfinite = [found for found in reading.nonfinite if found.tensor not in self._excused]
        doubtful = {found.tensor for found in nonfinite if not found.certain}
        known = doubtful if self._with_inf is None or self._is_unread else self._with_inf
        if new := doubtful - known - set(manifest.went_nonfinite):
            manifest = replace(manifest, went_nonfinite=tuple(sorted({*manifest.went_nonfinite, *new})))
        findings += _nonfinite_findings(nonfinite, manifest.went_nonfinite)
        findings = [
            replace(finding, state=None) if evidence.is_accepted(finding) else finding for finding in findings
        ]

        state = next(
            (state for state in _WORST_FIRST if any(finding.state is state for finding in findings)),
            State.GOOD,
        )
        is_sound = state is State.GOOD
        # Whether an Inf is new is unknown until the checkpoint before it has been read.
        if is_sound and (reading.verified_at is None or (doubtful and self._is_unread)):
            state = State.UNVERIFIED
        if state is State.INCOMPLETE and manifest.quiet_since > self._settled_before:
            state = State.WRITING
        counts = reading.description.counts
        if is_sound and evidence.has_fixed_name and evidence.origin:
            self._fixed_copies.append(evidence)
        if (
            is_sound
            and evidence.has_fixed_name
            and (manifest.reference != counts or manifest.smaller_versions)
        ):
            manifest = replace(manifest, reference=counts, smaller_versions=())
        elif is_sound and not evidence.has_fixed_name:
            added = later_additions(evidence)
            # A file that comes late in two checkpoints in a row is one that the trainer writes late.
            usual = self._all_files - self._added_after(evidence)
            extra = file_kinds(evidence, only=added) - usual if added else set()
            self._key, self._files, self._all_files = evidence.key, files - extra, files
            late = (member for member in evidence.candidate.members if member.name in added)
            self._added = {
                kind: math.inf if member.name in manifest.conversions else member.mtime_ns
                for member in late
                for kind in file_kinds(evidence, only={member.name})
            }
            if not reading.description.knows_its_files:
                small = small_files(evidence)
                self._small_files.append(saved_with(evidence, small, self._all_small_files))
                self._all_small_files, self._parsed = small.keys(), reading.description.other_parsed_files
            if counts:
                self._references[reading.description.resumable].appendleft(evidence)
            self._was_agreed = manifest.files_agreed or any(finding.code in SMALLER for finding in findings)
            self._is_unread = reading.verified_at is None
            self._with_inf = self._with_inf if self._is_unread else doubtful
        return Verdict(state, tuple(findings), manifest, smaller_than)

    def _check_contents(
        self, evidence: Evidence, files: set[str], is_agreed: bool
    ) -> tuple[list[Finding], Manifest, str | None]:
        """Return what it lacks, its manifest, and the key of the checkpoint that it is smaller than."""
        manifest, description = evidence.manifest, evidence.description

        def incomplete(code: FindingCode, message: str) -> list[Finding]:
            return [Finding(code, evidence.candidate.entries[0], message, State.INCOMPLETE)]

        if not description.has_weights:
            return incomplete(FindingCode.MISSING, "holds no weights"), manifest, None
        key, reference = self._reference_for(evidence)
        if hollow := why_hollow(description.counts, reference):
            return incomplete(FindingCode.HOLLOW, hollow), _with_reference(manifest, reference), None
        code, lack = FindingCode.FEWER_TENSORS, lacking_tensors(description.counts, reference)
        if not evidence.has_fixed_name and (lacking := self._lacking_files(evidence, files)):
            code, lack, key = FindingCode.FEWER_FILES, lacking, self._key
        if evidence.has_fixed_name:
            if lack and manifest.signature and manifest.signature not in manifest.smaller_versions:
                manifest = replace(
                    manifest, smaller_versions=(*manifest.smaller_versions, manifest.signature)
                )
            is_norm = len(manifest.smaller_versions) >= SAVES_TO_AGREE
            findings = incomplete(code, lack) if lack and not is_norm else []
            return findings, manifest, self._fuller_copy_of(evidence)
        # Those that follow an agreed checkpoint must stay good once it is pruned.
        if not manifest.files_agreed and (is_agreed if lack else self._was_agreed):
            manifest = replace(manifest, files_agreed=True)
        if lack and not manifest.files_agreed:
            return incomplete(code, lack), _with_reference(manifest, reference), key
        return [], manifest, key if lack else None

    def _lacking_files(self, evidence: Evidence, files: set[str]) -> str | None:
        description = evidence.description
        required = None if self._files is None else self._files - self._added_after(evidence)
        if lacking := lacking_files(description, files, required):
            return lacking
        if not self._small_files or not (last := self._small_files[-1]):
            return None
        # What was put into the last good one while this one existed was not saved with it.
        began = min(tensor_times(evidence.candidate.members), default=0)
        expected = {
            kind for kind in last.keys() & self._small_files[0].keys() if last[kind].mtime_ns <= began
        }
        own = {
            kind
            for kind, member in small_files(evidence).items()
            # A file that has lost its format, as by a power cut, counts as absent.
            if kind not in last
            or last[kind].name not in self._parsed
            or member.name in description.other_parsed_files
            if kind not in last or not is_cut_short(member, last[kind])
        }
        if not own <= set(self._all_small_files):
            return None  # their names may change from save to save
        return lacking_files(description, own & expected, expected)

    def _added_after(self, evidence: Evidence) -> set[str]:
        """Return the kinds of file that were put into the last good one only once this one existed."""
        began = min(tensor_times(evidence.candidate.members), default=0) if self._added else 0
        return {kind for kind, mtime_ns in self._added.items() if mtime_ns > began}

    def _fuller_copy_of(self, evidence: Evidence) -> str | None:
        """Return the key of the last guard copy of this fixed name that holds more than it does now."""
        for copy in reversed(self._fixed_copies):
            is_own = copy.origin is not None and copy.origin.key == evidence.key
            if is_own and lacking_tensors(evidence.description.counts, copy.description.counts):
                return copy.key
        return None

    def _reference_for(self, evidence: Evidence) -> tuple[str | None, TensorCounts | None]:
        """Return what to compare it with: the counts, and their checkpoint's key if it is still there."""
        description, stored = evidence.description, evidence.manifest.reference
        if stored and (stored.moments is not None) != description.resumable:
            stored = None
        if evidence.has_fixed_name and (stored or not description.resumable):
            return None, stored
        for earlier in self._references[description.resumable]:
            # Whether more files of weights are needed is for the layout or `lacking_files` to say.
            if evidence.has_fixed_name or not _has_more_weight_files(earlier, evidence):
                return earlier.key, earlier.description.counts
        return None, stored


def _has_more_weight_files(one: Evidence, other: Evidence) -> bool:
    if len(one.description.weight_files) <= len(other.description.weight_files):
        return False
    own, others = (
        file_kinds(evidence, only=set(evidence.description.weight_files)) for evidence in (one, other)
    )
    return own > others


def _with_reference(manifest: Manifest, reference: TensorCounts | None) -> Manifest:
    """Keep the verdict in force even after the trainer's rotation has removed the last good checkpoint."""
    return manifest if manifest.reference == reference else replace(manifest, reference=reference)


def _nonfinite_findings(found: list[Nonfinite], went_nonfinite: Collection[str]) -> Iterator[Finding]:
    counting = [nonfinite for nonfinite in found if nonfinite.certain or nonfinite.tensor in went_nonfinite]
    if shown := counting or found:
        first = shown[0]
        counts = " and ".join(
            f"{count} {kind}" for count, kind in ((first.nan, "NaN"), (first.inf, "Inf")) if count
        )
        others = f" (one of {len(shown)} such tensors)" if shown[1:] else ""
        state = State.NONFINITE if counting else None
        yield Finding(FindingCode.NONFINITE, first.file, f"{first.tensor} has {counts}{others}", state)
