"""Runs the real ckptd in this process and on one thread. Only `cluster.py` also calls its code."""

import importlib
import logging
import os
import pkgutil
import queue
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from types import SimpleNamespace

import psutil
from support.driving import InlineRunner, cli
from support.interrupting import interrupt_at
from support.stepping import SteppedDaemon

import ckptd
from simulation.errors import require

_MOST_PASSES = 300
_LONGEST_WAIT_S = 1200
_LONGEST_SETTLE_S = 100

MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(ckptd.__path__, "ckptd.")
    if not module.name.startswith(("ckptd.torch", "ckptd.__main__")) and "bucket" not in module.name
]
_deferred = []  # threads that were started and have not run


class _Thread:
    """Runs from start to end when it is first waited for."""

    def __init__(self, target, args=(), daemon=False):
        self._work, self.ident = lambda: target(*args), None

    def start(self):
        self.ident = 1
        _deferred.append(self)

    def is_alive(self):
        return self in _deferred

    def join(self, timeout=None):
        if self.is_alive():
            _deferred.remove(self)
            self._work()


class _Event(threading.Event):
    def wait(self, timeout):
        if not self.is_set():
            time.sleep(timeout)
        return self.is_set()


class _Requests(queue.SimpleQueue):
    """While the daemon's main thread waits for a request, the loop that it has just started runs."""

    def get(self, timeout):
        if self.empty():
            _deferred[-1].join()
        return self.get_nowait()


class Pool:
    def __init__(self, threads):
        pass

    def submit(self, work, item):
        future = Future()
        try:
            future.set_result(work(item))
        except Exception as error:
            future.set_exception(error)
        return future

    def shutdown(self, cancel_futures):
        pass


class _Workers(InlineRunner):
    """Stands in for the worker processes of `run --once` and `exec --watch`."""

    def __init__(self, wake, *_):
        super().__init__()
        self._wake, self._passes, self._began, self.is_ending = wake, 0, time.monotonic(), False

    def has_waiting_tasks(self):
        return False

    def pids(self):
        return []

    def close(self):
        pass

    def assign(self, tasks, is_wanted):
        self._passes += 1
        is_in_time = self._passes < 2 * _MOST_PASSES and time.monotonic() < self._began + _LONGEST_WAIT_S
        require(is_in_time, 7, "the command does not end")
        super().assign(tasks, is_wanted)
        while self.waiting:
            self.finish()
            self._wake()


class _Trainer:
    """Stands in for the child process of `exec`."""

    train = None  # takes the resume path, and returns the exit code

    def __init__(self, *_):
        self.marker, self.stop_signals = "", set()
        self.processes = SimpleNamespace(find=list, end=lambda _: True)

    def start(self, command, environment):
        self._path = environment.get("CKPTD_RESUME")

    def wait(self):
        return _Trainer.train(self._path)

    def close(self):
        pass


class _Log(logging.Handler):
    """Passes on what the daemon says of the saves that it deletes."""

    say = None

    def emit(self, record):
        fields = getattr(record, "fields", {})
        if fields.get("event") in ("deleted", "deleted-in-mirror", "warning"):
            _Log.say(f"{fields['event']} {fields['path']}: {record.getMessage()}")


def _listen():
    log = logging.getLogger("ckptd")
    log.handlers, log.propagate = [_Log()], False
    log.setLevel(logging.INFO)


def install(is_refused, say):
    """Take threads and other processes out of ckptd. It may not touch a path for which `is_refused` holds."""
    one_thread = SimpleNamespace(**vars(threading) | {"Thread": _Thread, "Event": _Event})
    for module in MODULES:
        if hasattr(module, "threading"):
            module.threading = one_thread
    ckptd.daemon.service.queue = SimpleNamespace(SimpleQueue=_Requests, Empty=queue.Empty)
    ckptd.daemon.loop.WorkerPool = _Workers
    ckptd.planner.reads.TINY_BYTES = 0  # the saves stand for ones of a real size
    ckptd.daemon.resources._gpus = lambda _: ()
    ckptd.verify.executor.ThreadPoolExecutor = Pool
    ckptd.job.exec.ChildProcess = _Trainer
    psutil.process_iter = lambda *_: ()
    _Log.say = say
    _listen()

    def refuse(event, arguments):
        if event in ("open", "os.rename") and is_refused(path := str(arguments[event == "os.rename"])):
            raise PermissionError(13, "Permission denied", path)

    sys.addaudithook(refuse)


def command(*arguments, train=None):
    """Run a command line. `train` plays the trainer of `exec`."""
    _Trainer.train = train
    result = cli(*arguments)
    _deferred.clear()
    _listen()
    return result


def kill_during(work, position, once_in):
    """Do the work in a child, which gets SIGKILL at that change to a filesystem, or else at its end.

    The changes are counted from the first to a path that has `once_in` in it.
    """
    is_counting = False

    def begin_counting(event, arguments):
        nonlocal is_counting
        is_change = event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and not is_counting and once_in in str(arguments[:2]):
            is_counting = True
            interrupt_at(position, "crash")

    if not (child := os.fork()):
        try:
            sys.addaudithook(begin_counting)
            work()
            os.kill(os.getpid(), signal.SIGKILL)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)
    require(os.WIFSIGNALED(os.waitpid(child, 0)[1]), 7, "ckptd failed before it was killed")


class Daemon(SteppedDaemon):
    """A daemon with the default `settle`, whose passes take time."""

    def __init__(self, path, rules, settings):
        super().__init__(path, {"settle": None} | settings)
        self.rules = rules
        self._reconciler.volume.watched_since = time.time()

    @property
    def problems(self):
        return self._reconciler.report.problems

    def make_pass(self, rescan=True):
        time.sleep(0.05)
        super().make_pass(rescan)

    def finish_task(self, which):
        if self.pending:
            self.finish(which % len(self.pending))

    def catch_up(self, tasks_in_a_pass=100):
        """Work until nothing is left to do and all saves have settled."""
        for count in range(_MOST_PASSES):
            self.make_pass(rescan=not count)
            for _ in self.pending[:tasks_in_a_pass]:
                self.finish(0)
            if not self.has_work:
                if (settling := self._reconciler.changes_at - time.time()) > _LONGEST_SETTLE_S:
                    return
                time.sleep(max(0, settling))
        require(False, 7, "the daemon never comes to rest")
