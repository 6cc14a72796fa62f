"""The plan for a disk. Each checkpoint takes 1000 bytes, so that much is reserved for each live series."""

import pytest
from support.building import NOW, ROOT, labels, volume, watched

from ckptd.model.problems import Problem
from ckptd.planner.attempts import Attempts, Backoff, lock_id
from ckptd.planner.inputs import Stall
from ckptd.planner.plan import make_plan
from ckptd.planner.report import build_report, is_blocked

FLOOR = {"latest": 1, "disk__min_free": "5kB"}
MINUTE = Backoff(60, 60)
FAILURE = Problem(code="failed", path="", message="", fix="")


def plan_of(snapshot, attempts=None, running=(), now=NOW, previous=None):
    return make_plan(snapshot, attempts or Attempts(), running, now, previous)


def deleted(plan):
    return labels(deletion.checkpoint for deletion in plan.deletions)


def due(plan):
    return labels(deletion.checkpoint for deletion in plan.disks[0].due_deletions)


def problems(plan):
    return " ".join(problem.code for problem in build_report(plan).problems)


@pytest.mark.parametrize(
    "saves, free, deletions, missing, codes",
    [
        ("100 200 300", 6000, "", 0, ""),
        ("100 200 300", 5999, "100", 0, ""),
        ("100 200 300", 4000, "100 200", 0, ""),
        ("100 200 300", 3500, "100 200", 500, "disk-blocked"),
        ("100:pinned 200 300", 5999, "200", 0, ""),
        # Room that will come free once checkpoints have settled or been verified is not missing.
        ("100 200 300:fresh", 4000, "100", 0, ""),
        ("100 200:probed 300:probed", 4000, "", 0, ""),
        ("100 200:probed 300:probed 400:probed", 4000, "", 0, "backlog"),
    ],
)
def test_surplus_is_deleted_for_the_threshold_and_the_next_save(saves, free, deletions, missing, codes):
    plan = plan_of(volume(watched(saves, FLOOR), free=free))
    assert (deleted(plan), plan.disks[0].missing.bytes, problems(plan)) == (deletions, missing, codes)
    assert is_blocked(plan) == bool(missing)


@pytest.mark.parametrize("later, reserve", [(0, 4000), (7200, 3000), (2 * 86400, 0)])
def test_room_is_reserved_for_each_series_while_it_is_live(later, reserve):
    runs = watched("100 200", run="a"), watched("100:bytes=3000", run="b")
    assert plan_of(volume(*runs), now=NOW + later).disks[0].reserve.bytes == reserve


@pytest.mark.parametrize("role, codes", [("observer", "disk-blocked"), ("follower", "")])
def test_only_the_owner_deletes_and_a_follower_relies_on_it(role, codes):
    plan = plan_of(volume(watched("100 200", FLOOR, role=role), free=5000))
    assert (deleted(plan), problems(plan)) == ("", codes)


def test_a_pause_file_stops_deletion_in_its_run_alone():
    runs = watched("1 2", {"latest": 1}, run="a"), watched("100 200", {"latest": 1}, run="b")
    assert deleted(plan_of(volume(*runs, paused={ROOT / "a": ROOT / "a/.ckptd-pause"}))) == "100"


@pytest.mark.parametrize(
    "free, later, deletions, codes",
    [(5000, 0, "", "space-not-returned"), (5000, 60, "100", ""), (5250, 0, "100", "")],
)
def test_after_a_deletion_that_freed_nothing_the_next_waits_for_the_space_or_the_time(
    free, later, deletions, codes
):
    stall = Stall(promised=1000, free_plus_checkpoint_bytes=8000, pause=60, until=NOW + 60)
    plan = plan_of(volume(watched("100 200", FLOOR), free=free, stall=stall), now=NOW + later)
    assert (deleted(plan), problems(plan)) == (deletions, codes)


@pytest.mark.parametrize(
    "saves, settings, free, deletions, tasks",
    [
        ("100 200", {"export": "all"}, 6300, "", ["export"]),
        ("100 200", {"export": "all"}, 6299, "", []),  # no save is deleted for an export
        # A guard copy may go below the threshold, but not into the room for the next save.
        ("last.ckpt", {"guard": True}, 2000, "", ["guard"]),
        ("last.ckpt", {"guard": True}, 1999, "", []),
        ("100", {"guard": True}, 0, "", ["guard"]),  # hard links need no room
        ("100:probed", {}, 0, "", ["verify"]),
    ],
)
def test_a_copy_starts_only_once_there_is_room_for_it(saves, settings, free, deletions, tasks):
    plan = plan_of(volume(watched(saves, FLOOR | settings), free=free))
    assert (deleted(plan), [task.kind for task in plan.tasks]) == (deletions, tasks)


@pytest.mark.parametrize("free, later, tasks", [(6600, 60, 1), (6599, 60, 0), (6600, 59, 0)])
def test_an_export_that_was_dropped_is_made_again_after_a_pause_and_with_room_to_spare(free, later, tasks):
    settings, attempts = FLOOR | {"export": "all"}, Attempts()
    (task,) = plan_of(volume(watched("200", settings), free=6300)).tasks
    attempts.record(task.id, NOW, MINUTE, succeeded=True)
    attempts.forget_unless(plan_of(volume(watched("200", settings, exported="200"))).wants)
    plan = plan_of(volume(watched("200", settings), free=free), attempts, now=NOW + later)
    assert len(plan.tasks) == tasks


@pytest.mark.parametrize(
    "saves, free, discards", [("200", 6000, ""), ("200", 5999, "200"), ("100 200", 5999, "200")]
)
def test_a_wanted_export_is_dropped_before_any_save(saves, free, discards):
    plan = plan_of(volume(watched(saves, FLOOR | {"export": "all"}, exported="200"), free=free))
    assert (labels(plan.disks[0].discards), deleted(plan)) == (discards, "")


@pytest.mark.parametrize(
    "outcome, planned, due_now",
    [(None, "100", ""), ({"succeeded": True}, "100", "100"), ({"problem": FAILURE}, "150", "150")],
)
def test_a_deletion_waits_for_its_archive_and_other_surplus_pays_if_that_fails(outcome, planned, due_now):
    settings = FLOOR | {"archive__to": "/archive", "archive__every_steps": 100}
    snapshot, attempts = volume(watched("100 150 250", settings), free=5000), Attempts()
    (archive,) = plan_of(snapshot).tasks
    if outcome:
        attempts.record(archive.id, NOW, MINUTE, **outcome)
    plan = plan_of(snapshot, attempts)
    assert (deleted(plan), due(plan)) == (planned, due_now)


@pytest.mark.parametrize(
    "failed, later, expected",
    [("deletion", 59, "200"), ("deletion", 60, "100"), ("lock", 59, ""), ("lock", 60, "100")],
)
def test_a_failed_deletion_is_passed_over_until_it_is_due_again(failed, later, expected):
    snapshot, attempts = volume(watched("100 200 300", FLOOR), free=5000), Attempts()
    (first,) = plan_of(snapshot).deletions
    work = lock_id(ROOT / "run") if failed == "lock" else first.surplus.deletion_id
    attempts.record(work, NOW, MINUTE, problem=FAILURE)
    assert due(plan_of(snapshot, attempts, now=NOW + later)) == expected


def test_a_task_that_is_running_or_pausing_is_still_wanted_but_does_not_start():
    snapshot, attempts = volume(watched("100:probed")), Attempts()
    (task,) = plan_of(snapshot).tasks
    attempts.record(task.id, NOW, MINUTE)
    for plan in (plan_of(snapshot, running={task.id}), plan_of(snapshot, attempts)):
        assert plan.tasks == [] and plan.wants(task.id)
    assert plan_of(snapshot, attempts, now=NOW + 60).tasks == [task]
    assert not plan_of(volume(watched("100:probed:bytes=5"))).wants(task.id)


@pytest.mark.parametrize("failures, pause", [(1, 5), (2, 10), (4, 40), (5, 60), (2000, 60)])
def test_the_pause_doubles_with_each_attempt_up_to_a_limit(failures, pause):
    attempts, work = Attempts(), lock_id(ROOT)
    for _ in range(failures):
        attempts.record(work, NOW, Backoff(5.0, 60.0))
    assert not attempts.is_due(work, NOW + pause - 1) and attempts.is_due(work, NOW + pause)


def test_a_runs_plan_is_reused_until_the_run_changes_or_the_plan_expires():
    run = watched("100", {"scrub": "10m"})
    first = plan_of(volume(run))

    def is_reused(snapshot):
        return plan_of(snapshot, previous=first).runs[ROOT / "run"] is first.runs[ROOT / "run"]

    assert is_reused(volume(run, scanned_at=NOW + 600))
    assert not is_reused(volume(run, scanned_at=NOW + 601))
    assert not is_reused(volume(watched("100 200", {"scrub": "10m"})))


@pytest.mark.parametrize(
    "settings, free, reclaimable, next_save_fits, full_in_s",
    [({}, 3000, 0, True, 180), ({}, 999, 0, False, 60), (FLOOR, 9000, 2000, True, None)],
)
def test_the_status_of_a_disk(settings, free, reclaimable, next_save_fits, full_in_s):
    (status,) = build_report(plan_of(volume(watched("100 200 300", settings), free=free))).volumes
    assert (status.reclaimable, status.next_save_fits, status.full_in_s) == (
        reclaimable,
        next_save_fits,
        full_in_s,
    )


@pytest.mark.parametrize("free, tasks, codes", [(2000, ["guard"], ""), (1999, [], "guard-failed")])
def test_a_guard_copy_that_does_not_fit_is_a_problem(free, tasks, codes):
    plan = plan_of(volume(watched("last.ckpt", {"guard": True}), free=free))
    assert ([task.kind for task in plan.tasks], problems(plan)) == (tasks, codes)
