"""What ckptd does not recognise is never taken for nothing."""

import os
import pickle
import shutil
import subprocess
import time

import numpy
import pytest
import torch
from support.driving import cli, codes, listed, resumed, spawn, tend
from support.saves import (
    save_file_at,
    save_folder_at,
    set_mtime,
    snapshot,
    state_at,
    steps_in,
    truncate,
    write_run,
)

import ckptd


def touch(run, *names):
    for name in names:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_bytes(b"some bytes")
    return run


def started(run, *flags):
    return spawn("exec", run, *flags, "--resume-flag=--resume", "--", "echo", "started")


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    [
        "model_100.h5", "weights.00012.hdf5", "g_00005000", "rl_model_10000_steps.zip", "100/params.msgpack",
        "ckpt-5.data-00000-of-00001", "train_state_100.npz", "checkpoint-100/blob.xyz", "fold_2.pt",
        "model.safetensors", "logs/model.keras", "partial_finetune_100.pt", ".checkpoints/step_5.pt",
        "data_augmentation/net_100.pkl", "network-snapshot-000100.pkl", "Best.PKL", "step_100.pt.gz",
        "resnet18_val_acc_0.91.pth", "gpt_batch32.pt", "step_10_tokens_2B.msgpack", "vit_pretrained_ft.pt",
        "tokenizer_10.pt", "mnist_cnn.h5", "detector_10000.weights",
    ],
)  # fmt: skip
def test_what_could_be_a_save_stops_a_first_start(run, name):
    refused = cli("resume", touch(run, name))
    assert refused.code == 4 and name.split("/")[0] in refused.err and "ignore" in refused.err
    with pytest.raises(ckptd.Damaged):
        ckptd.resume_point(run)


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    [
        "logs/rank_0.log", "train.log.1", "config.yaml", "model_config.json", "slurm-123.out", "job.o1234",
        "sample_100.png", "samples/step_100.npy", "shard_0001.pt", "train_000.bin", "data/000001.npz",
        "events.out.tfevents.1.host.2", "tokenizer.model", "training_args.bin", "pretrained_model.pt",
        "step_100.pt.tmp", "tmp-checkpoint-5/model.safetensors", "step_100/grid.png", "core.1234", "Makefile",
        ".ipynb_checkpoints/a.ipynb", "wandb/run-20250101_000000-abc/run-abc.wandb", "cache/x/model.bin",
        "mlruns/0/a1/metrics/top10", "params/optimizer", "fineweb_000001.bin", "model.dot", "model_summary",
        "train.h5", "batch_0.pt", "tokenizer/tokenizer.model",
    ],
)  # fmt: skip
def test_logs_samples_configs_and_data_do_not(run, name):
    assert cli("resume", touch(run, name)).code == 3


def test_whole_files_without_a_model_stop_a_first_start_unless_they_are_data(run):
    run.mkdir(parents=True)
    for name in ("000001.pt", "samples_step_5.pt", "shard_0001.pt"):
        torch.save(torch.arange(99), run / name)
    assert cli("resume", run).code == 3
    for step in (100, 200):
        (run / f"checkpoint-{step}").mkdir()
        (run / f"checkpoint-{step}/state.pkl").write_bytes(pickle.dumps({"params": numpy.ones(99)}))
    before, refused = snapshot(run), started(run)
    assert (refused.code, refused.out) == (4, "") and "checkpoint-200" in refused.err
    assert codes(tend(run, latest=1)) == {"unrecognised"} and snapshot(run) == before
    assert started(run, "--allow-fresh-start").out == "started\n"


@pytest.mark.parametrize(
    "pattern", ["*.h5", "old/", "old", "old/*.h5", "run/old/", "{run}/old", "./old/", "~/run/old/"]
)
def test_ignore_allows_a_first_start(run, pattern, monkeypatch):
    monkeypatch.setenv("HOME", str(run.parent))
    monkeypatch.setenv("CKPTD_IGNORE", pattern.format(run=touch(run, "old/model_100.h5")))
    assert cli("resume", run).code == 3 and ckptd.resume_point(run) is None


@pytest.mark.parametrize("pattern", ["*.h5/", "ld/", "other/old"])
def test_ignore_matches_only_whole_names_of_the_right_kind(run, pattern, monkeypatch):
    monkeypatch.setenv("CKPTD_IGNORE", pattern)
    assert cli("resume", touch(run, "old/model_100.h5")).code == 4


@pytest.mark.parametrize("pattern", ["/", ".", "../a"])
def test_a_pattern_that_names_nothing_is_refused(run, pattern):
    assert cli("ls", touch(run, "a"), "--set", f"ignore={pattern}").code == 2


def test_a_pattern_without_quotes_is_explained(run):
    (touch(run, "a") / "config.yaml").write_text("ignore: [data/, *.npz]")
    refused = cli("ls", run, "-c", run / "config.yaml")
    assert refused.code == 2 and "needs quotes" in refused.err


def test_ignored_saves_are_neither_pruned_nor_resumed_from(run):
    write_run(write_run(run, "1 2") / "old", "7 8 9")
    save_file_at(run, 50, name="other_step_{}.pt")
    tend(run, latest=1, ignore=["old/", "other_*"])
    assert (steps_in(run), steps_in(run / "old")) == ([2, 50], [7, 8, 9])
    chosen = cli("resume", run)
    assert (chosen.path.name, chosen.err) == ("step_2.pt", ""), "by the stored setting"


def test_ls_and_doctor_list_what_was_passed_over(run):
    touch(write_run(run, "1"), "model_100.h5")
    assert [entry["path"] for entry in cli("ls", run, "--json").json["passed_over"]] == [
        f"{run}/model_100.h5"
    ]
    for command in ("ls", "doctor"):
        assert f"passed over {run}/model_100.h5: its name or format" in cli(command, run).out


def test_only_saves_that_pile_up_unrecognised_are_a_problem(run):
    assert codes(tend(touch(write_run(run, "1"), "encoder.h5", "fold_1.pt", "fold_2.pt"))) == set()
    assert codes(tend(touch(run, "epoch_1.h5", "epoch_2.h5"))) == {"unrecognised"}


def test_a_tree_that_holds_no_run_is_one_problem(run):
    write_run(run / "alice/known", "1")
    for owner, count in (("alice", 19), ("bob", 2)):
        for trial in range(count):
            touch(run / owner / f"sweep/trial_{trial}", "epoch_1.h5", "epoch_2.h5")
    paths = sorted(problem.path for problem in tend(run).problems)
    assert paths == [f"{run}/alice/sweep", f"{run}/bob/sweep"]


def test_a_mistyped_series_is_no_first_start(run):
    assert cli("resume", run, "--series", "chekpoint").code == 3
    refused = started(write_run(run, "1"), "--series", "chekpoint")
    assert (refused.code, refused.out) == (2, "") and "found: checkpoint" in refused.err
    assert started(run, "--series", "stage2", "--allow-fresh-start").out == "started\n"
    assert ckptd.wait_for_checkpoint(run, series="stage2", timeout=0) is None


def test_require_resume_starts_nothing_without_a_checkpoint(run):
    refused = started(run, "--require-resume")
    assert (refused.code, refused.out) == (3, "")
    assert started(write_run(run, "1"), "--require-resume").out == f"started --resume {run}/step_1.pt\n"
    assert cli("exec", run, "--require-resume", "--allow-fresh-start", "--", "true").code == 2


def test_a_linked_folder_of_checkpoints_is_read_and_never_pruned(run, tmp_path):
    scratch = write_run(tmp_path / "scratch", "1 2")
    run.mkdir(parents=True)
    (run / "checkpoints").symlink_to(scratch)
    assert cli("resume", run, "--hold", 0).path == scratch / "step_2.pt"
    assert codes(tend(run, latest=1)) == {"unrecognised"} and steps_in(scratch) == [1, 2]
    shutil.rmtree(scratch)
    assert cli("resume", run).code == 4, "its mount may be missing"


@pytest.mark.parametrize(
    "name, code", [("base", 4), ("teacher_checkpoints", 4), ("best", 4), ("data", 3), ("logs", 3)]
)
def test_any_other_link_to_a_folder_is_not_followed(run, tmp_path, name, code):
    run.mkdir(parents=True)
    (run / name).symlink_to(write_run(tmp_path / "other", "1"))
    assert cli("resume", run).code == code


@pytest.mark.parametrize("save", [save_file_at, save_folder_at])
def test_a_linked_save_is_resumed_from_and_takes_no_slot(run, tmp_path, save):
    write_run(run, "1 2", save)
    target = save(tmp_path / "scratch", 3)
    (run / target.name).symlink_to(target)
    assert cli("resume", run).path == run / target.name
    tend(run, latest=1, guard=True)
    assert steps_in(run) == [2, 3] and listed(run)["resume"] == target.name
    tend(write_run(run, "4 5", save), latest=1)
    assert steps_in(run) == [3, 5] and os.listdir(target.parent) == [target.name] and target.exists()


def test_a_broken_link_is_no_first_start(run, tmp_path):
    (tmp_path / "runs").symlink_to(tmp_path / "unmounted")
    assert cli("resume", run).code == cli("resume", run.parent).code == 75
    (tmp_path / "other").mkdir()
    (tmp_path / "other/outputs").symlink_to(tmp_path / "unmounted")
    assert cli("resume", tmp_path / "other").code == 4


def test_links_into_a_hidden_store_are_followed(run):
    save_file_at(run / ".dvc/cache", 2, name="ab12")
    (write_run(run, "1") / "step_2.pt").symlink_to(".dvc/cache/ab12")
    assert resumed(run) == "step_2.pt"
    other = write_run(run.with_name("other") / ".store", "5").parent
    (other / "checkpoints").symlink_to(".store")
    assert resumed(other) == "step_5.pt"


@pytest.mark.parametrize("save", [save_file_at, save_folder_at])
def test_a_save_that_is_moved_away_and_linked_back_keeps_its_rejection_and_place(run, tmp_path, save):
    tend(write_run(run, "1 2 3", save))
    first, _, last = sorted(run.glob("step_*"))
    cli("reject", last)
    for path in (first, last):
        subprocess.run(["cp", "-r", path, tmp_path], check=True)
        subprocess.run(["rm", "-r", path], check=True)
        path.symlink_to(tmp_path / path.name)
    assert cli("resume", run, "--json").json["step"] == 2


def test_a_save_of_which_one_file_is_ignored_is_kept_whole(run):
    run.mkdir(parents=True)
    for step in (1, 2, 3):
        for part in ("model", "optimizer"):
            torch.save(state_at(step)[part], run / f"{part}_step_{step}.pt")
    assert codes(tend(run, latest=1, ignore="model_step_1.pt")) == set()
    assert len(list(run.glob("*_step_1.pt"))) == 2 and steps_in(run) == [1, 3]


def test_a_lone_save_that_was_pinned_and_then_torn_is_no_first_start(run):
    cli("pin", save := save_file_at(run, 5))
    truncate(save)
    assert cli("resume", run).code == 4


def test_a_folder_of_links_is_no_second_run(run):
    (deploy := write_run(run, "1 2").parent / "deploy").mkdir()
    (deploy / "step_1.pt").symlink_to(run / "step_1.pt")
    tend(run.parent, latest=1)
    assert cli("resume", run.parent).path == run / "step_2.pt"
    assert resumed(deploy) == "step_1.pt" and os.listdir(deploy) == ["step_1.pt"]


def test_an_event_file_does_not_hide_a_save_and_is_not_deleted_with_it(real_run):
    run = touch(
        real_run("hf_trainer plain"),
        "checkpoint-12/events.out.tfevents.1",
        "checkpoint-2/events.out.tfevents.1",
    )
    assert resumed(run) == "checkpoint-12"
    tend(run, latest=1, best=0)
    assert {2, 12} <= set(steps_in(run)) and 4 not in steps_in(run)


@pytest.mark.parametrize("epoch, wins", [(0, False), (5, True)])
def test_lightnings_requeue_save_counts_by_its_step(real_run, epoch, wins):
    root = real_run("lightning_run")
    (source,) = root.glob(f"lightning_logs/version_0/checkpoints/epoch={epoch}-*")
    shutil.copy2(source, root / "hpc_ckpt_1.ckpt")
    if wins:
        source.unlink(), source.with_name("last.ckpt").unlink()
    assert (resumed(root) == "hpc_ckpt_1.ckpt") == wins


def test_a_fixed_name_does_not_hide_the_series_below_it(run):
    save_file_at(run, 100, name="best_model.pt")
    write_run(run / "checkpoints", "900")
    assert resumed(run) == "step_900.pt"
    set_mtime(run / "checkpoints/step_900.pt", time.time() - 600)
    shutil.rmtree(run / "checkpoints/.ckptd")
    chosen = cli("resume", run)
    assert chosen.path.name == "best_model.pt" and "step_900.pt" in chosen.err


def go_on_in_a_second_stage(run):
    set_mtime(save_file_at(run, 100), time.time() - 60)
    save_file_at(run / "stage2", 20)


def roll_back(run):
    tend(write_run(run, "900"))
    save_file_at(run, 100)


@pytest.mark.parametrize(
    "prepare, named",
    [
        (roll_back, "step_900.pt"),
        (lambda run: write_run(run, "100 900:weights"), "step_900.pt"),
        (go_on_in_a_second_stage, "stage2/step_20.pt"),
        (lambda run: touch(write_run(run, "100"), "step_900.h5"), "step_900.h5"),
        (lambda run: touch(write_run(run, "100"), "tmp_step_900.pt"), "tmp_step_900.pt"),
        (lambda run: write_run(write_run(run, "100") / "more", "900"), "more/step_900.pt"),
        (lambda run: set_mtime(write_run(run, "50 100") / "step_100.pt", time.time() - 60), "step_50.pt"),
        (
            lambda run: set_mtime(touch(write_run(run, "100"), "net.h5") / "net.h5", time.time() + 60),
            "net.h5",
        ),
    ],
)
def test_resume_names_whatever_looks_later_than_its_answer(run, prepare, named):
    prepare(run)
    chosen = cli("resume", run)
    assert chosen.path.name == "step_100.pt" and f"skipped {run / named}: " in chosen.err


def test_resume_says_nothing_where_nothing_looks_later(run):
    touch(run, "step_50.h5", "log.txt")
    assert cli("resume", write_run(run, "10:weights 20:nan 100")).err == ""


def test_the_best_names_a_score_that_rounds_to_zero(run):
    for step, loss in enumerate((0.001, 0.02), 1):
        save_file_at(run, step, name=f"step_{{}}-loss={loss:.2f}.pt")
    chosen = cli("resume", run, "--best", "--metric", "loss:min")
    assert chosen.path.name == "step_2-loss=0.02.pt" and "step_1-loss=0.00.pt" in chosen.err
