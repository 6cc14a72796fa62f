"""Scores from TensorBoard logs: which save gets which row, and what is kept where that is in doubt."""

import subprocess
import sys

import pytest
import torch
from support.driving import cli, codes, listed, reconciler_of, resumed, settle, tend
from support.events import START, append, header, restart, rows, scalar, write_log, write_saves
from support.parts import write
from support.saves import flip_bit, save_file_at, set_mtime, state_at, steps_in
from watchdog.events import FileClosedEvent, FileCreatedEvent

from ckptd.daemon.watcher import Watcher
from ckptd.formats import limits
from ckptd.model.scores import Metric
from ckptd.scores.names import is_score

KEEP = {"latest": 1, "metric": "val_loss:min"}
ALL = [10, 20, 30, 40]
CURVE = "10:0.75 20:0.25 30:0.5 40:1"


def scores(run, name="val_loss"):
    found = sorted(listed(run)["checkpoints"], key=lambda save: save["path"])
    return [save["metrics"].get(name) for save in found]


def assert_all_kept(run, words, **settings):
    before = steps_in(run)
    (problem,) = tend(run, **KEEP | settings).problems
    assert problem.code == "metric-missing" and words in problem.message and steps_in(run) == before


@pytest.mark.parametrize(
    "saves, log",
    [
        ("a", "a"),
        ("a", "a/runs/Jan01_10-00-00_host"),
        ("a", "logs/a"),
        ("a", "runs/Jan01_10-00-00_host"),
        ("a/checkpoints", "a"),
        ("a/checkpoints", "a/tb_logs/name/version_0"),
        ("a/checkpoints", "tensorboard/a"),
        ("checkpoints/a", "runs/a"),
    ],
)
def test_the_best_is_kept_by_a_log_in_or_beside_the_run(tmp_path, saves, log):
    write_log(tmp_path / log, rows(CURVE))
    run = write_saves(tmp_path / saves, *ALL)
    assert codes(tend(run, **KEEP)) == set()
    assert steps_in(run) == [20, 40] and resumed(run, "--best") == "step_20.pt"


@pytest.mark.parametrize(
    "folder, tag",
    [
        ("", "val/loss"),
        ("", "Loss/validation"),
        ("logs/validation", "epoch_loss"),
        ("logs/loss_val", "loss"),
        ("logs/loss/val", "loss"),
    ],
)
def test_spellings_and_the_folders_of_writers(run, folder, tag):
    write_log(run / "logs", rows(CURVE, "lr"))
    write_log(run / "logs/train", rows("10:0 20:1 30:1 40:1", tag.replace("val", "train")))
    write_log(run / folder, rows(CURVE, tag), began=10)
    assert codes(tend(write_saves(run, *ALL), **KEEP)) == set() and steps_in(run) == [20, 40]


def test_names_that_differ_in_more_than_spelling_are_not_mixed_up():
    names = {"train/loss": 1, "eval/loss": 2, "bleu_de_en": 3, "val/acc": 4, "acc/val": 5}
    asked = ["loss", "val_loss", "bleu_en_de", "val_acc", "eval_loss", "acc/val"]
    assert [Metric(name, "min").score(names) for name in asked] == [None, None, None, None, 2, 5]


def test_learning_rates_and_counters_are_no_scores():
    others = ["lr-AdamW/pg1", "train/learning_rate", "train/epoch", "hp_metric", "eval/steps_per_second"]
    real = ["loss_step", "epoch_loss", "val/weighted_f1", "val/max_error", "eval/mean_reward"]
    assert list(filter(is_score, [*others, "train/grad_norm", "time/total", *real])) == real


@pytest.mark.parametrize("metric", ["val_loss:min", "val/loss:min"])
def test_a_score_that_a_person_gave_wins_under_any_spelling(run, metric):
    write_log(write_saves(run, *ALL), rows(CURVE, "val/loss"))
    assert cli("score", run / "step_30.pt", "val_loss=0.1").code == 0
    assert resumed(run, "--best", "--metric", metric) == "step_30.pt"


def test_a_score_in_the_save_wins(run):
    write_log(write_saves(run, 10, loss=0.125), rows("10:0.5", "Loss"))
    assert [save["metrics"] for save in listed(run)["checkpoints"]] == [{"loss": 0.125}]


@pytest.mark.parametrize("folder", ["logs", "logs/second"])
@pytest.mark.parametrize("purge", [b"", restart(100, 20)], ids=["plain", "purge_step"])
def test_after_a_restart_each_save_has_the_score_of_its_own_launch(run, folder, purge):
    write_log(write_saves(run, 10, 20, 30) / "logs", rows("10:1 20:2 30:3 40:4"))
    write_log(write_saves(run, 40, delay=100) / folder, purge, rows("20:5 30:6 40:7", delay=100), began=100)
    assert scores(run) == [1, 2, 3, 7]


def test_a_save_takes_no_row_from_another_launch_where_its_own_lacks_one(run):
    write_log(write_saves(run, 10, 20), rows("10:1 30:3"))
    write_log(write_saves(run, 30, delay=100), rows("20:5", delay=100), began=100)
    assert scores(run) == [1, None, None]


def test_a_step_that_is_repeated_within_a_file_goes_by_time(run):
    write_saves(write_saves(run, 10, 20), 30, delay=100)
    write_log(run, rows("10:1 20:2 30:3"), rows("20:5 30:6", delay=100))
    assert scores(run) == [1, 2, 6]


def test_a_copy_with_new_mtimes_gets_the_rows_that_only_one_launch_has(run):
    write_log(write_saves(run, *ALL, delay=9000), rows("10:1 20:2 30:3"))
    write_log(run, restart(100, 30), rows("30:6 40:7", delay=100), began=100)
    assert scores(run) == [1, 2, None, 7]


def test_the_empty_files_of_other_ranks_and_a_later_evaluator_do_no_harm(run):
    write_log(write_saves(run, *ALL), rows(CURVE))
    write_log(run, began=1)
    write_log(run / "eval", rows(CURVE, "f1", delay=5000), began=5000)
    assert scores(run) == scores(run, "eval/f1") == [0.75, 0.25, 0.5, 1]


@pytest.mark.parametrize("saves, log", [("{}", "{}"), ("{}", "logs/{}"), ("{}/checkpoints", "{}")])
def test_each_run_of_a_sweep_has_only_its_own_log(tmp_path, saves, log):
    a, b, c = (write_saves(tmp_path / saves.format(f"version_{number}"), *ALL) for number in range(3))
    write_log(tmp_path / log.format("version_0"), rows(CURVE))
    write_log(tmp_path / log.format("version_1"), rows("10:0 20:1 30:1 40:1"))
    assert scores(c) == [None] * 4
    tend(tmp_path, **KEEP)
    assert (steps_in(a), steps_in(b)) == ([20, 40], [10, 40])


@pytest.mark.parametrize("log", [".", "runs/Jan01_10-00-00_host"])
def test_a_log_that_two_runs_share_scores_neither_until_it_is_named(tmp_path, log):
    write_saves(tmp_path / "b", 10)
    path = write_log(tmp_path / log, rows(CURVE))
    assert_all_kept(run := write_saves(tmp_path / "a", *ALL), f"may as well be that of {tmp_path / 'b'}")
    assert codes(tend(run, **KEEP, scores=str(path))) == set() and steps_in(run) == [20, 40]


def test_the_log_of_a_sibling_that_has_not_saved_yet_is_not_taken(tmp_path):
    (tmp_path / "b").mkdir()
    write_log(tmp_path / "logs/b", rows(CURVE))
    assert_all_kept(write_saves(tmp_path / "a", *ALL), "may as well be")


def test_two_experiments_that_logged_at_once_score_nothing(tmp_path):
    write_log(tmp_path / "runs/first", rows(CURVE))
    write_log(tmp_path / "runs/second", rows("10:0 20:1"), began=1)
    assert_all_kept(write_saves(tmp_path / "checkpoints", *ALL), "either may be its own")


def test_a_score_that_turns_out_to_be_disputed_deletes_nothing(run):
    write_log(write_saves(run, *ALL) / "logs/first", rows(CURVE))
    unflushed = write_log(run / "logs/second", began=1)
    tend(run, metric=KEEP["metric"])
    append(unflushed, rows("10:0 20:1 30:1 40:2"))
    assert_all_kept(run, "either may be its own")


def test_the_log_of_an_experiment_that_ended_long_before_is_not_taken(tmp_path):
    write_log(tmp_path / "runs/old", rows(CURVE))
    assert_all_kept(write_saves(tmp_path / "checkpoints", *ALL, delay=9000), "TensorBoard log")


def test_a_run_that_gains_a_rival_keeps_the_saves_that_follow(tmp_path):
    write_log(tmp_path, rows("10:0.5 20:0.75 30:0 40:1"))
    tend(run := write_saves(tmp_path / "a", 10, 20), **KEEP)
    write_saves(tmp_path / "b", 10)
    assert_all_kept(write_saves(run, 30, 40), "may as well be")


@pytest.mark.parametrize(
    "log, words",
    [
        (rows(CURVE, "lr"), "no row in the TensorBoard log"),
        (rows(CURVE, "train/loss"), "no save has a score called val_loss; found: train/loss"),
        (rows("9:1 19:0 29:1 39:1") + rows(CURVE, "train/loss"), "no row of val_loss"),
    ],
    ids=["no score", "another score", "other steps"],
)
def test_a_log_without_the_metric_or_the_steps_keeps_everything(run, log, words):
    write_log(write_saves(run, *ALL), log)
    assert_all_kept(run, words)
    assert codes(tend(run, **KEEP, best=0)) == set() and steps_in(run) == [40]


def test_a_second_metric_may_be_in_a_log_that_is_not_read(tmp_path):
    write_log(write_saves(tmp_path / "a", *ALL), rows(CURVE))
    write_log(write_saves(tmp_path / "b", 10), rows("10:1", "acc"))
    (tmp_path / "a/wandb").mkdir()
    (problem,) = tend(tmp_path, latest=1, metric=["val_loss:min", "acc:max"]).problems
    assert "wandb" in problem.message and steps_in(tmp_path / "a") == ALL


def test_a_save_waits_for_its_row_and_one_that_was_never_measured_does_not(run):
    path = write_log(write_saves(run, 10, 20, 30, 40, 50), rows("10:0.5"))
    daemon = reconciler_of(run, **KEEP)
    assert codes(settle(daemon)) == set() and steps_in(run) == [10, 20, 30, 40, 50]
    assert "may be the best" in cli("ls", run).out
    late = rows("30:0.25")
    append(path, late[:20])
    assert codes(settle(daemon)) == set() and len(steps_in(run)) == 5
    append(path, late[20:])
    assert codes(settle(daemon)) == set() and steps_in(run) == [30, 40, 50]
    append(path, rows("60:0.125"))
    write_saves(run, 60)
    assert codes(settle(daemon)) == set() and steps_in(run) == [60]
    daemon.close()


def test_a_save_whose_row_was_lost_in_a_crash_is_kept(run):
    write_log(write_saves(run, 10, 20), rows("10:0.5"))
    write_log(write_saves(run, 30, 40, delay=100), rows("30:0.75 40:1", delay=100), began=100)
    tend(run, **KEEP)
    assert steps_in(run) == [10, 20, 40]


def test_damage_where_a_score_was_keeps_everything_until_a_person_gives_it(run):
    path = write_log(write_saves(run, *ALL), rows(CURVE))
    flip_bit(path, offset=path.stat().st_size - len(rows("30:1 40:1")) - 6)
    assert scores(run) == [0.75, None, 0.5, 1]
    assert_all_kept(run, "is damaged at byte")
    cli("score", run / "step_20.pt", "val_loss=0.9")
    assert codes(tend(run, **KEEP)) == set() and steps_in(run) == [30, 40]


def test_a_log_past_a_limit_stops_only_a_run_that_needs_it(run, monkeypatch):
    monkeypatch.setattr(limits, "LOG_SCALARS", 3)
    write_log(write_saves(run, *ALL), rows(CURVE))
    assert_all_kept(run, "past 3 logged scalars")
    write_saves(run, *ALL, delay=1, loss=0.5)
    assert codes(tend(run, latest=1, metric="loss:min")) == set() and steps_in(run) == [40]


def write_epochs(run, name, *, with_step=False, first=0):
    """Twelve epochs of ten steps and 100 seconds."""
    run.mkdir(parents=True)
    for epoch in range(12):
        state = state_at(10 * (epoch + 1), size=8) | {"epoch": epoch + first}
        if not with_step:
            del state["step"]
        torch.save(state, path := run / name.format(epoch + first))
        set_mtime(path, START + 100 * (epoch + 1) + 1)
    return run


BY_EPOCH = [scalar("val_loss", epoch, epoch, 100 * (epoch + 1)) for epoch in range(12)]


@pytest.mark.parametrize("with_step", [False, True])
def test_a_loop_that_logs_by_epoch(run, with_step):
    write_log(write_epochs(run, "epoch_{:02}.pt", with_step=with_step), *BY_EPOCH)
    assert scores(run) == list(range(12))


def test_epochs_that_are_counted_from_0_in_the_log_and_from_1_in_the_saves_are_not_matched(run):
    write_log(write_epochs(run, "epoch_{:02}.pt", first=1), *BY_EPOCH)
    assert scores(run) == [None] * 12


def test_a_step_is_not_taken_for_an_epoch(run):
    write_log(write_epochs(run, "epoch_{:02}.pt"), *(scalar("loss", n, n, 10 * n) for n in range(121)))
    assert scores(run, "loss") == [None] * 12


def test_an_epoch_is_not_taken_for_a_step(run):
    write_log(write_saves(run, *ALL), *(scalar("val_loss", n, n, 2 * n) for n in range(1, 21)))
    assert scores(run) == [None] * 4


def test_rows_that_concern_no_save_leave_the_snapshot_as_it_is(run):
    path = write_log(write_saves(run, *ALL), rows(CURVE), rows(CURVE, "loss"))
    settle(daemon := reconciler_of(run, **KEEP))
    watched = daemon.volume.catalog.runs[run]
    before = watched.snapshot()
    append(path, rows("41:1 42:1", "loss"))
    settle(daemon)
    assert watched.snapshot() is before
    daemon.close()


def test_closing_an_event_file_does_not_wake_the_daemon(run):
    hints, path = [], run / "events.out.tfevents.1.host"
    watcher = Watcher(hints.append)
    watcher.on_any_event(FileClosedEvent(str(path)))
    watcher.on_any_event(FileCreatedEvent(str(path)))
    watcher.close()
    assert hints == [path]


def test_reading_a_log_imports_nothing_heavy(run):
    write_log(write_saves(run, *ALL), rows(CURVE))
    tend(run, metric="val_loss:min")
    command = [sys.executable, "-X", "importtime", "-m", "ckptd", "resume", run, "--best", "--quick"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.endswith("step_20.pt\n") and not imported & {"numpy", "pydantic", "google.protobuf"}


def test_only_a_resume_that_ranks_reads_a_long_log(run, monkeypatch):
    write_log(write_saves(run, *ALL), rows(CURVE))
    monkeypatch.setattr(limits, "EVENT_BYTES_IN_A_HURRY", 100)
    assert cli("resume", run, "--json").json["metrics"] == {}
    assert cli("resume", run, "--json", "--best", "--metric", KEEP["metric"]).json["metrics"] == {
        "val_loss": 0.25
    }


def test_an_evaluation_before_the_first_step_is_no_saves_score(run):
    write_log(run / "logs", scalar("val_loss", 0, 0.125, time=1))
    for step in ALL:
        set_mtime(write(run / f"step_{step}.pt", state_at(step, size=8) | {"epoch": 0}), START + step)
    assert scores(run) == [None] * 4


def test_an_epochs_row_goes_to_the_save_that_was_measured(run):
    write_log(
        run / "logs", *(scalar("val_loss", epoch, loss, 300 * epoch) for epoch, loss in ((1, 0.25), (2, 0.5)))
    )
    for step in range(100, 700, 100):
        set_mtime(
            write(run / f"step_{step}.pt", state_at(step, size=8) | {"epoch": step // 300}), START + step + 1
        )
    assert scores(run) == [None, None, 0.25, None, None, 0.5]


@pytest.mark.parametrize("seconds", [10, 3600])
def test_a_log_that_counts_micro_batches_gives_no_scores(run, seconds):
    write_log(run / "logs", *(scalar("val_loss", 40 * n, 1 / n, seconds * n) for n in range(1, 10)))
    for n in range(1, 10):
        set_mtime(save_file_at(run, 10 * n, size=8), START + seconds * n + 0.5)
    assert_all_kept(run, "the rows go from 40 to 360, and the saves from 10 to 90")


def test_a_later_series_does_not_take_the_rows_of_an_earlier_one(run):
    write_log(run / "logs", rows(CURVE), scalar("lr", 41, 0.1))
    write_saves(write_saves(run, *ALL), *ALL, delay=86400, name="tuned_step_{}.pt")
    assert scores(run) == [0.75, 0.25, 0.5, 1, None, None, None, None]


def test_a_final_evaluation_of_the_best_is_not_the_last_saves_score(run):
    write_log(run / "logs", rows(CURVE), scalar("val_loss", 40, 0.25, time=160))
    assert scores(write_saves(run, *ALL)) == [0.75, 0.25, 0.5, 1]


def test_best_names_a_save_whose_row_is_damaged(run):
    flip_bit(write_log(run / "logs", rows(CURVE)), offset=len(header() + rows("10:0.75")) + 20)
    result = cli("resume", write_saves(run, *ALL), "--best", "--metric", "val_loss:min")
    assert result.path.name == "step_30.pt" and "step_20.pt: it may be the best" in result.err
