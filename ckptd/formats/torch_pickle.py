"""Reads the pickle inside a torch file, zip or legacy, whose tensors point at storages."""

import functools
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from ckptd.formats import dtypes, limits
from ckptd.formats.defects import Malformed, OverLimit, Unsupported
from ckptd.formats.dtypes import DType
from ckptd.formats.pickles import Global, Instance, read_pickle
from ckptd.formats.tensors import OpaqueTensor, Record, Shape, Tensor
from ckptd.formats.values import tensors_under
from ckptd.model.structs import replace

_META = "_rebuild_meta_tensor_no_storage"
_STRIDED = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"}
_WRAPPERS = {"_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor"}
_IRREGULAR = {
    "_rebuild_qtensor": "a quantized tensor",
    "_rebuild_sparse_tensor": "a sparse tensor",
    "_rebuild_nested_tensor": "a nested tensor",
    "_rebuild_njt": "a nested tensor",
    _META: "a meta tensor, which has no data",
    "_rebuild_device_tensor_from_numpy": "a tensor held inside the pickle",
    "_rebuild_xla_tensor": "a tensor held inside the pickle",
    "_rebuild_wrapper_subclass": "a tensor subclass",
    "UninitializedParameter": "an uninitialized parameter",
    "UninitializedBuffer": "an uninitialized buffer",
}

_REBUILD, _ORDERED_DICT = Global("torch._utils", "_rebuild_tensor_v2"), Global("collections", "OrderedDict")
_GET, _PUT, _INT = rb"(?:h.|j....)", rb"(?:q.|r....)", rb"(?:K.|M..|J....)"
_TUPLE = rb"(\)|%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)%b?" % (_INT, _INT, _INT, _INT, _PUT)
# What torch.save writes for a plain tensor with a storage of its own, from after the first mark.
_TENSOR = re.compile(
    rb"\((%b)(%b)X(.)\0\0\0(\d+)(%b)%b(%b)t%bQ" % (_GET, _GET, _PUT, _GET, _INT, _PUT)  # the storage
    + rb"(%b)%b%b[\x88\x89]" % (_INT, _TUPLE, _TUPLE)  # the offset, shape, stride and requires_grad
    + rb"(%b)\)R%bt%bR(%b)" % (_GET, _PUT, _PUT, _PUT),  # no hooks, and the call
    re.DOTALL,
)


class Storage(NamedTuple):
    """A torch storage, or a view of one that begins `start` bytes into its record."""

    record: Record
    dtype: DType
    start: int = 0


class TorchPickle:
    """Reads one pickle and collects, by key, the storages that its container must supply.

    `stored` gives the container's record for a key. A storage takes that record if it has the right size.
    """

    def __init__(self, path: Path, stored: Callable[[str], Record | None] = lambda _: None) -> None:
        self.path, self._stored = path, stored
        self.storages: dict[str, Storage] = {}
        self._budget = [limits.PATHS]

    def read(self, stream: IO[bytes], end: int) -> Any:
        return read_pickle(stream, end, self._call, self._persistent)

    def read_quickly(self, stream: io.BufferedReader, end: int) -> Any:
        """Read it with the thirty opcodes of a usual tensor taken as one, which is three times as fast.

        The tuples among them stay out of the memo, so a pickle that refers to one needs `read`.
        """
        number = int.from_bytes

        def shortcut(stack: list[Any], memo: dict[int, Any]) -> bool:
            if (
                type(stack[-1]) is not Global
                or stack[-1] != _REBUILD
                or not (found := _TENSOR.match(stream.peek()))
            ):
                return False
            tag, kind, length, key, key_at, count, offset, shape, stride, hooks, tensor_at = found.groups()
            is_usual = memo[number(hooks[1:], "little")] == _ORDERED_DICT and length[0] == len(key)
            if not is_usual:
                return False
            name = memo[number(key_at[1:], "little")] = key.decode()
            identifier = (
                memo[number(tag[1:], "little")],
                memo[number(kind[1:], "little")],
                name,
                None,
                _value(count),
            )
            if type(storage := self._persistent(identifier)) is not Storage:
                return False
            tensor = _view_of(storage, storage.dtype, _value(offset), _shape(shape), _shape(stride))
            stack[-1] = memo[number(tensor_at[1:], "little")] = tensor
            stream.read(found.end())
            return True

        return read_pickle(stream, end, self._call, self._persistent, shortcut=shortcut)

    def _persistent(self, identifier: Any) -> object:
        """Return the storage or class that a persistent id refers to."""
        if type(identifier) is not tuple or identifier[0] != "storage":
            # Legacy files name the class of a pickled module this way, together with its source.
            is_class = type(identifier) is tuple and identifier[0] == "module"
            return identifier[1] if is_class else Instance(None, (identifier,))
        _, kind, key, _location, count, *view = identifier
        if type(key) not in (str, int) or not _is_count(count):
            raise Malformed("its pickle has a storage without a proper key or size")
        dtype = dtypes.BY_STORAGE.get(kind.name)
        if dtype is None:
            raise Unsupported(f"has a storage of the unknown type {kind.name}")
        key = str(key)
        if key not in self.storages:
            record, size = self._stored(key), count * dtype.size
            if not record or record.size != size:
                record = Record(key, size, self.path)
            self.storages[key] = Storage(record, dtype)
        start = view[0][1] if view and view[0] else 0
        if not _is_count(start):
            raise Malformed(f"its pickle has a view of storage {key} without a proper offset")
        return Storage(self.storages[key].record, dtype, start * dtype.size)

    def _call(self, maker: object, args: tuple[Any, ...]) -> object:
        """Return a tensor for a call that would rebuild one, and an `Instance` for any other call."""
        if type(maker) is not Global:
            return Instance(maker, args)
        module, name = maker
        if name == "OrderedDict" or not (module == "torch" or module.startswith("torch.")):
            return Instance(maker, args)
        if name in _STRIDED and type(args[0]) is Storage:
            return _strided(name, args)
        if name in _STRIDED:
            return OpaqueTensor("a tensor held inside the pickle")
        # Before torch 0.4, a parameter was pickled as a call of its class on the tensor.
        if name in _WRAPPERS or (name == "Parameter" and args and isinstance(args[0], Tensor)):
            return args[0]
        if name == "Size":
            return tuple(args[0]) if len(args[0]) <= limits.DIMENSIONS else Instance(maker, args)
        if name.startswith("_rebuild_from_type"):
            return self._subclass(*args)
        if name in _IRREGULAR:
            return OpaqueTensor(
                _IRREGULAR[name], tensors_under(args, self._budget), has_no_data=name == _META
            )
        return Instance(maker, args)

    def _subclass(self, inner: Global, cls: object, args: tuple[Any, ...], state: object) -> object:
        if inner.name.startswith("_rebuild_from_type"):
            raise Unsupported("nests one tensor subclass directly in another")
        if inner.name != "_rebuild_wrapper_subclass":
            return self._call(inner, args)
        name = cls.name if isinstance(cls, Global) else "tensor subclass"
        if name == "DTensor" and isinstance(state, dict):
            return OpaqueTensor(
                "one rank's slice of a DTensor", tensors_under(state.get("_local_tensor"), self._budget)
            )
        what = "one rank's slice of a ShardedTensor" if name == "ShardedTensor" else f"a {name}"
        return OpaqueTensor(what, tensors_under(state, self._budget))


@functools.lru_cache(maxsize=4096)
def _value(opcodes: bytes) -> Any:
    """Return the number or the tuple of numbers that these opcodes make. Most tensors share theirs."""
    return read_pickle(io.BytesIO(opcodes + b"."), len(opcodes) + 1)


@functools.lru_cache(maxsize=4096)
def _shape(opcodes: bytes) -> Shape:
    return checked_shape(_value(opcodes))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def checked_shape(values: Any) -> Shape:
    """Return `values` as a tuple of counts. Raises a `Defect` if it is too long or holds anything else."""
    if len(values) > limits.DIMENSIONS:
        raise OverLimit(f"has a tensor of more than {limits.DIMENSIONS} dimensions")
    if not all(map(_is_count, values)):
        raise Malformed("has a tensor whose shape or stride is not a list of counts")
    return tuple(values)


def _strided(maker: str, args: tuple[Any, ...]) -> Tensor:
    storage, offset, shape, stride = args[:4]
    dtype, flags = storage.dtype, args[6:]
    if maker == "_rebuild_tensor_v3":
        dtype, flags = dtypes.BY_NAME.get(args[6].name), args[7:]
        if dtype is None:
            raise Unsupported(f"has a tensor of the unknown dtype {args[6].name}")
    tensor = _view_of(storage, dtype, offset, checked_shape(shape), checked_shape(stride))
    if flags and flags[0]:
        return replace(tensor, negated=bool(flags[0].get("neg")), conjugated=bool(flags[0].get("conj")))
    return tensor


def _view_of(storage: Storage, dtype: DType, offset: int, shape: Shape, stride: Shape) -> Tensor:
    if not _is_count(offset):
        raise Malformed("has a tensor whose offset is not a count")
    start = storage.start + offset * dtype.size
    tensor = Tensor(dtype, shape, stride, storage.record, start)
    span = tensor.span
    if span and start + span > storage.record.size:
        raise Malformed(f"has a tensor that reaches past the end of storage {storage.record.name}")
    return tensor
