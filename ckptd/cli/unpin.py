"""`ckptd unpin`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.options import PATH
from ckptd.cli.output import say
from ckptd.commands import annotate


@click.command("unpin")
@click.argument("paths", metavar="CHECKPOINT...", nargs=-1, required=True, type=PATH)
def command(paths: tuple[Path, ...]) -> None:
    """Leave a pinned checkpoint to the keep rules again."""
    for path in paths:
        say(f"unpinned {path}" if annotate.unpin(*options.open_target(path)) else f"{path} was not pinned")
