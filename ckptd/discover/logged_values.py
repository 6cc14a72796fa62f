"""Tells whether a number in the names was logged by one run, or tells several runs apart.

`epoch=3-lr=0.01.ckpt` may follow `epoch=2-lr=0.02.ckpt`, or be from another run of a sweep. Only the
siblings can tell: in one run, a later step is written later.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from ckptd.discover.entries import Entries
from ckptd.discover.families import Piece
from ckptd.layouts.dating import written_ns
from ckptd.model.files import CheckpointName, Naming
from ckptd.model.structs import replace
from ckptd.names.parser import Number, parse, words_in
from ckptd.names.reading import VALUES_TO_BE_SURE, loss_weights_in, may_be_logged, read_name
from ckptd.names.words import FIXED_WORDS, LATEST_WORDS

_FIXED_LABEL = re.compile(rf"[-_.]?({'|'.join(FIXED_WORDS)})(?![a-z])|-v\d+(?=\.ckpt$)", re.IGNORECASE)
_ANOTHER_VALUE = "its name differs by a number from the newest save's, so it may be from another run"
_LOSS_WEIGHT = "the loss in its name may be a weight, so these may be several runs; declare a layout for each"


def with_logged_values(pieces: Sequence[Piece], entries: Entries) -> list[Piece]:
    """Return the pieces with their logged values as scores, and no longer in the names of their series."""
    if all(len(piece.name.numbers) < 2 and piece.candidate.name.naming is Naming.STEPPED for piece in pieces):
        return list(pieces)
    by_template: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        name = parse(_FIXED_LABEL.sub("", piece.name.stem + piece.name.suffix), piece.name.is_folder)
        by_template[f"{_as_logged(piece).series}:{name.template.strip('_-')}"].append(piece)
    has_steps = any(piece.candidate.name.naming is Naming.STEPPED for piece in pieces)
    found = []
    for template, siblings in by_template.items():
        is_idle = not has_steps and _is_latest_a_mere_word(template, siblings, entries)
        is_logged = _are_logged(template, siblings, is_idle, entries)
        for piece in siblings:
            save = _as_logged(piece) if is_logged else piece.candidate.name
            save = replace(save, naming=Naming.STEPPED) if is_idle and _is_called_latest(piece) else save
            found.append(piece._replace(candidate=replace(piece.candidate, name=save)))
        if len({loss_weights_in(piece.name) for piece in siblings} - {()}) > 1:
            entries.kept.update({piece.candidate.key: _LOSS_WEIGHT for piece in siblings})
    return found


def _is_called_latest(piece: Piece) -> bool:
    save, fixed_words = piece.candidate.name, words_in(piece.name.stem) & FIXED_WORDS
    return (
        (save.step, save.epoch) != (None, None)
        and save.naming is Naming.FIXED
        and fixed_words <= LATEST_WORDS
    )


def _is_latest_a_mere_word(template: str, siblings: list[Piece], entries: Entries) -> bool:
    """Whether several steps are called `last` at once, as in `last_ep_50.pth` and `last_ep_100.pth`."""
    if len({piece.candidate.name.counter for piece in siblings if _is_called_latest(piece)}) > 1:
        entries.facts.series[template] = True
    return template in entries.facts.series


def _values(piece: Piece) -> list[Number]:
    return may_be_logged(piece.name, piece.candidate.name)


def _texts(piece: Piece) -> tuple[str, ...]:
    return tuple(number.text for number in _values(piece))


def _as_logged(piece: Piece) -> CheckpointName:
    save, values = piece.candidate.name, _values(piece)
    if not values:
        return save
    return replace(read_name(piece.name, piece.counter_index, values), is_inferred=save.is_inferred)


def _are_logged(template: str, siblings: list[Piece], is_idle: bool, entries: Entries) -> bool:
    """Whether they are one series. Until that is certain, those with an earlier value are kept."""
    if template in entries.facts.logged:
        return entries.facts.logged[template]
    stepped = [piece for piece in siblings if is_idle or piece.candidate.name.naming is not Naming.FIXED]
    if (distinct := len(set(map(_texts, stepped)))) < 2:
        return False
    by_step = sorted(stepped, key=lambda piece: (_as_logged(piece).counters, written_ns(piece.candidate)))
    is_in_order = all(_follows(*pair) for pair in pairwise(by_step) if _texts(pair[0]) != _texts(pair[1]))
    if not is_in_order or distinct >= VALUES_TO_BE_SURE:
        entries.facts.logged[template] = is_in_order
    else:
        newest = _texts(max(siblings, key=lambda piece: written_ns(piece.candidate)))
        entries.kept.update({p.candidate.key: _ANOTHER_VALUE for p in siblings if _texts(p) != newest})
    return is_in_order


def _follows(earlier: Piece, later: Piece) -> bool:
    pairs = zip(_values(earlier), _values(later), strict=False)
    counts_rise = all(low.integer is None or low.integer < (high.integer or 0) for low, high in pairs)
    is_further = _as_logged(earlier).counters < _as_logged(later).counters
    return counts_rise and is_further and written_ns(earlier.candidate) <= written_ns(later.candidate)
