"""A trainer that writes real saves and remembers each, so that it can say what ckptd has promised.

It knows the manual and nothing of ckptd's code. Every save has bytes of its own, by which it is found again.
"""

import io
import shutil
import time
from dataclasses import dataclass, field
from functools import cache

import torch

from support.saves import state_at

NAMES = {"files": "step_{}.pt", "folders": "step_{}", "one file": "ckpt.pt"}
_WEIGHTS_FILE = "model_state_dict.pt"
_IN_THE_WEIGHTS = 3000  # an offset


def _serialised(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@cache
def contents(step, kind, loss, serial, is_folder=False):
    """Return the bytes of each file, in the order of writing. A single file has the name ""."""
    options = {"nan": kind == "nan", "weights_only": kind == "weights", "seed": serial, "size": 1024}
    state = state_at(step, loss, **options) | {"serial": serial}
    if is_folder:
        model, optimizer = state.pop("model"), state.pop("optimizer", None)
        parts = {"state.pt": state, _WEIGHTS_FILE: model, "optim_state_dict.pt": optimizer}
    else:
        parts = {"": state}
    files = {name: _serialised(part) for name, part in parts.items() if part}
    weights = bytearray(files[name := _WEIGHTS_FILE if is_folder else ""])
    weights[_IN_THE_WEIGHTS] ^= kind == "flipped"
    return files | {name: bytes(weights[:_IN_THE_WEIGHTS] if kind == "torn" else weights)}


def next_tick():
    """Wait until the clock that stamps files has moved."""
    time.sleep(0.005)


def bytes_under(path):
    paths = path.rglob("*") if path.is_dir() else [path]
    return {file.read_bytes() for file in paths if file.is_file()}


@dataclass(eq=False)
class Save:
    name: str
    step: int
    kind: str  # good, nan, torn, flipped or weights
    loss: float
    unwritten: list[tuple[str, bytes]] = field(repr=False)
    written: set[bytes] = field(default_factory=set, repr=False)
    # A save that is written in place shows through these if they are hard links. They do not guard it.
    earlier_copies: set[str] = field(default_factory=set, repr=False)
    score: float | None = None  # from `ckptd score`; it overrules the loss inside
    pinned: bool = False
    rejected: bool = False
    accepted: bool = False
    was_read: bool = False  # False where that is not certain
    is_followed_by_a_copy: bool = False  # a repair has since put an earlier save back into the run


class ModelTrainer:
    def __init__(self, run, layout):
        self.run, self.layout = run, layout
        self.step = 0
        self.history: list[Save] = []  # the last written first
        self.unfinished: Save | None = None  # the folder that it is still writing
        self.nan_is_accepted = False
        self.look()

    def begin(self, kind, loss, in_place=False):
        """Write the first file of a save at the current step."""
        name, is_folder = NAMES[self.layout].format(self.step), self.layout == "folders"
        files = contents(self.step, kind, loss, len(self.history) + 1, is_folder)
        save = Save(name, self.step, kind, loss, list(files.items()), earlier_copies=set(self._copies()))
        for old in (save for save in self.in_run if save.name == name):
            save.pinned = old.pinned and self.layout != "one file"  # a pin stays with its version
            if is_folder or not in_place:
                self.remove(old)
        self.history.insert(0, save)
        self.unfinished = save
        self.write_next_file()

    def write_next_file(self):
        save = self.unfinished
        name, data = save.unwritten.pop(0)
        path = self.run / save.name / name
        next_tick()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        save.written.add(data)
        self.unfinished = save if save.unwritten else None

    def remove(self, save):
        path = self.run / save.name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        save.pinned = False
        if save is self.unfinished:
            self.unfinished = None

    def lose_the_state_folder(self):
        """All that is left to go by is in the saves themselves, so their steps decide the order."""
        self.history.sort(key=lambda save: -save.step)
        self.nan_is_accepted = False
        for save in self.history:
            save.score = None
            save.pinned = save.rejected = save.accepted = save.was_read = False

    def look(self):
        """Find out where each save lies whole now."""
        by_name = {name: bytes_under(self.run / name) for name in {save.name for save in self.history}}
        copies, quarantine = self._copies(), bytes_under(self.run / ".ckptd/quarantine")
        self.in_run = [save for save in self.history if save.written == by_name[save.name]]
        self.guarded = [
            save
            for save in self.history
            if any(save.written <= copies[name] for name in copies.keys() - save.earlier_copies)
        ]
        self.quarantined = [save for save in self.history if save.written <= quarantine]

    def _copies(self):
        return {folder.name: bytes_under(folder) for folder in self.run.glob(".ckptd/guard/*")}

    def among(self, *places):
        return [save for save in self.history if any(save in place for place in places)]

    def save_at(self, path):
        found = bytes_under(path)
        return next((save for save in self.history if save.written == found), None)

    def is_good(self, save):
        """Whether training may resume from it."""
        is_sound = {"good": True, "nan": self.nan_is_accepted, "flipped": save.accepted}.get(save.kind, False)
        return is_sound and not save.unwritten and not save.rejected

    def is_bad(self, save):
        """A save that holds only weights, so far or for good, is neither good nor bad."""
        if save.unwritten or save.kind == "weights":
            return False
        return not self.is_good(save)

    def first_good(self, saves):
        return next(filter(self.is_good, saves), None)

    @property
    def resume_point(self):
        return self.first_good(self.among(self.in_run, self.guarded))

    def latest(self):
        """Return the good saves in the run that no later one has superseded, the last written first."""
        line = []
        for save in filter(self.is_good, self.among(self.in_run, self.guarded)):
            if not line or save.step < line[-1].step:
                line.append(save)
        return [save for save in line if save in self.in_run]

    def best(self):
        """Return the good saves in the run, the best first. The later one wins a tie."""
        return sorted(filter(self.is_good, self.in_run), key=lambda save: save.score or save.loss)

    def must_stay_in_the_run(self, latest, best):
        pinned = [save for save in self.in_run if save.pinned]
        return {*self.latest()[:latest], *self.best()[:best], *pinned}

    def evidence(self):
        """Return the bad saves that must stay, if only in quarantine: the last written, and the first NaN."""
        kept = self.among(self.in_run, self.quarantined)
        nonfinite = [save for save in kept if save.kind == "nan" and not self.nan_is_accepted]
        first_nan = [save for save in nonfinite[-1:] if save.was_read]
        last = [save for save in kept[:1] if not save.is_followed_by_a_copy]
        return set(filter(self.is_bad, [*last, *first_nan]))
