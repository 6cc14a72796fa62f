"""The slow work, as plain functions. Only worker processes import this module, and NumPy with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptd.errors import Damaged
from ckptd.export.convert import ExportRequest, export
from ckptd.model.files import Candidate
from ckptd.model.records import Baseline, VerifyRequest, VerifyResult
from ckptd.model.tasks import Receipt
from ckptd.store import archive, guard
from ckptd.store.deletion import remove_tree
from ckptd.store.exports import fill_export
from ckptd.store.state import StateFolder
from ckptd.verify.cluster import executor_for
from ckptd.verify.examine import examine
from ckptd.verify.page_cache import drop_from_cache, sparing_the_cache
from ckptd.verify.sweep import Progress


def perform(kind: str, save: Candidate, arguments: tuple[Any, ...], progress: Progress) -> object:
    if kind == "probe":
        return examine(*arguments)
    with sparing_the_cache(save, progress) as sparing:
        return _LONG_JOBS[kind](sparing, *arguments)


def _verify(progress: Progress, request: VerifyRequest, ray: str | None) -> VerifyResult:
    return examine(request, executor_for(ray), progress)


def _scrub(progress: Progress, request: VerifyRequest) -> VerifyResult:
    """Rot is on the disk, so the page cache must not answer."""
    drop_from_cache(request.candidate)
    return examine(request, progress=progress)


def _export(progress: Progress, save: Candidate, state: Path, folder: Path) -> Path:
    return fill_export(
        StateFolder(save.run, state), folder, lambda: export(ExportRequest(save, folder), progress)
    )


def _archive(
    progress: Progress, request: VerifyRequest, archive_dir: Path, receipt: Receipt
) -> Path | VerifyResult:
    """Returns the reading instead if the save turns out to have rotted."""
    folder, is_done = archive.place_for(archive_dir, receipt)
    if is_done:
        return folder
    reading = examine(request, progress=progress)
    if not reading.has_sound_bytes:
        return reading
    archive.begin(folder)
    export(ExportRequest(request.candidate, folder), progress)
    archive.commit(folder, receipt)
    return folder


def _guard(progress: Progress, save: Candidate, state: Path, baseline: Baseline) -> Path:
    folder = guard.guard_folder(StateFolder(save.run, state), save.key, baseline.identity)
    try:
        copy = guard.make_copy(StateFolder(save.run, state), save, baseline, progress)
        # A hard link is the very file that was verified, if nothing has touched it.
        if _stamps(copy.candidate) != _stamps(save):
            expected = copy.record.baseline.digests
            request = VerifyRequest(copy.candidate, expected=expected, despite_missing=True)
            with sparing_the_cache(copy.candidate, progress) as sparing:
                if examine(request, progress=sparing).digests != expected:
                    raise Damaged("it changed while it was being copied")
        guard.commit(copy)
    except BaseException:
        remove_tree(folder)
        raise
    return folder


def _stamps(save: Candidate) -> list[tuple[int, int, int]]:
    return sorted(member[1:] for member in save.members)


_LONG_JOBS: dict[str, Callable[..., object]] = {
    "verify": _verify,
    "scrub": _scrub,
    "export": _export,
    "archive": _archive,
    "guard": _guard,
}
