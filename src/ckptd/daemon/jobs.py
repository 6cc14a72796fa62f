"""The slow work, as plain functions. Only worker processes import this module, and NumPy with it."""

from pathlib import Path

from ckptd.errors import Damaged
from ckptd.export.convert import ExportRequest, export
from ckptd.model import Baseline, Candidate, Reading, Request
from ckptd.store import archive, guard
from ckptd.store.deletion import remove_tree
from ckptd.store.exports import fill_export
from ckptd.store.state import StateFolder
from ckptd.verify.cluster import on_ray
from ckptd.verify.examine import drop_from_cache, examine
from ckptd.verify.gentle import gently
from ckptd.verify.sweep import Progress


def verify(progress: Progress, request: Request, ray: str | None) -> Reading:
    return examine(request, on_ray(ray, gently) if ray else gently, progress)


def scrub(progress: Progress, request: Request) -> Reading:
    """Rot is on the disk, so the page cache must not answer."""
    drop_from_cache(request.candidate, {member.name for member in request.candidate.members})
    return examine(request, gently, progress)


def make_export(progress: Progress, save: Candidate, state: Path, folder: Path) -> Path:
    return fill_export(
        StateFolder(save.run, state), folder, lambda: export(ExportRequest(save, folder), progress)
    )


def make_archive(
    progress: Progress, request: Request, shelf: Path, receipt: archive.Receipt
) -> Path | Reading:
    """Returns the reading instead if the save turns out to have rotted."""
    folder, is_done = archive.place_for(shelf, receipt)
    if is_done:
        return folder
    reading = examine(request, gently, progress)
    if reading.verified_at is None or any(
        finding.state and finding.code != "missing" for finding in reading.findings
    ):
        return reading
    archive.begin(folder)
    export(ExportRequest(request.candidate, folder), progress)
    archive.commit(folder, receipt)
    return folder


def make_guard(progress: Progress, save: Candidate, state: Path, baseline: Baseline) -> Path:
    folder = guard.guard_folder(StateFolder(save.run, state), save.key, baseline.identity)
    try:
        copy = guard.make_copy(StateFolder(save.run, state), save, baseline, progress)
        # A hard link is the very file that was verified, if nothing has touched it.
        if sorted(member[1:] for member in copy.candidate.members) != sorted(
            member[1:] for member in save.members
        ):
            reading = examine(
                Request(copy.candidate, True, copy.record.baseline.digests, True), gently, progress
            )
            if reading.digests != copy.record.baseline.digests:
                raise Damaged("it changed while it was being copied")
        guard.commit(copy)
    except BaseException:
        remove_tree(folder)
        raise
    return folder
