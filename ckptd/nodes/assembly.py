"""Puts the nodes' parts together as sparse files, and reads the result as one save."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptd.discover.members import list_candidate
from ckptd.layouts.describe import describe
from ckptd.layouts.layout import is_interchangeable
from ckptd.mirror.remote.records import is_plain_path
from ckptd.model.files import Naming, path_in
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.nodes import WholeSave
from ckptd.model.records import CheckpointInfo, VerifyResult
from ckptd.model.structs import replace
from ckptd.names.parser import RANK_OR_SHARD, SHARD_NUMBER
from ckptd.nodes.messages import Judged, OfferedSave, Part, Verdict
from ckptd.units import format_nodes
from ckptd.verify.outlines import Outline, examine_outlines, write_sparse

_WHOLE_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)\d+(?!\.?\d)")


class Absent(NamedTuple):
    """The ranks of the nodes that have no part."""

    lost: tuple[int, ...] = ()  # they had one
    unrecognised: tuple[int, ...] = ()
    # Nothing shows that they were to write none: the trainer was cut short, or the disk is a new one.
    in_doubt: tuple[int, ...] = ()


class _Share(NamedTuple):
    rank: int
    save: OfferedSave


def judge_parts(
    parts: Mapping[int, Part], absent: Absent, label: str, room: str, main: int | None
) -> Verdict:
    """Return a verdict on each save that the parts, which are given by rank, have a share of.

    `main` is the node that has committed the saves so far, if any has.
    """
    shares = [_Share(rank, save) for rank, part in sorted(parts.items()) for save in part.saves]
    judged = []
    for group in _by_save(shares, main):
        with tempfile.TemporaryDirectory(prefix="ckptd-") as folder:
            run = Path(folder, parts[group[0].rank].run)
            judged.append(_judge(run, group, absent, label, room))
    return Verdict(tuple(judged))


def _by_save(shares: Sequence[_Share], main: int | None) -> list[list[_Share]]:
    """Sort the shares into saves. The first of each is that of `main`, or else the one with most files."""
    groups: dict[object, list[_Share]] = defaultdict(list)
    for share in sorted(
        shares, key=lambda s: (s.rank != main, -len(s.save.outlines), _names_in(s.save), s.rank)
    ):
        groups[share.save.name.series, share.save.name.counters].append(share)
    first, *others = sorted(groups.values(), key=lambda group: -_size_of(group[0].save)) or [[]]
    # A rank's file is a part of the save on the first node, and looks like a series of its own elsewhere.
    ranks = {share.rank for share in first}
    strays = [
        group
        for group in others
        if all(share.rank not in ranks and RANK_OR_SHARD.search(share.save.key) for share in group)
    ]
    first = [*first, *(share for group in strays for share in group)]
    return [group for group in (first, *others) if group and group not in strays]


def _names_in(save: OfferedSave) -> list[str]:
    return [outline.member.name for outline in save.outlines]


def _size_of(save: OfferedSave) -> int:
    return sum(outline.member.size for outline in save.outlines)


def _judge(run: Path, group: Sequence[_Share], absent: Absent, label: str, room: str) -> Judged:
    main = group[0].save
    files, clashes = _one_of_each_file(group)
    entries = tuple(dict.fromkeys(entry for share in group for entry in share.save.entries))
    run.mkdir()
    for name, (_, outline) in files.items():
        if is_plain_path(name.removeprefix("../")):
            write_sparse(outline, path_in(run, name))
    for folder, _, _ in os.walk(run):  # as when its files were overwritten in place
        os.utime(folder, (0, 0))
    candidate = replace(list_candidate(run, main.key, main.name, entries), declared=main.declared)
    names = [member.name for member in candidate.members]
    reading = examine_outlines(describe(candidate), {name: files[name][1] for name in names})
    description = reading.description
    own = [finding for share in group for finding in share.save.findings]
    if description.has_weights:
        own += [*clashes, *_of_different_versions(group, description)]
    own += _of_absent_nodes(main, names, description, absent)
    # The nodes' clocks differ, so the times of their files count only where nothing else can.
    description = replace(description, looks_mixed=False)
    reading = replace(reading, description=description, findings=(*own, *reading.findings))
    whole = WholeSave(
        name=main.name,
        entries=entries,
        is_folder=candidate.is_folder,
        members=tuple(files[name][1].member for name in names),
        senders=tuple(files[name][0] for name in names),
        modes=tuple(files[name][1].mode for name in names),
        label=label,
        room=room,
    )
    keys: dict[int, tuple[str, ...]] = {}
    for share in group:
        keys[share.rank] = (*keys.get(share.rank, ()), share.save.key)
    return Judged(whole, reading, keys, group[0].rank, _is_ordinary(reading, len(keys)))


def _is_ordinary(reading: VerifyResult, nodes: int) -> bool:
    """Whether one node has all of it, or it is no model at all."""
    return not reading.findings and (nodes == 1 or not reading.description.has_weights)


def _one_of_each_file(group: Sequence[_Share]) -> tuple[dict[str, tuple[int, Outline]], list[Finding]]:
    """Return each file with the rank of the node that is to send it, and the names that clash."""
    files: dict[str, tuple[int, Outline]] = {}
    clashes: dict[str, Finding] = {}
    for rank, outline in ((share.rank, outline) for share in group for outline in share.save.outlines):
        name = outline.member.name
        first, chosen = files.setdefault(name, (rank, outline))
        if chosen.digest != outline.digest and not is_interchangeable(name):
            message = f"has other bytes on node {rank} than on node {first}, and a save can hold only one"
            clashes.setdefault(name, Finding(FindingCode.NODE_CLASH, name, message, State.UNREADABLE))
    return files, list(clashes.values())


def _of_different_versions(group: Sequence[_Share], description: CheckpointInfo) -> Iterator[Finding]:
    """Yield a finding unless the shares under a name that is saved again and again are of one version."""
    main, steps = group[0].save, {share.save.step for share in group}
    contents = {tuple(outline.digest for outline in share.save.outlines) for share in group}
    is_overwritten = main.name.naming is Naming.FIXED
    if len(contents) == 1:
        return
    if len(steps - {None}) > 1 or (is_overwritten and description.looks_mixed):
        yield Finding(FindingCode.MIXED, "", "has shares of different steps", State.INCOMPLETE)
    elif is_overwritten and None in steps and not description.marker:
        message = "is overwritten on several nodes, and nothing shows that their shares are of one step"
        yield Finding(FindingCode.NODE_CLASH, "", message, State.UNREADABLE)


def _of_absent_nodes(
    main: OfferedSave, names: Sequence[str], description: CheckpointInfo, absent: Absent
) -> Iterator[Finding]:
    if absent.unrecognised:
        message = (
            f"has files on {format_nodes(absent.unrecognised)} that look like no save; declare its layout"
        )
        yield Finding(FindingCode.UNKNOWN_FORMAT, "", message, State.UNREADABLE)
    is_provable = description.knows_its_files or not _may_name_a_rank(main, names)
    if lacking := sorted({*absent.lost, *(() if is_provable else absent.in_doubt)}):
        yield Finding(
            FindingCode.MISSING, "", f"lacks the share of {format_nodes(lacking)}", State.INCOMPLETE
        )


def _may_name_a_rank(main: OfferedSave, names: Sequence[str]) -> bool:
    """Whether a file has a whole number in its name beside the save's own."""
    own = {main.name.step, main.name.epoch, main.name.number}
    for name in names:
        numbers = list(map(int, _WHOLE_NUMBER.findall(SHARD_NUMBER.sub("", name))))
        if RANK_OR_SHARD.search(name) or not own.issuperset(numbers):
            return True
    return False
