"""What was written and what was promised. It knows the manual, and nothing of ckptd's code."""

import copy
import json
from collections import defaultdict
from dataclasses import dataclass, field, replace

from simulation.disks import look_at
from simulation.saves import SAVE_BYTES

PAUSE = ".ckptd-pause"


@dataclass(frozen=True)
class Rules:
    """The settings of a daemon."""

    latest: int = 0
    best: int = 0
    threshold: str | None = None
    guard: str = "auto"
    export: bool = False
    mirror_latest: int = 0

    @property
    def keeps_latest(self):
        """The count in force, or 0 if there is no keep rule."""
        return self.latest or min(self.best, 1)

    def settings(self):
        given = {
            "keep.latest": self.latest,
            "keep.best": self.best,
            "keep.metric": self.best and "loss:min",
            "disk.budget": self.threshold == "budget" and f"{12 * SAVE_BYTES}B",
            "disk.min_free": self.threshold == "min_free" and f"{3 * SAVE_BYTES}B",
            "guard": self.guard != "auto" and self.guard,
            "export": not self.export and "none",
        }
        return {name: value for name, value in given.items() if value}


@dataclass
class Knowledge:
    """What a state folder or a mirror certainly knows."""

    pinned: set = field(default_factory=set)
    rejected: set = field(default_factory=set)
    scored: set = field(default_factory=set)
    seen: set = field(default_factory=set)
    seen_before: dict = field(default_factory=dict)  # for a save, those that ckptd had seen before it
    is_mirrored: bool = False
    retired_after: int = 0  # the number of saves that the history had by then

    def copy(self):
        return replace(self, **{name: copy.copy(value) for name, value in vars(self).items()})

    def follows(self, later, earlier):
        """Whether ckptd must take one save for later than the other. Often neither is."""
        return earlier in later.ancestors or earlier in self.seen_before.get(later, ())

    def may_use(self, save):
        return save.may_pass and save not in self.rejected

    def rivals(self, save, among):
        """Return the saves that ckptd may prefer to this one as the latest."""
        return [
            other
            for other in among
            if other is not save and self.may_use(other) and not self.follows(save, other)
        ]

    def is_among_the_best(self, save, count, among):
        better = [other for other in among if other.may_pass and other.loss < save.loss]
        return (save.has_score or save in self.scored) and len(better) < count

    def latest_of(self, saves):
        """Return the good save that is certainly the latest, if there is one."""
        return next((save for save in saves if save.is_good and not self.rivals(save, saves)), None)


def _whole_in(saves, contents):
    return {save for save in saves if save.files and contents.issuperset(save.files.values())}


class RunView:
    """Where each save lies whole in a run's folder, at one moment."""

    def __init__(self, path, saves):
        self.all_files, links = look_at(path)
        self.files, own = {}, defaultdict(set)
        for name, file in self.all_files.items():
            parts = name.split("/")
            if parts[0] != ".ckptd":
                self.files[name] = file.content
            elif parts[1] != "guard" or "/".join([*parts[:3], "record.json"]) in self.all_files:
                own[parts[1]].add(file.content)
        self.in_run = _whole_in(saves, set(self.files.values()))
        self.named = {save for save in self.in_run if save.files.items() <= self.files.items()}
        self.guarded, self.in_trash = _whole_in(saves, own["guard"]), _whole_in(saves, own["trash"])
        self.in_quarantine = _whole_in(saves, own["quarantine"])
        self.anywhere = _whole_in(saves, {file.content for file in self.all_files.values()})
        self.available = self.in_run | self.guarded
        self.is_paused = PAUSE in self.files
        targets = {
            target.rpartition("/")[2] for name, target in links.items() if not name.startswith(".ckptd/")
        }
        self.linked = {save for save in self.named if save.name in targets}

    def own_bytes(self, *folders):
        """Return the room that removing these parts of the state folder would free."""
        inodes = {self.all_files[name].inode for name in self.files}
        starts = tuple(f".ckptd/{folder}/" for folder in folders)
        files = (file for name, file in self.all_files.items() if name.startswith(starts))
        return sum({file.inode: len(file.content) for file in files if file.inode not in inodes}.values())


class MirrorView:
    """What one run's mirror holds at one moment, by the layout that the manual gives."""

    def __init__(self, files, saves):
        folders = defaultdict(set)
        for name, file in files.items():
            if name.startswith("saves/"):
                folders[name.split("/")[1]].add(file.content)
        records = (file.content for name, file in files.items() if name.startswith("records/commit-"))
        identifiers = (json.loads(record)["identifier"] for record in records)
        self.commits = {identifier: folders[identifier] for identifier in identifiers}
        self.saves_by_commit = {key: _whole_in(saves, contents) for key, contents in self.commits.items()}
        self.committed = set().union(*self.saves_by_commit.values())
        self.uncommitted = _whole_in(saves, set().union(*folders.values())) - self.committed
        paths = (name.split("/") for name in files if name.startswith("saves/"))
        names = {path[2] for path in paths if path[1] in self.commits}
        self.named = {save for save in self.committed if save.name in names}
        self.leftovers = folders.keys() - self.commits.keys()
        self.files = files


@dataclass(frozen=True)
class Habits:
    """How a trainer saves and starts."""

    shape: str
    scores: str  # inside, late or none
    privacy: str  # public, files or folder
    asks_mirror: bool  # whether it resumes with `--mirror`


@dataclass(eq=False)
class Run:
    """One run's folder on one machine, with its trainer."""

    machine: object
    name: str
    habits: Habits
    known: Knowledge = field(default_factory=Knowledge)
    view: RunView | None = None
    is_training: bool = False
    step: int = 0
    ancestors: frozenset = frozenset()  # of its trainer's next save
    saved_at: float | None = None  # None once its job has ended
    own_saves: set = field(default_factory=set)  # all that it has written or resumed from
    pruned_under: set = field(default_factory=set)  # the rules by which it has lost a save
    may_be_retired: bool = False
    is_a_copy: bool = False  # of a run that goes on under its own name
    is_in_anothers_place: bool = False  # the mirror for its name may be another run's

    def __repr__(self):
        return f"{self.machine.disk.path.name}/runs/{self.name}"

    @property
    def path(self):
        return self.machine.root / self.name

    def copy(self):
        """Return the run as a copy of its folder would be, with no trainer at work."""
        sets = {"own_saves": set(self.own_saves), "pruned_under": set(self.pruned_under)}
        return replace(self, known=self.known.copy(), is_training=False, **sets)


@dataclass(eq=False)
class Machine:
    disk: object
    rules: Rules
    runs: list = field(default_factory=list)
    daemons: list = field(default_factory=list)
    skew: int = 0
    file_skew: int = 0
    snapshot: list | None = None  # copies of its runs as they were

    @property
    def root(self):
        return self.disk.path / "runs"

    @property
    def is_short_of_room(self):
        return self.disk.free < 4 * SAVE_BYTES

    @property
    def has_plenty_of_room(self):
        return self.disk.free > 100 * SAVE_BYTES

    def stop_daemons(self):
        while self.daemons:
            self.daemons.pop().close()
