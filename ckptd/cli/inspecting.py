"""`ls`, `verify` and `why`."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, flag
from ckptd.cli.output import print_json, progress_bar, say
from ckptd.errors import NoCheckpoints, UsageError
from ckptd.units import format_size


@click.command()
@click.argument("path", type=PATH)
@options.as_json
@flag("--quick", "Read only the structure of saves that have no verdict.")
@options.policy
def ls(path: Path, as_json: bool, quick: bool, **flags: Any) -> None:
    """List checkpoints with their states, scores and plan. Writes nothing."""
    from ckptd.cli.listing import listing_document, print_listing
    from ckptd.commands.preview import preview
    from ckptd.commands.target import locate
    from ckptd.engine.reader import Reader
    from ckptd.model.files import ReadOptions

    target = locate(path, ReadOptions(), deep=False)
    target.check_listable(target.path)
    folder = target.runs[0].path if target.key else target.path
    if not folder.is_dir():
        raise UsageError(f"{folder} is not there, or is no folder")
    settings = options.settings_from([folder], **flags)
    result = preview(settings, Reader(settings.ray, progress_bar), quick)
    if as_json:
        print_json(listing_document(result))
    else:
        print_listing(result)


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@options.together(options.as_json, options.ray, options.config)
def verify(paths: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Read every byte. Exits 4 if anything is damaged."""
    from ckptd.commands.target import locate
    from ckptd.commands.verify import verify as verify_target
    from ckptd.history.wording import describe_findings
    from ckptd.model.findings import State

    if absent := [path for path in paths if not os.path.exists(os.path.expanduser(path))]:
        raise UsageError(f"{absent[0]} does not exist")
    entries, codes = [], set()
    for path in paths:
        view, reader = options.read_options(path, **flags)
        for save in verify_target(locate(path, view), reader):
            is_passing = save.state is State.WRITING or save.is_transient
            codes.add(0 if save.state is State.GOOD else 75 if is_passing else 4)
            facts = {"step": save.step, "state": save.state, "resumable": save.resumable, "bytes": save.size}
            entries.append(
                {"path": save.full_path, **facts, "checks": save.checks, "findings": save.findings}
            )
            if not as_json:
                remarks = "; ".join(finding.message for finding in save.findings if not finding.state)
                detail = describe_findings(save) or "; ".join(filter(None, [", ".join(save.checks), remarks]))
                say(f"{save.state:<10} {format_size(save.size):>9}  {_short(save.full_path)}: {detail}")
    if as_json:
        print_json({"schema": 1, "checkpoints": entries})
    if not entries:
        raise NoCheckpoints(f"no checkpoints in {', '.join(map(str, paths))}")
    sys.exit(4 if 4 in codes else max(codes))


@click.command()
@click.argument("path", metavar="CHECKPOINT", type=PATH)
@options.together(options.as_json, options.config)
def why(path: Path, as_json: bool, config: Path | None) -> None:
    """Say why a checkpoint is kept, or why it went."""
    from ckptd.commands.why import explain

    story = explain(path, lambda run: options.settings_from([run], config))
    if as_json:
        print_json({"schema": 1, **story._asdict()})
        return
    say(f"{story.path}: {story.state}")
    for line in filter(None, [story.plan and f"{story.plan}: {story.why}", story.advice]):
        say(f"  {line}")
    for entry in story.journal:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
        say(f"  {when} {entry.event}" + (f": {entry.reason}" if entry.reason else ""))


def _short(path: Path) -> Path:
    try:
        return path.relative_to(Path.cwd())
    except (ValueError, OSError):
        return path
