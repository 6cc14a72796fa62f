"""`ckptd undelete`."""

import sys
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, value
from ckptd.cli.output import complain, say
from ckptd.commands.undelete import undelete
from ckptd.errors import CkptdError


@click.command("undelete", epilog=examples("undelete runs/gpt", "undelete runs/gpt --step 500"))
@click.argument("path", type=PATH)
@value("--step steps", "N", "Only the save of this step. Repeat it for several.", type=int, multiple=True)
@options.config
def command(path: Path, steps: tuple[int, ...], config: Path | None) -> None:
    """Bring deleted saves back from the trash. They then stay for a day, whatever the rules say."""
    codes = []
    for outcome in undelete(path, steps, *options.read_options(path, config=config)):
        if isinstance(outcome, CkptdError):
            complain(outcome)
            codes.append(outcome.exit_code)
        else:
            say(f"undeleted {outcome}")
            codes.append(0)
    if 0 in codes:
        complain("what is back stays for a day; to keep it longer, change the keep rules or `ckptd pin` it")
    sys.exit(max(codes, default=0))
