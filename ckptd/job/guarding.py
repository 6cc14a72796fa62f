"""Guards a run's saves at once, for the commands that cannot wait for a daemon."""

import time
from collections.abc import Iterable
from contextlib import suppress

from ckptd.catalog.run import Run
from ckptd.config.settings import Watch
from ckptd.engine.policy_clash import OWNER_LOCK
from ckptd.engine.reader import Reader
from ckptd.errors import CkptdError
from ckptd.events import log
from ckptd.history.selection import anchors_of, resume_order
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.tasks import Guard
from ckptd.planner.reads import probe_task, verify_task
from ckptd.planner.run_plan import RunPlan, plan_run
from ckptd.resume.target import Target
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.watched_run import WatchedRun
from ckptd.store.deletion import delete_checkpoint
from ckptd.store.files import sync_checkpoint
from ckptd.store.holds import Refused
from ckptd.store.locks import Lock


def guard_before_launch(target: Target, run: Run, policy: Watch, reader: Reader) -> None:
    """Make the copies that the run needs, since a trainer may overwrite a save as soon as it starts."""
    if not (policy.with_folder_rules(run.rules).guard and target.rescan(run)):
        return
    saves = (save for series in run.snapshot().series for save in series.at(Location.RUN))
    _verify(run, reader, (save for save in saves if save.has_fixed_name))
    for task in (task for task in plan_for(run, policy).tasks if isinstance(task, Guard)):
        try:
            reader.perform(task)
        except (CkptdError, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            log.warning(f"{run.path / task.candidate.entries[0]} has no guard copy: {why}")


def drop_old_copies(target: Target, run: Run, policy: Watch, reader: Reader, may_read: bool) -> None:
    """Delete the copies that are no longer needed, unless a daemon owns the run and will see to that."""
    if not (target.rescan(run) and run.cache.records.copies) or run.rules.faults:
        return
    with suppress(CkptdError, OSError), Lock(run.state.path / OWNER_LOCK):
        for series in run.snapshot().series:
            for save in (save for save in series.available if save.origin and save.needs_probing):
                reader.read(run, probe_task(save))
            if may_read and series.at(Location.GUARD):
                own = [save for save in resume_order(series) if save.location is Location.RUN]
                _verify(run, reader, (save for save in own if save is own[0] or save.has_fixed_name))
        plan = plan_for(run, policy)
        for copy in (
            surplus.checkpoint for surplus in plan.surplus if surplus.checkpoint.location is Location.GUARD
        ):
            # A daemon that comes later may have to send it to the mirror.
            if copy.key not in plan.snapshot.checkpoints or not run.state.mirror_link.exists():
                with suppress(Refused):
                    _delete(run, plan, copy)
        run.try_flush()


def _verify(run: Run, reader: Reader, saves: Iterable[Checkpoint]) -> None:
    for save in [save for save in saves if save.needs_verifying]:
        reader.read(run, verify_task(save))
    run.try_flush()


def plan_for(run: Run, policy: Watch) -> RunPlan:
    """Return what a daemon with this policy would plan for the run."""
    policy = policy.with_folder_rules(run.rules)
    # The metric is the one by which a daemon last ranked the run, where the command was given none.
    keep = policy.keep.model_copy(update={"metric": run.options.metrics})
    policy = policy.model_copy(update={"keep": keep, "scores": run.options.scores})
    return plan_run(WatchedRun(run.snapshot(), policy, run.path, "owner"), time.time())


def _delete(run: Run, plan: RunPlan, copy: Checkpoint) -> None:
    series = plan.snapshot.series_named(copy.candidate.name.series)
    anchors = anchors_of(series) if series else []
    for anchor in anchors:
        sync_checkpoint(anchor.candidate)
    delete_checkpoint(run.state, copy, anchors, why_surplus(copy, plan.run.policy.keep))
    run.forget(copy)
