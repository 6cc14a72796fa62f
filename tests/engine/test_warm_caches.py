"""An engine that has been running must plan exactly as one that has just started."""

import contextlib
import shutil

import pytest
from support.driving import cli, reconciler_of, settle
from support.saves import flip_bit, save_file_at, write_run

from ckptd.engine.dry_run import DryRun


def outline(plan):
    """Return all that a plan has decided, as values that can be compared."""
    runs = {}
    for path, run in plan.runs.items():
        checkpoints = [
            (save.key, save.state, save.findings, save.metrics, save.superseded_by, run.reasons[save.key])
            for series in run.snapshot.series
            for save in (*series.checkpoints, *series.duplicates)
        ]
        runs[path] = checkpoints, run.work, run.problems, run.unwanted, run.expendable
    return runs


def command(*arguments):
    result = cli(*arguments)
    assert result.code == 0, result.err


def changes(run):
    """Change the run, and yield a name after each change."""
    write_run(run, "10:0.5 20:0.2 30:0.4")
    yield "the first checkpoints"
    command("pin", run / "step_30.pt")
    yield "a pin"
    write_run(run, "40:0.6 50:0.7")
    yield "more checkpoints"
    write_run(run, "60:nan 70:torn")
    yield "damaged checkpoints"
    save_file_at(run, 70, 0.8)
    yield "a checkpoint that is saved again"
    (run / "favourite").symlink_to("step_50.pt")
    yield "a symlink"
    command("score", run / "step_50.pt", "loss=0.1")
    yield "a score"
    command("reject", run / "step_70.pt")
    yield "a rejection"
    command("accept", run / "step_70.pt")
    yield "an acceptance"
    save_file_at(run, 35, 0.9)
    yield "a rollback"
    save_file_at(run, 38, name="last.ckpt")
    yield "a fixed name"
    flip_bit(run / "step_35.pt")
    yield "damage to a verified checkpoint"
    command("unpin", run / "step_30.pt")
    yield "the end of the pin"
    (run / "favourite").unlink()
    yield "the end of the symlink"
    (run / "step_50.pt").unlink()
    yield "a deletion by someone else"
    write_run(run.parent / "other", "1:0.5 2:0.4")
    yield "a second run"
    shutil.rmtree(run.parent / "other")
    yield "the end of the second run"


@pytest.mark.integration
@pytest.mark.parametrize("flags", [{"prune": "never"}, {"guard": True}], ids=["only-planning", "pruning"])
@pytest.mark.parametrize("scan", ["full", "hinted"])
def test_the_plan_after_each_change_is_that_of_a_fresh_engine(run, flags, scan):
    run.mkdir(parents=True)
    flags = {"latest": 2, "metric": "loss:min"} | flags
    with contextlib.closing(reconciler_of(run.parent, **flags)) as warm:
        before = None
        for change in changes(run):
            settle(warm, [None] if scan == "full" else [run, run.parent / "other"])
            # A dry run plans as the owner would, so it can run beside the engine that has the lock.
            fresh = reconciler_of(run.parent, kind=DryRun, **flags)
            settle(fresh)
            assert outline(warm.plan) == outline(fresh.plan), f"after {change}"
            assert outline(warm.plan) != before, f"{change} had no effect on the plan"
            before = outline(warm.plan)
