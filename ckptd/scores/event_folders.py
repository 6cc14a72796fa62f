"""Finds the TensorBoard event files in or beside a run, and decides from their places whose they are."""

import functools
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptd.formats import limits
from ckptd.model.own_files import STATE_FOLDER, UNPUBLISHED_STATE_FOLDER
from ckptd.model.scores import SPLITS
from ckptd.model.structs import replace
from ckptd.names.kinds import is_tensor_file
from ckptd.scores.logs import FoundLog, FoundLogs, LogPlace
from ckptd.scores.names import is_score
from ckptd.scores.unread_logs import LOG_FOLDER, RECENT_S, is_event_file

if TYPE_CHECKING:
    from ckptd.formats.scalar_log import ScalarLog

_KIND = "the TensorBoard log"

# A folder with such a name is a part of an experiment, and not one experiment among others.
SAVES_FOLDER = re.compile(
    r"((saved?|best|last|model)[-_]?)?(checkpoints?|ch?kpts?|models?|weights|saves|snapshots?)|best|last",
    re.IGNORECASE,
)
_SAVE = re.compile(r"(.*[-_.])?(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+", re.IGNORECASE)
_INPUTS = re.compile(r"data|datasets?|pretrained(_models)?|v?env", re.IGNORECASE)
_DEPTH = 4  # as in tb_logs/NAME/version_0/loss/val/
_MOST_NEIGHBOURS = 64
_MOST_SEARCHED = 16  # of the folders in one, besides those that are named like folders of saves
_MOST_ENTRIES = 5000  # of a folder that may as well hold a dataset


class _Entries(NamedTuple):
    events: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    log_folders: tuple[str, ...] = ()
    has_saves: bool = False


def find_event_files(run: Path, in_a_hurry: bool = False) -> FoundLogs:
    """Search the run, then the folders of logs that bear its name, and then its parent."""
    folder = os.fspath(run)
    parent, name = os.path.split(folder)
    is_part = bool(SAVES_FOLDER.fullmatch(name))
    if found := _limited(_around(folder, "")):
        return _checked(found, in_a_hurry)
    beside = _limited(_around(parent, name)) if is_part else ()
    if not beside and (found := _limited(_named_after(parent if is_part else folder))):
        return _checked(found, in_a_hurry)
    if not (is_part or _is_crowded(parent)):
        beside = _limited(_around(parent, name))
    if not beside:
        return FoundLogs()
    if rival := _rival(parent, name, beside):
        return _found(beside[:1], f"{beside[0]} may as well be that of {rival}")
    places = (replace(file, is_own=is_part and all(map(_says_nothing, file.folders))) for file in beside)
    return _checked(tuple(places), in_a_hurry)


def named_event_files(path: Path, in_a_hurry: bool) -> FoundLogs:
    """Return the event file, or those in the folder, that the `scores` setting names."""
    if is_event_file(path.name):
        return _checked((LogPlace(os.fspath(path), _KIND),), in_a_hurry)
    return _checked(_limited(_below(os.fspath(path), (), is_run=True)), in_a_hurry)


def _limited(places: Iterator[LogPlace]) -> tuple[LogPlace, ...]:
    return tuple(itertools.islice(places, limits.LOGS_OF_A_RUN + 1))


def _checked(places: tuple[LogPlace, ...], in_a_hurry: bool) -> FoundLogs:
    if len(places) > limits.LOGS_OF_A_RUN:
        return _found(places[:1], f"it has more than {limits.LOGS_OF_A_RUN} TensorBoard event files")
    if in_a_hurry and sum(map(_size, places)) > limits.EVENT_BYTES_IN_A_HURRY:
        return _found(places, "this command does not read long TensorBoard logs")
    return _found(places)


def _found(places: tuple[LogPlace, ...], refusal: str | None = None) -> FoundLogs:
    return FoundLogs(tuple(FoundLog(place, functools.partial(_open, place)) for place in places), refusal)


def _open(place: LogPlace) -> "ScalarLog":
    from ckptd.formats.event_file import EventFile  # most runs have none, and `resume` must start quickly

    return EventFile(Path(place.path), is_score)


def _size(place: LogPlace) -> int:
    try:
        return os.stat(place.path).st_size
    except OSError:
        return 0


def _says_nothing(name: str) -> bool:
    """Whether a folder's name says what it holds, and not whose that is."""
    return name.casefold() in SPLITS or bool(LOG_FOLDER.fullmatch(name) and not re.search(r"\d", name))


def _around(folder: str, run: str) -> Iterator[LogPlace]:
    """Yield the event files in a folder that holds saves or a `run`, and in its folders of logs."""
    entries = _entries(folder, None)
    yield from (LogPlace(f"{folder}/{name}", _KIND) for name in entries.events)
    # `add_scalars` opens a folder for each curve, beside the writer's own file.
    others = entries.folders[:_MOST_NEIGHBOURS] if entries.events else ()
    for name in dict.fromkeys((*entries.log_folders, *others)):
        if name != run:
            depth = _DEPTH if LOG_FOLDER.fullmatch(name) else 2 if entries.events else 0
            found = _below(f"{folder}/{name}", (name,), depth)
            yield from found if name in entries.log_folders else (replace(e, is_own=False) for e in found)


def _below(
    folder: str, folders: tuple[str, ...], depth: int = _DEPTH, is_run: bool = False
) -> Iterator[LogPlace]:
    """Yield the event files in and below a folder, except those that lie with another run's saves."""
    entries = _entries(folder, _MOST_ENTRIES)
    if not is_run and (entries.has_saves or (entries.events and _holds_saves(folder, 2))):
        return
    yield from (LogPlace(f"{folder}/{name}", _KIND, folders) for name in entries.events)
    if depth and (is_run or not any(map(SAVES_FOLDER.fullmatch, entries.folders))):
        for name in entries.folders:
            yield from _below(f"{folder}/{name}", (*folders, name), depth - 1)


def _named_after(experiment: str) -> Iterator[LogPlace]:
    """Yield the event files in `logs/NAME` for an experiment in `NAME` or in `checkpoints/NAME`."""
    parent, name = os.path.split(experiment)
    above, parent_name = os.path.split(parent)
    for base in (parent, above) if SAVES_FOLDER.fullmatch(parent_name) else (parent,):
        for logs in filter(LOG_FOLDER.fullmatch, _entries(base, None).log_folders):
            if f"{base}/{logs}" not in (experiment, parent):
                yield from _below(f"{base}/{logs}/{name}", ())


def _is_crowded(folder: str) -> bool:
    return len(_entries(folder, None).folders) > _MOST_NEIGHBOURS


def _rival(parent: str, run: str, found: tuple[LogPlace, ...]) -> str | None:
    """Return another folder to which the logs in a run's parent could belong."""
    entries, is_part = _entries(parent, None), SAVES_FOLDER.fullmatch(run)
    if _is_crowded(parent) or (entries.has_saves and not is_part):
        return f"another run in {parent}"
    named = {name for event_file in found for name in event_file.folders[1:] if not _says_nothing(name)}
    for name in entries.folders:
        is_other = name != run and not (is_part and SAVES_FOLDER.fullmatch(name))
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
        {*entries.folders[:_MOST_SEARCHED], *filter(SAVES_FOLDER.fullmatch, entries.folders)} if depth else ()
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
