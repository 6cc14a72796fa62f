"""One node's share of a save is never deleted, repaired, called good or taken for an empty run."""

import argparse
import fnmatch
import shutil

import pytest
import torch
from support.driving import cli, resumed, spawn, states, tend
from support.mirrors import commits_in, resume, send
from support.parts import Trainer, adam, full, net
from support.saves import snapshot, steps_in


def share_of(whole, node, without=(), only=("*",), saves="*"):
    """Copy the saves of a run, with just those of their files that one node would have."""

    def left_out(folder, names):
        is_own = (name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in only))
        return set(names) - {name for name in is_own if name not in without}

    for save in whole.glob(saves):
        shutil.copytree(save, node / save.name, ignore=left_out)
    return node


def assert_left_alone(node, tmp_path):
    before = snapshot(node)
    (mirror := tmp_path / "mirror").mkdir(exist_ok=True)
    assert set(states(node).values()) == {"unreadable"} and "one node's share" in cli("verify", node).out
    send(node, mirror, latest=1)
    cli("repair", node, "--settle", 0, "--allow-fresh-start")
    assert spawn("exec", node, "--settle", 0, "--", "true").code == 4
    assert snapshot(node) == before and not commits_in(mirror)


DCP_NODES = [{"without": ["__1_0.distcp"]}, {"only": ["__1_0.distcp"]}]


@pytest.mark.integration
@pytest.mark.parametrize("saves", ["step-10", "step-*"])
@pytest.mark.parametrize("files", DCP_NODES, ids=["first", "second"])
def test_a_share_of_a_distributed_checkpoint(trained, run, tmp_path, files, saves):
    assert_left_alone(share_of(trained("dcp_ranks sync"), run, saves=saves, **files), tmp_path)


@pytest.mark.parametrize("files", DCP_NODES, ids=["first", "second"])
def test_the_mirrors_save_does_not_displace_a_share(real_run, run, tmp_path, monkeypatch, files):
    monkeypatch.setenv("CKPTD_SETTLE", "0")
    (mirror := tmp_path / "mirror").mkdir()
    send(whole := real_run("dcp_ranks sync"), mirror)
    before = snapshot(share_of(whole, run, **files))
    refused = resume(run, mirror)
    assert refused.code and "one node's share" in refused.err and snapshot(run) == before


def test_a_lost_shard_beside_whole_saves_is_repaired_and_yet_never_deleted(real_run):
    run = real_run("dcp_ranks sync")
    later = [shutil.move(run / f"step-{step}", run.parent) for step in (40, 50, 60)]
    (run / "step-30/__1_0.distcp").unlink()
    assert states(run)[30] == "incomplete" and resumed(run) == "step-20"
    assert cli("repair", run, "--settle", 0).code == 0 and steps_in(run) == [10, 20]
    for save in later:
        shutil.move(save, run)
    tend(run, latest=1)
    assert steps_in(run) == [60] and list(run.glob(".ckptd/quarantine/*/*/__0_0.distcp"))


def test_a_first_save_that_was_killed_before_its_marker_is_no_share(trained, run):
    share_of(trained("dcp_ranks sync"), run, only=["__0_0.distcp"], saves="step-10")
    assert states(run) == {10: "incomplete"} and cli("resume", run).code == 3


def pieces_for_hugging_face(trained, run, *numbers):
    """A first save of DCP's Hugging Face writer, which numbers the ranks from 1."""
    piece = "step-10/sharded/shard-{:05d}-model-00001-of-00001.safetensors"
    (run / "step-10/sharded").mkdir(parents=True)
    for number in numbers:
        shutil.copy(trained("dcp_ranks hf") / piece.format(2 - number % 2), run / piece.format(number))
    return run


@pytest.mark.parametrize(("numbers", "ranks"), [((2,), "rank 1,"), ((3, 4), "ranks 2 to 3,")])
def test_a_share_whose_ranks_are_numbered_from_one(trained, run, tmp_path, numbers, ranks):
    assert_left_alone(pieces_for_hugging_face(trained, run, *numbers), tmp_path)
    assert ranks in cli("verify", run).out


def test_the_piece_of_the_first_rank_alone_is_no_share(trained, run):
    pieces_for_hugging_face(trained, run, 1)
    assert states(run) == {10: "incomplete"} and cli("resume", run, "--weights").code == 3


TRAINER_STATE = ["optimizer.pt", "scheduler.pt", "trainer_state.json", "training_args.bin"]


@pytest.mark.integration
@pytest.mark.parametrize("saves", ["checkpoint-2", "checkpoint-*"])
@pytest.mark.parametrize(
    ("on_each_node", "files"),
    [
        (False, {"without": ["rng_state_1.pth"]}),
        (False, {"only": ["rng_state_1.pth"]}),
        (True, {"without": ["rng_state_1.pth"]}),
        (True, {"only": ["rng_state_1.pth", *TRAINER_STATE]}),
    ],
)
def test_a_share_of_a_trainers_save(real_run, run, tmp_path, on_each_node, files, saves):
    whole = real_run("hf_trainer plain")
    for save in whole.glob(saves):
        arguments = torch.load(save / "training_args.bin", weights_only=False)
        arguments.distributed_state = argparse.Namespace(num_processes=2)
        arguments.save_on_each_node = on_each_node
        torch.save(arguments, save / "training_args.bin")
        shutil.copy((save / "rng_state.pth").rename(save / "rng_state_0.pth"), save / "rng_state_1.pth")
    assert set(states(whole).values()) == {"good"}
    assert_left_alone(share_of(whole, run, saves=saves, **files), tmp_path)


@pytest.mark.parametrize(
    ("name", "ranks", "stored"),
    [
        ("step_{n}_rank{rank}.pt", (2, 3), {}),
        ("step_{n}/shard_{rank}.pt", (4, 5, 6, 7), {}),
        ("step_{n}/model-rank{rank}-of-4.pt", (0, 1), {}),
        ("step_{n}/rank_{rank}.pt", (0, 1), {"world_size": 4}),
        ("step_{n}/rank_{rank}.pt", (1,), {"world_size": 2}),
    ],
)
def test_a_share_of_an_unknown_trainers_save(run, name, ranks, stored):
    trainer = Trainer(run, lambda n: {name.format(n=n, rank=rank): full(n, rank, **stored) for rank in ranks})
    tend(trainer.save(100), latest=1)
    assert states(run) == {100: "unreadable"} and cli("resume", run).code == 4
    tend(trainer.save(200), latest=1)
    assert states(run) == {100: "unreadable", 200: "unreadable"}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("step_{n}_rank{rank}.pt", (0,)),
        ("step_{n}/tp_rank_{rank}.pt", (0, 1)),
        ("step_{n}/rank_{rank}.pt", (1, 2, 3, 4)),
    ],
)
def test_ranks_that_save_for_all_are_no_share(run, name, ranks):
    trainer = Trainer(run, lambda n: {name.format(n=n, rank=r): full(n, r, world_size=4) for r in ranks})
    tend(trainer.save(100, 200), latest=1)
    assert states(run) == {200: "good"}


def test_a_save_that_was_killed_between_its_ranks_is_still_repaired(run):
    trainer = Trainer(run, lambda n: {f"step_{n}/rank_{r}.pt": full(n, r, world_size=4) for r in range(4)})
    trainer.save(100), trainer.save(200, stop_before=2)
    assert cli("repair", run, "--settle", 0).code == 0 and trainer.left() == trainer.names(100)


def test_the_rank_of_an_adapter_makes_no_share(run):
    tend(Trainer(run, lambda n: {f"lora_step_{n}_rank8.pt": full(n)}).save(100, 200), latest=1)
    assert states(run) == {200: "good"}


@pytest.mark.parametrize("steps", [(10, 20), (10, 20, 30, 40, 50)])
def test_gathering_one_step_does_not_condemn_the_other_shares(run, steps):
    def files_at(step):
        kinds = {"model": net(step), "optim": adam(step), "extra_state": {"rng": torch.get_rng_state()}}
        return {
            f"global_step_{step}/actor/{kind}_world_size_4_rank_{rank}.pt": state
            for rank in range(4 if step == 10 else 2)
            for kind, state in kinds.items()
        } | {
            f"global_step_{step}/data.pt": {"position": step},
            "latest_checkpointed_iteration.txt": str(step),
        }

    before = snapshot(Trainer(run, files_at).save(*steps))
    tend(run, latest=1)
    spawn("exec", run, "--settle", 0, "--", "true")
    assert snapshot(run) == before


def test_a_rejected_share_goes(real_run):
    run = real_run("dcp_ranks sync")
    for step in (10, 20):
        (run / f"step-{step}/__1_0.distcp").unlink()
    cli("reject", run / "step-10")
    tend(run, latest=1)
    assert steps_in(run) == [20, 60]
