"""`ckptd doctor`: what would keep the daemon from its job, found before it starts. It changes no run."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.catalog.tree import Catalog
from ckptd.commands.preview import preview
from ckptd.config.mirror_url import is_folder
from ckptd.config.settings import Settings, Watch
from ckptd.engine.reader import Reader
from ckptd.errors import MirrorUnreachable
from ckptd.history.wording import describe_passed_over
from ckptd.mirror.remote.trial import try_store
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.planner.problems import own_rotation
from ckptd.store.deletion import pause_files
from ckptd.store.status_file import default_path
from ckptd.store.volumes import mount_of
from ckptd.units import format_count

_WATCH_LIMIT = Path("/proc/sys/fs/inotify/max_user_watches")


def diagnose(settings: Settings) -> Iterator[str | Problem]:
    """Yield each problem, and as a string each check that passed and each fact worth knowing."""
    yield "config: valid"
    result = preview(settings, Reader(), quick=True, inherit="nothing")
    runs = [result.plan.runs[path].run for path in result.planned]
    for root, entry in result.volume.policies.items():
        if root.is_dir():
            yield from _of_root(root, entry, [run.snapshot for run in runs if run.root == root])
        if entry.mirror.to and not result.is_mirror_unreachable:
            yield from _of_mirror(root, entry, entry.mirror.to)
    yield from describe_passed_over(result.plan.snapshot.passed_over)
    yield from _of_watches(result.volume.catalog)
    for name, file in (
        ("status_file", settings.status_file or default_path()),
        ("metrics_file", settings.metrics_file),
    ):
        if file and not _can_write_in(file.parent):
            yield Problem(
                ProblemCode.NOT_WRITABLE,
                str(file),
                "cannot be written by this user",
                f"set {name} to another place",
            )
    yield from result.report.problems


def _of_root(root: Path, entry: Watch, runs: list[RunSnapshot]) -> Iterator[str | Problem]:
    mount = mount_of(root)
    saves = sum(len(run.checkpoints) for run in runs)
    counts = f"{format_count(len(runs), 'run')}, {format_count(saves, 'save')}"
    yield f"{root}: {counts}, on {mount.kind or 'unknown'}"
    if mount.is_network:
        yield f"{root}: other hosts' saves are noticed only at each rescan, and quotas need disk.budget"
    if reason := mount.why_locks_fail or _why_flock_fails(root):
        if not entry.owner:
            yield Problem(
                ProblemCode.LOCKS_UNRELIABLE, str(root), reason, "set `owner: true` on exactly one instance"
            )
    else:
        yield f"{root}: locks work"
    if not entry.keep.prunes:
        yield f"{root}: no keep rule is set, so nothing is ever deleted"
    if paused := pause_files([root]).get(root):
        yield f"{root}: deletion is paused by {paused}"
    guard = (
        "guard keeps its resume point"
        if entry.guard
        else "guard is off, so it can destroy the last good save"
    )
    for run in runs:
        if rotation := next(filter(None, map(own_rotation, run.series)), None):
            yield f"{run.path}: {rotation}; {guard}"
        folders = [run.path, run.state_folder if run.listing.has_state else run.state_folder.parent]
        if locked := next((folder for folder in folders if not _can_write_in(folder)), None):
            yield Problem(
                ProblemCode.NOT_WRITABLE,
                str(locked),
                "cannot be written by this user",
                "run as the user who trains",
            )
    if names := sorted({name for run in runs for save in run.checkpoints.values() for name in save.metrics}):
        yield f"{root}: scores found: {', '.join(names)}"
    if entry.archive.to and not _can_write_in(entry.archive.to):
        yield Problem(
            ProblemCode.NOT_WRITABLE,
            str(entry.archive.to),
            "cannot be written by this user",
            "change archive.to",
        )
    for program in {hook.run[0] for hook in entry.hooks if not shutil.which(hook.run[0])}:
        yield Problem(
            ProblemCode.HOOK_MISSING,
            program,
            "is not on PATH, or is not executable",
            "give the hook its full path",
        )


def _of_mirror(root: Path, entry: Watch, url: str) -> Iterator[str | Problem]:
    try:
        trial = try_store(url)
    except MirrorUnreachable as error:
        fix = "give these credentials the right to list, write and read there"
        yield Problem(ProblemCode.MIRROR_UNREACHABLE, str(root), str(error), fix)
        return
    yield f"{url}: can be listed, written and read"
    if not entry.mirror.keep.prunes:
        yield f"{url}: mirror.keep is not set, so nothing there is ever deleted"
    elif trial.why_no_deleting:
        fix = "give these credentials the right to delete there, or unset mirror.keep"
        yield Problem(ProblemCode.NOT_WRITABLE, url, f"refuses deletions: {trial.why_no_deleting}", fix)
    elif not (trial.is_exclusive or entry.owner):
        message = "ignores conditional writes, so its surplus saves would not be deleted"
        fix = "set `owner: true` if only one job at a time writes there"
        yield Problem(ProblemCode.LOCKS_UNRELIABLE, url, message, fix)
    if trial.keeps_versions and entry.mirror.keep.prunes:
        yield f"{url}: keeps versions, so deleting frees no room unless a lifecycle rule expires the old ones"
    with suppress(OSError):
        if is_folder(url) and os.stat(url).st_dev == os.stat(root).st_dev:
            yield f"{url}: works, but shares a filesystem with {root} and would be lost with it"


def _of_watches(catalog: Catalog) -> Iterator[str | Problem]:
    inside = {
        (c.run, os.path.dirname(m.name))
        for run in catalog.runs.values()
        for c in run.listing.candidates
        for m in c.members
    }
    needed = len(catalog.listings) + len(inside) + 3 * len(catalog.runs)
    with suppress(OSError, ValueError):
        limit = int(_WATCH_LIMIT.read_text())
        if needed > limit:
            message = f"about {needed} folders need watching and the limit is {limit}"
            yield Problem(
                ProblemCode.NO_EVENTS,
                str(_WATCH_LIMIT),
                message,
                f"sysctl fs.inotify.max_user_watches={2 * needed}",
            )
        else:
            yield f"watches: about {needed} needed of {limit}"


def _why_flock_fails(folder: Path) -> str | None:
    try:
        fd = os.open(folder, os.O_RDONLY)
    except OSError:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_UN)  # needs lock support as a lock would, and stands in nobody's way
    except OSError as error:
        return f"{folder} refuses locks: {error.strerror}"
    finally:
        os.close(fd)
    return None


def _can_write_in(folder: Path) -> bool:
    return os.access(
        next(path for path in (folder, *folder.parents) if os.path.exists(path)), os.W_OK | os.X_OK
    )
