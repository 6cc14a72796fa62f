"""ckptd does no harm to the trainer beside it."""

import json
import os
import signal
import subprocess

import psutil
import pytest
import torch
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from safetensors.torch import save_file
from support.driving import cli, codes, index_of, resumed, spawn, states, tend
from support.parts import adam
from support.processes import CKPTD, until
from support.saves import save_file_at, snapshot, state_at, steps_in, truncate, write_run

from ckptd.cli.main import main


def set_push_to_hub(run):
    for path in run.rglob("training_args.bin"):
        before, arguments = path.stat(), torch.load(path, weights_only=False)  # written by this test run
        arguments.push_to_hub = True
        torch.save(arguments, path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def uploaded(run):
    """What the Trainer's upload_folder call would send."""
    files = [str(path.relative_to(run)) for path in run.glob("**/*") if path.is_file()]
    return set(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"]))


@pytest.mark.parametrize("first", ["daemon", "resume", "pin", "daemon, with no arguments in the saves"])
def test_push_to_hub_would_publish_none_of_the_state(real_run, first):
    run = real_run("hf_trainer plain")
    set_push_to_hub(run)
    if "no arguments" in first:
        for path in run.glob("checkpoint-*/training_args.bin"):
            path.unlink()
    before = uploaded(run)
    if not first.startswith("daemon"):
        assert cli(first, run / "checkpoint-12").code == 0
    tend(run, guard=True, latest=1)
    assert uploaded(run) == before and not (run / ".ckptd").exists()
    assert index_of(run)["resume"] == resumed(run) == "checkpoint-12" and list(
        run.glob("_ckptd/guard/*/save")
    )


def test_a_final_model_that_is_read_first_brings_no_state_folder_into_the_upload(real_run):
    run = real_run("hf_trainer plain")
    set_push_to_hub(run)
    save_file(state_at(99)["model"], run / "model.safetensors")
    assert spawn("run", run, "--once", "--settle", "0").code == 0
    assert (os.path.lexists(run / ".ckptd"), (run / "_ckptd").is_dir()) == (False, True)


def test_a_state_folder_that_would_be_published_moves_with_all_that_it_knows(real_run):
    run = real_run("hf_trainer plain")
    before = uploaded(run)
    later = (run / "checkpoint-12").rename(run.parent / "later")
    cli("pin", run / "checkpoint-2")
    tend(run, guard=True)
    (run / "checkpoint-10").rename(run.parent / "rotated-away")
    set_push_to_hub(later)  # the job was resumed with that flag, and its next save is torn
    truncate(later.rename(run / "checkpoint-12") / "optimizer.pt")
    tend(run, guard=True, latest=1)
    assert uploaded(run) == before and 2 in steps_in(run) and (run / ".ckptd/index.json").is_file()
    point = cli("resume", run, "--json").json
    assert point["step"] == 10 and "/_ckptd/guard/" in point["path"]


def test_what_an_older_release_records_beside_it_is_taken_over(real_run):
    run = real_run("hf_trainer plain")
    set_push_to_hub(run)
    before = uploaded(run)
    cli("pin", run / "checkpoint-2"), cli("reject", run / "checkpoint-12")
    (run / "_ckptd").rename(run.parent / "older")
    cli("pin", run / "checkpoint-4")
    (run.parent / "older").rename(run / ".ckptd")
    assert resumed(run) == "checkpoint-10"
    tend(run, latest=1)
    assert {2, 4} <= set(steps_in(run)) and 8 not in steps_in(run) and uploaded(run) == before


def uploaded_by_a_script(run):
    """What the example scripts of diffusers would send."""
    files = [str(path.relative_to(run)) for path in run.glob("**/*") if path.is_file()]
    return set(filter_repo_objects(files, ignore_patterns=["step_*", "epoch_*", *DEFAULT_IGNORE_PATTERNS]))


def save_as_diffusers_does(run, step, name="pytorch_lora_weights.safetensors"):
    (folder := run / f"checkpoint-{step}").mkdir(parents=True)
    save_file(state_at(step)["model"], folder / name)
    torch.save(adam(step), folder / "optimizer.bin")
    torch.save({"last_epoch": step, "_step_count": step + 1}, folder / "scheduler.bin")
    torch.save({"step": 0}, folder / "random_states_0.pkl")


@pytest.mark.parametrize("weights", ["pytorch_lora_weights.safetensors", "model.safetensors"])
@pytest.mark.parametrize("first", ["daemon", "resume", "pin"])
def test_a_script_that_pushes_its_whole_folder_publishes_none_of_the_state(run, first, weights):
    for step in (10, 20):
        save_as_diffusers_does(run, step, weights)
    before = uploaded_by_a_script(run)
    if first != "daemon":
        assert cli(first, run / "checkpoint-20").code == 0 and uploaded_by_a_script(run) == before

    assert codes(tend(run, guard=True, latest=1)) == set()

    assert uploaded_by_a_script(run) == {name for name in before if name.startswith("checkpoint-20/")}
    assert json.loads((run / ".ckptd/index.json").read_text())["resume"] == "checkpoint-20"
    assert (cli("undelete", run).code, steps_in(run)) == (0, [10, 20])


def test_such_a_scripts_earlier_state_folder_moves_with_its_pins(run):
    for step in (10, 20, 30):
        save_as_diffusers_does(run, step)
    cli("pin", run / "checkpoint-10")
    (run / ".ckptd").resolve().rename(run / "state")
    (run / ".ckptd").unlink()
    (run / "state").rename(run / ".ckptd")

    assert (codes(tend(run, latest=1)), steps_in(run)) == (set(), [10, 30])
    assert not [name for name in uploaded_by_a_script(run) if "ckptd" in name]


@pytest.mark.parametrize("command", ["resume", "restore"])
def test_such_a_script_publishes_no_state_after_a_restore(run, tmp_path, command):
    save_as_diffusers_does(run, 10)
    mirror, new = tmp_path / "mirror", tmp_path / "new"
    mirror.mkdir()
    tend(run, mirror__to=str(mirror))

    done = cli("resume", new, "--mirror", mirror) if command == "resume" else cli("restore", mirror, new)

    assert done.path == new / "checkpoint-10" and uploaded_by_a_script(new) == uploaded_by_a_script(run)


def test_weights_that_are_saved_again_in_place_are_good(run):
    (run / "best").mkdir(parents=True)
    for name in ("config.json", "tokenizer.json"):
        (run / "best" / name).write_text("{}")
    for value in (1.0, 2.0):
        save_file({"a.weight": torch.full((8,), value)}, run / ".new")
        (run / "best/model.safetensors").write_bytes((run / ".new").read_bytes())
        assert codes(tend(run)) == set()
    assert list(states(run).values()) == ["good"]


@pytest.mark.integration
@pytest.mark.parametrize(
    "script",
    [
        "echo $$ > pid; exec sleep 300",
        "sleep 300 & echo $! > pid; wait",
        "(setsid sleep 300 & echo $! > pid); sleep 300",
        "sleep 1; exec env -i sh -c 'echo $$ > pid; exec sleep 300'",
    ],
)
def test_the_trainer_ends_when_exec_is_killed(run, tmp_path, script):
    with subprocess.Popen([*CKPTD, "exec", run, "--", "sh", "-c", script], cwd=tmp_path) as launcher:
        until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text().endswith("\n"))
        trainer = psutil.Process(int((tmp_path / "pid").read_text()))
        launcher.send_signal(signal.SIGKILL)
    until(lambda: not trainer.is_running() or trainer.status() == psutil.STATUS_ZOMBIE)


def test_what_a_trainer_leaves_running_on_purpose_stays(run, tmp_path):
    script = "sleep 300 >/dev/null 2>&1 & echo $!"
    left = psutil.Process(int(spawn("exec", run, "--", "sh", "-c", script).out))
    assert left.status() != psutil.STATUS_ZOMBIE
    left.kill()


@pytest.fixture
def speechbrain(run):
    """Its saves are folders with one `.ckpt` file for each object."""
    folder, state = run / "save/CKPT+2025-01-01+10-30-00+00", state_at(5)
    folder.mkdir(parents=True)
    torch.save(state["model"], folder / "model.ckpt")
    torch.save(state["optimizer"], folder / "optimizer.ckpt")
    torch.save({"last_epoch": 5}, folder / "scheduler.ckpt")
    (folder / "counter.ckpt").write_text("5")
    return folder


@pytest.mark.parametrize("torn", [None, "optimizer.ckpt", "model.ckpt"])
def test_repair_never_stands_a_model_in_for_another_object(run, speechbrain, torn):
    if torn:
        truncate(speechbrain / torn)
    before = snapshot(run)
    assert cli("repair", run, "--settle", 0).code == (4 if torn == "model.ckpt" else 0)
    assert snapshot(run) == before


@pytest.mark.parametrize(
    "name", ["last_optimizer.pt", "latest_ema.pt", "last_weights.pt", "last.safetensors"]
)
def test_repair_leaves_a_torn_file_that_held_something_else(run, name):
    truncate(save_file_at(write_run(run, "1"), 2, name=name))
    before, refused = snapshot(run), cli("repair", run, "--settle", 0)
    assert refused.code == 4 and "cannot take its name" in refused.err and snapshot(run) == before


def test_repair_leaves_a_whole_optimizer_file_alone(run):
    torch.save(state_at(1)["optimizer"], write_run(run, "1") / "last_optimizer.pt")
    before = snapshot(run)
    assert cli("repair", run, "--settle", 0).code == 0 and snapshot(run) == before


@pytest.mark.parametrize("length", [220, 255])
def test_a_save_with_a_very_long_name_is_pruned(run, length):
    name = "é" * 50 + "x" * (length - 110) + "_step_{}.pt"
    paths = [save_file_at(run, step, name=name) for step in (1, 2, 3)]
    assert codes(tend(run, latest=1, guard=True)) == set()
    assert [path.exists() for path in paths] == [False, False, True]


def test_a_very_long_name_comes_back_when_its_deletion_is_called_off(run, monkeypatch):
    paths = [save_file_at(run, step, name="x" * 230 + "_step_{}.pt") for step in (1, 2)]

    def refuse(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("ckptd.store.deletion.check_not_held", refuse)
    assert codes(tend(run, latest=1)) == {"delete-failed"} and all(path.exists() for path in paths)


def test_an_unforeseen_error_is_one_line(run, monkeypatch, capsys):
    monkeypatch.setattr("ckptd.cli.resume.resume", lambda *_: {}["key"])
    with pytest.raises(SystemExit) as ended:
        main(["resume", str(run)])
    (line,) = capsys.readouterr().err.splitlines()
    assert ended.value.code == 1 and "internal error: KeyError" in line
