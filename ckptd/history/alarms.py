"""The signs that training has gone wrong between two checkpoints. docs/divergence.md gives their rates."""

import functools
import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptd.model.health import SAMPLE_ITEMS, Peak, Sample, Update
from ckptd.model.scores import Metric, Metrics

# How many earlier figures a rule needs, and compares with.
HISTORY = 3
JUMP = 3.0
# A restart of the learning rate brings back updates of an earlier size.
SHARE_OF_LARGEST = 0.5
PEAK = 1000.0
ZEROS = 0.15
MOVING_SHARE = 0.1
LOSS = 10.0
_STRETCH = 16
_LOSS_NAME = re.compile(r"(?<![a-z])loss(?![a-z])", re.IGNORECASE)


class Alarm(NamedTuple):
    """What was seen. With `is_late`, it shows only one checkpoint after it began."""

    message: str
    is_late: bool = False


def _tensors_in(sample: Sample) -> list[tuple[float, ...]]:
    return list(struct.iter_unpack(f"<{SAMPLE_ITEMS}f", sample.values))


def _median(values: Iterable[float]) -> float:
    # Importing the statistics module would slow every command's start.
    ordered = sorted(values)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def update_between(before: Sample, after: Sample, steps: int) -> Update:
    pairs = list(zip(_tensors_in(before), _tensors_in(after), strict=True))
    moved = sum(sum(map(float.__ne__, old, new)) for old, new in pairs)
    sizes = tuple(float(f"{math.dist(old, new):.4g}") for old, new in pairs)
    return Update(steps, sizes, moved / (SAMPLE_ITEMS * len(pairs)))


def with_update(earlier: Sequence[Update], update: Update) -> tuple[Update, ...]:
    """Return the largest update so far, followed by the last few."""
    largest = max([*earlier[:1], update], key=lambda update: sum(update.sizes))
    return largest, *[*earlier[1:], update][-HISTORY:]


def jump(names: Sequence[str], update: Update, earlier: Sequence[Update]) -> Alarm | None:
    """Return an alarm if most of the weights that were being trained moved much further than they used to."""
    if len(earlier) < HISTORY:
        return None

    def expected(index: int) -> float:
        # Over more steps, a weight can move further in proportion.
        sizes = [previous.sizes[index] * max(1.0, update.steps / previous.steps) for previous in earlier]
        return max(sizes[1:]) and max(SHARE_OF_LARGEST * sizes[0], *sizes[1:])

    ratios = {
        name: size / usual
        for index, (name, size) in enumerate(zip(names, update.sizes, strict=True))
        if size and (usual := expected(index))
    }
    if not ratios or (typical := _median(ratios.values())) <= JUMP:
        return None
    most = max(ratios, key=ratios.__getitem__)
    times = f"{typical:,.0f}" if 100 < typical < 1e9 else f"{typical:.3g}"
    return Alarm(f"the weights moved {times} times as far as between earlier saves, most of all {most}")


def standstill(names: Sequence[str], update: Update, earlier: Sequence[Update]) -> Alarm | None:
    """Return an alarm if no weight moved at all.

    Updates that only fade below a dtype's precision do not count.
    """
    if update.moved or len(earlier) < HISTORY:
        return None
    last = earlier[-1]
    if last.moved < MOVING_SHARE or 2 * update.steps < last.steps:
        return None
    first = next(name for name, size in zip(names, last.sizes, strict=True) if size)
    return Alarm(
        f"none of {len(names)} sampled weights, such as {first}, changed in {update.steps} steps", True
    )


def zeros(before: Sample, after: Sample) -> Alarm | None:
    """Return an alarm if a tensor has a stretch of zeros where it had values.

    Pruning leaves its zeros scattered.
    """
    for name, old, new in zip(after.names, _tensors_in(before), _tensors_in(after), strict=True):
        was, now = (sample.count(0.0) / SAMPLE_ITEMS for sample in (old, new))
        if now - was < ZEROS:
            continue
        lost = bytes(bool(one) and not other for one, other in zip(old, new, strict=True))
        if bytes([True] * _STRETCH) in lost:
            return Alarm(f"the share of zeros in {name} rose from {was:.0%} to {now:.0%}")
    return None


def peak(peaks: Mapping[str, Peak], earlier: Sequence[Mapping[str, float]]) -> Alarm | None:
    """Return an alarm if the largest weight, or the largest moment of some kind, is out of all proportion."""
    for kind, found in peaks.items():
        known = [maxima[kind] for maxima in earlier if kind in maxima]
        if len(known) > 2 and found.value > PEAK * max(known):
            return Alarm(
                f"{found.tensor} reaches {found.value:.3g}, where earlier saves had at most {max(known):.3g}"
            )
    return None


def is_calm(peaks: Mapping[str, Peak], earlier: Sequence[Mapping[str, float]]) -> bool:
    """Whether there are enough earlier peaks to compare with, and these are in proportion to them."""
    return len(earlier) >= HISTORY and peak(peaks, earlier) is None


def with_peaks(
    earlier: Sequence[dict[str, float]], peaks: Mapping[str, Peak], is_calm: bool
) -> tuple[dict[str, float], ...]:
    """Return the highest peaks so far that raised no alarm, followed by the last few."""
    own, highest = (
        {kind: highest_here.value for kind, highest_here in peaks.items()},
        earlier[0] if earlier else {},
    )
    if is_calm:
        highest = {kind: max(value, highest.get(kind, 0.0)) for kind, value in own.items()}
    return highest, *[*earlier[1:], own][-HISTORY:]


@functools.lru_cache(maxsize=1024)
def _is_a_loss(name: str) -> bool:
    return _LOSS_NAME.search(name) is not None


def losses_in(metrics: Metrics) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None and _is_a_loss(name)}


def explosion(losses: Mapping[str, float], highest: Mapping[str, float]) -> Alarm | None:
    """Return an alarm if a loss is far above any that the series has had.

    A loss near zero may swing by any factor.
    """
    for name, loss in losses.items():
        if name in highest and loss > LOSS * max(highest[name], 1.0):
            return Alarm(f"{name} is {loss:.3g}, and was never above {highest[name]:.3g} before")
    return None


def worse_score(metric: Metric, score: float, earlier: Sequence[float], share: float) -> Alarm | None:
    """Return an alarm if a score is worse, by this share, than each of the last few."""
    sign = metric.sign
    if len(earlier) < 2:
        return None
    worst = max(earlier, key=lambda loss: sign * loss)
    if sign * (score - worst) <= share * abs(worst):
        return None
    return Alarm(f"{metric.name} is {score:.4g}, and was no worse than {worst:.4g} in the saves before")
