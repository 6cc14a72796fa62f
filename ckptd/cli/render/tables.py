"""The look that `ls` and `status` share. Users' text only ever enters as `Text`, so it is never markup."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ckptd.units import printable

STYLES = {
    **dict.fromkeys(["good", "ok"], "green"),
    **dict.fromkeys(["writing", "unverified", "starting", "surplus", "degraded", "unreadable"], "yellow"),
    **dict.fromkeys(["incomplete", "corrupt", "nonfinite", "rejected", "delete", "stopped", "dead"], "red"),
}


def console() -> Console:
    """Piped output is not wrapped, so that each row stays one line for grep."""
    return Console(width=None if sys.stdout.isatty() else 10_000, highlight=False, markup=False, emoji=False)


def text(value: object, style: str = "") -> Text:
    return Text("-" if value is None else printable(value), style)


def word(value: str) -> Text:
    return text(value, STYLES.get(value, ""))


def table(*columns: str) -> Table:
    """A heading that starts with `>` is set right. One that ends with `~` may wrap."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        heading = text(column.removeprefix(">").removesuffix("~"))
        is_right, may_wrap = column.startswith(">"), column.endswith("~")
        result.add_column(
            heading, justify="right" if is_right else "left", no_wrap=not may_wrap, overflow="fold"
        )
    return result


def problem_lines(code: str, path: str, message: str, fix: str) -> Text:
    return Text.assemble(
        text(code, "bold yellow"), " ", text(f"{path}: {message}"), "\n", text(f"  fix: {fix}", "dim")
    )
