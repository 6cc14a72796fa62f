"""Gives the entries of one save one name, whatever their rank and whichever trainer wrote them."""

import functools

from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.layouts.layout import layouts
from ckptd.model.files import CheckpointName
from ckptd.names.parser import RANK_OR_SHARD, parse
from ckptd.names.reading import counter_among, read_name


@functools.lru_cache(maxsize=32768)
def usual_spelling(entry: str, is_folder: bool) -> str:
    for layout in layouts():
        if layout.usual_spelling and (spelled := layout.usual_spelling(entry, is_folder)):
            return spelled
    return entry if is_folder else RANK_OR_SHARD.sub("", DATA_SUFFIX.sub(".index", entry))


@functools.lru_cache(maxsize=32768)
def save_name(entry: str, is_folder: bool) -> CheckpointName | None:
    """Return what an entry's name says, if that alone shows it to be a save."""
    name = parse(usual_spelling(entry, is_folder), is_folder)
    save = read_name(name, counter_among([name]))
    return None if save.is_inferred or entry.startswith(".") else save
