"""A checkpoint with nothing in it, or with less than the last good one, pushes no sound one out."""

import json
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.driving import cli, codes, resumed, states, tend
from support.saves import save_file_at, save_folder_at, set_mtime, state_at, steps_in


def rewrite(path, change):
    """As if the trainer had written it so."""
    before = path.stat()
    save_file(
        change({name: weight.clone() for name, weight in load_file(path).items()}), path, {"format": "pt"}
    )
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def never_gathered(weights):
    return {name: torch.empty(0) if weight.dim() > 1 else weight for name, weight in weights.items()}


def save_model(run, step, layers=8, name="step_{}.pt", change=lambda weights: weights, moments=None):
    run.mkdir(parents=True, exist_ok=True)
    weights = {f"layer{n}.weight": torch.randn(8, 8) for n in range(layers)}
    state = {n: {"exp_avg": torch.randn(8, 8)} for n in range(layers if moments is None else moments)}
    time.sleep(0.005)
    torch.save(
        {"model": change(weights), "optimizer": {"state": state, "param_groups": []}, "step": step},
        run / name.format(step),
    )


def test_matrices_that_were_never_gathered_never_become_the_norm(real_run):
    """ZeRO-3 leaves placeholders with no elements, in every save from then on."""
    run = real_run("hf_trainer plain")
    for step in (8, 10, 12):
        rewrite(run / f"checkpoint-{step}/model.safetensors", never_gathered)
    assert "incomplete" in codes(tend(run, latest=2))
    assert resumed(run) == "checkpoint-6" and 4 in steps_in(run)


def test_an_adapter_that_was_hollow_from_the_start_is_never_good(real_run):
    run = real_run("hf_peft")
    for path in run.glob("checkpoint-*/adapter_model.safetensors"):
        rewrite(path, never_gathered)
    result = cli("resume", run)
    assert result.code == 4 and "has no values in 4 of its 4 weights" in result.err


@pytest.mark.parametrize(
    ("which", "file", "change"),
    [
        ("hf_peft", "adapter_model.safetensors", lambda weights: {}),
        (
            "hf_trainer plain",
            "model.safetensors",
            lambda weights: {k: v for k, v in weights.items() if "ln_f" in k},
        ),
    ],
    ids=["an adapter without tensors", "most tensors left out"],
)
def test_a_trainers_save_that_lost_its_tensors(real_run, which, file, change):
    run = real_run(which)
    rewrite(run / "checkpoint-12" / file, change)
    tend(run, latest=1)
    assert resumed(run) == "checkpoint-10"


LOSSES = {
    "meta tensors": {"change": lambda weights: {name: weight.to("meta") for name, weight in weights.items()}},
    "one meta tensor": {
        "change": lambda weights: weights | {"layer0.weight": torch.empty(8, 8, device="meta")}
    },
    "one empty tensor": {"change": lambda weights: weights | {"layer0.weight": torch.empty(0)}},
    "one tensor fewer": {"layers": 7, "moments": 8},
    "one rank's slices": {
        "change": lambda weights: {name: weight[:2].clone() for name, weight in weights.items()}
    },
    "no moments": {"moments": 0},
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_save_that_holds_less_stays_incomplete_even_when_rotation_takes_the_good_one(run, loss):
    save_model(run, 1)
    save_model(run, 2, **LOSSES[loss])
    tend(run, latest=1, guard=False)
    assert states(run) == {2: "incomplete", 1: "good"}
    (run / "step_1.pt").unlink()
    assert cli("resume", run).code == 4
    assert cli("accept", run / "step_2.pt").code == 0 and resumed(run) == "step_2.pt"


@pytest.mark.parametrize("loss", LOSSES)
def test_a_hollow_save_over_a_fixed_name_does_not_replace_its_guard_copy(run, loss):
    for step, options in ((1, {}), (2, LOSSES[loss])):
        save_model(run, step, name="ckpt.pt", **options)
        tend(run, guard=True)
    assert cli("resume", run, "--json").json["step"] == 1


def test_a_fixed_name_that_holds_less_three_times_in_a_row_is_good_again(run):
    verdicts = []
    for step, layers in enumerate((8, 4, 4, 4, 4)):
        save_model(run, step, layers, name="ckpt.pt")
        tend(run, guard=False)
        verdicts += states(run).values()
    assert verdicts == ["good", "incomplete", "incomplete", "good", "good"]


def test_a_hollow_last_ckpt_does_not_win_by_its_step(run):
    save_model(run, 1, name="step={}.ckpt")
    for name in ("step={}.ckpt", "last.ckpt"):
        save_model(run, 2, layers=2, name=name)
    assert resumed(run) == "step=1.ckpt"


@pytest.mark.parametrize("accepted", [2, 7])
def test_three_smaller_saves_agree_and_the_last_full_one_stays_until_it_is_accepted(run, accepted):
    for step in range(1, 8):
        save_model(run, step, layers=8 if step <= 2 else 4)
        tend(run, latest=1)
        assert resumed(run) == f"step_{step if step not in (3, 4) else 2}.pt"
    assert steps_in(run) == [2, 7] and "until `ckptd accept`" in cli("why", run / "step_2.pt").out
    assert cli("accept", run / f"step_{accepted}.pt").code == 0
    tend(run, latest=1)
    assert steps_in(run) == [7]


def test_a_model_that_grows_is_no_damage(run):
    for step in (1, 2, 3):
        save_model(run, step, layers=step)
    assert codes(tend(run, latest=1)) == set() and steps_in(run) == [3]


def test_the_first_releases_verdicts_serve_as_a_reference_without_a_second_verifying(run):
    save_model(run, 1)
    tend(run)
    (path,) = (run / ".ckptd/saves").glob("*.json")
    manifest = json.loads(path.read_text())
    reading = manifest["reading"]
    del reading["version"], reading["signature"], reading["description"]["counts"]
    path.write_text(json.dumps(manifest))
    save_model(run, 2, layers=1)
    tend(run, latest=1)
    assert states(run) == {2: "incomplete", 1: "good"}
    assert json.loads(path.read_text())["reading"]["verified_at"] == manifest["reading"]["verified_at"]


@pytest.mark.parametrize("steps", [(30,), (10, 20, 30)])
def test_a_sharded_trainer_save_that_was_killed_before_its_state_file(run, steps):
    """Under FSDP2 the Trainer writes no training_args.bin."""
    import torch.distributed.checkpoint as dcp

    for step in steps:
        folder, state = run / f"checkpoint-{step}", state_at(step)
        dcp.save({"model": state["model"]}, checkpoint_id=folder / "pytorch_model_fsdp_0")
        dcp.save({"optimizer": state["optimizer"]}, checkpoint_id=folder / "optimizer_0")
        if step < 30:
            torch.save({"last_epoch": step}, folder / "scheduler.pt")
            torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    assert states(run) == dict.fromkeys(steps, "good") | {30: "incomplete"}


@pytest.mark.parametrize("name", ["merged/model.safetensors", "model_fp16.safetensors"])
@pytest.mark.parametrize("seen_before", [False, True])
def test_weights_that_are_added_to_a_trainers_save_condemn_no_later_one(real_run, name, seen_before):
    run = real_run("hf_trainer plain")
    if seen_before:
        tend(run)
    (added := run / "checkpoint-10" / name).parent.mkdir(exist_ok=True)
    shutil.copy(run / "checkpoint-10/model.safetensors", added)
    assert resumed(run) == "checkpoint-12" and set(states(run).values()) == {"good"}


@pytest.mark.parametrize(
    "save, name, seen_before",
    [
        (save_file_at, "model_step_{}.safetensors", True),
        (save_folder_at, "step_{}/model.safetensors", True),
        (save_folder_at, "step_{}/model.safetensors", False),
    ],
)
@pytest.mark.parametrize("step", [1, 2])
def test_converted_weights_are_not_expected_of_later_saves(run, save, name, seen_before, step):
    for saved_step in (1, 2):
        set_mtime(save(run, saved_step), time.time() - 900 + 100 * saved_step)
    if seen_before:
        tend(run)
    save_file(state_at(step)["model"], run / name.format(step))
    tend(run)
    save(run, 3)
    assert states(run) == {1: "good", 2: "good", 3: "good"}


def test_a_lone_hollow_save_is_no_first_start(run):
    run.mkdir(parents=True)
    torch.save(state_at(5) | {"model": {f"{n}.weight": torch.empty(0) for n in "abc"}}, run / "step_5.pt")
    assert cli("resume", run).code == 4


@pytest.mark.parametrize("stem", ["pytorch_model", "weights"])
@pytest.mark.parametrize("zeroed", ["{}-00002-of-00002.bin", "optimizer.bin", None])
def test_a_bin_file_that_a_crash_left_as_zeros_is_damage_even_in_a_first_save(run, stem, zeroed):
    (folder := run / "step_1").mkdir(parents=True)
    state, homes = state_at(1), {}
    for number, (name, tensor) in enumerate(state["model"].items(), 1):
        homes[name] = f"{stem}-0000{number}-of-00002.bin"
        torch.save({name: tensor}, folder / homes[name])
    (folder / f"{stem}.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    torch.save(state["optimizer"], folder / "optimizer.bin")
    torch.save({"step": 1}, folder / "random_states_0.pkl")
    torch.save({"last_epoch": 1}, folder / "scheduler.bin")
    if zeroed:
        file = folder / zeroed.format(stem)
        file.write_bytes(bytes(file.stat().st_size))
    assert cli("verify", run).code == (4 if zeroed else 0)
