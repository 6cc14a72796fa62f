"""Restores the first checkpoint in a query's order, and what a trainer needs with it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import takewhile

from ckptd.errors import CkptdError, Damaged, NoCheckpoints, NoRoom
from ckptd.events import log
from ckptd.history.lone_copies import is_further
from ckptd.history.selection import has_trained_longer, resume_order, without_earlier_models
from ckptd.history.wording import describe_findings
from ckptd.layouts.dating import dating_members, is_long_after, written_ns
from ckptd.mirror.plan.commits import identifier_of, is_same_save
from ckptd.mirror.remote.stores import AccessRefused
from ckptd.mirror.restore.mirrored_target import ComparedRun, MirroredTarget
from ckptd.mirror.restore.restorer import NameTaken, Restorer
from ckptd.mirror.restore.staging import NotRestored
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.names.kinds import is_named_best
from ckptd.resume.across_runs import metrics_in_common
from ckptd.resume.doubts import check_annotations_readable
from ckptd.resume.query import Query
from ckptd.resume.select_series import (
    SeriesView,
    UnknownSeries,
    first_to_try,
    select_across_runs,
    select_among,
)
from ckptd.units import format_list

_MOST_LISTED = 10


class Fetcher:
    """Restores the first checkpoint in a query's order, whenever that is only in the mirror.

    `check` sees that checkpoint before it is restored, and may raise.
    """

    def __init__(
        self,
        mirrored: MirroredTarget,
        query: Query,
        is_for_a_trainer: bool,
        check: Callable[[ComparedRun, Checkpoint], None] = lambda *_: None,
    ) -> None:
        self._mirrored, self._query, self._is_for_a_trainer = mirrored, query, is_for_a_trainer
        self._check = check
        self._tried: set[str] = set()
        self._failures: dict[str, str] = {}  # by key
        self.views: list[SeriesView] = []
        self.order: list[Checkpoint] = []
        self.first: Checkpoint | None = None

    def fetch(self) -> bool:
        """Restore what is needed, and return whether anything was. Damaged saves are passed over."""
        has_fetched = False
        with Restorer(self._mirrored) as restorer:
            while first := self.find_first():
                if not (wanted := self._next_to_restore(first)):
                    break
                run = self._mirrored.runs[wanted[0].candidate.run]
                if wanted[0] is first:
                    self._check(run, first)
                if restorer.lock(run):
                    continue
                try:
                    is_point = wanted[0] is first and self._query.wants_latest
                    restorer.restore(run, wanted[0], wanted[1:], is_point)
                except (NotRestored, NameTaken, NoRoom, AccessRefused) as error:
                    if wanted[0] is first and not isinstance(error, NotRestored):
                        raise
                    self.pass_over(wanted[0], error)
                else:
                    self._tried |= {save.key for save in wanted}
                    has_fetched = True
        return has_fetched

    def pass_over(self, save: Checkpoint, error: Exception) -> None:
        """Leave out from now on a save that could not be restored."""
        log.warning(f"skipped {self._mirrored.runs[save.candidate.run].describe(save)}: {error}")
        self._failures[save.key] = str(error)
        self._tried.add(save.key)
        if isinstance(error, NotRestored):  # or it would still supersede earlier saves
            self._mirrored.damage[identifier_of(save)] = str(error)
        self._mirrored.relist()  # if it was deleted, a later one has come

    def _next_to_restore(self, first: Checkpoint) -> list[Checkpoint]:
        """Return what the disk lacks of the answer and of what goes with it, for one run at a time."""
        needed = [first]
        if self._is_for_a_trainer:
            run = self._mirrored.runs.get(first.candidate.run)
            needed += [*(_needed_with(run, first) if run else ()), *_later_below(self._mirrored, first)]
            needed += _final_models_above(self._mirrored, first) if self._tried else ()
        absent = [save for save in needed if save.location is Location.MIRROR and save.key not in self._tried]
        return [save for save in absent if save.candidate.run == absent[0].candidate.run]

    def find_first(self) -> Checkpoint | None:
        """Compare the disk with the mirror again, and return the first save in the order that may serve."""
        found, query = self._mirrored.compare(), self._query
        if query.across_runs:
            groups = [found.views_of(select_across_runs(found, query.series))]
            metrics_in_common(self._mirrored.target, groups[0])
        else:
            groups = [
                _in_order_of_writing(found.views_of(group)) for group in select_among(found, query.series)
            ]
        self.views = [view for views in groups for view in views]
        self.order = [save for views in groups for save in query.order(views)]
        if query.across_runs:
            moved = set(_moved_to_another_run(self._mirrored, self.views))
            self.order = [save for save in self.order if save not in moved]
        if not self._is_for_a_trainer:  # the disk's copy serves, though it has lost the shared optimizer
            self.order = [save for save in self.order if not self._has_a_usable_twin(save)]
        hopeful = (c for c in self.order if c.may_be_usable or c.is_temporarily_unreadable)
        self.first = next((save for save in hopeful if save.key not in self._tried), None)
        check_annotations_readable(takewhile(lambda save: save is not self.first, self.order))
        return self.first

    def _has_a_usable_twin(self, checkpoint: Checkpoint) -> bool:
        run = self._mirrored.runs.get(checkpoint.candidate.run)
        twin = run.comparison.on_disk.get(identifier_of(checkpoint)) if run else None
        return twin is not None and twin.may_be_usable and not twin.origin

    def why_none(self, on_disk: CkptdError) -> CkptdError:
        """Return the error for a query without an answer. Only an empty mirror allows a fresh start."""
        url, contents = self._mirrored.place, self._mirrored.contents
        stored = [
            (run, save)
            for run in self._mirrored.runs.values()
            for series in run.comparison.stored
            for save in series.checkpoints
        ]
        lines = [f"{run.describe(save)}: {self._why_not(save)}" for run, save in stored]
        lines += self._unreadable_commits()
        if stored and self._query.series and not self.order and not isinstance(on_disk, Damaged):
            names = format_list(sorted({save.candidate.name.series for _, save in stored}))
            return UnknownSeries(
                f"{url} has no resumable series called {self._query.series[0]}; found: {names}"
            )
        if lines:
            listed = "".join(f"\n  {line}" for line in lines[:_MOST_LISTED])
            return Damaged(f"{on_disk}\nNo save in the mirror can serve either:{listed}")
        if not isinstance(on_disk, NoCheckpoints):
            return on_disk
        if contents.unrecorded:
            return Damaged(
                f"{url} has saves whose records are lost: {format_list(contents.unrecorded)}; "
                "copy the files of one into the run"
            )
        if contents.foreign:
            message = f"{url} has what could be saves, but ckptd did not put them there"
            return Damaged(
                f"{message}: {format_list(contents.foreign)}; copy one to the disk, or use another URL"
            )
        return NoCheckpoints(f"{on_disk}, and neither has {url}")

    def warn_of_skipped(self, chosen: Checkpoint) -> None:
        """Name the saves in the mirror that look like a better answer, and a best that is lost."""
        run = chosen.candidate.run
        for name in chosen.description.own_best if self._tried and self._query.wants_latest else ():
            is_mirrored = any(
                name in save.names and save.candidate.run == run and save.key not in self._failures
                for save in self.order
            )
            if not (is_mirrored or (run / name).exists()):
                log.warning(
                    f"the trainer calls {name} its best, but neither the disk nor the mirror has that"
                )
        ahead = set(takewhile(lambda other: other is not self.first, self.order))
        lines = self._unreadable_commits()
        for save in self.order:
            if save.location is not Location.MIRROR or save.key in self._failures:
                continue
            name = self._mirrored.runs[save.candidate.run].describe(save)
            if save in ahead:
                lines.append(f"{name}: {self._why_not(save)}")
            elif self._query.wants_latest and save.usable and has_trained_longer(save, chosen):
                lines.append(
                    f"{name}: it has step {save.step_or_epoch}, but step {chosen.step_or_epoch} came after it"
                )
        if self._query.wants_latest and not self._query.series:
            lines += self._later_in_other_series(chosen)
        for line in lines[:_MOST_LISTED]:
            log.warning(f"skipped {line}")

    def _later_in_other_series(self, chosen: Checkpoint) -> Iterator[str]:
        searched = {(save.candidate.run, save.candidate.name.series) for save in self.order}
        for path, run in self._mirrored.runs.items():
            for series in run.comparison.together:
                latest = _latest_of(series)
                if not latest or latest.location is not Location.MIRROR or (path, series.name) in searched:
                    continue
                if has_trained_longer(latest, chosen):
                    how = f"--series {series.name}" if path == chosen.candidate.run else f"the path {path}"
                    yield f"{run.describe(latest)}: it looks later, but is of another series; give {how}"

    def _why_not(self, stored: Checkpoint) -> str:
        otherwise = "it holds weights only" if not stored.resumable else "it is not what was asked for"
        if stored.key in self._tried:
            otherwise = "once restored, it was not judged good"
        return self._failures.get(stored.key) or describe_findings(stored) or otherwise

    def _unreadable_commits(self) -> list[str]:
        return [
            f"{identifier} in {run.view.place}: its record cannot be read"
            for run in self._mirrored.runs.values()
            if (listing := run.view.listing)
            for identifier in sorted(listing.damaged - listing.commits.keys())
        ]


def _moved_to_another_run(mirrored: MirroredTarget, views: list[SeriesView]) -> Iterator[Checkpoint]:
    """Yield the mirror's saves that another run has on the disk, or has sent later.

    A run that was renamed leaves them under its old name, where no later rejection or score reaches them.
    """
    by_name = defaultdict(list)
    for save in (save for view in views for save in view.series.checkpoints):
        if save.state in (State.GOOD, State.UNVERIFIED) or save.rejected:
            by_name[save.names[0]].append(save)

    def sent_at(save: Checkpoint) -> float:
        is_stored = save.location is Location.MIRROR
        return mirrored.runs[save.candidate.run].commit_of(save).committed if is_stored else math.inf

    for namesakes in by_name.values():
        for save in (save for save in namesakes if save.location is Location.MIRROR):
            commit = mirrored.runs[save.candidate.run].commit_of(save)
            others = (other for other in namesakes if other.candidate.run != save.candidate.run)
            if any(sent_at(other) > commit.committed and is_same_save(other, commit) for other in others):
                yield save


def _needed_with(run: ComparedRun, point: Checkpoint) -> Iterator[Checkpoint]:
    """Yield what a trainer may look for beside its resume point, wherever that is now.

    These are its recorded best and, on a new disk, the names like `last.ckpt` and the other series' saves.
    """
    taken, is_restored = set(point.names), point.location is Location.MIRROR
    best_pointers: set[str] = set()
    for series in run.comparison.together:
        is_its_series = series.name == point.candidate.name.series
        for save in (save for save in without_earlier_models(resume_order(series)) if save.may_be_usable):
            is_best = save.names[0] in point.description.own_best
            # A pointer to the best has moved on from the earlier saves that still note it.
            pointers = set(filter(is_named_best, run.pointers_to(save))) - best_pointers
            best_pointers |= pointers
            is_partner = not is_its_series and _is_of_the_same_step(save, point)
            is_fixed = save.has_fixed_name and _goes_with(save, point)
            if (is_best or (is_restored and (is_partner or is_fixed or pointers))) and taken.isdisjoint(
                save.names
            ):
                taken.update(save.names)
                yield save


def _goes_with(fixed: Checkpoint, point: Checkpoint) -> bool:
    """Whether a fixed name or a final model belongs to the training that `point` is of."""
    if fixed.resumable and has_trained_longer(fixed, point):
        return False
    if fixed.written < point.written and is_further(fixed, point):
        return False
    if not fixed.is_final:
        return True
    ended = written_ns(fixed.candidate)
    return not all(is_long_after(member, ended) for member in dating_members(point.candidate.members))


def _final_models_above(mirrored: MirroredTarget, point: Checkpoint) -> Iterator[Checkpoint]:
    """Yield those that lie beside the folder of saves, or further up."""
    above = (run for path, run in mirrored.runs.items() if path in point.candidate.run.parents)
    for series in (series for run in above for series in run.comparison.together if series.is_final):
        models = without_earlier_models(series.available)
        yield from (model for model in models if model.may_be_usable and _goes_with(model, point))


def _later_below(mirrored: MirroredTarget, point: Checkpoint) -> Iterator[Checkpoint]:
    """Yield the same trainer's later saves in the run's own subfolders, which it may prefer to `point`.

    Megatron does so with those in `non_persistent`.
    """
    below = (run for path, run in mirrored.runs.items() if path.parent == point.candidate.run)
    for series in (series for run in below for series in run.comparison.together):
        latest = _latest_of(series) if series.name == point.candidate.name.series else None
        if not latest or latest.description.layout != point.description.layout:
            continue
        if latest.written > point.written and has_trained_longer(latest, point):
            yield latest


def _latest_of(series: Series) -> Checkpoint | None:
    """Return the save that it would be resumed from, if all that is unread proves good."""
    hopeful = (save for save in resume_order(series) if save.may_be_usable)
    return next((save for save in hopeful if save.resumable or not save.probed), None)


def _is_of_the_same_step(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether they have the same step or epoch or, where both are unknown, were found together."""
    if one.step is not None and other.step is not None:
        return one.step == other.step
    return (
        one.epoch == other.epoch if None not in (one.epoch, other.epoch) else one.sequence == other.sequence
    )


def _is_a_launch(view: SeriesView, views: list[SeriesView]) -> bool:
    return sum(other.snapshot.launch.group == view.snapshot.launch.group for other in views) > 1


def _in_order_of_writing(views: list[SeriesView]) -> list[SeriesView]:
    """Put first a launch that has gone beyond those with higher numbers, which are from another disk."""
    latest = {view.snapshot.path: first_to_try([view]) for view in views}
    ordered: list[SeriesView] = []
    for view in views:
        own, first = (
            latest[view.snapshot.path],
            next(filter(None, (latest[v.snapshot.path] for v in ordered)), None),
        )
        is_beyond = own and first and own.written > first.written and has_trained_longer(own, first)
        ordered.insert(0 if is_beyond and _is_a_launch(view, views) else len(ordered), view)
    return ordered
