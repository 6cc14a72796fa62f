"""If a rejection or the order cannot be read, no command guesses."""

import json
import time

import pytest
from support.driving import cli, resumed, spawn, tend
from support.saves import save_file_at, set_mtime, steps_in, write_run

import ckptd


def damage(run, pattern, content=b""):
    for file in run.glob(f".ckptd/saves/{pattern}"):
        file.write_bytes(content)


@pytest.mark.parametrize("content", [b"", b"{", b'{"schema": 1}'])
def test_a_damaged_note_does_not_undo_a_rejection(run, content):
    cli("reject", write_run(run, "1 2") / "step_2.pt")
    damage(run, "*.note", content)
    refused = cli("resume", run)
    assert (refused.code, refused.out) == (4, "")
    assert ".note" in refused.err and not list(run.glob(".ckptd/saves/*.holds/*"))
    started = spawn("exec", run, "--allow-fresh-start", "--", "echo", "started")
    assert (started.code, started.out) == (4, "")


@pytest.mark.parametrize("command, step", [("reject", 1), ("accept", 2)])
def test_giving_the_command_again_replaces_a_damaged_note(run, command, step):
    cli("reject", write_run(run, "1 2") / "step_2.pt")
    damage(run, "*.note")
    assert cli(command, run / "step_2.pt").code == 0
    assert resumed(run) == f"step_{step}.pt"


def test_a_damaged_note_on_an_old_save_stops_only_the_search_for_the_best(run):
    cli("score", write_run(run, "1 2:0.5") / "step_1.pt", "loss=0.1")
    damage(run, "*.note")
    assert resumed(run) == "step_2.pt"
    assert cli("resume", run, "--best", "--metric", "loss:min").code == 4
    with pytest.raises(ckptd.Damaged):
        ckptd.best_score(run, "loss:min")


def test_a_damaged_acceptance_of_a_series_costs_no_save(run):
    cli("accept", write_run(run, "1 2:nan 3:nan 4:nan 5:nan") / "step_2.pt")
    damage(run, "*.note")
    tend(run, latest=1)
    assert steps_in(run) == [1, 2, 3, 4, 5]
    assert cli("resume", run).code == 4


def test_state_from_a_later_version_does_not_undo_a_rejection(run):
    cli("reject", write_run(run, "1 2") / "step_2.pt")
    manifest = next(run.glob(".ckptd/saves/*.json"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"schema": 2}))
    refused = cli("resume", run)
    assert (refused.code, refused.out) == (75, "") and "later version" in refused.err
    assert resumed(run / "step_1.pt") == "step_1.pt"


def test_damaged_manifests_do_not_undo_a_rollback(run):
    for age, step in ((300, 100), (200, 900), (100, 200)):
        set_mtime(save_file_at(run, step), time.time() - age)
        tend(run)
    damage(run, "*.json")
    for _ in range(2):  # the first call replaces the manifests
        refused = cli("resume", run)
        assert refused.code == 4 and "step_900.pt" in refused.err and "step_200.pt" in refused.err
    cli("reject", run / "step_900.pt")
    assert resumed(run) == "step_200.pt"


def test_damaged_manifests_do_no_harm_where_steps_and_times_agree(run):
    tend(write_run(run, "1 2 3"))
    damage(run, "*.json")
    assert resumed(run) == "step_3.pt"


def test_best_score_tells_no_score_yet_from_damage(run):
    assert ckptd.best_score(run, "loss:min") is None
    assert ckptd.best_score(write_run(run, "1"), "loss:min") is None
    write_run(run, "1:0.5:flip")
    with pytest.raises(ckptd.Damaged):
        ckptd.best_score(run, "loss:min")
