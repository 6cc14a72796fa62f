import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import pytest
import torch
from support.driving import cli, index_of, spawn, tend
from support.killing import kill_at_boundary
from support.processes import CKPTD, ROOT, forked, run_script, until
from support.saves import assert_same_bits, save_file_at, set_mtime, steps_in, write_run, zero_block

ECHO = [
    sys.executable,
    "-c",
    "import json, os, sys; print(json.dumps([sys.argv[1:], os.getenv('CKPTD_RESUME')]))",
]
HF, LIGHTNING = ROOT / "examples/hf_trainer.py", ROOT / "examples/lightning_trainer.py"
FLAGS = {HF: "--resume_from_checkpoint", LIGHTNING: "--ckpt_path"}


def launched(run, *flags):
    result = spawn("exec", run, "--settle", "0", *flags, "--", *ECHO)
    assert result.code == 0, result.err
    return result.json


def test_the_flag_is_added_only_when_there_is_a_resume_point(run, monkeypatch):
    monkeypatch.setenv("CKPTD_RESUME", "left by an outer job")
    assert launched(run, "--resume-flag=--resume") == [[], None]
    assert not run.exists()
    path = str(save_file_at(run, 1))
    assert launched(run, "--resume-flag=--resume") == [["--resume", path], path]
    assert launched(run, "--resume-flag=--resume=") == [[f"--resume={path}"], path]
    assert launched(run) == [[], path]


@pytest.mark.parametrize("name", ["run", "it's a run, [1] ${x}"])
def test_hydra_reads_the_path_that_was_meant(tmp_path, name):
    path = save_file_at(tmp_path / name, 3, name="epoch=1-step={}.ckpt")
    (tmp_path / "config.yaml").write_text("ckpt_path: null\n")
    script = "import hydra; hydra.main('.', 'config', '1.3')(lambda config: print(config.ckpt_path))()"
    (tmp_path / "train.py").write_text(script)
    result = spawn(
        "exec", path.parent, "--resume-flag=ckpt_path=", "--", sys.executable, "train.py", cwd=tmp_path
    )
    assert result.path == path


def test_it_refuses_to_start_from_scratch_over_damage_unless_told_to(run):
    write_run(run, "1:flip")
    result = spawn("exec", run, "--", *ECHO)
    assert (result.code, result.out, steps_in(run)) == (4, "", [1])
    assert launched(run, "--allow-fresh-start") == [[], None]


@pytest.mark.parametrize(("command", "code"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_it_returns_the_trainers_exit_code(run, command, code):
    assert spawn("exec", run, "--", "sh", "-c", command).code == code


def test_a_trainer_that_is_not_there(run):
    assert spawn("exec", run, "--", "no-such-trainer").code == 127


@pytest.mark.parametrize(
    ("name", "own_code", "code"), [("TERM", 0, 143), ("TERM", 1, 143), ("USR1", 0, 0), ("INT", 3, 3)]
)
def test_signals_are_forwarded(run, name, own_code, code):
    script = f"trap 'exit {own_code}' {name}; echo ready; for _ in $(seq 1200); do sleep 0.05; done; exit 99"
    command = [*CKPTD, "exec", run, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as job:
        job.stdout.readline()
        job.send_signal(getattr(signal, f"SIG{name}"))
        assert job.wait(60) == code


def test_pruning_cannot_remove_the_checkpoint_during_the_load(run):
    write_run(run, "1")
    command = [*CKPTD, "exec", run, "--", "sh", "-c", "echo loading; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        # Not even a rejection frees it, once a save of another's making has become the resume point.
        job.send_signal(signal.SIGSTOP)
        cli("reject", run / "step_1.pt")
        tend(write_run(run, "2 3"), latest=1)
        assert steps_in(run) == [1, 3]
        job.send_signal(signal.SIGCONT)
        until(lambda: tend(run, latest=1) and steps_in(run) == [3])
        assert job.poll() is None, "a new save shows that the trainer has loaded"


def test_the_order_is_recorded_before_the_launch(run):
    launched(write_run(run, "100 900"))
    assert launched(write_run(run, "200"))[1] == str(run / "step_200.pt")


@pytest.mark.integration
def test_watch_runs_the_daemon_and_settles_the_last_save(run):
    flags = ["--watch", "--keep-latest", "2", "--settle", "300ms"]
    result = spawn("exec", run, *flags, "--", sys.executable, ROOT / "examples/plain_loop.py", run, 10)
    assert result.code == 0, result.err
    assert (steps_in(run), index_of(run)["resume"]) == ([8, 10], "step-00000010")


def test_watch_does_not_keep_a_finished_job_for_a_scrub(run):
    tend(write_run(run, "1", size=2_000_000))
    assert (
        spawn(
            "exec", run, "--watch", "--set", "scrub=1ms", "--set", "scrub_limit=1B/s", "--", "sleep", "1"
        ).code
        == 0
    )


def train_by_fork(script, run, kill=None):
    """`exec` repairs and chooses for real. A fork with its arguments then spares the trainer's imports."""
    added, point = launched(run, f"--resume-flag={FLAGS[script]}")

    def train():
        if kill:
            kill_at_boundary(run, *kill)
        run_script(script, run, *added)

    return point, forked(train, allowed=(0, -signal.SIGKILL))


def train_under_exec(script, run, kill=None):
    killer = [ROOT / "tests/support/killing.py", *kill] if kill else []
    flag = f"--resume-flag={FLAGS[script]}"
    result = spawn("exec", run, "--settle", "0", flag, "--", sys.executable, *killer, script, run)
    assert result.code in (0, 137), result.err
    said = [line for line in result.err.splitlines() if line.startswith("ckptd: resuming from ")]
    return said[0].removeprefix("ckptd: resuming from ") if said else None, result.code


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    runs = {script: tmp_path_factory.mktemp("uninterrupted") for script in FLAGS}
    for script, run in runs.items():
        run_script(script, run)  # here, so that each fork finds everything imported
    return runs


@pytest.mark.integration
@pytest.mark.parametrize("train", [train_by_fork, pytest.param(train_under_exec, marks=pytest.mark.campaign)])
@pytest.mark.parametrize(
    ("script", "save", "before"),
    [
        pytest.param(HF, "checkpoint-2", None, marks=pytest.mark.campaign),
        pytest.param(HF, "checkpoint-4", "checkpoint-2", marks=pytest.mark.integration),
        (LIGHTNING, "epoch=0-step=4.ckpt", None),
        pytest.param(LIGHTNING, "epoch=1-step=8.ckpt", "epoch=0-step=4.ckpt", marks=pytest.mark.integration),
    ],
    ids=["trainer first", "trainer later", "lightning first", "lightning later"],
)
def test_a_kill_at_any_file_boundary_ends_on_the_same_weights(
    tmp_path, monkeypatch, uninterrupted, train, script, save, before
):
    # Across filesystems Lightning copies in place, so that its files can tear too.
    scratch = tempfile.mkdtemp(dir="/dev/shm")
    monkeypatch.setenv("TMPDIR", scratch)
    monkeypatch.setattr(tempfile, "tempdir", scratch)
    points = []
    while points[-1:] != [save] or (script is LIGHTNING and points[-3:] != [save] * 3):
        run = tmp_path / str(len(points))
        assert train(script, run, (save, len(points)))[1] != 0, "it was not killed"
        is_whole = _is_whole(next(run.rglob(save), run / save))
        point, code = train(script, run)
        points.append(point and os.path.basename(point))
        assert (code, points[-1]) == (0, save if is_whole else before)
        assert_same_bits(run / "model.safetensors", uninterrupted[script] / "model.safetensors")
    shutil.rmtree(scratch)
    print(f"{len(points)} kills")
    assert points.count(before) >= (7 if script is HF else 1)


def _is_whole(path):
    try:
        return bool(
            json.loads((path / "trainer_state.json").read_text()) if path.is_dir() else torch.load(path)
        )
    except Exception:
        return False


def _new_weights_beside_an_old_optimizer(save):
    set_mtime(save, time.time() - 60)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (save / name).write_bytes((save.parent / "checkpoint-2" / name).read_bytes())


SILENT = {
    "optimizer missing": (False, lambda save: (save / "optimizer.pt").unlink()),
    "weights zeroed": (True, lambda save: zero_block(save / "model.safetensors", keep_mtime=True)),
    "half re-saved, unseen": (False, _new_weights_beside_an_old_optimizer),
    "half re-saved": (True, _new_weights_beside_an_old_optimizer),
}


@pytest.mark.integration
@pytest.mark.parametrize("fault", SILENT)
def test_resumes_that_would_exit_0_with_the_wrong_weights_are_prevented(tmp_path, uninterrupted, fault):
    was_seen, damage = SILENT[fault]
    run = shutil.copytree(uninterrupted[HF], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-6"))
    if was_seen:
        tend(run)
    damage(run / "checkpoint-4")
    alone = shutil.copytree(run, tmp_path / "alone")
    forked(run_script, HF, alone, FLAGS[HF], alone / "checkpoint-4")
    with pytest.raises(AssertionError):
        assert_same_bits(alone / "model.safetensors", uninterrupted[HF] / "model.safetensors")
    assert train_by_fork(HF, run) == (str(run / "checkpoint-2"), 0)
    assert_same_bits(run / "model.safetensors", uninterrupted[HF] / "model.safetensors")


@pytest.mark.parametrize(
    ("script", "weights"), [("accelerate_loop.py", "."), ("plain_loop.py", "step-00000008")]
)
def test_the_examples_that_call_ckptd_resume_exactly(tmp_path, script, weights):
    for name, lengths in (("whole", [8]), ("resumed", [5, 8])):
        for steps in lengths:
            forked(run_script, ROOT / "examples" / script, tmp_path / name, steps)
    assert len(steps_in(tmp_path / "resumed")) == 4
    assert_same_bits(*(tmp_path / name / weights / "model.safetensors" for name in ("whole", "resumed")))
