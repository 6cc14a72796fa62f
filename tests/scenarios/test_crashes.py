"""Whatever interrupts the store, each checkpoint is whole or gone, and each published file parses."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
import torch
from support.driving import cli, index_of, tend
from support.interrupting import interrupt_at
from support.processes import CKPTD, forked, until
from support.saves import save_file_at, save_folder_at, snapshot, state_at, steps_in, write_run

_NOT_REACHED = 42


def by_save(files):
    saves = {}
    for name, content in files.items():
        saves.setdefault(name.partition("/")[0].removeprefix("weights_").removesuffix(".pt"), {})[name] = (
            content
        )
    return saves


def check_published(root):
    for path in root.rglob("*.json"):
        # An archive's other files are the save's own, and count only once its receipt is there.
        if not any(part.startswith((".ckptd.", ".ckptd-export", "other-files")) for part in path.parts):
            assert json.loads(path.read_text())["schema"] == (2 if path.parent.name == "saves" else 1)


def check_whole_or_gone(run, original, keepers, at_once=False):
    """Sibling files cannot move in one rename, so a crash may leave one aside until the next ckptd looks."""
    now = by_save(snapshot(run))
    for name, files in by_save(original).items():
        is_one_entry = len({file.partition("/")[0] for file in files}) == 1
        if name in keepers:
            assert now.get(name) == files
        elif is_one_entry or not at_once:
            assert now.get(name) in (files, None)


def after_each_interruption(act, fault, run, template):
    """Interrupt `act` at each of its writes in turn, on a fresh copy of `template`, and yield."""

    def interrupted(position):
        was_reached = interrupt_at(position, fault)
        act()
        os._exit(0 if was_reached() else _NOT_REACHED)

    for position in itertools.count():
        shutil.rmtree(run.parent)
        shutil.copytree(template, run)
        if forked(interrupted, position, allowed=(0, -signal.SIGKILL, _NOT_REACHED)) == _NOT_REACHED:
            return
        yield


def prune_folders(run):
    write_run(run, "1:0.1 2:0.5 3:0.4", save_folder_at, size=8)
    return lambda: tend(run, latest=1, metric="loss:min", guard=True), {"step_1", "step_3"}


def prune_siblings(run):
    for step in (1, 2):
        save_file_at(run, step, size=8)
        torch.save(state_at(step, size=8)["model"], run / f"weights_step_{step}.pt")
    return lambda: tend(run, latest=1, archive__to=run.parent / "archive"), {"step_2"}


def prune_for_good(run):
    write_run(run, "1 2", save_folder_at, size=8)
    return lambda: tend(run, latest=1, trash="0s"), {"step_2"}


def repair_and_annotate(run):
    write_run(run, "1 2:nan", save_folder_at, size=8)

    def act():
        for command in (
            ["pin", run / "step_1"],
            ["score", run / "step_1", "a=1"],
            ["repair", run, "--settle", "0"],
        ):
            assert cli(*command).code in (0, 75)
        assert cli("repair", run, "--undo").code in (0, 75)

    return act, {"step_1"}


@pytest.mark.parametrize("fault", ["crash", "ENOSPC"])
@pytest.mark.parametrize("scenario", [prune_siblings, prune_folders, prune_for_good, repair_and_annotate])
@pytest.mark.integration
def test_an_interruption_at_every_write_rename_and_unlink(tmp_path, monkeypatch, scenario, fault):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # only a loss of power would tell the difference
    run = tmp_path / "work/run"
    act, keepers = scenario(run)
    template, original = shutil.copytree(run, tmp_path / "template"), snapshot(run)
    act()
    expected = snapshot(run)

    positions = 0
    for _ in after_each_interruption(act, fault, run, template):
        positions += 1
        check_published(run.parent)
        check_whole_or_gone(run, original, keepers, at_once=True)
        assert all((run / entry["path"]).exists() for entry in index_of(run)["checkpoints"])
        assert cli("resume", run, "--hold", "0").path.name.removesuffix(".pt") == max(keepers)
        check_whole_or_gone(run, original, keepers)
        act()
        assert snapshot(run) == expected
        tend(run, export="none")
        assert not list(run.rglob(".ckptd.*")) and not list(run.rglob("*.moving"))
    print(f"{positions} positions")
    assert positions > 25


def copies_of_each(run, original):
    """Count the copies of each save in the run and in the trash. Each must be whole."""
    in_trash = {digest for digest, _ in snapshot(run / ".ckptd/trash").values()}
    in_run, counts = by_save(snapshot(run)), {}
    for name, own in by_save(original).items():
        contents = {digest for digest, _ in own.values()}
        assert in_run.get(name) in (own, None) and contents & in_trash in (contents, set())
        counts[name] = (name in in_run) + (contents <= in_trash)
    return counts


@pytest.mark.parametrize("fault", ["crash", "ENOSPC"])
@pytest.mark.parametrize("way", ["in", "out"])
@pytest.mark.integration
def test_an_interrupted_move_by_the_trash_leaves_each_save_in_one_place(tmp_path, monkeypatch, way, fault):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    run = tmp_path / "work/run"
    for step in (1, 2, 3):
        save_file_at(run, step, size=8)
        torch.save(state_at(step, size=8)["model"], run / f"weights_step_{step}.pt")
    original, settings = snapshot(run), {"export": "none", "guard": False}
    tend(run, latest=1 if way == "out" else None, **settings)
    template = shutil.copytree(run, tmp_path / "template")

    def act():
        return tend(run, latest=1, **settings) if way == "in" else cli("undelete", run)

    positions = 0
    for _ in after_each_interruption(act, fault, run, template):
        positions += 1
        assert cli("resume", run, "--hold", "0").path.name == "step_3.pt"
        assert set(copies_of_each(run, original).values()) == {1}
        assert cli("undelete", run).code in (0, 3) and snapshot(run) == original
    assert positions > 15


@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=pytest.mark.campaign)])
def test_real_sigkills_of_the_daemon(run, tmp_path, kills):
    chance, original, step = random.Random(0), {}, 0
    status, interrupted = tmp_path / "status.json", 0
    command = [
        *CKPTD,
        "run",
        run,
        "--keep-latest",
        "2",
        "--settle",
        "0",
        "--status-file",
        status,
        "--set",
        "guard=on",
    ]
    for _ in range(kills):
        while len(steps_in(run) if step else []) < 12:
            step += 1
            folder = save_folder_at(run, step)
            original |= {f"{folder.name}/{name}": content for name, content in snapshot(folder).items()}
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            # The start takes most of the time, so the kill is aimed at the first deletions.
            deadline = time.monotonic() + 60
            while len(steps_in(run)) == 12 and time.monotonic() < deadline:
                time.sleep(0.0005)
            time.sleep(chance.expovariate(1 / 0.015))
            daemon.kill()
        interrupted += len(steps_in(run)) > 2
        check_published(run)
        assert json.loads(status.read_text())["schema"] == 1
        check_whole_or_gone(run, original, {f"step_{step}", f"step_{step - 1}"})
    until(lambda: tend(run, latest=2).runs[0].role == "owner")
    print(f"{interrupted} of {kills} kills came while there was still something to delete")
    assert steps_in(run) == [step - 1, step] and not list(run.rglob(".ckptd.*")) and interrupted
