"""Finds the files that a loader needs besides the weights: config, tokenizer and vocabulary."""

import json
import math
import os
import posixpath
import re
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.dtypes import DType
from ckptd.formats.pickles import Global, Instance
from ckptd.formats.values import attributes, dig, mapping, number, sequence, spend, text
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.weights import WeightSet

COMPANION = re.compile(
    r"(\w*_)?config\.json|tokenizer[\w.]*|\w*vocab\w*\.(json|txt)|merges\.txt|[\w.]*\.(model|spm|tiktoken)"
    r"|special_tokens_map\.json|added_tokens\.json|chat_template\.\w+|normalizer\.json|(modeling|configuration|tokenization)_\w+\.py"
)
_CONFIG_KEYS = ("model_config", "model_args", "config", "cfg", "hyper_parameters", "hparams", "args")
# Header entries that describe the source file's own bytes, and would be wrong in another.
_ABOUT_THE_FILE = re.compile(r"format$|ckptd\.|DCP_|sshs_\w*hash$|modelspec\.hash_")
_SHORTEST_ACCESS_TOKEN = 16
_SECRET_NAME = re.compile(
    r"secret|passw|credential|authoriz|(api|access|private|wandb|license)_?key|(^|[_.-])(auth|key|pwd|dsn)$"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$|webhook",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/\s]*:[^/\s]*@|[?&](token|key|sig|signature|x-amz-\w+)="
    r"|\b(hf_|sk-|ghp_|xox[bp]-|AKIA)[\w-]{16,}|PRIVATE KEY",
    re.IGNORECASE,
)


def companion_files(parsed: ParsedCheckpoint, weights: WeightSet) -> dict[str, Path]:
    """Return, by name, the files that a loader needs besides the weights."""
    run = parsed.candidate.run
    found = {
        name: run / name for name in os.listdir(run) if COMPANION.fullmatch(name) and (run / name).is_file()
    }
    # The checkpoint's own files replace the run's, and those beside the weights replace both.
    for wanted in dict.fromkeys(["", posixpath.dirname(weights.file)]):
        for file in parsed.files:
            folder, name = posixpath.split(file)
            if folder == wanted and COMPANION.fullmatch(name):
                found[name] = parsed.path(file)
    return {name: path for name, path in found.items() if name not in parsed.not_exported}


def with_dtype(config: bytes, dtype: DType) -> bytes:
    """Return the config with its dtype changed, or `from_pretrained` would cast the weights back."""
    try:
        fields = json.loads(config)
    except ValueError:
        return config
    changes = {key: dtype.name for key in ("dtype", "torch_dtype") if key in mapping(fields)}
    return json.dumps(fields | changes, indent=2).encode() if changes else config


def embedded_config(parsed: ParsedCheckpoint, weights: WeightSet) -> bytes | None:
    """Return as JSON the config that is stored inside the checkpoint's tensor files, if there is one."""
    trees = [parsed.tree(file) for file in (weights.file, *parsed.contents)]
    for config in (dig(tree, key) for tree in trees for key in _CONFIG_KEYS):
        if mapping(config):
            return json.dumps(_as_json_value(config, set(), [limits.PATHS]), indent=2).encode() + b"\n"
    return None


def header_entries(parsed: ParsedCheckpoint, weights: WeightSet) -> tuple[dict[str, str], list[str]]:
    """Return the source's header metadata that an export takes, and the names of entries that seem secret.

    Loaders read settings there, such as a LoRA's alpha.
    """
    files = (parsed.contents[file] for file in weights.files if file in parsed.contents)
    entries = {
        name: value
        for contents in files
        for name, value in contents.metadata.items()
        # Tied names become tensors of their own.
        if not (_ABOUT_THE_FILE.match(name) or value in weights.tensors)
    }
    secret = [name for name, value in entries.items() if _seems_secret(name, value)]
    return {name: value for name, value in entries.items() if name not in secret}, secret


def _seems_secret(name: str, value: str) -> bool:
    pairs = [(name, value), *re.findall(r'"([^"]+)"\s*:\s*"([^"]+)', value)]  # the value may be JSON
    # A short `token` is a word of the vocabulary, such as the one that calls up an adapter.
    names = (key for key, each in pairs if not key.endswith("token") or len(each) >= _SHORTEST_ACCESS_TOKEN)
    return bool(_SECRET_VALUE.search(value)) or any(map(_SECRET_NAME.search, names))


def as_json(tree: object) -> bytes:
    """Return all that JSON can say of a parsed file. Tensors become null, and secrets stay."""
    return (
        json.dumps(_as_json_value(tree, set(), [limits.PATHS], keeps_secrets=True), indent=1).encode() + b"\n"
    )


def _as_json_value(
    value: object, ancestors: set[int], budget: list[int], keeps_secrets: bool = False
) -> object:
    """Convert a parsed value to JSON types. Without `keeps_secrets`, remove whatever looks like one."""
    spend(budget, 1)
    value = attributes(value).get("_val", value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Global):
        return f"{value.module}.{value.name}"
    if (words := text(value)) is not None:
        return "<removed>" if not keeps_secrets and _SECRET_VALUE.search(words) else words
    if (found := number(value)) is not None:
        return found if math.isfinite(found) else str(found)
    if id(value) in ancestors or len(ancestors) > limits.NESTING:
        return None
    inside = ancestors | {id(value)}
    if isinstance(value, list | tuple) or sequence(value):
        return [_as_json_value(item, inside, budget, keeps_secrets) for item in sequence(value)]
    if not isinstance(value, dict | Instance):
        return None
    fields = {
        str(key): _as_json_value(item, inside, budget, keeps_secrets)
        for key, item in mapping(value).items()
        if type(key) in (str, int)
    }
    for key, item in fields.items():
        if not keeps_secrets and item and isinstance(item, str | dict | list) and _SECRET_NAME.search(key):
            fields[key] = "<removed>"
    return fields
