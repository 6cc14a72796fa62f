"""The description of a save that follows no known trainer, and the starting point for those that do."""

import posixpath
from itertools import pairwise

from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.formats.values import mapping, text
from ckptd.layouts.counters import is_about, optimizer_steps
from ckptd.layouts.dating import dating_members, is_long_after, shared_state
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.progress import (
    EPOCH_KEYS,
    JSON_MARKERS,
    STEP_KEYS,
    TOKEN_KEYS,
    first_count,
    has_counter_at,
    progress_records,
)
from ckptd.layouts.saved_scores import with_scores
from ckptd.model.files import Candidate, Naming
from ckptd.model.records import CheckpointInfo
from ckptd.names.kinds import is_named_state, is_text_record
from ckptd.names.parser import words_in
from ckptd.names.words import HELPER_WORDS, WEIGHT_WORDS

_MARKERS = (*JSON_MARKERS, "state.pt")


def describe_generic(parsed: ParsedCheckpoint) -> CheckpointInfo:
    candidate = parsed.candidate
    marker = next((name for name in _MARKERS if name in parsed.files), None) if candidate.is_folder else None
    if marker and marker.endswith(".json"):
        parsed.document(marker)
    records = list(progress_records(parsed))
    optimizers = (optimizer for roles in parsed.roles.values() for optimizer in roles.optimizers)
    steps_taken = next(filter(None, map(optimizer_steps, optimizers)), None)
    step, named = first_count(records, STEP_KEYS), candidate.name.number
    # Some trainers call their epoch `iteration`, or count from 0. The optimizer knows better.
    optimizer_confirms_name = steps_taken == named or (
        is_about(steps_taken, named or 0) and not is_about(step, named or 0)
    )
    if named and step is not None and optimizer_confirms_name:
        step = named
    if step is None and named is not None and has_counter_at(records, named):
        step = named
    opaque = _opaque_files(parsed)
    has_optimizer = (
        any(roles.has_optimizer for roles in parsed.roles.values())
        or any(contents.has_opaque_optimizer for contents in parsed.contents.values())
        or any(map(is_named_state, parsed.raw_files))
    )
    marker = marker or (parsed.end_marker if parsed.raw_files else None)
    description = CheckpointInfo(
        layout="folder" if candidate.is_folder else "file",
        path=candidate.entries[0] if candidate.is_folder else parsed.in_run(_main_file(parsed)),
        step=step,
        epoch=first_count(records, EPOCH_KEYS),
        tokens=first_count(records, TOKEN_KEYS),
        phase=next(filter(None, (text(record.values.get("phase")) for record in records)), None),
        resumable=has_optimizer,
        has_weights=bool(opaque),
        is_opaque=bool(opaque),
        weight_files=tuple(map(parsed.in_run, opaque)),
        optimizer_steps=steps_taken,
        marker=marker and parsed.in_run(marker),
        looks_mixed=parsed.looks_mixed(marker) if marker else _parts_are_far_apart(candidate),
    )
    return with_scores(description, parsed, records)


def _opaque_files(parsed: ParsedCheckpoint) -> list[str]:
    """Return the files that hold the weights, if ckptd can digest those but not read their tensors."""
    if any(roles.weights for roles in parsed.roles.values()):
        return []
    known = [file for file, contents in parsed.contents.items() if contents.has_opaque_weights]
    return [*known, *filter(DATA_SUFFIX.search, parsed.files), *parsed.raw_files]


def _parts_are_far_apart(candidate: Candidate) -> bool:
    """Whether only some of the files under a name like `latest` have been overwritten."""
    if not candidate.name.has_parts or candidate.name.naming is not Naming.FIXED:
        return False
    by_time = sorted(dating_members(candidate.members), key=lambda member: member.mtime_ns)
    return any(is_long_after(later, earlier.mtime_ns) for earlier, later in pairwise(by_time))


def _main_file(parsed: ParsedCheckpoint) -> str:
    """Return the one of several sibling files that a trainer would load."""

    def merit(file: str) -> tuple[bool, ...]:
        roles = parsed.roles.get(file)
        has_weights, has_optimizer = bool(roles and roles.weights), bool(roles and roles.has_optimizer)
        is_torn = roles is None and parsed.has_finding_on(file)
        is_opaque = file in parsed.contents and parsed.contents[file].has_opaque_weights
        is_elsewhere = posixpath.dirname(file) != posixpath.dirname(parsed.name)
        # Where the state has a folder of its own and knows its step, it is what leads to the weights.
        knows_its_step = not mapping(parsed.tree(file)).keys().isdisjoint(STEP_KEYS)
        is_entry_point = is_elsewhere and has_optimizer and knows_its_step and file not in shared
        return (
            is_entry_point,
            has_weights and has_optimizer and not words_in(file) & HELPER_WORDS,
            is_torn and not is_text_record(file) and file not in shared,
            has_weights or is_opaque or bool(words_in(file) & WEIGHT_WORDS and file in parsed.raw_files),
            not words_in(file) & HELPER_WORDS,
            file == parsed.name,
        )

    shared = {member.name for member in shared_state([m._replace(name=f) for f, m in parsed.files.items()])}
    return max(parsed.files, key=merit, default=parsed.name)
