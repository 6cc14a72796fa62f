"""Reads the small text files in a save: whether its JSON is whole, and the counters and scores in them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.part_names import is_named_side_file, is_note, split_suffix, words_in

_MOST_FILES = 100
_MOST_BYTES = 1 << 20
_RECORD_BYTES = 4096
_LONGEST_LITERAL = len("-Infinity")
_YAML_NUMBER = re.compile(r"^([A-Za-z][\w /-]*): +(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?) *\r?$", re.MULTILINE)
_RECORD_WORDS = {"checkpoint", "ckpt", "meta", "metadata", "state", "step"}
# What a file with one of these names counts, if it holds just a number.
_COUNTS = {"step": "step", "iteration": "step", "epoch": "epoch", "counter": "epoch"}


def cut_json_files(parsed: ParsedCheckpoint) -> tuple[str, ...]:
    """Return the members that end before their JSON value does. Some trainers leave a file so by design."""
    files = [file for file in parsed.find("*.json") if not is_note(file)][:_MOST_FILES]
    return tuple(parsed.in_run(file) for file in files if _is_cut_short(parsed, file))


def _is_cut_short(parsed: ParsedCheckpoint, file: str) -> bool:
    """Whether it is the start of a JSON value. Some trainers put YAML or JSON Lines under this suffix."""
    size = parsed.files[file].size
    with parsed.path(file).open("rb") as stream:
        content = stream.read(_MOST_BYTES).decode("utf-8-sig", "replace").strip()
        if size > _MOST_BYTES:
            stream.seek(size - _RECORD_BYTES)
            return content.startswith(("{", "[")) and not stream.read().rstrip().endswith((b"}", b"]"))
    try:
        json.loads(content)
    except json.JSONDecodeError as error:
        is_at_the_end = error.pos >= len(content) - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
        return not content or (content[0] in "{[" and is_at_the_end and error.msg != "Extra data")
    except (ValueError, RecursionError):
        return False
    return False


def text_records(parsed: ParsedCheckpoint) -> Iterator[dict[str, Any]]:
    """Yield the numbers in files such as `meta.yaml`, `training_step.json`, or an `epoch` with one number."""
    for file, contents in parsed.contents.items():
        if type(contents.tree) is int and (counted := _COUNTS.get(split_suffix(file)[0].lower())):
            yield {counted: contents.tree}
    small = [file for file, member in parsed.files.items() if 0 < member.size <= _RECORD_BYTES]
    for file in (file for file in small[:_MOST_FILES] if file not in parsed.contents):
        stem, suffix = split_suffix(file.rpartition("/")[2])
        words = words_in(stem)
        is_record = bool(words & _RECORD_WORDS) and words <= _RECORD_WORDS | {"train", "training"}
        if suffix == ".json":
            if is_record or (not parsed.candidate.is_folder and is_named_side_file(file)):
                yield parsed.document(file, needed=False)
        elif stem.lower() in _COUNTS or (is_record and suffix in (".yaml", ".yml")):
            content = parsed.path(file).read_bytes().decode("utf-8-sig", "replace")
            if stem.lower() in _COUNTS and re.fullmatch(r"\s*[0-9]{1,18}\s*", content):
                yield {_COUNTS[stem.lower()]: int(content)}
            else:
                yield {name: float(value) for name, value in _YAML_NUMBER.findall(content)}
