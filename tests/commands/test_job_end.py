"""Exit 0 of `run --once` and `exec` means that the mirror has the saves, and that nothing of ckptd died."""

import errno
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import save_file
from support.driving import Daemon, reconciler_of, settle, spawn
from support.mirrors import folder_of, mirrored_steps, send
from support.processes import CKPTD, until
from support.saves import save_file_at, truncate, write_run

from ckptd.config.loading import load_settings
from ckptd.engine.reconciler import Finish
from ckptd.mirror.drain.check import MirrorCheck

QUICK = ("--settle", "0", "--set", "export=none")
slow = pytest.mark.integration


def gaps_of(daemon, is_draining=False):
    daemon.finish(Finish.NEWEST_ONLY if is_draining else Finish.EVERYTHING)
    settle(daemon)
    return MirrorCheck(daemon.volume, float("inf"), is_draining).gaps(daemon.plan)


def daemon_of(run, mirror, **settings):
    return reconciler_of(run, mirror__to=str(mirror), export="none", **settings)


def test_a_follower_looks_into_the_mirror_for_every_series(run, mirror):
    settle(owner := daemon_of(write_run(run, "10"), mirror))
    assert gaps_of(daemon_of(run, mirror)) == []
    save_file_at(run, 25, name="critic_step_{}.pt", size=64)
    (gap,) = gaps_of(daemon_of(run, mirror))
    assert "lacks critic_step_25.pt" in gap.message and gap.may_close
    (gap,) = gaps_of(daemon_of(run, mirror, mirror__keep__latest=5))
    assert not gap.may_close, "an owner with other rules may never send it"
    settle(owner)
    assert gaps_of(daemon_of(run, mirror)) == []


def test_a_follower_does_not_trust_a_commit_whose_file_is_gone(run, mirror):
    settle(owner := daemon_of(write_run(run, "10"), mirror))
    (folder_of(mirror, 10) / "step_10.pt").unlink()
    (gap,) = gaps_of(daemon_of(run, mirror))
    assert "step_10.pt is missing" in gap.message
    owner.close()


def test_the_drain_waits_for_the_newest_save_alone(run, mirror):
    (gap,) = gaps_of(daemon_of(write_run(run, "10 20"), mirror), is_draining=True)
    assert "lacks step_10.pt" in gap.message and not gap.may_close and mirrored_steps(mirror) == [20]


@pytest.mark.parametrize(
    ("flags", "seconds"), [({}, 10), ({"mirror.to": "/m"}, 600), ({"mirror.to": "/m", "drain": "0s"}, 0)]
)
def test_the_drain_is_long_with_a_mirror(run, flags, seconds):
    assert load_settings(None, flags, [run], {}).drain_s == seconds


@slow
def test_exec_with_a_mirror_uploads_without_watch(run, mirror, tmp_path):
    run.mkdir(parents=True)
    result = spawn("exec", run, *QUICK, "--mirror", mirror, "--", "cp", save_file_at(tmp_path, 10), run)
    assert (result.code, mirrored_steps(mirror)) == (0, [10]), result.err


def final_model_in(folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"fc.weight": torch.arange(64.0)}, folder / "model.safetensors")
    return folder / "model.safetensors"


def test_the_final_model_counts_too(run, mirror):
    settle(owner := daemon_of(write_run(run, "10"), mirror))
    final_model_in(run)
    (gap,) = gaps_of(daemon_of(run, mirror))
    assert "lacks model.safetensors" in gap.message and gap.may_close and gap.is_urgent
    settle(owner)
    assert gaps_of(daemon_of(run, mirror)) == []


@slow
def test_exec_waits_for_the_final_model_to_settle_and_sends_it(run, mirror, tmp_path):
    final, flags = final_model_in(tmp_path / "made"), ["--settle", "2s", "--mirror", mirror]
    result = spawn("exec", write_run(run, "10"), *flags, "--", "cp", final, run)
    sent = [path.read_bytes() for path in mirror.rglob("model.safetensors")]
    assert (result.code, sent) == (0, [final.read_bytes()]), result.err


@slow
def test_a_model_that_no_save_goes_with_is_mirrored_as_the_final_model(run, mirror, tmp_path):
    run.mkdir(parents=True)
    result = spawn("exec", run, *QUICK, "--mirror", mirror, "--", "cp", final_model_in(tmp_path / "m"), run)
    assert result.code == 0, result.err
    assert spawn("restore", mirror, tmp_path / "back", "--all").code == 0
    assert (tmp_path / "back/model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_a_latest_save_that_cannot_be_read_is_lacking(run, mirror):
    write_run(run, "10")
    (run / "step_20.pt").write_bytes(b"of no known format" * 1000)
    (gap,) = gaps_of(daemon_of(run, mirror))
    assert "step_20.pt is unreadable" in gap.message and not gap.may_close


@slow
def test_exec_waits_out_a_short_outage_when_its_trainer_has_ended(run, mirror, tmp_path):
    send(write_run(run, "10"), mirror)
    script = f"mv {mirror} {tmp_path}/away; mv {save_file_at(tmp_path, 20)} {run}"
    with started("exec", run, *QUICK, "--mirror", mirror, "--", "sh", "-c", script) as job:
        next(line for line in job.stderr if "it is tried again" in line)
        (tmp_path / "away").rename(mirror)
        assert (job.wait(120), mirrored_steps(mirror)) == (0, [10, 20])


@slow
def test_hooks_hear_of_the_final_model_only_when_it_is_damaged(run, tmp_path):
    command = ["sh", "-c", f'echo "$CKPTD_EVENT ${{CKPTD_CHECKPOINT##*/}}" >> {tmp_path}/heard']
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"hooks": [{"when": ["good", "damage"], "run": command}]}))
    final = final_model_in(write_run(run, "10"))
    spawn("run", run, "--once", *QUICK, "--config", config)
    truncate(final)
    spawn("run", run, "--once", *QUICK, "--config", config)
    assert (tmp_path / "heard").read_text().splitlines() == ["good step_10.pt", "damage model.safetensors"]


def test_a_folder_that_cannot_be_listed_may_hold_saves(run, mirror, monkeypatch):
    write_run(run / "open", "10"), write_run(run / "closed", "20")

    def scandir(path, real=os.scandir):
        if str(path) == str(run / "closed"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert [gap.path for gap in gaps_of(daemon_of(run, mirror))] == [run / "closed"]


@slow
def test_a_run_that_drops_away_with_its_last_save_is_no_success(run, mirror, tmp_path):
    script = f"cp {save_file_at(tmp_path, 20)} {run}; mv {run} {tmp_path}/away"
    result = spawn("exec", write_run(run, "10"), *QUICK, "--mirror", mirror, "--", "sh", "-c", script)
    assert result.code == 75 and "may not be in the mirror" in result.err, result.err


@slow
def test_beside_a_daemon_the_exit_code_is_that_of_the_mirror(run, tmp_path):
    mirror = tmp_path / "mirror"
    flags = [write_run(run, "10"), *QUICK, "--mirror", mirror]
    with Daemon(tmp_path / "daemon", *flags) as daemon:
        assert [spawn("run", "--once", *flags).code, spawn("exec", *flags, "--", "true").code] == [75, 75]
        mirror.mkdir()
        daemon.process.send_signal(signal.SIGSTOP)
        with started("run", "--once", *flags) as follower:
            next(line for line in follower.stderr if "the run's owner is to send it" in line)
            daemon.process.send_signal(signal.SIGCONT)
            assert (follower.wait(120), mirrored_steps(mirror)) == (0, [10])


@contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*CKPTD, *map(str, arguments)], start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@slow
@pytest.mark.parametrize("comes_back", [True, False])
def test_the_drain_tries_until_the_mirror_is_back_or_a_second_signal_comes(run, mirror, tmp_path, comes_back):
    send(write_run(run, "10"), mirror)
    script = f"trap 'mv {save_file_at(tmp_path, 20)} {run}; exit' TERM; echo; while :; do sleep 0.05; done"
    with started("exec", run, *QUICK, "--mirror", mirror, "--", "sh", "-c", script) as job:
        job.stdout.readline()
        mirror.rename(tmp_path / "away")
        job.terminate()
        next(line for line in job.stderr if "a second signal ends that" in line)
        if comes_back:
            (tmp_path / "away").rename(mirror)
        else:
            job.terminate()
        assert job.wait(60) == 143 and ("not-mirrored" in job.stderr.read()) != comes_back
    assert mirrored_steps(mirror if comes_back else tmp_path / "away") == [10, 20][: 1 + comes_back]


FAULTY = """
import sys, ckptd.cli.main, ckptd.daemon.service, ckptd.job.exec
def fail_once(owner, name):
    real = getattr(owner, name)
    def failing(*arguments):
        setattr(owner, name, real)
        raise RuntimeError("made up")
    setattr(owner, name, failing)
fail_once(ckptd.{}, {!r})
ckptd.cli.main.main(sys.argv[1:])
"""


@slow
@pytest.mark.parametrize(
    ("command", "owner", "method"),
    [
        ("run", "daemon.workers._Queue", "_run"),
        ("exec", "daemon.loop.Loop", "_rest"),
        ("exec", "daemon.service.Service", "_send_heartbeat"),
        ("exec", "job.monitor.Monitor", "_watch"),
    ],
)
def test_a_thread_that_dies_costs_no_save_and_is_no_success(run, mirror, command, owner, method):
    ending = ["--once"] if command == "run" else ["--", "sleep", "0.5"]
    arguments = [command, write_run(run, "10"), *QUICK, "--mirror", mirror, *ending]
    line = [sys.executable, "-c", FAULTY.format(owner, method), *arguments]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert (done.returncode, mirrored_steps(mirror)) == (1, [10]) and "made up" in done.stderr, done.stderr


@slow
def test_a_gpu_whose_name_is_not_text_is_still_reported(run, mirror, tmp_path):
    (tmp_path / "nvml.c").write_text("""
        int nvmlInitWithFlags(unsigned flags) { return 0; }
        int nvmlShutdown(void) { return 0; }
        int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
        int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { *device = (void *) 1; return 0; }
        int nvmlDeviceGetMemoryInfo(void *device, void *memory) { return 0; }
        int nvmlDeviceGetName(void *device, char *name, unsigned room) { name[0] = 0xf8; return 0; }""")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", "nvml.c"], cwd=tmp_path, check=True)
    flags = [*QUICK, "--mirror", mirror, "--status-file", tmp_path / "status.json"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = spawn("exec", write_run(run, "10"), *flags, "--", "true", env=environment)
    assert (result.code, mirrored_steps(mirror)) == (0, [10]), result.err
    assert '"GPU 0"' in (tmp_path / "status.json").read_text()


@slow
def test_a_sigterm_while_python_exits_does_not_requeue_a_finished_job(run):
    # What `sys` refers to is freed after Python has dropped its signal handlers.
    script = (
        "import os, sys, ckptd.cli.main\n"
        "class Late:\n"
        "    def __del__(self, kill=os.kill, pid=os.getpid()): kill(pid, 15)\n"
        "sys.late = Late()\n"
        "ckptd.cli.main.main(sys.argv[1:])\n"
    )
    assert subprocess.run([sys.executable, "-c", script, "exec", run, "--", "true"]).returncode == 0


@slow
@pytest.mark.parametrize("flags", [(), ("--allow-fresh-start",)])
def test_a_job_that_has_resumed_is_not_restarted_from_scratch_while_its_run_is_away(run, tmp_path, flags):
    script = f'echo "from $CKPTD_RESUME"; mv {write_run(run, "500")} {tmp_path}/away; exit 1'
    result = spawn("exec", run, "--restart", 1, *flags, "--", "sh", "-c", script)
    assert (result.code, result.out) == (75, f"from {run}/step_500.pt\n")


@slow
def test_nor_is_one_that_has_seen_its_trainer_save(run, tmp_path):
    run.mkdir(parents=True)
    seen = f"until [ -e {run}/.ckptd/guard ]; do sleep 0.05; done"
    script = f"echo launch; cp {save_file_at(tmp_path, 1)} {run}; {seen}; mv {run} {tmp_path}/away; exit 1"
    flags = [*QUICK, "--watch", "--set", "guard=true", "--restart", 1]
    result = spawn("exec", run, *flags, "--", "sh", "-c", script)
    assert (result.code, result.out) == (75, "launch\n"), result.err


@slow
def test_it_resumes_once_the_run_is_back(run, tmp_path):
    away, once = tmp_path / "away", tmp_path / "once"
    script = f'echo "$CKPTD_RESUME"; [ -e {once} ] && exit; touch {once}; mv {run} {away}; exit 1'
    with started("exec", write_run(run, "500"), "--restart", 9, "--", "sh", "-c", script) as job:
        next(line for line in job.stderr if "not started from scratch" in line)
        away.rename(run)
        assert (job.wait(60), job.stdout.read().split()) == (0, [f"{run}/step_500.pt"] * 2)


@slow
@pytest.mark.parametrize("and_its_killer", [False, True])
def test_the_next_exec_waits_for_the_last_save_of_a_killed_ones_trainer(run, tmp_path, and_its_killer):
    go = tmp_path / "go"
    wait = f"until [ -e {go} ]; do sleep 0.05; done"
    saving = f"touch {tmp_path}/asked; {wait}; mkdir -p {run}; cp {save_file_at(tmp_path, 7)} {run}"
    script = f"trap '{saving}; exit' TERM; echo from $CKPTD_RESUME; {wait}"
    line = ["exec", run, "--settle", "0", "--", "sh", "-c", f"exec 2>/dev/null; {script}"]
    with started(*line) as first:
        first.stdout.readline()
        (killer,) = (p for p in psutil.Process(first.pid).children() if "orphan_killer" in str(p.cmdline()))
        if and_its_killer:
            killer.kill()
        first.kill()
        try:
            with started(*line) as second:
                assert "an earlier `ckptd exec`" in second.stderr.readline()
                until(lambda: (tmp_path / "asked").exists())
                go.touch()
                assert (second.wait(60), second.stdout.read()) == (0, f"from {run}/step_7.pt\n")
        finally:
            go.touch()


@slow
def test_but_not_for_a_live_job_or_for_what_a_finished_one_has_left(run):
    left = psutil.Process(int(spawn("exec", run, "--", "sh", "-c", "sleep 600 >&- 2>&- & echo $!").out))
    line = ["exec", run, "--", "sh", "-c", "echo; exec sleep 600"]
    try:
        with started(*line) as first:
            first.stdout.readline()
            with started(*line) as second:
                second.stdout.readline()
                assert first.poll() is None and left.status() == psutil.STATUS_SLEEPING
    finally:
        left.kill()
