"""Scenarios from public bug reports, each with its source. The list at the end has the others."""

import errno
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import save_file
from support.driving import cli, codes, index_of, listed, resumed, states, tend
from support.processes import ROOT
from support.saves import (
    assert_same_bits,
    flip_bit,
    save_file_at,
    save_folder_at,
    set_mtime,
    snapshot,
    state_at,
    steps_in,
    truncate,
    write_run,
)


def test_a_job_died_while_saving(real_run):  # huggingface/transformers#35525
    run = real_run("hf_trainer plain")
    (run / "checkpoint-12/trainer_state.json").unlink()
    tend(run)
    assert index_of(run)["resume"] == "checkpoint-10"
    assert [finding["file"] for finding in index_of(run)["checkpoints"][0]["findings"]] == [
        "checkpoint-12/trainer_state.json"
    ]


def test_whole_weights_beside_a_cut_optimizer(real_run, tmp_path):  # kohya-ss/sd-scripts#1245
    save = real_run("accelerate_state") / "checkpoints/checkpoint_5"
    truncate(save / "optimizer.bin")
    assert resumed(save.parent) == "checkpoint_4"
    assert_same_bits(
        cli("export", save / "model.safetensors", "-o", tmp_path / "out").path, save / "model.safetensors"
    )


def test_a_numeric_folder_with_cut_safetensors(run):  # vllm-project/speculators#739
    for number in (2, 3):
        (run / str(number)).mkdir(parents=True)
        save_file(state_at(number)["model"], run / f"{number}/model.safetensors")
    truncate(run / "3/model.safetensors")
    assert cli("resume", run, "--weights").path == run / "2/model.safetensors"


def test_debris_fills_no_slot(real_run):  # pytorch/torchtitan#4197
    run = real_run("dcp_ranks sync")
    for step in (20, 50, 60):
        (run / f"step-{step}/.metadata").unlink()
    tend(run, latest=2)
    assert steps_in(run) == [30, 40, 50, 60]


def test_safetensors_without_metadata(tmp_path):  # safetensors/safetensors#549
    save_file(state_at(1)["model"], tmp_path / "a.safetensors")
    assert (
        b'"format":"pt"'
        in cli("export", tmp_path / "a.safetensors", "-o", tmp_path / "out").path.read_bytes()
    )


def test_one_mtime_for_all(run):  # huggingface/transformers#26961
    set_mtime(write_run(run, "400 600 800 1000"), time.time() - 100)
    tend(run, latest=3)
    assert steps_in(run) == [600, 800, 1000]


def test_a_stale_high_step_after_a_rollback(run):  # bghira/SimpleTuner#2989
    tend(write_run(run, "5000"))
    tend(write_run(run, "200 300:torn"), latest=1)
    assert (resumed(run), steps_in(run)) == ("step_200.pt", [200, 300, 5000])


def test_remembered_paths_authorise_nothing(real_run, tmp_path):  # Lightning-AI/pytorch-lightning#11379
    from lightning.pytorch.callbacks import ModelCheckpoint
    from runs.lightning_run import MONITORED, fit

    first = real_run("lightning_run metric")
    before = snapshot(first, with_state=True)
    fit(
        tmp_path / "second",
        [ModelCheckpoint(save_top_k=-1, **MONITORED)],
        ckpt_path=next(first.rglob("epoch=1*")),
    )
    tend(tmp_path / "second", latest=1, best=0)
    assert (
        snapshot(first, with_state=True) == before
        and len(list((tmp_path / "second").rglob("checkpoints/*.ckpt"))) == 2
    )


def test_staging_names_are_left_alone_and_a_late_file_is_verified(run):  # huggingface/transformers#36076
    write_run(run, "1", save_folder_at)
    staging = save_folder_at(run, 2, name="tmp-step_{}")
    tend(run, latest=1)
    assert states(run) == {1: "good"} and len(os.listdir(staging)) == 3
    staging.rename(run / "step_2")
    tend(run, guard=False)
    torch.save(state_at(2), run / "step_2/late_rank.pt")
    flip_bit(run / "step_2/late_rank.pt")
    assert states(run) == {2: "corrupt", 1: "good"}


def test_already_gone_counts_as_success(run, monkeypatch):  # huggingface/transformers#20988
    from ckptd.engine import pruner

    def rotated_first(state, victim, *rest):
        shutil.rmtree(run / victim.path)
        real(state, victim, *rest)

    real = pruner.delete_checkpoint
    monkeypatch.setattr(pruner, "delete_checkpoint", rotated_first)
    assert codes(tend(write_run(run, "1 2", save_folder_at), latest=1)) == set()


def test_a_file_that_is_busy_over_nfs_is_retried(run, monkeypatch):  # PrimeIntellect-ai/prime-rl#1763
    def busy(path, **_):
        raise OSError(errno.EBUSY, "Device or resource busy", ".nfs0001")

    write_run(run, "1 2", save_folder_at)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        assert codes(tend(run, latest=1, export="none", trash="0s")) & {"delete-failed", "cleanup-failed"}
    assert steps_in(run) == [2] and [entry["step"] for entry in index_of(run)["checkpoints"]] == [2]
    assert codes(tend(run, latest=1)) == set() and not list(run.rglob(".ckptd.*"))


def test_renames_by_an_operator_are_survived(run):  # NVIDIA-NeMo/Speech#12804
    save_file_at(run, 1, name="good-step={}.ckpt")
    save_file_at(run, 2, name="good-step={}-last.ckpt")
    tend(run)
    (run / "good-step=2-last.ckpt").unlink()
    (run / "good-step=1.ckpt").rename(run / "good-step=1-last.ckpt")
    assert codes(tend(run, latest=1)) == set() and index_of(run)["resume"] == "good-step=1-last.ckpt"


def test_nan_in_all_the_newest(run):  # ultralytics/ultralytics#23327
    tend(write_run(run, "100 200:nan 300:nan 400:nan"), latest=3)
    assert (index_of(run)["resume"], steps_in(run)) == ("step_100.pt", [100, 200, 300, 400])


def test_inf_is_reported_by_tensor_and_more_leniently_than_nan(run):  # ultralytics/ultralytics#24615
    run.mkdir(parents=True)
    ema = {"layer.weight": torch.tensor([1.0, 70000.0]).half()}
    torch.save(state_at(1) | {"ema": ema}, run / "step_1.pt")
    (entry,) = listed(run)["checkpoints"]
    assert (entry["state"], entry["findings"][0]["message"]) == ("good", "ema.layer.weight has 1 Inf")


COVERED_ELSEWHERE = {
    "deepspeedai/DeepSpeed#1793": "test_too_few_and_too_many_ranks",
    "deepspeedai/DeepSpeed#4025": "test_consolidation_reads_no_optimizer_moments",
    "safetensors/safetensors#98, huggingface/transformers#30202": "test_views_strides_and_ties",
    "sml2h3/dddd_trainer#36": "test_started_with_nothing_free_it_makes_room_and_publishes",
    "h2oai/h2o-llmstudio#214": "test_each_root_is_measured_on_its_own_filesystem_and_roots_on_one_share_it",
    "discuss.huggingface.co/t/5951": "test_if_no_space_comes_back_it_stops_and_says_why",
    "mlfoundations/open_lm#154": "test_it_says_ahead_of_time_that_the_next_save_will_not_fit",
    "NVIDIA-NeMo/Speech#9967": "test_the_archive_gets_verified_weights_before_a_save_goes",
    "verl-project/verl#7952": "test_a_tracker_that_was_never_written",
    "huggingface/transformers#48315": "test_the_trainers_own_best_is_kept_whatever_ckptd_ranks_by",
    "gorakhargosh/watchdog#504, #654": "test_lost_events_change_only_timing",
    "safetensors/safetensors#220": "test_scrubbing_finds_rot_and_moves_the_resume_point",
    "huggingface/transformers#40500": "test_a_callable_that_a_pickle_names_is_never_called_or_imported",
    "google/orbax#394": "test_orbax_without_its_commit_file_is_whole",
}


@pytest.mark.parametrize("report", COVERED_ELSEWHERE)
def test_the_list_of_other_reports_is_current(report):
    assert any(
        f"def {COVERED_ELSEWHERE[report]}(" in path.read_text()
        for path in (ROOT / "tests").rglob("test_*.py")
    )
