"""Scores, and the metrics that rank checkpoints by them."""

from dataclasses import dataclass
from typing import Literal

# None stands for a score that was recorded as NaN or infinite.
Metrics = dict[str, float | None]


@dataclass(frozen=True, slots=True)
class Metric:
    """The name of a score, and whether lower or higher is better."""

    name: str
    mode: Literal["min", "max"]

    def __str__(self) -> str:
        return f"{self.name}:{self.mode}"

    @staticmethod
    def parse(text: str) -> "Metric":
        """Parse text such as `eval_loss:min`. Raises ValueError."""
        name, _, mode = (part.strip() for part in text.rpartition(":"))
        if not name or mode.lower() not in ("min", "max"):
            name = name or mode or "eval_loss"
            raise ValueError(f"{text!r} does not say which way is better; write {name}:min or {name}:max")
        return Metric(name, "min" if mode.lower() == "min" else "max")

    def key_in(self, metrics: Metrics) -> str | None:
        """Return this metric's name as `metrics` spells it. Letter case may differ."""
        if self.name in metrics:
            return self.name
        alike = [name for name in metrics if name.casefold() == self.name.casefold()]
        return alike[0] if len(alike) == 1 else None

    def score(self, metrics: Metrics) -> float | None:
        return metrics.get(self.key_in(metrics) or self.name)
