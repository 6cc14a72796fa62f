"""A wrong rule can be taken back for a day, and no run grows because of that."""

import errno
import os
import time

import pytest
import torch
from support.driving import cli, codes, index_of, listed, resumed, spawn, tend
from support.processes import on_small_disk
from support.saves import flip_bit, save_folder_at, set_mtime, snapshot, state_at, steps_in, write_run

from ckptd.store import trash
from ckptd.store.usage import bytes_under

PLAIN = {"export": "none"}


def in_trash(run):
    return sorted(trashed["step"] for trashed in listed(run)["trash"])


def hours_later(monkeypatch, hours):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + hours * 3600)


def save_weights(run, *steps):
    """Nothing but their names says that these are a series."""
    run.mkdir(parents=True, exist_ok=True)
    for step in steps:
        torch.save(state_at(step)["model"], run / f"model_step_{step}.pt")
    return run


@pytest.mark.parametrize("save", [None, save_folder_at])
def test_a_wrong_rule_is_taken_back(run, save, monkeypatch):
    write_run(run, "1:0.1 2:0.5 3:0.4 4:0.6", *filter(None, [save]))
    before, latest = snapshot(run), resumed(run)
    tend(run, latest=1)
    assert (steps_in(run), in_trash(run)) == ([4], [1, 2, 3])
    assert "`ckptd undelete` brings it back" in cli("resume", run, "--best", "--metric", "loss:min").err
    assert cli("undelete", run).code == 0 and snapshot(run) == before
    assert [save["state"] for save in index_of(run)["checkpoints"]] == ["good"] * 4
    assert resumed(run) == index_of(run)["resume"] == latest

    hours_later(monkeypatch, 23)
    assert codes(tend(run, latest=1)) == set() and steps_in(run) == [1, 2, 3, 4]
    hours_later(monkeypatch, 2)
    tend(run, latest=1)
    assert steps_in(run) == [4]


def test_one_save_comes_back_by_its_step_or_its_path(run):
    tend(write_run(run, "1 2 3 4"), latest=1)
    assert "ckptd undelete" in cli("why", run / "step_2.pt").out
    assert cli("undelete", run.parent, "--step", 1).code == cli("undelete", run / "step_3.pt").code == 0
    assert (steps_in(run), in_trash(run)) == ([1, 3, 4], [2])
    refusal = cli("undelete", run, "--step", 7)
    assert refusal.code == 3 and "step_2.pt" in refusal.err and steps_in(run) == [1, 3, 4]


def test_a_score_and_a_rejection_come_back_too(run):
    write_run(run, "1 2 3")
    cli("score", run / "step_1.pt", "acc=0.9"), cli("reject", run / "step_2.pt")
    tend(run, latest=1)
    cli("undelete", run)
    found = {save["step"]: (save["metrics"], save["rejected"]) for save in listed(run)["checkpoints"]}
    assert found == {1: ({"acc": 0.9}, False), 2: ({}, True), 3: ({}, False)}


def test_what_comes_back_is_verified_and_overwrites_nothing(run):
    tend(write_run(run, "1 2 3"), latest=1)
    flip_bit(min(run.glob(".ckptd/trash/*/fgrc_1.cg")).rename(run / ".moved.pt"), keep_mtime=True)
    (run / ".moved.pt").rename(min(run.glob(".ckptd/trash/*")) / "fgrc_1.cg")
    (run / "step_2.pt").write_text("another")
    result = cli("undelete", run)
    assert result.code == 4 and "step_1.pt is back, but is corrupt" in result.err
    assert (run / "step_2.pt").read_text() == "another" and in_trash(run) == [2]


def test_an_abandoned_branch_comes_back_as_abandoned(run):
    for history in ("10 20 30 40", "15"):
        tend(write_run(run, history))
    tend(run, latest=1)
    assert cli("undelete", run).code == 0 and steps_in(run) == [10, 15, 20, 30, 40]
    assert resumed(run) == "step_15.pt"


def test_a_rejection_by_step_covers_the_saves_in_the_trash(run):
    tend(write_run(run, "1 2 3 4 5"), latest=1)
    assert "the trash has earlier saves" in cli("reject", run, "--after", 2).err
    assert cli("undelete", run).code == 0 and resumed(run) == "step_2.pt"


def test_a_save_that_was_cut_short_in_the_trash_moves_no_resume_point(run):
    tend(write_run(run, "1 2 3 4 5"), latest=2)
    os.truncate(next(run.glob(".ckptd/trash/*/fgrc_3.cg")), 999)
    assert cli("undelete", run).code == 4 and resumed(run) == "step_5.pt"


def test_a_rule_that_comes_back_is_a_new_one(run):
    tend(write_run(run, "1 2"), latest=1)
    tend(write_run(run, "3 4"), latest=20)
    tend(run, latest=1)
    assert in_trash(run) == [2, 3]


def test_the_best_leaves_the_trash_last_and_stops_a_retirement(run, tmp_path):
    tend(write_run(run, "1:0.1 2:0.5 3:0.5 4:0.5"), latest=1)
    write_run(run, "5:0.5 6:0.5")
    shown = {trashed["step"]: trashed["plan"] for trashed in listed(run, "--keep-latest", 1)["trash"]}
    tend(run, latest=1)
    assert shown == {1: "keep", 2: "delete", 3: "delete"} and in_trash(run) == [1]
    refusal = cli("retire", run, "-o", tmp_path / "out", "--idle", 0, "--yes")
    assert refusal.code == 2 and "step_1.pt, is in the trash" in refusal.err


def test_saves_that_grow_a_little_push_out_one_each(run):
    for step in range(1, 13):
        run.mkdir(parents=True, exist_ok=True)
        torch.save(state_at(step) | {"log": "x" * 64 * step}, run / f"step_{step}.pt")
        if step >= 8:
            tend(run, latest=1)
    assert len(in_trash(run)) == 2


def test_no_preview_promises_the_trash_where_the_room_is_needed(run):
    flags = ("--settle", "0", "--keep-latest", 1, "--budget", "1MB", "--set", "prune=always")
    assert "the trash would" not in cli("ls", write_run(run, "1 2 3", size=100_000), *flags).out


def test_a_save_whose_record_is_lost_still_comes_back(run):
    tend(write_run(run, "1 2"), latest=1)
    next(run.glob(".ckptd/trash/*/.record.json")).write_text("")
    assert cli("undelete", run).code == 0 and (steps_in(run), resumed(run)) == ([1, 2], "step_2.pt")


@pytest.mark.parametrize("within_one_tick", [False, True])
def test_only_the_first_pruning_under_each_rule_is_kept(run, within_one_tick):
    write_run(run, "1 2 3 4 5 6")
    if within_one_tick:
        set_mtime(run, time.time() - 1)
    tend(run, latest=3)
    tend(write_run(run, "7"), latest=3)
    assert (steps_in(run), in_trash(run)) == ([5, 6, 7], [2, 3])
    tend(run, latest=1)
    assert (steps_in(run), in_trash(run)) == ([7], [2, 3, 5, 6])


def test_a_first_pruning_that_takes_several_passes_is_kept_whole(run):
    cli("resume", write_run(run, "1 2 3 4") / "step_2.pt", "--hold", "0")
    cli("pin", run / "step_2.pt")
    tend(run, latest=1)
    cli("unpin", run / "step_2.pt")
    tend(run, latest=1)
    assert in_trash(run) == [1, 2, 3]


def test_each_deletion_by_a_name_alone_is_kept(run):
    for step in range(1, 6):
        tend(save_weights(run, step), latest=1)
        assert in_trash(run) == [step - 1][: step - 1]


@pytest.mark.parametrize(
    "save", [save_weights, lambda run, *steps: write_run(run, " ".join(map(str, steps)))]
)
def test_a_live_run_does_not_grow(run, save):
    def size():
        return sum(file.stat().st_size for file in run.rglob("*") if file.suffix in (".pt", ".cg"))

    before = save(run, *range(11, 16)) and size()
    for step in range(16, 26):
        tend(run, latest=2, guard=False, **PLAIN)
        assert size() <= before
        save(run, step)


def test_the_trash_is_emptied_after_a_day_unless_deletion_is_off(run, monkeypatch):
    tend(write_run(run, "1 2"), latest=1)
    hours_later(monkeypatch, 23)
    tend(run, latest=1)
    hours_later(monkeypatch, 2)
    tend(run, latest=1, prune="never")
    (run / ".ckptd-pause").touch()
    tend(run, latest=1)
    assert in_trash(run) == [1]
    (run / ".ckptd-pause").unlink()
    tend(run)
    assert in_trash(run) == [] and cli("undelete", run).code == 3


@pytest.mark.integration
def test_the_command_says_how_to_free_the_room_now(run):
    log = spawn("run", write_run(run, "1 2 3"), "--once", "--settle", "0", "--keep-latest", 1).err
    assert "holds 2 saves" in log and "`--set trash=0s`" in log
    assert spawn("run", run, "--once", "--set", "trash=0s").code == 0
    assert in_trash(run) == [] and bytes_under([run / ".ckptd/trash"]) < 10_000


def test_the_best_copy_by_an_earlier_rule_comes_back(run):
    for word in ("1:0.1", "2:0.5", "3:0.6"):
        tend(write_run(run, word, name="last.pt"), metric="loss:min", best=2)
    tend(run, metric="loss:min", best=1)
    assert cli("undelete", run).code == 0
    tend(run, metric="loss:min", best=1)
    assert {row["step"]: row["state"] for row in listed(run)["checkpoints"]} == dict.fromkeys(
        (1, 2, 3), "good"
    )
    assert cli("resume", run, "--best", "--metric", "loss:min", "--json").json["step"] == 1


def test_for_room_the_trash_goes_first_then_exports_and_only_then_saves(run):
    size = (write_run(run, "1 2 3 4 5", size=100_000) / "step_1.pt").stat().st_size
    tend(run, latest=3, guard=False)

    def left_within(saves):
        tend(run, latest=1, guard=False, disk__budget=f"{int((saves + 1) * size)}B")  # one more is reserved
        return in_trash(run), bool(index_of(run)["weights"]), steps_in(run)

    assert left_within(4.9) == ([2], True, [3, 4, 5])
    assert left_within(3.9) == ([], True, [3, 4, 5])
    assert left_within(3.3) == ([], False, [3, 4, 5])
    assert left_within(2.3) == ([], False, [4, 5])


def test_a_disk_that_is_nearly_full_empties_the_trash_without_a_threshold(run):
    def scenario():
        tend(write_run(run, "1 2 3 4 5 6", size=20_000), latest=1, **PLAIN)
        assert in_trash(run) == [1, 2, 3, 4, 5]
        disk = os.statvfs(run)
        (run.parent / "other").write_bytes(bytes(disk.f_bavail * disk.f_frsize - 200_000))
        assert codes(tend(run, latest=1, **PLAIN)) == set() and in_trash(run) == [4, 5]

    on_small_disk(run.parent, "size=4m", scenario)


def test_under_a_quota_that_is_used_up_a_deletion_frees_its_room(run, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(trash.StoredSave, "of", refuse)
    tend(write_run(run, "1 2"), latest=1)
    assert (steps_in(run), in_trash(run)) == ([2], [])


def test_old_copies_that_wait_for_a_mirror_give_way_to_a_new_one(run, tmp_path):
    def scenario():
        for step in range(1, 7):
            write_run(run, str(step), name="last.pt", size=50_000)
            tend(run, guard=True, mirror__to=str(tmp_path / "absent"), **PLAIN)
        os.truncate(run / "last.pt", 9999)
        assert cli("resume", run, "--json").json["step"] == 6

    on_small_disk(run.parent, "size=2m", scenario)
