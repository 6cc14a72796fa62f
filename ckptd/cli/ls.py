"""`ckptd ls`."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.help import examples
from ckptd.cli.options import PATH, flag
from ckptd.cli.output import complain, print_json
from ckptd.cli.progress import progress_bar, showing_progress
from ckptd.cli.render.listing import listing_document, print_listing
from ckptd.cli.render.summary import print_summary
from ckptd.commands.preview import preview, what_to_inherit
from ckptd.commands.summary import summarise_runs
from ckptd.config.settings import Settings
from ckptd.engine.reader import Reader
from ckptd.errors import TryAgain, UsageError
from ckptd.model.files import ReadOptions
from ckptd.model.findings import State
from ckptd.model.mirror import MIRROR_FOLDER
from ckptd.model.problems import ProblemCode
from ckptd.resume.target import locate, resolved


@click.command(
    "ls",
    epilog=examples(
        "ls runs", "ls runs --keep-latest 2 --keep-best 1 --metric val_loss:min", "ls sweep --summary"
    ),
)
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=PATH)
@flag("--summary", "Give one line for each run, the best first.")
@options.as_json
@flag("--quick", "Check only the structure of saves that are not verified yet.")
@options.together(options.policy, options.mirror)
def command(paths: tuple[Path, ...], summary: bool, as_json: bool, quick: bool, **flags: Any) -> None:
    """List saves with their states, scores and plan. Writes nothing."""
    with showing_progress():
        settings, only = _settings_for(paths, flags)
        inherit = what_to_inherit(settings, has_config=bool(flags["config"]))
        result = preview(settings, Reader(settings.ray, progress_bar), quick, inherit, only)
    folders = only or [entry.path for entry in settings.watch]
    if summary and as_json:
        print_json({"schema": 1, "runs": summarise_runs(result), "problems": result.report.problems})
    elif summary:
        runs, only_mirrored = summarise_runs(result), result.runs.keys() - result.volume.catalog.runs.keys()
        if runs or not only_mirrored:
            print_summary(runs)
        if only_mirrored:
            complain("the summary leaves out runs that are only in the mirror; `ckptd ls` lists them")
        missing = (
            problem for problem in result.report.problems if problem.code == ProblemCode.METRIC_MISSING
        )
        if all(run.best_score is None for run in runs) and (first := next(missing, None)):
            complain(f"{first.path}: {first.message}")
        if codes := sorted({problem.code for problem in result.report.problems} - set(State)):
            complain(f"`ckptd ls` without --summary shows these problems: {', '.join(codes)}")
    elif as_json:
        print_json(listing_document(result))
    else:
        print_listing(result)
    for folder in () if result.planned else folders:
        if any(next(folder.glob("*/" * depth + MIRROR_FOLDER), None) for depth in range(3)):
            complain(f"{folder} is a mirror; list it with `ckptd ls RUN --mirror {shlex.quote(str(folder))}`")
    if result.is_mirror_unreachable:
        sys.exit(TryAgain.exit_code)


def _settings_for(paths: Sequence[Path], flags: dict[str, Any]) -> tuple[Settings, list[Path]]:
    """Return what to plan and, if that is more than was asked for, the folders to show."""
    watched = options.settings_from([], must_watch=False, **flags) if flags["config"] else None
    if watched and watched.watch and not paths:
        return watched, []
    folders = list(dict.fromkeys(map(_folder_of, paths or [Path()])))
    typed = options.settings_from(folders, **flags)
    for folder, policy in zip(folders, typed.watch, strict=True):
        if not folder.is_dir() and (folder.exists() or not policy.mirror.to):
            raise UsageError(f"{folder} does not exist, or is not a folder")
    roots = {resolved(entry.path) for entry in watched.watch} if watched else set()
    # A folder's plan depends on the rest through a threshold, several metrics or an entry inside it.
    is_shared = any(entry.disk.has_threshold or entry.keep.metric[1:] for entry in typed.watch)
    has_inner = any(root != folder and root.is_relative_to(folder) for root in roots for folder in folders)
    if not (watched and roots and (is_shared or has_inner)) or flags["mirror"]:
        return typed, []
    outside = (entry for entry in typed.watch if not any(map(entry.path.is_relative_to, roots)))
    return watched.model_copy(update={"watch": (*watched.watch, *outside)}), folders


def _folder_of(path: Path) -> Path:
    target = locate(path, ReadOptions(), deep=False)
    target.check_listable(target.path)
    return target.runs[0].path if target.key else target.path
