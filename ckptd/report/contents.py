"""What a report says. `--json` prints it as it is. Times are Unix seconds, and sizes are bytes."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptd.model.problems import Problem

RunState = Literal["live", "finished", "stopped", "retired", "idle"]
Mark = Literal["kept", "surplus", "best", "resume", "suspect", "damaged", "trash", "mirrored"]


class OwnerUse(Struct, frozen=True):
    """The room that one account takes. The four parts add up to `bytes`."""

    name: str
    runs: int
    bytes: int
    kept_bytes: int
    surplus_bytes: int
    ckptd_bytes: int
    other_bytes: int

    @property
    def is_worth_a_row(self) -> bool:
        """Whether it has more than the few folders that lead to other people's files."""
        return bool(self.runs) or self.bytes >= 1 << 20


class VolumeUse(Struct, frozen=True):
    """One filesystem. `elsewhere_bytes` is what is in use outside the report's paths, or cannot be read."""

    path: Path
    total: int
    free: int
    elsewhere_bytes: int
    full_in_s: float | None
    owners: tuple[OwnerUse, ...]


class SavePoint(Struct, frozen=True):
    """One save in a run's plot."""

    name: str
    series: str
    step: int | None  # or the epoch, if its run counts only those
    score: float | None
    bytes: int
    marks: tuple[Mark, ...]
    why: str


class RunRow(Struct, frozen=True):
    """One run, with the evidence for its state and its saves from the first written to the last."""

    path: Path
    owner: str
    state: RunState
    evidence: str
    problems: int
    bytes: int
    last_save: float | None
    metric: str | None
    best: str | None
    best_score: float | None
    counts: Literal["step", "epoch"]
    saves: tuple[SavePoint, ...]


class OwnerSaving(Struct, frozen=True):
    """What one account would free, and the command that shows the plan for it."""

    name: str
    runs: int
    bytes: int
    command: str


class Saving(Struct, frozen=True):
    """What one rule, or `retire`, would free."""

    name: str
    meaning: str
    bytes: int
    owners: tuple[OwnerSaving, ...]


class Deleted(Struct, frozen=True):
    """A save that ckptd has deleted."""

    time: float
    run: Path
    name: str
    bytes: int
    metric: str | None
    score: float | None
    reason: str
    in_trash: bool


class Contents(Struct, frozen=True):
    """The whole report. `notes` say what its figures leave out or assume."""

    made: float
    host: str
    paths: tuple[Path, ...]
    volumes: tuple[VolumeUse, ...]
    owners: tuple[OwnerUse, ...]
    savings: tuple[Saving, ...]
    runs: tuple[RunRow, ...]
    problems: tuple[Problem, ...]
    deletions: tuple[Deleted, ...]
    notes: tuple[str, ...]
