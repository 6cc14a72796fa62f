"""Reads the small text files in a save: whether its JSON is whole, and the counters and scores in them."""

import json
from collections.abc import Iterator
from typing import Any

from ckptd.formats import limits
from ckptd.formats.small import read_json_text, read_small
from ckptd.formats.text import decode, yaml_value
from ckptd.formats.values import number
from ckptd.formats.window import open_to_read
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.names.kinds import YAML_SUFFIXES, is_note, is_text_record
from ckptd.names.parser import split_suffix, words_in

_MOST_FILES = 100
_MOST_BYTES = 1 << 20
_TAIL_BYTES = _COUNTER_BYTES = 4096
_LONGEST_LITERAL = len("-Infinity")
_RECORD_WORDS = {"checkpoint", "ckpt", "meta", "metadata", "state", "step"}
# What a file with one of these names counts, if it holds just a number.
_COUNTS = {"step": "step", "iteration": "step", "epoch": "epoch", "counter": "epoch"}


def cut_text_files(parsed: ParsedCheckpoint) -> tuple[str, ...]:
    """Return the members that end inside a JSON value, and empty YAML. Some trainers always leave one."""
    files = [file for file in parsed.files if is_text_record(file) and not is_note(file)][:_MOST_FILES]
    return tuple(parsed.in_run(file) for file in files if _is_cut_short(parsed, file))


def _is_cut_short(parsed: ParsedCheckpoint, file: str) -> bool:
    """Whether it is the start of a JSON value. Some trainers put YAML or JSON Lines under this suffix."""
    size = parsed.files[file].size
    if file.lower().endswith(YAML_SUFFIXES):  # it may end anywhere
        return not size
    with open(parsed.path(file), "rb", opener=open_to_read) as stream:
        content = decode(stream.read(_MOST_BYTES)).strip()
        if size > _MOST_BYTES:
            stream.seek(size - _TAIL_BYTES)
            end = (
                stream.read(_TAIL_BYTES).replace(b"\0", b"").rstrip()
            )  # UTF-16 has a NUL beside each bracket
            return content.startswith(("{", "[")) and not end.endswith((b"}", b"]"))
    try:
        json.loads(content)
    except json.JSONDecodeError as error:
        is_at_the_end = error.pos >= len(content) - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
        return not content or (content[0] in "{[" and is_at_the_end and error.msg != "Extra data")
    except (ValueError, RecursionError):
        return False
    return False


def counter_files(parsed: ParsedCheckpoint) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the files that hold just a number, such as `step.txt` or `epoch`, with what it counts."""
    for file, member in parsed.files.items():
        if not (counted := _COUNTS.get(split_suffix(file.rpartition("/")[2])[0].lower())):
            continue
        value = parsed.tree(file)
        if file not in parsed.contents and member.size <= _COUNTER_BYTES:
            value = number(decode(read_small(parsed.path(file), _COUNTER_BYTES)))
        if type(value) is int:
            yield file, {counted: value}


def record_files(parsed: ParsedCheckpoint) -> list[str]:
    """Return the files such as `meta.yaml` or `training_step.json`, which may hold counters and scores."""

    def is_record(file: str) -> bool:
        words = words_in(split_suffix(file.rpartition("/")[2])[0])
        return bool(words & _RECORD_WORDS) and words <= _RECORD_WORDS | {"train", "training"}

    return [file for file in parsed.files if is_text_record(file) and is_record(file)][:_MOST_FILES]


def read_record(parsed: ParsedCheckpoint, file: str) -> tuple[dict[Any, Any], str | None]:
    """Return the mapping in a JSON or YAML file, and what is wrong if it cannot be parsed."""
    is_yaml = file.lower().endswith(YAML_SUFFIXES)
    if not is_yaml and (document := parsed.document(file, needed=False)):
        return document, None
    if parsed.files[file].size > (limit := limits.YAML_BYTES if is_yaml else limits.JSON_BYTES):
        return {}, f"is larger than {limit} bytes"
    try:
        content = decode(
            read_small(parsed.path(file), limit) if is_yaml else read_json_text(parsed.path(file))
        )
        value = yaml_value(content) if is_yaml else json.loads(content)
    except (ValueError, RecursionError) as error:
        return {}, f"is not valid {'YAML' if is_yaml else 'JSON'} ({error})"
    return (value, None) if isinstance(value, dict) else ({}, "holds no names with values")
