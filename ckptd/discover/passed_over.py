"""What in one folder could be a checkpoint, though the scan has not taken it for one."""

import heapq
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ckptd.discover.doubtful_names import has_own_words
from ckptd.discover.entries import Entries, is_ignored
from ckptd.discover.folders import holds_a_run, is_remnant
from ckptd.discover.saves import Found
from ckptd.model.files import Candidate, CheckpointName, Naming, PassedOver
from ckptd.names import kinds

# A folder may hold millions of files, and a few say enough.
MOST_PER_FOLDER = 20


def passed_over_in(entries: Entries, taken: set[str], found: Found) -> tuple[PassedOver, ...]:
    """Return those with the highest steps. `taken` has the entries that belong to checkpoints."""
    remnants = {save.key for save in found.refused if not save.is_folder and is_remnant(save)}
    why = "it holds weights, but is named as something else; if it is a save, declare its layout"
    every = [
        *_files(entries, taken | remnants | found.unfinished.keys()),
        *_folders(entries, (save for save in found.refused if save.is_folder)),
        *_staging(entries.folder, found.unfinished),
        *_links(entries, taken),
        *(
            PassedOver(entries.folder / name, why, kinds.step_in(name))
            for name in found.held_back
            if not found.saves
        ),
    ]
    by_path = {entry.path: entry for entry in every}
    return tuple(
        sorted(by_path.values(), key=lambda entry: (-(entry.step or 0), entry.path))[:MOST_PER_FOLDER]
    )


def _files(entries: Entries, known: set[str]) -> Iterator[PassedOver]:
    named_so = filter(kinds.could_be_a_save, entries.files - known)
    names = (name for name in named_so if not _marks_a_save(entries.folder, name))
    for name in heapq.nlargest(MOST_PER_FOLDER, names, key=lambda name: (len(name), name)):
        why = "its name or format is not one that ckptd knows"
        yield PassedOver(entries.folder / name, why, kinds.step_in(name))


def _marks_a_save(folder: Path, name: str) -> bool:
    """Whether it is empty and called like `step_5.pt.ok`, as the marker of any tool may be."""
    with suppress(OSError):
        return kinds.is_tensor_file(name.rpartition(".")[0]) and not os.path.getsize(folder / name)
    return False


def _folders(entries: Entries, refused: Iterable[Candidate]) -> Iterator[PassedOver]:
    for candidate in refused:
        name = candidate.entries[0]
        if candidate.name.naming is Naming.NUMBERED or kinds.is_named_as_data(name):
            continue
        files = (member.name for member in candidate.members if not kinds.is_harmless(member.name))
        has_content = any(not is_ignored(entries.folder / file, False, entries.ignore) for file in files)
        if has_content and not holds_a_run(candidate) and not is_remnant(candidate):
            why = "it is named like a save, but ckptd does not know the files in it"
            yield PassedOver(entries.folder / name, why, kinds.step_in(name))
    for name in filter(kinds.is_folder_of_saves, entries.hidden_folders):
        with suppress(OSError):
            if os.listdir(entries.folder / name):
                yield PassedOver(entries.folder / name, "hidden folders are not searched; give its own path")


def _staging(folder: Path, staging: Mapping[str, CheckpointName]) -> Iterator[PassedOver]:
    is_only_one = len({(save.series, save.counter) for save in staging.values()}) == 1
    for name, save in staging.items():
        if not kinds.is_named_as_data(name):
            why = "a word in its name, such as tmp or partial, marks it as unfinished"
            is_leftover = is_only_one and not has_own_words(save.series)
            yield PassedOver(folder / name, why, kinds.step_in(name), is_leftover)


def _links(entries: Entries, taken: set[str]) -> Iterator[PassedOver]:
    folder = entries.folder
    for name in filter(kinds.could_be_a_save, entries.linked_files - taken):
        yield PassedOver(folder / name, "it links to a file elsewhere, which may be another run's")
    for name in entries.broken_links:
        is_inward = Path(os.path.realpath(folder / name)).is_relative_to(folder)
        is_named_so = kinds.could_be_a_save(name) or kinds.is_folder_of_saves(name)
        if is_named_so or (not is_inward and "." not in name and _may_hold_saves(name)):
            why = "it is a link whose target is missing; check its mount"
            yield PassedOver(folder / name, why, kinds.step_in(name))
    for name in filter(_may_hold_saves, entries.linked_folders - taken):
        why = f"it links to {os.path.realpath(folder / name)}; give that path to have it looked after"
        yield PassedOver(folder / name, why, is_link=True)


def _may_hold_saves(name: str) -> bool:
    return not (name.startswith(".") or kinds.is_named_as_data(name) or kinds.is_log_folder(name))
