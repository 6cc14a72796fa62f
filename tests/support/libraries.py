"""Calls the scripts in `runs` whose libraries cannot share a process with the tests or with each other."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from support.processes import ROOT

# `make trainers` puts the packages that would break others into these folders of its environment.
_SIDE_FOLDERS = {
    "fairseq_train": "fairseq",
    "megatron_gpt": "megatron",
    "nemo_manager": "nemo",
    "titan_manager": None,
    "verl_fsdp": None,
    "yolo_detect": "vision",
}
_NO_NETWORK = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "OTEL_SDK_DISABLED": "true",
}


def call_script(which, function, *paths):
    """Call `function` of `runs/SCRIPT.py` with the paths and then the variant, given "SCRIPT VARIANT"."""
    script, *variant = which.split()
    if script not in _SIDE_FOLDERS:
        getattr(importlib.import_module(f"runs.{script}"), function)(*paths, *variant)
        return
    side = [Path(sys.prefix, _SIDE_FOLDERS[script])] if _SIDE_FOLDERS[script] else []
    environment = (
        os.environ | _NO_NETWORK | {"PYTHONPATH": os.pathsep.join(map(str, [*side, ROOT / "tests"]))}
    )
    code = (
        f"import sys, pathlib; from runs.{script} import {function} as function;"
        f"function(*map(pathlib.Path, sys.argv[1:]), *{variant!r})"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *paths], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-5000:]
