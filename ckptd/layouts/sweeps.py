"""Finds the series that may hold several runs of a sweep over a loss's weight, as in `kl_loss_0.1_step_5`.

Such a weight reads as a score, so the runs form one series. No name shows for certain which of the two it is.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from ckptd.layouts.names import FIXED_WORDS, MODEL_WORDS
from ckptd.model.files import Candidate

# A word, `loss`, and a number of at most two significant digits, all before the step.
_WEIGHT = re.compile(
    r"([a-z]+)[-_]loss[-_=]?(?:0\.0*\d\d?|\d\.\d|\d\d\.0)(?:e-?\d+)?(?=[-_].*(?:step|iter|ep|ckpt|checkpoint))",
    re.IGNORECASE,
)
_BEFORE_A_SCORE = (
    MODEL_WORDS | FIXED_WORDS | {"avg", "eval", "mean", "test", "train", "val", "valid", "validation"}
)


def loss_weights_in(candidate: Candidate) -> set[tuple[str, ...]]:
    """Return, for each entry that has any, the parts of its name that may give the weight of a loss."""
    found = (
        tuple(match[0] for match in _WEIGHT.finditer(entry) if match[1].lower() not in _BEFORE_A_SCORE)
        for entry in (candidate.entries if candidate.name.metrics and not candidate.declared else ())
    )
    return set(filter(None, found))


def kept_as_a_sweep(candidates: Sequence[Candidate]) -> dict[str, str]:
    """Return, by key, the reason for keeping every save of a series in which such a number differs."""
    weights: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for candidate in candidates:
        weights[candidate.name.series] |= loss_weights_in(candidate)
    reason = "the loss in its name may be a weight, so these may be several runs; declare a layout for each"
    return {save.key: reason for save in candidates if len(weights[save.name.series]) > 1}
