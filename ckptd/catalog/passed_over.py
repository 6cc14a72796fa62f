"""Everything under a catalog's roots that could be a checkpoint, and is not treated as one."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckptd.catalog.tree import Catalog
from ckptd.discover.entries import is_scanned
from ckptd.discover.passed_over import MOST_PER_FOLDER
from ckptd.model.files import Naming, PassedOver
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.names import kinds
from ckptd.names.kinds import is_training_state
from ckptd.names.parser import stem_of
from ckptd.units import format_list

HOW_TO_DECLARE = "describe the saves under `layouts`, or add what is not a save to `ignore`"


def passed_over(catalog: Catalog) -> list[PassedOver]:
    """Return them by folder, each folder's highest step first."""
    found = [entry for listing in catalog.listings.values() for entry in listing.passed_over]
    loaded = (run for run in catalog.runs.values() if not run.is_unloaded)
    found += [entry for run in loaded for entry in _without_a_model(run.snapshot())]
    folders = {entry.path for entry in found}

    def counts(item: PassedOver) -> bool:
        root = catalog.root_of(item.path.parent) or item.path.parent
        between = item.path.relative_to(root).parts[:-1]
        if any(map(kinds.is_data_folder, between)):
            return False
        # What a link leads to needs no mention if it is listed anyway.
        if item.is_link and is_listed(catalog, Path(os.path.realpath(item.path))):
            return False
        return folders.isdisjoint(item.path.parents)

    return sorted(filter(counts, found), key=lambda entry: entry.path.parent)


def is_listed(catalog: Catalog, path: Path) -> bool:
    """Whether the catalog's scans reach `path`."""
    root = catalog.root_of(path)
    return root is not None and is_scanned(path, root)


def _without_a_model(snapshot: RunSnapshot) -> Iterator[PassedOver]:
    for series in snapshot.other_series:
        for save in series.checkpoints[:MOST_PER_FOLDER]:
            candidate, name = save.candidate, save.names[0]
            is_cached_item = not candidate.is_folder and stem_of(name).isdigit()
            is_part = candidate.name.naming is Naming.FIXED and is_training_state(name)
            if not (is_cached_item or is_part or kinds.is_named_as_data(name)):
                yield PassedOver(snapshot.path / name, "ckptd finds no model in it", save.step_or_epoch)


def unrecognised_problems(catalog: Catalog, found: Sequence[PassedOver]) -> Iterator[Problem]:
    """Yield a problem for each folder in which saves seem to pile up that nothing verifies or prunes.

    The folders of a tree that holds no run at all, such as a sweep's, make one problem together.
    """
    by_folder: dict[Path, list[PassedOver]] = defaultdict(list)
    for entry in found:
        if not entry.is_leftover:
            by_folder[entry.path.parent].append(entry)
    if not by_folder:
        return
    runs = [
        path
        for path, run in catalog.runs.items()
        if run.is_unloaded or run.snapshot().series or run.snapshot().retirement
    ]
    looked_after = set(map(catalog.root_of, runs))
    with_runs = {folder for run in runs for folder in (run, *run.parents)}
    by_tree: dict[Path, list[PassedOver]] = defaultdict(list)
    for folder, items in by_folder.items():
        links = [passed for passed in items if passed.is_link and kinds.is_folder_of_saves(passed.path.name)]
        stepped = [passed for passed in items if kinds.counts_steps(passed.path.name)]
        root = catalog.root_of(folder) or folder
        if shown := links or (stepped if len(stepped) > 1 else [] if root in looked_after else items):
            above = (path for path in folder.parents if path.is_relative_to(root) and path not in with_runs)
            by_tree[min(above, default=folder)] += shown
    yield from map(_unrecognised, by_tree.values())


def _unrecognised(found: Sequence[PassedOver]) -> Problem:
    folder = os.path.commonpath([passed.path.parent for passed in found])
    names = format_list([os.path.relpath(passed.path, folder) for passed in found])
    what = "saves, and nothing verifies or prunes them" if found[1:] else "a save, and nothing verifies it"
    return Problem(ProblemCode.UNRECOGNISED, folder, f"{names} may be {what}: {found[0].why}", HOW_TO_DECLARE)
