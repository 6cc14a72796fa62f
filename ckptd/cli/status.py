"""`ckptd status`."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import flag
from ckptd.cli.render.dashboard import dashboard
from ckptd.cli.render.tables import wrapped
from ckptd.errors import TryAgain, UsageError
from ckptd.store.status_file import StatusSnapshot, default_path, read_status


@click.command("status", epilog=examples("status --watch"))
@options.status_file
@options.config
@options.as_json
@flag("--ready", "Exit 0 once this daemon has indexed its runs.")
@flag("--live", "Exit 0 while the daemon reports.")
@flag("--watch", "Keep a live view on the screen.")
def command(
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
        print(*dashboard(seen), sep="\n")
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
    try:
        while True:
            try:
                lines = dashboard(_read(path))
            except TryAgain as error:
                lines = wrapped(str(error))
            if len(lines) > (height := shutil.get_terminal_size().lines - 1):
                lines[height - 1 :] = [f"{len(lines) - height + 1} more lines; see them all without --watch"]
            click.clear()
            print(*lines, sep="\n", flush=True)
            time.sleep(1)
    except KeyboardInterrupt:
        sys.exit(0)
