"""Gives each checkpoint the scores that its own launch has logged for its step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptd.formats.curves import Curve, LoggedLaunch
from ckptd.model.scores import LoggedSave, Metrics, score_words
from ckptd.scores.event_folders import EventPath
from ckptd.scores.event_names import score_name, writer_of
from ckptd.scores.event_rows import Place, Save, Saves, is_of_an_earlier_save, place_in

# A step's row and its save may be this far apart, since evaluating and saving take time.
_NEAR_S = 600.0
# Some filesystems round the time of a save down to the second.
_ROUNDING_S = 1.0


class _Log(NamedTuple):
    """One launch of one writer."""

    file: EventPath
    launch: LoggedLaunch
    is_main: bool  # opened as the trainer starts, where others are opened at their first row
    curves: dict[str, Curve]  # by the name of the score


class _Match(NamedTuple):
    log: _Log
    curve: Curve
    place: Place


class EventScores:
    """The launches in a run's event files, at one moment."""

    def __init__(self, files: Iterable[tuple[EventPath, Sequence[LoggedLaunch]]], saves: Saves) -> None:
        self._saves = saves
        self._logs = [_log(file, launch) for file, launches in files for launch in launches]
        self._main = [log for log in self._logs if log.is_main] or self._logs
        self._side = [log for log in self._logs if not log.is_main] if self._main is not self._logs else []
        self._last: dict[str, int] = defaultdict(int)
        for log in self._logs:
            for name, curve in log.curves.items():
                self._last[name] = max(self._last[name], curve.steps[-1])
        self.names = frozenset(self._last)

    def of(self, save: Save) -> LoggedSave:
        matches: dict[str, list[_Match]] = defaultdict(list)
        logs, unclear = self._logs_of(save), set()
        for log in logs:
            for name, curve in log.curves.items():
                if place := place_in(curve, self._last[name], save, self._saves):
                    matches[name].append(_Match(log, curve, place))
                else:
                    unclear.add(name)
        scores: Metrics = {}
        doubts, skipped = {}, set()
        for name, found in matches.items():
            rows = [(match, match.place.row) for match in found if match.place.row is not None]
            values = {_score(match.curve, row) for match, row in rows}
            is_near = any(self._is_near(match, row, save) for match, row in rows)
            rivals = _rivals(found, rows[0][0]) if rows else []
            if len(values) > 1 or rivals:
                files = sorted({match.log.file.path for match in (*rivals, *(row for row, _ in rows))})
                doubts[name] = f"{files[0]} and {files[-1]} both log {name}, and either may be its own"
                unclear.add(name)
            elif rows and (is_near or self._needs_no_time(name, rows[0], save, values)):
                scores[name] = values.pop()
            elif damaged := next((match.log for match in found if _has_gap(match)), None):
                doubts[name] = _damage(damaged)
            elif not rows and all(_has_gone_past(match, save) for match in found):
                skipped.add(name)
        for log in (log for log in logs if log.launch.damaged_at is not None):
            doubts |= dict.fromkeys(self.names - matches.keys() - log.curves.keys(), _damage(log))
        return LoggedSave(scores, frozenset(skipped), frozenset(unclear - scores.keys()), doubts)

    def _logs_of(self, save: Save) -> list[_Log]:
        """Return the logs of the launch that was the last to begin before a save."""
        before = [e for e in self._main if e.launch.began <= save.written and not _began_beyond(e, save)]
        if not before:
            return [log for log in self._logs if self._may_have_come_later(log, save)]
        began = max(log.launch.began for log in before)
        later = (log.launch.began for log in self._main if log.launch.began > began)
        until = min(later, default=math.inf)
        side = (log for log in self._side if log.launch.began < until)
        return [log for log in (*before, *side) if log.launch.ended >= began]

    def _may_have_come_later(self, log: _Log, save: Save) -> bool:
        """Whether a log that began after a save can be about it, as an evaluator's is and a restart's not."""
        began, ended = log.launch.began, log.launch.ended
        if abs(began - save.written) < _ROUNDING_S and log.launch.purge_step is None:
            return log.file.is_own or log is min(self._logs, key=lambda log: log.launch.began)
        has_saved = any(began <= time <= ended + _NEAR_S for time in self._saves.times)
        return log.file.is_own and log.launch.purge_step is None and not has_saved

    def _is_near(self, match: _Match, row: int, save: Save) -> bool:
        is_near = abs(match.curve.time(row) - save.written) < _NEAR_S
        return is_near and (save.is_exact or not is_of_an_earlier_save(match.curve, row, save, self._saves))

    def _needs_no_time(
        self, name: str, found: tuple[_Match, int], save: Save, values: set[float | None]
    ) -> bool:
        """Whether a row counts though it is far from the save, as after a copy or a slow evaluation."""
        match, time, launch = found[0], found[0].curve.time(found[1]), found[0].log.launch
        # A copy gives every save a new time. Otherwise a save that came between has the better claim.
        is_copied = not self._saves.has_one_within(launch.began, launch.ended)
        if not is_copied and self._saves.has_one_within(time, save.written - _NEAR_S):
            return False
        if not is_copied and is_of_an_earlier_save(match.curve, found[1], save, self._saves):
            return False
        curves = (log.curves[name] for log in self._logs if name in log.curves)
        rows = ((curve, curve.row_at(match.place.number, 0)) for curve in curves)
        return match.log.file.is_own and all(row is None or _score(c, row) in values for c, row in rows)


def _log(file: EventPath, launch: LoggedLaunch) -> _Log:
    writer = writer_of(file.folders, launch.curves)
    curves = {score_name(writer, tag): curve for tag, curve in launch.curves.items()}
    return _Log(file, launch, score_words(writer) in (("",), ("train",)), curves)


def _score(curve: Curve, row: int) -> float | None:
    return curve.values[row] if math.isfinite(curve.values[row]) else None


def _began_beyond(log: _Log, save: Save) -> bool:
    """Whether a launch resumed after this save's step. The save then only seems newer, as a copy does."""
    number = save.epoch if save.step is None else save.step
    if number is None or log.launch.ended > save.written:
        return False
    if log.launch.purge_step is not None:
        return number < log.launch.purge_step
    return bool(log.curves) and all(number < curve.steps[0] for curve in log.curves.values())


def _rivals(found: list[_Match], chosen: _Match) -> list[_Match]:
    """Return the logs of other experiments that ran at the same time, and might yet get the row."""
    own, launch = chosen.log.file.folders, chosen.log.launch
    return [
        match
        for match in found
        if match.place.row is None
        and (_overlap(launch, match.log.launch) or not match.log.file.is_own)
        and any(a != b for a, b in zip(own, match.log.file.folders, strict=False))
    ]


def _overlap(one: LoggedLaunch, other: LoggedLaunch) -> bool:
    return max(one.began, other.began) <= min(one.ended, other.ended)


def _has_gap(match: _Match) -> bool:
    return match.place.row is None and not match.curve.gaps.isdisjoint(match.curve.places(match.place.number))


def _damage(log: _Log) -> str:
    return f"{log.file.path} is damaged at byte {log.launch.damaged_at}, where its score may have been"


def _has_gone_past(match: _Match, save: Save) -> bool:
    """Whether the log was open when the save was written, and has since measured a later step."""
    curve = match.curve
    is_later = curve.steps[-1] > match.place.number and curve.time(len(curve.steps) - 1) > save.written
    return is_later and match.log.launch.began <= save.written
