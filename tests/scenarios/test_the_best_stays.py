"""If the best was asked for, whatever may still be the best stays."""

import json
import random
import time

import pytest
from support.driving import cli, codes, reconciler_of, resumed, settle, tend
from support.mirrors import commits_in, send
from support.parts import Trainer, full
from support.saves import save_file_at, save_folder_at, set_mtime, steps_in, write_run

from ckptd.model.scores import usual_mode

BEST = {"latest": 1, "metric": "loss:min"}


def log_scores(run, scores):
    (run / "eval.csv").write_text("step,loss\n" + "".join(f"{s},{loss}\n" for s, loss in scores.items()))


# Scores that are absent or late


@pytest.mark.parametrize("settings", [BEST, {"latest": 1, "best": 1}])
def test_a_series_without_scores_stays_whole(run, settings):
    (problem,) = tend(write_run(run, "1 2 3 4"), **settings).problems
    assert steps_in(run) == [1, 2, 3, 4] and problem.code == "metric-missing"
    assert codes(tend(run, **settings | {"best": 0})) == set() and steps_in(run) == [4]


def test_a_score_in_a_fixed_name_ranks_no_numbered_save(run):
    save_file_at(write_run(run, "1 2 3"), 3, 0.5, name="last.pt")
    assert codes(tend(run, **BEST)) == {"metric-missing"} and steps_in(run) == [1, 2, 3]


def by_log(run, scores):
    log_scores(run, scores)
    return {"scores": "eval.csv"}


def by_command(run, scores):
    for step, loss in scores.items():
        cli("score", run / f"step_{step}", f"loss={loss}")
    return {}


def by_file(run, scores):
    for step, loss in scores.items():
        file = run / f"step_{step}/eval_results.json"
        if file.parent.exists() and not file.exists():
            file.write_text(json.dumps({"loss": loss}))
    return {}


every_evaluator = pytest.mark.parametrize("score", [by_log, by_command, by_file])


@every_evaluator
def test_saves_wait_for_an_evaluator_that_is_behind(run, score):
    write_run(run, "1 2 3 4", save=save_folder_at)
    assert codes(tend(run, **BEST, **score(run, {1: 0.5}))) == set() and steps_in(run) == [1, 2, 3, 4]
    tend(run, **BEST, **score(run, {1: 0.5, 2: 0.1, 3: 0.4}))
    assert steps_in(run) == [2, 4]


def old_run(run, *steps):
    for step in steps:
        for file in save_folder_at(run, step).iterdir():
            set_mtime(file, time.time() - 7200 + step)
    return run


@every_evaluator
def test_a_skipped_save_waits_an_hour_for_a_score_out_of_order(run, score, monkeypatch):
    start = time.time()

    def after(seconds, scores):
        settings = BEST | score(run, scores) | {"settle": "1s"}
        for delay in (seconds, seconds + 5):
            with monkeypatch.context() as later:
                later.setattr(time, "time", lambda delay=delay: start + delay)
                assert codes(tend(run, **settings)) == set()
        return steps_in(run)

    old_run(run, 1, 2, 3, 4, 5, 6)
    assert after(30, {1: 0.6, 4: 0.5, 5: 0.4}) == [2, 3, 4, 5, 6]
    assert after(600, {1: 0.6, 4: 0.5, 5: 0.4, 2: 0.1}) == [2, 3, 4, 6]
    assert after(3700, {}) == [2, 6]


def test_score_files_that_follow_their_saves_at_once_start_the_hour_too(run, monkeypatch):
    by_file(write_run(run, "1 2 3 4", save=save_folder_at), {1: 0.5, 3: 0.4, 4: 0.6})
    start = time.time()
    for delay in (0, 100):
        monkeypatch.setattr(time, "time", lambda delay=delay: start + delay)
        tend(run, **BEST, settle="30s")
    assert steps_in(run) == [2, 3, 4]


def test_a_daemon_lets_a_skipped_save_go_when_the_hour_is_over(run, monkeypatch):
    start = time.time()
    by_command(old_run(run, 1, 2, 3), {2: 0.5, 3: 0.6})
    daemon = reconciler_of(run, **BEST, settle="1s")
    for delay, left in ((30, [1, 2, 3]), (60, [1, 2, 3]), (3700, [2, 3])):
        monkeypatch.setattr(time, "time", lambda delay=delay: start + delay)
        settle(daemon)
        assert steps_in(run) == left
    daemon.close()


def test_saves_from_before_a_log_that_was_begun_afresh_stay(run):
    write_run(run, "1 2 3 4")
    for step in range(5, 12):
        scores = {logged_step: 1 / logged_step for logged_step in range(5, step + 1)}
        tend(save_file_at(run, step).parent, **BEST, **by_log(run, scores))
    assert steps_in(run) == [1, 2, 3, 4, 5, 6, 11]
    tend(run, **BEST, **by_log(run, {1: 0.9, 2: 0.01, 3: 0.9}))
    assert steps_in(run) == [2, 11]


def test_saves_before_the_first_of_regular_evaluations_go(run):
    tend(write_run(run, "1 2 3:0.5 4 5"), **BEST)
    assert steps_in(run) == [1, 2, 3, 4, 5]
    tend(write_run(run, "6:0.4"), **BEST)
    assert steps_in(run) == [6]


def test_an_evaluator_that_has_stopped_is_a_problem(run):
    assert codes(tend(write_run(run, "1:0.5 2 3 4 5 6"), **BEST)) == set()
    (problem,) = tend(write_run(run, "7"), **BEST).problems
    assert problem.code == "metric-missing" and "5 saves stay" in problem.message
    cli("score", run / "step_6.pt", "loss=nan")
    assert codes(tend(run, **BEST)) == set() and steps_in(run) == [1, 7]


def test_the_trainers_saves_between_its_evaluations_do_not_wait(real_run):
    run = real_run("hf_trainer plain")
    for file in run.glob("*/trainer_state.json"):
        state = json.loads(file.read_text())
        state["log_history"] = [row for row in state["log_history"] if row["step"] <= 6]
        file.write_text(json.dumps(state))
    assert codes(tend(run, latest=1, best=1)) == set() and steps_in(run) == [6, 12]


def test_an_abandoned_save_is_not_passed_over_by_a_lower_step(run):
    tend(write_run(run, "10:0.5 20 30"), **BEST)
    tend(write_run(run, "15:0.6"), **BEST)
    assert steps_in(run) == [10, 15, 20, 30]


def test_the_mirror_keeps_an_unscored_save_that_the_disk_has_lost(run, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    settings = {"metric": "loss:min", "mirror__keep__latest": 1}
    send(write_run(run, "1:0.5 2 3"), mirror, **settings)
    (run / "step_2.pt").unlink()
    send(write_run(run, "4"), mirror, **settings)
    assert len(commits_in(mirror)) == 4
    send(write_run(run, "5:0.6"), mirror, **settings)
    assert len(commits_in(mirror)) == 2


def test_the_mirror_keeps_every_unscored_version_of_a_fixed_name(run, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    for step in (1, 2, 3):
        save_file_at(run, step, name="last.pt")
        report = send(run, mirror, metric="loss:min", mirror__keep__latest=1)
    assert len(commits_in(mirror)) == 3 and codes(report) == {"metric-missing"}


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(8))
def test_the_best_outlasts_an_evaluator_of_any_pace(run, seed):
    rng = random.Random(seed)
    losses = {step: rng.random() for step in range(1, 9)}
    scored = 0
    for step in losses:
        save_file_at(run, step)
        scored = step if step == 8 else rng.randint(scored, step)
        tend(run, **BEST, **by_log(run, dict(list(losses.items())[:scored])))
    assert steps_in(run) == sorted({min(losses, key=losses.get), 8})


# The direction


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "val_loss Loss/val valLoss dice_loss top1_error eval_wer val/ppl FID rmse reward_loss"),
        (
            "max",
            "val_acc acc@1 Accuracy/val eval_f1 mAP50 metrics/mAP50-95(B) rougeL val_mIoU episode_return",
        ),
        (None, "score metric neg_loss negative_mse power answer bitmap lossless_ratio"),
    ],
)
def test_what_a_name_says_of_the_direction(mode, names):
    assert {name: usual_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize("metric", ["val_acc:min", "val_loss:max"])
def test_a_direction_against_the_name_keeps_both_extremes(run, metric):
    name, mode = metric.split(":")
    Trainer(run, lambda n: {f"step_{n}.pt": full(n, **{name: (0.5, 0.1, 0.9, 0.4, 0.6)[n]})}).save(*range(5))
    (problem,) = tend(run, latest=1, metric=metric).problems
    opposite = f"{name}:{'max' if mode == 'min' else 'min'}"
    assert problem.code == "metric-direction" and f"you may mean {opposite}" in problem.message
    assert steps_in(run) == [1, 2, 4] and f"you may mean {opposite}" in cli("resume", run, "--best").err
    assert codes(tend(run, latest=1, metric=[metric, opposite])) == set()
    assert resumed(run, "--best") == ("step_1.pt" if mode == "min" else "step_2.pt")


def test_both_extremes_are_archived_and_retired(run, tmp_path):
    write_run(run, "1:0.5 2:0.1 3:0.9 4:0.4")
    cli("retire", run, "-o", tmp_path / "kept", "--idle", 0, "--metric", "loss:max", "--yes")
    assert sorted(path.name for path in (tmp_path / "kept").rglob("step_?")) == ["step_2", "step_3", "step_4"]
    write_run(other := tmp_path / "other", "1:0.5 2:0.1 3:0.9 4:0.4")
    (archive := tmp_path / "archive").mkdir()
    tend(other, latest=1, best=0, metric="loss:max", archive__to=archive, archive__best=1)
    assert len(list(archive.rglob("model.safetensors"))) == 2


# Parts with scores of their own

LOSSES = {"main": {1: 0.5, 2: 0.1, 3: 0.6, 4: 0.7, 5: 0.8}, "other": {1: 0.5, 2: 0.6, 3: 0.2, 4: 0.7, 5: 0.8}}


@pytest.mark.parametrize(
    ("main", "other"),
    [
        ("G_step_{}.pth", "D_step_{}.pth"),
        ("step_{}/generator.pt", "step_{}/discriminator.pt"),
        ("step_{}_rank0.pt", "step_{}_rank1.pt"),
        ("step_{}/encoder.pt", "step_{}/head.pt"),
    ],
)
def test_the_best_by_each_part_stays_and_the_main_part_ranks(run, main, other):
    def files_at(step):
        parts = {"main": main, "other": other}
        return {name.format(step): full(step, role, loss=LOSSES[role][step]) for role, name in parts.items()}

    trainer = Trainer(run, files_at)
    tend(trainer.save(1, 2, 3, 4, 5), **BEST)
    assert trainer.left() == trainer.names(2, 3, 5)
    chosen = cli("resume", run, "--best", "--json", "--hold", 0)
    assert chosen.json["step"] == 2 and "give loss as 0.6" in chosen.err


def test_parts_in_folders_side_by_side_are_not_ranked_apart(tmp_path):
    def files_at(step):
        parts = {"main": "encoder", "other": "decoder"}
        return {f"{name}/step_{step}.pt": full(step, r, loss=LOSSES[r][step]) for r, name in parts.items()}

    trainer = Trainer(tmp_path / "run", files_at)
    assert codes(tend(trainer.save(1, 2, 3, 4, 5), **BEST)) == {"metric-missing"}
    assert all((trainer.run / name).exists() for name in trainer.names(2, 3, 5))


def test_a_teacher_that_was_trained_before_its_student_is_ranked_alone(tmp_path):
    for days, name in enumerate(("student", "teacher")):
        trainer = Trainer(
            tmp_path / "run" / name, lambda n: {f"step_{n}.pt": full(n, loss=abs(n % 10 - 2.1))}
        )
        trainer.clock -= days * 86400
        trainer.save(*range(days * 10 + 1, days * 10 + 5))
    assert codes(tend(tmp_path / "run", **BEST)) == set()
    assert (steps_in(tmp_path / "run/student"), steps_in(tmp_path / "run/teacher")) == ([2, 4], [12, 14])


def test_training_scores_do_not_stand_in_for_validation_scores(run):
    def files_at(step):
        scores = {"val_metrics": {"loss": LOSSES["main"][step]}, "train_metrics": {"loss": 1 / step}}
        return {f"step_{step}.pt": full(step, **scores)}

    Trainer(run, files_at).save(1, 2, 3, 4)
    best = {
        name: resumed(run, "--best", "--metric", f"{name}:min") for name in ("loss", "val_loss", "train_loss")
    }
    assert best == {"loss": "step_2.pt", "val_loss": "step_2.pt", "train_loss": "step_4.pt"}


def test_the_best_by_each_of_a_steps_rows_stays_and_the_last_row_ranks(run):
    rows = (f"{step},{name},{LOSSES[name][step]}\n" for step in range(1, 6) for name in ("other", "main"))
    (write_run(run, "1 2 3 4 5") / "eval.csv").write_text("step,data,loss\n" + "".join(rows))
    tend(run, **BEST, scores="eval.csv")
    assert steps_in(run) == [2, 3, 5] and resumed(run, "--best") == "step_2.pt"
    assert resumed(run, "--best", "--metric", "loss#1:min") == "step_3.pt"


def test_the_best_by_a_log_stays_if_the_saves_say_otherwise(run):
    tend(write_run(run, "1:0.9 2:0.5 3:0.1 4:0.6"), **BEST, **by_log(run, {1: 0.5, 2: 0.1, 3: 0.6, 4: 0.7}))
    assert steps_in(run) == [2, 3, 4]


@pytest.mark.parametrize("placeholder", [0.0, -1.0])
def test_a_placeholder_does_not_displace_the_best(run, placeholder):
    save_file_at(run, 1, placeholder)
    tend(write_run(run, "2:0.5 3:0.2 4:0.6 5:0.7"), **BEST)
    assert steps_in(run) == [1, 3, 5]
