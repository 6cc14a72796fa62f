"""A judged checkpoint, and the series that it belongs to."""

import math
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptd.model.files import Candidate, Naming, path_in
from ckptd.model.findings import SMALLER, TRANSIENT, Finding, FindingCode, State
from ckptd.model.health import Suspicion
from ckptd.model.nodes import Share
from ckptd.model.position import UNKNOWN, Position
from ckptd.model.reasons import Held, Reason
from ckptd.model.records import READER_VERSION, Annotation, CheckpointInfo, Manifest
from ckptd.model.scores import Metrics
from ckptd.model.structs import replace


class Location(Enum):
    """Where a checkpoint's files lie. It keeps its name and its place in the order wherever that is."""

    RUN = "run"
    GUARD = "guard"
    QUARANTINE = "quarantine"
    LINK = "link"  # anywhere else, with a symlink in the run
    MIRROR = "mirror"  # only in a snapshot that has been compared with the mirror


class Origin(Struct, frozen=True):
    """Where a checkpoint that lies in the state folder came from."""

    folder: Path  # the folder of ckptd's that holds it
    key: str  # its key in the run
    is_automatic: bool = False  # a guard copy that nobody asked for with `guard: true`
    ranking: str = ""  # how the best was chosen when that copy was made, if it was wanted
    is_outdated: bool = False  # a small file has been added to its original since, or changed there


class WholeVerdict(NamedTuple):
    """What the save is that a share makes together with those of the other nodes."""

    candidate: Candidate  # most of its files are not on this disk
    description: CheckpointInfo
    state: State
    findings: tuple[Finding, ...]


class Checkpoint(Struct, frozen=True, eq=False):
    """A judged checkpoint: all that retention and resume decide on."""

    candidate: Candidate
    manifest: Manifest
    description: CheckpointInfo
    state: State
    location: Location = Location.RUN
    origin: Origin | None = None
    step: int | None = None
    epoch: int | None = None
    metrics: Metrics = {}
    logged_in: Mapping[str, str] = {}  # by name, the log that has a score now
    scored_at: float = 0.0  # the last time at which an evaluator may have given it a score
    findings: tuple[Finding, ...] = ()
    written: float = 0.0
    sequence: int = 0
    position: Position = UNKNOWN
    settled: bool = True
    restored_at: float | None = None
    superseded_by: str | None = None
    smaller_than: str | None = None  # the key of the last good checkpoint before it, if it holds less
    ever_whole: bool = False
    annotation: Annotation | None = None
    awaits_digest: bool = False  # an annotation may be about it, and only verifying it can tell
    suspicions: tuple[Suspicion, ...] = ()  # those that arose at it or before it, and were not accepted
    awaits_health: bool = False  # it is still to be compared with the one before it, or the next with it
    # An automatic copy of a save that was removed with none saved since, which may be a person's doing.
    is_withdrawn: bool = False
    holds: tuple[Held, ...] = ()
    protections: tuple[Reason, ...] = ()  # reasons from outside the policy never to delete it
    whole: WholeVerdict | None = None  # of a share that was written under `exec --nodes`

    @property
    def share(self) -> Share | None:
        """What is recorded of it, if it lies in a run and was written as one node's share of a save."""
        return self.manifest.node_share if self.location is Location.RUN else None

    @property
    def as_whole(self) -> "Checkpoint":
        """It, or the whole save if it is a share. That is for deciding only, since it cannot be read here."""
        return replace(self, **self.whole._asdict(), whole=None) if self.whole else self

    @property
    def key(self) -> str:
        return self.candidate.key

    @property
    def path(self) -> str:
        """What a trainer is given to resume, relative to the run."""
        return self.description.path

    @property
    def full_path(self) -> Path:
        return path_in(self.candidate.run, self.path)

    @property
    def names(self) -> tuple[str, ...]:
        """The names that its entries have, or had, in the run."""
        return self.candidate.names

    @property
    def original_path(self) -> str:
        """The path that it has, or had, in the run."""
        return self.candidate.original_name(self.path)

    @property
    def has_fixed_name(self) -> bool:
        return self.candidate.name.naming is Naming.FIXED

    @property
    def is_final(self) -> bool:
        return self.candidate.name.is_final

    @property
    def is_written_once(self) -> bool:
        """Whether its name changes with each save. An epoch's name may be saved many times."""
        name, info = self.candidate.name, self.description
        if self.has_fixed_name:
            return False
        if name.step is not None or name.metrics or info.name_counts_saves:
            return True
        if name.number is None or name.number in (name.epoch, info.epoch):
            return False
        return name.number >= (info.step or 0) - 1

    @property
    def pin(self) -> str | None:
        """The reason of its pin."""
        return next((hold.reason for hold in self.holds if hold.is_pin), None)

    @property
    def is_pinned(self) -> bool:
        return self.pin is not None

    @property
    def size(self) -> int:
        return self.candidate.size

    @property
    def resumable(self) -> bool:
        return self.description.resumable

    @property
    def step_or_epoch(self) -> int | None:
        return self.epoch if self.step is None else self.step

    @property
    def time_and_step(self) -> tuple[float, int]:
        """When it was written, and then its step, since a coarse clock gives several saves one time."""
        return self.written, self.step_or_epoch or 0

    @property
    def zero_scores(self) -> Metrics:
        """The scores known only as a 0 in its name, which may be rounded or may never have been logged."""
        return {name: 0.0 for name, v in self.candidate.name.metrics if v == 0 and name not in self.metrics}

    @property
    def probed(self) -> bool:
        """Whether at least its structure has been read."""
        return self.manifest.reading is not None

    @property
    def needs_probing(self) -> bool:
        """Whether its structure is unread, or was read by a release that recorded less of it."""
        reading = self.manifest.reading
        is_outdated = reading is not None and reading.version < READER_VERSION
        return (
            (reading is None or is_outdated) and self.location is not Location.QUARANTINE and not self.whole
        )

    @property
    def checks(self) -> tuple[str, ...]:
        return self.manifest.reading.checks if self.manifest.reading else ()

    @property
    def verdict_codes(self) -> set[str]:
        """The codes of the findings that count against it."""
        return {finding.code for finding in self.findings if finding.state}

    @property
    def rejected(self) -> str | None:
        """The reason for which someone rejected it."""
        return self.annotation.rejected if self.annotation else None

    @property
    def is_set_aside(self) -> bool:
        return bool(self.rejected) or self.location is Location.QUARANTINE

    @property
    def usable(self) -> bool:
        return self.state is State.GOOD and not self.is_set_aside

    @property
    def may_be_usable(self) -> bool:
        return self.state in (State.GOOD, State.UNVERIFIED) and not self.is_set_aside

    @property
    def is_a_share(self) -> bool:
        """Whether it holds only what one of several nodes has saved."""
        return FindingCode.NODE_SHARE in self.verdict_codes

    @property
    def only_holds_less(self) -> bool:
        """Whether all that is wrong is that it holds less than the last good one, as later ones may too."""
        codes = self.verdict_codes
        return bool(codes) and codes <= SMALLER and not self.is_set_aside

    @property
    def is_verified_and_settled(self) -> bool:
        """Whether it is good and has stopped changing. Only then can it justify deleting another."""
        return self.usable and self.settled

    @property
    def is_transient(self) -> bool:
        """Whether reading it again could go better."""
        return any(finding.code in TRANSIENT for finding in self.findings)

    @property
    def is_temporarily_unreadable(self) -> bool:
        return self.state is State.UNREADABLE and self.is_transient

    @property
    def needs_verifying(self) -> bool:
        """Whether its verdict waits for its own bytes to be read."""
        is_unread = self.state is State.UNVERIFIED and self.manifest.verified_at is None
        return (is_unread or self.is_temporarily_unreadable) and self.location is not Location.QUARANTINE


class Series(Struct, frozen=True, eq=False, weakref=True):
    """The checkpoints of a run that succeed one another, the last written first."""

    name: str
    checkpoints: tuple[Checkpoint, ...]
    # Guard copies whose originals are there and sound. Any other copy is among `checkpoints`.
    duplicates: tuple[Checkpoint, ...] = ()
    # The times at which whole checkpoints were found to be gone, without ckptd having deleted them.
    vanished: frozenset[float] = frozenset()
    # When the last few good checkpoints were written, those that have been pruned included.
    recent_writes: tuple[float, ...] = ()
    annotation: Annotation | None = None  # what people have said about the whole series
    job_started_at: float | None = None  # when a trainer was started on the run, unless that has ended
    ended_at: float = -math.inf  # the saves up to this time are from a job that has ended

    @property
    def is_final(self) -> bool:
        """Whether it is the run's final model, and no series of saves."""
        return any(save.is_final for save in self.checkpoints[:1])

    @property
    def has_shares(self) -> bool:
        return any(save.manifest.node_share for save in self.checkpoints)

    @property
    def suspicions(self) -> list[Suspicion]:
        """The open suspicions, the earliest first."""
        found = {suspicion.identifier: suspicion for one in self.checkpoints for suspicion in one.suspicions}
        return sorted(found.values(), key=lambda suspicion: (suspicion.sequence, suspicion.step))

    def duplicates_of(self, save: Checkpoint) -> list[Checkpoint]:
        return [other for other in self.duplicates if other.origin and other.origin.key == save.key]

    @property
    def current_copies(self) -> dict[str, Checkpoint]:
        """The duplicates that hold all that their originals do, by the keys of those."""
        return {c.origin.key: c for c in self.duplicates if c.origin and not c.origin.is_outdated}

    @property
    def safe_keys(self) -> set[str]:
        """The keys of the saves that a trainer cannot destroy: those with a copy, and committed shares."""
        committed = (save for save in self.checkpoints if save.share and save.share.commit == "present")
        return {*self.current_copies, *(save.key for save in committed)}

    def at(self, *locations: Location) -> list[Checkpoint]:
        return [save for save in self.checkpoints if save.location in locations]

    @property
    def available(self) -> list[Checkpoint]:
        """The checkpoints that a trainer could be given, which are all but those in quarantine."""
        return [save for save in self.checkpoints if save.location is not Location.QUARANTINE]
