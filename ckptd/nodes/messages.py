"""What the nodes say to one another about a save, until all know whether it is whole.

A node that has a new share offers it, under a *label* that is the same on every node. Node 0 then opens a
*round*, in which every node answers. With all answers in, it publishes a verdict.
"""

from msgspec import Struct

from ckptd.model.files import CheckpointName, DeclaredLayout
from ckptd.model.findings import Finding
from ckptd.model.nodes import Node, WholeSave
from ckptd.model.records import VerifyResult
from ckptd.verify.outlines import Outline

# A node's answer is the digest of its `Part`, or one of these.
WRITING = "writing"
NOTHING = "nothing"
LOST = "lost"  # it had a share
UNRECOGNISED = "unrecognised"  # it has the save's folder, and does not take what is in it for a save
WITHOUT_A_PART = (WRITING, NOTHING, LOST, UNRECOGNISED)


class OfferedSave(Struct, frozen=True):
    """The share of one checkpoint. `step` is only looked up where its name has none."""

    key: str
    name: CheckpointName
    entries: tuple[str, ...]
    declared: DeclaredLayout | None
    step: int | None
    outlines: tuple[Outline, ...]
    findings: tuple[Finding, ...]


class Part(Struct, frozen=True):
    """All that one node has under a label."""

    writer: Node
    run: str  # the name of its folder
    saves: tuple[OfferedSave, ...]


class Judged(Struct, frozen=True):
    """One whole save. `keys` has, by rank, the checkpoints that are its shares."""

    whole: WholeSave
    reading: VerifyResult
    keys: dict[int, tuple[str, ...]]
    main: int
    is_alone: bool  # each share is an ordinary checkpoint after all


class Verdict(Struct, frozen=True):
    """What node 0 has made of the parts under one label."""

    saves: tuple[Judged, ...]


class Round(Struct, frozen=True):
    """A label that is open. Once no node is awaited, `answers` has those that its verdict rests on."""

    waits_for: tuple[int, ...]
    folders: tuple[str, ...] = ()  # of the save, from the job's folder
    answers: tuple[str, ...] = ()
    verdict: str = ""  # the name of its record


class Board(Struct, frozen=True):
    """What node 0 tells all nodes. `beat` rises while any of them is at work."""

    rounds: dict[str, Round] = {}  # by label
    is_over: bool = False  # every trainer has ended, and every node has its verdicts
    beat: int = 0
    apart: dict[int, str] = {}  # by rank, the runs of two nodes that save apart


def part_name(label: str, rank: int, answer: str) -> str:
    return f"parts/{label}-{rank}-{answer}"
