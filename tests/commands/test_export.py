import json
import os
import stat

import pytest
import torch
from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import load_file
from support.driving import cli, codes, index_of, tend
from support.processes import on_small_disk
from support.saves import assert_same_bits, save_file_at, save_folder_at, snapshot, state_at, write_run

from ckptd.commands.target import locate
from ckptd.export.convert import ExportRequest, export
from ckptd.model.files import ReadOptions


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ("module.a.weight module.b.weight", "a.weight b.weight"),
        ("_orig_mod.module.a.weight", "a.weight"),
        ("_fsdp_wrapped_module.a._fsdp_wrapped_module.weight", "a.weight"),
        ("module.weight head.weight", "module.weight head.weight"),
        ("_orig_mod.a.weight a.weight", "_orig_mod.a.weight a.weight"),
    ],
)
def test_wrapper_prefixes_go_unless_names_would_collide(tmp_path, out, saved, expected):
    torch.save({name: torch.ones(1) for name in saved.split()}, tmp_path / "a.pt")
    path = cli("export", tmp_path / "a.pt", "-o", out).path
    with safe_open(path, "pt") as file:
        assert (sorted(file.keys()), file.metadata()) == (sorted(expected.split()), {"format": "pt"})


def test_the_model_is_chosen_over_its_ema_copy_and_key_overrules(real_run, out):
    run = real_run("controlnet_dirs")
    state = torch.load(run / "checkpoint-60/training_state.pt")
    assert_same_bits(cli("export", run, "-o", out).path, state["controlnet"])
    assert_same_bits(cli("export", run, "-o", out, "--key", "ema_controlnet").path, state["ema_controlnet"])
    wrong = cli("export", run, "-o", out, "--key", "ema")
    assert wrong.code == 2 and "ema_controlnet" in wrong.err


def test_two_models_need_a_key(tmp_path, out):
    torch.save({name: state_at(1)["model"] for name in ("generator", "critic")}, tmp_path / "a.pt")
    result = cli("export", tmp_path / "a.pt", "-o", out)
    assert result.code == 2 and "--key: generator, critic" in result.err


@pytest.mark.parametrize(("spelling", "dtype"), [("bf16", torch.bfloat16), ("Float16", torch.float16)])
def test_a_cast_rounds_as_torch_does_and_leaves_integers(tmp_path, out, spelling, dtype):
    weights = {
        "a.weight": torch.randn(300_000) * 100,
        "b.weight": torch.randn(9).double(),
        "n.count": torch.tensor([70000]),
    }
    weights["ties.weight"] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0, 1e-40, -torch.inf])
    weights["c.weight"] = torch.randn(9).to(
        {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}[dtype]
    )
    torch.save(weights, tmp_path / "a.pt")
    expected = {name: each.to(dtype) if each.is_floating_point() else each for name, each in weights.items()}
    assert_same_bits(cli("export", tmp_path / "a.pt", "-o", out, "--dtype", spelling).path, expected)


def test_a_cast_that_overflows_is_refused_and_leaves_nothing(tmp_path, out):
    torch.save({"a.weight": torch.tensor([1.0, 70000.0])}, tmp_path / "a.pt")
    result = cli("export", tmp_path / "a.pt", "-o", out, "--dtype", "float16")
    assert result.code == 2 and "a.weight holds 70000, which overflows float16" in result.err
    assert os.listdir(out) == []


@pytest.mark.parametrize("variant", ["plain", "sharded"])
def test_from_pretrained_loads_the_best(real_run, out, variant):
    from transformers import AutoModelForCausalLM

    run = real_run(f"hf_trainer {variant}")
    (run / "tokenizer.json").write_text("{}")
    cli("export", run, "--best", "-o", out)
    expected = AutoModelForCausalLM.from_pretrained(run / "checkpoint-6").state_dict()
    assert_same_bits(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)
    assert sorted(os.listdir(out)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


def test_an_adapter_export_loads_with_peft(real_run, out):
    from peft import PeftModel
    from runs.hf_trainer import build_model

    run = real_run("hf_peft")
    cli("export", run, "-o", out)
    got, expected = (
        PeftModel.from_pretrained(build_model(), path).state_dict() for path in (out, run / "checkpoint-12")
    )
    assert_same_bits(got, expected)


def test_a_large_model_comes_out_sharded_with_its_index(real_run, out):
    from transformers import AutoModelForCausalLM

    checkpoint = real_run("hf_trainer plain") / "checkpoint-12"
    cli("export", checkpoint, "-o", out)
    target = locate(checkpoint, ReadOptions())
    index = export(
        ExportRequest(target.runs[0].snapshot().checkpoints[target.key].candidate, out, shard_bytes=10_000)
    )
    assert len(set(json.loads(index.read_text())["weight_map"].values())) > 2
    assert not (out / "model.safetensors").exists(), "the earlier export would be loaded instead"
    assert_same_bits(*(AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (out, checkpoint)))


def test_an_embedded_config_comes_along_without_secrets(tmp_path, out):
    config = {
        "width": 8,
        "eos_token": "</s>",
        "hf_token": "abc",
        "log": {"api_key": "k", "url": "https://me:pw@host/x"},
    }
    torch.save(state_at(1) | {"config": OmegaConf.create(config)}, tmp_path / "a.pt")
    cli("export", tmp_path / "a.pt", "-o", out)
    hidden = {"hf_token": "<removed>", "log": {"api_key": "<removed>", "url": "<removed>"}}
    assert json.loads((out / "config.json").read_text()) == config | hidden


def test_a_lightning_export_equals_its_state_dict(real_run, out):
    run = real_run("lightning_run metric")
    source = cli("resume", run).path
    assert_same_bits(cli("export", run, "-o", out).path, torch.load(source)["state_dict"])


def test_damage_is_never_exported(run, out):
    write_run(run, "1 2:flip")
    assert cli("export", run / "step_2.pt", "-o", out).code == 4
    assert_same_bits(cli("export", run, "-o", out).path, state_at(1)["model"])


def test_a_checkpoint_that_is_named_is_exported_without_reading_its_moments(run, out, monkeypatch):
    save = save_folder_at(run, 1, size=100_000)
    real, sizes = os.preadv, {}

    def counting(fd, *rest):
        name = os.path.basename(os.readlink(f"/proc/self/fd/{fd}"))
        sizes[name] = sizes.get(name, 0) + (count := real(fd, *rest))
        return count

    monkeypatch.setattr(os, "preadv", counting)
    assert_same_bits(cli("export", save, "-o", out).path, state_at(1, size=100_000)["model"])
    assert sizes["optim_state_dict.pt"] < 20_000 < 400_000 < sizes["model_state_dict.pt"]


def test_an_export_never_goes_into_a_checkpoint(real_run):
    run = real_run("hf_trainer plain")
    before = snapshot(run)
    for target in ("checkpoint-12", "checkpoint-2/new"):
        assert cli("export", run, "-o", run / target).code == 2
    assert snapshot(run) == before


def test_what_safetensors_cannot_hold_is_refused_by_name(tmp_path, out):
    torch.save({"a.weight": torch.eye(3).to_sparse(), "b.weight": torch.ones(1)}, tmp_path / "a.pt")
    result = cli("export", tmp_path / "a.pt", "-o", out)
    assert result.code == 2 and "a.weight is a sparse tensor" in result.err


def test_the_daemon_keeps_exports_of_the_newest_and_the_best_only(run):
    write_run(run, "1:0.5 2:0.1 3:0.4")
    os.chmod(run / "step_3.pt", 0o600)
    tend(run, metric="loss:min")
    weights = {entry["step"]: entry["weights"] for entry in index_of(run)["checkpoints"]}
    assert weights[1] is None and weights[3] == index_of(run)["weights"]
    assert_same_bits(run / weights[2], state_at(2)["model"])
    assert stat.S_IMODE((run / weights[3]).stat().st_mode) == 0o600
    save_file_at(run, 4, 0.05)
    tend(run, metric="loss:min")
    assert len(os.listdir(run / ".ckptd/exports")) == 1
    tend(run, export="all")
    assert all(load_file(run / entry["weights"]) for entry in index_of(run)["checkpoints"])


def test_weights_that_are_safetensors_already_are_not_copied(real_run):
    run = real_run("hf_trainer plain")
    tend(run)
    assert index_of(run)["weights"] == "checkpoint-12/model.safetensors"
    assert not (run / ".ckptd/exports").exists()


def test_an_export_is_made_only_if_it_fits(run):
    def scenario():
        write_run(run, "1", size=50_000)
        assert codes(tend(run)) == set() and index_of(run)["weights"] is None
        (run / "filler").write_bytes(bytes(400_000))
        assert cli("export", run, "-o", run.parent / "out").code == 5

    on_small_disk(run.parent, "size=960k", scenario)
