"""Hands tasks to worker processes, in several queues, so that a long read never holds up a short one."""

import functools
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from multiprocessing.connection import Connection

from ckptd.engine.throttle import Throttle
from ckptd.events import log_event
from ckptd.model.tasks import Archive, Guard, Probe, Read, Scrub, Sync, Task, TaskId, TaskResult, Upload
from ckptd.planner import reads

# With no byte read for this long, a worker is taken to hang.
HUNG_S = 300.0
_IDLE_S = 30.0
_LOOK_S = 0.1
_TINY_IN_A_BATCH = 50


@functools.cache
def _upload_throttle(rate: int | None) -> Throttle:
    """Return the one throttle of all uploads that have this limit, whichever volume they come from."""
    return Throttle(rate)


class _Worker:
    """A worker process, and the connection to it."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ckptd.daemon.worker_main", str(theirs.fileno())],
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


class _Queue:
    """Runs its tasks in order, on a worker that it starts when there is work and stops when idle."""

    def __init__(self, pool: "WorkerPool", throttles: list[Throttle]) -> None:
        self._pool, self._throttles = pool, throttles
        self.waiting: deque[Task] = deque()
        self.running: list[Task] = []
        self.cancel = threading.Event()
        self.worker: _Worker | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        pool = self._pool
        with suppress(OSError):  # its first task tries again, and reports it
            self.worker = _Worker()
        while not pool.is_closed:
            with pool.changed:
                timeout = _IDLE_S if self.worker else None
                if not pool.changed.wait_for(lambda: self.waiting or pool.is_closed, timeout):
                    self._stop_worker()
                if not self.waiting:
                    continue
                self.running = batch = self._take_batch()
                self.cancel.clear()
            results = self._run(batch)
            with pool.changed:
                pool.results += zip(batch, results, strict=False)
                self.running = []
            pool.wake()
        self._stop_worker()

    def _take_batch(self) -> list[Task]:
        """Take the next task, or several tiny reads, since a trip to the worker takes longer than one."""
        tiny_reads = list(takewhile(_is_tiny_read, islice(self.waiting, _TINY_IN_A_BATCH)))
        return [self.waiting.popleft() for _ in range(max(1, len(tiny_reads)))]

    def _run(self, batch: list[Task]) -> list[TaskResult]:
        """Return the results of the tasks that have ended before any cancellation."""
        task = batch[0]
        try:
            self.worker = self.worker or _Worker()
            channel = self.worker.channel
            channel.send((batch, self._pool.ray))
            while channel.poll(HUNG_S):
                match channel.recv():
                    case int(size):  # progress; the answer says whether to go on
                        self._wait_for_throttles(task, size)
                        channel.send(not self.cancel.is_set())
                    case str(warning):
                        log_event("warning", task.run, warning, warning=True)
                    case (list(results), int(size)):
                        self._wait_for_throttles(task, size)  # or many small tasks would pass in one burst
                        return results
            reason = f"no byte came for {HUNG_S:g} s"
        except (EOFError, OSError) as error:
            reason = f"its worker process died ({str(error) or 'killed, perhaps for lack of memory'})"
        self._stop_worker()
        return [TaskResult(error=reason)] if len(batch) == 1 else self._run_singly(batch)

    def _run_singly(self, batch: list[Task]) -> list[TaskResult]:
        """Run each task by itself, since any one of them may have ended the worker."""
        results: list[TaskResult] = []
        for task in batch:
            if self.cancel.is_set():
                break
            results += self._run([task])
        return results

    def _wait_for_throttles(self, task: Task, size: int) -> None:
        throttles = [*self._throttles, *([_upload_throttle(task.limit)] if isinstance(task, Upload) else [])]
        until = time.monotonic() + max(throttle.delay(size) for throttle in throttles)
        while (left := until - time.monotonic()) > 0 and not (
            self._pool.is_ending and isinstance(task, Upload)
        ):
            if self.cancel.wait(min(left, _LOOK_S)):
                return

    def _stop_worker(self) -> None:
        if self.worker:
            self.worker.stop()
            self.worker = None


class WorkerPool:
    """Runs tasks in worker processes, as the daemon's `TaskRunner`. It calls `wake` when one has ended."""

    def __init__(
        self, wake: Callable[[], None], limit: Throttle, scrub_limit: Throttle, ray: str | None
    ) -> None:
        self.wake, self.ray, self.is_closed = wake, ray, False
        self.changed = threading.Condition()
        self.results: list[tuple[Task, TaskResult]] = []
        self.is_ending = False  # after SIGTERM, uploads go at full speed
        self._limit, self._scrub_limit = limit, scrub_limit
        self._queues: dict[str, _Queue] = {}

    def assign(self, tasks: Sequence[Task], is_wanted: Callable[[TaskId], bool]) -> None:
        with self.changed:
            if self.is_closed:
                return
            started = self.running()
            for queue in self._queues.values():
                queue.waiting.clear()
                if queue.running and not any(is_wanted(task.id) for task in queue.running):
                    queue.cancel.set()
            for task in sorted(tasks, key=lambda task: task.priority):
                if task.id not in started:
                    self._queue(_queue_for(task)).waiting.append(task)
                if isinstance(task, Sync):  # an upload is likely to follow, so its worker starts meanwhile
                    self._queue(f"{Upload.kind} {task.place.root}")
            self.changed.notify_all()

    def _queue(self, name: str) -> _Queue:
        if name not in self._queues:
            self._queues[name] = _Queue(
                self, [self._limit, *([self._scrub_limit] if name == "scrub" else [])]
            )
        return self._queues[name]

    def collect(self) -> list[tuple[Task, TaskResult]]:
        with self.changed:
            results, self.results = self.results, []
        return results

    def running(self) -> set[TaskId]:
        with self.changed:
            return {
                *(task.id for queue in self._queues.values() for task in queue.running),
                *(task.id for task, _ in self.results),
            }

    def has_waiting_tasks(self) -> bool:
        with self.changed:
            return any(queue.waiting for queue in self._queues.values())

    def pids(self) -> list[int]:
        with self.changed:
            return [worker.process.pid for queue in self._queues.values() if (worker := queue.worker)]

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            for queue in self._queues.values():
                queue.waiting.clear()
                queue.cancel.set()
                if worker := queue.worker:
                    worker.process.kill()
            self.changed.notify_all()


def _is_tiny_read(task: Task) -> bool:
    return isinstance(task, Read) and reads.is_tiny(task.candidate)


def _queue_for(task: Task) -> str:
    """Return the name of the queue that the task belongs in."""
    if isinstance(task, Scrub):
        return "scrub"
    if isinstance(task, Sync | Upload):
        return f"{task.kind} {task.place.root}"  # a store that hangs holds up no other
    is_instant = isinstance(task, Probe) or (isinstance(task, Guard) and not task.bytes_needed)
    is_small = task.candidate.size <= reads.SMALL_BYTES and not isinstance(task, Archive)
    return "quick" if is_instant or is_small else "long"
