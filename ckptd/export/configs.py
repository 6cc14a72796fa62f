"""Turns settings into JSON, and takes out of that whatever should not be published."""

import json
import math
import re
from collections.abc import Callable

from ckptd.formats import limits
from ckptd.formats.dtypes import DType
from ckptd.formats.pickles import Global, Instance
from ckptd.formats.values import attributes, mapping, number, sequence, spend, text
from ckptd.layouts.credentials import may_be_secret

REMOVED = "<removed>"

# The settings whose text says how a model is built.
_FOR_A_LOADER = re.compile(
    r"(^|[._])(act|act_fn|activation|activation_function|arch|architecture|backbone|class|class_name|classes"
    r"|decoder|dtype|embedding|encoder|id2label|implementation|init|mode|model|model_name|module|norm|padding"
    r"|pooling|precision|schedule|size|target|type|variant)s?_?(\.\d+)?$",
    re.IGNORECASE,
)
# In a table such as `label2id`, "password" is a label, and its number is no secret.
_PASSWORD = re.compile(r"(?<!2id\.)(password|passwd)$", re.IGNORECASE)
_SHORT_NAME = re.compile(r"\w[\w.+/ -]{0,63}")
_NO_TEXT = re.compile(r"|-?inf|nan")
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,32}>|\[[A-Z]{1,12}\]")

# Takes a setting's path and its text.
Screen = Callable[[str, str], bool]


def as_json(tree: object) -> bytes:
    """Return all that JSON can say of a parsed file. Tensors become null, and secrets stay."""
    return json.dumps(_json_value(tree, set(), [limits.PATHS]), indent=1).encode() + b"\n"


def config_from_arguments(arguments: object) -> tuple[bytes, list[str]]:
    """Return a trainer's arguments with only the text that a loader needs, and the names of the rest."""
    removed: list[str] = []
    config = _without(_json_value(arguments, set(), [limits.PATHS]), _is_private_argument, "", removed)
    return json.dumps(config, indent=2).encode() + b"\n", list(dict.fromkeys(removed))


def without_secrets(config: bytes) -> tuple[bytes, list[str]]:
    """Return a loader's config and the names of the secrets in it. With none, it stays byte for byte."""
    removed: list[str] = []
    try:
        fields = _without(json.loads(config), may_be_secret, "", removed)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    return json.dumps(fields, indent=2).encode() if removed else config, list(dict.fromkeys(removed))


def with_dtype(config: bytes, dtype: DType) -> bytes:
    """Return the config with its dtype changed, or `from_pretrained` would cast the weights back."""
    try:
        fields = json.loads(config)
    except ValueError:
        return config
    changes = {key: dtype.name for key in ("dtype", "torch_dtype") if key in mapping(fields)}
    return json.dumps(fields | changes, indent=2).encode() if changes else config


def _is_private_argument(name: str, value: str) -> bool:
    if _NO_TEXT.fullmatch(value) or (name.endswith("_token") and _SPECIAL_TOKEN.fullmatch(value)):
        return False
    return may_be_secret(name, value) or not (_FOR_A_LOADER.search(name) and _SHORT_NAME.fullmatch(value))


def _without(value: object, is_private: Screen, name: str, removed: list[str]) -> object:
    """Return a JSON value without its private text. The paths of that are added to `removed`."""
    if isinstance(value, dict):
        return {
            key: _without(item, is_private, f"{name}.{key}".lstrip("."), removed)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without(item, is_private, name, removed) for item in value]
    is_numeric_password = type(value) is int and value >= 1000 and _PASSWORD.search(name)
    if is_numeric_password or (isinstance(value, str) and is_private(name, value)):
        removed.append(name)
        return REMOVED
    return value


def _json_value(value: object, ancestors: set[int], budget: list[int]) -> object:
    spend(budget, 1)
    value = attributes(value).get("_val", value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Global):
        return f"{value.module}.{value.name}"
    if (words := text(value)) is not None:
        return words
    if (found := number(value)) is not None:
        return found if math.isfinite(found) else str(found)
    if id(value) in ancestors or len(ancestors) > limits.NESTING:
        return None
    inside = ancestors | {id(value)}
    if isinstance(value, list | tuple) or sequence(value):
        return [_json_value(item, inside, budget) for item in sequence(value)]
    if not isinstance(value, dict | Instance):
        return None
    items = mapping(value).items()
    return {str(key): _json_value(item, inside, budget) for key, item in items if type(key) in (str, int)}
