"""The `ckptd` command. docs/commands.md describes each subcommand."""

import atexit
import gc
import importlib
import logging
import os
import sys
import traceback
from collections import UserDict
from typing import Any

import click

from ckptd import __version__
from ckptd.cli.help import EXIT_CODES, GROUPS, GroupedCommands, examples
from ckptd.cli.output import complain
from ckptd.errors import CkptdError


class _Commands(UserDict[str, Any]):
    """Imports a command's module when it is first asked for, so that a status probe starts quickly."""

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = importlib.import_module(self.data[name]).command
        return command


@click.group(
    cls=GroupedCommands,
    commands=_Commands({name: f"ckptd.cli.{name}" for names in GROUPS.values() for name in names}),
    epilog=examples("ls /data/runs", "run /data/runs --keep-latest 3") + f"\n\n{EXIT_CODES}",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="ckptd %(version)s")
def ckptd() -> None:
    """Verifies, converts, prunes and indexes ML training checkpoints."""


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def main(arguments: list[str] | None = None) -> None:
    # Listings and pickles make many objects and next to no cycles, and the exit need not look for any.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    log = logging.getLogger("ckptd")
    log.handlers, log.propagate = [_Complaints()], False
    log.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        ckptd(arguments, prog_name="ckptd")
    except CkptdError as error:
        complain(error)
        sys.exit(error.exit_code)
    except OSError as error:
        complain(error)
        sys.exit(1)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}, version {__version__}"
        complain(f"internal error: {type(error).__name__}: {error} ({where}); please report it")
        sys.exit(1)
