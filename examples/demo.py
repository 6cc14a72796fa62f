"""A run that meets a torn save, a divergence, a wrong rule and a lost disk, all in a temporary folder."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = "ckptd exec run --resume-flag=--resume -- python train.py run"


def tell(text):
    print(f"\n# {text}", flush=True)


def show(command):
    print(f"$ {command}", flush=True)
    subprocess.run(command, shell=True, check=True, stderr=subprocess.STDOUT)


def torn_save():
    tell("1. A TORN SAVE. One command line serves the first start and every restart.")
    show(f"{TRAIN} --steps 400")
    tell("Suppose that the machine lost power during the last save.")
    show("truncate --size 100000 run/step_400.pt")
    show("ckptd ls run")
    tell("The next start moves the torn save aside, and goes on from the one before.")
    show(f"{TRAIN} --steps 600")


def divergence():
    tell("2. A DIVERGENCE. Someone restarts with a learning rate that is far too high.")
    show(f"{TRAIN} --steps 900 --lr 0.1")
    tell("Every value is finite, and we keep only the latest save. Yet step 600 stays.")
    show("ckptd run run --once --keep-latest 1 2>run.log")
    show("ckptd ls run")
    tell("We take the way back that it has printed.")
    show("ckptd reject run --after 600")
    show(f"{TRAIN} --steps 900")


def wrong_rule():
    tell("3. A WRONG RULE. Someone prunes to one save, and then misses step 700.")
    show("ckptd run run --once --keep-latest 1 --set keep.best=0 2>&1 | tail -n 2")
    show("ckptd undelete run --step 700")
    assert Path("run/step_700.pt").exists()


def lost_disk():
    tell("4. A LOST DISK. The mirror is a folder here, and could be s3://bucket/run.")
    show("mkdir mirror && ckptd run run --once --mirror mirror 2>&1 | tail -n 1")
    show("rm -r run")
    tell("On a new machine, the same line with --mirror brings the run back.")
    show(f"{TRAIN.replace(' --resume-flag', ' --mirror mirror --watch --resume-flag')} --steps 1000")


def main():
    trainer = Path(__file__).with_name("practice_trainer.py").resolve()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # By default ckptd waits 30 s before it takes a save for finished.
    os.environ |= {"CKPTD_STATUS_FILE": "status.json", "CKPTD_SETTLE": "0"}
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        os.chdir(folder)
        shutil.copy(trainer, "train.py")
        torn_save()
        divergence()
        wrong_rule()
        lost_disk()
        assert Path("run/step_1000.pt").exists() and not Path("run/step_800.pt").exists(), "it began afresh"


if __name__ == "__main__":
    main()
