"""No wait is endless or silent, and trouble in one run holds up no other."""

import fcntl
import os
import signal
import subprocess
import time

import pytest
from support.driving import cli, codes, index_of, reconciler_of, settle, spawn, tend
from support.processes import CKPTD, Forked, until
from support.saves import save_file_at, steps_in, write_run

from ckptd.planner.attempts import Backoff
from ckptd.store.locks import Lock


def locked(path):
    fd = os.open(path, os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return fd


def test_a_lock_on_the_trainers_own_folder_stops_nothing(run):
    """As `flock RUN python train.py` takes one."""
    fd = locked(write_run(run, "1 2 3:nan"))
    assert codes(tend(run, latest=1)) == {"nonfinite"} and steps_in(run) == [2, 3]
    assert cli("score", run / "step_2.pt", "a=1").code == 0
    assert (cli("repair", run, "--settle", "0").code, steps_in(run)) == (0, [2])
    os.close(fd)


def test_a_mover_that_hangs_holds_up_only_its_own_run_and_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptd.engine.pruner._QUIET_ATTEMPTS", 0)
    monkeypatch.setattr("ckptd.store.locks.PATIENCE_S", 0.1)
    stuck, other = write_run(tmp_path / "a", "1 2"), write_run(tmp_path / "b", "1 2")
    cli("score", stuck / "step_1.pt", "a=1")
    fd = locked(stuck / ".ckptd/mover.lock")
    reconciler = reconciler_of(tmp_path, latest=1, export="none")
    monkeypatch.setattr("ckptd.engine.pruner.DELETE_BACKOFF", Backoff(60, 60))
    assert codes(settle(reconciler)) == {"run-locked"}
    assert (steps_in(stuck), steps_in(other)) == ([1, 2], [2])
    result = cli("reject", stuck / "step_2.pt")
    assert result.code == 75 and "mover.lock" in result.err
    os.close(fd)
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert codes(settle(reconciler)) == set() and steps_in(stuck) == [2]


def test_a_suspended_resume_is_named_and_then_passed_over(run, tmp_path, monkeypatch):
    from ckptd.verify import examine

    monkeypatch.setattr("ckptd.store.locks.PATIENCE_S", 0.3)
    write_run(run, "1")

    def suspended():
        def sweep(*_):
            (tmp_path / "reading").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

        examine.sweep = sweep
        cli("resume", run)

    first = Forked(suspended)
    try:
        until((tmp_path / "reading").exists)
        result = cli("resume", run)
    finally:
        first.kill()
        first.wait(allowed=(-signal.SIGKILL,))
    assert result.path == run / "step_1.pt" and f"process {first.pid} on " in result.err


def test_a_holder_that_makes_progress_is_waited_for_beyond_the_patience(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptd.store.locks._BEAT_S", 0)
    holder = Lock(tmp_path / "lock")
    polls = iter(range(60))

    def work(_):
        holder.beat() if next(polls) < 59 else holder.release()
        real_sleep(0.012)

    real_sleep = time.sleep
    monkeypatch.setattr(time, "sleep", work)
    Lock(tmp_path / "lock", patience=0.3).release()
    assert next(polls, None) is None


@pytest.mark.parametrize("name", ["latest", "step_2.pt", "scores.csv"])
def test_a_pipe_in_the_run_is_never_opened(run, name):
    os.mkfifo(write_run(run, "1") / name)
    assert spawn("run", run, "--once", "--settle", "0", "--set", "scores=scores.csv").code == 0
    assert index_of(run)["resume"] == "step_1.pt"


def test_saves_that_come_faster_than_they_are_read_are_pruned_all_the_same(run, monkeypatch):
    """One task ends for every three saves."""
    monkeypatch.setattr("ckptd.planner.reads.TINY_BYTES", 0)
    run.mkdir(parents=True)
    reconciler, seen = reconciler_of(run, latest=1, disk__budget="100kB", export="none"), set()
    for step in range(1, 61):
        save_file_at(run, step)
        reconciler.hint(run)
        reconciler.reconcile()
        seen |= codes(reconciler.report)
        while reconciler.runner.waiting and reconciler.runner.waiting[0].kind == "probe":
            reconciler.runner.finish()
        if step % 3 == 0:
            reconciler.runner.finish()
    assert len(steps_in(run)) <= 10 and "backlog" in seen


def test_a_backlog_does_not_hide_a_disk_that_pruning_cannot_help(run):
    (write_run(run, "1 2 3") / "train.log").write_bytes(bytes(500_000))
    reconciler = reconciler_of(run, latest=1, disk__budget="200kB")
    reconciler.reconcile()
    assert (reconciler.report.runs[0].backlog, codes(reconciler.report)) == (3, {"disk-blocked"})


def test_two_daemons_with_different_policies_both_report_the_clash(run):
    write_run(run, "1")
    owner, same, other = (reconciler_of(run, latest=count) for count in (2, 2, 5))
    assert [codes(settle(daemon)) for daemon in (owner, same, owner)] == [set(), set(), set()]
    (of_other,), (of_owner,) = settle(other).problems, settle(owner).problems
    assert (of_other.code, of_owner.code) == ("policy-clash", "policy-clash")
    assert of_other.message.endswith("keep.latest=2") and of_owner.message.endswith("keep.latest=5")
    other.close()
    assert codes(settle(owner)) == set()


def named_by(run):
    index = index_of(run)
    entries = index["checkpoints"]
    names = [
        index["resume"],
        index["best"],
        index["weights"],
        *(e[key] for e in entries for key in ("path", "weights")),
    ]
    return [run / name for name in names if name]


def test_the_index_names_nothing_that_is_gone_at_any_moment_of_pruning(run, monkeypatch):
    real, renames = os.rename, []

    def rename(*arguments, **options):
        real(*arguments, **options)
        renames.append([path for path in named_by(run) if not path.exists()])

    monkeypatch.setattr(os, "rename", rename)
    for step in (1, 2, 3, 4):
        tend(write_run(run, f"{step}:0.{9 - step}"), latest=2, metric="loss:min", guard=True)
    assert len(renames) > 6 and not any(renames)


def test_with_no_daemon_the_commands_keep_the_index_true(run):
    tend(write_run(run, "1 2 3:nan"), guard=False)
    cli("reject", run / "step_2.pt")
    assert index_of(run)["resume"] == "step_1.pt"
    cli("repair", run, "--settle", "0")
    assert [entry["step"] for entry in index_of(run)["checkpoints"]] == steps_in(run) == [1]
    cli("repair", run, "--undo")
    cli("accept", run / "step_2.pt")
    assert index_of(run)["resume"] == "step_2.pt"


def test_once_says_what_it_waits_for(run):
    command = [*CKPTD, "run", write_run(run, "1 2"), "--once", "--keep-latest", "1", "--settle", "1h"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as once:
        assert any("that its newest saves are finished" in line for line in once.stderr)
        once.terminate()
