"""Runs the main thread, which handles signals, the heartbeat and reloading, and touches no volume."""

import math
import os
import queue
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ckptd.config.settings import Settings, Watch
from ckptd.daemon import resources
from ckptd.daemon.log import start_logging
from ckptd.daemon.loop import Loop
from ckptd.daemon.problem_hooks import ProblemHooks
from ckptd.daemon.report_keeper import ReportKeeper
from ckptd.daemon.status_publisher import StatusPublisher, summary_of, what_the_trash_holds
from ckptd.daemon.systemd import Notifier
from ckptd.engine.dry_run import DryRun
from ckptd.engine.reconciler import Finish, Reconciler
from ckptd.engine.thread_deaths import describe_bug, reporting_thread_deaths
from ckptd.engine.throttle import Throttle
from ckptd.errors import CkptdError, NoRoom, TryAgain, UsageError
from ckptd.events import log_event
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.status import Health, Status
from ckptd.planner.report import is_blocked
from ckptd.planner.run_plan import RunPlan
from ckptd.store.status_file import kernel_id
from ckptd.store.volumes import mount_of
from ckptd.units import format_count, format_duration

HEARTBEAT_S = 5.0
STALE_AFTER_S = 30.0
# Syncing or deleting one very large save can take minutes.
STUCK_S = 900.0
_SHORTEST_BEAT_S = 0.1
_RESOLVE_S = 2.0

Request = Literal["changed", "reload", "finish", "terminate"]


class Service:
    """Runs a `Loop` for each volume, and publishes their combined status.

    `embedded` is for `exec --watch`, where signals, systemd and the default status file are left alone.
    It keeps `report_file` only if it has `arguments`, which are the paths and flags that it was given.
    """

    def __init__(
        self,
        load: Callable[[], Settings],
        dry_run: bool = False,
        embedded: bool = False,
        arguments: Sequence[str] | None = None,
    ) -> None:
        self._load, self._dry_run = load, dry_run
        self._unloads = not (dry_run or embedded)  # `exec` asks for the snapshots of all runs
        self.settings = load()
        self.loops: list[Loop] = []
        # SimpleQueue, because a signal handler may put to it.
        self._commands: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._notifier = Notifier(enabled=not embedded)
        self._publisher = StatusPublisher(use_files=not dry_run, use_default=not embedded)
        self._publisher.configure(self.settings)
        self._started = time.time()
        self._deadline = math.inf
        self._finish: Finish | None = None
        self._was_ready = False
        self._bug: Problem | None = None  # the first that has ended a thread or a heartbeat
        self._has_lost_a_thread = False  # since the loops were started
        self._replaced_at, self._has_had_last_try = -math.inf, False
        self._rejected: Problem | None = None
        self._hooks = ProblemHooks(lambda: self.command("changed"))
        self._reports = ReportKeeper(None if dry_run else arguments)
        self._passing: deque[Problem] = deque()
        self._awaits_root = embedded  # the trainer makes its folder when it first saves

    @property
    def is_mirror_behind(self) -> bool:
        """Whether a mirror may lack something. Only the checks at the end can show that none does."""
        return any(loop.mirror_wait.gaps for loop in self.loops)

    @property
    def has_crashed(self) -> bool:
        """Whether a bug has ended one of its threads, or has kept its last pass from finishing."""
        return bool(self._bug) or any(loop.crash for loop in self.loops)

    @property
    def drain_s(self) -> float:
        return self.settings.drain_s

    def command(self, command: Request) -> None:
        """Queue a request for the main thread. A signal handler or any thread may call this."""
        self._commands.put(command)

    def finish(self) -> None:
        """Ask the daemon to finish its work, apart from scrubbing, and then exit."""
        self.command("finish")

    def terminate(self) -> None:
        """Ask the daemon to exit within the `drain` time or, on a second call, at once."""
        self.command("terminate")

    def snapshots(self) -> list[RunSnapshot]:
        """Return the runs as they were last judged. Any thread may call this."""
        return [run.snapshot for run in self.plans()]

    def plans(self) -> list[RunPlan]:
        return [run for loop in self.loops for run in loop.reconciler.plan.runs.values()]

    @property
    def scanned_at(self) -> float:
        """When the last full scan began whose plans are made."""
        return min((loop.reconciler.plan.snapshot.scanned_at for loop in self.loops), default=0.0)

    def hint(self, path: Path | None) -> None:
        """Ask for a pass, because something may have changed at `path`. Any thread may call this."""
        for loop in self.loops:
            loop.hint(path)

    def hint_mirror(self) -> None:
        """Ask for the mirrors to be listed again. Any thread may call this."""
        for loop in self.loops:
            loop.hint_mirror()

    def announce(self, problem: Problem) -> None:
        """Run the hooks for a problem that is over as soon as it has happened. Any thread may call this."""
        self._passing.append(problem)
        self.command("changed")

    def handle_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.terminate())
        signal.signal(signal.SIGHUP, lambda *_: self.command("reload"))

    def run(self, once: bool = False) -> int:
        """Run until told to stop or, with `once`, until the work is done. Return the exit code."""
        _allow_many_files()
        self._finish = Finish.EVERYTHING if once else None
        self._beat()
        with reporting_thread_deaths(self._note_death):
            try:
                self._serve(once)
            finally:
                self._hooks.close()
                self._reports.close()
                self._stop_loops()
                self._publisher.publish(status := self._status(stopped=True))
                self._publisher.close()
        for gap in (gap for loop in self.loops for gap in loop.mirror_wait.gaps):
            log_event("not-mirrored", gap.path, gap.message, warning=True)
        if trash := what_the_trash_holds(status):
            log_event("trash", "", trash)
        is_stopped = self._deadline < math.inf
        if once:
            log_event("stopped" if is_stopped else "finished", "", summary_of(status))
        if waiting := sum(loop.reconciler.waiting_runs for loop in self.loops):
            message = f"{format_count(waiting, 'run')} had no turn yet, and count in none of these figures"
            log_event("warning", "", message, warning=True)
        if is_stopped and not once:
            return 0
        if self.has_crashed:
            return CkptdError.exit_code
        if any(is_blocked(loop.reconciler.plan) for loop in self.loops):
            return NoRoom.exit_code
        codes = {problem.code for loop in self.loops for problem in loop.report.problems}
        is_unfinished = is_stopped or ProblemCode.ARCHIVE_FAILED in codes or self.is_mirror_behind
        return TryAgain.exit_code if is_unfinished else 0

    def _serve(self, once: bool) -> None:
        self._start_loops()
        self._notifier.send("READY=1")
        if not once:
            paths = ", ".join(str(entry.path) for entry in self.settings.watch)
            log_event("started", "", f"watching {paths}")
        has_ended = False
        while (self._hooks.is_busy or not has_ended) and time.monotonic() < self._deadline:
            self._handle_requests()
            if self._has_lost_a_thread:
                self._replace_loops()
            has_ended = bool(self._finish) and all(loop.has_ended for loop in self.loops)
            if self._was_ready and not self._finish:
                self._reports.tend(self.settings)
            self._beat()
        if once:
            self._make_last_report()

    def _make_last_report(self) -> None:
        """Have the report show what `--once` has left. A signal ends the wait."""
        while self._deadline == math.inf and self._reports.tend(self.settings):
            self._handle_requests(_SHORTEST_BEAT_S)
            self._beat()

    def _note_bug(self, message: str) -> None:
        fix = "the work goes on, but the exit code will not be 0; please report this as a bug"
        if not self._bug:
            self._bug = Problem(ProblemCode.INTERNAL_ERROR, "ckptd", message, fix)

    def _note_death(self, message: str) -> None:
        self._note_bug(message)
        self._has_lost_a_thread = True
        self.command("changed")

    def _replace_loops(self) -> None:
        """Start all loops anew, since one may be waiting for the dead thread. While finishing, only once."""
        if not self._finish and time.monotonic() < self._replaced_at + HEARTBEAT_S:
            return
        self._stop_loops()
        self._has_lost_a_thread, self._replaced_at = False, time.monotonic()
        if not self._has_had_last_try:
            self._has_had_last_try = bool(self._finish)
            self._start_loops()

    def _beat(self) -> None:
        """Send the heartbeat. A bug in reporting must not end the work that it reports on."""
        try:
            self._send_heartbeat()
        except Exception as error:
            if not self._bug:
                log_event("warning", "", f"the status cannot be made: {describe_bug(error)}", warning=True)
            self._note_bug(describe_bug(error))

    def _handle_requests(self, longest: float = HEARTBEAT_S) -> None:
        """Wait for requests until the next heartbeat is due, and carry out those that arrive."""
        period = min(longest, self._notifier.ping_every or math.inf, self._hooks.next_retry - time.time())
        commands = []
        with suppress(queue.Empty):
            commands.append(
                self._commands.get(timeout=max(0.0, min(period, self._deadline - time.monotonic())))
            )
            if commands == ["changed"] and not self._finish:
                time.sleep(_SHORTEST_BEAT_S)
            while True:
                commands.append(self._commands.get_nowait())
        for command in commands:
            if command == "reload" and not self._finish:
                self._reload()
            elif command == "terminate" and self._deadline < math.inf:
                self._deadline = 0.0  # asked twice
            elif command in ("finish", "terminate"):
                if command == "terminate":
                    self._notifier.stopping(self.settings.drain_s + HEARTBEAT_S)
                    self._deadline = time.monotonic() + self.settings.drain_s
                self._finish = Finish.NEWEST_ONLY if self._deadline < math.inf else Finish.NO_SCRUBBING
                for loop in self.loops:
                    loop.finish(self._finish, self._deadline)

    def _reload(self) -> None:
        self._notifier.reloading()
        try:
            settings = self._load()
            self._publisher.configure(settings)
        except UsageError as error:
            fix = "correct it and reload again; the old settings stay in force"
            self._rejected = Problem(ProblemCode.RELOAD_REJECTED, "config", str(error), fix)
        else:
            self._rejected, self.settings = None, settings
            self._stop_loops()
            self._reports.renew()
            start_logging(settings.log_format)
            self._start_loops()
            log_event("reloaded", "", f"watching {', '.join(str(entry.path) for entry in settings.watch)}")
        self._notifier.send("READY=1")

    def _start_loops(self) -> None:
        throttle = Throttle(self.settings.read_limit)
        kind = DryRun if self._dry_run else Reconciler
        self.loops = [
            Loop(
                entries,
                self.settings,
                kind,
                throttle,
                lambda: self.command("changed"),
                self._started,
                self._unloads,
            )
            for entries in _by_mount(self.settings.watch)
        ]
        for loop in self.loops:
            if self._finish:
                loop.finish(self._finish, self._deadline)
            loop.thread.start()

    def _stop_loops(self) -> None:
        """Stop the loops, and wait a second for their threads. The work of a hung one is safe to abandon."""
        for loop in self.loops:
            loop.stop()
        deadline = time.monotonic() + 1
        for loop in self.loops:
            loop.thread.join(max(0.0, deadline - time.monotonic()))

    def _stuck_problems(self) -> list[Problem]:
        """Return a problem for each volume that has made no progress for too long."""
        fix = "check the mount; other volumes are not affected"
        idle = {loop.path: time.monotonic() - loop.reconciler.last_progress for loop in self.loops}
        return [
            Problem(
                ProblemCode.VOLUME_STUCK, str(path), f"has not answered for {format_duration(seconds)}", fix
            )
            for path, seconds in idle.items()
            if seconds > STUCK_S
        ]

    def _send_heartbeat(self) -> None:
        """Publish the status, and send it to systemd with the watchdog's ping."""
        self._hooks.collect()
        status = self._status()
        self._publisher.publish(status)
        if not self._dry_run:
            self._run_hooks(status)
        saves = sum(sum(run.states.values()) for run in status.runs)
        counts = {"run": len(status.runs), "save": saves, "problem": len(status.problems)}
        line = f"STATUS={status.state}: {', '.join(format_count(n, noun) for noun, n in counts.items())}"
        # A restart cannot cure one hung mount, and would interrupt the work on the others.
        is_any_progressing = len(self._stuck_problems()) < max(1, len(self.loops))
        if is_any_progressing and self._notifier.ping_every:
            self._notifier.send(line, "WATCHDOG=1")
        else:
            self._notifier.send(line)

    def _run_hooks(self, status: Status) -> None:
        policies = {entry.path: entry for entry in self.settings.watch}
        for loop in self.loops:
            policies |= loop.reconciler.volume.policies
        self._hooks.is_finishing = bool(self._finish)
        passing = [self._passing.popleft() for _ in range(len(self._passing))]
        self._hooks.update(status, policies, passing, all(loop.report.ready for loop in self.loops))

    def _status(self, stopped: bool = False) -> Status:
        reports = [loop.report for loop in self.loops]
        stuck = self._stuck_problems()
        found = [problem for report in reports for problem in report.problems]
        is_ready = bool(reports) and all(report.ready for report in reports)
        self._was_ready |= is_ready
        if self._awaits_root:
            others = [problem for problem in found if problem.code != ProblemCode.ROOT_MISSING]
            self._awaits_root, found = others != found or not is_ready, others
        own = filter(None, [self._rejected, self._bug, self._reports.problem])
        problems = (*own, *stuck, *found, *self._hooks.problems)
        state: Health
        if stopped:
            state = "stopped"
        elif not self._was_ready and not stuck:
            state = "starting"
        else:
            state = "degraded" if problems else "ok"
        return Status(
            state,
            round(time.time(), 3),
            STALE_AFTER_S,
            self._was_ready and not stopped,
            kernel_id(),
            resources.host(),
            resources.own_use(self._started, [pid for loop in self.loops for pid in loop.workers.pids()]),
            tuple(volume for report in reports for volume in report.volumes),
            tuple(run for report in reports for run in report.runs),
            problems,
        )


def _by_mount(entries: Sequence[Watch]) -> list[list[Watch]]:
    """Group the entries by filesystem. One whose path hangs or fails to resolve gets its own group."""
    devices: dict[Path, int] = {}

    def resolve(path: Path) -> None:
        with suppress(OSError):
            devices[path] = os.stat(mount_of(Path(os.path.realpath(path))).point).st_dev

    threads = [threading.Thread(target=resolve, args=(entry.path,), daemon=True) for entry in entries]
    deadline = time.monotonic() + _RESOLVE_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    groups: dict[object, list[Watch]] = {}
    for entry in entries:
        groups.setdefault(devices.get(entry.path, entry.path), []).append(entry)
    return list(groups.values())


def _allow_many_files() -> None:
    """Raise the limit on open files, because each owned run keeps a lock file open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
