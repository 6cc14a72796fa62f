"""Numbered files that are no series of checkpoints. None of them may ever be deleted or moved."""

import pickle
import shutil

import numpy
import pytest
import torch
from support.driving import cli, tend
from support.parts import Trainer, full, net

STEPS = (100, 200, 300, 400)


def dump(step):
    return {"image": torch.full((3, 3), float(step)), "step": step}


def zipped(path, step):
    torch.save(
        full(step),
        (folder := path.parent / ".packing" / path.stem).mkdir(parents=True) or folder / "model.pt",
    )
    shutil.make_archive(path.with_suffix(""), "zip", folder)
    shutil.rmtree(folder.parent)


def uneven(index):
    """The steps of runs that stopped early, and happen to rise."""
    return (310, 470, 520, 980)[index]


# Each takes an index from 0 to 3, and gives what is written then.
DECOYS = {
    "folds": lambda i: {f"fold_{i}.pt": full(500, i)},
    "folds that stopped early": lambda i: {f"model_{i}.pt": full(uneven(i), i)},
    "folds of slightly different size": lambda i: {f"resnet_{i}.pth": full(1000 + i, i)},
    "folds that all ran one epoch": lambda i: {f"model_{i % 3}.pt": full(500, i, epoch=1)},
    "folds with a latest copy": lambda i: {f"model_{i}.pt": full(500, i), "model_latest.pt": full(500, i)},
    "the best epoch of each fold": lambda i: {f"epoch={3 + 2 * i}-fold={i}.ckpt": full(uneven(i), i)},
    "seeds": lambda i: {f"model_seed{(i + 1) * 100}.pt": full((i + 1) * 100, i)},
    "round seeds without a word": lambda i: {f"mlp_{(i + 1) * 10}.pt": full(500, i)},
    "the last epoch of each seed": lambda i: {f"epoch_{3 + i}_seed_{42 + i}.pt": full(uneven(i), i)},
    "folders of seeds": lambda i: {f"mlp_{(i + 1) * 10}/model.pt": full(500, i)},
    "folders of runs": lambda i: {f"{i + 1}/model.pt": full(uneven(i), i), f"{i + 1}/config.json": "{}"},
    "ensemble members": lambda i: {f"member_{i}.pt": full(100 * (i + 1), i)},
    "ensemble members of any name": lambda i: {f"snake{i}.pt": net(0, i)},
    "clients": lambda i: {f"client_{i}.pt": full(100 * (i + 1), i, round=3)},
    "hospitals": lambda i: {f"hospital_{i}_round_5.pt": full(uneven(i), i)},
    "tasks in a row": lambda i: {f"model_task{i + 1}.pt": full(100 * (i + 1))},
    "versions": lambda i: {f"model_v{i + 1}.pt": full(100 * (i + 1))},
    "sizes": lambda i: {f"resnet{(18, 34, 50, 101)[i]}.pth": full(500, i, width=4 + i)},
    "runs of different lengths": lambda i: {f"vit_{(i + 1) * 50}_epochs.pt": net(0, i)},
    "a sweep in one folder": lambda i: {f"step_100_lr_{0.1 / (i + 1):.3f}.pt": full(100, i)},
    "a sweep that stopped early": lambda i: {
        f"epoch={(7, 12, 9, 15)[i]}-lr={0.1 / (i + 1):.3f}.ckpt": full(uneven(i), i)
    },
    "a sweep named before the step": lambda i: {
        f"lr{0.1 / (i + 1):.3f}_epoch_{3 + i}.pt": full(uneven(i), i)
    },
    "two runs of which the second is longer": lambda i: {
        f"epoch={9 + i % 2}-lr={(0.1, 0.01)[i % 2]}.ckpt": full(9, i % 2)
    },
    "final models by date": lambda i: {f"model_2031050{i + 1}_120000.pt": full(uneven(i), i)},
    "runs by date": lambda i: {f"2031-05-0{i + 1}_12-00-00/model.pt": full(uneven(i), i)},
    "runs on shares of the data": lambda i: {f"percent_{10 * 2**i}/model.pt": full(100 * 2**i, i)},
    "numbered runs on shares of the data": lambda i: {f"{10 * 2**i}/model.pt": full(100 * 2**i, i)},
    "runs that hold their number": lambda i: {
        f"mlp_{STEPS[i]}/model.pt": full(STEPS[i]),
        f"mlp_{STEPS[i]}/train.log": "",
    },
    "runs with a series inside": lambda i: {f"{STEPS[i]}/unet_{n}.pt": full(STEPS[i], n) for n in (1, 2)},
    "a sweep assigned before the step": lambda i: {
        f"lr={0.1 / (i + 1):.3f}-epoch={3 + i}.pt": full(uneven(i), i)
    },
    "sizes with a latest copy": lambda i: {
        f"resnet{(18, 34, 50, 101)[i]}.pth": net(0, width=4 + i),
        "resnet_latest.pth": net(0, width=4 + i),
    },
    "attention maps for each step": lambda i: {
        f"attn_step_{STEPS[i]}.npz": lambda path: numpy.savez(path, **{"layer0.attn": numpy.ones(9)})
    },
    "dataset shards": lambda i: {
        f"shard_{i:05d}.pt": {"tokens": torch.arange(9)},
        f"train_{i:06d}.bin": b"\1" * 99,
    },
    "cached features": lambda i: {
        f"{STEPS[i]:06d}.pt": torch.ones(9),
        f"clip_{STEPS[i]}.pt": {"a.b": torch.ones(9)},
    },
    "arrays for each step": lambda i: {
        f"step_{STEPS[i]}.npz": lambda path: numpy.savez(path, image=numpy.ones(9))
    },
    "pickled results for each step": lambda i: {
        f"step_{STEPS[i]}.pkl": pickle.dumps({"reward": numpy.ones(9)})
    },
    "gradients for each step": lambda i: {
        f"grads_step_{STEPS[i]}.npz": lambda path: numpy.savez(path, **net(i))
    },
    "folders of samples": lambda i: {
        f"step_{STEPS[i]}/grid.npz": lambda path: numpy.savez(path, x=numpy.ones(9))
    },
}

# Each is written with every save of a real run, which is pruned around it.
BESIDE_SAVES = {
    "samples": lambda n: {f"samples_{n}.pt": dump(n), f"sample_{n}.png": b"\x89PNG"},
    "a dump of any name": lambda n: {f"recon_{n}.pt": dump(n), f"attention_step_{n}.pt": dump(n)},
    "predictions": lambda n: {f"preds_{n}.json": "[1]", f"metrics_{n}.json": "{}", f"{n}.csv": "a"},
    "arrays under the save's name": lambda n: {
        f"step_{n}.npz": lambda path: numpy.savez(path, x=numpy.ones(9))
    },
    "a conversion under the save's name": lambda n: {
        f"step_{n}.npz": lambda path: numpy.savez(path, **net(n)),
        f"step_{n}.ply": b"\x08" * 99,
    },
    "a conversion of one part": lambda n: {f"generator_{n}.pt": net(n)},
    "a zipped copy": lambda n: {f"step_{n}.zip": lambda path: zipped(path, n)},
    "a copy to keep": lambda n: {f"milestone_{n}.pt": full(n, step=n), f"gold_{n}.pt": full(n, step=n)},
    "a folder of samples": lambda n: {f"vis_{n}/x.pt": dump(n), f"samples/{n}.pt": dump(n)},
    "hidden states": lambda n: {f"hidden_states_{n}.pt": dump(n), f"states/{n}.pt": dump(n)},
}


@pytest.mark.parametrize("is_live", [False, True], ids=["found", "live"])
@pytest.mark.parametrize("decoy", DECOYS)
def test_no_decoy_loses_a_file(run, decoy, is_live):
    trainer = Trainer(run, DECOYS[decoy])
    for index in range(4):
        trainer.save(index)
        if is_live or index == 3:
            tend(run, latest=1)
    cli("repair", run, "--settle", 0)
    assert trainer.left() == trainer.names(0, 1, 2, 3)


@pytest.mark.parametrize("is_live", [False, True], ids=["found", "live"])
@pytest.mark.parametrize("decoy", BESIDE_SAVES)
def test_what_is_written_with_each_save_and_is_no_part_of_it_stays(run, decoy, is_live):
    trainer = Trainer(run, lambda n: {f"step_{n}.pt": full(n, step=n)} | BESIDE_SAVES[decoy](n))
    for step in STEPS:
        trainer.save(step)
        if is_live or step == 400:
            tend(run, latest=1)
    assert trainer.left() == trainer.names(*STEPS) - {f"step_{n}.pt" for n in STEPS[:3]}
    assert cli("resume", run).path.name == "step_400.pt"


@pytest.mark.parametrize(
    "decoy", ["folds", "seeds", "clients", "hospitals", "ensemble members of any name", "sizes"]
)
def test_no_member_of_an_ensemble_is_resumed_from(run, decoy):
    refused = cli("resume", Trainer(run, DECOYS[decoy]).save(0, 1, 2, 3), "--weights")
    assert refused.code == 4 and "passed over" in refused.err


def test_a_finished_run_of_a_sweep_is_remembered_when_the_next_one_passes_it(run):
    first = Trainer(run, lambda n: {f"epoch={n}-lr=0.1.ckpt": full(n)})
    tend(first.save(1, 2, 3), latest=1)
    for rate in (0.01, 0.001):
        later = Trainer(run, lambda n, rate=rate: {f"epoch={n}-lr={rate}.ckpt": full(n, rate)})
        later.clock = first.clock = first.clock + 6000
        for epoch in range(1, 4 + len(str(rate))):
            tend(later.save(epoch), latest=1)
    assert first.left() == {"epoch=3-lr=0.1.ckpt", "epoch=7-lr=0.01.ckpt", "epoch=8-lr=0.001.ckpt"}


def test_stages_with_the_same_steps_stay_apart_when_one_save_of_each_is_left(run):
    actor = Trainer(run, lambda n: {f"actor_step_{n}.pt": full(n)})
    critic = Trainer(run, lambda n: {f"critic_step_{n}.pt": full(n, "c")})
    actor.save(*STEPS)
    critic.clock = actor.clock
    tend(critic.save(*STEPS), latest=1)
    copy = shutil.copytree(run, run.with_name("copy"), copy_function=shutil.copy)
    assert actor.left() == {"actor_step_400.pt", "critic_step_400.pt"} and cli("resume", copy).code == 2


LOSS_WEIGHTS = [
    "kl_loss_{weight}_step_{n}.pt",
    "aux_loss={weight}_step={n}.ckpt",
    "value_loss_{weight}_step_{n}/checkpoint.pt",
    "kl_loss_{weight}_step_{n}_loss_0.{n}321/checkpoint.pt",
]


def write_sweep(run, name, steps_by_weight, after_each_save=lambda: None):
    trainer = Trainer(run, None)
    for weight, steps in steps_by_weight.items():
        trainer.files_at = lambda n, weight=weight: {name.format(weight=weight, n=n): full(n, weight)}
        for step in steps:
            trainer.save(step)
            after_each_save()
    return trainer


@pytest.mark.parametrize("name", LOSS_WEIGHTS)
@pytest.mark.parametrize("steps", [([1, 2, 3], [1, 2, 3, 4], [1, 2]), ([1], [2], [4])])
def test_a_sweep_over_the_weight_of_a_loss_keeps_the_end_of_each_run(run, name, steps):
    sweep = dict(zip((0.1, 0.5, 1.0), steps, strict=True))
    left = write_sweep(run, name, sweep, lambda: tend(run, latest=1)).left()
    assert {name.format(weight=weight, n=steps[-1]) for weight, steps in sweep.items()} <= left
    assert "may be from another run of a sweep" in cli("resume", run).err


def test_declared_layouts_tell_the_runs_of_such_a_sweep_apart(run):
    trainer = write_sweep(run, LOSS_WEIGHTS[0], {0.1: [1, 2], 0.5: [1, 2, 3]})
    tend(
        run,
        latest=1,
        layouts=[
            {"name": f"kl{weight * 10:.0f}", "pattern": f"kl_loss_{weight}_step_{{step}}.pt"}
            for weight in (0.1, 0.5)
        ],
    )
    assert trainer.left() == {"kl_loss_0.1_step_2.pt", "kl_loss_0.5_step_3.pt"}


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("model_loss_{}_step_{}.pt", []),
        ("val_loss={}-step={}.ckpt", []),
        ("gpt_loss_{}25_step_{}.pt", []),
        ("step={1}-g_loss={0}.ckpt", []),
        ("gpt_loss_{}_step_{}.pt", [{"name": "gpt", "pattern": "gpt_loss_*_step_{step}.pt"}]),
    ],
)
def test_a_loss_that_is_a_score_is_pruned_though_it_repeats(run, name, layouts):
    losses = {1: 0.13, 2: 0.13, 3: 0.12, 4: 0.12, 5: 0.11, 6: 0.11}
    trainer = Trainer(run, lambda n: {name.format(losses[n], n): full(n)})
    tend(trainer.save(*losses), latest=1, layouts=layouts)
    assert trainer.left() == trainer.names(6)
