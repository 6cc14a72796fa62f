"""Gives each checkpoint the scores that its own launch has logged for its step, in any kind of log."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ckptd.formats.curves import Curve, LoggedLaunch, Numbering
from ckptd.model.scores import LoggedSave, LoggedSpan, Metrics, score_words
from ckptd.model.structs import replace
from ckptd.scores.logs import LogPlace
from ckptd.scores.names import score_name, writer_of
from ckptd.scores.places import (
    NO_SAVES,
    Place,
    Save,
    Saves,
    agrees_with_the_saves,
    has_a_much_nearer_neighbour,
    has_a_row_close_by,
    is_of_a_later_save,
    is_of_an_earlier_save,
    place_by_epoch,
    place_in,
    was_passed_in_order,
)

# A step's row and its save may be this far apart, since evaluating and saving take time.
_NEAR_S = 600.0
# Some filesystems round the time of a save down to the second.
ROUNDING_S = 1.0
_MOST_RANKED_ALONE = 4  # of the rows for one step; beyond that, only their mean is ranked


class _Log(NamedTuple):
    """One launch of one writer."""

    file: LogPlace
    launch: LoggedLaunch
    label: str
    is_main: bool  # opened as the trainer starts, where others are opened at their first row
    curves: dict[str, Curve]  # by the name of the score


class _Match(NamedTuple):
    log: _Log
    curve: Curve
    place: Place


class Matcher:
    """The launches in a run's logs of one kind, at one moment."""

    def __init__(self, launches: Iterable[tuple[LogPlace, LoggedLaunch]], saves: Saves) -> None:
        self._saves = saves
        self._logs = [_log(file, launch, saves) for file, launch in launches]
        self._main = [log for log in self._logs if log.is_main] or self._logs
        self._side = [log for log in self._logs if not log.is_main] if self._main is not self._logs else []
        self._last = _highest_numbers(log.curves for log in self._logs)
        self._last_epoch = _highest_numbers(log.launch.epoch_curves for log in self._logs)
        self._agreeing: dict[Curve, bool] = {}
        self._fitting: dict[tuple[LoggedLaunch, str], bool] = {}
        self.names = frozenset({*self._last, *self._last_epoch})

    def span_of(self, name: str) -> LoggedSpan:
        """Return the numbers under which the last launch with this score has logged it."""
        log = next(
            log for log in reversed(self._logs) if name in log.curves or name in log.launch.epoch_curves
        )
        steps = (log.launch.epoch_curves.get(name) or log.curves[name]).steps
        return LoggedSpan(log.label, steps[0], steps[-1])

    def of(self, save: Save) -> LoggedSave:
        matches: dict[str, list[_Match]] = defaultdict(list)
        logs, unclear = self._logs_of(save), set()
        if rival_claims := _rival_claims(logs):
            return LoggedSave(unclear=self.names, doubts=dict.fromkeys(self.names, rival_claims))
        for log in logs:
            for name in log.curves | log.launch.epoch_curves:
                if (match := self._match(log, name, save)) and not self._has_slipped(match, save):
                    matches[name].append(match)
                else:
                    unclear.add(name)
        scores: Metrics = {}
        sources, repeats, doubts, skipped = {}, {}, {}, set()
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
                scores[name], sources[name] = values.pop(), rows[0][0].log.label
                if others := _repeats(rows[0][0].curve, rows[0][1]):
                    repeats[name] = others
            elif damaged := next((match.log for match in found if _has_gap(match)), None):
                doubts[name] = _damage(damaged)
            elif not rows and all(self._has_gone_past(match, name, save) for match in found):
                skipped.add(name)
        for log in (log for log in logs if log.launch.damaged_at is not None):
            doubts |= dict.fromkeys(self.names - matches.keys() - log.curves.keys(), _damage(log))
        return LoggedSave(
            scores, frozenset(skipped), frozenset(unclear - scores.keys()), doubts, sources, repeats
        )

    def _match(self, log: _Log, name: str, save: Save) -> _Match | None:
        """Find the save's place among the steps of a score or, failing that, among its epochs."""
        curve, epochs = log.curves.get(name), log.launch.epoch_curves.get(name)
        if not log.launch.has_times:
            return _in_a_table(log, curve, save.step) or _in_a_table(log, epochs, save.epoch)
        in_epochs = epochs and self._place_in_epochs(epochs, name, save)
        by_epoch = _Match(log, epochs, in_epochs) if epochs and in_epochs else None
        if not curve or (by_epoch and (save.step is None or curve.numbering is Numbering.UNPROVEN)):
            return by_epoch
        # Where the logged epochs do not fit the saves, a count of calls that does is off by one.
        is_off = epochs and (save.step is None or not save.counts_steps)
        if curve.numbering is Numbering.UNPROVEN and (is_off or not self._agrees(curve, name)):
            return None
        place = place_in(curve, self._last[name], save, self._saves)
        return _Match(log, curve, place) if place else by_epoch

    def _has_slipped(self, match: _Match, save: Save) -> bool:
        """Whether the trainer's log seems to count otherwise than its saves. An evaluator's may be late."""
        launch, curve, row = match.log.launch, match.curve, match.place.row
        if row is None or not (match.log.is_main and launch.has_times and launch.began <= save.written):
            return False
        is_anothers = not save.is_exact and has_a_much_nearer_neighbour(curve, row, save)
        return is_anothers or is_of_a_later_save(curve, row, save, self._saves)

    def _place_in_epochs(self, curve: Curve, name: str, save: Save) -> Place | None:
        is_bare_number = save.epoch is None and not save.counts_steps
        find = place_in if is_bare_number else place_by_epoch
        return find(curve, self._last_epoch[name], save, self._saves)

    def _agrees(self, curve: Curve, name: str) -> bool:
        if curve not in self._agreeing:
            self._agreeing[curve] = agrees_with_the_saves(curve, self._last[name], self._saves)
        return self._agreeing[curve]

    def _logs_of(self, save: Save) -> list[_Log]:
        """Return the logs of the launch that was the last to begin before a save."""
        if self._logs and not self._logs[0].launch.has_times:
            return self._table_of(save)
        before = [e for e in self._main if e.launch.began <= save.written and not _began_beyond(e, save)]
        if not before:
            return [log for log in self._logs if self._may_have_come_later(log, save)]
        began = max(log.launch.began for log in before)
        later = (log.launch.began for log in self._main if log.launch.began > began)
        until = min(later, default=math.inf)
        side = (log for log in self._side if log.launch.began < until)
        return [log for log in (*before, *side) if log.launch.ended >= began and not _had_closed(log, save)]

    def _table_of(self, save: Save) -> list[_Log]:
        """Return the first table with a row for the save that outlived it. Each launch writes its own."""
        having = [log for log in self._logs if any(self._match(log, name, save) for name in self.names)]
        outliving = [log for log in having if log.launch.ended >= save.written]
        outliving = outliving or [log for log in having if log.launch.ended > save.written - _NEAR_S]
        return outliving[:1] or having[-1:]

    def _may_have_come_later(self, log: _Log, save: Save) -> bool:
        """Whether a log that began after a save can be about it, as an evaluator's is and a restart's not."""
        began, ended = log.launch.began, log.launch.ended
        if abs(began - save.written) < ROUNDING_S and log.launch.purge_step is None:
            return log.file.is_own or log is min(self._logs, key=lambda log: log.launch.began)
        has_saved = any(began <= time <= ended + _NEAR_S for time in self._saves.times)
        return log.file.is_own and log.launch.purge_step is None and not has_saved

    def _is_near(self, match: _Match, row: int, save: Save) -> bool:
        if not match.log.launch.has_times:
            return True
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
        is_by_step = match.curve is match.log.curves.get(name)
        every = (log.curves if is_by_step else log.launch.epoch_curves for log in self._logs)
        curves = (by_name[name] for by_name in every if name in by_name)
        rows = ((curve, curve.row_at(match.place.number, 0)) for curve in curves)
        return match.log.file.is_own and all(row is None or _score(c, row) in values for c, row in rows)

    def _has_gone_past(self, match: _Match, name: str, save: Save) -> bool:
        """Whether the log was open when the save was written, and has since measured a later step."""
        curve, number = match.curve, match.place.number
        if curve.numbering is not Numbering.GIVEN and has_a_row_close_by(curve, number, save, self._saves):
            return False  # that row may be the save's own
        is_later = curve.steps[-1] > number and curve.time(len(curve.steps) - 1) > save.written
        if not (is_later and match.log.launch.began <= save.written):
            return False
        is_in_order = not match.log.is_main or was_passed_in_order(curve, number, save)
        return is_in_order and self._fits_every_save(match.log, name)

    def _fits_every_save(self, log: _Log, name: str) -> bool:
        """Whether each save of the launch has a place in the log. If not, a missing row proves nothing."""
        if (key := (log.launch, name)) not in self._fitting:
            saves = (s for s in self._saves.by_time if log.launch.began <= s.written <= log.launch.ended)
            numbered = (save for save in saves if (save.step, save.epoch) != (None, None))
            self._fitting[key] = all(self._match(log, name, save) for save in numbered)
        return self._fitting[key]


def _log(file: LogPlace, launch: LoggedLaunch, saves: Saves) -> _Log:
    if file.is_claimant and not file.is_own:
        file = replace(file, is_own=saves.has_one_within(launch.began, launch.ended))
    writer = writer_of(file.folders, launch.curves)
    curves = {score_name(writer, tag): curve for tag, curve in launch.curves.items()}
    return _Log(file, launch, str(file), score_words(writer) in (("",), ("train",)), curves)


def _highest_numbers(launches: Iterable[dict[str, Curve]]) -> dict[str, int]:
    highest: dict[str, int] = {}
    for curves in launches:
        for name, curve in curves.items():
            highest[name] = max(highest.get(name, 0), curve.steps[-1])
    return highest


def _in_a_table(log: _Log, curve: Curve | None, number: int | None) -> _Match | None:
    """A table's header says what it counts, and it has one row for each number."""
    if not curve or number is None or (row := curve.row_at(number, 0.0)) is None:
        return None
    return _Match(log, curve, Place(number, row))


def _had_closed(log: _Log, save: Save) -> bool:
    """Whether the launch was over before the save was written, so that a later one has written it."""
    return log.file.is_claimant and log.launch.closed < save.written - ROUNDING_S


def _rival_claims(logs: list[_Log]) -> str | None:
    """Name two of a tracker's runs that were logging when the save was written, if there are such."""
    logging = sorted({log.file.path for log in logs if log.curves})
    if len(logging) < 2 or not any(log.file.is_claimant for log in logs):
        return None
    return f"{logging[0]} and {logging[-1]} ran at the same time, and either may be its own"


def _score(curve: Curve, row: int) -> float | None:
    return curve.values[row] if math.isfinite(curve.values[row]) else None


def _repeats(curve: Curve, row: int) -> tuple[float, ...]:
    """Return the mean and, if they are few, the other values that were logged for the same step."""
    values = [value for value in curve.values_at_the_step_of(row) if math.isfinite(value)]
    if len(set(values)) < 2:
        return ()
    others = [value for value in values if value != curve.values[row] and len(values) <= _MOST_RANKED_ALONE]
    return sum(value / len(values) for value in values), *others


def _began_beyond(log: _Log, save: Save) -> bool:
    """Whether a launch resumed after this save's step. The save then only seems newer, as a copy does."""
    number = save.epoch if save.step is None else save.step
    if number is None or log.launch.ended > save.written:
        return False
    if log.launch.purge_step is not None:
        return number < log.launch.purge_step
    curves = [*log.curves.values(), *(log.launch.epoch_curves.values() if save.step is None else ())]
    return bool(curves) and all(number < curve.steps[0] for curve in curves)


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


NO_ROWS = Matcher((), NO_SAVES)
