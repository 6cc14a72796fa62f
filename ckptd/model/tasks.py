"""The slow work that a plan asks for. The daemon's workers and the one-shot commands run the same tasks."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

from ckptd.model.files import Candidate
from ckptd.model.records import Baseline, VerifyRequest, VerifyResult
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


@dataclass(frozen=True, kw_only=True)
class BaseTask:
    """What all tasks have. A lower `priority` starts sooner."""

    kind: ClassVar[str]
    candidate: Candidate
    priority: tuple[float, ...] = ()
    is_urgent: bool = False  # worth doing even after SIGTERM
    bytes_needed: int = 0  # what it adds to the run's filesystem

    @cached_property
    def id(self) -> TaskId:
        return TaskId.of(self.kind, self.candidate)


@dataclass(frozen=True, kw_only=True)
class Read(BaseTask):
    """A task that reads a checkpoint and yields a verdict."""

    request: VerifyRequest


class Probe(Read):
    """Read a checkpoint's structure."""

    kind = "probe"


class Verify(Read):
    """Read every byte of a checkpoint."""

    kind = "verify"


class Scrub(Read):
    """Verify a checkpoint again, from the disk and not from the page cache."""

    kind = "scrub"


@dataclass(frozen=True, kw_only=True)
class Export(BaseTask):
    """Convert a checkpoint's weights into a folder of the export cache."""

    kind = "export"
    state_folder: Path
    folder: Path


@dataclass(frozen=True, kw_only=True)
class Guard(BaseTask):
    """Copy or link a checkpoint into the state folder."""

    kind = "guard"
    state_folder: Path
    baseline: Baseline


@dataclass(frozen=True)
class Receipt:
    """What an archived checkpoint was. It is written last, so a folder without one holds no archive."""

    source: str
    identity: str
    step: int | None
    metrics: Metrics


@dataclass(frozen=True, kw_only=True)
class Archive(BaseTask):
    """Verify a checkpoint once more, and export its weights below `folder`."""

    kind = "archive"
    request: VerifyRequest
    state_folder: Path
    to: Path  # the archive, in which `folder` lies
    folder: Path
    receipt: Receipt


Task = Probe | Verify | Scrub | Export | Guard | Archive


@dataclass(frozen=True)
class TaskResult:
    """How a task ended: with a reading, with the path that it wrote, or with an error."""

    reading: VerifyResult | None = None
    output: Path | None = None
    error: str | None = None
