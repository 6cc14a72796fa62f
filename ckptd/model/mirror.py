"""What a mirror records of a run, and what a disk remembers of its mirror.

All but `MirrorListing` and `MirrorView` are stored as JSON, so a new field needs a default.
"""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from ckptd.model.access import PUBLIC, Access, Attributes
from ckptd.model.files import CheckpointName, NameFacts, ReadOptions
from ckptd.model.health import Suspicion
from ckptd.model.launch import StoredLaunch
from ckptd.model.nodes import NodeMarker
from ckptd.model.records import CheckpointInfo, Cutoff, Manifest
from ckptd.model.scores import Metrics
from ckptd.model.structs import PartlyCompared

# In the mirror, all that belongs to a run lies in a folder of this name.
MIRROR_FOLDER = "ckptd-mirror"
# The identifier of a whole series' note starts with this.
SERIES_PREFIX = "series-"
RUN_FOLDER = "."

StateLocation = Literal["inside", "unpublished", "beside"]


class MirrorPlace(NamedTuple):
    """Where one run is mirrored: the configured URL, and the run's path below it."""

    root: str
    run: str = ""

    def below(self, path: str) -> "MirrorPlace":
        return MirrorPlace(self.root, "/".join(filter(None, (self.run, path))))

    def __str__(self) -> str:
        return f"{self.root}/{self.run}" if self.run else self.root


class Order(NamedTuple):
    """A save's place among those of all writers. Each writer that takes over begins a generation."""

    generation: int
    sequence: int


class StoredFile(NamedTuple):
    """One file in the mirror, named from the run."""

    name: str
    size: int
    mtime_ns: int
    digest: str


class Marks(Struct, frozen=True):
    """What people have said about a save or a series. Any machine may change each field."""

    rejected: str | None = None
    judged_at: float = 0.0
    accepted: tuple[str, ...] = ()
    scores: Metrics = {}
    excused: tuple[str, ...] = ()
    released: bool = False
    cutoffs: tuple[Cutoff, ...] = ()
    pin: str | None = None
    paused: bool = False  # of a series: its run has a pause file


class Pointer(Struct, frozen=True):
    """What a pointer file or symlink says when it names a save."""

    text: str
    is_link: bool = False
    is_absolute: bool = False  # the run's path goes before the text


class Recognised(Struct, frozen=True):
    """What a save's name means. Its later siblings may show that to be other than it seemed at its commit."""

    name: CheckpointName
    step: int | None
    epoch: int | None
    position: tuple[int, ...] | None


class Note(Struct, frozen=True):
    """What may change about a save after it was committed."""

    marks: Marks = Marks()
    metrics: Metrics = {}
    suspicions: tuple[Suspicion, ...] = ()
    pointers: dict[str, Pointer] = {}
    doubts: tuple[str, ...] = ()  # reasons never to delete it
    named_by: tuple[str, ...] = ()  # reasons that hold until a later save has them
    recognised: Recognised | None = None  # where that differs from the commit
    damage: str | None = None  # what was found wrong with the mirror's copy
    was_unpinned: bool = False  # without this, a note that lacks a pin may only have lost it


class Commit(Struct, frozen=True):
    """One save in the mirror. It is written after the save's files, and only its assets ever change."""

    identifier: str
    writer: str
    order: Order
    name: CheckpointName
    entries: tuple[str, ...]
    files: tuple[StoredFile, ...]
    identity: str
    signature: str | None
    description: CheckpointInfo
    step: int | None
    epoch: int | None
    position: tuple[int, ...] | None
    written: float
    manifest: Manifest  # without what holds only for one disk
    note: Note
    state_location: StateLocation
    options: ReadOptions
    facts: NameFacts | None
    run: str  # its path on the machine that wrote it
    assets: tuple[StoredFile, ...] = ()
    # The time of the last cutoff that its disk knew. Its marks allow for that, whatever the clocks said.
    cutoffs_known: float = 0.0
    committed: float = 0.0
    # By path: its files, folders, links and assets, and the run's own folder.
    attributes: dict[str, Attributes] = {}
    enclosure: Access = PUBLIC  # who could get through the folders above it
    launch: StoredLaunch | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Claim(Struct, frozen=True):
    """A writer's generation. Unless it `is_exclusive`, the store may have given it to another one too."""

    generation: int
    token: str
    is_exclusive: bool = True


class MirrorLink(Struct, frozen=True):
    """What a run's state folder remembers of its mirror."""

    url: str
    writer: str  # names this disk in the commits that come from it
    since: float = 0.0
    # The mirror's latest save when this disk last caught up with it, and the disk's own sequence then.
    seen: Order | None = None
    seen_at_sequence: int = 0
    # By identifier, the marks as they last were in the mirror. They tell which side has changed one.
    marks: dict[str, Marks] = {}
    run: str = ""  # its path when this was written
    former_writers: tuple[str, ...] = ()  # its names in the other mirrors that it has had at that path


class MirrorListing(PartlyCompared, frozen=True):
    """The records of one run in the mirror. Commits and notes go by their identifiers."""

    commits: dict[str, Commit] = field(default_factory=dict)
    notes: dict[str, Note] = field(default_factory=dict)
    generation: int = 0  # the highest that has been claimed
    claims: frozenset[int] = frozenset()  # the generations that have a record
    damaged: frozenset[str] = frozenset()  # those whose commit or note cannot be read
    held: frozenset[str] = frozenset()  # those that are being restored
    # By file name. A record whose version is the same need not be read again.
    versions: dict[str, str] = field(default_factory=dict)

    NOT_COMPARED = ("claims", "versions")

    def note_of(self, identifier: str) -> Note:
        commit = self.commits.get(identifier)
        return self.notes.get(identifier) or (commit.note if commit else Note())


class MirrorView(Struct, frozen=True):
    """All that one process knows of a run's mirror."""

    place: MirrorPlace
    link: MirrorLink
    listing: MirrorListing | None = None  # None until the mirror has answered
    listed_at: float = 0.0
    is_stale: bool = False  # it is to be listed again
    checked: frozenset[str] = frozenset()  # the commits that have been seen to have all their files
    claim: Claim | None = None
    since: float = 0.0  # when this process began to look after it
    sending: frozenset[str] = frozenset()  # the keys of the checkpoints whose uploads are under way
    was_overwritten: bool = False  # a trainer has overwritten a save during its upload
    overwritten_in_a_row: int = 0
    is_ending: bool = False  # after SIGTERM
    is_paused_here: bool = False  # by a file on this disk
    marker: NodeMarker | None = None  # while `exec --nodes` is at work on this disk
