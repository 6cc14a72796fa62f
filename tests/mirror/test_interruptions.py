"""Whatever ends an upload, a restore or a deletion in the mirror, each save is whole or absent."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support.driving import cli, resumed
from support.interrupting import interrupt_at
from support.mirrors import commits_in, mirrored_steps, resume, send
from support.processes import ROOT, forked
from support.saves import save_folder_at, snapshot, state_at, write_run
from support.servers import Minio

_NOT_REACHED = 42


def contents(folder):
    return {name: digest for name, (digest, _) in snapshot(folder).items()}


def save_in_two_files(run, step, *_, **__):
    run.mkdir(parents=True, exist_ok=True)
    state = state_at(step)
    torch.save(state["model"], run / f"model_step_{step}.pt")
    torch.save(state["optimizer"], run / f"optimizer_step_{step}.pt")
    (run / "latest").write_text(f"model_step_{step}.pt")
    return run / f"model_step_{step}.pt"


def at_each_change(fault, prepare, work):
    """Yield after `work` has been interrupted at its first change, then at its second, and so on."""

    def interrupted(position):
        was_reached = interrupt_at(position, fault)
        work()
        os._exit(0 if was_reached() else _NOT_REACHED)

    for position in itertools.count():
        prepare()
        if forked(interrupted, position, allowed=(0, -signal.SIGKILL, _NOT_REACHED)) == _NOT_REACHED:
            assert position > 10
            return
        yield


def putting_back(root, scratch):
    shutil.copytree(root, scratch, symlinks=True)

    def put_back():
        shutil.rmtree(root)
        shutil.copytree(scratch, root, symlinks=True)

    return put_back


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["crash", pytest.param("full", marks=pytest.mark.campaign)])
def test_an_upload_and_the_deletion_that_follows(tmp_path, fault):
    run, mirror = tmp_path / "root/run", tmp_path / "root/mirror"
    mirror.mkdir(parents=True)
    send(write_run(run, "10", save_folder_at), mirror, m_latest=1)
    whole = contents(write_run(run, "20", save_folder_at))
    prepare = putting_back(tmp_path / "root", tmp_path / "copy")
    for _ in at_each_change(fault, prepare, lambda: send(run, mirror, m_latest=1)):
        assert commits_in(mirror)
        for folder, commit in commits_in(mirror).items():
            assert len(files := contents(folder)) == len(commit["files"]) == 3
            assert files.items() <= whole.items()
        send(run, mirror, m_latest=1)
        assert mirrored_steps(mirror) == [20]


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["crash", pytest.param("full", marks=pytest.mark.campaign)])
def test_a_restore_over_a_torn_save(tmp_path, mirror, monkeypatch, fault):
    monkeypatch.setenv("CKPTD_SETTLE", "0")
    source, run = tmp_path / "source", tmp_path / "root/run"
    whole = contents(write_run(source, "10 20", save_in_two_files))
    send(source, mirror)
    write_run(run, "10 20:torn", save_in_two_files)
    (run / "latest").write_text("model_step_10.pt")
    prepare = putting_back(tmp_path / "root", tmp_path / "copy")
    for _ in at_each_change(fault, prepare, lambda: resume(run, mirror)):
        # Even without the mirror, half of the save is never the answer.
        step = resumed(run).removeprefix("model_step_")
        assert all(
            contents(run)[f"{part}_step_{step}"] == whole[f"{part}_step_{step}"]
            for part in ("model", "optimizer")
        )
        assert resume(run, mirror).path.name == "model_step_20.pt" and contents(run) == whole


@pytest.mark.campaign
@pytest.mark.parametrize("victim", ["ckptd", "server"])
@pytest.mark.parametrize("work", ["send", "restore"])
def test_at_each_request_to_a_real_server(tmp_path, monkeypatch, victim, work):
    server = Minio(tmp_path / "server")
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    source = write_run(tmp_path / "source", "10", save_folder_at)
    whole = contents(source) | contents(write_run(tmp_path / "next", "20", save_folder_at, size=2_500_000))
    try:
        for position in itertools.count():
            url, run = f"{server.url}/{position}", shutil.copytree(source, tmp_path / str(position))
            send(run, url)
            shutil.copytree(tmp_path / "next/step_20", run / "step_20")
            if work == "restore":
                send(run, url)
                shutil.rmtree(run)
            pid = server.process.pid if victim == "server" else 0
            script = [
                sys.executable,
                "-m",
                "support.interrupted_store",
                work,
                run,
                url,
                str(position),
                str(pid),
            ]
            code = subprocess.run(script, cwd=ROOT / "tests").returncode
            if code == _NOT_REACHED:
                break
            assert code == (0 if pid else -signal.SIGKILL)
            if pid:
                server.kill()
                server.start()
            everything = cli("restore", url, new := tmp_path / "new", "--all")
            assert everything.code == 0 and contents(new).items() <= whole.items(), everything
            assert len(contents(new)) == 3 * len(everything.out.split()) > 0
            if work == "send":
                send(run, url, m_latest=1)
                (only,) = cli("ls", run, "--mirror", url, "--json").json["runs"]
                assert [save["step"] for save in only["mirror"]["checkpoints"]] == [20]
            else:
                assert len(contents(run)) in (0, 3) and resume(run, url).path.name == "step_20"
            shutil.rmtree(new)
            shutil.rmtree(run)
        print(f"{work}: {victim} was killed at each of {position} moments")
        assert position > 10
    finally:
        server.kill()
