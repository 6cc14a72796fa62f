"""Finds the mappings in a save in which its trainer has noted the step and the scores."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptd.formats.tensors import Tensor
from ckptd.formats.values import count, mapping
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.small_files import counter_files, read_record, record_files
from ckptd.names.kinds import is_bookkeeping, is_text_record

STEP_KEYS = (
    "global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter", "train_step",
    "current_step", "num_updates", "num_timesteps",
)  # fmt: skip
_OTHER_STEP_KEY = re.compile(
    r"((cur|curr|current|global|completed)_)?(step|it|itr|iter|iteration|update)(_(count|id|idx|index))?",
    re.I,
)
EPOCH_KEYS = ("epoch", "current_epoch")
TOKEN_KEYS = ("tokens_seen", "num_input_tokens_seen", "ntokens_seen", "consumed_tokens")
# In a trainer's arguments, a plural such as `steps` is how long it is to run.
COUNTER_KEYS = frozenset({*STEP_KEYS, *EPOCH_KEYS, *TOKEN_KEYS}) - {"steps"}
JSON_MARKERS = ("metadata.json", "meta.json", "state.json")
_PROGRESS_KEYS = (
    "train_state", "trainer_state", "training_state", "progress", "meta", "metadata", "extra_state",
)  # fmt: skip
_NOTE_CHARACTERS = 1000


class Record(NamedTuple):
    """One mapping in a file. With a `fault`, the file could not be parsed."""

    file: str
    values: dict[Any, Any]
    fault: str | None = None


def progress_records(parsed: ParsedCheckpoint) -> Iterator[Record]:
    """Yield them, the most trusted first."""
    for root in _roots(parsed):
        yield root
        yield from (Record(root.file, mapping(root.values[k])) for k in _PROGRESS_KEYS if k in root.values)


def first_count(records: list[Record], keys: tuple[str, ...]) -> int | None:
    found = (count(record.values[key]) for key in keys for record in records if key in record.values)
    return next((value for value in found if value is not None), None)


def has_counter_at(records: list[Record], number: int) -> bool:
    """Whether the number is under a key that can only count the steps so far, such as `cur_iter`."""
    values = (value for record in records for key, value in record.values.items() if _is_step_key(key))
    return any(count(value) == number for value in values)


def _is_step_key(key: object) -> bool:
    return type(key) is str and _OTHER_STEP_KEY.fullmatch(key) is not None


def _roots(parsed: ParsedCheckpoint) -> Iterator[Record]:
    sidecars = [file for file in parsed.files if is_text_record(file) and not parsed.candidate.is_folder]
    first = [file for file in (*JSON_MARKERS, *sidecars) if file in parsed.files]
    yield from (Record(file, *read_record(parsed, file)) for file in first)
    for file, contents in parsed.contents.items():
        # These have a `step` that counts something else, or settings that read like scores.
        if parsed.roles[file].weights or not is_bookkeeping(file):
            root, weights = mapping(contents.tree), parsed.roles[file].weights.get("", {})
            yield Record(file, {k: v for k, v in root.items() if k not in weights or _is_counter(k, v)})
            yield Record(file, {k: v for k, v in contents.exportable.items() if _is_counter(k, v)})
            notes = {key: _parsed(value) for key, value in contents.metadata.items()}
            yield from (Record(file, note) for note in (notes, *notes.values()) if isinstance(note, dict))
    yield from (Record(file, counter) for file, counter in counter_files(parsed))
    yield from (
        Record(file, *read_record(parsed, file)) for file in record_files(parsed) if file not in first
    )


def _is_counter(key: str, value: object) -> bool:
    return key in STEP_KEYS and isinstance(value, Tensor) and not value.shape


def _parsed(value: str) -> object:
    """Return the JSON object in a value of safetensors' metadata, which is always text, or else the value."""
    try:
        return json.loads(value) if value.startswith("{") and len(value) < _NOTE_CHARACTERS else value
    except (ValueError, RecursionError):
        return value
