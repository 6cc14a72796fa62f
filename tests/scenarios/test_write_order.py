"""Latest means last written: rollbacks, reused folders, copies and half-finished re-saves."""

import math
import os
import shutil
import time

import pytest
import torch
from support.driving import cli, codes, index_of, resumed, states, tend
from support.saves import save_file_at, save_folder_at, set_mtime, state_at, steps_in, write_run


def watched(run, history, **policy):
    for word in history.split():
        write_run(run, word)
        report = tend(run, **policy)
    return report


@pytest.mark.parametrize(
    ("history", "resume"),
    [
        ("100 200 300:nan", 200),
        ("100 900 200", 200),
        ("100 900 200:torn", 900),
        ("900 100 200 50:weights", 200),
    ],
)
def test_resume_follows_the_last_good_write(run, history, resume):
    watched(run, history)
    assert resumed(run) == index_of(run)["resume"] == f"step_{resume}.pt"


def test_a_superseded_keeper_stays_until_the_new_line_passes_it(run):
    assert codes(watched(run, "100 500 200 300 400", latest=1)) == {"rollback"}
    assert steps_in(run) == [400, 500]
    assert codes(watched(run, "600", latest=1)) == set()
    assert steps_in(run) == [600]


def test_a_superseded_save_still_competes_for_best_until_it_is_rejected(run):
    policy = {"latest": 1, "metric": "loss:min"}
    watched(run, "300:0.1 200:0.5 400:0.4", **policy)
    assert index_of(run)["best"] == "step_300.pt"
    cli("reject", run / "step_300.pt")
    tend(run, **policy)
    assert steps_in(run) == [400]


def test_a_rollback_that_is_not_verified_yet_already_keeps_its_own_latest(run):
    watched(run, "10 20 30 40")
    watched(run, "25", latest=2)
    assert steps_in(run) == [20, 25, 30, 40]


def test_a_reused_folder_with_the_same_names(run):
    watched(run, "1 2 3")
    save_file_at(run, 1, seed=99)
    assert resumed(run) == "step_1.pt"


def test_touching_an_old_save_does_not_make_it_the_latest(run):
    watched(run, "1 2 3")
    time.sleep(0.02)
    os.utime(run / "step_1.pt")
    assert resumed(run) == "step_3.pt"
    tend(run, latest=1)
    assert steps_in(run) == [3]


@pytest.mark.parametrize("keeps_times", [True, False])
def test_a_copied_tree_keeps_its_order_pins_and_rejections(run, tmp_path, keeps_times):
    watched(run, "100 900 200 300")
    cli("pin", run / "step_100.pt"), cli("reject", run / "step_300.pt")
    time.sleep(0.02)
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copy2 if keeps_times else shutil.copy)
    assert resumed(copy) == "step_200.pt"
    tend(copy, latest=1)
    assert steps_in(copy) == [100, 200, 300, 900]


@pytest.mark.parametrize("keeps_times", [True, False])
def test_a_save_that_is_restored_is_not_the_latest_and_stays_for_a_day(
    run, tmp_path, monkeypatch, keeps_times
):
    watched(run, "1")
    backup = shutil.copy2(run / "step_1.pt", tmp_path)
    time.sleep(0.02)
    watched(run, "2 3", latest=1)
    (shutil.copy2 if keeps_times else shutil.copy)(backup, run)
    tend(run, latest=1)
    assert (steps_in(run), resumed(run)) == ([1, 3], "step_3.pt")
    tomorrow = time.time() + 90_000
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    tend(run, latest=1)
    assert steps_in(run) == [3]


def test_a_save_that_arrives_with_the_time_of_the_latest_is_no_rollback(run):
    written = int(time.time()) - 1
    set_mtime(save_file_at(run, 20), written)
    tend(run)
    set_mtime(save_file_at(run, 10), written)
    assert codes(tend(run)) == set() and resumed(run) == "step_20.pt"


def test_a_deterministic_rerun_is_no_restore(run):
    watched(run, "1 2 3", latest=1)
    (run / "step_3.pt").unlink()
    watched(run, "1 2", latest=1)
    assert steps_in(run) == [2]


def test_saves_found_together_go_by_step_and_keep_what_either_order_would(run):
    for age, step in enumerate((2, 1, 3, 4)):
        set_mtime(save_file_at(run, step), time.time() - 100 * age - 100)
    assert codes(tend(run, latest=1)) == {"order-unclear"}
    assert (steps_in(run), resumed(run)) == ([2, 4], "step_4.pt")


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_re_save_that_stopped_halfway_is_incomplete(run, was_seen):
    for step in (1, 2):
        set_mtime(save_folder_at(run, step), time.time() - 100 + step)
    if was_seen:
        tend(run, guard=False)
    torch.save(state_at(2, seed=99)["model"], run / "step_2/model_state_dict.pt")
    assert (states(run), resumed(run)) == ({2: "incomplete", 1: "good"}, "step_1")
    save_folder_at(run, 2, seed=99)
    assert resumed(run) == "step_2"


def test_an_edited_config_is_no_damage(real_run):
    run = real_run("hf_trainer plain")
    tend(run)
    (run / "checkpoint-12/config.json").write_text('{"n_positions": 32}')
    (run / "checkpoint-2/NOTES.md").write_text("looked promising")
    assert resumed(run) == "checkpoint-12"


def test_fewer_files_are_a_problem_until_three_saves_agree(run):
    write_run(run, "1 2:weights 3:weights", save_folder_at)
    assert states(run) == {3: "incomplete", 2: "incomplete", 1: "good"}
    tend(run)
    save_folder_at(run, 4, weights_only=True)
    tend(run, latest=1)
    assert states(run) == {4: "good", 1: "good"}


def test_inf_in_a_weight_counts_only_when_it_is_new(run):
    run.mkdir(parents=True)
    for step in (1, 2, 3):
        state = state_at(step)
        state["model"]["window.table"] = torch.tensor([0.0, -math.inf])
        state["model"]["layer.weight"][0] = math.inf if step == 3 else 0
        torch.save(state, run / f"step_{step}.pt")
    assert resumed(run) == "step_2.pt"
    assert states(run) == {3: "nonfinite", 2: "good", 1: "good"}


def test_a_stale_last_ckpt_does_not_win(run):
    save_file_at(run, 12, name="last.ckpt")
    save_file_at(run, 24, name="step={}.ckpt")
    os.utime(run / "last.ckpt")
    assert resumed(run) == "step=24.ckpt"
    save_file_at(run, 30, name="last.ckpt")
    assert resumed(run) == "last.ckpt"
