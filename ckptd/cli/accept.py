"""`ckptd accept`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.options import PATH
from ckptd.cli.output import say
from ckptd.commands import annotate


@click.command("accept")
@click.argument("paths", metavar="CHECKPOINT...", nargs=-1, required=True, type=PATH)
def command(paths: tuple[Path, ...]) -> None:
    """Overrule a verdict or a rejection."""
    for path in paths:
        overruled = annotate.accept(*options.open_target(path))
        say(f"accepted {path} despite: {overruled}" if overruled else f"{path} is good already")
