"""`ckptd unpin`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH
from ckptd.cli.output import say
from ckptd.commands import pins


@click.command("unpin", epilog=examples("unpin runs/gpt/checkpoint-500"))
@click.argument("paths", metavar="CHECKPOINT...", nargs=-1, required=True, type=PATH)
def command(paths: tuple[Path, ...]) -> None:
    """Leave a pinned save to the keep rules again."""
    for path in paths:
        say(f"unpinned {path}" if pins.unpin(*options.open_target(path)) else f"{path} was not pinned")
