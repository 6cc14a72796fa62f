"""Finds the runs below a mirror's URL."""

from typing import NamedTuple

from ckptd.errors import UsageError
from ckptd.layouts.scan import parse_entry
from ckptd.mirror.parallel import in_parallel
from ckptd.mirror.records import RunMirror
from ckptd.mirror.stores import open_store
from ckptd.model.mirror import MIRROR_FOLDER, MirrorListing, MirrorPlace

MOST_FOLDERS = 10_000
_THREADS = 16
_PATIENCE_S = 60.0


class MirrorContents(NamedTuple):
    """What lies below a URL, by the paths from it."""

    runs: dict[str, MirrorListing]
    foreign: list[str]  # what is named like a checkpoint, but was not put there by ckptd


def list_mirror(place: MirrorPlace) -> MirrorContents:
    """List every run. Raises MirrorUnreachable, so that an empty answer is always the store's own."""
    store, level, count = open_store(place.root), [""], 0
    runs, foreign = [], []
    while level:
        if (count := count + len(level)) > MOST_FOLDERS:
            raise UsageError(f"{place} has more than {MOST_FOLDERS} folders; give the URL of fewer runs")
        found = in_parallel(
            lambda folder, _: store.children(place.below(folder).run), level, _THREADS, patience=_PATIENCE_S
        )
        parents, level = level, []
        for parent, (objects, folders) in zip(parents, found, strict=True):
            runs += [parent] if MIRROR_FOLDER in folders else []
            below = [name for name in folders if name != MIRROR_FOLDER and _may_hold_runs(name)]
            level += [f"{parent}/{name}".lstrip("/") for name in below]
            named = [name for name in (*objects, *below) if parse_entry(name, name not in objects)]
            foreign += [f"{parent}/{name}".lstrip("/") for name in named]
    listings = in_parallel(lambda run, _: RunMirror(place.below(run)).listing(), runs, 4)
    foreign = [path for path in foreign if not any(f"{run}/".startswith(f"{path}/") for run in runs)]
    return MirrorContents(dict(zip(runs, listings, strict=True)), sorted(foreign))


def _may_hold_runs(name: str) -> bool:
    """Whether a scan would enter it. An escaped key may stand for any text, and must not lead elsewhere."""
    return not (name.startswith(".") or name == "lost+found" or "/" in name or "\0" in name)
