"""Finds the runs below a mirror's URL."""

import posixpath
from typing import NamedTuple

from ckptd.discover.spelling import save_name
from ckptd.errors import UsageError
from ckptd.mirror.remote.connect import open_store
from ckptd.mirror.remote.parallel import STALLED_S, in_parallel
from ckptd.mirror.remote.records import RunMirror
from ckptd.model.mirror import MIRROR_FOLDER, MirrorListing, MirrorPlace

MOST_FOLDERS = 10_000
_OWN_PARTS = {"records", "saves"}
_THREADS = 16
_PATIENCE_S = 60.0


class MirrorContents(NamedTuple):
    """What lies below a URL, by the paths from it."""

    runs: dict[str, MirrorListing]
    foreign: list[str]  # what is named like a checkpoint, but was not put there by ckptd
    unrecorded: list[str]  # the folders of saves, in runs that have lost all their commits


def list_mirror(place: MirrorPlace) -> MirrorContents:
    """List every run. Raises MirrorUnreachable, so that an empty answer is always the store's own."""
    names, foreign = _find_runs(place)
    mirrors = {name: RunMirror(place.below(name)) for name in names or [""]}
    # Even if no run was found, one is listed, which makes the store prove that it has nothing.
    listings = in_parallel(lambda mirror, _: mirror.listing(), list(mirrors.values()), 4, patience=STALLED_S)
    runs = dict(zip(names, listings, strict=False))
    return MirrorContents(
        runs=runs,
        foreign=sorted(path for path in foreign if not any(f"{run}/".startswith(f"{path}/") for run in runs)),
        unrecorded=[
            posixpath.join(name, MIRROR_FOLDER, "saves", folder)
            for name, listing in runs.items()
            for folder in mirrors[name].unrecorded_saves(listing)
        ],
    )


def _find_runs(place: MirrorPlace) -> tuple[list[str], list[str]]:
    """Return the paths of the runs, and those of the other entries that are named like checkpoints."""
    store, level, count = open_store(place.root), [""], 0
    runs, foreign = [], []
    while level:
        if (count := count + sum(not path.endswith(MIRROR_FOLDER) for path in level)) > MOST_FOLDERS:
            raise UsageError(f"{place} has more than {MOST_FOLDERS} folders; give the URL of fewer runs")
        found = in_parallel(
            lambda folder, _: store.children(place.below(folder).run), level, _THREADS, patience=_PATIENCE_S
        )
        parents, level = level, []
        for parent, (objects, folders) in zip(parents, found, strict=True):
            above, name = posixpath.split(parent)
            # A folder of that name without these parts is a user's own, and may be a run.
            own_parts = _OWN_PARTS.intersection(folders) if name == MIRROR_FOLDER else set()
            runs += [above] if own_parts else []
            below = [name for name in folders if name not in own_parts and _may_hold_runs(name)]
            level += [f"{parent}/{name}".lstrip("/") for name in below]
            named = [name for name in (*objects, *below) if save_name(name, name not in objects)]
            foreign += [f"{parent}/{name}".lstrip("/") for name in named]
    return runs, foreign


def _may_hold_runs(name: str) -> bool:
    """Whether a scan would enter it. An escaped key may stand for any text, and must not lead elsewhere."""
    return not (name.startswith(".") or name == "lost+found" or "/" in name or "\0" in name)
