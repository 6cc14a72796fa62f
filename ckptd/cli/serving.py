"""`run`, `status` and `doctor`."""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, flag
from ckptd.cli.output import print_json, progress_bar, say
from ckptd.errors import TryAgain, UsageError
from ckptd.store.status_file import StatusSnapshot, default_path, read_status

if TYPE_CHECKING:
    from ckptd.config.settings import Settings


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=PATH)
@flag("--once", "Settle everything that is there, then exit.")
@flag("--dry-run", "Say what would be deleted. Write nothing.")
@options.daemon
def run(paths: tuple[Path, ...], once: bool, dry_run: bool, **flags: Any) -> None:
    """Watch, verify, convert, prune and index. With no keep rule, nothing is deleted."""
    from ckptd.daemon.log import start_logging
    from ckptd.daemon.service import Service

    load = partial(options.settings_from, paths, **flags)
    settings = load()
    if once and (absent := [entry.path for entry in settings.watch if not os.path.isdir(entry.path)]):
        raise UsageError(f"{absent[0]} is not there, or is no folder")
    if once and dry_run:
        sys.exit(_show_plan(settings))
    start_logging(settings.log_format)
    service = Service(load, dry_run)
    service.handle_signals()
    sys.exit(service.run(once))


def _show_plan(settings: "Settings") -> int:
    from ckptd.cli.listing import print_listing
    from ckptd.commands.preview import preview
    from ckptd.engine.reader import Reader
    from ckptd.planner.report import is_blocked

    result = preview(settings, Reader(settings.ray, progress_bar), quick=False, inherit=False)
    print_listing(result)
    return 5 if is_blocked(result.plan) else 0


@click.command()
@options.status_file
@options.config
@options.as_json
@flag("--ready", "Exit 0 once this daemon has indexed its runs.")
@flag("--live", "Exit 0 while the daemon reports.")
@flag("--watch", "Keep a live view on the screen.")
def status(
    status_file: Path | None, config: Path | None, as_json: bool, ready: bool, live: bool, watch: bool
) -> None:
    """Show what the daemon last reported. Exits 75 if it is not running."""
    if as_json + ready + live + watch > 1:
        raise UsageError("give only one of --json, --ready, --live and --watch")
    path = _status_path(status_file, config)
    if watch:
        _watch(path)
    seen = _read(path)
    if as_json:
        print(json.dumps(seen.document | {"alive": not seen.why_dead}, indent=1))
    elif not (ready or live):
        from ckptd.cli.dashboard import dashboard
        from ckptd.cli.tables import console

        console().print(dashboard(seen))
    if seen.why_dead:
        raise TryAgain(f"{seen.why_dead} ({path})")
    if ready and not (seen.document.get("ready") and seen.is_locked):
        raise TryAgain("ckptd has not indexed its runs yet")


def _status_path(given: Path | None, config: Path | None) -> Path:
    named = given or os.environ.get("CKPTD_STATUS_FILE")
    if not named and (config or os.environ.get("CKPTD_CONFIG")):
        from ckptd.config.loading import load_settings

        named = load_settings(config).status_file
    return Path(os.path.expanduser(named)) if named else default_path()


def _read(path: Path) -> StatusSnapshot:
    try:
        return read_status(path)
    except OSError as error:
        raise TryAgain(
            f"cannot read {path}: {error.strerror}; is ckptd running, and with this --status-file?"
        ) from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _watch(path: Path) -> None:
    from rich.live import Live

    from ckptd.cli.dashboard import dashboard
    from ckptd.cli.tables import console, text

    try:
        with Live(console=console(), screen=True, auto_refresh=False) as view:
            while True:
                try:
                    view.update(dashboard(_read(path)), refresh=True)
                except TryAgain as error:
                    view.update(text(error), refresh=True)
                time.sleep(1)
    except KeyboardInterrupt:
        sys.exit(0)


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=PATH)
@options.as_json
@options.policy
def doctor(paths: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Check a set-up before trusting it. Exits 2 if something needs fixing."""
    from ckptd.commands.doctor import diagnose
    from ckptd.model.problems import Problem

    results = list(diagnose(options.settings_from(paths, **flags)))
    problems = [each for each in results if isinstance(each, Problem)]
    if as_json:
        print_json(
            {"schema": 1, "passed": [each for each in results if isinstance(each, str)], "problems": problems}
        )
    for each in results if not as_json else ():
        say(f"ok   {each}" if isinstance(each, str) else f"FIX  {each.path}: {each.message}")
        if isinstance(each, Problem):
            say(f"     {each.fix}")
    sys.exit(2 if problems else 0)
