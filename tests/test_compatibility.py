"""What a release has promised. These lists may grow, and nothing may leave them."""

import dataclasses
import inspect
import json
import os
import shutil
import subprocess
from unittest.mock import ANY

import pytest
import torch
from support.driving import cli, codes, index_of, resumed, spawn, tend
from support.mirrors import mirrored_steps, resume, send
from support.processes import ROOT
from support.saves import flip_bit, save_file_at, save_folder_at, snapshot, steps_in, write_run
from support.schemas import schemas

import ckptd
import ckptd.torch
from ckptd.cli.main import ckptd as command_line
from ckptd.config.loading import setting_names
from ckptd.model.problems import ProblemCode

FIXTURES = ROOT / "tests/fixtures"


def surface(run):
    for module in (ckptd, ckptd.torch):
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(thing):
                for index, parameter in enumerate(inspect.signature(thing).parameters.values()):
                    place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else index
                    default = "required" if parameter.default is parameter.empty else parameter.default
                    yield f"{full}({parameter.name}) {place} {default}"
            elif dataclasses.is_dataclass(thing):
                yield from (
                    f"{full}.{field.name}" for field in dataclasses.fields(thing) if field.name[0] != "_"
                )
            else:
                yield f"{full} exits {thing.exit_code}"
    for name, command in command_line.commands.items():
        yield from (
            f"ckptd {name} {opt}" for parameter in command.params for opt in parameter.opts if opt[0] == "-"
        )
        yield f"ckptd {name}"
    yield from (f"setting {name}" for name in setting_names())
    for file, text in schemas().items():
        for model, schema in json.loads(text)["$defs"].items():
            yield from (f"{file} {model}.{field}" for field in schema.get("properties", ()))
    save = write_run(run, "1") / "step_1.pt"
    for command, path in (("ls", run), ("verify", run), ("resume", run), ("why", save), ("doctor", run)):
        yield from (f"ckptd {command} --json {field}" for field in cli(command, path, "--json").json)
    (mirror := run.parent / "mirror").mkdir()
    send(run, mirror)
    for name, arguments in {
        "ls": [run, "--mirror", mirror],
        "ls --summary": [run],
        "verify": [run],
        "inspect": [save, "--stats"],
        "diff": [save, save],
        "retire": [run, "-o", run.parent / "weights", "--idle", 0],
    }.items():
        document = cli(*name.split(), *arguments, "--json").json
        yield from (f"ckptd {name} --json {field}" for field in fields_of(document))
    yield from (f"problem {code}" for code in ProblemCode)


def fields_of(value, prefix=""):
    """Yield each field's path. The keys of `series` and `metrics` are the user's own names."""
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            yield prefix + name
            if name not in ("series", "metrics"):
                yield from fields_of(inner, f"{prefix}{name}.")


def test_the_public_surface_is_the_one_on_record(run):
    recorded, current = set((FIXTURES / "surface.txt").read_text().splitlines()), set(surface(run))
    assert not recorded - current, "a released name is gone"
    assert not current - recorded, "document what is new, and add it to surface.txt"


def unpacked(version, folder):
    archive = FIXTURES / f"state-{version}.tar.gz"
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive], cwd=folder, check=True)
    return folder


@pytest.fixture
def stored(tmp_path):
    """Two runs with their state, as version 0.1.0 left them."""
    return unpacked("0.1.0", tmp_path)


def test_the_state_of_version_0_1_0_opens_whole(stored):
    run = stored / "files"
    assert index_of(run)["resume"] == resumed(run) == "step_40.pt", "written after step 90, by a rollback"
    assert resumed(run, "--best") == "step_20.pt", "by the stored metric, and a score from outside"
    assert (
        "deleted" in cli("why", run / "step_5.pt").out
        and "in quarantine" in cli("why", run / "step_60.pt").out
    )
    assert codes(tend(run, latest=1, metric="loss:min", guard=True)) == {"rollback"}
    assert steps_in(run) == [10, 20, 40, 50, 90], "pinned, best, latest, rejected and superseded"
    (run / "step_40.pt").unlink()
    assert cli("resume", run, "--json").json["step"] == 40, "from its guarded copy"


def test_the_quarantine_of_version_0_1_0_can_be_undone(stored):
    run = stored / "files"
    assert cli("repair", run, "--undo").code == 0 and 60 in steps_in(run)


def test_the_digests_of_version_0_1_0_still_match_and_still_catch_damage(stored):
    run = stored / "torch"
    model = torch.nn.Linear(2, 2)
    loaded = ckptd.torch.load(run, model=model, optimizer=torch.optim.AdamW(model.parameters()))
    assert (loaded.step, loaded.extra, model.weight.sum().item()) == (2, {"seen": 2}, 8.0)
    shutil.rmtree(run / ".ckptd")
    flip_bit(run / "step-00000002/model.safetensors")
    assert resumed(run) == "step-00000001"


@pytest.fixture
def stored_0_2(tmp_path):
    """Runs with their state, and the mirror of `files`, as version 0.2.0 left them."""
    return unpacked("0.2.0", tmp_path)


def test_the_state_of_version_0_2_0_opens_whole(stored_0_2):
    run = stored_0_2 / "files"
    assert (resumed(run), resumed(run, "--best")) == ("step_40.pt", "step_20.pt")
    assert (
        "deleted" in cli("why", run / "step_5.pt").out and "quarantine" in cli("why", run / "step_60.pt").out
    )
    assert "pinned: paper" in cli("why", run / "step_10.pt").out
    assert "suspect step 700" in cli("why", stored_0_2 / "diverged/step_600.pt").out
    retired = cli("resume", stored_0_2 / "retired")
    assert retired.code == 4 and "step_2/model.safetensors" in retired.err
    (run / "step_40.pt").unlink()
    assert cli("resume", run, "--json").json["step"] == 40, "from its guarded copy"


def test_the_mirror_of_version_0_2_0_opens_whole(stored_0_2):
    run, mirror = stored_0_2 / "new", stored_0_2 / "mirror"
    assert resume(run, mirror).path.name == "step_40.pt", "step 50 was rejected"
    assert resume(run, mirror, "--best").path.name == "step_20.pt", "by a score from outside"
    assert (run / "config.json").read_text() == "{}"
    send(write_run(run, "70:0.9", size=64), mirror, metric="loss:min", m_latest=1, m_best=1)
    assert mirrored_steps(mirror) == [10, 20, 70], "pinned, best and latest"


def released(version, tree, folder):
    """Unpack a release's own source, and return the options with which `spawn` runs it."""
    source = subprocess.run(["git", "archive", tree, "ckptd"], cwd=ROOT, capture_output=True)
    if source.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-x"], input=source.stdout, cwd=folder, check=True)
    old = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}}
    assert spawn("--version", **old).out == f"ckptd {version}\n"
    return old


@pytest.mark.integration
def test_a_mirror_that_version_0_2_0_writes_restores_whole_and_takes_new_saves(tmp_path):
    old = released("0.2.0", "e9aaf19", tmp_path)
    runs, mirror, new = tmp_path / "runs", tmp_path / "mirror", tmp_path / "new"
    mirror.mkdir()
    write_run(runs / "files", "10 20 30")
    (write_run(runs / "folders", "10 20", save_folder_at) / "latest").write_text("step_20")
    (runs / "folders/config.json").write_text("{}")
    save_file_at(runs / "fixed", 20, name="last.pt")
    before = snapshot(runs)
    before["folders/latest"] = before["folders/latest"][0], ANY  # a pointer is written anew
    assert spawn("pin", runs / "files/step_10.pt", **old).code == 0
    sent = spawn("run", runs, "--once", "--settle", "0s", "--mirror", mirror, "--set", "export=none", **old)
    assert sent.code == 0, sent.err

    assert cli("restore", mirror, new, "--all").code == 0 and snapshot(new) == before
    commits = set(mirror.rglob("commit-*"))
    assert not send(runs, mirror).problems and set(mirror.rglob("commit-*")) == commits, "none is sent again"
    for disk, step in ((runs, "40"), (new, "50")):
        resume(disk / "files", mirror / "files")
        assert not send(write_run(disk / "files", step), mirror / "files", m_latest=1).problems
        assert mirrored_steps(mirror / "files") == [10, int(step)], "pinned and latest"


@pytest.mark.integration
def test_version_0_1_0_answers_rightly_or_refuses_on_the_state_of_this_one(stored_0_2, tmp_path):
    old = released("0.1.0", "f180717:src", tmp_path)
    resume(tmp_path / "restored", tmp_path / "mirror")
    cli("reject", tmp_path / "diverged", "--after", 600)
    tend(write_run(tmp_path / "rolled-back", "10 90"))
    tend(write_run(tmp_path / "rolled-back", "20"))
    for step in range(1, 26):
        save_file_at(tmp_path / "rotated", step)
        (tmp_path / f"rotated/step_{step - 2}.pt").unlink(missing_ok=True)
        tend(tmp_path / "rotated")
    steps = {"files": 40, "restored": 40, "diverged": 600, "rolled-back": 20, "rotated": 25}
    for name, step in steps.items():
        assert spawn("resume", tmp_path / name, **old).path.name == f"step_{step}.pt", name
    assert spawn("resume", tmp_path / "retired", **old).code == 4
