"""Copying, moving or restoring a run changes neither its order nor what was said about it."""

import json
import shutil
import subprocess
import time

import pytest
import torch
from safetensors.torch import save, save_file
from support.driving import cli, codes, index_of, reconciler_of, resumed, settle, tend
from support.saves import save_file_at, save_folder_at, set_mtime, steps_in, write_run

COPIERS = {
    "cp -r": lambda source, target: ["cp", "-r", source, target],
    "cp -a": lambda source, target: ["cp", "-a", source, target],
    "cp -al": lambda source, target: ["cp", "-al", source, target],
    "mv": lambda source, target: ["mv", source, target],
    "scp": lambda source, target: ["scp", "-qr", source, target],
    "scp -p": lambda source, target: ["scp", "-qrp", source, target],
    "rsync -a": lambda source, target: ["rsync", "-a", f"{source}/", target],
    "rsync -r": lambda source, target: ["rsync", "-r", f"{source}/", target],
    "tar": lambda source, target: ["sh", "-c", 'mkdir "$1" && tar -cC "$0" . | tar -xC "$1"', source, target],
}
LOOKS = {"verified": tend, "only resumed": resumed, "only listed": lambda run: only_listed(run)}


def only_listed(run):
    """As a daemon leaves a run whose saves it has had no time to read."""
    (run / ".ckptd").mkdir(exist_ok=True)
    reconciler = reconciler_of(run)
    reconciler.reconcile()
    reconciler.close()


def copied(run, how):
    command = COPIERS[how](run, run.parent / "copy")
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    time.sleep(0.01)
    subprocess.run(command, check=True)
    return run.parent / "copy"


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("how", COPIERS)
def test_a_rollback_outlasts_a_copy(run, how, look):
    for history in ("100 200 900", "300 400"):
        LOOKS[look](write_run(run, history, save_folder_at))
    copy = copied(run, how)
    assert resumed(copy) == "step_400"
    assert codes(tend(copy, latest=2)) == {"rollback"}
    assert steps_in(copy) == [300, 400, 900]


def test_a_rollback_outlasts_a_copy_to_a_server_whose_clock_is_ahead(run):
    for history in ("100 900", "200"):
        tend(write_run(run, history))
    copy = copied(run, "cp -r")
    for index, step in enumerate((100, 200, 900)):
        set_mtime(copy / f"step_{step}.pt", time.time() + 600 + index)
    assert codes(tend(copy)) >= {"rollback"} and resumed(copy) == "step_200.pt"


@pytest.mark.parametrize("with_state", [True, False])
@pytest.mark.parametrize("how", COPIERS)
def test_a_plain_run_keeps_its_order_though_only_its_newest_save_was_read(run, how, with_state):
    resumed(write_run(run, "500:0.5 1000:0.1 1500:0.4 10000:0.6"))
    if not with_state:
        shutil.rmtree(run / ".ckptd")
    copy = copied(run, how)
    assert cli("resume", copy, "--hold", "0")[1:] == (f"{copy}/step_10000.pt\n", "")
    assert codes(tend(copy, latest=2, metric="loss:min")) == set()
    assert steps_in(copy) == [1000, 1500, 10000]


def as_the_first_release_wrote_it(run):
    for path in (run / ".ckptd/saves").glob("*.*"):
        document = json.loads(path.read_text())
        for fields in (document, document.get("reading") or {}):
            for name in ("signature", "sighting", "found_in"):
                fields.pop(name, None)
        path.write_text(json.dumps(document))


@pytest.mark.parametrize("is_old_state", [False, True])
@pytest.mark.parametrize("how", ["cp -r", "cp -al", "scp -p"])
def test_scores_and_rejections_outlast_a_copy(run, how, is_old_state):
    write_run(run, "1 2 3 4 5 6 7 8 9")
    cli("score", run / "step_1.pt", "acc=0.99"), cli("score", run / "step_8.pt", "acc=0.5")
    cli("reject", run / "step_9.pt")
    if is_old_state:
        as_the_first_release_wrote_it(run)
    copy = copied(run, how)
    assert (
        resumed(shutil.copytree(copy, run.parent / "second"), "--best", "--metric", "acc:max") == "step_1.pt"
    )
    tend(copy, latest=2, metric="acc:max")
    assert (steps_in(copy), resumed(copy)) == ([1, 7, 8, 9], "step_8.pt")


def test_rules_of_time_go_by_when_the_originals_were_written(run):
    for day in (1, 2, 3):
        set_mtime(save_file_at(run, day), time.time() - (10 - day) * 86400)
    resumed(run)
    tend(copy := copied(run, "cp -r"), keep__every="1d")
    assert steps_in(copy) == [1, 2, 3]


def test_a_linked_copy_has_a_daemon_and_a_journal_of_its_own(run):
    first = reconciler_of(write_run(run, "1 2 3 4"), latest=3)
    settle(first)
    copy = copied(run, "cp -al")
    assert tend(copy, latest=1).runs[0].role == "owner" and steps_in(copy) == [4]
    assert cli("why", run / "step_2.pt", "--json").json["journal"] == []
    first.close()


def test_an_absolute_link_that_still_leads_to_the_original_keeps_its_namesake(run):
    (write_run(run, "1 2 3") / "best").symlink_to(run / "step_1.pt")
    tend(copy := copied(run, "cp -a"), latest=1)
    assert steps_in(copy) == [1, 3]


def test_later_steps_that_arrive_with_older_times_are_still_later(run):
    """One save came by scp and the rest by rsync -a. Or the writer's clock is behind."""
    resumed(write_run(run, "100"))
    for step in (200, 300):
        set_mtime(save_file_at(run, step), time.time() - 600 + step)
    assert resumed(run) == "step_300.pt"


def test_saves_that_arrive_one_by_one_with_their_times_take_their_old_places(run):
    for step in (1000, 10000, 1500, 500):
        set_mtime(save_file_at(run, step), time.time() - 20000 + step)
        tend(run)
    assert [entry["step"] for entry in index_of(run)["checkpoints"]] == [10000, 1500, 1000, 500]


def test_saves_that_arrive_in_the_order_of_their_names_lose_nothing(run):
    for step in (1000, 10000, 1500, 500):
        tend(write_run(run, str(step)), latest=1)
    assert 10000 in steps_in(run)


def test_a_restore_into_a_watched_folder_may_bring_the_state_first(run, tmp_path):
    for history in ("100 900", "200 300"):
        resumed(write_run(run, history, save_folder_at))
    cli("reject", run / "step_300")
    copy = tmp_path / "copy"
    shutil.copytree(run / ".ckptd", copy / ".ckptd")
    for file in sorted(run.glob("step_*/*")):
        tend(copy)
        (copy / file.parent.name).mkdir(exist_ok=True)
        shutil.copy(file, copy / file.parent.name)
    assert resumed(copy) == "step_200"
    assert codes(tend(copy)) == {"rollback"} and resumed(copy) == "step_200"


def test_a_save_that_was_pruned_unread_is_known_when_it_is_restored(run, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptd.planner.reads.TINY_BYTES", 0)
    backup = shutil.copy(write_run(run, "1 2 3 4 5 6 7") / "step_1.pt", tmp_path)
    reconciler = reconciler_of(run, latest=1, disk__budget="1B")
    while reconciler.reconcile() or 1 in steps_in(run):
        reconciler.hint(None), reconciler.runner.finish()
    reconciler.close()
    (entry,) = cli("why", run / "step_1.pt", "--json").json["journal"]
    assert entry["identity"] is None, "it was never verified"
    shutil.copy(backup, run)
    assert resumed(run) == "step_7.pt"


def test_a_re_save_that_the_samples_miss_is_still_the_latest(run):
    weights = {"frozen.weight": torch.ones(1_000_000)}
    run.mkdir(parents=True)
    for step in (1, 2, 1):
        weights["frozen.weight"][5000] += 1
        time.sleep(0.01)
        save_file(weights, run / f"step_{step}.safetensors")
        tend(run)
    assert resumed(run, "--weights") == "step_1.safetensors"


def test_weights_that_are_saved_again_in_place_are_no_damage(run):
    """safetensors before 0.8 overwrites the file and keeps its inode."""
    (run / "best").mkdir(parents=True)
    for name in ("config.json", "tokenizer.json"):
        (run / "best" / name).write_text("{}")
    for value in (1.0, 2.0):
        time.sleep(0.01)
        (run / "best/model.safetensors").write_bytes(save({"a.weight": torch.full((8,), value)}))
        tend(run)
    assert [save["state"] for save in index_of(run)["checkpoints"]] == ["good"]
