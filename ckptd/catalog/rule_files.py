"""Finds the `.ckptd.yaml` files that apply to a folder, and holds each to what is its owner's."""

import functools
import os
import stat
from contextlib import suppress
from pathlib import Path

from ckptd.errors import UsageError
from ckptd.formats.small import read_small
from ckptd.model.folder_rules import NO_RULES, FolderRules, RuleFault
from ckptd.model.own_files import MISNAMED_RULES_FILE, RULES_FILE
from ckptd.rights import own_rights, rights_of, user_name
from ckptd.scores.trackers.paths import named_tracker_path

_MOST_BYTES = 64 << 10

_Files = tuple[tuple[Path, int, FolderRules], ...]  # each with its owner, the nearest last


class RuleFiles:
    """The files as they are during one scan."""

    def __init__(self) -> None:
        self._found: dict[tuple[Path, Path], _Files] = {}

    def of(self, folder: Path, top: Path) -> FolderRules:
        """Return the rules of a folder, from the files between `top` and it."""
        if not (files := self._files(folder, top)):
            return NO_RULES
        # Root's rules hold for everyone, and a container's root may train in anyone's folder.
        owner = _owner_of(folder)
        own = [rules for _, user, rules in files if not (user and owner) or user == owner]
        nearest, user, _ = files[-1]
        if user and owner and user != owner:
            message = f"is {user_name(user)}'s, and so cannot set the rules of {user_name(owner)}'s folders"
            own.append(_fault(nearest, message, f"give those folders a {RULES_FILE} of their own"))
        return sum(own, NO_RULES)

    def _files(self, folder: Path, top: Path) -> _Files:
        if (found := self._found.get((folder, top))) is None:
            above = () if folder in (top, folder.parent) else self._files(folder.parent, top)
            found = self._found[folder, top] = above + _file_in(folder)
        return found


def with_scores_confined(rules: FolderRules, run: Path) -> FolderRules:
    """Return a run's rules with a fault in the place of a `scores` that leads out of its file's folder."""
    if not (rule := rules.nearest.get("scores")) or not rule.value:
        return rules
    # A run of another owner is read with that owner's rights, which the file's author may lack.
    limit = rule.file.parent if _owner_of(run) == _owner_of(rule.file.parent) else run
    with rights_of(run):
        tracker = named_tracker_path(run, rule.value)
        path = os.path.realpath(tracker.store if tracker else run / os.path.expanduser(rule.value))
    if Path(path).is_relative_to(limit):
        return rules
    message = f"has `scores: {rule.value}`, which leads out of {limit}"
    return rules.without("scores") + _fault(rule.file, message, "name a log inside that folder")


def _file_in(folder: Path) -> _Files:
    if os.path.lexists(misnamed := f"{folder}/{MISNAMED_RULES_FILE}"):
        fault = _fault(Path(misnamed), "is not read under this name", f"rename it to {RULES_FILE}")
        return ((Path(misnamed), _owner_of(folder), fault),)
    try:
        info = os.lstat(f"{folder}/{RULES_FILE}")
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
            return ()  # a folder that is closed has no saves to show either
        return ((folder / RULES_FILE, 0, _unreadable(folder / RULES_FILE, error)),)
    file, owner = folder / RULES_FILE, _owner_of(folder)
    if not stat.S_ISREG(info.st_mode):
        rules = _fault(file, "is a link, or no ordinary file", "put a copy of the file in its place")
    elif info.st_uid != owner:
        message = f"is {user_name(info.st_uid)}'s, and its folder is {user_name(owner)}'s"
        rules = _fault(file, message, "give it to the folder's owner with `chown`, or remove it")
    else:
        try:
            with own_rights():  # so that it is opened as its own folder's owner, and not a lower one's
                rules = _parsed(file, read_small(file, _MOST_BYTES))
        except OSError as error:
            rules = _unreadable(file, error)
    return ((file, owner, rules),)


@functools.lru_cache(maxsize=4096)
def _parsed(file: Path, content: bytes) -> FolderRules:
    from ckptd.config.loading import parse_rules  # it takes a tenth of a second to import

    if not content:  # as while an editor writes it
        return _fault(file, "is empty", "write the rules into it, or remove it")
    try:
        return FolderRules(parse_rules(content, file))
    except UsageError as error:
        return _fault(file, f"is faulty ({'; '.join(str(error).splitlines())})", "correct the file")


def _unreadable(file: Path, error: OSError) -> FolderRules:
    return _fault(file, f"cannot be read: {error.strerror}", "correct that, or remove the file")


def _fault(file: Path, message: str, fix: str) -> FolderRules:
    return FolderRules(faults=(RuleFault(file, message, fix),))


def _owner_of(folder: Path) -> int:
    with suppress(OSError):
        return os.stat(folder).st_uid
    return 0
