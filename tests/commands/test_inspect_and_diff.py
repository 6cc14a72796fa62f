"""`inspect`, `diff` and `export --average`, against the same computation in torch."""

import json
import math
import random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.driving import cli
from support.saves import assert_same_bits, set_mtime, snapshot, state_at, write_run
from support.trainers import TRAINERS

import ckptd
from ckptd.formats import arrays
from ckptd.formats.detect import read_contents

REAL = [
    "hf_trainer plain",
    "lightning_run metric",
    "dcp_ranks sync",
    pytest.param("deepspeed_ranks 2", marks=pytest.mark.integration),
]


def weights_of(which, save):
    if "deepspeed" in which:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        return get_fp32_state_dict_from_zero_checkpoint(str(save.parent), save.name)
    return TRAINERS[which].read_save(save)


def saved(run, step, **weights):
    run.mkdir(parents=True, exist_ok=True)
    torch.save(
        state_at(step) | {"model": {f"layer.{name}": t for name, t in weights.items()}},
        run / f"step_{step}.pt",
    )
    return run / f"step_{step}.pt"


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


@pytest.mark.integration
@pytest.mark.parametrize("which", REAL)
def test_real_runs_give_the_mean_and_the_differences_that_torch_computes(real_run, tmp_path, which):
    run, trainer = real_run(which), TRAINERS[which]
    paths = [run / trainer.folder / name for name in trainer.names]
    weights = [weights_of(which, path) for path in paths]
    best = ["--best", "--metric", trainer.metric]
    for flags, members in (([], weights[3:]), (best, weights[2:5])):
        mean = load_file(cli("export", run, "--average", 3, *flags, "-o", tmp_path / "mean").path)
        assert len(mean) >= len(members[0]) - 1  # a tied weight is saved once
        for name, tensor in mean.items():
            stack = torch.stack([member[name] for member in members])
            assert torch.equal(tensor, stack.double().mean(0).to(tensor.dtype)), name
    for change in cli("diff", paths[0], paths[-1], "--json").json["tensors"]:
        before, after = weights[0][change["name"]].double(), weights[-1][change["name"]].double()
        assert change["change"] == ("same" if torch.equal(before, after) else "changed")
        assert change["max_abs"] == (after - before).abs().max()
        if before.norm():
            assert change["relative"] == pytest.approx(((after - before).norm() / before.norm()).item())
    exported = cli("export", paths[-1], "-o", tmp_path / "one").path
    assert {change.change for change in ckptd.diff_checkpoints(paths[-1], exported.parent)} == {"same"}
    found = ckptd.inspect_checkpoint(paths[-1], stats=True)
    assert found.step == trainer.steps[-1] and {"weights", "optimizer"} <= {
        tensor.role for tensor in found.tensors
    }


@pytest.mark.integration
def test_an_averaged_distilgpt2_loads_with_from_pretrained(run, tmp_path):
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    middle = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for step, factor in enumerate((0.99, 1.0, 1.01)):
        model.load_state_dict({name: tensor * factor for name, tensor in middle.items()})
        model.save_pretrained(run / f"step_{step}")
    ckptd.export_weights(run, tmp_path / "mean", average=3)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "mean").state_dict(), middle)


def test_the_sum_is_exact_for_bfloat16_and_integers_come_from_the_newest(run, tmp_path):
    for step, value in enumerate((256.0, 1.0, 1.0, 1.0, 1.0), 1):
        weight = torch.full((300, 2), value, dtype=torch.bfloat16).t()
        saved(run, step, weight=weight, mask=torch.tensor([-math.inf]), count=torch.tensor(step))
    cli("accept", run)
    file = cli("export", run, "--average", 5, "-o", tmp_path / "mean").path
    expected = {
        "weight": torch.full((2, 300), 52.0, dtype=torch.bfloat16),
        "mask": torch.tensor([-math.inf]),
        "count": torch.tensor(5),
    }
    assert_same_bits(file, {f"layer.{name}": tensor for name, tensor in expected.items()})


def test_a_mean_leaves_out_bad_saves_and_copies_and_says_what_is_in_it(run, tmp_path):
    write_run(run, "1:0.4 2:0.3 3:flip 4:0.2 5:nan")
    (run / "last.pt").write_bytes((run / "step_4.pt").read_bytes())
    result = cli("export", run, "--average", 2, "-o", tmp_path / "mean")
    metadata = metadata_of(result.path)
    assert [(source["step"], source["scores"]) for source in json.loads(metadata["ckptd.average"])] == [
        (4, {"loss": 0.2}),
        (2, {"loss": 0.3}),
    ]
    assert "step_3.pt" in result.err and "step_5.pt" in result.err and str(tmp_path) not in str(metadata)
    result = cli("export", run, "--average", 4, "-o", tmp_path / "other")
    assert result.code == 2 and "has 3 good saves" in result.err
    assert not any(save["held"] for save in cli("ls", run, "--json").json["runs"][0]["checkpoints"])


@pytest.mark.parametrize(
    ("older", "newer", "message"),
    [
        ({"weight": torch.ones(2)}, {"weight": torch.ones(3)}, "float32 [3] in step_2.pt, but float32 [2]"),
        ({"weight": torch.ones(2)}, {"weight": torch.ones(2), "bias": torch.ones(1)}, "has layer.bias"),
        ({"weight": torch.ones(2).half()}, {"weight": torch.ones(2)}, "but float16"),
        ({"weight": torch.ones(2).char()}, {"weight": torch.ones(2).char()}, "quantized"),
    ],
)
def test_saves_that_do_not_match_are_refused(run, tmp_path, older, newer, message):
    saved(run, 1, **older), saved(run, 2, **newer)
    result = cli("export", run, "--average", 2, "-o", tmp_path / "mean")
    assert result.code == 2 and message in result.err and not (tmp_path / "mean").exists()


def test_a_suspect_save_is_refused(run, tmp_path):
    write_run(run, "1:1.0 2:1.0 3:1.0 4:1.0 5:1.0 6:900")
    result = cli("export", run, "--average", 2, "-o", tmp_path / "mean")
    assert result.code == 4 and "suspect" in result.err


@pytest.mark.parametrize("named", ["", "step_2.pt"])
def test_an_export_records_its_source_step_and_scores(run, tmp_path, named):
    metadata = metadata_of(cli("export", write_run(run, "1:0.5 2:0.25") / named, "-o", tmp_path / "out").path)
    assert metadata == {
        "format": "pt",
        "ckptd.source": "step_2.pt",
        "ckptd.step": "2",
        "ckptd.scores": '{"loss": 0.25}',
    }


@pytest.mark.parametrize(
    ("prefix", "names"),
    [("net", ["a.weight", "net_ema.weight"]), ("module.net.", ["a.weight", "net_ema.weight"]), ("x", None)],
)
def test_a_prefix_is_stripped(tmp_path, prefix, names):
    torch.save(
        {f"module.{name}": torch.ones(2) for name in ("net.a.weight", "net_ema.weight")}, tmp_path / "m.pt"
    )
    result = cli("export", tmp_path / "m.pt", "--strip-prefix", prefix, "-o", tmp_path / "out")
    assert sorted(load_file(result.path)) == names if names else result.code == 2


def test_every_kind_of_change(run, tmp_path):
    nan, one = torch.tensor([math.nan, 1.0]), torch.ones(2)
    a = saved(
        run,
        1,
        same=nan,
        wider=one.half(),
        moved=one * 3,
        blown=one,
        grown=one,
        gone=one,
        fp8=one.to(torch.float8_e5m2),
    )
    after = {
        "same": nan,
        "wider": one,
        "moved": torch.tensor([3.0, 7.0]),
        "blown": nan,
        "grown": torch.ones(3),
        "new": one,
        "fp8": (2 * one).to(torch.float8_e5m2),
    }
    save_file({f"layer.{name}": tensor.clone() for name, tensor in after.items()}, tmp_path / "b.safetensors")
    found = {
        change["name"][6:]: change
        for change in cli("diff", a, tmp_path / "b.safetensors", "--json").json["tensors"]
    }
    assert {
        name: (change["change"], change["differing"], change["max_abs"]) for name, change in found.items()
    } == {
        "same": ("same", 0, 0),
        "wider": ("same", 0, 0),
        "moved": ("changed", 1, 4),
        "blown": ("changed", 1, None),
        "fp8": ("changed", 2, None),
        "grown": ("reshaped", None, None),
        "gone": ("removed", None, None),
        "new": ("added", None, None),
    }
    assert "8 tensors: 3 changed, 2 same" in cli("diff", a, tmp_path / "b.safetensors").out


def test_a_torn_save_is_neither_listed_nor_compared(run):
    write_run(run, "1 2:torn")
    assert (
        cli("inspect", run / "step_2.pt").code,
        cli("diff", run / "step_1.pt", run / "step_2.pt").code,
    ) == (4, 4)


def test_inspect_folds_layers_reads_values_only_if_asked_and_writes_nothing(run):
    generator = torch.Generator().manual_seed(0)
    layers = {f"blocks.{n}.weight": 1000 + torch.randn(400, 700, generator=generator) for n in range(3)}
    layers["blocks.2.weight"][0, 0] = math.inf
    run.mkdir(parents=True)
    torch.save(state_at(7, 0.5) | {"model": layers, "ema": {"fc.weight": torch.ones(2)}}, run / "step_7.pt")
    before = snapshot(run, with_state=True)
    plain = cli("inspect", run).out
    assert "step 7" in plain and "loss 0.5" in plain and "ema: 1 tensor" in plain
    assert [line.split() for line in plain.splitlines() if "blocks" in line] == [
        ["blocks.*.weight", "3", "400x700", "float32", "3.2", "MiB"]
    ]
    assert cli("inspect", run / "step_7.pt", "--json").json["tensors"][0]["mean"] is None
    last = cli("inspect", run / "step_7.pt", "--stats", "--json").json["tensors"][2]
    finite = layers["blocks.2.weight"].flatten()[1:].double()
    assert (last["min"], last["max"], last["nonfinite"]) == (finite.min(), finite.max(), 1)
    assert (last["mean"], last["std"]) == pytest.approx(
        (finite.mean().item(), finite.std(correction=0).item())
    )
    assert "1e+03" in cli("inspect", run, "--stats").out and snapshot(run, with_state=True) == before


def test_any_range_of_any_view_is_read_as_torch_has_it(tmp_path):
    rng = random.Random(0)
    for _ in range(60):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
        view = (
            torch.arange(math.prod(shape), dtype=torch.int32)
            .reshape(shape)
            .permute(rng.sample(range(len(shape)), len(shape)))
        )
        torch.save(view, tmp_path / "view.pt")
        start = rng.randrange(view.numel())
        stop = rng.randint(start + 1, view.numel())
        with arrays.TensorReader() as reader:
            read = reader.read(read_contents(tmp_path / "view.pt").tree, start, stop)
        assert read.view("int32").tolist() == view.flatten()[start:stop].tolist()


def test_a_copy_without_a_step_does_not_count_twice(run, tmp_path):
    run.mkdir(parents=True)
    for name, value in {"step_1": 1.0, "step_2": 2.0, "step_3": 6.0, "last": 6.0}.items():
        torch.save({"fc.weight": torch.full((2,), value)}, run / f"{name}.pt")
        set_mtime(run / f"{name}.pt", 1e9 + 100 * len(list(run.iterdir())))
    assert load_file(cli("export", run, "--average", 3, "-o", tmp_path / "mean").path)["fc.weight"][0] == 3
