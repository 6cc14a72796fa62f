"""`ckptd verify`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH
from ckptd.cli.output import print_json, say
from ckptd.cli.progress import showing_progress
from ckptd.commands.verify import verify as verify_target
from ckptd.errors import NoCheckpoints, UsageError
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.findings import State
from ckptd.resume.target import locate
from ckptd.units import format_size


@click.command("verify", epilog=examples("verify runs/gpt/checkpoint-500"))
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@options.together(options.as_json, options.ray, options.config)
def command(paths: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Check every byte of saves for damage. Exits 4 if anything is damaged."""
    if absent := [path for path in paths if not os.path.exists(os.path.expanduser(path))]:
        raise UsageError(f"{absent[0]} does not exist")
    entries, codes = [], set()
    with showing_progress():
        for path in paths:
            read_options, reader = options.read_options(path, **flags)
            for checkpoint in verify_target(locate(path, read_options), reader):
                may_change = checkpoint.state is State.WRITING or checkpoint.is_transient
                codes.add(0 if checkpoint.state is State.GOOD else 75 if may_change else 4)
                entries.append(_entry(checkpoint))
                if not as_json:
                    say(_line(checkpoint))
    if as_json:
        print_json({"schema": 1, "checkpoints": entries})
    if not entries:
        raise NoCheckpoints(f"no saves in {', '.join(map(str, paths))}")
    sys.exit(4 if 4 in codes else max(codes))


def _entry(checkpoint: Checkpoint) -> dict[str, object]:
    return {
        "path": checkpoint.full_path,
        "step": checkpoint.step,
        "state": checkpoint.state,
        "resumable": checkpoint.resumable,
        "bytes": checkpoint.size,
        "checks": checkpoint.checks,
        "findings": checkpoint.findings,
    }


def _line(checkpoint: Checkpoint) -> str:
    remarks = [finding.message for finding in checkpoint.findings if not finding.state]
    detail = describe_findings(checkpoint) or "; ".join([", ".join(checkpoint.checks), *remarks])
    return (
        f"{checkpoint.state:<10} {format_size(checkpoint.size):>9}  {_short(checkpoint.full_path)}: {detail}"
    )


def _short(path: Path) -> Path:
    try:
        return path.relative_to(Path.cwd())
    except (ValueError, OSError):
        return path
