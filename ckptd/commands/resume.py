"""`ckptd resume`: the checkpoint that answers a query, or the reason why there is none."""

import errno
import os
import posixpath
import shlex
import time
from contextlib import suppress
from dataclasses import replace

from ckptd.catalog.job_records import record_job_start
from ckptd.errors import Damaged, NoCheckpoints, TryAgain, UsageError
from ckptd.events import log
from ckptd.model.checkpoint import Checkpoint
from ckptd.names.parser import stem_of
from ckptd.planner.reads import export_task
from ckptd.resume.choice import choose_on_disk
from ckptd.resume.hold_and_verify import Choice
from ckptd.resume.parts import named_part
from ckptd.resume.query import Query, best_first, to_resume
from ckptd.resume.results import HeldCheckpoint, fields_of
from ckptd.resume.select_series import SeveralRuns, UnknownSeries
from ckptd.resume.target import StrPath, Target, locate
from ckptd.store.restoring import finish_restore

_POLL_S = 0.5


def resume(path: StrPath, query: Query, wait: float = 0.0) -> HeldCheckpoint:
    """Answer the query, trying again for `wait` seconds while there is no usable checkpoint."""
    deadline = time.monotonic() + wait
    attempt = 0
    while True:
        try:
            target = locate(path, query.options, in_a_hurry=query.wants_latest)
            choice = choose(target, query, is_quiet=attempt > 0)
            if choice.checkpoint.origin and query.order is to_resume and not target.key:
                repair = f"`ckptd repair {shlex.quote(str(choice.run.path))}` puts it back under that name"
                log.warning(f"this is the guard copy of {choice.checkpoint.names[0]}; {repair}")
            job = choice.run.cache.records.job_end
            # A finished run is mostly just looked at. But if it goes on, it may overwrite this very save.
            is_safe = job and job.finished and choice.checkpoint.is_written_once
            if choice.hold and query.order is to_resume and not is_safe:
                record_job_start(choice.run)
            return held(choice, query)
        except (NoCheckpoints, UnknownSeries, Damaged, TryAgain) as error:
            if time.monotonic() >= deadline:
                raise
            if attempt == 0:
                log.info(f"waiting, because {error}")
        time.sleep(max(0.0, min(_POLL_S * (1 + attempt / 10), 5.0, deadline - time.monotonic())))
        attempt += 1


def choose(target: Target, query: Query, is_quiet: bool = False, restores: bool = True) -> Choice:
    """Return the checkpoint that answers the query, verified and held. Raises a CkptdError if none does.

    Without `restores`, the query's mirror is left to the caller.
    """
    try:
        return _choose(target, query, is_quiet, restores)
    except SeveralRuns as error:
        if query.order is not best_first or query.across_runs:
            raise
        raise UsageError(f"{error}\nTo choose the best of them all, add --across-runs.") from None
    except OSError as error:
        if error.errno not in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
            raise
        raise TryAgain(f"{target.path} cannot be read just now: {error.strerror}") from None


def _choose(target: Target, query: Query, is_quiet: bool, restores: bool) -> Choice:
    if os.path.isfile(target.path) and not target.key:
        raise UsageError(f"{target.path} is a file that belongs to no run; give the run's folder")
    finish_restores(target)
    if not (query.mirror and restores) or target.key:
        return choose_on_disk(target, query, is_quiet)
    # Imported here, so that a run without a mirror does not pay for it.
    from ckptd.mirror.restore.choice import choose_with_mirror

    return choose_with_mirror(target, query, is_quiet)


def finish_restores(target: Target) -> None:
    """Finish any restore that died while it moved a save's parts into place."""
    for run in target.runs:
        try:
            if finish_restore(run.state):
                target.catalog.scan()
        except OSError as error:
            raise TryAgain(f"a restore into {run.path} cannot be finished: {error.strerror}") from None


def held(choice: Choice, query: Query) -> HeldCheckpoint:
    """Return the choice as a Python caller gets it. Its weights are converted first if the query asks."""
    snapshot, checkpoint = choice.run.snapshot(), named_part(choice.checkpoint, query.series)
    result = HeldCheckpoint(**fields_of(snapshot, checkpoint), _hold=choice.hold)
    if checkpoint.description.is_opaque and result.path.suffix == ".index":
        result = replace(result, path=result.path.with_suffix(""))  # TensorFlow takes its files' common stem
    if query.weights and not _can_be_converted(checkpoint):
        log.warning(
            f"{checkpoint.full_path} is the trainer's own file; `ckptd export` converts a model in it"
        )
        return replace(result, weights=None)
    task = export_task(snapshot, checkpoint)
    if choice.hold and not checkpoint.description.safetensors and (result.weights or query.weights):
        with suppress(OSError):  # the hold on the checkpoint covers the export for as long as that stays
            choice.hold.extend_to(task.folder.name)
    if result.weights or not query.weights:
        return result
    try:
        if choice.hold:
            choice.hold.keep_alive()
        weights = query.reader.perform(task).output
    except OSError as error:
        result.release()
        raise TryAgain(
            f"cannot write {task.folder}: {error.strerror}; use `ckptd export -o DIR` instead"
        ) from None
    except BaseException:
        result.release()
        raise
    if choice.hold:
        choice.hold.stop_renewing()
    return replace(result, weights=weights)


def _can_be_converted(checkpoint: Checkpoint) -> bool:
    """Whether safetensors can stand for it. Weights alone may be all that a trainer resumes from."""
    candidate = checkpoint.candidate
    if checkpoint.resumable or checkpoint.description.safetensors:
        return True
    is_torch = candidate.is_folder or stem_of(checkpoint.path) != posixpath.basename(checkpoint.path)
    has_one_model = not candidate.name.has_parts or len(checkpoint.description.weight_files) == 1
    return is_torch and has_one_model
