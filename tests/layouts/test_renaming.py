"""What a run is called changes neither its plan nor its resume point."""

import random

import pytest
from support.driving import cli, listed
from support.parts import Trainer, adam, full, net
from support.saves import truncate

from ckptd.names import words

# Every word that ckptd knows, apart from those that say which save a file is, or that it is a copy.
_OF_A_SAVE = words.FIXED_WORDS | words.UNIT_WORDS | words.EPOCH_WORDS | words.CHECKPOINT_WORDS
_OF_A_SAVE |= words.COPY_WORDS
KNOWN = sorted(set().union(*(v for name, v in vars(words).items() if name.endswith("_WORDS"))) - _OF_A_SAVE)
OTHERS = [
    "semantic",
    "temp",
    "full",
    "batch32",
    "asbestos",
    "temp0.7",
    "pretrained",
    "samples_v2",
    "7b",
    "gpt2",
    "lr0.001",
    "Größe",
    "v2",
    "x",
]
STEPS = (100, 200, 300, 400, 500)


def state(step):
    return full(step, step=step, val_loss=abs(step - 200) + 0.5)


SHAPES = {
    "a file": lambda name, n: {f"{name}_step_{n}.pt": state(n)},
    "a folder": lambda name, n: {f"{name}-checkpoint-{n}/all.pt": state(n)},
    "a score": lambda name, n: {f"{name}-step={n}-val_loss={abs(n - 200) + 0.5}.ckpt": state(n)},
    "ranks": lambda name, n: {f"{name}_iter_{n}_rank{rank}.pth": state(n) for rank in (0, 1)},
    "parts with a bare number": lambda name, n: {
        f"{name}_model_{n}.pt": {"model": net(n), "val_loss": abs(n - 200) + 0.5},
        f"{name}_optimizer_{n}.pt": adam(n),
    },
    "parts": lambda name, n: {
        f"{name}_model_step_{n}.pt": {"model": net(n), "val_loss": abs(n - 200) + 0.5},
        f"{name}_ema_step_{n}.pt": net(n, "ema"),
        f"{name}_optim_step_{n}.pt": adam(n),
    },
}


def outcome(run, shape, name):
    """Returns the plan and the resume point of a run whose last save is torn, without the run's name."""
    trainer = Trainer(run, lambda step: SHAPES[shape](name, step))
    truncate(trainer.save(*STEPS) / list(trainer.files_at(500))[-1])
    rows = listed(run, "--keep-latest", 1, "--keep-best", 1, "--metric", "val_loss:min")["checkpoints"]
    plan = [(row["step"], row["state"], row["resumable"], row["plan"]) for row in rows]
    return plan, cli("resume", run, "--hold", 0).path.name.removeprefix(name)


def check(tmp_path, shape, name):
    plan, point = outcome(tmp_path / "plain", shape, "alpha")
    assert [step for step, *_, verdict in plan if verdict == "delete"] == [300, 100] and "400" in point
    assert outcome(tmp_path / "renamed", shape, name) == (plan, point), name


@pytest.mark.parametrize("name", OTHERS[:8])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.integration
def test_a_word_that_was_once_misread(tmp_path, shape, name):
    check(tmp_path, shape, name)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.integration
def test_any_words(tmp_path, seed):
    rng = random.Random(seed)
    name = rng.choice("_-").join(rng.choice(rng.choice([KNOWN, OTHERS])) for _ in range(rng.randint(1, 3)))
    check(tmp_path, rng.choice(list(SHAPES)), name)


@pytest.mark.parametrize("steps", [[100], [100, 200]])
@pytest.mark.parametrize(
    "name", ["temp_0.7", "temp0.7_model", "partial_model", "embeddings", "features_step"]
)
def test_no_name_makes_weights_pass_for_nothing(run, name, steps):
    Trainer(run, lambda n: {f"{name}_{n}.pt": net(n)}).save(*steps)
    assert cli("resume", run, "--weights").code in (0, 4)
