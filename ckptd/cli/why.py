"""`ckptd why`."""

import time
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.options import PATH
from ckptd.cli.output import print_json, say
from ckptd.commands.why import explain


@click.command("why")
@click.argument("path", metavar="CHECKPOINT", type=PATH)
@options.together(options.as_json, options.config)
def command(path: Path, as_json: bool, config: Path | None) -> None:
    """Say why a checkpoint is kept, or why it went."""
    explanation = explain(path, config)
    if as_json:
        print_json({"schema": 1, **explanation._asdict()})
        return
    say(f"{explanation.path}: {explanation.state}")
    for line in filter(
        None, [explanation.plan and f"{explanation.plan}: {explanation.why}", explanation.advice]
    ):
        say(f"  {line}")
    for entry in explanation.journal:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
        say(f"  {when} {entry.event}" + (f": {entry.reason}" if entry.reason else ""))
