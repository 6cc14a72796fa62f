"""The facts that pass between ckptd's layers, in the order in which a checkpoint gathers them.

Candidate (listed) -> Reading (read) -> Manifest (remembered) -> Checkpoint (judged) -> Series.
Reading, Manifest and Note are stored as JSON, so a new field needs a default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

# None stands for a score that was recorded as NaN or infinite.
Metrics = dict[str, float | None]


class State(StrEnum):
    WRITING = "writing"
    UNVERIFIED = "unverified"
    GOOD = "good"
    INCOMPLETE = "incomplete"
    CORRUPT = "corrupt"
    NONFINITE = "nonfinite"
    UNREADABLE = "unreadable"


DAMAGED = frozenset({State.INCOMPLETE, State.CORRUPT, State.NONFINITE})


@dataclass(frozen=True, slots=True)
class Finding:
    """Something seen in one file of a checkpoint. Without a `state` it is a remark and no verdict."""

    code: str
    file: str
    message: str
    state: State | None = None

    def __str__(self) -> str:
        return f"{self.file}: {self.message}" if self.file else self.message

    @property
    def label(self) -> str:
        return f"{self.code}:{self.file}"

    @property
    def is_transient(self) -> bool:
        """Whether reading the same bytes again could go better."""
        return self.code in ("io-error", "permission", "changed", "worker-died")


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that needs a person."""

    code: str
    path: str
    message: str
    fix: str


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    mode: Literal["min", "max"]

    def __str__(self) -> str:
        return f"{self.name}:{self.mode}"

    @staticmethod
    def parse(text: str) -> "Metric":
        name, _, mode = (part.strip() for part in text.rpartition(":"))
        if not name or mode.lower() not in ("min", "max"):
            name = name or mode or "eval_loss"
            raise ValueError(f"{text!r} does not say which way is better; write {name}:min or {name}:max")
        return Metric(name, "min" if mode.lower() == "min" else "max")

    def key_in(self, metrics: Metrics) -> str | None:
        if self.name in metrics:
            return self.name
        alike = [name for name in metrics if name.casefold() == self.name.casefold()]
        return alike[0] if len(alike) == 1 else None

    def score(self, metrics: Metrics) -> float | None:
        return metrics.get(self.key_in(metrics) or self.name)


class Member(NamedTuple):
    """One file of a checkpoint, named from the run. A checkpoint's members are its fingerprint."""

    name: str
    size: int
    mtime_ns: int
    inode: int


class SharedInode(NamedTuple):
    inode: int
    links: int
    bytes: int


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a checkpoint occupies. A shared inode comes free only with its last link."""

    bytes: int = 0
    inodes: int = 0
    shared: tuple[SharedInode, ...] = ()


class Naming(StrEnum):
    STEPPED = "stepped"  # checkpoint-200, model_epoch_3.pt
    NUMBERED = "numbered"  # model_200.pt, 200/: the number may be a seed or a fold
    FIXED = "fixed"  # last.ckpt, best_model.pt


@dataclass(frozen=True, slots=True)
class SaveName:
    """What a name alone says. `number` is one with no word to say what it counts."""

    series: str
    naming: Naming
    step: int | None = None
    epoch: int | None = None
    number: int | None = None
    metrics: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True, slots=True)
class DeclaredLayout:
    """A layout that a user describes in the config."""

    name: str
    pattern: str
    files: tuple[str, ...] = ()
    marker: str | None = None
    weights: str | None = None
    scores: str | None = None


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """The settings that decide how a run is read. Its owner stores them for the one-shot commands."""

    metrics: tuple[Metric, ...] = ()
    scores: str | None = None
    settle: float | None = None
    layouts: tuple[DeclaredLayout, ...] = ()


@dataclass(frozen=True, slots=True)
class Candidate:
    """Entries of a run that, by their names, are one save. `key` stays the same while it is written."""

    run: Path
    key: str
    name: SaveName
    entries: tuple[str, ...]
    is_folder: bool
    members: tuple[Member, ...]
    changed: float  # the newest ctime, which no copying tool can set back
    footprint: Footprint = Footprint()
    listing_error: Finding | None = None
    declared: DeclaredLayout | None = None

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)


@dataclass(frozen=True, slots=True)
class CheckpointInfo:
    """What a layout makes of a candidate's contents. Paths are relative to the run."""

    layout: str
    path: str  # what a trainer is given to resume
    step: int | None = None
    epoch: int | None = None
    tokens: int | None = None
    phase: str | None = None
    metrics: Metrics = field(default_factory=dict)
    own_metric: Metric | None = None  # what the trainer itself ranks by
    own_best: tuple[str, ...] = ()  # entries that the trainer remembers as its best
    own_limit: int | None = None  # how many saves the trainer's own rotation keeps
    log_step: int | None = None  # this save's row in the trainer's log, where that is not `step`
    resumable: bool = False
    has_weights: bool = False
    name_counts_saves: bool = False  # the number in the name restarts at each launch
    knows_its_files: bool = False  # the layout can tell by itself when a save is complete
    usual_files: tuple[str, ...] = ()  # otherwise: what to expect of a series' first save
    marker: str | None = None  # the file written last
    looks_mixed: bool = False  # by their times, the weights are from a later save than the marker
    weight_files: tuple[str, ...] = ()
    moment_files: tuple[str, ...] = ()
    safetensors: str | None = None  # the weights, if they need no conversion
    export_bytes: int | None = None  # None if the weights cannot be exported
    is_opaque: bool = False  # the weights are in a format that ckptd can digest but not parse
    tested: bool = True  # False where ckptd knows the layout only from its documentation


@dataclass(frozen=True, slots=True)
class Nonfinite:
    """A tensor with NaN or Inf. Unless `certain`, it counts only if it was finite in the last good save."""

    tensor: str
    file: str
    nan: int
    inf: int
    certain: bool


@dataclass(frozen=True, slots=True)
class VerifyResult:
    """The outcome of reading a candidate: its structure alone, or every byte if `verified_at` is set."""

    description: CheckpointInfo
    findings: tuple[Finding, ...] = ()
    checks: tuple[str, ...] = ()
    nonfinite: tuple[Nonfinite, ...] = ()
    digests: dict[str, str] = field(default_factory=dict)
    verified_at: float | None = None

    @property
    def has_sound_bytes(self) -> bool:
        """Every byte that is there was read and is sound, though a file may be missing."""
        is_faulty = any(finding.state and finding.code != "missing" for finding in self.findings)
        return self.verified_at is not None and not is_faulty


def unreadable(description: CheckpointInfo, code: str, message: str) -> VerifyResult:
    return VerifyResult(description, (Finding(code, description.path, message, State.UNREADABLE),))


class VerifyRequest(NamedTuple):
    """What to read, and what is known of it."""

    candidate: Candidate
    every_byte: bool = True
    # Digests from an earlier reading that these members must still have.
    expected: Mapping[str, str] = {}
    # Read on even though a file is missing, because someone has accepted the save as it is.
    despite_missing: bool = False
    # The user named this very file, so whatever tensors it holds are its weights.
    loose: bool = False
    # Leave the optimizer's bytes unread. Such a reading serves an export, and is no verdict to store.
    only_weights: bool = False


@dataclass(frozen=True, slots=True)
class WriteOrder:
    """When a save was written, as ckptd saw it. Saves that were found together share a sequence."""

    sequence: int
    restored_at: float | None = None


@dataclass(frozen=True, slots=True)
class Baseline:
    """A save as it was when last found whole: what later changes are measured against."""

    members: tuple[Member, ...]
    digests: dict[str, str]
    identity: str  # one digest over weights and optimizer, whatever the files are called
    place: WriteOrder


@dataclass(frozen=True, slots=True)
class Manifest:
    """The evidence about one checkpoint. `reading` holds for `members` and for no other fingerprint."""

    key: str
    series: str
    members: tuple[Member, ...]
    quiet_since: float
    place: WriteOrder
    reading: VerifyResult | None = None
    baseline: Baseline | None = None
    # Two verdicts that rest on neighbouring saves, kept so that pruning those changes neither.
    files_agreed: bool = False
    went_nonfinite: tuple[str, ...] = ()
    was_nonfinite: bool = False  # under an earlier fingerprint
    missing_since: float | None = None


@dataclass(frozen=True, slots=True)
class Annotation:
    """What a person said about one save. It lapses when another save takes that name."""

    key: str
    identity: str | None = None
    written_ns: int = 0
    rejected: str | None = None  # the reason
    accepted: tuple[str, ...] = ()  # the findings overruled, so that a later one still counts
    scores: Metrics = field(default_factory=dict)
    excused: tuple[str, ...] = ()  # tensors, in the note of a whole series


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
    footprint: Footprint = Footprint()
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
        return any(finding.is_transient for finding in self.findings)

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
