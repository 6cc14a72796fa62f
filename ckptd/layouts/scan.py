"""Finds runs and their candidates by name. It hardly ever opens a file, so it is cheap enough to repeat."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptd.layouts.cached_items import cached_items
from ckptd.layouts.declared import parse_declared
from ckptd.layouts.entries import Entries, kinds_in
from ckptd.layouts.final_models import final_models
from ckptd.layouts.grouping import group_entries
from ckptd.layouts.layout import layouts
from ckptd.layouts.members import list_candidate
from ckptd.layouts.names import (
    HUB_CACHE_STATE_FOLDER,
    PAUSE_FILE,
    STATE_FOLDER,
    UNPUBLISHED_STATE_FOLDER,
    ParsedName,
    is_staging,
    parse_name,
    state_folders_of,
    stem_of,
    with_first_rank,
)
from ckptd.layouts.passed_over import passed_over_in
from ckptd.layouts.pointer_files import is_trainers_pointer, mentions, read_pointers
from ckptd.layouts.real_saves import real_saves
from ckptd.layouts.references import link_targets, pointer_targets
from ckptd.layouts.side_folders import is_one_rank, main_folder_of, other_part_beside, side_folders_of
from ckptd.layouts.unrecognised import is_folder_of_saves
from ckptd.model.files import (
    Candidate,
    CheckpointName,
    DeclaredLayout,
    Listing,
    NameFacts,
    Naming,
    ReadOptions,
    TrainerIndex,
    path_in,
)
from ckptd.model.mirror import MIRROR_FOLDER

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
    """List one folder. Every file is looked at anew: `before` only spares sorting them out again.

    The folders around a root are not looked after, so a root takes its own files for checkpoints.
    """
    try:
        device, kinds = path.stat().st_dev, kinds_in(path)
    except OSError as error:
        return Listing(path, error=error)
    if not options.layouts and (items := cached_items(path, kinds)):
        kinds = {name: kind for name, kind in kinds.items() if name not in items}
    links = [f"{path}/{name}" for name, kind in kinds.items() if kind == "link"]
    targets = {link: os.path.realpath(link) for link in links}
    if not is_root and (main := main_folder_of(path)):
        parts = {
            path_in(main, entry)
            for candidate in list_folder(main, options, recall, is_root=True).candidates
            for entry in candidate.entries
        }
        kinds = {name: kind for name, kind in kinds.items() if path / name not in parts}
    entries = Entries.of(path, kinds, targets, options.ignore)
    listed, declared, staging = _by_name(entries, options.layouts, links)
    trainer_index = _trainer_index(entries) if listed or declared else None
    if before and before.trainer_index == trainer_index and before.candidates == (*listed, *declared):
        known = list(before.candidates)
    else:
        known = [*real_saves(listed, trainer_index), *(c for c in declared if c.changed)]
    state, has_state = _state_folder(path, known, kinds)
    facts = (before and before.facts) or NameFacts()
    side_folders = side_folders_of(path, entries.folders)
    refused = {entry for candidate in listed if candidate.is_folder for entry in candidate.entries}
    grouped = group_entries(
        replace(entries, folders=entries.folders - refused),
        known,
        side_folders,
        facts | recall(path, state) if has_state else facts,
        links,
    )
    candidates = grouped.candidates
    taken = {entry for candidate in candidates for entry in candidate.entries}
    # Once its saves are gone, a conversion may be all that is left of a run.
    converted = set(grouped.facts.conversions) if candidates else set()
    # A model with no saves around it is a download or an export, and makes no run of its folder.
    if candidates or has_state or any(map(is_folder_of_saves, entries.folders)):
        finals = final_models(entries, taken | converted | staging.keys(), candidates, links)
        candidates = [*candidates, *finals]
        taken |= {entry for final in finals for entry in final.entries}
    subfolders = tuple(sorted(entries.folders - staging.keys() - taken - _without_runs(entries)))
    texts = read_pointers(
        path, (name for name, kind in kinds.items() if kind == "file" and name not in taken)
    )
    kept = grouped.kept | _kept_by_side_folders(path, side_folders, candidates)
    return Listing(
        path=path,
        device=device,
        candidates=tuple(replace(save, key=save.entries[0]) for save in candidates),
        subfolders=subfolders,
        links=(*link_targets(links), *pointer_targets(path, texts, subfolders)),
        pointers={name: text for name, text in texts.items() if is_trainers_pointer(name)},
        pointer_texts=texts,
        state=state,
        has_state=has_state,
        trainer_index=trainer_index,
        link_folders=_may_hold_links(entries.hidden_folders | (entries.folders & staging.keys())),
        ignored_entries=tuple(sorted(entries.ignored_files & taken)),
        passed_over=passed_over_in(entries, taken | converted, listed, staging),
        facts=None if grouped.facts == NameFacts() else grouped.facts,
        kept=tuple((save.entries[0], kept[save.key]) for save in candidates if save.key in kept),
        partners=tuple(grouped.partners),
        side_folders=tuple(path_in(path, name) for name in side_folders),
        is_one_rank=is_one_rank(path),
        other_part=other_part_beside(path, candidates, side_folders),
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


def _by_name(
    entries: Entries, declared_layouts: Sequence[DeclaredLayout], links: list[str]
) -> tuple[list[Candidate], list[Candidate], dict[str, ParsedName]]:
    """Return the candidates by the usual names, those by declared ones, and the names marked as temporary.

    The symlinks in the candidates are added to `links`.
    """
    groups: dict[str, list[tuple[str, ParsedName]]] = defaultdict(list)
    # By layout, and by name with the first rank in place of any other.
    matches: dict[tuple[DeclaredLayout, str], list[tuple[str, CheckpointName]]] = defaultdict(list)
    staging, run = {}, entries.folder
    linked = entries.linked_files | entries.linked_folders
    for name in sorted(entries.folders | entries.files | linked):
        parsed = parse_entry(name, name in entries.folders or name in entries.linked_folders)
        first = with_first_rank(name) if declared_layouts and name in entries.files else name
        if declared_layouts and (
            match := parse_declared(name, declared_layouts) or parse_declared(first, declared_layouts)
        ):
            matches[match[1], first].append((name, match[0]))
        elif parsed and name in linked:
            # A link like `best` or `latest` may lead to another run's checkpoint.
            if parsed.name.naming is not Naming.FIXED:
                groups[parsed.key].append((name, parsed))
        elif parsed and is_staging(parsed):
            staging[name] = parsed
        elif parsed:
            groups[parsed.key].append((name, parsed))
    for name in sorted(entries.ignored_files):  # without it, the rest of its checkpoint would look torn
        if (parsed := parse_entry(name, False)) and parsed.key in groups:
            groups[parsed.key] = sorted([*groups[parsed.key], (name, parsed)], key=lambda pair: pair[0])
    listed = [_candidate(entries, key, named, links) for key, named in groups.items()]
    declared = []
    for (layout, _), ranks in matches.items():
        (key, declared_name), names = ranks[0], tuple(entry for entry, _ in ranks)
        declared.append(
            replace(list_candidate(run, key, declared_name, names, links, key in linked), declared=layout)
        )
    return listed, declared, staging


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


@functools.lru_cache(maxsize=32768)
def parse_entry(name: str, is_folder: bool) -> ParsedName | None:
    for layout in layouts():
        if layout.parse_name and (parsed := layout.parse_name(name, is_folder)):
            return parsed
    return parse_name(name, is_folder)


def parsed_entries(candidate: Candidate) -> dict[str, ParsedName]:
    """Return what each of its entries in the run says by its own name, if it says anything."""
    files = {member.name for member in candidate.members}
    own = (entry for entry in candidate.entries if "/" not in entry)
    return {entry: parsed for entry in own if (parsed := parse_entry(entry, entry not in files))}


def _candidate(
    entries: Entries, key: str, group: list[tuple[str, ParsedName]], links: list[str]
) -> Candidate:
    """List the entries in `group`, which belong together, with any JSON file of the same stem."""
    first, name = group[0][0], group[0][1].name
    names: tuple[str, ...] = (first,)
    if len(group) > 1:
        names = tuple(entry for entry, _ in group)
        name = replace(name, metrics=tuple(score for _, parsed in group for score in parsed.name.metrics))
    if not entries.files.isdisjoint(names):
        names += tuple(
            sorted({f"{stem_of(name)}.json" for name in names if name in entries.files} & entries.files)
        )
    is_link = first in entries.linked_folders or not entries.linked_files.isdisjoint(names)
    return list_candidate(entries.folder, key, name, names, links, is_link)


def _state_folder(run: Path, candidates: list[Candidate], names: Collection[str]) -> tuple[Path, bool]:
    """Return where the run's state folder is or would be, and whether it exists."""
    for name in (UNPUBLISHED_STATE_FOLDER, HUB_CACHE_STATE_FOLDER, STATE_FOLDER):
        if name in names or (name.partition("/")[0] in names and os.path.isdir(run / name)):
            return run / name, True
    beside = state_folders_of(run)["beside"]
    if os.path.isdir(beside):
        return beside, True
    checks = [layout.needs_state_outside for layout in layouts() if layout.needs_state_outside]
    is_outside = any(check(candidate) for check in checks for candidate in candidates)
    return beside if is_outside else run / STATE_FOLDER, False
