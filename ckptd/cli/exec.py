"""`ckptd exec`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, flag, value
from ckptd.cli.output import complain, progress_bar
from ckptd.commands.exec import ExecRequest, run_trainer
from ckptd.commands.query import Query, order_for
from ckptd.engine.reader import Reader
from ckptd.errors import UsageError
from ckptd.store.holds import RENEWED_LEASE_S


@click.command("exec")
@click.argument("path", type=PATH)
@click.argument("trainer", metavar="-- COMMAND...", nargs=-1, required=True)
@value("--resume-flag", "FLAG", "Added with the path, if there is one. End it in = to join the two.")
@flag("--watch", "Run the daemon for the life of the job.")
@flag("--weights", "Resume also from a save that holds weights only.")
@flag("--require-resume", "Exit 3 and start nothing if there is no checkpoint.")
@options.together(options.allow_fresh_start, options.series, options.daemon)
def command(
    path: Path,
    trainer: tuple[str, ...],
    resume_flag: str | None,
    watch: bool,
    weights: bool,
    require_resume: bool,
    allow_fresh_start: bool,
    series: tuple[str, ...],
    **flags: Any,
) -> None:
    """Start a trainer from its resume point, if it has one."""
    if not watch and any(flags[name] for name in options.PRUNING):
        raise UsageError("keep and disk flags need --watch, since only the daemon prunes")
    if require_resume and allow_fresh_start:
        raise UsageError("give only one of --require-resume and --allow-fresh-start")
    load = partial(options.settings_from, [path], **flags)
    settings, service = load(), None
    if watch:
        from ckptd.daemon.log import start_logging
        from ckptd.daemon.service import Service

        start_logging(settings.log_format)
        service = Service(load, embedded=True)
    elif settings.watch[0].mirror.to:
        complain("without --watch, saves are restored from the mirror, but none is sent to it")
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
    request = ExecRequest(path, trainer, query, resume_flag, allow_fresh_start, require_resume)
    sys.exit(run_trainer(request, service))
