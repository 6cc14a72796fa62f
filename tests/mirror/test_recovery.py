"""Odd states of a disk or its mirror, from which ckptd finds its own way out, or which it refuses."""

import json
import os
import shutil
import time
from contextlib import closing, suppress

import pytest
import torch
from safetensors.torch import save_file
from support.driving import cli, codes, reconciler_of, resumed, settle
from support.mirrors import lose, mirrored_steps, resume, send
from support.processes import on_small_disk
from support.saves import save_file_at, set_mtime, snapshot, state_at, steps_in, write_run

from ckptd.mirror.remote.folder_store import FolderStore
from ckptd.mirror.remote.records import RunMirror
from ckptd.planner.attempts import Attempts
from ckptd.store import journal
from ckptd.store.state import StateFolder

HOUR = 3600


@pytest.fixture
def gone_back(run, mirror, tmp_path):
    """A run whose mirror has steps 50 and 60, on a disk that is as it was at step 10."""
    send(write_run(run, "10"), mirror)
    shutil.copytree(run, tmp_path / "snapshot")
    for step in ("40", "50", "60"):
        send(write_run(run, step), mirror, m_latest=2)
    return (tmp_path / "snapshot").rename(lose(run))


def test_a_disk_that_went_back_to_a_snapshot_resumes_from_the_mirror(gone_back, mirror):
    assert resume(gone_back, mirror).path.name == "step_60.pt"
    assert not send(write_run(gone_back, "70"), mirror, m_latest=2).problems
    assert mirrored_steps(mirror) == [60, 70]


@pytest.mark.integration
def test_one_that_trains_on_from_the_snapshot_is_behind_until_it_has_caught_up(gone_back, mirror):
    for step in ("20", "21", "22", "23", "24"):
        report = send(write_run(gone_back, step), mirror, m_latest=2)
        assert codes(report) == {"mirror-behind"} and not report.runs[0].mirror.current
        assert mirrored_steps(mirror)[-2:] == [50, 60]
    assert send(write_run(gone_back, "70"), mirror, m_latest=2).runs[0].mirror.current
    assert resume(lose(gone_back), mirror).path.name == "step_70.pt"


def take_the_name(runs):
    (runs / "main").rename(runs / "abandoned")
    (runs / "second").rename(runs / "main")


@pytest.mark.parametrize("history", ["mirrored", "mirrored by 0.2.0", "never mirrored"])
def test_a_run_that_takes_anothers_name_is_not_resumed_from_its_saves(run, mirror, history):
    set_mtime(save_file_at(run / "second", 500), time.time() - HOUR)
    write_run(run / "main", "200")
    send(run, mirror)
    if history == "never mirrored":
        shutil.rmtree(run / "second/.ckptd")
    if history == "mirrored by 0.2.0":
        link = json.loads((file := run / "second/.ckptd/mirror.json").read_text())
        file.write_text(json.dumps({key: value for key, value in link.items() if key != "run"}))
    take_the_name(run)
    result = resume(run / "main", mirror / "main")
    assert result.code == 2 and "another run" in result.err and steps_in(run / "main") == [500]


@pytest.mark.parametrize("is_restarted", [True, False])
def test_its_saves_do_not_push_out_the_others_in_the_mirror(run, mirror, is_restarted):
    write_run(run / "main", "200")
    write_run(run / "second", "500")
    settings = {"mirror__to": str(mirror), "mirror__keep__latest": 1, "export": "none"}
    settle(daemon := reconciler_of(run, **settings))
    if is_restarted:
        daemon.close()
        daemon = reconciler_of(run, **settings)
    take_the_name(run)
    write_run(run / "main", "600")
    assert any("another run" in problem.message for problem in settle(daemon).problems)
    assert mirrored_steps(mirror / "main") == mirrored_steps(mirror / "abandoned") == [200]
    daemon.close()
    shutil.rmtree(mirror / "main")
    assert not send(run, mirror, m_latest=1).problems and mirrored_steps(mirror / "main") == [600]


def test_a_run_may_move_with_its_mirror_and_come_back_to_an_earlier_one(run, mirror, tmp_path):
    send(write_run(run, "10"), mirror)
    run, moved = run.rename(tmp_path / "renamed"), mirror.rename(tmp_path / "moved")
    assert not send(write_run(run, "20"), moved, latest=1).problems
    mirror.mkdir()
    assert not send(write_run(run, "30"), mirror, latest=1).problems and steps_in(run) == [30]
    assert resume(run, moved).path.name == "step_30.pt"
    assert not send(run, moved).problems and mirrored_steps(moved) == [10, 20, 30]


def test_a_retired_run_is_brought_back_only_on_request(run, mirror, tmp_path):
    send(write_run(run, "10"), mirror)
    assert cli("retire", run, "-o", tmp_path / "weights", "--idle", "0s", "--yes").code == 0
    result = resume(run, mirror)
    assert result.code == 4 and "was retired" in result.err and steps_in(run) == []
    assert cli("restore", mirror, run).path == run / "step_10.pt"


@pytest.mark.parametrize("lost", ["ckptd-mirror", "ckptd-mirror/records"])
def test_a_daemon_fills_and_prunes_a_mirror_that_was_emptied_under_it(run, mirror, lost):
    daemon = reconciler_of(
        write_run(run, "10"), mirror__to=str(mirror), mirror__keep__latest=1, export="none"
    )
    settle(daemon)
    shutil.rmtree(mirror / lost)
    for step in ("20", "30"):
        write_run(run, step)
        report = settle(daemon)
    daemon.close()
    assert not report.problems and mirrored_steps(mirror) == [30]


def test_a_final_model_comes_back_and_is_no_resume_point(run, mirror):
    save_file(state_at(30)["model"], write_run(run, "10 20") / "model.safetensors")
    (run / "config.json").write_text("{}")
    before = snapshot(run)
    send(run, mirror)
    result = resume(lose(run), mirror)
    assert result.path.name == "step_20.pt" and "skipped" not in result.err
    assert cli("restore", mirror, run, "--all").code == 0 and snapshot(run) == before


@pytest.mark.parametrize("name", ["model.safetensors", "final_model.pt"])
def test_the_result_of_an_abandoned_training_does_not_come_back_with_the_new_one(run, mirror, name):
    weights, model = state_at(30)["model"], write_run(run, "10 20 30") / name
    torch.save({"model": weights, "step": 30}, model) if name.endswith(".pt") else save_file(weights, model)
    for path in run.iterdir():
        set_mtime(path, time.time() - 3600)
    send(run, mirror)
    send(write_run(lose(run), "10 20", seed=1), mirror)
    assert resume(lose(run), mirror).path.name == "step_20.pt" and not model.exists()
    assert cli("restore", mirror, run, "--all").code == 0 and model.exists()


def test_each_version_of_an_epochs_name_keeps_its_own_step(run, mirror, tmp_path):
    for step in (10, 20, 30):
        save_file_at(run, step, name="epoch_0.pt")
        send(run, mirror)
    for step in (10, 20, 30):
        restored = cli("restore", mirror, tmp_path / f"new{step}", "--step", step).path
        assert torch.load(restored)["step"] == step


def test_a_lost_machines_upload_makes_way_for_the_next_save(run, tmp_path):
    def check(mirror):
        send(write_run(run, "1", size=70_000), mirror, m_latest=1)
        left = save_file_at(mirror / "ckptd-mirror/saves/000000002-0123456789abcdef", 2, size=70_000)
        set_mtime(left.parent, time.time() - 72 * HOUR)
        assert not send(write_run(run, "3", size=70_000), mirror, m_latest=1).problems
        assert mirrored_steps(mirror) == [3] and not left.exists()

    on_small_disk(tmp_path / "small", "size=1500k", check, tmp_path / "small")


def test_a_mirror_with_no_byte_free_is_pruned(run, tmp_path):
    def check(mirror):
        send(write_run(run, "1 2 3"), mirror)
        with suppress(OSError):
            (mirror / "filler").write_bytes(bytes(1 << 20))
        assert os.statvfs(mirror).f_bavail == 0
        assert not send(run, mirror, m_latest=1).problems and mirrored_steps(mirror) == [3]

    on_small_disk(tmp_path / "small", "size=1m", check, tmp_path / "small")


@pytest.mark.parametrize("fault", ["dropped", "garbled", "file dropped"])
def test_a_save_that_the_mirror_keeps_losing_is_not_sent_without_end(run, mirror, monkeypatch, fault):
    sent, is_due = [], Attempts.is_due

    def write_commit(self, commit, run):
        sent.append(commit.step)
        if fault == "garbled":
            (mirror / f"ckptd-mirror/records/commit-{commit.identifier}.json").write_text("{")

    with monkeypatch.context() as patch:
        if fault == "file dropped":
            patch.setattr(FolderStore, "write_stream", lambda *_: sent.append(10))
        patch.setattr(RunMirror, "write_commit", write_commit)
        # The short pauses between two attempts have always passed.
        patch.setattr(Attempts, "is_due", lambda self, task, now: is_due(self, task, now + HOUR))
        report = send(write_run(run, "10"), mirror)
    assert sent == [10] * 3 and any("not sent again" in problem.message for problem in report.problems)
    assert not report.runs[0].mirror.current
    send(write_run(run, "20"), mirror)
    assert resume(lose(run), mirror).path.name == "step_20.pt"


@pytest.mark.parametrize("command", ["resume", "restore", "restore --all"])
def test_a_pause_comes_back_with_the_saves_and_holds_on_the_new_disk(run, mirror, command):
    (write_run(run, "1 2 3").parent / ".ckptd-pause").touch()
    send(run, mirror)
    (lose(run).parent / ".ckptd-pause").unlink()
    resume(run, mirror) if command == "resume" else cli(*command.split(), mirror, run)
    assert (run / ".ckptd-pause").exists()
    send(write_run(run, "4"), mirror, latest=1, m_latest=1)
    assert steps_in(run)[-2:] == [3, 4] and mirrored_steps(mirror) == [1, 2, 3, 4]


def test_restoring_all_does_not_read_every_record_for_each_save(run, mirror, tmp_path, monkeypatch):
    loads, load = [], StateFolder.load
    monkeypatch.setattr(StateFolder, "load", lambda *arguments: loads.append(1) or load(*arguments))
    counts = []
    for history in ("1 2", "3 4 5 6 7 8"):
        send(write_run(run, history, size=16), mirror)
        loads.clear()
        assert cli("restore", mirror, new := tmp_path / history, "--all").code == 0
        assert steps_in(new) == steps_in(run)
        counts.append(len(loads))
    assert counts[0] == counts[1]


def test_an_old_save_that_is_put_back_into_a_copy_of_the_run_is_not_the_latest(run, tmp_path):
    for step in (100, 200, 300):
        set_mtime(save_file_at(run, step), time.time() - HOUR + step)
    backup = (run / "step_100.pt").rename(tmp_path / "backup")
    assert resumed(run) == "step_300.pt"
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.copy2(backup, copy / "step_100.pt")
    assert resumed(copy) == "step_300.pt"


def sent_steps(run):
    entries = journal.read(StateFolder(run, run / ".ckptd"))
    return [entry.step for entry in entries if entry.event == "mirrored"]


def test_a_pruned_save_is_not_sent_again_when_a_later_name_is_overwritten(run, mirror):
    rules = {"mirror__to": str(mirror), "mirror__keep__latest": 1, "export": "none", "guard": True}
    with closing(reconciler_of(run, **rules)) as daemon:
        for epoch, step in [(1, 10), (2, 20), (2, 30)]:
            save_file_at(run, step, name=f"epoch_{epoch}.pt")
            settle(daemon)
    assert sent_steps(run) == [10, 20, 30]


def test_a_save_that_the_rules_have_pruned_three_times_is_sent_when_they_want_it_again(run, mirror):
    rules = {"mirror__to": str(mirror), "mirror__keep__latest": 1, "export": "none"}
    with closing(reconciler_of(write_run(run, "1 2"), **rules)) as daemon:
        for _ in range(5):
            cli("pin", run / "step_1.pt")
            assert not codes(settle(daemon)) and 1 in mirrored_steps(mirror)
            cli("unpin", run / "step_1.pt")
            settle(daemon)
            assert mirrored_steps(mirror) == [2]
