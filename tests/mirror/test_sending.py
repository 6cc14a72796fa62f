"""What is sent to a mirror and in which order, what is deleted there, and what waits for it on the disk."""

import json
import os
import shutil
import signal
import sys
import time

import pytest
import torch
from support.driving import Daemon, cli, codes, reconciler_of, settle, spawn, tend
from support.mirrors import commits_in, folder_of, lose, mirrored_steps, resume, send
from support.processes import until
from support.saves import flip_bit, save_file_at, save_folder_at, snapshot, state_at, steps_in, write_run

from ckptd.config.loading import load_settings
from ckptd.engine.reconciler import Finish
from ckptd.errors import UsageError
from ckptd.mirror.drain.check import MirrorCheck
from ckptd.mirror.remote.bucket_errors import describe_error
from ckptd.mirror.remote.folder_store import FolderStore
from ckptd.mirror.remote.records import RunMirror
from ckptd.mirror.remote.stores import part_size
from ckptd.model.mirror import MirrorPlace


def daemon_of(run, mirror, **settings):
    return reconciler_of(run, mirror__to=str(mirror), export="none", **settings)


def until_uploads_wait(daemon):
    """Finish every other task, and return the steps that wait to be uploaded, in their order."""
    daemon.hint(None)
    for _ in range(100):
        daemon.reconcile()
        waiting = daemon.runner.waiting
        if not (others := [index for index, task in enumerate(waiting) if task.kind != "upload"]):
            return [task.commit.step for task in waiting]
        daemon.runner.finish(others[0])
    raise AssertionError("the passes do not converge")


def test_the_resume_point_goes_first_and_a_slow_link_skips_to_the_newest(run, mirror):
    daemon = daemon_of(write_run(run, "10 20 30:weights"), mirror)
    assert until_uploads_wait(daemon) == [20, 30, 10]
    daemon.runner.finish()
    write_run(run, "40 50")
    assert until_uploads_wait(daemon) == [50, 40, 30, 10]
    assert (status := daemon.report.runs[0].mirror).behind_steps == 30 and not status.current
    write_run(run, "60")
    until_uploads_wait(daemon)
    assert codes(daemon.report) == {"mirror-behind"}
    report = settle(daemon)
    assert not report.problems and report.runs[0].mirror.current and report.runs[0].mirror.behind_steps == 0


def test_the_mirror_has_its_own_rules(run, mirror):
    for history in ("10:0.5", "20:0.1", "30:0.4", "40:0.3", "50:0.2", "60:0.6"):
        send(write_run(run, history), mirror, latest=1, m_latest=2, m_metric="loss:min", m_every_steps=30)
    assert (steps_in(run), mirrored_steps(mirror)) == ([60], [20, 30, 50, 60])
    assert sorted(mirror.glob("ckptd-mirror/saves/*")) == sorted(commits_in(mirror))
    assert "deleted-in-mirror" in cli("why", run / "step_40.pt").out


def test_without_a_rule_the_mirror_gets_and_keeps_everything(run, mirror):
    send(write_run(run, "10:0.1 20:0.2 30:0.3"), mirror, latest=1, best=0, metric="loss:min")
    assert (steps_in(run), mirrored_steps(mirror)) == ([30], [10, 20, 30])


def test_it_keeps_versions_of_a_fixed_name_by_its_rules(run, mirror):
    for history in ("10:0.5", "20:0.1", "30:0.4", "40:0.3", "50:0.2"):
        send(write_run(run, history, name="last.pt"), mirror, m_latest=2, m_metric="loss:min")
    assert mirrored_steps(mirror) == [20, 40, 50]


def test_pins_hold_in_the_mirror_after_the_disk_is_lost(run, mirror):
    cli("pin", write_run(run, "10 20") / "step_10.pt")
    send(run, mirror, m_latest=1)
    resume(lose(run), mirror)
    send(write_run(run, "30"), mirror, m_latest=1)
    assert mirrored_steps(mirror) == [10, 30]
    cli("unpin", cli("restore", mirror, run, "--step", 10).path)
    send(run, mirror, m_latest=1)
    assert mirrored_steps(mirror) == [30]


def test_an_emptied_or_new_disk_deletes_nothing(run, mirror):
    send(write_run(run, "100 200 300"), mirror)
    for path in run.glob("*.pt"):
        path.unlink()
    send(run, mirror, m_latest=1)
    assert mirrored_steps(mirror) == [100, 200, 300]
    for step in ("1", "2"):  # a start from scratch, which may be a mistake
        send(write_run(lose(run), step), mirror, m_latest=3)
    assert mirrored_steps(mirror) == [1, 2, 100, 200, 300]


def test_what_may_be_folds_is_not_pruned_in_the_mirror(run, mirror):
    run.mkdir(parents=True)
    for fold in range(1, 4):
        torch.save({"layer.weight": torch.randn(8, 8)}, run / f"model_{fold}.pt")
    send(run, mirror, m_latest=1)
    assert len(commits_in(mirror)) == 3


@pytest.mark.parametrize("how", ["pause", "never"])
def test_what_stops_deletion_on_the_disk_stops_it_in_the_mirror(run, mirror, how):
    send(write_run(run, "10 20"), mirror)
    if how == "pause":
        (run / ".ckptd-pause").touch()
    send(run, mirror, m_latest=1, prune="never" if how == "never" else None)
    assert mirrored_steps(mirror) == [10, 20]


def test_nothing_is_deleted_on_the_word_of_a_commit_whose_files_are_gone(run, mirror):
    send(write_run(run, "10 20"), mirror)
    resume(lose(run), mirror)
    (folder_of(mirror, 20) / "step_20.pt").unlink()
    daemon = daemon_of(run, mirror, mirror__keep__latest=1)
    assert until_uploads_wait(daemon) == [20] and 10 in mirrored_steps(mirror)
    settle(daemon)
    assert 10 not in mirrored_steps(mirror) and resume(lose(run), mirror).path.name == "step_20.pt"


def test_a_save_that_is_being_restored_stays(run, mirror):
    send(write_run(run, "10 20"), mirror)
    with RunMirror(MirrorPlace(str(mirror))).holding(folder_of(mirror, 10).name):
        send(run, mirror, m_latest=1)
        assert mirrored_steps(mirror) == [10, 20]


def test_files_without_a_commit_go_after_a_day(run, mirror):
    for name, age in (("old", 90_000), ("recent", 3600)):
        path = save_file_at(mirror / "ckptd-mirror/saves" / name, 5)
        os.utime(path, (time.time() - age,) * 2)
    for step in ("10", "20"):
        send(write_run(run, step), mirror, m_latest=1)
    assert {path.name for path in mirror.glob("ckptd-mirror/saves/*")} == {
        "recent",
        folder_of(mirror, 20).name,
    }


def test_an_outage_keeps_what_the_mirror_wants_unless_the_room_is_needed(run, tmp_path):
    write_run(run, "10 20 30 40 50", size=50_000)
    report = send(run, tmp_path / "absent", latest=1, m_latest=3)
    assert (steps_in(run), codes(report)) == ([30, 40, 50], {"mirror-unreachable"})
    send(run, tmp_path / "absent", latest=1, m_latest=3, disk__budget="1400kB")
    assert steps_in(run) == [40, 50] and "before the mirror had it" in cli("why", run / "step_30.pt").out


def test_bytes_that_changed_since_they_were_verified_are_not_committed(run, mirror):
    daemon = daemon_of(write_run(run, "10"), mirror)
    until_uploads_wait(daemon)
    flip_bit(run / "step_10.pt", keep_mtime=True)
    daemon.runner.finish()
    assert codes(settle(daemon, ())) == {"mirror-behind"}
    assert not commits_in(mirror) and not list(mirror.rglob("*.pt"))


def test_a_save_that_the_trainer_removes_in_mid_upload_still_arrives(run, mirror, monkeypatch):
    daemon = daemon_of(write_run(run, "10", save_folder_at), mirror)
    until_uploads_wait(daemon)
    before, real = snapshot(run), FolderStore.write_stream

    def remove_first(*arguments):
        for path in run.glob("step_10/*"):
            path.unlink(missing_ok=True)
        real(*arguments)

    monkeypatch.setattr(FolderStore, "write_stream", remove_first)
    daemon.runner.finish()
    resume(lose(run), mirror)
    assert snapshot(run) == before


def test_with_guard_an_overwritten_save_is_sent_from_its_copy(run, mirror):
    daemon = daemon_of(write_run(run, "10", name="last.pt"), mirror, guard=True)
    assert until_uploads_wait(daemon) == [10]
    write_run(run, "20:torn", name="last.pt")
    daemon.runner.finish()
    path = resume(lose(run), mirror).path
    assert (path.name, torch.load(path)["step"]) == ("last.pt", 10)


def test_a_guard_copy_with_other_times_than_its_original_is_sent(run, mirror):
    tend(write_run(run, "10", name="last.pt"), guard=True)
    os.utime(next(run.glob(".ckptd/guard/*/save.pt")))
    send(run, mirror, guard=True)
    assert mirrored_steps(mirror) == [10]


def test_a_first_save_of_unknown_files_waits_until_it_has_settled(run, mirror):
    daemon = daemon_of(write_run(run, "10", save_folder_at), mirror, settle="1h")
    assert until_uploads_wait(daemon) == []
    write_run(run, "20", save_folder_at)
    assert until_uploads_wait(daemon) == [20]


def test_a_pause_outlives_the_disk_until_it_is_lifted(run, mirror):
    send(write_run(run, "1 2 3"), mirror)
    (run / ".ckptd-pause").touch()
    send(run, mirror, m_latest=1)
    resume(lose(run), mirror)
    for _ in range(2):
        send(run, mirror, m_latest=1)
    assert mirrored_steps(mirror) == [1, 2, 3]
    (run / ".ckptd-pause").unlink()
    send(run, mirror, m_latest=1)
    assert mirrored_steps(mirror) == [3] and not (run / ".ckptd-pause").exists()


def test_a_file_that_comes_late_is_sent_too(run, mirror):
    send(write_run(run, "10", save_folder_at), mirror)
    (run / "step_10/rng_state_1.json").write_text("{}")
    send(run, mirror)
    assert (resume(lose(run), mirror).path / "rng_state_1.json").exists()


def test_two_live_writers_do_not_spoil_each_others_saves(run, mirror, tmp_path):
    first = daemon_of(write_run(run, "10"), mirror, mirror__keep__latest=1)
    settle(first)
    resume(other := tmp_path / "other", mirror)
    second = daemon_of(other, mirror, mirror__keep__latest=1)
    for step in (20, 30, 40):
        for path, daemon, ahead in ((other, second, 0), (run, first, 5)):
            for saved_step in (step, step + ahead):
                save_file_at(path, saved_step, seed=saved_step + 100 * ahead)
            settle(daemon)
        restored = resume(tmp_path / f"new{step}", mirror).path
        assert restored.read_bytes() == (other / f"step_{step}.pt").read_bytes()
    assert (codes(first.report), codes(second.report)) == ({"mirror-behind"}, set())
    assert 45 in mirrored_steps(mirror)


def test_a_store_that_ignores_conditions_is_pruned_only_by_its_declared_owner(run, mirror, monkeypatch):
    monkeypatch.setattr(FolderStore, "create", lambda store, key, content: store.write(key, content) or True)
    send(write_run(run, "10"), mirror, m_latest=1)
    assert codes(send(write_run(run, "20"), mirror, m_latest=1)) == {"locks-unreliable"}
    assert mirrored_steps(mirror) == [10, 20]
    assert cli("doctor", run, "--mirror", mirror, "--set", "mirror.keep.latest=1").code == 2
    send(run, mirror, m_latest=1, owner=True)
    assert mirrored_steps(mirror) == [20]


def test_a_dry_run_and_doctor_leave_the_mirror_as_it_is(run, mirror):
    send(write_run(run, "10 20"), mirror)
    before, flags = (
        snapshot(mirror),
        [write_run(run, "30"), "--mirror", mirror, "--set", "mirror.keep.latest=1"],
    )
    assert "in the mirror: delete" in cli("run", "--once", "--dry-run", *flags).out
    assert cli("doctor", *flags).code == 0 and snapshot(mirror) == before
    assert cli("doctor", run, "--mirror", mirror / "absent").code == 2


@pytest.mark.integration
def test_exit_codes_say_whether_the_mirror_is_current(run, mirror, tmp_path):
    write_run(run, "10")
    assert spawn("run", run, "--once", "--mirror", mirror / "absent").code == 75
    metrics = tmp_path / "ckptd.prom"
    assert spawn("run", run, "--once", "--mirror", mirror, "--set", f"metrics_file={metrics}").code == 0
    assert f'ckptd_mirror_resume_step{{run="{run}"}} 10.0' in metrics.read_text()
    source = save_file_at(tmp_path, 20)
    job = ["exec", run, "--watch", "--mirror", mirror, "--drain", "1s", "--", "sh", "-c"]
    assert spawn(*job, 'cp "$0" "$1"', source, run).code == 0 and mirrored_steps(mirror) == [10, 20]
    source = save_file_at(tmp_path, 30)
    assert spawn(*job, 'mv "$2" "$2.gone"; cp "$0" "$1"', source, run, mirror).code == 75
    lost = spawn("exec", lose(run), "--allow-fresh-start", *job[2:], "echo started")
    assert (lost.code, lost.out) == (75, "")


@pytest.mark.integration
def test_a_job_that_does_not_own_its_run_says_that_nothing_is_mirrored(run, mirror, tmp_path):
    with Daemon(tmp_path / "daemon", write_run(run, "10")):
        result = spawn("exec", run, "--watch", "--mirror", mirror, "--", sys.executable, "-c", "")
    assert result.code == 75 and "mirror.to=unset" in result.err


@pytest.mark.integration
def test_sigterm_lifts_the_limit_and_sends_the_newest_save(run, mirror, tmp_path):
    write_run(run, "10 20", size=2_000_000)
    flags = ["--mirror", mirror, "--set", "mirror.limit=1kB/s", "--set", "export=none", "--drain", "50s"]
    with Daemon(tmp_path / "daemon", run, *flags) as daemon:
        until(lambda: list(mirror.glob("ckptd-mirror/saves/*/.writing-*")))
        save_file_at(run, 30, size=2_000_000)
        until(lambda: daemon.status["runs"][0]["mirror"]["behind_steps"] == 30)
        assert "30 steps behind" in cli("status", "--status-file", daemon.status_file).out
        assert not commits_in(mirror)
        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(60) == 0
    assert mirrored_steps(mirror) == [20, 30]


@pytest.mark.parametrize(("bytes_per_s", "goes_on"), [(None, True), (10, True), (10**9, False)])
def test_after_sigterm_an_upload_gives_way_only_to_a_newer_save_that_fits(run, mirror, bytes_per_s, goes_on):
    daemon = daemon_of(write_run(run, "10"), mirror)
    until_uploads_wait(daemon)
    (under_way,) = daemon.runner.waiting
    daemon.runner.running = lambda: {under_way.id}
    write_run(run, "20")
    until_uploads_wait(daemon)
    daemon._mirrors._runs[run][1].bytes_per_s = bytes_per_s
    daemon.finish(Finish.NEWEST_ONLY, time.monotonic() + 10)
    assert until_uploads_wait(daemon) == [20] and daemon._is_wanted(under_way.id) == goes_on


@pytest.mark.parametrize("size", [0, 49 * 10**9, 51 * 10**9, 10**11, 10**12, 5 << 40])
def test_parts_are_valid_at_any_size(size):
    assert 5 << 20 <= part_size(size) <= 5 << 30 and -(-size // part_size(size)) <= 10_000


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/a",
        "az://box/a?sig=hunter2",
        "https://hunter2.example/a",
        "s3:///hunter2",
        "s3:/key:hunter2@bucket",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(run, url):
    result = cli("resume", run, "--mirror", url)
    assert result.code == 2 and "hunter2" not in result.err


def test_a_stores_errors_lose_their_secrets(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session-token")
    text = describe_error("Error performing GET http://me:pass@host/a?sig=signed in 3s: session-token is bad")
    assert text == "Error performing GET http://host/a in 3s: $AWS_SESSION_TOKEN is bad"


def test_settings_of_the_mirror(tmp_path):
    def loaded(document, **variables):
        (file := tmp_path / "ckptd.yaml").write_text(json.dumps(document))
        return load_settings(file, environment=variables)

    own = {"path": "/b", "mirror": {"to": "gs://b", "Keep": {"every-steps": 5}}}
    both = {
        "mirror": {"to": " S3://bucket//runs/ ", "keep": {"latest": 2}, "limit": "200 MB/s"},
        "watch": ["/a", own],
    }
    first, second = (watch.mirror for watch in loaded(both, CKPTD_MIRROR_KEEP_BEST="1").watch)
    assert (first.to, first.limit, first.keep.best) == ("s3://bucket/runs", 200_000_000, 1)
    assert (second.to, second.keep.latest, second.keep.every_steps) == ("gs://b", 2, 5)
    assert loaded({"watch": "/a"}, CKPTD_MIRROR="az://box").watch[0].mirror.to == "az://box"
    with pytest.raises(UsageError, match="its own mirror"):
        loaded({"watch": ["/a", "/b"], "mirror": "s3://bucket"})
    with pytest.raises(UsageError, match="lost with the runs"):
        loaded({"watch": "/a", "mirror": "/a/copies"})


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({"keep__best": 1}, [1, 2, 3, 4]),  # nothing says which is the best
        ({"keep__best": 2, "keep__metric": "val_loss:min"}, [1, 2, 4]),
        ({"keep__best": 2, "keep__metric": "val_loss:min", "m_best": 0}, [4]),
        ({"keep__latest": 2}, [4]),
    ],
)
def test_a_pruned_mirror_keeps_the_best_that_the_disk_is_to_keep(run, mirror, rules, kept):
    for step in (1, 2, 3, 4):
        save_file_at(run, step, name=f"step={step}-val_loss=0.4{step}.pt")
    send(run, mirror)
    send(run, mirror, m_latest=1, **rules)
    assert mirrored_steps(mirror) == kept


def test_where_a_best_is_wanted_saves_without_scores_stay(run, mirror):
    send(write_run(run, "10 20"), mirror)
    resume(lose(run), mirror)
    report = send(write_run(run, "30"), mirror, m_latest=1, m_best=1)
    assert (mirrored_steps(mirror), codes(report)) == ([10, 20, 30], {"metric-missing"})


def test_a_start_from_scratch_leaves_a_save_that_does_not_say_its_step(run, mirror):
    for seed in (1, 2, 3):
        if seed == 2:
            lose(run)
        run.mkdir(parents=True, exist_ok=True)
        torch.save({name: state_at(seed)[name] for name in ("model", "optimizer")}, run / "last.pt")
        send(run, mirror, m_latest=1)
    assert len({commit["writer"] for commit in commits_in(mirror).values()}) == len(commits_in(mirror)) == 2


def test_saves_that_are_always_overwritten_before_they_arrive_raise_a_problem(run, mirror):
    daemon = daemon_of(write_run(run, "10", name="last.pt"), mirror, guard=False)
    for step in ("20", "30"):
        until_uploads_wait(daemon)
        write_run(run, step, name="last.pt")
        daemon.runner.finish()
    until_uploads_wait(daemon)
    (problem,) = daemon.report.problems
    assert "guard: auto" in problem.fix and daemon.report.runs[0].mirror.behind_s > 0


def test_saves_that_are_not_recognised_do_not_pass_for_mirrored(run, mirror):
    run.mkdir(parents=True)
    for step in (100, 200):
        (run / f"checkpoint_step_{step}.dat").write_bytes(os.urandom(2 << 20))
    result = spawn("run", run, "--once", "--mirror", mirror)
    assert result.code == 75 and "unrecognised" in result.err


def test_a_daemon_that_was_overtaken_takes_over_once_its_disk_has_resumed(run, mirror, tmp_path):
    settle(daemon := daemon_of(write_run(run, "10"), mirror))
    resume(other := tmp_path / "other", mirror)
    send(write_run(other, "20"), mirror)
    resume(run, mirror)
    write_run(run, "30")
    assert not settle(daemon).problems and mirrored_steps(mirror) == [10, 20, 30]
    assert resume(tmp_path / "third", mirror).path.name == "step_30.pt"


@pytest.mark.parametrize("lost", ["ckptd-mirror", "ckptd-mirror/saves"])
def test_the_mirror_is_checked_again_when_the_job_ends(run, mirror, lost):
    settle(daemon := daemon_of(write_run(run, "10"), mirror))
    shutil.rmtree(mirror / lost)
    daemon.finish(Finish.NO_SCRUBBING)
    settle(daemon)
    assert MirrorCheck(daemon.volume, float("inf"), is_draining=False).gaps(daemon.plan) == []
    assert resume(lose(run), mirror).path.name == "step_10.pt"


def test_an_export_gives_way_before_a_save_that_the_mirror_still_wants(run, tmp_path):
    tend(write_run(run, "10 20", size=50_000))
    assert list(run.glob(".ckptd/exports/*"))
    tend(run, latest=1, mirror__to=str(tmp_path / "absent"), disk__budget="1350kB")
    assert steps_in(run) == [10, 20] and not list(run.glob(".ckptd/exports/*"))
