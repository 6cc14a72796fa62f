"""The test data and the peers: python with_torch.py FUNCTION ARGUMENT..."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch


def _state(size, count, dtype=torch.float32):
    """Weights and both Adam moments, of `size` bytes in all, in `count` tensors."""
    items = int(size) // dtype.itemsize // count
    weights = {f"layers.{n}.weight": torch.rand(items, dtype=dtype) for n in range(count // 3)}
    moments = {
        n: {"exp_avg": weight / 2, "exp_avg_sq": weight / 3} for n, weight in enumerate(weights.values())
    }
    return {"model": weights, "optimizer": {"state": moments, "param_groups": [{}]}}


def write_file(path, size, count, dtype):
    torch.save(_state(float(size), int(count), getattr(torch, dtype)), path)


def write_weights(path, size):
    side = int((float(size) / 4 / 100) ** 0.5)
    torch.save({f"layers.{n}.weight": torch.rand(side, side) for n in range(100)}, path)


def write_cached_items(folder, count):
    os.mkdir(folder)
    for number in range(int(count)):
        torch.save({"features": torch.rand(64)}, f"{folder}/{number:06}.pt")


def write_trainer_saves(run, count):
    """One real save of a small Trainer, copied to each 1,000th step with a log line for each 10th."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from runs.hf_trainer import build_model, build_trainer

    build_trainer(f"{run}.real", build_model(), max_steps=2).train()
    state = json.loads(Path(f"{run}.real/checkpoint-2/trainer_state.json").read_text())
    for step in range(1000, 1000 * int(count) + 1, 1000):
        folder = Path(shutil.copytree(f"{run}.real/checkpoint-2", f"{run}/checkpoint-{step}"))
        log = [state["log_history"][0] | {"step": logged_step} for logged_step in range(10, step + 1, 10)]
        changes = {"global_step": step, "log_history": log, "best_model_checkpoint": None}
        (folder / "trainer_state.json").write_text(json.dumps(state | changes, indent=2))


def write_shards(folder, size, count):
    os.mkdir(folder)
    for rank in range(int(count)):
        torch.save(_state(float(size) / int(count), 30), f"{folder}/rank_{rank}.pt")


def write_one_tensor(path, size, is_transposed):
    side = int((float(size) / 4) ** 0.5)
    tensor = torch.rand(side, side)
    torch.save({"a.weight": tensor.t() if is_transposed == "yes" else tensor}, path)


def write_small_saves(root, runs, saves):
    for number in range(int(runs)):
        for step in range(1, int(saves) + 1):
            (folder := Path(root, f"run{number}", f"step_{step}")).mkdir(parents=True)
            state = _state(1200, 3)
            torch.save(state["model"], folder / "model.pt")
            torch.save(state["optimizer"], folder / "optimizer.pt")
            (folder / "metadata.json").write_text(f'{{"step": {step}, "loss": {1 / step}}}')


def write_wide_saves(run, files, tensors):
    """Three saves, each with this many shards of this many small tensors."""
    from safetensors.torch import save_file

    for step in (1, 2, 3):
        (folder := Path(run, f"step_{step}")).mkdir(parents=True)
        index = {}
        for shard in range(int(files)):
            names = [f"layers.{shard}.{n}.weight" for n in range(int(tensors))]
            file = f"model-{shard + 1:05}-of-{int(files):05}.safetensors"
            save_file({name: torch.rand(10, 10) for name in names}, folder / file)
            index |= dict.fromkeys(names, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        torch.save(_state(1200, 3)["optimizer"], folder / "optimizer.pt")


def _write_dcp_rank(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}.rendezvous", rank=rank, world_size=2
    )
    mesh = init_device_mesh("cpu", (2,))

    def tensors():
        return {
            f"layers.{n}.weight": DTensor.from_local(torch.rand(1250, 1000), mesh, [Shard(0)])
            for n in range(100)
        }

    dcp.save(
        {"model": tensors(), "optimizer": {"exp_avg": tensors(), "exp_avg_sq": tensors()}},
        checkpoint_id=folder,
    )


def write_dcp(folder):
    torch.multiprocessing.spawn(_write_dcp_rank, (folder,), 2)


def _tensors(value):
    if isinstance(value, dict):
        for item in value.values():
            yield from _tensors(item)
    elif isinstance(value, torch.Tensor):
        yield value


def verify(*paths):
    for path in paths:
        assert all(tensor.isfinite().all() for tensor in _tensors(torch.load(path, mmap=True)))


def export(path, target):
    from safetensors.torch import save_file

    save_file(torch.load(path, mmap=True)["model"], target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


def average(run, target):
    from safetensors.torch import save_file

    paths, total = sorted(Path(run).glob("*.pt")), {}
    for path in paths:
        for name, tensor in torch.load(path).items():
            total[name] = total[name].add_(tensor) if name in total else tensor.double()
    save_file({name: (summed / len(paths)).float() for name, summed in total.items()}, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


def export_dcp(folder, target):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, f"{target}.pt")
    export(f"{target}.pt", target)


def train(run, threads):
    """For each line of its input, takes a step or saves 100 MB, and prints the seconds."""
    torch.set_num_threads(int(threads))
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for step, action in enumerate(sys.stdin):
        began = time.perf_counter()
        if action == "save\n":
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, Path(run, f"step_{step}.pt"))
        else:
            optimizer.zero_grad()
            model(torch.randn(64, 1024)).square().mean().backward()
            optimizer.step()
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
