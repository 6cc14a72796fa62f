"""The saves that the trainers write. Every file has bytes of its own, by which it is found again."""

import io
import math
from dataclasses import dataclass, field

import safetensors.torch
import torch

SHAPES = ("file", "folder", "ranks", "last", "epoch", "file and last")
# About the size of one save of the largest shape.
SAVE_BYTES = 45_000
_VALUES = 2048
_STEPS_IN_AN_EPOCH = 20


@dataclass(eq=False)
class Save:
    serial: int
    shape: str
    step: int
    kind: str  # good, nan, torn, flipped, unfinished or weights
    loss: float
    files: dict[str, bytes]  # by their paths in the run, in the order of writing
    tensors: list[bytes]  # the weights and their moving average
    ancestors: set["Save"] = field(default_factory=set)  # the saves that its training has passed through
    has_score: bool = False  # in its own files
    is_private: bool = False
    # These record what has happened to it on any disk, since the mirror may carry that to any other.
    was_scored: bool = False
    was_rejected: bool = False
    mirrored_as: set[str] = field(default_factory=set)  # the names of runs
    was_alone: bool = False  # no whole save lay beside it, to show which files it should have

    def __hash__(self):
        return self.serial

    def __repr__(self):
        return f"{self.name} (#{self.serial}, step {self.step}, {self.kind}, loss {self.loss})"

    @property
    def name(self):
        return next(iter(self.files), "").split("/")[0]

    @property
    def entries(self):
        """Its files and folders at the top of the run."""
        return {name.split("/")[0] for name in self.files}

    @property
    def size(self):
        return sum(map(len, self.files.values()))

    @property
    def note(self):
        """A value in it that is no tensor."""
        return f"note-{self.serial:04}".encode()

    @property
    def is_good(self):
        """Whether ckptd must take it for a save to resume from."""
        return self.kind == "good" and not self.was_rejected

    @property
    def may_pass(self):
        """Whether ckptd may take it for one, unless it is rejected."""
        return self.kind == "good" or (self.kind == "unfinished" and self.was_alone)


def _serialised(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _noise(seed):
    return torch.randn(_VALUES, generator=torch.Generator().manual_seed(seed))


def _weights(serial):
    return _noise(0) + _noise(serial) / 100


def _files(shape, step, model, optimizer, rest):
    whole = {"model": model, **rest} | ({"optimizer": optimizer} if optimizer else {})
    match shape:
        case "file" | "file and last":
            return {f"step_{step}.pt": whole}
        case "last":
            return {"last.pt": whole}
        case "epoch":
            return {f"ckpt_epoch_{step // _STEPS_IN_AN_EPOCH}.pt": whole}
        case "ranks":
            return {f"step_{step}_rank{rank}.pt": whole | {"rank": rank} for rank in (0, 1)}
        case "folder":
            parts = {"model.pt": {"model": model, **rest}, "optimizer.pt": optimizer}
            return {f"checkpoint-{step}/{name}": part for name, part in parts.items() if part}


def file_names(shape, step):
    """Return the paths of a whole save."""
    return list(_files(shape, step, model={}, optimizer=True, rest={}))


def make_save(serial, shape, step, kind, loss, has_score):
    weights, average = _weights(serial), _weights(10_000 + serial)[:64].clone()
    if kind == "nan":
        weights[-1] = math.nan
    moments = {"step": torch.tensor(float(step)), "exp_avg": _noise(20_000 + serial)}
    optimizer = {"state": {0: moments}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    save = Save(serial, shape, step, kind, loss, {}, [weights.numpy().tobytes(), average.numpy().tobytes()])
    rest = {"step": step, "note": save.note.decode(), "ema": {"layer.weight": average}}
    rest |= {"metrics": {"loss": loss}} if has_score else {}
    parts = _files(shape, step, {"layer.weight": weights}, kind != "weights" and optimizer, rest)
    save.files, save.has_score = {name: _serialised(part) for name, part in parts.items()}, has_score
    last, content = [*save.files.items()][-1]
    middle = len(content) // 3
    if kind == "unfinished" and len(save.files) > 1:
        del save.files[last]
    elif kind in ("torn", "unfinished"):
        save.kind, save.files[last] = "torn", content[: len(content) * 2 // 3]
    elif kind == "flipped":
        save.files[last] = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    return save


def make_final_model(serial):
    return safetensors.torch.save({"layer.weight": _weights(30_000 + serial)})
