"""The files of one save, with their fingerprint."""

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckptd.formats.defects import io_finding
from ckptd.model.files import Candidate, CheckpointName, Footprint, Member, SharedInode
from ckptd.model.findings import Finding, FindingCode, State

MAX_MEMBERS = 200_000
_MAX_DEPTH = 16


@dataclass(slots=True)
class _Tally:
    members: list[Member] = field(default_factory=list)
    shared: list[SharedInode] = field(default_factory=list)
    bytes: int = 0
    inodes: int = 0
    changed: float = 0.0
    is_folder: bool = False
    error: Finding | None = None


def list_candidate(
    run: Path, key: str, name: CheckpointName, entries: tuple[str, ...], links: list[str] | None = None
) -> Candidate:
    """Stat everything under `entries`. The symlinks met on the way are added to `links`."""
    tally = _Tally()
    for entry in entries:
        _visit(os.fspath(run), entry, tally, [] if links is None else links, depth=0)
    footprint = Footprint(tally.bytes, tally.inodes, tuple(tally.shared))
    members = tuple(sorted(tally.members))
    return Candidate(run, key, name, entries, tally.is_folder, members, tally.changed, footprint, tally.error)


def list_linked(run: Path, key: str, name: CheckpointName, entries: tuple[str, ...]) -> Candidate:
    """Stat what the symlinks `entries` lead to. None of that takes room in the run."""
    tally = _Tally()
    for entry in entries:
        _visit(os.fspath(run), entry, tally, [], depth=0, stat_of=os.stat)
    members = tuple(sorted(tally.members))
    return Candidate(
        run,
        key,
        name,
        entries,
        tally.is_folder,
        members,
        tally.changed,
        listing_error=tally.error,
        is_link=True,
    )


def relist(candidate: Candidate) -> Candidate:
    list_entries = list_linked if candidate.is_link else list_candidate
    listed = list_entries(candidate.run, candidate.key, candidate.name, candidate.entries)
    return replace(listed, declared=candidate.declared) if candidate.declared else listed


def _visit(
    run: str,
    name: str,
    tally: _Tally,
    links: list[str],
    depth: int,
    stat_of: Callable[[str], os.stat_result] = os.lstat,
) -> None:
    path = f"{run}/{name}"
    try:
        info = stat_of(path)
        if info.st_ctime > tally.changed:
            tally.changed = info.st_ctime
        is_folder = stat.S_ISDIR(info.st_mode)
        if info.st_nlink > 1 and not is_folder:
            tally.shared.append(SharedInode(info.st_ino, info.st_nlink, info.st_blocks * 512))
        else:
            tally.bytes += info.st_blocks * 512
            tally.inodes += 1
        if is_folder:
            tally.is_folder = True
            children = os.listdir(path)
            if depth > _MAX_DEPTH or tally.inodes + len(children) > MAX_MEMBERS:
                message = f"has more than {MAX_MEMBERS} files, or folders more than {_MAX_DEPTH} deep"
                tally.error = Finding(FindingCode.OVER_LIMIT, name, message, State.UNREADABLE)
                return
            for child in children:
                _visit(run, f"{name}/{child}", tally, links, depth + 1)
            return
        if stat.S_ISLNK(info.st_mode):
            links.append(path)
            info = os.stat(path)
        if stat.S_ISREG(info.st_mode):
            tally.members.append(Member(name, info.st_size, info.st_mtime_ns, info.st_ino))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            tally.error = io_finding(name, error)
