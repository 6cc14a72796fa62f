"""The sets of weights in a save, and which of them is the model."""

import posixpath
import re
from collections import defaultdict

from msgspec import Struct

from ckptd.errors import UsageError
from ckptd.formats.roles import join
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, parts_of
from ckptd.formats.values import mapping
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.findings import FindingCode, State
from ckptd.model.structs import replace
from ckptd.names.kinds import is_bookkeeping
from ckptd.names.parser import stem_of, words_in, words_of
from ckptd.names.words import HELPER_WORDS, LEAD_WORDS, MODEL_WORDS, PART_WORDS
from ckptd.units import format_list

ASSEMBLED = "consolidated"
# Hugging Face pads both numbers. A name such as `rank-0-of-1` is no shard, and has no index.
_SHARD = re.compile(r"(.+)-(\d{5,6})-of-(\d{5,6})(\.safetensors|\.bin)")
_RANK = re.compile(r"(?<![a-z])(rank|shard|consolidated\.)[-_]?\d+", re.IGNORECASE)
_PLAIN_WORDS = MODEL_WORDS | {"adapter", "diffusion", "module", "net", "network", "params", "app", "fsdp"}


class WeightSet(Struct, frozen=True):
    """The tensors of one model in a checkpoint, such as the model itself or its EMA copy."""

    key: str
    file: str  # where a loader starts: the file itself, or the index of its shards
    files: tuple[str, ...]
    tensors: dict[str, AnyTensor]
    is_safetensors: bool = False
    not_tensors: tuple[str, ...] = ()  # entries that an export cannot hold
    parts: tuple[str, ...] = ()  # the keys of the sets that it was joined from

    @property
    def words(self) -> set[str]:
        return set().union(*(words_of(part) for part in self.key.split("/")))

    @property
    def is_plain_model(self) -> bool:
        """Whether its own name, apart from any folder, calls it just a model."""
        return words_of(self.key) <= _PLAIN_WORDS

    @property
    def is_leading(self) -> bool:
        """Whether its key calls it the generator, the actor or the like."""
        return bool(self.words & LEAD_WORDS) and self.words <= LEAD_WORDS | _PLAIN_WORDS

    @property
    def is_helper(self) -> bool:
        """Whether its key or its file calls it a critic, a discriminator or the like."""
        own_file = self.file if "/" not in self.key else ""
        return bool((words_in(self.key) | words_in(own_file)) & HELPER_WORDS - {"ema", "target"})


def weight_sets(parsed: ParsedCheckpoint, loose: bool = False) -> list[WeightSet]:
    """Return the sets of weights, and report missing shards. With `loose`, any tensors count."""
    sets: list[WeightSet] = []
    shards: dict[str, list[str]] = defaultdict(list)
    for file in parsed.files:
        if match := _SHARD.fullmatch(file):
            shards[f"{match[1]}{match[4]}.index.json"].append(file)
    for index in parsed.find("*.safetensors.index.json", "*.bin.index.json"):
        shards.setdefault(index, [])
    merged = [
        _merge_shards(parsed, index, files)
        for index, files in shards.items()
        if not are_slices(parsed, files)
    ]
    sets += [weight_set for weight_set in merged if weight_set.tensors]
    in_shards = {file for weight_set in merged for file in weight_set.files}

    for file, roles in parsed.roles.items():
        contents = parsed.contents[file]
        if loose and contents.exportable:
            sets.append(WeightSet("model", file, (file,), contents.exportable))
        takes_any = loose and not (is_bookkeeping(file) and len(parsed.files) > 1)
        for path, tensors in (roles.weights | (roles.loose if takes_any else {})).items():
            if file in in_shards:
                continue
            # safetensors' own save_model drops tied names, and notes them in the metadata.
            notes = contents.metadata.items()
            tied = {name: tensors[kept] for name, kept in notes if kept in tensors and name != "format"}
            is_safetensors = contents.format == "safetensors"
            others = tuple(roles.not_tensors.get(path, ()))
            sets.append(
                WeightSet(path or _key_of(file), file, (file,), tied | tensors, is_safetensors, others)
            )
    return _assembled(parsed) + _mark_slices(sets, parsed.cannot_merge)


def choose_weights(sets: list[WeightSet], key: str | None, series: str) -> WeightSet:
    """Return the set called `key` or, without one, the model. If none is preferred, that is all of them."""
    return preferred_weights(sets, key, series) or _joined(_models_among(sets))


def preferred_weights(sets: list[WeightSet], key: str | None, series: str) -> WeightSet | None:
    """Return the set called `key` or, without one, the model itself and not its EMA copy or a helper."""
    if not sets:
        raise UsageError("it holds no tensors")
    if key is None and sets[0].key == ASSEMBLED and not any(weights.is_safetensors for weights in sets):
        return sets[0]
    if key is not None:
        for weight_set in sets:
            if key in (
                weight_set.key,
                weight_set.file,
                f"{weight_set.file}:{weight_set.key}",
                posixpath.dirname(weight_set.key),
            ):
                return weight_set
        if parts := [weights for weights in sets if weights.key.startswith(f"{key}.")]:
            return _joined(parts, key)
        if within := [found for weights in sets if (found := _under_prefix(weights, key))]:
            return within[0]
        names = ", ".join(dict.fromkeys(weights.key for weights in sets))
        raise UsageError(f"it has no weights called {key!r}; --key takes one of: {names}")

    whole = [found for found in sets if not all(isinstance(t, OpaqueTensor) for t in found.tensors.values())]
    if not (models := _models_among(whole)):
        return sets[0]  # exporting it says why none will do
    # Flax nests a dictionary for each layer under one key. A layer may have any name, such as `value`.
    if layers := [weights for weights in models if weights.key.startswith("params.")]:
        in_file = (weights for weights in sets if weights.file == layers[0].file)
        return _joined([weights for weights in in_file if f"{weights.key}.".startswith("params.")], "params")
    if len({words_of(weights.file) & PART_WORDS - {"ema"} for weights in models} - {frozenset()}) > 1:
        leading = [weights for weights in models if words_of(weights.file) & LEAD_WORDS]
        return leading[0] if len(leading) == 1 else None  # such as `encoder_5.pt` and `decoder_5.pt`
    words = _PLAIN_WORDS | (words_of(series) - PART_WORDS)
    if plain := [weights for weights in models if weights.words <= words and not weights.key.isdigit()]:
        return max(plain, key=lambda weights: (weights.is_safetensors, len(weights.tensors)))
    if len(leading := [weights for weights in models if weights.is_leading]) == 1:
        return leading[0]
    if len(called_model := [weights for weights in models if weights.key.endswith("/model")]) == 1:
        return called_model[0]
    return models[0] if len({weights.key for weights in _models_among(sets)}) == 1 else None


def _models_among(sets: list[WeightSet]) -> list[WeightSet]:
    """Return the sets without EMA copies and helpers, unless those are all there is."""
    models = [weights for weights in sets if "ema" not in weights.words] or sets
    models = [weights for weights in models if "ema" not in words_of(weights.file)] or models
    return [weights for weights in models if not weights.is_helper] or models


def are_one_model(chosen: str, other: str) -> bool:
    """Whether two keys stand for a model's own weights and for those assembled from its optimizer."""
    return other == ASSEMBLED or (chosen == ASSEMBLED and words_of(other) <= _PLAIN_WORDS)


def _assembled(parsed: ParsedCheckpoint) -> list[WeightSet]:
    paths = {part.record.path for tensor in parsed.assembled.values() for part in parts_of(tensor)}
    files = tuple(file for file in parsed.files if parsed.path(file) in paths)
    return [WeightSet(ASSEMBLED, files[0], files, parsed.assembled)] if files else []


def _key_of(file: str) -> str:
    folder = posixpath.dirname(file)
    if file.endswith(".metadata"):
        return folder or "model"
    return posixpath.join(folder, stem_of(file.removesuffix(".index.json")))


def _joined(parts: list[WeightSet], key: str | None = None) -> WeightSet:
    """Return one set, whose names start with what each part's key has beyond the `key` that they share."""
    keys = tuple(weights.key for weights in parts)
    shared = key or posixpath.commonpath([own.replace(".", "/") for own in keys]).replace("/", ".")
    prefixes = [own.replace("/", ".").removeprefix(shared).lstrip(".") for own in keys]
    by_file = [_part_named_by(weights.file) for weights in parts]
    if key is None and len(set(by_file)) == len(parts) and not any("/" in weights.file for weights in parts):
        prefixes = by_file  # without the step, which a key from a file's name has
    elif len(set(keys)) < len(keys):
        prefixes = [
            join(_key_of(weights.file).replace("/", "."), own)
            for weights, own in zip(parts, prefixes, strict=True)
        ]
    tensors: dict[str, AnyTensor] = {}
    for weights, prefix in zip(parts, prefixes, strict=True):
        is_wrapped = key is None and all(name.startswith("module.") for name in weights.tensors)
        for name, tensor in weights.tensors.items():
            tensors[join(prefix, name.removeprefix("module.") if is_wrapped else name)] = tensor
    files = tuple(dict.fromkeys(file for weights in parts for file in weights.files))
    others = tuple(name for weights in parts for name in weights.not_tensors)
    return WeightSet(key or format_list(keys), parts[0].file, files, tensors, not_tensors=others, parts=keys)


def _part_named_by(file: str) -> str:
    own = words_of(file) - MODEL_WORDS
    return "_".join(word for word in re.findall(r"[A-Za-z]+", stem_of(file)) if words_in(word) <= own)


def _under_prefix(weights: WeightSet, key: str) -> WeightSet | None:
    """Return the tensors whose names start with `key`, without it. The set's own key may come first."""
    for prefix in (key, key.removeprefix(f"{weights.key}.")):
        start = f"{prefix.rstrip('.')}."
        tensors = {n.removeprefix(start): t for n, t in weights.tensors.items() if n.startswith(start)}
        if tensors:
            return WeightSet(key, weights.file, weights.files, tensors)
    return None


def are_slices(parsed: ParsedCheckpoint, files: list[str]) -> bool:
    return any(
        "DCP_SHARDING_INFO" in parsed.contents[file].metadata for file in files if file in parsed.contents
    )


def _merge_shards(parsed: ParsedCheckpoint, index: str, present: list[str]) -> WeightSet:
    parsed.require(index)
    weight_map = parsed.document(index).get("weight_map")
    folder = posixpath.dirname(index)
    homes = {name: posixpath.join(folder, str(file)) for name, file in mapping(weight_map).items()}
    parsed.require(*sorted(set(homes.values())))
    tensors: dict[str, AnyTensor] = {}
    for name, file in homes.items():
        tensor = _top_level(parsed, file).get(name)
        if tensor is not None:
            tensors[name] = tensor
        elif file in parsed.contents and not parsed.roles[file].has_optimizer:
            parsed.report(
                FindingCode.MISSING, file, f"lacks {name}, which {posixpath.basename(index)} places there"
            )
            break
        elif file in parsed.files and file not in parsed.contents and not parsed.has_finding_on(file):
            message = (
                f"holds no tensors that can be read, though {posixpath.basename(index)} places {name} there"
            )
            parsed.report(FindingCode.UNKNOWN_FORMAT, file, message, State.CORRUPT)
            break
    files = tuple(sorted({*homes.values(), *present} & parsed.files.keys()))
    return WeightSet(_key_of(index), index, files, tensors, ".safetensors" in index)


def _top_level(parsed: ParsedCheckpoint, file: str) -> dict[str, AnyTensor]:
    roles = parsed.roles.get(file)
    return (roles.weights.get("") or roles.loose.get("") or {}) if roles else {}


def _mark_slices(sets: list[WeightSet], reason: str | None) -> list[WeightSet]:
    """Mark tensors that lie in one file for each rank as opaque, since they may be slices of larger ones."""
    ranks: dict[str, set[str]] = defaultdict(set)
    for weight_set in sets:
        ranks[_RANK.sub("", weight_set.file)].add(weight_set.file)

    def sliced(weights: WeightSet) -> WeightSet:
        what = f"{reason or 'the slice of one rank'}, which cannot be merged without knowing the model"
        tensors: dict[str, AnyTensor] = {
            name: OpaqueTensor(what, parts_of(t)) for name, t in weights.tensors.items()
        }
        return replace(weights, tensors=tensors, is_safetensors=False)

    def is_partial(weights: WeightSet) -> bool:
        return len(ranks[_RANK.sub("", weights.file)]) > 1 or bool(reason and not weights.is_safetensors)

    return [sliced(weights) if is_partial(weights) else weights for weights in sets]
