"""Folders that continue one another are one run, and experiments side by side are not."""

import json
import shutil
import sys

import pytest
from support.driving import cli, spawn, tend
from support.mirrors import send
from support.parts import Trainer, full, write

# It copies a save that was made beforehand, and so needs no torch.
TRAINER = """
import os, shutil, sys
folder, source = sys.argv[1:3]
point = "step_0.pt" if folder.endswith("fresh") else os.environ.get("CKPTD_RESUME", "step_0.pt")
start = int(point.rpartition("_")[2][:-3])
os.makedirs(folder, exist_ok=True)
shutil.copy(f"{source}/step_{start + 3}.pt", folder)
"""


@pytest.fixture
def launch(run, tmp_path):
    """Starts a trainer under `exec` that saves once, into a folder of the run, three steps on."""
    for step in (3, 6, 9, 12):
        write(tmp_path / f"source/step_{step}.pt", full(step, step=step))
    run.mkdir(parents=True)
    return lambda folder, *flags: spawn(
        "exec", run, *flags, "--", sys.executable, "-c", TRAINER, run / folder, tmp_path / "source"
    )


def saves_in(run, steps_by_folder, **arguments):
    """Writes each folder's steps in turn."""
    trainer = Trainer(run, None)
    for folder, steps in steps_by_folder.items():
        own = {name: values[folder] for name, values in arguments.items()}
        trainer.files_at = lambda n, folder=folder, own=own: {f"{folder}/step_{n}.pt": full(n, args=own)}
        trainer.save(*steps)
    return run


def test_the_same_exec_line_works_at_every_restart(run, launch):
    for name in ("k3x9", "7fz2", "zz01", "a0b1"):
        assert launch(f"{name}/checkpoints").code == 0
    assert cli("resume", run).path == run / "a0b1/checkpoints/step_12.pt"
    assert cli("why", run).code == 0
    cli("reject", run, "--after", 6)
    assert cli("resume", run).path == run / "7fz2/checkpoints/step_6.pt"
    shutil.rmtree(run / "k3x9")
    moved = run.rename(run.with_name("moved"))
    assert cli("resume", moved).path == moved / "7fz2/checkpoints/step_6.pt"


def test_the_launches_are_one_run_on_a_new_disk_too(run, launch, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    for name in ("k3x9", "7fz2"):
        assert launch(name).code == 0
    send(run, mirror)
    shutil.rmtree(run)
    assert launch("zz01", "--mirror", mirror).code == 0
    shutil.rmtree(run)
    assert cli("resume", run, "--mirror", mirror).path == run / "zz01/step_9.pt"


def test_a_folder_that_starts_from_scratch_under_exec_is_another_run(run, launch):
    launch("first"), launch("second"), launch("fresh")
    assert cli("resume", run).code == 2


def test_a_folder_that_appears_once_the_trainer_has_saved_in_its_own_is_no_launch(run, launch):
    launch("checkpoints"), launch("checkpoints")
    write(run / "copies/step_6.pt", full(6, step=6))
    assert cli("resume", run).code == 2 and not list(run.rglob("lineage.json"))


@pytest.mark.parametrize(
    "file, text",
    [
        ("args.json", lambda path: json.dumps({"resume_from_checkpoint": path})),
        ("config.yaml", lambda path: f"lr: 1\r\nckpt_path: {path}\r\n"),
    ],
)
def test_a_recorded_resume_path_joins_two_folders(run, file, text):
    saves_in(run, {"v0": [70], "v1": [95]})
    assert cli("resume", run).code == 2
    write(run / "v1" / file, text("/elsewhere/run/v0/step_70.pt"))
    assert cli("resume", run).path == run / "v1/step_95.pt"


@pytest.mark.parametrize(
    "settings",
    [
        {"teacher": "run/v0/step_70.pt"},
        {"resume": "run/other-v0/step_70.pt"},
        {"resume": None, "init": "v0/"},
    ],
)
def test_any_other_mention_does_not(run, settings):
    write(saves_in(run, {"v0": [70], "v1": [95]}) / "v1/args.json", json.dumps(settings))
    assert cli("resume", run).code == 2


def test_two_forks_of_one_save_stay_apart(run):
    saves_in(run, {"base": [70], "a": [95], "b": [99]})
    for fork in "ab":
        write(run / fork / "args.json", json.dumps({"resume": f"{run}/base/step_70.pt"}))
    assert cli("resume", run).code == 2


def test_saves_that_go_on_at_the_usual_interval_join_their_folders(run):
    saves_in(run, {"monday": [100, 200], "tuesday": [300, 400], "friday": [500]})
    assert cli("resume", run).path == run / "friday/step_500.pt"
    tend(run, latest=1)
    assert {path.name for path in run.glob("*/*.pt")} == {"step_200.pt", "step_400.pt", "step_500.pt"}


@pytest.mark.parametrize(
    "steps, rates",
    [
        ({"a": [100, 200], "b": [100, 200, 300]}, (1, 1)),
        ({"a": [200], "b": [300]}, (1, 1)),
        ({"a": [100, 200], "b": [700, 800]}, (1, 1)),
        ({"a": [100, 200], "b": [300, 400]}, (1, 2)),
        ({"b": [300, 400], "a": [100, 200]}, (1, 1)),
    ],
)
def test_experiments_side_by_side_stay_two_runs(run, steps, rates):
    refused = cli("resume", saves_in(run, steps, lr=dict(zip(steps, rates, strict=True))))
    assert refused.code == 2 and "holds 2 runs" in refused.err


@pytest.mark.parametrize("is_seen", [True, False], ids=["under exec", "unseen"])
@pytest.mark.integration
def test_a_launch_whose_only_save_is_torn_does_not_stop_the_next(run, launch, tmp_path, is_seen):
    launch("a"), launch("b")
    whole = (tmp_path / "source/step_9.pt").read_bytes()
    write(tmp_path / "source/step_9.pt" if is_seen else run / "c/step_9.pt", whole[:999])
    assert not is_seen or launch("c").code == 0
    write(tmp_path / "source/step_9.pt", whole)
    assert launch("d", "--settle=2s").code == launch("e").code == 0
    assert cli("resume", run).path == run / "e/step_12.pt"


def test_the_first_save_of_a_launch_needs_the_parts_of_the_launch_before(run):
    trainer = Trainer(run, lambda n: {f"version_{n // 300}/{k}_{n}.pth": full(n, k) for k in "GD"})
    trainer.save(100, 200), trainer.save(300, stop_before=1)
    chosen = cli("resume", run)
    assert chosen.path.name == "G_200.pth" and "lacks a file like the D_200.pth" in chosen.err
    assert cli("resume", trainer.save(300)).path.name == "G_300.pth"


def test_a_copy_of_a_launch_is_another_run_and_converted_weights_are_none(run, launch):
    launch("a"), launch("b")
    write(run / "hub/step_6.pt", full(6)["model"])
    assert cli("resume", run).path == run / "b/step_6.pt"
    shutil.copytree(run / "b", run / "b_lr2")
    refused = cli("resume", run)
    assert refused.code == 2 and "holds 2 runs" in refused.err
