"""What a release has promised. These lists may grow, and nothing may leave them."""

import dataclasses
import inspect
import json
import shutil
import subprocess

import pytest
import torch
from support.driving import cli, codes, index_of, resumed, tend
from support.processes import ROOT
from support.saves import flip_bit, steps_in, write_run
from support.schemas import schemas

import ckptd
import ckptd.torch
from ckptd.cli.main import ckptd as command_line
from ckptd.config.loading import setting_names

FIXTURES = ROOT / "tests/fixtures"


def surface(run):
    for module in (ckptd, ckptd.torch):
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(thing):
                for index, each in enumerate(inspect.signature(thing).parameters.values()):
                    place = "keyword" if each.kind is each.KEYWORD_ONLY else index
                    default = "required" if each.default is each.empty else each.default
                    yield f"{full}({each.name}) {place} {default}"
            elif dataclasses.is_dataclass(thing):
                yield from (
                    f"{full}.{field.name}" for field in dataclasses.fields(thing) if field.name[0] != "_"
                )
            else:
                yield f"{full} exits {thing.exit_code}"
    for name, command in command_line.commands.items():
        yield from (f"ckptd {name} {opt}" for each in command.params for opt in each.opts if opt[0] == "-")
        yield f"ckptd {name}"
    yield from (f"setting {name}" for name in setting_names())
    for file, text in schemas().items():
        for model, schema in json.loads(text)["$defs"].items():
            yield from (f"{file} {model}.{field}" for field in schema.get("properties", ()))
    save = write_run(run, "1") / "step_1.pt"
    for command, path in (("ls", run), ("verify", run), ("resume", run), ("why", save), ("doctor", run)):
        yield from (f"ckptd {command} --json {field}" for field in cli(command, path, "--json").json)


def test_the_public_surface_is_the_one_on_record(run):
    recorded, current = set((FIXTURES / "surface.txt").read_text().splitlines()), set(surface(run))
    assert not recorded - current, "a released name is gone"
    assert not current - recorded, "document what is new, and add it to surface.txt"


@pytest.fixture
def stored(tmp_path):
    """Two runs with their state, as version 0.1.0 left them."""
    subprocess.run(
        ["tar", "--no-same-owner", "-xzf", FIXTURES / "state-0.1.0.tar.gz"], cwd=tmp_path, check=True
    )
    return tmp_path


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
