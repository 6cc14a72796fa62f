"""`ckptd exec` keeps a job running. Most of these use a stand-in that copies real saves."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.driving import cli, spawn, states
from support.processes import CKPTD, ROOT, until
from support.saves import assert_same_bits, steps_in, write_run
from support.servers import free_port

from ckptd.job.end import record_end
from ckptd.model.files import ReadOptions
from ckptd.resume.target import locate
from ckptd.store.volumes import Mount

FLAG = "--resume-flag=--resume_from_checkpoint"
# No test could wait for a torn save to settle.
NEVER_SETTLES = ("--settle", "1h")
slow = pytest.mark.integration


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("saves"), "1 2 3 4 5")
    write_run(folder / "nan", "1:nan 2:nan 3:nan 4:nan 5:nan")
    return folder


@pytest.fixture
def line(run, saves):
    def build(*flags, faults="", last=4, pause=0):
        trainer = [sys.executable, ROOT / "tests/guest/stand_in.py", saves, run, last, "--pause", pause]
        return [
            "exec",
            run,
            FLAG,
            *NEVER_SETTLES,
            *flags,
            "--",
            *trainer,
            *(f"--fault={f}" for f in faults.split()),
        ]

    return build


def noted(run, field):
    log = Path(f"{run}.log")
    lines = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    return [line[field] for line in lines if field in line]


def started(arguments, **options):
    return subprocess.Popen([*CKPTD, *map(str, arguments)], start_new_session=True, **options)


def test_progress_earns_further_restarts_and_no_torn_save_is_waited_for(run, line):
    result = spawn(*line("--restart", "1", faults="crash@2 crash@3"))
    assert (result.code, noted(run, "start")) == (0, [0, 1, 2]), result.err
    assert "waiting" not in result.err and set(states(run).values()) == {"good"}


def test_it_gives_up_with_the_trainers_code_after_a_growing_pause(run, line):
    result = spawn(*line("--restart", "2", faults="exit@2!"))
    assert (result.code, noted(run, "start")) == (7, [0, 1, 1])
    assert "1 of 2 follows in 0.5s" in result.err and "2 of 2 follows in 1s" in result.err


@slow
def test_a_torn_first_save_starts_again_from_scratch(run, line):
    assert (spawn(*line("--restart", "1", faults="crash@1")).code, noted(run, "start")) == (0, [0, 0])


@pytest.mark.parametrize("flags", [(), pytest.param(("--watch",), marks=slow)])
def test_the_next_exec_does_not_wait_either(run, line, flags):
    assert [spawn(*line(*flags, faults="crash@3")).code for _ in range(2)] == [137, 0]
    assert noted(run, "start") == [0, 2]


@slow
def test_nor_after_exec_itself_was_killed_with_its_trainer(run, line):
    with started(line(faults="hang@3")) as job:
        until(lambda: (run / "step_2.pt").exists() and states(run).get(2) == "good")
        write_run(run, "3:torn")
        os.killpg(job.pid, signal.SIGKILL)
    assert (spawn(*line()).code, noted(run, "start")) == (0, [0, 2])


@pytest.mark.parametrize("doubt", [None, "nfs4", "unknown-fs", "other ranks", "other job", "open file"])
def test_a_torn_save_counts_as_abandoned_only_if_nothing_else_can_be_writing(run, monkeypatch, doubt):
    write_run(run, "1 2:torn")
    if doubt in ("nfs4", "unknown-fs"):
        monkeypatch.setattr("ckptd.store.volumes.mounts", lambda: [Mount(run, doubt)])
    monkeypatch.setenv("WORLD_SIZE", "2" if doubt == "other ranks" else "1")
    marker = {"CKPTD_EXEC_ID": f"1:{run.parent if doubt == 'other job' else '/elsewhere'}"}
    with (
        (run / "step_2.pt").open("ab" if doubt == "open file" else "rb"),
        subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=marker),
    ):
        record_end(locate(run, ReadOptions()), (), finished=False)
    assert states(run, *NEVER_SETTLES)[2] == ("writing" if doubt else "incomplete")
    write_run(run, "3:torn")
    assert states(run, *NEVER_SETTLES)[3] == "writing", "it was begun after that trainer had ended"


@slow
def test_no_process_of_the_failed_trainer_is_left_beside_the_next(run, line):
    assert spawn(*line("--restart", "1", faults="worker@2 crash@2")).code == 0
    (worker,) = noted(run, "worker")
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie"


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), pytest.param(signal.SIGINT, 130, marks=slow)]
)
def test_a_signal_to_stop_is_no_failure(run, line, number, code):
    with started(line("--restart", "5", faults="hang@2")) as job:
        until(lambda: noted(run, "hanging"))
        job.send_signal(number)
        assert (job.wait(60), noted(run, "start")) == (code, [0])


@slow
def test_a_sigterm_between_two_launches_ends_the_job(run, line):
    with started(
        line("--restart", "20", "--watch", faults="exit@2!"), stderr=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stderr if "restart 3 of" in line)
        job.terminate()
        assert job.wait(60) == 143 and len(noted(run, "start")) < 6
    assert cli("ls", run, "--json").json["runs"][0]["checkpoints"][0]["held"] is False


@pytest.mark.parametrize("pause", [0, pytest.param(1.5, marks=slow)], ids=["it ends first", "it is stopped"])
def test_a_trainer_that_saves_nan_goes_back(run, line, pause):
    flags = ("--watch", "--restart", "1", "--restart-on", "nonfinite")
    result = spawn(
        *line(*flags, faults="nan@3 nan@4" if not pause else "nan@3", last=5 if pause else 4, pause=pause)
    )
    assert result.code == 0 and len(noted(run, "start")) == 2, result.err
    assert set(states(run).values()) == {"good"} or noted(run, "start") == [0, 4]
    assert ("stopping the trainer" in result.err) or not pause


@slow
def test_nan_at_every_try_ends_with_4_and_not_with_a_code_that_requeues(run, line):
    result = spawn(*line("--watch", "--restart", "1", "--restart-on", "nonfinite", faults="nan@2! hang@3!"))
    assert (result.code, noted(run, "start")) == (4, [0, 1]), result.err


@slow
def test_a_trainer_that_hangs_goes_back_and_the_hooks_hear_of_it(run, line, tmp_path):
    script = f'echo "$CKPTD_CODE" >> {tmp_path}/codes'
    hooks = json.dumps([{"when": "problem", "run": ["sh", "-c", script]}])
    flags = ("--watch", "--restart", "1", "--restart-on", "stalled", "--set", "stall_after=3s")
    result = spawn(*line(*flags, "--set", f"hooks={hooks}", faults="hang@3"))
    assert (result.code, noted(run, "start")) == (0, [0, 2]), result.err
    assert set((tmp_path / "codes").read_text().split()) == {"stalled", "trainer-failed"}


def test_a_first_start_reports_no_missing_root(run):
    result = spawn("exec", run, "--watch", "--", "sleep", "0.5")
    assert result.code == 0 and "root-missing" not in result.err and not run.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--restart-on nonfinite --restart 1", "needs --watch"),
        ("--restart-on nonfinite --watch", "--restart N"),
        ("--restart-on Stalled --restart 1 --watch", "stall_after"),
        ("--restart-on nan --restart 1 --watch", "not 'nan'"),
    ],
)
def test_flags_that_could_not_work_are_refused(run, flags, message):
    result = cli("exec", run, *flags.split(), "--", "true")
    assert result.code == 2 and message in result.err


@slow
@pytest.mark.parametrize("launcher", ["python", "torchrun", "accelerate", "sh"])
def test_after_sigterm_each_launcher_lets_its_trainer_save_and_the_job_is_requeued(run, saves, launcher):
    words = {
        "python": [sys.executable],
        "torchrun": [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            "--local-addr=127.0.0.1",
            "--rdzv-backend=static",
            f"--master-port={free_port()}",
        ],
        "accelerate": [sys.executable, "-m", "accelerate.commands.launch", "--cpu"],
        "sh": ["sh", "-c", '"$@"; exit 1', "sh", sys.executable],
    }[launcher]
    trainer = [ROOT / "tests/guest/stand_in.py", saves, run, 5, "--pause", 2]
    with started(["exec", run, "--restart", "3", "--", *words, *trainer]) as job:
        until(lambda: noted(run, "start"))
        job.terminate()
        assert job.wait(60) == 143
    assert steps_in(run)[-1:] == noted(run, "stopped") != []


@slow
def test_one_line_takes_a_real_trainer_through_a_crash_a_hang_and_a_nan(tmp_path):
    def job(name, *more):
        run, weights = tmp_path / name, tmp_path / f"{name}.pt"
        return [sys.executable, "-m", "runs.long_job", "trainer", run, weights, *more]

    subprocess.run(job("whole"), cwd=ROOT / "tests", check=True, capture_output=True)
    flags = [
        "--watch",
        "--restart",
        "2",
        "--restart-on",
        "nonfinite,stalled",
        "--set",
        "stall_after=15s",
        FLAG,
    ]
    result = spawn("exec", tmp_path / "run", *flags, "--", *job("run", "--faults"), cwd=ROOT / "tests")
    said = [line for line in result.err.splitlines() if "; restart " in line]
    print(*said, sep="\n")
    assert result.code == 0 and len(said) == 3, result.err
    assert "exited with 137" in said[0] and "saved nothing" in said[1] and "NaN" in said[2]
    assert_same_bits(torch.load(tmp_path / "run.pt"), torch.load(tmp_path / "whole.pt"))


@slow
def test_a_trainer_that_comes_no_further_than_before_is_given_up(run, saves, tmp_path):
    # It ignores the resume point, and by turns gets to step 3 and to step 2.
    count = f"echo >> {tmp_path}/launches; n=$(wc -l < {tmp_path}/launches)"
    script = f"{count}; mkdir -p {run}; rm -f {run}/*.pt; cp {saves}/step_$((2 + n % 2)).pt {run}; exit 7"
    assert spawn("exec", run, "--restart", 2, "--", "sh", "-c", script).code == 7
    assert (tmp_path / "launches").read_text() == "\n" * 3


@slow
def test_a_failure_that_leaves_nothing_to_resume_from_is_still_reported(run, saves):
    script = f"mkdir -p {run}; head -c 999 {saves}/step_1.pt > {run}/last.pt; exit 9"
    result = spawn("exec", run, "--restart", 2, "--", "sh", "-c", script)
    assert result.code == 4 and "exited with 9, and cannot be restarted" in result.err


@slow
def test_a_save_under_a_temporary_name_is_no_stall_and_another_series_nan_no_fault(run, saves):
    grow = f"for _ in $(seq 12); do head -c 9999 /dev/zero >> {run}/gen_step_2.pt.tmp; sleep 0.4; done"
    script = f"mkdir -p {run}; cp {saves}/step_1.pt {run}/gen_step_1.pt"
    script += f"; cp {saves}/nan/step_2.pt {run}/probe_step_2.pt"
    flags = ["--watch", "--restart", 1, "--restart-on", "nonfinite,stalled", "--set", "stall_after=2s"]
    result = spawn("exec", run, *flags, "--series", "gen", "--", "sh", "-c", f"{script}; {grow}")
    assert result.code == 0 and "the trainer" not in result.err.replace("check the trainer", "")


@slow
def test_after_sigterm_a_shells_trainer_keeps_its_workers_and_its_pipe_until_it_has_saved(run, tmp_path):
    (tmp_path / "train.py").write_text(
        "import signal, subprocess, time\n"
        "worker = subprocess.Popen(['sleep', '600'])\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print('saved', worker.poll()), exit()))\n"
        "print('ready', flush=True)\n"
        "time.sleep(600)\n"
    )
    command = ["exec", run, "--", "bash", "-c", f"{sys.executable} {tmp_path}/train.py | tee /dev/null; true"]
    with started(command, stdout=subprocess.PIPE, text=True) as job:
        job.stdout.readline()
        job.terminate()
        assert (job.stdout.read(), job.wait(60)) == ("saved None\n", 143)
