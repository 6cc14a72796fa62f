"""`ckptd repair`."""

import sys
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag
from ckptd.cli.output import complain, say
from ckptd.errors import Damaged, TryAgain, UsageError
from ckptd.resume.repair import Repair
from ckptd.resume.repair import undo as move_back
from ckptd.resume.target import locate


@click.command("repair", epilog=examples("repair runs/gpt --dry-run"))
@click.argument("path", type=PATH)
@flag("--undo", "Move everything back out of quarantine.")
@flag("--dry-run", "Only say what would be moved.")
@options.together(options.allow_fresh_start, options.settle, options.config)
def command(path: Path, undo: bool, dry_run: bool, allow_fresh_start: bool, **flags: Any) -> None:
    """Move aside the bad saves that a trainer would resume from."""
    if undo and dry_run:
        raise UsageError("--undo takes no --dry-run")
    read_options, reader = options.read_options(path, **flags)
    target = locate(path, read_options)
    target.check_listable(target.path)
    if not target.path.is_dir() or target.key:
        raise UsageError(f"{target.path} is not the folder of a run")
    codes = []
    repair = Repair(target, reader, allow_fresh_start, dry_run)
    outcomes = move_back(target) if undo else repair.of_every_series()
    for outcome in outcomes:
        if isinstance(outcome, (Damaged, TryAgain)):
            complain(outcome)
            codes.append(outcome.exit_code)
        else:
            say(outcome)
            codes.append(0)
    if not codes:
        say("nothing to move")
    sys.exit(max(codes, default=0))
