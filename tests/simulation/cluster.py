"""The nodes of a job. Each runs the real `ckptd exec --nodes`, with all its threads, in this process."""

import logging
import os
import random
import shutil
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
from support.driving import cli

import ckptd
from ckptd.engine.background import perform_in_background
from ckptd.errors import CkptdError
from ckptd.mirror.remote.folder_store import FolderStore
from simulation import product
from simulation.clock import Clock
from simulation.errors import require
from simulation.scheduler import Process, Scheduler, modules_for

_LONGEST_WAIT_S = 1500
_REQUESTS = ("children", "read", "write", "create", "write_stream", "delete", "delete_below")


class Node(Process):
    """One `ckptd exec`. Its trainer does nothing but wait, since the saves are written from outside."""

    def __init__(self, rank, run):
        super().__init__()
        self.rank, self.run = rank, run
        self.lines, self.requests = [], []
        self.code = None  # once it has exited
        self.has_started, self.resumed_from = False, None
        self.trainer_code, self.trainer_signals = None, set()
        self.delay = 0  # the seconds that each file takes to reach the mirror
        self.is_cut_off = False
        self.on_request = lambda kind, key: None
        self.on_signal, self.hints, self.locks = None, [], []

    def __repr__(self):
        return f"node {self.rank} on {self.run.parent.name}"

    @property
    def log(self):
        return "\n".join(self.lines)

    @property
    def is_alive(self):
        return self.code is None and not self.is_killed

    @property
    def is_training(self):
        return self.is_alive and self.has_started and self.trainer_code is None

    def terminate(self):
        """Send it SIGTERM. A trainer that is running obeys at once."""
        if self.is_training:
            self.trainer_signals.add(signal.SIGTERM)
            self.trainer_code = 1
        elif self.on_signal:
            self.pending_signals.append(partial(self.on_signal, signal.SIGTERM, None))
        else:
            self.kill()

    def kill(self):
        self.is_killed = True
        while self.locks:
            os.close(self.locks.pop().fd)


class Cluster:
    """Disks called `disk0`, `disk1` and so on, and a folder as their mirror. It takes over the process."""

    def __init__(self, root, nodes=2):
        self.root, self.count, self.every = root, nodes, []
        self.mirror = root / "mirror"
        self.mirror.mkdir(exist_ok=True)
        os.urandom = random.Random(0).randbytes
        os.environ["XDG_STATE_HOME"] = str(root / "state")
        self.clock = Clock(root / "clock")
        self.clock.install()
        self.scheduler = Scheduler(self.clock)
        self.on_start = lambda node: None
        self._install()

    def name_disks_by_path(self):
        """Keep out of the nodes' messages the device number, which differs with each mount."""
        ckptd.job.agreement._disk_of = str

    def run_on(self, disk):
        return self.root / f"disk{disk}/gpt"

    def node(self, rank, *flags, disk=None, nodes=None):
        node = Node(rank, self.run_on(rank if disk is None else disk))
        node.run.parent.mkdir(exist_ok=True)
        own = ["--nodes", nodes or self.count, "--node-rank", rank, "--mirror", self.mirror, *flags]
        self.every.append(node)
        self.scheduler.start(partial(self._exec, node, ["exec", node.run, *own, "--", "train"]), node)
        return node

    def start(self, *flags, disks=None):
        """Start all nodes, and return them once each has started its trainer or has exited."""
        nodes = [self.node(rank, *flags, disk=disk) for rank, disk in enumerate(disks or range(self.count))]
        self.wait_for_trainers(nodes)
        return nodes

    def wait_for_trainers(self, nodes):
        self.until(lambda: all(node.has_started or not node.is_alive for node in nodes))

    def end(self, nodes, code=0):
        """Have their trainers exit, and return the exit codes of the nodes."""
        for node in nodes:
            node.trainer_code = code if node.is_training else node.trainer_code
        self.until(lambda: not any(node.is_alive for node in nodes))
        return [node.code for node in nodes]

    def lose(self, *disks):
        for run in map(self.run_on, disks):
            for node in (node for node in self.every if node.run == run):
                node.kill()
            shutil.rmtree(run.parent, ignore_errors=True)

    def write(self, run, files):
        """Write files as a trainer does, and send the events that a filesystem would."""
        self.clock.advance(0.01)
        for name, content in files.items():
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            (run / name).write_bytes(content)
        self.clock.advance(0.01)
        self.notify(run)

    def notify(self, run):
        for hint in (hint for node in self.every if node.run == run and node.is_alive for hint in node.hints):
            hint(None)

    def command(self, *arguments):
        """Run another command of ckptd, as a person on one of the nodes does."""
        result = cli(*arguments)
        self._listen()
        for run in {node.run for node in self.every}:
            self.notify(run)
        return result

    def until(self, condition, seconds=_LONGEST_WAIT_S):
        has_come = self.scheduler.wait(lambda: self.scheduler.bugs or condition(), seconds)
        require(not self.scheduler.bugs, 7, "".join(self.scheduler.bugs[:1]))
        if seconds == _LONGEST_WAIT_S:
            logs = (f"{node}: {line}" for node in self.every[-self.count :] for line in node.lines[-4:])
            require(has_come, 7, "\n".join(["a wait does not end", *logs]))

    def pass_time(self, seconds):
        self.until(lambda: False, seconds)

    def _exec(self, node, arguments):
        try:
            ckptd.cli.main.ckptd(list(map(str, arguments)), prog_name="ckptd")
        except SystemExit as ended:
            node.code = ended.code or 0
        except CkptdError as error:
            node.lines.append(str(error))
            node.code = error.exit_code
        finally:
            node.kill()

    def _listen(self):
        scheduler = self.scheduler

        class Log(logging.Handler):
            def emit(self, record):
                fields = getattr(record, "fields", {})
                line = " ".join(filter(None, [fields.get("event"), fields.get("path"), record.getMessage()]))
                getattr(scheduler.process, "lines", []).append(line)
                if "report this as a bug" in line:
                    scheduler.bugs.append(line)

        log = logging.getLogger("ckptd")
        log.handlers, log.propagate = [Log()], False
        log.setLevel(logging.INFO)

    def _install(self):
        scheduler = self.scheduler
        threads, queues = modules_for(scheduler)
        for module in product.MODULES:
            for name, stand_in in (("threading", threads), ("queue", queues)):
                if hasattr(module, name):
                    setattr(module, name, stand_in)
        time.sleep, psutil.process_iter = scheduler.sleep, lambda *_: ()
        ckptd.verify.executor.ThreadPoolExecutor = product.Pool
        ckptd.daemon.resources._gpus = lambda _: ()
        ckptd.daemon.log.start_logging = lambda _: None
        ckptd.daemon.workers._Worker = lambda: None
        ckptd.daemon.workers._Queue._run = _run_batch
        ckptd.daemon.loop.Watcher = partial(_Watcher, scheduler)
        ckptd.job.exec.ChildProcess = partial(_Trainer, self)
        signal.signal = lambda _, handler: setattr(scheduler.process, "on_signal", handler)
        ckptd.job.node_job.os = SimpleNamespace(
            getpid=os.getpid, kill=lambda *_: scheduler.process.terminate()
        )
        _follow_locks(scheduler)
        for name in _REQUESTS:
            setattr(FolderStore, name, _as_a_request(scheduler, name, getattr(FolderStore, name)))
        self._listen()


class _Cancelled(BaseException):
    pass


def _run_batch(queue, batch):
    def progress(size):
        queue._wait_for_throttles(batch[0], size)
        if queue.cancel.is_set():
            raise _Cancelled

    with suppress(_Cancelled):
        return [perform_in_background(task, progress) for task in batch]
    return []


class _Watcher:
    def __init__(self, scheduler, hint):
        scheduler.process.hints.append(hint)
        self.problems = {}

    def follow(self, root):
        return False

    def close(self):
        pass


class _Trainer:
    def __init__(self, cluster, *_):
        self._cluster, self._node = cluster, cluster.scheduler.process
        self.marker, self.stop_signals = "", self._node.trainer_signals
        self.processes = SimpleNamespace(find=list, end=lambda *_, **__: True)

    def start(self, command, environment):
        point = environment.get("CKPTD_RESUME")
        self._node.has_started, self._node.resumed_from = True, point and Path(point).name
        self._cluster.on_start(self._node)

    def wait(self):
        self._cluster.scheduler.wait(lambda: self._node.trainer_code is not None)
        return self._node.trainer_code

    def close(self):
        pass


def _follow_locks(scheduler):
    """Have each node know its locks, which the kernel would release if it were a process."""
    lock = ckptd.store.locks.Lock
    acquire, release = lock._acquire, lock.release

    def acquiring(self, *arguments):
        acquire(self, *arguments)
        getattr(scheduler.process, "locks", []).append(self)

    def releasing(self):
        with suppress(AttributeError, ValueError):
            scheduler.process.locks.remove(self)
        release(self)

    lock._acquire, lock.release = acquiring, releasing


def _as_a_request(scheduler, kind, method):
    """Before each request to the mirror, any other thread may run, and the node may be killed."""

    def request(store, key, *arguments):
        if isinstance(node := scheduler.process, Node):
            node.requests.append((kind, key))
            node.on_request(kind, key)
            scheduler.sleep(node.delay if kind == "write_stream" and "/saves/" in key else 0)
            if node.is_cut_off:
                raise ckptd.errors.MirrorUnreachable("the network is down")
        return method(store, key, *arguments)

    return request
