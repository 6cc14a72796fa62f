"""Performs one task. This module imports NumPy, so it is loaded only where bytes are to be read."""

from ckptd.model.tasks import DiskTask, Probe, Scrub, TaskResult, Verify
from ckptd.verify.cluster import executor_for
from ckptd.verify.examine import examine
from ckptd.verify.page_cache import drop_from_cache
from ckptd.verify.sweep import Progress


def perform(task: DiskTask, progress: Progress, ray: str | None = None) -> TaskResult:
    """Perform a task, with `ray` on that cluster if it is large. Raises CkptdError or OSError."""
    match task:
        case Probe() | Verify():
            return TaskResult(reading=examine(task.request, executor_for(ray), progress))
        case Scrub():
            drop_from_cache(task.candidate)  # rot is on the disk, so the page cache must not answer
            return TaskResult(reading=examine(task.request, progress=progress))
    # Imported here, so that a command which only reads starts sooner.
    from ckptd.engine.copy_tasks import perform_copy

    return perform_copy(task, progress)
