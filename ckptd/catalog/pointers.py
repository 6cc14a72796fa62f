"""Which saves a trainer's symlinks and pointer files name."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ckptd.model.files import Candidate, Listing


def linked_entries(listings: Iterable[Listing]) -> dict[Path, dict[str, str]]:
    """By folder, the entries that some symlink leads into, each with the reason to keep it."""
    linked: dict[Path, dict[str, str]] = defaultdict(dict)
    for listing in listings:
        for link, target in listing.links:
            inner = Path(target)
            for folder in inner.parents:
                if link.startswith(f"{inner}/"):
                    break
                linked[folder].setdefault(inner.name, f"{os.path.relpath(link, folder)} links to it")
                inner = folder
    return linked


def pointer_names(content: str, candidate: Candidate) -> bool:
    """A pointer file holds a path, a name with or without its suffix, or a step."""
    if content.isascii() and content.isdigit() and len(content) < 19:
        return int(content) in (candidate.name.step, candidate.name.number, candidate.name.epoch)
    parts = content.split("/")
    return any(entry in parts or os.path.splitext(entry)[0] == parts[-1] for entry in candidate.entries)


def pointed_at(listing: Listing, linked: dict[str, str]) -> dict[str, str]:
    """By key, the reason to keep each save that something names."""
    reasons = {}
    for candidate in listing.candidates if linked or listing.pointers else ():
        for entry in linked.keys() & candidate.entries:
            reasons[candidate.key] = linked[entry]
        for file, content in listing.pointers.items():
            if content is None:
                reasons[candidate.key] = f"{file} cannot be read, and may name it"
            elif content and pointer_names(content, candidate):
                reasons[candidate.key] = f"{file} names it"
    return reasons


def repointed(listing: Listing, bad: Candidate, good: Candidate, path: str) -> dict[str, tuple[str, str]]:
    """The old and new content of each pointer to `bad`, if it is to name `good` at `path`."""
    run, pointers = listing.path, {}
    for link, target in listing.links:
        name = os.path.basename(link)
        if Path(link).parent == run and "best" not in name and os.path.relpath(target, run) in bad.entries:
            pointers[name] = os.readlink(link), path
    for name, content in listing.pointers.items():
        if content and "best" not in name and pointer_names(content, bad):
            old, last = os.fsdecode((run / name).read_bytes()), content.rstrip("/").rpartition("/")[2]
            if content.isdigit():
                new = str(_number_of(good))
            else:
                new = path if last in bad.entries else os.path.splitext(path)[0]
            pointers[name] = old, new.join(old.rsplit(last, 1))
    return pointers


def _number_of(save: Candidate) -> int:
    return next(n for n in (save.name.step, save.name.number, save.name.epoch, 0) if n is not None)
