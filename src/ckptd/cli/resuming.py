"""`resume`, `export`, `exec` and `repair`."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ckptd.cli import options
from ckptd.cli.output import complain, print_json, print_path, say
from ckptd.errors import Damaged, TryAgain, UsageError

RunPath = Annotated[Path, Argument(metavar="PATH", help="A run, or a folder above one.", readable=False)]


def resume(
    path: RunPath,
    series: options.Series = None,
    best: options.Best = False,
    weights: Annotated[
        bool, Option("--weights", help="Print safetensors weights, converting if need be.")
    ] = False,
    quick: Annotated[bool, Option("--quick", help="Trust a verdict that is current.")] = False,
    wait: Annotated[str, Option(metavar="DURATION", help="Wait this long for a usable checkpoint.")] = "0s",
    hold: Annotated[str, Option(metavar="DURATION", help="Keep the answer from pruning this long.")] = "10m",
    metric: options.Metric = None,
    as_json: options.Json = False,
    ray: options.Ray = None,
    config: options.Config = None,
) -> None:
    """Print the checkpoint to resume from, verified in full."""
    from ckptd.client.results import Checkpoint
    from ckptd.client.resume import Query, resume

    view, reader = options.way_of_reading(path, config, metric=metric, ray=ray)
    query = Query(series or (), best, weights, quick, options.seconds("--hold", hold), "resume", view, reader)
    point = resume(path, query, options.seconds("--wait", wait))
    if as_json:
        print_json({"schema": 1} | {field.name: getattr(point, field.name) for field in fields(Checkpoint)})
    else:
        print_path(point.weights if weights and point.weights else point.path)


def export(
    path: Annotated[Path, Argument(metavar="PATH", help="A run, a checkpoint or a file.", readable=False)],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    best: options.Best = False,
    key: Annotated[str | None, Option(metavar="NAME", help="Which weights, where there are several.")] = None,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="Cast to float32, float16 or bfloat16.")] = None,
    series: options.Series = None,
    metric: options.Metric = None,
    config: options.Config = None,
) -> None:
    """Write a checkpoint's weights as safetensors, with its config and tokenizer."""
    from ckptd.client.exporting import export_to
    from ckptd.client.finding import find, resolved
    from ckptd.client.resume import Query

    view, reader = options.way_of_reading(path, config, metric=metric)
    query = Query(series or (), best, view=view, reader=reader)
    print_path(export_to(find(path, view), resolved(output), query, key, dtype))


def exec_(
    path: Annotated[Path, Argument(metavar="PATH", help="The run. It need not exist yet.", readable=False)],
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The trainer.")],
    resume_flag: Annotated[
        str | None,
        Option(metavar="FLAG", help="Added with the path, if there is one. End it in = to join them."),
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Run the daemon for the life of the job.")] = False,
    allow_fresh_start: options.FreshStart = False,
    series: options.Series = None,
    config: options.Config = None,
    keep_latest: options.KeepLatest = None,
    keep_best: options.KeepBest = None,
    metric: options.Metric = None,
    min_free: options.MinFree = None,
    budget: options.Budget = None,
    settle: options.Settle = None,
    rescan: options.Rescan = None,
    drain: options.Drain = None,
    status_file: options.StatusFile = None,
    ray: options.Ray = None,
    assignments: options.Set = None,
) -> None:
    """Start a trainer from its resume point, or from scratch if it has none yet."""
    from ckptd.cli.output import meter
    from ckptd.client.launch import Launch, launch
    from ckptd.client.reader import Reader
    from ckptd.client.resume import Query
    from ckptd.store.holds import RENEWED_LEASE_S

    keep = {"keep_latest": keep_latest, "keep_best": keep_best, "min_free": min_free, "budget": budget}
    if not watch and any(keep.values()):
        raise UsageError("keep and disk flags need --watch, since only the daemon prunes")
    others = {"settle": settle, "rescan": rescan, "drain": drain, "status_file": status_file, "ray": ray}
    load = partial(options.settings_from, [path], config, assignments, metric=metric, **keep, **others)
    settings, service = load(), None
    if watch:
        from ckptd.daemon.events import start_logging
        from ckptd.daemon.service import Service

        start_logging(settings.log_format)
        service = Service(load, embedded=True)
    reader = Reader(settings.ray, meter)
    query = Query(
        series or (), lease=RENEWED_LEASE_S, purpose="exec", view=settings.watch[0].view, reader=reader
    )
    raise Exit(launch(Launch(path, command, query, resume_flag, allow_fresh_start), service))


def repair(
    path: RunPath,
    undo: Annotated[bool, Option("--undo", help="Move everything back out of quarantine.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be moved.")] = False,
    allow_fresh_start: options.FreshStart = False,
    settle: options.Settle = None,
    config: options.Config = None,
) -> None:
    """Quarantine the bad saves that a trainer's own auto-resume would pick."""
    from ckptd.client.finding import find
    from ckptd.client.repair import Repair
    from ckptd.client.repair import undo as move_back

    view, reader = options.way_of_reading(path, config, settle=settle)
    found = find(path, view)
    found.check_listable(found.path)
    if not found.path.is_dir() or found.key or (undo and dry_run):
        raise UsageError(
            "--undo takes no --dry-run" if undo and dry_run else f"{found.path} is no run's folder"
        )
    changes, code = move_back(found) if undo else [], 0
    for run in found.runs if not undo else ():
        reader.probe(run)
        for name in [series.name for series in run.series]:
            try:
                changes += Repair(found, reader, allow_fresh_start, dry_run).of_series(run, name)
            except (Damaged, TryAgain) as error:
                complain(error)
                code = max(code, error.exit_code)
    for change in changes:
        say(change)
    if not changes and not code:
        say("nothing to move")
    raise Exit(code)
