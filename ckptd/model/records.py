"""What reading a checkpoint yields, and what the state folder remembers of it.

These are stored as JSON, so no field may be renamed and a new one needs a default.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from ckptd.model.files import Candidate, DeclaredLayout, Member
from ckptd.model.findings import ABSENT, Finding, FindingCode, State
from ckptd.model.health import Health, Training, WeightStatistics
from ckptd.model.launch import StoredLaunch
from ckptd.model.nodes import Share
from ckptd.model.scores import Metric, Metrics

# It rises whenever reading a save comes to record or to check more. Earlier readings are then made again.
READER_VERSION = 2
# A release that knows only schema 1 would overlook the pins, so it must leave the run alone.
MANIFEST_SCHEMA = 2


class TensorCounts(Struct, frozen=True):
    """How much a checkpoint holds. `weights` counts the tensors that have values, and `empty` the others."""

    weights: int
    weight_items: int
    empty: int
    moments: int | None  # None where it holds no optimizer
    moment_items: int


class TensorSummary(Struct, frozen=True):
    """The names and shapes of a checkpoint's weights, as hashes that are equally small for any model."""

    count: int  # of the names
    names: str
    shapes: str
    sample: str  # for a few tensors, the hash of the name and then that of the shape


class CheckpointInfo(Struct, frozen=True):
    """What a layout makes of a candidate's contents. Paths are relative to the run."""

    layout: str
    path: str  # what a trainer is given to resume
    step: int | None = None
    epoch: int | None = None
    tokens: int | None = None
    phase: str | None = None
    metrics: Metrics = {}
    # Where its files give one score different values, as those of two models or ranks do: the values.
    rival_scores: dict[str, tuple[float, ...]] = {}
    # By name, why a score that it seems to hold cannot be read. The empty name stands for any.
    unreadable_scores: dict[str, str] = {}
    skipped_scores: tuple[str, ...] = ()  # its trainer's own record has these for earlier steps only
    own_metric: Metric | None = None  # what the trainer itself ranks by
    own_best: tuple[str, ...] = ()  # entries that the trainer remembers as its best
    own_limit: int | None = None  # how many checkpoints the trainer's own rotation keeps
    planned_steps: int | None = None  # the step at which its trainer means to end, with a save
    log_step: int | None = None  # its row in the trainer's log, where that is not `step`
    resumable: bool = False
    has_weights: bool = False
    name_counts_saves: bool = False  # the number in the name restarts at each launch
    knows_its_files: bool = False  # the layout can tell by itself when a checkpoint is complete
    usual_files: tuple[str, ...] = ()  # otherwise: what to expect of a series' first checkpoint
    marker: str | None = None  # the file written last
    looks_mixed: bool = False  # by their times, the weights were saved later than the marker
    weight_files: tuple[str, ...] = ()
    moment_files: tuple[str, ...] = ()
    other_parsed_files: tuple[str, ...] = ()  # in a known format, though not named as files of tensors
    safetensors: str | None = None  # the weights, if they need no conversion
    export_bytes: int | None = None  # None if the weights cannot be exported
    is_opaque: bool = False  # the weights are in a format that ckptd can digest but not parse
    tested: bool = True  # False where ckptd knows the layout only from its documentation
    counts: TensorCounts | None = None
    cut_files: tuple[str, ...] = ()  # JSON or YAML that is not whole, and so counts as absent
    optimizer_steps: int | None = None
    weights_crc: int | None = None  # of the CRCs that its format has for the weights
    publishes_run: bool = False  # its trainer uploads all of the run whose name starts with no underscore
    may_publish_all: bool = False  # its script may upload all of the run, and no save says whether it will
    is_conversion: bool = False  # a tool made it from another checkpoint, and it is loaded in its own way
    node_ranks: tuple[int, int] | None = None  # its first and last rank, if it may hold one node's share
    named_by_trainer: bool = False  # its trainer has several ways of naming the saves of one series
    is_declared: bool = False  # its layout is from the user's config
    tensors: TensorSummary | None = None
    arguments: dict[str, str] = {}  # a hash of each one that the trainer stored


class Nonfinite(Struct, frozen=True):
    """A tensor with NaN or Inf. Unless `certain`, it counts only if it was finite in the last good one."""

    tensor: str
    file: str
    nan: int
    inf: int
    certain: bool


class VerifyRequest(NamedTuple):
    """What to read, and what is known of it."""

    candidate: Candidate
    every_byte: bool = True
    # Digests from an earlier reading that these members must still have.
    expected: Mapping[str, str] = {}
    # Read on even though a file is missing, because someone has accepted the checkpoint as it is.
    despite_missing: bool = False
    # The user named this very file, so whatever tensors it holds are its weights.
    loose: bool = False
    # Leave the optimizer's bytes unread. Such a result serves an export, and is no verdict to store.
    only_weights: bool = False


class VerifyResult(Struct, frozen=True):
    """The outcome of reading a candidate: its structure alone, or every byte if `verified_at` is set."""

    description: CheckpointInfo
    findings: tuple[Finding, ...] = ()
    checks: tuple[str, ...] = ()
    nonfinite: tuple[Nonfinite, ...] = ()
    digests: dict[str, str] = {}
    verified_at: float | None = None
    # A hash of a few samples of its bytes, by which a copy is known before it has been verified.
    signature: str | None = None
    figures: WeightStatistics | None = None  # empty once they have gone into the manifest's `health`
    version: int = 0  # the READER_VERSION that made it
    training: Training | None = None

    @property
    def has_sound_bytes(self) -> bool:
        """Whether every byte that is there was read and is sound, though a file may be missing."""
        is_faulty = any(finding.state and finding.code not in ABSENT for finding in self.findings)
        return self.verified_at is not None and not is_faulty


def unreadable(description: CheckpointInfo, code: FindingCode, message: str) -> VerifyResult:
    finding = Finding(code, description.path, message, State.UNREADABLE)
    return VerifyResult(description, (finding,), version=READER_VERSION)


class WriteOrder(Struct, frozen=True):
    """When a checkpoint was written, as ckptd saw it. Those that were found together share a sequence."""

    sequence: int
    restored_at: float | None = None


class Baseline(Struct, frozen=True):
    """A checkpoint as it was when last found whole. Later changes are measured against it."""

    members: tuple[Member, ...]
    digests: dict[str, str]
    identity: str  # one digest over weights and optimizer, whatever the files are called
    place: WriteOrder


class SeenBefore(Struct, frozen=True):
    """Where in the order a checkpoint with this signature stood. A copy of it takes that place again."""

    signature: str
    files: int
    place: WriteOrder
    written: float
    # What logs have said of it, since a restart may empty them. By the `scores` setting that was in force.
    logged_scores: dict[str, Metrics] = {}
    logged_at: float = 0.0  # the mtime of the log that `scores` names, when it last gave a new score


class Manifest(Struct, frozen=True):
    """What ckptd remembers of one checkpoint. `reading` holds for `members` and no other fingerprint."""

    key: str  # the path of one of its entries
    series: str
    members: tuple[Member, ...]
    quiet_since: float
    place: WriteOrder
    reading: VerifyResult | None = None
    baseline: Baseline | None = None
    # Two verdicts that rest on neighbouring checkpoints, kept so that pruning those changes neither.
    files_agreed: bool = False
    went_nonfinite: tuple[str, ...] = ()
    was_nonfinite: bool = False  # under an earlier fingerprint
    missing_since: float | None = None
    sighting: SeenBefore | None = None
    # What the last good checkpoint held: of the series if this one has less, or else of this fixed name.
    reference: TensorCounts | None = None
    # For a fixed name, the signatures of the versions in a row that had less than the reference.
    smaller_versions: tuple[str, ...] = ()
    found_in: int = 0  # the sequence in which its present files were found
    additions: tuple[str, ...] = ()  # members that were put into it after it was finished
    conversions: tuple[str, ...] = ()  # the additions that cannot be its trainer's own
    counts_steps: bool = False  # other checkpoints have confirmed that the number in its name is a step
    spacing: int = 0  # the interval at which its series' numbers are evenly spaced, if they are
    repeats_values: bool = False  # an earlier checkpoint had the same decimal numbers in its name
    logs_values: bool = False  # its series has shown that those numbers are logged, and name no run
    health: Health | None = None  # of the files with its signature, which may be earlier ones
    has_copied_times: bool = False  # it was copied before it was first read, so its mtimes show no order
    order_lost: bool = False  # it replaces a manifest that could not be read
    left_behind: bool = False  # of a guard copy: training has since started again from an earlier step
    declared: DeclaredLayout | None = None  # by which it was read
    share: Share | None = None  # if it was written under `exec --nodes`
    schema: int = MANIFEST_SCHEMA

    @property
    def node_share(self) -> Share | None:
        """Its `share`, unless no other node has any of the save."""
        return self.share if self.share and not self.share.is_alone else None

    @property
    def signature(self) -> str | None:
        return self.reading.signature if self.reading else None

    @property
    def current_sighting(self) -> SeenBefore | None:
        """Its sighting, if that is of its files as they are now."""
        return self.sighting if self.sighting and self.sighting.signature == self.signature else None

    @property
    def identity(self) -> str | None:
        """The digest of its weights and optimizer, if they have been verified as they are now."""
        return self.baseline.identity if self.baseline and self.baseline.members == self.members else None

    @property
    def verified_at(self) -> float | None:
        return self.reading.verified_at if self.reading else None


class Verified(Struct, frozen=True):
    """What verifying a save has shown beyond its structure. A guard copy takes that over."""

    time: float
    checks: tuple[str, ...]
    nonfinite: tuple[Nonfinite, ...]
    health: Health | None


class Cutoff(Struct, frozen=True):
    """A `reject --after` or `accept --after`, for the saves that a mirror had at that `time`."""

    after: int
    time: float
    reason: str | None  # None for an acceptance
    fixed_after: float | None = None  # a fixed name without a step is beyond it if written after this


class Annotation(Struct, frozen=True):
    """What a person said about one checkpoint. It lapses when another takes that name."""

    key: str
    identity: str | None = None
    written_ns: int = 0
    rejected: str | None = None  # the reason
    accepted: tuple[str, ...] = ()  # the findings overruled, so that a later one still counts
    scores: Metrics = {}
    excused: tuple[str, ...] = ()  # tensors, in the annotation of a whole series
    released: bool = False  # it need no longer stay as the last checkpoint with all files and tensors
    signature: str | None = None
    judged_at: float = 0.0  # when it was last rejected or accepted
    scored_at: float = 0.0
    cutoffs: tuple[Cutoff, ...] = ()  # in the annotation of a whole series


def deleted_annotation_key(signature: str) -> str:
    """Return the key under which a deleted checkpoint's rejection is kept for its copy in a mirror."""
    return f"deleted:{signature}"


def series_annotation_key(series: str) -> str:
    return f"series:{series}"


class Rules(Struct, frozen=True):
    """The keep rules by which a run's owner last planned. The metrics are in its `ReadOptions`."""

    keep: dict[str, int | float | bool | None]
    prune_untested: tuple[str, ...]
    guard: bool | str
    archive_best: int | None


class FirstPruning(Struct, frozen=True):
    """The first pruning of a series under some rules, which covers the saves up to the last that it took."""

    rules: str
    up_to: tuple[float, int]  # that save's `time_and_step`


class Pruning(Struct, frozen=True):
    """What the trash goes by."""

    first: dict[str, FirstPruning] = {}  # by series
    pushed_up_to: int = 0  # the sequence of the last save that has pushed older trash out
    credit: int = 0  # the bytes by which that was more than it had to


class JobStart(Struct, frozen=True):
    """The record that a trainer has been given a run's resume point, and is not known to have ended."""

    time: float


class Lineage(Struct, frozen=True):
    """The record that `ckptd exec` has taken this folder for a launch of a run that began in another."""

    launch: StoredLaunch | None


class Witnessed(Struct, frozen=True):
    """The W&B runs and MLflow stores that `ckptd exec` has seen a run's trainers use."""

    paths: tuple[str, ...] = ()  # relative to the run


class JobEnd(Struct, frozen=True):
    """How the last trainer that `ckptd exec` started in a run has ended."""

    time: float
    finished: bool = False  # it exited 0 of its own accord, so no further save is expected
    kernel: str | None = None  # of its host, if no other host can have been writing
    writers_gone: bool = False  # none of its processes is left, so what it wrote will not change

    def latest_file_time(self, settle: float) -> float:
        """Return the latest time that its saves can bear. A network filesystem's clock may be ahead."""
        return self.time if self.kernel else self.time + settle


class RetiredSave(Struct, frozen=True):
    """A checkpoint whose weights `ckptd retire` has exported. `why` says what made it worth that."""

    path: str  # in the run
    why: tuple[str, ...]
    weights: str  # absolute
    step: int | None
    written: float
    metrics: Metrics


class Retirement(Struct, frozen=True):
    """The record that a run was retired. It is written before any of its saves is deleted."""

    time: float
    exports: tuple[RetiredSave, ...]
    metric: Metric | None = None
