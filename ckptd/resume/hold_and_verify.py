"""Walks down an order of checkpoints until one is held, verified and still there."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import dropwhile
from typing import NamedTuple

from ckptd.catalog.index import correct_index_if_bad
from ckptd.catalog.run import Run
from ckptd.errors import TryAgain
from ckptd.events import log
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import ReadOptions
from ckptd.model.findings import State
from ckptd.model.tasks import TaskId, Verify
from ckptd.planner.reads import verify_task
from ckptd.resume.launches import Group
from ckptd.resume.query import Query
from ckptd.resume.select_series import views_of
from ckptd.resume.target import Target, locate
from ckptd.rights import rights_of
from ckptd.store.deletion import recover
from ckptd.store.holds import BeingMoved, Hold, holder
from ckptd.store.locks import LockBusy, work_lock
from ckptd.store.volumes import revalidate

_ROUNDS_FOR_EACH_CHECKPOINT, _SPARE_ROUNDS = 2, 100


class Choice(NamedTuple):
    """The checkpoint that answers a query, with the hold on it."""

    run: Run
    checkpoint: Checkpoint
    hold: Hold | None

    def release(self) -> None:
        if self.hold:
            self.hold.release()

    def held_until(self, end: ExitStack) -> Checkpoint:
        """Renew the hold until `end` closes, release it then, and return the checkpoint."""
        if self.hold:
            end.callback(self.hold.release)
            self.hold.keep_alive()
        return self.checkpoint


class Chooser:
    """Answers one query about one target."""

    def __init__(self, target: Target, query: Query) -> None:
        self._target, self._query = target, query
        # A verdict that has changed since is this process's own, or that of another that asked at once.
        self._verified_before = {
            _id(save): save.manifest.verified_at
            for run in target.runs
            for save in run.snapshot().candidates.values()
        }
        self._read: set[TaskId] = set()
        self._shares_reading = True

    def hold_and_verify(self, group: Group) -> Choice | None:
        """Return the first checkpoint of the group that proves good, or None. Raises TryAgain."""
        for run in self._runs(group):
            run.state.match_the_run()
            with suppress(OSError):
                recover(run.state)
        for _ in range(_ROUNDS_FOR_EACH_CHECKPOINT * len(self._verified_before) + _SPARE_ROUNDS):
            if not (hopeful := self._hopeful(group)):
                return None
            run, hold = self._target.catalog.runs[hopeful[0].candidate.run], None
            try:
                with rights_of(run.path):  # a link must not lead to a hold in another user's run
                    hold = self._hold(run, hopeful[0])
                if checkpoint := self._verify(run, group, hopeful):
                    choice, hold = Choice(run, checkpoint, hold), None
                    if choice.hold:
                        choice.hold.stop_renewing()
                    return choice
            except BeingMoved:
                _wait_for_the_mover(run)
            finally:
                if hold:
                    hold.release()
        raise TryAgain(f"the saves in {group[0].run} keep changing; try again")

    def _runs(self, group: Group) -> list[Run]:
        runs = self._target.catalog.runs
        return [runs[ref.run] for ref in group if ref.run in runs]

    def _hopeful(self, group: Group) -> list[Checkpoint]:
        """List the group again, and return the checkpoints that may serve, the most wanted first."""
        for run in filter(None, map(self._rescan, self._runs(group))):
            for save in run.snapshot().checkpoints.values():
                if save.awaits_digest and _id(save) not in self._read:
                    self._read.add(_id(save))
                    self._query.reader.read(run, verify_task(save))
            run.try_flush(create=True)
        order = self._query.order(views_of(self._target, group))
        return [save for save in order if self._target.key in (None, save.key) and _may_serve(save)]

    def _rescan(self, run: Run) -> Run | None:
        """List a run again and probe it. Return None if it is no longer one."""
        # A checkpoint that is named may lie anywhere in the order.
        reader = self._query.reader if self._target.key else self._query.prober
        if not (listed := self._target.rescan(run)):
            return None
        # What looks torn may since have been finished or deleted by another host.
        every = reader.probe(listed).candidates.values()
        doubtful = [save.candidate for save in every if save.has_fixed_name or not save.may_be_usable]
        if revalidate(doubtful) and (listed := self._target.rescan(listed)):
            reader.probe(listed)
        return listed

    def _hold(self, run: Run, checkpoint: Checkpoint) -> Hold | None:
        key = checkpoint.key
        if not self._query.lease:
            return None
        if checkpoint.location is Location.LINK:  # only the run that it lies in can prune it
            source = locate(checkpoint.full_path, ReadOptions(), deep=False)
            if not source.key or not source.runs[0].state.exists():
                return None
            run, key = source.the_checkpoint()
        try:
            hold = Hold(run.state, key, holder(self._query.purpose), self._query.lease)
        except OSError as error:
            log.warning(
                f"no hold could be written in {run.state.path} ({error.strerror}), so pruning may not wait"
            )
            return None
        hold.keep_alive()
        return hold

    def _verify(self, run: Run, group: Group, hopeful: list[Checkpoint]) -> Checkpoint | None:
        """Read the first of `hopeful`. Return it if it is good, and is still there and still the first."""
        known, beat = set(map(_id, hopeful)), None
        with ExitStack() as held:
            while True:
                # Those that arrive during the reading do not count, or a fast trainer could outrun it.
                first = next((save for save in self._hopeful(group) if _id(save) in known), None)
                if first is None or _id(first) != _id(hopeful[0]):
                    return None
                run = self._target.catalog.runs[run.path]  # a scan may have replaced it
                if not (unread := self._next_to_read(run, first)):
                    break
                if beat:
                    self._read.add(_id(unread))
                    self._query.reader.read(run, verify_task(unread), beat)
                    correct_index_if_bad(run, [unread])
                else:  # and look again, since whoever had the lock may have read it
                    beat = self._lock_reading(run, held)
        if first.state is not State.GOOD:
            why = describe_findings(first) or "it cannot be verified"
            raise TryAgain(f"{first.full_path}: {why}. An earlier save would roll training back; try again")
        return first

    def _lock_reading(self, run: Run, held: ExitStack) -> Callable[[], None]:
        """Let many nodes that ask at once share one reading. Return the call that shows them progress."""
        if self._shares_reading:
            try:
                return held.enter_context(work_lock(run.state.path / "verifier.lock")).beat
            except LockBusy as busy:
                log.warning(f"{busy.filename}: {busy.strerror} and makes no progress, so this one reads too")
                self._shares_reading = False
            except OSError:
                pass  # without the lock, each reads for itself
        return lambda: None

    def _next_to_read(self, run: Run, pick: Checkpoint) -> Checkpoint | None:
        """Return the pick itself or, if its verdict waits for them, one of the checkpoints before it."""
        verified_at = pick.manifest.verified_at
        # A guard copy may have taken over an old verdict meanwhile.
        is_fresh = not pick.origin and verified_at != self._verified_before.get(_id(pick))
        is_trusted = verified_at and (self._query.quick or is_fresh)
        waiting = [] if is_trusted else [pick]
        if pick.state is State.UNVERIFIED and (
            series := run.snapshot().series_named(pick.candidate.name.series)
        ):
            before = list(dropwhile(lambda save: save.key != pick.key, series.checkpoints))[1:]
            waiting += [save for save in before if save.needs_verifying]
        return next((save for save in waiting if _id(save) not in self._read), None)


def _wait_for_the_mover(run: Run) -> None:
    """Wait until a deletion has ended, or clear the marker of one whose process has died."""
    try:
        recover(run.state)
    except OSError as error:
        raise TryAgain(f"a save in {run.path} is being moved ({error.filename}: {error.strerror})") from None
    time.sleep(0.01)


def _id(checkpoint: Checkpoint) -> TaskId:
    return TaskId.of(Verify.kind, checkpoint.candidate)


def _may_serve(checkpoint: Checkpoint) -> bool:
    return checkpoint.may_be_usable or (checkpoint.is_temporarily_unreadable and not checkpoint.is_set_aside)
