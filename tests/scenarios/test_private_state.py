"""A state folder that lies beside its run is closed to all whom the run is closed to."""

import os
import stat

import pytest
import torch
from support.driving import cli, reconciler_of, settle, spawn, tend
from support.saves import save_file_at, write_run


@pytest.fixture
def run(tmp_path):
    save_file_at(tmp_path / "checkpoints/checkpoint_0", 0, name="pytorch_model.bin")
    torch.save({"step": 0}, tmp_path / "checkpoints/checkpoint_0/random_states_0.pkl")
    before = os.umask(0o022)
    yield tmp_path / "checkpoints"
    os.umask(before)


def mode_of_state(run):
    return stat.S_IMODE((run.parent / ".ckptd-checkpoints").stat().st_mode)


@pytest.mark.parametrize("mode", [0o700, 0o750, 0o711, 0o755])
def test_it_is_made_with_the_mode_of_the_run(run, mode):
    run.chmod(mode)
    tend(run, guard=True)
    assert mode_of_state(run) == mode


def test_a_daemon_follows_a_run_that_is_closed_later_and_opens_nothing_again(run):
    daemon = reconciler_of(run)
    settle(daemon)
    for mode in (0o700, 0o755):
        run.chmod(mode)
        settle(daemon)
        assert mode_of_state(run) == 0o700
    daemon.close()


@pytest.mark.parametrize("command", ["pin", "resume", "verify"])
def test_a_command_follows_too(run, command):
    tend(run)
    run.chmod(0o750)
    assert cli(command, run / "checkpoint_0").code == 0
    assert mode_of_state(run) == 0o750


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can choose any group")
def test_it_gets_the_group_that_may_read_the_run(run):
    tend(run)
    run.chmod(0o750)
    os.chown(run, -1, 61013)
    tend(run)
    assert (mode_of_state(run), (run.parent / ".ckptd-checkpoints").stat().st_gid) == (0o750, 61013)


@pytest.mark.parametrize("was_open", [False, True])
def test_the_status_file_names_no_run_to_others_at_its_default_place(run, tmp_path, monkeypatch, was_open):
    if was_open:  # as an earlier version has left it
        (tmp_path / "state/ckptd").mkdir(parents=True)
        (tmp_path / "state/ckptd").chmod(0o755)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert spawn("run", "--once", write_run(run, "1"), "--settle", 0).code == 0
    (status,) = (tmp_path / "state").rglob("status-*.json")
    assert status.parent.stat().st_mode & 0o077 == 0
