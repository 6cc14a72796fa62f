"""`pin`, `unpin`, `reject`, `accept` and `score`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ckptd.cli import options
from ckptd.cli.output import say
from ckptd.errors import UsageError

if TYPE_CHECKING:
    from ckptd.client.finding import Found
    from ckptd.client.reader import Reader

Saves = Annotated[list[Path], Argument(metavar="CHECKPOINT...", readable=False)]


def _open(path: Path) -> "tuple[Found, Reader]":
    from ckptd.client.finding import find

    view, reader = options.way_of_reading(path)
    return find(path, view), reader


def pin(paths: Saves, reason: options.Reason = None) -> None:
    """Keep a checkpoint until it is unpinned."""
    from ckptd.client import marks

    for path in paths:
        say(f"pinned {marks.pin(*_open(path), reason)}")


def unpin(paths: Saves) -> None:
    """Leave a pinned checkpoint to the keep rules again."""
    from ckptd.client import marks

    for path in paths:
        say(f"unpinned {path}" if marks.unpin(*_open(path)) else f"{path} was not pinned")


def reject(
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Checkpoints or, with --after, a run.", readable=False)
    ],
    after: Annotated[int | None, Option(metavar="STEP", help="Reject every save beyond this step.")] = None,
    series: options.Series = None,
    reason: options.Reason = None,
) -> None:
    """Never resume from a checkpoint. It becomes surplus; `accept` takes this back."""
    from ckptd.client import marks

    for path in paths:
        rejected = marks.reject(*_open(path), after, series or (), reason)
        for line in [f"rejected {each}" for each in rejected] or [f"{path} has no save after step {after}"]:
            say(line)


def accept(paths: Saves) -> None:
    """Overrule a verdict or a rejection."""
    from ckptd.client import marks

    for path in paths:
        overruled = marks.accept(*_open(path))
        say(f"accepted {path} despite: {overruled}" if overruled else f"{path} is good already")


def score(
    path: Annotated[Path, Argument(metavar="CHECKPOINT", readable=False)],
    scores: Annotated[list[str], Argument(metavar="NAME=VALUE...")],
) -> None:
    """Record scores that were measured outside the checkpoint."""
    from ckptd.client import marks

    parsed: dict[str, float | None] = {}
    for each in scores:
        name, _, value = each.rpartition("=")
        try:
            parsed[name.strip()] = float(value) if math.isfinite(float(value)) else None
        except ValueError:
            name = ""
        if not name.strip():
            raise UsageError(f"{each!r} is no score; write it like accuracy=0.93, with a decimal point")
    marks.score(*_open(path), parsed)
    say(f"scored {path}")
