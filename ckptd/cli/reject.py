"""`ckptd reject`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, value
from ckptd.cli.output import say
from ckptd.commands import annotate


@click.command("reject", epilog=examples("reject runs/gpt --after 12000", "reject runs/gpt/checkpoint-500"))
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@value("--after", "STEP", "Reject every save of the run PATH beyond this step.", type=int)
@options.series
@options.reason
def command(paths: tuple[Path, ...], after: int | None, series: tuple[str, ...], reason: str | None) -> None:
    """Never resume from a save. Pruning may then delete it; `accept` takes this back."""
    for path in paths:
        rejected = annotate.reject(*options.open_target(path), after, series, reason)
        for line in [f"rejected {path}" for path in rejected] or [f"{path} has no save after step {after}"]:
            say(line)
