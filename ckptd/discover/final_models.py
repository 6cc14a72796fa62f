"""Finds the model that a trainer writes beside its saves when it ends, such as `model.safetensors`."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from ckptd.discover.entries import Entries
from ckptd.discover.folders import holds_a_run
from ckptd.discover.members import list_candidate
from ckptd.layouts.model_files import (
    MODULE_LIST,
    PIPELINE_INDEX,
    component_folders,
    is_loader_config,
    is_weights_name,
)
from ckptd.model.files import Candidate, CheckpointName, Naming
from ckptd.model.own_files import EXPORT_RECORD, STATE_FOLDER, UNPUBLISHED_STATE_FOLDER
from ckptd.names.kinds import is_folder_of_saves, is_named_as_data
from ckptd.names.parser import model_of, split_suffix, words_in
from ckptd.names.words import BASE_WORDS, LOADER_WORDS, OUTCOME_WORDS

FINAL_SERIES = "final"

_WEIGHTS_FILE = re.compile(r"[^.].*\.(safetensors|pt|pth|keras|h5|msgpack)|\w+_(model|weights)\.bin")
_NOT_OF_A_FINAL_MODEL = {STATE_FOLDER, UNPUBLISHED_STATE_FOLDER, EXPORT_RECORD}
_MOST_FOLDERS_DATED = 50


def final_models(entries: Entries, taken: Collection[str], saves: Sequence[Candidate]) -> list[Candidate]:
    """Return each as a checkpoint with a fixed name."""
    found = []
    for model, parts in sorted(_Search(entries, taken, saves).models()):
        words = words_in(split_suffix(model)[0])
        is_plain = words <= LOADER_WORDS or model == PIPELINE_INDEX
        name = "_".join([FINAL_SERIES, *([] if is_plain else sorted(words))])
        named = CheckpointName(name, Naming.FIXED, is_final=True)
        found.append(list_candidate(entries.folder, parts[0], named, tuple(parts), entries.links))
    return [model for model in found if model.members and not (model.is_folder and holds_a_run(model))]


class _Search:
    """Looks through what the saves have left of a folder.

    A model is the run's outcome if its name says so, or if it was written after training had begun.
    """

    def __init__(self, entries: Entries, taken: Collection[str], saves: Sequence[Candidate]) -> None:
        self._entries, self._folder, self._saves = entries, entries.folder, saves
        self._files = [name for name in (*entries.files, *entries.linked_files) if name not in taken]
        self._folders = [name for name in entries.folders if name not in taken]

    def models(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each model's name and its entries, first the one that a loader opens."""
        by_model: dict[str, list[str]] = defaultdict(list)
        for file in filter(self._is_final_file, self._files):
            by_model[model_of(file)].append(file)
        if PIPELINE_INDEX in self._files:
            by_model[PIPELINE_INDEX].append(PIPELINE_INDEX)
        listed = component_folders(self._folder) if {PIPELINE_INDEX, MODULE_LIST} & {*self._files} else []
        components = [name for name in listed if name in self._folders]
        owner = PIPELINE_INDEX if PIPELINE_INDEX in by_model else min(by_model, default=None)
        for model, parts in by_model.items():
            parts.sort(key=lambda file: (not file.endswith(".json"), file))
            yield model, parts + components if model == owner else parts
        for folder in self._folders:
            if folder not in components and self._is_final_folder(folder):
                yield folder, [folder]

    def _is_final_file(self, file: str) -> bool:
        if not _WEIGHTS_FILE.fullmatch(model := model_of(file)):
            return False
        stem = split_suffix(model)[0]
        if _is_named_as_an_outcome(stem) or stem.replace("-", "_") in {s.name.series for s in self._saves}:
            return True
        # Trainers leave all sorts of things in pickles, and a number at the end may be a step.
        is_a_model = model.endswith(".safetensors") or bool(words_in(stem) & OUTCOME_WORDS)
        return is_a_model and not re.search(r"[-_.=]\d+$", stem) and self._is_from_training(model, [file])

    def _is_final_folder(self, folder: str) -> bool:
        try:
            names = os.listdir(self._folder / folder)
        except OSError:
            return False
        if not any(map(is_loader_config, names)) or _NOT_OF_A_FINAL_MODEL.intersection(names):
            return False
        opened = (name for name in names if _WEIGHTS_FILE.fullmatch(model_of(name)) or name == PIPELINE_INDEX)
        weights = [f"{folder}/{name}" for name in opened]
        return _is_named_as_an_outcome(folder) or self._is_from_training(folder, weights)

    def _is_from_training(self, name: str, files: list[str]) -> bool:
        if not files or is_named_as_data(name) or words_in(name) & BASE_WORDS:
            return False
        return min(_written(self._folder / file) for file in files) >= self._first_save_written

    @cached_property
    def _first_save_written(self) -> float:
        """Return the time of the oldest file of any save, here or in a folder such as `checkpoints`."""
        times: list[float] = [member.mtime_ns for save in self._saves for member in save.members]
        for name in filter(is_folder_of_saves, self._entries.folders):
            for folder, below, files in islice(os.walk(self._folder / name), _MOST_FOLDERS_DATED):
                below[:] = [name for name in below if not name.startswith((".", "_"))]
                times += [_written(Path(folder, file)) for file in files if is_weights_name(file)]
        return min(times, default=math.inf)


def _written(path: Path) -> float:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return -math.inf


def _is_named_as_an_outcome(name: str) -> bool:
    words = words_in(name)
    return bool(words) and words <= OUTCOME_WORDS and not any(map(str.isdigit, name))
