"""The keep rules that a user chooses. Rules only keep, so adding one can never lose a checkpoint."""

from collections.abc import Callable, Iterable, Iterator

from ckptd.config.settings import Keep
from ckptd.history.ranking import by_score, guessed_metric, has_score, other_rankings, ranking_metrics
from ckptd.history.selection import by_mtime_if_it_disagrees, is_on_current_branch
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.reasons import Reason, Why
from ckptd.units import format_duration

Reasons = Iterator[tuple[Checkpoint, Reason]]


def add_reasons(reasons: dict[str, list[Reason]], found: Iterable[tuple[Checkpoint, Reason]]) -> None:
    """Give each save its reason, unless it has one already."""
    for save, reason in list(found):
        reasons[save.key] = reasons[save.key] or [reason]


def _contenders(series: Series) -> list[Checkpoint]:
    """Return those that are good or may yet turn out so. Fixed names stay anyway, and take no slot."""
    stepped = (save for save in series.checkpoints if not save.has_fixed_name)
    return [save for save in stepped if save.may_be_usable or save.only_holds_less]


def fill_slots(ranked: Iterable[Checkpoint], slots: int, rule: Why, suffix: str = "") -> Reasons:
    """Keep down the ranking until verified, settled checkpoints fill the slots.

    The slots are filled twice, among all checkpoints and among the resumable ones.
    """
    label = rule.value
    final = good = final_resumable = good_resumable = 0
    for checkpoint in ranked:
        if final_resumable >= slots:
            return
        has_a_chance = final < slots or checkpoint.resumable
        if checkpoint.usable:
            good += 1
            good_resumable += checkpoint.resumable
        if checkpoint.usable and good <= slots:
            yield checkpoint, rule.reason(f"{label} {good} of {slots}{suffix}")
        elif checkpoint.usable and checkpoint.resumable and good_resumable <= slots:
            yield checkpoint, rule.reason(f"{label} resumable {good_resumable} of {slots}{suffix}")
        elif has_a_chance and checkpoint.usable:
            yield checkpoint, rule.reason(f"{label}{suffix} until the next save is verified and finished")
        elif has_a_chance:
            yield checkpoint, rule.reason(f"may be among the {label}{suffix}")
        if checkpoint.is_verified_and_settled:
            final += 1
            final_resumable += checkpoint.resumable


def keep_latest(series: Series, keep: Keep) -> Reasons:
    """Keep the latest, and also those that would be the latest if the order turned out otherwise."""
    slots = keep.latest_count
    branch = [save for save in series.checkpoints if is_on_current_branch(save) and save.may_be_usable]
    kept = dict(fill_slots(branch, slots, Why.LATEST))
    for checkpoint, _ in fill_slots(_if_all_are_good(branch), slots, Why.LATEST):
        kept.setdefault(checkpoint, Why.LATEST.reason("among the latest if a rollback is verified"))
    by_mtime = [save for save in by_mtime_if_it_disagrees(series) if save.may_be_usable]
    for checkpoint, reason in fill_slots(by_mtime, slots, Why.LATEST, " by mtime"):
        kept.setdefault(checkpoint, reason)
    yield from kept.items()


def _if_all_are_good(branch: list[Checkpoint]) -> Iterator[Checkpoint]:
    """Yield the branch without the checkpoints that an unverified one would supersede."""
    lowest = None
    for checkpoint in branch:
        position = checkpoint.position
        if lowest is None or not position or position < lowest:
            yield checkpoint
            if not checkpoint.usable and position:
                lowest = position


def keep_best(series: Series, keep: Keep) -> Reasons:
    metrics = ranking_metrics(series, keep.metric)
    for metric in metrics:
        suffix = f" by {metric.name}" if len(metrics) > 1 else ""
        yield from fill_slots(by_score(_contenders(series), metric), keep.best_count, Why.BEST, suffix)


def keep_possible_best(series: Series, keep: Keep) -> Reasons:
    """Keep those that are among the best if the scores are to be read in another way. They take no slot."""
    metrics = ranking_metrics(series, keep.metric) if keep.best_count else ()
    contenders = _contenders(series)
    is_unranked = keep.best_count and not any(has_score(series, metric) for metric in metrics)
    if is_unranked and (guess := guessed_metric(name for save in contenders for name in save.metrics)):
        for save, _ in fill_slots(by_score(contenders, guess), keep.best_count, Why.BEST):
            yield save, Why.BEST.reason(f"may be the best: it is by {guess.name}")
    for metric in metrics:
        if not (rankings := list(other_rankings(contenders, metric, metrics))):
            continue
        best = dict(fill_slots(by_score(contenders, metric), keep.best_count, Why.BEST))
        for ranked, why in rankings:
            others = (
                other for other, _ in fill_slots(ranked, keep.best_count, Why.BEST) if other not in best
            )
            yield from ((other, Why.BEST.reason(f"may be the best: {why}")) for other in others)


def keep_every_steps(series: Series, keep: Keep) -> Reasons:
    if not keep.every_steps:
        return
    for checkpoint in _contenders(series):
        count = checkpoint.step_or_epoch
        if count is not None and count % keep.every_steps == 0:
            yield checkpoint, Why.EVERY_STEPS.reason(f"every {keep.every_steps} steps")


def keep_one_per_period(series: Series, keep: Keep) -> Reasons:
    """Keep the first of each period, since that choice never changes. Periods are counted in UTC."""
    if not keep.every:
        return
    periods: dict[float, list[Checkpoint]] = {}
    oldest_first = _contenders(series)[::-1]
    for checkpoint in sorted(oldest_first, key=lambda save: save.written):
        periods.setdefault(checkpoint.written // keep.every, []).append(checkpoint)
    reason = Why.EVERY.reason(f"one every {format_duration(keep.every)}")
    for period in periods.values():
        yield from ((checkpoint, reason) for checkpoint, _ in fill_slots(period, 1, Why.EVERY))


def keep_within(series: Series, keep: Keep) -> Reasons:
    """Keep a span of time back from the newest checkpoint and not from now, so a pause costs nothing."""
    if not keep.within:
        return
    final = [
        save for save in series.checkpoints if save.is_verified_and_settled and is_on_current_branch(save)
    ]
    newest = next((save for save in final if save.resumable), final[0] if final else None)
    for checkpoint in _contenders(series):
        if newest is None or checkpoint.written >= newest.written - keep.within:
            yield checkpoint, Why.WITHIN.reason(f"within {format_duration(keep.within)} of the newest")


def keep_spread(series: Series, keep: Keep) -> Reasons:
    if keep.spread:
        yield from spread_over([save for save in _contenders(series) if is_on_current_branch(save)])


def spread_over(branch: list[Checkpoint]) -> Reasons:
    """Keep the last two whose ordinal is a multiple of 1, of 2, of 4 and so on. The first stays for ever."""
    counted = {save: save.manifest.health.ordinal for save in branch if save.manifest.health}
    yield from (
        (save, Why.SPREAD.reason("not verified yet, so `spread` may keep it"))
        for save in branch
        if save not in counted
    )
    for power in range(max(counted.values(), default=0).bit_length() + 1):
        multiples = (save for save, ordinal in counted.items() if ordinal % (1 << power) == 0)
        yield from ((save, Why.SPREAD.reason()) for save, _ in fill_slots(multiples, 2, Why.SPREAD))


def keep_unscored(series: Series, keep: Keep) -> Reasons:
    if not keep.unscored:
        return
    metrics = keep.metric or ranking_metrics(series, ())
    for checkpoint in _contenders(series):
        if not checkpoint.metrics or any(metric.key_in(checkpoint.metrics) is None for metric in metrics):
            yield checkpoint, Why.UNSCORED.reason()


RULES: tuple[Callable[[Series, Keep], Reasons], ...] = (
    keep_latest,
    keep_best,
    keep_possible_best,
    keep_every_steps,
    keep_one_per_period,
    keep_within,
    keep_spread,
    keep_unscored,
)
