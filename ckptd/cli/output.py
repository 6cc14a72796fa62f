"""Printing: plain lines, JSON, and paths for scripts."""

import json
import os
import sys

from ckptd.cli.progress import without_progress
from ckptd.units import printable


def say(text: object) -> None:
    with without_progress():
        print(printable(text))


def complain(text: object) -> None:
    first, *rest = str(text).split("\n")
    with without_progress():
        print(f"ckptd: {printable(first)}", *map(printable, rest), sep="\n", file=sys.stderr)


def print_path(path: os.PathLike[str]) -> None:
    """Print the very bytes of a path, since a script will open it."""
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    sys.stdout.buffer.flush()


def print_json(document: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(document, enc_hook=os.fspath), indent=1, allow_nan=False))
