"""Checks that a folder with a checkpoint's name is one, judging by the names of the files in it."""

import re
from collections import defaultdict

from ckptd.layouts.counters import DATE_FROM
from ckptd.layouts.layout import is_part_of_a_model, layouts
from ckptd.layouts.name_fields import template_of
from ckptd.layouts.names import (
    SHARD_NUMBER,
    STATE_FOLDER,
    UNPUBLISHED_STATE_FOLDER,
    has_event_file,
    is_bookkeeping,
    is_named_temporary,
    is_temporary,
    is_tensor_file,
    parse_name,
)
from ckptd.layouts.part_names import is_container, is_named_state, split_suffix
from ckptd.layouts.specimens import specimen_of
from ckptd.layouts.unrecognised import is_harmless
from ckptd.model.files import Candidate, Naming, TrainerIndex

_LABELS = {"best", "last", "latest"}
_TINY_SHARE = 0.1
_NUMBER_AMID_WORDS = re.compile(r"\d_[a-z]{4,}_[a-z]{4,}")
# Accelerate and others number the files of one save like this.
_NUMBERED_PARTS = re.compile(r"(pytorch_|custom_)?(model|checkpoint)[-_](\d|0\d{4})\.\w+")
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".yaml", ".yml")


def real_saves(listed: list[Candidate], trainer_index: TrainerIndex | None) -> list[Candidate]:
    """Return the checkpoints. A folder may instead hold pictures, or be a run named after its length."""
    marker_files = tuple(f"/{sign}" for layout in layouts() for sign in layout.marker_files)
    listed = [c for c in listed if c.changed and not is_remnant(c)]
    if trainer_index and trainer_index.read_only_reason:
        return listed
    listed = [c for c in listed if not (c.is_folder and holds_a_run(c))]
    # An event file is the sign of a run, unless the folder is plainly a save into which a logger strayed.
    plain_series = {c.name.series for c in listed if not has_event_file(c) and _has_tensor_file(c)}
    listed = [c for c in listed if not has_event_file(c) or _is_a_save_all_the_same(c, plain_series)]
    filled = {
        c.key
        for c in listed
        if any(is_tensor_file(m.name) or m.name.endswith(marker_files) for m in c.members)
        and not _is_a_new_run(c)
    }
    filled |= _with_other_files([c for c in listed if c.key not in filled])
    known_series = {c.name.series for c in listed if c.key in filled and c.name.naming is not Naming.FIXED}

    def is_unfinished_save(candidate: Candidate) -> bool:
        if candidate.name.naming is not Naming.STEPPED:
            return False
        only_text = all(is_temporary(m.name) or m.name.endswith(_TEXT_SUFFIXES) for m in candidate.members)
        return candidate.name.series in known_series or (only_text and candidate.name.number is not None)

    return [c for c in listed if c.key in filled or is_unfinished_save(c)]


def _with_other_files(folders: list[Candidate]) -> set[str]:
    """Return the keys of those that hold a model under other suffixes, as one of their series shows."""
    by_series: dict[str, list[Candidate]] = defaultdict(list)
    for folder in folders:
        if not all(is_harmless(member.name) for member in folder.members) and not _is_a_new_run(folder):
            by_series[folder.name.series].append(folder)
    specimens = ((found, specimen_of(found)) for found in by_series.values())
    return {
        candidate.key
        for found, one in specimens
        if one and one.description.has_weights
        for candidate in found
    }


def may_be_a_save(candidate: Candidate) -> bool:
    """Whether an entry with a name that no rule knows is there, and shows no sign of being a whole run."""
    if not candidate.is_folder:
        return bool(candidate.members)
    return bool(candidate.changed) and not (holds_a_run(candidate) or has_event_file(candidate))


def is_remnant(candidate: Candidate) -> bool:
    """Whether it is only what a trainer's own rotation has left of a checkpoint."""
    return any(layout.is_remnant(candidate) for layout in layouts() if layout.is_remnant)


def _is_a_new_run(folder: Candidate) -> bool:
    """Whether it has only a number for a name, and no tensors but those of a save that is being written."""
    if not folder.is_folder or folder.name.naming is not Naming.NUMBERED:
        return False
    inner = [member.name.split("/")[1] for member in folder.members if is_tensor_file(member.name)]
    return (
        bool(inner)
        and all(name.startswith(".") or is_named_temporary(name) for name in inner)
        and ".metadata" not in inner
    )


def _has_tensor_file(candidate: Candidate) -> bool:
    return any(is_tensor_file(member.name) for member in candidate.members)


def _is_a_save_all_the_same(folder: Candidate, plain_series: set[str]) -> bool:
    if folder.name.naming is not Naming.STEPPED or not _has_tensor_file(folder):
        return False
    files = (member.name.partition("/")[2] for member in folder.members)
    return folder.name.series in plain_series or any(map(is_part_of_a_model, files))


def holds_a_run(folder: Candidate) -> bool:
    """Whether a folder has checkpoints or a state folder of its own inside."""
    inner_folders = tuple(start for layout in layouts() for start in layout.inner_folders)
    own = {folder.name.step, folder.name.epoch, folder.name.number} - {None}
    has_a_bare_number = folder.name.naming is Naming.NUMBERED and (folder.name.number or 0) < DATE_FROM
    if has_a_bare_number and _holds_a_series(folder):
        return True
    tiny = max((m.size for m in folder.members if is_tensor_file(m.name)), default=0) * _TINY_SHARE
    for member in folder.members:
        *parents, file = member.name.split("/")[1:] or [""]
        if STATE_FOLDER in parents or UNPUBLISHED_STATE_FOLDER in parents:
            return True
        if not is_tensor_file(file):
            if not is_container(file):
                continue
            file = f"{split_suffix(file)[0]}.pt"
        # A tiny file may have a number of its own amid its words, such as its place in a pipeline.
        if has_a_bare_number and member.size < tiny and _NUMBER_AMID_WORDS.search(file):
            file = ""
        for name, is_folder in [*((parent, True) for parent in parents), (file, False)]:
            inner = parse_name(name, is_folder)
            if inner is None:
                continue
            numbers = {inner.name.step, inner.name.epoch, inner.name.number}
            # A storage layout may count steps in its own way inside another trainer's checkpoint. But a
            # folder with only a number for its name may be a run that is called after its job.
            is_checkpoint = folder.name.naming is Naming.STEPPED or own & numbers
            if name.startswith(inner_folders) and folder.name.number is not None and is_checkpoint:
                continue
            if inner.words & _LABELS or (inner.name.naming is Naming.STEPPED and not own & numbers):
                return True
            if inner.name.naming is not Naming.NUMBERED and has_a_bare_number:
                return True
    return False


def _holds_a_series(folder: Candidate) -> bool:
    """Whether two files in it are named alike but for a number that could be a step, whatever their words."""
    seen = set()
    for member in folder.members:
        parent, _, file = member.name.rpartition("/")
        is_a_part = (
            is_bookkeeping(file)
            or is_named_state(file)
            or SHARD_NUMBER.search(file)
            or _NUMBERED_PARTS.fullmatch(file)
        )
        if is_a_part or not (is_tensor_file(file) or is_container(file)):
            continue
        template = template_of(file, False)
        key = parent, template.text, tuple(field.text for field in template.fields if field.is_identity)
        if key in seen:
            return True
        seen.add(key)
    return False
