"""`ckptd ls`."""

import sys
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, flag
from ckptd.cli.output import print_json, progress_bar
from ckptd.cli.render.listing import listing_document, print_listing
from ckptd.commands.preview import preview
from ckptd.commands.target import locate
from ckptd.engine.reader import Reader
from ckptd.errors import TryAgain, UsageError
from ckptd.model.files import ReadOptions


@click.command("ls")
@click.argument("path", type=PATH)
@options.as_json
@flag("--quick", "Read only the structure of saves that have no verdict.")
@options.together(options.policy, options.mirror)
def command(path: Path, as_json: bool, quick: bool, **flags: Any) -> None:
    """List checkpoints with their states, scores and plan. Writes nothing."""
    target = locate(path, ReadOptions(), deep=False)
    target.check_listable(target.path)
    folder = target.runs[0].path if target.key else target.path
    settings = options.settings_from([folder], **flags)
    if not folder.is_dir() and (folder.exists() or not settings.watch[0].mirror.to):
        raise UsageError(f"{folder} is not there, or is no folder")
    result = preview(settings, Reader(settings.ray, progress_bar), quick)
    if as_json:
        print_json(listing_document(result))
    else:
        print_listing(result)
    if result.is_mirror_unreachable:
        sys.exit(TryAgain.exit_code)
