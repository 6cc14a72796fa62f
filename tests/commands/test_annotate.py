"""pin, reject, accept and score."""

import os
import shutil
import time
from contextlib import nullcontext

import pytest
from support.driving import cli, codes, index_of, listed, reconciler_of, resumed, settle, states, tend
from support.processes import Forked, until
from support.saves import flip_bit, save_file_at, save_folder_at, steps_in, write_run

import ckptd
from ckptd.store.deletion import discard_unless_held
from ckptd.store.holds import Overtaken
from ckptd.store.state import StateFolder


def test_a_pin_lasts_until_it_is_taken_off(run):
    write_run(run, "1 2 3")
    assert cli("pin", run / "step_1.pt", "--reason", "in the paper").code == 0
    tend(run, latest=1)
    assert steps_in(run) == [1, 3]
    assert "keep: pinned: in the paper" in cli("why", run / "step_1.pt").out
    cli("unpin", run / "step_1.pt")
    tend(run, latest=1)
    assert steps_in(run) == [3]


def test_rejecting_all_after_a_step_rolls_back_and_spares_the_new_saves_of_those_names(run):
    write_run(run, "1 2 3 4")
    save_file_at(run, 4, name="last.ckpt")
    assert cli("reject", run, "--after", "2").out.count("rejected") == 3
    assert resumed(run) == "step_2.pt"
    save_file_at(run, 3, seed=99)
    assert resumed(run) == "step_3.pt"


@pytest.mark.parametrize("is_known", [True, False])
def test_rejecting_a_corrupt_save_spares_its_sound_copy_under_a_fixed_name(run, is_known):
    shutil.copy(write_run(run, "1 2") / "step_2.pt", run / "last.pt")
    flip_bit(run / "step_2.pt", keep_mtime=True)
    if is_known:
        tend(run)
    assert cli("reject", run / "step_2.pt").out.split() == ["rejected", str(run / "step_2.pt")]
    assert resumed(run) == "last.pt"


def test_rejecting_a_save_that_was_just_torn_spares_its_sound_copy(run):
    shutil.copy(write_run(run, "1 2") / "step_2.pt", run / "last.pt")
    os.truncate(run / "step_2.pt", 999)
    assert cli("reject", run / "step_2.pt").out.split() == ["rejected", str(run / "step_2.pt")]


def test_rejecting_a_save_covers_its_copy_under_a_fixed_name_and_accept_takes_it_back(run):
    write_run(run, "1 2")
    save_file_at(run, 2, name="last.ckpt")
    cli("reject", run / "step_2.pt")
    assert resumed(run) == "step_1.pt"
    cli("accept", run / "step_2.pt")
    assert resumed(run) == "step_2.pt"


def test_rejecting_a_damaged_save_closes_its_problem(run):
    write_run(run, "1 2:flip")
    assert codes(tend(run)) == {"corrupt"}
    cli("reject", run / "step_2.pt")
    assert codes(tend(run)) == set()


def test_accept_excuses_those_tensors_for_the_whole_series(run):
    write_run(run, "1:nan")
    assert "despite: model.layer.weight has 1 NaN" in cli("accept", run / "step_1.pt").out
    assert states(write_run(run, "2:nan 3:nan:flip")) == {3: "corrupt", 2: "good", 1: "good"}


@pytest.mark.integration
def test_accept_overrules_a_missing_file_and_the_rest_is_then_verified(real_run):
    run = real_run("hf_trainer plain")
    (run / "checkpoint-12/rng_state.pth").unlink()
    assert resumed(run) == "checkpoint-10"
    assert cli("accept", run / "checkpoint-12").code == 0
    assert resumed(run) == "checkpoint-12"
    assert "finite" in listed(run)["checkpoints"][0]["checks"]


def test_accept_makes_a_smaller_set_of_files_the_norm(run):
    write_run(run, "1 2:weights 3:weights", save_folder_at)
    cli("accept", run / "step_2")
    assert set(states(run).values()) == {"good"}


def test_what_cannot_be_loaded_cannot_be_accepted(run):
    result = cli("accept", write_run(run, "1:torn") / "step_1.pt")
    assert result.code == 2 and "cut short" in result.err


def test_unscored_saves_wait_for_an_evaluator(run):
    policy = {"latest": 1, "metric": "val/acc@1:max", "keep__unscored": True}
    tend(write_run(run, "1 2 3 4"), **policy)
    for step, score in ((1, "0.5"), (2, "0.9")):
        assert cli("score", run / f"step_{step}.pt", f"val/acc@1={score}", "other=nan").code == 0
    tend(run, **policy)
    assert (steps_in(run), index_of(run)["best"]) == ([2, 3, 4], "step_2.pt")


@pytest.mark.parametrize("score", ["acc", "=1", "acc=0,9", "acc="])
def test_a_malformed_score_is_refused(run, score):
    assert cli("score", write_run(run, "1") / "step_1.pt", score).code == 2


@pytest.mark.parametrize("command", ["pin", "unpin", "reject", "accept"])
def test_a_path_that_is_no_checkpoint_is_refused(run, command):
    write_run(run, "1")
    assert (cli(command, run).code, cli(command, run / "step_2.pt").code) == (2, 2)


def test_a_damaged_note_keeps_its_save(run):
    cli("score", write_run(run, "1 2 3") / "step_1.pt", "acc=1")
    next((run / ".ckptd/saves").glob("*.note")).write_text("{")
    assert codes(tend(run, latest=1)) == {"note-damaged"}
    assert steps_in(run) == [1, 3]


@pytest.mark.integration
@pytest.mark.parametrize("rounds", [60, pytest.param(1000, marks=pytest.mark.campaign)])
def test_real_processes_racing_holds_against_pruning_never_lose_a_held_save(run, tmp_path, rounds):
    """Each round, a reader tries to hold the very save that the pruner has just got cause to delete."""
    from ckptd.model.files import ReadOptions
    from ckptd.resume.target import locate
    from ckptd.store.holds import BeingMoved, Hold

    tend(write_run(run, "0", size=8), export="none")
    stop = tmp_path / "stop"

    def pruner():
        volume = reconciler_of(run, latest=1, export="none")
        while not stop.exists():
            settle(volume)

    def caller():
        while not stop.exists():
            with ckptd.resume_point(run, quick=True) as point:
                time.sleep(0.01)
                assert point.path.exists()

    children = [Forked(pruner), Forked(caller)]
    won = lost = 0
    delay = 0.005
    try:
        for step in range(rounds):
            victim = run / f"step_{step}.pt"
            target = locate(victim, ReadOptions())
            save_file_at(tmp_path, step + 1, size=8).rename(run / f"step_{step + 1}.pt")
            time.sleep(delay)
            try:
                hold = Hold(target.runs[0].state, target.key, "race", 60)
            except BeingMoved:
                hold = None
            if is_held := bool(hold and victim.exists()):
                deadline = time.monotonic() + 0.02
                while time.monotonic() < deadline:
                    assert victim.exists(), f"lost in round {step}"
            if hold:
                hold.release()
            # Steers towards the moment of deletion, however fast this machine is.
            won, lost, delay = won + is_held, lost + (not is_held), delay * (1.1 if is_held else 0.9)
            until(lambda path=victim: not os.path.lexists(path))
    finally:
        stop.touch()
        for child in children:
            child.wait()
    print(f"the reader won {won} rounds and the pruner {lost}")
    assert min(won, lost) > rounds / 10, "there was no race"


@pytest.mark.parametrize("command", ["reject", "accept"])
def test_after_takes_one_series_and_refuses_a_name_that_fits_several_or_none(run, command):
    for seed in "ab":
        write_run(run / seed, "1 2 3", name="gpt_step_{}.pt")
    several = cli(command, run, "--after", "1", "--series", "gpt")
    assert several.code == 2 and f"{run}/a" in several.err and f"{run}/b" in several.err
    mistyped = cli(command, run / "a", "--after", "1", "--series", "gtp")
    assert mistyped.code == 2 and "no series called gtp" in mistyped.err
    assert {resumed(run / seed) for seed in "ab"} == {"gpt_step_3.pt"}


@pytest.mark.parametrize("is_held", [False, True])
def test_the_export_of_a_pinned_save_makes_room_unless_the_save_is_held(run, is_held):
    tend(write_run(run, "1"))
    (export,) = (run / ".ckptd/exports").iterdir()
    cli("pin", run / "step_1.pt")
    cli("resume", run, "--hold", "1h" if is_held else "0")
    with pytest.raises(Overtaken) if is_held else nullcontext():
        discard_unless_held(StateFolder(run, run / ".ckptd"), export, "step_1.pt")
    assert export.exists() == is_held and "pinned" in cli("why", run / "step_1.pt").out
