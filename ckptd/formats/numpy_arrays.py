"""Describes NumPy arrays as tensors, from a pickle's fields or from the header of an `.npy` file."""

import math
import re
from typing import Any

from ckptd.formats import dtypes
from ckptd.formats.defects import Malformed
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, Record, Tensor, row_major
from ckptd.formats.torch_pickle import checked_shape
from ckptd.formats.window import window_on

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1024
_HEADER = re.compile(rb"\{'descr': '(.\w+)', 'fortran_order': (True|False), 'shape': \(([\d, ]*)\)")


def array_at(record: Record, start: int, code: str, shape: Any, is_column_major: bool) -> AnyTensor:
    """Return the array that fills `record` from `start` on. `code` is a dtype such as `<f4`."""
    shape, dtype = checked_shape(shape), dtypes.BY_NUMPY.get(code[1:])
    if dtype is None:
        return OpaqueTensor(f"an array of {code[1:] or 'a custom dtype'}, which ckptd cannot convert")
    if start + math.prod(shape) * dtype.size != record.size:
        raise Malformed(f"the shape of {record.name} does not match its {record.size} bytes")
    record.big_endian = code.startswith(">")
    stride = row_major(shape[::-1])[::-1] if is_column_major else row_major(shape)
    return Tensor(dtype, shape, stride, record, start)


def read_npy(fd: int, record: Record) -> AnyTensor:
    """Parse the `.npy` file in a record of a zip."""
    head = window_on(fd, record).read(_LONGEST_HEADER)
    length_end = 10 if head[6:7] == b"\x01" else 12
    if not head.startswith(_MAGIC) or not (match := _HEADER.match(head, length_end)):
        return OpaqueTensor("an array with a header that ckptd cannot read")
    start = length_end + int.from_bytes(head[8:length_end], "little")
    shape = [int(size) for size in re.findall(rb"\d+", match[3])]
    return array_at(record, start, match[1].decode("latin-1"), shape, match[2] == b"True")
