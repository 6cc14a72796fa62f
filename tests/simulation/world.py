"""The machines, the mirror and the archive of one history, and the way in which ckptd is run among them."""

import hashlib
import os
import random
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from simulation import product, promises
from simulation.clock import Clock
from simulation.disks import Disk, look_at
from simulation.model import Knowledge, Machine, MirrorView, Rules, RunView
from simulation.saves import SAVE_BYTES

DISK_SIZES = {"large": 1000 * SAVE_BYTES, "small": 16 * SAVE_BYTES}


@dataclass
class Store:
    """The mirror or the archive."""

    disk: Disk
    is_used: bool = False
    is_away: bool = False

    @property
    def path(self):
        return self.disk.path / "store"

    @property
    def hidden_path(self):
        return self.disk.path / "away"

    @property
    def real_path(self):
        return self.hidden_path if self.is_away else self.path


@dataclass
class Look:
    """All that lies on the disks at one moment."""

    runs: dict
    mirrors: defaultdict  # by the run's name
    archived: dict  # the files of the archive and of retired runs


class World:
    def __init__(self, root, has_mounts):
        self.root, self._has_mounts = root, has_mounts
        self.log = []  # what the present step has done
        self.machines, self.saves, self.final_models = [], [], []
        self.mirror, self.archive = Store(self.new_disk("mirror")), Store(self.new_disk("archive"))
        self.mirror.path.mkdir()
        self.archive.path.mkdir()
        self.known_to_mirror = defaultdict(Knowledge)  # by the run's name
        self.damaged_commits, self.rotten_saves = set(), set()  # rot leaves the size as it was
        self.written = set()  # the bytes of all that has lain in a run
        self.marked_names = set()  # of the saves that may stay for good, as pinned ones do
        self.scraps = set()  # second copies of saves, which did not fit
        self.was_paused = self.has_renamed_runs = False
        self.has_copies_of_state = False  # a run has had a snapshot, a copy or a second machine
        self.refused = None  # a part of a key in the mirror
        self.now = None  # the last `Look`
        self.disk_size, self._machines_made = "large", 0
        self._random = random.Random(0)
        os.urandom = self._random.randbytes
        os.environ["XDG_STATE_HOME"] = str(root / "state")
        os.umask(0o022)
        self.clock = Clock(root / "clock")
        self.clock.install()
        product.install(self._is_refused, self.say)

    @property
    def runs(self):
        return [run for machine in reversed(self.machines) for run in machine.runs]

    def new_disk(self, name, size="large"):
        return Disk(self.root / name, self._has_mounts and DISK_SIZES[size])

    def new_machine(self, rules):
        self._machines_made += 1
        machine = Machine(self.new_disk(f"disk{self._machines_made}", self.disk_size), rules)
        machine.root.mkdir()
        self.machines.append(machine)
        return machine

    def go_to(self, machine):
        self.clock.set_skew(machine.skew, machine.file_skew)

    def say(self, text):
        self.log.append(str(text).replace(f"{self.root}/", ""))

    def _is_refused(self, path):
        return self.refused and path.startswith(str(self.mirror.path)) and self.refused in path

    @contextmanager
    def refusing_nothing(self):
        refused, self.refused = self.refused, None
        yield
        self.refused = refused

    # Looking

    def digest(self):
        """Return one of all files at the last look, but for the locks, which name a process."""
        runs, mirrors = self.now.runs.values(), self.now.mirrors.values()
        places = [*(view.all_files for view in runs), *(view.files for view in mirrors), self.now.archived]
        files = sorted((name, file.content) for files in places for name, file in files.items())
        return hashlib.sha256(
            repr([file for file in files if not file[0].endswith(".lock")]).encode()
        ).hexdigest()

    def look(self):
        """Find out where everything lies. Call it after anyone but ckptd has changed a file."""
        self._look()
        self.written.update(*(run.view.files.values() for run in self.runs))
        for save in promises.exposed_saves(self):  # by its owner, then
            save.is_private = False

    def check(self, machine, rules, retiring=False):
        """Look, and check what ckptd has done on that machine since the last look."""
        before = self.now
        self._look()
        promises.check_changes(self, before, machine, rules, retiring)

    def _look(self):
        by_run = defaultdict(dict)
        with self.refusing_nothing():
            files, _ = look_at(self.mirror.real_path)
        for path, file in files.items():
            name, _, key = path.partition("/ckptd-mirror/")
            by_run[name][key] = file
        mirrors = defaultdict(lambda: MirrorView({}, ()))
        mirrors |= {name: MirrorView(files, self.saves) for name, files in by_run.items()}
        for run in self.runs:
            run.view = RunView(run.path, self.saves)
            self.marked_names.update(save.name for save in run.view.linked)  # a repair may move a link
            if not any(save.kind == "good" for save in run.view.named):
                for save in run.view.in_run:
                    save.was_alone = True
        for name, view in mirrors.items():
            for save in view.committed:
                save.mirrored_as.add(name)
        archived = {
            f"{folder}/{name}": file
            for folder in ("store", "away", "weights")
            for name, file in look_at(self.archive.disk.path / folder)[0].items()
        }
        self.now = Look({run: run.view for run in self.runs}, mirrors, archived)

    # Running ckptd

    def settings(self, rules, run=None):
        """Return the settings for all of a machine's runs, or for one."""
        settings = rules.settings()
        if self.mirror.is_used:
            settings["mirror.to"] = str(self.mirror_of(run) if run else self.mirror.path)
            if rules.mirror_latest:
                settings |= {"mirror.keep.latest": rules.mirror_latest, "mirror.keep.best": 0}
        return settings | ({"archive.to": str(self.archive.path)} if self.archive.is_used else {})

    def mirror_of(self, run):
        """Return its URL. Whoever gives it to a command first makes that folder, as the manual says."""
        with suppress(OSError):
            (self.mirror.path / run.name).mkdir()
        return self.mirror.path / run.name

    def flags(self, rules, run=None):
        return [f"--set={name}={value}" for name, value in self.settings(rules, run).items()]

    def start_daemon(self, machine, rules):
        machine.daemons.append(product.Daemon(machine.root, rules, self.settings(rules)))

    def kill_during(self, work, position, once_in=""):
        product.kill_during(work, position, once_in)
        self._random.seed(self._random.random())  # or the next random names would be the child's
        self.clock.advance(1)

    def command(self, machine, *arguments, rules=Rules(), killed_at=None, train=None):  # noqa: B008
        """Run a command and check what it has changed. Return its result, or None if it was killed."""
        shown = " ".join(word for word in map(str, arguments) if not word.startswith("--set="))
        self.clock.advance(1)
        if killed_at is None:
            self.say(f"ckptd {shown}")
            result = product.command(*arguments, train=train)
            said = result.err.strip().splitlines()[-3:] if result.code else [result.out.split("\n")[0]]
            self.say(f"  exit {result.code} " + " | ".join(said)[:600])
        else:
            self.say(f"ckptd {shown}, killed")
            self.kill_during(lambda: product.command(*arguments), killed_at)
            result = None
        self.check(machine, rules, retiring=arguments[0] == "retire")
        return result
