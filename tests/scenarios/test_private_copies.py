"""Only what belongs to a model leaves its folder, and no copy has more readers than its source."""

import json
import os
import tempfile
from pathlib import Path

import pytest
import torch
from support.driving import cli, tend
from support.mirrors import send
from support.parts import write
from support.privacy import can_read, files_with
from support.saves import save_file_at, save_folder_at, state_at

SECRET = "MADE-UP-SECRET"
TEAM, OTHERS = 4242, 4343
PRIVATE_FILES = [
    "kaggle.json",
    "service-account.json",
    "rclone.conf",
    "kubeconfig",
    "env.sh",
    "tokens.txt",
    "notes.md",
    "patients.csv",
    "train.py",
    "configuration_local.py",
    "wandb_config.json",
    "db_config.yaml",
    "data/labels.json",
    "tokenizer/passwords.txt",
    "configs/cluster.yaml",
]
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "vocab.txt",
    "merges.txt",
    "token_to_id.json",
    "hparams.yaml",
    "spiece.model",
    "tokenizer/tokenizer.json",
]


@pytest.fixture
def tmp_path():
    """A folder that anyone can enter. pytest's own are closed, which would make every copy private."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def weight_bytes(step):
    return state_at(step)["model"]["layer.weight"].numpy().tobytes()


@pytest.mark.parametrize("saves", [".", "checkpoints"])
def test_the_mirror_takes_a_models_files_and_names_the_others_once(run, mirror, tmp_path, caplog, saves):
    save_file_at(run / saves, 1)
    for name in PRIVATE_FILES:
        write(run / name, SECRET)
    for name in MODEL_FILES:
        write(run / name, "{}")
    send(run, mirror)
    assert files_with(mirror, SECRET.encode()) == []
    assert [name for name in PRIVATE_FILES if name.split("/")[0] not in caplog.text] == []

    caplog.clear()
    save_file_at(run / saves, 2)
    send(run, mirror)
    assert "kaggle.json" not in caplog.text
    assert cli("restore", mirror, tmp_path / "back").code == 0
    assert [name for name in MODEL_FILES if not (tmp_path / "back" / name).exists()] == []


def test_include_adds_files_and_folders(run, mirror, tmp_path):
    save_file_at(run, 1)
    for name in ("mean.npy", "tables/deep/a.csv", "notes.md"):
        write(run / name, name)
    send(run, mirror, mirror__include="*.npy,tables")
    cli("restore", mirror, back := tmp_path / "back")
    assert [(back / name).exists() for name in ("mean.npy", "tables/deep/a.csv", "notes.md")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", f"lr: 0.1\nwandb:\n  api_key: {SECRET}\n"),
        ("args.json", json.dumps({"db": f"postgres://me:{SECRET}@db.invalid/runs"})),
        ("config.json", json.dumps({"hf_token": SECRET})),
        ("config.json", json.dumps({"cmd": f"train.py --db-password {SECRET}"})),
    ],
)
def test_settings_with_a_credential_stay_on_the_disk_and_are_named(run, mirror, caplog, name, text):
    save_file_at(run, 1)
    write(run / name, text)
    send(run, mirror)
    assert files_with(mirror, SECRET.encode()) == []
    assert f"`mirror.include` names them: {name}" in caplog.text


def test_a_tokenizer_that_is_too_large_is_named(run, mirror, caplog):
    save_file_at(run, 1)
    os.truncate(write(run / "tokenizer.model", ""), 65 << 20)
    send(run, mirror)
    assert "no file above 64.0 MiB: tokenizer.model" in caplog.text


def close_the_file(save):
    (save / "model_state_dict.pt").chmod(0o600)


def close_the_save(save):
    save.chmod(0o700)


def close_the_run(save):
    save.parent.chmod(0o700)


def close_the_folder_above(save):
    save.parent.parent.chmod(0o700)


def open_to_the_team(save):
    if os.geteuid():
        pytest.skip("only root can give a file any group")
    os.chown(save / "model_state_dict.pt", -1, TEAM)
    (save / "model_state_dict.pt").chmod(0o640)


def open_copies(run, mirror, tmp_path, group):
    """Copy step 1 in every way, and return for each copy of its weights whether the group can read it."""

    def look(*folders):
        copies = [files_with(folder, weight_bytes(1)) for folder in folders]
        assert all(copies)
        return {copy: can_read(copy, tmp_path, group) for found in copies for copy in found}

    tend(run, guard=True, mirror__to=str(mirror))
    found = look(run / ".ckptd/guard", run / ".ckptd/exports", mirror)
    assert cli("export", run, "-o", tmp_path / "export").code == 0
    assert cli("restore", mirror, tmp_path / "restored").code == 0
    save_folder_at(run, 2)
    tend(run, latest=1, archive__to=tmp_path / "archive")
    return found | look(
        run / ".ckptd/trash", *(tmp_path / name for name in ("export", "restored", "archive"))
    )


@pytest.mark.parametrize(
    "close", [close_the_file, close_the_save, close_the_run, close_the_folder_above, open_to_the_team]
)
def test_no_copy_of_a_private_save_is_open_to_others(run, mirror, tmp_path, close):
    close(save_folder_at(run, 1))
    assert [
        copy for copy, is_open in open_copies(run, mirror, tmp_path, os.getegid()).items() if is_open
    ] == []


@pytest.mark.parametrize("mode, group, is_open", [(0o700, TEAM, False), (0o755, OTHERS, True)])
def test_a_mirrors_records_have_the_readers_of_their_run(run, mirror, tmp_path, mode, group, is_open):
    save = save_file_at(run, 1, loss=0.25)
    run.chmod(mode)
    send(run, mirror)
    cli("pin", save, "--reason", SECRET)
    send(run, mirror)
    records = [*mirror.glob("*/records/commit-*"), *files_with(mirror, SECRET.encode())]
    assert [can_read(record, tmp_path, group) for record in records] == [is_open, is_open]


def test_the_copies_of_a_public_save_are_public(run, mirror, tmp_path):
    save_folder_at(run, 1)
    assert [copy for copy, is_open in open_copies(run, mirror, tmp_path, OTHERS).items() if not is_open] == []


def test_a_file_of_unknown_kind_and_mode_is_restored_for_its_owner_alone(run, mirror, tmp_path):
    save_file_at(run, 1)
    write(run / "kaggle.json", SECRET), write(run / "config.json", "{}")
    send(run, mirror, mirror__include="kaggle.json")
    (record,) = mirror.glob("ckptd-mirror/records/commit-*")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"attributes": {}}))
    cli("restore", mirror, back := tmp_path / "back")
    names = ("step_1.pt", "config.json", "kaggle.json")
    assert [can_read(back / name, tmp_path, OTHERS) for name in names] == [True, True, False]


def test_a_team_can_read_the_export_of_its_save(run, tmp_path):
    open_to_the_team(save_folder_at(run, 1))
    assert can_read(cli("export", run, "-o", tmp_path / "out").path, tmp_path, TEAM)


@pytest.mark.parametrize("close", [close_the_file, close_the_run])
def test_retired_weights_stay_private(run, tmp_path, close):
    close(save_folder_at(run, 1))
    assert cli("retire", run, "-o", tmp_path / "out", "--idle", "0s", "--yes").code == 0
    (copy,) = files_with(tmp_path / "out", weight_bytes(1))
    assert not can_read(copy, tmp_path, OTHERS)


def test_an_export_has_only_the_arguments_that_a_loader_needs(tmp_path):
    needed = {"hidden_size": 8, "tied": True, "activation": "gelu", "model": {"backbone": "resnet18"}}
    private = {
        "db_pass": SECRET,
        "note": SECRET,
        "password": 12345678,
        "data_dir": f"/home/{SECRET}",
        "argv": ["train.py", "--hf-token", SECRET],
        "headers": {"Cookie": SECRET},
    }
    torch.save(state_at(1) | {"args": needed | private}, tmp_path / "step_1.pt")
    result = cli("export", tmp_path / "step_1.pt", "-o", tmp_path / "out")
    assert files_with(tmp_path / "out", SECRET.encode()) == []
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= needed.items()
    assert [name for name in private if f"args.{name}" not in result.err] == []


def test_an_export_leaves_private_files_and_the_token_in_a_config(run, tmp_path):
    save_file_at(run, 1)
    for name in PRIVATE_FILES:
        write(run / name, json.dumps({"value": SECRET}))
    write(run / "config.json", json.dumps({"hidden_size": 8, "hf_token": SECRET, "bos_token": "<s>"}))
    result = cli("export", run, "-o", tmp_path / "out")
    assert files_with(tmp_path / "out", SECRET.encode()) == []
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == {"hidden_size": 8, "hf_token": "<removed>", "bos_token": "<s>"}
    assert "hf_token in config.json" in result.err
