"""`ckptd export`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, value
from ckptd.cli.output import print_path
from ckptd.resume.query import Query, order_for
from ckptd.resume.target import locate, resolved


@click.command(
    "export",
    epilog=examples(
        "export runs/gpt --best --metric val_loss:min -o release",
        "export runs/gpt --average 3 --dtype bfloat16 -o averaged",
    ),
)
@click.argument("path", type=PATH)
@value("-o --output", "DIR", "The folder to write to.", type=PATH, required=True)
@options.best
@options.key
@value("--dtype", "DTYPE", "Cast to float32, float16 or bfloat16.")
@value("--average", "N", "Write the mean of the last N good saves or, with --best, of the best N.", type=int)
@value("--strip-prefix", "TEXT", "Remove this from the start of tensors' names.")
@options.together(options.across_runs, options.series, options.metric, options.mirror, options.config)
def command(
    path: Path,
    output: Path,
    best: bool,
    key: str | None,
    dtype: str | None,
    average: int | None,
    strip_prefix: str | None,
    across_runs: bool,
    series: tuple[str, ...],
    **flags: Any,
) -> None:
    """Write a save's weights as safetensors.

    Its configs, tokenizer and model code come along. An earlier export in the same folder is replaced.
    """
    from ckptd.commands.export import ExportOptions, export_to

    read_options, reader, mirror = options.read_options_and_mirror(path, needs_mirror=False, **flags)
    query = Query(
        order=order_for(best, weights=True),
        series=series,
        across_runs=across_runs,
        purpose="export",
        mirror=mirror,
        options=read_options,
        reader=reader,
    )
    export_options = ExportOptions(key, dtype, strip_prefix, average)
    with _cleaning_up_on_sigterm():
        print_path(export_to(locate(path, read_options), resolved(output), query, export_options))


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """End as Ctrl-C does, which removes the downloads and releases the holds."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
