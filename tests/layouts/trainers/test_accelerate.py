"""Accelerate's automatic names, whose counter starts from 0 at each launch."""

import os

import pytest
from support.driving import resumed, tend
from support.processes import ROOT, forked, run_script
from support.saves import assert_same_bits, truncate

EXAMPLE = ROOT / "examples/accelerate_automatic_names.py"


@pytest.mark.integration
def test_the_example_numbers_on_from_the_highest_save_that_is_left(run, tmp_path):
    forked(run_script, EXAMPLE, tmp_path / "whole", 16)
    forked(run_script, EXAMPLE, run, 8)
    truncate(run / "checkpoints/checkpoint_3/optimizer.bin")
    tend(run, latest=1)
    assert sorted(os.listdir(run / "checkpoints")) == ["checkpoint_2", "checkpoint_3"]
    forked(run_script, EXAMPLE, run, 16)
    assert resumed(run / "checkpoints") == "checkpoint_8"
    assert_same_bits(run / "model.safetensors", tmp_path / "whole/model.safetensors")
