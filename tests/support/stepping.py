"""The daemon's engine, driven one pass and one task at a time."""

from ckptd.config.loading import load_settings
from ckptd.discover.members import relist
from ckptd.engine.background import perform_in_background
from ckptd.engine.reconciler import Reconciler
from ckptd.model.tasks import TaskResult


class HoldingRunner:
    """Ends a task only when told to.

    Like a worker, it starts the most urgent task at once. That one outlasts later plans even if they no
    longer want it, since a cancellation can come too late.
    """

    def __init__(self):
        self.pending, self._started, self._results = [], None, []

    def assign(self, tasks, is_wanted):
        waiting = (task for task in tasks if task.id not in self.running())
        self.pending = [*filter(None, [self._started]), *sorted(waiting, key=lambda task: task.priority)]
        self._started = self.pending[0] if self.pending else None

    def finish(self, index):
        task = self.pending.pop(index)
        if task is self._started:
            self._started = None
        try:
            result = perform_in_background(task, lambda _: None)
        except ValueError as error:
            # A worker survives this; see test_a_save_that_grew_since_it_was_listed_is_not_a_crash.
            if relist(task.candidate).members == task.candidate.members:
                raise
            result = TaskResult(error=str(error))
        self._results.append((task, result))

    def collect(self):
        results, self._results = self._results, []
        return results

    def running(self):
        return {task.id for task in (self._started, *(task for task, _ in self._results)) if task}


class SteppedDaemon:
    """Watches one run. `settings` go by their full names, such as "keep.latest"."""

    def __init__(self, run, settings):
        loaded, self._runner = load_settings(None, {"settle": "0"} | settings, [run], {}), HoldingRunner()
        self._reconciler = Reconciler(loaded.watch, loaded, self._runner)

    def make_pass(self, rescan=True):
        """Without `rescan` nothing tells it of changes on disk, as on a filesystem that sends no events."""
        if rescan:
            self._reconciler.hint(None)
        self._reconciler.reconcile()

    @property
    def pending(self):
        """The tasks that could end next, each as its kind and its checkpoint."""
        return [
            f"{task.kind} {task.id.key if task.kind == 'sync' else task.candidate.entries[0]}".strip()
            for task in self._runner.pending
        ]

    def finish(self, index):
        self._runner.finish(index)

    @property
    def has_work(self):
        return self._reconciler.has_work

    def close(self):
        self._reconciler.close()
