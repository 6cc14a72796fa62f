"""A layout of the user's own."""

import json

import torch
from support.driving import cli, index_of, resumed, tend
from support.saves import assert_same_bits, state_at

LAYOUT = {"name": "mine", "pattern": "dump.*.{step}", "files": ["nets.bin", "opt*.bin"], "marker": "DONE"}


def test_folders_with_a_marker_a_weights_key_and_a_score_file(run, tmp_path):
    for step, reward in ((1, 3.0), (2, 9.0), (3, 4.0), (4, 5.0), (5, 6.0), (6, 7.0)):
        (folder := run / f"dump.x7.{step}").mkdir(parents=True)
        torch.save(
            {"actor": state_at(step)["model"], "critic": state_at(-step)["model"]}, folder / "nets.bin"
        )
        (folder / "stats.json").write_text(json.dumps({"rollout": {"return": reward}}))
        if step != 5:
            torch.save(state_at(step)["optimizer"], folder / "optimizer.bin")
        if step != 6:
            (folder / "DONE").touch()
    assert tend(run, latest=1).runs == ()
    tend(
        run,
        latest=1,
        metric="return:max",
        layouts=[LAYOUT | {"weights": "actor", "scores": "stats.json:rollout"}],
    )
    assert [(entry["step"], entry["state"]) for entry in index_of(run)["checkpoints"]] == [
        (6, "incomplete"),
        (4, "good"),
        (2, "good"),
    ]
    # One-shot commands need no config once the daemon has been there.
    assert (resumed(run), resumed(run, "--best")) == ("dump.x7.4", "dump.x7.2")
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, state_at(4)["model"])
    assert_same_bits(cli("export", run / "dump.x7.2", "-o", tmp_path / "out").path, state_at(2)["model"])


def test_single_files_of_any_suffix_with_the_score_inside(run):
    run.mkdir(parents=True)
    for epoch in (1, 2, 3):
        torch.save(state_at(epoch) | {"stats": {"mine": -epoch / 10}}, run / f"e{epoch}.state")
    tend(
        run,
        latest=1,
        metric="mine:max",
        layouts=[{"name": "mine", "pattern": "e{epoch}.state", "scores": "stats.mine"}],
    )
    assert sorted(path.name for path in run.glob("e*")) == ["e1.state", "e3.state"]
