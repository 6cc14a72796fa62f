"""The description of a save that follows no known trainer, and the starting point for those that do."""

import json
import math
import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from ckptd.formats.tensors import Tensor
from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.formats.values import count, mapping, number, text
from ckptd.layouts.counters import is_about, optimizer_steps
from ckptd.layouts.names import SCORE_NAME, dating_members, is_bookkeeping, is_long_after, shared_state
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.part_names import HELPER_WORDS, WEIGHT_WORDS, is_named_state, words_in
from ckptd.layouts.small_files import text_records
from ckptd.model.files import Candidate, Naming
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metrics

_STEP_KEYS = (
    "global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter", "train_step",
    "current_step", "num_updates", "num_timesteps",
)  # fmt: skip
_EPOCH_KEYS = ("epoch", "current_epoch")
_TOKEN_KEYS = ("tokens_seen", "num_input_tokens_seen", "ntokens_seen", "consumed_tokens")
# In a trainer's arguments, a plural such as `steps` is how long it is to run.
COUNTER_KEYS = frozenset({*_STEP_KEYS, *_EPOCH_KEYS, *_TOKEN_KEYS}) - {"steps"}
_PROGRESS_KEYS = (
    "train_state",
    "trainer_state",
    "training_state",
    "progress",
    "meta",
    "metadata",
    "extra_state",
)
_SCORE_GROUPS = ("metrics", "scores", "val_metrics", "eval_metrics", "train_metrics")
_MARKERS = ("metadata.json", "meta.json", "state.json", "state.pt")
_SCORE_FILES = re.compile(r"[^/]*(metric|score|result)[^/]*\.json")
# A running best belongs to some earlier step. `f1_weighted` and `max_error` are ordinary scores.
_NOT_A_SCORE = re.compile(
    r"best|(^|_)(min|max)(?!_(abs_)?error)(_|$)|scale|weight(?!ed)|interval|every|steps?$|runtime|per_second",
    re.IGNORECASE,
)
_MAX_SCORES = 200
_NOTE_CHARACTERS = 1000


def describe_generic(parsed: ParsedCheckpoint) -> CheckpointInfo:
    candidate = parsed.candidate
    marker = next((name for name in _MARKERS if name in parsed.files), None) if candidate.is_folder else None
    if marker and marker.endswith(".json"):
        parsed.document(marker)
    records = list(_progress_records(parsed))
    metrics: Metrics = {}
    for record in reversed(records):
        metrics |= scores_in(record, named_as_scores=True)
        for group in _SCORE_GROUPS:
            metrics |= scores_in(mapping(record.get(group)))
    for file in filter(_SCORE_FILES.fullmatch, parsed.files):
        metrics |= scores_in(parsed.document(file, needed=False))
    optimizers = (each for roles in parsed.roles.values() for each in roles.optimizers)
    steps_taken = next(filter(None, map(optimizer_steps, optimizers)), None)
    step, named = _first_count(records, _STEP_KEYS), candidate.name.number
    # Some trainers call their epoch `iteration`. The optimizer knows better.
    if named and step is not None and is_about(steps_taken, named) and not is_about(step, named):
        step = named
    opaque = _opaque_files(parsed)
    has_optimizer = (
        any(roles.has_optimizer for roles in parsed.roles.values())
        or any(contents.has_opaque_optimizer for contents in parsed.contents.values())
        or any(map(is_named_state, parsed.raw_files))
    )
    marker = marker or (parsed.end_marker if parsed.raw_files else None)
    return CheckpointInfo(
        layout="folder" if candidate.is_folder else "file",
        path=candidate.entries[0] if candidate.is_folder else _main_file(parsed),
        step=step,
        epoch=_first_count(records, _EPOCH_KEYS),
        tokens=_first_count(records, _TOKEN_KEYS),
        phase=next(filter(None, (text(record.get("phase")) for record in records)), None),
        metrics=metrics,
        resumable=has_optimizer,
        has_weights=bool(opaque),
        is_opaque=bool(opaque),
        weight_files=tuple(map(parsed.in_run, opaque)),
        optimizer_steps=steps_taken,
        marker=marker and parsed.in_run(marker),
        looks_mixed=parsed.looks_mixed(marker) if marker else _parts_are_far_apart(candidate),
    )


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


def scores_in(record: dict[Any, Any], named_as_scores: bool = False) -> Metrics:
    """Return the numbers that measure this step. With `named_as_scores`, only those with likely names."""
    scores: Metrics = {}
    for name, value in record.items():
        if type(name) is not str or name in (*_STEP_KEYS, *_EPOCH_KEYS) or _NOT_A_SCORE.search(name):
            continue
        if (SCORE_NAME.search(name) or not named_as_scores) and (found := number(value)) is not None:
            scores[name] = float(found) if math.isfinite(found) else None
            if len(scores) == _MAX_SCORES:
                break
    return scores


def _progress_records(parsed: ParsedCheckpoint) -> Iterator[dict[Any, Any]]:
    """Yield the mappings in which trainers note their step and scores, the most trusted first."""
    sidecars = [file for file in parsed.files if file.endswith(".json") and not parsed.candidate.is_folder]
    roots = [parsed.document(file, needed=False) for file in (*_MARKERS[:3], *sidecars)]
    for file, contents in parsed.contents.items():
        # These have a `step` that counts something else, or settings that read like scores.
        if not is_bookkeeping(file):
            root = mapping(contents.tree)
            weights = parsed.roles[file].weights.get("", {})
            roots.append(
                {key: value for key, value in root.items() if key not in weights or _is_counter(key, value)}
            )
            notes = {key: _parsed(value) for key, value in contents.metadata.items()}
            roots += [notes, *(note for note in notes.values() if isinstance(note, dict))]
    roots += text_records(parsed)
    for root in roots:
        yield root
        yield from (mapping(root[key]) for key in _PROGRESS_KEYS if key in root)


def _is_counter(key: str, value: object) -> bool:
    return key in _STEP_KEYS and isinstance(value, Tensor) and not value.shape


def _parsed(value: str) -> object:
    """Return the number or the JSON object in a value of safetensors' metadata, which is always text."""
    try:
        return json.loads(value) if value.startswith("{") and len(value) < _NOTE_CHARACTERS else float(value)
    except (ValueError, RecursionError):
        return value


def _first_count(records: list[dict[Any, Any]], keys: tuple[str, ...]) -> int | None:
    found = (count(record[key]) for key in keys for record in records if key in record)
    return next((value for value in found if value is not None), None)


def _main_file(parsed: ParsedCheckpoint) -> str:
    """Return the one of several sibling files that a trainer would load."""

    def merit(file: str) -> tuple[bool, ...]:
        roles = parsed.roles.get(file)
        has_weights, has_optimizer = bool(roles and roles.weights), bool(roles and roles.has_optimizer)
        is_torn = roles is None and any(finding.file == file for finding in parsed.findings)
        is_opaque = file in parsed.contents and parsed.contents[file].has_opaque_weights
        is_elsewhere = posixpath.dirname(file) != posixpath.dirname(parsed.candidate.entries[0])
        # Where the state has a folder of its own and knows its step, it is what leads to the weights.
        knows_its_step = not mapping(parsed.tree(file)).keys().isdisjoint(_STEP_KEYS)
        is_entry_point = is_elsewhere and has_optimizer and knows_its_step and file not in shared
        return (
            is_entry_point,
            has_weights and has_optimizer and not words_in(file) & HELPER_WORDS,
            is_torn and not file.endswith(".json") and file not in shared,
            has_weights or is_opaque or bool(words_in(file) & WEIGHT_WORDS and file in parsed.raw_files),
            "ema" not in file.lower() and not words_in(file) & HELPER_WORDS,
        )

    shared = {member.name for member in shared_state(parsed.candidate.members)}

    return max(parsed.files, key=merit, default=parsed.candidate.entries[0])
