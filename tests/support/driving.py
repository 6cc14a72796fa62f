"""Ways to run ckptd: its command line, its daemon as a process, and its reconcile loop in this one."""

import contextlib
import io
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

from ckptd.cli.main import main
from ckptd.config.loading import load_settings
from ckptd.engine.background import perform_in_background
from ckptd.engine.reconciler import Reconciler
from support.processes import CKPTD, until


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def path(self):
        assert self.code == 0, self.err
        return Path(self.out.removesuffix("\n"))

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments):
    """In this process. Commands that start a daemon or a trainer need `spawn`."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8") for _ in range(2))
    code = None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as ended:
            code = ended.code or 0
    out.flush(), err.flush()
    assert b"internal error" not in err.buffer.getvalue(), err.buffer.getvalue()
    return Result(code, os.fsdecode(out.buffer.getvalue()), os.fsdecode(err.buffer.getvalue()))


def spawn(*arguments, **options):
    done = subprocess.run([*CKPTD, *map(str, arguments)], capture_output=True, timeout=300, **options)
    return Result(done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr))


def resumed(run, *flags):
    """The name that `resume` gives. It takes no hold, which would change what a later pass deletes."""
    return cli("resume", run, "--hold", "0", *flags).path.name


def listed(run, *flags):
    (only,) = cli("ls", run, "--json", "--settle", "0", *flags).json["runs"]
    return only


def states(run, *flags):
    return {entry["step"]: entry["state"] for entry in listed(run, *flags)["checkpoints"]}


def index_of(run):
    for path in (
        run / ".ckptd/index.json",
        run / "_ckptd/index.json",
        run.parent / f".ckptd-{run.name}/index.json",
    ):
        with contextlib.suppress(FileNotFoundError):
            return json.loads(path.read_text())
    return {"resume": None, "best": None, "weights": None, "checkpoints": []}


class InlineRunner:
    """Runs the workers' own function without their processes, so that a pass is quick and repeatable."""

    def __init__(self):
        self.waiting, self.results = [], []

    def assign(self, tasks, is_wanted):
        self.waiting = sorted(tasks, key=lambda task: task.priority)

    def finish(self, index=0):
        task = self.waiting.pop(index)
        self.results.append((task, perform_in_background(task, lambda _: None)))

    def collect(self):
        results, self.results = self.results, []
        return results

    def running(self):
        return {task.id for task, _ in self.results}


def reconciler_of(*roots, kind=Reconciler, may_unload=None, **settings):
    """Settings go by their names with `__` for the dot. `latest`, `best` and `metric` need no prefix."""
    short = {"latest": "keep.latest", "best": "keep.best", "metric": "keep.metric"}
    flags = {"settle": "0"} | {
        short.get(name, name.replace("__", ".")): value for name, value in settings.items()
    }
    loaded, runner = load_settings(None, flags, roots, {}), InlineRunner()
    reconciler = kind(loaded.watch, loaded, runner, may_unload=may_unload)
    reconciler.runner = runner
    return reconciler


def settle(reconciler, hints=(None,)):
    """Makes passes, and finishes every task after each, until nothing is left to do. Returns the report."""
    for path in hints:
        reconciler.hint(path)
    for _ in range(200):
        reconciler.reconcile()
        if not reconciler.has_work:
            return reconciler.report
        while reconciler.runner.waiting:
            reconciler.runner.finish()
    raise AssertionError("the passes do not converge")


def tend(*roots, **settings):
    """As a daemon would that is started, left to finish its work, and stopped. Returns the report."""
    volume = reconciler_of(*roots, **settings)
    try:
        return settle(volume)
    finally:
        volume.close()


def codes(report):
    return {problem.code for problem in report.problems}


class Daemon:
    """`ckptd run` as a real process."""

    def __init__(self, scratch, *arguments, environment=None, prefix=()):
        scratch.mkdir(parents=True, exist_ok=True)
        self.status_file, self._log = scratch / "status.json", scratch / "log"
        command = [*prefix, *CKPTD, "run", "--status-file", self.status_file, *arguments]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stderr=log, env=os.environ | (environment or {})
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def status(self):
        assert self.process.poll() in (None, 0), self.log
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self.status_file.read_text())
        return {"state": None, "ready": False, "problems": [], "runs": [], "updated": 0}

    @property
    def problems(self):
        return {problem["code"] for problem in self.status["problems"]}

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def __enter__(self):
        until(lambda: self.status["ready"] and self.status["daemon"]["pid"] in (self.process.pid, 1))
        return self

    def __exit__(self, failure, *_):
        self.process.kill()
        self.process.wait()
        if failure:
            print(self.log)
        assert "internal-error" not in self.log, self.log
