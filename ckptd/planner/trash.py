"""Which deletions can be taken back, and when a save leaves the trash."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ckptd.config.settings import Policy
from ckptd.history.ranking import guessed_metric, ranking_metrics
from ckptd.history.succession import Proof
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import hashed_id
from ckptd.model.findings import State
from ckptd.model.reasons import Reason
from ckptd.model.scores import Metric
from ckptd.model.snapshot import RunSnapshot, Trashed
from ckptd.model.structs import replace
from ckptd.planner.copies import Discard
from ckptd.retention.keep_set import kept_successors
from ckptd.retention.lone_copies import ranking_of
from ckptd.retention.space import Surplus
from ckptd.retention.watched_run import WatchedRun

_RULES = {"keep", "scores", "layouts", "ignore", "prune", "prune_untested"}


def rules_of(policy: Policy) -> str:
    """Return a hash of the settings that decide which saves are surplus."""
    return hashed_id(repr([getattr(policy, name) for name in sorted(_RULES)]))


def is_pruned_before(run: WatchedRun, series: str) -> bool:
    """Whether the series has been pruned under the present rules."""
    first = run.snapshot.pruning.first.get(series)
    return first is not None and first.rules == rules_of(run.policy)


def mark_for_trash(
    run: WatchedRun, series: Series, surplus: Sequence[Surplus], reasons: Mapping[str, list[Reason]]
) -> Sequence[Surplus]:
    """Return the series' surplus, with `to_trash` set where a deletion may be a mistake."""
    if not run.policy.trash or all(spare.waits_for_need for spare in surplus):
        return surplus
    first = run.snapshot.pruning.first[series.name] if is_pruned_before(run, series.name) else None
    whole = run.snapshot.as_whole.series_named(series.name) or series
    successors = kept_successors(whole, reasons) if first else {}

    def may_be_a_mistake(save: Checkpoint) -> bool:
        if save.origin:
            is_ranked_anew = save.origin.ranking not in ("", ranking_of(run.policy))
            return is_ranked_anew and save.may_be_usable and save in series.checkpoints
        by_name = save.key in successors and successors[save.key].proof is Proof.NAME
        return first is None or save.time_and_step <= first.up_to or by_name

    return [
        replace(spare, to_trash=True)
        if not spare.waits_for_need and may_be_a_mistake(spare.checkpoint)
        else spare
        for spare in surplus
    ]


def plan_trash(run: WatchedRun, now: float) -> tuple[list[Discard], list[Discard]]:
    """Return what leaves the trash now, and what leaves it next if room is short."""
    snapshot, lasts = run.snapshot, run.policy.trash
    if not snapshot.trash or run.policy.prune == "never":
        return [], []

    def discard(item: Trashed, pushed: tuple[int, int] | None = None) -> Discard:
        return Discard(snapshot.path, item.folder, item.bytes, trashed=item, pushed=pushed)

    best = best_in_trash(snapshot)
    waiting = sorted(snapshot.trash, key=lambda trashed: trashed is best)
    leaving, credit = [], snapshot.pruning.credit
    for save in _new_saves(snapshot):
        owed = save.size - min(credit, save.size - 1)
        for item in [trashed for trashed in waiting if trashed.sequence < save.sequence]:
            if owed > 0:
                owed -= item.bytes
                credit = max(0, -owed)
                waiting.remove(item)
                leaving.append(discard(item, (save.sequence, credit)))
    # A plan's clock is that of the last full scan, which may be before a deletion.
    is_due = {trashed.folder: not lasts or now >= trashed.deleted_at + lasts for trashed in waiting}
    leaving += [discard(trashed) for trashed in waiting if is_due[trashed.folder]]
    return leaving, [discard(trashed) for trashed in waiting if not is_due[trashed.folder]]


def best_in_trash(snapshot: RunSnapshot, metric: Metric | None = None) -> Trashed | None:
    """Return the save in the trash that is better than any in its series. The metric may be a guess."""
    every = snapshot.as_whole.series
    found = [pair for series in every for pair in _better_than_kept(snapshot, series, metric)]
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _better_than_kept(
    snapshot: RunSnapshot, series: Series, metric: Metric | None
) -> Iterator[tuple[float, Trashed]]:
    """Yield the series' saves in the trash that beat all it still has, each with its signed score."""
    trashed = [trashed for trashed in snapshot.trash if trashed.series == series.name]
    metric = (
        metric
        or next(iter(ranking_metrics(series, snapshot.options.metrics)), None)
        or guessed_metric(name for item in trashed for name in item.scores)
    )
    if not metric:
        return
    kept = [metric.score(save.metrics) for save in series.checkpoints if save.may_be_usable]
    to_beat = min((metric.sign * score for score in kept if score is not None), default=math.inf)
    for item in trashed:
        score = metric.score(item.scores)
        if score is not None and metric.sign * score < to_beat:
            yield metric.sign * score, item


def _new_saves(snapshot: RunSnapshot) -> Iterator[Checkpoint]:
    """Yield the finished saves that have made the run grow, and have not pushed any trash out yet."""
    for save in sorted(snapshot.checkpoints.values(), key=lambda checkpoint: checkpoint.sequence):
        is_added = save.location is Location.RUN and not save.has_fixed_name and save.restored_at is None
        is_finished = save.settled and save.probed and save.state is not State.WRITING
        if is_added and is_finished and save.sequence > snapshot.pruning.pushed_up_to:
            yield save
