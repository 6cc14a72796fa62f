"""`resume`, `export`, `exec` and `repair`."""

import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, flag, value
from ckptd.cli.output import complain, print_json, print_path, say
from ckptd.errors import Damaged, TryAgain, UsageError


@click.command()
@click.argument("path", type=PATH)
@options.series
@options.best
@flag("--weights", "Print safetensors weights, converting if need be.")
@flag("--quick", "Trust a verdict that is current.")
@value("--wait", "DURATION", "Wait this long for a usable checkpoint.", default="0s")
@value("--hold", "DURATION", "Keep the answer from pruning this long.", default="10m", show_default=True)
@options.together(options.as_json, options.metric, options.ray, options.config)
def resume(
    path: Path,
    series: tuple[str, ...],
    best: bool,
    weights: bool,
    quick: bool,
    wait: str,
    hold: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Print the checkpoint to resume from, verified in full."""
    from ckptd.commands.query import Query, order_for
    from ckptd.commands.results import Checkpoint
    from ckptd.commands.resume import resume

    view, reader = options.read_options(path, **flags)
    query = Query(
        order=order_for(best, weights),
        series=series,
        weights=weights,
        quick=quick,
        lease=options.seconds("--hold", hold),
        options=view,
        reader=reader,
    )
    point = resume(path, query, options.seconds("--wait", wait))
    if as_json:
        print_json({"schema": 1} | {field.name: getattr(point, field.name) for field in fields(Checkpoint)})
    else:
        print_path(point.weights if weights and point.weights else point.path)


@click.command()
@click.argument("path", type=PATH)
@value("-o --output", "DIR", "The folder to write to.", type=PATH, required=True)
@options.best
@value("--key", "KEY", "Which weights, where there are several.")
@value("--dtype", "DTYPE", "Cast to float32, float16 or bfloat16.")
@options.together(options.series, options.metric, options.config)
def export(
    path: Path,
    output: Path,
    best: bool,
    key: str | None,
    dtype: str | None,
    series: tuple[str, ...],
    **flags: Any,
) -> None:
    """Write a checkpoint's weights as safetensors.

    Its config and tokenizer come along.
    """
    from ckptd.commands.export import export_to
    from ckptd.commands.query import Query, order_for
    from ckptd.commands.target import locate, resolved

    view, reader = options.read_options(path, **flags)
    query = Query(
        order=order_for(best, weights=True), series=series, purpose="export", options=view, reader=reader
    )
    print_path(export_to(locate(path, view), resolved(output), query, key, dtype))


@click.command("exec")
@click.argument("path", type=PATH)
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@value("--resume-flag", "FLAG", "Added with the path, if there is one. End it in = to join the two.")
@flag("--watch", "Run the daemon for the life of the job.")
@options.together(options.allow_fresh_start, options.series, options.daemon)
def exec_(
    path: Path,
    command: tuple[str, ...],
    resume_flag: str | None,
    watch: bool,
    allow_fresh_start: bool,
    series: tuple[str, ...],
    **flags: Any,
) -> None:
    """Start a trainer from its resume point, if it has one."""
    from ckptd.cli.output import progress_bar
    from ckptd.commands.exec import ExecRequest, run_trainer
    from ckptd.commands.query import Query
    from ckptd.engine.reader import Reader
    from ckptd.store.holds import RENEWED_LEASE_S

    if not watch and any(flags[name] for name in options.PRUNING):
        raise UsageError("keep and disk flags need --watch, since only the daemon prunes")
    load = partial(options.settings_from, [path], **flags)
    settings, service = load(), None
    if watch:
        from ckptd.daemon.log import start_logging
        from ckptd.daemon.service import Service

        start_logging(settings.log_format)
        service = Service(load, embedded=True)
    reader = Reader(settings.ray, progress_bar)
    query = Query(
        series=series,
        lease=RENEWED_LEASE_S,
        purpose="exec",
        options=settings.watch[0].read_options,
        reader=reader,
    )
    sys.exit(run_trainer(ExecRequest(path, command, query, resume_flag, allow_fresh_start), service))


@click.command()
@click.argument("path", type=PATH)
@flag("--undo", "Move everything back out of quarantine.")
@flag("--dry-run", "Only say what would be moved.")
@options.together(options.allow_fresh_start, options.settle, options.config)
def repair(path: Path, undo: bool, dry_run: bool, allow_fresh_start: bool, **flags: Any) -> None:
    """Quarantine the bad saves that a trainer would resume from."""
    from ckptd.commands.repair import Repair
    from ckptd.commands.repair import undo as move_back
    from ckptd.commands.target import locate

    if undo and dry_run:
        raise UsageError("--undo takes no --dry-run")
    view, reader = options.read_options(path, **flags)
    target = locate(path, view)
    target.check_listable(target.path)
    if not target.path.is_dir() or target.key:
        raise UsageError(f"{target.path} is no run's folder")
    codes = []
    for outcome in (
        move_back(target) if undo else Repair(target, reader, allow_fresh_start, dry_run).of_every_series()
    ):
        if isinstance(outcome, (Damaged, TryAgain)):
            complain(outcome)
            codes.append(outcome.exit_code)
        else:
            say(outcome)
            codes.append(0)
    if not codes:
        say("nothing to move")
    sys.exit(max(codes, default=0))
