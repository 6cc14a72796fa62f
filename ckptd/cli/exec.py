"""`ckptd exec`."""

import atexit
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag, value
from ckptd.cli.progress import progress_bar
from ckptd.config.settings import Watch
from ckptd.engine.reader import Reader
from ckptd.errors import UsageError
from ckptd.job.exec import Job
from ckptd.job.start import ExecRequest, Team
from ckptd.resume.query import Query, order_for
from ckptd.store.holds import RENEWED_LEASE_S
from ckptd.units import parse_duration

_MOST_NODES = 4096
_JOIN_TIMEOUT_S = 600.0
# Those of Slurm, of an indexed Kubernetes Job, of torchrun under Kubeflow, and of Lightning.
_RANK_VARIABLES = ("SLURM_NODEID", "JOB_COMPLETION_INDEX", "PET_NODE_RANK", "NODE_RANK")


class _Exec(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_separator = "--" in args
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if has_separator:
                raise
            raise UsageError(
                f"exec has no flag {error.option_name}; put -- before the trainer's command"
            ) from None


@click.command(
    "exec",
    cls=_Exec,
    epilog=examples(
        "exec runs/gpt --resume-flag=--resume -- python train.py",
        "exec runs/gpt --watch --keep-latest 3 --restart 2 -- ./train.sh",
    ),
)
@click.argument("path", type=PATH)
@click.argument(
    "trainer", metavar="-- COMMAND...", nargs=-1, required=True, shell_complete=PATH.shell_complete
)
@value(
    "--resume-flag", "FLAG", "The trainer's flag for the save to resume from. End it in = to pass FLAG=PATH."
)
@flag("--watch", "Also run the daemon, which prunes, beside the trainer. A mirror implies this.")
@flag("--weights", "Resume also from a save that holds weights only.")
@flag("--require-resume", "Exit 3 and start nothing if there is no save.")
@value(
    "--restart", "N", "Restart a failed trainer, N times in a row at most.", type=click.IntRange(0), default=0
)
@value(
    "--restart-on", "nonfinite,stalled", "Also stop and restart it for these. Needs --watch.", multiple=True
)
@value(
    "--nodes",
    "N",
    "Run as one of N nodes that each save to their own disk. Needs a mirror.",
    type=click.IntRange(1, _MOST_NODES),
)
@value(
    "--node-rank", "R", "This node's number, from 0. The default is the scheduler's.", type=click.IntRange(0)
)
@value("--join-timeout", "DURATION", "How long to wait for the other nodes. The default is 10m.")
@options.together(options.allow_fresh_start, options.series, options.daemon)
def command(
    path: Path,
    trainer: tuple[str, ...],
    resume_flag: str | None,
    watch: bool,
    weights: bool,
    require_resume: bool,
    restart: int,
    restart_on: tuple[str, ...],
    nodes: int | None,
    node_rank: int | None,
    join_timeout: str | None,
    allow_fresh_start: bool,
    series: tuple[str, ...],
    **flags: Any,
) -> None:
    """Start a trainer from its resume point, if it has one."""
    if require_resume and allow_fresh_start:
        raise UsageError("give only one of --require-resume and --allow-fresh-start")
    load = partial(options.settings_from, [path], **flags)
    settings = load()
    team = _team(nodes, node_rank, join_timeout, restart, settings.watch[0])
    watch = watch or bool(settings.watch[0].mirror.to)
    if not watch and any(flags[name] for name in options.PRUNING):
        raise UsageError("keep and disk flags need --watch, since only the daemon prunes")
    reasons, stall_after = _reasons(restart_on, restart, watch), settings.watch[0].stall_after
    if "stalled" in reasons and not stall_after:
        raise UsageError("--restart-on stalled needs to know when, as with --set stall_after=2h")
    if watch:
        from ckptd.daemon.log import start_logging
        from ckptd.daemon.service import Service

        start_logging(settings.log_format)
    reader = Reader(settings.ray, progress_bar)
    query = Query(
        order=order_for(best=False, weights=weights),
        series=series,
        lease=RENEWED_LEASE_S,
        purpose="exec",
        mirror=settings.watch[0].mirror_place,
        options=settings.watch[0].read_options,
        reader=reader,
    )
    request = ExecRequest(
        path,
        trainer,
        query,
        settings.watch[0],
        resume_flag,
        allow_fresh_start,
        require_resume,
        restarts=restart,
        restarts_on_nonfinite="nonfinite" in reasons,
        restarts_after_stall=stall_after if "stalled" in reasons else None,
    )
    atexit.register(_ignore_stop_signals)
    if team:
        from ckptd.job.node_job import NodeJob

        sys.exit(NodeJob(request, team, partial(Service, load, embedded=True)).run())
    sys.exit(Job(request, Service(load, embedded=True) if watch else None).run())


def _team(
    nodes: int | None, rank: int | None, timeout: str | None, restart: int, policy: Watch
) -> Team | None:
    if nodes is None:
        if rank is not None or timeout is not None:
            raise UsageError("--node-rank and --join-timeout need --nodes")
        return None
    if not policy.mirror.to:
        raise UsageError("--nodes needs --mirror, since the nodes agree on a save through that")
    if restart:
        raise UsageError("--restart cannot be used with --nodes; have the scheduler start all nodes again")
    if policy.archive.to:
        raise UsageError("archive.to cannot be used with --nodes, since no node has all of a save's weights")
    rank, source = (rank, "--node-rank") if rank is not None else _rank_from_the_scheduler()
    if rank >= nodes:
        raise UsageError(f"{source} is {rank}, but the ranks of {nodes} nodes go from 0 to {nodes - 1}")
    try:
        patience = parse_duration(timeout) if timeout is not None else _JOIN_TIMEOUT_S
    except ValueError as error:
        raise UsageError(f"--join-timeout: {error}") from None
    if patience < 1:
        raise UsageError("--join-timeout must be at least 1s")
    return Team(nodes, rank, patience)


def _rank_from_the_scheduler() -> tuple[int, str]:
    """Return it with the name of its variable."""
    for name in _RANK_VARIABLES:
        if text := os.environ.get(name, "").strip():
            if not (text.isascii() and text.isdecimal()):
                raise UsageError(f"{name} is {text!r}, which is no rank; give --node-rank")
            return int(text), name
    raise UsageError(f"--nodes needs --node-rank, since none of {', '.join(_RANK_VARIABLES)} is set")


def _ignore_stop_signals() -> None:
    """Keep the exit code. Python drops its handlers as it exits, and 143 would requeue a finished job."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _reasons(restart_on: tuple[str, ...], restart: int, watch: bool) -> set[str]:
    reasons = {word.strip().lower() for given in restart_on for word in given.split(",")} - {""}
    if unknown := reasons - {"nonfinite", "stalled"}:
        raise UsageError(f"--restart-on takes nonfinite, stalled or both, not {min(unknown)!r}")
    if reasons and not (restart and watch):
        raise UsageError("--restart-on needs --watch and --restart N")
    return reasons
