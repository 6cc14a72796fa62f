"""Which series a question is about, in the order in which to try them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptd.engine.reader import Reader
from ckptd.errors import UsageError
from ckptd.history.selection import CLEAR_GAP_S, has_trained_longer, main_series, resume_order
from ckptd.layouts.layout import is_occasional
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.snapshot import RunSnapshot
from ckptd.resume.launches import Group, SeriesRef, launches_together
from ckptd.resume.parts import entries_called, plain_name, spellings_of
from ckptd.resume.target import Target

_MOST_LISTED = 20


class UnknownSeries(UsageError):
    """No series has the name that was asked for, though others exist. It may be mistyped, or yet to come."""


class SeveralRuns(UsageError):
    """The path holds unrelated runs, and the question is about one."""


class SeriesView(NamedTuple):
    """A series as one snapshot has it."""

    snapshot: RunSnapshot
    series: Series


class Snapshots(NamedTuple):
    """The runs at or below a path. `probed` gives a run's snapshot with all its checkpoints opened."""

    path: Path
    runs: Sequence[Path]
    listed: Callable[[Path], RunSnapshot]
    probed: Callable[[Path], RunSnapshot]

    def views_of(self, group: Group) -> list[SeriesView]:
        """Return the group's series as they were last listed."""
        snapshots = ((self.listed(ref.run), ref.name) for ref in group if ref.run in self.runs)
        return [
            SeriesView(snapshot, series)
            for snapshot, name in snapshots
            if (series := snapshot.series_named(name))
        ]


def snapshots_of(target: Target, reader: Reader) -> Snapshots:
    runs = target.catalog.runs
    return Snapshots(
        target.path, sorted(runs), lambda at: runs[at].snapshot(), lambda at: reader.probe(runs[at])
    )


def views_of(target: Target, group: Group) -> list[SeriesView]:
    return snapshots_of(target, Reader()).views_of(group)


def select_groups(target: Target, names: Sequence[str], reader: Reader) -> list[Group]:
    """Return the groups to try. Raises UsageError if several could be meant and `names` is empty."""
    if target.key:
        run, key = target.the_checkpoint()
        return [[SeriesRef(run.path, run.snapshot().candidates[key].candidate.name.series)]]
    return select_among(snapshots_of(target, reader), names)


def select_among(found: Snapshots, names: Sequence[str]) -> list[Group]:
    if names:
        return launches_together(_by_name(found, names), found.listed, found.probed)
    if not (found.path in found.runs and found.probed(found.path).has_saves):
        with_saves = [run for run in found.runs if not _has_only_a_final_model(found.listed(run))]
        group = _only_group(found, with_saves) or _only_group(found, found.runs)
    else:
        group = _only_group(found, [found.path])
        if not _has_regular_saves(found.listed(found.path)):
            group = _with_the_run_below(found, group)
    return [group] if group else []


def select_across_runs(found: Snapshots, names: Sequence[str]) -> Group:
    """Return the main or the named series of all runs, as one group."""
    if names:
        return [ref for group in select_among(found, names) for ref in group]
    return [
        SeriesRef(run, series.name) for run in found.runs for series in main_series(found.probed(run).series)
    ]


def _only_group(found: Snapshots, runs: Sequence[Path]) -> Group:
    launches = launches_together([SeriesRef(run, "") for run in runs], found.listed, found.probed)
    if len(launches) > 1:  # of which the others may be mere conversions or copies
        heads = {_head_of(found, group): group for group in launches}
        launches = [heads[ref.run] for ref in _only_series(found, sorted(heads))]
    return [ref for group in launches for launch in group for ref in _only_series(found, [launch.run])]


def _head_of(found: Snapshots, group: Group) -> Path:
    return next((ref.run for ref in group if found.listed(ref.run).series), group[0].run)


def _has_only_a_final_model(snapshot: RunSnapshot) -> bool:
    return bool(snapshot.series) and not snapshot.has_saves


def _has_regular_saves(snapshot: RunSnapshot) -> bool:
    own = (save for save in snapshot.checkpoints.values() if save.location is not Location.LINK)
    return any(
        not (save.has_fixed_name or save.candidate.name.is_inferred or is_occasional(save.candidate))
        for save in own
    )


def _with_the_run_below(found: Snapshots, own: Group) -> Group:
    """Join the likes of `RUN/best.pt` with the series in `RUN/checkpoints/`. The one ahead comes first."""
    try:
        below = _only_group(found, [run for run in found.runs if run != found.path])
    except UsageError:
        return own  # and `resume` names any of them that has come further
    upper, lower = (first_to_try(found.views_of(group)) for group in (own, below))
    if not (upper and lower):
        return [*own, *below] if upper or not lower else [*below, *own]
    # An old copy in a subfolder may have a higher step, and is not where training went on.
    is_below_ahead = has_trained_longer(lower, upper) and lower.written > upper.written - CLEAR_GAP_S
    is_below_ahead |= lower.resumable and not upper.resumable
    return [*below, *own] if is_below_ahead else [*own, *below]


def first_to_try(views: list[SeriesView]) -> Checkpoint | None:
    hopeful = [save for view in views for save in resume_order(view.series) if save.may_be_usable]
    return next((save for save in hopeful if save.resumable), hopeful[0] if hopeful else None)


def _only_series(found: Snapshots, runs: Sequence[Path]) -> list[SeriesRef]:
    snapshots = list(map(found.probed if len(runs) <= _MOST_LISTED else found.listed, runs))
    run_of = {series: snapshot.path for snapshot in snapshots for series in snapshot.series}
    refs = [SeriesRef(run_of[series], series.name) for series in main_series(list(run_of))]
    if len(refs) <= 1:
        return refs
    if len({ref.name for ref in refs}) == 1:
        listed = "".join(f"\n  {ref.run}" for ref in refs[:_MOST_LISTED])
        raise SeveralRuns(f"{found.path} holds {len(refs)} runs; name one, or `ignore` the others:{listed}")
    listed = "".join(f"\n  {ref.run}  (--series {ref.name})" for ref in refs[:_MOST_LISTED])
    raise UsageError(f"{found.path} holds {len(refs)} series; name one run, or choose with --series:{listed}")


def _by_name(found: Snapshots, names: Sequence[str]) -> list[SeriesRef]:
    """Return the series that are called, or end in, one of the names. The one last written to comes first."""
    wanted = spellings_of(names)
    endings = tuple(f"_{name}" for name in wanted)
    ranked = []
    for run in found.runs:
        every = found.listed(run).series
        exact = [series for series in every if plain_name(series.name) in wanted]
        alike = [series for series in every if plain_name(series.name).endswith(endings)]
        with_part = (s for s in every if any(entries_called(save.candidate, wanted) for save in s.available))
        for series in exact or alike or with_part:
            written = max(save.written for save in series.available or series.checkpoints)
            ranked.append((written, SeriesRef(run, series.name)))
    return [ref for _, ref in sorted(ranked, reverse=True)]
