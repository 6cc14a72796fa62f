import os
import threading
import time

import pytest
from support.driving import cli, resumed, spawn, tend
from support.saves import flip_bit, save_file_at, save_folder_at, snapshot, steps_in, truncate, write_run


def repair(run, *flags):
    return cli("repair", run, "--settle", "0", *flags)


def test_it_moves_only_what_a_trainer_would_pick_and_undo_restores_every_byte(run):
    write_run(run, "1:torn 2 3:nan 4 5:torn", save_folder_at)
    cli("reject", run / "step_4")
    before = snapshot(run)
    assert repair(run, "--dry-run").out.count("would quarantine") == 3 and snapshot(run) == before
    assert repair(run).out.count("quarantined") == 3
    assert steps_in(run) == [1, 2]
    assert not list(run.rglob("*step_[345]*")), "some trainers search recursively"
    assert "in quarantine" in cli("why", run / "step_3").out
    assert repair(run).out == "nothing to move\n"
    repair(run, "--undo")
    assert (snapshot(run), resumed(run)) == (before, "step_2")


def test_the_trainers_own_resume_then_works(real_run):
    from transformers.trainer_utils import get_last_checkpoint

    run = real_run("hf_trainer plain")
    (run / "checkpoint-12/trainer_state.json").unlink()
    repair(run)
    assert get_last_checkpoint(str(run)) == str(run / "checkpoint-10")


def test_damage_is_never_turned_into_a_fresh_start(run):
    write_run(run, "1:flip 2:nan")
    assert (repair(run).code, steps_in(run)) == (4, [1, 2])
    assert (repair(run, "--allow-fresh-start").code, steps_in(run)) == (0, [])
    assert cli("resume", run).code == 4


def test_a_first_save_that_never_finishes_is_no_damage_however_often(run):
    for _ in range(3):
        assert repair(write_run(run, "1:torn")).code == 0
        assert (steps_in(run), cli("resume", run).code) == ([], 3)


def test_nothing_moves_from_under_a_writer_that_is_stalled(run):
    write_run(run, "1 2:torn")
    with (run / "step_2.pt").open("ab"):
        result = repair(run)
    assert result.code == 75 and f"process {os.getpid()} is still writing" in result.err
    assert steps_in(run) == [1, 2]


def test_nothing_moves_from_under_a_writer_on_another_host(run):
    write_run(run, "1 2:torn", save_folder_at)
    threading.Timer(0.5, lambda: (run / "step_2/more.json").write_text("{}")).start()
    assert (cli("repair", run, "--settle", "1m").code, steps_in(run)) == (75, [1, 2])


def test_a_pinned_save_stays_where_it_is(run):
    cli("pin", write_run(run, "1 2:nan") / "step_2.pt")
    assert (repair(run).code, steps_in(run)) == (4, [1, 2])
    assert (
        spawn("exec", run, "--settle", "0", "--resume-flag=-r", "--", "echo").out == f"-r {run}/step_1.pt\n"
    )


def test_the_lease_of_an_earlier_resume_does_not_block_a_rollback(run):
    cli("reject", cli("resume", write_run(run, "1 2")).path)
    assert (repair(run).code, steps_in(run)) == (0, [1])


@pytest.mark.parametrize(
    ("old", "new"), [("2", "1"), ("step_2\n", "step_1\n"), ("/mnt/run/step_2", "/mnt/run/step_1")]
)
def test_pointers_follow_in_their_own_style_and_come_back_with_undo(run, old, new):
    write_run(run, "1 2:nan", save_folder_at)
    (run / "latest.txt").write_text(old)
    (run / "latest").symlink_to("step_2")
    repair(run)
    assert ((run / "latest.txt").read_text(), os.readlink(run / "latest")) == (new, "step_1")
    repair(run, "--undo")
    assert ((run / "latest.txt").read_text(), os.readlink(run / "latest")) == (old, "step_2")


@pytest.mark.parametrize("variant", ["metric", "link"])
def test_lightning_finds_a_whole_last_ckpt_afterwards(real_run, variant):
    import torch

    run = real_run(f"lightning_run {variant}") / "lightning_logs/version_0/checkpoints"
    for path in {next(run.glob("epoch=5*")), (run / "last.ckpt").resolve()}:
        truncate(path)
    repair(run)
    assert torch.load(run / "last.ckpt")["global_step"] == 20
    assert (run / "last.ckpt").is_symlink() == (variant == "link")


def test_old_saves_in_quarantine_are_surplus(run):
    repair(write_run(run, "1 2:torn"))
    tend(run, latest=1)
    assert len(os.listdir(run / ".ckptd/quarantine")) == 1
    time.sleep(0.01)
    tend(write_run(run, "2 3"), latest=1)
    assert os.listdir(run / ".ckptd/quarantine") == []


def test_a_guarded_copy_is_put_where_the_trainer_looks(run):
    save_file_at(run, 1, name="ckpt.pt")
    good = snapshot(run)
    tend(run, guard=True)
    flip_bit(save_file_at(run, 2, name="ckpt.pt"))
    repair(run)
    assert (snapshot(run), resumed(run)) == (good, "ckpt.pt")
