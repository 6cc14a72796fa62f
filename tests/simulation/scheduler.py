"""Runs the threads of several processes one at a time, in an order that a seed decides, and on the clock."""

import math
import queue
import random
import threading
import traceback
from collections import deque
from types import SimpleNamespace

# Times of files are translated this coarsely while threads only wait, since each translation costs time.
_STAMP_S = 0.5


class Process:
    """A group of threads that are killed together. Its first thread handles its signals."""

    def __init__(self):
        self.is_killed, self.main, self.pending_signals = False, None, []


class _Strand:
    def __init__(self, process):
        self.process, self.is_ready, self.deadline = process, lambda: True, math.inf
        self.turn = threading.Lock()
        self.turn.acquire()


class Scheduler:
    def __init__(self, clock):
        self._clock, self._chance = clock, random.Random(0)
        self._running, self._waiting = _Strand(Process()), []
        self._stamped_at = 0.0
        self.bugs = []  # the tracebacks of threads that died

    @property
    def process(self):
        return self._running.process

    def wait(self, is_ready=lambda: False, seconds=None):
        """Let other threads run until the condition holds or the time is up. Return whether it holds."""
        own = self._running
        signals = own.process.pending_signals if own is own.process.main else ()
        own.is_ready = (lambda: signals or is_ready()) if own is own.process.main else is_ready
        own.deadline = math.inf if seconds is None else self._clock.elapsed + seconds
        deadline = own.deadline
        self._waiting.append(own)
        self._pass_on()
        own.turn.acquire()
        if signals:
            signals.pop(0)()
            return self.wait(is_ready, None if seconds is None else deadline - self._clock.elapsed)
        return bool(is_ready())

    def sleep(self, seconds):
        self.wait(seconds=seconds)

    def start(self, work, process=None):
        strand = _Strand(process or self.process)
        strand.process.main = strand.process.main or (process and strand)

        def run():
            strand.turn.acquire()
            try:
                work()
            except BaseException:
                self.bugs.append(traceback.format_exc(-6))
            self._pass_on()

        self._waiting.append(strand)
        threading.Thread(target=run, daemon=True).start()

    def _pass_on(self):
        self._waiting = [strand for strand in self._waiting if not strand.process.is_killed]
        while True:
            now = self._clock.elapsed
            if ready := [strand for strand in self._waiting if now >= strand.deadline or strand.is_ready()]:
                break
            self._advance(min(strand.deadline for strand in self._waiting) - now + 1e-6)
        self._running = self._chance.choice(ready)
        self._waiting.remove(self._running)
        self._running.turn.release()

    def _advance(self, seconds):
        if self._clock.elapsed + seconds < self._stamped_at + _STAMP_S:
            self._clock.advance_unstamped(seconds)
        else:
            self._clock.advance(seconds)
            self._stamped_at = self._clock.elapsed


def modules_for(scheduler):
    """Return stand-ins for `threading` and `queue` whose waits go through the scheduler."""

    class Thread:
        def __init__(self, target, args=(), daemon=False):
            self._work, self.ident, self._has_ended = lambda: target(*args), None, False

        def start(self):
            self.ident = 1
            scheduler.start(self._run)

        def _run(self):
            try:
                self._work()
            finally:
                self._has_ended = True

        def is_alive(self):
            return bool(self.ident) and not self._has_ended

        def join(self, timeout=None):
            scheduler.wait(lambda: self._has_ended, timeout)

    class Event(threading.Event):
        def wait(self, timeout=None):
            return self.is_set() or scheduler.wait(self.is_set, timeout)

    class Lock:
        is_held = False

        def __enter__(self):
            if self.is_held:
                scheduler.wait(lambda: not self.is_held)
            self.is_held = True

        def __exit__(self, *_):
            self.is_held = False

    class Condition:
        """It needs no lock, since nothing else runs until its holder waits."""

        __enter__ = __exit__ = notify_all = lambda *_: None
        wait_for = staticmethod(scheduler.wait)

    class SimpleQueue:
        def __init__(self):
            self._items = deque()
            self.put = self._items.append

        def empty(self):
            return not self._items

        def get(self, timeout=None):
            scheduler.wait(lambda: self._items, timeout)
            return self.get_nowait()

        def get_nowait(self):
            if not self._items:
                raise queue.Empty
            return self._items.popleft()

    own = {"Thread": Thread, "Event": Event, "Lock": Lock, "Condition": Condition}
    return SimpleNamespace(**vars(threading) | own), SimpleNamespace(
        SimpleQueue=SimpleQueue, Empty=queue.Empty
    )
