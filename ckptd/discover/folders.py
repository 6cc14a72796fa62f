"""Tells a folder that is a save from one that is a run or holds pictures, by the names of the files in it."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ckptd.discover.probes import opened, specimen_of
from ckptd.discover.spelling import save_name
from ckptd.layouts.counters import DATE_FROM, Numbered, holds_its_number
from ckptd.layouts.layout import is_part_of_a_model, layouts
from ckptd.model.files import Candidate, CheckpointName, Naming
from ckptd.model.own_files import STATE_FOLDER, UNPUBLISHED_STATE_FOLDER
from ckptd.model.structs import replace
from ckptd.names import kinds
from ckptd.names.parser import SHARD_NUMBER, Kind, Name, parse, split_suffix, words_in
from ckptd.names.reading import counter_among, read_name
from ckptd.names.words import FIXED_WORDS

_TINY_SHARE = 0.1
_NUMBER_AMID_WORDS = re.compile(r"\d_[a-z]{4,}_[a-z]{4,}")
# Accelerate and others number the files of one save like this.
_NUMBERED_PARTS = re.compile(r"(pytorch_|custom_)?(model|checkpoint)[-_](\d|0\d{4})\.\w+")
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".yaml", ".yml")
_LOG_SUFFIXES = (".log", ".out", ".err")


def saves_among(named: Sequence[Candidate]) -> list[Candidate]:
    """Return those of the folders with a save's name that are one, or the start of one."""
    by_series: dict[str, list[Candidate]] = defaultdict(list)
    for folder in named:
        if not holds_a_run(folder):
            by_series[folder.name.series].append(folder)
    return [save for folders in by_series.values() for save in _saves_of_one_name(folders)]


def _saves_of_one_name(folders: list[Candidate]) -> list[Candidate]:
    has_a_plain_one = any(_has_tensor_file(folder) and not folder.has_event_file for folder in folders)

    def has_a_stray_log(folder: Candidate) -> bool:
        files = (member.name.partition("/")[2] for member in folder.members)
        is_plainly_a_save = has_a_plain_one or any(map(is_part_of_a_model, files))
        return folder.name.naming is Naming.STEPPED and _has_tensor_file(folder) and is_plainly_a_save

    # An event file is the sign of a run, unless a logger has strayed into a save.
    folders = [f for f in folders if (not f.has_event_file or has_a_stray_log(f)) and not _is_a_new_run(f)]
    markers = tuple(f"/{file}" for layout in layouts() for file in layout.marker_files)
    filled = {
        f.key for f in folders if _has_tensor_file(f) or any(m.name.endswith(markers) for m in f.members)
    }
    others = [
        f for f in folders if f.key not in filled and not all(kinds.is_harmless(m.name) for m in f.members)
    ]
    if (specimen := specimen_of(others)) and specimen.description.has_weights:
        filled |= {folder.key for folder in others}
    is_a_series = any(folder.key in filled and folder.name.naming is not Naming.FIXED for folder in folders)

    def has_just_begun(folder: Candidate) -> bool:
        names = (member.name for member in folder.members)
        has_only_text = all(kinds.is_temporary(name) or name.endswith(_TEXT_SUFFIXES) for name in names)
        is_a_first = has_only_text and folder.name.number is not None
        return folder.name.naming is Naming.STEPPED and (is_a_series or is_a_first)

    return [folder for folder in folders if folder.key in filled or has_just_begun(folder)]


def may_be_a_save(candidate: Candidate) -> bool:
    """Whether an entry that is not named as a save is there, and shows no sign of being a whole run."""
    if not candidate.is_folder:
        return bool(candidate.members)
    return not (holds_a_run(candidate) or candidate.has_event_file)


def is_an_inferred_save(folder: Candidate) -> bool:
    """Whether a folder that is not named as a save holds a model, and shows that its number is a step."""
    if not (specimen := opened(folder)) or not (
        specimen.description.has_weights or specimen.description.resumable
    ):
        return False
    if folder.name.naming is Naming.STEPPED:
        return True
    if any(member.name.endswith(_LOG_SUFFIXES) for member in folder.members):
        return False
    name = parse(folder.key, is_folder=True)
    if name.last(Kind.DATE) and not name.pieces(name.numbers):  # runs are often called just so
        return any(member.size == 0 and kinds.is_named_marker(member.name) for member in folder.members)
    number = folder.name.number or 0
    return number >= DATE_FROM or holds_its_number(Numbered(number, specimen.description))


def could_be_steps(names: Sequence[CheckpointName]) -> bool:
    """Whether the names have a step word, or dates, or the round numbers at which trainers save."""
    if all(name.naming is Naming.STEPPED for name in names):
        return bool(names)
    numbers = {name.number for name in names if name.number is not None}
    if min(numbers, default=0) >= DATE_FROM:
        return True
    is_round = any(all((number + start) % 5 == 0 for number in numbers) for start in (0, 1))
    return is_round and max(numbers, default=0) >= (10 if len(numbers) > 1 else 99)


def is_remnant(candidate: Candidate) -> bool:
    """Whether it is only what a trainer's own rotation has left of a checkpoint."""
    return any(layout.is_remnant(candidate) for layout in layouts() if layout.is_remnant)


def _is_a_new_run(folder: Candidate) -> bool:
    """Whether it has only a number for a name, and no tensors but those of a save that is being written."""
    if folder.name.naming is not Naming.NUMBERED:
        return False
    inner = {member.name.split("/")[1] for member in folder.members if kinds.is_tensor_file(member.name)}
    is_temporary = all(name.startswith(".") or kinds.is_named_temporary(name) for name in inner)
    return bool(inner) and is_temporary and ".metadata" not in inner


def _has_tensor_file(candidate: Candidate) -> bool:
    return any(kinds.is_tensor_file(member.name) for member in candidate.members)


def holds_a_run(folder: Candidate) -> bool:
    """Whether a folder has checkpoints or a state folder of its own inside."""
    inner_folders = tuple(start for layout in layouts() for start in layout.inner_folders)
    own = {folder.name.step, folder.name.epoch, folder.name.number} - {None}
    has_a_bare_number = folder.name.naming is Naming.NUMBERED and (folder.name.number or 0) < DATE_FROM
    if any(has_a_bare_number or _are_at_round_steps(siblings) for siblings in _numbered_files(folder)):
        return True
    tiny = max((m.size for m in folder.members if kinds.is_tensor_file(m.name)), default=0) * _TINY_SHARE
    for member in folder.members:
        *parents, file = member.name.removeprefix(f"{folder.key}/").split("/")
        if STATE_FOLDER in parents or UNPUBLISHED_STATE_FOLDER in parents:
            return True
        if kinds.is_container(file):
            file = f"{split_suffix(file)[0]}.pt"
        elif not kinds.is_tensor_file(file) or member.name in folder.entries:
            continue
        # A tiny file may have a number of its own amid its words, such as its place in a pipeline.
        is_a_detail = has_a_bare_number and member.size < tiny and _NUMBER_AMID_WORDS.search(file)
        for name, is_folder in [
            *((parent, True) for parent in parents),
            *([] if is_a_detail else [(file, False)]),
        ]:
            if not (inner := save_name(name, is_folder)):
                continue
            has_its_number = not own.isdisjoint((inner.step, inner.epoch, inner.number))
            # A storage layout may count steps in its own way inside another trainer's checkpoint. But a
            # folder with only a number for its name may be a run that is called after its job.
            is_checkpoint = folder.name.naming is Naming.STEPPED or has_its_number
            if name.startswith(inner_folders) and folder.name.number is not None and is_checkpoint:
                continue
            is_another_step = inner.naming is Naming.STEPPED and not has_its_number
            is_a_save = inner.naming is not Naming.NUMBERED and has_a_bare_number
            if is_another_step or is_a_save or words_in(name) & (FIXED_WORDS - {"final"}):
                return True
    return False


def _are_at_round_steps(siblings: list[Name]) -> bool:
    index = counter_among(siblings)
    return could_be_steps([replace(read_name(name, index), naming=Naming.NUMBERED) for name in siblings])


def _numbered_files(folder: Candidate) -> list[list[Name]]:
    """Return each set of files in it that are named alike but for a number that could be a step."""
    alike: dict[object, list[Name]] = defaultdict(list)
    for member in folder.members:
        parent, _, file = member.name.rpartition("/")
        if not (kinds.is_tensor_file(file) or kinds.is_container(file)) or _NUMBERED_PARTS.fullmatch(file):
            continue
        if not (kinds.is_bookkeeping(file) or kinds.is_named_state(file) or SHARD_NUMBER.search(file)):
            name = parse(file)
            alike[parent, name.template, *(n.text for n in name.numbers if n.kind is Kind.IDENTITY)].append(
                name
            )
    return [names for names in alike.values() if len(names) > 1]
