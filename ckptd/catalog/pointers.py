"""Which checkpoints a trainer's symlinks and pointer files name."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from ckptd.discover.pointer_files import mentions
from ckptd.errors import Damaged
from ckptd.formats.small import read_small
from ckptd.layouts.access import access_for_copy, access_of
from ckptd.layouts.layout import layouts
from ckptd.model.files import Candidate, Listing
from ckptd.model.reasons import Reason, Why
from ckptd.names.kinds import is_named_best, is_named_latest
from ckptd.names.parser import RANK_OR_SHARD, track_of
from ckptd.names.reading import pointer_names

_TRACKER_BYTES = 1 << 20
# Stands for the private part of a link's path, which its target's index must not give away.
_UNNAMED = "..."


def linked_entries(listings: Iterable[Listing]) -> dict[Path, dict[str, str]]:
    """Return, by folder, the entries that some symlink leads into, each with that link's relative path."""
    linked: dict[Path, dict[str, str]] = defaultdict(dict)
    closed_folder = cache(_closed_folder)
    for listing in listings:
        for link, target in listing.links:
            closed = closed_folder(os.path.dirname(link), os.path.dirname(target))
            inner, shown = Path(target), f"{closed}/{_UNNAMED}" if closed else link
            for folder in inner.parents:
                if link.startswith(f"{inner}/"):
                    break
                linked[folder].setdefault(inner.name, os.path.relpath(shown, folder))
                inner = folder
    return linked


def named_part(link: Path) -> Path:
    """Return the link or, if `linked_entries` has hidden its name, the private folder that holds it."""
    return link.parent if link.name == _UNNAMED else link


def _closed_folder(links_folder: str, targets_folder: str) -> Path | None:
    """Return the first folder on the way to a link that some reader of its target may not look into."""
    home, target = Path(links_folder), Path(targets_folder)
    with suppress(OSError):
        for folder in reversed((home, *home.parents)):
            if not target.is_relative_to(folder) and not (access := access_of(folder)).is_public:
                readers = access_for_copy([target], folder)
                if readers.owner != access.owner or readers.limited_to(access) != readers:
                    return folder
    return None


def linked_in_run(listing: Listing, linked: dict[Path, dict[str, str]]) -> dict[str, str]:
    """Return a run's part of `linked_entries`, with the folders in its state under names like `guard/ID`."""
    if not linked:
        return {}
    found = dict(linked.get(listing.path, {}))
    for side in listing.side_folders:
        prefix = os.path.relpath(side, listing.path)
        found |= {f"{prefix}/{name}": link for name, link in linked.get(side, {}).items()}
    if listing.state in linked:
        for kind in linked[listing.state]:
            found |= {f"{kind}/{name}": link for name, link in linked.get(listing.state / kind, {}).items()}
    return found


def pointed_at(listing: Listing, linked: dict[str, str]) -> dict[str, list[Reason]]:
    """Return, by key, a reason for each link, pointer or index that names a checkpoint."""
    # Guard copies, quarantined checkpoints and exports come under their keys already.
    reasons = {key: [_linked_from(link)] for key, link in linked.items() if "/" in key}
    for key, why in listing.kept:
        reasons.setdefault(key, []).append(Why.POINTED_AT.reason(why))
    best = listing.trainer_index.best if listing.trainer_index else ()
    # In a copy of a run, an absolute link still leads to the original.
    outward = {
        os.path.basename(link): target
        for link, target in listing.links
        if os.path.dirname(link) == str(listing.path) and not target.startswith(f"{listing.path}/")
    }
    if not (linked or listing.pointer_texts or outward or listing.ignored_entries) and best == ():
        return reasons

    def reasons_for(candidate: Candidate) -> Iterator[Reason]:
        yield from (_linked_from(linked[entry]) for entry in candidate.entries if entry in linked)
        if best is None:
            yield Why.POINTED_AT.reason("the trainer's index cannot be read, and may call it best")
        elif candidate.entries[0] in best:
            yield Why.POINTED_AT.reason("the trainer's index calls it best")
        for entry in sorted(set(listing.ignored_entries).intersection(candidate.entries)):
            yield Why.POINTED_AT.reason(f"its file {entry} is ignored")
        for link, target in outward.items():
            if link not in listing.pointer_texts and pointer_names(target, candidate):
                yield Reason(Why.POINTED_AT, f"{link} names it", link)
        for file, content in listing.pointer_texts.items():
            if content is None:
                yield Reason(Why.POINTED_AT, f"{file} cannot be read, and may name it", file)
            elif mentions(file, content, candidate):
                yield Reason(Why.POINTED_AT, f"{file} names it", file)

    for candidate in listing.candidates:
        if found := [*reasons.get(candidate.key, ()), *reasons_for(candidate)]:
            reasons[candidate.key] = list(dict.fromkeys(found))
    return reasons


def _linked_from(link: str) -> Reason:
    return Reason(Why.POINTED_AT, f"{link} links to it", link)


def called_latest(listing: Listing) -> set[str]:
    """Return the keys of the checkpoints that a link or pointer with a name like `latest` names."""
    links = ((link, target) for link, target in listing.links if os.path.dirname(link) == str(listing.path))
    pointers = {os.path.basename(link): target for link, target in links} | listing.pointers
    contents = [text for name, text in pointers.items() if text and is_named_latest(name)]
    return {
        candidate.key
        for text in contents
        for candidate in listing.candidates
        if pointer_names(text, candidate)
    }


def repointed(listing: Listing, bad: Candidate, good: Candidate, path: str) -> dict[str, tuple[str, str]]:
    """Return the old and new content of each pointer to `bad`, if it is to name `good` at `path`."""
    run, pointers = listing.path, {}
    for link, target in listing.links:
        name = os.path.basename(link)
        if (
            Path(link).parent == run
            and not is_named_best(name)
            and os.path.relpath(target, run) in bad.entries
            and name not in listing.pointer_texts
        ):
            pointers[name] = os.readlink(link), path
    for name, content in listing.pointers.items():
        if content and not is_named_best(name) and pointer_names(content, bad):
            old, last = (
                os.fsdecode(read_small(run / name, _TRACKER_BYTES)),
                content.rstrip("/").rpartition("/")[2],
            )
            if content.isdigit():
                new = str(good.name.counter or 0)
            elif RANK_OR_SHARD.search(name):  # each rank follows a pointer of its own
                new = next((entry for entry in good.entries if track_of(entry) == track_of(last)), path)
            else:
                new = path if last in bad.entries else os.path.splitext(path)[0]
            pointers[name] = old, new.join(old.rsplit(last, 1))
    return pointers


def recopied(listing: Listing, bad: Candidate, good: Candidate, is_named: bool) -> dict[str, tuple[str, str]]:
    """Return the old and new content of each tracker that the trainer has copied out of `bad`.

    The content is binary, and is decoded as a file name is. `is_named` says that a text pointer names `bad`,
    so that the tracker is taken to name it too. Raises Damaged if `good` has no file to replace it with.
    """
    found = {}
    for name, inside in filter(None, (layout.copied_tracker for layout in layouts())):
        old, own, new = (
            _small_file(listing.path / file)
            for file in (name, f"{bad.entries[0]}/{inside}", f"{good.entries[0]}/{inside}")
        )
        if old is None or old == new or not (is_named or old == own):
            continue
        if new is None:
            raise Damaged(
                f"{listing.path / name} would go on naming {bad.entries[0]}, and {good.entries[0]} has no "
                f"{inside} to replace it with; remove it"
            )
        found[name] = os.fsdecode(old), os.fsdecode(new)
    return found


def _small_file(path: Path) -> bytes | None:
    is_small = path.is_file() and path.stat().st_size <= _TRACKER_BYTES
    return read_small(path, _TRACKER_BYTES) if is_small else None
