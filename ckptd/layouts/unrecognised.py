"""Tells, by name alone, whether something that ckptd does not recognise could still be a checkpoint.

A wrong yes makes someone add an `ignore` pattern. A wrong no could start a trainer from scratch.
"""

import functools
import re

from ckptd.layouts.names import FIXED_WORDS, is_bookkeeping, is_named_temporary, is_temporary, stem_of
from ckptd.layouts.part_names import words_in

# Hardly anything but a model is stored under these.
_MODEL_SUFFIX = re.compile(
    r"\.((pt|pth|ckpt|chkpt)(\.[\w.]+)?|safetensors|keras|msgpack|pdparams|pdopt|distcp|nemo|caffemodel|solverstate"
    r"|eqx|flax|h5|hdf5|data-\d+-of-\d+)$"
)
# These hold models and data alike.
_CONTAINER_SUFFIX = re.compile(r"\.(pkl|pickle|dill|joblib|np[yz]|bin|zip|tar|tgz|gz|zst|xz|index|params)$")
# Numbered files with these are datasets, unless a word says otherwise.
_SHARD_SUFFIXES = (".bin", ".npy", ".tar", ".gz", ".zst")
_HARMLESS = re.compile(
    r"^events\.out\.|\.(log|out|err|txt|md|rst|json|jsonl|ndjson|ya?ml|toml|cfg|ini|conf|gin|csv|tsv|xml|html?|pdf"
    r"|png|jpe?g|gif|svg|webp|bmp|tiff?|wav|mp3|flac|mp4|webm|py|pyc|ipynb|sh|sbatch|jinja|lock|pid|done|wandb"
    r"|md5|sha\d*(sum)?|crc(32c?)?|etag|dot|parquet|arrow|tfrecords?|[oe]\d+)(\.(\d+|gz|bak|old))*$"
)
_NUMBER = re.compile(r"(?<![a-z\d])\d{1,18}(?!\d)|(?<=[a-z])\d{2,18}(?!\d)")
_STEP = re.compile(r"(?:step|iter|iteration|update|epoch|checkpoint|ckpt|chkpt|snapshot)[-_=. ]?(\d{1,18})")

_CHECKPOINT_WORDS = {"checkpoint", "checkpoints", "ckpt", "ckpts", "chkpt"}
_MODEL_WORDS = _CHECKPOINT_WORDS | {"model", "weights", "snapshot"}
_SAVE_WORDS = _MODEL_WORDS | {
    "actor", "agent", "critic", "discriminator", "epoch", "generator", "iter", "iteration", "net", "network",
    "optim", "optimizer", "params", "policy", "state", "step", "steps",
}  # fmt: skip
_DATA_WORDS = {
    "activations", "assets", "buffer", "cache", "cached", "chunk", "corpus", "dataset", "datasets",
    "embeddings", "features", "gradients", "grads", "latents", "logits", "mlruns", "pred", "predictions",
    "preds", "rollouts", "sample", "samples", "shard", "shards", "stats", "tokenized", "vocab",
}  # fmt: skip
# These also turn up in the settings that a model's name lists, as in `gpt_batch32.pt`.
_LOOSE_DATA_WORDS = {"batch", "data", "grad", "images", "labels", "tokens"}
_STEP_WORDS = {"epoch", "iter", "iteration", "step", "steps"}
_SPLIT_WORDS = {"eval", "test", "train", "val", "valid", "validation"}
_LOG_WORDS = {
    "code", "config", "configs", "core", "err", "job", "log", "logs", "metrics", "out", "slurm", "src",
    "stderr", "stdout", "tb", "tensorboard", "tokenizer", "venv", "wandb",
}  # fmt: skip
# What training starts from was not saved by it.
_INPUT_WORDS = {"init", "pretrained"}
_SAVE_FOLDER_WORDS = _CHECKPOINT_WORDS | {"saves", "saved", "snapshots"}


def is_harmless(name: str) -> bool:
    """Whether a file is a log, a picture, a config or the like, or is still being written."""
    return _HARMLESS.search(name.lower().rpartition("/")[2]) is not None or is_temporary(name)


def is_named_as_data(name: str) -> bool:
    """Whether a name speaks of samples, features or a starting point, and not of a trained model."""
    words = words_in(stem_of(name))
    if words & _INPUT_WORDS:
        return not words & (_STEP_WORDS | {"ft", "finetune", "finetuned"})
    if words & _DATA_WORDS:
        return not words & _MODEL_WORDS
    return bool(words & _LOOSE_DATA_WORDS) and words <= _LOOSE_DATA_WORDS | _SPLIT_WORDS | _STEP_WORDS


def is_data_folder(name: str) -> bool:
    """Whether a folder's whole name says so. `data_augmentation` may be a run."""
    words, telling = words_in(name), _DATA_WORDS | _LOOSE_DATA_WORDS | _INPUT_WORDS
    return bool(words & telling) and words <= telling | _SPLIT_WORDS


def is_log_folder(name: str) -> bool:
    return bool(words := words_in(name)) and words <= _LOG_WORDS | _SPLIT_WORDS


@functools.lru_cache(maxsize=256)
def is_folder_of_saves(name: str) -> bool:
    """Whether a folder is called just `checkpoints` or the like. `teacher_checkpoints` is another run's."""
    words = words_in(name)
    is_named_so = bool(words & _SAVE_FOLDER_WORDS) and words <= _SAVE_FOLDER_WORDS | {"model", "models"}
    return (is_named_so and name != ".snapshots") or name == "lightning_logs"


@functools.lru_cache(maxsize=32768)
def could_be_a_save(file: str) -> bool:
    lower = file.lower()
    if lower.startswith(".") or is_harmless(lower) or is_named_temporary(lower):
        return False
    suffix = _MODEL_SUFFIX.search(lower) or _CONTAINER_SUFFIX.search(lower)
    stem = file[: suffix.start()] if suffix else file.rpartition(".")[0] or file
    words = words_in(stem)
    if is_named_as_data(stem) or (is_bookkeeping(lower) and not words & _MODEL_WORDS):
        return False
    if _MODEL_SUFFIX.search(lower):
        return not (words and words <= _SPLIT_WORDS)
    has_number = _NUMBER.search(stem.lower()) is not None
    if has_number and words_in(file.removeprefix(stem)) & _SAVE_WORDS:
        return True
    if words & _SAVE_WORDS:
        return bool(suffix or has_number or words & (FIXED_WORDS | _CHECKPOINT_WORDS))
    if suffix and words & FIXED_WORDS:
        return True
    if words & (_SPLIT_WORDS | _LOG_WORDS | _LOOSE_DATA_WORDS) or lower.endswith(_SHARD_SUFFIXES):
        return False
    return has_number and bool(suffix or "." not in file)


def step_in(name: str) -> int | None:
    """Return the number in a name that probably counts steps."""
    stem = name.lower().rpartition(".")[0] if re.search(r"\.[a-zA-Z]\w*$", name) else name.lower()
    numbers = _STEP.findall(stem) or _NUMBER.findall(stem)
    return int(numbers[-1]) if numbers else None


def counts_steps(name: str) -> bool:
    """Whether a word in the name says that its number is a step, an epoch or a checkpoint's."""
    return _STEP.search(name.lower()) is not None
