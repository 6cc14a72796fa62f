"""What the name of a file or folder says about the save that it belongs to."""

import functools
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptd.layouts.part_names import is_named_state
from ckptd.model.files import Candidate, CheckpointName, Member, Naming

DEFAULT_SERIES = "checkpoint"
STATE_FOLDER = ".ckptd"
# For a trainer that publishes everything in its run except names that start with an underscore.
UNPUBLISHED_STATE_FOLDER = "_ckptd"
# For one that publishes all that the Hub's client lets through. That client never sends its cache.
HUB_CACHE_STATE_FOLDER = ".cache/huggingface/.ckptd"
PAUSE_FILE = ".ckptd-pause"
# Lists what an export has put in its folder, so that the next one removes those files and no others.
EXPORT_RECORD = ".ckptd-exported.json"
ARCHIVE_RECEIPT = "ckptd-archive.json"

_PAUSE_S, _SLOW_BYTES_PER_S = 60.0, 10e6

_SAVE_SUFFIX = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|(pt|pth|ckpt)\.tar)$", re.IGNORECASE)
_TENSOR_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".pkl", ".distcp", ".metadata")
_TEMPORARY = re.compile(r"(^|/)\.(tmp|nfs)[^/]*$|\.(tmp|temp|part|partial)$", re.IGNORECASE)

_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_VALUE = r"[-_=. ]?(\d{1,18})(?![\dA-Za-z]|\.\d)"
_STEP = re.compile(_START + r"(?i:global[-_]?step|step|iter|iteration|update)" + _VALUE)
_EPOCH = re.compile(_START + r"(?i:epoch|ep)" + _VALUE)
_CHECKPOINT_NUMBER = re.compile(_START + r"(?i:checkpoint|ckpt|chkpt|snapshot)" + _VALUE)
_BARE_NUMBER = re.compile(r"(?<![\d.])(\d{1,18})(?![\d.A-Za-z])")
# Where an index lists the shards, their number may change from one checkpoint to the next.
SHARD_NUMBER = re.compile(r"-\d+-of-\d+|__\d+(_\d+)?(?=\.distcp|\.metadata)")
_BOOKKEEPING = re.compile(r"(^|/)(random_states|rng_state|scheduler|scaler|\w*args|config)[^/]*$")
_DIGIT = re.compile(r"\d")
_VERSION = re.compile(r"-v\d+$")
RANK_OR_SHARD = re.compile(r"[-_.](?:(?:rank|shard)[-_]?\d+|\d+-of-\d+)(?![A-Za-z\d])", re.IGNORECASE)
_FLOAT = r"(-?\d+\.\d+(?:e-?\d+)?|nan|inf)(?![A-Za-z\d])"
_SCORE_WORDS = (
    "loss|acc|accuracy|score|metric|f1|auc|auroc|psnr|ssim|fid|bleu|rouge|wer|cer|ppl|perplexity"
    "|reward|error|mae|mse|rmse|iou|miou|map|dice|fitness|top1|top5"
)
_LABELLED_SCORE = re.compile(
    rf"(?<![A-Za-z])((?:(?:val|valid|eval|test|train)[A-Za-z_]*?)?(?:{_SCORE_WORDS})|(?:val|eval)_[A-Za-z_]+)"
    rf"(?:[=_-]|(?!-)){_FLOAT}",
    re.IGNORECASE,
)
_UNLABELLED_SCORE = re.compile(r"(?<=\0)[-_]\d+\.\d+$")
SCORE_NAME = re.compile(rf"(^|[_/ .-])({_SCORE_WORDS}|val|eval)($|[_/ .@\d-])", re.IGNORECASE)

_CHECKPOINT_WORDS = {"checkpoint", "ckpt", "chkpt", "snapshot"}
MODEL_WORDS = _CHECKPOINT_WORDS | {"model", "weights", "state", "dict", "full", "pytorch", "training"}
OPTIMIZER_WORDS = {"optimizer", "optim", "opt"}
# Words that say which part of a save a file is, not which model.
_ROLE_WORDS = MODEL_WORDS | OPTIMIZER_WORDS | {"ema", "rng", "scaler", "scheduler", "trainer"}
_STATE_WORDS = OPTIMIZER_WORDS | {"rng", "scaler", "scheduler"}
FIXED_WORDS = {"best", "final", "last", "latest"}
_UNIT_WORDS = {"epoch", "epochs", "iter", "iters", "step", "steps"}
_STAGING_WORDS = {"tmp", "temp", "partial"}
_NUMBERED_WORDS = _ROLE_WORDS | {"net", "network", "policy", "agent", "generator", "g", "d", "steps"}


class ParsedName(NamedTuple):
    """What one entry's name says, and which checkpoint the entry belongs to."""

    name: CheckpointName
    key: str  # sibling files of one save share it
    words: frozenset[str]


def state_folders_of(run: Path) -> dict[str, Path]:
    """Return the places in which a run's state folder may lie, by the names that a mirror records."""
    return {
        "inside": run / STATE_FOLDER,
        "unpublished": run / UNPUBLISHED_STATE_FOLDER,
        "hub-cache": run / HUB_CACHE_STATE_FOLDER,
        "beside": run.parent / f"{STATE_FOLDER}-{run.name}",
    }


def is_tensor_file(name: str) -> bool:
    return name.lower().endswith(_TENSOR_SUFFIXES)


def is_temporary(name: str) -> bool:
    return _TEMPORARY.search(name) is not None


def role_words(name: str) -> set[str]:
    """Return the words that say which part of a checkpoint a file holds, such as `ema` or `optimizer`."""
    return words_of(name) & (_ROLE_WORDS - _CHECKPOINT_WORDS)


def is_training_state(name: str) -> bool:
    """Whether a file is called `optimizer.ckpt`, `last_rng.pt` or the like, and so holds no weights."""
    words = words_of(name)
    return bool(words & _STATE_WORDS) and words <= _STATE_WORDS | FIXED_WORDS | {
        "state",
        "states",
        "dict",
        "lr",
    }


def has_event_file(candidate: Candidate) -> bool:
    """Whether a TensorBoard log lies in it."""
    return candidate.is_folder and any("/events.out.tfevents" in member.name for member in candidate.members)


def is_bookkeeping(file: str) -> bool:
    """Whether a file of a checkpoint holds random state, a scheduler or settings, and so no weights."""
    return _BOOKKEEPING.search(file) is not None


def dating_members(members: Iterable[Member]) -> list[Member]:
    """Return the files that make a checkpoint what it is. A note that is put beside them does not."""
    lasting = [member for member in members if not is_temporary(member.name)]
    if shared := shared_state(lasting):
        lasting = [member for member in lasting if member not in shared]
    return [member for member in lasting if is_tensor_file(member.name)] or lasting


def shared_state(members: Sequence[Member]) -> list[Member]:
    """Return the files of a numbered checkpoint that have no number, since every save overwrites them."""
    if len(members) < 2 or members[0].name.partition("/")[0] == members[-1].name.partition("/")[0]:
        return []
    is_numbered = any(_DIGIT.search(member.name.partition("/")[0]) for member in members)
    return [member for member in members if is_numbered and is_shared_state(member.name)]


def is_shared_state(file: str) -> bool:
    """Whether a file is named as training state, and has no number."""
    return (
        is_tensor_file(file) and not _DIGIT.search(file) and is_named_state(file) and not is_named_best(file)
    )


def written_ns(candidate: Candidate) -> int:
    return max((member.mtime_ns for member in dating_members(candidate.members)), default=0)


def is_long_after(member: Member, mtime_ns: int) -> bool:
    """Whether a file ended too long after `mtime_ns` to be part of the same save, even on a slow disk."""
    return (member.mtime_ns - mtime_ns) / 1e9 > _PAUSE_S + member.size / _SLOW_BYTES_PER_S


def after_a_pause(members: Iterable[Member]) -> list[Member]:
    """Return the members that were written after the first long pause among them, oldest first."""
    by_time = sorted(members, key=lambda member: member.mtime_ns)
    for index in range(1, len(by_time)):
        if is_long_after(by_time[index], by_time[index - 1].mtime_ns):
            return by_time[index:]
    return []


def stem_of(name: str) -> str:
    return _SAVE_SUFFIX.sub("", name.rpartition("/")[2])


def model_of(name: str) -> str:
    """Return the name that all shards of one model, and their index, have in common."""
    return SHARD_NUMBER.sub("", name.removesuffix(".index.json"))


def words_of(name: str) -> set[str]:
    """Return the lower-case words of a file's name, without its step, epoch or part number."""
    stem = _EPOCH.sub("", _STEP.sub("", RANK_OR_SHARD.sub("", stem_of(name))))
    return set(re.findall(r"[a-z]+", stem.lower()))


def is_named_best(name: str) -> bool:
    """Whether a checkpoint, link or pointer file stands for the best so far, and not for the latest."""
    return "best" in name.lower()


def pointer_names(content: str, candidate: Candidate) -> bool:
    """Whether a pointer file names the candidate: by its path, its name or stem, or its step."""
    if content.isascii() and content.isdigit() and len(content) < 19:
        return int(content) in (candidate.name.step, candidate.name.number, candidate.name.epoch)
    parts = content.split("/")
    return any(entry in parts or posixpath.splitext(entry)[0] == parts[-1] for entry in candidate.entries)


def is_staging(parsed: ParsedName) -> bool:
    """Whether a word in the name, such as `tmp`, may mark a save that is still being written."""
    return bool(parsed.words & _STAGING_WORDS)


def is_named_temporary(name: str) -> bool:
    """Whether a file is called just `tmp.pth.tar`, `temp_model.pt` or the like."""
    words = words_of(name)
    return bool(words & _STAGING_WORDS) and words <= _STAGING_WORDS | _ROLE_WORDS


def is_only_staging(parsed: ParsedName) -> bool:
    """Whether the name says nothing else: `tmp-checkpoint-5`, but not `partial_finetune_step_5.pt`."""
    return parsed.words <= _STAGING_WORDS | _ROLE_WORDS | FIXED_WORDS


@functools.lru_cache(maxsize=32768)
def parse_name(entry: str, is_folder: bool) -> ParsedName | None:
    """Parse a checkpoint's name, or return None. A number alone is not enough, as in `fold_2.pt`."""
    stem = _SAVE_SUFFIX.sub("", entry)
    if entry.startswith(".") or (stem == entry and not is_folder):
        return None
    is_ckpt = entry.lower().endswith(".ckpt")
    version = "".join(_VERSION.findall(stem))
    rest = stem.removesuffix(version) if is_ckpt else stem
    scores = tuple((name, float(value)) for name, value in _LABELLED_SCORE.findall(rest))
    rest = _LABELLED_SCORE.sub("", rest)
    step, rest = _take(_STEP, rest)
    epoch, rest = _take(_EPOCH, rest)
    number, naming = None, Naming.STEPPED
    if step is None and epoch is None:
        number, rest = _take(_CHECKPOINT_NUMBER, rest)
    if (step, epoch, number) == (None, None, None):
        number, numberless = _take(
            _BARE_NUMBER, _UNLABELLED_SCORE.sub("", re.sub(r"(?<=\d)(?=-\d+\.)", "\0", rest))
        )
        if (
            number is not None
            and {word.lower() for word in _split(numberless)} <= _NUMBERED_WORDS | FIXED_WORDS
        ):
            naming, rest = Naming.NUMBERED, numberless
        else:
            number, naming = None, Naming.FIXED
    if naming is not Naming.FIXED and not is_folder:
        rest = RANK_OR_SHARD.sub("", rest)

    words = _split(_UNLABELLED_SCORE.sub("", rest))
    lower = frozenset(word.lower() for word in words)
    if naming is Naming.FIXED and not (
        is_ckpt or lower & FIXED_WORDS or (not is_folder and _only_roles(lower))
    ):
        return None
    plain = _CHECKPOINT_WORDS if is_folder and naming is not Naming.FIXED else _ROLE_WORDS
    series = "_".join(word for word in words if word.lower() not in plain | FIXED_WORDS)
    if naming is Naming.FIXED and is_ckpt and is_training_state(entry):
        series = stem  # it is no later version of `model.ckpt`
    labels = sorted(lower & FIXED_WORDS)
    key = entry if is_folder else "/".join(map(str, [series, *labels, step, epoch, number]))
    if is_ckpt and not is_folder:
        # Two .ckpt files with one step are twins and not parts, unless they differ only by their rank.
        key = entry if naming is Naming.FIXED else with_first_rank(entry)
    name = CheckpointName(
        series or DEFAULT_SERIES, Naming.FIXED if labels else naming, step, epoch, number, scores
    )
    return ParsedName(name, key, lower)


def series_of(text: str) -> str:
    """Return the name of a series from the words of an entry's name, whose step has been taken out."""
    plain = _ROLE_WORDS | FIXED_WORDS | _UNIT_WORDS
    return "_".join(word for word in _split(text) if word.lower() not in plain) or DEFAULT_SERIES


def with_first_rank(file: str) -> str:
    """Return the name that rank 0 would give to one rank's file."""
    return RANK_OR_SHARD.sub(lambda rank: _DIGIT.sub("0", rank[0]), file)


def _only_roles(words: frozenset[str]) -> bool:
    return bool(words & _CHECKPOINT_WORDS) and words <= _ROLE_WORDS


def _take(pattern: re.Pattern[str], text: str) -> tuple[int | None, str]:
    """Return the number in the last match, and the text without that match. A run's own name comes first."""
    matches = list(pattern.finditer(text))
    if not matches:
        return None, text
    return int(matches[-1][1]), text[: matches[-1].start()] + "\0" + text[matches[-1].end() :]


def _split(text: str) -> list[str]:
    return [word for word in re.split(r"[-_= \0]|(?<!\d)\.|\.(?!\d)", text) if word]
