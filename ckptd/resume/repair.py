"""Makes a trainer's own auto-resume land on the resume point, by moving what it would pick first."""

import os
import time
from collections.abc import Callable, Iterator
from itertools import takewhile

from msgspec import Struct

from ckptd.catalog.index import correct_index
from ckptd.catalog.pointers import recopied, repointed
from ckptd.catalog.run import Run
from ckptd.engine.reader import Reader
from ckptd.errors import Damaged, TryAgain
from ckptd.events import log
from ckptd.history.selection import never_finished, resume_order
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import DAMAGED, State
from ckptd.names.kinds import is_named_best
from ckptd.names.parser import words_of
from ckptd.names.words import MODEL_WORDS
from ckptd.planner.reads import verify_task
from ckptd.resume.hold_and_verify import Choice, Chooser
from ckptd.resume.launches import SeriesRef
from ckptd.resume.open_files import writer_of
from ckptd.resume.query import Order, Query, newest_first, to_resume
from ckptd.resume.select_series import views_of
from ckptd.resume.stand_ins import (
    Change,
    RepairFailed,
    can_stand_in,
    copies_of_damaged_names,
    is_copy_of,
    put_stand_ins,
)
from ckptd.resume.target import Target
from ckptd.store import journal
from ckptd.store.holds import Overtaken, Refused
from ckptd.store.quarantine import quarantine, release
from ckptd.store.volumes import revalidate


class Repair(Struct, frozen=True):
    """Repairs the runs of one target."""

    target: Target
    reader: Reader
    allow_fresh_start: bool = False
    dry_run: bool = False
    # False where the trainer is given its path, so that it needs no copy under another save's name.
    stand_ins: bool = True
    # True once all nodes have agreed on a save. Until then, a node's share may be a part of a later one.
    moves_shares: bool = False

    def of_every_series(self) -> Iterator[Change | Damaged | TryAgain]:
        """Repair each series around its verified resume point. One that fails does not hold up the others."""
        for run in self.target.runs:
            for series in self.reader.probe(run).series:
                ref = SeriesRef(run.path, series.name)
                try:
                    choice = self._acquire(ref, to_resume) or self._acquire(ref, newest_first)
                    yield from self.around(ref, choice.checkpoint if choice else None)
                except (Damaged, TryAgain) as error:
                    yield error

    def around(self, ref: SeriesRef, point: Checkpoint | None) -> list[Change]:
        """Move away what a trainer would pick instead of `point`, which the caller has verified."""
        if not (views := views_of(self.target, [ref])):
            return []
        snapshot, series = views[0]
        copies = copies_of_damaged_names(series, point) if point else {}
        bad = list(dict.fromkeys([*_in_the_way(series, point, self.moves_shares), *copies]))
        if not bad and not (point and point.origin):
            return []
        if not point and not never_finished(series) and not self.allow_fresh_start:
            raise Damaged(
                f"{ref.run} has no good save, so moving the bad ones would start a trainer from scratch; "
                "pass --allow-fresh-start if that is what you want"
            )
        if reason := snapshot.listing.read_only_reason or snapshot.state_error:
            raise Damaged(f"{ref.run} cannot be repaired: {reason}")
        self._check_replaceable([save for save in bad if save not in copies], point)
        if self.dry_run:
            return [Change("would quarantine", save.full_path, describe_findings(save)) for save in bad]
        run = self.target.catalog.runs[ref.run]
        bad = wait_until_abandoned(self.target, run, bad)
        correct_index(run, leaving={save.key for save in bad})
        try:
            changes = [change for save in bad for change in _quarantine(run, save, point)]
            if point:
                changes += put_stand_ins(
                    run, point, [save for save in bad if self.stand_ins and _is_looked_for(save, True)]
                )
            for copy in copies.values():
                changes += put_stand_ins(run, copy, [])
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise RepairFailed(f"cannot repair {run.path}: {where}{error.strerror}") from None
        finally:
            if self.target.rescan(run):
                self._verify_put_back(run, point)
                correct_index(run)
        return changes

    def _verify_put_back(self, run: Run, point: Checkpoint | None) -> None:
        """Verify what came out of guard, since its copy stands in for it until then."""
        put_back = self.reader.probe(run).candidates.get(point.origin.key) if point and point.origin else None
        if put_back and put_back.needs_verifying:
            self.reader.read(run, verify_task(put_back))
            run.try_flush()

    def _check_replaceable(self, bad: list[Checkpoint], point: Checkpoint | None) -> None:
        """Raise Damaged if a trainer would miss one of `bad`, and `point` cannot take its name."""
        for save in bad:
            if save.location is Location.LINK:
                raise Damaged(
                    f"{save.full_path} links to a bad save ({describe_findings(save)}); remove the link"
                )
            is_missed = point and self.stand_ins and save.has_fixed_name and not self.allow_fresh_start
            if point and is_missed and not can_stand_in(point, save) and not is_copy_of(point, save):
                raise Damaged(
                    f"{save.full_path} is bad ({describe_findings(save)}). {point.path} may hold something "
                    "else, so it cannot take its name; put a good save there, or use exec --resume-flag"
                )

    def _acquire(self, ref: SeriesRef, order: Order) -> Choice | None:
        return Chooser(self.target, Query(order=order, lease=0, reader=self.reader)).hold_and_verify([ref])


def wait_until_abandoned(
    target: Target, run: Run, bad: list[Checkpoint], beat: Callable[[], None] = lambda: None
) -> list[Checkpoint]:
    """Return those of `bad` that are still there once nothing can be writing them. Raises TryAgain.

    A torn checkpoint and one that is being written look the same. Only time tells them apart, unless
    `ckptd exec` saw its writer end.
    """
    may_grow = [
        c
        for c in bad
        if c.state is State.WRITING or not (c.settled or c.description.knows_its_files)
        if not (c.share and c.share.commit != "none")
    ]
    quiet_at = max((save.manifest.quiet_since + run.snapshot().settle for save in may_grow), default=0.0)
    if quiet_at > time.time() + 1:
        log.info(f"waiting {quiet_at - time.time():.0f} s in case something is writing {may_grow[0].path}")
    while True:
        beat()
        is_last = time.time() >= quiet_at
        revalidate([save.candidate for save in bad])
        target.rescan(run)
        # The record of its writer's end may have come meanwhile.
        current = run.snapshot().candidates
        is_last |= all(save.key not in current or current[save.key].settled for save in may_grow)
        listed = {candidate.key: candidate for candidate in run.listing.candidates}
        bad = [save for save in bad if save.key in listed]
        for save in bad:
            pid = writer_of(save.candidate) if is_last else None
            if pid or listed[save.key].members != save.candidate.members:
                who = f"process {pid}" if pid else "something"
                raise TryAgain(f"{who} is still writing {run.path / save.names[0]}; is a trainer running?")
        if is_last or not bad:
            return bad
        time.sleep(max(0.0, min(1.0, quiet_at - time.time())))


def undo(target: Target) -> Iterator[Change]:
    """Move everything back out of quarantine, the last moved first."""
    for run in target.runs:
        for item in sorted(run.cache.records.quarantined, key=lambda item: -item.record.time):
            try:
                release(run.state, item)
            except Refused as refusal:
                yield Change("left", item.folder, str(refusal))
            except OSError as error:
                raise TryAgain(f"cannot move {item.folder} back: {error.strerror}") from None
            else:
                journal.record(
                    run.state, "released", item.checkpoint.names, "from quarantine", item.record.step
                )
                yield Change("released", run.path / item.record.path, "it is back from quarantine")
        if target.rescan(run):
            correct_index(run)


def _in_the_way(series: Series, point: Checkpoint | None, and_shares: bool) -> list[Checkpoint]:
    """Return the bad checkpoints that a trainer would pick: by number, by time, or by a name like `last`."""
    order = resume_order(series)
    newer = set(takewhile(lambda save: not point or save.key != point.key, order))

    def would_be_picked(save: Checkpoint) -> bool:
        if save.has_fixed_name and not (save.share and not point):
            return _is_looked_for(save, has_successor=point is not None)
        return save in newer or bool(point and save.position.is_past(point.position))

    bad = [c for c in order if c.state in (*DAMAGED, State.WRITING) or c.rejected or (and_shares and c.share)]
    return [save for save in bad if save.location is not Location.GUARD and would_be_picked(save)]


def _is_looked_for(fixed: Checkpoint, has_successor: bool) -> bool:
    """Whether a trainer would resume from a bad checkpoint under this fixed name."""
    reading, words = fixed.manifest.reading, words_of(fixed.path)
    is_whole = reading is not None and not reading.findings
    if is_whole and not (fixed.description.has_weights or fixed.candidate.is_folder or fixed.ever_whole):
        return False  # such as an optimizer's own file
    if is_named_best(fixed.path) or "final" in words or fixed.is_final:
        return False
    # Alone, `counter.ckpt` may be any object of a save that ckptd does not understand.
    return has_successor or fixed.ever_whole or bool(words & (MODEL_WORDS | {"last", "latest"}))


def _quarantine(run: Run, bad: Checkpoint, point: Checkpoint | None) -> list[Change]:
    pointers, copies = {}, {}
    if point:
        path = point.original_path
        pointers = repointed(run.listing, bad.candidate, point.candidate, path)
        copies = recopied(run.listing, bad.candidate, point.candidate, is_named=bool(pointers))
    try:
        quarantine(run.state, bad, pointers | copies)
    except Refused as refusal:
        if not os.path.lexists(run.path / bad.names[0]):
            return []  # another node was quicker
        kind = TryAgain if isinstance(refusal, Overtaken) else Damaged
        raise kind(f"{bad.full_path} cannot be moved, because {refusal}") from None
    run.cache.forget(bad.key)
    journal.record(run.state, "quarantined", bad.names, describe_findings(bad), bad.step)
    changes = [
        Change("repointed", run.path / name, f"to {new.strip()}") for name, (_, new) in pointers.items()
    ]
    changes += [Change("repointed", run.path / name, f"to {point.names[0]}") for name in copies if point]
    return [Change("quarantined", bad.full_path, describe_findings(bad)), *changes]
