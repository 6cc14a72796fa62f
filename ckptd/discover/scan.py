"""Lists one folder. It hardly ever opens a file, so it is cheap enough to repeat."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.discover.cached_items import cached_items
from ckptd.discover.entries import Entries, entries_taken_by, kinds_in
from ckptd.discover.final_models import final_models
from ckptd.discover.passed_over import passed_over_in
from ckptd.discover.pointer_files import is_trainers_pointer, mentions, read_pointers
from ckptd.discover.references import link_targets, pointer_targets
from ckptd.discover.saves import find_saves
from ckptd.discover.side_folders import (
    entries_in,
    is_one_rank,
    main_folder_of,
    other_part_beside,
    side_folders_of,
)
from ckptd.layouts.layout import layouts
from ckptd.model.files import Candidate, Listing, NameFacts, ReadOptions, TrainerIndex, path_in
from ckptd.model.mirror import MIRROR_FOLDER
from ckptd.model.own_files import PAUSE_FILE, STATE_FOLDER, UNPUBLISHED_STATE_FOLDER, state_folders_of
from ckptd.model.structs import replace
from ckptd.names.kinds import is_folder_of_saves

_NO_RUNS_BELOW = {"__pycache__", "node_modules", "site-packages", "lost+found"}
_NEVER_LISTED = _NO_RUNS_BELOW | {
    MIRROR_FOLDER,
    ".git",
    ".snapshot",
    ".snapshots",
    ".snap",
    ".zfs",
    UNPUBLISHED_STATE_FOLDER,
}


# Takes a run's folder and its state folder. Gives what its names have shown before.
Recall = Callable[[Path, Path], NameFacts]


def list_folder(
    path: Path, options: ReadOptions, recall: Recall, before: Listing | None = None, is_root: bool = False
) -> Listing:
    """List one folder. Every file is looked at anew, and `before` only spares sorting them out again.

    The folders around a root are not looked after, so a root takes its own files for checkpoints.
    """
    try:
        device, kinds = path.stat().st_dev, kinds_in(path)
    except OSError as error:
        return Listing(path, error=error)
    left_out = set() if options.layouts else cached_items(path, kinds)
    if not is_root and (main := main_folder_of(path)):
        parts = (
            e for save in list_folder(main, options, recall, is_root=True).candidates for e in save.entries
        )
        left_out |= {part.name for part in (path_in(main, entry) for entry in parts) if part.parent == path}
    kinds = {name: kind for name, kind in kinds.items() if name not in left_out}
    state, facts = _existing_state(path, kinds), (before and before.facts) or NameFacts()
    entries = Entries.of(path, kinds, options.ignore)
    side_folders = side_folders_of(path, entries.folders)
    entries = replace(
        entries,
        facts=facts | (recall(path, state) if state else NameFacts()),
        side_entries=entries_in(path, side_folders, options.ignore),
    )
    trainer_index = _trainer_index(entries)
    trusts_names = bool(trainer_index and trainer_index.read_only_reason)
    found = find_saves(entries, options.layouts, trusts_names, before and before.found)
    # Once its saves are gone, a conversion may be all that is left of a run.
    saves, converted = found.saves, set(entries.facts.conversions) if found.saves else set()
    taken = entries_taken_by(saves)
    # A model with no saves around it is a download or an export, and makes no run of its folder.
    if saves or state or any(map(is_folder_of_saves, entries.folders)):
        finals = final_models(entries, {*taken, *entries.facts.conversions, *found.unfinished}, saves)
        saves = [*saves, *finals]
        taken |= entries_taken_by(finals)
    subfolders = tuple(
        sorted(entries.folders - {*found.unfinished, *taken, *found.held_back} - _without_runs(entries))
    )
    texts = read_pointers(path, (name for name in kinds if kinds[name] == "file" and name not in taken))
    kept = {save.key: found.kept[entry] for save in saves for entry in save.entries if entry in found.kept}
    return Listing(
        path=path,
        device=device,
        candidates=tuple(saves),
        subfolders=subfolders,
        links=(*link_targets(entries.links), *pointer_targets(path, texts, subfolders)),
        pointers={name: text for name, text in texts.items() if is_trainers_pointer(name)},
        pointer_texts=texts,
        state=state or _place_for_state(path, saves),
        has_state=state is not None,
        trainer_index=trainer_index if saves else None,
        link_folders=_may_hold_links(entries.hidden_folders | (entries.folders & found.unfinished.keys())),
        ignored_entries=tuple(sorted(entries.ignored_files & taken)),
        passed_over=passed_over_in(entries, {*taken, *converted, *filter(is_trainers_pointer, texts)}, found),
        facts=None if entries.facts == NameFacts() else entries.facts,
        kept=tuple(sorted((kept | _kept_by_side_folders(path, side_folders, saves)).items())),
        partners=tuple(found.partners),
        side_folders=tuple(path_in(path, name) for name in side_folders),
        found=found if found.saves else None,
        is_one_rank=is_one_rank(path),
        other_part=other_part_beside(path, saves, side_folders),
    )


def _without_runs(entries: Entries) -> set[str]:
    """Return the names of the folders that are not searched. A run may be called as a mirror's folder is."""
    mirror = entries.folder / MIRROR_FOLDER
    is_a_mirror = MIRROR_FOLDER in entries.folders and any(
        os.path.isdir(mirror / name) for name in ("records", "saves")
    )
    return _NO_RUNS_BELOW | {MIRROR_FOLDER} if is_a_mirror else _NO_RUNS_BELOW


def _kept_by_side_folders(
    run: Path, side_folders: Sequence[str], candidates: list[Candidate]
) -> dict[str, str]:
    """Return, by key, the reasons that pause files and pointers in the side folders give."""
    kept: dict[str, str] = {}
    for side in side_folders:
        parts = [
            replace(candidate, entries=names)
            for candidate in candidates
            if (names := tuple(e.rpartition("/")[2] for e in candidate.entries if e.startswith(f"{side}/")))
        ]
        with suppress(OSError):
            files = [name for name, kind in kinds_in(run / side).items() if kind == "file"] if parts else []
            pause = {PAUSE_FILE: None} if PAUSE_FILE in files else {}
            for name, text in (read_pointers(run / side, files) | pause).items():
                named = (candidate for candidate in parts if text is None or mentions(name, text, candidate))
                kept |= {candidate.key: f"{side}/{name} keeps it" for candidate in named}
    return kept


def _trainer_index(entries: Entries) -> TrainerIndex | None:
    hooks = (layout.trainer_index for layout in layouts() if layout.trainer_index)
    return next(filter(None, (hook(entries.folder, entries.files) for hook in hooks)), None)


def list_links(path: Path) -> Listing:
    """List only the symlinks and subfolders of a folder that holds no runs. One that is closed has none."""
    try:
        kinds = kinds_in(path)
    except OSError:
        return Listing(path)
    links = sorted(f"{path}/{name}" for name, kind in kinds.items() if kind == "link")
    return Listing(
        path,
        links=tuple(link_targets(links)),
        link_folders=_may_hold_links(name for name, kind in kinds.items() if kind == "folder"),
    )


def _may_hold_links(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        sorted(name for name in folders if name not in _NEVER_LISTED and not name.startswith(STATE_FOLDER))
    )


def _existing_state(run: Path, names: Collection[str]) -> Path | None:
    for place in state_folders_of(run).values():
        if place.name in names if place.parent == run else os.path.isdir(place):
            return place
    return None


def _place_for_state(run: Path, saves: Sequence[Candidate]) -> Path:
    checks = [layout.needs_state_outside for layout in layouts() if layout.needs_state_outside]
    return state_folders_of(run)[
        "beside" if any(check(save) for check in checks for save in saves) else "inside"
    ]
