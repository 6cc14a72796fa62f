"""A file that should be small and is huge is refused unread. The files here are sparse."""

import os
import tracemalloc
from contextlib import contextmanager

import pytest
from support.driving import cli, resumed, tend
from support.saves import save_folder_at, steps_in, write_run


@contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def pad(path, size):
    path.touch()
    os.truncate(path, size)
    return path


@pytest.mark.parametrize(
    "name, text",
    [("scores.csv", "step,loss\n10,1\n20,2\n30,3\n"), ("scores.jsonl", '{"step": 10, "loss": 1}\n')],
)
def test_a_score_log_that_ends_in_zeros(run, name, text):
    (write_run(run, "10 20 30") / name).write_text(text)
    pad(run / name, 900 << 20)

    with in_little_memory():
        report = tend(run, best=1, metric="loss:min", scores=name)

    assert steps_in(run) == [10, 20, 30]
    assert any(
        name in problem.message and "limit of 4,000,000" in problem.message for problem in report.problems
    )


@pytest.mark.parametrize(
    "pattern",
    ["index.json", "view.json", "names.json", "journal.jsonl", "owner.lock", "saves/*.json", "saves/*.note"],
)
def test_a_state_file_past_its_limit(run, pattern):
    tend(write_run(run, "10 20 30"))
    cli("score", run / "step_10.pt", "accuracy=1")
    file = pad(next((run / ".ckptd").glob(pattern), run / ".ckptd" / pattern), 3 << 30)

    with in_little_memory():
        report, refused = tend(run, latest=1), cli("resume", run)

    assert (steps_in(run), file.stat().st_size, refused.code) == ([10, 20, 30], 3 << 30, 75)
    for message in (refused.err, *(problem.message for problem in report.problems)):
        assert f"{file} cannot be read: it is larger than the limit" in message
    file.unlink()
    assert resumed(run) == "step_30.pt"


def test_a_padded_record_below_the_limit_is_damaged_and_not_read(run):
    tend(write_run(run, "10 20 30"))
    for file in (run / ".ckptd/saves").glob("*.json"):
        pad(file, 200 << 20)

    with in_little_memory():
        assert resumed(run) == "step_30.pt"


@pytest.mark.parametrize("size", [200 << 20, 3 << 30])
def test_the_small_files_of_a_trainer(run, size):
    write_run(run, "10 20", save=save_folder_at)
    for name in ("latest", "checkpoint_index.json", "checkpoint_manager_snapshot.json"):
        pad(run / name, size)
    for name in ("meta.json", "meta.yaml", "step.txt"):
        pad(run / "step_20" / name, size)

    with in_little_memory():
        assert cli("ls", run, "--quick").code == 0


@pytest.mark.integration
@pytest.mark.parametrize("name, text", [("metrics.json", '{{"loss": {}}}'), ("meta.yaml", "loss: {}\n")])
@pytest.mark.parametrize("size", [200 << 20, 3 << 30])
def test_a_save_whose_score_is_in_such_a_file_stays(run, name, text, size):
    write_run(run, "10 20 30 40", save=save_folder_at)
    for step in steps_in(run):
        (run / f"step_{step}" / name).write_text(text.format(step))
    pad(run / "step_10" / name, size)

    with in_little_memory():
        plan = cli("ls", run, "--quick", "--settle", "0", "--keep-best", 1, "--metric", "loss:min", "--json")

    kept = {save["step"]: bool(save["keep"]) for save in plan.json["runs"][0]["checkpoints"]}
    assert kept[10] and "scores-unreadable" in plan.out


def test_a_status_file_past_its_limit(tmp_path):
    with in_little_memory():
        refused = cli("status", "--status-file", pad(tmp_path / "status.json", 3 << 30))
    assert (refused.code, "larger than the limit" in refused.err) == (2, True)


def test_a_state_file_that_never_ends(run):
    tend(write_run(run, "10"))
    os.mkfifo(run / ".ckptd/retired.json")
    (run / ".ckptd/journal.1.jsonl").symlink_to("/dev/zero")

    assert "retired.json cannot be read: it is not an ordinary file" in cli("resume", run).err
    assert cli("why", run / "step_5.pt").code != 1
