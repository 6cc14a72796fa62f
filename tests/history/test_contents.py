"""Comparing a checkpoint's files and tensors with those of the last good one."""

import pytest
from support.building import counts, evidence, with_files

from ckptd.history.contents import file_kinds, lacking_tensors, why_hollow


@pytest.mark.parametrize(
    "files, kinds",
    [
        ("model.pt notes.txt .tmp1.pt", {"model.pt"}),
        ("model-00001-of-00002.safetensors model-00002-of-00002.safetensors", {"model.safetensors"}),
        ("model_step_100.pt", {"model_step_#.pt"}),
        ("rank_0.pt rank_100.pt", {"rank_0.pt", "rank_100.pt"}),
    ],
)
def test_file_kinds_leave_out_what_changes_from_step_to_step(files, kinds):
    assert file_kinds(with_files(evidence("100"), files)) == kinds


@pytest.mark.parametrize(
    "held, is_lacking",
    [
        ({}, False),
        ({"weights": 9}, False),
        ({"weights": 7}, True),
        ({"weights": 4, "items": 800}, False),  # the same values, saved by fewer ranks
        ({"items": 400}, False),
        ({"items": 399}, True),
        ({"moments": 7}, True),
        ({"moments": 9}, False),
    ],
)
def test_tensors_are_lacking_when_values_were_lost(held, is_lacking):
    assert bool(lacking_tensors(counts(**held), reference=counts())) == is_lacking


@pytest.mark.parametrize(
    "held, reference, is_hollow",
    [
        ({"weights": 1, "empty": 1}, None, False),
        ({"weights": 7, "empty": 2}, None, False),
        ({"weights": 6, "empty": 2}, None, True),
        ({"weights": 7, "empty": 1}, {"weights": 8}, True),
        ({"weights": 8, "empty": 1}, {"weights": 8}, False),
        ({"weights": 7, "empty": 1}, {"weights": 7, "empty": 1}, False),
    ],
)
def test_a_checkpoint_is_hollow_when_many_weights_are_empty_or_one_has_become_so(held, reference, is_hollow):
    assert bool(why_hollow(counts(**held), reference and counts(**reference))) == is_hollow
