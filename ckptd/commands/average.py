"""Chooses the checkpoints whose weights `ckptd export --average` takes the mean of."""

from collections.abc import Sequence
from pathlib import Path

from ckptd.commands.diff import have_same_weights
from ckptd.commands.export_sources import ExportSources
from ckptd.errors import Damaged, UsageError
from ckptd.events import log
from ckptd.history.selection import has_trained_longer
from ckptd.history.wording import describe_suspicion
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.structs import replace
from ckptd.resume.hold_and_verify import Chooser
from ckptd.resume.launches import SeriesRef
from ckptd.resume.select_series import SeriesView, select_groups, views_of
from ckptd.resume.skipped import describe_unusable
from ckptd.units import format_count


def choose_for_average(sources: ExportSources, count: int) -> list[Checkpoint]:
    """Return the first `count` good checkpoints in the query's order, verified and held, the newest first."""
    if count < 1:
        raise UsageError("--average takes a count of 1 or more")
    target, query = sources.target, sources.query
    chosen = [sources.first(query.reader)]
    first = SeriesRef(chosen[0].candidate.run, chosen[0].candidate.name.series)
    copies: set[tuple[Path, str]] = set()

    def is_another(other: Checkpoint) -> bool:
        if (other.candidate.run, other.key) in copies:
            return False
        if query.wants_latest:  # what a rollback has left is another branch
            return not other.superseded_by and has_trained_longer(chosen[-1], other)
        return all(has_trained_longer(one, other) or has_trained_longer(other, one) for one in chosen)

    def the_rest(views: Sequence[SeriesView]) -> list[Checkpoint]:
        is_its_group = any(SeriesRef(view.snapshot.path, view.series.name) == first for view in views)
        return list(filter(is_another, query.order(views))) if is_its_group else []

    chooser = Chooser(target, replace(query, order=the_rest))

    def next_on_disk() -> Checkpoint | None:
        group = next(
            (refs for refs in select_groups(target, query.series, query.reader) if first in refs), None
        )
        if not (group and (choice := chooser.hold_and_verify(group))):
            return None
        for save in the_rest(views_of(target, group)):
            if save.full_path == choice.checkpoint.full_path:
                break
            log.warning(f"skipped {describe_unusable(save)}")
        return choice.held_until(sources.end)

    while True:
        if suspicion := describe_suspicion(chosen[-1]):
            raise Damaged(
                f"{chosen[-1].full_path} is {suspicion}. One diverged save spoils a mean; "
                "`ckptd reject` or `ckptd accept` it first"
            )
        if len(chosen) == count:
            return sorted(chosen, key=lambda save: (save.step_or_epoch or 0, save.written), reverse=True)
        if not (new := sources.first_in(the_rest, next_on_disk)):
            kind = "good save" if query.wants_latest else "scored good save"
            raise UsageError(
                f"{target.path} has {format_count(len(chosen), kind)}, and --average asks for {count}"
            )
        # Without a step in it, only its values show that `last.pt` is a copy of a numbered save.
        alike = (other for other in chosen if new.has_fixed_name or other.has_fixed_name)
        if any(have_same_weights(sources.readable(new), sources.readable(other)) for other in alike):
            copies.add((new.candidate.run, new.key))
        else:
            chosen.append(new)
