"""Keeps a retired run from passing for a new one, or from being resumed at a save that happened to stay."""

import time
from pathlib import Path

from ckptd.catalog.run import Run
from ckptd.errors import TryAgain
from ckptd.events import log
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.records import Retirement
from ckptd.resume.doubts import RecordsLost
from ckptd.resume.query import Query
from ckptd.resume.target import Target

NEWEST, BEST = "newest", "best"
DEFAULT_IDLE = "1d"  # how long a run must have been still


def check_not_retired(target: Target, query: Query, chosen: Checkpoint | None) -> None:
    """Raise RecordsLost if the true answer to the query may have been deleted by `ckptd retire`."""
    for run in reversed(target.runs):
        retirement, error = run.cache.records.retirement, run.cache.records.error
        if error and not chosen and not run.listing.candidates:
            raise TryAgain(f"{run.path} may have been retired, but {error}")
        if not retirement:
            continue
        if not chosen:
            raise retired_error(run, retirement)
        newest = max((save.written for save in retirement.exports), default=retirement.time)
        launch = target.catalog.runs[chosen.candidate.run].snapshot().launch
        if chosen.written > newest or not launch.is_same_training(run.snapshot().launch):
            continue
        wanted = (save for save in retirement.exports if (NEWEST if query.wants_latest else BEST) in save.why)
        if chosen.full_path not in (run.path / save.path for save in wanted):
            raise retired_error(run, retirement)
        log.warning(f"{describe_retirement(run.path, retirement)}\nUsing {chosen.path}, which was spared")


def retired_error(run: Run, retirement: Retirement, what: str = "was retired") -> RecordsLost:
    advice = f"To train again, use another folder, or remove {run.state.retirement}"
    return RecordsLost(f"{describe_retirement(run.path, retirement, what)}\n{advice}")


def describe_retirement(run: Path, retirement: Retirement, what: str = "was retired") -> str:
    day = time.strftime("%Y-%m-%d", time.localtime(retirement.time))
    listed = "".join(f"\n  {save.weights} ({', '.join(save.why)})" for save in retirement.exports)
    return f"{run} {what} on {day}" + (
        f". Its weights are in:{listed}" if listed else "; its record is damaged"
    )
