"""Finds the save that a single, overwritten file of optimizer state belongs to just now."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptd.layouts.inferred import Lister
from ckptd.layouts.inferred_names import number_of
from ckptd.layouts.joining import joined_candidate
from ckptd.layouts.names import dating_members, is_long_after, is_shared_state, written_ns
from ckptd.layouts.specimens import opened, specimen_of
from ckptd.model.files import Candidate, CheckpointName, Naming
from ckptd.model.records import CheckpointInfo

_MOST_FILES = 3
# One save is clearly nearer in time than another if the other is this many times as far, and seconds away.
_CLEARLY, _CLEAR_GAP_NS = 5, 2e9


def attach_shared_state(
    candidates: list[Candidate], files: Iterable[str], list_entries: Lister, kept: dict[str, str]
) -> list[Candidate]:
    """Add each such file among `files` to its save, and give that save a reason in `kept`."""
    if not (names := sorted(filter(is_shared_state, files))[:_MOST_FILES]):
        return candidates
    numbered = [
        candidate
        for candidate in candidates
        if candidate.name.naming is not Naming.FIXED and not candidate.is_link
    ]
    numbered.sort(key=lambda candidate: (candidate.name.epoch or 0, number_of(candidate.name) or 0))
    specimen = specimen_of(numbered) if len({candidate.name.series for candidate in numbered}) == 1 else None
    if not specimen or not specimen.description.has_weights or specimen.description.resumable:
        return candidates
    by_key = {candidate.key: candidate for candidate in candidates}
    alone = {candidate.entries[0]: candidate.key for candidate in candidates if len(candidate.entries) == 1}
    taken = {entry for candidate in candidates for entry in candidate.entries} - alone.keys()
    for name in (name for name in names if name not in taken):
        state = list_entries(name, CheckpointName(name, Naming.FIXED), (name,))
        held = opened(state) if state.members else None
        # While it is torn it belongs to no save, and leaves each good for its weights.
        if not held or held.description.has_weights or not held.description.resumable:
            continue
        if owner := _owner_of(state, held.description, numbered):
            by_key.pop(alone.get(name, ""), None)
            whole = joined_candidate([by_key[owner.key], state], owner.name.series)
            by_key[owner.key] = replace(whole, name=owner.name)
            kept[owner.key] = f"{name}, which every save overwrites, belongs to it"
    return list(by_key.values())


def _owner_of(state: Candidate, held: CheckpointInfo, by_step: Sequence[Candidate]) -> Candidate | None:
    """Return the save whose step the state holds, or else the one that it was written with."""
    by_number = {
        number: candidate
        for candidate in by_step
        if (number := candidate.name.step or candidate.name.number) and number != candidate.name.epoch
    }
    steps = [step for step in (held.step, held.optimizer_steps) if step is not None]
    if exact := [by_number[step] for step in steps if step in by_number]:
        return exact[0]
    # Its step may be that of the next save, whose weights were never written.
    *_, before, last = (0, 0, *by_number)
    if last - before > 2 and any(abs(step - (2 * last - before)) <= 1 for step in steps):
        return None
    (file,) = state.members
    nearest, *others = sorted(by_step, key=lambda candidate: abs(written_ns(candidate) - file.mtime_ns))
    distance = abs(written_ns(nearest) - file.mtime_ns)
    if others and abs(written_ns(others[0]) - file.mtime_ns) < max(_CLEARLY * distance, _CLEAR_GAP_NS):
        times = list(map(written_ns, by_step))
        earlier = [candidate for candidate in by_step if written_ns(candidate) <= file.mtime_ns]
        if same_epoch := [
            candidate
            for candidate in by_step
            if held.epoch is not None and candidate.name.epoch == held.epoch
        ]:
            return same_epoch[-1]
        # After a copy, the times may be in any order, and then they say nothing.
        if not earlier or times != sorted(times):
            return None
        nearest = earlier[-1]
    own = dating_members(nearest.members)
    first = min(own, key=lambda member: member.mtime_ns, default=file)
    return (
        None if is_long_after(file, written_ns(nearest)) or is_long_after(first, file.mtime_ns) else nearest
    )
