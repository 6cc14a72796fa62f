"""Puts a good save, or its guard copy, under the names at which a trainer looks for it."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from ckptd.catalog.run import Run
from ckptd.discover.members import list_candidate
from ckptd.errors import TryAgain
from ckptd.history.selection import has_trained_longer
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import DAMAGED, State
from ckptd.model.structs import replace
from ckptd.names.kinds import is_shared_state, is_tensor_file, role_words
from ckptd.names.words import MODEL_WORDS
from ckptd.resume.open_files import writer_of
from ckptd.rights import rights_of
from ckptd.store import journal
from ckptd.store.files import displace
from ckptd.store.guard import copy_into_run


class RepairFailed(TryAgain):
    """A save could not be moved or copied, as on a full disk."""


class Change(Struct, frozen=True):
    """One thing that a repair did, or would do."""

    action: str
    path: Path
    detail: str

    def __str__(self) -> str:
        return f"{self.action} {self.path}: {self.detail}"


def copies_of_damaged_names(series: Series, point: Checkpoint) -> dict[Checkpoint, Checkpoint]:
    """Return each damaged fixed name that has a guard copy of an earlier version, with that copy.

    A copy from before a rollback is left out, since it would come back as a later save than `point`.
    """
    sound = (save for save in series.at(Location.GUARD) if save.may_be_usable and save.probed)
    copies = [save for save in sound if not (save.resumable and has_trained_longer(save, point))]
    found = {}
    for bad in series.at(Location.RUN):
        is_damaged = (bad.state in DAMAGED or bad.state is State.WRITING) and not bad.only_holds_less
        newest = next((copy for copy in copies if is_copy_of(copy, bad)), None)
        if newest and bad.has_fixed_name and is_damaged and not bad.is_pinned:
            found[bad] = newest
    return found


def is_copy_of(point: Checkpoint, bad: Checkpoint) -> bool:
    return point.origin is not None and point.origin.key == bad.key


def can_stand_in(point: Checkpoint, bad: Checkpoint) -> bool:
    """Whether `point` holds what a trainer expects under the name of `bad`."""
    name = point.original_path
    has_parts = sum(map(is_tensor_file, bad.names)) > 1
    if has_parts or point.candidate.is_folder != bad.candidate.is_folder:
        return False
    if not point.candidate.is_folder and Path(name).suffix.lower() != Path(bad.path).suffix.lower():
        return False
    held = bad.manifest.reference or bad.description.counts
    if held and (held.moments is not None) != point.resumable:
        return False
    unmatched = role_words(bad.path) - role_words(name)
    return not unmatched or (held is not None and unmatched <= MODEL_WORDS)


def _displace_shared_state(run: Run, point: Checkpoint) -> Iterator[Change]:
    """Move aside the optimizer that every save overwrites, since no good save has it as it is now."""
    for name in filter(is_shared_state, point.names):
        torn = list_candidate(run.path, name, point.candidate.name, (name,))
        if torn.members and (pid := writer_of(torn)):
            raise TryAgain(f"process {pid} is still writing {run.path / name}; is a trainer running?")
        if torn.members:
            with rights_of(run.path):
                moved = displace(run.path / name, Path(name).name, run.path)
            yield Change("moved", run.path / name, f"to {moved.name}, since it belongs to no good save")


def _lacking_beside_its_weights(run: Run, point: Checkpoint) -> dict[str, str]:
    """Return the names of a copy, without those of its weights if they are still in the run."""
    assert point.origin
    own = run.snapshot().checkpoints.get(point.origin.key)
    there = own.names if own and own.manifest.identity == point.manifest.identity else ()
    return {
        entry: name
        for entry, name in point.candidate.names_by_entry.items()
        if name not in there or is_shared_state(name)
    }


def put_stand_ins(run: Run, point: Checkpoint, moved: list[Checkpoint]) -> Iterator[Change]:
    """Copy the resume point to where a trainer looks for it: out of guard, and to a name like `last.ckpt`.

    Without that file some trainers start from scratch. A link would let them overwrite the good checkpoint.
    """
    wanted = [point.candidate.names_by_entry] if point.origin else []
    if point.origin and not point.has_fixed_name and any(map(is_shared_state, point.names)):
        yield from _displace_shared_state(run, point)
        wanted = [_lacking_beside_its_weights(run, point)]
    wanted += [{point.path: save.path} for save in moved if save.has_fixed_name and can_stand_in(point, save)]
    for names in wanted:
        if not any(os.path.lexists(run.path / name) for name in names.values()):
            if point.origin and point.annotation and names == point.candidate.names_by_entry:
                run.state.write(replace(point.annotation, key=point.origin.key))
            try:
                copy_into_run(run.state, point.candidate, names)
            except OSError as error:
                raise RepairFailed(f"cannot copy {point.full_path} into the run: {error.strerror}") from None
            for source, name in names.items():
                journal.record(run.state, "copied", (name,), f"from {source}")
                yield Change("copied", run.path / name, f"from {source}")
