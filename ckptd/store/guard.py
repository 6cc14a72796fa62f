"""Copies of good saves, kept where a trainer's rotation and overwriting do not reach."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from ckptd.discover.members import list_candidate
from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.layouts.dating import shared_state, written_ns
from ckptd.layouts.inventory import inventory_of, make_folders_and_links
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Candidate, CheckpointName, DeclaredLayout, Naming, hashed_id
from ckptd.model.records import Baseline, Manifest, Verified, VerifyResult
from ckptd.model.structs import replace
from ckptd.model.tasks import Guard
from ckptd.names.kinds import is_shared_state
from ckptd.names.parser import split_suffix
from ckptd.store import documents
from ckptd.store.copying import Duplicator, keep_as_private
from ckptd.store.files import flat_name, remove_tree, sync_checkpoint
from ckptd.store.locks import move_lock
from ckptd.store.state import StateFolder, entries_of

_RECORD = "record.json"
_KEY_PREFIX = "guard/"


class GuardRecord(Struct, frozen=True):
    """What a guard copy was made from. It is written last, and so commits the copy."""

    name: CheckpointName
    names: dict[str, str]  # the original's entries, by those of the copy
    baseline: Baseline  # under the copy's own names
    declared: DeclaredLayout | None = None
    is_automatic: bool = False
    ranking: str = ""
    verified: Verified | None = None


class GuardCopy(Struct, frozen=True):
    """A guard copy, with its record and its files."""

    folder: Path
    record: GuardRecord
    candidate: Candidate

    @property
    def shared_digests(self) -> list[str]:
        """Those of the files that every save overwrites, as they were when this was made."""
        names, digests = self.record.names, self.record.baseline.digests
        is_numbered = self.record.name.naming is not Naming.FIXED
        return sorted(
            digests.get(own, "") for own, name in names.items() if is_numbered and is_shared_state(name)
        )

    def with_known_verdict(self, probed: VerifyResult, original: Manifest | None) -> VerifyResult:
        """Return a probe's result as a verdict, if the files are still those that were verified."""
        known, baseline = self.record.verified, self.record.baseline
        if probed.verified_at or probed.findings or not known or self.candidate.members != baseline.members:
            return probed
        linked = {member[1:] for member in original.members} if original else set()
        is_faulty = original and original.reading and original.reading.findings
        if is_faulty and any(
            member[1:] in linked for member in baseline.members
        ):  # a hard link shares any rot
            return probed
        return replace(
            probed,
            verified_at=known.time,
            checks=known.checks,
            nonfinite=known.nonfinite,
            digests=baseline.digests,
        )


def is_guard_key(key: str) -> bool:
    return key.startswith(_KEY_PREFIX)


def key_of_copy(folder: Path) -> str:
    return _KEY_PREFIX + folder.name


def path_in_copy(folder: Path, original: Checkpoint) -> Path | None:
    """Return what stands for a checkpoint's own path in its copy, if that exists."""
    for entry, name in _names_in_copy(original.candidate).items():
        if f"{original.path}/".startswith(f"{entry}/") and is_committed(folder):
            return folder / f"{name}{original.path.removeprefix(entry)}"
    return None


def guard_folder(state: StateFolder, key: str, baseline: Baseline) -> Path:
    return state.guard / hashed_id("/".join([key, *sorted(baseline.digests.values())]))


def shared_digests(baseline: Baseline) -> list[str]:
    """Return the digests of the files that every save overwrites, which are no part of an identity."""
    return sorted(baseline.digests.get(member.name, "") for member in shared_state(baseline.members))


def list_guard_copies(state: StateFolder, damaged: list[Path]) -> tuple[list[GuardCopy], tuple[Path, ...]]:
    """Return the committed copies, and the folders of those that never were. This adds to `damaged`."""
    copies, unfinished = [], []
    for folder in (state.guard / name for name in entries_of(state.guard)):
        if _RECORD not in entries_of(folder):
            unfinished.append(folder)
            continue
        try:
            record = _rebased(documents.read(folder / _RECORD, GuardRecord), state.relative(folder))
        except FileNotFoundError:  # it is being deleted
            continue
        except ValueError:
            damaged.append(folder / _RECORD)
            continue
        if (candidate := _candidate(state, folder, record.name, record.declared, record.names)).members:
            copies.append(GuardCopy(folder, record, candidate))
    return copies, tuple(unfinished)


def _rebased(record: GuardRecord, folder: str) -> GuardRecord:
    """Return the record with its paths in `folder`, since the state folder may have been renamed."""
    old = posixpath.dirname(next(iter(record.names), ""))
    if old == folder:
        return record

    def moved(path: str) -> str:
        return folder + path.removeprefix(old)

    baseline = replace(
        record.baseline,
        members=tuple(member._replace(name=moved(member.name)) for member in record.baseline.members),
        digests={moved(name): digest for name, digest in record.baseline.digests.items()},
    )
    return replace(
        record, names={moved(entry): name for entry, name in record.names.items()}, baseline=baseline
    )


def is_committed(folder: Path) -> bool:
    try:
        documents.read(folder / _RECORD, GuardRecord)
    except (OSError, ValueError):
        return False
    return len(entries_of(folder)) > 1


def make_copy(state: StateFolder, task: Guard, progress: Callable[[int], None]) -> GuardCopy:
    """Copy or link a checkpoint into the state folder. It counts only once `commit` has run."""
    original, baseline = task.candidate, task.baseline
    folder = guard_folder(state, original.key, baseline)
    state.make_folder(state.guard)
    remove_tree(folder)
    state.make_folder(folder)
    keep_as_private(folder, original)
    names = _names_in_copy(original)
    next_save = original.size if task.is_automatic else 0
    copies = _copy_entries(original, names, folder, Duplicator(progress, task.may_link, next_save))
    digests = {state.relative(target): baseline.digests[name] for name, target in copies.items()}
    originals = {state.relative(folder / name): entry for entry, name in names.items()}
    candidate = _candidate(state, folder, original.name, original.declared, originals)
    baseline = replace(baseline, members=candidate.members, digests=digests)
    name = original.name.with_finite_scores()
    record = GuardRecord(
        name,
        originals,
        baseline,
        original.declared,
        task.is_automatic,
        task.ranking,
        task.verified,
    )
    return GuardCopy(folder, record, candidate)


def _names_in_copy(original: Candidate) -> dict[str, str]:
    """Return a name for each entry that no trainer searches for. They sort as the entries do."""
    names, count = {}, len(original.entries)
    files = {member.name for member in original.members}
    for number, entry in enumerate(original.entries):
        suffix = split_suffix(entry)[1] if entry in files else ""
        is_of_a_bundle = suffix == ".index" or DATA_SUFFIX.fullmatch(suffix)  # which finds its files by name
        names[entry] = (
            f"save{0 if is_of_a_bundle else number:0{len(str(count))}}{suffix}"
            if count > 1
            else f"save{suffix}"
        )
    return names


def copy_into_run(state: StateFolder, original: Candidate, names: dict[str, str]) -> None:
    """Give a trainer its own copy of a good save, under `names`, which must be free."""
    staging = state.path / "copying"
    with move_lock(state) as beat:
        remove_tree(staging)
        state.make_folder(staging)
        try:
            encoded = {entry: flat_name(name) for entry, name in names.items()}
            for target in _copy_entries(original, encoded, staging, Duplicator(lambda _: beat())).values():
                documents.sync_path(target)
            for name in names.values():
                if not os.path.lexists(state.run / name):
                    os.rename(staging / flat_name(name), state.run / name)
        finally:
            remove_tree(staging)


def _copy_entries(
    original: Candidate, names: dict[str, str], folder: Path, duplicator: Duplicator
) -> dict[str, Path]:
    inventory, shared = inventory_of(original), {member.name for member in shared_state(original.members)}
    places = {
        name: folder / f"{copy}{name.removeprefix(entry)}"
        for entry, copy in names.items()
        for name in inventory
        if f"{name}/".startswith(f"{entry}/")
    }
    make_folders_and_links({path: inventory[name] for name, path in places.items()})
    copies = {member.name: places[member.name] for member in original.members if member.name in places}
    for name, target in copies.items():
        duplicator.duplicate(original.run / name, target, inventory[name].access, name in shared)
    return copies


def copy_annotation(state: StateFolder, original: Candidate, copy: GuardCopy) -> None:
    """Give a copy its own record of scores and rejections, since a later version may take the original's."""
    said = state.annotation(original.key)
    if said and (said.identity == copy.record.baseline.identity or said.written_ns == written_ns(original)):
        state.write(replace(said, key=copy.candidate.key))


def commit(copy: GuardCopy) -> None:
    sync_checkpoint(copy.candidate)
    documents.replace_file(copy.folder / _RECORD, documents.encode(copy.record))


def _candidate(
    state: StateFolder,
    folder: Path,
    name: CheckpointName,
    declared: DeclaredLayout | None,
    names: dict[str, str],
) -> Candidate:
    entries = tuple(
        state.relative(folder / entry) for entry in entries_of(folder) if entry.startswith("save")
    )
    listed = list_candidate(state.run, key_of_copy(folder), name, entries)
    return replace(
        listed, declared=declared, original_names=tuple(names.get(entry, entry) for entry in entries)
    )
