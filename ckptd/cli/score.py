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
from ckptd.formats.values import number


@click.command("score", epilog=examples("score runs/gpt/checkpoint-500 accuracy=0.93"))
@click.argument("path", metavar="CHECKPOINT", type=PATH)
@click.argument("scores", metavar="NAME=VALUE...", nargs=-1, required=True)
def command(path: Path, scores: tuple[str, ...]) -> None:
    """Record scores that were measured outside the save."""
    parsed: dict[str, float | None] = {}
    for assignment in scores:
        name, _, typed = assignment.rpartition("=")
        if (score := number(typed)) is None or not name.strip():
            raise UsageError(
                f"{assignment!r} is not a score; write it like accuracy=0.93, with a decimal point"
            )
        parsed[name.strip()] = float(score) if math.isfinite(score) else None
    annotate.score(*options.open_target(path), parsed)
    say(f"scored {path}")
