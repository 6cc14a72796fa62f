"""`ckptd report`."""

import os
from pathlib import Path
from typing import Any

import click
from msgspec.structs import fields

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, value
from ckptd.cli.output import print_json, say
from ckptd.cli.progress import progress_bar
from ckptd.cli.render.report import report_lines
from ckptd.config.values import page_name
from ckptd.errors import UsageError
from ckptd.events import log
from ckptd.report.build import build
from ckptd.report.savings import Typed
from ckptd.rights import real_path


@click.command("report", epilog=examples("report /data", "report -c ckptd.yaml -o report.html"))
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=PATH)
@value("-o --output", "FILE.html", "Write a page with a plot for each run.", type=PATH)
@options.as_json
@options.together(options.policy, options.mirror, options.status_file)
def command(paths: tuple[Path, ...], output: Path | None, as_json: bool, **flags: Any) -> None:
    """Show who uses the space, what could be freed, and what needs a person. Changes no run."""
    settings = options.settings_from(list(dict.fromkeys(paths)), **flags)
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"{path} does not exist, or is not a folder")
    page = _page_path(output) if output else None
    config = flags["config"] or os.environ.get("CKPTD_CONFIG")
    typed = Typed(
        Path(config).expanduser().absolute() if config else None, flags["assignments"], flags["metric"]
    )
    contents, sources = build(settings, typed, progress_bar)
    if page:
        from ckptd.report.page import first_private, write_page

        try:
            write_page(contents, sources, page)
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from None
        if private := first_private(sources, page):
            log.info(f"not everyone can read the page, because not everyone can read {private}")
    if as_json:
        print_json({"schema": 1, **{field.name: getattr(contents, field.name) for field in fields(contents)}})
    elif page:
        say(f"wrote {output}")
    else:
        print(*report_lines(contents), sep="\n")


def _page_path(output: Path) -> Path:
    try:
        page_name(output)
    except ValueError as error:
        raise UsageError(f"-o: {error}") from None
    if not (folder := real_path(output.parent)).is_dir():
        raise UsageError(f"cannot write {output}: its folder does not exist")
    return folder / output.name
