"""A copy holds all of its save or names what it lacks, and is checked before the save goes."""

import json
import os
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.driving import cli, codes, resumed, tend
from support.mirrors import commits_in, folder_of, lose, resume, send
from support.parts import write
from support.privacy import tree_of
from support.saves import (
    assert_same_bits,
    flip_bit,
    save_file_at,
    save_folder_at,
    set_mtime,
    state_at,
    steps_in,
    write_run,
)


def untidy_save(run, step):
    save = save_folder_at(run, step)
    write(save / "notes/deep/run.sh", "echo").chmod(0o750)
    write(save / "empty.marker", "").chmod(0o444)
    (save / "no-files").mkdir(0o700)
    (save / "current").symlink_to("notes/deep")
    (save / "state.pt").chmod(0o600)
    return save


def test_a_restore_equals_the_save_in_bytes_modes_folders_and_links(run, mirror):
    before = tree_of(untidy_save(run, 1))
    send(run, mirror)
    assert tree_of(resume(lose(run), mirror).path) == before


def test_a_guard_copy_does_too(run):
    before = tree_of(save := untidy_save(run, 1))
    tend(run, guard=True)
    lose(save)
    assert cli("repair", run).code == 0
    assert tree_of(save) == before


def test_a_link_that_leads_out_of_the_run_is_named_and_not_mirrored(run, mirror, tmp_path, caplog):
    (tmp_path / "dataset").mkdir()
    (save_folder_at(run, 1) / "data").symlink_to(tmp_path / "dataset")
    send(run, mirror)
    assert "lead out of the run, and are not mirrored: step_1/data" in caplog.text
    assert not os.path.lexists(resume(lose(run), mirror).path / "data")


def test_an_export_names_every_entry_file_and_link_that_it_leaves(run, out):
    save = untidy_save(run, 1)
    state = state_at(1, weights_only=True) | {"queue": torch.arange(3)}
    torch.save(state, save / "model_state_dict.pt")
    said = cli("export", run, "-o", out).err
    left = [
        "queue",
        "step",
        "optim_state_dict.pt",
        "state.pt",
        "notes/deep/run.sh",
        "empty.marker",
        "current",
    ]
    assert [name for name in left if name not in said.partition("left out")[2]] == []


def test_an_archive_holds_every_file_and_link_but_the_optimizers(run, out):
    untidy_save(run, 1)
    untidy_save(run, 2)
    tend(run, latest=1, archive__to=out)
    others = out / "run/step_1/other-files"
    assert steps_in(run) == [2]
    assert (others / "notes/deep/run.sh").read_text() == "echo"
    assert torch.load(others / "state.pt") == {"step": 1}
    assert os.readlink(others / "current") == "notes/deep"


@pytest.mark.parametrize("harm", [lambda file: os.truncate(file, 0), flip_bit, os.unlink])
def test_an_archive_that_was_harmed_is_written_again_before_its_save_goes(run, out, harm):
    write_run(run, "1 2")
    tend(run, latest=1, archive__to=out, disk__budget="1GiB")
    harm(weights := out / "run/step_1/model.safetensors")
    tend(run, latest=1, archive__to=out)
    assert steps_in(run) == [2]
    assert_same_bits(weights, state_at(1)["model"])


def test_retiring_into_an_archive_of_weights_alone_adds_the_other_files(run, out):
    write_run(run, "1:0.1 2:0.5")
    tend(run, latest=1, archive__to=out, disk__budget="1GiB")
    lose(out / "run/step_1/other-files")
    assert cli("retire", run, "-o", out, "--idle", "0s", "--yes", "--metric", "loss:min").code == 0
    assert json.loads((out / "run/step_1/other-files/step_1.pt.json").read_text())["metrics"] == {"loss": 0.1}


def test_the_last_save_gains_a_late_tokenizer_and_keeps_its_own_config(run, mirror):
    write(write_run(run, "1") / "config.json", "its own"), write(run / "vocab.txt", "a")
    send(run, mirror)
    (folder_of(mirror, 1) / "vocab.txt").unlink()
    write(run / "config.json", "for the next launch"), write(run / "tokenizer.json", "{}")
    send(run, mirror)
    assert resume(lose(run), mirror).code == 0
    texts = [(run / name).read_text() for name in ("config.json", "tokenizer.json", "vocab.txt")]
    assert texts == ["its own", "{}", "a"]


def test_model_code_in_packages_comes_along(run, out):
    code = {
        "modeling_tiny.py": "from .layers.attention import A\nfrom . import (\n    rope,\n    util,\n)",
        "layers/attention.py": "from ..sizes import WIDTH\nfrom ...outside import B",
        **dict.fromkeys(["layers/__init__.py", "sizes.py", "rope.py", "util.py"], ""),
    }
    save = save_folder_at(run, 1)
    for name, text in (code | {"layers/unused.py": "", "../outside.py": ""}).items():
        write(save / name, text)
    assert cli("export", save, "-o", out).code == 0
    assert {str(path.relative_to(out)) for path in out.rglob("*.py")} == code.keys()


def test_a_pointer_that_no_commit_can_hold_does_not_make_a_save_go_again(run, mirror):
    (run / "_ckptd_latest.pt").symlink_to(save_file_at(run, 1).name)
    assert codes(send(run, mirror)) == set()
    assert len(commits_in(mirror)) == 1
    assert resume(lose(run), mirror).path.name == "step_1.pt"


def test_half_a_file_from_a_lost_machine_leaves_the_committed_save(run, mirror):
    save_file_at(run, 1)
    send(run, mirror)
    folder = folder_of(mirror, 1)
    write(folder / ".writing-half", "half")
    next(mirror.glob("ckptd-mirror/records/commit-*")).unlink()
    send(run, mirror)
    assert os.listdir(folder_of(mirror, 1)) == ["step_1.pt"]


CODE = {
    "configuration_tiny.py": "from transformers import PretrainedConfig\n"
    "class TinyConfig(PretrainedConfig):\n    model_type = 'tiny'\n",
    "network.py": "from transformers import PreTrainedModel\nfrom .configuration_tiny import TinyConfig\n"
    "from .layers import Block\n"
    "class Tiny(PreTrainedModel):\n    config_class = TinyConfig\n"
    "    def __init__(self, config):\n        super().__init__(config)\n        self.block = Block()\n"
    "        self.post_init()\n"
    "    def forward(self, x):\n        return self.block(x)\n",
    "layers.py": "import torch\nfrom .sizes import WIDTH\n"
    "class Block(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(WIDTH, WIDTH)\n",
    "sizes.py": "WIDTH = 4\n",
}


@pytest.mark.integration
def test_a_model_with_code_of_its_own_loads_from_its_export(run, out, tmp_path, monkeypatch):
    from transformers import AutoModel

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    save, block = run / "checkpoint-1", torch.nn.Linear(4, 4)
    classes = {"AutoConfig": "configuration_tiny.TinyConfig", "AutoModel": "network.Tiny"}
    write(save / "config.json", json.dumps({"model_type": "tiny", "auto_map": classes}))
    for name, code in (CODE | {"launch.py": "print()"}).items():
        write(save / name, code)
    torch.save(block.state_dict(prefix="block."), save / "pytorch_model.bin")
    assert cli("export", save, "-o", out).code == 0
    assert {path.name for path in out.glob("*.py")} == CODE.keys()
    inputs = torch.randn(2, 4)
    assert torch.equal(AutoModel.from_pretrained(out, trust_remote_code=True)(inputs), block(inputs))


def test_a_sentence_transformer_keeps_its_pooling_and_its_dense_layer(run, out):
    save, dense = run / "checkpoint-1", {"linear.weight": torch.randn(6, 4)}
    small = {
        "config.json": "{}",
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]),
        "sentence_bert_config.json": '{"max_seq_length": 16}',
        "preprocessor_config.json": "{}",
        "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
        "2_Dense/config.json": '{"out_features": 6}',
    }
    for name, text in small.items():
        write(save / name, text)
    save_file(state_at(1)["model"], save / "model.safetensors")
    save_file(dense, save / "2_Dense/model.safetensors")
    assert_same_bits(cli("export", save, "-o", out).path, state_at(1)["model"])
    assert {name: (out / name).read_text() for name in small} == small
    assert_same_bits(out / "2_Dense/model.safetensors", dense)


def test_old_safetensors_beside_newer_weights_need_a_key(tmp_path, out):
    write(tmp_path / "unet/config.json", "{}")
    save_file({"conv.weight": torch.ones(8)}, old := tmp_path / "unet/diffusion_pytorch_model.safetensors")
    set_mtime(old, time.time() - 86400)
    torch.save({"conv.weight": torch.full((8,), 2.0)}, old.with_suffix(".bin"))
    refused = cli("export", old.parent, "-o", out)
    assert (refused.code, "written later" in refused.err) == (2, True)
    chosen = cli("export", old.parent, "--key", "diffusion_pytorch_model.bin", "-o", out)
    assert load_file(chosen.path)["conv.weight"][0] == 2


def test_the_export_of_a_diverged_run_is_refused_unless_the_save_is_named(run, out):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(32, 32, generator=generator)
    for step in range(1, 9):
        weight = weight + (10 if step > 6 else 0.01) * torch.randn(32, 32, generator=generator)
        write(run / f"step_{step}.pt", state_at(step) | {"model": {"fc.weight": weight}})
    refused = cli("export", run, "-o", out)
    assert (refused.code, "suspect" in refused.err, out.exists()) == (4, True, False)
    assert resumed(run) == "step_8.pt"
    assert_same_bits(cli("export", run / "step_8.pt", "-o", out).path, {"fc.weight": weight})
