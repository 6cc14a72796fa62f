"""A run's line in the status file."""

from collections import Counter
from collections.abc import Mapping

from ckptd.history.selection import main_series, summarise
from ckptd.model.checkpoint import Location, Series
from ckptd.model.findings import State
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.status import RunStatus, SeriesStatus
from ckptd.retention.space import SaveRate
from ckptd.retention.watched_run import WatchedRun


def run_status(run: WatchedRun, rates: Mapping[str, SaveRate], now: float) -> RunStatus:
    snapshot = run.snapshot
    statuses = {
        series.name: _series_status(snapshot, series, rates.get(series.name), now)
        for series in snapshot.as_whole.series
    }
    main = [statuses[series.name] for series in main_series(snapshot.series)]
    checkpoints = snapshot.checkpoints.values()
    states = Counter(
        "quarantined" if c.location is Location.QUARANTINE else str(c.state) for c in checkpoints
    )
    return RunStatus(
        path=str(snapshot.path),
        role=run.role,
        resume=main[0].resume if len(main) == 1 else None,
        best=main[0].best if len(main) == 1 else None,
        backlog=states[State.UNVERIFIED],
        bytes=sum(save.size for save in checkpoints),
        states=dict(states),
        series=tuple(statuses.values()),
    )


def _series_status(snapshot: RunSnapshot, series: Series, rate: SaveRate | None, now: float) -> SeriesStatus:
    resume, newest, best, metric = summarise(series, snapshot.options.metrics)
    return SeriesStatus(
        name=series.name,
        resume=resume.path if resume else None,
        resume_step=resume.step if resume else None,
        best=best.path if best else None,
        metric=str(metric) if metric else None,
        best_score=metric.score(best.metrics) if metric and best else None,
        last_good=newest.written if newest else None,
        interval_s=rate.interval if rate else None,
        live=bool(rate and rate.live_until > now),
        suspect_step=next((suspicion.step for suspicion in series.suspicions), None),
    )
