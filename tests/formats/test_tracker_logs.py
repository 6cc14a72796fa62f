"""The readers of W&B's and MLflow's files, as those grow."""

import multiprocessing
import os
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from runs.tracked import error_at
from support.events import append, nested
from support.trackers import MlflowDatabase, MlflowFiles, Wandb, chunked, history, items

from ckptd.formats import limits
from ckptd.formats.defects import Defect, OverLimit
from ckptd.formats.mlflow_metrics import MetricFolder, MetricTable
from ckptd.formats.sqlite_file import SqliteFile
from ckptd.formats.wandb_log import WandbLog, read_head


def rows_of(log):
    curves = log.launches[0].curves
    return {tag: list(zip(curve.steps, curve.values, strict=True)) for tag, curve in curves.items()}


def read(path):
    (log := WandbLog(path)).update()
    return rows_of(log)


def test_a_log_of_the_real_package():
    path = Path(__file__).parents[1] / "fixtures/run.wandb"  # from runs/tracked.py
    assert read(path)["val_error"] == [(step, error_at(step, 3)) for step in range(4, 33, 4)]
    assert read_head(str(path)).config["output_dir"] == "out"


@pytest.mark.parametrize("seed", range(8))
def test_a_wandb_log_gives_the_same_rows_however_it_arrives(tmp_path, seed):
    chance, path, expected, records = random.Random(seed), Wandb(tmp_path).file, {}, []
    for step in range(1, 300):
        name, value = chance.choice(["a", "b.c", "é" * 65, "x" * 200]), chance.random()
        expected.setdefault(name, []).append((step, value))
        text = {"note": "n" * chance.choice([0, 90, 3000, 70_000 * (step % 50 == 0)])}
        records.append(history(dict(chance.sample([(name, value), *text.items()], 2)), step, step))
    data, growing = chunked(records, path.stat().st_size), WandbLog(path)
    while data:
        append(path, data[: (size := chance.choice([1, 6, 200, 9000]))])
        data = data[size:]
        growing.update()
    assert rows_of(growing) == read(path) == expected


def test_no_flipped_bit_gives_a_wrong_row_or_hides_one_before_a_later(tmp_path):
    path = Wandb(tmp_path).log_rows("1:0.5 2:0.25 3:1").file
    sound, rows = path.read_bytes(), read(path)["val_loss"]
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        try:
            found = read(path).get("val_loss", [])
        except Defect:
            continue
        assert found == rows[: len(found)] != rows


def test_only_numbers_are_scores(tmp_path):
    image = {"_type": "image-file", "width": 3}
    values = {"a": 1, "b": {"c": 2}, "d": "3", "e": True, "f": [4], "g": image, "h._type": "x", "h.size": 5}
    (own := Wandb(tmp_path)).write(1, history(values, 1, 1), history(values, 2, 2))
    assert read(own.file) == {"a": [(1, 1), (2, 1)], "b.c": [(1, 2), (2, 2)]}


def test_a_row_may_have_its_step_only_in_a_field_of_its_own(tmp_path):
    (own := Wandb(tmp_path)).write(1, nested(2, items({"a": 1, "_timestamp": 5}) + nested(2, b"\x08\x07")))
    assert read(own.file) == {"a": [(7, 1)]}


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WANDB_RECORD_BYTES", 1 << 16)
    (own := Wandb(tmp_path)).write(1, history({"a": "x" * 200_000}, 1, 1))
    with pytest.raises(OverLimit, match="has a record of more than"):
        read(own.file)


@pytest.mark.parametrize("tracker", [Wandb, MlflowFiles])
def test_only_what_a_file_has_gained_is_read(tmp_path, monkeypatch, tracker):
    own = tracker(tmp_path).log_rows(" ".join(f"{step}:0.5" for step in range(1, 500)))
    log = WandbLog(own.file) if tracker is Wandb else MetricFolder(own.named / "metrics", bool)
    log.update()
    own.log_rows("500:0.25")
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(len(data := pread(*args))) or data)
    assert log.update() and not log.update()
    assert rows_of(log)["val_loss"][-2:] == [(499, 0.5), (500, 0.25)] and sum(sizes) < 1500


def commit_in_pairs(path, run_id, count):
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        for step in range(count):
            with connection:
                rows = [(name, step, 1000, run_id, step, 0) for name in ("a" * 200, "b" * 200)]
                connection.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?)", rows)


def test_a_writer_that_never_waits_is_not_disturbed_and_its_commits_are_read_whole(tmp_path):
    own, count = MlflowDatabase(tmp_path), 400
    database = SqliteFile(own.store)
    log = MetricTable(database, own.id, object, bool)
    writer = multiprocessing.get_context("fork").Process(
        target=commit_in_pairs, args=(own.store, own.id, count)
    )
    writer.start()
    while writer.is_alive():
        log.update()
        assert database.query("SELECT count(*) % 2 FROM metrics") == [(0,)]
    log.update()
    assert writer.exitcode == 0
    assert list(rows_of(log).values()) == [[(step, step) for step in range(count)]] * 2
