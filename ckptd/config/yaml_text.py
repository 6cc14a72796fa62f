"""Reads YAML more strictly than the library does, and reports its errors in plain words."""

import re
from pathlib import Path
from typing import Any

import yaml

from ckptd.errors import UsageError

MAX_CONFIG_BYTES = 1 << 20
MAX_VALUES = 200_000


def key_spelling(key: object) -> str:
    """Return a key in lower case, with underscores in place of hyphens and spaces."""
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


class _StrictLoader(yaml.SafeLoader):
    """Rejects repeated keys, and leaves numbers and dates as text.

    The library would let the last of two keys win silently, and read `010` as 8 and `1:30` as 90.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        """Reject a document that holds a NUL character or too many values.

        An alias is counted each time it is used, since a few lines can expand to billions of values.
        """
        unfolded = [node]
        for child in unfolded:
            if isinstance(child, yaml.MappingNode):
                unfolded += [half for pair in child.value for half in pair]
            elif isinstance(child, yaml.SequenceNode):
                unfolded += child.value
            elif "\0" in child.value:
                raise yaml.MarkedYAMLError(problem="holds a NUL character", problem_mark=child.start_mark)
            if len(unfolded) > MAX_VALUES:
                raise yaml.MarkedYAMLError(problem=f"holds more than {MAX_VALUES} values, counting aliases")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := key_spelling(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> str:
        return str(node.value)


for _kind in ("int", "float", "timestamp"):
    _StrictLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _StrictLoader.construct_number)


def parse_yaml(content: bytes | str, source: object) -> Any:
    """Parse YAML text. Raises UsageError, with `source` as the name of the text."""
    try:
        return yaml.load(content, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = (
            f"{error.context} {error.problem}" if str(error.problem).startswith("but") else error.problem
        )
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(problem) else ""
        if "alias" in f"{error.context} {problem}":
            advice = '; a pattern that starts with * needs quotes, as in "*.npz"'
        raise UsageError(f"{source}{line}: {problem}{advice}") from None
    except yaml.YAMLError:
        raise UsageError(f"{source} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{source} is nested too deeply") from None


def read_yaml(file: Path) -> dict[Any, Any]:
    """Return the mapping in a config file, which may be empty. Raises UsageError."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the config file {file}: {error.strerror}") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise UsageError(f"{file} is larger than {MAX_CONFIG_BYTES} bytes, so it is not a config file")
    return parse_settings(content, file)


def parse_settings(content: bytes, source: object) -> dict[Any, Any]:
    """Like `parse_yaml`, for a text that is to hold a mapping or nothing."""
    raw = parse_yaml(content, source)
    if raw is not None and not isinstance(raw, dict):
        raise UsageError(f"{source} must hold `key: value` lines; see config.example.yaml")
    return raw or {}
