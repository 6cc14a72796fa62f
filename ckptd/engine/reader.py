"""Performs tasks in this process, at full speed, for someone who is waiting."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from msgspec import Struct

from ckptd.catalog.run import Run
from ckptd.history.latest_only import unprobed_for_latest
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.records import VerifyRequest, VerifyResult
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.tasks import DiskTask, Probe, TaskId, TaskResult, Verify
from ckptd.planner.reads import probe_task, verify_task
from ckptd.rights import rights_of

# Takes a label and a number of bytes. Gives a call that counts bytes as they are read.
ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def no_progress_bar(label: str, size: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda _: None)


class Reader(Struct, frozen=True):
    """The one-shot commands' counterpart of the daemon's workers."""

    ray: str | None = None
    progress_bar: ProgressBar = no_progress_bar
    # Probe only as far back as the latest checkpoint's verdict can depend on.
    wants_latest: bool = False
    # Verifies in place of the usual way, for an export that writes what is being read.
    examine: Callable[[VerifyRequest, Callable[[int], None]], VerifyResult] | None = None

    def perform(self, task: DiskTask, beat: Callable[[], None] = lambda: None) -> TaskResult:
        """Perform a task, and call `beat` as it advances."""
        # Imported here, since NumPy is not needed where verdicts are known.
        from ckptd.engine.perform import perform

        size = 0 if isinstance(task, Probe) else task.bytes_needed or task.candidate.size
        with self.progress_bar(task.candidate.entries[0], size) as show, rights_of(task.run):

            def progress(count: int) -> None:
                beat()
                show(count)

            if self.examine and isinstance(task, Verify) and not self.ray:
                return TaskResult(reading=self.examine(task.request, progress))
            return perform(task, progress, self.ray)

    def read(self, run: Run, task: Probe | Verify, beat: Callable[[], None] = lambda: None) -> None:
        if reading := self.perform(task, beat).reading:
            run.record(task.candidate, reading)

    def probe(self, run: Run) -> RunSnapshot:
        """Read the structure of every checkpoint that has not been opened yet."""
        return self._read_all(run, probe_task, unprobed_for_latest if self.wants_latest else _unprobed)

    def verify(self, run: Run) -> RunSnapshot:
        """Give a verdict to every checkpoint that lacks one."""
        self.probe(run)
        return self._read_all(
            run, verify_task, lambda series: [c for c in series.available if c.needs_verifying]
        )

    def _read_all(
        self,
        run: Run,
        task_for: Callable[[Checkpoint], Probe | Verify],
        wanted_in: Callable[[Series], list[Checkpoint]],
    ) -> RunSnapshot:
        """Read each wanted checkpoint. This repeats, since a bad verdict can bring in a guard copy."""
        done: set[TaskId] = set()
        while True:
            snapshot = run.snapshot()
            wanted = (
                save for series in (*snapshot.series, *snapshot.other_series) for save in wanted_in(series)
            )
            if not (tasks := [task for task in map(task_for, wanted) if task.id not in done]):
                return snapshot
            for task in tasks:
                self.read(run, task)
                done.add(task.id)


def _unprobed(series: Series) -> list[Checkpoint]:
    return [save for save in series.available if save.needs_probing]
