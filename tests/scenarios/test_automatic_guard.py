"""What the default, `guard: auto`, saves from a trainer, and what it costs."""

import errno
import json
import os
import shlex
import shutil
import stat
import sys
import time

import pytest
import torch
from safetensors import safe_open
from support.driving import Daemon, cli, codes, index_of, listed, reconciler_of, settle, spawn, tend
from support.mirrors import mirrored_steps, send
from support.parts import full
from support.processes import CKPTD, on_small_disk, until
from support.saves import (
    flip_bit,
    save_file_at,
    save_folder_at,
    set_mtime,
    snapshot,
    state_at,
    steps_in,
    truncate,
    write_run,
)

from ckptd.planner import reads

BEST = {"best": 1, "metric": "loss:min"}
NAMES = ["step_{}.pt", "last.pt"]


def copied_steps(run):
    files = (*run.glob(".ckptd/guard/*/save.pt"), *run.glob(".ckptd/guard/*/save/state.pt"))
    return sorted(torch.load(path)["step"] for path in files)


def chosen_step(run, *flags):
    return cli("resume", run, "--json", "--hold", "0", *flags).json["step"]


def train(run, history, name="step_{}.pt", limit=1, **settings):
    """A trainer that keeps its newest `limit` saves, good or bad, with a pass after each save."""
    for word in history.split():
        write_run(run, word, name=name)
        for old in sorted(run.glob("*.pt"), key=os.path.getmtime)[:-limit]:
            old.unlink()
        report = tend(run, **settings)
    return report


def days_later(monkeypatch, days=2):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + days * 86400)


def shell(run, script, *flags):
    return spawn("exec", run, "--settle", "0", *flags, "--", "sh", "-c", script)


# What is saved


@pytest.mark.parametrize("name", NAMES)
def test_the_best_outlasts_the_trainer(run, name):
    train(run, "1:0.9 2:0.2 3:0.5 4:0.3 5:0.6 6:0.7", name, best=2, metric="loss:min")
    assert copied_steps(run) == [2, 4, 6] and chosen_step(run, "--best") == 2
    train(run, "7:0.1 8:0.8", name, best=2, metric="loss:min")
    assert copied_steps(run) == [2, 7, 8] and chosen_step(run, "--best") == 7


@pytest.mark.parametrize("name", NAMES)
def test_a_score_that_comes_late_still_finds_its_save(run, name):
    run.mkdir(parents=True)
    rows = ["step,loss\n", "1,0.5\n", "2,0.1\n", "3,0.4\n", "4,0.3\n", "5,0.6\n"]
    for step in range(1, 8):
        (run / "eval.csv").write_text("".join(rows[: max(1, step - 1)]))
        train(run, str(step), name, scores="eval.csv", **BEST)
    assert chosen_step(run, "--best") == 2 and copied_steps(run) == [2, 6, 7]


@pytest.mark.parametrize("name, most", [("step_{}.pt", 5), ("last.pt", 1)])
def test_saves_that_never_get_a_score_do_not_pile_up(run, name, most):
    train(run, "1 2 3 4 5 6 7 8 9", name, **BEST)
    assert len(copied_steps(run)) == most


@pytest.mark.parametrize("later", [{}, {"best": 1, "metric": "mistyped:min"}])
def test_the_best_copy_outlasts_rules_that_cannot_rank_it(run, later):
    train(run, "1:0.1 2:0.5 3:0.6", "last.pt", **BEST)
    train(run, "4:0.7", "last.pt", **later)
    assert 1 in copied_steps(run)
    tend(run, latest=1)
    assert 1 in copied_steps(run), "a rule on the latest saves is not about a fixed name"
    tend(run, latest=1, metric="loss:max")
    assert copied_steps(run) == [1, 4], "a rule that ranks them lets the others go"


@pytest.mark.parametrize("name", NAMES)
def test_the_lowest_loss_stays_while_the_metric_is_mistyped(run, name):
    train(run, "1:0.1 2:0.5 3:0.6 4:0.6 5:0.6 6:0.6 7:0.6", name, metric="los:min")
    assert chosen_step(run, "--best", "--metric", "loss:min") == 1


def test_a_best_that_the_trainer_keeps_itself_gets_no_second_copy(run, monkeypatch):
    for step, loss in ((1, 0.5), (2, 0.1), (3, 0.4)):
        save_file_at(run, step, loss, name="last.pt")
        if step < 3:
            save_file_at(run, step, loss, name="best.pt")
        tend(run, **BEST)
    days_later(monkeypatch)
    tend(run, **BEST)
    assert copied_steps(run) == [] and cli("resume", run, "--best").path == run / "best.pt"


def test_a_best_that_a_restarted_trainer_overwrites_with_a_worse_one_is_found(run):
    train(run, "1:0.1 2:0.5", "best.pt", **BEST)
    assert chosen_step(run, "--best") == 1


def test_a_file_that_comes_late_is_guarded_too(run):
    tend(write_run(run, "1", save_folder_at))
    (run / "step_1/scheduler.json").write_text("{}")
    tend(run)
    write_run(run, "2:nan", save_folder_at)
    shutil.rmtree(run / "step_1")
    assert copied_steps(run) == [1] and (cli("resume", run).path / "scheduler.json").exists()


def test_the_part_that_belongs_to_the_best_stays_with_it(run):
    for step, loss in ((1, 0.1), (2, 0.5), (3, 0.6)):
        save_file_at(run, step, loss, name="student_step_{}.pt")
        save_file_at(run, step, name="teacher_step_{}.pt", seed=step + 10)
        for old in run.glob(f"*_{step - 1}.pt"):
            old.unlink()
        tend(run, **BEST)
    copies = [torch.load(path)["step"] for path in run.glob(".ckptd/guard/*/save*.pt")]
    assert copies.count(1) == 2


@pytest.mark.parametrize("name", ["model.pt", "training_state.pth", "gpt.pt"])
def test_a_whole_state_under_any_name_is_guarded(run, name):
    train(run, "1 2", name)
    tend(write_run(run, "3:torn", name=name))
    assert chosen_step(run) == 2 and cli("repair", run, "--settle", "0").code == 0
    assert cli("resume", run).path == run / name


def test_weights_and_optimizer_under_plain_names_are_guarded_together(run):
    run.mkdir(parents=True)
    state = state_at(1)
    torch.save(state["model"], run / "model.pt"), torch.save(state["optimizer"], run / "optimizer.pt")
    before = snapshot(run)
    tend(run)
    torch.save(state_at(2)["model"], run / "model.pt"), truncate(run / "optimizer.pt")
    assert cli("repair", run, "--settle", "0").code == 0 and snapshot(run) == before


@pytest.mark.parametrize("rules", [{}, {"latest": 1}])
def test_a_torn_optimizer_that_every_save_overwrites_is_put_back_with_its_weights(run, rules):
    run.mkdir(parents=True)
    for step in (100, 200, 300):
        state = state_at(step)
        torch.save({"optimizer": state.pop("optimizer"), "step": step}, run / "optimizer.pt")
        torch.save(state, run / f"model_step_{step}.pt")
        if step == 300:
            truncate(run / "optimizer.pt")
        tend(run, **rules)
    assert "ckptd repair" in cli("resume", run, "--hold", "0").err
    assert shell(run, 'echo "$0"', "--resume-flag=--from=").out == f"--from={run}/model_step_200.pt\n"
    assert torch.load(run / "optimizer.pt")["step"] == 200 and list(run.glob(".ckptd-displaced-*"))


@pytest.mark.parametrize("rotates", [False, True])
def test_copies_of_weights_beside_an_overwritten_state_do_not_pile_up(run, rotates):
    for step in range(1, 6):
        save_file_at(run, step, weights_only=True)
        truncate(save_file_at(run, step, name="checkpoint.pt"))
        if rotates:
            (run / f"step_{step - 1}.pt").unlink(missing_ok=True)
        tend(run, latest=1)
        torch.save({k: v for k, v in state_at(step).items() if k != "step"}, run / "checkpoint.pt")
        tend(run, latest=1)
    assert len(list(run.glob("step_*"))) == 1 == len(os.listdir(run / ".ckptd/guard"))


def test_such_a_file_in_a_subfolder_does_not_hide_the_run(run):
    save_file_at(write_run(run, "1 2") / "copied", 1, name="model.pt")
    assert cli("resume", run).path == run / "step_2.pt"


def test_the_optimizers_count_shows_a_start_from_scratch(run):
    run.mkdir(parents=True)
    for count in (500, 100):
        state = full(count)
        torch.save({name: state[name] for name in ("model", "optimizer")}, run / "last.pt")
        report = tend(run)
    assert codes(report) == {"rollback"} and "it has trained longer" in cli("resume", run).err


@pytest.mark.parametrize("name", ["best.pt", "last.pt"])
def test_a_damaged_fixed_name_is_put_back_from_its_own_copy(run, name):
    whole = save_file_at(write_run(run, "1 2"), 1, name=name).read_bytes()
    tend(run)
    truncate(save_file_at(run, 2, name=name))
    assert shell(run, "true", "--resume-flag=--from").code == 0 and (run / name).read_bytes() == whole


def test_a_save_that_was_rotated_away_can_be_scored_out_of_order_by_its_name(run):
    settings = {"settle": "1ms", **BEST}
    for step in "1234":
        train(run, step, **settings), time.sleep(0.01), tend(run, **settings)
    cli("score", run / "step_4.pt", "loss=0.9")
    shell(run, "true", "--watch", "--metric", "loss:min", "--keep-best", "1", "--settle", "1ms")
    assert cli("score", run / "step_2.pt", "loss=0.1").code == 0 and chosen_step(run, "--best") == 2


def test_a_hook_reads_and_scores_the_version_that_its_event_was_about(run, tmp_path):
    script = (
        f'echo "$CKPTD_STEP" >> {tmp_path}/began; until [ -e {tmp_path}/go ]; do sleep 0.05; done; '
        f'{shlex.join(CKPTD)} score "$CKPTD_CHECKPOINT" "loss=0.$CKPTD_STEP"'
    )
    hooks = json.dumps([{"when": "good", "run": ["sh", "-c", script]}])
    flags = ("--settle", "0", "--keep-best", "3", "--metric", "loss:min", "--set", f"hooks={hooks}")
    with Daemon(tmp_path / "daemon", save_file_at(run, 1, name="last.pt").parent, *flags) as daemon:
        for step in (2, 3):
            until(lambda: daemon.log.count(" guarded ") == step - 1 and (tmp_path / "began").exists())  # noqa: B023
            save_file_at(tmp_path, step, name="last.pt").rename(run / "last.pt")
        until(lambda: daemon.log.count(" guarded ") == 3)
        (tmp_path / "go").touch()
        until(lambda: daemon.log.count("has run for `good`") == 3)
    assert {c["step"]: c["metrics"]["loss"] for c in listed(run)["checkpoints"]} == {1: 0.1, 2: 0.2, 3: 0.3}


# Pins


@pytest.mark.parametrize("settings", [{}, {"guard": False, "latest": 1}])
def test_a_pin_on_a_fixed_name_keeps_that_version_and_no_other(run, settings):
    assert cli("pin", save_file_at(run, 1, name="best.pt")).code == 0
    assert "pinned" in listed(run)["checkpoints"][0]["keep"]
    train(run, "2 3 4", "best.pt", **settings)
    assert [step for step in copied_steps(run) if step < 4] == [1]
    assert "unpinned" in cli("unpin", run / "best.pt").out
    tend(run, **settings)
    assert 1 not in copied_steps(run)


def test_a_pin_that_cannot_keep_a_bad_fixed_name_does_not_exit_0(run):
    truncate(save_file_at(run, 1, name="last.pt"))
    refusal = cli("pin", run / "last.pt")
    assert refusal.code == 4 and "a trainer can still overwrite it" in refusal.err
    assert "pinned" in (run / ".ckptd/journal.jsonl").read_text()


def test_of_several_pinned_versions_one_must_be_named(run):
    for step in (1, 2):
        cli("pin", save_file_at(run, step, name="best.pt"))
    train(run, "3", "best.pt")
    refusal = cli("unpin", run / "best.pt")
    assert refusal.code == 2 and "(step 1)" in refusal.err and "(step 2)" in refusal.err


def test_a_pinned_version_stays_in_the_mirror(run, tmp_path):
    (tmp_path / "mirror").mkdir()
    for step in (1, 2, 3, 4):
        path = save_file_at(run, step, name="last.pt")
        if step == 2:
            cli("pin", path)
        send(run, tmp_path / "mirror", m_latest=1)
    assert mirrored_steps(tmp_path / "mirror") == [2, 4]


# Saves that were removed by hand


def test_after_the_newest_save_was_removed_the_one_before_is_resumed(run):
    tend(write_run(run, "1 2"))
    (run / "step_2.pt").unlink()
    result = cli("resume", run)
    assert result.path == run / "step_1.pt" and "guard copy of step_2.pt" in result.err
    tend(run, latest=1)
    assert index_of(run)["resume"] == "step_1.pt" and 2 in copied_steps(run)


@pytest.mark.parametrize("name", NAMES)
def test_an_emptied_run_is_neither_resumed_nor_started_afresh_unasked(run, name):
    train(run, "1 2", name)
    (run / name.format(2)).unlink()
    assert cli("resume", run).code == 4
    refusal = shell(run, "echo started")
    assert (refusal.code, refusal.out) == (4, "")
    assert "ckptd repair" in refusal.err and "--allow-fresh-start" in refusal.err
    assert shell(run, 'echo "[$CKPTD_RESUME]"', "--allow-fresh-start").out == "[]\n"
    assert cli("repair", run).code == 0 and cli("resume", run).path == run / name.format(2)


def test_an_old_copy_does_not_stand_in_for_a_removed_save_unasked(run):
    train(run, "1:0.1", "last.pt", **BEST)
    save_file_at(run, 1, name="final.pt", weights_only=True)
    tend(run, **BEST)
    tend(write_run(run, "2:0.5", name="last.pt"), **BEST)
    (run / "last.pt").unlink()
    assert cli("resume", run).code == 4


def test_a_trainer_that_removes_its_save_and_dies_is_restarted_from_the_copy(run):
    write_run(run, "1")
    script = f'if mkdir {run}/once; then rm {run}/step_1.pt; exit 1; fi; ls "$CKPTD_RESUME"'
    assert shell(run, script, "--restart", "1").out == f"{run}/step_1.pt\n"


@pytest.mark.parametrize("name", NAMES)
def test_the_best_of_a_cleared_run_stays_but_is_not_taken_for_the_new_one(run, name):
    train(run, "30:0.1 40:0.5", name, **BEST)
    (run / name.format(40)).unlink()
    train(run, "10:0.9 20:0.3 30:0.4 40:0.6 50:0.7 60:0.8", name, **BEST)
    result = cli("resume", run, "--best", "--json")
    assert result.json["step"] == 20 and "from before training went back" in result.err
    assert copied_steps(run) == [20, 30, 60]


# Under `exec`


@pytest.mark.parametrize("flags", [(), ("--watch",)])
def test_a_trainer_that_does_not_resume_cannot_destroy_an_old_run(run, tmp_path, flags):
    set_mtime(save_file_at(run, 5000, name="last.pt"), time.time() - 30 * 86400)
    fresh = save_file_at(tmp_path / "new", 100, name="last.pt")
    assert shell(run, f"cp {fresh} {run}", *flags).code == 0
    assert copied_steps(run) == [5000] and codes(tend(run)) == {"rollback"}
    assert cli("reject", run / "last.pt").code == 0 and chosen_step(run) == 5000


@pytest.mark.integration
@pytest.mark.parametrize("flags", [(), ("--watch",)])
@pytest.mark.parametrize("name", NAMES)
def test_a_finished_job_leaves_no_copy(run, tmp_path, name, flags):
    old, new = save_file_at(run, 1, name=name), save_file_at(tmp_path / "new", 2, name=name)
    assert shell(run, f"rm {old}; cp {new} {run}", *flags).code == 0
    assert copied_steps(run) == [] and (run / new.name).stat().st_nlink == 1
    tend(run)
    (run / new.name).unlink()
    assert cli("resume", run).code == 3


def test_a_trainer_is_given_its_save_under_the_name_that_it_had(run):
    train(run, "1 2:nan")
    assert shell(run, 'echo "$0"', "--resume-flag=--from=").out == f"--from={run}/step_1.pt\n"


TRAINER = """
import math, os, sys, time
from pathlib import Path
from runs.hf_trainer import build_model, build_trainer
from transformers import TrainerCallback
run, point = Path(sys.argv[1]), os.environ.get("CKPTD_RESUME")

class Diverge(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 10 and not point:
            next(model.parameters()).data.fill_(math.nan)

    def on_save(self, args, state, control, **_):
        save = run / f"checkpoint-{state.global_step}/model.safetensors"
        while state.global_step <= 10 and save.stat().st_nlink == 1:  # real steps take longer than this
            time.sleep(0.05)

settings = {"save_total_limit": 2, "load_best_model_at_end": False, "metric_for_best_model": None}
trainer = build_trainer(run, build_model(), max_steps=12 if point else 14, **settings)
trainer.add_callback(Diverge())
trainer.train(resume_from_checkpoint=point)
print("resumed", point, all(weight.isfinite().all() for weight in trainer.model.parameters()))
"""


@pytest.mark.integration
def test_a_real_trainer_that_rotates_and_goes_nan_loses_neither_its_run_nor_its_best(run, tmp_path):
    from runs.hf_trainer import EVAL_LOSS

    rules = ("--watch", "--keep-best", "1")
    command = ("exec", run, *rules, "--", sys.executable, "-c", TRAINER, run)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert "resumed None False" in spawn(*command, env=environment).out and steps_in(run) == [12, 14]
    best = min((step for step in EVAL_LOSS if step <= 10), key=EVAL_LOSS.get)
    assert best < 10 and cli("export", run, "--best", "-o", tmp_path / "out").code == 0
    with safe_open(tmp_path / "out/model.safetensors", "pt") as exported:
        assert str(best) in {value for name, value in exported.metadata().items() if name.endswith("step")}
    assert f"resumed {run}/checkpoint-10 True" in spawn(*command, env=environment).out


# What it costs


@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_falls_quiet_loses_its_copies(run, name, monkeypatch):
    daemon = reconciler_of(write_run(run, "1", name=name))
    settle(daemon)
    assert copied_steps(run) == [1]
    days_later(monkeypatch)
    settle(daemon)
    assert copied_steps(run) == []


def test_an_old_run_is_guarded_only_once_someone_resumes_from_it(run):
    set_mtime(save_file_at(run, 1, name="last.pt"), time.time() - 30 * 86400)
    tend(run)
    assert copied_steps(run) == []
    cli("resume", run)
    tend(run)
    assert copied_steps(run) == [1]


def test_a_copy_is_not_read_again_when_its_original_goes(run, monkeypatch):
    monkeypatch.setattr(reads, "SMALL_BYTES", 0)
    monkeypatch.setattr(reads, "TINY_BYTES", 0)
    train(run, "1:0.1", **BEST)
    write_run(run, "2:0.5")
    (run / "step_1.pt").unlink()
    daemon, kinds = reconciler_of(run, export="none", **BEST), []
    for _ in range(10):
        daemon.reconcile()
        kinds += [task.kind for task in daemon.runner.waiting if task.candidate.key.startswith("guard/")]
        while daemon.runner.waiting:
            daemon.runner.finish()
    assert kinds == ["probe"] and chosen_step(run, "--best", "--quick") == 1


def test_a_link_to_a_save_that_has_rotted_is_not_called_good(run, monkeypatch):
    monkeypatch.setattr(reads, "SMALL_BYTES", 0)
    monkeypatch.setattr(reads, "TINY_BYTES", 0)
    tend(write_run(run, "1 2"))
    flip_bit(run / "step_2.pt", keep_mtime=True)
    days_later(monkeypatch, 8)
    tend(run, guard=True)
    assert index_of(run)["resume"] == "step_1.pt"


def test_few_copies_wait_for_a_mirror_that_is_away(run, tmp_path):
    (tmp_path / "mirror").touch()
    train(run, "1 2 3 4 5 6", "last.pt", mirror__to=str(tmp_path / "mirror"))
    assert copied_steps(run) == [4, 5, 6]


def test_a_copy_gives_way_before_the_next_save_would_fail(run):
    def scenario():
        train(run, "1", "last.pt", export="none")
        size, disk = (run / "last.pt").stat().st_size, os.statvfs(run)
        assert copied_steps(run) == [1]
        (run.parent / "other").write_bytes(bytes(disk.f_bavail * disk.f_frsize - size // 2))
        assert codes(tend(run, export="none")) == {"guard-failed"} and copied_steps(run) == []

    on_small_disk(run.parent, "size=1m", scenario)


def test_an_old_copy_makes_way_for_a_new_one_within_a_budget(run):
    size = save_file_at(run, 1, name="last.pt", size=50_000).stat().st_size
    for step in (1, 2, 3):
        save_file_at(run, step, name="last.pt", size=50_000)
        assert codes(tend(run, export="none", disk__budget=f"{int(3.5 * size)}B")) == set()
        assert copied_steps(run) == [step]


def test_without_hard_links_a_copy_leaves_room_for_the_next_save(run, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "no hard links here")

    def scenario():
        write_run(run, "1", size=50_000)
        assert codes(tend(run, export="none")) == {"guard-failed"} and copied_steps(run) == []

    monkeypatch.setattr(os, "link", refuse)
    on_small_disk(run.parent, "size=1m", scenario)


def test_a_copy_is_no_more_readable_than_its_original(run):
    save_folder_at(run, 1).chmod(0o700)
    save_file_at(run, 1, name="last.pt").chmod(0o640)
    tend(run)
    assert {stat.S_IMODE(file.stat().st_mode) for file in run.glob(".ckptd/guard/*/save*")} == {0o700, 0o640}


def test_doctor_names_the_trainers_rotation(run):
    train(run, "1 2 3 4 5")
    assert "rotation, is removing its saves; guard keeps its resume point" in cli("doctor", run).out
