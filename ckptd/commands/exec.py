"""`ckptd exec`: one command line for a trainer's first start and for every restart."""

import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ckptd.commands.acquire import Choice
from ckptd.commands.child_process import ChildProcess
from ckptd.commands.doubts import RecordsLost
from ckptd.commands.query import Query
from ckptd.commands.repair import Repair
from ckptd.commands.results import HeldCheckpoint
from ckptd.commands.resume import choose, held
from ckptd.commands.select_series import UnknownSeries, select_groups
from ckptd.commands.target import Target, locate
from ckptd.engine.events import log
from ckptd.errors import Damaged, NoCheckpoints, TryAgain
from ckptd.layouts.layout import launch_of

_LOOK_S = 2.0


class Companion(Protocol):
    """What runs beside the trainer, as the daemon does under `--watch`."""

    is_mirror_behind: bool

    def run(self) -> object:
        """Work until told to end."""

    def finish(self) -> None:
        """End once the work at hand is done."""

    def terminate(self) -> None:
        """End as after SIGTERM."""


@dataclass(frozen=True)
class ExecRequest:
    """The arguments of `ckptd exec`."""

    path: Path
    command: Sequence[str]
    query: Query
    resume_flag: str | None = None
    allow_fresh_start: bool = False
    require_resume: bool = False


def run_trainer(request: ExecRequest, companion: Companion | None) -> int:
    """Start the trainer from its resume point, wait for it, and return the exit code."""
    # As PID 1 it would otherwise ignore a SIGTERM that comes before the trainer has started.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    target = locate(request.path, request.query.options, in_a_hurry=request.query.wants_latest)
    choice = _choose_and_repair(target, request)
    point = held(choice, request.query) if choice else None
    environment = {name: value for name, value in os.environ.items() if name != "CKPTD_RESUME"}
    command = list(request.command)
    if point:
        environment["CKPTD_RESUME"] = str(point)
        command += resume_arguments(request.resume_flag, str(point)) if request.resume_flag else []
    log.info(f"resuming from {point}" if point else f"starting from scratch in {target.path}")

    before = _checkpoints_beside(target, point) if point else set()
    trainer, ended = ChildProcess(companion.terminate if companion else lambda: None), threading.Event()
    try:
        trainer.start(command, environment)
    except OSError as error:
        log.warning(f"cannot start {command[0]}: {error.strerror}")
        if point:
            point.release()
        return 127 if isinstance(error, FileNotFoundError) else 126
    beside = threading.Thread(target=companion.run if companion else None, daemon=True)
    beside.start()
    if point:
        threading.Thread(target=_hold_while_loading, args=(target, point, before, ended), daemon=True).start()
    code = trainer.wait()
    ended.set()
    if point:
        point.release()
    if companion:
        end = companion.terminate if trainer.was_terminated else companion.finish
        end()
        beside.join()
    # A trainer that saves and exits 0 on SIGTERM has not finished, and its scheduler must know.
    if trainer.was_terminated and code == 0:
        return 143
    if companion and companion.is_mirror_behind and code == 0:
        return TryAgain.exit_code
    return 128 - code if code < 0 else code


def resume_arguments(flag: str, path: str) -> list[str]:
    if not flag.endswith("="):
        return [flag, path]
    # `key=value` with no dashes is Hydra's grammar, which needs quotes around a `=` in the value.
    if not flag.startswith("-") and not re.fullmatch(r"[\w/.+@%-]+", path, re.ASCII):
        path = "'" + re.sub(r"(\\*)'", r"\1\1\\'", path).replace("${", "\\${") + "'"
    return [flag + path]


def _choose_and_repair(target: Target, request: ExecRequest) -> Choice | None:
    choice = None
    try:
        choice = choose(target, request.query)
    except NoCheckpoints as error:
        if request.require_resume:
            raise NoCheckpoints(f"{error}, and --require-resume forbids a start from scratch") from None
    except RecordsLost:
        raise
    except (Damaged, UnknownSeries) as error:
        if request.require_resume:
            raise
        if not request.allow_fresh_start:
            raise type(error)(
                f"{error}\nTo start from scratch all the same, pass --allow-fresh-start"
            ) from None
    if choice and choice.hold:
        choice.hold.keep_alive()
    try:
        if not target.key:
            _repair(target, request, choice)
    except BaseException:
        if choice and choice.hold:
            choice.hold.release()
        raise
    return choice


def _repair(target: Target, request: ExecRequest, choice: Choice | None) -> None:
    """Repair every series that a trainer would try, down to the one that has the resume point."""
    query, may_start_afresh = request.query, choice is not None or request.allow_fresh_start
    repair = Repair(target, query.reader, may_start_afresh, stand_ins=not request.resume_flag)
    for ref in (ref for group in select_groups(target, query.series, query.reader) for ref in group):
        point = choice.checkpoint if choice and choice.run.path == ref.run else None
        try:
            for change in repair.around(ref, point):
                log.warning(str(change))
        except Damaged as error:
            # A trainer that is told where to resume does not care what else lies there.
            if not request.resume_flag:
                raise
            log.warning(str(error))
        if point:
            return


def _checkpoints_beside(target: Target, point: HeldCheckpoint) -> set[object]:
    """Return the fingerprints in the point's series, in every launch of its run."""
    launch = launch_of(point.run)
    target.catalog.scan(None if launch else [point.run])
    runs = [
        run
        for run in target.runs
        if run.path == point.run
        or (launch and (other := launch_of(run.path)) and other.group == launch.group)
    ]
    return {
        (c.run, c.members) for run in runs for c in run.listing.candidates if c.name.series == point.series
    }


def _hold_while_loading(
    target: Target, point: HeldCheckpoint, before: set[object], ended: threading.Event
) -> None:
    """Renew the hold until the trainer saves again. Nothing else shows from outside that it has loaded."""
    with point:
        while not ended.wait(_LOOK_S) and _checkpoints_beside(target, point) <= before:
            pass
