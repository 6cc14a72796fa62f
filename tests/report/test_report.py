"""`ckptd report`: its figures, the states of runs, and the commands that it offers."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import jsonschema
import pytest
import torch
from safetensors.torch import save_file
from support.driving import Daemon, cli, spawn, tend
from support.mirrors import send
from support.processes import until
from support.reports import DAY, aged, report, row_of, saving
from support.saves import save_file_at, save_folder_at, set_mtime, snapshot, state_at, steps_in
from support.schemas import schemas

from ckptd.config.loading import load_settings
from ckptd.daemon import report_keeper
from ckptd.report.shell import command_line, covering

HOSTILE = os.fsdecode(b'-it\'s "a" run\n!! \\n `touch pwned` $(touch pwned) \x1b[2J \xff7')


def used(*paths):
    return int(subprocess.check_output(["du", "-scB1", *paths]).splitlines()[-1].split()[0])


def words_of(command):
    """What a shell makes of the command."""
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"])
    return list(map(os.fsdecode, printed.split(b"\0")[:-1]))


def carry_out(command):
    words = [word for word in words_of(command)[1:] if word != "--dry-run"]
    result = (
        cli(*words, "--yes") if words[0] == "retire" else spawn(*words, "--settle", 0, "--set", "trash=0s")
    )
    assert result.code == 0, result.err


def test_it_writes_nothing_and_counts_each_block_once(run, tmp_path):
    aged(run)
    (data := run.parent / "data").mkdir()
    (data / "train.tar").write_bytes(bytes(100_000))
    os.link(data / "train.tar", data / "again.tar")
    os.link(run / "step_60.pt", data / "model.tar")
    (data / "outside").symlink_to(aged(tmp_path / "elsewhere"))
    tend(run, guard=True)
    before = snapshot(run.parent, with_state=True)

    document = report(run.parent, run, "--keep-latest", 2)

    (owner,) = document["owners"]
    assert snapshot(run.parent, with_state=True) == before
    assert owner["bytes"] == used(run.parent) and document["volumes"][0]["owners"] == [owner]
    assert owner["kept_bytes"] == used(run / "step_50.pt", run / "step_60.pt")
    assert owner["surplus_bytes"] == used(*(run / f"step_{step}.pt" for step in (10, 20, 30, 40)))
    assert owner["ckptd_bytes"] == used(run) - used(*run.glob("step_*")) - run.stat().st_blocks * 512
    assert document["runs"][0]["bytes"] == owner["bytes"] - owner["other_bytes"]


def test_a_very_deep_folder_does_not_stop_it(run):
    folder = os.open(aged(run, "1"), os.O_RDONLY)
    for _ in range(30):
        os.mkdir("d" * 200, dir_fd=folder)
        above, folder = folder, os.open("d" * 200, os.O_RDONLY, dir_fd=folder)
        os.close(above)
    os.close(folder)
    assert any("1 unreadable folder" in note for note in report(run)["notes"])


def test_one_screen_answers_for_many_runs(tmp_path):
    for number in range(40):
        aged(tmp_path / f"runs/run_{number}", "1:0.5 2:torn 3:0.4 4:0.3 5:0.2")
    lines = cli("report", tmp_path / "runs", "--settle", 0).out.splitlines()
    assert " free of " in lines[0] and len(lines) < 24
    assert "40 runs: 40 idle; 40 in trouble" in lines and any("in 39 more folders" in line for line in lines)


def test_wrong_paths_are_refused_and_an_empty_one_is_not(run, tmp_path):
    save = aged(run, "1") / "step_1.pt"
    before = snapshot(run)
    for arguments in (
        [],
        [tmp_path / "typo"],
        [save],
        [run, "-o", save],
        [run, "-o", tmp_path / "no/r.html"],
    ):
        assert cli("report", *arguments).code == 2, arguments
    (tmp_path / "empty").mkdir()
    assert snapshot(run) == before and "no saves" in cli("report", tmp_path / "empty").out


# States


def test_a_run_without_evidence_is_live_and_then_idle(run):
    assert row_of(aged(run / "a", age=60))["state"] == "live"
    assert row_of(aged(run / "b"))["state"] == "idle"


def test_a_final_model_finishes_a_run_until_it_saves_again(run):
    save_file(state_at(60)["model"], aged(run, age=600) / "model.safetensors")
    set_mtime(run / "model.safetensors", time.time() - 500)
    assert row_of(run)["state"] == "finished"
    save_file_at(run, 70)
    assert row_of(run)["state"] == "live"


@pytest.mark.parametrize("trainer, state", [("true", "finished"), ("false", "stopped")])
def test_exec_knows_how_a_run_has_ended(run, trainer, state):
    spawn("exec", aged(run, age=60), "--", trainer)
    assert row_of(run)["state"] == state


@pytest.mark.parametrize(
    "changes, state",
    [
        ({}, "finished"),
        ({"max_steps": 9000}, "finished"),  # it has stopped early on purpose
        (
            {"max_steps": 9000, "stateful_callbacks": {"TrainerControl": {"args": {"should_save": True}}}},
            "stopped",
        ),
        ({"max_steps": 9000, "stateful_callbacks": {}, "save_steps": 10}, "stopped"),
        ({"max_steps": 9000, "stateful_callbacks": {}, "save_steps": 9000}, "idle"),
    ],
)
def test_the_trainer_records_its_last_step(real_run, tmp_path, changes, state):
    last = max(real_run("hf_trainer").rglob("checkpoint-*"), key=lambda save: int(save.name.split("-")[1]))
    save = Path(shutil.copytree(last, tmp_path / "run" / last.name))
    file = save / "trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    set_mtime(save, time.time() - 5 * DAY)
    assert row_of(save.parent)["state"] == state


def test_a_retired_run_keeps_its_best_score(run, out):
    assert cli("retire", aged(run), "-o", out, "--yes").code == 0
    row = row_of(run)
    assert (row["state"], row["best_score"], row["saves"]) == ("retired", 0.2, [])
    assert row_of(out)["state"] == "retired"


def test_each_run_is_ranked_by_a_score_of_its_own(run):
    aged(run / "a")
    (run / "b").mkdir()
    for step, accuracy in ((1, 0.7), (2, 0.9), (3, 0.8)):
        torch.save(state_at(step) | {"val_acc": accuracy}, run / f"b/step_{step}.pt")
    found = {(row["metric"], row["best"], row["best_score"]) for row in report(run)["runs"]}
    assert found == {("loss:min", "step_20.pt", 0.2), ("val_acc:max", "step_2.pt", 0.9)}


def test_the_forecast_counts_only_growth_that_lasts(run):
    def full_in(path):
        return report(path)["volumes"][0]["full_in_s"]

    assert full_in(aged(run / "old")) is None
    growing = aged(run / "growing", age=10)
    free = shutil.disk_usage(run).free
    assert full_in(growing) == pytest.approx(free / used(growing / "step_60.pt") * 60, rel=0.1)
    tend(growing, latest=5)
    assert full_in(growing) is None, "its daemon prunes it"
    for step, age in ((1, 120), (2, 60), (3, 5)):
        set_mtime(save_file_at(run / "fixed", step, name="last.pt"), time.time() - age)
        assert tend(run / "fixed").volumes[0].full_in_s is None


# Marks, problems and deletions


def test_each_save_has_its_marks_and_its_reason(run, mirror):
    aged(run, "10:0.5 20:0.2 30:0.4 40:0.6 50:0.7:flip", save=save_folder_at)
    rules = {"latest": 1, "best": 1, "metric": "loss:min"}
    send(run, mirror, **rules)
    document = report(run, "--mirror", mirror)
    marks = {save["step"]: set(save["marks"]) for save in document["runs"][0]["saves"]}
    jsonschema.validate(document, json.loads(schemas()["report.json"]))
    assert len(document["runs"][0]["saves"]) == 5 and marks == {
        10: {"trash", "mirrored"},
        20: {"kept", "best", "mirrored"},
        30: {"trash", "mirrored"},
        40: {"kept", "resume", "mirrored"},
        50: {"kept", "damaged"},
    }
    assert all(save["why"] for save in document["runs"][0]["saves"])
    assert [problem["code"] for problem in document["problems"]] == ["corrupt"]
    assert {(d["name"], d["score"], d["in_trash"]) for d in document["deletions"]} == {
        ("step_10", 0.5, True),
        ("step_30", 0.4, True),
    }
    assert cli("undelete", run).code == 0 and report(run)["deletions"] == []


def test_what_is_only_assumed_is_said_and_raises_no_problem(run):
    document = report(aged(run, age=10))
    assert document["problems"] == [] and "6 unverified saves" in document["notes"][0]
    tend(run)
    assert report(run)["notes"] == []


# What could be freed


@pytest.mark.parametrize(
    "name, left",
    [("latest 3 and best", [20, 40, 50, 60]), ("latest and best", [20, 60]), ("latest 3", [40, 50, 60])],
)
def test_a_rules_command_frees_what_the_report_says(tmp_path, name, left):
    root = tmp_path / "runs"
    plain, own, pinned = (aged(root / folder) for folder in (HOSTILE, "own", "pinned"))
    (own / ".ckptd.yaml").write_text("keep: {latest: 5}")
    cli("pin", pinned / "step_10.pt")
    (aged(root / "paused") / ".ckptd-pause").touch()
    os.link(pinned / "step_30.pt", tmp_path / "kept-elsewhere.pt")
    (offer,) = saving(report(root), name)["owners"]
    before = used(*root.glob("*/step_*"), tmp_path / "kept-elsewhere.pt")

    assert "--dry-run" in words_of(offer["command"])
    carry_out(offer["command"])

    assert before - used(*root.glob("*/step_*"), tmp_path / "kept-elsewhere.pt") == offer["bytes"]
    assert (steps_in(plain), steps_in(own)) == (left, [20, 30, 40, 50, 60])
    assert not list(root.rglob("*.safetensors")), "exports take some of the room again"


@pytest.mark.parametrize("name", ["latest 3", "retire"])
@pytest.mark.parametrize("has_config", [False, True])
def test_a_command_sees_the_links_and_pointers_outside_its_folders(tmp_path, monkeypatch, name, has_config):
    run = aged(tmp_path / "lab/exp/checkpoints")
    (tmp_path / "lab/.models").mkdir()
    (tmp_path / "lab/.models/paper.pt").symlink_to(run / "step_10.pt")
    (run.parent / "best.txt").write_text("checkpoints/step_30.pt")
    set_mtime(run.parent / "best.txt", time.time() - 5 * DAY)
    (config := tmp_path / "ckptd.yaml").write_text(f"watch: [{tmp_path / 'lab'}]")
    (offer,) = saving(report(*["-c", config] if has_config else [tmp_path / "lab"]), name)["owners"]
    monkeypatch.chdir(tmp_path)
    carry_out(offer["command"])
    assert steps_in(run) == ([10, 30] if name == "retire" else [10, 30, 40, 50, 60])


def test_no_command_is_offered_that_would_miss_a_link_under_another_path(run, out):
    out.mkdir()
    (out / "paper.pt").symlink_to(aged(run) / "step_10.pt")
    document = report(run, out)
    assert not any(found["owners"] for found in document["savings"]) and str(run) in document["notes"][-1]


def test_each_of_a_commands_metrics_need_only_be_in_one_of_its_folders(run):
    aged(run / "a")
    (run / "b").mkdir()
    for step, accuracy in ((1, 0.7), (2, 0.9), (3, 0.8)):
        torch.save(state_at(step) | {"val_acc": accuracy}, run / f"b/step_{step}.pt")
    tend(run / "a", run / "b", latest=1, metric=["loss:min", "val_acc:max"])
    assert (steps_in(run / "a"), steps_in(run / "b")) == ([20, 60], [2, 3])


@pytest.mark.parametrize("name, left", [("latest 3", 3), ("retire", 0)])
def test_a_command_carries_the_settings_that_protect_saves_and_no_secret(
    run, tmp_path, monkeypatch, name, left
):
    monkeypatch.chdir(tmp_path)
    aged(run / "team/b")
    aged(run / "team/a"), aged(run / "team/spared"), aged(run / "team/unseen")
    (run / ".ckptd.yaml").write_text("ignore: [spared/]")
    flags = ["--set", "ignore=unseen/", "--set", 'hooks=[{"when": "good", "run": ["curl", "s3cret"]}]']
    document = report(run, *flags)
    (offer,) = saving(document, name)["owners"]
    carry_out(offer["command"])
    assert [len(steps_in(run / "team" / name)) for name in ("a", "spared", "unseen")] == [left, 6, 6]
    assert "s3cret" not in json.dumps(document)


def test_a_command_frees_its_room_although_the_config_has_a_threshold(run, tmp_path):
    (config := tmp_path / "ckptd.yaml").write_text(f"watch: [{aged(run).parent}]\ndisk: {{min_free: 1kB}}")
    carry_out(saving(report("-c", config), "latest 3")["owners"][0]["command"])
    assert steps_in(run) == [40, 50, 60]


def test_no_command_is_offered_that_would_lack_a_daemons_settings(run):
    tend(aged(run), ignore="step_10.pt")
    document = report(run)
    assert saving(document, "latest 3")["owners"] == [] and "leave out 1 run" in document["notes"][0]


def test_retiring_is_offered_only_for_still_runs_and_frees_what_it_says(tmp_path, monkeypatch):
    root = tmp_path / "runs"
    old, live, logging = aged(root / HOSTILE, size=40960), aged(root / "live", age=60), aged(root / "logging")
    (logging / "train.log").write_text("still at work")
    (offer,) = saving(report(root), "retire")["owners"]
    monkeypatch.chdir(tmp_path)

    (done,) = cli(*words_of(offer["command"])[1:], "--yes", "--json").json["runs"]

    assert (steps_in(old), len(steps_in(live)), len(steps_in(logging))) == ([], 6, 6)
    assert offer["bytes"] == done["freed_bytes"] - done["export_bytes"]


def test_any_name_stays_one_word_of_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance, letters = random.Random(0), [*HOSTILE, "é", "\u202e", "\t", "*", "~", "#"]
    names = [HOSTILE, *("".join(chance.choices(letters, k=chance.randint(1, 9))) for _ in range(300))]
    command = command_line(names)
    assert command.isprintable() and words_of(command) == names and not os.listdir()


def test_the_folders_of_a_command_hold_no_run_that_was_not_chosen():
    chance = random.Random(0)
    for _ in range(500):
        roots = [Path("/r/a"), Path("/r/b"), Path("/r/a/a")][: chance.randint(1, 3)]
        runs = {
            chance.choice(roots).joinpath(*chance.choices("ab", k=chance.randint(0, 3))) for _ in range(8)
        }
        chosen = {run for run in sorted(runs) if chance.random() < 0.7}
        folders = covering(chosen, runs - chosen, roots)
        held = {run for run in runs if any(map(run.is_relative_to, folders))}
        assert held == {run for run in chosen if not any(o.is_relative_to(run) for o in runs - chosen)}
        assert all(any(map(folder.is_relative_to, roots)) for folder in folders)


# The file


@pytest.mark.parametrize(
    "closed, mode, expected",
    [
        (".", 0o755, 0o644),
        (".", 0o750, 0o640),
        (".", 0o700, 0o600),
        ("..", 0o700, 0o600),
        ("step_10.pt", 0o600, 0o600),
    ],
)
def test_the_page_is_no_more_readable_than_its_runs(run, tmp_path, closed, mode, expected):
    aged(run.parent / "open", "1"), (aged(run, "10 20") / closed).chmod(mode)
    (page := tmp_path / "report.html").write_text("old")
    result = cli("report", run.parent, "-o", page)
    assert result.code == 0 and ("not everyone can read" in result.err) == (expected != 0o644)
    assert page.stat().st_mode & 0o777 == expected and sorted(os.listdir(tmp_path)) == ["report.html", "runs"]


def test_run_once_leaves_a_report_of_what_is_left(run, tmp_path):
    page = tmp_path / "report.html"
    flags = ["--keep-latest", 1, "--settle", 0, "--set", f"report_file={page}"]
    assert cli("run", "--once", "--dry-run", aged(run), *flags).code == 0 and not page.exists()
    assert spawn("run", "--once", run, *flags).code == 0
    assert page.read_text().count("In the trash.") == 5


def test_a_command_for_other_paths_leaves_the_configs_page_alone(run, tmp_path):
    (config := tmp_path / "ckptd.yaml").write_text(f"watch: [{run.parent}]\nreport_file: {tmp_path}/r.html")
    assert load_settings(config, paths=[run]).report_file is None
    assert load_settings(config, paths=[run.parent]).report_file == tmp_path / "r.html"
    assert load_settings(config, {"report_file": "/own.html"}, [run]).report_file == Path("/own.html")


def test_the_page_is_made_again_after_each_pause(run, tmp_path, monkeypatch):
    monkeypatch.setattr(report_keeper, "_PAUSE_FACTOR", 0)
    monkeypatch.setattr(report_keeper, "lower_priority", id)
    page, keeper = tmp_path / "report.html", report_keeper.ReportKeeper([str(run)])
    settings = load_settings(None, {"report_file": str(page), "rescan": "0.1s"}, [run])
    for step in (1, 2):
        name = save_file_at(run, step).name
        until(lambda name=name: not keeper.tend(settings) and page.exists() and name in page.read_text())
    assert keeper.problem is None


@pytest.mark.integration
def test_the_daemon_keeps_the_page_current_and_says_if_it_cannot(run, tmp_path):
    page = tmp_path / "site/report.html"
    flags = ["--rescan", "0.2s", "--settle", 0, "--set", f"report_file={page}", "--set", "stall_after=1s"]
    with Daemon(tmp_path / "daemon", aged(run).parent, *flags) as daemon:
        until(lambda: "report-failed" in daemon.problems)
        save_file_at(run, 70)
        until(lambda: "stalled" in daemon.problems)
        page.parent.mkdir()
        daemon.process.send_signal(signal.SIGHUP)  # which ends the pause
        until(lambda: page.exists() and "report-failed" not in daemon.problems, 120)
        assert "step_70.pt" in page.read_text() and "has saved nothing for" in page.read_text()
        assert daemon.stop() == 0
