"""The state of each save in a series: its own reading, and how it compares with the last good one."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from ckptd.history.evidence import Evidence
from ckptd.layouts.names import SHARD_NUMBER, is_temporary, is_tensor_file
from ckptd.model.files import Naming
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.records import Manifest, Nonfinite, VerifyResult

SAVES_TO_AGREE = 3
_WORST_FIRST = (State.CORRUPT, State.INCOMPLETE, State.UNREADABLE, State.NONFINITE)


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    findings: tuple[Finding, ...]
    manifest: Manifest


def verdicts(
    oldest_first: list[Evidence], excused: Collection[str], settled_before: float
) -> Iterator[Verdict]:
    files = [_file_kinds(each) for each in oldest_first]
    agreed = _agreed(oldest_first, files)
    expected: dict[str, str] | None = None
    doubtful_before: set[str] | None = None
    previous_unread = follows_agreement = False
    for index, evidence in enumerate(oldest_first):
        manifest, reading = evidence.manifest, evidence.manifest.reading
        in_line = evidence.candidate.name.naming is not Naming.FIXED
        if reading is None:
            yield Verdict(State.UNVERIFIED, (), manifest)
            previous_unread = previous_unread or in_line
            continue
        findings = [*reading.findings, *evidence.findings]
        if not findings and not reading.description.has_weights:
            findings.append(
                Finding(
                    FindingCode.MISSING, evidence.candidate.entries[0], "holds no weights", State.INCOMPLETE
                )
            )
        if in_line and not findings and not reading.description.knows_its_files and not manifest.files_agreed:
            lacking = _lacking(files[index], expected, reading)
            # Those that follow an agreed save must stay good once it is pruned.
            if (lacking and index in agreed) or (not lacking and follows_agreement):
                manifest = replace(manifest, files_agreed=True)
            elif lacking:
                model = "the last good save" if expected else "its kind"
                message = f"lacks {', '.join(lacking)}, which {model} has"
                findings.append(
                    Finding(FindingCode.FEWER_FILES, evidence.candidate.entries[0], message, State.INCOMPLETE)
                )

        nonfinite = [each for each in reading.nonfinite if each.tensor not in excused]
        doubtful = {each.tensor for each in nonfinite if not each.certain}
        if doubtful_before is not None and (new := doubtful - doubtful_before) and not previous_unread:
            manifest = replace(manifest, went_nonfinite=tuple(sorted({*manifest.went_nonfinite, *new})))
        findings += _nonfinite_findings(nonfinite, manifest.went_nonfinite)

        accepted = evidence.annotation.accepted if evidence.annotation else ()
        findings = [replace(f, state=None) if f.label in accepted else f for f in findings]
        state = next((state for state in _WORST_FIRST if any(f.state is state for f in findings)), State.GOOD)
        is_sound = state is State.GOOD
        # Whether an Inf is new cannot be told before the save ahead of it has been read.
        if is_sound and (reading.verified_at is None or (doubtful and previous_unread)):
            state = State.UNVERIFIED
        if state is State.INCOMPLETE and manifest.quiet_since > settled_before:
            state = State.WRITING
        if is_sound and in_line:
            expected = files[index]
            follows_agreement = manifest.files_agreed or any(
                f.code == FindingCode.FEWER_FILES for f in findings
            )
            previous_unread = reading.verified_at is None
            doubtful_before = doubtful_before if previous_unread else doubtful
        yield Verdict(state, tuple(findings), manifest)


def _file_kinds(evidence: Evidence) -> dict[str, str]:
    """The save's tensor files and end marker, by what stays the same in their names from step to step."""
    candidate, reading = evidence.candidate, evidence.manifest.reading
    if reading is None or reading.description.knows_its_files:
        return {}
    own = {str(number) for number in (candidate.name.step, candidate.name.epoch, candidate.name.number)}
    wanted = {
        reading.description.marker,
        *(f"{candidate.entries[0]}/{f}" for f in reading.description.usual_files),
    }
    kinds = {}
    for member in candidate.members:
        if (is_tensor_file(member.name) and not is_temporary(member.name)) or member.name in wanted:
            name = evidence.name_in_run(member.name)
            name = name.partition("/")[2] if candidate.is_folder else name
            kind = SHARD_NUMBER.sub("", name)
            if not candidate.is_folder:
                kind = re.sub(r"\d+\.\d+|(?<!rank)(?<!rank_)(?<!\d)\d+", "#", kind)
            elif "/" not in name and re.search(r"step|epoch|iter", name):
                kind = re.sub(r"\d+", lambda digits: "#" if str(int(digits[0])) in own else digits[0], kind)
            kinds[kind] = name
    return kinds


def _agreed(saves: list[Evidence], files: list[dict[str, str]]) -> set[int]:
    """The saves that stand in a long enough row of whole ones with the same files."""
    agreed: set[int] = set()
    row: list[int] = []
    for index, evidence in enumerate(saves):
        reading = evidence.manifest.reading
        if evidence.candidate.name.naming is Naming.FIXED:
            continue
        if not reading or reading.findings or not reading.description.has_weights:
            row = []
            continue
        row = (
            [*row[-SAVES_TO_AGREE:], index]
            if row and files[row[-1]].keys() == files[index].keys()
            else [index]
        )
        if len(row) >= SAVES_TO_AGREE:
            agreed.update(row)
    return agreed


def _lacking(files: dict[str, str], expected: dict[str, str] | None, reading: VerifyResult) -> list[str]:
    if expected is None:
        return [name for name in reading.description.usual_files if name not in files]
    return [kind for kind in expected if kind not in files] if files.keys() < expected.keys() else []


def _nonfinite_findings(found: list[Nonfinite], went_nonfinite: Collection[str]) -> Iterator[Finding]:
    counting = [each for each in found if each.certain or each.tensor in went_nonfinite]
    if shown := counting or found:
        first = shown[0]
        counts = " and ".join(
            f"{count} {kind}" for count, kind in ((first.nan, "NaN"), (first.inf, "Inf")) if count
        )
        message = f"{first.tensor} has {counts}" + (
            f" (one of {len(shown)} such tensors)" if shown[1:] else ""
        )
        yield Finding(FindingCode.NONFINITE, first.file, message, State.NONFINITE if counting else None)
