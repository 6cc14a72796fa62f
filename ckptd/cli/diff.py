"""`ckptd diff`."""

from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH
from ckptd.cli.output import print_json, say
from ckptd.cli.render.tensors import print_changes


@click.command("diff", epilog=examples("diff runs/gpt/checkpoint-500 runs/gpt/checkpoint-1000"))
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@options.together(options.key, options.every_layer, options.as_json, options.config)
def command(a: Path, b: Path, key: str | None, every_layer: bool, as_json: bool, **flags: Any) -> None:
    """Compare the weights of two saves, in any formats."""
    from ckptd.commands.diff import diff

    (first, reader), (second, _) = options.open_target(a, **flags), options.open_target(b, **flags)
    found = diff(first, second, reader, key)
    if as_json:
        print_json({"schema": 1, **found._asdict()})
        return
    say(f"A: {found.a}")
    say(f"B: {found.b}")
    print_changes(found.tensors, every_layer)
