"""Lets the nodes of a job take each step of their start together, or fail together."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Self

from msgspec import Struct

from ckptd import errors
from ckptd.errors import CkptdError, TryAgain, UsageError
from ckptd.events import log
from ckptd.mirror.remote.node_records import RENEW_S, Attempt, Attempts, Roll, is_overtaken
from ckptd.mirror.remote.pace import Pace
from ckptd.model.mirror import MirrorPlace
from ckptd.model.structs import replace
from ckptd.units import format_duration, format_nodes

JOIN, START = "join", "start"
_LEFT = "left"
# How often a waiting node looks whether it has been replaced.
_CHECK_S = 1.0
_QUIET_S = 5.0
_ERRORS = {
    kind.exit_code: kind
    for kind in (CkptdError, UsageError, errors.NoCheckpoints, errors.Damaged, errors.NoRoom, TryAgain)
}


class StartOver(Exception):
    """A node has been replaced before the job started, so all join another attempt."""


class Message(Struct, frozen=True):
    """What one node says at one step."""

    token: str
    nodes: int
    host: str
    step: str = JOIN
    beat: int = 0
    error: tuple[int, str] | None = None  # with its exit code
    disk: str = ""
    has_saves: bool = False
    has_more_to_send: bool = False
    # The save that it would resume from:
    identity: str = ""
    path: str = ""
    is_committed: bool = False
    is_known_whole: bool = False
    damaged: tuple[str, ...] = ()  # the identities of the saves that it has found so


class Outcome(Struct, frozen=True):
    """What all have said at one step, by rank. Node 0 writes it once."""

    messages: dict[int, Message]
    error: tuple[int, str] | None = None


class Meeting:
    """One node's part in one attempt. A node that does not show up is given `patience` seconds."""

    def __init__(self, place: MirrorPlace, rank: int, nodes: int, patience: float) -> None:
        self._place, self._attempts = place, Attempts(place)
        self._rank, self._nodes, self._patience = rank, nodes, patience
        self._own = Message(os.urandom(8).hex(), nodes, socket.gethostname())
        self._tokens: dict[int, str] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._has_written = False
        self.attempt = Attempt(0, "")
        self._enter(self.attempt)

    def __enter__(self) -> Self:
        threading.Thread(target=self._renew, daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._closed.set()
        if error is None or isinstance(error, StartOver | errors.MirrorUnreachable) or not self._has_written:
            return
        # The others need not wait for this node, and should know why.
        code = error.exit_code if isinstance(error, CkptdError) else TryAgain.exit_code
        text = str(error) if isinstance(error, CkptdError) else "it was stopped"
        with suppress(CkptdError):
            self._check_not_replaced()
            self._say(step=_LEFT, error=(code, text))

    def join(self, **fields: Any) -> list[Message]:
        """Return what all nodes say once they have arrived. Raises a CkptdError."""
        if self._rank:
            self._own = replace(self._own, **fields)
            outcome = self._wait_to_be_let_in()
        else:
            self._enter(self._attempts.open())
            self._say(**fields)
            outcome = self._collect(JOIN)
        self._tokens = {rank: message.token for rank, message in outcome.messages.items()}
        return self._messages_of(outcome)

    def gather(self, step: str, **fields: Any) -> list[Message]:
        """Return what all nodes say at this step. Raises a CkptdError or StartOver."""
        self._check_not_replaced()
        self._say(step=step, **fields)
        return self._messages_of(self._wait_for(step) if self._rank else self._collect(step))

    def discard_earlier_attempts(self) -> None:
        with suppress(CkptdError):
            self._attempts.discard_those_before(self.attempt)

    def _enter(self, attempt: Attempt) -> None:
        with self._lock:
            self.attempt, self._has_written = attempt, False
            self.room = self._attempts.room_of(attempt)
            self._roll = Roll(self.room, Message)

    def _say(self, **fields: Any) -> None:
        with self._lock:
            self._own = replace(self._own, beat=self._own.beat + 1, **fields)
            self._roll.write(self._rank, self._own)
            self._has_written = True

    def _renew(self) -> None:
        while not self._closed.wait(min(RENEW_S, self._patience / 4)):
            with suppress(CkptdError):
                if self._tokens:
                    self._check_not_replaced()
                    self._say()

    def _messages_of(self, outcome: Outcome) -> list[Message]:
        if outcome.error:
            self._has_written = False
            raise _ERRORS.get(outcome.error[0], CkptdError)(outcome.error[1])
        return [outcome.messages[rank] for rank in range(self._nodes)]

    def _check_not_replaced(self) -> None:
        other = self._roll.read(self._rank) if self._has_written else None
        if other and other.token != self._own.token:
            raise UsageError(
                f"a process on {other.host} has joined as node {self._rank} too, and takes this one's place; "
                "give each node a --node-rank of its own"
            )

    def _poll(self, look: Callable[[], Outcome | None], check: Callable[[], None]) -> Outcome:
        pace, checked_at = Pace(), time.monotonic()
        while not (outcome := look()):
            if time.monotonic() > checked_at + _CHECK_S:
                checked_at = time.monotonic()
                check()
            time.sleep(min(pace.next_pause(), _CHECK_S))
        return outcome

    def _collect(self, step: str) -> Outcome:
        """As node 0, wait for the message of every node, and publish them all."""
        began, has_logged = time.monotonic(), False
        heard_at = dict.fromkeys(range(self._nodes), began)

        def look() -> Outcome | None:
            nonlocal has_logged
            changed = self._roll.refresh()
            heard_at.update(dict.fromkeys(() if step == JOIN else changed, time.monotonic()))
            said = dict(self._roll.records)
            if any(said[rank].token != token for rank, token in self._tokens.items()):
                raise StartOver
            absent = [rank for rank in range(self._nodes) if rank not in said or said[rank].step != step]
            if absent and step == JOIN and not has_logged and time.monotonic() > began + _QUIET_S:
                has_logged = True
                log.info(f"waiting up to {format_duration(self._patience)} for {format_nodes(absent)}")
            late = [rank for rank in absent if time.monotonic() > heard_at[rank] + self._patience]
            error = self._error_among(said, step, late)
            return Outcome(said, error) if error or not absent else None

        outcome = self._poll(look, self._check_still_leads)
        self._check_still_leads()
        self.room.write(step, outcome)
        return outcome

    def _error_among(self, said: dict[int, Message], step: str, late: list[int]) -> tuple[int, str] | None:
        for rank, message in sorted(said.items()):
            if message.nodes != self._nodes:
                counts = (
                    f"node 0 has --nodes {self._nodes}, and node {rank} on {message.host} has {message.nodes}"
                )
                return UsageError.exit_code, f"{counts}; give all nodes the same number"
            if message.error and step != JOIN:  # one that has left by then may come back
                return message.error[0], f"node {rank} on {message.host} cannot start: {message.error[1]}"
        if not late:
            return None
        what = "did not join within" if step == JOIN else "fell silent for"
        return (
            TryAgain.exit_code,
            f"{format_nodes(late)} {what} {format_duration(self._patience)}, so none starts",
        )

    def _check_still_leads(self) -> None:
        if is_overtaken(self.room):
            self._has_written = False
            raise UsageError(
                f"another process has begun as node 0 in {self._place}, and takes this one's place; "
                "give each node a --node-rank of its own, and each job its own mirror"
            )

    def _wait_to_be_let_in(self) -> Outcome:
        """Join the latest attempt that has not started. One whose node 0 has died is followed by another."""
        began, has_logged = time.monotonic(), False
        why = f"node 0 has not come to {self._place}"

        def look() -> Outcome | None:
            nonlocal why
            outcome = self.room.read(JOIN, Outcome) if self.attempt.number else None
            own = outcome.messages.get(self._rank) if outcome else None
            if outcome and own and own.token == self._own.token:
                return outcome
            if outcome and outcome.error:
                why = f"node 0 has not come back since its last attempt failed ({outcome.error[1]})"
            elif outcome and self.room.read(START, Outcome):
                count = len(outcome.messages)
                why = f"the last attempt has started with {count} nodes, and node 0 has opened no other"
            elif self.attempt.number and not self._has_written:
                why = f"not all {self._nodes} nodes have come"
                self._say()
            if (outcome or not self.attempt.number) and follow():
                return look()
            return None

        def follow() -> bool:
            if (latest := self._attempts.latest()) and latest != self.attempt:
                self._check_not_replaced()
                self._attempts.check_is_exclusive(latest)
                self._enter(latest)
                return True
            return False

        def check() -> None:
            nonlocal has_logged
            self._check_not_replaced()
            follow()
            if time.monotonic() > began + self._patience + _CHECK_S:
                self._give_up(f"{why} within {format_duration(self._patience)}")
            if not has_logged and time.monotonic() > began + _QUIET_S:
                has_logged = True
                log.info(f"waiting up to {format_duration(self._patience)} for the other nodes")

        return self._poll(look, check)

    def _wait_for(self, step: str) -> Outcome:
        heard_at, last = time.monotonic(), None

        def check() -> None:
            nonlocal heard_at, last
            self._check_not_replaced()
            if is_overtaken(self.room):
                raise StartOver
            if (first := self._roll.read(0)) != last:
                heard_at, last = time.monotonic(), first
            if first and first.error and not self.room.read(step, Outcome):
                self._messages_of(
                    Outcome({}, (first.error[0], f"node 0 on {first.host} cannot start: {first.error[1]}"))
                )
            if time.monotonic() > heard_at + self._patience:
                self._give_up(f"node 0 fell silent for {format_duration(self._patience)}")

        return self._poll(lambda: self.room.read(step, Outcome), check)

    def _give_up(self, why: str) -> NoReturn:
        raise TryAgain(f"{why}, so this node does not start")
