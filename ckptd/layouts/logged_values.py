"""Puts checkpoints into one series whose names differ only by their step and by values that were logged.

`epoch=3-lr=0.01.ckpt` may follow `epoch=2-lr=0.02.ckpt`, or be from another run of a sweep. Only the
siblings can tell: in one run, a later step is written later.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ckptd.layouts.inferred_names import number_of
from ckptd.layouts.name_fields import VALUES_TO_BE_SURE, Field, template_of
from ckptd.layouts.names import DEFAULT_SERIES, SCORE_NAME, written_ns
from ckptd.layouts.part_names import words_in
from ckptd.model.files import Candidate, CheckpointName, NameFacts, Naming

_FIXED_LABEL = re.compile(r"[-_.]?(last|latest|best|final)(?![a-z])|-v\d+(?=\.ckpt$)", re.IGNORECASE)
_LARGEST_STEP = 10**9


def merge_series(candidates: Sequence[Candidate], facts: NameFacts, kept: dict[str, str]) -> list[Candidate]:
    """Return the candidates under their series' names. This adds to `facts`, and to `kept` by key."""
    candidates = _without_idle_labels(candidates, facts)
    if not facts.logged and len({save.name.series for save in candidates}) < 2:
        return list(candidates)
    families: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        if not candidate.declared and number_of(candidate.name) is not None:
            families[_family_of(candidate)].append(candidate)
    renamed: dict[str, Candidate] = {}
    for family, members in families.items():
        if not any(map(_values_of, members)) or not _are_logged(family, members, facts):
            continue
        renamed |= {save.key: replace(save, name=_without_values(save)) for save in members}
        if family not in facts.logged:
            newest = _texts(max(members, key=written_ns))
            reason = "its name differs by a number from the newest save's, so it may be from another run"
            kept |= {save.key: reason for save in members if _texts(save) != newest}
    return [renamed.get(save.key, save) for save in candidates]


def _without_idle_labels(candidates: Sequence[Candidate], facts: NameFacts) -> Sequence[Candidate]:
    """Take `last` for a mere word where every checkpoint with a step has it, and there are several."""
    if any(save.name.naming is Naming.STEPPED for save in candidates):
        return candidates
    labelled = [
        save
        for save in candidates
        if save.name.naming is Naming.FIXED
        and (save.name.step, save.name.epoch) != (None, None)
        and not words_in(save.entries[0]) & {"best", "final"}
    ]
    numbers: dict[str, set[int | None]] = defaultdict(set)
    for candidate in labelled:
        numbers[_family_of(candidate)].add(number_of(candidate.name))
    facts.series.update({family: True for family, found in numbers.items() if len(found) > 1})
    idle = {save.key for save in labelled if facts.series.get(_family_of(save))}
    return [
        replace(save, name=replace(save.name, naming=Naming.STEPPED)) if save.key in idle else save
        for save in candidates
    ]


def _values_of(candidate: Candidate) -> list[Field]:
    """Return the numbers that are part of its series' name, though a trainer may have logged them."""
    name, series = candidate.name, candidate.name.series
    fields = template_of(candidate.entries[0], candidate.is_folder).fields
    counters = [field for field in fields if field.integer in {name.step, name.epoch, name.number} - {None}]
    if not counters:
        return []
    number = number_of(name) or 0
    own = min(counters, key=lambda field: (field.integer != number, field.is_identity))

    def may_be_logged(field: Field) -> bool:
        if field is own or field.is_identity or field.is_inside_a_word or _as_in_series(field) not in series:
            return False
        # What comes before the step names the run. A count of samples or batches is never below the step.
        is_placed_so = field.start > own.start or (
            field.is_assigned and SCORE_NAME.search(field.label) is not None
        )
        is_counter = field.integer is not None and field.integer in (name.epoch, name.step)
        return is_placed_so and not is_counter and (field.integer is None or field.integer > number)

    return list(filter(may_be_logged, fields))


def _as_in_series(field: Field) -> str:
    return field.text.lstrip("-").replace("-", "_")


def _texts(candidate: Candidate) -> tuple[str, ...]:
    return tuple(field.text for field in _values_of(candidate))


def _family_of(candidate: Candidate) -> str:
    entry = _FIXED_LABEL.sub("", candidate.entries[0])
    return f"{_without_values(candidate).series}:{template_of(entry, candidate.is_folder).text.strip('_-')}"


def _are_scores(candidate: Candidate) -> bool:
    return all(SCORE_NAME.search(field.label) and field.integer is None for field in _values_of(candidate))


def _are_logged(family: str, members: list[Candidate], facts: NameFacts) -> bool:
    """Whether the members are one series. What is certain by now goes into `facts`."""
    if family in facts.logged:
        return facts.logged[family]
    stepped = [candidate for candidate in members if candidate.name.naming is not Naming.FIXED]
    distinct = len(set(map(_texts, stepped)))
    if _are_scores(members[0]) and len(set(map(_texts, members))) > 1:
        facts.logged[family] = True
        return True
    if distinct < 2:
        return False
    by_step = sorted(stepped, key=lambda candidate: (_position(candidate), written_ns(candidate)))
    changes = [pair for pair in pairwise(by_step) if _texts(pair[0]) != _texts(pair[1])]
    is_in_order = all(_follows(earlier, later) for earlier, later in changes)
    if not is_in_order or distinct >= VALUES_TO_BE_SURE:
        facts.logged[family] = is_in_order
    return is_in_order


def _integers(candidate: Candidate) -> list[int]:
    return [field.integer for field in _values_of(candidate) if field.integer is not None]


def _position(candidate: Candidate) -> tuple[int, ...]:
    name = _without_values(candidate)
    return name.epoch or 0, name.step or 0, name.number or 0


def _follows(earlier: Candidate, later: Candidate) -> bool:
    counts_rise = all(low < high for low, high in zip(_integers(earlier), _integers(later), strict=False))
    return counts_rise and _position(earlier) < _position(later) and written_ns(earlier) <= written_ns(later)


def _without_values(candidate: Candidate) -> CheckpointName:
    """Return its name with the logged values as scores. Beside an epoch, a lone integer is the step."""
    name, values = candidate.name, _values_of(candidate)
    series = name.series
    for field in reversed(values):
        label = f"(?:{re.escape(field.label)}_?)?" if field.label else ""
        matches = list(re.finditer(label + re.escape(_as_in_series(field)), series))
        series = series[: matches[-1].start()] + series[matches[-1].end() :] if matches else series
    scores = tuple(
        (value.label, float(value.text)) for value in values if value.label and value.integer is None
    )
    integers = [
        value.integer for value in values if value.integer is not None and value.integer < _LARGEST_STEP
    ]
    is_step = len(integers) == 1 and name.step is None and name.number is None
    return replace(
        name,
        series="_".join(filter(None, series.split("_"))) or DEFAULT_SERIES,
        metrics=(*name.metrics, *scores),
        number=integers[0] if is_step else name.number,
    )
