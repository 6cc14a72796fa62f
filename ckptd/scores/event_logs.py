"""A run's TensorBoard logs, kept up to date, with what they have said of each checkpoint."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.formats import limits
from ckptd.formats.defects import OverLimit
from ckptd.history.changes import written_at
from ckptd.model.files import Candidate
from ckptd.model.records import CheckpointInfo, Manifest
from ckptd.model.scores import EventLogReport, LoggedSave, Metrics, score_words
from ckptd.scores.event_folders import EventFiles
from ckptd.scores.event_names import is_score
from ckptd.scores.event_rows import Save, Saves
from ckptd.scores.event_scores import EventScores

if TYPE_CHECKING:
    from ckptd.formats.event_file import EventFile


class EventLogs:
    """Reads the event files as they grow. `revision` rises only when that changes an answer.

    `in_a_hurry` leaves long logs unread.
    """

    def __init__(self, in_a_hurry: bool = False) -> None:
        self._in_a_hurry = in_a_hurry
        self.revision = 0
        self._found = EventFiles()
        self._files: dict[str, EventFile] = {}
        self._refusal: str | None = None
        self._saves = Saves(())
        self._named_steps: set[int | None] = set()
        self._scores = EventScores((), self._saves)
        self._answers: dict[tuple[str, float], tuple[Save, LoggedSave]] = {}

    @property
    def has_files(self) -> bool:
        return bool(self._found.paths)

    def follow(self, found: EventFiles) -> None:
        """Read what has been added to these files, and forget any others."""
        if not (found.paths or self.has_files):
            return
        before = self._found, self._refusal
        self._found = found
        has_grown = self._update()
        if before != (found, self._refusal):
            self._match()
            self.revision += 1
        elif has_grown:
            names = self._scores.names
            self._match()
            is_same = all(self._scores.of(save) == answer for save, answer in self._answers.values())
            self.revision += not (is_same and names == self._scores.names)

    def expect(self, found: Iterable[tuple[Candidate, Manifest]]) -> None:
        """Take in the checkpoints that are about to be looked up."""
        self._answers = {}
        if not self.has_files:
            return
        saves, self._named_steps = [], set()
        for candidate, manifest in found:
            name = candidate.name
            description = manifest.reading.description if manifest.reading else CheckpointInfo("", "")
            epoch = name.epoch if description.epoch is None else description.epoch
            number = None if name.number in (description.epoch, name.epoch) else name.number
            step = next(
                (counter for counter in (name.step, description.step, number) if counter is not None), None
            )
            self._named_steps.add(name.step)
            saves.append(self._save(description, step, epoch, written_at(manifest)))
        self._saves = Saves(saves)
        self._match()

    def lookup(
        self, description: CheckpointInfo, step: int | None, epoch: int | None, written: float
    ) -> Metrics:
        # Until a checkpoint has been read, nothing says how its trainer counts.
        if not self.has_files or not (description.has_weights or description.resumable):
            return {}
        save = self._save(description, step, epoch, written)
        answer = self._scores.of(save)
        self._answers[description.path, written] = save, answer
        return answer.scores

    def report(self, other_names: frozenset[str]) -> EventLogReport | None:
        if not self.has_files:
            return None
        others = set(map(score_words, other_names))
        return EventLogReport(
            Path(self._found.paths[0].path),
            self._refusal,
            frozenset(name for name in self._scores.names if score_words(name) not in others),
            other_names,
            {key: answer for key, (_, answer) in self._answers.items()},
        )

    def _save(self, description: CheckpointInfo, step: int | None, epoch: int | None, written: float) -> Save:
        if description.log_step is not None:
            return Save(written, description.log_step, None, counts_steps=True, is_exact=True)
        return Save(written, step, epoch, description.step is not None or step in self._named_steps)

    def _update(self) -> bool:
        """Return True if any file has changed. One that cannot be read may hold any save's own launch."""
        from ckptd.formats.event_file import EventFile  # most runs have none, and `resume` must start quickly

        self._refusal, has_changed = self._found.refusal, False
        if self._in_a_hurry and self._size() > limits.EVENT_BYTES_IN_A_HURRY:
            self._refusal = "this command does not read long TensorBoard logs"
        paths = () if self._refusal else (event_file.path for event_file in self._found.paths)
        self._files = {path: self._files.get(path) or EventFile(Path(path), is_score) for path in paths}
        room = limits.EVENT_SCALARS
        for path, file in self._files.items():
            try:
                has_changed |= file.update(room)
            except OSError as error:
                self._refusal = f"the TensorBoard log {path} cannot be read: {error.strerror}"
            except OverLimit as error:
                self._refusal = f"the TensorBoard log {path} {error}"
            room -= file.scalars
        return has_changed

    def _size(self) -> int:
        size = 0
        for event_file in self._found.paths:
            with suppress(OSError):
                size += os.stat(event_file.path).st_size
        return size

    def _match(self) -> None:
        paths = () if self._refusal else self._found.paths
        self._scores = EventScores(
            ((event_file, self._files[event_file.path].launches) for event_file in paths), self._saves
        )
