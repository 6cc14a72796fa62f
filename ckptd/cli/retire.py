"""`ckptd retire`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag, value
from ckptd.cli.output import complain, print_json, say
from ckptd.cli.progress import progress_bar
from ckptd.engine.reader import Reader
from ckptd.errors import UsageError
from ckptd.model.files import ReadOptions
from ckptd.resume.retired import DEFAULT_IDLE
from ckptd.resume.target import locate, resolved
from ckptd.units import format_count, format_score, format_size

if TYPE_CHECKING:
    from ckptd.commands.retire import Outcome


@click.command("retire", epilog=examples("retire sweep -o weights --metric val_loss:min --yes"))
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=PATH)
@value("-o --output", "DIR", "The folder for the weights.", type=PATH, required=True)
@value(
    "--idle", "DURATION", "Refuse a run that changed more recently.", default=DEFAULT_IDLE, show_default=True
)
@flag("--no-best", "Do not look for the best save by its score.")
@flag("--yes", "Export and delete. Without it, only the plan is shown.")
@options.together(options.as_json, options.metric, options.config, options.assignments)
def command(
    paths: tuple[Path, ...], output: Path, idle: str, no_best: bool, yes: bool, as_json: bool, **flags: Any
) -> None:
    """Export finished runs' weights, then delete their saves. It exports the newest and the best."""
    from ckptd.commands.retire import Request, retire

    for path in paths:
        if not path.is_dir() or locate(path, ReadOptions(), deep=False).key:
            raise UsageError(f"{path} is not the folder of a run")
    # The daemon's safeguards say what is worth exporting, and some apply only where a rule is set.
    settings = options.settings_from(
        list(dict.fromkeys(map(resolved, paths))), fixed={"keep.latest": 1}, **flags
    )
    outcomes = []
    request = Request(resolved(output), options.seconds("--idle", idle), wants_best=not no_best, is_meant=yes)
    for outcome in retire(settings, request, Reader(None, progress_bar)):
        outcomes.append(outcome)
        if outcome.plan.refusal and outcome.is_recorded:
            complain(
                f"{outcome.plan.run.path} is only partly retired: {outcome.plan.refusal}. "
                f"Its weights are in {outcome.plan.folder}; give the command again to finish"
            )
        elif outcome.plan.refusal:
            complain(f"{outcome.plan.run.path} is not retired: {outcome.plan.refusal}")
        elif not as_json:
            _print(outcome, yes)
    done = [result for result in outcomes if not result.plan.refusal]
    if as_json:
        print_json({"schema": 1, "done": yes, "runs": list(map(_document, outcomes))})
    elif any(result.plan.exports for result in done):
        runs = format_count(len(done), "run")
        written, freed = (
            sum(result.export_bytes for result in done),
            sum(result.freed_bytes for result in done),
        )
        if yes:
            say(f"retired {runs}: exported {format_size(written)} and deleted {format_size(freed)}")
        else:
            say(f"retiring {runs} would export {format_size(written)} and delete {format_size(freed)}")
            say("nothing was changed; add --yes to do it")
    sys.exit(next((result.plan.refusal.exit_code for result in outcomes if result.plan.refusal), 0))


def _print(outcome: "Outcome", is_done: bool) -> None:
    plan = outcome.plan
    if not plan.exports:
        say(f"{plan.run.path} is retired already")
        return
    say(f"{plan.run.path}" + (f" (best by {plan.metric})" if plan.metric else ""))
    for save, why in plan.exports.items():
        place = outcome.weights.get(save, plan.folder)
        score = plan.metric.score(save.metrics) if plan.metric else None
        facts = ", ".join(why) + ("" if score is None else f"; score {format_score(score)}")
        say(f"  {'exported' if is_done else 'export'} {save.names[0]} ({facts}) to {place}")
    for save, reason in plan.spared.items():
        say(f"  {'kept' if is_done else 'keep'} {save.path}: {reason}")
    copies = sum(checkpoint.origin is not None for checkpoint in plan.deletions)
    count = format_count(len(plan.deletions) - copies, "save")
    if copies:
        count += f" and {copies} guard {'copy' if copies == 1 else 'copies'}"
    say(f"  {'deleted' if is_done else 'delete'} {count} ({format_size(outcome.freed_bytes)})")
    if trash := sum(
        trashed.bytes for trashed in plan.run.snapshot().trash if trashed.folder not in plan.caches
    ):
        say(f"  {format_size(trash)} of earlier deletions stay in {plan.run.state.trash}")


def _document(outcome: "Outcome") -> dict[str, object]:
    plan = outcome.plan
    if plan.refusal:
        return {"path": plan.run.path, "refused": str(plan.refusal)}
    return {
        "path": plan.run.path,
        "refused": None,
        "exports": [
            {"path": save.path, "step": save.step, "why": why, "weights": outcome.weights.get(save)}
            for save, why in plan.exports.items()
        ],
        "deleted": [save.path for save in plan.deletions],
        "kept": [{"path": save.path, "why": why} for save, why in plan.spared.items()],
        "export_bytes": outcome.export_bytes,
        "freed_bytes": outcome.freed_bytes,
    }
