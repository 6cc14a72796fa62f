"""The `ckptd` command. docs/commands.md describes each subcommand."""

import logging
import sys
from typing import Annotated

import typer

from ckptd import __version__
from ckptd.cli import curating, inspecting, resuming, serving
from ckptd.cli.output import complain
from ckptd.errors import CkptdError

_EXIT_CODES = (
    "Exit codes: 0 done, 1 unexpected, 2 usage or config, 3 no checkpoints yet, 4 damage, "
    "5 the disk target cannot be met, 75 try again later."
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog=_EXIT_CODES,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    *(serving.run, inspecting.ls, inspecting.verify, resuming.resume, resuming.export, resuming.exec_),
    *(serving.status, curating.pin, curating.unpin, curating.reject, curating.accept, curating.score),
    *(inspecting.why, resuming.repair, serving.doctor),
):
    app.command(_command.__name__.rstrip("_"))(_command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"ckptd {__version__}")
        raise typer.Exit


@app.callback()
def _ckptd(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Verifies, converts, prunes and indexes ML training checkpoints."""


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("ckptd")
    log.handlers, log.propagate = [_Complaints()], False
    log.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="ckptd")
    except CkptdError as error:
        complain(error)
        sys.exit(error.exit_code)
