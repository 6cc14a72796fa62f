"""Tells a cache of numbered files, such as a dataset's features, from a series of checkpoints."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ckptd.discover.entries import Kind
from ckptd.discover.members import list_candidate
from ckptd.discover.probes import opened
from ckptd.model.files import DEFAULT_SERIES, CheckpointName, Naming

# Fewer are quick enough to open one by one.
_FEWEST = 1000
_LEFT_AT_EACH_END = 3


def cached_items(folder: Path, kinds: Mapping[str, Kind]) -> set[str]:
    """Return the files that a scan may leave out, where very many have only a number for a name.

    The first, the last and the largest are opened. Each must be whole, and hold neither weights nor moments.
    A few are never left out, so that the scan judges the folder as it would a small one.
    """
    by_suffix: dict[str, list[str]] = defaultdict(list)
    for name, kind in kinds.items() if len(kinds) >= _FEWEST else ():
        stem, _, suffix = name.partition(".")
        if kind == "file" and stem.isdecimal():
            by_suffix[suffix].append(name)
        elif re.search(r"\d", name):
            return set()  # it may be a save, and the numbered files its parts
    groups = [sorted(names, key=lambda name: (len(name), name)) for names in by_suffix.values()]
    if all(len(names) >= _FEWEST and _are_no_models(folder, names) for names in groups):
        return {name for names in groups for name in names[_LEFT_AT_EACH_END:-_LEFT_AT_EACH_END]}
    return set()


def _are_no_models(folder: Path, in_order: list[str]) -> bool:
    series = CheckpointName(DEFAULT_SERIES, Naming.NUMBERED)

    def is_no_model(name: str) -> bool:
        found = opened(list_candidate(folder, name, series, (name,)))
        return found is not None and not (found.description.has_weights or found.description.resumable)

    with suppress(OSError):
        # The last may still be being written, so the one before it can stand in.
        is_data = is_no_model(in_order[0]) and any(map(is_no_model, in_order[:-3:-1]))
        return is_data and is_no_model(max(in_order, key=lambda name: os.stat(f"{folder}/{name}").st_size))
    return False
