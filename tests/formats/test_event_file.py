"""The reader of TensorBoard event files."""

import itertools
import math
import os
import tracemalloc

import pytest
from support.events import (
    append,
    double,
    event,
    header,
    image,
    nested,
    plain,
    record,
    restart,
    rows,
    scalar,
    write_log,
)
from support.processes import ROOT

from ckptd.formats import limits
from ckptd.formats.defects import OverLimit
from ckptd.formats.event_file import EventFile

RECORDS = [header(), *(scalar("loss", step, 1 / step) for step in (1, 2, 128, 256))]
ENDS = list(itertools.accumulate(map(len, RECORDS)))
ROWS = [("loss", step, 1 / step) for step in (1, 2, 128, 256)]
LONG = limits.EVENT_BLOCK_BYTES + 1


def scalars(file):
    file.update()
    curves = (curve for launch in file.launches for curve in launch.curves.items())
    return [(tag, *row) for tag, curve in curves for row in zip(curve.steps, curve.values, strict=True)]


@pytest.fixture
def path(tmp_path):
    return write_log(tmp_path)


def test_every_truncation_gives_the_whole_records_and_the_rest_follows_once_it_is_written(path):
    content = b"".join(RECORDS)
    for size in range(len(content)):
        path.write_bytes(content[:size])
        file = EventFile(path)
        assert scalars(file) == ROWS[: sum(end <= size for end in ENDS[1:])]
        append(path, content[size:])
        assert scalars(file) == ROWS and file.launches[0].damaged_at is None


def test_every_flipped_bit_costs_just_its_record_and_is_reported(path):
    content = b"".join(RECORDS)
    with path.open("r+b", buffering=0) as stream:
        for at, bit in itertools.product(range(len(content)), range(8)):
            os.pwrite(stream.fileno(), content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :], 0)
            hit, file = sum(end <= at for end in ENDS), EventFile(path)
            assert scalars(file) == [row for number, row in enumerate(ROWS, 1) if number != hit]
            assert file.launches[0].damaged_at == [0, *ENDS][hit]


def test_rows_are_found_after_a_long_hole_and_in_it_once_it_is_filled(path):
    path.write_bytes(RECORDS[0] + bytes(2 * LONG) + RECORDS[2])
    assert scalars(EventFile(path)) == ROWS[1:2]
    padding = rows("1:1", "other") * 10
    path.write_bytes(padding + bytes(len(RECORDS[1])) + padding + RECORDS[2])
    assert scalars(file := EventFile(path, "loss".__eq__)) == ROWS[1:2]
    path.write_bytes(padding + RECORDS[1] + padding + RECORDS[2] + RECORDS[3])
    assert scalars(file) == ROWS[:3] and file.launches[0].damaged_at is None


def test_a_growing_file_is_not_read_again(path, monkeypatch):
    append(path, b"".join(scalar("loss", step, 0.5) for step in range(1000)))
    assert len(scalars(file := EventFile(path))) == 1000
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: sizes.append(size) or pread(fd, size, at))
    assert not file.update() and not sizes
    append(path, scalar("loss", 1000, 0.25))
    assert scalars(file)[1000:] == [("loss", 1000, 0.25)] and sum(sizes) < 1200


@pytest.mark.parametrize("history", ["1:2", "1:2 2:3", "1:2 2:3 3:4"], ids=["shorter", "as long", "longer"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_replaced_file_is_read_afresh(path, history, in_place):
    append(path, rows("1:0.5 2:0.5"))
    assert len(scalars(file := EventFile(path))) == 2
    new, changed = path if in_place else path.with_name("new"), path.stat().st_ctime_ns
    while not new.exists() or new.stat().st_ctime_ns == changed:
        new.write_bytes(header() + rows(history, "new_loss"))
    new.rename(path)
    assert scalars(file) == [("new_loss", n, n + 1) for n in range(1, len(history.split()) + 1)]


def test_doubles_large_steps_and_nan_are_kept_exactly(path):
    append(
        path, scalar("a", 1, 0.5) + event(2, 1 << 40, nested(5, double("a", 0.1))) + scalar("b", 0, math.nan)
    )
    *exact, (_, step, value) = scalars(EventFile(path))
    assert exact == [("a", 1, 0.5), ("a", 1 << 40, 0.1)] and step == 0 and math.isnan(value)


def test_a_file_that_tensorflow_wrote():
    """It has three scalars, a histogram and a text from `tf.summary`."""
    found = scalars(EventFile(ROOT / "tests/fixtures/tensorflow.tfevents"))
    assert found == [("epoch_loss", 1, 0.75), ("epoch_loss", 2, 0.25), ("epoch_loss", 3, 0.5)]


def test_a_scalar_that_shares_a_long_record_is_read_only_if_all_of_that_is_sound(path):
    merged = event(1, 1, nested(5, image(LONG) + plain("loss", 1)))
    path.write_bytes(merged + RECORDS[2])
    assert scalars(EventFile(path)) == ROWS[:2]
    path.write_bytes(merged[:999] + b"\0" + merged[1000:] + RECORDS[2])
    assert scalars(file := EventFile(path)) == ROWS[1:2] and file.launches[0].damaged_at == 0


def test_memory_grows_neither_with_images_nor_by_more_than_14_bytes_a_scalar(path):
    append(path, event(1, 1, nested(5, image(4 * LONG))))
    append(path, b"".join(scalar("loss", step, 0.5) for step in range(5000)))
    file = EventFile(path)
    tracemalloc.start()
    file.update()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert file.scalars == 5000 and kept < 14 * 5000 and peak < 3 * LONG


def test_a_restart_within_a_file_begins_a_launch(path):
    append(path, rows("1:1 2:1") + restart(5, 2) + rows("2:3", delay=5))
    assert scalars(file := EventFile(path)) == [("val_loss", 1, 1), ("val_loss", 2, 1), ("val_loss", 2, 3)]
    assert [launch.purge_step for launch in file.launches] == [None, 2]


def test_a_record_with_a_sound_crc_and_no_sense_counts_as_damage(path):
    append(path, record(b"\x2a\x7f") + RECORDS[1])
    assert scalars(file := EventFile(path)) == ROWS[:1] and file.launches[0].damaged_at == ENDS[0]


def test_a_file_past_a_limit_is_refused(path, monkeypatch):
    append(path, rows("1:1", "a") + rows("1:1", "b") + rows("1:1", "c"))
    with pytest.raises(OverLimit, match="logged scalars"):
        EventFile(path).update(most_scalars=2)
    monkeypatch.setattr(limits, "LOG_TAGS", 2)
    with pytest.raises(OverLimit, match="more than 2 tags"):
        EventFile(path).update()
