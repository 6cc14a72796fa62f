"""What someone converts from a save afterwards is no part of it, and is never deleted."""

import os
import shutil

import pytest
from safetensors.torch import save_file
from support.driving import cli, codes, resumed, spawn, tend
from support.parts import Trainer, adam, full, net, write
from support.saves import assert_same_bits, set_mtime, steps_in, truncate

STEPS = (100, 200, 300, 400)


def convert(trainer, name, step, later_by=2 * 3600):
    def as_safetensors(path):
        save_file({key: weight.half() for key, weight in net(step).items()}, path)

    contents = {"safetensors": as_safetensors, "gguf": b"GGUF" + bytes(99), "onnx": b"\x08" * 99}
    path = write(trainer.run / name.format(step), contents.get(name.rpartition(".")[2], net(step)))
    os.utime(path, (trainer.clock + later_by + step / 100,) * 2)
    return name.format(step)


@pytest.mark.parametrize("converted", [STEPS, (100, 200), (200,)])
@pytest.mark.parametrize(
    "name",
    [
        "ckpt_step_{}.onnx",
        "ckpt_step_{}.safetensors",
        "weights_step_{}.pt",
        "ckpt_step_{}_half.safetensors",
        "hub_step_{}.bin",
    ],
)
def test_conversions_beside_a_series_stay_and_the_series_is_pruned(run, name, converted):
    trainer = Trainer(run, lambda n: {f"ckpt_step_{n}.pt": full(n)})
    trainer.save(*STEPS)
    conversions = {convert(trainer, name, step) for step in converted}
    assert cli("repair", run, "--settle", 0).code == 0 and trainer.left() >= trainer.names(*STEPS)
    for _ in range(2):  # the second time, their sources are gone
        assert codes(tend(run, latest=1)) == set()
        assert trainer.left() == trainer.names(400) | conversions and resumed(run) == "ckpt_step_400.pt"


def test_a_conversion_that_comes_at_once_is_known_by_the_save_in_between(run):
    trainer = Trainer(run, lambda n: {f"step_{n}.pt": net(n)})
    for step in STEPS:
        write(run / f"step_{step}.pt", net(step))
        os.utime(run / f"step_{step}.pt", (trainer.clock + step / 100,) * 2)
    tend(run)
    conversion = convert(trainer, "step_{}.safetensors", 200, later_by=5)
    started = spawn("exec", run, "--weights", "--settle", 0, "--resume-flag=--init", "--", "echo")
    assert started.out == f"--init {run}/step_400.pt\n"
    tend(run, latest=1)
    assert trainer.left() == {"step_400.pt", conversion}


def test_a_twin_that_the_trainer_writes_goes_with_its_save_even_after_a_copy(run):
    def files_at(n):
        return {f"step_{n}.pt": full(n), f"step_{n}.safetensors": lambda path: save_file(net(n), path)}

    source = Trainer(run.with_name("source"), files_at)
    source.save(100, 200, 1000)
    run.mkdir()
    for name in sorted(source.left()):
        shutil.copy(source.run / name, run)
    tend(run, latest=1)
    assert Trainer(run, files_at).left() == source.names(1000)


@pytest.mark.parametrize("converted", [(100, 200, 300), (200,)])
@pytest.mark.parametrize("name", ["step_{}/merged/model.safetensors", "step_{}/model.gguf"])
def test_a_folder_that_a_conversion_was_put_into_stays_until_that_is_moved(run, name, converted):
    trainer = Trainer(run, lambda n: {f"step_{n}/all.pt": full(n)})
    trainer.save(*STEPS)
    conversions = [convert(trainer, name, step) for step in converted]
    assert "incomplete" not in codes(tend(run, latest=1)) and steps_in(run) == [*converted, 400]
    assert converted == (200,) or "move that file away" in cli("why", run / "step_200", "--json").json["why"]
    for conversion in conversions:
        (run / conversion).unlink()
    tend(run, latest=1)
    assert steps_in(run) == [400]


def test_a_folder_of_converted_weights_beside_a_save_stays(run):
    trainer = Trainer(run, lambda n: {f"checkpoint-{n}/state.pt": full(n)})
    trainer.save(*STEPS)
    conversions = {convert(trainer, "checkpoint-{}-merged/model.safetensors", step) for step in STEPS}
    for _ in range(2):
        tend(run, latest=1)
    assert trainer.left() == trainer.names(400) | conversions


def test_a_conversion_stays_though_its_source_was_pruned_before_it_was_written(run):
    trainer, conversions = Trainer(run, lambda n: {f"step_{n}.pt": full(n)}), set()
    for step in (100, 300, 500):
        tend(trainer.save(step, step + 100), latest=1)
        conversions.add(convert(trainer, "step_{}.safetensors", step, later_by=300))
        tend(run, latest=1)
    assert trainer.left() == trainer.names(600) | conversions


@pytest.mark.parametrize("is_copied", [False, True])
def test_saves_that_come_after_several_were_converted_are_good(run, is_copied):
    trainer = Trainer(run, lambda n: {f"step_{n}/all.pt": full(n)})
    trainer.save(100, 200)
    conversions = {convert(trainer, "step_{}/model.safetensors", step, later_by=300) for step in (100, 200)}
    tend(trainer.save(300, 400))
    if is_copied:  # which loses the times that showed them to be conversions
        trainer.run = shutil.copytree(run, run.with_name("copy"), copy_function=shutil.copy)
    assert "incomplete" not in codes(tend(trainer.run, latest=1))
    assert trainer.left() == trainer.names(100, 200, 400) | conversions


def test_nothing_starts_from_scratch_beside_a_conversion(run):
    trainer = Trainer(run, lambda n: {f"step_{n}.pt": full(n)})
    trainer.save(100), convert(trainer, "step_{}.safetensors", 100)
    tend(run)
    (run / "step_100.pt").unlink()
    assert cli("resume", run).code == 4


def test_a_conversion_that_was_cut_short_does_not_cost_its_save(run):
    trainer = Trainer(run, lambda n: {f"step_{n}/all.pt": full(n)})
    tend(trainer.save(*STEPS))
    truncate(run / convert(trainer, "step_{}/model.safetensors", 100))
    tend(trainer.save(500), latest=1)
    assert (run / "step_100/all.pt").exists() and 200 not in steps_in(run)


def test_a_part_that_the_trainer_always_writes_late_goes_with_its_save(run):
    trainer = Trainer(run, lambda n: {f"step_{n}/G.pt": full(n), f"step_{n}/D.pt": net(n, "D", 6)})
    for step in STEPS:
        set_mtime(trainer.save(step) / f"step_{step}/D.pt", trainer.clock + 120)
    tend(run, latest=1)
    assert trainer.left() == trainer.names(400)


def test_the_archive_holds_an_average_that_is_stored_as_a_list(run, tmp_path):
    def files_at(n):
        average = {"decay": 0.999, "shadow_params": list(net(n, "ema").values())}
        return {f"step_{n}.pt": {"state_dict": net(n), "optimizer": adam(n), "ema": average}}

    tend(Trainer(run, files_at).save(100, 200), latest=1, archive__to=str(tmp_path / "archive"))
    (others,) = tmp_path.glob("archive/**/weights-*/*.safetensors")
    assert steps_in(run) == [200]
    assert_same_bits(
        others, {f"ema.shadow_params.{i}": weight for i, weight in enumerate(net(100, "ema").values())}
    )
