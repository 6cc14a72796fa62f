"""Tells from a save's files whether they could be what one of several nodes wrote to its own disk."""

import re
from collections import defaultdict

from ckptd.formats.values import count, dig
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.findings import FindingCode
from ckptd.names.kinds import is_harmless, is_named_side_file

_RANK = re.compile(
    r"(?:(?<![a-z])mp_rank_\d\d_(?=\d)"  # of Megatron's two numbers, the stage differs from node to node
    r"|(?<![a-z])(?:rank|shard)[-_]?|(?:rng_state|random_states)_|(?<![^/])__(?=\d+_\d+\.distcp))"
    r"(\d{1,6})(?!\d)",
    re.IGNORECASE,
)
# What stands before the number of a process, and not before that of a part, as in `tp_rank_1`.
_PROCESS = re.compile(r"(?<![a-z])(?<![temp]p_)rank[-_]?$", re.IGNORECASE)
_OUT_OF = re.compile(r"[-_]of[-_](\d{1,6})(?!\d)")
_MOST_RANKS = 100_000


def ranks_of_a_node(parsed: ParsedCheckpoint) -> tuple[int, int] | None:
    """Return the first and last of its ranks, if it lacks others and has as many as one node would."""
    faults = [finding for finding in parsed.findings if finding.state]
    if not (present := _files_of_the_ranks(parsed)) or any(f.code != FindingCode.MISSING for f in faults):
        return None
    first, last, size = min(present), max(present), len(present)
    if last - first >= size or first % size:
        return None
    if first > 0:
        return None if parsed.has_first_rank else (first, last)
    matches = filter(None, (_RANK.search(finding.file) for finding in faults))
    absent = {int(match[1]) - parsed.counts_ranks_from for match in matches}
    return (first, last) if absent and min(absent) > last and (max(absent) + 1) % size == 0 else None


def require_last_rank(parsed: ParsedCheckpoint) -> None:
    """Report a rank as missing, if a save of no known trainer says that it has more than are there.

    Rank 0 often saves alone, for all the others.
    """
    present = _files_of_the_ranks(parsed)
    if not (last := max(present, default=0)):
        return
    match = present[last]
    file, before, after = match.string, match.string[: match.start(1)], match.string[match.end(1) :]
    if not _PROCESS.search(before):
        return
    notes = (
        parsed.document(name, needed=False) for name in parsed.find("*.json") if is_named_side_file(name)
    )
    stored = (count(dig(record, "world_size")) for record in (parsed.tree(file), *notes))
    total = int(out_of[1]) if (out_of := _OUT_OF.match(after)) else next(filter(None, stored), 0)
    # Ranks may be counted from 1, and the rank of an adapter may be any number.
    if not last < total <= _MOST_RANKS or len(present) == total or (len(present) == 1 and last > 1):
        return
    absent = total - 1 if last < total - 1 else min(set(range(total)) - present.keys())
    parsed.require(f"{before}{absent:0{len(match[1]) if match[1].startswith('0') else 1}d}{after}")


def _files_of_the_ranks(parsed: ParsedCheckpoint) -> dict[int, re.Match[str]]:
    """Return, by rank, the files of the kind that the most ranks have written."""
    by_kind: dict[tuple[str, str], dict[int, re.Match[str]]] = defaultdict(dict)
    for file in parsed.files:
        if (match := _RANK.search(file)) and not is_harmless(file):
            rank = int(match[1]) - parsed.counts_ranks_from
            by_kind[file[: match.start(1)], file[match.end(1) :]][rank] = match
    return max(by_kind.values(), key=lambda ranks: (len(ranks), max(ranks)), default={})
