import math
import os
import shutil
import sys

import torch
from support.driving import Daemon, cli, codes, index_of, reconciler_of, settle, spawn, tend
from support.processes import until
from support.saves import assert_same_bits, save_file_at, save_folder_at, state_at, steps_in, write_run

from ckptd.engine.reconciler import Finish


def copies(run):
    return len(os.listdir(run / ".ckptd/guard"))


def test_a_real_trainer_that_rotates_and_diverges_still_resumes_from_its_last_finite_step(run, tmp_path):
    from runs.hf_trainer import build_model, build_trainer
    from transformers import TrainerCallback

    class Diverge(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 4:
                next(model.parameters()).data.fill_(math.nan)

        def on_save(self, args, state, control, **_):
            """Real steps take long enough for the daemon to keep up."""
            until(lambda: daemon.log.count(" guarded ") >= min(2, state.global_step // 2))

    settings = {"save_total_limit": 2, "load_best_model_at_end": False, "metric_for_best_model": None}
    with Daemon(tmp_path / "daemon", run, "--set", "guard=true", "--settle", "0") as daemon:
        trainer = build_trainer(run, build_model(), max_steps=14, **settings)
        trainer.add_callback(Diverge())
        trainer.train()
        until(lambda: "nonfinite" in daemon.problems)
    assert steps_in(run) == [12, 14]
    point = cli("resume", run, "--json").json
    assert point["step"] == 4
    trainer = build_trainer(run, build_model(), max_steps=6, **settings | {"save_total_limit": None})
    trainer.train(resume_from_checkpoint=point["path"])
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [2, 4, 6]


def test_a_file_that_is_overwritten_in_place_gets_a_real_copy(run):
    for step in (1, 2):
        save_file_at(run, step, name="ckpt.pt")
        tend(run, guard=True)
    assert copies(run) == 1
    for step in (3, 4):
        save_file_at(run, step, name="ckpt.pt", nan=True)
        tend(run, guard=True)
    assert_same_bits(torch.load(cli("resume", run).path)["model"], state_at(2)["model"])
    assert run / index_of(run)["resume"] == cli("resume", run).path
    assert spawn("exec", run, "--settle", "0", "--", sys.executable, "-c", "").code == 0
    assert torch.load(run / "ckpt.pt")["step"] == 2


def test_a_hard_link_that_was_rewritten_is_not_resumed_from(run):
    tend(write_run(run, "1"), guard=True)
    assert (run / "step_1.pt").stat().st_nlink == 2
    save_file_at(run, 1, seed=99)
    (run / "step_1.pt").unlink()
    assert cli("resume", run).code == 4


def test_a_rejected_save_does_not_come_back_through_its_copy(run):
    tend(write_run(run, "1 2", save_folder_at), guard=True)
    cli("reject", run / "step_2")
    shutil.rmtree(run / "step_2")
    assert cli("resume", run).path.name == "step_1"


def test_a_copy_keeps_a_rollback_in_force(run):
    for history in ("90", "40"):
        tend(write_run(run, history), guard=True)
    (run / "step_40.pt").unlink()
    assert cli("resume", run, "--json").json["step"] == 40


def test_old_copies_go_and_keep_no_pruned_save_alive(run):
    for step in (1, 2, 3):
        tend(write_run(run, str(step)), latest=1, guard=True)
    assert (steps_in(run), copies(run)) == ([3], 1)
    tend(run, latest=1, guard=False)
    assert copies(run) == 0


def test_without_it_a_competing_rotation_is_reported(run):
    for step in range(1, 6):
        save_file_at(run, step)
        (run / f"step_{step - 2}.pt").unlink(missing_ok=True)
        report = tend(run, latest=5, guard=False)
    assert codes(report) == {"rotation-competes"}
    assert codes(tend(run, latest=5)) == set()


def test_the_trainers_own_limit_is_reported_at_once(run):
    from runs.hf_trainer import build_model, build_trainer

    build_trainer(run, build_model(), max_steps=2, save_total_limit=2).train()
    assert codes(tend(run, latest=3, guard=False)) == {"rotation-competes"}


def test_once_archives_and_prunes_a_save_whose_guard_link_it_has_just_dropped(run, tmp_path):
    tend(write_run(run, "1"), guard=True)
    once = reconciler_of(write_run(run, "2"), latest=1, guard=True, archive__to=tmp_path / "archive")
    once.finish(Finish.EVERYTHING)
    once.hint(None)
    for _ in range(20):  # archiving comes last, as it does when the workers are busy
        once.reconcile()
        if quick := [n for n, task in enumerate(once.runner.waiting) if task.kind != "archive"]:
            once.runner.finish(quick[0])
    settle(once)
    once.close()
    assert steps_in(run) == [2] and list(tmp_path.glob("archive/**/step_1/model.safetensors"))


def test_the_copy_of_a_pinned_save_stays_when_the_trainer_removes_the_original(run):
    tend(write_run(run, "1"), latest=1, guard=True)
    (copy,) = run.glob(".ckptd/guard/*/save.pt")
    assert cli("pin", run / "step_1.pt").code == 0
    tend(write_run(run, "2"), latest=1, guard=True)
    (run / "step_1.pt").unlink()
    tend(write_run(run, "3"), latest=1, guard=True)
    assert torch.load(copy)["step"] == 1
    assert cli("unpin", copy).code == 0
    tend(run, latest=1, guard=True)
    assert not copy.exists()


def test_the_last_full_copy_of_a_fixed_name_stays_until_a_smaller_version_is_accepted(run):
    tend(save_file_at(run, 1, name="ckpt.pt").parent, guard=True)
    (full,) = run.glob(".ckptd/guard/*/save.pt")
    for step in range(2, 7):
        tend(save_file_at(run, step, name="ckpt.pt", size=100).parent, guard=True)
    assert full.exists() and copies(run) == 2 and index_of(run)["resume"] == "ckpt.pt"
    assert cli("accept", run / "ckpt.pt").code == 0
    tend(run, guard=True)
    assert not full.exists() and copies(run) == 1


def test_a_copy_keeps_its_score_when_a_later_version_is_rejected(run):
    cli("score", write_run(run, "10", name="last.pt") / "last.pt", "loss=0.25")
    tend(run, guard=True)
    cli("reject", write_run(run, "20", name="last.pt") / "last.pt")
    assert cli("resume", run, "--json").json["metrics"] == {"loss": 0.25}


def test_a_save_with_an_infinite_score_in_its_name_is_guarded(run):
    original = save_file_at(run, 1, name="step_{}-val_loss=inf.pt")
    assert codes(tend(run, guard=True)) == set()
    original.unlink()
    assert cli("resume", run, "--json").json["step"] == 1
