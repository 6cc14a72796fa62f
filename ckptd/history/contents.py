"""Compares what a checkpoint holds, in files and in tensors, with what the last good one held."""

import re
from collections.abc import Collection, Sequence

from ckptd.history.changes import is_long_after
from ckptd.history.evidence import Evidence
from ckptd.layouts.names import SHARD_NUMBER, dating_members, is_temporary, is_tensor_file
from ckptd.model.records import CheckpointInfo, TensorCounts

# This many whole checkpoints in a row with the same contents make those the norm.
SAVES_TO_AGREE = 3
# With this share of its tensors empty, and at least two, a checkpoint is hollow even if it is the first.
_HOLLOW_SHARE = 0.25


def later_additions(evidence: Evidence) -> set[str]:
    """Return the members that were added after the save, as ckptd saw it or as the mtimes show."""
    added = set(evidence.manifest.additions)
    if evidence.candidate.is_folder:  # a copy of sibling files would leave such gaps between them too
        by_time = sorted(dating_members(evidence.candidate.members), key=lambda member: member.mtime_ns)
        for index in range(1, len(by_time)):
            if is_long_after(by_time[index], by_time[index - 1].mtime_ns):
                added |= {member.name for member in by_time[index:]}
                break
    # Nobody adds an optimizer or an end marker afterwards. Those were only slow to come.
    return added - {evidence.description.marker, *evidence.description.moment_files}


def file_kinds(evidence: Evidence, only: Collection[str] | None = None) -> set[str]:
    """Return the names of its tensor files and end marker, without what changes from step to step.

    With `only`, just those members count.
    """
    candidate, description = evidence.candidate, evidence.description
    own = {str(number) for number in (candidate.name.step, candidate.name.epoch, candidate.name.number)}
    wanted = {description.marker, *(f"{candidate.entries[0]}/{file}" for file in description.usual_files)}
    kinds = set()
    for member in candidate.members:
        if only is not None and member.name not in only:
            continue
        if (is_tensor_file(member.name) and not is_temporary(member.name)) or member.name in wanted:
            name = evidence.name_in_run(member.name)
            kind = SHARD_NUMBER.sub("", name.partition("/")[2] if candidate.is_folder else name)
            if not candidate.is_folder:
                kind = re.sub(r"\d+\.\d+|(?<!rank)(?<!rank_)(?<!\d)\d+", "#", kind)
            elif "/" not in kind and re.search(r"step|epoch|iter", kind):
                kind = re.sub(r"\d+", lambda digits: "#" if str(int(digits[0])) in own else digits[0], kind)
            kinds.add(kind)
    return kinds


def lacking_files(description: CheckpointInfo, files: set[str], expected: set[str] | None) -> str | None:
    """Say which files it lacks. `expected` has the last good checkpoint's, if there was one."""
    if description.knows_its_files:
        return None
    if expected is None:
        lacking = [name for name in description.usual_files if name not in files]
        return f"lacks {', '.join(lacking)}, which this trainer always writes" if lacking else None
    return (
        f"lacks {', '.join(sorted(expected - files))}, which the last good save has"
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
    for index, evidence in enumerate(oldest_first):
        reading, counts = evidence.manifest.reading, evidence.description.counts
        if evidence.has_fixed_name:
            continue
        if not reading or reading.findings or not reading.description.has_weights:
            row = []
            continue
        before, shape = shape, (files[index], counts and (counts.weights, counts.moments))
        row = [*row[-SAVES_TO_AGREE:], index] if shape == before else [index]
        if len(row) >= SAVES_TO_AGREE:
            agreed.update(row)
    return agreed
