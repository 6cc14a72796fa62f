"""Every command on every real trainer's run: in progress, killed in mid-save, and finished.

`runs/recorded.py` copies these from inside each training. The right weights are what the trainer's own
library reads from the finished run.
"""

import itertools
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from runs.recorded import copy_run, files_under, train_and_interrupt
from support.driving import cli, codes, index_of, spawn, tend
from support.mirrors import send
from support.privacy import tree_of
from support.saves import assert_same_bits, snapshot
from support.trainers import TRAINERS, Trainer

pytestmark = pytest.mark.integration
every_trainer = pytest.mark.parametrize("which", TRAINERS)
WHOLE_SAVES = {"in progress": 4, "killed": 4, "finished": 6}
MOMENTS = {0: "first-save", 4: "fifth-save"}
BEST = 2


class Case(NamedTuple):
    trainer: Trainer
    root: Path  # what a user names on the command line
    finished: Path
    count: int  # of whole saves

    @property
    def run(self):
        return self.root / self.trainer.folder

    @property
    def saves(self):
        return [self.run / name for name in self.trainer.names[: self.count]]

    @property
    def torn(self):
        """The save that was cut off, unless this trainer names a save only once it is whole."""
        return [self.run / name for name in self.trainer.names[self.count :] if (self.run / name).exists()]

    @property
    def metric(self):
        return ["--metric", self.trainer.metric] if self.trainer.metric else []

    @property
    def keepers(self):
        """The numbers of the latest, of the best, and of those that the trainer's own index calls best."""
        index = self.run / "checkpoint_index.json"
        listed = json.loads(index.read_text())["checkpoints"] if index.exists() else {}
        numbers = {self.trainer.names.index(name) for name, entry in listed.items() if entry["is_best"]}
        return sorted(numbers | {self.count - 1, *([BEST] if self.metric else [])})

    def weights_of(self, number):
        return self.trainer.read_save(self.finished / self.trainer.folder / self.trainer.names[number])

    def ask(self, command, *flags):
        """For the commands that choose one save."""
        return cli(command, self.root, *self.trainer.flags, *flags)

    def entries(self, *flags):
        result = cli("ls", self.root, "--json", *flags)
        assert result.code == 0, result.err
        (run,) = (run for run in result.json["runs"] if run["path"] == str(self.run))
        return {self.run / entry["path"]: entry for entry in run["checkpoints"]}

    def assert_exported(self, folder, number):
        assert_same_bits(self.trainer.load_export(folder), self.weights_of(number))

    def assert_holds_weights(self, file, number):
        """ckptd names the trainer's own file where that is safetensors already, and an export otherwise."""
        if file.name.startswith("model_step"):
            assert_same_bits(file, self.weights_of(number))
        elif file.name.endswith(".index.json"):
            assert file.parent == self.saves[number]
        else:
            self.assert_exported(file.parent, number)


@pytest.fixture(autouse=True)
def _nothing_is_still_being_written(_own_environment, monkeypatch):
    """Otherwise the answers would depend on how long ago the run was recorded."""
    monkeypatch.setenv("CKPTD_SETTLE", "0")


def killed(recording, trainer, number):
    """The first moment of that save at which the trainer's `torn` file exists."""
    torn = str(Path(trainer.folder, trainer.torn.format(trainer.names[number])))
    return min(moment for moment in recording.glob(f"{MOMENTS[number]}/*") if any(moment.glob(torn)))


@pytest.fixture(params=WHOLE_SAVES)
def case(request, which, trained, tmp_path):
    trainer, recording = TRAINERS[which], trained(f"recorded {which}")
    source = {
        "in progress": next(recording.glob("in-progress/*")),
        "killed": killed(recording, trainer, 4),
        "finished": recording / "finished",
    }[request.param]
    return Case(
        trainer, copy_run(source, tmp_path / "run"), recording / "finished", WHOLE_SAVES[request.param]
    )


def belongs_to(path, saves):
    """A flat layout's save is several files, whose names differ only in their first word."""
    numbered = [
        save.stem.removeprefix("checkpoint") for save in saves if save.stem.startswith("checkpoint_step")
    ]
    return any(map(path.is_relative_to, saves)) or any(path.stem.endswith(ending) for ending in numbered)


def files_of(case, without=()):
    """The trainer's files, less those of some saves. Another series in the same run is left out."""
    found = {case.root / name: content for name, content in snapshot(case.root).items()}
    return {
        path: content
        for path, content in found.items()
        if not belongs_to(path, without) and "video_tokenizer" not in path.parts
    }


@every_trainer
def test_ls_shows_states_steps_and_the_plan_and_writes_nothing(case):
    before = snapshot(case.root, with_state=True)
    entries = case.entries("--keep-latest", "1", *case.metric)
    assert [(entries[save]["step"], entries[save]["state"]) for save in case.saves] == [
        (step, "good") for step in case.trainer.steps[: case.count]
    ]
    assert [(entries[save]["state"], entries[save]["plan"]) for save in case.torn] == [
        ("incomplete", "keep") for _ in case.torn
    ]
    kept = [number for number, save in enumerate(case.saves) if entries[save]["plan"] == "keep"]
    assert kept == case.keepers
    table = cli("ls", case.root)
    assert (table.code, "incomplete" in table.out) == (0, bool(case.torn))
    assert snapshot(case.root, with_state=True) == before


@every_trainer
def test_verify_blames_only_the_torn_save(case):
    result = cli("verify", case.root, "--json")
    states = {Path(entry["path"]): entry["state"] for entry in result.json["checkpoints"]}
    assert states.keys() >= set(case.saves)
    assert [path for path, state in states.items() if state != "good"] == case.torn
    assert result.code == (4 if case.torn else 0)
    assert cli("verify", case.saves[-1]).code == 0


@every_trainer
def test_resume_names_the_last_whole_save(case):
    before = files_of(case)
    result = case.ask("resume", "--json")
    if case.trainer.resumable:
        assert result.code == 0, result.err
        assert result.json["step"] == case.trainer.steps[case.count - 1]
        assert Path(result.json["path"]).samefile(case.saves[-1])
        if case.metric:
            assert case.ask("resume", "--best", *case.metric).path.samefile(case.saves[BEST])
    else:
        assert result.code == 4
    case.assert_holds_weights(case.ask("resume", "--weights").path, case.count - 1)
    assert files_of(case) == before


@every_trainer
def test_exports_of_the_newest_the_best_and_a_named_save_load(case, tmp_path):
    before = files_of(case)
    case.assert_exported(case.ask("export", "-o", tmp_path / "newest").path.parent, case.count - 1)
    case.assert_exported(cli("export", case.saves[1], "-o", tmp_path / "named").path.parent, 1)
    best = case.ask("export", "--best", *case.metric, "-o", tmp_path / "best")
    if case.metric:
        case.assert_exported(best.path.parent, BEST)
    else:
        assert best.code == 2 and not (tmp_path / "best").exists()
    assert files_of(case) == before


@every_trainer
def test_a_restore_from_the_mirror_equals_each_save_in_bytes_and_modes(trained, tmp_path, which):
    trainer, finished = TRAINERS[which], trained(f"recorded {which}") / "finished"
    case = Case(trainer, copy_run(finished, tmp_path / "run"), finished, 6)
    files = [path for path in sorted(case.root.rglob("*")) if belongs_to(path, case.saves) and path.is_file()]
    for file, mode in zip(files, itertools.cycle((0o600, 0o644, 0o640, 0o444, 0o755))):
        file.chmod(mode)
    (mirror := tmp_path / "mirror").mkdir()
    assert codes(send(case.root, mirror)) == set()
    assert cli("restore", mirror, tmp_path / "back", "--all").code == 0
    original, restored = (
        {name: found for name, found in tree_of(root).items() if belongs_to(case.root / name, case.saves)}
        for root in (case.root, tmp_path / "back")
    )
    assert restored == original != {}


@pytest.mark.parametrize("which", [which for which, trainer in TRAINERS.items() if trainer.outputs])
def test_an_export_gives_the_outputs_of_its_save(trained, tmp_path, which):
    trainer, finished = TRAINERS[which], trained(f"recorded {which}") / "finished"
    case = Case(trainer, copy_run(finished, tmp_path / "run"), finished, 6)
    exported = trainer.outputs(case.ask("export", "-o", tmp_path / "out").path.parent)
    assert torch.equal(exported, trainer.outputs(case.saves[-1]))
    assert not torch.equal(exported, trainer.outputs(case.saves[0]))


@every_trainer
def test_repair_moves_only_the_torn_save_and_undo_brings_it_back(case):
    torn, before, sound = case.torn, files_of(case), files_of(case, without=case.torn)
    planned = cli("repair", case.root, "--dry-run")
    assert (planned.code, planned.out.count("would quarantine")) == (0, len(torn))
    assert files_of(case) == before

    assert cli("repair", case.root).code == 0
    assert (case.torn, files_of(case)) == ([], sound)
    assert [cli("why", save, "--json").json["state"] for save in torn] == ["in quarantine"] * len(torn)
    assert {entry["state"] for entry in case.entries().values()} == {"good"}

    assert cli("repair", case.root, "--undo").code == 0
    assert files_of(case) == before


@every_trainer
def test_exec_clears_the_way_and_passes_the_last_whole_save(case):
    before, sound = files_of(case), files_of(case, without=case.torn)
    flags = ["--resume-flag=--resume", *case.trainer.flags]
    result = spawn("exec", case.root, *flags, "--", "printf", r"%s\n")
    assert "Traceback" not in result.err
    if not case.trainer.resumable:
        assert (result.code, result.out, files_of(case)) == (4, "", before)
        return
    assert result.code == 0, result.err
    flag, path = result.out.splitlines()
    assert flag == "--resume" and Path(path).samefile(case.saves[-1])
    assert (case.torn, files_of(case)) == ([], sound)


def archived(archive, save):
    (folder,) = archive.rglob(re.sub(r"\.(ckpt|pt|pth\.tar)$", "", save.name))
    return folder


@every_trainer
def test_pruning_archives_what_it_deletes_and_why_explains_each_save(case, tmp_path):
    kept = [case.saves[number] for number in case.keepers]
    surplus = [save for save in case.saves if save not in kept]
    needed = files_of(case, without=surplus)
    report = tend(
        case.root, latest=1, metric=case.trainer.metric, guard=True, archive__to=tmp_path / "archive"
    )
    assert codes(report) == ({"incomplete"} if case.torn else set())
    assert files_of(case) == needed
    for save in surplus:
        case.assert_exported(archived(tmp_path / "archive", save), case.saves.index(save))
    case.assert_holds_weights(case.run / index_of(case.run)["weights"], case.count - 1)

    answers = {save: cli("why", save, "--json").json for save in case.saves + case.torn}
    assert {save: (answer["state"], answer["plan"]) for save, answer in answers.items()} == (
        dict.fromkeys(surplus, ("deleted", None))
        | dict.fromkeys(kept, ("good", "keep"))
        | dict.fromkeys(case.torn, ("incomplete", "keep"))
    )


@pytest.mark.parametrize("which", [which for which, trainer in TRAINERS.items() if trainer.resumable])
def test_guard_outlives_the_loss_of_every_whole_save(case, tmp_path):
    tend(case.root, guard=True)
    point = case.ask("resume", "--hold", "0").path
    before = {path: content[0] for path, content in files_of(case).items() if path.is_relative_to(point)}
    for path, entry in case.entries().items():
        if entry["state"] == "good" and path.is_dir():
            shutil.rmtree(path)
    for path in case.run.iterdir():
        if path.suffix in (".ckpt", ".pt", ".tar", ".safetensors") and path not in case.torn:
            path.unlink()

    copy = case.ask("resume", "--hold", "0", "--json").json
    assert copy["step"] == case.trainer.steps[case.count - 1]
    assert_same_bits(case.trainer.read_save(Path(copy["path"])), case.weights_of(case.count - 1))
    case.assert_exported(case.ask("export", "-o", tmp_path / "out").path.parent, case.count - 1)

    assert cli("repair", case.root).code == 0
    assert {
        path: content[0] for path, content in files_of(case).items() if path.is_relative_to(point)
    } == before
    assert case.ask("resume", "--json").json["step"] == copy["step"]


def moments_of(recording, save):
    """While only one file grows, its first and last size stand for those between."""
    for _, group in itertools.groupby(
        sorted(recording.glob(f"{save}/*")), lambda copy: sorted(snapshot(copy))
    ):
        first, *rest = group
        yield from [first, *rest[-1:]]


def contents(root, save):
    return {name: found[0] for name, found in snapshot(root).items() if belongs_to(Path(name), [save])}


def is_renamed_to_last(moment, save):
    """timm calls a save `last` before it links it under its number."""
    return (moment / "last.pth.tar").exists() and (moment / "last.pth.tar").read_bytes() == save.read_bytes()


def resumes_at(case):
    """The exit code of `resume`, and the step that it names; for timm, which records none, the epoch."""
    result = case.ask("resume", "--json", *([] if case.trainer.resumable else ["--weights"]))
    if result.code == 2 and "has no series called" in result.err:  # beside the saves of another model
        return 3, None
    if result.code:
        return result.code, None
    return 0, result.json["epoch" if case.trainer.steps[0] is None else "step"]


def answer_with(count, trainer):
    if not count:
        return 3, None
    return 0, count - 1 if trainer.steps[0] is None else trainer.steps[count - 1]


# With no earlier save to compare, nothing says that these files were to follow.
OPTIONAL_IN_A_FIRST_SAVE = (
    "custom_checkpoint_0.pkl",
    "weights_step_00000010.pt",
    "model_step_00000010.safetensors",
)
OF_RANK_ONE = re.compile(r"__1_0\.distcp|rank_1_|rng_state_1|shard-00002-")


@every_trainer
@pytest.mark.parametrize("number", MOMENTS, ids=MOMENTS.values())
def test_a_kill_at_any_moment_of_a_save_costs_only_that_save(trained, tmp_path, which, number):
    trainer, recording = TRAINERS[which], trained(f"recorded {which}")
    save = Path(trainer.folder, trainer.names[number])
    whole, answers, expected = contents(recording / "finished", save), {}, {}
    for moment in moments_of(recording, MOMENTS[number]):
        found = contents(moment, save)
        lacking = {name for name in whole if found.get(name) != whole[name]}
        if (
            not number
            and lacking
            and all(name not in found and name.endswith(OPTIONAL_IN_A_FIRST_SAVE) for name in lacking)
        ):
            continue
        count = number + (not lacking or is_renamed_to_last(moment, recording / "finished" / save))
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        case = Case(trainer, copy_run(moment, tmp_path / "runs/run"), recording / "finished", count)
        answers[moment.name], expected[moment.name] = resumes_at(case), answer_with(count, trainer)
        # If rank 1 was quicker, its file alone may be another node's share, which is no empty run.
        if not number and found and all(map(OF_RANK_ONE.search, found)):
            assert answers.pop(moment.name) in ((4, None), expected.pop(moment.name))
    assert answers == expected
    assert set(expected.values()) == {answer_with(count, trainer) for count in (number, number + 1)}


@every_trainer
@pytest.mark.parametrize("number", MOMENTS, ids=MOMENTS.values())
def test_a_run_that_is_named_by_its_job_number_is_still_a_run(trained, tmp_path, which, number):
    trainer, recording = TRAINERS[which], trained(f"recorded {which}")
    root = copy_run(killed(recording, trainer, number), tmp_path / "4711")
    assert resumes_at(Case(trainer, root, recording / "finished", number)) == answer_with(number, trainer)


@every_trainer
def test_a_pass_at_each_new_file_of_a_save_disturbs_neither_trainer_nor_save(trained, tmp_path, which):
    trainer, archive = TRAINERS[which], tmp_path / "archive"
    case = Case(trainer, tmp_path / "run", trained(f"recorded {which}") / "finished", 6)

    seen = set()

    def one_pass(moment):
        names = frozenset(files_under(case.root))
        if moment != "first-save" and names not in seen:
            seen.add(names)
            tend(case.root, latest=1, metric=trainer.metric, guard=True, archive__to=archive)

    train_and_interrupt(which, case.root, one_pass)
    assert not case.saves[0].exists(), "nothing was pruned during the training"
    flags = ["--keep-latest", "1", *case.metric, "--set", "guard=true", "--set", f"archive.to={archive}"]
    result = spawn("run", "--once", case.root, *flags)
    assert result.code == 0 and "Traceback" not in result.err, result.err
    kept = [number for number, save in enumerate(case.saves) if save.exists()]
    assert kept == case.keepers, result.err
    for number, save in enumerate(case.saves):
        if number in kept:
            assert_same_bits(trainer.read_save(save), case.weights_of(number))
        else:
            case.assert_exported(archived(archive, save), number)
    assert cli("verify", case.root).code == 0
