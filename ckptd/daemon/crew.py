"""Hands jobs to worker processes, in lanes, so that a long read never holds up a short one."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from ckptd.daemon.log import log_event
from ckptd.model.files import Candidate

LaneName = Literal["quick", "long", "scrub"]
JobId = tuple[str, Path, str, int]

# With no byte read for this long, a worker is taken to hang.
HUNG_S = 300.0
_IDLE_S = 30.0
# Up to this size, reading every byte costs little more than reading the structure.
SMALL_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Job:
    kind: str  # see `jobs`
    save: Candidate
    lane: LaneName
    arguments: tuple[Any, ...]
    order: tuple[float, ...] = ()
    may_start: bool = True
    is_urgent: bool = False  # worth doing even after SIGTERM

    @property
    def id(self) -> JobId:
        return self.kind, self.save.run, self.save.key, hash(self.save.members)


@dataclass(frozen=True, slots=True)
class Outcome:
    job: Job
    status: str  # done, failed or cancelled
    value: Any


def lane_for(size: int) -> LaneName:
    return "quick" if size <= SMALL_BYTES else "long"


class Throttle:
    """Bytes a second, shared by all who call it."""

    def __init__(self, rate: int | None) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def delay(self, size: int) -> float:
        if not self._rate:
            return 0.0
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.25) + size / self._rate
            return max(0.0, self._free_at - now)


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ckptd.daemon.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # a Ctrl-C is the daemon's to handle
                env={"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2", **os.environ},
            )
            self.channel = Connection(ours.detach())

    def stop(self) -> None:
        self.process.kill()
        self.channel.close()
        # A process that hangs in the kernel ignores even SIGKILL.
        threading.Thread(target=self.process.wait, daemon=True).start()


class _Lane:
    def __init__(self, crew: "Crew", throttles: list[Throttle]) -> None:
        self._crew, self._throttles = crew, throttles
        self.waiting: deque[Job] = deque()
        self.running: Job | None = None
        self.cancel = threading.Event()
        self.worker: _Worker | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        crew = self._crew
        while not crew.is_closed:
            with crew.changed:
                if not crew.changed.wait_for(
                    lambda: self.waiting or crew.is_closed, _IDLE_S if self.worker else None
                ):
                    self._dismiss()
                if not self.waiting:
                    continue
                self.running = job = self.waiting.popleft()
                self.cancel.clear()
                crew.started.add(job.id)
            outcome = Outcome(job, *self._run(job))
            with crew.changed:
                crew.outcomes.append(outcome)
                self.running = None
            crew.wake()
        self._dismiss()

    def _run(self, job: Job) -> tuple[str, Any]:
        try:
            self.worker = self.worker or _Worker()
            channel = self.worker.channel
            channel.send((job.kind, job.save, job.arguments))
            while channel.poll(HUNG_S):
                kind, value = channel.recv()
                if kind == "progress":
                    delay = max(throttle.delay(value) for throttle in self._throttles)
                    channel.send(not self.cancel.wait(delay))
                elif kind == "warning":
                    log_event("warning", job.save.run, value, warning=True)
                else:
                    return kind, value
            reason = f"no byte came for {HUNG_S:g} s"
        except (EOFError, OSError) as error:
            reason = f"its worker process died ({str(error) or 'killed, perhaps for lack of memory'})"
        self._dismiss()
        return "failed", reason

    def _dismiss(self) -> None:
        if self.worker:
            self.worker.stop()
            self.worker = None


class Crew:
    """A job is tried once. It is tried again only after `allow_retries`."""

    def __init__(self, wake: Callable[[], None], reads: Throttle, scrubs: Throttle) -> None:
        self.wake, self.is_closed = wake, False
        self.changed = threading.Condition()
        self.started: set[JobId] = set()
        self.outcomes: list[Outcome] = []
        self._throttles = {"quick": [reads], "long": [reads], "scrub": [reads, scrubs]}
        self._lanes: dict[str, _Lane] = {}

    def assign(self, jobs: Iterable[Job]) -> None:
        """Replaces all earlier assignments. A running job that is no longer among them is cancelled."""
        by_id = {job.id: job for job in sorted(jobs, key=lambda job: job.order)}
        with self.changed:
            for lane in self._lanes.values():
                lane.waiting.clear()
                if lane.running and lane.running.id not in by_id:
                    lane.cancel.set()
            for identifier, job in by_id.items() if not self.is_closed else ():
                if job.may_start and identifier not in self.started:
                    if job.lane not in self._lanes:
                        self._lanes[job.lane] = _Lane(self, self._throttles[job.lane])
                    self._lanes[job.lane].waiting.append(job)
            self.changed.notify_all()

    def collect(self) -> list[Outcome]:
        with self.changed:
            outcomes, self.outcomes = self.outcomes, []
            self.started -= {outcome.job.id for outcome in outcomes if outcome.status == "cancelled"}
        return outcomes

    def allow_retries(self) -> None:
        with self.changed:
            running = (lane.running for lane in self._lanes.values() if lane.running)
            self.started = {job.id for job in (*running, *(outcome.job for outcome in self.outcomes))}

    @property
    def is_busy(self) -> bool:
        with self.changed:
            return bool(self.outcomes) or any(lane.waiting or lane.running for lane in self._lanes.values())

    @property
    def pids(self) -> list[int]:
        with self.changed:
            return [worker.process.pid for lane in self._lanes.values() if (worker := lane.worker)]

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            for lane in self._lanes.values():
                lane.waiting.clear()
                lane.cancel.set()
                if worker := lane.worker:
                    worker.process.kill()
            self.changed.notify_all()
