"""The state machine of support/machine.py: ckptd keeps its promises, and a broken rule would be noticed."""

from dataclasses import replace

import pytest
from support.machine import explore, play
from support.mirror_machine import WithAMirror

from ckptd.model.checkpoint import Location
from ckptd.model.reasons import Why
from ckptd.retention import lone_copies, rules, safeguards


@pytest.mark.parametrize(
    ("examples", "with_seed"), [(12, 0), *(pytest.param(500, n, marks=pytest.mark.campaign) for n in (1, 2))]
)
def test_the_safety_rules_hold(examples, with_seed):
    explore(examples, with_seed)


@pytest.mark.parametrize(
    ("examples", "with_seed"),
    [
        pytest.param(10, 0, marks=pytest.mark.integration),
        *(pytest.param(300, n, marks=pytest.mark.campaign) for n in (1, 2)),
    ],
)
def test_they_hold_with_a_mirror(examples, with_seed):
    explore(examples, with_seed, shrink=examples > 100, machine=WithAMirror)


def without(safeguard):
    def patch(monkeypatch):
        nothing = lambda *_: iter(())  # noqa: E731
        # A fixed name has no successor either, which would hide the broken rule.
        monkeypatch.setattr("ckptd.retention.keep_set._without_a_successor", nothing)
        monkeypatch.setattr(
            safeguards,
            "SAFEGUARDS",
            tuple(
                nothing if listed_safeguard is safeguard else listed_safeguard
                for listed_safeguard in safeguards.SAFEGUARDS
            ),
        )

    return patch


def bad_saves_fill_slots(monkeypatch):
    def keep_latest(series, keep):
        return ((save, Why.LATEST.reason()) for save in series.checkpoints[: keep.latest])

    monkeypatch.setattr(rules, "RULES", (keep_latest, *rules.RULES[1:]))


def weights_only_saves_fill_resumable_slots(monkeypatch):
    real = rules.fill_slots

    def fill(ranked, *rest):
        return real(
            [replace(save, description=replace(save.description, resumable=True)) for save in ranked], *rest
        )

    monkeypatch.setattr(rules, "fill_slots", fill)


def the_highest_step_is_the_latest(monkeypatch):
    monkeypatch.setattr("ckptd.history.series.sequence_of", lambda manifest: 1)


def an_older_save_replaces_a_guard_copy(monkeypatch):
    real = lone_copies._replaces

    def replaces(later, copy, order):
        return real(later, copy, order) or (copy.location is Location.GUARD and not copy.usable)

    monkeypatch.setattr(lone_copies, "_replaces", replaces)
    # This keeps an unread copy too, and so would hide the broken rule.
    monkeypatch.setattr(safeguards, "last_healthy", lambda series: iter(()))


def a_copy_counts_as_written_anew(monkeypatch):
    monkeypatch.setattr("ckptd.history.changes._was_saved_again", lambda *_: True)
    monkeypatch.setattr("ckptd.history.changes._copied_together", lambda *_: set())
    monkeypatch.setattr("ckptd.history.digests._with_sighting", lambda manifest: manifest)


def a_copy_loses_a_score_until_it_is_read(monkeypatch):
    monkeypatch.setattr("ckptd.history.evidence.Evidence.awaits_digest", False)
    monkeypatch.setattr("ckptd.model.records.Manifest.signature", None)
    # It would otherwise be read before it is deleted, which hides the broken rule.
    monkeypatch.setattr("ckptd.planner.run_plan.awaiting_reading", lambda *_: set())


def good(*losses):
    return [("good", loss, None) for loss in losses]


def pin_an_old_save(machine):
    machine.save(good(0.4, 0.4), False, "nothing")
    machine.pin(1)
    machine.work("catch up")


def diverge(machine):
    machine.save(good(0.4), False, "catch up")
    machine.diverge(3, None, 0, "catch up")


def save_twice_and_tear_a_save(machine):
    machine.save([*good(0.4, 0.4), ("torn", 0.4, None)], False, "catch up")


def save_weights_only(machine):
    machine.save([*good(0.4, 0.4), ("weights", 0.4, None)], False, "catch up")


def roll_back(machine):
    machine.save(good(0.4, 0.4), False, "catch up")
    machine.roll_back_and_save(15, "good", 0.4, False, "resume")


def rotate_the_last_finite_save_away(machine):
    machine.save(good(0.4, 0.4), False, "catch up")
    machine.diverge(1, 1, 1, "catch up slowly")


def copy_saves_that_were_never_read(machine):
    machine.save(good(0.4, 0.4), False, "resume")
    machine.copy_the_run(True, "resume")


def score_an_old_save_and_copy(machine):
    machine.save([("good", 0.4, 0.01), *good(0.4, 0.4, 0.4, 0.4, 0.4)], False, "nothing")
    machine.copy_the_run(False, "catch up slowly")


# Each with a short story that shows it, the settings for that, and the promise that is broken.
BREAKS = {
    "fixed names and pins are not spared": (
        without(safeguards.claimed),
        pin_an_old_save,
        {},
        "keep set|bystander",
    ),
    "bad saves are not kept as evidence": (without(safeguards.damage_evidence), diverge, {}, "evidence"),
    "bad saves fill slots": (bad_saves_fill_slots, save_twice_and_tear_a_save, {"latest": 2}, "keep set"),
    "weights-only saves fill resumable slots": (
        weights_only_saves_fill_resumable_slots,
        save_weights_only,
        {"latest": 2},
        "keep set",
    ),
    "the highest step is the latest": (the_highest_step_is_the_latest, roll_back, {}, "resumed"),
    "an older save replaces a guard copy": (
        an_older_save_replaces_a_guard_copy,
        rotate_the_last_finite_save_away,
        {"latest": 2, "guard": True},
        "resume point is gone",
    ),
    "a copy counts as written anew": (
        a_copy_counts_as_written_anew,
        copy_saves_that_were_never_read,
        {},
        "resumed",
    ),
    "a copy loses a score until it is read": (
        a_copy_loses_a_score_until_it_is_read,
        score_an_old_save_and_copy,
        {"best": 1},
        "keep set",
    ),
}


@pytest.mark.parametrize("broken", BREAKS)
def test_it_notices_a_broken_rule(monkeypatch, broken):
    patch, story, settings, promise = BREAKS[broken]
    play(story, **settings)
    patch(monkeypatch)
    with pytest.raises(AssertionError, match=promise):
        play(story, **settings)


@pytest.mark.campaign
@pytest.mark.parametrize("broken", BREAKS)
def test_it_finds_a_broken_rule_by_itself(monkeypatch, broken):
    BREAKS[broken][0](monkeypatch)
    with pytest.raises(AssertionError):
        explore(1000, shrink=False)
