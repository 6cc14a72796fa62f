"""Says on stderr how the best checkpoint was chosen, and what may have been better."""

import os
import shlex
from collections.abc import Iterator, Sequence

from ckptd.catalog.lost_saves import lost_saves
from ckptd.events import log
from ckptd.history.ranking import doubtful_directions, ranking_metrics, rival_scores
from ckptd.history.wording import describe_direction
from ckptd.mirror.local.link import stored_link
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.scores import Metric
from ckptd.resume.query import metric_of
from ckptd.resume.select_series import SeriesView
from ckptd.resume.target import Target
from ckptd.store.journal import JournalEntry
from ckptd.units import format_list


def explain_best(target: Target, views: Sequence[SeriesView], chosen: Checkpoint) -> None:
    metric = metric_of(views)
    if not metric or (score := metric.score(chosen.metrics)) is None:
        log.info(f"chose {chosen.path} by its name, since it has no score to rank it by")
        return
    name = os.path.relpath(chosen.full_path, target.path)
    log.info(f"ranked by {metric}; the best is {name}, with {score:.6g}")
    for error in {view.snapshot.score_error for view in views} - {None}:
        log.warning(f"another save may be better, since a log of scores cannot be read: {error}")
    if metric in doubtful_directions(ranking_metrics(views[0].series, views[0].snapshot.options.metrics)):
        log.warning(describe_direction(metric))
    if rivals := [f"{rival:.6g}" for rival in rival_scores(chosen, metric) if rival != score]:
        log.warning(f"other files or rows of {chosen.path} give {metric.name} as {format_list(rivals)}")
    for save in (save for view in views for save in view.series.available if save.manifest.left_behind):
        if save.may_be_usable and (own := metric.score(save.metrics)) and metric.is_better(own, score):
            log.warning(f"{save.full_path} is better, with {own:.6g}, but is from before training went back")
    if better := [lost for lost in _lost_scores(target, views, metric) if metric.is_better(lost[0], score)]:
        value, path, entry = min(better, key=lambda lost: metric.sign * lost[0])
        fate = "ckptd has deleted it" if entry.event == "deleted" else "something other than ckptd removed it"
        if any(trashed.names == entry.names for view in views for trashed in view.snapshot.trash):
            fate += "; `ckptd undelete` brings it back"
        step = "" if entry.step is None else f" (step {entry.step})"
        log.warning(f"{path}{step} was better, with {metric.name} {value:.6g}, but {fate}")


def warn_of_unranked_mirror(target: Target) -> None:
    """Say that the target has a mirror which was not given. After a restore, that has most of the saves.

    The recorded URL is not followed, since with this user's endpoint it may name somebody else's bucket.
    """
    for run in target.runs:
        if link := stored_link(run.state):
            url = link.url.removesuffix(f"/{os.path.relpath(run.path, target.path)}")
            advice = f"`--mirror {shlex.quote(url)}` ranks those in the mirror too"
            log.warning(f"only the saves on this disk were ranked; {advice}")
            return


def _lost_scores(
    target: Target, views: Sequence[SeriesView], metric: Metric
) -> Iterator[tuple[float, str, JournalEntry]]:
    """Yield the score, path and record of each save that these series have lost."""
    for run in target.runs:
        asked = {view.series.name for view in views if view.snapshot.path == run.path}
        # A series may have been called otherwise when the save went.
        others = {series.name for series in run.snapshot().series} - asked
        for entry in lost_saves(run) if asked else ():
            if entry.series not in others and (score := metric.score(entry.scores)) is not None:
                yield score, os.path.join(run.path, entry.names[0]), entry
