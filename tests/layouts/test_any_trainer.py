"""Saves of every shape, from trainers that ckptd has no layout for."""

import argparse
import io
import json
import os
import pickle
import shutil
import subprocess
import zipfile

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.driving import cli, codes, listed, spawn, tend
from support.parts import Trainer, adam, full, net, write
from support.saves import assert_same_bits, flip_bit, set_mtime, truncate

from ckptd.discover.members import lone_candidate
from ckptd.layouts.parsed import ParsedCheckpoint

STEPS = (100, 200, 300, 400)


def arrays(step):
    return {name: tensor.numpy() for name, tensor in net(step).items()}


def archive(step):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as out:
        out.writestr("info", json.dumps({"step": step}))
        for name, content in (("policy.pth", net(step)), ("policy.optimizer.pth", adam(step))):
            with out.open(name, "w") as file:
                torch.save(content, file)
    return buffer.getvalue()


def npz(path, step):
    with path.open("wb") as file:
        moments = {f"optimizer.state.{name}": array / 9 for name, array in arrays(step).items()}
        numpy.savez(file, **arrays(step), **moments)


SHAPES = {
    "generator and discriminator": lambda n: {f"G_{n}.pth": full(n), f"D_{n}.pth": full(n, "D", 6)},
    "known names for each": lambda n: {f"actor_step_{n}.pt": full(n), f"critic_step_{n}.pt": full(n, "c")},
    "no suffix": lambda n: {
        f"gen{n:06d}": {"gen": net(n)},
        f"rest{n:06d}": {"d": net(n, "d", 6), "optim": adam(n)},
    },
    "a file for each rank": lambda n: {
        f"lm_{n}.pt": net(n),
        f"meta_{n}.json": json.dumps({"step": n}),
        **{f"lm_optim_{n}_rank{rank}.pt": adam(n) for rank in (0, 1)},
    },
    "an average with its rate": lambda n: {
        f"model{n}.pt": net(n),
        f"ema_0.999_{n}.pt": net(n, "e"),
        f"opt{n}.pt": adam(n),
    },
    "a folder for each kind": lambda n: {
        f"nets/sr_{n}.pth": net(n),
        f"states/{n}.state": {"optimizer": adam(n)},
    },
    "a folder for each model": lambda n: {
        f"generator/step_{n}.pt": full(n),
        f"discriminator/step_{n}.pt": full(n, "D"),
    },
    "a folder inside the run": lambda n: {f"vae_{n}.pt": net(n), f"optimizer/{n}.pt": adam(n)},
    "sibling folders": lambda n: {
        f"actor_step_{n}/model.pt": full(n),
        f"critic_step_{n}/state.pt": full(n, "c", 6),
    },
    "a file and a folder": lambda n: {f"lora-step{n}.pt": net(n), f"lora-step{n}-state/all.pt": full(n)},
    "files of any name": lambda n: {
        f"dump_{n}/alpha": net(n),
        f"dump_{n}/opt.blob": adam(n),
        f"dump_{n}/.ok": "1",
    },
    "a date for a name": lambda n: {
        f"ckpt+2031-05-0{n // 100}+10-00-00/{name}.ckpt": content
        for name, content in (("asr", net(n)), ("counter", str(n // 100)), ("optimizer", adam(n)))
    },
    "a bare date and a marker": lambda n: {
        f"2031050{n // 100}T100000/{name}": content
        for name, content in (("step.pkl", pickle.dumps(n)), ("all.pt", full(n)), ("done", ""))
    },
    "dots between its numbers": lambda n: {f"checkpoint.0.{n}.pt": full(n)},
    "a marker of any name": lambda n: {f"ckpt.{n}": full(n), f"sentinel_complete.{n}": "done"},
    "a suffix for each part": lambda n: {
        f"{n}.{suffix}": content
        for suffix, content in (("params", net(n)), ("shadow", net(n, "e")), ("opt", adam(n)))
    },
    "a number after the suffix": lambda n: {f"model.pt.ep{n}": full(n)},
    "a snapshot and a state": lambda n: {
        f"network-snapshot-{n}.pkl": pickle.dumps({"ema": arrays(-n)}),
        f"training-state-{n}.pt": full(n),
    },
    "an index of optimizer shards": lambda n: {
        f"step_{n}/model.pt": net(n),
        f"step_{n}/optim-1.bin": adam(n)["state"],
        f"step_{n}/optim.bin.index.json": json.dumps({"weight_map": dict.fromkeys("012", "optim-1.bin")}),
    },
    "a folder and an optimizer file": lambda n: {
        f"step_{n}/model.pt": net(n),
        f"optimizer_step_{n}.pt": adam(n),
    },
    "two ways to write the step": lambda n: {
        f"model_epoch_1_step_{n}.pt": net(n),
        f"optimizer_{n}.pt": adam(n),
    },
    "a name like a dataset's": lambda n: {f"train_{n}.tar": full(n)},
    "a logged score": lambda n: {f"step={n}-val_r2={1 - 1 / n:.4f}.ckpt": full(n)},
    "a logged rate": lambda n: {f"step={n}-lr={1 / n:.5f}.ckpt": full(n)},
    "a count of samples": lambda n: {f"run-epoch=0-step={n}-consumed={n * 64}.ckpt": full(n)},
    "a count of batches": lambda n: {f"ep0-b{n}.pt": full(n)},
    "last as a mere word": lambda n: {f"last_ep_{n}_return_{n / 7:.2f}.pth": full(n)},
    "a count of saves": lambda n: {f"unet-{n // 100}.pt": full(n)},
    "a zip of torch files": lambda n: {f"ppo_{n}_steps.zip": archive(n)},
    "a pickle of arrays": lambda n: {
        f"step_{n}.pkl": pickle.dumps({"params": arrays(n), "opt_state": (arrays(-n),)})
    },
    "npz": lambda n: {f"checkpoint_{n}.npz": lambda path: npz(path, n)},
}
shapes = pytest.mark.parametrize("shape", SHAPES)


def resumed_files(trainer, *flags):
    """The names that the save of `resume` has, or lies in."""
    path = os.path.relpath(cli("resume", trainer.run, "--hold", 0, *flags).path, trainer.run)
    return [step for step in STEPS if any(f"{name}/".startswith(f"{path}/") for name in trainer.names(step))]


@pytest.mark.integration
@shapes
def test_each_save_is_listed_once_and_pruned_whole(run, shape):
    trainer = Trainer(run, SHAPES[shape])
    rows = listed(trainer.save(*STEPS))["checkpoints"]
    assert [(row["state"], row["resumable"]) for row in rows] == [("good", True)] * 4
    assert resumed_files(trainer) == [400]
    assert_same_bits(cli("export", run, "-o", run.parent / "out").path, net(400))
    assert codes(tend(run, latest=2)) == set() and trainer.left() == trainer.names(300, 400)


@pytest.mark.integration
@shapes
def test_a_live_run_keeps_one_whole_save_wherever_it_is_killed(run, shape):
    trainer = Trainer(run, SHAPES[shape])
    for step in STEPS[:3]:
        tend(trainer.save(step), latest=1, guard=True)
    assert trainer.left() == trainer.names(300)
    for count in range(1, len(trainer.names(400)) + 1):
        trainer.save(400, stop_before=count)
        last = run / list(trainer.files_at(400))[count - 1]
        if last.stat().st_size > 50 or count == len(trainer.names(400)):
            truncate(last) if last.stat().st_size > 50 else last.unlink()
        tend(run, latest=1, guard=True)
        assert trainer.left() >= trainer.names(300) and resumed_files(trainer) == [300]
    tend(trainer.save(400), latest=1)
    assert trainer.left() == trainer.names(400) and resumed_files(trainer) == [400]


@pytest.mark.parametrize("shape", [name for name in SHAPES if len(SHAPES[name](100)) > 1])
def test_guard_and_repair_bring_back_every_part(run, shape):
    trainer = Trainer(run, SHAPES[shape])
    tend(trainer.save(100, 200, 300), latest=1, guard=True)
    for name in trainer.names(300):
        (run / name).unlink()
    for folder in sorted(run.glob("*[0-9]*"), reverse=True):
        folder.rmdir()
    assert cli("repair", run, "--settle", 0).code == 0
    assert (
        codes(tend(run)) == set() and trainer.left() == trainer.names(300) and resumed_files(trainer) == [300]
    )


@pytest.mark.parametrize(
    "shape", ["generator and discriminator", "a folder for each kind", "sibling folders"]
)
def test_what_is_said_of_one_part_holds_for_the_save(run, shape):
    trainer = Trainer(run, SHAPES[shape])
    trainer.save(*STEPS)
    assert cli("pin", run / list(trainer.files_at(100))[-1]).code == 0
    assert cli("reject", run / list(trainer.files_at(400))[-1]).code == 0
    (run / "favourite").symlink_to(list(trainer.files_at(200))[-1])
    tend(run, latest=1)
    assert trainer.left() == trainer.names(*STEPS) | {"favourite"} and resumed_files(trainer) == [300]
    assert cli("repair", run, "--settle", 0).code == 0 and not trainer.left() & trainer.names(400)
    assert cli("repair", run, "--undo").code == 0 and trainer.left() >= trainer.names(400)


def test_a_copy_of_a_pair_is_still_a_pair(run):
    trainer = Trainer(run.with_name("source"), SHAPES["generator and discriminator"])
    trainer.save(*STEPS)
    run.mkdir()
    for name in sorted(trainer.left()):
        shutil.copy(trainer.run / name, run)
    assert [row["parts"] for row in listed(run)["checkpoints"]] == [
        [f"G_{n}.pth", f"D_{n}.pth"] for n in STEPS[::-1]
    ]


def test_series_still_names_one_part_of_a_joined_save(run):
    Trainer(run, SHAPES["known names for each"]).save(100, 200)
    assert cli("resume", run, "--series", "critic").path.name == "critic_step_200.pt"
    for series, role in (("critic", "c"), ("actor", "model")):
        assert_same_bits(cli("resume", run, "--series", series, "--weights").path, net(200, role))
    assert_same_bits(cli("export", run, "--series", "critic", "-o", run.parent / "out").path, net(200, "c"))


def test_a_pin_and_a_rejection_from_before_the_parts_were_joined_still_hold(run):
    trainer = Trainer(run, SHAPES["known names for each"])
    trainer.save(*STEPS)
    actors = sorted(run.glob("actor_*"))
    for path in actors:
        path.rename(run.parent / path.name)
    cli("pin", run / "critic_step_100.pt"), cli("reject", run / "critic_step_400.pt")
    for path in actors:
        (run.parent / path.name).rename(path)
    tend(run, latest=1)
    assert trainer.left() == trainer.names(100, 300, 400) and resumed_files(trainer) == [300]


def test_nothing_is_deleted_outside_the_watched_path(run):
    trainer = Trainer(run, SHAPES["a folder for each kind"])
    tend(trainer.save(*STEPS) / "nets", latest=1)
    assert trainer.left() == trainer.names(*STEPS)
    assert (
        "outside the watched path" in listed(run / "nets", "--keep-latest", 1)["checkpoints"][-1]["keep"][0]
    )


def test_two_whole_models_side_by_side_stay_apart_and_keep_a_common_step(run):
    trainer = Trainer(run, lambda n: {f"coarse_step_{n}.pt": full(n), f"fine_step_{n}.pt": full(n, "f")})
    trainer.save(100, 200, 300), trainer.save(400, stop_before=1)
    tend(run, latest=1)
    assert trainer.left() == trainer.names(300) | {"coarse_step_400.pt"}
    assert cli("resume", run).code == 2


ONE_OPTIMIZER = {
    "beside files": lambda n: {
        f"lora_{n:06d}.safetensors": lambda path: save_file(net(n), path, {"step": str(n)}),
        "optimizer.pt": adam(n),
    },
    "written first": lambda n: {"optimizer.pt": adam(n * 3 + 1), f"model_step_{n}.pt": net(n)},
    "beside folders": lambda n: {
        f"epoch_{n}/model.pt": net(n),
        "trainer_state/state.pt": {"optimizer": adam(n * 7)},
    },
}


@pytest.mark.parametrize("shape", ONE_OPTIMIZER)
def test_one_overwritten_optimizer_belongs_to_one_save(run, shape):
    trainer = Trainer(run, ONE_OPTIMIZER[shape])
    for step in STEPS[:2]:
        tend(trainer.save(step))
        (weights,) = trainer.names(step) - trainer.names(0)
        assert cli("score", run / weights, f"loss={step}").code == 0
    trainer.save(300)
    assert [row["resumable"] for row in listed(run)["checkpoints"]] == [True, False, False]
    assert codes(tend(run, latest=1, metric="loss:min")) == set() and trainer.left() == trainer.names(
        100, 300
    )
    tend(trainer.save(400, stop_before=1), latest=1)
    assert trainer.left() >= trainer.names(300)
    if shape == "written first":
        assert cli("resume", run).code == 4, "the optimizer is ahead of all weights"
    else:
        assert resumed_files(trainer) == [300]


def test_the_step_in_the_optimizer_outweighs_the_times(run):
    trainer = Trainer(run, ONE_OPTIMIZER["beside files"])
    trainer.save(100, 200, 300), trainer.save(400, stop_before=1)
    subprocess.run(["touch", *sorted(run.iterdir())], check=True)
    assert resumed_files(trainer) == [300]


@pytest.mark.parametrize("next_save", [(), (300,)])
def test_guard_copies_the_overwritten_optimizer(run, next_save):
    trainer = Trainer(run, ONE_OPTIMIZER["beside files"])
    trainer.save(100), tend(trainer.save(200, stop_before=1), guard=True)
    os.utime(write(run / "optimizer.pt", adam(200)), (trainer.clock + 1,) * 2)
    assert codes(tend(run, guard=True)) == set()
    truncate(trainer.save(*next_save) / "optimizer.pt")
    tend(run, guard=True, latest=3)
    point = cli("resume", run, "--json").json
    assert point["step"] == 200 and "guard" in point["path"]


@pytest.mark.parametrize("harm", [os.unlink, truncate])
@pytest.mark.parametrize("name", [".finished.json", "config.json"])
def test_small_files_count(run, name, harm):
    text = json.dumps({"layers": [{"width": 8}] * 4})
    trainer = Trainer(run, lambda n: {f"step_{n}/all.pt": full(n), f"step_{n}/{name}": text})
    harm(trainer.save(100, 200) / "step_200" / name)
    set_mtime(run / "step_200", trainer.clock)
    assert codes(tend(run, latest=1)) == {"incomplete"} and resumed_files(trainer) == [100]


@pytest.mark.parametrize(
    "content", ["a: 1\n", '{"a": 1}\n{"a": 2}\n', "{'a': 1, 'b': 22222222}", '\ufeff{"a": NaN}\r\n']
)
def test_other_text_under_the_suffix_of_json_is_no_damage(run, content):
    trainer = Trainer(run, lambda n: {f"step_{n}/all.pt": full(n), f"step_{n}/config.json": content})
    assert codes(tend(trainer.save(100, 200))) == set()


@pytest.mark.parametrize("name", ["eval_results.json", "BEST", "README.md", "plot.png"])
def test_a_note_in_one_save_is_not_expected_of_the_next(run, name):
    trainer = Trainer(
        run, lambda n: {f"step_{n}/all.pt": full(n)} | ({f"step_{n}/{name}": ""} if n == 100 else {})
    )
    assert codes(tend(trainer.save(100, 200))) == set()


@pytest.mark.parametrize("last, step", [("", 200), ("a: 1", 300)])
def test_yaml_is_cut_short_only_if_it_is_empty(run, last, step):
    def files_at(n):
        return {f"ckpt_{n}.pt": full(n), f"ckpt_{n}.yaml": last if n == 300 else "lr: 0.0033333333333335\n"}

    trainer = Trainer(run, files_at)
    trainer.save(100, 200, 300)
    assert resumed_files(trainer) == [step]


def test_an_end_marker_is_cut_short_if_it_is_far_shorter_than_before(run):
    trainer = Trainer(run, SHAPES["a marker of any name"])
    os.truncate(trainer.save(100, 200, 300) / "sentinel_complete.300", 2)
    assert resumed_files(trainer) == [200]


def test_yaml_that_is_put_beside_a_save_later_stays(run):
    trainer = Trainer(run, lambda n: {f"step_{n}.pt": full(n)})
    write(trainer.save(100, 200) / "step_100.yaml", "note: this one went to the paper\n")
    tend(run, latest=1)
    assert trainer.left() == {"step_100.yaml", "step_200.pt"}


def test_a_file_that_was_seen_to_be_added_is_not_expected_either(run):
    write(run / "step_1/all.pt", full(1))
    tend(run)
    write(run / "step_1/quantised.gguf", "GGUF")
    write(run / "step_2/all.pt", full(2))
    assert codes(tend(run)) == set()


def test_a_torn_save_does_not_push_out_fuller_ones_that_were_misjudged(run):
    index = json.dumps({"weight_map": {"in.weight": "elsewhere.bin"}})
    trainer = Trainer(run, lambda n: {f"step_{n}/all.pt": full(n), f"step_{n}/odd.bin.index.json": index})
    trainer.save(100, 200, 300), trainer.save(400, stop_before=1)
    tend(run, latest=1)
    assert trainer.left() >= trainer.names(300)


@pytest.mark.parametrize("name", ["final_attempt", "llama_step_5000"])
def test_a_folder_with_a_saves_name_and_a_series_inside_is_a_run(tmp_path, name):
    trainer = Trainer(tmp_path / name / "out", lambda n: {f"vae_{n}.pt": full(n)})
    assert (
        cli("resume", trainer.save(100, 200)).path.name == cli("resume", tmp_path).path.name == "vae_200.pt"
    )


def test_a_folder_with_a_round_number_in_its_name_is_still_a_run(tmp_path):
    run = Trainer(tmp_path / "cifar100", lambda n: {f"vae_{n}.pt": full(n), "train.bin": bytes(10**6)}).save(
        50, 100
    )
    assert cli("resume", run).path.name == cli("resume", tmp_path).path.name == "vae_100.pt"


@pytest.mark.parametrize("names", [("student", "teacher"), ("model_c", "model_d"), ("resnet", "vit")])
def test_two_models_that_are_each_scored_keep_the_step_of_each_best(run, names):
    def files_at(step):
        return {
            f"{name}_step_{step}.pt": full(step, name, best // 50, val_loss=abs(step - best))
            for name, best in zip(names, (200, 300), strict=True)
        }

    trainer = Trainer(run, files_at)
    tend(trainer.save(*STEPS), latest=1, metric="val_loss:min")
    assert trainer.left() == trainer.names(200, 300, 400)


@pytest.mark.parametrize(
    "file, content, kept", [(".ckptd-pause", "", STEPS), ("best.txt", "100.state", (100, 400))]
)
def test_a_pause_or_a_pointer_in_a_side_folder_counts(run, file, content, kept):
    trainer = Trainer(run, SHAPES["a folder for each kind"])
    write(trainer.save(*STEPS) / "states" / file, content)
    tend(run, latest=1)
    assert trainer.left() == trainer.names(*kept) | {f"states/{file}"}


def test_parts_that_are_written_minutes_apart_are_joined(run):
    trainer = Trainer(run, SHAPES["generator and discriminator"])
    for step in STEPS[:3]:
        set_mtime(trainer.save(step) / f"D_{step}.pth", trainer.clock + 120)
        tend(run, latest=1)
    tend(trainer.save(400, stop_before=1), latest=1)
    assert trainer.left() == trainer.names(300) | {"G_400.pth"} and resumed_files(trainer) == [300]


def test_an_optimizer_that_is_ahead_of_all_weights_belongs_to_none(run):
    write(Trainer(run, ONE_OPTIMIZER["beside files"]).save(100, 200, 300) / "optimizer.pt", adam(400))
    subprocess.run(["touch", *sorted(run.iterdir())], check=True)
    assert cli("resume", run).code == 4


@pytest.mark.parametrize(
    "files_at",
    [
        lambda n: {f"env_{chr(97 + n // 100)}.txt": "a"},
        lambda n: {"config.json": ""},
        lambda n: {"trace.json": '[{"a": 1},'},
    ],
)
def test_small_files_that_are_always_odd_are_no_damage(run, files_at):
    trainer = Trainer(
        run,
        lambda n: {
            f"step_{n}/{name}": content for name, content in ({"all.pt": full(n)} | files_at(n)).items()
        },
    )
    assert codes(tend(trainer.save(*STEPS))) == set()


def test_a_logged_value_is_a_score(run):
    trainer = Trainer(run, lambda n: {f"ep_{n}_return_{-abs(n - 210) / 7:.2f}.pth": full(n)})
    tend(trainer.save(*STEPS), latest=1, metric="return:max")
    assert trainer.left() == trainer.names(200, 400)


def test_scores_in_a_small_yaml_file_rank(run):
    trainer = Trainer(
        run, lambda n: {f"step_{n}/all.pt": full(n), f"step_{n}/meta.yaml": f"WER: {abs(n - 210)}.5\r\n"}
    )
    tend(trainer.save(*STEPS), latest=1, metric="wer:min")
    assert trainer.left() == trainer.names(200, 400)


def test_a_latest_twin_shows_that_numbers_are_steps(run):
    trainer = Trainer(run, lambda n: {"latest_net.pth": net(n), f"{n // 100}_net.pth": net(n)})
    tend(trainer.save(*STEPS), latest=1)
    assert trainer.left() == trainer.names(400)


def test_without_evidence_nothing_is_pruned_and_the_layout_that_would_allow_it_is_given(run):
    trainer = Trainer(run, lambda n: {f"sr_G_{n}.pth": net(n), f"sr_D_{n}.pth": net(n, "D", 6)})
    tend(trainer.save(*STEPS), latest=1)
    assert trainer.left() == trainer.names(*STEPS)
    (reason,) = listed(run, "--keep-latest", 1)["checkpoints"][-1]["keep"]
    write(config := run.parent / "config.yaml", reason.partition("set ")[2])
    assert spawn("run", run, "--once", "--settle", 0, "--keep-latest", 1, "-c", config).code == 0
    assert trainer.left() == trainer.names(400)


def test_weights_in_several_files_are_given_as_the_trainer_saved_them(run):
    Trainer(run, lambda n: {f"sr_G_{n}.pth": net(n), f"sr_D_{n}.pth": net(n, "D", 6)}).save(*STEPS)
    given = cli("resume", run, "--weights")
    assert given.path == run / "sr_G_400.pth" and "the trainer's own file" in given.err


def test_one_torch_file_of_weights_is_converted_unless_that_is_turned_off(run):
    Trainer(run, lambda n: {f"step_{n}.pt": net(n)}).save(100, 200)
    assert_same_bits(cli("resume", run, "--weights").path, net(200))
    assert cli("resume", run, "--weights", "--no-convert").path == run / "step_200.pt"
    started = spawn("exec", run, "--weights", "--resume-flag=--init", "--", "echo")
    assert started.out == f"--init {run}/step_200.pt\n"


def test_files_of_an_unknown_format_count_once_they_are_marked_as_finished(run):
    trainer = Trainer(
        run, lambda n: {f"model_{n}.bin": b"\1" * n, f"state_{n}_0.bin": b"\2" * n, f"DONE_{n}": ""}
    )
    trainer.save(100, 200, 300), trainer.save(400, stop_before=2)
    assert resumed_files(trainer) == [300]
    rows = {row["step"]: (row["state"], row["checks"]) for row in listed(run)["checkpoints"]}
    assert rows[300] == ("good", ["marker"]) and rows[400][0] == "unreadable"


def test_a_first_save_of_accelerate_beside_a_file_of_weights_is_whole(run):
    (state := run / "lora-step00000500-state").mkdir(parents=True)
    for file in (run / "lora-step00000500.safetensors", state / "model.safetensors"):
        save_file(net(500), file)
    torch.save(adam(500), state / "optimizer.bin")
    torch.save({"step": 0}, state / "random_states_0.pkl")
    assert cli("resume", run).path == state


def test_a_json_file_that_was_first_read_as_optional_is_still_checked_once_it_is_needed(run):
    (folder := run / "step_1").mkdir(parents=True)
    (folder / "metadata.json").write_text('{"sharded_backend": "tor')
    parsed = ParsedCheckpoint(lone_candidate(folder))
    assert (parsed.document("metadata.json", needed=False), parsed.findings) == ({}, [])
    parsed.document("metadata.json"), parsed.document("metadata.json")
    assert [finding.file for finding in parsed.findings] == ["step_1/metadata.json"]


def test_a_weighted_f1_is_a_score_and_a_weight_is_not(run):
    numbers = {"f1_weighted": 0.5, "max_error": 2.0, "loss_weight": 0.1, "max_accuracy": 0.9}
    write(run / "step_1.pt", full(1) | {"metrics": numbers})
    assert listed(run)["checkpoints"][0]["metrics"] == {"f1_weighted": 0.5, "max_error": 2.0}


@pytest.mark.parametrize(
    "harm", [truncate, flip_bit, *(lambda path, n=n: path.write_bytes(bytes(n)) for n in (0, 999))]
)
@pytest.mark.parametrize("name", ["extra", "replay_buffer", "part.b"])
def test_a_file_of_any_name_beside_the_model_is_checked_by_its_contents(run, name, harm):
    trainer = Trainer(
        run, lambda n: {f"step_{n}/all.pt": full(n), f"step_{n}/{name}": {"x": torch.ones(999)}}
    )
    harm(trainer.save(100, 200, 300) / "step_300" / name)
    set_mtime(run / "step_300", trainer.clock)
    tend(run, latest=1)
    assert trainer.left() == trainer.names(200, 300) and resumed_files(trainer) == [200]


def test_raw_data_that_starts_like_a_pickle_is_no_damage(run):
    trainer = Trainer(
        run, lambda n: {f"step_{n}/all.pt": full(n), f"step_{n}/blob": b"\x80\x03" + b"\xff" * 99}
    )
    assert codes(tend(trainer.save(100, 200), latest=1)) == set() and trainer.left() == trainer.names(200)


@pytest.mark.parametrize(
    "files",
    [
        {"trainer_state.json": json.dumps({"global_step": 5, "seen": 80})},
        {"training_args.bin": argparse.Namespace(save_steps=100)},
        {"model_weight_pp-rank-0-of-1_tp-rank-0-of-1.safetensors": lambda path: save_file(net(1), path)},
    ],
)
def test_a_file_with_a_familiar_name_does_not_bring_a_trainers_rules(run, files):
    def files_at(n):
        return {f"checkpoint-{n}/{name}": content for name, content in ({"all.pt": full(n)} | files).items()}

    trainer = Trainer(run, files_at)
    assert codes(tend(trainer.save(*STEPS), latest=1)) == set() and trainer.left() == trainer.names(400)


@pytest.mark.parametrize("suffix", [".yaml", ".onnx"])
def test_what_the_trainer_writes_under_a_saves_own_name_goes_with_it(run, suffix):
    trainer = Trainer(run, lambda n: {f"ball-{n}.pt": full(n), f"ball-{n}{suffix}": "a: 1\n"})
    trainer.save(100, 200, 300), trainer.save(400, stop_before=1)
    assert resumed_files(trainer) == [400 if suffix == ".onnx" else 300]
    tend(trainer.save(400), latest=1)
    assert trainer.left() == trainer.names(400)


@pytest.mark.parametrize("key, is_pruned", [("cur_iter", True), ("n_step", False), ("max_iter", False)])
def test_a_counter_under_another_key_shows_that_numbers_are_steps(run, key, is_pruned):
    trainer = Trainer(run, lambda n: {f"ckpt_{n}.pt": {"model": net(n), key: n}})
    tend(trainer.save(1, 2, 3), latest=1)
    assert trainer.left() == (trainer.names(3) if is_pruned else trainer.names(1, 2, 3))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_file_for_each_tensor_is_exported_whole_or_not_at_all(run, ranks):
    def files_at(n):
        files = {f"{n}/optimizer/state.pt": adam(n)}
        for name, tensor in net(n).items():
            own = [f"_tp-rank-{rank}-of-{ranks}" for rank in range(ranks)] if "weight" in name else [""]
            for part in own:
                path = f"{n}/model/{name.replace('.', '/')}{part}.safetensors"
                files[path] = lambda path, tensor=tensor: save_file({"data": tensor}, path)
        return files

    trainer = Trainer(run, files_at)
    assert codes(tend(trainer.save(*STEPS), latest=1)) == set() and trainer.left() == trainer.names(400)
    exported = cli("export", run, "-o", run.parent / "out")
    assert len(load_file(exported.path)) == 3 if ranks == 1 else "cannot be merged" in exported.err


@pytest.mark.parametrize("name", ["resnet50.pth", "pretrain_768_resume.pth"])
def test_an_overwritten_name_may_have_the_models_size_in_it(run, name):
    trainer = Trainer(run, lambda n: {name: full(n, step=n)})
    for step in STEPS:
        assert cli("resume", trainer.save(step), "--json").json["step"] == step


def test_names_that_have_a_score_only_for_each_best_are_one_series(run):
    trainer = Trainer(run, lambda n: {f"epoch_{n}{f'_lift_success_0.{n}' * (n % 200 > 0)}.pt": full(n)})
    assert cli("resume", trainer.save(100, 200, 300)).path.name == "epoch_300_lift_success_0.300.pt"
    assert codes(tend(trainer.save(400))) == set()
    tend(trainer.save(500, 600), latest=1)
    assert trainer.left() == trainer.names(300, 500, 600), "held, the last with a score, and the latest"


def test_a_last_save_without_a_number_has_the_overwritten_optimizer(run):
    def files_at(n):
        name = "lora.safetensors" if n == 400 else f"lora_{n:06d}.safetensors"
        return {name: lambda path: save_file(net(n), path, {"step": str(n)}), "optimizer.pt": adam(n)}

    assert cli("resume", Trainer(run, files_at).save(*STEPS)).path.name == "lora.safetensors"


def test_folders_with_small_numbers_are_saves_beside_files_with_the_same(run):
    def files_at(n):
        return {f"style-{n:04d}-state/all.pt": full(n * 15, epoch=n), f"style-{n:04d}.pt": net(n * 15)}

    assert cli("resume", Trainer(run, files_at).save(2, 4, 6)).path.name == "style-0006-state"
