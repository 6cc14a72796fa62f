"""Records in a run that a trainer has been started on it, or has ended."""

import time
from contextlib import suppress

from ckptd.catalog.run import Run
from ckptd.model.records import JobEnd, JobStart
from ckptd.store import documents


def record_job_start(run: Run) -> None:
    """Have the run count as live before it saves again, since that save may overwrite its only one."""
    if not run.cache.records.error:
        with suppress(OSError):
            documents.replace_file(run.state.job_start, documents.encode(JobStart(time.time())), sync=False)


def clear_job_start(run: Run) -> None:
    with suppress(OSError):
        run.state.job_start.unlink()


def write_end(run: Run, job: JobEnd) -> None:
    if not run.cache.records.error:
        documents.replace_file(run.state.job_end, documents.encode(job), sync=False)
