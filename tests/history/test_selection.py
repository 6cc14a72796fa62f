"""The order of a series, and the checkpoints that are chosen from it."""

import pytest
from support.building import NOW, label, labels, series

from ckptd.history.ranking import best
from ckptd.history.selection import (
    by_mtime_if_it_disagrees,
    is_resume_point_known,
    main_series,
    never_finished,
    newest_good,
    resume_point,
)
from ckptd.model.scores import Metric
from ckptd.model.structs import replace


@pytest.mark.parametrize(
    "saves, oldest_first",
    [
        ("100 900 200", "100 900 200"),
        ("900:seq=1 100:seq=1 200:seq=1", "100 200 900"),
        ("100 300 200:restored", "100 200 300"),
        ("200 300 100:restored", "100 200 300"),
        ("100 200 300:restored:at=0", "300 100 200"),
        ("100 200 400:torn 300:restored", "100 200 300 400"),
        ("100 200:quarantined 300", "100 200 300"),
        ("epoch_0.pt:seq=1:step=9 epoch_00.pt:seq=1:step=0", "epoch_00.pt epoch_0.pt"),
        ("epoch_0.pt:seq=1:step=0 epoch_00.pt:seq=1:step=9", "epoch_0.pt epoch_00.pt"),
    ],
)
def test_the_order_is_that_of_writing_and_else_that_of_steps(saves, oldest_first):
    assert labels(reversed(series(saves).checkpoints)) == oldest_first


@pytest.mark.parametrize(
    "saves, superseded",
    [
        ("100 200 300", {}),
        ("100 300 400 200", {"300": "200", "400": "200"}),
        ("100 900 300 200", {"900": "200", "300": "200"}),
        ("100 900 200:nan", {}),
        ("100 900 200:probed", {}),
        ("100 900 200:rejected", {}),
        ("100 900 200:restored", {}),
        ("100 900 200:weights", {}),
        ("800 900:weights 200:weights", {"900": "200"}),
    ],
)
def test_a_good_checkpoint_supersedes_the_higher_steps_before_it(saves, superseded):
    checkpoints = series(saves).checkpoints
    assert {
        label(save): label(save.superseded_by) for save in checkpoints if save.superseded_by
    } == superseded


@pytest.mark.parametrize(
    "saves, resume, newest",
    [
        ("100 200 300:nan 400:torn 500:flip 600:denied 700:probed", "200", "200"),
        ("100 200:rejected 300:quarantined", "100", "100"),
        ("100 900 200", "200", "200"),
        ("100 200:fresh", "200", "200"),
        ("100 200:weights", "100", "200"),
        ("100:weights", None, "100"),
        ("100:nan", None, None),
        ("100:copy 200:nan", "+100", "+100"),
        # A fixed name goes by the step in it, and loses a tie.
        ("100 200 last.ckpt:step=250", "last.ckpt", "last.ckpt"),
        ("100 200 last.ckpt:step=200", "200", "200"),
        ("100 200 last.ckpt:step=100", "200", "200"),
        ("900 last.ckpt:step=950 200", "200", "200"),
        ("last.ckpt:step=200 best.ckpt:step=200", "last.ckpt", "last.ckpt"),
        # Without a step, it must be clearly later.
        ("100:at=0 last.ckpt:at=1", "100", "100"),
        ("100:at=0 last.ckpt:at=3", "last.ckpt", "last.ckpt"),
    ],
)
def test_the_resume_point_and_the_newest_good_checkpoint(saves, resume, newest):
    found = series(saves)
    assert (label(resume_point(found)), label(newest_good(found))) == (resume, newest)


@pytest.mark.parametrize(
    "saves, is_known",
    [
        ("100:unread 200", True),
        ("100 200:unread", False),
        ("100 200:probed", False),
        ("100 200:probed:weights", True),
        ("100 200:probed:rejected", True),
        ("100:nan", True),
    ],
)
def test_the_resume_point_is_known_once_no_unverified_checkpoint_could_replace_it(saves, is_known):
    assert is_resume_point_known(series(saves)) == is_known


@pytest.mark.parametrize(
    "saves, metric, expected",
    [
        ("100:0.5 200:0.2 300:0.9", "loss:min", "200"),
        ("100:0.5 200:0.2 300:0.9", "LOSS:max", "300"),
        ("100:0.5 200:0.5 300", "loss:min", "200"),
        ("100:0.5 200:0.5:weights last.ckpt:0.5", "loss:min", "100"),
        ("100:0.5 200:0.1:nan 300:0.1:rejected 400:0.1:probed", "loss:min", "100"),
        ("100:0.5", "acc:max", None),
    ],
)
def test_the_best_is_the_good_checkpoint_with_the_best_score(saves, metric, expected):
    assert label(best(series(saves), [Metric.parse(metric)])) == expected


def test_the_trainers_metric_ranks_unless_one_is_configured():
    found = series("100:0.2:acc=0.1 200:0.5:acc=0.9 300:0.7", own_metric=Metric.parse("acc:max"))
    assert (label(best(found, [])), label(best(found, [Metric.parse("loss:min")]))) == ("200", "100")


@pytest.mark.parametrize(
    "saves, newest_first",
    [
        ("900:seq=1:at=0 200:seq=1:at=3", "200 900"),
        ("900:seq=1:at=0 200:seq=1:at=2", ""),
        ("100:at=60 200:at=0", ""),  # their order was seen, so the mtimes do not matter
    ],
)
def test_mtimes_are_a_second_opinion_only_for_checkpoints_found_together(saves, newest_first):
    assert labels(by_mtime_if_it_disagrees(series(saves))) == newest_first


@pytest.mark.parametrize(
    "every, expected",
    [
        (["actor_step_1.pt", "critic_step_1.pt"], "actor critic"),
        (["actor_step_1.pt", "critic_step_1.pt:weights"], "actor"),
        (["actor_step_1.pt:weights", "critic_step_1.pt:weights"], "actor critic"),
        (["actor_step_1.pt:weights", "critic_step_1.pt:unread"], "critic"),
        (["actor_step_1.pt", "critic_last.pt"], "actor"),
        (["checkpoint-5.pt", "checkpoint-5-merged.pt"], "checkpoint"),
        (["checkpoint-5.pt", "critic_step_1.pt"], "checkpoint critic"),
    ],
)
def test_the_main_series_is_the_one_that_training_can_resume_from(every, expected):
    assert (
        " ".join(one_series.name for one_series in main_series([series(saves) for saves in every]))
        == expected
    )


@pytest.mark.parametrize(
    "saves, expected",
    [
        ("100:torn", True),
        ("100:torn:fresh", True),
        ("100:torn:quarantined 200:torn", True),
        ("100:torn 200:torn", False),
        ("100:flip", False),
        ("100:torn:rejected", False),
        ("100:nan:quarantined 200:torn", False),
        ("last.ckpt:torn", False),
    ],
)
def test_a_series_never_finished_if_it_has_only_a_first_checkpoint_that_was_cut_short(saves, expected):
    assert never_finished(series(saves)) == expected


def test_a_series_has_finished_a_checkpoint_if_one_has_vanished():
    assert not never_finished(replace(series("100:torn"), vanished=frozenset({NOW})))
