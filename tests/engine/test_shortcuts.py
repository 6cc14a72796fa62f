"""Each way of saving time gives the answer of the long way."""

import json
import os
import pickle
import random
import shutil
import time

import pytest
import torch
from safetensors.torch import save_file
from support.driving import cli, reconciler_of, resumed, settle, tend
from support.saves import (
    assert_same_bits,
    flip_bit,
    save_file_at,
    save_folder_at,
    state_at,
    steps_in,
    write_run,
)

from ckptd.discover import cached_items
from ckptd.engine import volume
from ckptd.export import writer
from ckptd.formats.arrays import TensorReader
from ckptd.formats.detect import read_contents
from ckptd.formats.roles import tensors_by_path
from ckptd.formats.torch_pickle import TorchPickle
from ckptd.resume.query import Query
from ckptd.store import documents
from ckptd.store.usage import bytes_under


def probed_in(run):
    return sum('"reading": {' in path.read_text() for path in run.glob(".ckptd/saves/*.json"))


def test_a_first_resume_opens_only_the_last_few_saves(run):
    write_run(run, " ".join(map(str, range(1, 30))) + " 30:torn", size=8)
    assert (resumed(run), probed_in(run)) == ("step_29.pt", 6)


@pytest.mark.parametrize("seed", range(12))
def test_it_chooses_what_opening_every_save_would(tmp_path, monkeypatch, seed):
    rng, answers = random.Random(seed), []
    size, marks = 64, [""] * 9 + [":torn", ":nan", ":flip", ":weights"]
    for step in range(1, rng.randint(8, 14)):
        size = rng.choice([size] * 9 + [32, 64])
        write_run(tmp_path / "few", f"{step}{rng.choice(marks)}", save_folder_at, size=size)
    shutil.copytree(tmp_path / "few", tmp_path / "all")
    for name in ("few", "all"):
        result = cli("resume", tmp_path / name)
        answers.append((result.code, os.path.basename(result.out)))
        monkeypatch.setattr(Query, "prober", property(lambda query: query.reader))
    assert answers[0] == answers[1]


def test_a_budget_counts_what_a_new_walk_would_after_each_change(run):
    rng, others = random.Random(0), run.parent / "data"
    daemon = reconciler_of(write_run(run, "1").parent, latest=9, disk__budget="1GB", guard=True)
    settle(daemon)
    for step in range(2, 25):
        path = others / str(rng.randrange(3)) / f"{rng.randrange(3)}.dat"
        if step % 3 == 0:
            path = save_folder_at(run, step, size=8)
        elif step % 4 == 0 and path.parent.exists():
            shutil.rmtree(path := path.parent)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bytes(rng.randrange(50_000)))
        settle(daemon, [path, *(folder for folder in path.parents[:2] if folder.is_relative_to(others))])
        assert settle(daemon, [run]).volumes[0].budget_used == bytes_under([run.parent])


def test_a_large_cache_of_numbered_files_is_left_unopened_unless_a_model_is_among_them(run, monkeypatch):
    monkeypatch.setattr(cached_items, "_FEWEST", 20)
    run.mkdir(parents=True)
    for number in range(30):
        torch.save({"features": torch.ones(4)}, run / f"{number:06}.pt")
    assert len(cached_items.cached_items(run, dict.fromkeys(os.listdir(run), "file"))) >= 23
    assert cli("resume", run).code == 3
    torch.save(state_at(15), run / "000015.pt")
    assert cli("resume", run).code != 3


def test_saves_that_were_rotated_away_leave_few_records_and_are_known_when_they_return(run, tmp_path):
    tend(write_run(run, " ".join(map(str, range(1, 31))), size=8))
    first = shutil.copyfile(run / "step_1.pt", tmp_path / "first")
    for step in range(1, 30):
        (run / f"step_{step}.pt").unlink()
    tend(run)
    assert len(os.listdir(run / ".ckptd/saves")) == 30, "they may only have been moved away for a moment"
    time.sleep(0.02)
    tend(write_run(run, "31", size=8))
    assert len(os.listdir(run / ".ckptd/saves")) == 22
    shutil.copyfile(first, run / "step_1.pt")
    assert resumed(run) == "step_31.pt"


def test_quiet_runs_take_turns_and_are_listed_again_before_anything_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(volume, "_ALWAYS_LISTED", 2)
    runs = [write_run(tmp_path / name, "1 2", size=8) for name in "abcd"]
    daemon = reconciler_of(tmp_path, latest=1, export="none", disk__budget="1MB")
    settle(daemon), settle(daemon)

    def listed_by_a_full_scan():
        settle(daemon)
        return {
            path
            for path, watched in daemon.volume.catalog.runs.items()
            if watched.listed_at >= daemon.volume.scanned_at
        }

    turns = [listed_by_a_full_scan() for _ in runs]
    assert all(len(turn) == 1 for turn in turns) and set().union(*turns) == set(runs)
    save_file_at(runs[0], 3, size=8), cli("pin", runs[1] / "step_1.pt")
    assert listed_by_a_full_scan() >= set(runs[:2]), "a new name shows at once"
    for run in runs[2:]:
        flip_bit(run / "step_2.pt")
    (tmp_path / "filler").write_bytes(bytes(2_000_000))
    settle(daemon)
    assert [steps_in(run) for run in runs] == [[3], [1, 2], [1, 2], [1, 2]]


def test_a_status_is_encoded_alike_with_and_without_the_last_one(tmp_path):
    daemon, encoder = reconciler_of(tmp_path, export="none", guard=False), documents.QuickEncoder()
    for name, steps in (("a", "1"), ("a", ""), ("b", "1 2"), ("a", "2:flip"), (os.fsdecode(b"\xff"), "1")):
        write_run(tmp_path / name, steps, size=8)
        settle(daemon)
        assert encoder.encode(daemon.report) == documents.encode(daemon.report)
    assert len(daemon.report.runs) == 3


def test_tensors_are_parsed_alike_with_and_without_the_shortcut(tmp_path, monkeypatch):
    rng, tensors = random.Random(0), {}
    for number in range(400):
        shape = [
            rng.choice([0, 1, 2, 3, 300]) if axis == 0 else rng.randint(1, 2)
            for axis in range(rng.randrange(10))
        ]
        made = torch.zeros(
            shape, dtype=rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.uint16])
        )
        views = [
            made,
            made.flatten()[1:],
            made.t() if len(shape) == 2 else made,
            *list(tensors.values())[-1:],
        ]
        tensors[f"t{number}"] = rng.choice(views)
    torch.save(tensors, tmp_path / "a.pt")

    def parsed():
        found = tensors_by_path(read_contents(tmp_path / "a.pt").tree).items()
        return {
            name: (t.dtype, t.shape, t.stride, t.start, t.record.offset, t.record.size) for name, t in found
        }

    quick = parsed()
    monkeypatch.setattr(TorchPickle, "read_quickly", TorchPickle.read)
    assert quick == parsed() and [outcome[1] for outcome in quick.values()] == [
        t.shape for t in tensors.values()
    ]


def test_blocks_with_many_small_tensors_are_checked_like_those_around_them(tmp_path):
    large = {name: torch.ones(5_000_000) for name in ("first", "second", "last")}
    small = {f"{number}.weight": torch.full([9], float(number)) for number in range(700)}
    weights = {"first": large["first"], "second": large["second"]} | small | large
    torch.save(weights, path := tmp_path / "model.pt")
    assert_same_bits(cli("export", path, "-o", tmp_path / "out").path, weights)
    tensors = tensors_by_path(read_contents(path).tree)
    for name in ("first", "350.weight", "last"):
        record = tensors[name].record
        flip_bit(path, offset=record.offset)
        assert f"the CRC fails for {record.name}\n" in cli("verify", path).out + "\n"
        flip_bit(path, offset=record.offset)
    small["350.weight"][3] = large["last"][-1] = torch.nan
    torch.save(weights, path)
    assert "350.weight has 1 NaN (one of 2 such tensors)" in cli("verify", path).out


@pytest.mark.parametrize("named", ["", "step_1.pt"])
def test_an_export_reads_plain_weights_only_while_it_verifies_them(run, tmp_path, monkeypatch, named):
    save_file_at(run, 1, size=1_300_000)
    monkeypatch.setattr(TensorReader, "read", None)
    assert_same_bits(
        cli("export", run / named, "-o", tmp_path / "out").path, state_at(1, size=1_300_000)["model"]
    )


def test_nothing_is_published_of_a_save_that_fails_while_it_is_being_written(run, tmp_path):
    write_run(run, "1 2:flip")
    assert (
        cli("export", run / "step_2.pt", "-o", tmp_path / "out").code == 4 and not (tmp_path / "out").exists()
    )
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, state_at(1)["model"])


def test_a_transposed_matrix_is_the_same_when_it_goes_in_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_TILE_COLUMNS", 7)
    monkeypatch.setattr(writer, "_TILE_HEIGHT_BYTES", 20)
    weights = {"a.weight": torch.randn(30, 9000)[2:, 3:20].t(), "b.weight": torch.randn(16, 12).half().t()}
    torch.save(weights, tmp_path / "model.pt")
    assert_same_bits(cli("export", tmp_path / "model.pt", "-o", tmp_path / "out").path, weights)


def test_converting_an_abandoned_save_does_not_undo_the_rollback(run):
    for step in (50, 100, 60, 70, 80):
        tend(write_run(run, str(step), save_folder_at, size=8))
        time.sleep(0.02)
    save_file(state_at(100, size=8)["model"], run / "step_100/model.safetensors")
    tend(run, latest=2)
    assert (resumed(run), steps_in(run)) == ("step_80", [70, 80, 100])


def test_the_small_files_of_very_many_saves_are_not_taken_for_a_cache(run, monkeypatch):
    monkeypatch.setattr(cached_items, "_FEWEST", 20)
    for step in range(1, 31):
        save_file_at(run, step, name="{}.pt", size=8)
        (run / f"{step}.json").write_text(json.dumps({"loss": abs(step - 15) + 1, "step": step}))
    tend(run, latest=1, metric="loss:min")
    assert sorted(path.name for path in run.glob("[0-9]*")) == ["15.json", "15.pt", "30.json", "30.pt"]


def test_very_many_files_of_an_unknown_format_still_stop_a_first_start(run, monkeypatch):
    run.mkdir(parents=True)
    for step in range(1, 31):
        (run / f"{step}.pkl").write_bytes(pickle.dumps({"theta": [0.1] * 50, "step": step}))
    assert cli("resume", run).code == 4
    monkeypatch.setattr(cached_items, "_FEWEST", 20)
    assert cli("resume", run).code == 4


def test_an_abandoned_save_that_was_moved_away_with_many_others_stays_abandoned(run, tmp_path):
    tend(write_run(run, "10 " + " ".join(map(str, range(1000, 1030))), size=8))
    for path in run.glob("step_1???.pt"):
        path.rename(tmp_path / path.name)
    for step in ("", "20", "30"):
        tend(write_run(run, step, size=8))
        time.sleep(0.02)
    (tmp_path / "step_1000.pt").rename(run / "step_1000.pt")
    assert resumed(run) == "step_30.pt"


@pytest.mark.parametrize("factor", [1, 1e6])
def test_a_first_resume_warns_of_a_divergence_among_the_saves_that_it_opens(run, factor):
    write_run(run, " ".join(f"{step}:1.0" for step in range(1, 12)) + f" 12:{factor}", size=8)
    assert ("suspect" in cli("resume", run).err) == (factor > 1)
