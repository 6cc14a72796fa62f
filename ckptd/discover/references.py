"""Where symlinks and pointer files lead, so that their targets can be protected."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.discover.pointer_files import paths_in

_MOST_HOPS = 40
_MOST_SUBFOLDERS = 100


def link_targets(links: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each link with every link that it passes through, and last with where it ends."""
    for link in sorted(set(links)):
        hops: list[str] = []
        current, end = link, os.path.realpath(link)
        with suppress(OSError):
            while len(hops) < _MOST_HOPS:
                folder, name = os.path.split(os.path.join(os.path.dirname(current), os.readlink(current)))
                hops.append(os.path.normpath(os.path.join(folder, name)))
                current = os.path.normpath(os.path.join(os.path.realpath(folder), name))
                hops.append(current)
        yield from ((link, hop) for hop in dict.fromkeys(hops) if hop != end)
        yield link, end


def pointer_targets(
    folder: Path, pointers: Mapping[str, str | None], subfolders: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield each pointer file with what it names elsewhere, as `best.txt` above `checkpoints/` does."""
    for name, content in pointers.items():
        if not content or "\0" in content:
            continue
        paths = paths_in(name, content)
        names = dict.fromkeys(os.path.basename(path.rstrip("/")) for path in paths)
        below = (
            f"{folder}/{subfolder}/{last}" for subfolder in subfolders[:_MOST_SUBFOLDERS] for last in names
        )
        above = (f"{folder.parent}/{last}" for last in names if not os.path.lexists(folder / last))
        places = filter(os.path.exists, (*(os.path.join(folder, path) for path in paths), *below, *above))
        for target in dict.fromkeys(map(os.path.realpath, places)):
            if os.path.dirname(target) != str(folder):
                yield f"{folder}/{name}", target
