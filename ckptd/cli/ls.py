"""`ckptd ls`."""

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
from ckptd.errors import UsageError
from ckptd.model.files import ReadOptions


@click.command("ls")
@click.argument("path", type=PATH)
@options.as_json
@flag("--quick", "Read only the structure of saves that have no verdict.")
@options.policy
def command(path: Path, as_json: bool, quick: bool, **flags: Any) -> None:
    """List checkpoints with their states, scores and plan. Writes nothing."""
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
