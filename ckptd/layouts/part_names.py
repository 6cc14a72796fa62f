"""What a name says about the part of a save that a file or folder is, in whatever format."""

import functools
import re

from ckptd.formats.tf_bundle import DATA_SUFFIX

# The model that a trainer is run for, and the ones that only help to train it.
LEAD_WORDS = frozenset({"actor", "g", "gen", "generator", "policy", "student"})
HELPER_WORDS = frozenset(
    {"critic", "d", "dis", "disc", "discriminator", "ema", "ref", "target", "teacher", "value"}
)
MODEL_PART_WORDS = LEAD_WORDS | HELPER_WORDS | {"backbone", "dec", "decoder", "enc", "encoder", "head"}
WEIGHT_WORDS = frozenset(
    {"checkpoint", "checkpoints", "ckpt", "ckpts", "model", "models", "net", "nets", "params", "weights"}
)
_OPTIMIZER = re.compile(r"(pd)?opt|optims?|optimi[sz]ers?")
_STATE_WORDS = {"state", "states"}
_MARKER_WORDS = {"complete", "completed", "done", "finished", "success"}
_BOOKKEEPING_WORDS = {"dataloader", "meta", "metadata", "rng", "sampler", "scaler", "scheduler"}
# What people and evaluators put into a save, and trainers put only into some.
_NOTE_WORDS = {
    "best", "eval", "evaluation", "events", "keep", "log", "logs", "metric", "metrics", "note", "notes",
    "pred", "predictions", "preds", "readme", "result", "results", "sample", "samples", "score", "scores",
    "synced", "uploaded",
}  # fmt: skip
_NOTE_SUFFIX = re.compile(r"\.(log|out|err|md|csv|tsv|html|png|jpe?g|gif|wav|mp4|lock|swp|ds_store)$", re.I)
_SUFFIX = re.compile(rf"{DATA_SUFFIX.pattern}|(\.(pt|pth|ckpt|weights))?\.[A-Za-z][A-Za-z\d]{{0,11}}$")
# As in `model.pt.ep3` and `model.pt.best`, where all of the name is the stem.
NUMBER_AFTER_SUFFIX = re.compile(r"\.(pt|pth|ckpt)(?=\.(?:[a-z]*\d+(?:\.\d+)?|best|last|latest)$)")
YAML_SUFFIXES = (".yaml", ".yml")
_CONTAINERS = (".zip", ".keras", ".npz", ".h5", ".hdf5", ".msgpack", ".pickle", ".index")


@functools.lru_cache(maxsize=4096)
def words_in(name: str) -> frozenset[str]:
    """Return the lower-case words of a name, its suffix too. `netG` has two."""
    return frozenset(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def split_suffix(file: str) -> tuple[str, str]:
    """Return a file's stem and its suffix, which may be empty or double, as in `.pth.tar`."""
    match = None if NUMBER_AFTER_SUFFIX.search(file) else _SUFFIX.search(file)
    return (file[: match.start()], match[0]) if match and match.start() else (file, "")


def is_container(file: str) -> bool:
    """Whether its suffix promises a format that ckptd can check, other than torch's and safetensors."""
    return file.lower().endswith(_CONTAINERS)


def is_text_record(file: str) -> bool:
    return file.lower().endswith((".json", *YAML_SUFFIXES))


def is_named_optimizer(name: str) -> bool:
    return any(map(_OPTIMIZER.fullmatch, words_in(name)))


def is_named_state(name: str) -> bool:
    """Whether a name speaks of an optimizer or of training state."""
    return is_named_optimizer(name) or not words_in(name).isdisjoint(_STATE_WORDS)


def is_named_marker(name: str) -> bool:
    return not words_in(name).isdisjoint(_MARKER_WORDS)


def is_named_side_file(name: str) -> bool:
    """Whether a file without weights belongs, by its name, to the save that has its number."""
    words = words_in(name)
    is_named_so = is_named_state(name) or not words.isdisjoint(_MARKER_WORDS | _BOOKKEEPING_WORDS)
    return is_named_so and not is_note(name)


def is_note(file: str) -> bool:
    """Whether a file in a save is a log, a result or the like, which resuming does not need."""
    return _NOTE_SUFFIX.search(file) is not None or not words_in(file).isdisjoint(_NOTE_WORDS)
