"""The plan for one run: its surplus, its tasks and its problems."""

import math
from pathlib import Path

import pytest
from support.building import NOW, SIZE, START, label, labels, watched

from ckptd.model.structs import replace
from ckptd.planner.reads import SMALL_BYTES
from ckptd.planner.run_plan import plan_run

SMALL, LARGE = f"bytes={SMALL_BYTES}", f"bytes={SMALL_BYTES + 1}"
ARCHIVE = {"latest": 1, "archive__to": "/archive"}


def tasks_of(run, now=NOW):
    """Return the tasks in the order in which they would start."""
    tasks = sorted(plan_run(run, now).tasks, key=lambda task: task.priority)
    return ", ".join(f"{task.kind} {label(task.candidate)}" for task in tasks)


@pytest.mark.parametrize(
    "saves, settings, at_once, when_needed",
    [
        ("100 200 300", {}, "100 200", ""),
        ("100 200 300", {"disk__min_free": "10%"}, "", "100 200"),
        ("100 200 300", {"disk__min_free": "10%", "prune": "always"}, "100 200", ""),
        ("100 200 300", {"prune": "never"}, "", ""),
        ("100 200:guarded 300", {}, "+200 100 200", ""),
        ("100 200:guarded 300", {"disk__min_free": "10%"}, "+200", "100 200"),
        # For room the oldest must go first, so nothing goes that is later than an unread one.
        ("100 200:unread 300 400", {"disk__min_free": "10%"}, "", "100"),
        # Any of these may prove to be the last healthy one.
        ("100 200 300:unread 400 500", {}, "100", "200 400"),
        ("100 200 300:probed 400 500", {}, "100", "200 300 400"),
    ],
)
def test_surplus(saves, settings, at_once, when_needed):
    surplus = plan_run(watched(saves, {"latest": 1} | settings), NOW).surplus
    assert labels(spare.checkpoint for spare in surplus if not spare.waits_for_need) == at_once
    assert labels(spare.checkpoint for spare in surplus if spare.waits_for_need) == when_needed


def test_saves_that_arrive_faster_than_they_are_read_do_not_pile_up():
    run = watched(" ".join(f"{step}:probed" for step in range(1, 20)) + " 20", {"latest": 1})
    surplus = plan_run(replace(run, watched_since=START + 4.5 * 60), NOW).surplus
    assert labels(spare.checkpoint for spare in surplus if not spare.waits_for_need) == "6 7 8 9 10"


@pytest.mark.parametrize(
    "saves, settings, tasks",
    [
        ("100 200:flip 300:torn 400:nan", {}, ""),
        ("100:unread 200:probed", {}, "verify 200, verify 100"),
        ("100:denied 200", {}, "verify 100"),
        ("100:probed:quarantined 200", {}, ""),
        # A large one is probed first. Probes go ahead of verifying, unless no checkpoint is good yet.
        (f"100 200:unread:{LARGE} 300:probed:{LARGE}", {}, "probe 200, verify 300"),
        (f"200:unread:{LARGE} 300:probed:{LARGE}", {}, "verify 300, probe 200"),
        # An old one is probed too, since it may then make room unread.
        (f"1:unread:{SMALL} 2 3 4 5", {"latest": 1}, "probe 1, verify 1"),
        # Of the old ones the oldest goes first, since pruning starts there.
        (
            f"1:unread:{SMALL} 2:unread:{SMALL} 3 4 5:unread 6:unread",
            {},
            "verify 6, verify 5, verify 1, verify 2",
        ),
        # Tiny ones are read at once, since a probe would save nothing.
        ("1:unread 2:unread 3 4 5:unread 6:unread", {"latest": 1}, "verify 6, verify 5, verify 2, verify 1"),
        ("100 200 300:nan", {"guard": True}, "guard 200"),
        ("100 200:guarded", {"guard": True}, ""),
        ("100 200:probed", {"guard": True, "export": "all"}, "guard 100, verify 200, export 100"),
        ("100 200:flip 300", ARCHIVE, "archive 100"),
        ("100:probed 200", ARCHIVE, "verify 100"),
    ],
)
def test_tasks(saves, settings, tasks):
    assert tasks_of(watched(saves, settings)) == tasks


@pytest.mark.parametrize(
    "fields, tasks",
    [
        ({"role": "owner"}, "guard 100, verify 200"),
        ({"role": "observer"}, "verify 200"),
        ({"role": "follower"}, ""),
        ({"state_error": "it cannot be read"}, "verify 200"),
    ],
)
def test_only_an_owner_writes_and_a_follower_does_not_even_read(fields, tasks):
    assert tasks_of(watched("100 200:probed", {"guard": True}, **fields)) == tasks


def test_only_the_two_newest_are_still_read_after_sigterm():
    tasks = plan_run(watched("100:probed 200:probed 300:probed"), NOW).tasks
    assert labels(task.candidate for task in tasks if task.is_urgent) == "300 200"


@pytest.mark.parametrize(
    "scrub, later, tasks", [("1h", 3599, ""), ("1h", 3601, "scrub 200"), ("never", 1e9, "")]
)
def test_kept_good_checkpoints_are_scrubbed_when_due(scrub, later, tasks):
    assert tasks_of(watched("100 200 300:flip", {"latest": 1, "scrub": scrub}), NOW + later) == tasks


@pytest.mark.parametrize(
    "saves, export, exported, tasks, unwanted, expendable",
    [
        ("100:0.1 200:0.5 300:0.3", "newest-and-best", "", "export 300, export 100", "", ""),
        ("100:0.1 200:0.5 300:0.3", "newest-and-best", "100 200", "export 300", "200", "100"),
        ("100:0.1 200:0.5:pinned 300:0.3", "newest-and-best", "100 200", "export 300", "", "200 100"),
        (f"100:0.1 200:0.5 300:probed:{SMALL}", "newest-and-best", "", "verify 300, export 200", "", ""),
        ("100:0.1 200:0.5 300:probed", "newest-and-best", "", "verify 300", "", ""),
        ("100:0.9 200:0.5 300:0.3", "all", "", "export 300, export 200", "", ""),
        ("100:0.9 200:0.5 300:0.3", "all", "100 300", "export 200", "", "300 100"),
        ("100:0.1 200:0.5", "none", "200", "", "200", ""),
    ],
)
def test_exports(saves, export, exported, tasks, unwanted, expendable):
    run = watched(saves, {"latest": 2, "metric": "loss:min", "export": export}, exported=exported)
    plan = plan_run(run, NOW)
    assert (tasks_of(run), labels(plan.unwanted), labels(plan.expendable)) == (tasks, unwanted, expendable)


@pytest.mark.parametrize("info", [{"safetensors": "model.safetensors"}, {"export_bytes": None}])
def test_weights_that_need_no_conversion_or_allow_none_are_not_exported(info):
    assert tasks_of(watched("100", {"export": "all"}, info=info)) == ""


@pytest.mark.parametrize("saves, is_removed", [("100:guarded", True), ("100", False)])
def test_an_unfinished_guard_copy_is_removed_only_while_none_is_being_made(saves, is_removed):
    plan = plan_run(watched(saves, {"guard": True}, unfinished_copies=(Path("/copy"),)), NOW)
    assert [discard.folder for discard in plan.unwanted] == [Path("/copy")] * is_removed


@pytest.mark.parametrize(
    "saves, scrub, now, valid_until",
    [
        ("100 200", "never", NOW, START + 60 + 3600),  # when the series stops being live
        ("100 200", "10m", NOW, NOW + 600),
        ("100 200", "never", NOW + 7200, math.inf),
        ("200 100:restored", "never", NOW + 7200, NOW + 86400),
    ],
)
def test_a_plan_is_valid_until_time_alone_would_change_it(saves, scrub, now, valid_until):
    assert plan_run(watched(saves, {"scrub": scrub}), now).valid_until == valid_until


@pytest.mark.parametrize(
    "saves, expected", [("100 200 300:fresh", "200"), ("100 200 300:probed", "200"), ("100 200 300:nan", "")]
)
def test_what_will_be_surplus_once_the_newest_is_verified_and_settled(saves, expected):
    assert labels(plan_run(watched(saves, {"latest": 1}), NOW).soon_surplus) == expected


@pytest.mark.parametrize(
    "saves, settings, fields, codes",
    [
        ("100 200:probed 300:torn:fresh", {}, {}, ""),
        ("100 200:torn 300:flip 400:nan 500:denied", {}, {}, "unreadable nonfinite corrupt incomplete"),
        ("100 200:flip:rejected 300:flip:quarantined 400:denied:fresh", {}, {}, ""),
        ("100:flip", {}, {}, "corrupt no-good-save"),
        ("100:torn:fresh", {}, {}, ""),
        ("100:0.5", {"metric": "acc:max"}, {}, "metric-missing"),
        ("100:0.5 200:unread", {"metric": "acc:max"}, {}, ""),
        ("100:0.5", {"metric": "acc:max"}, {"score_error": "no such log"}, "scores-unreadable"),
        ("900 200", {}, {}, "rollback"),
        ("900 200 950", {}, {}, ""),
        ("900:seq=1 200:seq=1", {}, {}, "order-unclear"),
        ("100", {"latest": 1}, {"info": {"own_limit": 2}}, "rotation-competes"),
        ("100", {"latest": 1}, {"info": {"own_limit": 2}, "role": "follower"}, ""),
        ("100", {"latest": 1, "guard": True}, {"info": {"own_limit": 2}}, ""),
        ("100", {}, {"info": {"own_limit": 2}}, ""),
        ("100", {}, {"state_error": "it cannot be read"}, "state-unusable"),
        ("100", {}, {"damaged_annotations": (Path("/note"),)}, "note-damaged"),
    ],
)
def test_problems(saves, settings, fields, codes):
    assert (
        " ".join(problem.code for problem in plan_run(watched(saves, settings, **fields), NOW).problems)
        == codes
    )


@pytest.mark.parametrize(
    "saves, content, is_stale",
    [("100 200", "200", False), ("100 200", "100", True), ("100 200:fresh", "100", False)],
)
def test_a_tracker_file_must_name_the_resume_point_once_all_has_settled(saves, content, is_stale):
    run = watched(saves, info={"layout": "megatron"}, pointers={"latest_checkpointed_iteration.txt": content})
    assert [problem.code for problem in plan_run(run, NOW).problems] == ["tracker-stale"] * is_stale


def test_the_status_of_a_run():
    run = watched("100:0.1 200:0.5 300:flip:quarantined 400:probed", {"metric": "loss:min"})
    status = plan_run(run, NOW).status
    assert (label(status.resume), label(status.best), status.backlog, status.bytes) == (
        "200",
        "100",
        1,
        4 * SIZE,
    )
    assert status.states == {"good": 2, "quarantined": 1, "unverified": 1}


def test_a_checkpoint_known_to_be_restored_does_not_make_the_order_unclear():
    assert plan_run(watched("200:at=0 100:restored:at=600"), NOW).problems == ()


@pytest.mark.parametrize(
    "saves, role, is_ready",
    [
        ("100:unread 200", "owner", True),
        ("100 200:unread", "owner", False),
        ("100 200:unread", "follower", True),
    ],
)
def test_a_run_is_ready_once_its_resume_point_is_known(saves, role, is_ready):
    assert plan_run(watched(saves, role=role), NOW).is_ready == is_ready


@pytest.mark.parametrize("later, is_live", [(0, True), (7200, False)])
def test_the_status_says_whether_a_series_is_live(later, is_live):
    assert plan_run(watched("100 200"), NOW + later).status.series[0].live == is_live


@pytest.mark.parametrize("saves, kinds", [("100", set()), ("100 200", {"delete", "lock"})])
def test_a_deletion_and_its_lock_count_as_work(saves, kinds):
    assert {task.kind for task in plan_run(watched(saves, {"latest": 1}), NOW).work} == kinds


@pytest.mark.parametrize(
    "saves, settings, score_error, surplus",
    [
        ("100:0.1 200:0.5 300:0.3", {"metric": "loss:min"}, None, "200"),
        ("100:0.1 200:0.5 300:0.3", {"metric": "loss:min"}, "no such log", ""),
        ("100:0.1 200:0.5 300:0.3", {"metric": "acc:max"}, None, ""),
        ("100:0.1 200:0.5 300:0.3", {"best": 1}, None, ""),
        ("100 200 300", {"metric": "loss:min", "scores": "log.csv"}, None, ""),
    ],
)
def test_nothing_is_surplus_while_the_best_is_unknown(saves, settings, score_error, surplus):
    plan = plan_run(watched(saves, {"latest": 1} | settings, score_error=score_error), NOW)
    assert labels(spare.checkpoint for spare in plan.surplus) == surplus
