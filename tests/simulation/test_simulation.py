"""ckptd keeps its promises in the simulation, and the simulation notices when it does not."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from simulation import history  # noqa: F401  (it registers the steps)
from simulation.old_faults import FAULTS, SOURCE, copy_with_fault
from simulation.steps import read_story

HERE = Path(__file__).parent


def simulate(*arguments, source=SOURCE.parent):
    """In a process of its own, since it takes over the clock."""
    return subprocess.run(
        [sys.executable, "-P", "-m", "simulation", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{HERE.parent}"},
        capture_output=True,
        text=True,
    )


def assert_all_pass(done, count):
    assert done.returncode == 0 and f"# {count} histories " in done.stdout, done.stdout + done.stderr


def test_the_promises_hold_for_a_fixed_set_of_seeds():
    assert_all_pass(simulate("0-39", "--jobs=2", "--no-shrink"), 40)


def test_the_faults_that_it_has_found_stay_fixed():
    stories = sorted((HERE / "stories").glob("*.txt"))
    assert_all_pass(simulate(*stories, "--jobs=2", "--no-shrink", "--keep-going"), len(stories))


@pytest.mark.integration
def test_a_seed_replays_to_the_last_byte():
    arguments = "7-9", "--show", "--jobs=1", "--no-shrink"
    first, second = (simulate(*arguments).stdout.splitlines()[:-1] for _ in range(2))
    assert first == second
    assert len({line for line in first if "ends with the files" in line}) == 3


@pytest.mark.integration
def test_a_failure_is_shown_as_a_few_steps_that_can_be_played_again(tmp_path):
    copy_with_fault("a restart begins from scratch while the run is away", tmp_path)
    story = tmp_path / "story.txt"
    story.write_text("set_up(export=True); new_run(); save(count=2); pin(); job(ending='loses its folder')")
    shown = simulate(story, source=tmp_path).stdout
    steps = re.findall(r"^\w+\(.*\)$", shown, re.MULTILINE)
    assert steps == ["set_up()", "new_run()", "save()", "job(ending='loses its folder')"]
    assert "# rule 6: disk1/runs/gpt is away, and its job starts again from scratch" in shown
    story.write_text(shown)
    assert simulate(story, "--no-shrink", source=tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("saev()", "line 3: expected a step"),
        ("save(3)", "line 3: expected a step"),
        ("save(kind='tron')", "line 3: kind='tron' does not fit save("),
        ("save(cuont=2)", "line 3: cuont=2 does not fit"),
        ("work(slowly='no')", "line 3: slowly='no' does not fit"),
        ("save(kind=nan)", "line 3: kind=nan is no plain value"),
        ("save_shares()", "line 3: save_shares cannot follow set_up"),
        ("save(", "line 3: '(' was never closed"),
    ],
)
def test_a_mistake_in_a_story_is_named(tmp_path, text, message):
    (story := tmp_path / "story.txt").write_text(
        f"set_up()\nnew_run()\n{text}\n", "utf-8-sig", newline="\r\n"
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        read_story(story)


def test_each_old_fault_still_fits_the_source():
    edits = (edit for edits in FAULTS.values() for edit in edits)
    assert [(file, old) for file, old, _ in edits if (SOURCE / file).read_text().count(old) != 1] == []


def is_found(fault, folder):
    copy_with_fault(fault, folder)
    found = re.search(r"# (\d+) fails after .*", simulate("0-999", "--no-shrink", source=folder).stdout)
    print(f"{fault}: {found[0] if found else 'not found'}")
    return bool(found) and simulate(found[1], "--no-shrink").returncode == 0


@pytest.mark.campaign
def test_it_finds_most_old_faults_by_itself(tmp_path):
    assert sum(is_found(fault, tmp_path / str(n)) for n, fault in enumerate(FAULTS)) >= 10
