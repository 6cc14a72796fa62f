"""A judged checkpoint, and the series that it belongs to."""

from dataclasses import dataclass, field

from ckptd.model.files import Footprint, Naming
from ckptd.model.findings import TRANSIENT, Finding, State
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metrics


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A judged checkpoint: all that retention and resume decide on."""

    key: str
    description: CheckpointInfo
    state: State
    naming: Naming = Naming.STEPPED
    step: int | None = None
    epoch: int | None = None
    metrics: Metrics = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    checks: tuple[str, ...] = ()
    size: int = 0
    footprint: Footprint = field(default_factory=Footprint)
    written: float = 0.0
    sequence: int = 0
    position: tuple[int, ...] | None = None  # how far training had come; None where nothing says
    probed: bool = True
    settled: bool = True
    rejected: str | None = None
    restored_at: float | None = None
    superseded_by: str | None = None
    quarantined: bool = False
    guarded: bool = False  # ckptd's own copy, standing in for a save that is gone
    stands_in_line: bool = False  # such a copy of a step-named save
    ever_whole: bool = False
    holds: tuple[str, ...] = ()
    protections: tuple[str, ...] = ()  # reasons from outside the policy never to delete it

    @property
    def path(self) -> str:
        return self.description.path

    @property
    def resumable(self) -> bool:
        return self.description.resumable

    @property
    def step_or_epoch(self) -> int | None:
        return self.epoch if self.step is None else self.step

    @property
    def is_set_aside(self) -> bool:
        return bool(self.rejected or self.quarantined)

    @property
    def usable(self) -> bool:
        return self.state is State.GOOD and not self.is_set_aside

    @property
    def is_transient(self) -> bool:
        """Whether reading it again could go better."""
        return any(finding.code in TRANSIENT for finding in self.findings)

    @property
    def is_temporarily_unreadable(self) -> bool:
        return self.state is State.UNREADABLE and self.is_transient

    @property
    def may_be_usable(self) -> bool:
        return self.state in (State.GOOD, State.UNVERIFIED) and not self.is_set_aside


@dataclass(frozen=True, slots=True)
class Series:
    """The checkpoints of a run that succeed one another, the last written first."""

    name: str
    checkpoints: tuple[Checkpoint, ...]
