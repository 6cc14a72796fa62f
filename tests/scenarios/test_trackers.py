"""Scores from W&B and MLflow: whose run it is, which row is a save's, and what stays in doubt."""

import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from support.driving import cli, codes, listed, reconciler_of, resumed, settle, spawn, tend
from support.events import START, append, nested, rows, write_log, write_saves
from support.saves import flip_bit, save_file_at, set_mtime, snapshot, state_at, steps_in
from support.trackers import TRACKERS, MlflowDatabase, MlflowFiles, Wandb, history, step_metric
from watchdog.events import FileClosedEvent, FileCreatedEvent, FileDeletedEvent

from ckptd.daemon.watcher import Watcher
from ckptd.formats import limits

KEEP = {"latest": 1, "metric": "val_loss:min"}
ALL = [10, 20, 30, 40]
CURVE, OTHER_CURVE = "10:0.75 20:0.25 30:0.5 40:1", "10:0.125 20:2 30:2 40:2"
OUT = {"output_dir": "out"}
each_tracker = pytest.mark.parametrize("tracker", TRACKERS)


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project"


def scores(run, name="val_loss"):
    found = sorted(listed(run)["checkpoints"], key=lambda save: save["path"])
    return [save["metrics"].get(name) for save in found]


def assert_all_kept(run, words="", **settings):
    """Return the `scores` settings that the problem suggests."""
    before = sorted(run.glob("*.pt"))
    (problem,) = tend(run, **KEEP | settings).problems
    assert problem.code == "metric-missing" and words in f"{problem.message} {problem.fix}"
    assert sorted(run.glob("*.pt")) == before
    return list(map(json.loads, re.findall(r'`scores: (".*?")`', problem.fix)))


def assert_best_kept(run, **settings):
    assert codes(tend(run, **KEEP | settings)) == set() and steps_in(run) == [20, 40]


# Whose run it is


@each_tracker
@pytest.mark.parametrize(
    "saves, config",
    [
        ("out", OUT),
        ("out/checkpoints", {"args/save-dir": "./out/"}),
        ("a/b/c", {"checkpoint_dir": "a/b/c"}),
        ("out/1", {"output_dir": "out", "ckpt_dir": "out/1"}),
        ("ID/checkpoints", {}),
        ("saves/gpt-ID", {}),
    ],
)
def test_the_best_is_kept_by_a_run_that_the_config_or_the_path_ties(project, tracker, saves, config):
    own = tracker(project, config=config).log_rows(CURVE)
    tracker(project, "b", {"output_dir": "other"}).log_rows(OTHER_CURVE)
    run, before = write_saves(project / saves.replace("ID", own.id), *ALL), snapshot(project)
    assert_best_kept(run)
    assert resumed(run, "--best") == "step_20.pt"
    assert changed_in_stores(before, snapshot(project)) == []


def changed_in_stores(before, after):
    names = (name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return [name for name in names if "mlruns" in str(name) or "mlflow" in str(name) or "wandb" in str(name)]


@pytest.mark.parametrize("other, delay", [("aaaaaaaa_long", 0), ("earlier/aaaaaaaa", 9000)])
def test_a_chosen_id_does_not_tie_another_folder_with_that_word(project, other, delay):
    own = Wandb(project).log_rows(CURVE)
    assert_best_kept(write_saves(project / own.id, *ALL))
    assert_all_kept(write_saves(project / other, *ALL, delay=delay))


def test_a_config_may_be_nested_and_come_later_and_the_store_may_lie_in_the_run(project):
    own = Wandb(project / "out")
    own.write(1, nested(5, nested(1, nested(1, b"training") + nested(16, json.dumps(OUT).encode()))))
    own.log_rows(CURVE)
    assert_best_kept(write_saves(project / "out", *ALL))


@each_tracker
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"resume_from": "out"},
        {"model_dir": "out"},
        {"teacher/checkpoint_dir": "out"},
        {"checkpoint_dir": "out", "output_dir": "student"},
    ],
)
def test_without_evidence_the_saves_stay_until_the_suggested_line_is_set(project, tracker, config):
    own = tracker(project, config=config).log_rows(CURVE)
    (suggested,) = assert_all_kept(run := write_saves(project / "out", *ALL), "nothing ties")
    assert suggested == str(own.named)
    assert_best_kept(run, scores=suggested)


@each_tracker
@pytest.mark.parametrize("config", [{}, OUT])
def test_of_runs_at_the_same_time_a_person_must_choose(project, tracker, config):
    own = tracker(project, config=config).log_rows(CURVE)
    other = tracker(project, "b", config, began=1).log_rows(OTHER_CURVE)
    suggested = assert_all_kept(run := write_saves(project / "out", *ALL))
    assert suggested == [str(other.named), str(own.named)]
    assert_best_kept(run, scores=os.path.relpath(own.named, project))


@each_tracker
def test_the_suggested_line_names_every_launch(project, tracker):
    tracker(project).log_rows("10:0.75 20:0.25 22:9")
    tracker(project, "b", began=25).log_rows("30:0.5 40:1")
    (suggested,) = assert_all_kept(run := write_saves(project / "out", *ALL))
    assert_best_kept(run, scores=suggested)


@each_tracker
def test_a_copy_gets_its_scores_from_the_suggested_line(project, tracker):
    tracker(project, config=OUT).log_rows(CURVE)
    (suggested,) = assert_all_kept(run := write_saves(project / "out", *ALL, delay=9000))
    assert_best_kept(run, scores=suggested)


@each_tracker
def test_a_store_elsewhere_may_be_named_for_a_whole_sweep(project, tmp_path, tracker):
    for letter, curve in (("a", CURVE), ("b", OTHER_CURVE)):
        store = tracker(project, letter, {"output_dir": str(tmp_path / "far" / letter)}).log_rows(curve).store
        write_saves(tmp_path / "far" / letter, *ALL)
    assert codes(tend(tmp_path / "far", scores=str(store), **KEEP)) == set()
    assert (steps_in(tmp_path / "far/a"), steps_in(tmp_path / "far/b")) == ([20, 40], [10, 40])


@each_tracker
def test_one_run_that_is_named_for_a_whole_sweep_scores_none_of_it(project, tracker):
    named = tracker(project).log_rows(CURVE).named
    runs = [write_saves(project / name, *ALL) for name in "ab"]
    assert codes(tend(project, scores=str(named), **KEEP)) == {"metric-missing"}
    assert [steps_in(run) for run in runs] == [ALL, ALL] and scores(runs[1]) == [None] * 4


@each_tracker
def test_a_launch_after_the_named_one_has_its_own_scores(project, tracker):
    named = tracker(project).log_rows("10:1 20:2 30:3").named
    tracker(project, "b", OUT, began=100).log_rows("30:5 40:6", delay=100)
    write_saves(write_saves(project / "out", 10, 20), 30, 40, delay=100)
    tend(project, scores=str(named))
    assert scores(project / "out") == [1, 2, 5, 6]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
@each_tracker
def test_another_users_store_counts_only_if_it_is_named(project, tracker):
    store = tracker(project, config=OUT).log_rows(CURVE).store
    os.chown(store, 61001, 61001)
    assert_all_kept(run := write_saves(project / "out", *ALL))
    assert_best_kept(run, scores=str(store))


@pytest.mark.parametrize("tracker", [MlflowFiles, MlflowDatabase])
def test_a_deleted_run_does_not_count(project, tracker):
    tracker(project, config=OUT).log_rows(CURVE)
    tracker(project, "b", OUT, began=1).log_rows(OTHER_CURVE).finish(50, "deleted")
    assert_best_kept(write_saves(project / "out", *ALL))


@pytest.mark.parametrize("folders, expected", [(["a"], [0.5, 0.25]), (["a", "b"], [None, None])])
def test_exec_ties_the_log_that_its_trainer_has_open(project, tmp_path, folders, expected):
    tracked, ready = Wandb(project), write_saves(tmp_path / "ready", 10, 20)
    Wandb(project, "b", {"output_dir": "elsewhere"}).log_rows(OTHER_CURVE)
    tracked.log_rows("10:0.5 20:0.25")
    (tmp_path / "out").mkdir()
    copies = "; ".join(f"cp -rp {ready} {tmp_path / 'out' / name}" for name in folders)
    script = f"exec 3<{tracked.file}; sleep 1.5; {copies}"
    assert spawn("exec", tmp_path / "out", "--", "sh", "-c", script).code == 0
    assert scores(tmp_path / "out/a") == expected


# Launches


@each_tracker
def test_a_restart_that_repeats_a_step_has_its_own_score(project, tracker):
    tracker(project, config=OUT).log_rows("10:1 20:2 30:3")
    tracker(project, "b", OUT, began=100).log_rows("30:5 40:6", delay=100)
    assert scores(write_saves(write_saves(project / "out", 10, 20), 30, 40, delay=100)) == [1, 2, 5, 6]


@each_tracker
@pytest.mark.parametrize("sign", ["the first has ended", "a run without a folder has begun"])
def test_a_save_of_an_unknown_launch_gets_no_score_of_the_last(project, tracker, sign):
    first = tracker(project, config=OUT).log_rows("10:1 20:2 30:3")
    first.finish(31) if sign == "the first has ended" else tracker(project, "b", began=50)
    assert scores(write_saves(write_saves(project / "out", 10, 20), 30, delay=60)) == [1, 2, None]


def test_a_log_that_is_not_flushed_yet_marks_a_launch(project):
    Wandb(project, config=OUT).log_rows("10:1 20:2 30:3")
    os.truncate(unflushed := Wandb(project, "b", OUT, began=50).file, 7)
    set_mtime(unflushed, START + 50)
    assert scores(write_saves(write_saves(project / "out", 10, 20), 30, delay=60)) == [1, 2, None]


@each_tracker
def test_a_save_stays_until_its_row_is_there(project, tracker):
    own = tracker(project, config=OUT).log_rows("10:0.75")
    daemon = reconciler_of(run := write_saves(project / "out", *ALL), **KEEP)
    assert codes(settle(daemon)) == set() and steps_in(run) == ALL
    own.log_rows("20:0.25")
    assert codes(settle(daemon)) == set() and steps_in(run) == [20, 30, 40]
    own.log_rows("40:1")  # so the save at 30 was never measured
    assert codes(settle(daemon)) == set() and steps_in(run) == [20, 40]
    daemon.close()


@each_tracker
@pytest.mark.parametrize("value", ["nan", "-inf"])
def test_a_score_that_is_not_finite_never_ranks(project, tracker, value):
    tracker(project, config=OUT).log_rows(CURVE.replace("0.5", value))
    run = write_saves(project / "out", *ALL)
    assert scores(run) == [0.75, 0.25, None, 1]
    assert_best_kept(run)


def test_logs_of_several_kinds_fill_each_others_gaps(project):
    write_log(project / "out", rows("10:0.75 20:0.25", "val/loss"))
    Wandb(project, config=OUT, began=25).log_rows("30:0.5 40:1", "val.loss")
    MlflowDatabase(project, config=OUT, began=25).log_rows("30:0.5")
    run = write_saves(project / "out", *ALL)
    assert scores(run, "val.loss") == [0.75, 0.25, 0.5, 1]
    assert_best_kept(run)


# Which step it is


def save_epoch(run, number, time):
    run.mkdir(parents=True, exist_ok=True)
    state = {name: part for name, part in state_at(number, size=8).items() if name != "step"}
    torch.save(state, run / f"epoch_{number}.pt")
    set_mtime(run / f"epoch_{number}.pt", START + time)


def log_calls(project, *calls, declared=()):
    """Each call is a time and the values that are logged then, with no `step=`."""
    records = (history(values, number, time) for number, (time, values) in enumerate(calls))
    Wandb(project, config=OUT).write(calls[-1][0], *declared, *records)


@pytest.mark.parametrize(
    "key, declared",
    [
        ("train/global_step", [step_metric("*", "train/global_step")]),
        ("updates", [step_metric("val_*", "updates")]),
        ("iter", [step_metric("val_loss", "tokens")]),
        ("Step", []),
    ],
)
def test_a_logged_step_goes_before_the_count_of_calls(project, key, declared):
    values = dict(zip(ALL, [0.75, 0.25, 0.5, 1], strict=True))
    calls = ((step, {"val_loss": values[step], key: step, "tokens": 50 - step}) for step in ALL)
    log_calls(project, *calls, declared=declared)
    assert_best_kept(write_saves(project / "out", *ALL))


@pytest.mark.parametrize("first_save", [0, 1])
@pytest.mark.parametrize("has_epoch", [False, True])
def test_saves_by_epoch(project, first_save, has_epoch):
    losses = [0.75, 0.25, 0.5, 1]
    epochs = ({"epoch": number + first_save} if has_epoch else {} for number in range(4))
    log_calls(project, *((60 * n + 50, {"val_loss": losses[n]} | epoch) for n, epoch in enumerate(epochs)))
    for number in range(4):
        save_epoch(project / "out", number + first_save, 60 * number + 51)
    assert scores(project / "out") == (losses if has_epoch or not first_save else [None] * 4)


@pytest.mark.parametrize("seed", range(12))
def test_a_count_of_calls_never_gives_a_wrong_score_or_loses_the_best(project, seed):
    chance, calls, losses = random.Random(seed), [], {}
    lag, is_one_call = chance.choice([-0.2, 0.7]), chance.random() < 0.3
    for step in range(chance.choice([0, 1, 2]), 61):
        calls.append((step - 0.4, {"train_loss": 1.0}))
        if step and step % 10 == 0:
            losses[step] = chance.random()
            earlier = calls.pop()[1] if is_one_call else {}
            calls.append((step + lag, earlier | {"val_loss": losses[step]}))
    log_calls(project, *calls)
    run = write_saves(project / "out", *losses)
    assert scores(run) in (list(losses.values()), [None] * 6)
    tend(run, **KEEP)
    assert min(losses, key=losses.get) in steps_in(run)


def test_a_count_of_calls_that_keeps_pace_with_the_saves_is_the_step(project):
    values = {10: 0.75, 20: 0.25, 40: 1}
    log_calls(project, *((n, {"val_loss": values[n]} if n in values else {"loss": 1}) for n in range(41)))
    assert_best_kept(write_saves(project / "out", *ALL))


def test_a_row_that_has_taken_an_earlier_step_keeps_its_save(project):
    own = Wandb(project, config=OUT)
    for step, value, time in ((20, 0.1, 25), (50, 0.5, 50), (70, 0.6, 75), (100, 0.7, 100)):
        own.log("val_loss", value, step, time)
    tend(run := write_saves(project / "out", 25, 50, 75, 100), **KEEP)
    assert steps_in(run) == [25, 50, 75, 100]


@pytest.mark.parametrize("tracker", [MlflowFiles, MlflowDatabase])
def test_rows_without_a_step_rank_nothing(project, tracker):
    own = tracker(project, config=OUT)
    for number in range(4):
        own.log("val_loss", number + 1, 0, 60 * number + 50)
        save_epoch(project / "out", number, 60 * number + 51)
    assert_all_kept(project / "out", "the rows go from 0 to 0")


@each_tracker
@pytest.mark.parametrize("resumed_at", [200, 250])
def test_a_counter_that_begins_again_at_a_restart_gives_no_score(project, tracker, resumed_at):
    tracker(project, config=OUT).log_rows("100:0.9 200:0.8")
    again = tracker(project, "b", OUT, began=resumed_at + 10)
    again.log_rows("100:0.1 200:0.5 300:0.6 400:0.7 500:0.75 600:0.7", delay=resumed_at)
    later = list(range(resumed_at + 100, resumed_at + 601, 100))
    tend(run := write_saves(project / "out", 100, 200, *later), **KEEP)
    assert steps_in(run) == [200, *later] and scores(run) == [0.8] + [None] * 6


@each_tracker
@pytest.mark.parametrize("shift", [-100, 100])
def test_rows_that_are_off_by_one_save_give_no_score(project, tracker, shift):
    own = tracker(project, config=OUT)
    for step in range(100, 601, 100):
        own.log("val_loss", step, step + shift, step)
    run = write_saves(project / "out", *range(100, 601, 100))
    assert_all_kept(run, f"the rows go from {100 + shift} to {600 + shift}")


@each_tracker
def test_saves_may_be_evaluated_at_the_end_of_their_launch(project, tracker):
    tracker(project, config=OUT).log_rows(CURVE, delay=40)
    assert_best_kept(write_saves(project / "out", *ALL))


@each_tracker
@pytest.mark.parametrize("count", [3, 9])
def test_the_best_by_the_mean_of_a_steps_rows_stays(project, tracker, count):
    own = tracker(project, config=OUT)
    for step, first, last in ((10, 0.8, 0.1), (20, 0.2, 0.5), (30, 0.7, 0.7), (40, 0.9, 0.9)):
        for number in range(count):
            own.log("val_loss", last if number == count - 1 else first, step, step - count + number + 1)
    assert codes(tend(run := write_saves(project / "out", *ALL), **KEEP)) == set()
    assert steps_in(run) == [10, 20, 40]


@pytest.mark.parametrize("lag", [-1, 1])
def test_epochs_that_are_logged_from_1_and_saved_from_0_keep_every_save(project, lag):
    log_calls(project, *((60 * n + 50 + lag, {"val_loss": n + 1, "epoch": n + 1}) for n in range(4)))
    for number in range(4):
        save_epoch(project / "out", number, 60 * number + 50)
    assert_all_kept(project / "out", "the rows go from 1 to 4, and the saves from 0 to 3")


def test_the_last_save_by_epoch_has_its_score_beside_rows_at_far_higher_steps(project):
    own = Wandb(project, config=OUT)
    for number in range(3):
        own.write(
            60 * number + 50,
            history({"val_loss": number + 1, "epoch": number}, 500 * number + 500, 60 * number + 50),
        )
        save_epoch(project / "out", number, 60 * number + 51)
    assert scores(project / "out") == [1, 2, 3]


def test_a_call_before_training_shifts_no_score_however_short_the_epochs(project):
    log_calls(project, *((1 + n / 2, {"val_loss": n + 1}) for n in range(6)))
    for number in range(5):
        save_epoch(project / "out", number, 1.51 + number / 2)
    assert_all_kept(project / "out")


@each_tracker
def test_a_later_evaluation_is_suggested(project, tracker):
    tracker(project, config=OUT).log_rows(CURVE, "train_loss")
    evaluation = tracker(project, "b", {"checkpoint_dir": "out"}, began=5000).log_rows(CURVE, delay=5000)
    (suggested,) = assert_all_kept(run := write_saves(project / "out", *ALL))
    assert suggested == str(evaluation.named)
    assert_best_kept(run, scores=suggested)


def test_the_best_version_of_one_name_outlasts_the_wait_for_its_row(project):
    own, late = Wandb(project, config=OUT), ["", "", *CURVE.split()]
    for step, row in zip(range(10, 61, 10), late, strict=True):
        own.log_rows(row)
        set_mtime(save_file_at(project / "out", step, name="last.pt", size=8), START + step + 0.5)
        report = tend(project / "out", guard=True, **KEEP)
        assert step > 10 or not report.problems
    assert cli("resume", project / "out", "--best", "--json").json["step"] == 20


# Stores that cannot be read


def overwrite(own):
    own.file.write_bytes(b"something else\n" * 400)


@pytest.mark.parametrize(
    "tracker, harm, words",
    [
        (Wandb, lambda own: flip_bit(own.file, offset=own.file.stat().st_size - 100), "is damaged at byte"),
        (Wandb, lambda own: flip_bit(own.file, offset=30), "is damaged at byte 7"),
        (Wandb, overwrite, "does not begin like a W&B log"),
        (Wandb, lambda own: os.truncate(own.file, 3 << 30), "is larger than"),
        (Wandb, lambda own: own.write(50, nested(2, nested(1, nested(2, b"x") + b"\x28\x01"))), "in a form"),
        (MlflowFiles, overwrite, "is damaged at byte 0"),
        (MlflowFiles, lambda own: (own.named / "meta.yaml").write_text("?"), "no start time"),
        (MlflowDatabase, overwrite, "not a database"),
        (MlflowDatabase, lambda own: os.truncate(own.file, 8192), "malformed"),
        (MlflowDatabase, lambda own: own.execute("DROP TABLE metrics", ()), "no such table"),
        (MlflowDatabase, lambda own: own.execute("UPDATE metrics SET value = 'x'", ()), "row 1 of `metrics`"),
        (MlflowDatabase, lambda own: (own.file.unlink(), os.mkfifo(own.file)), "not an ordinary file"),
    ],
)
def test_a_damaged_or_unknown_store_is_named_and_nothing_is_deleted(project, tracker, harm, words):
    harm(tracker(project, config=OUT).log_rows(CURVE))
    assert_all_kept(write_saves(project / "out", *ALL), words)


@each_tracker
@pytest.mark.parametrize("limit, words", [("LOG_SCALARS", "logged scalars"), ("TRACKER_RUNS", "than 1 runs")])
def test_a_store_past_a_limit_is_refused(project, tracker, monkeypatch, limit, words):
    monkeypatch.setattr(limits, limit, 1)
    tracker(project, config=OUT).log_rows(CURVE), tracker(project, "b", {"output_dir": "other"})
    assert_all_kept(write_saves(project / "out", *ALL), words)


def test_a_query_without_an_end_is_stopped(project, monkeypatch):
    monkeypatch.setattr(limits, "DATABASE_WAIT_S", 0.2)
    endless = (
        "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x FROM n) SELECT x AS rowid, x AS run_uuid FROM n"
    )
    (own := MlflowDatabase(project)).execute("DROP TABLE metrics", ())
    own.execute(f"CREATE VIEW metrics AS {endless}", ())
    assert_all_kept(write_saves(project / "out", *ALL), "interrupted")


@pytest.mark.parametrize("tracker", [Wandb, MlflowFiles])
@pytest.mark.parametrize("padding", [0, 70_000])
def test_a_log_that_was_cut_keeps_the_saves_whose_rows_it_lost(project, tracker, padding):
    own = tracker(project, config=OUT).log_rows("10:0.75 20:0.5 30:0.25")
    os.truncate(own.file, own.file.stat().st_size - 3)
    append(own.file, bytes(padding))
    tend(run := write_saves(project / "out", *ALL), **KEEP)
    assert steps_in(run) == [20, 30, 40]


@each_tracker
def test_a_store_that_is_replaced_is_read_afresh(project, tracker):
    own = tracker(project, config=OUT).log_rows("10:1 20:2 30:3")
    daemon = reconciler_of(run := write_saves(project / "out", *ALL), prune="never", **KEEP)
    settle(daemon)
    shutil.rmtree(own.store) if own.store.is_dir() else own.store.unlink()
    tracker(project, config=OUT).log_rows(CURVE)
    settle(daemon), daemon.close()
    assert json.loads((run / ".ckptd/index.json").read_text())["best"] == "step_20.pt"


def test_a_damaged_store_does_not_stop_a_run_that_has_its_scores_elsewhere(project):
    overwrite(MlflowDatabase(project))
    write_log(project / "out", rows("10:0.75 20:0.25 40:1"))
    assert_best_kept(write_saves(project / "out", *ALL))


# Leaving the trainer alone


@pytest.mark.parametrize("is_open", [False, True])
def test_a_write_ahead_log_is_read_and_none_is_made(project, is_open):
    own = MlflowDatabase(project, config=OUT)
    with closing(sqlite3.connect(own.store)) as trainer:
        trainer.execute("PRAGMA journal_mode = WAL"), trainer.execute("SELECT * FROM runs").fetchall()
        own.log_rows(CURVE)
        if not is_open:
            trainer.close()
        run, before = write_saves(project / "out", *ALL), sorted(os.listdir(project))
        found = spawn("ls", run, "--json").json["runs"][0]["checkpoints"]
        assert [save["metrics"]["val_loss"] for save in found] == [1, 0.5, 0.25, 0.75]
        assert sorted(os.listdir(project)) == before


def test_a_database_is_read_although_a_writer_has_locked_it(project):
    own = MlflowDatabase(project, config=OUT).log_rows(CURVE)
    hold = (
        f"import sqlite3; (c := sqlite3.connect('{own.store}')).execute('BEGIN EXCLUSIVE'); print(); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        found = spawn("ls", write_saves(project / "out", *ALL), "--json").json["runs"][0]["checkpoints"]
        writer.communicate(b"\n")
    assert [save["metrics"]["val_loss"] for save in found] == [1, 0.5, 0.25, 0.75]


def test_a_commit_that_was_cut_off_gives_no_score(project):
    own = MlflowDatabase(project, config=OUT).log_rows(CURVE)
    (journal := project / "mlflow.db-journal").write_bytes(b"\xd9\xd5\x05\xf9")
    set_mtime(journal, START)
    (problem,) = spawn("ls", write_saves(project / "out", *ALL), "--json", "--keep-latest", "1",
                       "--metric", "val_loss:min").json["problems"]  # fmt: skip
    assert f"{own.store} was left in the middle of a write" in problem["message"]


def test_the_daemon_does_not_wake_at_each_row(project):
    hints = []
    watcher = Watcher(hints.append)
    for kind in (FileCreatedEvent, FileDeletedEvent, FileClosedEvent):
        for name in ("mlflow.db-journal", "mlflow.db", f"mlruns/0/{'a' * 32}/metrics/val/loss", "step_1.pt"):
            watcher.on_any_event(kind(str(project / name)))
    watcher.close()
    assert set(hints) == {project / "step_1.pt"}


@each_tracker
def test_ls_and_why_say_where_each_score_came_from(project, tracker):
    own = tracker(project, config=OUT).log_rows(CURVE)
    run = write_saves(project / "out", *ALL)
    cli("score", run / "step_40.pt", "val_loss=2")
    lines = cli("ls", run).out.splitlines()
    assert "val_loss of step_40.pt is from `ckptd score`" in lines
    assert any(
        line.startswith("val_loss of step_10.pt") and line.endswith(f"run {own.named}") for line in lines
    )
    assert re.search(
        rf"val_loss 0.25, from the \S+ run {re.escape(str(own.named))}", cli("why", run / "step_20.pt").out
    )
    assert listed(run)["checkpoints"][1]["score_sources"]["val_loss"].endswith(str(own.named))
