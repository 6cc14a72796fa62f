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
from ckptd.daemon import jobs
from ckptd.daemon.crew import Crew, Outcome
from ckptd.daemon.volume import Volume
from ckptd.errors import CkptdError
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
    for path in (run / ".ckptd/index.json", run.parent / f".ckptd-{run.name}/index.json"):
        with contextlib.suppress(FileNotFoundError):
            return json.loads(path.read_text())
    return {"resume": None, "best": None, "weights": None, "checkpoints": []}


class InlineCrew(Crew):
    """Runs the workers' own functions without their processes, so that a pass is quick and repeatable."""

    def __init__(self):
        super().__init__(lambda: None, None, None)

    def assign(self, wanted):
        for job in sorted(wanted, key=lambda job: job.order):
            if job.may_start and job.id not in self.started:
                self.started.add(job.id)
                try:
                    self.outcomes.append(
                        Outcome(job, "done", jobs.perform(job.kind, job.save, job.arguments, lambda _: None))
                    )
                except (CkptdError, OSError) as error:
                    self.outcomes.append(Outcome(job, "failed", str(error)))


def volume_of(*roots, **settings):
    """Settings go by their names with `__` for the dot. `latest`, `best` and `metric` need no prefix."""
    short = {"latest": "keep.latest", "best": "keep.best", "metric": "keep.metric"}
    flags = {"settle": "0"} | {
        short.get(name, name.replace("__", ".")): value for name, value in settings.items()
    }
    loaded = load_settings(None, flags, roots, {})
    volume = Volume(loaded.watch, loaded)
    volume.crew = InlineCrew()
    return volume


def settle(volume):
    volume.hint(None)
    for _ in range(200):
        volume.reconcile()
        if not volume.crew.is_busy and not volume.has_hints:
            return volume.report
    raise AssertionError("the passes do not converge")


def tend(*roots, **settings):
    """As `ckptd run --once` would. Returns the report."""
    volume = volume_of(*roots, **settings)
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
