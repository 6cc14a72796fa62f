"""The model of a job on several nodes with no shared disk: what was written, and what must hold."""

import hashlib
import json
from dataclasses import dataclass, field

from simulation.cluster import Cluster
from simulation.errors import require

SHAPES = ["ranks", "folder", "first node only"]


@dataclass(eq=False)
class SharedSave:
    serial: int
    step: int
    kind: str
    loss: float
    shares: list  # by rank, the files of each node
    disks: dict = field(default_factory=dict)  # by rank, those on which a share was written in full
    was_committed: bool = False
    is_rejected: bool = False
    may_be_rejected: bool = False
    pinned_on: int | None = None  # a disk

    def __repr__(self):
        return f"{self.entry(0)} (#{self.serial}, {self.kind}, loss {self.loss})"

    @property
    def files(self):
        return {name: content for share in self.shares for name, content in share.items()}

    def entry(self, rank):
        return next(iter(self.shares[rank] or self.shares[0])).partition("/")[0]


class NodeWorld:
    """It knows each save by its bytes, and shares no code with ckptd."""

    def __init__(self, root):
        self.root, self.log = root, []
        self.cluster = Cluster(root)
        self.cluster.on_start = self._note_start
        self.cluster.name_disks_by_path()
        self.saves, self.nodes, self.disks = [], [], []
        self.shape, self.flags, self.keeps_best, self.prunes_mirror = SHAPES[0], [], False, False
        self.step, self.is_damaged = 0, False
        self._starts, self._on_disks = [], {}

    def say(self, text):
        self.log.append(str(text).replace(f"{self.root}/", ""))

    @property
    def is_training(self):
        return bool(self.nodes) and all(node.is_training for node in self.nodes)

    def digest(self):
        files = (path for path in sorted(self.root.rglob("*")) if path.is_file() and path.suffix != ".lock")
        return hashlib.sha256(repr([(str(path), path.read_bytes()) for path in files]).encode()).hexdigest()

    def committed(self):
        """Return the saves that have a commit, the last written first. Each must be whole and good."""
        found = set()
        for record in self.cluster.mirror.glob("ckptd-mirror/records/commit-*.json"):
            commit = json.loads(record.read_text())
            folder = self.cluster.mirror / "ckptd-mirror/saves" / commit["identifier"]
            files = {name: (folder / name).read_bytes() for name, *_ in commit["files"]}
            save = next((save for save in self.saves if _are_alike(save.files, files)), None)
            require(save and save.kind == "good", 3, f"{sorted(files)} are committed, and are no good save")
            save.was_committed = True
            found.add(save)
        return sorted(found, key=lambda save: -save.serial)

    def _shares_on(self, disk):
        """Return the saves of which a file lies in the run or in its quarantine."""
        paths = (path for path in self.cluster.run_on(disk).rglob("*") if "trash" not in path.parts)
        contents = {path.read_bytes() for path in paths if path.is_file() and "guard" not in path.parts}
        return {save for save in self.saves if not contents.isdisjoint(save.files.values())}

    def look(self):
        """Call it after anyone but ckptd has removed a file."""
        self._on_disks = {disk: self._shares_on(disk) for disk in self.disks}

    def check(self):
        committed, before = self.committed(), self._on_disks
        self.look()
        latest = max((save.serial for save in self.saves if save.was_committed), default=0)
        for disk, save in (
            (d, s) for d in before.keys() & self._on_disks for s in before[d] - self._on_disks[d]
        ):
            is_whole_here = self.shape == "first node only" and any(
                s.serial > save.serial for s in self._on_disks[disk]
            )
            require(
                save.serial < latest or is_whole_here or save.may_be_rejected,
                1,
                f"{save} has left disk{disk} too soon",
            )
            require(disk != save.pinned_on, 1, f"the pinned {save} has left disk{disk}")
        for save in (save for save in self.saves if save.was_committed and save not in committed):
            # An earlier save that is sent again comes after a rejected one.
            is_followed = committed and (committed[0].serial > save.serial or save.may_be_rejected)
            require(self.prunes_mirror and is_followed, 1, f"the mirror has lost {save}")
            better = [other for other in self.saves if other.was_committed and other.loss < save.loss]
            is_spare = not self.keeps_best or better or save.may_be_rejected or self.is_damaged
            require(is_spare, 1, f"the mirror has lost its best, {save}")
        self._check_starts()

    def _note_start(self, node):
        files = (path for path in node.run.rglob("*.pt") if ".ckptd" not in path.parts)
        self._starts.append((node, {str(path.relative_to(node.run)): path.read_bytes() for path in files}))

    def _check_starts(self):
        for node, files in self._starts:
            whole = (save for save in self.saves if save.files.items() <= files.items())
            node.save = next((s for s in whole if node.resumed_from in map(_entry_of, s.files)), None)
            require(
                node.save or not node.resumed_from, 5, f"{node} resumes from a broken {node.resumed_from}"
            )
            require(not node.save or node.save.kind == "good", 5, f"{node} resumes from {node.save}")
            require(
                not (node.save and node.save.is_rejected), 5, f"{node} resumes from the rejected {node.save}"
            )
            later = (s for s in self.saves if s.step > (node.save.step if node.save else 0))
            in_sight = [
                s for s in later if not s.was_committed and not s.files.items().isdisjoint(files.items())
            ]
            is_shared = self.shape != "first node only"
            require(not (in_sight and is_shared), 5, f"{node} starts beside the later {in_sight}")
        self._starts = []


def _entry_of(name):
    return name.partition("/")[0]


def _are_alike(written, stored):
    """Rot has changed only the last byte."""
    return written.keys() == stored.keys() and all(written[n][:-1] == stored[n][:-1] for n in written)
