"""The keep rules and the safeguards together."""

import itertools

import pytest
from support.building import NOW, label, labels, policy, series

from ckptd.model.reasons import Why
from ckptd.retention.guard_copies import keep_duplicates, resume_points, worth_guarding
from ckptd.retention.keep_set import reasons_to_keep, to_archive, why_surplus
from ckptd.retention.safeguards import RESTORED_KEPT_S


def kept(found, rules, because=None, now=NOW):
    """Return those kept for one kind of reason or else for any, oldest first, and duplicates last."""
    reasons = reasons_to_keep(found, rules, now)
    for copy, reason in keep_duplicates(found, worth_guarding(found, (), rules, reasons, now), rules, now):
        reasons[copy.key].append(reason)
    every = (*reversed(found.checkpoints), *reversed(found.duplicates))
    return labels(save for save in every if any(because in (None, r.code) for r in reasons[save.key]))


@pytest.mark.parametrize(
    "saves, settings, survivors",
    [
        ("100 200:nan 300", {}, "100 200 300"),
        ("100:0.1 200:0.5 300:0.3", {"metric": "loss:min"}, "100 200 300"),
        ("100:0.1 200:0.5 300:0.3", {"metric": "loss:min", "latest": 1}, "100 300"),
        ("100 200 300 400 500", {"keep__every_steps": 200}, "200 400 500"),
        ("100 200:flip 300 400", {"latest": 2}, "300 400"),
        ("100 200 300:nan 400:nan 500:nan", {"latest": 1}, "200 300 500"),
        ("100 200:rejected 300:flip:quarantined 400", {"latest": 1}, "400"),
        ("100:probed 200", {"latest": 1}, "200"),
        ("100 200 300", {"latest": 1, "best": 1, "metric": "loss:min"}, "300"),
        ("100 200:untested", {"latest": 1, "prune_untested": "Generic"}, "200"),
    ],
)
def test_survivors(saves, settings, survivors):
    assert kept(series(saves), policy(**settings)) == survivors


@pytest.mark.parametrize(
    "because, saves, expected",
    [
        (Why.RESUME_POINT, "100 200 300:weights 400:nan", "200"),
        (Why.NEWEST_GOOD, "100 200 300:weights 400:nan", "300"),
        (Why.NEWEST_GOOD, "100 200", ""),
        (Why.HELD, "100:pinned 200:flip:pinned 300 400", "100 200"),
        (Why.FIXED_NAME, "best.ckpt:flip 100 200", "best.ckpt"),
        (Why.FIXED_NAME, "best.ckpt:flip:quarantined 100 200", ""),
        (Why.RESTORED, "200 300 100:restored", "100"),
        (Why.UNTESTED_LAYOUT, "100 200:untested 300", "100 200 300"),
        (Why.NOT_READ, "100:unread 200:probed 300", "100"),
        (Why.UNREADABLE, "100:denied 200:flip 300", "100"),
        (Why.UNSETTLED, "100:fresh 200:torn:fresh 300", "100 200"),
        (Why.UNSETTLED, "100:flip 200:fresh", "100 200"),
        (Why.NO_GOOD_CHECKPOINT, "100:flip 200:torn 300:probed 400:rejected", "100 200 300 400"),
        (Why.DAMAGE_EVIDENCE, "100 200:flip 300:flip", "300"),
        (Why.DAMAGE_EVIDENCE, "100 200:rejected", "200"),
        (Why.DAMAGE_EVIDENCE, "100 200:flip last.ckpt", "200"),
        (Why.DAMAGE_EVIDENCE, "100 200:nan 300:nan 400", "200"),
        (Why.DAMAGE_EVIDENCE, "100:probed 200 300:probed 400:nan 500", "300 400"),
        (Why.DAMAGE_EVIDENCE, "100 200:fewer 300:fewer", "200 300"),
        (Why.LAST_FULL, "100 200 300:fewer 400:fewer 500:fewer", "200"),
        (Why.LAST_FULL, "100 200:released 300:fewer 400:fewer 500:fewer", ""),
        (Why.SUPERSEDED, "100 800 900 200", "900"),
        (Why.SUPERSEDED, "100 800 900 200 899", "900"),
        (Why.SUPERSEDED, "100 800 900 200 901", ""),
        (Why.SUPERSEDED, "100 800 900 200 901:fresh", "900"),
        (Why.SUPERSEDED, "100 800 900 200 901:weights", "900"),
        (Why.SUPERSEDED, "100 800 900:rejected 200", "800"),
        (Why.SUPERSEDED, "900 400 500 200", "900 500"),
    ],
)
def test_safeguards(because, saves, expected):
    assert kept(series(saves), policy(latest=1), because) == expected


def test_the_best_that_the_trainer_recorded_is_kept():
    assert kept(series("100 200 300", own_best=("step_100.pt",)), policy(latest=1)) == "100 300"


@pytest.mark.parametrize("later, survivors", [(RESTORED_KEPT_S - 1, "100 200"), (RESTORED_KEPT_S, "200")])
def test_a_restored_checkpoint_is_kept_for_a_day(later, survivors):
    assert kept(series("200:at=60 100:restored:at=0"), policy(latest=1), now=NOW + later) == survivors


@pytest.mark.parametrize(
    "saves, survivors",
    [
        ("model_100.pt model_200.pt", "model_100.pt model_200.pt"),
        ("model_100.pt:step=7 model_200.pt:step=200", "model_100.pt model_200.pt"),
        ("model_100.pt:step=99 model_200.pt:step=200", "model_200.pt"),
    ],
)
def test_a_bare_number_is_pruned_only_if_the_contents_call_it_a_step(saves, survivors):
    assert kept(series(saves), policy(latest=1)) == survivors


def test_adding_a_rule_loses_no_checkpoint():
    found = series("100:0.4 200:0.1:weights 300:nan 400 900:0.2 500:0.6 600:0.7 700:0.9 800:probed")
    every = {"latest": 2, "best": 2, "keep__every_steps": 400, "keep__every": "5m", "keep__within": "2m"}
    for one, other in itertools.permutations(every, 2):
        rules = {"metric": "loss:min", one: every[one]}
        before, after = kept(found, policy(**rules)), kept(found, policy(**rules, **{other: every[other]}))
        assert set(before.split()) <= set(after.split()), (one, other)


@pytest.mark.parametrize(
    "saves, expected",
    [
        ("100 200", "200"),
        ("100 200 300:fresh", "300 200"),
        ("100 200:weights 300:nan", "100"),
        ("100:weights 200:weights", "200"),
        ("best.ckpt:step=100 100 200", "200 best.ckpt"),
        ("100:copy 200:nan", ""),
    ],
)
def test_which_checkpoints_get_a_guard_copy(saves, expected):
    assert labels(resume_points(series(saves))) == expected


@pytest.mark.parametrize(
    "saves, settings, copies",
    [
        ("100:guarded 200", {"guard": True}, "+100"),
        ("100:guarded 200:guarded", {"guard": True}, "+200"),
        ("100:guarded 200:guarded:fresh", {"guard": True}, "+100 +200"),
        ("100:copy 200:nan", {"guard": True}, "+100"),
        ("100:copy 200:guarded:fresh", {"guard": True}, "+100 +200"),
        ("100:copy 200:guarded", {"guard": True}, "+200"),
        ("100:copy 200:guarded:weights", {"guard": True}, "+100 +200"),
        ("900:copy:flip 200:guarded", {"guard": True}, "+200"),
        ("100:copy 200:guarded", {"latest": 1}, ""),
        ("100 200:copy", {"latest": 1}, "+200"),
        ("100:copy 200:guarded", {}, "+100 +200"),
    ],
)
def test_a_guard_copy_stays_until_a_later_checkpoint_can_replace_it(saves, settings, copies):
    assert kept(series(saves), policy(**settings), Why.GUARD_COPY) == copies


@pytest.mark.parametrize(
    "saves, settings, text",
    [
        ("100 200", {}, "no rule keeps it"),
        ("100 200", {"keep__every_steps": 200}, "no rule keeps it"),
        ("100 200", {"metric": "loss:min"}, "no rule keeps it; it has no score"),
        ("100:flip 200", {}, "corrupt, and not among the newest"),
        ("100:rejected 200", {}, "rejected, and not among the newest"),
        ("300 200 400", {}, "superseded by step_200.pt"),
        ("100:copy 200", {}, "its guard copy is no longer needed"),
    ],
)
def test_why_the_oldest_is_surplus(saves, settings, text):
    assert why_surplus(series(saves).checkpoints[-1], policy(latest=1, **settings).keep) == text


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"archive__to": None}, set()),
        ({}, {"100", "200", "300"}),
        ({"archive__every_steps": 200}, {"200"}),
        ({"archive__best": 1}, {"100"}),
        ({"archive__best": 1, "archive__every_steps": 300}, {"100", "300"}),
    ],
)
def test_which_checkpoints_must_be_archived_before_they_go(settings, expected):
    found = series("100:0.2 200:0.5 300:0.4:probed 400:0.1:nan 600:0.1:rejected")
    rules = policy(**{"metric": "loss:min", "archive__to": "/archive"} | settings)
    assert set(map(label, to_archive(found, rules))) == expected
