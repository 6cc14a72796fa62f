"""The README's commands, beside a real fine-tuning and a real daemon, through a SIGKILL in mid-save."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
from runs.fine_tune import MODEL, answer_of
from safetensors.torch import load_file
from support.driving import Daemon, spawn
from support.processes import CKPTD, ROOT, until

pytestmark = pytest.mark.integration
SCRIPT, KILLER = ROOT / "tests/runs/fine_tune.py", ROOT / "tests/support/killing.py"


def load_full(folder):
    from transformers import AutoModelForCausalLM

    model, doubts = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(doubts.values())
    return model


def load_lora(folder):
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(folder)


def load_lightning(folder):
    from runs.lightning_run import Regressor

    module = Regressor(**json.loads((folder / "config.json").read_text()))
    module.load_state_dict(load_file(folder / "model.safetensors"))
    return module


# The loader, the resume flag, the fourth save, and the boundary in it (see killing.py) at which to kill.
KINDS = {
    "full": (load_full, "--resume_from_checkpoint", "checkpoint-8", 11),
    "lora": (load_lora, "--resume_from_checkpoint", "checkpoint-8", 11),
    "lightning": (load_lightning, "--ckpt_path", "epoch=3-step=8.ckpt", 0),
}


def fetch_the_model():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.fixture
def environment(tmp_path):
    """From a TMPDIR on another filesystem Lightning copies a save in place, so that it can tear."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.getenv("PYTHONPATH")]))
        yield os.environ | {"TMPDIR": scratch, "PYTHONPATH": path}
    shutil.rmtree(tmp_path)  # several GB


@contextlib.contextmanager
def started(command, environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **pipes) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


def steps_of(daemon, name):
    """Of the saves for which it has logged that event. Each save's name ends in its step."""
    events = map(json.loads, daemon.log.split("\n")[:-1])
    paths = (event["path"] for event in events if event["event"] == name)
    return {int(match[1]) for path in paths if (match := re.search(r"[-=](\d+)(\.ckpt)?$", path))}


@pytest.mark.parametrize("kind", KINDS)
def test_export_an_unfinished_run_then_finish_it_after_a_kill_in_mid_save(tmp_path, environment, kind):
    load, resume_flag, fourth_save, boundary = KINDS[kind]
    if kind != "lightning":
        fetch_the_model()
    runs, archive, release = tmp_path / "runs", tmp_path / "archive", tmp_path / "release"
    (run := runs / "gpt").mkdir(parents=True)
    policy = ["--keep-latest", "1", "--keep-best", "1", "--metric", "eval_loss:min", "--min-free", "1MiB"]
    settings = [f"archive.to={archive}", "guard=true", "prune=always", "settle=500ms", "log_format=json"]
    launch = ["exec", run, f"--resume-flag={resume_flag}", "--", sys.executable]
    saves = {}

    def assert_is_step(folder, step):
        assert answer_of(load(folder)) == pytest.approx(saves[step]["answer"], rel=1e-6)

    def best():
        return min(saves, key=lambda step: saves[step]["eval_loss"])

    with Daemon(tmp_path / "daemon", runs, *policy, *(f"--set={setting}" for setting in settings)) as daemon:
        with started([*CKPTD, *launch, KILLER, fourth_save, boundary, SCRIPT, run, kind], environment) as job:
            for step in (2, 4, 6):
                saves[step] = json.loads(job.stdout.readline())
                if step == 6:
                    assert best() != 6, "`--best` could pass by taking the newest"
                    assert spawn("export", run, "--best", "-o", release).code == 0
                    assert_is_step(release, best())
                    until(lambda: 6 in steps_of(daemon, "guarded"), 120)
                job.stdin.write(b"\n")
            assert job.wait(300) == 128 + signal.SIGKILL
        (torn,) = run.rglob(fourth_save)
        assert spawn("verify", torn).code in (4, 75)
        if kind != "lightning":
            from transformers import AutoTokenizer

            assert (torn / "optimizer.pt").exists() and not (torn / "trainer_state.json").exists()
            assert AutoTokenizer.from_pretrained(release)("The weather").input_ids == [464, 6193]

        restart = spawn(*launch, SCRIPT, run, kind, env=environment, stdin=subprocess.DEVNULL)
        assert restart.code == 0, restart.err
        later = {save["step"]: save for save in map(json.loads, restart.out.splitlines())}
        assert list(later) == [8, 10], "it did not go on from step 6"
        saves |= later
        assert len({tuple(save["answer"]) for save in saves.values()}) == 5

        # Lightning restarts in a new version_N, and each of those keeps its own latest and best.
        pruned = {2} if kind == "lightning" else set(saves) - {best(), 10}
        until(lambda: steps_of(daemon, "deleted") >= pruned and 10 in steps_of(daemon, "guarded"), 120)
        until(lambda: not daemon.problems)
        assert daemon.stop() == 0

    assert spawn("resume", run, "--json").json["step"] == 10
    assert spawn("verify", run).code == 0
    assert spawn("export", run, "--best", "-o", release).code == 0
    assert_is_step(release, best())
    for step in pruned:
        (folder,) = archive.rglob(f"*[-=]{step}")
        assert_is_step(folder, step)
