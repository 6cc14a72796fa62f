"""A good save goes only if a later one is shown to take its place, whatever the names suggest."""

import json
import random
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from support.driving import cli, codes, listed, reconciler_of, resumed, tend
from support.mirrors import commits_in, send
from support.parts import Trainer, adam, full, net, write
from support.saves import steps_in, truncate, write_run

found_or_live = pytest.mark.parametrize("is_live", [False, True], ids=["found", "live"])


def train(run, files, is_live=False, **settings):
    """Write `files` ten minutes apart, prune after each or at the end, and return what is left."""
    trainer = Trainer(run, lambda name: {name: files[name]})
    for name in files:
        trainer.save(name)
        if is_live:
            tend(run, **{"latest": 1} | settings)
    tend(run, **{"latest": 1} | settings)
    return trainer.left()


def why(path):
    return cli("why", path, "--json").json["why"]


def kept_because(run, name):
    (row,) = (row for row in listed(run, "--keep-latest", 1)["checkpoints"] if row["path"] == name)
    return "; ".join(row["keep"])


def layer(index):
    return {f"layers.{index}.{name}": tensor for name, tensor in net(index).items()}


# Each file is the only save of something, and the text is in the reason why the first one stays.
SEPARATE = {
    "ranks": ({f"checkpoint_{rank}.pt": full(1000, rank, step=1000) for rank in range(4)}, "no further"),
    "ranks without a counter": ({f"checkpoint_{rank}.pt": net(0, rank) for rank in range(4)}, "nothing says"),
    "n-step returns": ({f"dqn_n_step_{n}.pt": full(50_000, n) for n in (1, 3, 5)}, "no further"),
    "n-step returns that ran ever longer": (
        {f"dqn_n_step_{n}.pt": full(steps, n) for n, steps in ((1, 41_000), (3, 47_000), (5, 48_500))},
        "nothing says",
    ),
    "epochs of warm-up": (
        {f"warmup_epoch_{n}.pt": {"model": net(n), "epoch": 90} for n in (1, 5)},
        "no further",
    ),
    "folds that stopped early": (
        {f"ckpt_{fold}.pt": full(steps, fold) for fold, steps in enumerate((2100, 3400, 1800, 2600))},
        "nothing says",
    ),
    "folds with a copy of the last": (
        {f"ckpt_{fold}.pt": full(steps, fold) for fold, steps in enumerate((2100, 3400, 3500))}
        | {"ckpt_last.pt": full(3500, 2)},
        "nothing says",
    ),
    "folds in folders": (
        {f"checkpoint-{fold}/model.pt": full(steps, fold) for fold, steps in enumerate((210, 340, 350))},
        "nothing says",
    ),
    "folds that say so inside": (
        {f"epoch_{n}.pt": full(n * 10, epoch=n, fold=n) for n in (3, 7)},
        "another fold",
    ),
    "seeds without a counter": (
        {f"checkpoint_{seed}.pt": net(seed) for seed in (42, 123, 2024)},
        "nothing says",
    ),
    "stages of a pipeline": ({f"checkpoint_{n * 8}.pt": layer(n * 8) for n in range(3)}, "other names"),
    "depths": (
        {f"checkpoint_{2 * n}.pt": {k: v for i in range(n) for k, v in layer(i).items()} for n in (1, 2, 3)},
        "nothing says",
    ),
    "widths": (
        {f"model_epoch_{n}.pt": full(n * 100, width=n, epoch=n) for n in (10, 20, 30)},
        "other shapes",
    ),
    "shares of the data": (
        {f"model_{n}.pt": full(n * 100, args={"data": {"percent": n}}) for n in (10, 20, 30)},
        "another data.percent",
    ),
    "amounts of data, for equally many epochs": (
        {f"model_{n}.pt": full(n * 40, epoch=20) for n in (25, 50, 100)},
        "nothing says",
    ),
    "folds of a data module": (
        {f"epoch={n}.ckpt": full(n * 10, epoch=n, datamodule_hyper_parameters={"fold": n}) for n in (3, 5)},
        "another fold",
    ),
    "arguments as JSON text": (
        {f"step_{n}.pt": full(n, args=json.dumps({"pretrained_checkpoint": f"{n}.pt"})) for n in (10, 20)},
        "another pretrained_checkpoint",
    ),
    "two splits": ({f"net_val_split_0.{n}_step_{n}00.pt": full(n * 100) for n in (1, 2)}, "0.1 in its name"),
    "two names": ({"bert_full_step_100.pt": full(100), "bert_step_200.pt": full(200)}, "named otherwise"),
}


@found_or_live
@pytest.mark.parametrize("case", SEPARATE)
def test_separate_things_with_the_names_of_a_series_all_stay(run, case, is_live):
    files, reason = SEPARATE[case]
    assert train(run, files, is_live) == files.keys()
    assert reason in kept_because(run, next(iter(files)).partition("/")[0])


@pytest.mark.integration
@pytest.mark.parametrize("case", SEPARATE)
def test_they_stay_in_a_mirror_too(run, tmp_path, case):
    (mirror := tmp_path / "mirror").mkdir()
    train(run, SEPARATE[case][0])
    send(run, mirror)
    shutil.rmtree(run)
    cli("resume", run, "--mirror", mirror, "--weights", "--hold", 0)
    send(run, mirror, m_latest=1)
    assert {file[0] for commit in commits_in(mirror).values() for file in commit["files"]} == SEPARATE[case][
        0
    ].keys()


@pytest.mark.parametrize("case", ["ranks", "folds that stopped early", "widths", "two names"])
def test_retiring_spares_them(run, tmp_path, case):
    files = SEPARATE[case][0]
    train(run, files)
    assert cli("retire", run, "-o", tmp_path / "out", "--idle", 0, "--yes").code == 0
    spared = {path.name for path in run.glob("*.pt")}
    assert spared == files.keys() - {"bert_step_200.pt"}


@pytest.mark.parametrize(
    "case", ["ranks", "seeds without a counter", "widths", "shares of the data", "two splits"]
)
def test_the_printed_layout_makes_them_a_series(run, case):
    files = SEPARATE[case][0]
    train(run, files)
    config = write(run.parent / "config.yaml", kept_because(run, next(iter(files))).partition("set ")[2])
    plans = [row["plan"] for row in listed(run, "--keep-latest", 1, "-c", config)["checkpoints"]]
    assert plans == ["keep", *["delete"] * (len(files) - 1)]


def resumed_with(step, /, **arguments):
    return full(step, step=step, args={"lr": 0.1, "layers": [8, 2]} | arguments)


SERIES = {
    "epochs from zero": {f"checkpoint_{n}.pt": full(500 * n + 500, epoch=n) for n in range(4)},
    "a count of saves in folders": {f"checkpoint_{n}/all.pt": full(500 * n + 500) for n in range(4)},
    "weights by epoch": {f"model_epoch_{n}.pt": net(n) for n in (1, 2, 3, 4)},
    "weights at even intervals": {f"checkpoint_{n}.pt": net(n) for n in (100, 200, 300, 400, 600, 642)},
    "steps within one epoch": {f"step_{n}.pt": {"model": net(n), "epoch": 1} for n in (10, 20, 30)},
    "many updates for each step": {f"step_{n}.pt": full(n * 20) for n in (10, 20, 30, 40)},
    "an optimizer from an earlier training": {f"step_{n}.pt": full(9000 + n) for n in (100, 200, 300)},
    "a score before the step": {
        f"net_val_loss_{loss}_step_{n}.pt": full(n)
        for n, loss in ((1, 0.52), (2, 0.17), (3, 0.31), (4, 0.31))
    },
    "a score after the step": {f"step_{n}_loss_{loss}.pt": full(n) for n, loss in ((1, 0.52), (2, 0.17))},
    "arguments that change at a restart": {
        "step_1.pt": resumed_with(1, resume=None, start_epoch=0, weights="", master_port=1, step=1),
        "step_2.pt": resumed_with(
            2, resume=True, start_epoch=1, weights="/old/step_1.pt", master_port=2, step=2
        ),
    }
    | {"step_3.pt": resumed_with(3, weights="/old/step_2.pt", added_since=True)},
    "a model that gains layers": {
        f"step_{n}.pt": {"model": {k: v for i in range(n * 9) for k, v in layer(i).items()}, "step": n}
        for n in (1, 2, 3)
    },
    "weights alone, and then with an optimizer": {"step_1.pt": net(1), "step_2.pt": full(2)},
}


@found_or_live
@pytest.mark.parametrize("case", SERIES)
def test_a_real_series_is_pruned(run, case, is_live):
    assert train(run, SERIES[case], is_live) == {[*SERIES[case]][-1]}


@pytest.mark.parametrize("case", SERIES)
@pytest.mark.integration
def test_a_real_series_is_pruned_in_a_mirror(run, tmp_path, case):
    (mirror := tmp_path / "mirror").mkdir()
    train(run, SERIES[case], True, mirror__to=str(mirror), mirror__keep__latest=1, export="none")
    assert [commit["files"][0][0] for commit in commits_in(mirror).values()] == [[*SERIES[case]][-1]]


@found_or_live
@pytest.mark.parametrize(
    "names",
    [
        ("net_val_split_0.1_step_{}.pt", "net_val_split_0.2_step_{}.pt", "net_val_split_0.3_step_{}.pt"),
        ("step_{}_val_split_0.1.pt", "step_{}_val_split_0.2.pt", "step_{}_val_split_0.3.pt"),
        ("bert_full_step_{}.pt", "bert_step_{}.pt", "bert_step_{}.pth"),
    ],
)
def test_runs_that_differ_by_a_part_of_their_names_each_keep_their_last_save(run, names, is_live):
    steps = (90, 180, 270), (80, 160, 240, 320), (70, 140, 210, 280, 350)
    files = {name.format(n): full(n, name) for name, own in zip(names, steps, strict=True) for n in own}
    assert train(run, files, is_live) == {
        name.format(own[-1]) for name, own in zip(names, steps, strict=True)
    }


RANKS = [
    "step_{step}_rank{rank}.ckpt",
    "ckpt_{step}_{rank}.pt",
    "checkpoint_{rank}_{step}.pt",
    "r{rank}_step_{step}.pt",
]


def on_two_ranks(run, name):
    """Step 200 is the best, and only rank 0 records the score."""

    def files_at(step):
        scores = [{"val_loss": abs(step - 200) + 0.1}, {}]
        return {name.format(step=step, rank=n): full(step, n, step=step, **scores[n]) for n in (0, 1)}

    return Trainer(run, files_at)


@found_or_live
@pytest.mark.parametrize("name", RANKS)
def test_the_best_save_keeps_every_rank(run, name, is_live):
    trainer = on_two_ranks(run, name)
    for step in (100, 200, 300, 400, 500):
        trainer.save(step)
        if is_live or step == 500:
            tend(run, latest=1, metric="val_loss:min")
    assert trainer.left() >= trainer.names(200, 500) and name.format(step=300, rank=0) not in trainer.left()
    # Where nothing shows that the other files are ranks, they wait for scores of their own.
    (run / "eval.csv").write_text("step,val_loss\n100,100.1\n200,0.1\n300,100.1\n400,200.1\n500,300.1\n")
    tend(run, latest=1, metric="val_loss:min", scores="eval.csv")
    assert trainer.left() == trainer.names(200, 500) | {"eval.csv"}


@pytest.mark.parametrize("name", RANKS)
def test_a_save_that_lacks_a_rank_replaces_nothing(run, name):
    trainer = on_two_ranks(run, name)
    trainer.save(100, 200, 300), trainer.save(400, stop_before=1)
    tend(run, latest=1)
    assert trainer.left() >= trainer.names(300) and not trainer.left() & trainer.names(100)


def test_ranks_without_a_label_keep_the_last_step_at_which_all_are_good(run):
    trainer = on_two_ranks(run, RANKS[1])
    trainer.save(100, 200, 300, 400)
    for name in ("ckpt_300_0.pt", "ckpt_400_1.pt"):
        (run / name).unlink()
    tend(run, latest=1)
    assert trainer.left() == trainer.names(200) | {"ckpt_300_1.pt", "ckpt_400_0.pt"}


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rejection_of_one_ranks_file_holds_once_the_ranks_are_joined(run, rank):
    on_two_ranks(run, RANKS[0]).save(100, 200)
    others = [path.rename(run.parent / path.name) for path in run.glob(f"*rank{1 - rank}.ckpt")]
    assert cli("reject", run / f"step_200_rank{rank}.ckpt").code == 0
    for path in others:
        path.rename(run / path.name)
    assert resumed(run) == "step_100_rank0.ckpt"


def test_each_rank_may_have_a_pointer_of_its_own(run):
    trainer = on_two_ranks(run, "model_{step}.rank_{rank}.pth")
    trainer.save(100, 200, 300)
    pointers = [write(run / f"last_checkpoint.rank_{n}", f"model_200.rank_{n}.pth") for n in (0, 1)]
    tend(run, latest=1)
    assert trainer.left() == trainer.names(200, 300) | {path.name for path in pointers}
    truncate(trainer.save(400) / "model_400.rank_1.pth")
    write(pointers[0], "model_400.rank_0.pth"), write(pointers[1], "model_400.rank_1.pth")
    assert cli("repair", run, "--settle", 0).code == 0
    assert [path.read_text() for path in pointers] == ["model_300.rank_0.pth", "model_300.rank_1.pth"]


def test_the_last_save_before_tensors_were_renamed_stays_until_a_later_one_is_accepted(run):
    for step in (100, 200, 300, 400):
        prefix = "layers.0._orig_mod." if step > 200 else "layers.0."
        state = {
            "model": {prefix + name: weight for name, weight in net(step).items()},
            "optimizer": adam(step),
        }
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, checkpoint_id=run / f"step-{step}", no_dist=True)
    tend(run, latest=1)
    assert steps_in(run) == [200, 400] and "`ckptd accept` that save" in why(run / "step-200")
    assert "step-200" in cli("accept", run / "step-400").out
    tend(run, latest=1)
    assert steps_in(run) == [400]


def test_the_guard_copy_from_before_tensors_were_renamed_stays_too(run):
    tend(write(run / "last.pt", full(1, step=1)).parent, guard=True)
    tend(write(run / "last.pt", {"model": layer(0), "optimizer": adam(2), "step": 2}).parent, guard=True)
    assert [row["step"] for row in listed(run)["checkpoints"]] == [2, 1]


@found_or_live
@pytest.mark.parametrize("losses", [(0.1, 0.35), (0.35, 0.1)])
def test_a_step_that_is_trained_again_under_another_score_is_another_save(run, losses, is_live):
    scores = [(1, 0.9), (2, 0.5), (3, losses[0]), (3, losses[1]), (4, 0.3), (5, 0.2)]
    files = {f"epoch{n}_loss{loss}.pt": full(n * 100, loss, epoch=n) for n, loss in scores}
    assert train(run, files, is_live, metric="loss:min") == {"epoch3_loss0.1.pt", "epoch5_loss0.2.pt"}
    assert "incomplete" not in codes(tend(run))


@found_or_live
@pytest.mark.parametrize(
    "names", [("bert_full_step_{}.pt", "bert_step_{}.pt"), ("lora_rank4_step_{}.pt", "lora_rank8_step_{}.pt")]
)
def test_a_later_run_with_the_same_steps_is_no_part_of_the_first(run, names, is_live):
    files = {
        name.format(n): full(n, name) for name, end in zip(names, (3, 5), strict=True) for n in range(1, end)
    }
    assert train(run, files, is_live) == {names[0].format(2), names[1].format(4)}
    assert cli("repair", run, "--settle", 0).code == 0
    assert resumed(run, "--series", names[1].partition("_")[0]) == names[1].format(4)


@found_or_live
def test_two_runs_that_differ_by_a_generic_word_are_two_series(run, is_live):
    files = {f"{name}_step_{n}.pt": full(n, name) for name in ("gpt", "gpt_full") for n in (1, 2, 3, 4)}
    assert train(run, files, is_live, latest=2) == {name for name in files if name[-4] in "34"}
    assert "--series gpt_full" in cli("resume", run).err


def test_ranks_that_are_gathered_later_are_still_one_save(run):
    for rank in (0, 1):
        trainer = Trainer(run, lambda n, rank=rank: {f"step_{n}_rank{rank}.pt": full(n, rank)})
        trainer.clock += rank * 7200
        trainer.save(100, 200, 300)
    tend(run, latest=1)
    assert trainer.left() == {"step_300_rank0.pt", "step_300_rank1.pt"}


def test_ranks_in_folders_of_their_own_are_not_pruned_apart(run):
    trainer = on_two_ranks(run, "rank_{rank}/step_{step}.pt")
    tend(trainer.save(100, 200, 300), latest=1)
    assert trainer.left() == trainer.names(100, 200, 300)
    tend(run, latest=1, layouts=[{"name": "mine", "pattern": "step_{step}.pt"}])
    assert trainer.left() == trainer.names(300)


@pytest.mark.parametrize("name", ["step_{n}00_rank{rank}.pt", "epoch={n}-step={n}00-rank{rank}.ckpt"])
def test_the_printed_layout_covers_every_rank_and_epoch(run, name):
    trainer = Trainer(
        run, lambda n: {name.format(n=n, rank=r): full(n * 100, r, args={"lr": n}) for r in (0, 1)}
    )
    trainer.save(1, 2, 3)
    tend(run, latest=1, **yaml.safe_load(kept_because(run, min(trainer.names(1))).partition("set ")[2]))
    assert trainer.left() == trainer.names(3)


@pytest.mark.parametrize("with_state", [False, True])
def test_folds_under_the_names_that_accelerate_gives_stay(run, with_state):
    def files_at(fold):
        state = {"optimizer.bin": adam(900), "random_states_0.pkl": {"step": 0}} if with_state else {}
        files = {"pytorch_model.bin": net(fold)} | state
        return {f"checkpoints/checkpoint_{fold}/{name}": content for name, content in files.items()}

    trainer = Trainer(run, files_at)
    tend(trainer.save(0, 1, 2, 3), latest=1)
    assert trainer.left() == trainer.names(0, 1, 2, 3)


def test_a_rejected_save_needs_no_successor(run):
    train(run, SEPARATE["widths"][0])
    cli("reject", run / "model_epoch_10.pt")
    tend(run, latest=1)
    assert steps_in(run) == [20, 30]


def test_a_torn_file_goes_only_from_a_series_that_others_have_confirmed(run, tmp_path):
    cut = {"checkpoint_1.pt": b"PK\x03\x04" + bytes(99)}
    assert "checkpoint_1.pt" in train(run, SEPARATE["ranks"][0] | cut)
    assert train(tmp_path / "series", SERIES["epochs from zero"] | cut) == {"checkpoint_3.pt"}


def test_why_names_the_successor_before_and_after_the_deletion(run, tmp_path):
    tend(write_run(run, "1 2"))
    config = write(tmp_path / "config.yaml", "keep: {latest: 1}")
    proof = "no rule keeps it; step_2.pt succeeds it, by its counters"
    assert cli("why", run / "step_1.pt", "-c", config, "--json").json["why"] == proof
    tend(run, latest=1)
    assert why(run / "step_1.pt") == proof


def test_a_deletion_stops_if_the_successor_has_gone_meanwhile(run, monkeypatch):
    files = {name: full(int(name[-4])) for name in ("a_full_step_1.pt", "a_full_step_2.pt", "a_step_3.pt")}
    tend(Trainer(run, lambda name: {name: files[name]}).save(*files))
    monkeypatch.setattr(
        "ckptd.engine.pruner.describe_succession", lambda found: found.later.full_path.unlink() or ""
    )
    tend(run, latest=1)
    assert sorted(path.name for path in run.glob("*.pt")) == ["a_full_step_1.pt", "a_step_3.pt"]


def test_no_stored_argument_reaches_the_state_folder(run):
    train(run, {"step_1.pt": resumed_with(1, token="MADE-UP-SECRET")}, export="none")
    manifests = [path.read_text() for path in run.glob(".ckptd/saves/*.json")]
    assert '"token"' in manifests[0] and not any("MADE-UP" in text for text in manifests)


def test_a_daemon_verifies_an_old_run_before_it_prunes_around_a_divergence(run):
    weight = torch.randn(32, 32)
    for step in range(1, 13):
        weight = weight + 0.01 * torch.randn(32, 32)
        optimizer = adam(step, {"weight": weight})
        optimizer["state"][0]["exp_avg"][7] = 1e30 if step == 6 else 1.0
        write(run / f"step_{step}.pt", {"model": {"fc.weight": weight}, "optimizer": optimizer})
    reconciler = reconciler_of(run, latest=2)
    while reconciler.reconcile() or reconciler.has_work:
        if reconciler.runner.waiting:
            reconciler.runner.finish()
    reconciler.close()
    assert steps_in(run) == [5, 11, 12]


def generated_folder(rng):
    """Return the files of several runs, ranks or folds that share one folder, and the last save of each.

    The third value says that they look just like a series. An epoch may have any number of steps.
    """
    stem = rng.choice(
        ["checkpoint_{}", "ckpt-{}", "model_{}", "net_step_{}", "agent_epoch_{}", "{}", "snapshot{}"]
    )
    suffix, has_counter = rng.choice([".pt", ".pth", ".ckpt", "/state.pt"]), rng.random() < 0.7
    count, kind = rng.randint(2, 4), rng.choice(["ranks", "folds", "seeds", "sizes", "runs"])
    numbers = sorted(rng.sample(range(1, 3000), count)) if kind == "seeds" else range(count)
    files, lasts = {}, set()

    def add(name, steps, index, width=8):
        files[name + suffix] = (
            full(steps, index, width, step=steps) if has_counter else net(steps, index, width)
        )
        return name + suffix

    if kind == "runs":
        styles = rng.choice(
            [["full_{}", "{}", "model_{}", "state_{}"], [f"val_split_0.{n}_{{}}" for n in range(4)]]
        )
        for index, style in enumerate(rng.sample(styles, count)):
            steps = range(97 + index, rng.randint(200, 500), 97 + index)
            lasts.add([add(f"a_{style.format(f'step_{n}')}", n, index) for n in steps][-1])
        return files, lasts, False
    for index, number in enumerate(numbers):
        steps = 50_000 if kind == "ranks" else rng.randint(30_000, 60_000)
        lasts.add(add(stem.format(number), steps, index, 4 + index if kind == "sizes" else 8))
    return files, lasts, kind != "sizes" and (not has_counter or (kind != "ranks" and "epoch" in stem))


@pytest.mark.parametrize("seed", range(60))
def test_independent_runs_in_one_folder_each_keep_their_last_save(run, seed):
    rng = random.Random(seed)
    files, lasts, only_names_can_tell = generated_folder(rng)
    is_live = rng.random() < 0.5
    lost = lasts - train(run, files, is_live, export="none")
    assert only_names_can_tell or not lost
    for name in lost:
        assert "by its name alone" in why(run / name.partition("/")[0])
    # While they arrive one by one, each pushes the one before last out of the trash.
    if wanted := lost & set([*files][-2:] if is_live else files):
        assert cli("undelete", run).code == 0 and all((run / name).exists() for name in wanted)


def converted(folder):
    for step in (1, 2, 3):
        write(folder / f"step_{step}.pt", net(step))
    return folder


@pytest.mark.parametrize("is_retired", [False, True])
def test_weights_that_were_converted_into_a_folder_of_their_run_stay(run, tmp_path, is_retired):
    write_run(run, "1 2 3")
    if is_retired:
        assert cli("retire", run, "-o", tmp_path / "weights", "--idle", "0s", "--no-best", "--yes").code == 0
    tend(converted(run / "for_serving").parent, latest=1)
    assert (steps_in(run), steps_in(run / "for_serving")) == ([] if is_retired else [3], [1, 2, 3])


def test_a_run_inside_another_and_weights_beside_no_run_are_pruned(run, tmp_path):
    write_run(run, "1 2 3"), write_run(run / "tuned", "4 5"), converted(run.parent / "other")
    tend(run.parent, latest=1)
    assert (steps_in(run / "tuned"), steps_in(run.parent / "other")) == ([5], [3])
