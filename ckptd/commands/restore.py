"""`ckptd restore`: fetches one save from a mirror, or all of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ckptd.commands.resume import finish_restores
from ckptd.errors import Damaged, NoCheckpoints, UsageError
from ckptd.events import log
from ckptd.history.selection import without_earlier_models
from ckptd.history.wording import describe_findings
from ckptd.layouts.dating import shared_state
from ckptd.mirror.remote.stores import AccessRefused
from ckptd.mirror.restore.fetcher import Fetcher
from ckptd.mirror.restore.mirrored_target import ComparedRun, MirroredTarget
from ckptd.mirror.restore.restorer import NameTaken, Restorer
from ckptd.mirror.restore.staging import NotRestored
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.findings import State
from ckptd.model.structs import replace
from ckptd.planner.reads import verify_task
from ckptd.resume.best_choice import explain_best
from ckptd.resume.query import Query, best_first, newest_first
from ckptd.resume.select_series import SeriesView, select_among
from ckptd.resume.target import StrPath, locate
from ckptd.units import format_count, format_list


def resumable_first(views: Sequence[SeriesView]) -> list[Checkpoint]:
    return sorted(newest_first(views), key=lambda save: not save.resumable)


def restore_first(folder: StrPath, query: Query) -> Path:
    """Restore the first of the mirror's saves in the query's order, and return its path."""
    mirrored = _open(folder, query)

    compared: list[SeriesView] = []

    def in_the_mirror(views: Sequence[SeriesView]) -> list[Checkpoint]:
        compared[:] = views
        return [save for save in query.order(views) if _is_in_the_mirror(mirrored, save)]

    fetcher = Fetcher(mirrored, replace(query, order=in_the_mirror), query.order is resumable_first)
    while True:
        has_fetched = fetcher.fetch()
        if not (first := fetcher.first):
            raise fetcher.why_none(NoCheckpoints(f"{mirrored.target.path} has no copy of a mirrored save"))
        if (has_fetched and not first.manifest.verified_at) or _proves_sound(mirrored, first):
            fetcher.warn_of_skipped(first)
            if query.order is best_first:
                explain_best(mirrored.target, compared, first)
            return first.full_path


def restore_step(folder: StrPath, query: Query, step: int) -> Path:
    """Restore the last written save of a step, even if it was rejected, and return its path."""
    mirrored, failures = _open(folder, query), dict[str, str]()
    with Restorer(mirrored) as restorer:
        while True:
            found = mirrored.compare()
            views = [view for group in select_among(found, query.series) for view in found.views_of(group)]
            stored = [c for view in views for c in view.series.available if _is_in_the_mirror(mirrored, c)]
            if not (same := [checkpoint for checkpoint in stored if checkpoint.step_or_epoch == step]):
                raise _no_such_step(mirrored, step, stored)
            sound = [c for c in same if c.state in (State.GOOD, State.UNVERIFIED) and c.key not in failures]
            if not sound:
                why = failures.get(same[0].key) or describe_findings(same[0])
                raise Damaged(f"{same[0].path} in {mirrored.place} cannot be restored: {why}")
            save = min(
                sound,
                key=lambda checkpoint: (
                    bool(checkpoint.rejected),
                    not checkpoint.resumable,
                    checkpoint.has_fixed_name,
                ),
            )
            run = mirrored.runs[save.candidate.run]
            try:
                if _restored(mirrored, restorer, run, save):
                    return save.full_path
            except NotRestored as error:
                failures[save.key] = str(error)


def restore_all(folder: StrPath, query: Query) -> Iterator[Path]:
    """Restore every save of every run, and yield their paths. Raises at the end if one has failed."""
    mirrored, failures, refusals = _open(folder, query), 0, 0
    mirrored.compare()
    if not any(
        run.comparison.stored or (run.view.listing and run.view.listing.damaged)
        for run in mirrored.runs.values()
    ):
        raise Fetcher(mirrored, query, False).why_none(
            NoCheckpoints(f"{mirrored.target.path} has no copy of a mirrored save")
        )
    for path in list(mirrored.runs):
        with Restorer(mirrored, restores_all=True) as restorer:
            restorer.lock(mirrored.runs[path])
            _verify_copies(mirrored, path)
            run = mirrored.runs[path]
            failures += len(run.view.listing.damaged if run.view.listing else ())
            saves = _one_for_each_name(mirrored, run)
            for save in saves:
                try:
                    if save.location is Location.MIRROR:
                        if save.state is not State.GOOD:
                            raise NotRestored(describe_findings(save))
                        restorer.restore(run, save, with_assets=save is saves[-1])
                    yield save.full_path
                except (NotRestored, NameTaken, AccessRefused) as error:
                    log.warning(f"skipped {run.describe(save)}: {error}")
                    failures += 1
                    refusals += isinstance(error, AccessRefused)
    mirrored.compare()  # this takes in what was said about each series
    if failures:
        kind = AccessRefused if refusals == failures else Damaged
        raise kind(f"{format_count(failures, 'save')} in {mirrored.place} could not be restored")


def _open(folder: StrPath, query: Query) -> MirroredTarget:
    assert query.mirror
    target = locate(folder, query.options)
    if target.key or target.path.is_file():
        raise UsageError(f"{target.path} is a file or a save; give the folder of the run")
    finish_restores(target)
    return MirroredTarget(target, query.mirror, query.options, query.reader, counts_guard_copies=False)


def _is_in_the_mirror(mirrored: MirroredTarget, checkpoint: Checkpoint) -> bool:
    run = mirrored.runs.get(checkpoint.candidate.run)
    is_sound = checkpoint.state in (State.GOOD, State.UNVERIFIED)
    is_copy = run is not None and checkpoint.key in run.comparison.mirrored and is_sound
    return (is_copy and not checkpoint.origin) or checkpoint.location is Location.MIRROR


def _proves_sound(mirrored: MirroredTarget, copy: Checkpoint) -> bool:
    """Read a save that the disk has already, and return whether it need not be fetched."""
    run = mirrored.target.catalog.runs[copy.candidate.run]
    mirrored.reader.read(run, verify_task(copy))
    read = run.snapshot().checkpoints.get(copy.key)
    return read is not None and read.state in (State.GOOD, State.UNVERIFIED)


def _restored(mirrored: MirroredTarget, restorer: Restorer, run: ComparedRun, save: Checkpoint) -> bool:
    """Get the save onto the disk, or return False if the run must be looked at again first."""
    if save.location is not Location.MIRROR:
        return _proves_sound(mirrored, save)
    if restorer.lock(run):
        return False
    restorer.restore(run, save)
    mirrored.compare()  # this takes in what was said about its series
    if save.rejected:
        log.warning(f"{save.full_path} is {describe_findings(save)}")
    return True


def _verify_copies(mirrored: MirroredTarget, path: Path) -> None:
    mirrored.compare()
    for copy in mirrored.runs[path].comparison.on_disk.values():
        if copy.location is Location.RUN:
            _proves_sound(mirrored, copy)
    mirrored.compare()


def _one_for_each_name(mirrored: MirroredTarget, run: ComparedRun) -> list[Checkpoint]:
    """Return the mirrored saves, the oldest first. Of those with one name, only one can be in a folder."""
    every = [
        save
        for series in run.comparison.together
        for save in without_earlier_models(series.available)
        if _is_in_the_mirror(mirrored, save)
    ]
    chosen, taken = set(), set[str]()
    for other in sorted(every, key=lambda save: not save.may_be_usable):
        names = set(other.names) - {member.name for member in shared_state(other.candidate.members)}
        if taken.isdisjoint(names):
            chosen.add(other)
            taken.update(names)
        elif other.usable:
            name = min(taken & names)
            log.warning(f"step {other.step_or_epoch} is left out, since a later save has the name {name}")
    return [save for save in reversed(every) if save in chosen]


def _no_such_step(
    mirrored: MirroredTarget, step: int, stored: list[Checkpoint]
) -> UsageError | NoCheckpoints:
    has_records = any(listing.commits or listing.damaged for listing in mirrored.contents.runs.values())
    if not (stored or has_records or mirrored.contents.unrecorded):
        return NoCheckpoints(f"{mirrored.place} has no saves yet")
    steps = sorted({save.step_or_epoch for save in stored if save.step_or_epoch is not None}, reverse=True)
    return UsageError(
        f"{mirrored.place} has no save of step {step}; found: {format_list(list(map(str, steps)))}"
    )
