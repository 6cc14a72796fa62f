"""The look that the commands share. A terminal gets colours and wrapping, and a pipe gets plain lines."""

import os
import shutil
import sys
import textwrap
from collections.abc import Sequence

import click

from ckptd.units import printable

_COLOURS = {
    **dict.fromkeys(["good", "ok"], "green"),
    **dict.fromkeys(["writing", "unverified", "starting", "surplus", "degraded", "unreadable"], "yellow"),
    **dict.fromkeys(["suspect", "retired", "changed", "reshaped"], "yellow"),
    **dict.fromkeys(["incomplete", "corrupt", "nonfinite", "rejected", "delete", "stopped", "dead"], "red"),
}
_COLOURED = ("STATE", "PLAN", "HEALTH", "CHANGE")


def terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def styled(value: object, colour: str | None = None, bold: bool = False) -> str:
    is_plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return _cell(value) if is_plain else click.style(_cell(value), colour, bold=bold)


def state_word(word: str) -> str:
    return styled(word, _COLOURS.get(word))


def wrapped(text: str, indent: str = "") -> list[str]:
    """Return a sentence in lines that fit the terminal. No path is broken, so that it can be copied."""
    if not (width := terminal_width()):
        return [indent + printable(text)]
    wrapper = textwrap.TextWrapper(
        width, indent, indent + "  ", break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(printable(text))


def problem_lines(code: str, path: str, message: str, fix: str) -> list[str]:
    first, *rest = wrapped(f"{code} {path}: {message}")
    return [
        styled(code, "yellow", bold=True) + first.removeprefix(code),
        *rest,
        *wrapped(f"fix: {fix}", "  "),
    ]


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(*table_lines(columns, rows), sep="\n")


def table_lines(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Lay out a table. A heading that starts with `>` is set right, and one that ends with `~` may wrap.

    In a pipe each row stays one line, for grep.
    """
    headings = [printable(column.removeprefix(">").removesuffix("~")) for column in columns]
    cells = [headings, *([_cell(value) for value in row] for row in rows)]
    if width := terminal_width():
        return _fitted(columns, cells, width)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(size) if column.startswith(">") else cell.ljust(size)
            for column, cell, size in zip(columns, row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]


def _fitted(columns: Sequence[str], cells: list[list[str]], width: int) -> list[str]:
    # Imported here, since it would add a fifth to the time of a script's quick call.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, console = Table(box=None, pad_edge=False, header_style="bold"), Console(width=width)
    for column, heading in zip(columns, cells[0], strict=True):
        table.add_column(
            Text(heading),
            justify="right" if column[0] == ">" else "left",
            no_wrap=column[-1] != "~",
            overflow="fold",
        )
    for row in cells[1:]:
        styles = (
            _COLOURS.get(cell, "") if name in _COLOURED else ""
            for name, cell in zip(cells[0], row, strict=True)
        )
        table.add_row(*map(Text, row, styles))
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


def _cell(value: object) -> str:
    return "-" if value is None else printable(value)
