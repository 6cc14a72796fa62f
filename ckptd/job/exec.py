"""`ckptd exec`: one command line for a trainer's first start and for every restart."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from ckptd.catalog.job_records import clear_job_start, record_job_start
from ckptd.catalog.run import Run
from ckptd.commands.job_markers import is_any_job_at
from ckptd.commands.resume import held
from ckptd.engine.thread_deaths import reporting_thread_deaths
from ckptd.errors import CkptdError, TryAgain
from ckptd.events import log
from ckptd.history.selection import has_trained_longer, newest_unread
from ckptd.job.child_process import ChildProcess
from ckptd.job.end import adopt_lone_model, confirm_ends, record_end
from ckptd.job.guardian import Guardian
from ckptd.job.guarding import drop_old_copies, guard_before_launch
from ckptd.job.monitor import RESTART_GRACE_S, Fault, Monitor
from ckptd.job.old_trainers import wait_for_old_trainers
from ckptd.job.start import (
    ExecRequest,
    choose_start,
    command_and_environment,
    record_shares,
    repair_for_start,
)
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.planner.reads import verify_task
from ckptd.resume.hold_and_verify import Choice
from ckptd.resume.target import Target, locate, resolved
from ckptd.store.node_marker import has_marker
from ckptd.units import format_count, format_duration

_TERMINATED, _INTERRUPTED = 128 + signal.SIGTERM, 128 + signal.SIGINT
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60.0
# After SIGTERM, for the processes that a launcher has left behind to save.
_LAST_SAVE_S = 240.0


class Companion(Protocol):
    """What runs beside the trainer, as the daemon does under `--watch`."""

    @property
    def is_mirror_behind(self) -> bool:
        """Once it has ended, whether a mirror lacks something."""

    @property
    def has_crashed(self) -> bool:
        """Once it has ended, whether a bug has kept it from some of its work."""

    def run(self) -> object:
        """Work until told to end."""

    def snapshots(self) -> Iterable[RunSnapshot]:
        """Return the runs as it last judged them."""

    def announce(self, problem: Problem) -> None:
        """Run the hooks for a problem that is over as soon as it has happened."""

    def finish(self) -> None:
        """End once the work at hand is done."""

    def terminate(self) -> None:
        """End as after SIGTERM."""


class _Stopped(BaseException):
    """A signal has come while no trainer was running."""


class Job:
    """Launches a trainer from its resume point, again and again if it fails."""

    def __init__(self, request: ExecRequest, companion: Companion | None) -> None:
        self._request, self._companion = request, companion
        self._beside: threading.Thread | None = None
        self._stop_signals: list[int] = []  # the one that stopped the trainer, and all that came after it
        self._is_preparing, self._is_ending = True, False
        self._furthest: Checkpoint | None = None  # of the resume points so far
        self._known_save: Path | None = None  # one that the last launch resumed from, or was seen to write
        self._fault: Fault | None = None  # of the last launch
        self._launched: dict[Path, tuple[Target, Run]] = {}  # the runs that are guarded for a trainer
        self._restarts = 0  # in a row, without a new good save

    def run(self) -> int:
        """Return the exit code. Raises a CkptdError if no launch can be prepared."""
        deaths: list[str] = []
        with reporting_thread_deaths(deaths.append):
            code = self._run_to_the_end()
        companion, path = self._companion, self._request.policy.path
        if code == 0 and companion and companion.is_mirror_behind:
            return TryAgain.exit_code
        if code == 0 and self._request.policy.mirror.to and self._known_save and not os.path.isdir(path):
            log.warning(f"{path} is gone, so its last save may not be in the mirror; check its mount")
            return TryAgain.exit_code
        if code == 0 and (deaths or (companion and companion.has_crashed)):
            log.warning(
                "the trainer exited with 0, but a part of ckptd has failed; please report this as a bug"
            )
            return CkptdError.exit_code
        return code

    def _run_to_the_end(self) -> int:
        # As PID 1 it would otherwise ignore a SIGTERM that comes before the trainer has started.
        signal.signal(signal.SIGTERM, lambda number, _: self._on_signal(number))
        try:
            code = None
            while code is None:
                with ExitStack() as holds:
                    code = self._prepare_and_launch(holds)
        except _Stopped:
            code = 128 + self._stop_signals[0]
        finally:
            self._is_preparing = False
            for target, run in self._launched.values():
                clear_job_start(run)
                self._drop_old_copies(target, run, may_read=not self._stop_signals)
            if self._companion and self._beside and self._beside.is_alive():
                if code == 0 and self._request.policy.mirror.to:
                    with suppress(CkptdError, OSError):
                        adopt_lone_model(self._locate())
                self._end_companion(self._companion)
                self._beside.join()
        return code

    def _end_companion(self, companion: Companion) -> None:
        """Have it finish its work. The first signal to stop leaves it the drain, and the second nothing."""
        signals, self._is_ending = list(self._stop_signals), True
        if not signals:
            companion.finish()
        for _ in signals:
            companion.terminate()

    def _on_signal(self, number: int) -> None:
        """Handle a signal to stop that has no trainer to go to."""
        self._stop_signals.append(number)
        if self._is_preparing:
            self._is_preparing = False
            raise _Stopped
        if self._companion and self._is_ending:
            self._companion.terminate()

    def _prepare_and_launch(self, holds: ExitStack) -> int | None:
        """Return the job's exit code, or None to go again."""
        request, self._is_preparing = self._request, True
        if self._stop_signals:
            raise _Stopped
        has_paused = False
        try:
            if not self._fault:
                wait_for_old_trainers(resolved(request.path), request.command)
                if has_marker(resolved(request.path)):  # this trainer's saves are no node's shares
                    record_shares(request)
            target = self._locate()
            confirm_ends(target)
            choice = self._choose(target, holds)
            self._note_progress(choice)
            if self._fault and not (has_paused := self._pause(self._fault)):
                return self._fault.exit_code
            if not target.key:
                repair_for_start(target, request, choice)
                # A guard copy is back in the run by now. Many trainers read the step from its name there.
                if choice and choice.checkpoint.origin:
                    choice.release()
                    choice = self._choose(target, holds)
            if choice:
                self._guard(target, choice.run)
        except CkptdError as error:
            if not self._fault:
                raise
            if not isinstance(error, TryAgain):
                self._report(f"the trainer {self._fault.message}, and cannot be restarted")
                raise
            log.warning(str(error))
            return None if has_paused or self._pause(self._fault) else error.exit_code
        return self._launch(target, choice)

    def _locate(self) -> Target:
        query = self._request.query
        return locate(self._request.path, query.options, in_a_hurry=query.wants_latest)

    def _choose(self, target: Target, holds: ExitStack) -> Choice | None:
        query = replace(self._request.query, is_restart=bool(self._fault))
        if choice := choose_start(target, replace(self._request, query=query), self._known_save):
            choice.held_until(holds)
        return choice

    def _guard(self, target: Target, run: Run) -> None:
        self._launched[run.path] = target, run
        record_job_start(run)
        guard_before_launch(target, run, self._request.policy, self._request.query.reader)
        self._drop_old_copies(target, run, may_read=False)

    def _drop_old_copies(self, target: Target, run: Run, may_read: bool) -> None:
        if not self._companion:  # a daemon does that by itself
            with suppress(CkptdError):
                drop_old_copies(target, run, self._request.policy, self._request.query.reader, may_read)

    def _note_progress(self, choice: Choice | None) -> None:
        if choice and (not self._furthest or has_trained_longer(choice.checkpoint, self._furthest)):
            self._furthest, self._restarts = choice.checkpoint, 0

    def _pause(self, fault: Fault) -> bool:
        """Count a restart and wait for it, or return False if there have been too many."""
        most = self._request.restarts
        if self._restarts >= most:
            restarts = format_count(most, "restart")
            self._report(f"the trainer {fault.message}; giving up, since {restarts} brought no new good save")
            return False
        seconds = min(_FIRST_PAUSE_S * 2 ** min(self._restarts, 20), _LONGEST_PAUSE_S)
        self._restarts += 1
        when = format_duration(seconds)
        self._report(f"the trainer {fault.message}; restart {self._restarts} of {most} follows in {when}")
        time.sleep(seconds)
        return True

    def _report(self, message: str) -> None:
        log.warning(message)
        self._announce(message)

    def _announce(self, message: str) -> None:
        if self._companion:
            fix = "see the trainer's own output"
            path = str(self._request.path.absolute())
            self._companion.announce(Problem(ProblemCode.TRAINER_FAILED, path, message, fix))

    def _launch(self, target: Target, choice: Choice | None) -> int | None:
        request, companion = self._request, self._companion
        point = held(choice, request.query) if choice else None
        if point and not request.resume_flag:
            log.info(
                f"the resume point is {point}; with no --resume-flag, the trainer must find it by itself"
            )
        else:
            log.info(f"resuming from {point}" if point else f"starting from scratch in {target.path}")
        monitor = Monitor(target, request, point, companion.snapshots if companion else tuple)
        guardian = None if companion or target.key else Guardian(request, target)
        trainer = ChildProcess(target.path, request.query.series, self._on_signal)
        self._is_preparing = False
        try:
            trainer.start(*command_and_environment(request, point))
        except OSError as error:
            trainer.close()
            log.warning(f"cannot start {request.command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        if companion and not self._beside:
            self._beside = threading.Thread(target=companion.run, daemon=True)
            self._beside.start()
        monitor.start(trainer.processes)
        if guardian:
            guardian.start()
        code = trainer.wait()
        if guardian:
            self._launched |= guardian.stop()
        fault = monitor.stop()
        self._known_save = monitor.known_save
        if point:
            point.release()
        return self._after_launch(trainer, monitor, code, fault)

    def _after_launch(
        self, trainer: ChildProcess, monitor: Monitor, code: int, fault: Fault | None
    ) -> int | None:
        """End what is left of the trainer, record that, and return the exit code or None to go again."""
        request, are_gone = self._request, True
        if signal.SIGTERM in trainer.stop_signals:
            # Whatever its code, it has not finished, and its scheduler must know. torchrun exits with 1.
            self._stop_signals.append(signal.SIGTERM)
            code = _TERMINATED
        elif trainer.stop_signals and request.policy.mirror.to:
            self._stop_signals.append(min(trainer.stop_signals))
        is_stopped = signal.SIGHUP in trainer.stop_signals or (code == _TERMINATED and not fault)
        if is_stopped and (left := trainer.processes.find()):
            log.info(f"waiting for what the trainer has left running: process {min(p.pid for p in left)}")
            count = len(self._stop_signals)
            trainer.processes.end(_LAST_SAVE_S, is_hurried=lambda: len(self._stop_signals) > count)
        if trainer.stop_signals:
            fault = None
        elif not fault and code not in (0, _TERMINATED, _INTERRUPTED):
            fault = Fault(
                f"exited with {code}" + " (SIGKILL, perhaps for lack of memory)" * (code == 137), code
            )
        elif not fault and code == 0 and request.restarts_on_nonfinite:
            fault = monitor.nonfinite_among(self._with_last_saves_read())
        if fault and request.restarts:
            are_gone = trainer.processes.end(RESTART_GRACE_S)
        trainer.close()
        with suppress(CkptdError):
            target = self._locate()
            if code == 0 and not (target.runs or has_marker(target.path)):  # another node may have saved
                log.warning(f"{target.path} has no save that ckptd recognises; does the trainer save there?")
            is_alone = not is_any_job_at(target.path, other_than=trainer.marker)
            record_end(target, request.query.series, is_alone and not (code or fault or trainer.stop_signals))
        if not are_gone:
            self._report("some of the trainer's processes outlast SIGKILL, so it is not started again")
            return TryAgain.exit_code
        if fault and not request.restarts:
            self._announce(f"the trainer {fault.message}")
        self._fault = fault
        return None if fault and request.restarts else code

    def _with_last_saves_read(self) -> list[RunSnapshot]:
        """Return the runs with a verdict on each series' last save, which the daemon may not have yet."""
        runs, reader = self._locate().runs, self._request.query.reader
        for run in runs:
            for save in filter(None, map(newest_unread, self._request.query.prober.probe(run).series)):
                reader.read(run, verify_task(save))
            run.try_flush()
        return [run.snapshot() for run in runs]
