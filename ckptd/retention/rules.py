"""The keep rules that a user chooses. Rules only keep, so adding one can never lose a checkpoint."""

from collections.abc import Callable, Iterable, Iterator

from ckptd.config.settings import Keep
from ckptd.history.selection import by_mtime_if_it_disagrees, by_score, is_on_current_branch, ranking_metrics
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import Naming
from ckptd.model.findings import FindingCode
from ckptd.units import format_duration

Reasons = Iterator[tuple[Checkpoint, str]]


def is_verified_and_settled(checkpoint: Checkpoint) -> bool:
    """Only a save that is verified and has stopped changing can justify deleting another."""
    return checkpoint.usable and checkpoint.settled


def may_be_agreed_on(checkpoint: Checkpoint) -> bool:
    """Whether all that is wrong is that it has fewer files, which may be the series' new way."""
    only_fewer = {finding.code for finding in checkpoint.findings if finding.state} == {
        FindingCode.FEWER_FILES
    }
    return only_fewer and not checkpoint.is_set_aside


def _contenders(series: Series) -> list[Checkpoint]:
    """The saves that are good or may yet turn out so. Fixed names stay anyway, and take no slot."""
    return [
        c
        for c in series.checkpoints
        if c.naming is not Naming.FIXED and (c.may_be_usable or may_be_agreed_on(c))
    ]


def fill(ranked: Iterable[Checkpoint], slots: int, label: str, suffix: str = "") -> Reasons:
    """Keep down the ranking until firm saves fill the slots: once among all, once among the resumable."""
    firm = good = firm_resumable = good_resumable = 0
    for checkpoint in ranked:
        is_in_any, is_in_resumable = firm < slots, checkpoint.resumable and firm_resumable < slots
        if firm_resumable >= slots:
            return
        if checkpoint.usable:
            good += 1
            good_resumable += checkpoint.resumable
        if checkpoint.usable and good <= slots:
            yield checkpoint, f"{label} {good} of {slots}{suffix}"
        elif checkpoint.usable and checkpoint.resumable and good_resumable <= slots:
            yield checkpoint, f"{label} resumable {good_resumable} of {slots}{suffix}"
        elif (is_in_any or is_in_resumable) and checkpoint.usable:
            yield checkpoint, f"{label}{suffix} until its successor is verified and settled"
        elif is_in_any or is_in_resumable:
            yield checkpoint, f"may be among the {label}{suffix}"
        firm += is_verified_and_settled(checkpoint)
        firm_resumable += is_verified_and_settled(checkpoint) and checkpoint.resumable


def keep_latest(series: Series, keep: Keep) -> Reasons:
    slots = keep.latest or 1
    line = [each for each in series.checkpoints if is_on_current_branch(each) and each.may_be_usable]
    kept = list(fill(line, slots, "latest"))
    yield from kept
    by_mtime = [each for each in by_mtime_if_it_disagrees(series) or () if each.may_be_usable]
    already = {checkpoint.key for checkpoint, _ in kept}
    if len(rolled_back := _if_all_are_good(line)) < len(line):
        waiting = (each for each, _ in fill(rolled_back, slots, "latest") if each.key not in already)
        yield from ((checkpoint, "among the latest if a rollback is verified") for checkpoint in waiting)
    yield from (pair for pair in fill(by_mtime, slots, "latest", " by mtime") if pair[0].key not in already)


def _if_all_are_good(line: list[Checkpoint]) -> list[Checkpoint]:
    """Without the saves that an unverified one would supersede."""
    left, lowest = [], None
    for checkpoint in line:
        position = checkpoint.position
        if lowest is None or position is None or position < lowest:
            left.append(checkpoint)
            if not checkpoint.usable and position is not None:
                lowest = position
    return left


def keep_best(series: Series, keep: Keep) -> Reasons:
    metrics = ranking_metrics(series, keep.metric)
    for metric in metrics:
        suffix = f" by {metric.name}" if len(metrics) > 1 else ""
        yield from fill(by_score(_contenders(series), metric), keep.best_count, "best", suffix)


def keep_every_steps(series: Series, keep: Keep) -> Reasons:
    for checkpoint in _contenders(series) if keep.every_steps else ():
        count = checkpoint.step_or_epoch
        if keep.every_steps and count is not None and count % keep.every_steps == 0:
            yield checkpoint, f"every {keep.every_steps} steps"


def keep_one_per_period(series: Series, keep: Keep) -> Reasons:
    """The first of each period, since that choice never changes. Periods are counted in UTC."""
    if not keep.every:
        return
    periods: dict[float, list[Checkpoint]] = {}
    oldest_first = _contenders(series)[::-1]
    for checkpoint in sorted(oldest_first, key=lambda each: each.written):
        periods.setdefault(checkpoint.written // keep.every, []).append(checkpoint)
    reason = f"one every {format_duration(keep.every)}"
    for saves in periods.values():
        yield from ((checkpoint, reason) for checkpoint, _ in fill(saves, 1, "first"))


def keep_within(series: Series, keep: Keep) -> Reasons:
    """Measured back from the newest save and not from now, so that a pause costs nothing."""
    firm = [
        each for each in series.checkpoints if is_verified_and_settled(each) and is_on_current_branch(each)
    ]
    newest = next((each for each in firm if each.resumable), firm[0] if firm else None)
    for checkpoint in _contenders(series) if keep.within else ():
        if keep.within and (newest is None or checkpoint.written >= newest.written - keep.within):
            yield checkpoint, f"within {format_duration(keep.within)} of the newest"


def keep_unscored(series: Series, keep: Keep) -> Reasons:
    metrics = ranking_metrics(series, keep.metric)
    for checkpoint in _contenders(series) if keep.unscored else ():
        if not checkpoint.metrics or any(metric.key_in(checkpoint.metrics) is None for metric in metrics):
            yield checkpoint, "waiting for its score"


RULES: tuple[Callable[[Series, Keep], Reasons], ...] = (
    keep_latest,
    keep_best,
    keep_every_steps,
    keep_one_per_period,
    keep_within,
    keep_unscored,
)
