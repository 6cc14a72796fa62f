"""`ckptd why`."""

import time
from collections import defaultdict
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH
from ckptd.cli.output import print_json, say
from ckptd.cli.render.tables import wrapped
from ckptd.commands.why import explain
from ckptd.history.ranking import likeliest_first
from ckptd.units import format_list, format_score

_MOST_SCORES = 6


@click.command("why", epilog=examples("why runs/gpt/checkpoint-500", "why runs/gpt"))
@click.argument("path", type=PATH)
@options.together(options.as_json, options.config)
def command(path: Path, as_json: bool, config: Path | None) -> None:
    """Say why a save is kept or was deleted. Given a run, it explains all of it."""
    explanation = explain(path, config)
    if as_json:
        print_json({"schema": 1, **explanation._asdict()})
        return
    say(f"{explanation.path}: {explanation.state}")
    why = f"{explanation.plan}: {explanation.why}" if explanation.plan else explanation.why
    lines = [line for text in filter(None, [why, explanation.advice]) for line in text.split("\n")]
    by_source = defaultdict(list)
    for name in sorted(explanation.scores, key=likeliest_first):
        by_source[explanation.score_sources[name]].append(f"{name} {format_score(explanation.scores[name])}")
    lines += [f"{format_list(scores, _MOST_SCORES)}, from {source}" for source, scores in by_source.items()]
    by_file = defaultdict(list)
    for name, file in explanation.rule_files.items():
        by_file[file].append(name)
    lines += [f"{file} sets {', '.join(names)}" for file, names in by_file.items()]
    for entry in explanation.journal:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
        lines.append(f"{when} {entry.event} {entry.names[0]}" + (f": {entry.reason}" if entry.reason else ""))
    for line in lines:
        print(*wrapped(line, "  "), sep="\n")
