"""What `ckptd exec` does before each launch: it chooses the resume point, repairs, and tells the trainer."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ckptd.commands.resume import choose
from ckptd.config.settings import Watch
from ckptd.errors import Damaged, NoCheckpoints, TryAgain
from ckptd.events import log
from ckptd.resume.doubts import RecordsLost
from ckptd.resume.hold_and_verify import Choice
from ckptd.resume.query import Query
from ckptd.resume.repair import Repair
from ckptd.resume.results import HeldCheckpoint
from ckptd.resume.select_series import UnknownSeries, select_groups
from ckptd.resume.stand_ins import RepairFailed
from ckptd.resume.target import Target, locate
from ckptd.store.node_marker import remove_marker


class ExecRequest(Struct, frozen=True):
    """The arguments of `ckptd exec`."""

    path: Path
    command: Sequence[str]
    query: Query
    policy: Watch
    resume_flag: str | None = None
    allow_fresh_start: bool = False
    require_resume: bool = False
    restarts: int = 0  # in a row, without a new good save
    restarts_on_nonfinite: bool = False
    restarts_after_stall: float | None = None  # seconds


class Team(Struct, frozen=True):
    """The flags that make `exec` one of several nodes."""

    nodes: int
    rank: int
    patience: float  # seconds


def command_and_environment(
    request: ExecRequest, point: HeldCheckpoint | None
) -> tuple[list[str], dict[str, str]]:
    environment = {name: value for name, value in os.environ.items() if name != "CKPTD_RESUME"}
    if not point:
        return list(request.command), environment
    added = resume_arguments(request.resume_flag, str(point)) if request.resume_flag else []
    return [*request.command, *added], environment | {"CKPTD_RESUME": str(point)}


def resume_arguments(flag: str, path: str) -> list[str]:
    if not flag.endswith("="):
        return [flag, path]
    # `key=value` with no dashes is Hydra's grammar, which needs quotes around a `=` in the value.
    if not flag.startswith("-") and not re.fullmatch(r"[\w/.+@%-]+", path, re.ASCII):
        path = "'" + re.sub(r"(\\*)'", r"\1\1\\'", path).replace("${", "\\${") + "'"
    return [flag + path]


def record_shares(request: ExecRequest) -> None:
    """Record which saves are whose shares, and which are none. Then remove the last job's marker."""
    target = locate(request.path, request.query.options)
    target.check_listable()
    try:
        for run in target.runs:
            if request.query.reader.probe(run).has_own_checkpoints:
                run.create_state()
                run.flush()
    except OSError as error:
        raise TryAgain(f"cannot write {error.filename}: {error.strerror}") from None
    remove_marker(target.path)


def choose_start(target: Target, request: ExecRequest, known_save: Path | None) -> Choice | None:
    """Return the resume point, or None where the trainer may start from scratch. Raises a CkptdError.

    `known_save` is one that this job has resumed from, or has seen its trainer write.
    """
    try:
        return choose(target, request.query)
    except NoCheckpoints as error:
        if known_save and not os.path.lexists(known_save):
            message = f"the saves that this job has seen in {target.path} are not there now"
            raise TryAgain(
                f"{message}, so it is not started from scratch; check the folder's mount"
            ) from None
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
    return None


def repair_for_start(
    target: Target, request: ExecRequest, choice: Choice | None, moves_shares: bool = False
) -> None:
    """Repair every series that a trainer would try, down to the one that has the resume point."""
    query, may_start_afresh = request.query, choice is not None or request.allow_fresh_start
    repair = Repair(
        target, query.reader, may_start_afresh, stand_ins=not request.resume_flag, moves_shares=moves_shares
    )
    for ref in (ref for group in select_groups(target, query.series, query.prober) for ref in group):
        point = choice.checkpoint if choice and choice.run.path == ref.run else None
        try:
            for change in repair.around(ref, point):
                log.warning(str(change))
        except (Damaged, RepairFailed) as error:
            # A trainer that is told where to resume does not care what else lies there.
            if not request.resume_flag:
                raise
            log.warning(str(error))
        if point:
            return
