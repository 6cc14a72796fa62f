"""The model that a trainer leaves beside its saves is verified, listed and mirrored, and is no save."""

import json
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import save_file
from support.driving import cli, codes, listed, resumed, spawn, tend
from support.mirrors import lose, resume, send
from support.parts import write
from support.privacy import files_with, tree_of
from support.saves import assert_same_bits, set_mtime, state_at, steps_in, truncate, write_run


def weights(path):
    model = state_at(99)["model"]
    save_file(model, path) if path.suffix == ".safetensors" else torch.save(model, path)


PIPELINE = '{"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"], "scheduler": ["a", "b"]}'
FINAL_MODELS = {
    "safetensors": {"model.safetensors": weights, "config.json": "{}"},
    "pickle": {"pytorch_model.bin": weights},
    "adapter": {"adapter_model.safetensors": weights, "adapter_config.json": "{}"},
    "diffusers' LoRA": {"pytorch_lora_weights.safetensors": weights},
    "folder": {"model/model.safetensors": weights, "model/config.json": "{}"},
    "any folder": {"my-llama-16bit/model.safetensors": weights, "my-llama-16bit/config.json": "{}"},
    "named adapter": {"legal/adapter_model.safetensors": weights, "legal/adapter_config.json": "{}"},
    "any safetensors": {"my_style.safetensors": weights},
    "any pickled model": {"resnet50_model.pth": weights},
    "pipeline": {
        "model_index.json": PIPELINE,
        "unet/diffusion_pytorch_model.safetensors": weights,
        "unet/config.json": "{}",
        "scheduler/scheduler_config.json": "{}",
    },
}


def finish(run, kind="safetensors"):
    write_run(run, "10 20")
    return [write(run / name, content) for name, content in FINAL_MODELS[kind].items()]


def final_entries(run):
    return [entry for entry in listed(run)["checkpoints"] if entry["series"].startswith("final")]


@pytest.mark.parametrize("kind", FINAL_MODELS)
def test_it_is_listed_and_kept_and_comes_back_from_the_mirror(run, mirror, tmp_path, kind):
    finish(run, kind)
    assert codes(send(run, mirror, latest=1, m_latest=1)) == set()
    assert [entry["state"] for entry in final_entries(run)] == ["good"]
    assert (steps_in(run), resumed(run)) == ([20], "step_20.pt")
    for name, flags in (("back", ()), ("all", ["--all"])):
        assert cli("restore", mirror, tmp_path / name, *flags).code == 0
        assert tree_of(tmp_path / name) == tree_of(run)
        assert len(final_entries(tmp_path / name)) == 1


def test_it_may_lie_above_the_folder_of_saves(run, mirror, tmp_path, caplog):
    write_run(run / "checkpoints", "10 20")
    write(run / "sft/model.safetensors", weights), write(run / "sft/config.json", "{}")
    send(run, mirror)
    assert "not mirrored" not in caplog.text
    for name, flags in (("back", ()), ("all", ["--all"])):
        assert cli("restore", mirror, tmp_path / name, *flags).code == 0
        assert tree_of(tmp_path / name / "sft") == tree_of(run / "sft")


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("folder", ["model", "final_model", "checkpoint-final"])
def test_private_files_in_its_folder_stay_there_and_are_named(run, mirror, tmp_path, caplog, folder, guard):
    finish(run, "folder")
    model = tree_of((run / "model").rename(run / folder))
    for name in (".env", "kaggle.json", ".git/config", "launch.py"):
        write(run / folder / name, "MADE-UP-SECRET")
    for _ in range(2):
        assert codes(send(run, mirror, guard=guard)) == set()
    assert files_with(mirror, b"MADE-UP-SECRET") == [] != list(mirror.rglob("model.safetensors"))
    assert f"{folder}/.env, {folder}/.git, {folder}/kaggle.json" in caplog.text
    assert len(list(mirror.rglob("model.safetensors"))) == 1
    assert cli("restore", mirror, tmp_path / "back", "--all").code == 0
    assert tree_of(tmp_path / "back" / folder) == model


def test_a_last_save_that_is_called_final_goes_whole(run, mirror, tmp_path):
    finish(run, "folder")
    write(run / "model/optimizer.pt", lambda path: torch.save(state_at(99)["optimizer"], path))
    write(run / "model/sampler.json", "{}")
    (run / "model").rename(run / "final")
    send(run, mirror)
    assert cli("restore", mirror, tmp_path / "back", "--all").code == 0
    assert tree_of(tmp_path / "back/final") == tree_of(run / "final")


def test_a_model_that_was_there_before_the_first_save_is_not_it(run, mirror):
    write(run / "llama-7b/model.safetensors", weights), write(run / "llama-7b/config.json", "{}")
    set_mtime(run / "llama-7b", time.time() - 3600)
    send(write_run(run, "10"), mirror)
    assert final_entries(run) == list(mirror.rglob("model.safetensors")) == []


@pytest.mark.parametrize("later_by", [1, 0, -60], ids=["later", "within one tick", "from a backup"])
def test_files_that_are_written_after_its_upload_follow_it(run, mirror, tmp_path, later_by):
    config = finish(run)[1]
    if later_by == 0:
        set_mtime(run, time.time() - 1)
    send(run, mirror)
    mtime_ns = config.stat().st_mtime_ns + later_by * 10**9
    write(config, '{"use_cache": true}'), write(run / "tokenizer.json", "{}")
    os.utime(config, ns=(mtime_ns, mtime_ns))
    send(run, mirror)
    assert cli("restore", mirror, tmp_path / "back", "--all").code == 0
    assert tree_of(tmp_path / "back") == tree_of(run)


def test_only_the_last_one_comes_back(run, mirror, tmp_path):
    whole = finish(run)[0]
    send(run, mirror)
    whole.unlink()
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(state_at(98)["model"], 1)}
    for name, file in shards.items():
        save_file({name: state_at(98)["model"][name]}, run / file)
    write(run / "model.safetensors.index.json", json.dumps({"weight_map": shards}))
    send(run, mirror)
    for name, flags in (("back", ()), ("all", ["--all"])):
        assert cli("restore", mirror, tmp_path / name, *flags).code == 0
        assert {path.name for path in (tmp_path / name).glob("*.safetensors")} == set(shards.values())


def test_a_tensor_file_that_proves_to_hold_no_model_is_named_as_left_out(run, mirror, caplog):
    save_file({"x": torch.zeros(3)}, write_run(run, "10") / "scores.safetensors")
    assert codes(send(run, mirror)) == set()
    assert "names them: scores.safetensors" in caplog.text


def test_the_series_final_is_never_another(run, tmp_path):
    assert cli("export", write_run(run, "10"), "--series", "final", "-o", tmp_path / "out").code == 2


@pytest.mark.integration
def test_a_torn_one_keeps_a_mirrored_job_from_exiting_with_0_until_it_is_rejected(run, mirror):
    truncate(model := finish(run)[0])
    result = spawn("run", run, "--once", "--settle", "0", "--mirror", mirror)
    assert (result.code, "the final model model.safetensors is incomplete" in result.err) == (75, True)
    assert cli("reject", model).code == 0
    assert spawn("run", run, "--once", "--settle", "0", "--mirror", mirror).code == 0


def test_a_torn_one_is_reported_and_is_neither_mirrored_nor_moved(run, mirror):
    truncate(model := finish(run)[0])
    assert codes(send(run, mirror)) == {"incomplete"}
    assert cli("verify", run).code == 4
    assert cli("repair", run).code == 0 and model.exists()
    assert not list(mirror.rglob(model.name))


def test_a_new_disk_resumes_from_the_last_save(run, mirror):
    finish(run)
    send(run, mirror)
    assert resume(lose(run), mirror).path.name == "step_20.pt"


def test_it_comes_back_with_the_config_and_tokenizer_that_were_written_for_it(run, mirror, tmp_path):
    write(write_run(run, "10 20") / "config.json", '{"use_cache": false}')
    send(run, mirror)
    write(run / "model.safetensors", weights)
    write(run / "config.json", '{"use_cache": true}'), write(run / "tokenizer.json", "{}")
    send(run, mirror)
    assert cli("restore", mirror, tmp_path / "back", "--all").code == 0
    assert tree_of(tmp_path / "back") == tree_of(run)
    assert cli("restore", mirror, tmp_path / "latest").code == 0
    assert tree_of(tmp_path / "latest")["config.json"] == tree_of(run)["config.json"]


def test_it_is_exported_if_it_is_named(run, tmp_path):
    model = finish(run)[0]
    assert_same_bits(cli("export", run, "-o", tmp_path / "a").path, state_at(20)["model"])
    for named in ([model], [run, "--series", "final"]):
        assert_same_bits(cli("export", *named, "-o", tmp_path / "b").path, state_at(99)["model"])


def test_retiring_leaves_it(run, tmp_path):
    model = finish(run)[0]
    assert cli("retire", run, "-o", tmp_path / "out", "--idle", "0s", "--yes").code == 0
    assert (steps_in(run), model.exists()) == ([], True)


@pytest.mark.parametrize("name", ["pretrained.safetensors", "teacher_model.pt", "features.safetensors"])
def test_other_weights_are_not_taken_for_it(run, mirror, name):
    write(write_run(run, "10") / name, weights)
    send(run, mirror)
    assert final_entries(run) == []
    assert not list(mirror.rglob(name))


def test_a_downloaded_model_makes_no_run_of_its_folder(run):
    write(run / "base/model.safetensors", weights)
    write_run(run / "tuned", "10")
    tend(run)
    assert [path.parent.name for path in run.rglob(".ckptd")] == ["tuned"]


@pytest.mark.integration
def test_a_real_trainers_final_model_loads_after_its_disk_is_lost(real_run, mirror, tmp_path):
    from transformers import AutoModelForCausalLM

    run = real_run("hf_trainer sharded")
    before = AutoModelForCausalLM.from_pretrained(run).eval()
    send(run, mirror, m_latest=1)
    shutil.rmtree(run)
    assert cli("restore", mirror, tmp_path / "back").code == 0
    after, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "back").eval(), torch.tensor([[1, 2, 3]])
    assert torch.equal(after(tokens).logits, before(tokens).logits)


def test_two_of_them_in_a_mirror_need_no_scores(run, mirror):
    for step in (1, 2):
        write_run(run, f"{step}:0.5")
        save_file(state_at(90 + step)["model"], run / "model.safetensors")
        report = send(run, mirror, metric="loss:min", m_latest=1)
    assert len(list(mirror.rglob("model.safetensors"))) == 2 and not report.problems
