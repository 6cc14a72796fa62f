"""`ckptd exec`: one command line for a trainer's first start and for every restart."""

import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.client.choosing import Choice
from ckptd.client.finding import Target, find
from ckptd.client.lines import are_versions, lines_of
from ckptd.client.reader import log
from ckptd.client.relay import ChildProcess
from ckptd.client.repair import Repair
from ckptd.client.results import HeldCheckpoint
from ckptd.client.resume import Query, choose, held
from ckptd.errors import Damaged, NoCheckpoints, TryAgain

if TYPE_CHECKING:
    from ckptd.daemon.service import Service

_LOOK_S = 2.0


@dataclass(frozen=True)
class Launch:
    path: Path
    command: Sequence[str]
    query: Query
    resume_flag: str | None = None
    allow_fresh_start: bool = False


def launch(plan: Launch, service: "Service | None") -> int:
    """Returns the exit code."""
    # As PID 1 it would otherwise ignore a SIGTERM that comes before the trainer has started.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    found = find(plan.path, plan.query.view)
    choice = _choose_and_repair(found, plan)
    point = held(choice, plan.query) if choice else None
    environment = {name: value for name, value in os.environ.items() if name != "CKPTD_RESUME"}
    environment |= {"CKPTD_RESUME": str(point)} if point else {}
    command = [
        *plan.command,
        *(resume_arguments(plan.resume_flag, str(point)) if point and plan.resume_flag else ()),
    ]
    log.info(f"resuming from {point}" if point else f"starting from scratch in {found.path}")

    before = _saves_beside(found, point) if point else set()
    relay, ended = ChildProcess(lambda: service.command("terminate") if service else None), threading.Event()
    try:
        relay.start(command, environment)
    except OSError as error:
        log.warning(f"cannot start {command[0]}: {error.strerror}")
        if point:
            point.release()
        return 127 if isinstance(error, FileNotFoundError) else 126
    helpers = [threading.Thread(target=service.run, daemon=True)] if service else []
    helpers += (
        [threading.Thread(target=_hold_while_loading, args=(found, point, before, ended), daemon=True)]
        if point
        else []
    )
    for thread in helpers:
        thread.start()
    code = relay.wait()
    ended.set()
    if point:
        point.release()
    if service:
        service.command("terminate" if relay.was_terminated else "finish")
        helpers[0].join()
    # A trainer that saves and exits 0 on SIGTERM has not finished, and its scheduler must know.
    return 143 if relay.was_terminated and code == 0 else 128 - code if code < 0 else code


def resume_arguments(flag: str, path: str) -> list[str]:
    if not flag.endswith("="):
        return [flag, path]
    # Hydra's grammar needs quotes around `=`, which every Lightning name has.
    if not flag.startswith("-") and not re.fullmatch(r"[\w/.+@%-]+", path, re.ASCII):
        path = "'" + re.sub(r"(\\*)'", r"\1\1\\'", path).replace("${", "\\${") + "'"
    return [flag + path]


def _choose_and_repair(found: Target, plan: Launch) -> Choice | None:
    choice = None
    try:
        choice = choose(found, plan.query)
    except NoCheckpoints:
        pass
    except Damaged as error:
        if not plan.allow_fresh_start:
            raise Damaged(f"{error}\nTo start from scratch all the same, pass --allow-fresh-start") from None
    if choice and choice.hold:
        choice.hold.keep_alive()
    repair = Repair(
        found, plan.query.reader, choice is not None or plan.allow_fresh_start, stand_ins=not plan.resume_flag
    )
    try:
        for run, name in lines_of(found, plan.query.series, plan.query.reader) if not found.key else ():
            is_chosen = choice is not None and choice.run.path == run.path
            point = run.checkpoints.get(choice.checkpoint.key) if choice and is_chosen else None
            try:
                for change in repair.around(run, name, point):
                    log.warning(str(change))
            except Damaged as error:
                # A trainer that is told where to resume does not care what else lies there.
                if not plan.resume_flag:
                    raise
                log.warning(str(error))
            if is_chosen:
                break
    except (Damaged, TryAgain):
        if choice and choice.hold:
            choice.hold.release()
        raise
    return choice


def _saves_beside(found: Target, point: HeldCheckpoint) -> set[object]:
    # A new launch may save in a new folder beside the old one, as Lightning does.
    found.tree.scan(None if are_versions([point.run]) else [point.run])
    runs = [run for run in found.runs if run.path == point.run or are_versions([run.path, point.run])]
    return {
        (c.run, c.members) for run in runs for c in run.listing.candidates if c.name.series == point.series
    }


def _hold_while_loading(
    found: Target, point: HeldCheckpoint, before: set[object], ended: threading.Event
) -> None:
    """Nothing outside a trainer shows that it has loaded, except that it saves again."""
    with point:
        while not ended.wait(_LOOK_S) and _saves_beside(found, point) <= before:
            pass
