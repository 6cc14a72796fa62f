"""Each keep rule by itself: the checkpoints go in, and those that it keeps come out, oldest first."""

import pytest
from support.building import label, labels, policy, series

from ckptd.retention import rules


def kept_by(rule, saves, **settings):
    found = series(saves)
    kept = dict(rule(found, policy(**settings).keep))
    return labels(save for save in reversed(found.checkpoints) if save in kept)


@pytest.mark.parametrize(
    "saves, count, kept",
    [
        ("100 200 300", 2, "200 300"),
        ("100 200", 5, "100 200"),
        ("100 200 300", None, "300"),
        ("100 200 300:nan 400:torn 500:rejected 600:quarantined", 2, "100 200"),
        ("100 200 last.ckpt:step=300", 1, "200"),
        # Only a verified and settled checkpoint pushes another out.
        ("100 200 300:probed 400:unread", 1, "200 300 400"),
        ("100 200 300:fresh", 1, "200 300"),
        # Slots are filled once more among the resumable ones.
        ("100 200 300:weights 400:weights", 1, "200 400"),
        ("100 200 300 400:weights", 2, "200 300 400"),
        # After a rollback, only the current branch counts.
        ("100 800 900 200", 2, "100 200"),
        ("100 800 900 200:probed", 2, "100 800 900 200"),
        # Steps and mtimes disagree, so the latest by each are kept.
        ("100:seq=1 900:seq=1 200:seq=1", 1, "200 900"),
    ],
)
def test_latest(saves, count, kept):
    assert kept_by(rules.keep_latest, saves, latest=count) == kept


@pytest.mark.parametrize(
    "saves, settings, kept",
    [
        ("100:0.3 200:0.1 300:0.2", {}, "200"),
        ("100:0.3 200:0.1 300:0.2", {"best": 2}, "200 300"),
        ("100:0.3 200:0.1 300:0.2", {"best": 0}, ""),
        ("100:0.3 200:0.1 300:0.2", {"metric": "loss:max"}, "100"),
        ("100:0.1 200:0.1 300", {}, "200"),
        ("100:0.3 200:0.1:nan 300:0.1:rejected", {}, "100"),
        ("100:0.3 200:0.1:probed 300:0.5:probed", {}, "100 200"),
        ("100:0.3 200:0.1:fewer", {}, "100 200"),
        ("100:0.3 200:0.1:weights 300:0.2:weights", {}, "100 200"),
        ("100:0.3 best.ckpt:0.1", {}, "100"),
        ("900:0.1 200:0.5", {}, "900"),
        ("100:0.1:acc=0.1 200:0.5:acc=0.9 300:0.3:acc=0.5", {"metric": "loss:min,acc:max"}, "100 200"),
    ],
)
def test_best(saves, settings, kept):
    assert kept_by(rules.keep_best, saves, **{"metric": "loss:min"} | settings) == kept


@pytest.mark.parametrize(
    "saves, kept",
    [
        ("0 100 200 300 400", "0 200 400"),
        ("200:nan 400:probed 600:rejected", "400"),
        ("epoch_100.pt epoch_200.pt", "epoch_200.pt"),
        ("100 last.ckpt:step=200", ""),
    ],
)
def test_every_steps(saves, kept):
    assert kept_by(rules.keep_every_steps, saves, keep__every_steps=200) == kept


@pytest.mark.parametrize(
    "saves, kept",
    [
        ("1:at=0 2:at=599 3:at=600 4:at=700", "1 3"),
        ("1:at=590 2:at=610", "1 2"),
        ("1:nan 2 3", "2"),
        ("1:probed 2 3", "1 2"),
        ("1:weights 2 3", "1 2"),
    ],
)
def test_every_period(saves, kept):
    assert kept_by(rules.keep_one_per_period, saves, keep__every="10m") == kept


@pytest.mark.parametrize(
    "saves, kept",
    [
        ("1:at=0 2:at=1 3:at=121", "2 3"),
        ("1:at=0 2:at=100 3:nan:at=900", "1 2"),
        ("1:at=0 2:at=100 3:fresh:at=900", "1 2 3"),
        ("1:at=0 2:at=100 3:weights:at=900", "1 2 3"),
        ("1:weights:at=0 2:weights:at=900", "2"),
        ("1:probed:at=0 2:probed:at=900", "1 2"),
    ],
)
def test_within(saves, kept):
    assert kept_by(rules.keep_within, saves, keep__within="2m") == kept


@pytest.mark.parametrize(
    "saves, metric, kept",
    [
        ("100:0.5 200 300:nan", "loss:min", "200"),
        ("100:0.5 200:acc=0.5", "loss:min", "200"),
        ("100:0.5:acc=0.5 200:0.5", "loss:min,acc:max", "200"),
        ("100:0.5 200", None, "200"),
    ],
)
def test_unscored(saves, metric, kept):
    assert kept_by(rules.keep_unscored, saves, keep__unscored=True, metric=metric) == kept


@pytest.mark.parametrize(
    "saves, texts",
    [
        ("100 200:weights", {"200": "latest 1 of 1", "100": "latest resumable 1 of 1"}),
        ("100 200:probed", {"200": "may be among the latest", "100": "latest 1 of 1"}),
        (
            "100 200:fresh",
            {"200": "latest 1 of 1", "100": "latest until the next save is verified and finished"},
        ),
    ],
)
def test_a_reason_says_which_slot_a_checkpoint_has(saves, texts):
    kept = rules.keep_latest(series(saves), policy(latest=1).keep)
    assert {label(save): reason.text for save, reason in kept} == texts


@pytest.mark.parametrize(
    "metric, texts",
    [("loss:min", ["best 1 of 1"]), ("loss:min,acc:max", ["best 1 of 1 by loss", "best 1 of 1 by acc"])],
)
def test_a_reason_names_its_metric_if_there_are_several(metric, texts):
    kept = rules.keep_best(series("100:0.5:acc=0.5"), policy(metric=metric).keep)
    assert [reason.text for _, reason in kept] == texts
