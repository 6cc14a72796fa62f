"""Runs one node's daemon, and beside it the threads that speak to the other nodes."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ckptd.config.settings import Watch
from ckptd.engine.thread_deaths import describe_bug
from ckptd.errors import CkptdError
from ckptd.events import log_event
from ckptd.mirror.remote.node_records import RENEW_S, SILENT_S, Request, is_overtaken
from ckptd.mirror.remote.pace import Pace
from ckptd.model.nodes import NodeMarker
from ckptd.model.own_files import PAUSE_FILE
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.nodes.judge import Judge
from ckptd.nodes.local import Daemon, LocalNode
from ckptd.nodes.offers import Offers
from ckptd.nodes.sender import Sender
from ckptd.store.node_marker import write_marker
from ckptd.units import format_duration

_TICK_S, _IDLE_TICK_S = 0.05, 0.25
# A node whose trainer has failed, and which has nothing to send, waits no longer for the others.
_AFTER_A_FAILURE_S = 10.0


class Service(Daemon, Protocol):
    """The daemon as `exec` runs it."""

    @property
    def is_mirror_behind(self) -> bool: ...

    @property
    def has_crashed(self) -> bool: ...

    @property
    def scanned_at(self) -> float:
        """When the last full scan began whose plans are made."""

    @property
    def drain_s(self) -> float: ...

    def run(self) -> object: ...

    def snapshots(self) -> Iterable[RunSnapshot]: ...

    def announce(self, problem: Problem) -> None: ...

    def finish(self) -> None: ...

    def terminate(self) -> None: ...


class NodeCompanion:
    """Serves one room. It is a `Companion` of `exec`, and calls `on_replaced` if the job has moved on."""

    def __init__(
        self,
        path: Path,
        policy: Watch,
        marker: NodeMarker,
        service: Service,
        on_replaced: Callable[[], None],
        only_latest: bool = False,
    ) -> None:
        self._service, self._marker, self._on_replaced = service, marker, on_replaced
        self._local = LocalNode(path, policy, marker, service)
        self._offers = Offers(self._local, only_latest)
        self._sender = Sender(self._local, self._offers.reopen)
        self._judge = None if marker.node.rank else Judge(self._local.room, marker.node)
        self._stopped = threading.Event()
        self._stirred = 0  # rises whenever a thread has found something new
        self._is_ending, self._signals, self._terminated_at = False, 0, 0.0
        self._complaint, self._has_failed = "", False
        self._has_paused = False
        self.has_finished = False  # its trainer has exited with 0
        self.is_replaced = False

    @property
    def is_mirror_behind(self) -> bool:
        return self._service.is_mirror_behind

    @property
    def has_crashed(self) -> bool:
        return self._has_failed or self._service.has_crashed

    def snapshots(self) -> Iterable[RunSnapshot]:
        return self._service.snapshots()

    def announce(self, problem: Problem) -> None:
        self._service.announce(problem)

    def finish(self) -> None:
        self._is_ending = True

    def terminate(self) -> None:
        self._terminated_at = self._terminated_at or time.monotonic()
        self._is_ending = self._sender.is_in_a_hurry = True
        self._signals += 1

    def run(self) -> None:
        daemon = threading.Thread(target=self._service.run, daemon=True)
        steps = [self._follow_the_board, self._sender.step, *([self._judge.step] if self._judge else [])]
        threads = [threading.Thread(target=self._repeat, args=(step,), daemon=True) for step in steps]
        for thread in (daemon, *threads, threading.Thread(target=self._keep_up, daemon=True)):
            thread.start()
        try:
            while not self._is_ending and daemon.is_alive():
                time.sleep(_IDLE_TICK_S)
            self._wait_for_the_others()
            self._end(daemon)
        finally:
            self._stopped.set()

    def _repeat(self, step: Callable[[], bool]) -> None:
        pace = Pace()
        while not self._stopped.is_set():
            seen = self._what_is_known()
            try:
                if step():
                    self._stirred += 1
            except (CkptdError, OSError) as error:
                self._complain(f"the other nodes cannot be reached, and it is tried again: {error}")
            except Exception as error:  # the next save may go better, and the job would run on unprotected
                self._has_failed = True
                self._complain(f"{describe_bug(error)}; please report this as a bug")
            until = time.monotonic() + pace.next_pause()
            while self._what_is_known() == seen and (left := until - time.monotonic()) > 0:
                if self._stopped.wait(min(left, _IDLE_TICK_S)):
                    return
            if self._what_is_known() != seen:
                pace.hurry()
                self._stopped.wait(_TICK_S)

    def _follow_the_board(self) -> bool:
        has_changed = self._offers.step()
        if self._offers.board.apart and not self._has_paused:
            self._pause_deletion(self._offers.board.apart)
        return has_changed

    def _pause_deletion(self, apart: dict[int, str]) -> None:
        """Keep all saves, since runs that are pruned one by one may be left with no step in common."""
        path = self._local.path
        (path / PAUSE_FILE).touch()
        self._has_paused = True
        where = " and ".join(f"node {rank} into {path / run}" for rank, run in apart.items())
        message = (
            f"the nodes save into different folders, {where}. These are mirrored as separate runs, "
            "so the job cannot resume from them, and deletion is paused"
        )
        fix = f"let all nodes use one folder, with the rank in each file's name; then remove {PAUSE_FILE}"
        problem = Problem(ProblemCode.UNRECOGNISED, str(path), message, fix)
        log_event("problem", path, f"{problem.code}: {message}. Fix: {fix}", warning=True)
        self.announce(problem)

    def _what_is_known(self) -> object:
        return self._stirred, [plan.snapshot for plan in self._service.plans()]

    def _complain(self, message: str) -> None:
        if message != self._complaint:
            self._complaint = message
            log_event("warning", self._local.path, message, warning=True)

    def _keep_up(self) -> None:
        """Renew what shows this node to be at work, and look whether the job has started without it."""
        while not self._stopped.wait(RENEW_S):
            with suppress(OSError):
                write_marker(self._local.path, self._marker)
            with suppress(CkptdError):
                if not self.is_replaced and is_overtaken(self._local.room):
                    self.is_replaced = True
                    self._on_replaced()
                self._local.say()
                if self._judge:
                    self._judge.renew()

    def _wait_for_the_others(self) -> None:
        """Wait until the last saves are judged and, unless this node commits them, are in the mirror."""
        began, offers = time.time(), self._offers
        self._local.note_progress()
        self._service.hint(None)
        if not self._wait_until(lambda: self._service.scanned_at >= began):
            return
        offers.is_finished = self.has_finished
        self._stirred += 1
        if self._wait_until(lambda: offers.board.is_over):
            self._wait_until(self._has_sent_all)

    def _has_sent_all(self) -> bool:
        if self._sender.request.is_last:
            return True
        if any(own.share.is_main for own in self._local.saves()):
            return all(own.share.is_main for own in self._sender.uncommitted)
        # The main node may take a save for good that this one does not, as after `ckptd accept` there.
        return not any(
            own.share.was_judged_in(self._marker.room) and own.share.commit == "none"
            for own in self._local.saves()
        )

    def _wait_until(self, is_done: Callable[[], bool]) -> bool:
        while not is_done():
            is_needed = self.has_finished or self._signals or self._sender.uncommitted
            patience = SILENT_S if is_needed or self._offers.board.rounds else _AFTER_A_FAILURE_S
            if self._is_out_of_time():
                return False
            if time.monotonic() > self._local.heard_at + patience:
                message = f"the other nodes have shown no progress for {format_duration(patience)}"
                log_event("warning", self._local.path, f"{message}, so this one ends", warning=True)
                return False
            time.sleep(_TICK_S)
        return True

    def _is_out_of_time(self) -> bool:
        is_late = self._signals and time.monotonic() > self._terminated_at + self._service.drain_s
        return bool(is_late) or self._signals > 1 or self.is_replaced

    def _end(self, daemon: threading.Thread) -> None:
        passed_on = 0
        if not self._signals:
            self._service.finish()
        while daemon.is_alive():
            wanted = 2 if self._is_out_of_time() else self._signals
            for _ in range(passed_on, wanted):
                self._service.terminate()
            passed_on = max(passed_on, wanted)
            daemon.join(_TICK_S)
        if any(own.share.is_main for own in self._local.saves()):
            with suppress(CkptdError):
                self._local.room.write("request", Request("", is_last=True))
