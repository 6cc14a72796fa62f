"""The nodes of a job as real `ckptd exec --nodes` processes, each with a folder as its disk."""

import shutil
import subprocess
from contextlib import suppress

import psutil

from support.processes import CKPTD


class NodeProcess:
    def __init__(self, scratch, run, flags, command, **options):
        scratch.mkdir(parents=True)
        self._log = scratch / "log"
        line = [*CKPTD, "exec", run, "--status-file", scratch / "status.json", *flags, "--", *command]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, line)), stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self._log.read_text()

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

    def node(self, rank, *flags, disk, command, **options):
        run = self.run_on(disk)
        run.parent.mkdir(exist_ok=True)
        own = ["--nodes", self.nodes, "--node-rank", rank, "--mirror", self.mirror, *flags]
        self._every.append(NodeProcess(self.folder / f"node{len(self._every)}", run, own, command, **options))
        return self._every[-1]

    def lose(self, *disks):
        for disk in disks:
            shutil.rmtree(self.run_on(disk).parent)

    def kill(self):
        for node in self._every:
            node.kill()
