"""Finds the model that a trainer writes beside its saves when it ends, such as `model.safetensors`."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from ckptd.layouts.entries import Entries
from ckptd.layouts.members import list_candidate
from ckptd.layouts.model_files import MODULE_LIST, PIPELINE_INDEX, component_folders, is_loader_config
from ckptd.layouts.names import model_of
from ckptd.layouts.part_names import split_suffix, words_in
from ckptd.layouts.real_saves import holds_a_run
from ckptd.model.files import Candidate, CheckpointName, Naming

FINAL_SERIES = "final"

_WEIGHTS_FILE = re.compile(r"[^.].*\.(safetensors|pt|pth|keras|h5|msgpack)|\w+_(model|weights)\.bin")
_LOADER_WORDS = {"adapter", "diffusion", "flax", "lora", "model", "pytorch", "tf", "weights"}
# Any other word may name what training started from, or a helper such as a teacher.
_OUTCOME_WORDS = _LOADER_WORDS | {"ema", "fine", "finetuned", "merged", "saved", "swa", "trained", "tuned"}


def final_models(
    entries: Entries, taken: Collection[str], saves: Sequence[Candidate], links: list[str]
) -> list[Candidate]:
    """Return each as a checkpoint with a fixed name. The symlinks in them are added to `links`."""
    files = [name for name in entries.files if name not in taken]
    folders = [name for name in entries.folders if name not in taken]
    series = {save.name.series for save in saves}
    found = []
    for model, parts in sorted(_models_among(entries, files, folders, series)):
        words = words_in(split_suffix(model)[0])
        is_plain = words <= _LOADER_WORDS or model == PIPELINE_INDEX
        name = "_".join([FINAL_SERIES, *([] if is_plain else sorted(words))])
        named = CheckpointName(name, Naming.FIXED, is_final=True)
        found.append(list_candidate(entries.folder, f"{FINAL_SERIES}/{model}", named, tuple(parts), links))
    return [model for model in found if model.members and not (model.is_folder and holds_a_run(model))]


def _models_among(
    entries: Entries, files: list[str], folders: list[str], series: set[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each model's name and its entries, first the one that a loader opens."""
    by_model: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if _is_named_as_the_outcome(model := model_of(file), series):
            by_model[model].append(file)
    if PIPELINE_INDEX in files:
        by_model[PIPELINE_INDEX].append(PIPELINE_INDEX)
    has_components = PIPELINE_INDEX in files or MODULE_LIST in files
    components = (
        [name for name in component_folders(entries.folder) if name in folders] if has_components else []
    )
    owner = PIPELINE_INDEX if PIPELINE_INDEX in files else min(by_model, default=None)
    for model, parts in by_model.items():
        parts.sort(key=lambda file: (not file.endswith(".json"), file))
        yield model, parts + components if model == owner else parts
    for folder in (name for name in folders if name not in components and _is_plain_outcome(name)):
        with suppress(OSError):
            if any(map(is_loader_config, os.listdir(entries.folder / folder))):
                yield folder, [folder]


def _is_named_as_the_outcome(file: str, series: set[str]) -> bool:
    """Whether it is weights that are called just a model, or as the run's numbered saves are."""
    if not _WEIGHTS_FILE.fullmatch(file):
        return False
    stem = split_suffix(file)[0]
    return _is_plain_outcome(stem) or stem.replace("-", "_") in series


def _is_plain_outcome(name: str) -> bool:
    words = words_in(name)
    return bool(words) and words <= _OUTCOME_WORDS and not any(map(str.isdigit, name))
