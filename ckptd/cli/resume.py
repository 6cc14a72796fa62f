"""`ckptd resume`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag, value
from ckptd.cli.output import print_json, print_path
from ckptd.commands.resume import resume
from ckptd.resume.query import Query, order_for
from ckptd.resume.results import Checkpoint


@click.command(
    "resume", epilog=examples("resume runs/gpt", "resume runs/gpt --best --metric val_loss:min --weights")
)
@click.argument("path", type=PATH)
@options.series
@options.best
@options.across_runs
@flag("--weights", "Print safetensors weights, converting if need be.")
@flag("--no-convert", "With --weights, print the trainer's own file.")
@flag("--quick", "Do not read a save again that is verified and unchanged.")
@value("--wait", "DURATION", "Wait this long for a usable save.", default="0s")
@value("--hold", "DURATION", "Protect the save from pruning for this long.", default="10m", show_default=True)
@options.together(options.as_json, options.metric, options.ray, options.mirror, options.config)
def command(
    path: Path,
    series: tuple[str, ...],
    best: bool,
    across_runs: bool,
    weights: bool,
    no_convert: bool,
    quick: bool,
    wait: str,
    hold: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Print the save to resume from, verified in full."""
    read_options, reader, mirror = options.read_options_and_mirror(path, **flags)
    query = Query(
        order=order_for(best, weights),
        series=series,
        across_runs=across_runs,
        weights=weights and not no_convert,
        quick=quick,
        lease=options.seconds("--hold", hold),
        mirror=mirror,
        options=read_options,
        reader=reader,
    )
    point = resume(path, query, options.seconds("--wait", wait))
    if as_json:
        print_json({"schema": 1} | {field.name: getattr(point, field.name) for field in fields(Checkpoint)})
    else:
        print_path(point.weights if query.weights and point.weights else point.path)
