"""`ckptd accept`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, value
from ckptd.cli.output import say
from ckptd.commands import annotate
from ckptd.errors import UsageError


@click.command("accept")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@value("--after", "STEP", "Take back the rejections of the run PATH beyond this step.", type=int)
@options.series
def command(paths: tuple[Path, ...], after: int | None, series: tuple[str, ...]) -> None:
    """Overrule a verdict, a rejection or a suspicion.

    Given a run, it accepts that run's suspect saves.
    """
    for path in paths:
        target, reader = options.open_target(path)
        if after is None and (target.key or not target.runs):
            overruled = annotate.accept(target, reader)
            say(f"accepted {path} despite: {overruled}" if overruled else f"{path} is good already")
            continue
        accepted = annotate.accept_run(target, reader, after, series)
        if not accepted and after is None:
            raise UsageError(f"{path} is no checkpoint, and has no suspect save; `ckptd ls` lists its saves")
        for line in accepted or [f"{path} has no rejected save after step {after}"]:
            say(line)
