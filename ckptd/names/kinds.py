"""What kind of file or folder a name suggests."""

import functools
import re

from ckptd.names.parser import Kind, parse, split_suffix, stem_of, words_in, words_of
from ckptd.names.words import (
    ADVERSARY_WORDS,
    BOOKKEEPING_WORDS,
    CHECKPOINT_WORDS,
    DATA_WORDS,
    FILLER_WORDS,
    FIXED_WORDS,
    FOLDER_WORDS,
    GENERIC_WORDS,
    INPUT_WORDS,
    LEAD_WORDS,
    LOG_WORDS,
    MARKER_WORDS,
    NOTE_WORDS,
    OPTIMIZER_WORDS,
    SCORE_WORDS,
    SPLIT_WORDS,
    STAGING_WORDS,
    STATE_WORDS,
    TUNED_WORDS,
    UNIT_WORDS,
    VAGUE_DATA_WORDS,
    WEIGHT_WORDS,
)

YAML_SUFFIXES = (".yaml", ".yml")
SCORE_NAME = re.compile(rf"(^|[_/ .-])({'|'.join(SCORE_WORDS)}|val|eval)($|[_/ .@\d-])", re.IGNORECASE)

_TENSOR_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".pkl", ".distcp", ".metadata")
_CHECKED_SUFFIXES = (".zip", ".keras", ".npz", ".h5", ".hdf5", ".msgpack", ".pickle", ".index")
# Hardly anything but a model is stored under these.
_MODEL_SUFFIX = re.compile(
    r"\.((pt|pth|ckpt|chkpt)(\.[\w.]+)?|safetensors|keras|msgpack|pdparams|pdopt|distcp|nemo|caffemodel"
    r"|solverstate|eqx|flax|h5|hdf5|data-\d+-of-\d+)$"
)
# These hold models and data alike. With a number, the second kind is a dataset unless a word says otherwise.
_ANY_DATA_SUFFIX = re.compile(r"\.(pkl|pickle|dill|joblib|np[yz]|bin|zip|tar|tgz|gz|zst|xz|index|params)$")
_SHARD_SUFFIXES = (".bin", ".npy", ".tar", ".gz", ".zst")
_NOTE_SUFFIX = re.compile(r"\.(log|out|err|md|csv|tsv|html|png|jpe?g|gif|wav|mp4|lock|swp|ds_store)$", re.I)
_HARMLESS = re.compile(
    r"^events\.out\.|\.(log|out|err|txt|md|rst|json|jsonl|ndjson|ya?ml|toml|cfg|ini|conf|gin|csv|tsv|xml|html?|pdf"
    r"|png|jpe?g|gif|svg|webp|bmp|tiff?|wav|mp3|flac|mp4|webm|py|pyc|ipynb|sh|sbatch|jinja|lock|pid|done|wandb"
    r"|md5|sha\d*(sum)?|crc(32c?)?|etag|dot|parquet|arrow|tfrecords?|[oe]\d+)(\.(\d+|gz|bak|old))*$"
)
_TEMPORARY = re.compile(r"(^|/)\.(tmp|nfs)[^/]*$|\.(tmp|temp|part|partial)$", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(^|/)(random_states|rng_state|scheduler|scaler|\w*args|config)[^/]*$")
_COUNTERS = (Kind.STEP, Kind.EPOCH, Kind.SAVE)
_SAVE_WORDS = (
    WEIGHT_WORDS | STATE_WORDS | UNIT_WORDS | {word for word in LEAD_WORDS | ADVERSARY_WORDS if len(word) > 4}
)


def is_tensor_file(name: str) -> bool:
    return name.lower().endswith(_TENSOR_SUFFIXES)


def is_container(file: str) -> bool:
    """Whether its suffix promises a format that ckptd can check, other than torch's and safetensors."""
    return file.lower().endswith(_CHECKED_SUFFIXES)


def is_text_record(file: str) -> bool:
    return file.lower().endswith((".json", *YAML_SUFFIXES))


def is_for_serving(file: str) -> bool:
    """Whether it is a model in a format that no trainer resumes from, and that ckptd does not read."""
    return file.lower().endswith((".onnx", ".gguf", ".tflite"))


def is_temporary(name: str) -> bool:
    return _TEMPORARY.search(name) is not None


def is_harmless(name: str) -> bool:
    """Whether a file is a log, a picture, a config or the like, or is still being written."""
    return _HARMLESS.search(name.lower().rpartition("/")[2]) is not None or is_temporary(name)


def is_note(file: str) -> bool:
    """Whether a file in a save is a log, a result or the like, which resuming does not need."""
    return _NOTE_SUFFIX.search(file) is not None or not words_in(file).isdisjoint(NOTE_WORDS)


def is_bookkeeping(file: str) -> bool:
    """Whether a file of a checkpoint holds random state, a scheduler or settings, and so no weights."""
    return _BOOKKEEPING.search(file) is not None


def is_named_best(name: str) -> bool:
    """Whether a checkpoint, link or pointer file stands for the best so far, and not for the latest."""
    return "best" in name.lower() and any("best" in (word[:4], word[-4:]) for word in words_in(name))


def is_named_latest(name: str) -> bool:
    """Whether a checkpoint, link or pointer file stands for the latest save."""
    return not words_in(name).isdisjoint(("last", "latest"))


def is_named_state(name: str) -> bool:
    """Whether a name speaks of an optimizer or of training state."""
    return not words_in(name).isdisjoint(STATE_WORDS)


def is_named_marker(name: str) -> bool:
    return not words_in(name).isdisjoint(MARKER_WORDS)


def is_named_side_file(name: str) -> bool:
    """Whether a file without weights belongs, by its name, to the save that has its number."""
    return bool(words_in(name) & (STATE_WORDS | MARKER_WORDS | BOOKKEEPING_WORDS)) and not is_note(name)


def is_training_state(name: str) -> bool:
    """Whether a file is called `optimizer.ckpt`, `last_rng.pt` or the like, and so holds no weights."""
    words, telling = words_of(name), OPTIMIZER_WORDS | (BOOKKEEPING_WORDS & GENERIC_WORDS)
    return bool(words & telling) and words <= telling | STATE_WORDS | FIXED_WORDS | FILLER_WORDS


def is_shared_state(file: str) -> bool:
    """Whether a file is named as training state and has no number, so that every save overwrites it."""
    is_unnumbered = is_tensor_file(file) and not any(map(str.isdigit, file))
    return is_unnumbered and is_named_state(file) and not is_named_best(file)


def is_named_temporary(name: str) -> bool:
    """Whether a file is called just `tmp.pth.tar`, `temp_model.pt` or the like."""
    words = words_of(name)
    return bool(words & STAGING_WORDS) and words <= STAGING_WORDS | GENERIC_WORDS


def role_words(name: str) -> frozenset[str]:
    """Return the words that say which part of a checkpoint a file holds, such as `ema` or `optimizer`."""
    return words_of(name) & (GENERIC_WORDS - CHECKPOINT_WORDS)


def is_named_as_data(name: str) -> bool:
    """Whether a name speaks of samples, features or a starting point, and not of a trained model."""
    words = words_in(stem_of(name))
    if words & INPUT_WORDS:
        return not words & (UNIT_WORDS | TUNED_WORDS)
    if words & DATA_WORDS:
        return not words & WEIGHT_WORDS
    return bool(words & VAGUE_DATA_WORDS) and words <= VAGUE_DATA_WORDS | SPLIT_WORDS | UNIT_WORDS


def is_data_folder(name: str) -> bool:
    """Whether a folder's whole name says so. `data_augmentation` may be a run."""
    words, telling = words_in(name), DATA_WORDS | VAGUE_DATA_WORDS | INPUT_WORDS
    return bool(words & telling) and words <= telling | SPLIT_WORDS


def is_log_folder(name: str) -> bool:
    return bool(words := words_in(name)) and words <= LOG_WORDS | SPLIT_WORDS


@functools.lru_cache(maxsize=256)
def is_folder_of_saves(name: str) -> bool:
    """Whether a folder is called just `checkpoints` or the like. `teacher_checkpoints` is another run's."""
    words = words_in(name)
    is_named_so = bool(words & FOLDER_WORDS) and words <= FOLDER_WORDS | {"model", "models"}
    return (is_named_so and name != ".snapshots") or name == "lightning_logs"


@functools.lru_cache(maxsize=32768)
def could_be_a_save(file: str) -> bool:
    """Whether a file that is not recognised could be a checkpoint all the same.

    A wrong yes makes someone add an `ignore` pattern. A wrong no could start a trainer from scratch.
    """
    lower = file.lower()
    if lower.startswith(".") or is_harmless(lower) or is_named_temporary(lower):
        return False
    suffix = _MODEL_SUFFIX.search(lower) or _ANY_DATA_SUFFIX.search(lower)
    stem = file[: suffix.start()] if suffix else split_suffix(file)[0]
    words = words_in(stem)
    if is_named_as_data(stem) or (is_bookkeeping(lower) and not words & WEIGHT_WORDS):
        return False
    if _MODEL_SUFFIX.search(lower):
        return not (words and words <= SPLIT_WORDS)
    has_number = step_in(file) is not None
    if words & _SAVE_WORDS or (has_number and words_in(file) & _SAVE_WORDS):
        return bool(suffix or has_number or words & (FIXED_WORDS | FOLDER_WORDS))
    if suffix and words & FIXED_WORDS:
        return True
    if words & (SPLIT_WORDS | LOG_WORDS | VAGUE_DATA_WORDS) or lower.endswith(_SHARD_SUFFIXES):
        return False
    return has_number and bool(suffix or "." not in file)


def step_in(name: str) -> int | None:
    """Return the number in a name that probably counts steps. The digit of `v2` does not."""
    numbers = [
        number
        for number in parse(name).numbers
        if number.integer is not None and number.kind is not Kind.DATE
    ]
    counters = [number for number in numbers if number.kind in _COUNTERS]
    others = [n for n in numbers if len(n.text) > 1 or not n.label or n.start > n.label_start + len(n.label)]
    return next((number.integer for number in reversed(counters or others)), None)


def counts_steps(name: str) -> bool:
    """Whether a word in the name says that its number is a step, an epoch or a checkpoint's."""
    return any(number.kind in _COUNTERS for number in parse(name).numbers)
