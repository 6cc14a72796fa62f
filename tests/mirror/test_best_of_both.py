"""`--best` and `export` choose among the saves on the disk and those in the mirror."""

import shlex
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.driving import cli
from support.mirrors import folder_of, lose, resume, send
from support.saves import flip_bit, snapshot, state_at, steps_in, write_run

import ckptd

BEST = ("--best", "--metric", "loss:min")


def assert_is_mean_of(path, *steps):
    exported, models = load_file(path), [state_at(step)["model"] for step in steps]
    floats = [name for name, tensor in models[0].items() if tensor.is_floating_point()]
    assert floats
    for name in floats:
        torch.testing.assert_close(exported[name], sum(model[name] for model in models) / len(models))


@pytest.fixture
def restored(run, mirror):
    """A new disk, which has only the last save and the worst."""
    send(write_run(run, "1:0.2 2:0.1 3:0.4 4:0.5"), mirror)
    resume(lose(run), mirror)
    assert steps_in(run) == [4]
    return run


@pytest.mark.parametrize(
    ("flags", "steps"), [(BEST, [2]), ((*BEST, "--average", 2), [1, 2]), (("--average", 3), [2, 3, 4])]
)
def test_an_export_takes_what_only_the_mirror_has(restored, mirror, tmp_path, flags, steps):
    assert_is_mean_of(
        cli("export", restored, *flags, "--mirror", mirror, "-o", tmp_path / "out").path, *steps
    )


def test_a_run_that_is_gone_is_exported_from_its_mirror(restored, mirror, tmp_path):
    assert_is_mean_of(ckptd.export_weights(lose(restored), tmp_path / "out", mirror=mirror), 4)


def test_an_export_uses_a_config_files_mirror_for_the_watched_paths_alone(restored, mirror, tmp_path):
    (config := tmp_path / "ckptd.yaml").write_text(f"watch: [{restored}]\nmirror: {mirror}\n")
    for path, step in ((restored, 2), (write_run(tmp_path / "other", "7:0.9"), 7)):
        assert_is_mean_of(cli("export", path, *BEST, "-c", config, "-o", tmp_path / "out").path, step)


def test_another_runs_mirror_lends_no_save_to_an_export(restored, mirror, tmp_path):
    before = snapshot(other := write_run(tmp_path / "other", "0:0.9"))
    result = cli("export", other, *BEST, "--mirror", mirror, "-o", tmp_path / "out")
    assert (result.code, snapshot(other)) == (2, before) and "another run" in result.err


def test_an_export_goes_on_with_the_disks_best_while_the_mirror_is_away(restored, mirror, tmp_path):
    result = cli("export", restored, *BEST, "--mirror", lose(mirror), "-o", tmp_path / "out")
    assert_is_mean_of(result.path, 4)
    assert "may have a better one" in result.err


@pytest.mark.parametrize("lost", ["b/step_1.pt", "b", "."])
def test_the_best_of_a_sweep_may_be_in_the_mirror(run, mirror, lost):
    write_run(run / "a", "1:0.3 2:0.2")
    send(write_run(run / "b", "1:0.1 2:0.5").parent, mirror)
    (run / lost).unlink() if lost.endswith(".pt") else lose(run / lost)
    assert resume(run, mirror, *BEST, "--across-runs").path == run / "b/step_1.pt"


@pytest.mark.parametrize("flags", [(), ("--across-runs",)])
def test_without_the_mirror_the_best_names_the_flag_that_ranks_it(run, mirror, flags):
    send(write_run(run / "a", "1:0.1 2:0.5").parent, mirror)
    resume(lose(run), mirror)
    (advice,) = (part for part in cli("resume", run, *BEST, *flags).err.split("`") if "--mirror" in part)
    chosen = cli("resume", run, *BEST, *flags, *shlex.split(advice))
    assert chosen.path == run / "a/step_1.pt" and "only the saves on this disk" not in chosen.err


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize(
    ("flags", "steps"), [(BEST, [1]), ((*BEST, "--average", 2), [1, 2]), (("--average", 2), [2, 3])]
)
def test_an_export_takes_earlier_versions_of_a_name_and_leaves_the_run_as_it_is(
    run, mirror, tmp_path, flags, steps, is_lost
):
    for step in (1, 2, 3):
        (write_run(run, f"{step}:0.{step}") / f"step_{step}.pt").rename(run / "last.pt")
        send(run, mirror, guard=False)
    before = {} if is_lost and lose(run) else snapshot(run)
    output = tmp_path / "exports/out"
    assert_is_mean_of(cli("export", run, *flags, "--mirror", mirror, "-o", output).path, *steps)
    assert run.exists() != is_lost and snapshot(run) == before
    assert not list(tmp_path.rglob(".ckptd-download-*"))


@pytest.mark.parametrize(("flags", "steps"), [(BEST, [2]), (("--average", 2), [2, 3])])
def test_the_mirrors_copy_stands_in_for_a_save_that_has_rotted(run, mirror, tmp_path, flags, steps):
    send(write_run(run, "1:0.2 2:0.1 3:0.4"), mirror)
    flip_bit(run / "step_2.pt")
    assert_is_mean_of(cli("export", run, *flags, "--mirror", mirror, "-o", tmp_path / "out").path, *steps)


def test_an_export_passes_over_a_damaged_copy(restored, mirror, tmp_path):
    flip_bit(folder_of(mirror, 2) / "step_2.pt")
    result = cli("export", restored, *BEST, "--mirror", mirror, "-o", tmp_path / "out")
    assert_is_mean_of(result.path, 1)
    assert "skipped step_2.pt" in result.err


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_an_export_from_the_mirror_is_as_private_as_one_from_the_disk(run, mirror, tmp_path, mode):
    (write_run(run, "1") / "step_1.pt").chmod(mode)
    (run / "config.json").write_text('{"model_type": "gpt2"}')
    send(run, mirror)
    cli("export", run, "-o", tmp_path / "disk")
    cli("export", lose(run), "--mirror", mirror, "-o", tmp_path / "fetched")
    on_disk, fetched = (
        {p.name: p.stat().st_mode for p in (tmp_path / n).iterdir()} for n in ("disk", "fetched")
    )
    assert on_disk == fetched and "config.json" in fetched


def test_a_save_that_is_named_must_be_on_the_disk(restored, mirror, tmp_path):
    result = cli("export", restored / "step_2.pt", "--mirror", mirror, "-o", tmp_path / "out")
    assert result.code == 2 and "ckptd restore" in result.err


@pytest.mark.parametrize("verdict", [("reject",), ("score", "loss=0.9")])
def test_what_is_said_after_a_rename_holds_for_the_save_under_the_old_name(run, mirror, tmp_path, verdict):
    send(write_run(run / "old", "1:0.1 2:0.2").parent, mirror)
    new = (run / "old").rename(run / "new")
    assert not cli(verdict[0], new / "step_1.pt", *verdict[1:]).code
    assert resume(run, mirror, *BEST, "--across-runs").path == new / "step_2.pt"
    assert not (run / "old").exists()


def test_an_ignored_run_is_not_ranked_in_the_mirror_either(run, mirror, monkeypatch):
    write_run(run / "a", "1:0.3")
    send(write_run(run / "trial/b", "1:0.1").parents[1], mirror)
    monkeypatch.setenv("CKPTD_IGNORE", "trial")
    assert resume(lose(run), mirror, *BEST, "--across-runs").path == run / "a/step_1.pt"
    assert not (run / "trial").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_download_outlasts_a_stopped_export_and_the_next(restored, mirror, tmp_path, number):
    arguments = ["export", restored, *BEST, "--mirror", mirror, "-o", tmp_path / "out"]
    script = (
        "import os, ckptd.cli.main, ckptd.commands.export as command;"
        f"command.export = lambda *_: os.kill(os.getpid(), {int(number)}); ckptd.cli.main.main()"
    )
    stopped = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True)
    left = list(tmp_path.glob(".ckptd-download-*"))
    assert (stopped.returncode, len(left)) == ((143, 0) if number == signal.SIGTERM else (-9, 1))
    assert_is_mean_of(cli(*arguments).path, 2)
    assert not list(tmp_path.glob(".ckptd-download-*"))
