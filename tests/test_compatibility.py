"""What a release has promised. These lists may grow, and nothing may leave them."""

import contextlib
import dataclasses
import inspect
import itertools
import json
import os
import shutil
import subprocess
from unittest.mock import ANY

import pytest
import torch
from support.driving import cli, codes, index_of, listed, resumed, spawn, tend
from support.mirrors import commits_in, mirrored_steps, resume, send
from support.parts import Trainer, adam, full, net
from support.processes import ROOT
from support.saves import flip_bit, save_file_at, save_folder_at, snapshot, steps_in, write_run
from support.schemas import schemas

import ckptd
import ckptd.torch
from ckptd.cli.main import ckptd as command_line
from ckptd.config.loading import setting_names
from ckptd.model.files import ReadOptions
from ckptd.model.problems import ProblemCode
from ckptd.resume.target import locate
from ckptd.store import documents
from ckptd.store.upgrade import upgrade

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
    """Yield each field's path. The keys of `series` and of scores are the user's own names."""
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            yield prefix + name
            if name not in ("series", "metrics", "score_sources"):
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
    assert cli("resume", run, "--json").json["step"] == 40, "from its guard copy"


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
    assert cli("resume", run, "--json").json["step"] == 40, "from its guard copy"


def test_the_mirror_of_version_0_2_0_opens_whole(stored_0_2):
    run, mirror = stored_0_2 / "new", stored_0_2 / "mirror"
    assert resume(run, mirror).path.name == "step_40.pt", "step 50 was rejected"
    assert resume(run, mirror, "--best").path.name == "step_20.pt", "by a score from outside"
    assert (run / "config.json").read_text() == "{}"
    send(write_run(run, "70:0.9", size=64), mirror, metric="loss:min", m_latest=1, m_best=1)
    assert mirrored_steps(mirror) == [10, 20, 70], "pinned, best and latest"


@pytest.fixture
def stored_0_3(tmp_path):
    """Runs with their state and trash, and the mirror of `files`, as version 0.3.0 left them."""
    return unpacked("0.3.0", tmp_path)


def test_the_state_of_version_0_3_0_opens_whole(stored_0_3):
    run = stored_0_3 / "files"
    assert (resumed(run), resumed(run, "--best")) == ("step_40.pt", "step_20.pt"), "a rollback and a score"
    assert "pinned: paper" in cli("why", run / "step_10.pt").out
    assert "rejected" in cli("why", run / "step_50.pt").out
    assert 5 not in steps_in(run) and cli("undelete", run, "--step", 5).code == 0 and 5 in steps_in(run)
    retired = cli("resume", stored_0_3 / "retired")
    assert retired.code == 4 and "step_2/model.safetensors" in retired.err


def test_the_guard_copies_of_version_0_3_0_open_whole(stored_0_3):
    run = stored_0_3 / "overwritten"
    tend(run, latest=1, metric="loss:min")
    assert [cli("resume", run, "--json", *flags).json["step"] for flags in ([], ["--best"])] == [4, 2]
    assert [row["step"] for row in listed(run)["checkpoints"] if "pinned" in row["keep"]] == [1]


def test_the_mirror_of_version_0_3_0_opens_whole(stored_0_3):
    run, mirror = stored_0_3 / "new", stored_0_3 / "mirror"
    assert resume(run, mirror).path.name == "step_40.pt", "step 50 was rejected"
    assert resume(run, mirror, "--best").path.name == "step_20.pt", "by a score from outside"
    assert (run / "step_40.pt").stat().st_mode & 0o777 == 0o600
    for name in ("config.json", "model.safetensors"):
        assert (run / name).read_bytes() == (stored_0_3 / "files" / name).read_bytes()
    send(write_run(run, "100:0.9", size=64), mirror, metric="loss:min", m_latest=1, m_best=1)
    steps = {commit["step"] for commit in commits_in(mirror).values()}
    assert steps == {10, 20, 100, None}, "pinned, best, latest and the final model"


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


RELEASES = {"0.1.0": "f180717:src", "0.2.0": "e9aaf19"}
EARLIER_SAVES = {
    "a file": lambda n: {f"step_{n}.pt": full(n)},
    "a folder": lambda n: {f"checkpoint-{n}/all.pt": full(n)},
    "weights and optimizer": lambda n: {f"model_step_{n}.pt": net(n), f"optimizer_step_{n}.pt": adam(n)},
    "ranks": lambda n: {f"gpt_step_{n}_rank{rank}.pt": full(n, rank) for rank in (0, 1)},
    "two models": lambda n: {f"actor_step_{n}.pt": full(n), f"critic_step_{n}.pt": full(n, "c")},
    "a score in the name": lambda n: {f"epoch={n}-val_loss={1 / n:.4f}.ckpt": full(n)},
}


@pytest.mark.integration
@pytest.mark.parametrize("version", RELEASES)
def test_what_a_release_has_recorded_holds_before_and_after_the_upgrade(tmp_path, version):
    old, runs = released(version, RELEASES[version], tmp_path), tmp_path / "runs"
    trainers = [Trainer(runs / str(n), files_at) for n, files_at in enumerate(EARLIER_SAVES.values())]
    for steps in ((100, 200, 300, 900), (400, 500)):  # a rollback, which only the state shows
        for trainer in trainers:
            trainer.save(*steps)
        assert spawn("run", runs, "--once", "--settle", "0s", "--set", "guard=true", **old).code in (0, 4)
    for trainer in trainers:
        for command, step, *more in (("pin", 100), ("score", 200, "bleu=9"), ("reject", 500)):
            assert spawn(command, trainer.run / max(trainer.names(step)), *more, **old).code == 0

    for is_upgraded in (False, True):
        for trainer in trainers:
            rows = {row["step"] or row["epoch"]: row for row in listed(trainer.run)["checkpoints"]}
            assert "pinned" in rows[100]["keep"] and rows[200]["metrics"]["bleu"] == 9
            assert listed(trainer.run)["resume"].partition("/")[0] in {
                name.partition("/")[0] for name in trainer.names(400)
            }
        schemas = {json.loads(path.read_text())["schema"] for path in runs.glob("*/.ckptd/saves/*.json")}
        assert schemas == {2 if is_upgraded else 1}
        tend(runs)
    for trainer in trainers:
        tend(trainer.run, latest=1, metric="bleu:max")
        assert trainer.left() >= trainer.names(100, 200, 400, 900)
        assert cli("unpin", trainer.run / min(trainer.names(100))).code == 0
        assert "pinned" not in str(listed(trainer.run))


@pytest.mark.integration
@pytest.mark.parametrize("version", RELEASES)
def test_an_earlier_release_leaves_an_upgraded_run_alone(tmp_path, run, version):
    old = released(version, RELEASES[version], tmp_path)
    assert cli("pin", write_run(run, "1 2 3") / "step_1.pt").code == 0
    spawn("run", run, "--once", "--settle", "0s", "--keep-latest", 1, **old)
    assert steps_in(run) == [1, 2, 3]
    assert version == "0.1.0" or spawn("resume", run, **old).code == 75


def test_an_upgrade_that_is_cut_short_loses_no_mark(stored_0_2, monkeypatch):
    class Killed(BaseException):
        pass

    for writes in itertools.count():
        run = shutil.copytree(stored_0_2 / "files", stored_0_2 / f"copy{writes}", symlinks=True)
        left, replace_file = iter(range(writes)), documents.replace_file

        def dying(*arguments, left=left, replace_file=replace_file, **options):
            if next(left, None) is None:
                raise Killed
            return replace_file(*arguments, **options)

        (found,) = locate(run, ReadOptions()).runs
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(documents, "replace_file", dying)
            upgrade(found.state, found.cache.records.upgrade)
        is_done = not locate(run, ReadOptions()).runs[0].cache.records.upgrade
        assert (resumed(run), resumed(run, "--best")) == ("step_40.pt", "step_20.pt")
        assert "pinned: paper" in cli("why", run / "step_10.pt").out
        if is_done:
            break
    assert writes > 3


def test_a_retired_run_of_version_0_2_0_has_nothing_in_quarantine(stored_0_2):
    run = stored_0_2 / "retired"
    assert "quarantine" not in cli("ls", run).out and os.listdir(run / ".ckptd/quarantine")
    tend(run)
    assert not os.listdir(run / ".ckptd/quarantine") and cli("resume", run).code == 4


@pytest.mark.integration
def test_a_pin_keeps_each_rank_that_version_0_2_0_has_mirrored_by_itself(tmp_path, run):
    old, mirror = released("0.2.0", "e9aaf19", tmp_path), tmp_path / "mirror"
    mirror.mkdir()
    trainer = Trainer(run, lambda n: {f"step_{n}_rank{rank}.ckpt": full(n, rank) for rank in (0, 1)})
    assert spawn("pin", trainer.save(100, 200) / "step_100_rank1.ckpt", **old).code == 0
    assert spawn("run", run, "--once", "--settle", "0s", "--mirror", mirror, **old).code == 0
    shutil.rmtree(run)
    resume(run, mirror)
    send(trainer.save(300, 400), mirror, m_latest=1)
    assert {path.name for path in mirror.rglob("step_100_*")} == trainer.names(100)
