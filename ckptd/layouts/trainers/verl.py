"""Recognises verl: `global_step_N/` with a folder for each role, files for each rank, and `data.pt` last."""

import re
from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.trainers.megatron import TRACKER
from ckptd.model.files import Candidate
from ckptd.model.records import CheckpointInfo

_RANK_FILE = re.compile(r"(.+/)(model|optim|extra_state)_world_size_(\d{1,5})_rank_\d+\.pt")
_MARKER = "data.pt"


def _claims(parsed: ParsedCheckpoint) -> bool:
    return any(map(_RANK_FILE.fullmatch, parsed.files))


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    kinds = {
        (match[1], match[2], int(match[3])) for file in parsed.files if (match := _RANK_FILE.fullmatch(file))
    }
    for role, kind, ranks in sorted(kinds):
        parsed.require(*(f"{role}{kind}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)))
    parsed.require(_MARKER)
    return replace(description, marker=parsed.in_run(_MARKER), looks_mixed=parsed.looks_mixed(_MARKER))


def _is_remnant(candidate: Candidate) -> bool:
    """Return True if only `data.pt` is left. verl's own rotation removes only the roles' folders."""
    entry = candidate.entries[0]
    names = [member.name for member in candidate.members]
    return entry.startswith("global_step_") and names == [f"{entry}/{_MARKER}"]


LAYOUT = Layout(
    "verl",
    _claims,
    _refine,
    tested=False,
    pointers=(TRACKER,),
    tracker=TRACKER,
    is_remnant=_is_remnant,
)
