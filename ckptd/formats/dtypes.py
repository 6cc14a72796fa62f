"""Lists every dtype that torch can save, with its safetensors name and its non-finite bit patterns."""

import re

from msgspec import Struct


class DType(Struct, frozen=True):
    """A torch dtype. `size` is in bytes, and `storage` is the prefix of its storage class in a pickle."""

    name: str
    size: int
    safetensors: str | None = None
    storage: str | None = None
    # Thresholds on the bits of one float with its sign cleared.
    inf: int | None = None
    nan_from: int | None = None
    # In formats with a single NaN, its byte.
    nan_byte: int | None = None
    floats: int = 1

    @property
    def word(self) -> int:
        """The size in bytes of one float of a complex number, or else of one item."""
        return self.size // self.floats

    @property
    def can_be_nonfinite(self) -> bool:
        return self.nan_from is not None or self.nan_byte is not None


_F64, _F32, _F16, _BF16 = 0x7FF0 << 48, 0x7F80 << 16, 0x7C00, 0x7F80
_ALL = (
    DType("float64", 8, "F64", "Double", _F64, _F64 + 1),
    DType("float32", 4, "F32", "Float", _F32, _F32 + 1),
    DType("float16", 2, "F16", "Half", _F16, _F16 + 1),
    DType("bfloat16", 2, "BF16", "BFloat16", _BF16, _BF16 + 1),
    DType("complex128", 16, None, "ComplexDouble", _F64, _F64 + 1, floats=2),
    DType("complex64", 8, "C64", "ComplexFloat", _F32, _F32 + 1, floats=2),
    DType("complex32", 4, None, None, _F16, _F16 + 1, floats=2),
    DType("float8_e5m2", 1, "F8_E5M2", None, 0x7C, 0x7D),
    DType("float8_e4m3fn", 1, "F8_E4M3", nan_from=0x7F),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ", nan_byte=0x80),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ", nan_byte=0x80),
    DType("float8_e8m0fnu", 1, "F8_E8M0", nan_byte=0xFF),
    DType("float4_e2m1fn_x2", 1, "F4"),
    DType("int64", 8, "I64", "Long"),
    DType("int32", 4, "I32", "Int"),
    DType("int16", 2, "I16", "Short"),
    DType("int8", 1, "I8", "Char"),
    DType("uint64", 8, "U64"),
    DType("uint32", 4, "U32"),
    DType("uint16", 2, "U16"),
    DType("uint8", 1, "U8", "Byte"),
    DType("bool", 1, "BOOL", "Bool"),
    DType("qint32", 4, storage="QInt32"),
    DType("qint8", 1, storage="QInt8"),
    DType("quint8", 1, storage="QUInt8"),
    DType("quint4x2", 1, storage="QUInt4x2"),
    DType("quint2x4", 1, storage="QUInt2x4"),
    DType("bits16", 2),
    *(DType(name, 1) for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")),
)

BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in _ALL if dtype.safetensors}
# By NumPy's code without its byte order, such as `f4`.
BY_NUMPY = {
    f"{dtype.name[0]}{dtype.size}": dtype
    for dtype in _ALL
    if re.fullmatch(r"bool|u?int\d+|float(16|32|64)|complex(64|128)", dtype.name)
}
BY_STORAGE = {f"{dtype.storage}Storage": dtype for dtype in _ALL if dtype.storage}
BY_STORAGE["UntypedStorage"] = BY_NAME["uint8"]
