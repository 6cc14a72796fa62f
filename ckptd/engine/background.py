"""Performs one task as the daemon's workers do: a failure is part of the result, and the cache is spared."""

import time
from contextlib import AbstractContextManager

from ckptd.errors import CkptdError, MirrorUnreachable
from ckptd.mirror.remote.parallel import Progress
from ckptd.mirror.remote.sync import sync
from ckptd.mirror.remote.upload import SourceChanged, upload
from ckptd.model.structs import replace
from ckptd.model.tasks import (
    Archive,
    DiskTask,
    MirrorFailure,
    MirrorTask,
    Probe,
    Sync,
    Synced,
    Task,
    TaskResult,
    Uploaded,
)
from ckptd.rights import rights_if_both_are_one_users, rights_of
from ckptd.verify.page_cache import sparing_the_cache


def perform_in_background(task: Task, progress: Progress, ray: str | None = None) -> TaskResult:
    if isinstance(task, MirrorTask):
        return TaskResult(mirror=_on_the_mirror(task, progress))
    # Imported here, so that a worker which only serves a mirror does without NumPy.
    from ckptd.engine.perform import perform

    try:
        with _rights_for(task):
            if isinstance(task, Probe):
                return perform(task, progress)
            with sparing_the_cache(task.candidate, progress) as sparing:
                return replace(perform(task, sparing, ray), ended_at=time.time())
    except (CkptdError, OSError) as error:
        return TaskResult(error=str(error))


def _rights_for(task: DiskTask) -> AbstractContextManager[None]:
    """Return the rights of the run's owner, unless the task writes where only root may.

    Then each of the save's files is still opened with the owner's rights.
    """
    if isinstance(task, Archive):
        return rights_if_both_are_one_users(task.run, task.folder)
    return rights_of(task.run)


def _on_the_mirror(task: MirrorTask, progress: Progress) -> Synced | Uploaded | MirrorFailure:
    try:
        if isinstance(task, Sync):
            return sync(task, progress)
        with sparing_the_cache(task.candidate, progress) as sparing:
            return upload(task, sparing)
    except MirrorUnreachable as error:
        return MirrorFailure("unreachable", str(error))
    except SourceChanged as error:
        return MirrorFailure("overwritten", str(error))
    except (CkptdError, OSError) as error:
        return MirrorFailure("other", str(error))
