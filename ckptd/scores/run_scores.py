"""The scores that all of a run's logs hold for its checkpoints."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckptd.history.changes import written_at
from ckptd.model.files import Candidate
from ckptd.model.records import CheckpointInfo, Manifest
from ckptd.model.scores import LoggedSave, LogReport, earlier_row, score_words
from ckptd.scores.event_folders import find_event_files, named_event_files
from ckptd.scores.logs import FoundLogs
from ckptd.scores.merging import merge_answers, spellings
from ckptd.scores.places import NO_SAVES, Save, Saves
from ckptd.scores.run_tables import RunTables
from ckptd.scores.sources import Source
from ckptd.scores.trackers.paths import named_tracker_path
from ckptd.scores.trackers.search import TRACKERS, TrackerSearch
from ckptd.scores.unread_logs import find_unread_log


class LoggedScores:
    """Finds a run's logs, and reads them again only when they have changed.

    `in_a_hurry` leaves trackers and long event files unread.
    """

    def __init__(self, run: Path, in_a_hurry: bool = False) -> None:
        self._run, self._in_a_hurry = run, in_a_hurry
        self.tables = RunTables(run)
        self._events = Source()
        self._search, self._trackers = TrackerSearch(run, in_a_hurry), {name: Source() for name in TRACKERS}
        self._sources = (*self._trackers.values(), self._events)
        self._witnessed: Sequence[str] = ()
        self._named_steps: set[int | None] = set()
        self._spellings: dict[Source, dict[str, str]] = {}
        self._answers: dict[tuple[str, float], LoggedSave] = {}

    @property
    def version(self) -> object:
        """A value that changes whenever `locate` finds that a lookup may give another answer."""
        return self.tables.stamps, *(source.revision for source in self._sources)

    def locate(
        self,
        configured: str | None,
        listed_at: float,
        manifests: Iterable[Manifest] | None = None,
        witnessed: Sequence[str] = (),
    ) -> None:
        """Find the logs, and read what they have gained. Without `manifests`, the last records still hold."""
        if manifests is not None:
            self._witnessed = witnessed
        events, table = FoundLogs(), None
        if not configured:
            self._search.look_around(self._witnessed, listed_at)
            events = find_event_files(self._run, self._in_a_hurry)
        else:
            self._search.look_at(tracker := named_tracker_path(self._run, configured), listed_at)
            if not tracker:
                path = self._run / os.path.expanduser(configured)
                events = named_event_files(path, self._in_a_hurry)
                table = None if events.logs else path
        for name, source in self._trackers.items():
            source.follow(self._search.logs_of(name))
        self._events.follow(events)
        self.tables.locate(table, manifests)

    def read(self, found: Iterable[tuple[Candidate, Manifest]]) -> None:
        """Take in the checkpoints that are about to be looked up."""
        found, self._answers = list(found), {}
        self.tables.read(found)
        present = [source for source in self._sources if source.is_present]
        saves = self._saves(found) if present else NO_SAVES
        for source in present:
            source.expect(saves)
        self._spellings = dict(zip(present, spellings([source.names for source in present]), strict=True))

    def lookup(
        self, description: CheckpointInfo, step: int | None, epoch: int | None, written: float
    ) -> LoggedSave:
        in_tables = self.tables.lookup(description, step, epoch, written)
        # Until a checkpoint has been read, nothing says how its trainer counts.
        if not self._spellings or not (description.has_weights or description.resumable):
            return in_tables
        save = self._save(description, step, epoch, written)
        logged = merge_answers([(source.lookup(save), names) for source, names in self._spellings.items()])
        self._answers[description.path, written] = logged
        # Such a log repeats many scores under other spellings, and with fewer digits.
        known = set(map(score_words, (*in_tables.scores, *description.metrics)))
        scores = {name: score for name, score in logged.scores.items() if score_words(name) not in known}
        sources = {**logged.sources, **in_tables.sources}
        for name in scores.keys() & logged.repeats.keys():
            for number, value in enumerate(logged.repeats[name], 1):
                scores[earlier_row(name, number)], sources[earlier_row(name, number)] = value, sources[name]
        return LoggedSave(scores | in_tables.scores, sources=sources)

    def report(self) -> LogReport | None:
        """Return what the logs other than tables say of the checkpoints that were looked up since `read`."""
        if not self._spellings:
            return None
        in_tables = set(map(score_words, self.tables.names))
        names = (name for names in self._spellings.values() for name in names.values())
        return LogReport(
            next((str(log.place) for source in self._spellings for log in source.found.logs), "its log"),
            next(filter(None, (source.refusal for source in self._spellings)), None),
            frozenset(name for name in names if score_words(name) not in in_tables),
            self.tables.names,
            self._answers,
            {
                name: source.span_of(own)
                for source, names in self._spellings.items()
                for own, name in names.items()
            },
        )

    def unread_log(self, lacks_scores: bool) -> Path | None:
        """Return a log that may hold what the saves lack, or what the logs that were read lack."""
        has_events = self._events.is_present
        has_tracker = any(source.is_present for source in self._trackers.values())
        if not (lacks_scores or has_events or has_tracker):
            return None
        return find_unread_log(self._run, with_events=not has_events, with_trackers=not has_tracker)

    def advice(self, times: Iterable[float]) -> str | None:
        """Say which tracker's run may have the scores of the saves that were written at these times."""
        return self._search.advice(sorted(times))

    def _saves(self, found: Iterable[tuple[Candidate, Manifest]]) -> Saves:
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
        return Saves(saves)

    def _save(self, description: CheckpointInfo, step: int | None, epoch: int | None, written: float) -> Save:
        if description.log_step is not None:
            return Save(written, description.log_step, None, counts_steps=True, is_exact=True)
        return Save(written, step, epoch, description.step is not None or step in self._named_steps)
