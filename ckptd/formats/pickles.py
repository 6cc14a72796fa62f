"""Reads a pickle without importing or calling anything that it names.

A name becomes a `Global` and a call becomes an `Instance`. The standard unpickler is unsafe even with
`find_class` overridden: a few bytes can make it allocate gigabytes, hash for ever or crash.
"""

import struct
from collections.abc import Callable
from itertools import islice
from pickletools import opcodes
from typing import IO, Any, NamedTuple

from msgspec import Struct

from ckptd.formats import limits
from ckptd.formats.defects import Malformed, OverLimit, Truncated, Unsupported


class Global(NamedTuple):
    """The name of a class or function that a pickle refers to. It is never imported."""

    module: str
    name: str


class Instance(Struct, eq=False):
    """Records the call `maker(*args)`, and the state and items that the pickle put into its result."""

    maker: object
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = []
    pairs: dict[Any, Any] = {}

    @property
    def class_name(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""


class Skipped(Struct, frozen=True):
    """Stands for a string that was too long to load."""

    size: int
    offset: int | None = None  # set for a byte string


class Located(bytes):
    """A byte string that knows where in the stream it lies."""

    offset: int


Call = Callable[[object, tuple[Any, ...]], object]
# Takes the stack and the memo. It returns True if it has read some opcodes and done their work.
Shortcut = Callable[[list[Any], dict[int, Any]], bool]
_OPCODE_NAMES = {opcode.code.encode("latin-1"): opcode.name for opcode in opcodes}
# Between an array and its state, a pickle memoises only its shape, dtype and data.
_MEMO_SEARCHED = 32
_SIMPLE_KEYS = (str, bytes, Located, bool, type(None), Instance)
_FIXED = {
    op: struct.Struct(code)
    for op, code in {b"J": "<i", b"K": "<B", b"M": "<H", b"G": ">d"}.items()  # BININT*, BINFLOAT
}
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
# opcode -> (bytes in the length, encoding). Python 2 strings become latin-1, which loses nothing.
_STRINGS = {
    b"X": (4, "utf-8"), b"\x8c": (1, "utf-8"), b"\x8d": (8, "utf-8"),
    b"T": (4, "latin-1"), b"U": (1, "latin-1"),
    b"B": (4, None), b"C": (1, None), b"\x8e": (8, None), b"\x96": (8, None),
}  # fmt: skip


def read_pickle(
    stream: IO[bytes],
    end: int,
    call: Call = Instance,
    persistent: Callable[[Any], object] | None = None,
    build: Callable[[Instance], object] | None = None,
    shortcut: Shortcut | None = None,
) -> Any:
    """Read one pickle from `stream`, which ends at byte `end`.

    `call` returns the value that replaces a call, and `persistent` the one that replaces a persistent id.
    `build` returns the one that replaces an object which has got its state. With it, bytes are `Located`.
    `shortcut` is tried at each mark.
    """
    try:
        persistent = persistent or (lambda key: Instance(None, (key,)))
        return _Interpreter(stream, end, call, persistent, build).run(shortcut)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise Malformed(
            f"its pickle is malformed near byte {stream.tell()} ({type(error).__name__})"
        ) from None


def _safe_key(value: Any) -> Any:
    """Return a dictionary key for `value` that is safe to hash.

    Hashing a nested tuple can crash the interpreter, and huge numbers can be made to collide.
    """
    if type(value) in _SIMPLE_KEYS or (type(value) is int and abs(value) < 1 << 60):
        return value
    return Instance(None, (value,))


class _Interpreter:
    """Interprets the opcodes of one pickle."""

    def __init__(
        self,
        stream: IO[bytes],
        end: int,
        call: Call,
        persistent: Callable[[Any], object],
        build: Callable[[Instance], object] | None,
    ) -> None:
        self.build = build
        self.stream, self.end, self.call, self.persistent = stream, end, call, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.loaded = 0

    def run(self, shortcut: Shortcut | None) -> Any:
        """Return the pickle's value. For speed the usual opcodes are inline, the most frequent first."""
        read, stack, memo, marks, take = self.stream.read, self.stack, self.memo, self.marks, self.take
        push, number = stack.append, int.from_bytes
        for _ in range(limits.PICKLE_OPCODES // 10_000):
            for _ in range(10_000):
                op = read(1)
                if op == b"r":  # LONG_BINPUT
                    memo[number(read(4), "little")] = stack[-1]
                elif op == b"h":  # BINGET
                    push(memo[take(1)[0]])
                elif op in _FIXED:
                    push(_FIXED[op].unpack(take(_FIXED[op].size))[0])
                elif op == b"(":  # MARK
                    if not (shortcut and stack and shortcut(stack, memo)):
                        marks.append(len(stack))
                elif op == b"t":  # TUPLE
                    push(tuple(self.since_mark()))
                elif op in _STRINGS:
                    push(self.string(*_STRINGS[op]))
                elif op in _CONSTANTS:
                    push(_CONSTANTS[op])
                elif op == b"R" or op == b"\x81":  # REDUCE, NEWOBJ
                    args = stack.pop()
                    stack[-1] = self.call(stack[-1], args if type(args) is tuple else (args,))
                elif op == b"\x85":  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif op == b"\x86":  # TUPLE2
                    stack[-2:] = [(stack[-2], stack[-1])]
                elif op == b"Q":  # BINPERSID
                    stack[-1] = self.persistent(stack[-1])
                elif op == b"\x94":  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif op == b"j":  # LONG_BINGET
                    push(memo[number(take(4), "little")])
                elif op == b"}":  # EMPTY_DICT
                    push({})
                elif op == b"u":  # SETITEMS
                    self.set_items(self.since_mark())
                elif op == b".":  # STOP
                    return stack.pop()
                else:
                    self.run_rare_opcode(op)
            if len(memo) + len(stack) + len(marks) > limits.PICKLE_OBJECTS:
                raise OverLimit(f"its pickle holds more than {limits.PICKLE_OBJECTS} objects")
        raise OverLimit(f"its pickle has more than {limits.PICKLE_OPCODES} opcodes")

    def run_rare_opcode(self, op: bytes) -> None:
        """Interpret an opcode that `run` does not handle itself."""
        if not op:
            raise Truncated("is cut short inside its pickle")
        stack, push = self.stack, self.stack.append
        name = _OPCODE_NAMES[op]
        match name:
            case "BINPUT" | "PUT":
                self.memo[self.take(1)[0] if name == "BINPUT" else int(self.line()) & 0xFFFFFFFF] = stack[-1]
            case "GET":
                push(self.memo[int(self.line())])
            case "DICT":
                items = self.since_mark()
                push({})
                self.set_items(items)
            case "SETITEM":
                self.set_items([stack.pop(-2), stack.pop()])
            case "EMPTY_LIST" | "EMPTY_SET":
                push([])
            case "LIST" | "FROZENSET":
                push(self.since_mark())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if name == "APPEND" else self.since_mark()
                target = stack[-1].items if type(stack[-1]) is Instance else stack[-1]
                target.extend(items)
            case "TUPLE3":
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            case "BUILD":
                state = stack.pop()
                if type(stack[-1]) is Instance:
                    stack[-1].state = state
                    if self.build:
                        self.replace_top(self.build(stack[-1]))
            case "GLOBAL":
                push(Global(self.line(), self.line()))
            case "STACK_GLOBAL":
                push(Global(str.__str__(stack.pop(-2)), str.__str__(stack.pop())))
            case "NEWOBJ_EX":
                keywords, args = stack.pop(), stack.pop()
                stack[-1] = Instance(stack[-1], (*args, keywords))
            case "INST":
                push(self.call(Global(self.line(), self.line()), tuple(self.since_mark())))
            case "OBJ":
                maker, *args = self.since_mark()
                push(self.call(maker, tuple(args)))
            case "LONG1" | "LONG4":
                digits = self.string(1 if name == "LONG1" else 4, None)
                push(int.from_bytes(digits, "little", signed=True) if isinstance(digits, bytes) else digits)
            case "INT" | "LONG":
                text = self.line()
                push(text == "01" if text in ("00", "01") else int(text.removesuffix("L")))
            case "FLOAT":
                push(float(self.line()))
            case "STRING" | "UNICODE":
                text = self.line()
                push(text[1:-1] if name == "STRING" else text)
            case "PERSID":
                push(self.persistent(self.line()))
            case "PROTO" | "FRAME":
                self.take(1 if name == "PROTO" else 8)
            case "POP":
                if self.marks and self.marks[-1] == len(stack):
                    self.marks.pop()
                else:
                    stack.pop()
            case "POP_MARK":
                self.since_mark()
            case "DUP":
                push(stack[-1])
            case _:
                raise Unsupported(f"its pickle uses {name}, which needs data from outside the file")

    def replace_top(self, value: object) -> None:
        """Put `value` in the place of the object on the stack, in the memo too, so that ties hold."""
        old, self.stack[-1] = self.stack[-1], value
        if value is not old:
            for key in islice(reversed(self.memo), _MEMO_SEARCHED):
                if self.memo[key] is old:
                    self.memo[key] = value

    def take(self, size: int) -> bytes:
        data = self.stream.read(size)
        if len(data) < size:
            raise Truncated("is cut short inside its pickle")
        return data

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def line(self) -> str:
        line = self.stream.readline(limits.PICKLE_LINE)
        if len(line) == limits.PICKLE_LINE:
            raise OverLimit(f"its pickle has a text line of more than {limits.PICKLE_LINE} bytes")
        if not line.endswith(b"\n"):
            raise Truncated("is cut short inside its pickle")
        return line[:-1].decode("utf-8", "replace")

    def string(self, length_bytes: int, encoding: str | None) -> str | bytes | Skipped:
        size = self.unsigned(length_bytes)
        if size > limits.PICKLE_VALUE_BYTES or (size > 4096 and self.loaded > limits.PICKLE_TOTAL_BYTES):
            if size > self.end - self.stream.tell():
                raise Truncated("is cut short inside its pickle")
            offset = self.stream.seek(size, 1) - size
            return Skipped(size, None if encoding else offset)
        self.loaded += size
        data = self.take(size)
        if encoding:
            return data.decode(encoding, "surrogatepass")
        if not self.build:
            return data
        located = Located(data)
        located.offset = self.stream.tell() - size
        return located

    def since_mark(self) -> list[Any]:
        start = self.marks.pop()
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        pairs = target.pairs if type(target) is Instance else target
        dict.update(pairs, zip(map(_safe_key, items[::2]), items[1::2], strict=True))
