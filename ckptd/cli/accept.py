"""`ckptd accept`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, value
from ckptd.cli.output import say
from ckptd.commands import annotate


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
        nothing = f"{path} has no rejected save after step {after}"
        if after is None:
            nothing = f"{path} has no suspect save; to accept a bad one, give its own path"
        for line in annotate.accept_run(target, reader, after, series) or [nothing]:
            say(line)
