"""A preview shows what the daemon would do now, and denies nothing that it has not read."""

import os

import pytest
import torch
from support.driving import cli, listed, spawn, tend
from support.saves import state_at, steps_in, write_run


def kept(result):
    return {
        os.path.basename(run["path"]): sorted(c["step"] for c in run["checkpoints"] if c["plan"] != "delete")
        for run in result.json["runs"]
    }


CONFIGS = {
    "an entry's own rule": "keep: {latest: 3}\nwatch: [{path: runs/a, keep: {latest: 1}}, runs/b]",
    "an entry inside another": "keep: {latest: 2}\nwatch: [runs, {path: runs/a, keep: {latest: 1}}]",
    "a budget for both": "keep: {latest: 1}\ndisk: {budget: 6MB}\nwatch: runs",
    "no rule": "watch: runs",
    "no `ignore` any more": "keep: {latest: 1}\nwatch: runs",
}


@pytest.mark.integration
@pytest.mark.parametrize("typed", [(), ("runs",), ("runs/a",)])
@pytest.mark.parametrize("case", CONFIGS)
def test_ls_with_a_config_shows_what_run_does_with_it(tmp_path, monkeypatch, case, typed):
    monkeypatch.chdir(tmp_path)
    runs = {name: write_run(tmp_path / "runs" / name, "1 2 3", size=100_000) for name in "ab"}
    write_run(tmp_path / "unwatched", "1")
    tend(tmp_path / "runs", latest=1, disk__budget="1GB", ignore=["step_1.pt"], export="none")
    (tmp_path / "c.yaml").write_text(f"settle: 0s\nexport: none\n{CONFIGS[case]}\n")
    shown = kept(cli("ls", *typed, "-c", "c.yaml", "--json"))
    assert spawn("run", "-c", "c.yaml", "--once").code == 0
    assert shown == {name: steps_in(run) for name, run in runs.items() if typed != ("runs/a",) or name == "a"}


def test_without_rules_the_daemons_are_applied_to_the_run_as_it_is_now(run):
    cli("pin", write_run(run, "1 2") / "step_1.pt")
    tend(run, latest=1)
    cli("unpin", run / "step_1.pt")
    explained = cli("why", run / "step_1.pt", "--json").json
    assert explained["plan"] == "surplus" and "pinned" not in explained["why"]
    rows = listed(write_run(run, "3"))["checkpoints"]
    assert [(save["plan"], "resume point" in save["keep"]) for save in rows] == [
        ("keep", True),
        ("surplus", False),
        ("surplus", False),
    ]


def test_a_quick_listing_does_not_deny_the_surplus(run):
    flags = (write_run(run, "1 2 3 4"), "--quick", "--settle", "0", "--keep-latest", 1)
    summary = cli("ls", *flags, "--summary").out
    assert "nothing to prune" not in summary and "once 4 saves are verified" in summary
    assert "4 saves not verified" in cli("ls", *flags).out
    assert "nothing to prune" in cli("ls", run, "--summary", "--quick").out


def test_a_final_file_does_not_hide_the_latest_step(run):
    write_run(run, "100 200")
    for path in run.iterdir():
        os.utime(path, (1e9, 1e9))
    torch.save(state_at(200)["model"], run / "final.pt")
    assert cli("ls", run, "--summary", "--json").json["runs"][0]["step"] == 200


def test_a_preview_says_what_can_be_taken_back(run):
    flags = (write_run(run, "1 2 3"), "--settle", "0", "--keep-latest", 1)
    assert "the trash would take 2" in cli("ls", *flags).out
    assert "the trash would" not in cli("ls", *flags, "--set", "trash=0s").out
