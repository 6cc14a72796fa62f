"""What the Python calls return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ckptd.history.wording import describe_findings, describe_suspicion
from ckptd.model import checkpoint as model
from ckptd.model.files import path_in
from ckptd.model.snapshot import RunSnapshot
from ckptd.store.holds import Hold


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint. It works as a path, and `weights` is its safetensors file or index, if it has one."""

    path: Path
    run: Path
    series: str
    step: int | None
    epoch: int | None
    state: str
    resumable: bool
    rejected: bool
    metrics: Mapping[str, float | None]
    bytes: int
    written: float
    weights: Path | None
    problem: str | None
    suspect: str | None = field(default=None, kw_only=True)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class HeldCheckpoint(Checkpoint):
    """A checkpoint that ckptd leaves alone for the length of a lease or, inside `with`, of the block."""

    _hold: Hold | None = field(default=None, repr=False, compare=False)

    def release(self) -> None:
        if self._hold:
            self._hold.release()

    def __enter__(self) -> Self:
        if self._hold:
            self._hold.keep_alive()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def fields_of(snapshot: RunSnapshot, checkpoint: model.Checkpoint) -> dict[str, Any]:
    weights = snapshot.weights_of(checkpoint)
    return {
        "path": checkpoint.full_path,
        "run": snapshot.path,
        "series": checkpoint.candidate.name.series,
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "state": str(checkpoint.state),
        "resumable": checkpoint.resumable,
        "rejected": bool(checkpoint.rejected),
        "metrics": dict(checkpoint.metrics),
        "bytes": checkpoint.size,
        "written": checkpoint.written,
        "weights": path_in(snapshot.path, weights) if weights else None,
        "problem": describe_findings(checkpoint) or None,
        "suspect": describe_suspicion(checkpoint),
    }


@dataclass(frozen=True)
class TensorInfo:
    """One tensor of a checkpoint. The last five are None unless its values were read."""

    name: str
    shape: tuple[int, ...] | None  # None for a sparse or quantized one
    dtype: str | None
    bytes: int
    role: str  # weights, ema, optimizer or other
    key: str  # of its set, as `export --key` takes it
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nonfinite: int | None = None


@dataclass(frozen=True)
class Inspection:
    """What a checkpoint holds."""

    path: Path
    layout: str
    state: str
    step: int | None
    epoch: int | None
    resumable: bool
    metrics: Mapping[str, float | None]
    bytes: int
    problem: str | None
    tensors: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class TensorChange:
    """How one weight differs between two checkpoints, A and B. `shape` and `dtype` are B's, if it has it."""

    name: str
    change: str  # same, changed, reshaped, added or removed
    shape: tuple[int, ...]
    dtype: str
    shape_before: tuple[int, ...] | None
    dtype_before: str | None
    differing: int | None = None  # the number of items
    max_abs: float | None = None  # the largest difference
    relative: float | None = None  # the norm of B - A, divided by that of A


@dataclass(frozen=True)
class RunSummary:
    """One run of a sweep. `bytes` counts its checkpoints and ckptd's own exports and copies."""

    path: Path
    metric: str | None
    best_score: float | None
    best: Path | None
    step: int | None
    epoch: int | None
    written: float | None
    health: str
    checkpoints: int
    bytes: int
    prunable_bytes: int
    unverified: int = 0  # checkpoints
    may_be_prunable_bytes: int = 0  # besides, if those prove good
    trash_bytes: int = 0
