"""Brings all nodes of a job to the same save on their disks, before any of them starts its trainer."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from ckptd.commands.annotate import reject
from ckptd.errors import Damaged, TryAgain, UsageError
from ckptd.events import log
from ckptd.job.end import confirm_ends
from ckptd.job.start import ExecRequest, Team, choose_start, record_shares, repair_for_start
from ckptd.mirror.restore.mirrored_target import MirroredTarget
from ckptd.mirror.restore.records import note_resumed
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.findings import State
from ckptd.model.nodes import Node, NodeMarker
from ckptd.model.structs import replace
from ckptd.nodes.meeting import START, Meeting, Message, StartOver
from ckptd.resume.hold_and_verify import Choice
from ckptd.resume.launches import SeriesRef
from ckptd.resume.repair import Repair
from ckptd.resume.select_series import SeveralRuns
from ckptd.resume.target import Target, locate, resolved
from ckptd.store import journal
from ckptd.store.node_marker import remove_marker, write_marker
from ckptd.store.status_file import kernel_id
from ckptd.units import format_count, format_nodes

_MOST_ATTEMPTS, _MOST_CATCH_UPS, _MOST_CHOICES = 10, 3, 5
# With more saves than this and no commit, a start from scratch would give up real work.
_MOST_GIVEN_UP = 3
_IF_THEY_ARE_RANKS = (
    "But if each is one node's, the job needs them all. Then move their files into one folder, "
    "with the rank in each name, and let the trainer save there"
)


class Agreed(Struct, frozen=True):
    """What the trainer of this node starts with."""

    target: Target
    choice: Choice | None
    marker: NodeMarker


class Daemons(Protocol):
    """The work that an agreement leaves to a daemon. Each call returns when that has ended."""

    def catch_up(self, marker: NodeMarker) -> None:
        """Commit, with the other nodes, what the disks have from the last attempt."""

    def send_whole_saves(self) -> None:
        """Send what this disk has in full and the mirror lacks, as `run --once` would."""


class Agreement:
    """Takes this node through the start."""

    def __init__(self, request: ExecRequest, team: Team, daemons: Daemons) -> None:
        assert request.query.mirror
        self._request, self._team, self._daemons = request, team, daemons
        self._path, self._place = resolved(request.path), request.query.mirror

    def reach(self, holds: ExitStack, guard: Callable[[Target, Choice], None]) -> Agreed:
        """Return once every node is ready. Raises a CkptdError, and then no node starts."""
        team = self._team
        for _ in range(_MOST_ATTEMPTS):
            with suppress(StartOver), Meeting(self._place, team.rank, team.nodes, team.patience) as meeting:
                return self._reach_in(meeting, holds, guard)
            log.info("a node has been replaced, so all join again")
        raise TryAgain("nodes keep being replaced before the job has started")

    def _reach_in(
        self, meeting: Meeting, holds: ExitStack, guard: Callable[[Target, Choice], None]
    ) -> Agreed:
        record_shares(self._request)
        # This also tells the state folder which of its shares are committed by now.
        has_saves = bool(self._compared().target.runs)
        joined = meeting.join(disk=_disk_of(self._path), has_saves=has_saves)
        _check_disks_differ(joined)
        node = Node(meeting.attempt.name, self._team.rank, self._team.nodes)
        if any(message.has_saves for message in joined):
            self._catch_up(meeting, node)
        target, choice = self._choose_together(meeting, holds)
        repair_for_start(target, self._request, choice, moves_shares=True)
        if choice and choice.checkpoint.origin:  # a guard copy is back in the run by now
            choice = self._choose(target, holds)
        if choice:
            guard(target, choice)
        record_shares(self._request)
        marker = self._marked(NodeMarker(node, meeting.room.below("training").key))
        meeting.gather(START)
        if not node.rank:
            meeting.discard_earlier_attempts()
        return Agreed(target, choice, marker)

    def _catch_up(self, meeting: Meeting, node: Node) -> None:
        """Commit the save that the job needs. A rejection that one node brings may make that another."""
        for count in range(_MOST_CATCH_UPS):
            room = meeting.room.below(f"catching-up-{count}")
            self._daemons.catch_up(self._marked(NodeMarker(node, room.key)))
            remove_marker(self._path)
            self._check_nothing_is_given_up(mirrored := self._compared())
            said = meeting.gather(f"caught-up-{count}", has_more_to_send=_has_more_to_send(mirrored))
            if not any(message.has_more_to_send for message in said):
                return

    def _marked(self, marker: NodeMarker) -> NodeMarker:
        try:
            write_marker(self._path, marker)
        except OSError as error:
            raise TryAgain(f"cannot write {error.filename}: {error.strerror}") from None
        return marker

    def _compared(self) -> MirroredTarget:
        query = self._request.query
        target = locate(self._path, query.options)
        if target.key:
            raise UsageError(f"{self._path} is one save; with --nodes, give the folder of the run")
        confirm_ends(target)
        mirrored = MirroredTarget(target, self._place, query.options, query.reader)
        mirrored.check_is_of_this_path()
        mirrored.compare()
        return mirrored

    def _check_nothing_is_given_up(self, mirrored: MirroredTarget) -> None:
        """Raise if a whole save lies on the disks and not in the mirror, or if all work would be lost."""
        shares = _shares_in(mirrored.target)
        for save in shares:
            compared = mirrored.runs.get(save.candidate.run)
            is_ahead = not compared or save.key in compared.comparison.ahead
            if is_ahead and save.as_whole.may_be_usable:
                raise TryAgain(
                    f"{save.full_path} is later than all in {self._place}, and could not be committed; "
                    "try again, or run `ckptd accept` or `ckptd reject` on it on every node"
                )
        if _has_commits(mirrored) or self._request.allow_fresh_start:
            return
        is_a_beginning = len(shares) <= _MOST_GIVEN_UP and all(
            save.as_whole.state in (State.WRITING, State.INCOMPLETE) and not save.ever_whole
            for save in shares
        )
        if not is_a_beginning:
            raise Damaged(
                f"{self._place} has no save, and none of the {format_count(len(shares), 'save')} of which "
                f"{self._path} has a share is usable; see `ckptd ls`\n"
                "To start from scratch all the same, pass --allow-fresh-start"
            )

    def _choose_together(self, meeting: Meeting, holds: ExitStack) -> tuple[Target, Choice | None]:
        sent_again: set[str] = set()
        sent_back: set[str] = set()
        for count in range(_MOST_CHOICES):
            mirrored, choice, failure = self._compared(), None, None
            if not _has_commits(mirrored):
                self._set_shares_aside(mirrored.target)
            try:
                choice = self._choose(mirrored.target, holds, is_tentative=True)
            except Damaged as error:  # another node may have what this one lacks
                failure = error
            except SeveralRuns as error:
                raise UsageError(f"{error}\n{_IF_THEY_ARE_RANKS}") from None
            mirrored.relist()
            said = meeting.gather(f"choice-{count}", **_what_to_say(mirrored, choice))
            chosen = [message.identity for message in said]
            damaged = {identity for message in said for identity in message.damaged} & set(chosen)
            # A rejection may have made a save wanted again that the mirror has pruned.
            pruned = {m.identity for m in said if m.is_known_whole and not m.is_committed} - sent_back
            if failure and not (damaged or pruned):
                raise failure
            if len(set(chosen)) == 1:
                if choice and (run := self._compared().runs.get(choice.run.path)):
                    note_resumed(run)
                return mirrored.target, choice
            if not (damaged or pruned):
                raise self._disagreement(said)
            own = chosen[self._team.rank]
            if choice and own in damaged & sent_again:
                self._pass_over(mirrored.target, choice)
            elif choice and own in damaged | pruned and chosen.index(own) == self._team.rank:
                path = choice.checkpoint.path
                why = (
                    f"another node has found {path} damaged" if own in damaged else f"the mirror lacks {path}"
                )
                log.warning(f"{why}, so it is sent again")
                self._daemons.send_whole_saves()
            sent_again |= damaged
            sent_back |= pruned
            meeting.gather(f"mended-{count}")
        raise TryAgain(
            "a node keeps finding a save damaged; check its network, and the mirror with `ckptd doctor`"
        )

    def _pass_over(self, target: Target, choice: Choice) -> None:
        """Reject a save that is sound on this disk, since another node cannot get a sound copy of it."""
        save, why = choice.checkpoint, "another node kept finding it damaged"
        choice.release()
        reject(Target(save.full_path, target.catalog, save.key), self._request.query.reader, None, (), why)
        log.warning(f"rejected {save.full_path}, since {why}; `ckptd accept` takes that back")

    def _choose(self, target: Target, holds: ExitStack, is_tentative: bool = False) -> Choice | None:
        target.catalog.scan()
        query = replace(self._request.query, is_tentative=is_tentative)
        if choice := choose_start(target, replace(self._request, query=query), None):
            choice.held_until(holds)
        return choice

    def _set_shares_aside(self, target: Target) -> None:
        repair = Repair(target, self._request.query.reader, allow_fresh_start=True, moves_shares=True)
        for ref in {SeriesRef(save.candidate.run, save.candidate.name.series) for save in _shares_in(target)}:
            for change in repair.around(ref, None):
                log.warning(str(change))

    def _disagreement(self, said: Sequence[Message]) -> Damaged | TryAgain:
        ranks: dict[str, list[int]] = {}
        for rank, message in enumerate(said):
            ranks.setdefault(message.identity, []).append(rank)
        listed = "; ".join(f"{format_nodes(r)} from {said[r[0]].path or 'scratch'}" for r in ranks.values())
        differ = f"the nodes would not start from the same save: {listed}"
        if strays := [rank for rank, m in enumerate(said) if m.identity and not m.is_committed]:
            return Damaged(
                f"{differ}\nThe save of node {strays[0]} is not in the mirror. If it is whole, "
                "send it from there with `ckptd run --once PATH --mirror URL`. Otherwise move it away"
            )
        return TryAgain(f"{differ}; try again")


def _shares_in(target: Target) -> list[Checkpoint]:
    return [save for run in target.runs for save in run.snapshot().candidates.values() if save.share]


def _has_more_to_send(mirrored: MirroredTarget) -> bool:
    """Whether the disk has a share of an uncommitted save that is later than every usable one."""
    return any(
        save.share and save.as_whole.may_be_usable and save.key not in run.comparison.mirrored
        for run in mirrored.runs.values()
        for series in run.comparison.together
        for save in takewhile(lambda other: not other.usable, series.available)
    )


def _has_commits(mirrored: MirroredTarget) -> bool:
    return any(listing.commits or listing.damaged for listing in mirrored.contents.runs.values())


def _what_to_say(mirrored: MirroredTarget, choice: Choice | None) -> dict[str, object]:
    commits = [
        (commit, run.note_of(name))
        for run in mirrored.contents.runs.values()
        for name, commit in run.commits.items()
    ]
    own = (save for run in mirrored.target.runs for save in run.snapshot().checkpoints.values())
    damaged = {commit.identity for commit, note in commits if note.damage}
    damaged |= {c.manifest.baseline.identity for c in own if c.state is State.CORRUPT and c.manifest.baseline}
    save = choice.checkpoint if choice else None
    # One that was accepted with damaged bytes has no identity.
    identity = (save.manifest.identity or save.manifest.signature or save.path) if save else ""
    return {
        "identity": identity,
        "path": save.path if save else "",
        "is_committed": any(commit.identity == identity for commit, _ in commits),
        "is_known_whole": bool(choice and _is_known_whole(choice)),
        "damaged": tuple(sorted(damaged)),
    }


def _is_known_whole(choice: Choice) -> bool:
    """Whether it cannot be a mere share: the nodes have judged it together, or it came from a mirror."""
    save = choice.checkpoint
    return bool(save.manifest.share and save.manifest.share.is_alone) or any(
        entry.event == "restored" and entry.names == save.names and entry.time >= save.written
        for entry in journal.read(choice.run.state)
    )


def _disk_of(path: Path) -> str:
    """Return what two nodes have in common only if they save into the very same folder."""
    there = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    info = os.stat(there)
    return f"{kernel_id()} {info.st_dev} {info.st_ino} {path.relative_to(there)}"


def _check_disks_differ(joined: Sequence[Message]) -> None:
    first: dict[str, int] = {}
    for rank, message in enumerate(joined):
        if (other := first.setdefault(message.disk, rank)) != rank:
            raise UsageError(
                f"nodes {other} and {rank} save into the same folder; leave out --nodes on a shared disk"
            )
