"""`ckptd accept`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, value
from ckptd.cli.output import say
from ckptd.commands import annotate
from ckptd.errors import UsageError


@click.command("accept", epilog=examples("accept runs/gpt/checkpoint-500", "accept runs/gpt --after 12000"))
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@value("--after", "STEP", "Take back the rejections of the run PATH beyond this step.", type=int)
@options.series
def command(paths: tuple[Path, ...], after: int | None, series: tuple[str, ...]) -> None:
    """Use a save that was found bad, rejected or suspect.

    Given a run, it accepts that run's suspect saves or, if it has none and is stalled, that it has finished.
    """
    for path in paths:
        target, reader = options.open_target(path)
        if after is None and (target.key or not target.runs):
            overruled = annotate.accept(target, reader)
            say(f"accepted {path} despite: {overruled}" if overruled else f"{path} is good already")
            continue
        accepted = annotate.accept_run(target, reader, after, series)
        if not accepted and after is None and annotate.accept_silence(target, reader, series):
            accepted = [f"accepted that {path} has finished; it is not stalled unless it saves again"]
        if not accepted and after is None:
            raise UsageError(f"{path} is not a save, and has no suspect save; `ckptd ls` lists its saves")
        for line in accepted or [f"{path} has no rejected save after step {after}"]:
            say(line)
