"""The slow work that a plan asks for. The daemon's workers and the one-shot commands run the same tasks."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from ckptd.model.files import Candidate, Member
from ckptd.model.mirror import Claim, Commit, MirrorListing, MirrorPlace, Note
from ckptd.model.nodes import NodeMarker, WholeSave
from ckptd.model.records import Baseline, Verified, VerifyRequest, VerifyResult
from ckptd.model.scores import Metrics


class TaskId(NamedTuple):
    """One kind of work on one checkpoint, as long as its files stay as they are."""

    kind: str
    run: Path
    key: str
    fingerprint: int

    @staticmethod
    def of(kind: str, candidate: Candidate) -> "TaskId":
        return TaskId(kind, candidate.run, candidate.key, hash(candidate.members))


class BaseTask(Struct, frozen=True, kw_only=True):
    """What all tasks have. A lower `priority` starts sooner."""

    kind: ClassVar[str]
    priority: tuple[float, ...] = ()
    is_urgent: bool = False  # worth doing even after SIGTERM
    bytes_needed: int = 0  # what it adds to the run's filesystem


class CheckpointTask(BaseTask, frozen=True, kw_only=True, dict=True):
    """A task that works on one checkpoint."""

    candidate: Candidate

    @property
    def run(self) -> Path:
        return self.candidate.run

    @cached_property
    def id(self) -> TaskId:
        return TaskId.of(self.kind, self.candidate)


class Read(CheckpointTask, frozen=True, kw_only=True):
    """A task that reads a checkpoint and yields a verdict."""

    request: VerifyRequest


class Probe(Read, frozen=True):
    """Read a checkpoint's structure."""

    kind = "probe"


class Verify(Read, frozen=True):
    """Read every byte of a checkpoint."""

    kind = "verify"


class Scrub(Read, frozen=True):
    """Verify a checkpoint again, from the disk and not from the page cache."""

    kind = "scrub"


class Export(CheckpointTask, frozen=True, kw_only=True):
    """Convert a checkpoint's weights into a folder of the export cache."""

    kind = "export"
    state_folder: Path
    folder: Path
    metadata: dict[str, str]


class Guard(CheckpointTask, frozen=True, kw_only=True):
    """Copy or link a checkpoint into the state folder."""

    kind = "guard"
    state_folder: Path
    baseline: Baseline
    verified: Verified
    may_link: bool
    is_automatic: bool
    ranking: str


class Receipt(Struct, frozen=True):
    """What an archived checkpoint was. It is written last, so a folder without one holds no archive."""

    source: str
    identity: str
    step: int | None
    metrics: Metrics
    sources: dict[str, str] = {}  # the digests of the save's files
    files: dict[str, str] = {}  # and of the archive's, by their paths in it


class Archive(CheckpointTask, frozen=True, kw_only=True):
    """Verify a checkpoint once more, and write all of it but its optimizer's state below `folder`."""

    kind = "archive"
    request: VerifyRequest
    state_folder: Path
    to: Path  # the archive, in which `folder` lies
    folder: Path
    receipt: Receipt
    metadata: dict[str, str]


class AssetSearch(NamedTuple):
    """Where to look for the files beside a run's saves that go to the mirror with them."""

    run: Path
    saves: frozenset[str]  # the entries of the saves, which may be thousands
    taken: frozenset[str]  # the entries of final models, and the pointers
    include: tuple[str, ...]
    has_parent: bool  # the folder above the run is watched too


class Upload(CheckpointTask, frozen=True, kw_only=True, dict=True):
    """Send a checkpoint to the mirror. Its `candidate` may be a guard copy."""

    kind = "upload"
    place: MirrorPlace
    commit: Commit
    key: str  # of the checkpoint in the run
    sources: Mapping[str, Member]  # the candidate's members, by the names that they have in the commit
    names: Mapping[str, str]  # by each of the candidate's entries, the name that it has in the commit
    assets: AssetSearch
    limit: int | None  # in bytes a second
    is_ahead: bool  # of all that the mirror has of its series
    marker: NodeMarker | None = None  # under `exec --nodes`
    whole: WholeSave | None = None  # if the `candidate` is only this node's share
    twins: tuple[Commit, ...] = ()  # of the same save under other names, whose files the mirror may have

    @cached_property
    def id(self) -> TaskId:
        return TaskId(self.kind, self.run, self.commit.identifier, 0)


class MirrorDeletion(NamedTuple):
    """A save that is to go from the mirror, and those that must be whole there when it does."""

    identifier: str
    anchors: tuple[str, ...]
    reason: str


class Sync(BaseTask, frozen=True, kw_only=True, dict=True):
    """List a run's mirror and, if that is still as `known`, change its records."""

    kind = "sync"
    run: Path
    state_folder: Path
    place: MirrorPlace
    known: MirrorListing | None
    notes: Mapping[str, Note] = {}
    wants_claim: bool = False
    claim: Claim | None = None
    deletions: tuple[MirrorDeletion, ...] = ()
    checks: tuple[str, ...] = ()  # the commits whose files must be there
    uploads: frozenset[str] = frozenset()  # whose files are no leftovers
    tidies: bool = False  # remove the files that have long been without a commit
    assets: AssetSearch | None = None  # to add to the latest commits of `writer`
    writer: str = ""

    @cached_property
    def id(self) -> TaskId:
        return TaskId(self.kind, self.run, "", 0)


class Synced(NamedTuple):
    """The mirror after a `Sync`, and what that has done."""

    listing: MirrorListing
    claim: Claim | None = None
    notes: Mapping[str, Note] = {}
    deleted: tuple[str, ...] = ()
    left_out: Mapping[str, str] = {}  # by path, why something beside the saves is not sent
    has_lost_claim: bool = False


class Uploaded(NamedTuple):
    """What an `Upload` has committed, or None if it was there already, and how long it took."""

    commit: Commit | None
    seconds: float
    left_out: Mapping[str, str] = {}  # by path, why something in or beside the save was not sent


class MirrorFailure(NamedTuple):
    """Why a `Sync` or an `Upload` has failed."""

    cause: Literal["unreachable", "overwritten", "other"]
    message: str


DiskTask = Probe | Verify | Scrub | Export | Guard | Archive
MirrorTask = Upload | Sync
Task = DiskTask | MirrorTask


class TaskResult(Struct, frozen=True):
    """How a task ended: with a reading, the path that it wrote, the mirror's answer or an error."""

    reading: VerifyResult | None = None
    output: Path | None = None
    error: str | None = None
    mirror: Synced | Uploaded | MirrorFailure | None = None
    ended_at: float | None = None  # a daemon that was suspended hears of it much later
