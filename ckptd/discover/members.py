"""The files of one save, with their fingerprint."""

import errno
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from ckptd.discover.spelling import save_name
from ckptd.formats.defects import io_finding
from ckptd.layouts.model_files import belonging_to_the_model
from ckptd.layouts.sidecars import names_in
from ckptd.model.files import (
    DEFAULT_SERIES,
    Candidate,
    CheckpointName,
    Footprint,
    Member,
    Naming,
    SharedInode,
)
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.structs import replace
from ckptd.names.parser import model_of

MAX_MEMBERS = 200_000
_MAX_DEPTH = 16
_OVER_LIMIT = f"has more than {MAX_MEMBERS} files, or folders more than {_MAX_DEPTH} deep"


def list_candidate(
    run: Path,
    key: str,
    name: CheckpointName,
    entries: tuple[str, ...],
    links: list[str] | None = None,
    is_link: bool = False,
) -> Candidate:
    """Stat everything under `entries`. The symlinks met on the way are added to `links`.

    With `is_link`, the entries themselves are symlinks, and what they lead to takes no room in the run.
    This is most of the cost of a scan, so it is one loop over local variables.
    """
    members, shared, prefix = [], [], f"{run}/"
    size = inodes = 0
    changed, is_folder, problem = 0.0, False, None
    waiting = list(entries)
    while waiting:
        file = waiting.pop()
        try:
            info = os.stat(prefix + file) if is_link and file in entries else os.lstat(prefix + file)
            kind = stat.S_IFMT(info.st_mode)
            if info.st_ctime > changed:
                changed = info.st_ctime
            if info.st_nlink > 1 and kind != stat.S_IFDIR:
                shared.append(SharedInode(info.st_ino, info.st_nlink, info.st_blocks * 512))
            else:
                size += info.st_blocks * 512
                inodes += 1
            if kind == stat.S_IFLNK:
                if links is not None:
                    links.append(prefix + file)
                info = os.stat(prefix + file)
            if stat.S_ISREG(info.st_mode):
                members.append(Member(file, info.st_size, info.st_mtime_ns, info.st_ino))
            elif kind == stat.S_IFDIR:
                is_folder, children = True, names_in(prefix + file)
                if (
                    file.count("/") - entries[0].count("/") > _MAX_DEPTH
                    or inodes + len(children) > MAX_MEMBERS
                ):
                    problem = Finding(FindingCode.OVER_LIMIT, file, _OVER_LIMIT, State.UNREADABLE)
                else:
                    waiting += [f"{file}/{child}" for child in children]
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                problem = io_finding(file, error)
    if name.is_final and is_folder:  # people work in such a folder, and leave private things there
        wanted = belonging_to_the_model(run, (member.name for member in members))
        members = [member for member in members if member.name in wanted]
    members.sort()
    footprint = Footprint() if is_link else Footprint(size, inodes, tuple(shared))
    return Candidate(
        run, key, name, entries, is_folder, tuple(members), changed, footprint, problem, None, is_link
    )


def lone_candidate(path: Path) -> Candidate:
    """Return the path as a checkpoint by itself, with its shards if it is their index."""
    name = save_name(path.name, path.is_dir()) or CheckpointName(DEFAULT_SERIES, Naming.FIXED)
    entries = [path.name]
    if path.name.endswith(".index.json"):
        entries = sorted(file for file in os.listdir(path.parent) if model_of(file) == model_of(path.name))
    return list_candidate(path.parent, path.name, replace(name, naming=Naming.FIXED), tuple(entries))


def joined(parts: Sequence[Candidate], series: str, has_parts: bool) -> Candidate:
    """Return one candidate with the entries of all. The first gives it its name."""
    main, is_link = parts[0], any(part.is_link for part in parts)
    is_stepped = main.name.naming is Naming.NUMBERED and any(p.name.naming is Naming.STEPPED for p in parts)
    entries = tuple(entry for part in sorted(parts, key=lambda p: not p.is_folder) for entry in part.entries)
    footprints = [] if is_link else [part.footprint for part in parts]
    return replace(
        main,
        key=entries[0],
        name=replace(
            main.name,
            series=series,
            naming=Naming.STEPPED if is_stepped else main.name.naming,
            metrics=tuple(score for part in reversed(parts) for score in part.name.metrics),
            is_inferred=all(part.name.is_inferred for part in parts),
            has_parts=has_parts,
        ),
        entries=entries,
        is_folder=any(part.is_folder for part in parts),
        members=tuple(sorted(member for part in parts for member in part.members)),
        changed=max(part.changed for part in parts),
        footprint=Footprint(
            sum(footprint.bytes for footprint in footprints),
            sum(footprint.inodes for footprint in footprints),
            tuple(shared for footprint in footprints for shared in footprint.shared),
        ),
        listing_error=next(filter(None, (part.listing_error for part in parts)), None),
        is_link=is_link,
    )


def relist(candidate: Candidate) -> Candidate:
    """Return the candidate with its files as they are now."""
    listed = list_candidate(
        candidate.run, candidate.key, candidate.name, candidate.entries, is_link=candidate.is_link
    )
    return replace(listed, declared=candidate.declared, original_names=candidate.original_names)
