import json
import os
import shutil
import stat

import pytest
import torch
from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.driving import cli, codes, index_of, resumed, tend
from support.processes import on_small_disk
from support.saves import assert_same_bits, save_file_at, save_folder_at, snapshot, state_at, write_run

import ckptd
from ckptd.export.convert import ExportRequest, export
from ckptd.model.files import ReadOptions
from ckptd.resume.target import locate


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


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
        assert (sorted(file.keys()), file.metadata()["format"]) == (sorted(expected.split()), "pt")


def test_the_model_is_chosen_over_its_ema_copy_and_key_overrules(real_run, out):
    run = real_run("controlnet_dirs")
    state = torch.load(run / "checkpoint-60/training_state.pt")
    assert_same_bits(cli("export", run, "-o", out).path, state["controlnet"])
    assert_same_bits(cli("export", run, "-o", out, "--key", "ema_controlnet").path, state["ema_controlnet"])
    wrong = cli("export", run, "-o", out, "--key", "ema")
    assert wrong.code == 2 and "ema_controlnet" in wrong.err


@pytest.mark.parametrize("nest", [lambda models: models, lambda models: {"model": models}])
def test_models_of_which_none_can_be_preferred_are_all_exported(tmp_path, out, nest):
    models = {name: state_at(step)["model"] for step, name in enumerate(("encoder", "decoder"))}
    torch.save(nest(models) | {"ema": state_at(9)["model"]}, tmp_path / "a.pt")
    result = cli("export", tmp_path / "a.pt", "-o", out)
    wanted = {f"{part}.{name}": tensor for part in models for name, tensor in models[part].items()}
    assert_same_bits(result.path, wanted)
    assert "which --key chooses: ema\n" in result.err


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
    expected = {
        name: weight.to(dtype) if weight.is_floating_point() else weight for name, weight in weights.items()
    }
    assert_same_bits(cli("export", tmp_path / "a.pt", "-o", out, "--dtype", spelling).path, expected)


def test_a_cast_that_overflows_is_refused_and_leaves_nothing(tmp_path, out):
    torch.save({"a.weight": torch.tensor([1.0, 70000.0])}, tmp_path / "a.pt")
    result = cli("export", tmp_path / "a.pt", "-o", out, "--dtype", "float16")
    assert result.code == 2 and "a.weight holds 70000, which overflows float16" in result.err
    assert not out.exists()


@pytest.mark.parametrize("variant", ["plain", "sharded"])
@pytest.mark.integration
def test_from_pretrained_loads_the_best(real_run, out, variant):
    from transformers import AutoModelForCausalLM

    run = real_run(f"hf_trainer {variant}")
    (run / "tokenizer.json").write_text("{}")
    cli("export", run, "--best", "-o", out)
    expected = AutoModelForCausalLM.from_pretrained(run / "checkpoint-6").state_dict()
    assert_same_bits(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)
    assert visible(out) == [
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
    assert len(set(json.loads(index.path.read_text())["weight_map"].values())) > 2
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
    shutil.copytree(run / "checkpoint-12", run / "last-checkpoint")
    cli("export", run / "checkpoint-2", "-o", run / "best"), cli("pin", run / "best")
    before = snapshot(run)
    for target in ("checkpoint-12", "checkpoint-2/new", "last-checkpoint", "best"):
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


@pytest.mark.parametrize(
    ("which", "config"), [("hf_trainer plain", "config.json"), ("hf_peft", "adapter_config.json")]
)
def test_an_unfinished_trainer_run_is_exported_and_archived(real_run, out, tmp_path, which, config):
    """Until training ends, the config lies in the checkpoints and not beside them."""
    run = real_run(which)
    for path in [path for path in run.iterdir() if path.is_file()]:
        path.unlink()
    assert cli("export", run, "--best", "-o", out).code == 0
    assert (out / config).read_bytes() == (run / "checkpoint-6" / config).read_bytes()
    assert codes(tend(run, latest=1, archive__to=tmp_path / "archive")) == set()
    assert not (run / "checkpoint-2").exists()
    assert config in os.listdir(tmp_path / "archive" / run.name / "checkpoint-2")


def test_a_checkpoints_own_config_wins_over_the_runs(real_run, out):
    run = real_run("hf_trainer plain")
    (run / "config.json").write_text('{"from": "another launch"}')
    cli("export", run, "-o", out)
    assert (out / "config.json").read_bytes() == (run / "checkpoint-12/config.json").read_bytes()


class OldParameter:
    """Pickles as parameters did before torch 0.4."""

    def __init__(self, tensor, maker=torch.nn.Parameter):
        self.reduced = maker, (tensor,)

    def __reduce__(self):
        return self.reduced


def test_a_module_with_parameters_in_their_oldest_form_is_exported_whole(tmp_path, out):
    module = torch.nn.Linear(3, 2)
    expected = {name: weight.clone() for name, weight in module.state_dict().items()}
    module._parameters.update({name: OldParameter(weight) for name, weight in expected.items()})
    torch.save(module, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    assert_same_bits(cli("export", tmp_path / "a.pt", "-o", out).path, expected)


def test_a_parameter_of_an_unknown_class_is_refused_and_not_left_out(tmp_path, out):
    module = torch.nn.Linear(3, 2)
    module._parameters["weight"] = OldParameter(torch.ones(2, 3), maker=OldParameter)
    torch.save(module, tmp_path / "a.pt")
    result = cli("export", tmp_path / "a.pt", "-o", out)
    assert result.code == 2 and "weight is a OldParameter" in result.err


@pytest.mark.parametrize("content", [{}, torch.nn.ReLU(), {"model": {}}])
def test_an_export_is_never_empty(tmp_path, out, content):
    torch.save(content, tmp_path / "a.pt")
    assert cli("export", tmp_path / "a.pt", "-o", out).code in (2, 4)
    assert not list(out.glob("*"))


def test_a_second_export_leaves_nothing_of_the_first_and_all_of_the_users(real_run, run, out):
    cli("export", real_run("hf_peft"), "-o", out)
    (out / "NOTES.md").write_text("mine")
    cli("export", real_run("hf_trainer plain"), "-o", out)
    assert visible(out) == ["NOTES.md", "config.json", "generation_config.json", "model.safetensors"]
    (out / "generation_config.json").write_text('{"edited": true}')
    result = cli("export", write_run(run, "1"), "-o", out)
    assert visible(out) == ["NOTES.md", "generation_config.json", "model.safetensors"]
    assert "are not from this save, and a loader will use them: generation_config.json" in result.err


@pytest.mark.parametrize(
    "theirs", ["model.safetensors config.json", "model-00001-of-00002.safetensors", "adapter_model.bin"]
)
def test_a_folder_that_holds_another_model_is_refused(run, out, theirs):
    out.mkdir()
    for name in theirs.split():
        (out / name).write_text("not ours")
    before = snapshot(out, with_state=True)
    result = cli("export", write_run(run, "1"), "-o", out)
    assert result.code == 2 and theirs.split()[-1] in result.err
    assert snapshot(out, with_state=True) == before


def test_weights_that_no_export_wrote_are_kept_when_they_are_replaced(run, out):
    out.mkdir()
    for attempt in ("trained", "trained again"):
        (out / "model.safetensors").write_text(attempt)
        assert "NAME.replaced" in cli("export", write_run(run, "1"), "-o", out).err
    cli("export", write_run(run, "2"), "-o", out)
    assert [path.read_text() for path in sorted(out.glob("*.replaced*"))] == ["trained", "trained again"]
    assert_same_bits(out / "model.safetensors", state_at(2)["model"])


def test_it_says_what_it_chose_and_what_it_left_out(run, out):
    run.mkdir(parents=True)
    state = state_at(7) | {"generator": {"proj.weight": torch.ones(2)}}
    state["model"]["layer._extra_state"] = b"opaque"
    torch.save(state, run / "step_7.pt")
    said = cli("export", run, "-o", out).err
    assert f"the weights `model` (2 tensors) of {run}/step_7.pt (step 7)" in said
    assert "which --key chooses: generator" in said and "not tensors: layer._extra_state" in said


def test_best_means_the_best_among_all_of_lightnings_versions(real_run, out):
    logs = real_run("lightning_run metric") / "lightning_logs"
    (later := logs / "version_1/checkpoints").mkdir(parents=True)
    shutil.copy(next(logs.glob("version_0/checkpoints/*val_loss=0.90.ckpt")), later)
    assert "val_loss=0.30" in cli("export", logs, "--best", "-o", out).err
    assert "val_loss=0.30" in resumed(logs, "--best", "--metric", "val_loss:min")
    assert ckptd.best_score(logs) == pytest.approx(0.3)


ALPHA = json.dumps({"transformer.r": 4, "transformer.lora_alpha": 16})


def adapters(run, **header):
    for step in (1, 2):
        run.mkdir(parents=True, exist_ok=True)
        entries = {"format": "pt", "lora_adapter_metadata": ALPHA, "steps": str(step), **header}
        save_file(state_at(step)["model"], run / f"lora_step_{step}.safetensors", entries)
    return run


def header_in(folder):
    (file,) = folder.rglob("*.safetensors")
    with safe_open(file, "pt") as opened:
        return {name: value for name, value in opened.metadata().items() if not name.startswith("ckptd.")}


def test_the_sources_header_comes_along_without_secrets_or_its_hash(run, out):
    secrets = {"hub_token": "made-up-" * 3, "args": json.dumps({"rank": 4, "wandb_api_key": "made-up"})}
    exported = cli(
        "export", adapters(run, sshs_model_hash="0123", trigger_token="<cat>", **secrets), "-o", out
    )
    assert header_in(out) == {
        "format": "pt",
        "lora_adapter_metadata": ALPHA,
        "steps": "2",
        "trigger_token": "<cat>",
    }
    assert "may be secret" in exported.err and all(name in exported.err for name in secrets)


def test_a_mean_has_the_header_entries_that_its_saves_share(run, out):
    cli("export", adapters(run), "--average", 2, "-o", out)
    assert header_in(out) == {"format": "pt", "lora_adapter_metadata": ALPHA}


def test_retiring_and_archiving_keep_the_header(run, out, tmp_path):
    (archive := tmp_path / "archive").mkdir()
    tend(adapters(run), latest=1, archive__to=archive)
    assert cli("retire", run, "-o", out, "--idle", 0, "--yes").code == 0
    assert header_in(archive)["lora_adapter_metadata"] == header_in(out)["lora_adapter_metadata"] == ALPHA


@pytest.mark.parametrize("wrap", [lambda weights: weights, lambda weights: {"model": weights}])
def test_models_in_separate_files_are_all_exported(run, out, wrap):
    run.mkdir(parents=True)
    models = {name: state_at(step)["model"] for step, name in enumerate(("encoder", "decoder"))}
    for step in (100, 200):
        for part, weights in models.items():
            torch.save(wrap({f"module.{n}": t + step for n, t in weights.items()}), run / f"{part}_{step}.pt")
    wanted = {f"{part}.{name}": tensor + 200 for part in models for name, tensor in models[part].items()}
    assert_same_bits(cli("export", run, "-o", out).path, wanted)
