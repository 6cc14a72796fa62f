"""`ckptd restore`."""

from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag, value
from ckptd.cli.output import print_path
from ckptd.commands.restore import restore_all, restore_first, restore_step, resumable_first
from ckptd.errors import UsageError
from ckptd.resume.query import Query, best_first


@click.command("restore", epilog=examples("restore s3://bucket/gpt runs/gpt --step 4000"))
@click.argument("url", shell_complete=PATH.shell_complete)
@click.argument("folder", metavar="DIR", type=PATH)
@value("--step", "N", "Fetch the save of this step.", type=int)
@options.best
@flag("--all everything", "Fetch every save of every run.")
@options.together(options.series, options.metric, options.config)
def command(
    url: str,
    folder: Path,
    step: int | None,
    best: bool,
    everything: bool,
    series: tuple[str, ...],
    **flags: Any,
) -> None:
    """Fetch the latest save from a mirror, and print its path."""
    if (step is not None) + best + everything > 1:
        raise UsageError("give only one of --step, --best and --all")
    if everything and series:
        raise UsageError("--all fetches every series, so leave --series out")
    read_options, reader, mirror = options.read_options_and_mirror(folder, mirror=url, **flags)
    order = best_first if best else resumable_first
    query = Query(order=order, series=series, mirror=mirror, options=read_options, reader=reader)
    if everything:
        for path in restore_all(folder, query):
            print_path(path)
    else:
        print_path(restore_first(folder, query) if step is None else restore_step(folder, query, step))
