"""A command that chooses the best says what it ranked by, and what may have been better."""

import re
import shutil

import pytest
from support.driving import cli, resumed, tend
from support.mirrors import send
from support.saves import save_file_at, write_run

LOSS = ("--metric", "loss:min")


@pytest.fixture(params=["resume", "export", "across runs", "average"])
def choose(request, tmp_path):
    def ask(run, *flags):
        out = ("-o", tmp_path / "out")
        command = {
            "resume": ("resume", run, "--hold", 0),
            "export": ("export", run, *out),
            "across runs": ("export", run.parent, "--across-runs", *out),
            "average": ("export", run, "--average", 1, *out),
        }[request.param]
        result = cli(*command, "--best", *flags)
        assert result.code == 0, result.err
        return result.err

    return ask


def test_it_names_a_metric_that_it_remembers(run, choose):
    tend(write_run(run, "1:0.5 2:0.2 3:0.4"), metric="loss:min")
    said = choose(run)
    assert len(re.findall("ranked by loss:min; the best is (run/)?step_2.pt, with 0.2", said)) == 1
    assert "better" not in said


def test_it_names_a_better_save_that_ckptd_has_deleted(run, choose):
    tend(write_run(run, "1:0.3 2:0.2 3:0.1:nan 4:0.5 5:0.6"), latest=1)
    assert "step_2.pt (step 2) was better, with loss 0.2, but ckptd has deleted it" in choose(run, *LOSS)


def test_it_names_a_better_save_that_the_trainer_has_removed(run, choose):
    tend(write_run(run, "1:0.1 2:0.2"))
    (run / "step_1.pt").unlink()
    assert "step_1.pt (step 1) was better, with loss 0.1, but something other than" in choose(run, *LOSS)


def test_a_score_that_was_logged_after_the_deletion_counts(run):
    tend(write_run(run, "0 1 2"), latest=1)
    (run / "eval.csv").write_text("step,loss\n0,0.1\n1,0.9\n2,0.5\n")
    (config := run.parent / "c.yaml").write_text("scores: eval.csv")
    assert "step_0.pt (step 0) was better" in cli("resume", run, "--best", *LOSS, "-c", config).err


def test_a_worse_rejected_or_returned_save_is_not_missed(run, tmp_path):
    write_run(run, "1:0.9 2:0.05 3:0.1 4:0.5")
    cli("reject", run / "step_2.pt")
    shutil.copy2(run / "step_3.pt", tmp_path)
    tend(run, latest=1)
    shutil.copy2(tmp_path / "step_3.pt", run)
    chosen = cli("resume", run, "--best", *LOSS)
    assert chosen.path.name == "step_3.pt" and "better" not in chosen.err


def test_another_series_lost_best_is_not_its_own(run):
    write_run(run, "1:0.1 2:0.9", name="a_step_{}.pt")
    tend(write_run(run, "11:0.6 12:0.5", name="b_step_{}.pt"), latest=1)
    assert "better" not in cli("resume", run, "--best", *LOSS, "--series", "b").err
    assert "a_step_1.pt" in cli("resume", run, "--best", *LOSS, "--series", "a").err


def test_it_names_the_saves_that_are_not_scored_yet(run):
    said = cli("resume", write_run(run, "1:0.6 2 3:0.5 4"), "--best", *LOSS).err
    assert "step_4.pt: it may be the best, but it has no loss" in said and "step_2.pt" not in said


@pytest.mark.parametrize(("history", "code"), [("1 2", 2), ("1:0.5 2", 0)])
def test_it_names_a_log_that_cannot_be_read(run, monkeypatch, history, code):
    monkeypatch.setenv("CKPTD_SCORES", "eval.csv")
    (write_run(run, history) / "eval.csv").write_text("step,loss\n1,0.5\n2,~0.1\n")
    chosen = cli("resume", run, "--best", *LOSS)
    assert chosen.code == code and "line 3: loss is '~0.1'" in chosen.err


def test_restore_says_what_it_ranked_by(run, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    send(write_run(run, "1:0.5 2:0.2 3:0.4"), mirror)
    assert (
        "ranked by loss:min; the best is step_2.pt"
        in cli("restore", mirror, tmp_path / "new", "--best", *LOSS).err
    )


@pytest.mark.parametrize(("loss", "flags"), [(None, ()), (0.5, ()), (0.5, LOSS)])
def test_an_unscored_best_pt_is_the_best_beside_last_pt(run, loss, flags):
    save_file_at(run, 1, name="best.pt", weights_only=True), save_file_at(run, 4, loss, name="last.pt")
    chosen = cli("export", run, "--best", *flags, "-o", run.parent / "out")
    assert chosen.code == 0 and "chose best.pt by its name" in chosen.err and "(step 1)" in chosen.err


def test_a_name_does_not_outrank_scores_or_stand_in_for_a_metric(run):
    save_file_at(write_run(run, "1 2"), 1, name="best.pt")
    refused = cli("resume", run, "--best", *LOSS)
    assert refused.code == 2 and f"name {run}/best.pt" in refused.err
    assert resumed(write_run(run, "3:0.2 4:0.3"), "--best", *LOSS) == "step_3.pt"


def test_two_saves_that_are_called_best_are_both_named(run):
    save_file_at(run, 1, name="best.pt"), save_file_at(run, 2, name="best.ckpt")
    refused = cli("resume", run, "--best")
    assert refused.code == 2 and "/best.pt" in refused.err and "/best.ckpt" in refused.err
