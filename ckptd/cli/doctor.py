"""`ckptd doctor`."""

import sys
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH
from ckptd.cli.output import print_json, say
from ckptd.commands.doctor import diagnose
from ckptd.model.problems import Problem


@click.command("doctor", epilog=examples("doctor runs --keep-latest 3 --mirror s3://bucket/runs"))
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=PATH)
@options.as_json
@options.together(options.policy, options.mirror)
def command(paths: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Check a set-up before trusting it. Exits 2 if something needs fixing."""
    results = list(diagnose(options.settings_from(paths, **flags)))
    problems = [problem for problem in results if isinstance(problem, Problem)]
    if as_json:
        print_json(
            {"schema": 1, "passed": [line for line in results if isinstance(line, str)], "problems": problems}
        )
    else:
        for result in results:
            say(f"ok   {result}" if isinstance(result, str) else f"FIX  {result.path}: {result.message}")
            if isinstance(result, Problem):
                say(f"     {result.fix}")
    sys.exit(2 if problems else 0)
