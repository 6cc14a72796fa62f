"""Sums up what tells the saves of one training from another's: their tensors and their stored arguments."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import xxhash

from ckptd.formats.roles import join
from ckptd.formats.tensors import OpaqueTensor
from ckptd.formats.values import dig, mapping, sequence, text
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.progress import COUNTER_KEYS
from ckptd.layouts.weights import WeightSet
from ckptd.model.records import TensorSummary
from ckptd.names.parser import parse, words_in
from ckptd.names.words import MODEL_WORDS

# Trainers store their arguments under keys, or in JSON files, whose names end in one of these.
_ARGUMENTS = re.compile(r"(?:^|_)(args|arguments|cfg|config|hparams|hyper_?param\w*|options|settings)$")
# Beside the weights, these say which of several runs or processes has saved.
_IDENTITY_KEYS = ("fold", "seed", "rank")
# These arguments say how far training has come, where it resumed, or how it was launched.
_PASSING = re.compile(
    r"resum|restor|continu|(^|_)(start|cur|curr|current|last|best|consumed)_|_seen$|(run|job|wandb)_?id$"
    r"|^(load_?)?(load|ckpt|checkpoint)(_(path|dir|file|from))?$|^(gpus?|device|(num_)?workers)$"
    r"|(^|_)(time|timestamp|date|host|hostname|addr|port|url|pid)$",
    re.IGNORECASE,
)
_SAMPLED_TENSORS = 16
_MOST_ARGUMENTS, _DEEPEST_ARGUMENT, _LONGEST_LIST = 300, 3, 20
_HASH_BITS = 32


def summarise_tensors(parsed: ParsedCheckpoint, sets: Sequence[WeightSet]) -> TensorSummary:
    """Return a summary of the weights' names and shapes. It is the same whatever the files are called."""
    # One integer for each tensor, with the name's hash above the shape's, so that it sorts by name.
    tensors = sorted(
        {
            _hash(join(prefix, name)) << _HASH_BITS
            | (0 if isinstance(tensor, OpaqueTensor) else _hash(repr(tensor.shape)))
            for weights in sets
            for prefix in [_prefix_of(parsed, weights)]
            for name, tensor in weights.tensors.items()
        }
    )
    names, shapes, count, last = xxhash.xxh32(), xxhash.xxh32(), 0, None
    for tensor in tensors:
        shapes.update(tensor.to_bytes(8))
        if (name := tensor >> _HASH_BITS) != last:
            names.update(name.to_bytes(4))
            count, last = count + 1, name
    sample = (f"{tensor:016x}" for tensor in tensors[:_SAMPLED_TENSORS])
    return TensorSummary(count, names.hexdigest(), shapes.hexdigest(), " ".join(sample))


def _prefix_of(parsed: ParsedCheckpoint, weights: WeightSet) -> str:
    """Return the key of a set inside its file, unless that only says that it is the model."""
    roles = parsed.roles.get(weights.file)
    is_in_a_file = roles is not None and weights.key in roles.weights
    return weights.key if is_in_a_file and not words_in(weights.key) <= MODEL_WORDS | {"module"} else ""


def stored_arguments(parsed: ParsedCheckpoint) -> dict[str, str]:
    """Return a hash of each argument that a trainer has stored and that stays the same within one run.

    The values themselves are not kept, since they may be secrets.
    """
    found: dict[str, str] = {}
    own_name = parse(parsed.name, True).template
    for stored in _argument_groups(parsed):
        for name, value in _flattened(stored, "", _DEEPEST_ARGUMENT):
            is_resume_path = "/" in value and own_name in parse(value[-255:].replace("/", " "), True).template
            if not is_resume_path:
                found.setdefault(name, f"{_hash(value) & 0xFFFFFF:06x}")
            if len(found) == _MOST_ARGUMENTS:
                return found
    return found


def _argument_groups(parsed: ParsedCheckpoint) -> Iterator[object]:
    for contents in parsed.contents.values():
        root = mapping(contents.tree)
        for record in (root, mapping(root.get("meta"))):
            yield {key: record[key] for key in _IDENTITY_KEYS if key in record}
        for key in (key for key in root if type(key) is str and _ARGUMENTS.search(key)):
            yield _decoded(root[key])
    files = (file for file in parsed.find("*.json") if _ARGUMENTS.search(file.removesuffix(".json")))
    yield from (parsed.document(file, needed=False) for file in files if "/" not in file)


def _decoded(arguments: object) -> object:
    """Return arguments that were stored as JSON text as a mapping."""
    with suppress(ValueError, RecursionError):
        return json.loads(arguments) if type(arguments) is str else arguments
    return None


def _flattened(group: object, prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield the plain values in nested arguments as text, by their dotted names."""
    for key in list(mapping(group))[:_MOST_ARGUMENTS]:
        if type(key) is not str or key in COUNTER_KEYS or _PASSING.search(key):
            continue
        name, value = join(prefix, key[:100]), dig(group, key)
        if (plain := _as_text(value)) is not None:
            yield name, plain
        elif items := sequence(value):
            yield name, repr([_as_text(item) for item in items[:_LONGEST_LIST]])
        elif depth > 1:
            yield from _flattened(value, name, depth - 1)


def _as_text(value: object) -> str | None:
    is_number = type(value) in (bool, float) or (type(value) is int and abs(value) < 1 << 64)
    return repr(value) if is_number else text(value)


def _hash(words: str) -> int:
    return zlib.crc32(words.encode(errors="backslashreplace"))
