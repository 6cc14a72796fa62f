"""`ckptd export`."""

from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.options import PATH, value
from ckptd.cli.output import print_path
from ckptd.commands.query import Query, order_for
from ckptd.commands.target import locate, resolved


@click.command("export")
@click.argument("path", type=PATH)
@value("-o --output", "DIR", "The folder to write to.", type=PATH, required=True)
@options.best
@value("--key", "KEY", "Which weights, where there are several.")
@value("--dtype", "DTYPE", "Cast to float32, float16 or bfloat16.")
@options.together(options.series, options.metric, options.config)
def command(
    path: Path,
    output: Path,
    best: bool,
    key: str | None,
    dtype: str | None,
    series: tuple[str, ...],
    **flags: Any,
) -> None:
    """Write a checkpoint's weights as safetensors.

    Its config and tokenizer come along.
    """
    from ckptd.commands.export import export_to

    read_options, reader = options.read_options(path, **flags)
    query = Query(
        order=order_for(best, weights=True),
        series=series,
        purpose="export",
        options=read_options,
        reader=reader,
    )
    print_path(export_to(locate(path, read_options), resolved(output), query, key, dtype))
