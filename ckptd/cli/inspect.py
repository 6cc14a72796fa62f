"""`ckptd inspect`."""

import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag
from ckptd.cli.output import print_json
from ckptd.cli.render.tensors import print_inspection
from ckptd.commands.inspect import inspect_checkpoint
from ckptd.errors import Damaged
from ckptd.model.findings import State


@click.command("inspect", epilog=examples("inspect runs/gpt/checkpoint-500 --stats"))
@click.argument("path", metavar="CHECKPOINT", type=PATH)
@flag("--stats", "Read the values, and show their range, mean and spread.")
@options.together(options.every_layer, options.as_json, options.config)
def command(path: Path, stats: bool, every_layer: bool, as_json: bool, **flags: Any) -> None:
    """Show what a save holds, tensor by tensor."""
    found = inspect_checkpoint(*options.open_target(path, **flags), stats)
    if as_json:
        print_json({"schema": 1} | {field.name: getattr(found, field.name) for field in fields(found)})
    else:
        print_inspection(found, every_layer)
    if not found.tensors and found.state not in (State.GOOD, State.UNVERIFIED):
        sys.exit(Damaged.exit_code)
