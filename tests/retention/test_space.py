"""How much room is needed, which surplus is deleted for it, and how fast a series grows."""

import pytest
from support.building import SIZE, START, label, labels, policy, series, usage

from ckptd.retention.forecast import lasting_growth, once_settled
from ckptd.retention.space import Amount, Surplus, plan_space, save_rate, space_needed


def surplus(saves, run="run", waits=True):
    return [Surplus(save, waits_for_need=waits) for save in reversed(series(saves, run).checkpoints)]


def deleted(plan):
    return labels(deletion.checkpoint for deletion in plan.deletions)


@pytest.mark.parametrize(
    "settings, disk, needed",
    [
        ({}, {"free": 400}, (600, 0)),
        ({}, {"free": 5000}, (-4000, 0)),
        ({"disk__min_free": "5kB"}, {"free": 5000}, (1000, 0)),
        ({"disk__min_free": "10%"}, {"free": 5000}, (6000, 0)),
        ({"disk__budget": "3kB"}, {"free": 5000, "used_by_runs": 2500}, (500, 0)),
        ({"disk__budget": "3kB", "disk__min_free": "6kB"}, {"free": 5000, "used_by_runs": 2500}, (2000, 0)),
        ({"disk__min_free_inodes": "10%"}, {"free": 1000, "free_inodes": 7, "total_inodes": 100}, (0, 5)),
        ({"disk__min_free_inodes": "10"}, {"free": 1000}, (0, 0)),  # the filesystem counts no inodes
    ],
)
def test_the_room_needed_is_the_strictest_threshold_plus_the_next_save(settings, disk, needed):
    assert space_needed(policy(**settings).disk, usage(**disk), reserve=Amount(1000, 2)) == needed


@pytest.mark.parametrize(
    "saves, needed, expected, missing_bytes",
    [
        ("100 200 300", (0, 0), "", 0),
        ("100 200 300", (1000, 0), "100", 0),
        ("100 200 300", (1001, 0), "100 200", -999),
        ("100 200 300", (5000, 0), "100 200 300", 2000),
        ("100 200 300", (0, 2), "100 200", -2000),
        ("100 200:flip 300:rejected", (2000, 0), "200 300", 0),
        ("900 200", (1, 0), "900", -999),
        # A file's blocks come free with its last hard link.
        ("100:links=2 200", (1000, 0), "200", 0),
        ("100:links=2 200:links=2 300", (1000, 0), "100 200", 0),
    ],
)
def test_bad_checkpoints_go_first_and_then_the_oldest_until_there_is_room(
    saves, needed, expected, missing_bytes
):
    plan = plan_space(surplus(saves), Amount(*needed))
    assert (deleted(plan), plan.missing.bytes) == (expected, missing_bytes)


def test_surplus_that_does_not_wait_always_goes_and_counts_towards_the_room():
    both = [*surplus("100 200"), *surplus("1 2:links=2", waits=False)]
    assert deleted(plan_space(both, Amount(-5000))) == "1 2"
    assert deleted(plan_space(both, Amount(2000))) == "1 2 100"


def test_the_run_with_the_most_surplus_pays_first():
    both = [*surplus("1:bytes=1500", run="a"), *surplus("100 200 300", run="b")]
    assert deleted(plan_space(both, Amount(10_000))) == "100 200 1 300"


@pytest.mark.parametrize(
    "saves, size, interval, live_until",
    [
        ("100", SIZE, None, 86400),
        ("100 200:bytes=3000 300", 3000, 60, 120 + 3600),
        ("1:bytes=9000 2 3 4 5", SIZE, 60, 240 + 3600),
        ("1:at=0 2:at=100 3:at=200 4:at=1700", SIZE, 100, 1700 + 3 * 1500),
        ("100 200 last.ckpt:bytes=500", SIZE + 500, 60, 120 + 3600),
        ("100 200 300:torn:fresh:bytes=400", SIZE - 400, 60, 120 + 3600),
        ("100 200 300:torn:bytes=400", SIZE, 60, 120 + 3600),
    ],
)
def test_the_next_save_is_estimated_from_the_recent_whole_ones(saves, size, interval, live_until):
    rate = save_rate(series(saves))
    assert (rate.next_save.bytes, rate.interval, rate.live_until - START) == (size, interval, live_until)


def test_nothing_is_estimated_without_a_whole_checkpoint_in_the_run():
    assert save_rate(series("100:copy 200:torn")) is None


@pytest.mark.parametrize(
    "settings, share",
    [
        ({}, 1),
        ({"latest": 2}, 0),
        ({"latest": 2, "prune": "never"}, 1),
        ({"keep__every_steps": 400}, 0.25),
        ({"keep__every": "10m"}, 0.1),
        ({"keep__every": "10m", "keep__every_steps": 400}, 0.35),
        ({"keep__every_steps": 10}, 1),
    ],
)
def test_a_series_grows_by_the_share_of_its_saves_that_is_kept_for_ever(settings, share):
    found = series("100 200 300")
    assert lasting_growth(found, save_rate(found), policy(**settings)) == pytest.approx(share * SIZE / 60)


@pytest.mark.parametrize("and_verified, expected", [(False, {"100"}), (True, {"100", "200"})])
def test_a_preview_assumes_that_nothing_more_goes_wrong(and_verified, expected):
    preview = once_settled(series("100:fresh 200:probed:fresh 300:nan:fresh"), and_verified)
    assert {label(save) for save in preview.checkpoints if save.is_verified_and_settled} == expected
