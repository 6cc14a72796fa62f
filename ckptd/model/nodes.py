"""What the disk of one node records of a job whose nodes each write a share of every save.

All of it is stored as JSON, so a new field needs a default.
"""

from typing import Literal

from msgspec import Struct

from ckptd.model.files import CheckpointName, Member
from ckptd.model.scores import Metrics


class Node(Struct, frozen=True):
    """One node's place in an attempt, which is one start of the whole job."""

    attempt: str
    rank: int
    nodes: int


class NodeMarker(Struct, frozen=True):
    """The record that `exec --nodes` is at work in a folder. `room` is where its nodes meet in the mirror."""

    node: Node
    room: str


class WholeSave(Struct, frozen=True):
    """The save that the shares of all nodes make together."""

    name: CheckpointName
    entries: tuple[str, ...]
    is_folder: bool
    members: tuple[Member, ...]  # with no inodes
    senders: tuple[int, ...]  # for each member, the rank of the node that sends it
    modes: tuple[int, ...]  # for each member
    label: str  # under which the nodes spoke of it
    room: str  # in which they did; the ranks hold only there

    def sent_by(self, rank: int) -> list[str]:
        return [file.name for file, sender in zip(self.members, self.senders, strict=True) if sender == rank]


class Share(Struct, frozen=True):
    """Says that a node has written a save's files, so that other nodes may have more of them.

    Once there is a `whole`, the reading and the digests in the manifest are of that.
    """

    writer: Node
    stale: tuple[Member, ...] = ()  # the files that it had before this attempt
    digests: dict[str, str] = {}  # of its own files, once they have been read
    whole: WholeSave | None = None
    is_alone: bool = False  # no other node has any of it, so it is an ordinary save
    is_main: bool = False  # of the nodes that have a share, this one commits the save
    waits_for: tuple[int, ...] = ()  # the ranks of the nodes that are still to check or send theirs
    commit: Literal["none", "present", "gone"] = "none"  # in the mirror
    scores: Metrics = {}  # from logs that only another node has

    def was_judged_in(self, room: str | None) -> bool:
        return self.whole is not None and self.whole.room == room
