"""If a rejection or the order cannot be read, no command guesses."""

import errno
import json
import os
import time

import pytest
from support.driving import cli, codes, index_of, reconciler_of, resumed, settle, spawn, tend
from support.saves import flip_bit, save_file_at, set_mtime, steps_in, write_run

import ckptd
from ckptd.store.state import StateFolder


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
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"schema": 3}))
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


@pytest.mark.parametrize("place", ["guard", "quarantine"])
def test_a_save_whose_record_is_damaged_is_reported_and_forbids_a_fresh_start(run, place):
    if place == "guard":
        tend(write_run(run, "1"), guard="true", latest=1)
        (run / "step_1.pt").unlink()
    else:
        write_run(run, "1 2:torn")
        assert cli("repair", run, "--settle", "0").code == 0
        (run / "step_1.pt").unlink()
    (record,) = run.glob(f".ckptd/{place}/*/record.json")
    record.write_bytes(b"")
    result = cli("resume", run)
    assert result.code == 4 and str(record.parent) in result.err
    assert "note-damaged" in {problem.code for problem in tend(run, latest=1).problems}
    assert len(list(record.parent.iterdir())) == 2


@pytest.mark.parametrize("command", ["verify", "resume"])
def test_a_command_that_finds_damage_takes_the_save_out_of_the_index(run, command):
    tend(write_run(run, "1 2"))
    flip_bit(run / "step_2.pt")
    cli(command, run)
    assert {save["step"]: save["state"] for save in index_of(run)["checkpoints"]} == {1: "good", 2: "corrupt"}


def fail_to_read(monkeypatch, number, times):
    failures, load = iter(range(times)), StateFolder.load

    def failing(state, listed=()):
        if next(failures, None) is not None:
            raise OSError(number, os.strerror(number), str(state.saves))
        return load(state, listed)

    monkeypatch.setattr(StateFolder, "load", failing)


def test_a_record_that_another_nfs_client_has_just_replaced_is_read_again(run, monkeypatch):
    tend(write_run(run, "1 2"))
    fail_to_read(monkeypatch, errno.ESTALE, 2)
    reconciler = reconciler_of(run)
    reconciler.hint(None)
    reconciler.reconcile()
    assert not codes(reconciler.report)
    reconciler.close()


def test_a_save_that_arrives_while_the_state_cannot_be_read_keeps_its_place(run, monkeypatch):
    reconciler = reconciler_of(write_run(run, "10"))
    for step in ("20", "30", "40"):
        write_run(run, step)
        settle(reconciler)
    write_run(run, "35")
    with monkeypatch.context() as patch:
        fail_to_read(patch, errno.EIO, 100)
        assert "state-unusable" in codes(settle(reconciler))
    assert "state-unusable" not in codes(settle(reconciler))
    reconciler.close()
    assert resumed(run) == "step_35.pt"
