"""`ckptd run`."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag
from ckptd.cli.progress import progress_bar, showing_progress, without_progress
from ckptd.config.settings import Settings
from ckptd.daemon.log import start_logging
from ckptd.daemon.service import Service
from ckptd.errors import NoRoom, TryAgain, UsageError
from ckptd.units import format_count


@click.command(
    "run",
    epilog=examples(
        "run runs --keep-latest 3 --metric val_loss:min --min-free 100GiB",
        "run runs --keep-latest 3 --once --dry-run",
    ),
)
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=PATH)
@flag("--once", "Verify, export and prune what is there now, then exit.")
@flag("--dry-run", "Say what would be deleted. Write nothing.")
@options.daemon
def command(paths: tuple[Path, ...], once: bool, dry_run: bool, **flags: Any) -> None:
    """Run the daemon, which verifies, exports and prunes. With no keep rule, nothing is deleted."""
    load = partial(options.settings_from, paths, **flags)
    settings = load()
    if once and (absent := [entry.path for entry in settings.watch if not os.path.isdir(entry.path)]):
        raise UsageError(f"{absent[0]} does not exist, or is not a folder")
    if once and dry_run:
        sys.exit(_show_plan(settings))
    start_logging(settings.log_format, without_progress)
    service = Service(load, dry_run, arguments=_for_the_report(paths, flags))
    service.handle_signals()
    with showing_progress(partial(_how_far, service)) if once else nullcontext():
        sys.exit(service.run(once))


def _how_far(service: Service) -> str:
    counts = sum((loop.reconciler.how_far() for loop in service.loops), Counter[str]())
    if not counts:
        return "looking at the saves"
    checked = format_count(counts["checked"], "save")
    return f"{checked} checked, {counts['waiting']} waiting, {counts['deleted']} deleted"


def _for_the_report(paths: Sequence[Path], flags: Mapping[str, Any]) -> list[str]:
    """Return the arguments with which `ckptd report` has this daemon's paths and rules."""
    words = []
    for name, given in flags.items():
        option = "--set" if name == "assignments" else f"--{name.replace('_', '-')}"
        if given is not None and name not in ("rescan", "drain", "ray"):
            words += [f"{option}={value}" for value in (given if isinstance(given, tuple) else [given])]
    return [*words, "--", *map(str, paths)]


def _show_plan(settings: Settings) -> int:
    from ckptd.cli.render.listing import print_listing
    from ckptd.commands.preview import preview
    from ckptd.engine.reader import Reader
    from ckptd.planner.report import is_blocked

    with showing_progress():
        result = preview(settings, Reader(settings.ray, progress_bar), quick=False, inherit="nothing")
    print_listing(result)
    if is_blocked(result.plan):
        return NoRoom.exit_code
    return TryAgain.exit_code if result.is_mirror_unreachable else 0
