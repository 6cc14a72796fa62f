"""From a ward to its line in the status file."""

import time
from collections import Counter

from ckptd.daemon.ward import Ward
from ckptd.history.selection import (
    best,
    main_series,
    newest_good,
    ranking_metrics,
    resume_order,
    resume_point,
)
from ckptd.model.checkpoint import Location, Series
from ckptd.model.findings import State
from ckptd.model.status import RunStatus, SeriesStatus


def run_status(ward: Ward) -> RunStatus:
    series = {each.name: _series_status(ward, each) for each in ward.series}
    main = [series[each.name] for each in main_series(ward.series)]
    resume, top = (main[0].resume, main[0].best) if len(main) == 1 else (None, None)
    states = Counter(
        "quarantined" if each.location is Location.QUARANTINE else str(each.state)
        for each in ward.checkpoints.values()
    )
    size = sum(each.size for each in ward.checkpoints.values())
    backlog = states[State.UNVERIFIED]
    return RunStatus(
        str(ward.run.path), ward.role, resume, top, backlog, size, dict(states), tuple(series.values())
    )


def _series_status(ward: Ward, series: Series) -> SeriesStatus:
    resume, top, newest = resume_point(series), best(series, ward.run.view.metrics), newest_good(series)
    metric = next(iter(ranking_metrics(series, ward.run.view.metrics)), None)
    pace = ward.paces.get(series.name)
    return SeriesStatus(
        series.name,
        resume.path if resume else None,
        resume.step if resume else None,
        top.path if top else None,
        str(metric) if metric else None,
        metric.score(top.metrics) if metric and top else None,
        newest.written if newest else None,
        pace.interval if pace else None,
        bool(pace and pace.live_until > time.time()),
    )


def knows_its_resume_points(ward: Ward) -> bool:
    for series in ward.series if ward.role != "follower" else ():
        first = next(
            (c for c in resume_order(series) if c.may_be_usable and (c.resumable or not c.probed)), None
        )
        if first and first.state is State.UNVERIFIED:
            return False
    return True
