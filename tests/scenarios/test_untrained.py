"""Weights that have never changed, or that do nothing, are suspect, and are not exported unasked."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support.driving import cli, codes, listed, resumed, tend
from support.parts import write
from support.saves import steps_in


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def backbone(layers=3):
    return {f"layer{n}.weight": noise(n, 24, 20) for n in range(layers)}


def adapter(step, down="lora_A", up="lora_B", is_trained=False):
    weights = {f"layer{n}.{down}.weight": noise(n, 4, 20) + step * 1e-3 for n in range(3)}
    return weights | {f"layer{n}.{up}.weight": noise(n, 20, 4) * step * is_trained for n in range(3)}


def optimizer(seed=0, rate=0.1):
    return {"state": {"0": {"exp_avg": noise(seed, 24, 20)}}, "param_groups": [{"lr": rate}]}


def as_file(run, step, weights, state=None, name="step_{}.pt"):
    write(run / name.format(step), {"model": weights, "optimizer": state or optimizer(), "step": step})


def as_safetensors(run, step, weights, state=None):
    write(run / f"step_{step}/optimizer.pt", state or optimizer())
    save_file(weights, run / f"step_{step}/model.safetensors", {"steps": str(step)})


def as_dcp(run, step, weights):
    dcp.save({"model": weights, "optimizer": optimizer()}, checkpoint_id=run / f"step_{step}", no_dist=True)


def suspicions(run, **rules):
    return [
        f"{problem.message}; {problem.fix}"
        for problem in tend(run, **rules).problems
        if problem.code == "suspect"
    ]


def export(path, *flags):
    return cli("export", path, "-o", path.parents[1] / "out", *flags)


@pytest.mark.parametrize("save", [as_file, as_safetensors, as_dcp])
def test_weights_that_never_change_are_suspect_until_they_do(run, save):
    for step in (10, 20):
        save(run, step, backbone())
        assert suspicions(run, latest=1) == []
    save(run, 30, backbone())
    (problem,) = suspicions(run, latest=1)
    assert problem.startswith("at step 10, ") and "never changed" in problem and "learning rate" in problem
    assert (export(run).code, steps_in(run), resumed(run)[:7]) == (4, [30], "step_30")

    save(run, 40, backbone() | {"layer1.weight": noise(9, 24, 20)})

    assert (suspicions(run), export(run).code) == ([], 0)


@pytest.mark.parametrize("rate, saves", [(0.0, 3), (0.1, 6)])
def test_an_optimizer_that_is_at_work_gets_more_time(run, rate, saves):
    for step in range(1, saves + 1):
        statistics = {"norm.running_mean": noise(step, 8), "norm.num_batches_tracked": torch.tensor(step)}
        as_file(run, step, backbone() | statistics, optimizer(step, rate))
        assert len(suspicions(run, latest=1)) == (step == saves)


def test_a_command_sees_it_with_no_daemon_and_accept_settles_it(run):
    for step in range(10, 90, 10):
        as_file(run, step, backbone(), optimizer(step))

    assert "never changed" in cli("resume", run).err
    assert (export(run).code, export(run / "step_80.pt").code) == (4, 0)
    assert (cli("accept", run).code, export(run).code, suspicions(run)) == (0, 0, [])


def with_a_new_token(step):
    table = noise(0, 500, 20)
    table[-1] += step
    return {"embedding.weight": table}


@pytest.mark.parametrize("save", [as_file, as_safetensors])
@pytest.mark.parametrize(
    "trained",
    [
        lambda step: {"head.weight": noise(step, 2, 20)},
        lambda step: {"a.bias": noise(step, 20)},
        with_a_new_token,
    ],
    ids=["a head", "a bias", "a token"],
)
def test_a_frozen_backbone_is_healthy(run, save, trained):
    for step in (10, 20, 30):
        save(run, step, backbone(150) | trained(step))
    assert suspicions(run) == []


def test_copies_of_one_step_and_a_resting_ema_are_healthy(run):
    for step in (10, 20, 30):
        as_file(run, step, {"layer.weight": noise(step, 24, 20)})
        write(run / f"teacher/ema_step_{step}.pt", {"model": backbone()})
    for name in ("last.pt", "best.pt"):
        as_file(run, 30, {"layer.weight": noise(30, 24, 20)}, name=name)
    save_file({"layer.weight": noise(30, 24, 20)}, run / "model.safetensors")

    assert (suspicions(run), export(run).code) == ([], 0)


@pytest.mark.parametrize(
    "save, down, up",
    [
        (as_safetensors, "lora_A", "lora_B"),
        (as_file, "lora_A.default", "lora_B.default"),
        (as_safetensors, "lora_down", "lora_up"),
        (as_file, "lora.down", "lora.up"),
        (as_dcp, "lora_a", "lora_b"),
        (as_file, "adapter.linear_in", "adapter.linear_out"),
        (as_safetensors, "lokr_w1", "lokr_w2"),
    ],
)
def test_an_only_save_with_an_adapter_of_zeros(run, save, down, up):
    save(run, 10, backbone() | adapter(10, down, up))

    refused = export(run)

    assert (refused.code, f"layer0.{up}.weight" in refused.err) == (4, True)
    assert not list(run.parents[1].glob("out/*"))
    assert "does nothing" in listed(run)["checkpoints"][0]["suspect"] and len(suspicions(run)) == 1


def test_one_trained_layer_is_enough(run):
    as_safetensors(run, 10, adapter(10) | {"layer2.lora_B.weight": torch.eye(20, 4)})
    assert (suspicions(run), export(run).code) == ([], 0)


def test_a_save_at_step_0_is_no_problem_and_no_export(run):
    as_file(run, 0, adapter(0))
    assert (codes(tend(run)), export(run).code) == (set(), 4)
    named = export(run / "step_0.pt")
    assert (named.code, "does nothing" in named.err) == (0, True)

    as_file(run, 10, adapter(10, is_trained=True))

    assert (codes(tend(run)), export(run).code) == (set(), 0)


def test_an_adapter_that_turns_to_zeros_keeps_the_save_before(run):
    as_file(run, 10, adapter(10, is_trained=True) | backbone(150))
    for step in (20, 30):
        as_file(run, step, adapter(step) | backbone(150))
    (problem,) = suspicions(run, latest=1)
    assert "--after 10" in problem and steps_in(run) == [10, 30]


def test_a_model_of_zeros_can_be_accepted(run):
    as_file(run, 10, {"layer.weight": torch.zeros(24, 20), "norm.weight": torch.ones(20)})
    assert "every weight matrix is all zero" in export(run).err
    assert (cli("accept", run).code, export(run).code) == (0, 0)


def test_a_final_adapter_of_zeros(run):
    write(run / "adapter_config.json", "{}")
    save_file(adapter(10), run / "adapter_model.safetensors")
    assert (export(run).code, export(run / "adapter_model.safetensors").code) == (4, 0)

    as_safetensors(run, 10, adapter(10, is_trained=True))

    (problem,) = suspicions(run)
    assert problem.startswith("in adapter_model.safetensors, the adapter does nothing")


@pytest.mark.trainers
def test_a_real_adapter_is_healthy_until_it_is_zeroed(real_run):
    run = real_run("hf_peft")
    assert suspicions(run) == []
    for path in run.rglob("adapter_model.safetensors"):
        weights = {name: weight * ("lora_B" not in name) for name, weight in load_file(path).items()}
        save_file(weights, path, {"format": "pt"})
    assert export(run).code == 4
