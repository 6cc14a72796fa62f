"""Walks down a series until one save is held, verified and still there."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ckptd.client.finding import Target
from ckptd.client.reader import Reader, log, record
from ckptd.errors import TryAgain
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.findings import State
from ckptd.store.deletion import recover
from ckptd.store.holds import BeingMoved, Hold, holder
from ckptd.store.locks import verify_lock
from ckptd.survey.run import Run

# The saves of a series that would serve, the most wanted first.
Order = Callable[[Run, Series], list[Checkpoint]]

_ROUNDS_FOR_EACH_SAVE, _SPARE_ROUNDS = 4, 200


@dataclass
class Choice:
    run: Run
    series: str
    checkpoint: Checkpoint
    hold: Hold | None


class Chooser:
    """With `quick`, a verdict that holds for a save's fingerprint is trusted. `lease` 0 takes no hold."""

    def __init__(self, found: Target, reader: Reader, quick: bool, lease: float, purpose: str) -> None:
        self._found, self._reader, self._quick, self._lease, self._purpose = (
            found,
            reader,
            quick,
            lease,
            purpose,
        )
        self._hold: Hold | None = None
        # A verdict that has changed since is this process's own, or that of another that asked at once.
        self._verified_before = {
            (run.path, key): _verified_at(run, key) for run in found.runs for key in run.candidates
        }
        self._read: set[object] = set()

    def choose(self, run: Run, name: str, order: Order) -> Choice | None:
        self._reader.probe(run)
        record(run, create=True)
        with suppress(OSError):
            recover(run.state)
        try:
            with verify_lock(run.state):
                choice = self._walk(run, name, order)
        except BaseException:
            self._release()
            raise
        if choice is None:
            self._release()
        self._hold = None
        return choice

    def _walk(self, run: Run, name: str, order: Order) -> Choice | None:
        held: str | None = None
        known: dict[str, object] = {}
        for _ in range(_ROUNDS_FOR_EACH_SAVE * len(run.candidates) + _SPARE_ROUNDS):
            if not (fresh := self._found.fresh(run)):
                return None
            run = fresh
            self._reader.probe(run)
            series = next((each for each in run.series if each.name == name), None)
            record(run)
            hopeful = [each for each in order(run, series) if _may_serve(each)] if series else []
            if not series or not hopeful:
                return None
            # Saves that arrive during the reading do not count, or a fast trainer could outrun it for ever.
            earlier = [each for each in hopeful if known.get(each.key) == run.candidates[each.key].members]
            pick = earlier[0] if earlier and earlier[0].key == held else hopeful[0]
            if pick.key != held or not earlier or pick is not earlier[0]:
                known = {key: candidate.members for key, candidate in run.candidates.items()}
                held = pick.key if self._take_hold(run, pick.key) else None
            elif unread := self._unread(run, series, pick):
                self._read.add((run.path, unread, run.candidates[unread].members))
                self._reader.read(run, unread)
            elif pick.state is State.GOOD:
                if self._hold:
                    self._hold.stop_renewing()
                return Choice(run, name, pick, self._hold)
            else:
                why = describe_findings(pick) or "it cannot be verified"
                raise TryAgain(
                    f"{run.path / pick.path}: {why}. An earlier save would roll training back; try again"
                )
        raise TryAgain(f"the saves in {run.path} keep changing; try again")

    def _unread(self, run: Run, series: Series, pick: Checkpoint) -> str | None:
        """The pick itself or, if its verdict waits for them, the saves before it."""
        verified_at = _verified_at(run, pick.key)
        is_trusted = verified_at and (
            self._quick or verified_at != self._verified_before.get((run.path, pick.key))
        )
        waiting = [] if is_trusted else [pick]
        if pick.state is State.UNVERIFIED:
            before = series.checkpoints[series.checkpoints.index(pick) + 1 :]
            waiting += [
                each for each in before if each.state is State.UNVERIFIED and not _verified_at(run, each.key)
            ]
        keys = (each.key for each in waiting)
        return next(
            (key for key in keys if (run.path, key, run.candidates[key].members) not in self._read), None
        )

    def _take_hold(self, run: Run, key: str) -> bool:
        self._release()
        if not self._lease:
            return True
        try:
            self._hold = Hold(run.state, key, holder(self._purpose), self._lease)
            self._hold.keep_alive()
        except BeingMoved:
            with suppress(OSError):
                recover(run.state)  # waits for the mover, and clears the mark of one that has died
            time.sleep(0.01)
            return False
        except OSError as error:
            log.warning(
                f"no hold could be written in {run.state.path} ({error.strerror}), so pruning may not wait"
            )
        return True

    def _release(self) -> None:
        if self._hold:
            self._hold.release()
        self._hold = None


def _may_serve(checkpoint: Checkpoint) -> bool:
    return checkpoint.may_be_usable or (checkpoint.is_temporarily_unreadable and not checkpoint.is_set_aside)


def _verified_at(run: Run, key: str) -> float | None:
    reading = run.memory.manifests[key].reading
    return reading.verified_at if reading else None
