"""Finds runs and their candidates by name. It opens no checkpoint, so it is cheap enough to repeat."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ckptd.layouts.declared import parse_declared
from ckptd.layouts.layout import layouts
from ckptd.layouts.members import list_candidate
from ckptd.layouts.names import (
    DEFAULT_SERIES,
    ParsedName,
    is_staging,
    is_temporary,
    is_tensor_file,
    parse_name,
    stem_of,
)
from ckptd.model.files import Candidate, CheckpointName, DeclaredLayout, Listing, Naming, TrainerIndex

STATE_FOLDER = ".ckptd"
_NO_RUNS_BELOW = {"__pycache__", "node_modules", "site-packages", "lost+found"}
_NEVER_LISTED = _NO_RUNS_BELOW | {".git", ".snapshot", ".snapshots", ".snap", ".zfs"}
_POINTERS = {"latest", "best", "last", "latest.txt", "best.txt", "latest_checkpoint.txt", "last_checkpoint"}
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".yaml", ".yml")


def list_folder(
    path: Path, declared: Sequence[DeclaredLayout] = (), before: Listing | None = None
) -> Listing:
    """Every file is looked at anew. `before` only spares sorting out the same saves again."""
    try:
        device = path.stat().st_dev
        with os.scandir(path) as found:
            kinds = {entry.name: _kind_of(entry) for entry in found}
    except OSError as error:
        return Listing(path, error=error)

    links = [f"{path}/{name}" for name, kind in kinds.items() if kind == "link"]
    folders = {name for name, kind in kinds.items() if kind == "folder" and not name.startswith(".")}
    files = {name for name, kind in kinds.items() if kind == "file"}
    groups: dict[str, list[tuple[str, ParsedName]]] = defaultdict(list)
    own = []
    for name in sorted(folders | files):
        parsed = parse_entry(name, name in folders)
        if match := parse_declared(name, declared):
            own.append(replace(list_candidate(path, name, match[0], (name,), links), declared=match[1]))
        elif parsed and is_staging(parsed):
            folders.discard(name)
        elif parsed:
            groups[parsed.key].append((name, parsed))
    listed = [_candidate(path, key, group, files, links) for key, group in groups.items()]
    indexes = (
        layout.trainer_index(path, files) for layout in layouts() if layout.trainer_index and (listed or own)
    )
    trainer_index = next(filter(None, indexes), None)
    if before and before.trainer_index == trainer_index and before.candidates == (*listed, *own):
        candidates = list(before.candidates)
    else:
        candidates = _join_fixed_names([*_real_saves(listed, trainer_index), *(c for c in own if c.changed)])

    taken = {entry for candidate in candidates for entry in candidate.entries}
    pointers = _POINTERS.union(*(layout.pointers for layout in layouts())) if candidates else set()
    state = _state_folder(path, candidates, STATE_FOLDER in kinds)
    return Listing(
        path,
        device,
        tuple(candidates),
        tuple(sorted(folders - taken - _NO_RUNS_BELOW)),
        tuple((link, os.path.realpath(link)) for link in sorted(set(links))),
        {name: _read_pointer(path / name) for name in sorted(pointers & files)},
        state,
        state.is_dir() if state.name != STATE_FOLDER else STATE_FOLDER in kinds,
        trainer_index,
        link_folders=_may_hold_links(
            name for name, kind in kinds.items() if kind == "folder" and name not in folders
        ),
    )


def list_links(path: Path) -> Listing:
    """List only the symlinks and subfolders of a folder that holds no runs. One that is closed has none."""
    try:
        with os.scandir(path) as found:
            kinds = {entry.name: _kind_of(entry) for entry in found}
    except OSError:
        return Listing(path)
    links = sorted(f"{path}/{name}" for name, kind in kinds.items() if kind == "link")
    return Listing(
        path,
        links=tuple((link, os.path.realpath(link)) for link in links),
        link_folders=_may_hold_links(name for name, kind in kinds.items() if kind == "folder"),
    )


def _may_hold_links(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        sorted(name for name in folders if name not in _NEVER_LISTED and not name.startswith(STATE_FOLDER))
    )


def _kind_of(entry: os.DirEntry[str]) -> Literal["link", "folder", "file", "other"]:
    """Tell pipes and devices from files, since opening one could wait for ever."""
    if entry.is_symlink():
        return "link"
    return "folder" if entry.is_dir() else "file" if entry.is_file() else "other"


@functools.lru_cache(maxsize=32768)
def parse_entry(name: str, is_folder: bool) -> ParsedName | None:
    for layout in layouts():
        if layout.parse_name and (parsed := layout.parse_name(name, is_folder)):
            return parsed
    return parse_name(name, is_folder)


def _candidate(
    run: Path, key: str, group: list[tuple[str, ParsedName]], files: set[str], links: list[str]
) -> Candidate:
    names = [name for name, _ in group]
    sidecars = {f"{stem_of(name)}.json" for name in names if name in files} & files
    scores = tuple(score for _, parsed in group for score in parsed.name.metrics)
    name = group[0][1].name if len(group) == 1 else replace(group[0][1].name, metrics=scores)
    return list_candidate(run, key, name, (*names, *sorted(sidecars)), links)


def _real_saves(listed: list[Candidate], trainer_index: TrainerIndex | None) -> list[Candidate]:
    """A folder's name is not proof. It may hold pictures, or be a run that is named after its length."""
    marker_files = tuple(f"/{sign}" for layout in layouts() for sign in layout.marker_files)
    remnants = [layout.is_remnant for layout in layouts() if layout.is_remnant]
    listed = [c for c in listed if c.changed and not any(is_remnant(c) for is_remnant in remnants)]
    if trainer_index and trainer_index.read_only_reason:
        return listed
    listed = [c for c in listed if not (c.is_folder and _holds_a_run(c))]
    filled = {
        c.key
        for c in listed
        if any(is_tensor_file(m.name) or m.name.endswith(marker_files) for m in c.members)
    }
    known_series = {c.name.series for c in listed if c.key in filled and c.name.naming is not Naming.FIXED}

    def is_unfinished_save(candidate: Candidate) -> bool:
        if candidate.name.naming is not Naming.STEPPED:
            return False
        only_text = all(is_temporary(m.name) or m.name.endswith(_TEXT_SUFFIXES) for m in candidate.members)
        return candidate.name.series in known_series or (only_text and candidate.name.number is not None)

    return [c for c in listed if c.key in filled or is_unfinished_save(c)]


def _holds_a_run(folder: Candidate) -> bool:
    inner_folders = tuple(start for layout in layouts() for start in layout.inner_folders)
    own = {folder.name.step, folder.name.epoch, folder.name.number} - {None}
    for member in folder.members:
        *parents, file = member.name.split("/")[1:] or [""]
        if file.startswith("events.out.tfevents") or STATE_FOLDER in parents:
            return True
        if not is_tensor_file(file):
            continue
        for name, is_folder in [*((parent, True) for parent in parents), (file, False)]:
            inner = parse_name(name, is_folder)
            # A storage layout may count steps in its own way inside another trainer's checkpoint.
            if inner is None or (name.startswith(inner_folders) and folder.name.number is not None):
                continue
            numbers = {inner.name.step, inner.name.epoch, inner.name.number}
            if inner.words & {"best", "last", "latest"} or (
                inner.name.naming is Naming.STEPPED and not own & numbers
            ):
                return True
            if inner.name.naming is not Naming.NUMBERED and folder.name.naming is Naming.NUMBERED:
                return True
    return False


def _join_fixed_names(candidates: list[Candidate]) -> list[Candidate]:
    """`last.ckpt` names no series, so it belongs to the run's only one."""
    series = {c.name.series for c in candidates if c.name.naming is not Naming.FIXED}
    if len(series) != 1:
        return candidates
    (only,) = series

    def joined(name: CheckpointName) -> CheckpointName:
        return (
            replace(name, series=only)
            if name.naming is Naming.FIXED and name.series == DEFAULT_SERIES
            else name
        )

    return [c if c.name.naming is not Naming.FIXED else replace(c, name=joined(c.name)) for c in candidates]


def _state_folder(run: Path, candidates: list[Candidate], exists_inside: bool) -> Path:
    beside = run.parent / f"{STATE_FOLDER}-{run.name}"
    if exists_inside:
        return run / STATE_FOLDER
    checks = [layout.needs_state_outside for layout in layouts() if layout.needs_state_outside]
    if os.path.isdir(beside) or any(check(candidate) for check in checks for candidate in candidates):
        return beside
    return run / STATE_FOLDER


def _read_pointer(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return os.fsdecode(file.read(4096).removeprefix(b"\xef\xbb\xbf")).strip()
    except OSError:
        return None
