"""Small real saves, and ways to damage them."""

import hashlib
import math
import os
import re
import time
import zipfile

import torch
from safetensors.torch import load_file

# Some kernels move the clock of files on only every 10 ms.
_TWO_TICKS_S = 0.02
_last_steps = {}


def state_at(step, loss=None, *, nan=False, weights_only=False, size=2048, seed=None):
    generator = torch.Generator().manual_seed(step if seed is None else seed)
    weight, moment = torch.randn(2, size, generator=generator).unbind()
    model = {"layer.weight": weight.clone(), "layer.bias": torch.zeros(4)}
    if nan:
        model["layer.weight"][5] = math.nan
    optimizer = {"state": {0: {"exp_avg": moment.clone()}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    state = {"model": model, "step": step} | ({} if weights_only else {"optimizer": optimizer})
    return state | ({} if loss is None else {"metrics": {"loss": loss}})


def _pause_before_a_rollback(run, step):
    """No trainer restarts within a tick, so ckptd takes a lower step of the same time for no rollback."""
    if step < _last_steps.get(run, step):
        time.sleep(_TWO_TICKS_S)
    _last_steps[run] = step


def save_file_at(run, step, loss=None, name="step_{}.pt", **options):
    _pause_before_a_rollback(run, step)
    run.mkdir(parents=True, exist_ok=True)
    torch.save(state_at(step, loss, **options), run / name.format(step))
    return run / name.format(step)


def save_folder_at(run, step, loss=None, name="step_{}", **options):
    _pause_before_a_rollback(run, step)
    folder, state = run / name.format(step), state_at(step, loss, **options)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state.pop("model"), folder / "model_state_dict.pt")
    if "optimizer" in state:
        torch.save(state.pop("optimizer"), folder / "optim_state_dict.pt")
    torch.save(state, folder / "state.pt")
    return folder


def write_run(run, history, save=save_file_at, **options):
    """`history` is like "10 20:0.5 30:nan 40:torn 50:flip 60:weights"; a number is the loss."""
    for word in history.split():
        step, *marks = word.split(":")
        loss = next((float(mark) for mark in marks if mark[0].isdigit()), None)
        path = save(run, int(step), loss, nan="nan" in marks, weights_only="weights" in marks, **options)
        file = path / "model_state_dict.pt" if path.is_dir() else path
        if "torn" in marks:
            truncate(file)
        if "flip" in marks:
            flip_bit(file)
    return run


def steps_in(run):
    return sorted(
        {
            int(match[1])
            for name in os.listdir(run)
            if (match := re.match(r"(?:[a-z_]+[-_]|global_step)(\d+)", name))
        }
    )


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def data_offset(path):
    """Inside the largest tensor."""
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            start = 8 + int.from_bytes(file.read(8), "little")
            return (start + path.stat().st_size) // 2
        record = max(
            (i for i in zipfile.ZipFile(file).infolist() if "/data/" in i.filename), key=lambda i: i.file_size
        )
        file.seek(record.header_offset + 26)
        lengths = int.from_bytes(file.read(2), "little") + int.from_bytes(file.read(2), "little")
        return record.header_offset + 30 + lengths + record.file_size // 8 * 4


def overwrite(path, offset, change, keep_mtime=False):
    """`keep_mtime` is what rot looks like."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        old = file.read(4096)
        file.seek(offset)
        file.write(change(old))
    if keep_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_bit(path, keep_mtime=False, offset=None):
    overwrite(path, offset or data_offset(path), lambda old: bytes([old[0] ^ 1]), keep_mtime)


def zero_block(path, keep_mtime=False):
    overwrite(path, data_offset(path), lambda old: bytes(len(old)), keep_mtime)


def set_mtime(path, seconds):
    for entry in (*path.rglob("*"), path) if path.is_dir() else (path,):
        os.utime(entry, (seconds, seconds))


def snapshot(root, with_state=False):
    """Every file's bytes and mtime, and every link's target."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if with_state or not name.startswith(".ckptd")]
        for path in (os.path.join(folder, name) for name in (*files, *folders)):
            name = os.path.relpath(path, root)
            if os.path.islink(path):
                found[name] = os.readlink(path)
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    found[name] = hashlib.file_digest(file, "md5").hexdigest(), os.stat(path).st_mtime_ns
    return found


def bits_of(tensor):
    plain = (
        tensor.detach().resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    )
    return (
        tensor.dtype,
        tuple(tensor.shape),
        plain.view(torch.uint8).numpy().tobytes() if plain.numel() else b"",
    )


def assert_same_bits(got, expected):
    """Either may be a safetensors file."""
    got, expected = (load_file(side) if isinstance(side, os.PathLike) else side for side in (got, expected))
    assert sorted(got) == sorted(expected)
    assert [name for name in expected if bits_of(got[name]) != bits_of(expected[name])] == []
