"""Ranks the checkpoints of a series by a score."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.scores import Metric, earlier_row

# What loops record before their first evaluation.
_PLACEHOLDERS = (0, -1)


def has_score(series: Series, metric: Metric) -> bool:
    return any(metric.key_in(save.metrics) or metric.key_in(save.zero_scores) for save in series.checkpoints)


def lacks_scores(series: Series) -> bool:
    """Whether its step-named checkpoints have no score, or lack one that a fixed name has."""
    stepped: set[str] = set()
    fixed: set[str] = set()
    for save in series.checkpoints:
        (fixed if save.has_fixed_name else stepped).update(save.metrics)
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
    scores = {c: metric.score(c.zero_scores | c.metrics if with_zeros else c.metrics) for c in newest_first}
    return _ranked(scores, metric)


def _ranked(scores: Mapping[Checkpoint, float | None], metric: Metric) -> list[Checkpoint]:
    scored = [(metric.sign * score, save) for save, score in scores.items() if score is not None]
    scored.sort(key=lambda pair: (pair[0], pair[1].has_fixed_name, not pair[1].resumable))
    return [checkpoint for _, checkpoint in scored]


def other_rankings(
    newest_first: Sequence[Checkpoint], metric: Metric, metrics: Sequence[Metric]
) -> Iterator[tuple[list[Checkpoint], str]]:
    """Yield each ranking that may be truer than `by_score`, with why. `metric` is one of `metrics`."""
    if any(save.zero_scores for save in newest_first):
        yield by_score(newest_first, metric, with_zeros=True), f"its name rounds {metric.name} to 0"
    if metric in doubtful_directions(metrics):
        yield by_score(newest_first, metric.opposite, with_zeros=True), f"it is if {metric.opposite} is meant"
    measured = {c: score for c in newest_first if (score := metric.score(c.metrics)) is not None}
    if any(score in _PLACEHOLDERS for score in measured.values()):
        real = {save: score for save, score in measured.items() if score not in _PLACEHOLDERS}
        yield _ranked(real, metric), f"it is if a {metric.name} of exactly 0 or -1 was never measured"
    rivals = {save: rival_scores(save, metric) for save in newest_first}
    for part in range(max(map(len, rivals.values()), default=0)):
        scores = {
            c: found[part] if part < len(found) else metric.score(c.metrics) for c, found in rivals.items()
        }
        yield _ranked(scores, metric), f"it is by the {metric.name} in another of its files or rows"


def doubtful_directions(metrics: Sequence[Metric]) -> list[Metric]:
    """Return those that contradict their names. Naming both directions shows that the first is meant."""
    return [metric for metric in metrics if metric.contradicts_its_name and metric.opposite not in metrics]


def rival_scores(checkpoint: Checkpoint, metric: Metric) -> tuple[float, ...]:
    """Return the values of a score where its sources disagree. `ckptd score` settles that."""
    given = checkpoint.annotation.scores if checkpoint.annotation else {}
    if not (key := metric.key_in(checkpoint.metrics)) or metric.key_in(given):
        return ()
    by_name = checkpoint.description.rival_scores
    return (
        *by_name.get(metric.key_in(by_name) or "", ()),
        *_in_the_names_of_its_parts(checkpoint, metric),
        *_in_earlier_rows(checkpoint, key),
        *_in_logs_that_disagree(checkpoint, metric),
    )


def _in_the_names_of_its_parts(checkpoint: Checkpoint, metric: Metric) -> list[float]:
    named = checkpoint.candidate.name.metrics
    key = metric.key_in(dict(named))
    scores = [score for name, score in named if name == key and score and math.isfinite(score)]
    return scores if len(set(scores)) > 1 else []


def _in_earlier_rows(checkpoint: Checkpoint, key: str) -> Iterator[float]:
    number = 1
    while (name := earlier_row(key, number)) in checkpoint.metrics:
        if (score := checkpoint.metrics[name]) is not None:
            yield score
        number += 1


def _in_logs_that_disagree(checkpoint: Checkpoint, metric: Metric) -> list[float]:
    """Lightning stores the score of the last validation, which may be that of an earlier step."""
    sighting = checkpoint.manifest.current_sighting
    if not sighting or (own := metric.score(checkpoint.description.metrics)) is None:
        return []
    logged = map(metric.score, sighting.logged_scores.values())
    return [score for score in logged if score and not math.isclose(score, own, rel_tol=1e-3)]


def why_unreadable(checkpoint: Checkpoint, metric: Metric) -> str | None:
    """Say what is wrong, if it lacks a score and has a file that may hold it."""
    faults = checkpoint.description.unreadable_scores
    if not faults or metric.key_in(checkpoint.metrics):
        return None
    return faults.get(metric.key_in(faults) or "")


def best(series: Series, configured: Sequence[Metric]) -> Checkpoint | None:
    metrics = ranking_metrics(series, configured)
    ranked = by_score((save for save in rivals_in(series) if save.usable), metrics[0]) if metrics else []
    return ranked[0] if ranked else None


def rivals_in(series: Series) -> list[Checkpoint]:
    """Return those that can be chosen as the best. The run's own come first, and so win a tie with a copy."""
    rivals = (save for save in series.available if not save.manifest.left_behind)
    return sorted(rivals, key=lambda save: save.origin is not None)
