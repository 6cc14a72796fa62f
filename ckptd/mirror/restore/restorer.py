"""Puts saves from the mirror into a run, under the trainer's own names and in their place in the order."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from ckptd.catalog.index import correct_index
from ckptd.errors import Damaged, NoRoom, TryAgain
from ckptd.events import log
from ckptd.layouts.dating import shared_state
from ckptd.mirror.remote.stores import AccessRefused
from ckptd.mirror.restore.mirrored_target import ComparedRun, MirroredTarget
from ckptd.mirror.restore.records import RestoredRecords
from ckptd.mirror.restore.staging import NotRestored, Staging
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Member, path_in
from ckptd.model.mirror import Commit
from ckptd.model.structs import replace
from ckptd.resume.repair import wait_until_abandoned
from ckptd.rights import rights_of
from ckptd.store import journal
from ckptd.store.holds import Refused
from ckptd.store.locks import OUT_OF_SPACE
from ckptd.store.quarantine import quarantine
from ckptd.store.restoring import begin_restore, clean_up_staging, commit_restore, restore_lock
from ckptd.store.volumes import disk_usage
from ckptd.units import format_size


class NameTaken(Damaged):
    """Something that must stay has the name that a save would get."""


class Restorer:
    """Restores into the runs of one target. It keeps each run's lock until its `with` block ends."""

    def __init__(self, mirrored: MirroredTarget, restores_all: bool = False) -> None:
        self._mirrored, self._target, self._restores_all = mirrored, mirrored.target, restores_all
        self._locks = ExitStack()
        self._restored: set[str] = set()
        self._beats: dict[Path, Callable[[], None]] = {}
        self._records: RestoredRecords | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()
        self._beats.clear()

    def lock(self, run: ComparedRun) -> bool:
        """Take the run's lock. Return True if it is new, since whoever had it may have restored something."""
        path = run.snapshot.path
        if path in self._beats:
            return False
        if os.path.realpath(path) != str(path):
            raise Damaged(f"{path} is a symlink; restore {run.view.place} into the folder that it leads to")
        if error := run.snapshot.state_error:
            raise TryAgain(f"nothing can be restored into {path}, because {error}")
        try:
            with rights_of(path):
                os.makedirs(path, exist_ok=True)
                run.state.create()
                self._beats[path] = self._locks.enter_context(restore_lock(run.state)).beat
        except OSError as failure:
            raise _cannot_write(path, failure) from None
        return True

    def restore(
        self,
        run: ComparedRun,
        save: Checkpoint,
        others: Sequence[Checkpoint] = (),
        is_resume_point: bool = False,
        with_assets: bool = True,
    ) -> None:
        """Restore `save`, and in the same step those of `others` that can be. The caller has the lock.

        Raises NotRestored, NameTaken, NoRoom or TryAgain.
        """
        with rights_of(run.snapshot.path):
            try:
                begin_restore(run.state)
                self._restore(run, save, others, is_resume_point, with_assets)
            except OSError as error:
                raise _cannot_write(run.snapshot.path, error) from None
            finally:
                with suppress(OSError):
                    clean_up_staging(run.state)

    def _restore(
        self,
        run: ComparedRun,
        save: Checkpoint,
        others: Sequence[Checkpoint],
        is_point: bool,
        with_assets: bool,
    ) -> None:
        if not self._records or self._records.run is not run:
            self._records = RestoredRecords(run, self._restored)
        path, records = run.snapshot.path, self._records
        staging = Staging(run, self._target.path, self._mirrored.reader.progress_bar, self._beats[path])
        staged: dict[Checkpoint, tuple[Member, ...]] = {}
        commits: dict[Checkpoint, Commit] = {}
        displaced: list[Checkpoint] = []
        for checkpoint in (save, *others):
            try:
                commits[checkpoint] = run.commit_of(checkpoint)
                if not (is_point and checkpoint is save):
                    commits[checkpoint] = _without_taken_state(
                        records, checkpoint, commits[checkpoint], self._restores_all
                    )
                in_the_way = _in_the_way(
                    records, checkpoint, commits[checkpoint].entries, is_point and checkpoint is save
                )
                _check_room(path, checkpoint)
                log.info(
                    f"restoring {checkpoint.path} ({format_size(checkpoint.size)}) from {run.view.place}"
                )
                staged[checkpoint] = staging.add_save(
                    commits[checkpoint], with_assets and checkpoint is save, in_the_way
                )
            except (NotRestored, NameTaken, NoRoom, AccessRefused) as error:
                if checkpoint is save:
                    raise
                log.warning(
                    f"the trainer may miss {run.describe(checkpoint)}, which is not restored: {error}"
                )
            else:
                displaced += [other for other in in_the_way if other not in displaced]
        self._displace(run, displaced, {commit.identity for commit in commits.values()})
        oldest_first = sorted(
            staged, key=lambda checkpoint: (checkpoint.sequence, checkpoint.position, checkpoint.written)
        )
        latest = []
        for checkpoint in oldest_first:
            later = [other for other in records.later_on_disk(checkpoint) if other not in displaced]
            is_latest = (is_point and checkpoint is save) or not any(
                _outranks(other, checkpoint) for other in later
            )
            # A save that was just restored may be recognised only once it has this sibling.
            is_latest &= not records.has_restored_a_later(checkpoint)
            records.write(checkpoint, staged[checkpoint], records.place_on_disk(checkpoint, later, is_latest))
            if is_latest:
                latest.append(checkpoint)
        for checkpoint in sorted(latest, key=lambda other: other is save):
            staging.add_pointers(run.pointers_to(checkpoint))
        records.write_seen()
        for folder in self._mirrored.later_launches(run):  # so that the trainer gives the next a new number
            os.makedirs(folder, exist_ok=True)
        commit_restore(run.state, staging.moves)
        self._restored.update(checkpoint.key for checkpoint in staged)
        records.note_restored(staged)
        for checkpoint in oldest_first:
            journal.record(run.state, "restored", checkpoint.names, f"from {run.view.place}", checkpoint.step)

    def _displace(self, run: ComparedRun, displaced: list[Checkpoint], restored: set[str]) -> None:
        """Move into quarantine the checkpoints whose names are needed. `restored` has identities."""
        if not displaced:
            return
        own = self._target.catalog.runs[run.snapshot.path]
        displaced = wait_until_abandoned(self._target, own, displaced, self._beats[own.path])
        correct_index(own, leaving={save.key for save in displaced})
        for save in displaced:
            is_its_share = bool(save.share) and save.manifest.identity in restored
            try:
                quarantine(own.state, save, {}, keeps_its_name=is_its_share)
            except Refused as refusal:
                raise NameTaken(
                    f"{save.full_path} cannot make way for the mirror's save, because {refusal}"
                ) from None
            own.cache.forget(save.key)
            journal.record(own.state, "quarantined", save.names, "the mirror's save took its name", save.step)
            if not is_its_share:
                log.warning(f"quarantined {save.full_path}, since the mirror's save takes its name")


def _outranks(later: Checkpoint, save: Checkpoint) -> bool:
    """Whether a later checkpoint on the disk keeps `save` from being the latest of its kind."""
    is_of_its_kind = later.location is not Location.LINK and (save.has_fixed_name or not later.has_fixed_name)
    return later.may_be_usable and is_of_its_kind


def _cannot_write(run: Path, error: OSError) -> NoRoom | TryAgain:
    kind = NoRoom if error.errno in OUT_OF_SPACE else TryAgain
    return kind(f"cannot restore into {run}: {error.filename or 'a file'}: {error.strerror}")


def _check_room(run: Path, save: Checkpoint) -> None:
    if (usage := disk_usage(run, soft_limits=False)) and usage.free < save.size:
        raise NoRoom(
            f"{save.path} needs {format_size(save.size)}, and {run} has {format_size(usage.free)} free"
        )


def _without_taken_state(
    records: RestoredRecords, save: Checkpoint, commit: Commit, restores_all: bool
) -> Commit:
    """Leave out an optimizer file that every save overwrites, if a later save has it or is about to."""
    shared = {member.name for member in shared_state(save.candidate.members)}
    if not shared:
        return commit
    is_on_disk = any(other.may_be_usable for other in records.later_on_disk(save))
    if not (is_on_disk or (restores_all and records.has_a_usable_later(save))):
        return commit
    entries, files = (
        (e for e in commit.entries if e not in shared),
        (f for f in commit.files if f.name not in shared),
    )
    return replace(commit, entries=tuple(entries), files=tuple(files))


def _in_the_way(
    records: RestoredRecords, save: Checkpoint, entries: Sequence[str], is_resume_point: bool
) -> list[Checkpoint]:
    """Return the checkpoints that a restore would overwrite. Raises NameTaken if anything there must stay."""
    run, found = records.run, list[Checkpoint]()
    own = [checkpoint for checkpoint in run.snapshot.candidates.values() if not checkpoint.origin]
    for entry in entries:
        path = path_in(run.snapshot.path, entry)
        if owner := next((checkpoint for checkpoint in own if entry in checkpoint.candidate.entries), None):
            if owner.may_be_usable and not is_resume_point and owner in records.later_on_disk(save):
                raise NameTaken(
                    f"{path} belongs to a later save; `ckptd restore` this one into another folder"
                )
            found.append(owner)
        elif os.path.lexists(path):
            try:
                os.rmdir(path)
            except OSError:
                raise NameTaken(f"{path} is in the way of the mirror's save; move it elsewhere") from None
    return list(dict.fromkeys(found))
