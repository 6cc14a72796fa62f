"""`ckptd run --dry-run` without `--once`: the same passes, with the plan logged and not applied."""

from collections.abc import Iterator

from ckptd.engine.reconciler import Reconciler
from ckptd.events import log_event
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.model.tasks import Probe, Task, TaskId, Verify
from ckptd.retention.forecast import once_guarded
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.watched_run import Role


class DryRun(Reconciler):
    """Plans as the owner of every run would, but takes no lock and writes nothing."""

    _logged: frozenset[TaskId] = frozenset()

    def _claim_runs(self, is_full_scan: bool) -> Iterator[tuple[RunSnapshot, Role]]:
        for run in self.volume.catalog.runs.values():
            snapshot, policy = run.snapshot(), self.volume.policy_of(run)
            guarded = tuple(
                once_guarded(series, policy, self.volume.scanned_at) for series in snapshot.series
            )
            yield snapshot if guarded == snapshot.series else replace(snapshot, series=guarded), "owner"

    def _apply(self, seconds: float) -> None:
        for deletion in self.plan.deletions:
            if deletion.surplus.deletion_id not in self._logged:
                checkpoint = deletion.checkpoint
                keep = self.plan.runs[checkpoint.candidate.run].run.policy.keep
                log_event("would-delete", checkpoint.full_path, why_surplus(checkpoint, keep))
        self._logged = frozenset(deletion.surplus.deletion_id for deletion in self.plan.deletions)

    def _tasks_to_start(self) -> list[Task]:
        return [task for task in super()._tasks_to_start() if isinstance(task, Probe | Verify)]
