"""Puts a report together. It reads no weights and writes nothing."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptd.commands.job_markers import is_job_at, markers
from ckptd.commands.preview import Preview, preview, what_to_inherit
from ckptd.config.settings import Settings
from ckptd.engine.reader import ProgressBar, Reader
from ckptd.model.findings import State
from ckptd.model.problems import Problem, by_run, most_urgent_first
from ckptd.model.structs import replace
from ckptd.report.contents import Contents, RunRow
from ckptd.report.deletions import recent_deletions
from ckptd.report.run_state import run_state
from ckptd.report.runs import run_row
from ckptd.report.savings import Savings, Typed
from ckptd.report.usage import bytes_by_run, claims_of, owner_uses, volume_uses
from ckptd.report.walk import Walk
from ckptd.rights import user_name
from ckptd.store.status_file import default_path, read_status
from ckptd.store.volumes import disk_usage
from ckptd.units import format_count, format_list


class Built(NamedTuple):
    """A report, and the files and folders whose readers may see it."""

    contents: Contents
    sources: list[Path]


def build(settings: Settings, typed: Typed, progress_bar: ProgressBar) -> Built:
    inherit = what_to_inherit(settings, has_config=bool(typed.config))
    found = preview(settings, Reader(None, progress_bar), quick=True, inherit=inherit, assume_good=True)
    found = replace(found, runs={path: plan for path, plan in found.runs.items() if _is_shown(found, path)})
    roots, now = sorted(found.volume.policies), time.time()
    places = _places(found, roots)
    walk = _walk(found, roots, places, progress_bar)
    problems = _with_the_daemons(found.report.problems, settings, roots)
    rows = _rows(found, walk, problems, now)
    savings = Savings(found, rows, roots, typed)
    contents = Contents(
        made=now,
        host=socket.gethostname(),
        paths=tuple(roots),
        volumes=volume_uses(found, places, walk, rows),
        owners=owner_uses(walk.bytes, rows),
        savings=(*savings.of_rules(), savings.of_retiring(walk.modified, now)),
        runs=tuple(rows),
        problems=tuple(most_urgent_first(problems)),
        deletions=tuple(recent_deletions([plan.snapshot for plan in found.runs.values()], now)),
        notes=tuple(_notes(found, walk, savings)),
    )
    named = [*roots, *found.runs, *(plan.snapshot.state_folder for plan in found.runs.values())]
    named += map(Path, (*walk.private.values(), *walk.unreadable, *(problem.path for problem in problems)))
    return Built(contents, [path for path in named if path.is_absolute()])


def _is_shown(found: Preview, path: Path) -> bool:
    snapshot = found.runs[path].snapshot
    return bool(snapshot.checkpoints or snapshot.retirement or snapshot.trash or found.in_mirror.get(path))


def _places(found: Preview, roots: Sequence[Path]) -> dict[int, Path]:
    """Return, by device, a folder on each filesystem that holds one of the paths or a run."""
    places: dict[int, Path] = {}
    for path in (*roots, *found.runs):
        if (listing := found.volume.catalog.listings.get(path)) and not listing.error:
            device = listing.device
            above = (folder for folder in path.parents if any(map(folder.is_relative_to, roots)))
            if device not in places:
                places[device] = min((top for top in above if os.stat(top).st_dev == device), default=path)
    return places


def _walk(found: Preview, roots: Sequence[Path], places: dict[int, Path], progress_bar: ProgressBar) -> Walk:
    walk = Walk(claims_of(found), places)
    tops = [root for root in roots if not any(map(roots.__contains__, root.parents))]
    beside = (plan.snapshot.state_folder for path, plan in found.runs.items() if path in tops)
    # What the filesystems hold is the most that a walk can find.
    most = sum(disk.total - disk.free for disk in map(disk_usage, places.values()) if disk and disk.total)
    with progress_bar("measuring", most) as progress:
        walk.count(
            [*tops, *(state for state in beside if not any(map(state.is_relative_to, tops)))], progress
        )
    return walk


def _with_the_daemons(
    problems: Sequence[Problem], settings: Settings, roots: Sequence[Path]
) -> list[Problem]:
    """Add the problems that only a running daemon can know of, such as a stalled run or a failed hook."""
    try:
        seen = read_status(settings.status_file or default_path())
    except (OSError, ValueError, TypeError):
        return list(problems)
    known = {(problem.code, problem.path) for problem in problems}
    reported = [Problem(p["code"], p["path"], p["message"], p["fix"]) for p in seen.document["problems"]]
    more = (
        p for p in reported if (p.code, p.path) not in known and any(map(Path(p.path).is_relative_to, roots))
    )
    return [*problems, *(() if seen.why_dead else more)]


def _rows(found: Preview, walk: Walk, problems: Sequence[Problem], now: float) -> list[RunRow]:
    """Return a row for each run, the largest first."""
    sizes, jobs, rows = bytes_by_run(walk), set(markers().values()), []
    in_run = by_run(problems, map(str, found.runs))
    for path, plan in found.runs.items():
        owner = user_name(walk.users[path]) if path in walk.users else "unknown"
        state = run_state(plan, any(is_job_at(marker, path) for marker in jobs), now)
        rows.append(run_row(found, path, owner, state, len(in_run.get(str(path), ())), sizes[path]))
    return sorted(rows, key=lambda row: -row.bytes)


def _notes(found: Preview, walk: Walk, savings: Savings) -> Iterator[str]:
    runs = (run for path, run in found.volume.catalog.runs.items() if path in found.runs)
    if count := sum(
        save.state is State.UNVERIFIED for run in runs for save in run.snapshot().checkpoints.values()
    ):
        yield (
            f"The report counts {format_count(count, 'unverified save')} as good, so it may miss damage and "
            "NaNs that `ckptd ls` finds. ckptd verifies before it deletes, and keeps more if it finds damage."
        )
    if closed := sorted(walk.unreadable):
        folders = format_count(len(closed), "unreadable folder")
        yield f"The sizes leave out {folders}: {format_list(closed, 3)}."
    if savings.left_out:
        yield (
            f"The rules' figures leave out {format_count(len(savings.left_out), 'run')}, whose daemon has an "
            "`ignore`, `layouts` or `scores` setting. To count them, give its config with -c."
        )
    if linked := sorted(map(str, savings.linked_from_afar)):
        yield (
            f"The commands leave out {format_list(linked, 3)}, since they would not see a link that keeps a "
            "save there. That link lies under another watched path, or only another user can read it."
        )
