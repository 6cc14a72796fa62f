"""A run's logs of one kind, kept up to date, with what they have said of each checkpoint."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ckptd.formats import limits
from ckptd.formats.curves import LoggedLaunch
from ckptd.formats.defects import Defect
from ckptd.model.scores import LoggedSave, LoggedSpan
from ckptd.model.structs import replace
from ckptd.scores.logs import FoundLog, FoundLogs, LogPlace
from ckptd.scores.matching import NO_ROWS, Matcher
from ckptd.scores.places import NO_SAVES, Save, Saves

if TYPE_CHECKING:
    from ckptd.formats.scalar_log import ScalarLog


class Source:
    """Reads the logs as they grow. `revision` rises only when that changes an answer."""

    def __init__(self) -> None:
        self.revision = 0
        self.found = FoundLogs()
        self.refusal: str | None = None
        self._readers: dict[LogPlace, ScalarLog] = {}
        self._saves, self._matcher = NO_SAVES, NO_ROWS
        self._answers: dict[Save, LoggedSave] = {}

    @property
    def is_present(self) -> bool:
        return bool(self.found.logs or self.refusal)

    @property
    def names(self) -> frozenset[str]:
        return self._matcher.names

    def span_of(self, name: str) -> LoggedSpan:
        return self._matcher.span_of(name)

    def follow(self, found: FoundLogs) -> None:
        """Read what has been added to these logs, and forget any others."""
        if not (found.logs or found.refusal or self.is_present):
            return
        before, refusal, self.found = self.found, self.refusal, found
        has_grown = self._update()
        if (before.logs, refusal) != (found.logs, self.refusal):
            self._match()
            self.revision += 1
        elif has_grown or before.other_starts != found.other_starts:
            names = self.names
            self._match()
            is_same = all(self._matcher.of(save) == answer for save, answer in self._answers.items())
            self.revision += not (is_same and names == self.names)

    def expect(self, saves: Saves) -> None:
        """Take in the checkpoints that are about to be looked up."""
        self._answers, self._saves = {}, saves
        self._match()

    def lookup(self, save: Save) -> LoggedSave:
        answer = self._answers[save] = self._matcher.of(save)
        return answer

    def _update(self) -> bool:
        """Return True if any log has changed. One that cannot be read may hold any save's own launch."""
        self.refusal, has_changed = self.found.refusal, False
        logs = () if self.refusal else self.found.logs
        self._readers = {log.place: self._readers.get(log.place) or log.open() for log in logs}
        room = limits.LOG_SCALARS
        for place, reader in self._readers.items():
            try:
                has_changed |= reader.update(room)
            except OSError as error:
                self.refusal = f"{place} cannot be read: {error.strerror}"
            except Defect as defect:
                self.refusal = f"{place} {defect}"
            room -= reader.scalars
        return has_changed

    def _match(self) -> None:
        self._matcher = Matcher(() if self.refusal else self._launches(), self._saves)

    def _launches(self) -> Iterator[tuple[LogPlace, LoggedLaunch]]:
        for log in self.found.logs:
            for launch in self._readers[log.place].launches:
                yield log.place, _within_its_run(launch, log, self.found.other_starts)


def _within_its_run(launch: LoggedLaunch, log: FoundLog, other_starts: Sequence[float]) -> LoggedLaunch:
    """Add what its tracker knows. The next run that names no folder may be the next launch."""
    if log.began is None:
        return launch
    began, ended = min(launch.began, log.began), max(launch.ended, log.began)
    next_start = other_starts[(later := bisect_right(other_starts, ended)) : later + 1]
    closed = min(launch.closed, max(log.closed, ended), *next_start)
    return replace(launch, began=began, ended=ended, closed=closed)
