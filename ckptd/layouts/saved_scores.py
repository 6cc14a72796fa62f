"""The scores that a save holds in its own files."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ckptd.formats.tensors import Tensor
from ckptd.formats.values import mapping, number, sequence, text
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.progress import EPOCH_KEYS, STEP_KEYS, Record
from ckptd.layouts.small_files import read_record
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import SPLITS, Metrics
from ckptd.model.structs import replace
from ckptd.names.kinds import SCORE_NAME, is_text_record
from ckptd.names.parser import words_in
from ckptd.names.words import HELPER_WORDS

_SCORE_FILE = re.compile(r"[^/]*(metric|score|result)[^/]*\.(json|ya?ml)", re.IGNORECASE)
# As in `metrics`, `val_metrics` and `validation`.
_GROUP = re.compile(rf"(?:({'|'.join(SPLITS)})[_ /-]?)?(metrics|scores|results)?", re.IGNORECASE)
# A running best belongs to some earlier step. `f1_weighted` and `max_error` are ordinary scores.
_NOT_A_SCORE = re.compile(
    r"best|(^|_)(min|max)(?!_(abs_)?error)(_|$)|scale|weight(?!ed)|interval|every|steps?$|runtime|per_second",
    re.IGNORECASE,
)
_MOST_SCORES = 200
_MOST_SCORE_FILES = 100
# More files than this with one score are ranks, whose mean says more than each.
_MOST_RIVALS = 4
_SHOWN_CHARACTERS = 40


def scores_in(record: dict[Any, Any], named_as_scores: bool = False) -> Metrics:
    """Return the numbers that measure this step. With `named_as_scores`, only those with likely names."""
    return _numbers(_named_values(record, named_as_scores))


def with_scores(
    description: CheckpointInfo, parsed: ParsedCheckpoint, records: list[Record]
) -> CheckpointInfo:
    """Add the scores in the score files and the records, and what is in doubt about them."""
    values: dict[str, dict[str, object]] = defaultdict(dict)  # by file
    unreadable: dict[str, str] = {}
    score_files = list(filter(_SCORE_FILE.fullmatch, parsed.files))[:_MOST_SCORE_FILES]
    score_files.sort(key=lambda file: "train" in words_in(file))
    own = [Record(file, *read_record(parsed, file)) for file in score_files]
    # The most trusted comes first, and a generator's loss before its discriminator's.
    for file, record, fault in sorted([*own, *records], key=lambda r: bool(words_in(r.file) & HELPER_WORDS)):
        values[file] = dict(_values_in(record, named_as_scores=file not in score_files)) | values[file]
        if fault:
            unreadable[""] = f"{file} {fault}"
        if is_text_record(file):
            unreadable |= {name: f"{file} has it under {key}" for key, name in _nested_names(record)}
    by_file = [_numbers(found.items()) for found in values.values()]
    metrics = {name: score for scores in reversed(by_file) for name, score in scores.items()}
    for file, found in values.items():
        garbled = ((name, shown) for name, value in found.items() if (shown := _garbled(value)))
        unreadable |= {name: f"{file} gives it as {shown}" for name, shown in garbled}
    return replace(
        description,
        metrics=metrics,
        rival_scores=dict(_rivals(metrics, by_file)),
        unreadable_scores=dict(
            [pair for pair in unreadable.items() if pair[0] not in metrics][:_MOST_SCORES]
        ),
    )


def _named_values(record: dict[Any, Any], named_as_scores: bool) -> Iterator[tuple[str, object]]:
    for name, value in record.items():
        if type(name) is not str or name in STEP_KEYS or name in EPOCH_KEYS or _NOT_A_SCORE.search(name):
            continue
        if not named_as_scores or SCORE_NAME.search(name):
            yield name, value


def _values_in(record: dict[Any, Any], named_as_scores: bool) -> Iterator[tuple[str, object]]:
    """Yield what it and its groups of scores hold, the most trusted last. `val: {loss}` is `val_loss`."""
    yield from _named_values(record, named_as_scores)
    groups = (match for key in record if key and type(key) is str and (match := _GROUP.fullmatch(key)))
    for match in sorted(
        groups, key=lambda match: (bool(match[1]), SPLITS.get((match[1] or "").lower()) != "train")
    ):
        split, is_of_scores = match[1], bool(match[2])
        for name, value in _named_values(mapping(record[match.string]), named_as_scores=not is_of_scores):
            names_its_split = not words_in(name).isdisjoint(SPLITS)
            if is_of_scores or names_its_split:
                yield name, value
            if split and not names_its_split:
                yield f"{split}_{name}", value


def _nested_names(record: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    """Yield the scores under other keys, with those keys. They may be this step's, or an earlier one's."""
    for key, value in _named_values(record, named_as_scores=False):
        if not _GROUP.fullmatch(key):
            yield from ((key, name) for name in scores_in(mapping(value), named_as_scores=True))


def _numbers(values: Iterable[tuple[str, object]]) -> Metrics:
    scores: Metrics = {}
    for name, value in values:
        if (found := number(value)) is not None:
            scores[name] = float(found) if math.isfinite(found) else None
            if len(scores) == _MOST_SCORES:
                break
    return scores


def _garbled(value: object) -> str | None:
    """Describe a value that holds digits and yet is no single number. `null` or `n/a` was never measured."""
    if (typed := text(value)) and number(typed) is None and any(map(str.isdigit, typed)):
        return repr(typed[:_SHOWN_CHARACTERS])
    if isinstance(value, dict) and any(number(item) is not None for item in value.values()):
        return "a mapping"
    is_several = bool(sequence(value)) or (isinstance(value, Tensor) and math.prod(value.shape) > 1)
    return "a list" if is_several else None


def _rivals(names: Iterable[str], by_file: list[Metrics]) -> Iterator[tuple[str, tuple[float, ...]]]:
    for name in names:
        scores = [score for found in by_file if (score := found.get(name)) is not None]
        if len(set(scores)) > 1:
            mean = sum(score / len(scores) for score in scores)
            yield name, tuple(scores) if len(scores) <= _MOST_RIVALS else (mean,)
