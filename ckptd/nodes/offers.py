"""Offers this node's shares to node 0, answers its rounds, and records its verdicts."""

import itertools
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from ckptd.events import log_event
from ckptd.history.node_shares import as_ordinary, with_whole, without_whole
from ckptd.model.files import hashed_id
from ckptd.model.findings import State
from ckptd.nodes.local import LocalNode, OwnSave
from ckptd.nodes.messages import (
    LOST,
    NOTHING,
    UNRECOGNISED,
    WITHOUT_A_PART,
    WRITING,
    Board,
    Round,
    Verdict,
    part_name,
)
from ckptd.nodes.parts import PartReader
from ckptd.retention.node_shares import since_the_last_commit
from ckptd.store.state import entries_of
from ckptd.store.volumes import mount_of
from ckptd.units import format_count, format_size

_MOST_OFFERS = 20
_RANK = re.compile(r"(rank|shard|node|worker)[-_]?\d|(?<![\d.])0+(?![\d]|\.\d)", re.IGNORECASE)
# The outlines of the last few saves stay in memory, since a slow node may open another round for them.
_RECENT = 3


class _Offer(Struct):
    """This node's answer for one label, and the files that it is about."""

    since: float
    answer: str = WRITING
    files: dict[str, object] = {}
    digests: dict[str, str] = {}
    is_taken: bool = False  # a verdict that rests on it has been recorded


def _may_have_partners(own: OwnSave) -> bool:
    """Whether its files name a rank, and training has not gone on, so that other nodes may only be slow."""
    save = own.save
    if save.has_fixed_name or not any(_RANK.search(file.name) for file in save.candidate.members):
        return False
    series = own.plan.snapshot.series_named(save.candidate.name.series)
    return not (
        series
        and any(
            other.sequence > save.sequence or other.position > save.position
            for other in series.available
            if other.share
        )
    )


def _files_of(shares: Sequence[OwnSave]) -> dict[str, object]:
    """Return, by key, all that a node's answer depends on."""
    return {own.save.key: (own.save.candidate.members, own.save.rejected) for own in shares}


class Offers:
    """The open labels of one node. With `only_latest`, the saves from before the last commit can wait."""

    def __init__(self, local: LocalNode, only_latest: bool) -> None:
        self._local, self._only_latest = local, only_latest
        self._reader = PartReader(local.note_progress)
        self._open: dict[str, _Offer] = {}
        self._had: dict[str, None] = {}  # the labels of which it has had a share, the oldest first
        self._reopened: set[str] = set()
        self._has_been_idle = False  # it has had no share of a save, and has never had one
        self._has_a_main = False
        self.board = Board()
        self.is_finished: bool | None = None  # set once its trainer has ended, and the daemon has looked

    def reopen(self, label: str) -> None:
        """Have a save judged again, since its files are not as they were. Any thread may call this."""
        self._reopened.add(label)

    def step(self) -> bool:
        """Do what is due, and return whether anything has changed."""
        local, before, is_finished = self._local, self._local.presence, self.is_finished
        board = local.room.read("board", Board) or self.board
        if board != self.board:
            local.note_progress()
        has_news, self.board = board.rounds != self.board.rounds, board
        shares: dict[str, list[OwnSave]] = defaultdict(list)
        for own in sorted(local.saves(), key=lambda own: -own.save.sequence):
            shares[own.label].append(own)
        self._had |= dict.fromkeys(reversed(shares))
        own_attempt = (own for found in shares.values() for own in found if own.share.writer == local.node)
        self._has_a_main |= any(own.share.commit == "present" or own.share.is_alone for own in own_attempt)
        self._open_labels(shares)
        for label in list(self._open):
            self._follow(label, shares[label], is_finished is not None)
        self._say(shares, None)
        # The nodes must not each run after their own newest save.
        unread = [label for label in shares if label in self._open and self._open[label].answer == WRITING]
        for label in sorted(unread, key=lambda label: len(self._round(label).waits_for) or local.node.nodes):
            if shares[label] and self._read(label, shares[label], is_finished is not None):
                break
        self._say(shares, is_finished)
        self._reader.keep_only({*self._open, *list(self._had)[-_RECENT:]})
        return has_news or local.presence.offers != before.offers

    def _round(self, label: str) -> Round:
        return self.board.rounds.get(label, Round(()))

    def _open_labels(self, shares: dict[str, list[OwnSave]]) -> None:
        while self._reopened:
            label = self._reopened.pop()
            self._reader.keep_only(self._had.keys() - {label})
            self._open[label] = _Offer(time.monotonic())
        unjudged = [label for label, found in shares.items() if any(map(self._needs_a_verdict, found))]
        rank = self._local.node.rank
        asked = [label for label, asking in self.board.rounds.items() if rank in asking.waits_for]
        for label in (*unjudged[:_MOST_OFFERS], *asked):
            self._open.setdefault(label, _Offer(time.monotonic()))

    def _needs_a_verdict(self, own: OwnSave) -> bool:
        share, plan = own.share, own.plan
        if share.is_alone or (share.whole and share.commit == "present"):
            return False
        if share.was_judged_in(self._local.room.key):
            return bool(own.save.rejected) and own.save.as_whole.state is State.GOOD
        series = plan.snapshot.as_whole.series_named(own.save.candidate.name.series)
        if series and own.save.key in {save.key for save in since_the_last_commit(series)}:
            return True
        is_wanted = plan.mirror and own.save.key in {save.key for save in plan.mirror.unsent}
        # It waits until a save of this attempt has shown which node is the main one now.
        is_due = self._has_a_main or self.is_finished is not None
        return is_due and not self._only_latest and bool(is_wanted or not share.whole)

    def _follow(self, label: str, shares: Sequence[OwnSave], has_ended: bool) -> None:
        """Keep an answer true to the disk, and take the verdict that rests on it."""
        local, offer, asking = self._local, self._open[label], self._round(label)
        if offer.files != _files_of(shares):
            self._withdraw(label)
            offer = self._open[label] = _Offer(offer.since)
        if not shares:
            offer.answer = self._without_a_share(label, offer, has_ended)
        if asking.verdict and asking.answers[local.node.rank] == offer.answer:
            if verdict := local.room.read(asking.verdict, Verdict):
                self._take(verdict, shares, offer)
                # Until the daemon has seen the verdict, the save would be offered anew.
                if not any(map(self._needs_a_verdict, shares)):
                    self._withdraw(label)
                    self._has_been_idle = not self._had
            return
        for own in (own for own in shares if own.save.share and own.share.commit != "present"):
            if asking.waits_for and (own.share.whole or own.share.waits_for != asking.waits_for):
                local.change(own, partial(without_whole, waits_for=asking.waits_for))

    def _without_a_share(self, label: str, offer: _Offer, has_ended: bool) -> str:
        if label in self._had:
            return LOST
        local = self._local
        settle = mount_of(local.path).settle if local.policy.settle is None else local.policy.settle
        has_waited = has_ended or time.monotonic() >= offer.since + settle
        for folder in (local.path / name for name in self._round(label).folders):
            is_known = any(
                folder.name in p.snapshot.candidates and p.snapshot.path == folder.parent
                for p in local.daemon.plans()
            )
            if os.path.isdir(folder) and entries_of(folder) and not is_known:
                return UNRECOGNISED if has_waited else WRITING
        return NOTHING if has_waited or (self._has_been_idle and not self._had) else WRITING

    def _read(self, label: str, shares: Sequence[OwnSave], has_ended: bool) -> bool:
        """Send the part, and return False if its files are still being written."""
        if not (part := self._reader.part_of(shares, has_ended)):
            return False
        outlines = [outline for save in part.saves for outline in save.outlines]
        findings = [save.findings for save in part.saves]
        answer = hashed_id(repr([(outline.member, outline.digest) for outline in outlines] + findings))
        self._local.room.write_privately(part_name(label, self._local.node.rank, answer), part)
        digests = {outline.member.name: outline.digest for outline in outlines}
        self._open[label] = _Offer(self._open[label].since, answer, _files_of(shares), digests)
        return True

    def _withdraw(self, label: str) -> None:
        if (answer := self._open.pop(label).answer) not in WITHOUT_A_PART:
            self._local.room.discard(part_name(label, self._local.node.rank, answer))

    def _take(self, verdict: Verdict, shares: Sequence[OwnSave], offer: _Offer) -> None:
        local, rank = self._local, self._local.node.rank
        for own, judged in itertools.product(shares, verdict.saves):
            reading, is_main = judged.reading, judged.main == rank
            if own.save.key not in judged.keys.get(rank, ()):
                continue
            if own.share.commit == "present" and own.share.whole and (judged.is_alone or reading.findings):
                continue  # another node has only pruned its share
            if judged.is_alone:
                local.change(own, partial(as_ordinary, is_main=reading.description.has_weights))
                continue
            whole, digests = judged.whole, offer.digests
            local.change(
                own, partial(with_whole, whole=whole, reading=reading, is_main=is_main, digests=digests)
            )
            if is_main and not (offer.is_taken or reading.findings or reading.nonfinite):
                size, nodes = (
                    sum(member.size for member in whole.members),
                    format_count(len(judged.keys), "node"),
                )
                message = f"{format_size(size)} on {nodes}; checked: {', '.join(reading.checks)}"
                log_event("checked", own.save.full_path, message, step=own.save.step, bytes=size)
        offer.is_taken = True

    def _say(self, shares: dict[str, list[OwnSave]], is_finished: bool | None) -> None:
        local = self._local
        folders = {
            label: tuple(
                os.path.relpath(own.save.candidate.run / own.save.key, local.path)
                for own in shares[label]
                if own.save.candidate.is_folder
            )
            for label in self._open
        }
        offers = {label: offer.answer for label, offer in self._open.items()}
        ended = {} if is_finished is None else {"is_finished": is_finished}
        first = tuple(label for label in self._open if any(map(_may_have_partners, shares[label])))
        runs = {
            os.path.relpath(own.save.candidate.run, local.path)
            for own in itertools.chain(*shares.values())
            if own.share.writer == local.node and own.share.is_alone and own.save.description.has_weights
        }
        local.say(offers=offers, folders=folders, awaiting_all=first, runs=tuple(sorted(runs)), **ended)
