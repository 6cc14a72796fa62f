"""Works out what the end of a trainer means for its runs, and records it there."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from ckptd.catalog.job_records import write_end
from ckptd.catalog.run import Run
from ckptd.commands.job_markers import is_any_job_at
from ckptd.engine.reader import Reader
from ckptd.errors import CkptdError
from ckptd.layouts.model_files import is_weights_name
from ckptd.model.own_files import UNPUBLISHED_STATE_FOLDER
from ckptd.model.records import JobEnd
from ckptd.model.structs import replace
from ckptd.resume.open_files import writer_of
from ckptd.resume.select_series import select_groups
from ckptd.resume.target import Target
from ckptd.rights import rights_of
from ckptd.store.state import StateFolder, entries_of
from ckptd.store.status_file import kernel_id
from ckptd.store.volumes import mount_of

# A launcher sets one of these. Other ranks may be in containers whose processes cannot be seen from here.
_TASK_COUNTS = ("WORLD_SIZE", "PET_NNODES", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def record_end(target: Target, series: Sequence[str], finished: bool) -> None:
    """Record that the trainer has just ended. Without the record, ckptd only waits longer."""
    now, is_alone = time.time(), all(os.environ.get(name, "1") == "1" for name in _TASK_COUNTS)
    with suppress(CkptdError, OSError):
        reader = Reader(wants_latest=True)
        group = next(iter(select_groups(target, series, reader)), [])
        for run in (target.catalog.runs[ref.run] for ref in group):
            reader.probe(run)  # its saves say where its state may lie
            run.try_flush(create=True)
            kernel = kernel_id() if is_alone and mount_of(run.path).is_local else None
            write_end(run, _with_writers_checked(run, JobEnd(now, finished, kernel)))


def adopt_lone_model(target: Target) -> None:
    """Make a run of a folder in which a job has left a model and no save, so that it is its final model."""
    if not target.runs and any(map(is_weights_name, entries_of(target.path))):
        with rights_of(target.path):
            StateFolder(target.path, target.path / UNPUBLISHED_STATE_FOLDER).create()


def confirm_ends(target: Target) -> None:
    """Look again for the processes that had outlived a trainer when its end was recorded."""
    for run in target.runs:
        job = run.cache.records.job_end
        if job and not job.writers_gone and (checked := _with_writers_checked(run, job)) != job:
            with suppress(OSError):
                write_end(run, checked)
            target.rescan(run)


def _with_writers_checked(run: Run, job: JobEnd) -> JobEnd:
    if job.kernel != kernel_id() or is_any_job_at(run.path):
        return job
    unsettled = (save.candidate for save in run.snapshot().candidates.values() if not save.settled)
    return job if writer_of(*unsettled) else replace(job, writers_gone=True)
