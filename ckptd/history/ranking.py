"""Ranks the checkpoints of a series by a score."""

import re
from collections.abc import Iterable, Sequence

from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.scores import Metric


def has_score(series: Series, metric: Metric) -> bool:
    return any(metric.key_in(each.metrics) or metric.key_in(each.zero_scores) for each in series.checkpoints)


def lacks_scores(series: Series) -> bool:
    """Whether its step-named checkpoints have no score, or lack one that a fixed name has."""
    stepped: set[str] = set()
    fixed: set[str] = set()
    for each in series.checkpoints:
        (fixed if each.has_fixed_name else stepped).update(each.metrics)
    return not stepped or not fixed <= stepped


def ranking_metrics(series: Series, configured: Sequence[Metric]) -> tuple[Metric, ...]:
    """Return the configured metrics that the series has, or all of them if it has none.

    With none configured, return the one that the trainer itself ranks by.
    """
    if len(configured) > 1:
        return tuple(metric for metric in configured if has_score(series, metric)) or tuple(configured)
    own = (checkpoint.description.own_metric for checkpoint in series.checkpoints)
    return tuple(configured) or next(((metric,) for metric in own if metric), ())


def likeliest_first(name: str) -> tuple[object, ...]:
    """Sort the names of scores by how likely each is to be the one that a run is judged by."""
    return not name.startswith(("eval", "val")), "loss" not in name, name


def guessed_metric(names: Iterable[str]) -> Metric | None:
    """Return the likeliest of the scores whose names say that lower is better. No rule prunes by it."""
    losses = (name for name in names if re.search(r"loss|perplexity|(?<![a-z])ppl", name, re.IGNORECASE))
    name = min(losses, key=likeliest_first, default=None)
    return Metric(name, "min") if name else None


def by_score(
    newest_first: Iterable[Checkpoint], metric: Metric, with_zeros: bool = False
) -> list[Checkpoint]:
    """Return them best first. Missing and NaN scores do not rank, and the later one wins a tie.

    With `with_zeros`, a 0 in a name counts as a score.
    """
    sign = 1 if metric.mode == "min" else -1
    scored = []
    for each in newest_first:
        score = metric.score(each.zero_scores | each.metrics if with_zeros else each.metrics)
        if score is not None:
            scored.append((sign * score, each))
    scored.sort(key=lambda pair: (pair[0], pair[1].has_fixed_name, not pair[1].resumable))
    return [checkpoint for _, checkpoint in scored]


def best(series: Series, configured: Sequence[Metric]) -> Checkpoint | None:
    metrics = ranking_metrics(series, configured)
    ranked = by_score((each for each in series.checkpoints if each.usable), metrics[0]) if metrics else []
    return ranked[0] if ranked else None
