import errno
import itertools
import json
import os
import pickle
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from support.driving import cli, codes, index_of, reconciler_of, settle, spawn, tend
from support.interrupting import interrupt_at
from support.processes import forked
from support.saves import (
    assert_same_bits,
    flip_bit,
    save_folder_at,
    set_mtime,
    snapshot,
    state_at,
    steps_in,
    write_run,
)
from support.trainers import TRAINERS

import ckptd
from ckptd.export.publishing import publish
from ckptd.store.deletion import discard_unless_held
from ckptd.store.holds import Refused
from ckptd.store.state import StateFolder

HISTORY = "1:0.5 2:0.1 3:0.4 4:0.3"


def retire(run, out, *flags):
    return cli("retire", run, "-o", out, "--idle", 0, "--yes", *flags)


def assert_exported(out, *steps):
    for step in steps:
        assert_same_bits(out / f"run/step_{step}/model.safetensors", state_at(step)["model"])


def test_without_yes_it_only_shows_the_plan(run, out):
    before = snapshot(write_run(run, HISTORY), with_state=True)
    result = cli("retire", run, "-o", out, "--idle", 0)
    assert "export step_4.pt (newest; score" in result.out and "export step_2.pt (best; score" in result.out
    assert "delete 4 saves" in result.out and "--yes" in result.out
    assert (result.code, snapshot(run, with_state=True), out.exists()) == (0, before, False)


def test_a_retired_run_says_where_its_weights_are_and_never_starts_from_scratch(run, out):
    tend(write_run(run, HISTORY), guard=True)
    assert len(os.listdir(run / ".ckptd/guard")) == 1
    assert "delete 4 saves and 1 guard copy" in cli("retire", run, "-o", out, "--idle", 0).out
    assert retire(run, out).code == 0
    assert_exported(out, 2, 4)
    assert (steps_in(run), index_of(run)["resume"], list(run.rglob("*.safetensors"))) == ([], None, [])
    assert not os.listdir(run / ".ckptd/guard") and not codes(tend(run, latest=1))
    for result in (
        cli("resume", run),
        cli("resume", run.parent),
        spawn("exec", run, "--allow-fresh-start", "--", "true"),
    ):
        assert (
            result.code == 4
            and "was retired" in result.err
            and f"{out}/run/step_4/model.safetensors" in result.err
        )
    with pytest.raises(ckptd.Damaged):
        ckptd.resume_point(run)
    assert "retired" in cli("why", run / "step_1.pt").out and "retired already" in retire(run, out).out
    assert cli("resume", write_run(run, "9")).path.name == "step_9.pt", "someone has trained on all the same"


def test_the_advice_names_the_record_wherever_it_lies(run, out):
    saves = write_run(run / "checkpoints", "1", save_folder_at, name="checkpoint_{}")
    retire(saves, out)
    os.unlink(cli("resume", saves).err.split(" remove ")[1].strip())
    assert cli("resume", saves).code == 3


def test_a_failure_after_the_record_is_not_called_a_refusal(run, out, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("ckptd.commands.retire.delete_checkpoint", fail)
    result = retire(write_run(run, HISTORY), out)
    assert result.code == 75 and "only partly retired" in result.err and str(out) in result.err


def test_it_waits_a_day_after_any_change(run, out):
    set_mtime(write_run(run, HISTORY), time.time() - 90_000)
    (run / "train.log").touch()
    result = cli("retire", run, "-o", out, "--yes")
    assert (result.code, steps_in(run)) == (75, [1, 2, 3, 4]) and "train.log changed" in result.err
    set_mtime(run, time.time() - 90_000)
    assert (cli("retire", run, "-o", out, "--yes").code, steps_in(run)) == (0, [])


def test_it_spares_what_is_pinned_held_or_linked_and_resume_does_not_go_back_to_those(run, out):
    write_run(run, "1 2 3 4 5 6")
    cli("pin", run / "step_1.pt"), cli("resume", run / "step_2.pt")
    (run / "keep.pt").symlink_to("step_3.pt")
    (run.parent / "serving.pt").symlink_to(run / "step_4.pt")
    (run / "latest").write_text("step_6.pt")
    assert (retire(run, out).code, steps_in(run)) == (0, [1, 2, 3, 4])
    assert cli("resume", run).code == 4 and cli("resume", run / "step_1.pt").code == 0


@pytest.mark.parametrize("has_pointer", [False, True])
def test_it_spares_what_the_daemon_has_seen_a_distant_link_to(run, out, tmp_path, has_pointer):
    serving = tmp_path / "elsewhere/serving"
    serving.mkdir(parents=True)
    write_run(run, "1 2 3")
    if has_pointer:
        (run / "latest").write_text("step_3.pt")
    daemon = reconciler_of(run, serving.parent)
    settle(daemon)
    (serving / "model.pt").symlink_to(run / "step_3.pt")
    settle(daemon)
    daemon.close()
    assert (retire(run, out).code, steps_in(run)) == (0, [3])


@pytest.mark.parametrize("kind", ["symlink", "pointer"])
def test_what_a_wider_pass_has_seen_counts_in_every_command_until_it_is_gone(run, out, kind):
    link, save = run.parent / "evals/best.txt", write_run(run, "1 2 3") / "step_1.pt"
    link.parent.mkdir()
    link.symlink_to(save) if kind == "symlink" else link.write_text(str(save))
    tend(run.parent)
    tend(run, latest=1, trash="0s")
    assert steps_in(run) == [1, 3] and "best.txt links to it" in cli("why", save).out
    assert (retire(run, out).code, steps_in(run)) == (0, [1])
    link.unlink()
    tend(write_run(run, "4"), latest=1)
    assert steps_in(run) == [4]


@pytest.mark.parametrize("name", ["step_{}", "checkpoint_{}"], ids=["state inside", "state beside"])
def test_a_guard_copy_that_was_never_made_is_not_among_the_deletions(run, out, monkeypatch, name):
    saves = write_run(run / "checkpoints", "1 2 3", save_folder_at, name=name)
    (saves / "notes.txt").write_text("seed 3")
    cli("pin", saves / name.format(1))
    monkeypatch.setenv("CKPTD_GUARD", "true")
    result = retire(saves, out, "--json")
    assert (result.code, steps_in(saves), (saves / "notes.txt").exists()) == (0, [1], True), result.err
    assert [len(result.json["runs"][0][key]) for key in ("deleted", "kept")] == [2, 1]


def test_only_a_folder_of_ckptds_own_is_ever_removed_whole(run):
    state = StateFolder(write_run(run, "1"), run.with_name(".ckptd-run"))
    state.create()
    for folder in (run, state.path, state.saves):
        with pytest.raises(Refused):
            discard_unless_held(state, folder, None)
    assert steps_in(run) == [1]


def test_every_set_of_tensors_and_every_unknown_file_is_kept(run, out):
    (run / "step_1").mkdir(parents=True)
    sets = {
        "ema": {"layer.weight": torch.ones(3)},
        "critic": {"head.weight": torch.ones(2)},
        "normalizer": {"mean": torch.ones(5)},
    }
    torch.save(state_at(1) | sets, run / "step_1/state.pt")
    (run / "step_1/notes.txt").write_text("seed 3")
    assert (retire(run, out).code, steps_in(run)) == (0, [])
    assert_exported(out, 1)
    for key, tensors in sets.items():
        assert_same_bits(out / f"run/step_1/weights-{key}/model.safetensors", tensors)
    assert (out / "run/step_1/other-files/notes.txt").read_text() == "seed 3"


@pytest.mark.parametrize("extra", [torch.eye(3).to_sparse(), "a string"], ids=["sparse", "no tensor"])
def test_a_run_whose_weights_cannot_all_be_exported_is_refused_and_others_go_on(run, out, extra):
    other = write_run(run.with_name("other"), "1")
    torch.save(
        state_at(2) | {"ema": {"a.weight": torch.ones(2), "b.weight": extra}},
        write_run(run, "1") / "step_2.pt",
    )
    result = cli("retire", run, other, "-o", out, "--idle", 0, "--yes")
    assert (result.code, steps_in(run), steps_in(other)) == (2, [1, 2], []) and "in full" in result.err


def test_a_best_that_cannot_be_told_is_refused(run, out):
    run.mkdir(parents=True)
    for step in (1, 2):
        torch.save(state_at(step) | {"metrics": {"reward": 3.0 - step}}, run / f"step_{step}.pt")
    assert (
        "--metric" in retire(run, out).err and "no save has" in retire(run, out, "--metric", "rewrd:max").err
    )
    assert retire(run, out, "--metric", "reward:max").code == 0
    assert_exported(out, 1, 2)


def test_scores_in_a_log_that_is_not_read_stop_it_until_the_best_is_waived(run, out):
    (write_run(run, "1 2 3") / "wandb/run-20260101_000000-abc").mkdir(parents=True)
    result = retire(run, out)
    assert (result.code, steps_in(run)) == (2, [1, 2, 3]) and "wandb" in result.err
    assert (retire(run, out, "--no-best").code, steps_in(run)) == (0, [])
    assert_exported(out, 3)


def test_a_save_that_waits_for_its_score_stays(run, out, monkeypatch):
    monkeypatch.setenv("CKPTD_KEEP_UNSCORED", "true")
    assert (retire(write_run(run, "1:0.1 2:0.5 3 4"), out).code, steps_in(run)) == (0, [3])
    assert_exported(out, 1, 4)


def test_damage_in_the_source_stops_it(run, out):
    tend(write_run(run, HISTORY))
    flip_bit(run / "step_4.pt", keep_mtime=True)
    assert (retire(run, out).code, steps_in(run)) == (4, [1, 2, 3, 4])


def test_an_export_that_reads_back_wrong_stops_it(run, out, monkeypatch):
    def publish_on_a_bad_disk(staging, folder, files):
        flip_bit(staging / files[-1])
        publish(staging, folder, files)

    monkeypatch.setattr("ckptd.export.convert.publish", publish_on_a_bad_disk)
    result = retire(write_run(run, HISTORY), out)
    assert (result.code, steps_in(run)) == (4, [1, 2, 3, 4])
    assert "differs from its source" in result.err


def test_an_earlier_export_that_is_damaged_is_written_again(run, out):
    copy = shutil.copytree(write_run(run, HISTORY), run.parent.parent / "copy/run")
    assert retire(copy, out).code == 0
    flip_bit(out / "run/step_2/model.safetensors")
    assert (retire(run, out).code, steps_in(run)) == (0, [])
    assert_exported(out, 2, 4)


def test_damaged_saves_stay_if_they_are_later_or_better_until_they_are_rejected(run, out):
    write_run(run, "1:0.5:torn 2:0.1:flip 3:0.3 4:0.4 5:0.5:nan 6:torn 7:torn")
    assert (retire(run, out).code, steps_in(run)) == (0, [2, 5, 6, 7])
    assert_exported(out, 3, 4)


def test_the_trainers_best_stays_if_its_optimizer_was_removed(real_run, out):
    run = real_run("hf_trainer plain")
    (run / "checkpoint-6/optimizer.pt").unlink()
    (run / "checkpoint-2/merged").mkdir()
    shutil.copy(run / "model.safetensors", run / "checkpoint-2/merged")
    assert (retire(run, out).code, steps_in(run)) == (0, [2, 6])


@pytest.mark.parametrize(
    "hidden",
    [
        lambda t: {"callbacks": {"EMA": {"shadow": [t]}}},
        lambda t: {"ema": {"shadow_params": [t]}},
        lambda t: {"latents": {0: t}},
        lambda t: {"upsampler": {"model": {"w": t}}},
        lambda t: {"flow_opt": {"fc.weight": t, "fc.bias": t}},
    ],
)
def test_no_tensor_but_the_optimizers_and_no_other_value_is_lost(run, out, hidden):
    run.mkdir(parents=True)
    tensor, others = torch.full((3, 3), 7.0), {"classes": ["cat"], "config": {"label_key": "y"}}
    torch.save(state_at(1) | hidden(tensor) | others, run / "step_1.pt")
    assert (3, 3) in [tensor.shape for tensor in ckptd.inspect_checkpoint(run).tensors]
    assert (retire(run, out).code, steps_in(run)) == (0, [])
    kept = [t for file in out.rglob("*.safetensors") for t in load_file(file).values()]
    assert any(t.shape == (3, 3) and t.eq(7).all() for t in kept) and sum(len(t) == 2048 for t in kept) == 1
    assert json.loads((out / "run/step_1/other-files/step_1.pt.json").read_text()).items() >= others.items()


def test_a_layer_that_is_named_like_a_helper_is_part_of_its_model(run, out):
    run.mkdir(parents=True)
    names = ("query", "value", "critic", "ema")
    layers = {name: {"kernel": torch.randn(4, 4).numpy(), "bias": torch.randn(4).numpy()} for name in names}
    (run / "step_1.pkl").write_bytes(pickle.dumps({"params": {"attn": layers}, "step": 1}))
    assert (retire(run, out).code, steps_in(run)) == (0, [])
    expected = {f"attn.{n}.{leaf}": torch.from_numpy(t) for n in names for leaf, t in layers[n].items()}
    assert_same_bits(next(out.glob("run/*/model.safetensors")), expected)


def test_files_of_other_objects_are_copied_whole(run, out):
    folder = save_folder_at(run, 1)
    (
        torch.save([torch.ones(3)], folder / "custom_checkpoint_0.pkl"),
        torch.save({"cat": 0}, folder / "label_map.pt"),
    )
    assert retire(run, out).code == 0
    assert torch.load(out / "run/step_1/other-files/label_map.pt") == {"cat": 0}
    assert torch.load(out / "run/step_1/other-files/custom_checkpoint_0.pkl")[0].sum() == 3


def test_a_fixed_name_is_a_copy_only_if_its_values_are_and_a_best_pointer_spares_its_save(run, out):
    write_run(run, "1 2 3")
    torch.save(state_at(3), run / "last.pt"), torch.save(state_at(3, seed=9), run / "best.pt")
    (run / "best.txt").write_text("step_1.pt")
    assert (retire(run, out).code, steps_in(run)) == (0, [1])
    assert_same_bits(out / "run/best/model.safetensors", state_at(3, seed=9)["model"])
    assert len(list(out.rglob("*.safetensors"))) == 2


def test_a_training_loss_is_not_taken_for_the_metric_beside_a_validation_score(run, out):
    run.mkdir(parents=True)
    for step in (1, 2):
        torch.save(
            state_at(step) | {"metrics": {"loss": 1 / step, "val_acc": 1 / step}}, run / f"step_{step}.pt"
        )
    assert retire(run, out).code == 2


def test_a_log_above_the_folder_of_saves_counts_as_a_change(run, out):
    set_mtime(write_run(run / "checkpoints", "1"), time.time() - 90_000)
    (run / "train.log").touch()
    assert cli("retire", run.parent, "-o", out, "--yes").code == 75


def test_the_weights_may_not_go_into_a_run(run):
    other = save_folder_at(write_run(run, "1").parent.with_name("other"), 2)
    assert [retire(run, folder).code for folder in (run / "final", run.parent, other)] == [2, 2, 2]
    assert os.listdir(run) == ["step_1.pt"]


@pytest.mark.parametrize(
    "which",
    [
        "hf_trainer plain",
        *(
            pytest.param(trainer, marks=pytest.mark.integration)
            for trainer in (
                "hf_peft",
                "lightning_run metric",
                "dcp_ranks sync",
                "deepspeed_ranks 2",
                "diffusers_unet",
            )
        ),
    ],
)
def test_real_runs_leave_weights_that_their_library_loads(real_run, out, which):
    run, trainer = real_run(which), TRAINERS[which]
    saves = run / trainer.folder
    newest = trainer.read_save(saves / trainer.names[-1])
    result = retire(run, out, "--json")
    assert result.code == 0, result.err
    exports = {why: export for export in result.json["runs"][0]["exports"] for why in export["why"]}
    assert not trainer.metric or exports["best"]["step"] == trainer.steps[2]
    loaded = trainer.load_export(type(out)(exports["newest"]["weights"]).parent)
    torch.testing.assert_close({name: t.to(newest[name].dtype) for name, t in loaded.items()}, dict(newest))
    assert not any((saves / name).exists() for name in trainer.names)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("fault", "stride"),
    [
        ("crash", 23),
        pytest.param("full", 7, marks=pytest.mark.integration),
        *(pytest.param(fault, 1, marks=pytest.mark.campaign) for fault in ("crash", "full")),
    ],
)
def test_stopped_at_any_step_it_leaves_the_saves_or_their_weights(tmp_path, fault, stride):
    def interrupted(run, out, position):
        was_reached = interrupt_at(position, fault)
        retire(run, out)
        os._exit(0 if was_reached() else 42)

    original = write_run(tmp_path / "original", "1:0.5 2:0.1 3:0.4")
    for position in itertools.count(0, stride):
        run, out = shutil.copytree(original, tmp_path / f"{position}/run"), tmp_path / f"{position}/out"
        if forked(interrupted, run, out, position, allowed=(0, 42, -signal.SIGKILL)) == 42:
            break
        result = cli("resume", run, "--hold", 0)
        if steps_in(run) != [1, 2, 3]:
            assert_exported(out, 2, 3)
            assert "was retired" in result.err
        assert result.out == f"{run}/step_3.pt\n" if 3 in steps_in(run) else result.code == 4
        result = retire(run, out)
        assert (result.code, steps_in(run), list(run.rglob(".ckptd.*"))) == (0, [], []), result.out
        assert_exported(out, 2, 3)
        assert f"{out}/run/step_2/model.safetensors (best)" in cli("resume", run).err
    print(f"{position // stride} steps")
    assert position > 40
