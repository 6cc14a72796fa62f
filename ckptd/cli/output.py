"""Printing: plain lines, JSON, paths for scripts, and progress bars."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ckptd.units import printable

_BAR_AFTER_S = 0.5


def say(text: object) -> None:
    print(printable(text))


def complain(text: object) -> None:
    first, *rest = str(text).split("\n")
    print(f"ckptd: {printable(first)}", *map(printable, rest), sep="\n", file=sys.stderr)


def print_path(path: os.PathLike[str]) -> None:
    """Print the very bytes of a path, since a script will open it."""
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    sys.stdout.buffer.flush()


def print_json(document: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(document, enc_hook=os.fspath), indent=1, allow_nan=False))


@contextmanager
def progress_bar(label: str, size: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, but only on a terminal and only once a read proves to be long."""
    began, done = time.monotonic(), 0
    update: Callable[[int], None] | None = None
    is_wanted = size and sys.stderr.isatty()

    def advance(count: int) -> None:
        nonlocal done, update
        done += count
        if is_wanted and not update and time.monotonic() > began + _BAR_AFTER_S:
            update = _start_bar(shown, label, size)
        if update:
            update(done)

    with ExitStack() as shown:
        yield advance


def _start_bar(shown: ExitStack, label: str, size: int) -> Callable[[int], None]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
    )
    bar = shown.enter_context(progress.Progress(*columns, console=Console(stderr=True), transient=True))
    task = bar.add_task(printable(label), total=size)
    return lambda done: bar.update(task, completed=done)
