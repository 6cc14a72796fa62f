"""Extracts mappings, numbers and text from a parsed pickle, whichever classes they were wrapped in."""

import math
import struct
from typing import Any

from ckptd.formats import limits
from ckptd.formats.defects import OverLimit
from ckptd.formats.pickles import Global, Instance
from ckptd.formats.tensors import OpaqueTensor, ShardedTensor, Tensor, parts_of
from ckptd.formats.window import opened, window_on

_NUMPY_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "u8": "Q", "u4": "I"}
_TORCH_CODES = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i", "int16": "h"}


def attributes(value: object) -> dict[Any, Any]:
    """Return the attributes of a pickled object, or an empty dict for any other value."""
    state = value.state if isinstance(value, Instance) else None
    if type(state) is tuple and len(state) == 2:  # a class with slots
        state = state[1] or state[0]
    return state if isinstance(state, dict) else {}


def mapping(value: object) -> dict[Any, Any]:
    """Return the items of a dict or its subclass, the attributes of an object, or else an empty dict."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Instance):
        return {}
    if value.class_name == "OrderedDict":
        if value.pairs:
            return value.pairs
        # Python 2 passed the items as an argument.
        listed = value.args[0] if value.args and type(value.args[0]) is list else []
        pairs = (pair for pair in listed if type(pair) is list and len(pair) == 2)
        return {key: item for key, item in pairs if type(key) is str}
    content = attributes(value).get("_content")  # OmegaConf
    return value.pairs or (content if isinstance(content, dict) else attributes(value))


def sequence(value: object) -> list[Any] | tuple[Any, ...]:
    """Return the items of a list, a tuple or an object that acts as a list, or else an empty tuple."""
    if type(value) is list or type(value) is tuple:
        return value
    if not isinstance(value, Instance):
        return ()
    content = attributes(value).get("_content")
    return content if type(content) is list else value.items


def dig(value: object, *keys: object) -> Any:
    """Return the value at the path `keys` in nested mappings, or None if there is none."""
    for key in keys:
        value = mapping(value).get(key)
    return attributes(value).get("_val", value)


def text(value: object) -> str | None:
    """Return a string, a path or the value of an enum as text, or None for any other value."""
    value = attributes(value).get("_val", value)
    if isinstance(value, Instance) and value.args and all(type(part) is str for part in value.args):
        is_path = value.class_name.endswith("Path")
        return "/".join(value.args).replace("//", "/", 1) if is_path else str(value.args[0])
    return value if type(value) is str else None


def number(value: object) -> int | float | None:
    """Return the value of a number, also as text or in an array or tensor of one item, or else None."""
    value = attributes(value).get("_val", value)
    if type(value) is str:
        return _typed_number(value)
    if type(value) is float or (type(value) is int and abs(value) < 1 << 63):
        return value
    if isinstance(value, Tensor) and math.prod(value.shape) == 1:
        return _tensor_number(value)
    if isinstance(value, Instance) and value.class_name == "scalar" and len(value.args) == 2:
        return _numpy_number(*value.args)
    if isinstance(value, Instance) and value.class_name == "_frombuffer" and len(value.args) > 1:
        return _numpy_number(value.args[1], value.args[0])
    if isinstance(value, Instance) and value.class_name == "_reconstruct" and len(sequence(value.state)) == 5:
        return _numpy_number(value.state[2], value.state[4])
    return None


def count(value: object) -> int | None:
    """Return `value` as a non-negative integer, or None if it is negative, too large or not a number."""
    found = number(value)
    return int(found) if found is not None and 0 <= found < 1 << 63 else None


def _typed_number(typed: str) -> int | float | None:
    try:
        value = float(typed)
    except ValueError:
        return None
    return int(typed) if typed.strip().isdecimal() and len(typed) < 19 else value


def _numpy_number(dtype: object, data: object) -> int | float | None:
    if isinstance(data, Instance) and data.maker == Global("_codecs", "encode") and data.args:
        data = data.args[0]
    if isinstance(data, str):
        data = data.encode("latin-1", "replace")
    if not isinstance(dtype, Instance) or not dtype.args:
        return None
    code = _NUMPY_CODES.get(text(dtype.args[0]) or "")
    if not code or not isinstance(data, bytes):
        return None
    code = (">" if ">" in sequence(dtype.state)[1:2] else "<") + code
    return struct.unpack(code, data)[0] if len(data) == struct.calcsize(code) else None


def _tensor_number(tensor: Tensor) -> int | float | None:
    code = "f" if tensor.dtype.name == "bfloat16" else _TORCH_CODES.get(tensor.dtype.name)
    if not code:
        return None
    with opened(tensor.record.path) as fd:
        window = window_on(fd, tensor.record)
        window.seek(tensor.start)
        data = window.read(tensor.dtype.size)
    data = data[::-1] if tensor.record.big_endian else data
    value: int | float = struct.unpack("<" + code, data.rjust(struct.calcsize(code), b"\0"))[0]
    return -value if tensor.negated else value


def spend(budget: list[int], amount: int) -> None:
    """Subtract `amount` from the paths that may still be followed. Raises OverLimit if too few are left."""
    budget[0] -= amount
    if budget[0] < 0:
        raise OverLimit(f"its pickle has more than {limits.PATHS} paths to follow")


def tensors_under(root: object, budget: list[int]) -> tuple[Tensor, ...]:
    """Return every strided tensor that can be reached from `root`."""
    found: list[Tensor] = []
    seen, waiting = set(), [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor | ShardedTensor | OpaqueTensor):
            spend(budget, len(parts_of(value)))
            found += parts_of(value)
            continue
        below = [*mapping(value).values(), *sequence(value)]
        if isinstance(value, Instance):
            below += value.args
        spend(budget, len(below))
        waiting += below
    return tuple(found)
