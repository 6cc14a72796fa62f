"""What a scan finds from names and file sizes alone, before any checkpoint is opened."""

import math
import os
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import xxhash
from msgspec import Struct, field

from ckptd.model.findings import Finding
from ckptd.model.own_files import ARCHIVE_RECEIPT
from ckptd.model.scores import Metric, Metrics
from ckptd.model.structs import PartlyCompared, replace

DEFAULT_SERIES = "checkpoint"


def hashed_id(key: str) -> str:
    """Return a name for `key` that no trainer's search for names like `*_step_*` will match."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(key))


def path_in(run: Path, relative: str) -> Path:
    """Return the absolute form of a path that is named from a run, whose state folder may lie beside it."""
    return run.parent / relative[3:] if relative.startswith("../") else run / relative


class Member(NamedTuple):
    """One file of a checkpoint, named from the run. A checkpoint's members are its fingerprint."""

    name: str
    size: int
    mtime_ns: int
    inode: int


class SharedInode(NamedTuple):
    """A file that has several hard links. Its bytes come free only with the last of them."""

    inode: int
    links: int
    bytes: int


class Footprint(Struct, frozen=True):
    """What a checkpoint occupies on disk. `bytes` and `inodes` leave out the `shared` files."""

    bytes: int = 0
    inodes: int = 0
    shared: tuple[SharedInode, ...] = ()


class Naming(StrEnum):
    """What a checkpoint's name says about its place in training."""

    STEPPED = "stepped"  # checkpoint-200, model_epoch_3.pt
    NUMBERED = "numbered"  # model_200.pt, 200/: the number may be a seed or a fold
    FIXED = "fixed"  # last.ckpt, best_model.pt


class CheckpointName(Struct, frozen=True):
    """What a name alone says. `number` is one with no word to say what it counts."""

    series: str
    naming: Naming
    step: int | None = None
    epoch: int | None = None
    number: int | None = None
    metrics: tuple[tuple[str, float], ...] = ()
    is_inferred: bool = False  # only its siblings or its contents show that it names a checkpoint
    has_parts: bool = False  # the checkpoints of its series are made of entries with different names
    is_final: bool = False  # the model that a trainer leaves beside its saves

    @property
    def counter(self) -> int | None:
        """The number that places it in its series."""
        return next((number for number in (self.step, self.number, self.epoch) if number is not None), None)

    @property
    def counters(self) -> tuple[int, int, int]:
        return self.epoch or 0, self.step or 0, self.number or 0

    def with_finite_scores(self) -> "CheckpointName":
        """Return it as JSON can store it, without a score such as the `inf` of `val_loss=inf`."""
        return replace(self, metrics=tuple(metric for metric in self.metrics if math.isfinite(metric[1])))


class DeclaredLayout(Struct, frozen=True):
    """A layout that a user describes in the config."""

    name: str
    pattern: str
    files: tuple[str, ...] = ()
    marker: str | None = None
    weights: str | None = None
    scores: str | None = None


class ReadOptions(Struct, frozen=True):
    """The settings that decide how a run is read. Its owner stores them for the one-shot commands."""

    metrics: tuple[Metric, ...] = ()
    scores: str | None = None
    settle: float | None = None
    layouts: tuple[DeclaredLayout, ...] = ()
    ignore: tuple[str, ...] = ()
    suspect_worse_by: float | None = None
    stall_after: float | None = None
    rules_from: str | None = None  # a watched path above, from which on `.ckptd.yaml` files count
    has_configured_metrics: bool = False  # nobody typed them, so such a file overrides them in any command


class Candidate(Struct, frozen=True):
    """Entries of a run that seem to be one checkpoint. `key` is the path of the main one."""

    run: Path
    key: str
    name: CheckpointName
    entries: tuple[str, ...]
    is_folder: bool
    members: tuple[Member, ...]
    changed: float  # the newest ctime, which no copying tool can set back
    footprint: Footprint = Footprint()
    listing_error: Finding | None = None
    declared: DeclaredLayout | None = None
    is_link: bool = False  # its entries are symlinks to a checkpoint that lies elsewhere
    # For one in the state folder, what each entry was called in the run. That says which part it is.
    original_names: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)

    @property
    def version(self) -> tuple[Path, tuple[Member, ...]]:
        """A value that changes whenever the save is written again."""
        return self.run, self.members

    @property
    def names(self) -> tuple[str, ...]:
        return self.original_names or self.entries

    @property
    def names_by_entry(self) -> dict[str, str]:
        return dict(zip(self.entries, self.names, strict=True))

    def original_name(self, file: str) -> str:
        """Return what one of its files is called in the run or, for a copy, was called there."""
        for entry, original in zip(self.entries, self.original_names, strict=False):
            if f"{file}/".startswith(f"{entry}/"):
                return original + file.removeprefix(entry)
        return file

    @property
    def has_event_file(self) -> bool:
        """Whether a TensorBoard log lies in it."""
        return self.is_folder and any("/events.out.tfevents" in member.name for member in self.members)

    @property
    def is_archived(self) -> bool:
        """Whether it is a folder that the archive or `retire` has written."""
        receipt = f"{self.entries[0]}/{ARCHIVE_RECEIPT}"
        return any(member.name == receipt for member in self.members)


class PassedOver(Struct, frozen=True):
    """Something that could be a checkpoint, but that ckptd neither resumes from nor deletes."""

    path: Path
    why: str
    step: int | None = None  # the number in its name that probably counts steps
    is_leftover: bool = False  # of a first save that never finished, so that starting afresh loses nothing
    is_link: bool = False  # to a folder


class TrainerIndex(Struct, frozen=True):
    """A trainer's own list of its checkpoints."""

    # Set where the trainer breaks if a listed checkpoint is taken away.
    read_only_reason: str | None = None
    # The finished checkpoints with their scores. None if the list cannot be read just now.
    finished: dict[str, Metrics] | None = None
    # The entries that it calls its best. None if the list cannot be read just now.
    best: tuple[str, ...] | None = ()


class NameFacts(Struct, frozen=True):
    """What a run's names have shown. It is stored, since pruning removes the siblings that showed it."""

    # By the name of a track: whether it is a series of checkpoints.
    series: dict[str, bool] = {}
    # By the template of some names: whether their other numbers are logged values, or else tell runs apart.
    logged: dict[str, bool] = {}
    # By the names of two tracks: whether entries with the same step are one checkpoint.
    together: dict[str, bool] = {}
    # By the names of two tracks too: those that several shared steps have not shown to be one.
    partners: dict[str, bool] = {}
    # By the name of an entry that someone has converted from a save: whether it has a name of its own.
    conversions: dict[str, bool] = {}

    def __or__(self, earlier: "NameFacts") -> "NameFacts":
        """Return a new record with the facts of both. Where they differ, the earlier finding stands."""
        return NameFacts(
            self.series | earlier.series,
            self.logged | earlier.logged,
            self.together | earlier.together,
            self.partners | earlier.partners,
            self.conversions | earlier.conversions,
        )


class Listing(PartlyCompared, frozen=True):
    """One folder. It is a run if it has candidates or, from earlier ones, a state folder."""

    path: Path
    device: int = 0
    candidates: tuple[Candidate, ...] = ()
    subfolders: tuple[str, ...] = ()
    # As (source, target): each symlink in the folder or its checkpoints, and each pointer to another folder.
    links: tuple[tuple[str, str], ...] = ()
    # The pointer files that trainers follow, with what they hold. None if one could not be read.
    pointers: dict[str, str | None] = field(default_factory=dict)
    # Those, and the files in which people note a save, such as `best_checkpoint.json`.
    pointer_texts: dict[str, str | None] = field(default_factory=dict)
    state: Path | None = None
    has_state: bool = False
    trainer_index: TrainerIndex | None = None
    error: OSError | None = None
    # Hidden and temporary folders. They hold no runs, but a link in them protects its target.
    link_folders: tuple[str, ...] = ()
    ignored_entries: tuple[str, ...] = ()  # ignored files that belong to a checkpoint with other files
    passed_over: tuple[PassedOver, ...] = ()
    facts: NameFacts | None = None
    kept: tuple[tuple[str, str], ...] = ()  # as (key, reason): what the names alone forbid deleting
    # Pairs of series that are written side by side, and so may need each other's checkpoints.
    partners: tuple[tuple[str, str], ...] = ()
    side_folders: tuple[Path, ...] = ()  # other folders that may hold parts of its checkpoints
    is_one_rank: bool = False  # it is called `rank_1` or the like, and other ranks lie beside it
    lies_in_a_run: bool = False  # the folder above it has saves of its own, or had until it was retired
    other_part: str | None = None  # a folder beside it, if their names make them parts of one model
    found: object = None  # for the next scan to start from

    NOT_COMPARED = ("error", "found")

    @property
    def is_run(self) -> bool:
        return bool(self.candidates) or self.has_state

    @property
    def read_only_reason(self) -> str | None:
        return self.trainer_index.read_only_reason if self.trainer_index else None


class DiskUsage(NamedTuple):
    """How full a filesystem is, in bytes and inodes."""

    free: int
    total: int
    free_inodes: int = 0
    total_inodes: int = 0  # 0 where the filesystem does not count them
    used_by_runs: int = 0  # measured only where there is a budget
