"""Names all of a save that an export of its model does not hold."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.roles import tensors_by_path
from ckptd.formats.tensors import OpaqueTensor, Tensor, parts_of
from ckptd.formats.values import mapping, tensors_under
from ckptd.layouts.inventory import inventory_of, links_in
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.weights import WeightSet


def left_out_of(
    parsed: ParsedCheckpoint, sets: Sequence[WeightSet], copied: Collection[Path], config_key: str | None
) -> list[str]:
    """Return its other files and links, and the other entries of the files that hold these weights."""
    exported = {part for weights in sets for tensor in weights.tensors.values() for part in parts_of(tensor)}
    holders = {file for weights in sets for file in (weights.file, *weights.files)}
    used = {*copied, *(part.record.path for part in exported), *map(parsed.path, holders)}
    entries = (
        name
        for file, contents in parsed.contents.items()
        if file in holders
        for name in _other_entries(contents.tree, exported, config_key)
    )
    files = (file for file in parsed.files if parsed.path(file) not in used)
    inside = f"{parsed.candidate.entries[0]}/"
    links = (name.removeprefix(inside) for name in links_in(inventory_of(parsed.candidate)))
    return list(dict.fromkeys([*entries, *files, *links]))


def _other_entries(tree: object, exported: set[Tensor], config_key: str | None) -> Iterator[str]:
    """Yield the keys under which nothing was exported and, under the others, each tensor that is left."""
    for key, value in mapping(tree).items():
        parts = tensors_under(value, [limits.PATHS])
        if exported.isdisjoint(parts):
            yield from [str(key)] if key != config_key else []
        elif not exported.issuperset(parts):
            for name, tensor in tensors_by_path(value).items():
                if isinstance(tensor, OpaqueTensor) or not exported.issuperset(parts_of(tensor)):
                    yield f"{key}.{name}"
