"""`ckptd pin`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH
from ckptd.cli.output import say
from ckptd.commands import pins


@click.command("pin", epilog=examples("pin runs/gpt/checkpoint-500 --reason 'used in the paper'"))
@click.argument("paths", metavar="CHECKPOINT...", nargs=-1, required=True, type=PATH)
@options.reason
def command(paths: tuple[Path, ...], reason: str | None) -> None:
    """Keep a save until it is unpinned."""
    for path in paths:
        say(f"pinned {pins.pin(*options.open_target(path), reason)}")
