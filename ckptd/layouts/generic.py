"""The description of a save that follows no known trainer, and the starting point for those that do."""

import math
import re
from collections.abc import Iterator
from typing import Any

from ckptd.formats.tensors import Tensor
from ckptd.formats.values import count, mapping, number, text
from ckptd.layouts.names import SCORE_NAME, is_bookkeeping
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metrics

_STEP_KEYS = (
    "global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter", "train_step",
    "current_step", "num_updates",
)  # fmt: skip
_EPOCH_KEYS = ("epoch", "current_epoch")
_TOKEN_KEYS = ("tokens_seen", "num_input_tokens_seen", "ntokens_seen", "consumed_tokens")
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
# A running best belongs to some earlier step.
_NOT_A_SCORE = re.compile(
    r"best|(^|_)(min|max)(_|$)|scale|weight|interval|every|steps?$|runtime|per_second", re.I
)
_MAX_SCORES = 200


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
    with_optimizer = [file for file, roles in parsed.roles.items() if roles.has_optimizer]
    return CheckpointInfo(
        layout="folder" if candidate.is_folder else "file",
        path=candidate.entries[0] if candidate.is_folder else _main_file(parsed),
        step=_first_count(records, _STEP_KEYS),
        epoch=_first_count(records, _EPOCH_KEYS),
        tokens=_first_count(records, _TOKEN_KEYS),
        phase=next(filter(None, (text(record.get("phase")) for record in records)), None),
        metrics=metrics,
        resumable=bool(with_optimizer),
        marker=marker and parsed.in_run(marker),
        looks_mixed=bool(marker) and parsed.looks_mixed(marker or ""),
    )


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
            roots.append({key: _numeric(value) for key, value in contents.metadata.items()})
    for root in roots:
        yield root
        yield from (mapping(root[key]) for key in _PROGRESS_KEYS if key in root)


def _is_counter(key: str, value: object) -> bool:
    return key in _STEP_KEYS and isinstance(value, Tensor) and not value.shape


def _numeric(value: str) -> object:
    try:
        return float(value)
    except ValueError:
        return value


def _first_count(records: list[dict[Any, Any]], keys: tuple[str, ...]) -> int | None:
    found = (count(record[key]) for key in keys for record in records if key in record)
    return next((value for value in found if value is not None), None)


def _main_file(parsed: ParsedCheckpoint) -> str:
    """Return the one of several sibling files that a trainer would load."""

    def merit(file: str) -> tuple[bool, ...]:
        roles = parsed.roles.get(file)
        has_weights, has_optimizer = bool(roles and roles.weights), bool(roles and roles.has_optimizer)
        is_torn = roles is None and not file.endswith(".json")
        return (has_weights and has_optimizer, is_torn, has_weights, "ema" not in file.lower())

    return max(parsed.files, key=merit, default=parsed.candidate.entries[0])
