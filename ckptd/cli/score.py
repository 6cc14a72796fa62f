"""`ckptd score`."""

import math
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH
from ckptd.cli.output import say
from ckptd.commands import annotate
from ckptd.errors import UsageError


@click.command("score", epilog=examples("score runs/gpt/checkpoint-500 accuracy=0.93"))
@click.argument("path", metavar="CHECKPOINT", type=PATH)
@click.argument("scores", metavar="NAME=VALUE...", nargs=-1, required=True)
def command(path: Path, scores: tuple[str, ...]) -> None:
    """Record scores that were measured outside the checkpoint."""
    parsed: dict[str, float | None] = {}
    for each in scores:
        name, _, number = each.rpartition("=")
        try:
            parsed[name.strip()] = float(number) if math.isfinite(float(number)) else None
        except ValueError:
            name = ""
        if not name.strip():
            raise UsageError(f"{each!r} is not a score; write it like accuracy=0.93, with a decimal point")
    annotate.score(*options.open_target(path), parsed)
    say(f"scored {path}")
