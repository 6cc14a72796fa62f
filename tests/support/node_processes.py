"""The nodes of a job as real `ckptd exec --nodes` processes, each with a folder as its disk."""

import os
import shutil
import subprocess
from contextlib import suppress

import psutil

from support.processes import CKPTD, until

# It notes where it was told to resume, and ends when it is told to. The test writes its saves.
_STAND_IN = """
echo "$CKPTD_RESUME" > "$0.tmp" && mv "$0.tmp" "$0"
until [ -s "$1" ]; do sleep 0.05; done
exit "$(cat "$1")"
"""


class NodeProcess:
    def __init__(self, scratch, run, flags, command=None, **options):
        scratch.mkdir(parents=True)
        self.run, self._started, self._end, self._log = run, *(scratch / n for n in ("started", "end", "log"))
        self.status_file = scratch / "status.json"
        command = command or ["sh", "-c", _STAND_IN, self._started, self._end]
        line = [*CKPTD, "exec", run, "--status-file", self.status_file, *flags, "--", *command]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, line)), stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def has_started(self):
        return self._started.exists()

    def resumed_from(self):
        """Waits for its trainer to start, and returns the name of its resume point or None."""
        until(lambda: self.has_started or self.process.poll() is not None)
        assert self.has_started, self.log
        return os.path.basename(self._started.read_text().strip()) or None

    def end_trainer(self, code=0):
        self._end.write_text(str(code))

    def wait(self):
        return self.process.wait(200)

    def family(self):
        with suppress(psutil.NoSuchProcess):
            own = psutil.Process(self.process.pid)
            return [own, *own.children(recursive=True)] if self.process.poll() is None else []
        return []

    def kill(self):
        send_to(family := self.family(), "kill")
        psutil.wait_procs(family, 5)
        self.process.poll()


def send_to(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


class Job:
    """Starts nodes on the disks `disk0`, `disk1` and so on, and kills what is left of them."""

    def __init__(self, folder, mirror, nodes=2):
        self.folder, self.mirror, self.nodes, self._every = folder, mirror, nodes, []

    def run_on(self, disk):
        return self.folder / f"disk{disk}/gpt"

    def node(self, rank, *flags, disk=None, nodes=None, command=None, **options):
        run = self.run_on(rank if disk is None else disk)
        run.parent.mkdir(exist_ok=True)
        own = ["--nodes", nodes or self.nodes, "--node-rank", rank, "--mirror", self.mirror, *flags]
        self._every.append(NodeProcess(self.folder / f"node{len(self._every)}", run, own, command, **options))
        return self._every[-1]

    def start(self, *flags):
        return [self.node(rank, *flags) for rank in range(self.nodes)]

    def lose(self, *disks):
        for disk in disks:
            shutil.rmtree(self.run_on(disk).parent)

    def kill(self):
        for node in self._every:
            node.kill()


def finish(nodes, code=0):
    for node in nodes:
        node.end_trainer(code)
    return [node.wait() for node in nodes]
