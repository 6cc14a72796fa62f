"""Reads the text that trainers and people leave beside their tensors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager


def encoding_of(start: bytes) -> str:
    """Return the kind of Unicode that a file is in, given its first four bytes or more."""
    return json.detect_encoding(start)


def decode(content: bytes) -> str:
    """Return the text. Bytes that are not UTF-8 are kept as in a file name, since they may be one."""
    encoding = encoding_of(content)
    return content.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def yaml_value(text: str) -> object:
    """Parse YAML, with every scalar as text and every tag ignored. Raises ValueError."""
    import yaml  # few saves need it, and it is slow to import

    with _as_value_error():
        loader = yaml.BaseLoader(text)
        root = loader.get_single_node()
        pairs = root.value if isinstance(root, yaml.MappingNode) else ()
        seen: dict[str, str] = {}
        # The library would let the last of two keys win silently.
        for key, value in (pair for pair in pairs if all(isinstance(node, yaml.ScalarNode) for node in pair)):
            if seen.setdefault(key.value, value.value) != value.value:
                raise ValueError(f"{key.value} is given twice")
        return root and loader.construct_document(root)


def yaml_scalars(text: str) -> list[str]:
    """Return the keys and values of YAML or JSON in their order. Raises ValueError."""
    import yaml

    with _as_value_error():
        return [
            event.value for event in yaml.parse(text, yaml.BaseLoader) if isinstance(event, yaml.ScalarEvent)
        ]


@contextmanager
def _as_value_error() -> Iterator[None]:
    import yaml

    try:
        yield
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(getattr(error, "problem", None) or type(error).__name__) from None
