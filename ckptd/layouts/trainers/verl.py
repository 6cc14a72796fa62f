"""Recognises verl: `global_step_N/` with files for each rank, and the data loader's state last.

PPO has a folder for each role, and `data.pt`. SFT has no such folder, and a `data_N.pt` for each rank.
"""

import re

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.trainers.megatron import TRACKER, check_distributed
from ckptd.model.files import Candidate
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_RANK_FILE = re.compile(r"(|.+/)(model|optim|extra_state)_world_size_(\d{1,5})_rank_\d+\.pt")
_MEGATRON_FILE = re.compile(r"(|.+?/)((?:model|optimizer|extra)/)?dist_ckpt/[^/]+")
_LOADER_FILE = re.compile(r"data_(\d{1,5})\.pt")
_MARKER = "data.pt"


def _claims(parsed: ParsedCheckpoint) -> bool:
    is_named_so = parsed.name.startswith("global_step_")
    return any(
        _RANK_FILE.fullmatch(file) or (is_named_so and _MEGATRON_FILE.fullmatch(file))
        for file in parsed.files
    )


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    kinds = {
        (match[1], match[2], int(match[3])) for file in parsed.files if (match := _RANK_FILE.fullmatch(file))
    }
    for role, kind, ranks in sorted(kinds):
        parsed.require(*(f"{role}{kind}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)))
    megatron = list(filter(None, map(_MEGATRON_FILE.fullmatch, parsed.files)))
    if megatron:
        check_distributed(parsed)
        # Since its parts have had a folder each, it ends a role with this list of them.
        parsed.require(*sorted({f"{match[1]}ckpt_contents.json" for match in megatron if match[2]}))
    roles = {role for role, _, _ in kinds} | {match[1] for match in megatron}
    marker = "data_0.pt" if "" in roles and _MARKER not in parsed.files else _MARKER
    # It records nowhere how many loaders there were, so only an earlier save can show that the last is lost.
    last = max((int(match[1]) for match in map(_LOADER_FILE.fullmatch, parsed.files) if match), default=0)
    parsed.require(marker, *(f"data_{rank}.pt" for rank in range(last)))
    return replace(
        description, tested=not megatron, marker=parsed.in_run(marker), looks_mixed=parsed.looks_mixed(marker)
    )


def _is_remnant(candidate: Candidate) -> bool:
    """Return True if only `data.pt` is left. verl's own rotation removes only the roles' folders."""
    entry = candidate.entries[0]
    names = [member.name for member in candidate.members]
    return entry.startswith("global_step_") and names == [f"{entry}/{_MARKER}"]


LAYOUT = Layout(
    "verl",
    _claims,
    _refine,
    pointers=(TRACKER,),
    tracker=TRACKER,
    is_remnant=_is_remnant,
)
