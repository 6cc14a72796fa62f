"""Decodes the `Record` protocol buffers of a W&B run log. Each function raises ValueError for a bad one."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptd.formats import limits
from ckptd.formats.defects import Unsupported
from ckptd.formats.protobuf import fields, message, repeated, varint

HISTORY, CONFIG, METRIC, RUN, EXIT = 0x12, 0x2A, 0x62, 0x8A, 0x92  # in Record
_KINDS = (HISTORY, CONFIG, METRIC, RUN, EXIT)
_NUMBER, _SUMMARY = 0x08, 0x1A  # in Record
_ITEM, _STEP = 0x0A, 0x12  # in HistoryRecord and ConfigRecord
_KEY, _NESTED_KEY, _JSON = 0x0A, 0x12, 0x82  # in their items
_JSON_AS_WRITTEN = b"\x82\x01"
_RUN_CONFIG, _DISPLAY_NAME, _START_TIME, _RESUMED = 0x22, 0x42, 0x8A, 0x90  # in RunRecord
_NAME, _GLOB, _STEP_METRIC = 0x0A, 0x12, 0x22  # in MetricRecord
_SECONDS, _NANOSECONDS = 0x08, 0x10  # in Timestamp
_LONGEST_NAME = 250
_DEEPEST = 4  # of the dictionaries in a value


class RunRecord(NamedTuple):
    """What a log says of its run, at the start and at each later change."""

    began: float | None
    name: str
    is_resumed: bool
    config: bytes  # a ConfigRecord


def content_of(record: bytes) -> tuple[int, bytes]:
    """Return a record's kind and its content. The kind is 0 for one that says nothing about scores."""
    at = 0
    if record[:1] == b"\x08":
        with suppress(IndexError):  # nearly all records are a number and then a row or a summary
            at = 1
            while record[at] > 0x7F:
                at += 1
            if record[at + 1] == _SUMMARY:
                return 0, b""
        at += 1
    for key, start, end in fields(record, at, len(record)):
        if key in _KINDS:
            return key, record[start:end]
    return 0, b""


def decode_run(content: bytes) -> RunRecord:
    run = message(content)
    start = message(run.get(_START_TIME, b""))
    seconds, nanoseconds = (varint(start.get(key, b"\0"), 0)[0] for key in (_SECONDS, _NANOSECONDS))
    name, is_resumed = _text(run.get(_DISPLAY_NAME, b"")[:_LONGEST_NAME]), run.get(_RESUMED) == b"\x01"
    return RunRecord(seconds + nanoseconds / 1e9 or None, name, is_resumed, run.get(_RUN_CONFIG, b""))


def decode_metric(content: bytes) -> tuple[str, str]:
    """Return a name, which may end in `*`, and the step metric that is declared for it or ""."""
    metric = message(content)
    return _text(metric.get(_NAME) or metric.get(_GLOB, b"")), _text(metric.get(_STEP_METRIC, b""))


def decode_config(content: bytes) -> Iterator[tuple[str, object]]:
    for item in repeated(content, _ITEM):
        yield from _flattened(_name_of(item), _parsed(message(item).get(_JSON, b"")))


class RowDecoder:
    """Gives the numbers in history records. It remembers the items' names, which every row repeats."""

    def __init__(self) -> None:
        self._names: dict[bytes, str] = {}  # by an item's bytes before its value

    def decode(self, content: bytes) -> dict[str, float]:
        """Raises `Unsupported` for a value that is not JSON."""
        row: dict[str, float] = {}
        others: list[bytes] = []
        at, size, names = 0, len(content), self._names
        while at + 1 < size and content[at] == _ITEM and content[at + 1] < 0x80:
            start = at + 2
            at = start + content[at + 1]
            item = content[start:at]
            head, _, value = item.partition(_JSON_AS_WRITTEN)
            try:
                if value[0] + 1 != len(value):
                    raise ValueError
                row[names[head]] = float(value[1:])
            except (LookupError, ValueError):
                others.append(item)
        if others or "_step" not in row or (at < size and _ITEM in content[at:]):
            self._add_slowly(row, [*others, *repeated(content[at:], _ITEM)], content[at:])
        return row

    def _add_slowly(self, row: dict[str, float], items: list[bytes], rest: bytes) -> None:
        values: dict[str, object] = {}
        for item in items:
            name, text = _name_of(item), message(item).get(_JSON)
            if text is None:
                raise Unsupported(f"holds {name} in a form that ckptd cannot read")
            head, _, value = item.partition(_JSON_AS_WRITTEN)
            if value[1:] == text and len(self._names) < 2 * limits.LOG_TAGS:
                self._names[head] = name
            values.update(_flattened(name, _parsed(text)))
        row |= {name: number for name, value in values.items() if (number := _number(value)) is not None}
        # The size and the width of an image or a table are no scores.
        if media := tuple(name.removesuffix("_type") for name in values if name.endswith("._type")):
            for name in [name for name in row if name.startswith(media)]:
                del row[name]
        if "_step" not in row and (step := message(rest).get(_STEP)) is not None:
            row["_step"] = varint(message(step).get(_NUMBER, b"\0"), 0)[0]


def _name_of(item: bytes) -> str:
    return ".".join(map(_text, repeated(item, _NESTED_KEY) or repeated(item, _KEY)))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def _parsed(text: bytes) -> object:
    try:
        return None if text.startswith(b"[") else json.loads(text)
    except (ValueError, RecursionError):
        return None


def _flattened(name: str, value: object, depth: int = _DEEPEST) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield name, value
    elif depth:
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner, depth - 1)


def _number(value: object) -> float | None:
    if value in ("NaN", "Infinity", "-Infinity"):
        return math.nan
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(str(value))  # an integer may be too large for a float
