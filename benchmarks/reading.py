"""Verifying and exporting. Each benchmark yields its heading and then its rows."""

import shutil
import sys
from functools import partial

from benchmarks.measure import (
    CKPTD,
    cost_of,
    evict,
    family_cost_of,
    files_under,
    side_by_side,
    warm,
    with_torch,
)

CHECKPOINTS = {
    "3 GB fp32": ("step_1.pt", "write_file", 3e9, 900, "float32"),
    "3 GB bf16": ("step_1.pt", "write_file", 3e9, 900, "bfloat16"),
    "3 GB, 64 shards": ("step_1", "write_shards", 3e9, 64),
    "20,000 tensors, 160 MB": ("step_1.pt", "write_file", 160e6, 20_001, "float32"),
}
CACHES = {"warm": warm, "cold": evict}
_ZIP_TEST = "import sys, zipfile; assert not any(zipfile.ZipFile(path).testzip() for path in sys.argv[1:])"


def written(scratch, name, writer, *arguments):
    shutil.rmtree(scratch / "run", ignore_errors=True)
    (scratch / "run").mkdir()
    cost_of(with_torch(writer, scratch / "run" / name, *arguments))
    evict(scratch / "run" / name)
    return scratch / "run" / name


def cells(costs):
    ours, *peers = costs.values()
    return [
        f"{ours.seconds:.2f} s, {ours.memory:.0f} MB",
        *(f"{c.seconds:.2f} s ({c.seconds / ours.seconds:.2f}x)" for c in peers),
    ]


def verify(scratch):
    yield "Checkpoint", "Cache", "`ckptd verify`", "`dd`", "`zipfile -t`", "torch and `isfinite`"
    for label, recipe in CHECKPOINTS.items():
        path = written(scratch, *recipe)
        commands = {
            "ckptd": [*CKPTD, "verify", path],
            "dd": [
                "sh",
                "-c",
                'for each; do dd if="$each" of=/dev/null bs=1M status=none; done',
                "dd",
                *files_under(path),
            ],
            "zipfile": [sys.executable, "-c", _ZIP_TEST, *files_under(path)],
            "torch": with_torch("verify", *files_under(path)),
        }
        for cache, prepare in CACHES.items():
            yield label, cache, *cells(side_by_side(commands, partial(prepare, path)))


def _afresh(scratch, path, prepare):
    for folder in (scratch / "out", scratch / "run/.ckptd"):
        shutil.rmtree(folder, ignore_errors=True)
    (scratch / "out").mkdir()
    prepare(path)
    cost_of(["sync", "--file-system", scratch])


def export(scratch):
    yield (
        "Checkpoint",
        "Cache",
        "`ckptd export`",
        "Synced copy of the weights",
        "torch and a synced `save_file`",
    )
    for label in ("3 GB fp32", "3 GB bf16", "20,000 tensors, 160 MB"):
        path, out = written(scratch, *CHECKPOINTS[label]), scratch / "out"
        weights = f"count={path.stat().st_size // 3}"
        commands = {
            "ckptd": [*CKPTD, "export", path, "-o", out],
            "copy": [
                "dd",
                f"if={path}",
                f"of={out}/copy",
                "bs=1M",
                weights,
                "iflag=count_bytes",
                "conv=fsync",
                "status=none",
            ],
            "torch": with_torch("export", path, out / "model.safetensors"),
        }
        for cache, prepare in CACHES.items():
            yield label, cache, *cells(side_by_side(commands, partial(_afresh, scratch, path, prepare)))


def dcp(scratch):
    yield (
        "1 GB of weights and their moments, 2 ranks",
        "`ckptd export`",
        "`dcp_to_torch_save`, then `save_file`",
    )
    path, out = written(scratch, "step_1", "write_dcp"), scratch / "out"
    commands = {
        "ckptd": [*CKPTD, "export", path, "-o", out],
        "torch": with_torch("export_dcp", path, out / "model.safetensors"),
    }
    for cache, prepare in CACHES.items():
        yield cache, *cells(side_by_side(commands, partial(_afresh, scratch, path, prepare)))


def memory(scratch):
    yield "Checkpoint", "`verify`", "`export`", "`run --once`, all processes"
    for label, recipe in {
        "1 GB": ("write_file", 1e9, 300, "float32"),
        "10 GB": ("write_file", 10e9, 900, "float32"),
        "100,000 tensors, 200 MB": ("write_file", 200e6, 100_002, "float32"),
        "One 5 GB tensor": ("write_one_tensor", 5e9, "no"),
        "One 5 GB tensor, transposed": ("write_one_tensor", 5e9, "yes"),
    }.items():
        path = written(scratch, "step_1.pt", *recipe)
        costs = [cost_of([*CKPTD, "verify", path]), cost_of([*CKPTD, "export", path, "-o", scratch / "out"])]
        shutil.rmtree(scratch / "out")
        costs.append(
            family_cost_of([*CKPTD, "run", path.parent, "--once", "--status-file", scratch / "status.json"])
        )
        assert list(path.parent.rglob("*.safetensors")), "the daemon must have exported it"
        yield label, *(f"{cost.memory:.0f} MB, {cost.seconds:.1f} s" for cost in costs)
