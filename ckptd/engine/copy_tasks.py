"""Performs the tasks that copy a checkpoint: exports, guard copies and archives."""

from collections.abc import Callable
from pathlib import Path

from ckptd.engine.archiving import write_archive
from ckptd.errors import Damaged, UsageError
from ckptd.export.convert import ExportRequest, export
from ckptd.export.inventory import full_inventory
from ckptd.formats.defects import Defect
from ckptd.layouts.describe import describe
from ckptd.model.files import Candidate, Naming
from ckptd.model.records import VerifyRequest
from ckptd.model.tasks import Archive, Export, Guard, TaskResult
from ckptd.store import archive, guard
from ckptd.store.exports import fill_export
from ckptd.store.files import remove_tree
from ckptd.store.holds import move_pin
from ckptd.store.locks import work_lock
from ckptd.store.state import StateFolder
from ckptd.verify.examine import examine
from ckptd.verify.page_cache import sparing_the_cache
from ckptd.verify.sweep import Progress


def perform_copy(task: Export | Guard | Archive, progress: Progress) -> TaskResult:
    match task:
        case Export():
            return TaskResult(output=_export(task, progress))
        case Guard():
            return TaskResult(output=_guard(task, progress))
        case Archive():
            return _archive(task, progress)


def _with_heartbeat(progress: Progress, beat: Callable[[], None]) -> Progress:
    """Return a callback that reports progress, and also shows that a lock's holder is alive."""

    def advance(size: int) -> None:
        beat()
        progress(size)

    return advance


def _export(task: Export, progress: Progress) -> Path:
    def write(beat: Callable[[], None]) -> Path:
        request = ExportRequest(task.candidate, task.folder, metadata=task.metadata)
        return export(request, _with_heartbeat(progress, beat)).path

    return fill_export(StateFolder(task.candidate.run, task.state_folder), task.folder, write)


def _archive(task: Archive, progress: Progress) -> TaskResult:
    folder = archive.place_for(task.folder, task.receipt)
    if not archive.is_whole(folder, task.receipt, progress):
        reading = examine(task.request, progress=progress)
        if not reading.has_sound_bytes:
            return TaskResult(reading=reading)
        archive.check_mounted(task.to, StateFolder(task.candidate.run, task.state_folder))
        described = describe(task.candidate, loose=True)
        try:
            inventory = full_inventory(described)
        except (UsageError, Defect) as error:
            raise UsageError(f"its weights cannot be exported in full: {error}") from None
        write_archive(described, inventory, folder, task.receipt, task.metadata, progress)
    return TaskResult(output=folder)


def _guard(task: Guard, progress: Progress) -> Path:
    state = StateFolder(task.run, task.state_folder)
    if task.may_link:
        return _make_guard_copy(state, task, progress)
    with work_lock(state.path / "guard.lock") as lock:  # a command and a daemon may want the same copy
        return _make_guard_copy(state, task, _with_heartbeat(progress, lock.beat))


def _make_guard_copy(state: StateFolder, task: Guard, progress: Progress) -> Path:
    folder = guard.guard_folder(state, task.candidate.key, task.baseline)
    if guard.is_committed(folder):
        return folder
    try:
        copy = guard.make_copy(state, task, progress)
        # A hard link is the very file that was verified, if nothing has touched it.
        if _stamps(copy.candidate) != _stamps(task.candidate):
            expected = copy.record.baseline.digests
            request = VerifyRequest(copy.candidate, expected=expected, despite_missing=True)
            with sparing_the_cache(copy.candidate, progress) as sparing:
                if examine(request, progress=sparing).digests != expected:
                    raise Damaged("it changed while it was being copied")
        if not task.may_link:
            guard.copy_annotation(state, task.candidate, copy)
        guard.commit(copy)
    except BaseException:
        remove_tree(folder)
        raise
    if task.candidate.name.naming is Naming.FIXED:
        move_pin(state, task.candidate.key, copy.candidate.key)
    return folder


def _stamps(candidate: Candidate) -> list[tuple[int, int, int]]:
    return sorted((member.size, member.mtime_ns, member.inode) for member in candidate.members)
