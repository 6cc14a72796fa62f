"""Finds the TensorBoard event files in or beside a run, and decides from their places whose they are."""

import functools
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptd.formats import limits
from ckptd.model.own_files import STATE_FOLDER, UNPUBLISHED_STATE_FOLDER
from ckptd.model.scores import SPLITS
from ckptd.names.kinds import is_tensor_file
from ckptd.scores.unread_logs import LOG_FOLDER, RECENT_S, is_event_file

# A folder with such a name is a part of an experiment, and not one experiment among others.
_SAVES_FOLDER = re.compile(
    r"((saved?|best|last|model)[-_]?)?(checkpoints?|ch?kpts?|models?|weights|saves|snapshots?)|best|last",
    re.IGNORECASE,
)
_SAVE = re.compile(r"(.*[-_.])?(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+", re.IGNORECASE)
_INPUTS = re.compile(r"data|datasets?|pretrained(_models)?|v?env", re.IGNORECASE)
_DEPTH = 4  # as in tb_logs/NAME/version_0/loss/val/
_MOST_NEIGHBOURS = 64
_MOST_SEARCHED = 16  # of the folders in one, besides those that are named like folders of saves
_MOST_ENTRIES = 5000  # of a folder that may as well hold a dataset


class EventPath(NamedTuple):
    """An event file that may be the run's."""

    path: str
    folders: tuple[str, ...]  # those between it and the place where the search for it began
    is_own: bool  # its place shows whose it is; otherwise its times must show that too


class EventFiles(NamedTuple):
    """The files that were found, and the reason if none of them may be used."""

    paths: tuple[EventPath, ...] = ()
    refusal: str | None = None


class _Entries(NamedTuple):
    events: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    log_folders: tuple[str, ...] = ()
    has_saves: bool = False


def find_event_files(run: Path) -> EventFiles:
    """Search the run, then the folders of logs that bear its name, and then its parent."""
    folder = os.fspath(run)
    parent, name = os.path.split(folder)
    is_part = bool(_SAVES_FOLDER.fullmatch(name))
    if found := _limited(_around(folder, "")):
        return _checked(found)
    beside = _limited(_around(parent, name)) if is_part else ()
    if not beside and (found := _limited(_named_after(parent if is_part else folder))):
        return _checked(found)
    if not (is_part or _is_crowded(parent)):
        beside = _limited(_around(parent, name))
    if not beside:
        return EventFiles()
    if rival := _rival(parent, name, beside):
        return EventFiles(beside[:1], f"the TensorBoard log {beside[0].path} may as well be that of {rival}")
    is_plain = [is_part and all(map(_says_nothing, event_file.folders)) for event_file in beside]
    return _checked(
        tuple(event_file._replace(is_own=own) for event_file, own in zip(beside, is_plain, strict=True))
    )


def named_event_files(path: Path) -> EventFiles:
    """Return the event file, or those in the folder, that the `scores` setting names."""
    if is_event_file(path.name):
        return EventFiles((EventPath(os.fspath(path), (), True),))
    return _checked(_limited(_below(os.fspath(path), (), is_run=True)))


def _limited(paths: Iterator[EventPath]) -> tuple[EventPath, ...]:
    return tuple(itertools.islice(paths, limits.EVENT_FILES + 1))


def _checked(paths: tuple[EventPath, ...]) -> EventFiles:
    if len(paths) > limits.EVENT_FILES:
        return EventFiles(paths[:1], f"it has more than {limits.EVENT_FILES} TensorBoard event files")
    return EventFiles(paths)


def _says_nothing(name: str) -> bool:
    """Whether a folder's name says what it holds, and not whose that is."""
    return name.casefold() in SPLITS or bool(LOG_FOLDER.fullmatch(name) and not re.search(r"\d", name))


def _around(folder: str, run: str) -> Iterator[EventPath]:
    """Yield the event files in a folder that holds saves or a `run`, and in its folders of logs."""
    entries = _entries(folder, None)
    yield from (EventPath(f"{folder}/{name}", (), True) for name in entries.events)
    # `add_scalars` opens a folder for each curve, beside the writer's own file.
    others = entries.folders[:_MOST_NEIGHBOURS] if entries.events else ()
    for name in dict.fromkeys((*entries.log_folders, *others)):
        if name != run:
            depth = _DEPTH if LOG_FOLDER.fullmatch(name) else 2 if entries.events else 0
            found = _below(f"{folder}/{name}", (name,), depth)
            yield from found if name in entries.log_folders else (e._replace(is_own=False) for e in found)


def _below(
    folder: str, folders: tuple[str, ...], depth: int = _DEPTH, is_run: bool = False
) -> Iterator[EventPath]:
    """Yield the event files in and below a folder, except those that lie with another run's saves."""
    entries = _entries(folder, _MOST_ENTRIES)
    if not is_run and (entries.has_saves or (entries.events and _holds_saves(folder, 2))):
        return
    yield from (EventPath(f"{folder}/{name}", folders, True) for name in entries.events)
    if depth and (is_run or not any(map(_SAVES_FOLDER.fullmatch, entries.folders))):
        for name in entries.folders:
            yield from _below(f"{folder}/{name}", (*folders, name), depth - 1)


def _named_after(experiment: str) -> Iterator[EventPath]:
    """Yield the event files in `logs/NAME` for an experiment in `NAME` or in `checkpoints/NAME`."""
    parent, name = os.path.split(experiment)
    above, parent_name = os.path.split(parent)
    for base in (parent, above) if _SAVES_FOLDER.fullmatch(parent_name) else (parent,):
        for logs in filter(LOG_FOLDER.fullmatch, _entries(base, None).log_folders):
            if f"{base}/{logs}" not in (experiment, parent):
                yield from _below(f"{base}/{logs}/{name}", ())


def _is_crowded(folder: str) -> bool:
    return len(_entries(folder, None).folders) > _MOST_NEIGHBOURS


def _rival(parent: str, run: str, found: tuple[EventPath, ...]) -> str | None:
    """Return another folder to which the logs in a run's parent could belong."""
    entries, is_part = _entries(parent, None), _SAVES_FOLDER.fullmatch(run)
    if _is_crowded(parent) or (entries.has_saves and not is_part):
        return f"another run in {parent}"
    named = {name for event_file in found for name in event_file.folders[1:] if not _says_nothing(name)}
    for name in entries.folders:
        is_other = name != run and not (is_part and _SAVES_FOLDER.fullmatch(name))
        # The saves under `lightning_logs/` have logs of their own, which were left out.
        is_kept_apart = is_part and LOG_FOLDER.fullmatch(name)
        if not is_other or is_kept_apart or _INPUTS.fullmatch(name):
            continue
        if name in named or _holds_saves(f"{parent}/{name}", 2):
            return f"{parent}/{name}"
    return None


def _holds_saves(folder: str, depth: int) -> bool:
    entries = _entries(folder, _MOST_ENTRIES)
    below = (
        {*entries.folders[:_MOST_SEARCHED], *filter(_SAVES_FOLDER.fullmatch, entries.folders)}
        if depth
        else ()
    )
    return entries.has_saves or any(_holds_saves(f"{folder}/{name}", depth - 1) for name in below)


def _entries(folder: str, most: int | None) -> _Entries:
    try:
        changed = os.stat(folder).st_ctime
        return _list(folder, most, changed, time.time() < changed + RECENT_S)
    except OSError:
        return _Entries()


@functools.lru_cache(maxsize=16384)
def _list(folder: str, most: int | None, changed: float, is_recent: bool) -> _Entries:
    """Cached by the last two arguments too, so that an unchanged folder costs one `stat`."""
    with os.scandir(folder) as found:
        entries = sorted((e.name, e.is_dir(follow_symlinks=False)) for e in itertools.islice(found, most))
    files = [name for name, is_dir in entries if not is_dir]
    every = [name for name, is_dir in entries if is_dir]
    saves = {n for n in every if n in (STATE_FOLDER, UNPUBLISHED_STATE_FOLDER) or _SAVE.fullmatch(n)}
    folders = tuple(name for name in every if name not in saves and not name.startswith("."))
    return _Entries(
        events=tuple(name for name in files if is_event_file(name) and not name.endswith(".profile-empty")),
        folders=folders,
        log_folders=tuple(n for n in folders if n.casefold() in SPLITS or LOG_FOLDER.fullmatch(n)),
        has_saves=bool(saves) or any(map(is_tensor_file, files)),
    )
