"""The work of node 0: it opens a round for each save that a node offers, and judges the answers."""

import threading
import time
from collections.abc import Mapping
from itertools import combinations

from ckptd.mirror.remote.node_records import RENEW_S, Presence, Roll, Room
from ckptd.model.files import hashed_id
from ckptd.model.nodes import Node
from ckptd.model.structs import replace
from ckptd.nodes.assembly import Absent, judge_parts
from ckptd.nodes.messages import (
    LOST,
    NOTHING,
    UNRECOGNISED,
    WITHOUT_A_PART,
    WRITING,
    Board,
    Part,
    Round,
    part_name,
)

_MOST_FOLDERS = 10


def _saving_apart(present: Mapping[int, Presence]) -> dict[int, str]:
    """Return, by rank, the runs of two nodes that have each saved a model in a folder of its own."""
    saved = [(rank, run) for rank, node in sorted(present.items()) for run in node.runs]
    for (rank, run), (other_rank, other_run) in combinations(saved, 2):
        if rank != other_rank and run != other_run:
            return {rank: run, other_rank: other_run}
    return {}


class Judge:
    """Keeps the board of one room."""

    def __init__(self, room: Room, node: Node) -> None:
        self._room, self._node, self._roll = room, node, Roll(room, Presence)
        self._rounds: dict[str, Round] = {}
        self._board, self._written_at = Board(), 0.0
        self._main: int | None = None  # two nodes that both committed would keep overtaking each other
        self._has_news = False  # of any node, since the board was written
        self._lock, self._is_judging = threading.Lock(), False

    def step(self) -> bool:
        """Bring the board up to date, and return whether any round has changed."""
        self._has_news |= bool(self._roll.refresh())
        present = self._roll.records
        before, labels = dict(self._rounds), {label for node in present.values() for label in node.offers}
        try:
            for label in labels:
                self._rounds[label] = self._round(label)
        finally:
            self._is_judging = False
        self._rounds = {label: self._rounds[label] for label in sorted(labels)}
        have_ended = sum(node.is_finished is not None for node in present.values()) == self._node.nodes
        apart = self._board.apart or _saving_apart(present)
        board = Board(dict(self._rounds), have_ended and not labels, self._board.beat, apart)
        has_changed = board != self._board
        if has_changed or (self._has_news and time.monotonic() > self._written_at + RENEW_S):
            self._write(board)
        for old in {r.verdict for r in before.values()} - {"", *(r.verdict for r in board.rounds.values())}:
            self._room.discard(old)
        return has_changed

    def renew(self) -> None:
        """Show the nodes that a long judgement is under way, if one is. Another thread may call this."""
        if self._is_judging:
            self._write(None)

    def _write(self, board: Board | None) -> None:
        with self._lock:
            board = replace(board or self._board, beat=self._board.beat + 1)
            self._room.write("board", board)
            self._board, self._written_at, self._has_news = board, time.monotonic(), False

    def _round(self, label: str) -> Round:
        present = [self._roll.records.get(rank, Presence()) for rank in range(self._node.nodes)]
        answers, known = [node.offers.get(label) for node in present], self._rounds.get(label)
        # A node takes its answer back once it has the verdict.
        if (
            known
            and known.verdict
            and all(a in (None, b) for a, b in zip(answers, known.answers, strict=True))
        ):
            return known
        folders = sorted({folder for node in present for folder in node.folders.get(label, ())})
        if any(label in node.awaiting_all for node in present):
            are_running = (node.is_finished is None for node in present)
            answers = [
                WRITING if a == NOTHING and runs else a for a, runs in zip(answers, are_running, strict=True)
            ]
        waiting = Round(
            tuple(rank for rank, answer in enumerate(answers) if answer in (None, WRITING)),
            tuple(folders[:_MOST_FOLDERS]),
        )
        if waiting.waits_for:
            return waiting
        self._is_judging = True
        given = {
            rank: answer for rank, answer in enumerate(answers) if answer and answer not in WITHOUT_A_PART
        }
        found = self._room.read_all((part_name(label, *answer) for answer in given.items()), Part)
        parts = {rank: part for rank, part in zip(given, found, strict=True) if part}
        if len(parts) < len(given):  # a node is just changing its answer
            return replace(waiting, waits_for=tuple(sorted(given.keys() - parts.keys())))
        name = f"verdicts/{label}-{hashed_id(repr(answers))}"
        verdict = judge_parts(parts, self._absent(label, present, parts), label, self._room.key, self._main)
        self._room.write_privately(name, verdict)
        is_new = any(part.writer.attempt == self._node.attempt for part in parts.values())
        for save in verdict.saves if self._main is None and is_new else ():
            if save.reading.verified_at and not save.reading.findings:
                self._main = save.main
        return replace(waiting, answers=tuple(filter(None, answers)), verdict=name)

    def _absent(self, label: str, present: list[Presence], parts: dict[int, Part]) -> Absent:
        def saying(answer: str) -> tuple[int, ...]:
            return tuple(rank for rank, node in enumerate(present) if node.offers[label] == answer)

        writers = [part.writer for part in parts.values()]
        if not writers or writers[0].attempt == self._node.attempt:
            in_doubt = tuple(rank for rank in saying(NOTHING) if present[rank].is_finished is False)
        else:  # the ranks and the disks may have changed since
            in_doubt = tuple(sorted(set(range(writers[0].nodes)) - {writer.rank for writer in writers}))
        return Absent(saying(LOST), saying(UNRECOGNISED), in_doubt)
