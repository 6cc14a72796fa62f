"""Takes the result of a background task into its run, the record of attempts and the log."""

import shlex
import time
from collections.abc import Iterable
from typing import NamedTuple

from ckptd.catalog.run import Run
from ckptd.events import log_event
from ckptd.model.findings import FindingCode, State
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.records import CheckpointInfo, unreadable
from ckptd.model.tasks import Archive, DiskTask, Export, Guard, Read, Task, TaskResult, Verify
from ckptd.planner.attempts import COPY_BACKOFF, READ_BACKOFF, Attempts
from ckptd.planner.plan import Plan
from ckptd.planner.run_plan import RunPlan
from ckptd.store import journal
from ckptd.units import format_count, format_size


class _Wording(NamedTuple):
    event: str
    problem: ProblemCode
    fix: str


_COPIES = {
    Export.kind: _Wording(
        "exported",
        ProblemCode.EXPORT_FAILED,
        "the save itself is unharmed; try `ckptd export {path} -o DIR`, or set `export: none`",
    ),
    Guard.kind: _Wording(
        "guarded", ProblemCode.GUARD_FAILED, "the save itself is unharmed; make room for a copy of it"
    ),
    Archive.kind: _Wording(
        "archived",
        ProblemCode.ARCHIVE_FAILED,
        "the save stays until this works; check archive.to, or try `ckptd export {path} -o DIR`",
    ),
}


def take_result(
    run: Run, task: DiskTask, result: TaskResult, attempts: Attempts, plan: RunPlan | None
) -> None:
    """Record how a task ended. `plan` is the one that asked for it."""
    candidate = task.candidate
    checkpoint = plan.snapshot.checkpoints.get(candidate.key) if plan else None
    description = checkpoint.description if checkpoint else CheckpointInfo("unknown", candidate.entries[0])
    if result.reading:
        run.record(candidate, result.reading)
    if isinstance(task, Read):
        if result.error:
            run.record(
                candidate, unreadable(description, FindingCode.WORKER_DIED, f"cannot be read: {result.error}")
            )
        attempts.record(task.id, time.time(), READ_BACKOFF)
        return
    wording, path, problem = _COPIES[task.kind], run.path / description.path, None
    if result.error:
        problem = Problem(
            wording.problem, str(path), result.error, wording.fix.format(path=shlex.quote(str(path)))
        )
    elif result.output and not (isinstance(task, Archive) and attempts.has_succeeded(task.id)):
        log_event(wording.event, path, f"to {result.output}")
        if isinstance(task, Archive):
            journal.record(run.state, wording.event, candidate.entries, str(result.output))
    ended_at = result.ended_at or time.time()
    attempts.record(task.id, ended_at, COPY_BACKOFF, succeeded=result.output is not None, problem=problem)


def log_verified(plan: Plan, tasks: Iterable[Task]) -> None:
    """Log each checkpoint that one of the finished `tasks` has shown to be good. Bad ones are problems."""
    verified = (
        task.candidate for task in tasks if isinstance(task, Verify) and task.candidate.run in plan.runs
    )
    found = filter(
        None, (plan.runs[candidate.run].snapshot.checkpoints.get(candidate.key) for candidate in verified)
    )
    for other in sorted(found, key=lambda checkpoint: checkpoint.written):
        if other.state is State.GOOD:
            message = f"{format_size(other.size)}; checked: {', '.join(other.checks)}"
            log_event("good", other.full_path, message, step=other.step, bytes=other.size)


def log_vanished(before: Plan, after: Plan) -> None:
    """Log each run that has lost all its checkpoints. ckptd's own pruning always leaves one."""
    left = {totals.path for disk in after.disks for totals in disk.totals if totals.status.states}
    left |= {path for path, run in after.runs.items() if run.snapshot.retirement}
    for old in (totals for disk in before.disks for totals in disk.totals):
        if old.status.states and old.path not in left:
            count = format_count(sum(old.status.states.values()), "save")
            message = f"the run is gone, and ckptd did not remove its {count}"
            log_event("vanished", old.path, message, warning=True)
