"""Tells one node's share of a save from a torn save. Both lack the files of some ranks."""

from collections import Counter
from collections.abc import Sequence

from ckptd.history.evidence import Evidence
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.reasons import Why


def shares_among(saves: Sequence[Evidence]) -> set[str]:
    """Return the keys of the saves that count as shares, so that they are neither used nor repaired.

    Any save can be cut short or lose a file. So beside whole saves, one that is like no other counts as a
    share only if it has several ranks and has ended.
    """
    alike = Counter(save.description.node_ranks for save in saves if _lacks_ranks(save))
    if not alike:
        return set()
    has_whole = any(save.manifest.baseline or _looks_whole(save) for save in saves if not _lacks_ranks(save))
    keys = set()
    for save in filter(_lacks_ranks, saves):
        first, last = ranks = save.description.node_ranks or (0, 0)
        has_several_ranks = last > first and _has_ended(save)
        if alike[ranks] > 1 or has_several_ranks or (may_be_a_share(save) and not has_whole):
            keys.add(save.key)
    return keys


def may_be_a_share(save: Evidence) -> bool:
    """Whether it has the ranks of one node, and nothing shows that the save was cut short."""
    may_have_no_marker = save.description.layout in ("file", "folder")
    return _lacks_ranks(save) and (may_have_no_marker or _has_ended(save))


def _has_ended(save: Evidence) -> bool:
    """Whether its ranks may all have finished. Only the first node gets the end marker or the pointer."""
    first, _ = save.description.node_ranks or (0, 0)
    has_marker = any(member.name == save.description.marker for member in save.candidate.members)
    return first > 0 or has_marker or any(reason.code is Why.POINTED_AT for reason in save.protections)


def as_a_share(save: Evidence) -> Finding:
    first, last = save.description.node_ranks or (0, 0)
    ranks = f"ranks {first} to {last}" if last > first else f"rank {first}"
    message = f"holds one node's share of a save, {ranks}, as when each node has its own disk"
    if absent := save.manifest.reading.findings if save.manifest.reading else ():
        message += f"; {absent[0].file.removeprefix(f'{save.candidate.entries[0]}/')} is missing"
    return Finding(FindingCode.NODE_SHARE, save.candidate.entries[0], message, State.UNREADABLE)


def _lacks_ranks(save: Evidence) -> bool:
    description, reading = save.description, save.manifest.reading
    if save.manifest.share or not (description.node_ranks and reading):  # `exec --nodes` knows better
        return False
    if reading.findings:
        return not all(map(save.is_accepted, reading.findings))
    # A whole model with one such number in its name is more likely an adapter of that rank.
    return not description.has_weights or description.node_ranks[1] > description.node_ranks[0]


def _looks_whole(save: Evidence) -> bool:
    reading = save.manifest.reading
    return reading is not None and not reading.findings and reading.description.has_weights
