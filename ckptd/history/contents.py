"""Compares what a checkpoint holds, in files and in tensors, with what the last good one held."""

import re
from collections.abc import Collection, Mapping, Sequence

from ckptd.formats.limits import MARKER_BYTES
from ckptd.history.changes import tensor_times
from ckptd.history.evidence import Evidence
from ckptd.layouts.dating import after_a_pause, dating_members, shared_state
from ckptd.model.files import CheckpointName, Member
from ckptd.model.records import CheckpointInfo, TensorCounts
from ckptd.names.kinds import (
    is_for_serving,
    is_named_marker,
    is_note,
    is_shared_state,
    is_temporary,
    is_tensor_file,
    is_text_record,
)
from ckptd.names.parser import SHARD_NUMBER

# This many whole checkpoints in a row with the same contents make those the norm.
SAVES_TO_AGREE = 3
# With this share of its tensors empty, and at least two, a checkpoint is hollow even if it is the first.
_HOLLOW_SHARE = 0.25
_CUT_SHARE = 0.6
# A trainer writes its small files right after its tensors. An uploader or an evaluator takes longer.
_PROMPT_NS = 10e9
_NUMBERS = re.compile(r"(?:(?<=[=_-])-)?\d+\.\d+(?:e-?\d+)?|(?<!rank)(?<!rank_)(?<!\d)\d+")


def later_additions(evidence: Evidence) -> set[str]:
    """Return the members that were added after the save, as ckptd saw it or as the mtimes show."""
    added = set(filter(is_tensor_file, evidence.manifest.additions))
    if evidence.candidate.is_folder:  # a copy of sibling files would leave such gaps between them too
        added |= {member.name for member in after_a_pause(dating_members(evidence.candidate.members))}
    # Nobody adds an optimizer or an end marker afterwards. Those were only slow to come.
    return added - {evidence.description.marker, *evidence.description.moment_files}


def file_kinds(evidence: Evidence, only: Collection[str] | None = None) -> set[str]:
    """Return the names of its tensor files and end marker, without what changes from step to step.

    With `only`, just those members count.
    """
    members = (member for member in _own_members(evidence) if _is_essential(evidence, member.name))
    return {_kind_of(evidence, member.name) for member in members if only is None or member.name in only}


def small_files(evidence: Evidence) -> dict[str, Member]:
    """Return its other files by such names, without logs and results."""
    members = [
        member
        for member in _own_members(evidence)
        if _is_a_marker(member) or not _is_essential(evidence, member.name)
        if not is_note(_name_inside(evidence, member.name))
        and not (member.name in evidence.candidate.entries and is_for_serving(member.name))
    ]
    return {re.sub(r"\d+", "#", _kind_of(evidence, member.name)): member for member in members}


def saved_with(
    evidence: Evidence, files: Mapping[str, Member], earlier: Collection[str] = ()
) -> dict[str, Member]:
    """Return those of its small files that its trainer wrote, and nobody added afterwards.

    One that ckptd saw come late is the trainer's all the same if the `earlier` checkpoint had it too.
    """
    if not files:
        return {}
    ended, added = max(tensor_times(evidence.candidate.members), default=0), evidence.manifest.additions
    prompt = {kind: member for kind, member in files.items() if member.mtime_ns - ended <= _PROMPT_NS}
    return {kind: member for kind, member in prompt.items() if member.name not in added or kind in earlier}


def is_cut_short(file: Member, before: Member) -> bool:
    """Whether an end marker is far shorter than in the save before. Nothing else shows that it is whole."""
    return _is_a_marker(before) and file.size < _CUT_SHARE * before.size


def _is_a_marker(file: Member) -> bool:
    name = file.name.rpartition("/")[2]
    is_small = file.size <= MARKER_BYTES and not (is_tensor_file(name) or is_text_record(name))
    return is_small and is_named_marker(name)


def _own_members(evidence: Evidence) -> list[Member]:
    shared = shared_state(evidence.candidate.members)
    if evidence.origin and not evidence.has_fixed_name:
        shared = [
            member
            for member in evidence.candidate.members
            if is_shared_state(evidence.candidate.original_name(member.name))
        ]
    whole = (
        member for member in evidence.candidate.members if member.name not in evidence.description.cut_files
    )
    return [member for member in whole if not is_temporary(member.name) and member not in shared]


def _is_essential(evidence: Evidence, member: str) -> bool:
    candidate, description = evidence.candidate, evidence.description
    if is_tensor_file(member) or member == description.marker:
        return True
    if member in candidate.entries:  # a sibling file
        return not is_for_serving(member) and (candidate.name.has_parts or not is_text_record(member))
    return member.removeprefix(f"{candidate.entries[0]}/") in description.usual_files


def _name_inside(evidence: Evidence, member: str) -> str:
    name = evidence.candidate.original_name(member)
    return name.partition("/")[2] or name if evidence.candidate.is_folder else name


def _kind_of(evidence: Evidence, member: str) -> str:
    candidate, name = evidence.candidate, SHARD_NUMBER.sub("", evidence.candidate.original_name(member))
    if not candidate.is_folder:
        return _NUMBERS.sub("#", name)
    entry, _, inside = name.removeprefix("../").partition("/")
    if not candidate.name.has_parts:
        return _without_own_numbers(candidate.name, inside)
    first, slash, rest = inside.partition("/")
    is_in_a_side_folder = not re.search(r"\d", entry)
    inside = (
        _NUMBERS.sub("#", first) + slash + rest
        if is_in_a_side_folder
        else _without_own_numbers(candidate.name, inside)
    )
    return f"{_NUMBERS.sub('#', entry)}/{inside}".rstrip("/")


def _without_own_numbers(name: CheckpointName, file: str) -> str:
    if "/" in file or not re.search(r"step|epoch|iter", file):
        return file
    own = {str(number) for number in (name.step, name.epoch, name.number)}
    return re.sub(r"\d+", lambda digits: "#" if str(int(digits[0])) in own else digits[0], file)


def lacking_files(description: CheckpointInfo, files: set[str], expected: set[str] | None) -> str | None:
    """Say which files it lacks. `expected` has the last good checkpoint's, if there was one."""
    if description.knows_its_files:
        return None
    if expected is None:
        # In a save of several parts, they lie in the one that is a folder.
        inside = files | {file.partition("/")[2] for file in files}
        lacking = [name for name in description.usual_files if name not in inside]
        return f"lacks {', '.join(lacking)}, which this trainer always writes" if lacking else None
    whole = " in one piece" if description.cut_files else ""
    return (
        f"lacks {', '.join(sorted(expected - files))}, which the last good save has{whole}"
        if files < expected
        else None
    )


def why_hollow(counts: TensorCounts | None, reference: TensorCounts | None) -> str | None:
    """Say how many of its weights have no values, if that is more than a model has by design."""
    if counts is None:
        return None
    total = counts.weights + counts.empty
    is_emptier = (
        reference is not None and counts.empty > reference.empty and counts.weights < reference.weights
    )
    if is_emptier or counts.empty >= max(2, _HOLLOW_SHARE * total):
        return f"has no values in {counts.empty} of its {total} weights, as when they were never gathered"
    return None


def lacking_tensors(counts: TensorCounts | None, reference: TensorCounts | None) -> str | None:
    """Say what it has lost. Another number of ranks changes the count of tensors, but not of their values."""
    if counts is None or reference is None:
        return None
    has_fewer = counts.weights < reference.weights and counts.weight_items < reference.weight_items
    if has_fewer or 2 * counts.weight_items < reference.weight_items:
        return (
            f"has {counts.weight_items:,} values in {counts.weights} weights, "
            f"where the last good save has {reference.weight_items:,} in {reference.weights}"
        )
    moments, expected = counts.moments or 0, reference.moments or 0
    if moments < expected and counts.moment_items < 0.9 * reference.moment_items:
        return f"has {moments} tensors of optimizer state, where the last good save has {expected}"
    return None


def agreeing(oldest_first: Sequence[Evidence], files: Sequence[set[str]]) -> set[int]:
    """Return the indexes of the checkpoints that stand in a long enough row with the same contents."""
    agreed: set[int] = set()
    row: list[int] = []
    shape: object = None
    small: dict[str, Member] = {}
    for index, evidence in enumerate(oldest_first):
        reading, counts = evidence.manifest.reading, evidence.description.counts
        if evidence.has_fixed_name:
            continue
        if not reading or reading.findings or not reading.description.has_weights:
            row = []
            continue
        earlier = small
        small = {} if reading.description.knows_its_files else saved_with(evidence, small_files(evidence))
        tensors, parsed = counts and (counts.weights, counts.moments), reading.description.other_parsed_files
        before, shape = shape, (files[index], set(small), tensors, len(parsed))
        is_alike = shape == before and not any(is_cut_short(small[kind], earlier[kind]) for kind in small)
        row = [*row[-SAVES_TO_AGREE:], index] if is_alike else [index]
        if len(row) >= SAVES_TO_AGREE:
            agreed.update(row)
    return agreed
