"""Rare orders of events, each as a fixed case."""

import os
import shutil

import pytest
from support.driving import cli, codes, index_of, reconciler_of, resumed, tend
from support.saves import save_file_at, snapshot, steps_in, write_run
from support.stepping import SteppedDaemon

from ckptd.engine.reader import Reader


def copy_of(run):
    return shutil.copytree(run, run.with_name("copy"), copy_function=shutil.copyfile)


def test_a_save_that_grew_since_it_was_listed_is_not_a_crash(run):
    os.truncate(save_file_at(run, 1), 3001)
    daemon = reconciler_of(run)
    try:
        daemon.reconcile()
        save_file_at(run, 1)
        daemon.runner.finish()
    finally:
        daemon.close()
    ((_, result),) = daemon.runner.results
    assert [finding.code for finding in result.reading.findings] == ["changed"]


@pytest.mark.parametrize("command", ["resume", "export"])
def test_a_daemon_may_take_a_run_on_while_a_command_reads_it(run, out, monkeypatch, command):
    daemon, read = SteppedDaemon(write_run(run, "1:0.5 2:0.1 3:0.4"), {"keep.latest": 1}), Reader.read

    def read_while_it_stores_its_options(reader, found, task, *rest):
        read(reader, found, task, *rest)
        if task.kind == "verify":
            daemon.make_pass()

    monkeypatch.setattr(Reader, "read", read_while_it_stores_its_options)
    try:
        result = cli(command, run, "--best", "--metric", "loss:min", *["-o", out] * (command == "export"))
    finally:
        daemon.close()
    assert result.code == 0 and "step_2.pt" in result.out + result.err, result.err


def test_the_newest_bad_save_outlives_a_copy(run):
    tend(write_run(run, "1 2 3:nan 4:nan"), latest=1, prune="never")
    daemon = SteppedDaemon(copy := copy_of(run), {"keep.latest": 1})
    try:
        for name in ("step_4.pt", "step_3.pt", "step_2.pt"):
            daemon.make_pass()
            daemon.finish(daemon.pending.index(f"verify {name}"))
        daemon.make_pass()
    finally:
        daemon.close()
    assert 4 in steps_in(copy)


def test_an_accepted_save_that_cannot_be_guarded_is_reported(run):
    cli("accept", write_run(run, "1:flip") / "step_1.pt")
    assert codes(tend(run, guard=True)) == {"guard-failed"}
    assert codes(tend(write_run(run, "2"), guard=True)) == set()


def test_a_guarded_save_can_be_rejected_after_a_copy(run):
    save_file_at(run, 1, name="ckpt.pt")
    tend(run, guard=True)
    result = cli("reject", copy_of(run) / "ckpt.pt")
    assert result.code == 0, result.err


def test_a_score_comes_back_from_guard_with_its_save(run):
    save = save_file_at(run, 1, 0.5)
    cli("score", save, "loss=0.1")
    tend(run, guard=True)
    save.unlink()
    tend(write_run(run, "1:nan"), guard=True)
    cli("repair", run, "--settle", "0")
    tend(run, guard=True)
    assert [(save["path"], save["metrics"]) for save in index_of(run)["checkpoints"]] == [
        (save.name, {"loss": 0.1})
    ]


@pytest.mark.parametrize("first", ["1:torn", "1"])
def test_a_copy_keeps_the_order_of_a_save_that_was_rewritten_after_it_was_read(run, first):
    tend(write_run(run, f"0 {first}"))
    (run / "step_0.pt").unlink()
    write_run(run, "1 2", seed=7)
    daemon = SteppedDaemon(run, {})
    daemon.make_pass()  # it sees both saves, and reads neither
    daemon.close()
    assert resumed(copy_of(run)) == "step_2.pt"


@pytest.mark.parametrize("budget", range(120_000, 200_000, 12_000))
def test_an_export_that_only_seems_to_fit_is_not_made_and_dropped_without_end(run, budget):
    write_run(run, "10 20 30 40 50:nan 60:nan", size=1024)
    for _ in range(3):  # its own records count towards the budget only from the next start on
        before = snapshot(run, with_state=True)
        tend(run, latest=3, disk__budget=f"{budget}B")
    assert snapshot(run, with_state=True).keys() == before.keys()


def test_the_copy_of_a_rejected_save_waits_for_a_good_one(run):
    tend(write_run(run, "1"), guard=True)
    cli("reject", run / "step_1.pt")
    assert codes(tend(run, guard=True)) == {"no-good-save"}
