"""The keep rules and the safeguards, as tables over real folders."""

import json
import os
import shutil
import time

import pytest
import torch
from support.driving import cli, codes, index_of, listed, reconciler_of, settle, spawn, tend
from support.saves import (
    assert_same_bits,
    flip_bit,
    save_file_at,
    save_folder_at,
    set_mtime,
    snapshot,
    state_at,
    steps_in,
    write_run,
)

LOSS = {"metric": "loss:min"}


@pytest.mark.parametrize(
    ("history", "policy", "kept"),
    [
        ("1 2 3", {}, "1 2 3"),
        ("1:0.1 2:0.2 3:0.3", LOSS, "1 2 3"),
        ("1 2 3 4", {"latest": 2}, "3 4"),
        ("1 2 3 4", {"latest": 2, "prune": "never"}, "1 2 3 4"),
        ("1 2 3 4", {"latest": 2, "disk__budget": "1GB"}, "1 2 3 4"),
        ("1 2 3 4", {"latest": 2, "disk__budget": "1GB", "prune": "always"}, "3 4"),
        ("1 2 3 4", {"disk__budget": "1kB"}, "1 2 3 4"),
        ("1:0.3 2:0.1 3:0.2 4:0.9", {"best": 2, **LOSS}, "2 3 4"),
        ("1:0.3 2:0.1 3:0.2 4:0.9", {"latest": 1, "metric": "LOSS:MAX"}, "2 4"),
        ("1:0.9 2:0.1 3:0.2 4:0.5", {"latest": 1, "metric": "loss:min,loss:max"}, "1 2 4"),
        ("1:0.1 2:0.1 3:0.5", {"latest": 1, **LOSS}, "2 3"),
        ("1 2:0.5 3 4:0.6 5 6", {"latest": 1, **LOSS}, "2 5 6"),
        ("1 2:0.5 3 4:0.9", {"latest": 1, "keep__unscored": True, **LOSS}, "1 2 3 4"),
        ("1 2 3", {"latest": 1, **LOSS}, "1 2 3"),
        ("1:0.1 2:0.2 3:0.3", {"latest": 1, "metric": "los:min"}, "1 2 3"),
        ("5 10 15 20 25", {"keep__every_steps": 10}, "10 20 25"),
        ("1:0.5 2:0.1:flip 3:0.6 4:0.7", {"latest": 1, **LOSS}, "1 4"),
        ("1 2 3:torn 4:flip", {"latest": 2}, "1 2 3 4"),
        ("1:torn 2:flip 3 4", {"latest": 2}, "3 4"),
        ("1 2:nan 3:nan 4:nan 5:nan", {"latest": 2}, "1 2 4 5"),
        ("1 2 3:nan 4:nan 5:nan 6:nan 7:nan 8:nan 9:nan", {"latest": 1}, "2 3 9"),
        ("1:nan 2:torn 3:flip", {"latest": 1}, "1 2 3"),
        ("1 2 3:weights 4:weights 5:weights", {"latest": 2}, "1 2 4 5"),
        ("1:0.2 2:0.1:weights 3:0.5 4:0.6", {"latest": 1, **LOSS}, "1 2 4"),
    ],
)
def test_what_a_policy_keeps(run, history, policy, kept):
    write_run(run, history)
    tend(run, **policy)
    assert steps_in(run) == list(map(int, kept.split()))


def test_rules_of_time_count_from_the_newest_save_and_not_from_now(run):
    start = (time.time() // 86400 - 30) * 86400
    for hours in (1, 5, 23, 25, 30, 49, 70, 71, 72):
        set_mtime(save_file_at(run, hours), start + hours * 3600)
    tend(run, keep__every="1d", keep__within="90min")
    assert steps_in(run) == [1, 25, 49, 71, 72]


def test_a_nan_score_does_not_rank(run):
    for step, loss in ((1, float("nan")), (2, 0.1), (3, 0.5), (4, 0.6)):
        save_file_at(run, step, loss)
    tend(run, latest=1, **LOSS)
    assert steps_in(run) == [2, 4]


def test_a_running_best_is_no_score(run):
    run.mkdir(parents=True)
    torch.save(state_at(1) | {"best_loss": 0.1, "val_loss": 0.4}, run / "step_1.pt")
    assert listed(run)["checkpoints"][0]["metrics"] == {"val_loss": 0.4}


def test_a_misspelt_metric_lists_the_names_that_were_found(run):
    write_run(run, "1:0.1 2:0.2")
    (problem,) = tend(run, latest=1, metric="los:min").problems
    assert (problem.code, problem.message) == (
        "metric-missing",
        "no save has a score called los; found: loss",
    )


def test_a_save_that_has_not_settled_justifies_no_deletion(run):
    write_run(run, "1 2 3")
    tend(run, latest=1, settle="1h")
    assert steps_in(run) == [1, 2, 3]


def test_the_plan_and_the_doctor_say_when_the_best_has_no_score_to_go_by(run):
    write_run(run, "1 2")
    flags = ["--keep-latest", "1", "--metric", "loss:min"]
    assert listed(run, *flags)["checkpoints"][1]["why"] == "the best is unknown, since scores are missing"
    assert listed(run, *flags[:2])["checkpoints"][1]["why"] == "no rule keeps it"
    assert f"FIX  {run}: its numbered saves have no scores" in cli("doctor", run, *flags).out


def test_ls_and_a_dry_run_write_nothing_and_show_the_plan_that_is_carried_out(run):
    write_run(run, "1:0.5 2:0.1 3:0.4 4:0.6 5:torn")
    flags = ["--keep-latest", "1", "--metric", "loss:min"]
    before = snapshot(run.parent, with_state=True)
    plan = {entry["step"]: (entry["plan"], entry["why"]) for entry in listed(run, *flags)["checkpoints"]}
    table = cli("run", run, "--once", "--dry-run", "--settle", "0", *flags)
    assert snapshot(run.parent, with_state=True) == before and not (run / ".ckptd").exists()
    assert plan[4] == ("keep", "resume point; latest 1 of 1") and plan[3] == (
        "delete",
        "no rule keeps it",
    )
    assert table.code == 0 and table.out.count("no rule keeps it") == 2
    tend(run, latest=1, **LOSS)
    assert (
        steps_in(run) == sorted(step for step, (action, _) in plan.items() if action == "keep") == [2, 4, 5]
    )


def test_ls_without_rules_shows_the_daemons(run):
    write_run(run, "1:0.1 2:0.2 3:0.3")
    tend(run, latest=1, disk__budget="1GB", **LOSS)
    assert [entry["plan"] for entry in listed(run)["checkpoints"]] == ["keep", "surplus", "keep"]


@pytest.mark.parametrize(
    "content", ["step_1.pt\n", "/elsewhere/run/step_1.pt", "step_1", "1\r\n", "\ufeffstep_1.pt"]
)
def test_what_a_pointer_file_names_is_kept(run, content):
    write_run(run, "1 2 3")
    (run / "latest.txt").write_text(content)
    tend(run, latest=1)
    assert steps_in(run) == [1, 3]


def test_what_any_symlink_in_the_tree_names_is_kept(run):
    write_run(run, "1 2 3 4", save_folder_at)
    (run / "best").symlink_to("step_1")
    (run.parent / "served").mkdir()
    (run.parent / "served/model.pt").symlink_to(run / "step_2/model_state_dict.pt")
    tend(run.parent, latest=1)
    assert steps_in(run) == [1, 2, 4]


def test_symlinks_that_point_out_of_the_run_are_never_followed(run, tmp_path):
    outside = write_run(tmp_path / "outside", "1 2 3", save_folder_at)
    write_run(run, "4 5", save_folder_at)
    (run / "step_1").symlink_to(outside / "step_1")
    (run / "other_run").symlink_to(outside)
    (run / "step_4/data").symlink_to(outside)
    (run / "vocab.txt").write_text("a")
    (run / "step_4/vocab.txt").symlink_to("../vocab.txt")
    before = snapshot(outside, with_state=True)
    assert codes(tend(run, latest=1)) == set()
    assert snapshot(outside, with_state=True) == before
    assert sorted(os.listdir(run)) == [".ckptd", "other_run", "step_1", "step_5", "vocab.txt"]


def test_a_state_folder_that_is_a_symlink_is_not_written_through(run, tmp_path):
    write_run(run, "1 2")
    (tmp_path / "outside").mkdir()
    (run / ".ckptd").symlink_to(tmp_path / "outside")
    assert codes(tend(run, latest=1)) == {"cannot-own"}
    assert (steps_in(run), os.listdir(tmp_path / "outside")) == ([1, 2], [])


def test_the_pause_file_stops_all_deletion_below_it(run):
    write_run(run, "1 2 3")
    (run.parent / ".ckptd-pause").touch()
    assert tend(run, latest=1).volumes[0].paused
    assert (steps_in(run), index_of(run)["resume"]) == ([1, 2, 3], "step_3.pt")
    (run.parent / ".ckptd-pause").unlink()
    tend(run, latest=1)
    assert steps_in(run) == [3]


def test_losing_the_manifests_suspends_deletion_until_the_keepers_are_verified_again(run):
    write_run(run, "1 2 3")
    tend(run)
    shutil.rmtree(run / ".ckptd")
    flip_bit(run / "step_3.pt", keep_mtime=True)
    tend(run, latest=1)
    assert steps_in(run) == [2, 3]


def test_the_first_non_finite_save_outlasts_a_copy_of_its_run(run, tmp_path):
    tend(write_run(run, "1:nan 2 3 4 5 6 7"))
    tend(copy := shutil.copytree(run, tmp_path / "copy"), latest=1)
    assert steps_in(copy) == [1, 7]


def test_keepers_are_synced_before_anything_is_deleted(run, monkeypatch):
    write_run(run, "1 2 3")
    synced, real_fsync = set(), os.fsync

    def fsync(fd):
        if (run / "step_1.pt").exists():
            synced.add(os.readlink(f"/proc/self/fd/{fd}"))
        real_fsync(fd)

    monkeypatch.setattr(os, "fsync", fsync)
    tend(run, latest=2)
    assert steps_in(run) == [2, 3] and synced >= {str(run), str(run / "step_2.pt"), str(run / "step_3.pt")}


def test_state_from_a_later_version_is_neither_trusted_nor_replaced(run):
    write_run(run, "1 2")
    tend(run)
    manifest = next((run / ".ckptd/saves").glob("*.json"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"schema": 3}))
    before = snapshot(run, with_state=True)
    assert "state-unusable" in codes(tend(run, latest=1))
    assert snapshot(run, with_state=True) == before


def test_the_archive_gets_verified_weights_before_a_save_goes(run, tmp_path):
    write_run(run, "5:0.5 10:0.6 15:0.1 20:0.7 25:0.8")
    archive_dir = tmp_path / "archive/runs/run"
    tend(
        run.parent,
        latest=1,
        best=0,
        archive__to=tmp_path / "archive",
        archive__every_steps=10,
        archive__best=1,
        **LOSS,
    )
    assert (steps_in(run), steps_in(archive_dir)) == ([25], [10, 15, 20])
    assert_same_bits(archive_dir / "step_15/model.safetensors", state_at(15)["model"])
    assert [entry["event"] for entry in cli("why", run / "step_10.pt", "--json").json["journal"]] == [
        "archived",
        "deleted",
    ]


def test_a_save_stays_if_its_archiving_fails(run, tmp_path):
    write_run(run, "1 2")
    (tmp_path / "archive").write_text("a file is in the way")
    flags = ["--once", "--settle", "0", "--keep-latest", "1", "--set", f"archive.to={tmp_path / 'archive'}"]
    result = spawn("run", run, *flags)
    assert (result.code, steps_in(run)) == (75, [1, 2]) and "archive-failed" in result.err


def test_an_archive_whose_mount_is_absent_is_not_written_to(run, tmp_path, monkeypatch):
    archive = tmp_path / "mnt/archive"
    (tmp_path / "fstab").write_text(f"# disks\nserver:/export {archive.parent} nfs defaults 0 0\n")
    with monkeypatch.context() as patch:
        patch.setattr("ckptd.store.volumes._FSTAB", tmp_path / "fstab")
        assert codes(tend(write_run(run, "1 2"), latest=1, archive__to=archive)) == {"archive-failed"}
    assert not archive.exists() and steps_in(run) == [1, 2]
    tend(run, latest=1, archive__to=archive)
    archive.rename(tmp_path / "unmounted")
    archive.mkdir()
    assert codes(tend(write_run(run, "3"), latest=1, archive__to=archive)) == {"archive-failed"}
    assert (os.listdir(archive), steps_in(run)) == ([], [2, 3])


def test_an_archive_never_overwrites_other_weights_of_the_same_name(run, tmp_path):
    for seed in (1, 2):
        shutil.rmtree(run, ignore_errors=True)
        write_run(run, "1 2", seed=seed)
        tend(run, latest=1, archive__to=tmp_path / "archive")
    first, second = sorted((tmp_path / "archive/run").iterdir())
    assert_same_bits(first / "model.safetensors", state_at(1, seed=1)["model"])
    assert_same_bits(second / "model.safetensors", state_at(1, seed=2)["model"])


def test_scrubbing_finds_rot_and_moves_the_resume_point(run):
    write_run(run, "1 2")
    volume = reconciler_of(run, latest=2, scrub="1ms")
    settle(volume)
    flip_bit(run / "step_2.pt", keep_mtime=True)
    time.sleep(0.01)
    (problem,) = settle(volume).problems
    assert (problem.code, problem.path) == ("corrupt", str(run / "step_2.pt"))
    assert index_of(run)["resume"] == "step_1.pt"
    volume.close()


@pytest.mark.parametrize("is_emptied", [False, True])
def test_the_archive_is_checked_again_when_room_is_needed_much_later(run, tmp_path, monkeypatch, is_emptied):
    archive = tmp_path / "archive"
    daemon = reconciler_of(write_run(run, "1 2"), latest=1, archive__to=archive, disk__budget="1MB")
    assert codes(settle(daemon)) == set() and steps_in(archive / "run") == [1]
    if is_emptied:
        shutil.rmtree(archive / "run")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
    (run / "train.log").write_bytes(bytes(1_000_000))
    assert ("archive-failed" in codes(settle(daemon))) == is_emptied
    daemon.close()
    assert steps_in(run) == ([1, 2] if is_emptied else [2])


def test_an_archive_that_a_link_puts_under_the_watched_path_is_not_pruned(run, tmp_path):
    (watched := tmp_path / "link").symlink_to(write_run(run, "1 2 3 4").parent)
    tend(watched, latest=1, archive__to=run.parent / "archive")
    assert (steps_in(run), steps_in(run.parent / "archive/runs/run")) == ([4], [1, 2, 3])
    assert os.listdir(run.parent / "archive/runs") == ["run"]


def test_the_archive_gets_every_set_of_weights(run, tmp_path):
    sets = {"ema": state_at(8)["model"], "../projector": state_at(9)["model"]}
    for step in (1, 2):
        torch.save(state_at(step) | sets, save_file_at(run, step))
    tend(run, latest=1, archive__to=tmp_path / "archive")
    folder = tmp_path / "archive/run/step_1"
    assert steps_in(run) == [2]
    assert_same_bits(folder / "model.safetensors", state_at(1)["model"])
    assert_same_bits(folder / "weights-ema/model.safetensors", sets["ema"])
    assert_same_bits(folder / "weights-..%2Fprojector/model.safetensors", sets["../projector"])


def test_an_accepted_save_that_cannot_be_archived_is_kept_and_reported(run, tmp_path):
    assert cli("accept", write_run(run, "1:flip 2 3") / "step_1.pt").code == 0
    assert codes(tend(run, latest=1, archive__to=tmp_path / "archive")) == {"archive-failed"}
    assert steps_in(run) == [1, 3] and "cannot be archived" in index_of(run)["checkpoints"][1]["keep"][0]
    assert cli("reject", run / "step_1.pt").code == 0
    assert codes(tend(run, latest=1, archive__to=tmp_path / "archive")) == set() and steps_in(run) == [3]
