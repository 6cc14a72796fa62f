"""A run's logs of one kind, kept up to date, with what they have said of each checkpoint."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptd.formats import limits
from ckptd.formats.curves import LoggedLaunch
from ckptd.formats.defects import Defect
from ckptd.model.scores import LoggedSave
from ckptd.scores.logs import FoundLog, FoundLogs, LogPlace
from ckptd.scores.matching import Matcher
from ckptd.scores.places import Save, Saves

if TYPE_CHECKING:
    from ckptd.formats.scalar_log import ScalarLog


class Source:
    """Reads the logs as they grow. `revision` rises only when that changes an answer."""

    def __init__(self) -> None:
        self.revision = 0
        self.found = FoundLogs()
        self.refusal: str | None = None
        self._readers: dict[FoundLog, ScalarLog] = {}
        self._saves = Saves(())
        self._matcher = Matcher((), self._saves)
        self._answers: dict[Save, LoggedSave] = {}

    @property
    def is_present(self) -> bool:
        return bool(self.found.logs or self.refusal)

    @property
    def names(self) -> frozenset[str]:
        return self._matcher.names

    def follow(self, found: FoundLogs) -> None:
        """Read what has been added to these logs, and forget any others."""
        if not (found.logs or found.refusal or self.is_present):
            return
        before, self.found = (self.found, self.refusal), found
        has_grown = self._update()
        if before != (found, self.refusal):
            self._match()
            self.revision += 1
        elif has_grown:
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
        self._readers = {log: self._readers.get(log) or log.open() for log in logs}
        room = limits.LOG_SCALARS
        for log, reader in self._readers.items():
            try:
                has_changed |= reader.update(room)
            except OSError as error:
                self.refusal = f"{log.place} cannot be read: {error.strerror}"
            except Defect as defect:
                self.refusal = f"{log.place} {defect}"
            room -= reader.scalars
        return has_changed

    def _match(self) -> None:
        self._matcher = Matcher(() if self.refusal else self._launches(), self._saves)

    def _launches(self) -> Iterator[tuple[LogPlace, LoggedLaunch]]:
        starts = self.found.other_starts
        for log, reader in self._readers.items():
            for launch in reader.launches:
                if log.place.is_claimant and (later := bisect_right(starts, launch.ended)) < len(starts):
                    launch = replace(launch, closed=min(launch.closed, starts[later]))
                yield log.place, launch
