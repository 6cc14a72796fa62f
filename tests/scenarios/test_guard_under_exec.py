"""`exec` without `--watch` guards what its trainer saves, and leaves a run to its daemon."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from support.driving import Daemon, cli, resumed
from support.processes import until
from support.saves import assert_same_bits, save_file_at, save_folder_at, state_at, steps_in, write_run

from ckptd.job.guardian import pause_after


@contextmanager
def training(run, *flags):
    """Keep a job running, while the test saves in its trainer's place."""
    trainer = ["sh", "-c", "echo started; read line; exit 0"]
    command = [sys.executable, "-m", "ckptd", "exec", run, "--settle", "0", *flags, "--", *trainer]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "started\n"
        yield
        job.stdin.close()
        assert job.wait(60) == 0


def copies(run):
    return list(run.glob(".ckptd/guard/*/record.json"))


def test_a_first_job_that_overwrites_its_only_save_with_nan_loses_one_save(run):
    with training(run):
        for step in (1, 2):
            before = copies(run)
            save_file_at(run, step, name="last.pt")
            until(lambda: len(now := copies(run)) == 1 and now != before)  # noqa: B023
        save_file_at(run, 3, name="last.pt", nan=True)
    assert_same_bits(torch.load(cli("resume", run).path)["model"], state_at(2)["model"])


def test_a_look_that_had_to_wait_for_a_core_does_not_put_off_the_next_for_long():
    assert pause_after(duration=0.75, cpu_time=0.01) < 5 < pause_after(duration=0.75, cpu_time=0.75)


def test_the_first_save_with_nan_gets_a_warning(run, capfd):
    write_run(run, "1")
    with training(run):
        before = copies(run)
        save_file_at(run, 2, nan=True)
        save_file_at(run, 3, nan=True)
        until(lambda: cli("ls", run, "--quick").out.count("nonfinite") == 2)
        save_file_at(run, 4)
        until(lambda: set(copies(run)) - set(before))
    assert capfd.readouterr().err.count(f"the trainer saved {run}/step_") == 1


def test_a_trainer_that_rotates_its_last_good_save_away_resumes_from_it(run):
    with training(run):
        save_folder_at(run, 1)
        until(lambda: copies(run))
        save_folder_at(run, 2, nan=True)
        shutil.rmtree(run / "step_1")
    assert cli("resume", run, "--json").json["step"] == 1


def test_the_best_version_of_a_name_outlasts_worse_ones(run):
    with training(run, "--metric", "loss:min"):
        for count, (step, loss) in enumerate([(1, 0.1), (2, 0.5)], 1):
            save_file_at(run, step, loss, name="last.pt")
            until(lambda: len(copies(run)) == count)  # noqa: B023
    assert cli("resume", run, "--best", "--metric", "loss:min", "--json").json["step"] == 1


def test_a_finished_job_leaves_no_copy_and_has_pruned_nothing(run):
    write_run(run, "1 2")
    (run / ".ckptd.yaml").write_text("keep: {latest: 1}")
    with training(run):
        before = copies(run)
        save_file_at(run, 3)
        until(lambda: set(copies(run)) - set(before))
    assert (copies(run), steps_in(run), resumed(run)) == ([], [1, 2, 3], "step_3.pt")


@pytest.mark.integration
def test_a_daemon_that_comes_later_still_prunes_the_run(run, tmp_path):
    with training(run):
        save_file_at(run, 1)
        until(lambda: copies(run))
        with Daemon(tmp_path / "daemon", run, "--keep-latest", "1", "--settle", "0") as daemon:
            save_file_at(run, 2)
            until(lambda: steps_in(run) == [2])
            assert not daemon.problems
    assert "step_2.pt" in os.listdir(run)
