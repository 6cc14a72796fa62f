"""A run's score logs, read again only when they or the run's steps have changed."""

import os
from collections.abc import Iterable
from pathlib import Path

from ckptd.errors import UsageError
from ckptd.layouts.layout import layouts
from ckptd.model.files import Candidate
from ckptd.model.records import CheckpointInfo, Manifest
from ckptd.model.scores import EventLogReport, Metrics, score_words
from ckptd.scores.event_folders import EventFiles, find_event_files, named_event_files
from ckptd.scores.event_logs import EventLogs
from ckptd.scores.score_logs import ScoreLog, read_score_log
from ckptd.scores.unread_logs import find_unread_log, is_event_file

# A logger may write a step's row this long before the save of that step ends.
_LOG_LEADS_S = 600.0


class LoggedScores:
    """The scores that one run's logs hold for its checkpoints."""

    def __init__(self, run: Path, in_a_hurry: bool = False) -> None:
        self._run = run
        self.own_log: Path | None = None  # the table that `scores` names
        self._logs: dict[Path, ScoreLog] = {}
        self._read_as: object = None
        self._wants_trainer_logs = False
        self.stamps: dict[Path, tuple[float, int] | None] = {}
        self.error: str | None = None
        self._events = EventLogs(in_a_hurry)

    @property
    def version(self) -> object:
        """A value that changes whenever `locate` finds that a lookup may give another answer."""
        return self.stamps, self._events.revision

    @property
    def own_log_modified(self) -> float:
        stamp = self.stamps.get(self.own_log) if self.own_log else None
        return stamp[0] if stamp else 0.0

    def locate(self, configured: str | None, manifests: Iterable[Manifest] | None) -> None:
        """Find the logs, and note their times and sizes in `stamps`. None stands for the last `manifests`."""
        if manifests is not None:
            readings = filter(None, (manifest.reading for manifest in manifests))
            self._wants_trainer_logs = any(result.description.log_step is not None for result in readings)
        self.own_log = self._run / os.path.expanduser(configured) if configured else None
        if not self.own_log:
            self._events.follow(find_event_files(self._run))
        elif (is_event_file(self.own_log.name) or os.path.isdir(self.own_log)) and (
            named := named_event_files(self.own_log)
        ).paths:
            self._events.follow(named)
            self.own_log = None
        else:
            self._events.follow(EventFiles())
        paths = []
        if self._wants_trainer_logs:
            try:
                paths = [
                    path for layout in layouts() if layout.score_logs for path in layout.score_logs(self._run)
                ]
            except OSError:
                return
        self.stamps = {path: _stamp(path) for path in filter(None, [*paths, self.own_log])}

    def read(self, found: Iterable[tuple[Candidate, Manifest]]) -> None:
        """Read the rows for these checkpoints, unless neither they nor the logs have changed."""
        found = list(found)
        self._events.expect(found)
        if not self.stamps:
            self._read_as, self._logs, self.error = None, {}, None
            return
        steps: set[int | None] = set()
        epochs: set[int | None] = set()
        for candidate, manifest in found:
            description = manifest.reading.description if manifest.reading else CheckpointInfo("", "")
            steps |= {candidate.name.step, candidate.name.number, description.step, description.log_step}
            epochs |= {candidate.name.epoch, candidate.name.number, description.epoch}
        wanted = [{number for number in numbers if number is not None} for numbers in (steps, epochs)]
        if self._read_as == (self.stamps, wanted) and not self.error:
            return
        self._read_as, self._logs, self.error = (self.stamps, wanted), {}, None
        for path in self.stamps:
            try:
                self._logs[path] = read_score_log(path, *wanted)
            except OSError as error:
                self.error = f"{path}: {error.strerror}"
            except UsageError as error:
                self.error = str(error)

    def lookup(
        self, description: CheckpointInfo, step: int | None, epoch: int | None, written: float
    ) -> Metrics:
        scores = self._from_tables(description, step, epoch, written)
        if not (logged := self._events.lookup(description, step, epoch, written)):
            return scores
        # An event file repeats many scores under other spellings, and with fewer digits.
        known = set(map(score_words, (*scores, *description.metrics)))
        return {name: score for name, score in logged.items() if score_words(name) not in known} | scores

    def event_log(self) -> EventLogReport | None:
        """Return what the event files say of the checkpoints that were looked up since `read`."""
        rows = (row for log in self._logs.values() for row in log.by_step.values())
        return self._events.report(frozenset(name for row in rows for name in row))

    def unread_log(self, lacks_scores: bool) -> Path | None:
        """Return a log that may hold what the saves lack, or what the event files that were read lack."""
        if self._events.has_files:
            return find_unread_log(self._run, with_events=False)
        return find_unread_log(self._run) if lacks_scores else None

    def _from_tables(
        self, description: CheckpointInfo, step: int | None, epoch: int | None, written: float
    ) -> Metrics:
        if not self._logs:
            return {}
        row = description.log_step
        rows = {
            path: log.by_step[row]
            for path, log in self._logs.items()
            if row is not None and row in log.by_step
        }
        # Where several launches saved into one folder, the first log to outlive the save is its own.
        ended = {path: (self.stamps[path] or (0.0,))[0] - written for path in rows}
        launches = [path for path in rows if ended[path] >= 0] or [
            p for p in rows if ended[p] > -_LOG_LEADS_S
        ]
        scores = rows[launches[0]] if launches else next(reversed(rows.values()), {})
        if own := self.own_log and self._logs.get(self.own_log):
            by_step = own.by_step.get(step) if step is not None else None
            scores = scores | (by_step or (own.by_epoch.get(epoch) if epoch is not None else None) or {})
        return scores


def _stamp(path: Path) -> tuple[float, int] | None:
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_mtime, info.st_size
