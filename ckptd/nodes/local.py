"""What the threads of one node share: the daemon's view of its disk, and its own record in the room."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ckptd.config.settings import Watch
from ckptd.mirror.remote.node_records import Presence, Roll, Room
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Naming, hashed_id
from ckptd.model.nodes import NodeMarker, Share
from ckptd.model.records import Manifest
from ckptd.model.structs import replace
from ckptd.names.parser import RANK_OR_SHARD
from ckptd.planner.run_plan import RunPlan
from ckptd.store.state import StateFolder


class Daemon(Protocol):
    """The daemon that watches this node's disk. Any thread may call it."""

    def plans(self) -> Iterable[RunPlan]:
        """Return the last plan of each run."""

    def hint(self, path: Path | None) -> None:
        """Have it look again at a run or, with None, at all of them."""

    def hint_mirror(self) -> None:
        """Have it list the mirror again."""


class OwnSave(NamedTuple):
    """A checkpoint that this disk got under `exec --nodes`."""

    plan: RunPlan
    save: Checkpoint
    share: Share
    label: str


class LocalNode:
    """This node, in one room."""

    def __init__(self, path: Path, policy: Watch, marker: NodeMarker, daemon: Daemon) -> None:
        assert policy.mirror_place
        self.path, self.policy, self.place = path, policy, policy.mirror_place
        self.node, self.daemon = marker.node, daemon
        self.room = Room(self.place.root, marker.room)
        self.presence = Presence()
        self.heard_at = time.monotonic()  # when this node or another last showed progress
        self._roll, self._lock = Roll(self.room, Presence), threading.Lock()
        self._changing = threading.Lock()
        self._published: Presence | None = None
        self._bytes_done = 0

    def saves(self) -> Iterator[OwnSave]:
        """Yield those of each series, the last written first."""
        for plan in self.daemon.plans():
            for save in plan.snapshot.candidates.values():
                if save.location is Location.RUN and (share := save.manifest.share):
                    yield OwnSave(plan, save, share, self._label_of(save, share))

    def _label_of(self, save: Checkpoint, share: Share) -> str:
        """Return the same text for all shares of a save, and another for those of another attempt."""
        name = save.candidate.name
        is_numbered = name.naming is not Naming.FIXED
        which = name.counter if is_numbered else RANK_OR_SHARD.sub("", save.key)
        return hashed_id(f"{share.writer.attempt}/{save.candidate.run.relative_to(self.path)}/{which}")

    def change(self, own: OwnSave, changed: Callable[[Manifest], Manifest]) -> None:
        """Change a save's manifest for the daemon to find, unless that has recorded other files since."""
        snapshot, manifest = own.plan.snapshot, own.save.manifest
        state = StateFolder(snapshot.path, snapshot.state_folder)
        with self._changing:
            stored = state.manifest(manifest.key) or manifest
            if stored.share and stored.members == manifest.members and (new := changed(stored)) != stored:
                state.write(new)
        self.daemon.hint(snapshot.path)

    def say(self, **fields: Any) -> None:
        """Change this node's record. Without `fields`, it only shows what work was done."""
        with self._lock:
            self.presence = replace(self.presence, **fields or {"bytes_done": self._bytes_done})
            if self.presence != self._published:
                self._roll.write(self.node.rank, self.presence)
                self._published = self.presence

    def note_progress(self, count: int = 0) -> None:
        self._bytes_done += count
        self.heard_at = time.monotonic()
