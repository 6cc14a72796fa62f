"""Scores, and the metrics that rank checkpoints by them."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

# None stands for a score that was recorded as NaN or infinite.
Metrics = dict[str, float | None]

# The words for the data that a score was measured on, each with its usual spelling.
SPLITS = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
    "eval": "eval", "evaluation": "eval", "test": "test",
}  # fmt: skip
_LOWER_IS_BETTER = re.compile(
    r"loss(?!less)|error|perplexity|(?<![a-z])(err|ppl|nll|bp[bc]|wer|cer|eer|mae|mape|r?mse|fid|lpips)(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|precision|recall|reward|fitness|bleu|rouge|success|(?<![a-z])"
    r"(acc|f1|auc|auroc|auprc|m?ap|m?iou|dice|psnr|ssim|r2|mrr|ndcg|top[15]|returns?|pearson|spearman)(?![a-z])"
)
_NEGATED = re.compile(r"(?<![a-z])(neg|negative|minus|inv|inverse)(?![a-z])|^-")


@functools.lru_cache(maxsize=16384)
def score_words(name: str) -> tuple[str, ...]:
    """Return a score's name in a form that is equal for `val_loss`, `val/loss` and `Loss/validation`."""
    words = re.split(r"[/_ ]|(?<=[a-z])\.(?=[a-z])", name.casefold())
    splits = [SPLITS[word] for word in words if word in SPLITS]
    return (*splits, *(word for word in words if word not in SPLITS))


@functools.lru_cache(maxsize=4096)
def usual_mode(name: str) -> Literal["min", "max"] | None:
    """Return which way is better, if the name says so. In `dice_loss` or `top1_error`, lower is."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    if _NEGATED.search(spaced):
        return None
    return "min" if _LOWER_IS_BETTER.search(spaced) else "max" if _HIGHER_IS_BETTER.search(spaced) else None


def earlier_row(name: str, number: int) -> str:
    """Return what a score is called that a later row for the same step has replaced."""
    return f"{name}#{number}"


def merge_scores(*sources: Metrics) -> Metrics:
    """Return the scores of all sources. A later one wins, also where it spells a name differently."""
    merged: Metrics = {}
    for source in filter(None, sources):
        if merged:
            later = {score_words(name): score for name, score in source.items()}
            merged = {name: later.get(score_words(name), score) for name, score in merged.items()}
        merged |= source
    return merged


class Metric(Struct, frozen=True):
    """The name of a score, and whether lower or higher is better."""

    name: str
    mode: Literal["min", "max"]

    def __str__(self) -> str:
        return f"{self.name}:{self.mode}"

    @property
    def sign(self) -> int:
        """What to multiply scores by, so that the best sorts first."""
        return 1 if self.mode == "min" else -1

    @property
    def opposite(self) -> "Metric":
        return Metric(self.name, "max" if self.mode == "min" else "min")

    @property
    def contradicts_its_name(self) -> bool:
        return usual_mode(self.name) == self.opposite.mode

    def is_better(self, score: float, other: float) -> bool:
        return self.sign * score < self.sign * other

    @staticmethod
    def parse(text: str) -> "Metric":
        """Parse text such as `eval_loss:min`. Raises ValueError."""
        name, _, mode = (part.strip() for part in text.rpartition(":"))
        if not name or mode.lower() not in ("min", "max"):
            name = name or mode or "eval_loss"
            raise ValueError(f"{text!r} does not say which way is better; write {name}:min or {name}:max")
        return Metric(name, "min" if mode.lower() == "min" else "max")

    def key_in(self, names: Collection[str]) -> str | None:
        """Return this metric's name as `names` spells it, unless that is in doubt."""
        if self.name in names:
            return self.name
        words = score_words(self.name)
        alike = [name for name in names if score_words(name) == words]
        alike = [name for name in alike if name.casefold() == self.name.casefold()] or alike
        # Several spellings with one value are what `merge_scores` leaves of one score.
        are_one = isinstance(names, Mapping) and len({names[name] for name in alike}) == 1
        return alike[0] if len(alike) == 1 or are_one else None

    def score(self, metrics: Metrics) -> float | None:
        return metrics.get(self.key_in(metrics) or self.name)


class LoggedSave(Struct, frozen=True):
    """What the logs say of one checkpoint."""

    scores: Metrics = {}
    # The scores whose rows have gone past its step without one for it, so that it was never measured.
    skipped: frozenset[str] = frozenset()
    # The scores whose rows cannot be matched to it. One that was taken before this showed may be wrong.
    unclear: frozenset[str] = frozenset()
    # By name, why a score that the log may hold for it cannot be taken.
    doubts: Mapping[str, str] = {}
    sources: Mapping[str, str] = {}  # by name, the log that gave the score
    # By name, what else the score may be, where its step has several rows.
    repeats: Mapping[str, tuple[float, ...]] = {}


class LoggedSpan(NamedTuple):
    """The first and the last number under which a log has a score."""

    log: str
    first: int
    last: int


class LogReport(Struct, frozen=True):
    """What a run's TensorBoard logs and trackers say, apart from the scores that they give."""

    first_log: str  # as in "the TensorBoard log PATH"
    refusal: str | None = None  # why no score at all is taken from one kind of log
    names: frozenset[str] = frozenset()  # the scores that they hold and no table does
    other_names: frozenset[str] = frozenset()  # the scores that a table gives
    # By a checkpoint's path and time of writing.
    saves: Mapping[tuple[str, float], LoggedSave] = {}
    spans: Mapping[str, LoggedSpan] = {}  # by name

    def of(self, path: str, written: float) -> LoggedSave:
        return self.saves.get((path, written)) or LoggedSave()

    def doubt(self, logged: LoggedSave, metric: Metric) -> str | None:
        """Say why a score that the logs may hold for a checkpoint cannot be taken."""
        refusal = None if metric.key_in(self.names) else self.refusal
        return refusal or logged.doubts.get(metric.key_in(logged.doubts) or "")
