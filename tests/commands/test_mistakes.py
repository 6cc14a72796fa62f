"""What a tired person types, and what ckptd says about it."""

import sys

from support.driving import cli, spawn, tend
from support.mirrors import send
from support.saves import write_run


def test_exec_says_so_if_the_trainer_has_saved_nothing_in_its_path(run):
    result = spawn("exec", run, "--", sys.executable, "-c", "")
    assert result.code == 0 and "does the trainer save there?" in result.err


def test_exec_does_not_claim_to_resume_a_trainer_that_gets_no_flag(run):
    result = spawn("exec", write_run(run, "1"), "--", "true")
    assert "must find it by itself" in result.err and "resuming" not in result.err


def test_exec_asks_for_the_two_dashes(run):
    result = cli("exec", run, "python", "--steps", "3")
    assert result.code == 2 and "put -- before" in result.err


def test_export_says_that_it_has_replaced_an_earlier_one(run, tmp_path):
    said = [cli("export", write_run(run, step), "-o", tmp_path / "out").err for step in "12"]
    assert ["replaced the earlier export" in message for message in said] == [False, True]


def test_a_failed_export_leaves_no_folders(run, tmp_path):
    assert cli("export", write_run(run, "1:flip") / "step_1.pt", "-o", tmp_path / "a/b").code == 4
    assert not (tmp_path / "a").exists()


def test_a_loss_that_is_to_be_as_high_as_possible_gets_a_warning(run):
    write_run(run, "1:0.5")
    assert "you may mean loss:min" in cli("ls", run, "--metric", "loss:max").out
    assert "you may mean" not in cli("ls", run, "--metric", "loss:min").out


def test_rejecting_the_last_healthy_save_gets_a_warning(run):
    tend(write_run(run, "1:1.0 2:1.0 3:1.0 4:1.0 5:1000000.0"))
    assert not cli("reject", run, "--after", 4).err
    cli("accept", run, "--after", 4)
    assert "step_4.pt, the last save before the suspect step 5" in cli("reject", run, "--after", 1).err


def test_ls_of_a_mirror_says_what_it_is(run, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    send(write_run(run, "1"), mirror)
    assert "is a mirror" in cli("ls", mirror).err


def test_a_summary_names_the_scores_that_there_are_if_the_metric_is_mistyped(run):
    assert "found: loss" in cli("ls", write_run(run, "1:0.5"), "--summary", "--metric", "los:min").err


def test_run_once_ends_with_a_summary(run):
    result = spawn("run", write_run(run, "1 2 3:flip"), "--once", "--keep-latest", 1, "--settle", 0)
    last = result.err.splitlines()[-1]
    assert "finished with 1 problem: deleted 1 save" in last and last.endswith("2 saves in 1 run (1 corrupt)")
