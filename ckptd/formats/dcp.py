"""Reads torch.distributed.checkpoint: a `.metadata` pickle that points at torch zips inside shard files."""

import io
import itertools
import os
import struct
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.formats import limits
from ckptd.formats.defects import Defect, Malformed, Missing, OverLimit, Truncated, Unsupported
from ckptd.formats.tensors import AnyTensor, Contents, OpaqueTensor, Record, Shape, ShardedTensor, Tensor
from ckptd.formats.torch_pickle import TorchPickle, checked_shape
from ckptd.formats.torch_zip import read_torch_zip
from ckptd.formats.values import attributes, mapping, sequence
from ckptd.formats.window import Window, opened

_SPLIT_AXES = 8


class _Item(NamedTuple):
    """One torch zip in a shard file. `corner` is where it starts in its tensor, or None for other values."""

    offset: int
    length: int
    name: str
    corner: Shape | None


class _Table:
    """What the metadata files list: the items of each shard, and the shape and key path of each name."""

    def __init__(self) -> None:
        self.items: dict[str, set[_Item]] = defaultdict(set)
        self.shapes: dict[str, Shape | None] = {}
        # The size of each piece by its corner. A tensor subclass does not show its own.
        self.piece_sizes: dict[str, dict[Shape, Shape]] = defaultdict(dict)
        self.key_paths: dict[str, tuple[str | int, ...]] = {}


def read_dcp(metadata_files: list[Path], present: Collection[str]) -> Contents:
    """Parse a distributed checkpoint from its metadata files.

    There is one metadata file, or one for each rank where the save used no collectives. `present` names the
    files beside the metadata. No other path that the metadata names is ever opened.
    """
    table = _Table()
    for path in metadata_files:
        with _defects_attributed_to(path), opened(path) as fd:
            size = os.fstat(fd).st_size
            _add_metadata(TorchPickle(path).read(io.BufferedReader(Window(fd, 0, size)), size), table)

    # The last one, since its name shows how many ranks there were.
    if absent := [shard for shard in table.items if shard not in present and "/" not in shard]:
        with _defects_attributed_to(
            metadata_files[0].parent / max(absent, key=lambda name: (len(name), name))
        ):
            raise Missing("is missing, though .metadata names it")

    records: list[Record] = []
    pieces: dict[str, dict[Shape | None, object]] = defaultdict(dict)
    for shard, items in sorted(table.items.items()):
        path = metadata_files[0].parent / shard
        if "/" in shard:
            raise Unsupported(f"keeps a shard outside its own folder: {shard!r}")
        with _defects_attributed_to(path):
            for item, contents in _read_shard(path, sorted(items, key=lambda item: item.offset)):
                pieces[item.name][item.corner] = contents.tree
                records += contents.records

    tree: dict[Any, Any] = {}
    for name, shape in table.shapes.items():
        if shape is None:
            value = pieces[name].get(None)
        else:
            value = _sharded_tensor(name, shape, pieces[name], table.piece_sizes[name])
        _set_nested(tree, table.key_paths.get(name) or (name,), value)
    return Contents("dcp", tree, records)


def read_lone_shard(path: Path) -> Contents:
    """Parse a shard without the metadata, which another node may have. Its tree is a list of its items."""
    items: list[Contents] = []
    with opened(path) as fd:
        end = os.fstat(fd).st_size
        while end:  # each zip's directory says where that zip starts
            try:
                start = min(entry.header_offset for entry in zipfile.ZipFile(Window(fd, 0, end)).infolist())
            except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
                raise Truncated(f"has no whole item that ends at byte {end}") from None
            if not 0 <= start < end:
                raise Malformed(f"has a damaged item that ends at byte {end}")
            items.append(read_torch_zip(path, Window(fd, start, end - start)))
            end = start
    return Contents("dcp", [item.tree for item in items], [r for item in items for r in item.records])


@contextmanager
def _defects_attributed_to(path: Path) -> Iterator[None]:
    """Attribute to `path` any defect that is raised inside and has no path yet."""
    try:
        yield
    except Defect as defect:
        defect.path = defect.path or path
        raise


def _add_metadata(metadata: object, table: _Table) -> None:
    """Add the contents of one metadata file to `table`."""
    fields = attributes(metadata)
    try:
        for name, entry in fields["state_dict_metadata"].items():
            size = attributes(entry).get("size")
            table.shapes[str.__str__(name)] = None if size is None else checked_shape(size)
            for chunk in map(attributes, sequence(attributes(entry).get("chunks"))):
                table.piece_sizes[name][checked_shape(chunk["offsets"])] = checked_shape(chunk["sizes"])
        for index, info in fields["storage_data"].items():
            index, info = attributes(index), attributes(info)
            if info.get("transform_descriptors"):
                raise Unsupported("describes compressed or otherwise transformed shards")
            name = str.__str__(index["fqn"])
            corner = None if table.shapes[name] is None else checked_shape(index["offset"])
            offset, length = checked_shape((info["offset"], info["length"]))
            table.items[str.__str__(info["relative_path"])].add(_Item(offset, length, name, corner))
    except (AttributeError, KeyError, TypeError) as error:
        raise Malformed(f"is not the metadata of a distributed checkpoint ({type(error).__name__})") from None
    for name, keys in mapping(fields.get("planner_data")).items():
        if len(sequence(keys)) <= limits.NESTING and all(type(key) in (str, int) for key in sequence(keys)):
            table.key_paths[name] = tuple(sequence(keys))


def _read_shard(path: Path, items: list[_Item]) -> Iterator[tuple[_Item, Contents]]:
    with opened(path) as fd:
        size, needed = os.fstat(fd).st_size, items[-1].offset + items[-1].length
        if os.pread(fd, 9, 0)[4:] == b"\0\0\0\0{":
            raise Unsupported("is a shard in safetensors form, which .metadata gives no positions for")
        if size < needed:
            raise Truncated(f"is cut short: it has {size} bytes and .metadata needs {needed}")
        ends = [0, *(item.offset + item.length for item in items)]
        if size > needed or any(item.offset != end for item, end in zip(items, ends, strict=False)):
            raise Missing(
                f"does not belong to this .metadata, which accounts for {needed} of its {size} bytes"
            )
        for item in items:
            contents = read_torch_zip(path, Window(fd, item.offset, item.length))
            for record in contents.records:
                record.name = item.name
            yield item, contents


def _sharded_tensor(
    name: str, shape: Shape, found: dict[Shape | None, object], listed_sizes: dict[Shape, Shape]
) -> AnyTensor:
    pieces = [(corner or (), piece) for corner, piece in found.items() if isinstance(piece, Tensor)]
    opaque = [(corner or (), piece) for corner, piece in found.items() if isinstance(piece, OpaqueTensor)]
    if len(pieces) + len(opaque) < len(found):
        raise Unsupported(f"has pieces of {name} that are not tensors")
    boxes = [(corner, piece.shape) for corner, piece in pieces]
    boxes += [(corner, listed_sizes.get(corner, ())) for corner, _ in opaque]
    if any(len(corner) != len(shape) or len(sizes) != len(shape) for corner, sizes in boxes):
        raise Malformed(f"has pieces of {name} with the wrong number of dimensions")
    if not boxes or not _cover_exactly(shape, boxes):
        raise Missing(f"lists pieces of {name} that do not tile it: a rank is missing, or from another save")
    if opaque:
        parts = (*(piece for _, piece in pieces), *(part for _, piece in opaque for part in piece.parts))
        return OpaqueTensor(opaque[0][1].what, parts, any(piece.has_no_data for _, piece in opaque))
    if len({piece.dtype for _, piece in pieces}) > 1:
        raise Malformed(f"has pieces of {name} with different dtypes")
    if len(pieces) == 1:
        return pieces[0][1]
    return ShardedTensor(pieces[0][1].dtype, shape, shape, tuple(pieces))


def _cover_exactly(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Return True if the boxes cover the shape with no gap and no overlap.

    That is so exactly when their corners, counted with alternating signs, cancel those of the shape.
    """
    boxes = [(corner, sizes) for corner, sizes in boxes if 0 not in sizes]
    if 0 in shape:
        return not boxes
    axes = [a for a in range(len(shape)) if any((at[a], sizes[a]) != (0, shape[a]) for at, sizes in boxes)]
    if len(axes) > _SPLIT_AXES:
        raise OverLimit(f"has a tensor that is split along more than {_SPLIT_AXES} axes")
    signs: Counter[Shape] = Counter()
    for weight, (corner, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        for far in itertools.product((0, 1), repeat=len(axes)):
            point = tuple(corner[axis] + side * sizes[axis] for axis, side in zip(axes, far, strict=True))
            signs[point] += weight * (-1) ** sum(far)
    return not any(signs.values())


def _set_nested(tree: dict[Any, Any], keys: tuple[str | int, ...], value: object) -> None:
    """Set `value` at the path `keys` in a tree of dictionaries."""
    for key in keys[:-1]:
        tree = tree.setdefault(key, {})
        if not isinstance(tree, dict):
            raise Malformed(f"uses {key} both as a value and as a group")
    tree[keys[-1]] = value
