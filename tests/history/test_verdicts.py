"""The state of each checkpoint, from its own reading and from those before it."""

import pytest
from support.building import annotation, evidence, judged, label, series, with_files

from ckptd.history.wording import describe_findings, next_step
from ckptd.model.structs import replace


def states(found):
    return " ".join(save.state for save in reversed(found.checkpoints))


@pytest.mark.parametrize(
    "saves, expected",
    [
        ("100 200:torn 300:flip 400:nan 500:denied", "good incomplete corrupt nonfinite unreadable"),
        ("100:unread 200:probed", "unverified unverified"),
        # Only an incomplete checkpoint can be one that is still being written.
        ("100:torn:fresh 200:flip:fresh 300:fresh", "writing corrupt good"),
        ("100:torn:flip 200:torn:denied 300:denied:nan", "corrupt incomplete unreadable"),
        ("100:nan:accepted 200:flip:accepted 300:torn:accepted", "good good incomplete"),
    ],
)
def test_a_checkpoint_takes_the_state_of_its_worst_finding(saves, expected):
    assert states(series(saves)) == expected


@pytest.mark.parametrize(
    "saves, expected",
    [
        ("100:inf 200:inf", "good good"),
        ("100 200:inf 300:inf", "good nonfinite nonfinite"),
        ("100:inf 200 300:inf", "good good nonfinite"),
        ("100:unread 200:inf", "unverified unverified"),
        ("100:probed 200:inf", "unverified unverified"),
        ("100:inf 200:torn 300:inf", "good incomplete good"),
        ("100:nan 200:nan", "nonfinite nonfinite"),
    ],
)
def test_an_inf_counts_only_if_the_last_good_checkpoint_had_none(saves, expected):
    assert states(series(saves)) == expected


def test_only_the_excused_tensor_may_be_nonfinite():
    assert states(series("100 200:inf 300:nan", excused={"mask"})) == "good good nonfinite"


@pytest.mark.parametrize(
    "saves, expected",
    [
        ("100:fewer 200", "good good"),
        ("100 200:fewer", "good incomplete"),
        ("100 200:fewer 300:fewer", "good incomplete incomplete"),
        ("100 200:fewer 300:fewer 400:fewer", "good good good good"),
        ("100 200:fewer 300:fewer 400 500:fewer", "good incomplete incomplete good incomplete"),
        ("100 200:fewer 300:torn 400:fewer 500:fewer", "good incomplete incomplete incomplete incomplete"),
        ("100 200:fewer:accepted 300:fewer", "good good good"),
        ("100 200:weights", "good good"),
        ("100:weights 200 300:weights:fewer", "good good incomplete"),
        ("100 last.ckpt:fewer", "good incomplete"),
        ("100:weights last.ckpt:weights:fewer", "good good"),
        ("100:hollow", "incomplete"),
        ("100 200:hollow 300:hollow 400:hollow", "good incomplete incomplete incomplete"),
    ],
)
def test_holding_less_is_damage_until_three_in_a_row_agree(saves, expected):
    assert states(series(saves)) == expected


@pytest.mark.parametrize(
    "folders, expected",
    [
        (["model.pt optim.pt", "model.pt"], "good incomplete"),
        (["model.pt", "model.pt optim.pt"], "good good"),
        (["model.pt notes.txt", "model.pt"], "good good"),
        (["model.pt optim.pt", "model.pt ema.pt"], "good good"),
        (["model.pt optim.pt", "model.pt", "model.pt", "model.pt"], "good good good good"),
    ],
)
def test_a_folder_is_incomplete_with_only_some_of_the_last_good_ones_files(folders, expected):
    found = [with_files(evidence(str(index + 1), index), files) for index, files in enumerate(folders)]
    assert states(judged(found)) == expected


@pytest.mark.parametrize(
    "saves, state",
    [
        ("100 200:inf", "nonfinite"),
        ("100 200:fewer", "incomplete"),
    ],
)
def test_a_verdict_outlasts_the_checkpoint_that_it_was_compared_with(saves, state):
    alone = evidence(saves.split()[-1], 1)
    assert states(judged([alone])) == "good"
    stored = series(saves).checkpoints[0].manifest
    assert states(judged([replace(alone, manifest=stored)])) == state


def test_an_agreement_outlasts_the_checkpoints_that_agreed():
    stored = series("100 200:fewer 300:fewer 400:fewer").checkpoints[0].manifest
    assert (
        states(judged([evidence("100"), replace(evidence("400:fewer", 3), manifest=stored)])) == "good good"
    )


@pytest.mark.parametrize(
    "word, said, applies, awaits_digest",
    [
        ("100", {"identity": "100"}, True, False),
        ("100", {"identity": "other", "signature": "signature of step_100.pt"}, False, False),
        ("100:probed", {"identity": "100", "signature": "signature of step_100.pt"}, True, False),
        ("100:probed", {"identity": "100", "signature": "other"}, False, False),
        ("100", {"identity": "other"}, False, False),
        ("100:probed", {"identity": "100"}, False, True),
        ("100:unread", {"identity": "100", "signature": "signature of step_100.pt"}, False, True),
    ],
)
def test_an_annotation_follows_the_bytes_when_the_mtime_has_changed(word, said, applies, awaits_digest):
    found = replace(evidence(word), annotations=(annotation(rejected="bad", **said),))
    assert (found.annotation is not None, found.awaits_digest) == (applies, awaits_digest)


def test_a_smaller_checkpoint_names_the_last_full_one():
    newest, *_ = series("100 200 300:torn 400:fewer").checkpoints
    assert label(newest.smaller_than) == "200"


@pytest.mark.parametrize(
    "word, description, advice",
    [
        ("100:torn", "it is torn", "ckptd reject"),
        ("100:nan", "weight has 1 NaN", "ckptd accept"),
        ("100:flip:nan", "is flip; weight has 1 NaN", "ckptd reject"),
        ("100:flip:rejected", "is flip; you rejected it: a loss spike", "ckptd reject"),
        ("100:denied", "is denied", "the user who trains"),
    ],
)
def test_a_verdict_is_worded_with_its_evidence_and_the_next_step(word, description, advice):
    (checkpoint,) = series(word).checkpoints
    assert describe_findings(checkpoint) == description
    assert advice in next_step(checkpoint, checkpoint.full_path)


def test_a_fixed_name_is_compared_with_its_last_good_version_until_three_smaller_ones_agree():
    stored, seen = series("last.ckpt").checkpoints[0].manifest, []
    for version in "abc":
        found = evidence("last.ckpt:fewer")
        manifest = replace(stored, reading=replace(found.manifest.reading, signature=version))
        (checkpoint,) = judged([replace(found, manifest=manifest)]).checkpoints
        stored = checkpoint.manifest
        seen.append(checkpoint.state)
    assert seen == ["incomplete", "incomplete", "good"]


@pytest.mark.parametrize(
    "word, metrics",
    [
        ("step=1-loss=0.25.ckpt", {"loss": 0.25}),
        ("step=1-loss=0.25.ckpt:0.2549", {"loss": 0.2549}),
        ("step=1-loss=0.00.ckpt", {}),  # how a score that was never logged appears in a name
        ("step=1-loss=nan.ckpt", {"loss": None}),
    ],
)
def test_a_score_in_the_name_counts_unless_the_contents_have_it(word, metrics):
    assert series(word).checkpoints[0].metrics == metrics
