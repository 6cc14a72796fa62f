"""`pin`, `unpin`, `reject`, `accept` and `score`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, value
from ckptd.cli.output import say
from ckptd.errors import UsageError

if TYPE_CHECKING:
    from ckptd.commands.target import Target
    from ckptd.engine.reader import Reader


def _open(path: Path) -> "tuple[Target, Reader]":
    from ckptd.commands.target import locate

    view, reader = options.read_options(path)
    return locate(path, view), reader


@click.command()
@click.argument("paths", metavar="CHECKPOINT...", nargs=-1, required=True, type=PATH)
@options.reason
def pin(paths: tuple[Path, ...], reason: str | None) -> None:
    """Keep a checkpoint until it is unpinned."""
    from ckptd.commands import annotate

    for path in paths:
        say(f"pinned {annotate.pin(*_open(path), reason)}")


@click.command()
@click.argument("paths", metavar="CHECKPOINT...", nargs=-1, required=True, type=PATH)
def unpin(paths: tuple[Path, ...]) -> None:
    """Leave a pinned checkpoint to the keep rules again."""
    from ckptd.commands import annotate

    for path in paths:
        say(f"unpinned {path}" if annotate.unpin(*_open(path)) else f"{path} was not pinned")


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@value("--after", "STEP", "Reject every save of the run PATH beyond this step.", type=int)
@options.series
@options.reason
def reject(paths: tuple[Path, ...], after: int | None, series: tuple[str, ...], reason: str | None) -> None:
    """Never resume from a checkpoint. It becomes surplus; `accept` takes this back."""
    from ckptd.commands import annotate

    for path in paths:
        rejected = annotate.reject(*_open(path), after, series, reason)
        for line in [f"rejected {each}" for each in rejected] or [f"{path} has no save after step {after}"]:
            say(line)


@click.command()
@click.argument("paths", metavar="CHECKPOINT...", nargs=-1, required=True, type=PATH)
def accept(paths: tuple[Path, ...]) -> None:
    """Overrule a verdict or a rejection."""
    from ckptd.commands import annotate

    for path in paths:
        overruled = annotate.accept(*_open(path))
        say(f"accepted {path} despite: {overruled}" if overruled else f"{path} is good already")


@click.command()
@click.argument("path", metavar="CHECKPOINT", type=PATH)
@click.argument("scores", metavar="NAME=VALUE...", nargs=-1, required=True)
def score(path: Path, scores: tuple[str, ...]) -> None:
    """Record scores that were measured outside the checkpoint."""
    from ckptd.commands import annotate

    parsed: dict[str, float | None] = {}
    for each in scores:
        name, _, number = each.rpartition("=")
        try:
            parsed[name.strip()] = float(number) if math.isfinite(float(number)) else None
        except ValueError:
            name = ""
        if not name.strip():
            raise UsageError(f"{each!r} is no score; write it like accuracy=0.93, with a decimal point")
    annotate.score(*_open(path), parsed)
    say(f"scored {path}")
