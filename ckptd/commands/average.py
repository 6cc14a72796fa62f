"""Chooses the checkpoints whose weights `ckptd export --average` takes the mean of."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ckptd.commands.diff import have_same_weights
from ckptd.commands.resume import choose
from ckptd.errors import Damaged, UsageError
from ckptd.events import log
from ckptd.history.selection import has_trained_longer
from ckptd.history.wording import describe_suspicion
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.structs import replace
from ckptd.resume.hold_and_verify import Chooser
from ckptd.resume.launches import SeriesRef
from ckptd.resume.query import Query
from ckptd.resume.select_series import SeriesView, select_groups, views_of
from ckptd.resume.skipped import describe_unusable
from ckptd.resume.target import Target
from ckptd.units import format_count


def choose_for_average(target: Target, query: Query, count: int, holds: ExitStack) -> list[Checkpoint]:
    """Return the first `count` good checkpoints in the query's order, verified and held, the newest first."""
    if count < 1:
        raise UsageError("--average takes a count of 1 or more")
    chosen = [choose(target, query).held_until(holds)]
    first = SeriesRef(chosen[0].candidate.run, chosen[0].candidate.name.series)
    copies: set[Path] = set()

    def is_another(other: Checkpoint) -> bool:
        if other.full_path in copies:
            return False
        if query.wants_latest:  # what a rollback has left is another branch
            return not other.superseded_by and has_trained_longer(chosen[-1], other)
        return all(has_trained_longer(one, other) or has_trained_longer(other, one) for one in chosen)

    def the_rest(views: Sequence[SeriesView]) -> list[Checkpoint]:
        is_its_group = any(SeriesRef(view.snapshot.path, view.series.name) == first for view in views)
        return list(filter(is_another, query.order(views))) if is_its_group else []

    chooser = Chooser(target, replace(query, order=the_rest))
    while True:
        if suspicion := describe_suspicion(chosen[-1]):
            raise Damaged(
                f"{chosen[-1].full_path} is {suspicion}. One diverged save spoils a mean; "
                "`ckptd reject` or `ckptd accept` it first"
            )
        if len(chosen) == count:
            return sorted(chosen, key=lambda save: (save.step_or_epoch or 0, save.written), reverse=True)
        if query.mirror:
            # Imported here, so that a run without a mirror does not pay for it.
            from ckptd.mirror.restore.choice import fetch_first

            fetch_first(target, replace(query, order=the_rest))
        group = next(group for group in select_groups(target, query.series, query.reader) if first in group)
        if not (choice := chooser.hold_and_verify(group)):
            kind = "good save" if query.wants_latest else "scored good save"
            raise UsageError(
                f"{target.path} has {format_count(len(chosen), kind)}, and --average asks for {count}"
            )
        for save in the_rest(views_of(target, group)):
            if save.full_path == choice.checkpoint.full_path:
                break
            log.warning(f"skipped {describe_unusable(save)}")
        new = choice.held_until(holds)
        # Without a step in it, only its values show that `last.pt` is a copy of a numbered save.
        if any(
            (new.has_fixed_name or other.has_fixed_name) and have_same_weights(new, other) for other in chosen
        ):
            copies.add(new.full_path)
        else:
            chosen.append(new)
