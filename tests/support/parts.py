"""Small models and optimizers, and a way to write saves at the pace of a real trainer."""

import os
import time
import zlib

import torch

from support.saves import snapshot


def net(step, role="model", width=8):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{role}{step}".encode()))
    shapes = {"in.weight": (width, 4), "in.bias": (width,), "out.weight": (2, width)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def adam(steps, weights=None):
    moments = (weights or net(steps)).values()
    state = {
        n: {"step": torch.tensor(float(steps)), "exp_avg": moment / 100} for n, moment in enumerate(moments)
    }
    return {"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}


def full(steps, role="model", width=8, **more):
    weights = net(steps, role, width)
    return {"model": weights, "optimizer": adam(steps, weights), **more}


def write(path, content):
    """Text and bytes go in as they are, a function is given the path, and torch saves the rest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif callable(content):
        content(path)
    else:
        torch.save(content, path)
    return path


class Trainer:
    """Writes `files_at(step)`, which maps names to contents, with ten minutes between saves."""

    def __init__(self, run, files_at):
        self.run, self.files_at, self.clock = run, files_at, time.time() - 86400

    def save(self, *steps, stop_before=None):
        for step in steps:
            self.clock += 600
            for index, (name, content) in enumerate(self.files_at(step).items()):
                if index == stop_before:
                    break
                os.utime(write(self.run / name, content), (self.clock + index, self.clock + index))
        return self.run

    def names(self, *steps):
        return {name for step in steps for name in self.files_at(step)}

    def left(self):
        return set(snapshot(self.run))
