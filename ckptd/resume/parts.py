"""Lets `--series` name one part of a save, such as `critic` where a save is an actor and a critic."""

import re
from collections.abc import Collection, Sequence

from ckptd.discover.final_models import FINAL_SERIES
from ckptd.discover.members import relist
from ckptd.discover.spelling import save_name
from ckptd.layouts.describe import describe
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Candidate
from ckptd.model.structs import replace


def plain_name(name: str) -> str:
    return re.sub(r"[-_. ]+", "_", name.strip().lower())


def spellings_of(names: Sequence[str]) -> set[str]:
    """Return the names as typed, and as they would be read from the name of a file."""
    parsed = filter(None, (save_name(f"{name}_step_1.pt", False) for name in names if name != FINAL_SERIES))
    return {*map(plain_name, names), *(plain_name(name.series) for name in parsed)}


def entries_called(candidate: Candidate, wanted: Collection[str]) -> tuple[str, ...]:
    """Return the entries that, by their own names, would be in a series called or ending in one of these."""
    if not (candidate.name.has_parts or candidate.name.metrics):
        return ()
    files = {member.name for member in candidate.members}
    own = candidate.names_by_entry.items()
    saves = ((entry, save_name(name, entry not in files)) for entry, name in own if "/" not in name)
    names = {entry: plain_name(save.series) for entry, save in saves if save}
    endings = tuple(f"_{name}" for name in wanted)
    exact = tuple(entry for entry, name in names.items() if name in wanted)
    return exact or tuple(entry for entry, name in names.items() if name.endswith(endings))


def named_part(checkpoint: Checkpoint, series: Sequence[str]) -> Checkpoint:
    """Return the checkpoint with only the part that `series` names, if that is a part with weights."""
    whole = checkpoint.candidate
    if not (series and whole.name.has_parts):
        return checkpoint
    entries = entries_called(whole, spellings_of(series))
    if not entries or entries == whole.entries:
        return checkpoint
    name = replace(whole.name, has_parts=False)
    names, key = tuple(map(whole.original_name, entries)), f"{whole.key}:{entries[0]}"
    part = relist(replace(whole, key=key, name=name, entries=entries, original_names=names))
    description = describe(part).description
    if not description.has_weights:
        return checkpoint
    return replace(
        checkpoint, candidate=part, description=replace(description, resumable=checkpoint.resumable)
    )
