"""Over random runs and policies, every kind of dry run shows the deletions that `run --once` then makes."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support.driving import InlineRunner, cli, settle, spawn, tend
from support.saves import save_file_at, save_folder_at, snapshot, write_run

from ckptd.config.loading import load_settings
from ckptd.engine.dry_run import DryRun
from ckptd.engine.reconciler import Finish, Reconciler
from ckptd.model.checkpoint import Location
from ckptd.planner.report import is_blocked

# A budget also counts ckptd's own records, which a dry run does not write. Every save and export takes a
# whole number of units and a little more, so a budget just short of a whole number has room for the records.
UNIT = 512 << 10
BUDGETS = st.integers(1, 24).map(lambda units: f"{units * UNIT - 4096}B")


class Save(NamedTuple):
    series: tuple[str, str]  # the run, and the pattern of its names
    kind: str
    loss: float | None
    then: str  # what happens before the next save


SAVES = st.builds(
    Save,
    series=st.sampled_from(
        [("a", "step_{}.pt")] * 3 + [("a", "critic_step_{}.pt"), ("b", "step_{}"), ("b", "step_{}")]
    ),
    kind=st.sampled_from(["good"] * 6 + ["nan", "torn", "flip", "weights"]),
    loss=st.sampled_from([0.3, 0.1, 0.2, 0.4, None]),
    then=st.sampled_from(["nothing"] * 8 + ["read", "guard", "pin", "score", "reject", "roll back"]),
)
POLICIES = st.fixed_dictionaries(
    {"keep.latest": st.integers(1, 2)},
    optional={
        "keep.best": st.integers(0, 2),
        "keep.metric": st.sampled_from(["loss:min", "loss:max"]),
        "keep.every_steps": st.just(40),
        "keep.unscored": st.just("true"),
        "disk.budget": BUDGETS,
        "export": st.sampled_from(["none", "all"]),
        "guard": st.just("true"),
    },
)


def write_runs(root, saves):
    steps = {}
    for serial, ((run, name), kind, loss, then) in enumerate(saves):
        step = steps[run, name] = steps.get((run, name), 0) + 10
        path, save = root / run / name.format(step), save_file_at if name.endswith(".pt") else save_folder_at
        write_run(root / run, f"{step}:{kind}:{loss}", save, name=name, size=UNIT // 4, seed=serial)
        if then in ("read", "guard"):
            tend(root / run, guard=then == "guard")
        elif then == "roll back":
            tend(root / run)
            steps[run, name] = max(0, step - 30) + serial % 9 + 1
        elif then != "nothing" and kind != "torn":
            result = cli(then, path, *(["loss=0.05"] if then == "score" else []))
            assert result.code == 0, result


def flags_for(policy):
    return ["--settle", "0", *(f"--set={name}={value}" for name, value in policy.items())]


def saves_in(root):
    return set(root.glob("*/*step_*"))


def deleted_by_ls(root, policy):
    runs = cli("ls", root, "--json", *flags_for(policy)).json["runs"]
    going = ((run["path"], save) for run in runs for save in run["checkpoints"] if save["plan"] == "delete")
    return {Path(folder, part) for folder, save in going for part in save["parts"] or [save["path"]]}


def work_off(kind, root, policy, finish=None):
    """Run the daemon's engine in this process until it has nothing left to do, and return its last plan."""
    loaded, runner = load_settings(None, {"settle": "0"} | policy, [root], {}), InlineRunner()
    engine = kind(loaded.watch, loaded, runner)
    engine.runner = runner
    if finish:
        engine.finish(finish)
    try:
        settle(engine)
    finally:
        engine.close()
    return engine.plan


def once_in_this_process(root, policy):
    return 5 if is_blocked(work_off(Reconciler, root, policy, Finish.EVERYTHING)) else 0


def once_as_a_command(root, policy):
    return spawn("run", root, "--once", *flags_for(policy)).code


def compare(root, policy, run_once):
    """Return the saves that were deleted."""
    saves, before = saves_in(root), snapshot(root, with_state=True)
    by_ls = deleted_by_ls(root, policy)
    table = cli("run", root, "--once", "--dry-run", *flags_for(policy))
    planned = [deletion.checkpoint for deletion in work_off(DryRun, root, policy).deletions]
    by_daemon = {
        save.candidate.run / name
        for save in planned
        if save.location is not Location.GUARD
        for name in save.candidate.entries
    }
    assert snapshot(root, with_state=True) == before, "a dry run wrote something"

    code = run_once(root, policy)
    deleted = saves - saves_in(root)
    assert by_ls == deleted
    assert by_daemon == deleted
    steps = [int(re.search(r"\d+", save.path)[0]) for save in planned if save.location is not Location.GUARD]
    assert sorted(
        map(int, re.findall(r"^(?!total)\S+ +(\d+) .* delete ", table.out, re.MULTILINE))
    ) == sorted(steps)
    assert table.code == code
    return deleted


@pytest.mark.integration
@pytest.mark.parametrize(
    ("examples", "with_seed"), [(30, 0), pytest.param(1000, 1, marks=pytest.mark.campaign)]
)
def test_a_dry_run_shows_what_is_then_deleted(examples, with_seed):
    with_deletions = set()

    @seed(with_seed)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(SAVES, min_size=4, max_size=14), POLICIES)
    def check(saves, policy):
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as root:
            write_runs(Path(root), saves)
            if compare(Path(root), policy, once_in_this_process):
                with_deletions.add("disk.budget" in policy)

    check()
    assert with_deletions == {False, True}, "the examples must delete something, with a budget and without"


def test_the_command_deletes_the_same(tmp_path):
    kinds = ["good", "nan", "good", "good", "torn", "good", "good"]
    series = [("a", "step_{}.pt"), ("b", "step_{}")]
    write_runs(tmp_path, [Save(one_series, kind, 0.3, "nothing") for kind in kinds for one_series in series])
    policy = {"keep.latest": 1, "disk.budget": f"{26 * UNIT - 4096}B"}
    deleted = compare(tmp_path, policy, once_as_a_command)
    assert deleted and deleted_by_ls(tmp_path, {"keep.latest": 1}), (
        "the budget must spare some of the surplus"
    )


def test_a_dry_run_foresees_that_a_guard_copy_is_replaced(tmp_path):
    write_runs(tmp_path, [Save(("a", "step_{}.pt"), "good", None, then) for then in ("guard", "nothing")])
    policy = {"keep.latest": 1, "guard": "true", "disk.budget": f"{6 * UNIT - 4096}B", "export": "none"}
    compare(tmp_path, policy, once_in_this_process)


def test_a_dry_run_does_not_fail_for_room_that_an_export_will_give_up(tmp_path):
    write_runs(tmp_path, [Save(("a", "step_{}.pt"), "good", None, then) for then in ("nothing", "read")])
    policy = {"keep.latest": 1, "disk.budget": f"{5 * UNIT - 4096}B"}
    assert compare(tmp_path, policy, once_in_this_process) == {tmp_path / "a/step_10.pt"}
    assert not list(tmp_path.glob("a/.ckptd/exports/*"))


def test_the_real_run_replaces_a_guard_copy_before_it_chooses_what_to_delete(tmp_path):
    thens = "nothing", "read", "nothing", "nothing"
    write_runs(tmp_path, [Save(("a", "step_{}.pt"), "good", 0.3, then) for then in thens])
    policy = {"keep.latest": 1, "guard": "true", "disk.budget": f"{7 * UNIT - 4096}B", "export": "none"}
    assert compare(tmp_path, policy, once_in_this_process) == {tmp_path / f"a/step_{n}0.pt" for n in (1, 2)}


def test_two_series_are_not_joined_once_pruning_has_left_them_one_shared_step(tmp_path):
    names = ["step_{}.pt"] * 5 + ["critic_step_{}.pt"] * 4
    write_runs(tmp_path, [Save(("a", name), "good", None, "nothing") for name in names])
    compare(tmp_path, {"keep.latest": 1}, once_in_this_process)
    once_in_this_process(tmp_path, {"keep.latest": 1})
    assert {path.name for path in saves_in(tmp_path)} == {"step_40.pt", "step_50.pt", "critic_step_40.pt"}
