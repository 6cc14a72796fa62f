"""Fetches saves that only the mirror has into a scratch folder, so that their run stays as it is."""

from collections.abc import Callable
from pathlib import Path

from ckptd.errors import Damaged, NoCheckpoints, TryAgain
from ckptd.mirror.plan.commits import identifier_of
from ckptd.mirror.restore.choice import check_may_come_back
from ckptd.mirror.restore.fetcher import Fetcher
from ckptd.mirror.restore.mirrored_target import MirroredTarget
from ckptd.mirror.restore.restorer import Restorer
from ckptd.mirror.restore.staging import NotRestored
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.structs import replace
from ckptd.resume.across_runs import check_no_retired_run_is_better
from ckptd.resume.best_choice import explain_best
from ckptd.resume.doubts import RecordsLost
from ckptd.resume.query import Order, Query, best_first, metric_of
from ckptd.resume.select_series import UnknownSeries
from ckptd.resume.target import Target, locate


class Borrower:
    """Lists the mirror when it is made, and raises MirrorUnreachable. The caller removes `scratch`."""

    def __init__(self, target: Target, query: Query, scratch: Path) -> None:
        assert query.mirror
        self._query, self._scratch = query, scratch
        self._mirrored = MirroredTarget(target, query.mirror, query.options, query.reader)
        self._mirrored.check_is_of_this_path()
        self.copies: dict[Checkpoint, Checkpoint] = {}  # by the mirror's save

    def choose(self, order: Order, on_disk: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        """Return the first save in the order. `on_disk` verifies and returns the first that the disk has."""
        fetcher = Fetcher(self._mirrored, replace(self._query, order=order), is_for_a_trainer=False)
        if borrowed := self._borrow_first(fetcher, order):
            return borrowed
        # Verifying may show that the disk's save is bad, and the mirror's is then the next in line.
        try:
            own = on_disk()
        except RecordsLost:
            raise
        except (NoCheckpoints, UnknownSeries, Damaged) as error:
            if borrowed := self._borrow_first(fetcher, order):
                return borrowed
            raise fetcher.why_none(error) from None
        return self._borrow_first(fetcher, order) or own

    def _borrow_first(self, fetcher: Fetcher, order: Order) -> Checkpoint | None:
        """Fetch and return the first save in the order, unless the disk has that."""
        mirrored = self._mirrored
        while (first := fetcher.find_first()) and first.location is Location.MIRROR:
            run = mirrored.runs[first.candidate.run]
            check_may_come_back(mirrored.target, self._query, run, first)
            if self._query.across_runs and (metric := metric_of(fetcher.views)):
                check_no_retired_run_is_better(mirrored.target, metric, metric.score(first.metrics))
            try:
                self.copies[first] = self._fetch(first)
            except NotRestored as error:
                fetcher.pass_over(first, error)
                continue
            fetcher.warn_of_skipped(first)
            if order is best_first:
                explain_best(mirrored.target, fetcher.views, first)
            return first
        return None

    def _fetch(self, save: Checkpoint) -> Checkpoint:
        """Return the save with the files of a new copy. Each gets a folder, since names may repeat."""
        query, folder = self._query, self._scratch / str(len(self.copies))
        apart = MirroredTarget(
            locate(folder, query.options), self._mirrored.place, query.options, query.reader
        )
        path = folder / save.candidate.run.relative_to(self._mirrored.target.path)
        apart.compare()
        stored = apart.runs[path].comparison.stored if path in apart.runs else ()
        same = [other for series in stored for other in series.checkpoints if other.key == save.key]
        if not same:
            raise NotRestored("it has just been deleted")
        with Restorer(apart) as restorer:
            restorer.lock(apart.runs[path])
            restorer.restore(apart.runs[path], same[0])
        apart.compare()
        if not (copy := apart.runs[path].comparison.on_disk.get(identifier_of(save))):
            raise TryAgain(f"the copy of {save.path} in {path} is not recognised as a save")
        return replace(save, candidate=copy.candidate, description=copy.description, location=copy.location)
