"""Reads a file that is one pickle, with any NumPy arrays and torch tensors inside the pickle itself."""

import io
from pathlib import Path
from typing import Any

from ckptd.formats.defects import Malformed, Truncated, UnknownFormat, Unsupported
from ckptd.formats.numpy_arrays import array_at
from ckptd.formats.pickles import Global, Instance, Located, Skipped, read_pickle
from ckptd.formats.tensors import AnyTensor, Contents, OpaqueTensor, Record
from ckptd.formats.torch_legacy import is_magic, read_legacy
from ckptd.formats.torch_pickle import TorchPickle
from ckptd.formats.values import sequence, text
from ckptd.formats.window import Window


def read_pickled(path: Path, window: Window) -> Contents:
    """Parse a file that starts like a pickle. A legacy torch file does so too."""
    pickle = _PlainPickle(path, window.fd)
    try:
        first = pickle.read(io.BufferedReader(window), window.size)
    except Malformed:
        raise UnknownFormat("starts like a pickle, but is none") from None
    if is_magic(first):
        return read_legacy(path, window)
    if pickle.storages:
        raise UnknownFormat("is a pickle whose tensors lie in some other file")
    return Contents("pickle", first)


class _PlainPickle(TorchPickle):
    """Turns the byte strings that hold arrays into records of the file."""

    def __init__(self, path: Path, fd: int) -> None:
        super().__init__(path)
        self._fd = fd

    def read(self, stream: Any, end: int) -> Any:
        return read_pickle(stream, end, self._call, self._persistent, self._build)

    def _call(self, maker: object, args: tuple[Any, ...]) -> object:
        name = maker.name if type(maker) is Global else ""
        array = None
        if name == "_load_from_bytes" and (record := self._record_of(args[0])):
            return self._storage_in(record)
        if name == "_frombuffer":  # NumPy's, under protocol 5
            array = self._array(args[0], args[1], args[2], is_column_major=args[3] == "F")
        elif name == "_reconstruct_array" and len(args) > 2:  # JAX's, which wraps NumPy's state
            array = self._array_from_state(args[2])
        return array or super()._call(maker, args)

    def _storage_in(self, record: Record) -> object:
        """Return a pickled storage, which is a whole legacy torch file."""
        try:
            return read_legacy(self.path, Window(self._fd, record.offset, record.size)).tree
        except Truncated as defect:  # the byte string is whole, so no writer stopped here
            raise Unsupported(f"has a storage that {defect}") from None

    def _build(self, instance: Instance) -> object:
        is_array = instance.class_name == "_reconstruct"
        return (self._array_from_state(instance.state) if is_array else None) or instance

    def _array_from_state(self, state: object) -> AnyTensor | None:
        if len(fields := sequence(state)) != 5:
            return None
        _, shape, dtype, is_column_major, data = fields
        return self._array(data, dtype, shape, is_column_major is True)

    def _array(self, data: object, dtype: object, shape: Any, is_column_major: bool) -> AnyTensor | None:
        if not isinstance(dtype, Instance) or not dtype.args or type(data) is list:
            return None
        if record := self._record_of(data):
            order = ">" if ">" in sequence(dtype.state)[1:2] else "<"
            return array_at(record, 0, order + (text(dtype.args[0]) or ""), shape, is_column_major)
        # A single number stays as it is, since `values.number` can read it in that form.
        return OpaqueTensor("an array that pickle protocol 2 has encoded as text") if shape else None

    def _record_of(self, data: object) -> Record | None:
        if isinstance(data, Located):
            return Record("an array", len(data), self.path, data.offset)
        if isinstance(data, Skipped) and data.offset is not None:
            return Record("an array", data.size, self.path, data.offset)
        return None
