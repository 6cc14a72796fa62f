"""A run that goes wrong with every value finite can always go back."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support.building import NOW, policy, series
from support.driving import cli, codes, index_of, listed, reconciler_of, resumed, settle, spawn, tend
from support.parts import write
from support.processes import ROOT
from support.saves import steps_in

from ckptd.engine.reconciler import Finish
from ckptd.model.health import Suspicion
from ckptd.model.structs import replace
from ckptd.retention.keep_set import reasons_to_keep


class Walk:
    """Weights that take a random step of a given size between saves."""

    def __init__(self, run, name="step_{}.pt", dtype=torch.float32):
        self.run, self.name, self.dtype, self.step = run, name, dtype, 0
        self.random = torch.Generator().manual_seed(0)
        self.weights = {f"layer{n}.weight": torch.randn(24, 20, generator=self.random) for n in range(3)}

    def state(self, size, steps):
        self.step += steps
        for weight in self.weights.values():
            weight += size * 0.1 * torch.randn(weight.shape, generator=self.random)
        moments = {"exp_avg": torch.randn(24, 20, generator=self.random)}
        optimizer = {"state": {"0": moments}, "param_groups": [{"lr": 0.1}]}
        model = {name: weight.to(self.dtype, copy=True) for name, weight in self.weights.items()}
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def save(self, *sizes, steps=10, harm=lambda state: None, **more):
        for size in sizes:
            harm(state := self.state(size, steps) | more)
            write(self.run / self.name.format(self.step), state)
        return self.run

    def watched(self, *sizes, rules=None, **options):
        """Returns the messages of the `suspect` problems after the last save."""
        for size in sizes:
            report = tend(self.save(size, **options), **(rules or {"latest": 1}))
        return [
            f"{problem.message}; {problem.fix}" for problem in report.problems if problem.code == "suspect"
        ]


def run_the_command(text, verb):
    return cli(*shlex.split(re.search(rf"`ckptd ({verb} .*?)`", text)[1]))


def lose_a_shard(state):
    state["model"]["layer1.weight"].chunk(4)[1].zero_()


FAULTS = {
    "jump": ({"sizes": 20}, "moved"),
    "zeros": ({"harm": lose_a_shard}, "zeros in model.layer1.weight"),
    "a huge weight": (
        {"harm": lambda state: state["model"]["layer2.weight"][3, 1:2].fill_(-3e4)},
        "layer2.weight",
    ),
    "a huge moment": (
        {"harm": lambda state: state["optimizer"]["state"]["0"]["exp_avg"].mul_(1e6)},
        "exp_avg reaches",
    ),
    "the loss": ({"loss": 7e13}, "loss is 7e+13"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_last_healthy_save_stays_and_the_printed_command_goes_back_to_it(run, fault):
    walk, (options, words) = Walk(run), FAULTS[fault]
    assert walk.watched(1, 1, 1, 1, 1, loss=0.45) == [] and steps_in(run) == [50]
    options = dict(options)
    walk.watched(options.pop("sizes", 1), **options)
    (problem,) = walk.watched(1, 1, 1, 1, 1)
    assert problem.startswith("at step 60, ") and words in problem and steps_in(run) == [50, 110]
    chosen = cli("resume", run, "--hold", 0)
    assert chosen.path.name == "step_110.pt" and "suspect since step 60" in chosen.err

    assert run_the_command(problem, "reject").code == 0 and resumed(run) == "step_50.pt"
    assert codes(tend(run, latest=1)) == set()
    assert cli("accept", run, "--after", 50).code == 0 and resumed(run) == "step_110.pt"
    assert codes(tend(run, latest=1)) == {"suspect"}
    assert run_the_command(problem, "accept").code == 0
    assert walk.watched(1) == [] and steps_in(run) == [120]


def test_every_view_shows_it(run):
    walk = Walk(run)
    walk.save(1, 1, 1, 1, 20)
    report = tend(run, latest=1)
    assert steps_in(run) == [40, 50], "also where the saves are found all at once"
    assert report.runs[0].series[0].suspect_step == 50
    assert [(row["state"], bool(row["suspect"])) for row in index_of(run)["checkpoints"]] == [
        ("good", True),
        ("good", False),
    ]
    assert "suspect: the weights moved" in listed(run)["checkpoints"][0]["why"]
    assert "--after 40" in cli("why", run / "step_50.pt").out
    assert "before the suspect step 50" in cli("why", run / "step_40.pt").out
    assert "moved" in cli("resume", run, "--json").json["suspect"]
    assert "despite: suspect" in cli("accept", run / "step_50.pt").out and codes(tend(run)) == set()


def test_weights_that_stand_still(run):
    (problem,) = Walk(run).watched(1, 1, 1, 1, 0.3, 0, 0, 0, rules={"latest": 2})
    assert (
        "none of 3 sampled weights" in problem and "--after 40" in problem and steps_in(run) == [40, 70, 80]
    )


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 0.7, 0.4, 0.2, 0.1, 0.05, 0.02, 1, 1),
        (0.1, 0.2, 0.4, 0.7, 1, 1),
        (0, 0, 0, 0, 0, 1, 1),
        (1, 1, 1, 0.1, 0.01, 0.001, 0.0001, 0.00001, 0),
    ],
    ids=["a restart of the rate", "a warm-up", "frozen at first", "a decay to nothing"],
)
def test_a_healthy_schedule_raises_nothing(run, sizes):
    walk = Walk(run, dtype=torch.bfloat16)
    assert [problem for size in sizes for problem in walk.watched(size)] == []


def test_a_longer_interval_and_a_new_shape_raise_nothing(run):
    walk = Walk(run)
    assert walk.watched(1, 1, 1, 1) == walk.watched(6, steps=60) == []
    walk.weights["layer0.weight"] = torch.randn(30, 20) * 9
    assert walk.watched(1, 1) == []


def test_each_episode_keeps_a_save_up_to_five(run):
    walk = Walk(run)
    walk.watched(1, 1, 1, 1)
    for _ in range(7):
        walk.watched(1, harm=lambda state: state["optimizer"]["state"]["0"]["exp_avg"].mul_(1e6))
        problems = walk.watched(1, 1, 1, 1)
    assert len(problems) == 6 and steps_in(run) == [40, 90, 140, 190, 240, 390]


def test_a_second_fault_right_after_going_back_is_seen(run):
    walk = Walk(run)
    walk.watched(1, 1, 1, 1)
    healthy = {name: weight.clone() for name, weight in walk.weights.items()}
    run_the_command(walk.watched(20, 20, 20, 20, 20, 20)[0], "reject")
    cli("repair", run, "--settle", 0)
    walk.weights, walk.step = healthy, 40
    assert "--after 40" in walk.watched(20)[0]


def test_a_copy_of_the_run_keeps_the_suspicion(run):
    Walk(run).watched(1, 1, 1, 1, 20, 1, 1)
    copy = shutil.copytree(run, run.with_name("copy"), copy_function=shutil.copy)
    assert codes(tend(copy, latest=1)) == {"suspect"} and steps_in(copy) == [40, 70]


@pytest.mark.parametrize("name", ["ckpt.pt", "step_{}.pt"], ids=["overwritten", "rotated"])
@pytest.mark.parametrize("guard", [True, False])
def test_where_the_trainer_keeps_only_one_save_the_guard_copy_stays(run, name, guard):
    walk = Walk(run, name)
    for size in (1, 1, 1, 1, 20, 1, 1):
        for old in run.glob("step_*"):
            old.unlink()
        problems = walk.watched(size, rules={"latest": 1, "guard": guard})
    if not guard:
        assert "no earlier save is left" in problems[0]
        assert "no save to resume from" in cli("reject", run, "--after", 40).err
        return
    assert run_the_command(problems[0], "reject").err == ""
    assert cli("resume", run, "--json").json["step"] == 40


def as_dcp(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)


def as_shards(state, path):
    homes = {name: f"model-{n:05d}-of-00003.safetensors" for n, name in enumerate(state["model"], 1)}
    write(path / "model.safetensors.index.json", json.dumps({"weight_map": homes}))
    for name, file in homes.items():
        save_file({name: state["model"][name].half()}, path / file)
    write(path / "optimizer.pt", state["optimizer"])


@pytest.mark.parametrize("saver", [as_dcp, as_shards])
def test_sharded_saves(run, saver):
    walk = Walk(run)
    for size in (1, 1, 1, 1, 20, 1):
        saver(walk.state(size, 10), run / f"step_{walk.step}")
    assert codes(tend(run, latest=1)) == {"suspect"} and steps_in(run) == [40, 60]


def test_a_loss_that_reaches_its_log_late_counts(run):
    walk, rules = Walk(run), {"latest": 3, "scores": "log.csv"}
    write(run / "log.csv", "step,loss\n10,2.0\n20,0.45\n")
    assert walk.watched(1, 1, 1, rules=rules) == []
    write(run / "log.csv", "step,loss\n10,2.0\n20,0.45\n30,900\n")
    assert "loss is 900" in walk.watched(1, 1, 1, rules=rules)[0] and steps_in(run) == [20, 40, 50, 60]


@pytest.mark.parametrize("worse_by, is_suspect", [(None, False), ("20%", True), ("60 %", False)])
def test_a_subtler_rise_counts_only_if_asked_for(run, worse_by, is_suspect):
    walk, rules = Walk(run), {"latest": 1, "metric": "val_loss:min"}
    for loss in (1.0, 0.9, 0.8, 0.9, 1.3):
        problems = walk.watched(
            1, val_loss=loss, rules=rules | ({"suspect_worse_by": worse_by} if worse_by else {})
        )
    assert bool(problems) == is_suspect


@pytest.mark.integration
def test_spread_keeps_older_saves_at_ever_wider_spacing(run):
    walk = Walk(run)
    for count in range(1, 41):
        walk.watched(1, rules={"keep__spread": True, "export": "none"})
        ages = [count - step // 10 for step in steps_in(run)]
        assert all(any(age <= kept <= 3 * age for kept in ages) for age in range(1, count))
    assert steps_in(run) == [10, 170, 250, 330, 370, 390, 400]
    at_once = Walk(run.with_name("other")).save(*[1] * 40)
    tend(at_once, keep__spread=True)
    assert steps_in(at_once) == steps_in(run)


MARKS = st.sampled_from(
    ["", "", ":0.1", ":0.7", ":nan", ":flip", ":weights", ":probed", ":rejected", ":fresh", ":guarded"]
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(1, 12), MARKS, st.integers(0, 11)),
        min_size=2,
        max_size=10,
        unique_by=lambda pair: pair[0],
    ),
    st.integers(1, 3),
    st.integers(0, 2),
    st.data(),
)
def test_suspicions_never_shrink_the_keep_set(saves, latest, best, data):
    plain = series(" ".join(f"{step}{marks}" for step, marks, _ in saves))
    rules = policy(latest=latest, best=best, metric="loss:min", guard=data.draw(st.booleans()))
    checkpoints = []
    for save, (_, _, healthy) in zip(plain.checkpoints, saves, strict=True):
        suspicion = Suspicion(save.key, save.step, min(healthy, save.step - 1), save.sequence, "it jumped")
        changes = {
            "suspicions": (suspicion,) * data.draw(st.integers(0, 1)),
            "awaits_health": data.draw(st.booleans()),
        }
        checkpoints.append(replace(save, **changes))
    before, after = (
        reasons_to_keep(one_series, rules, NOW)
        for one_series in (plain, replace(plain, checkpoints=tuple(checkpoints)))
    )
    assert all(set(reasons) <= set(after[key]) for key, reasons in before.items())


@pytest.mark.trainers
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_real_fine_tuning_that_blows_up_is_brought_back(run, tmp_path, kind):
    def train(folder, *flags):
        status, script = tmp_path / "status.json", ROOT / "tests/runs/blow_up.py"
        done = spawn(
            *("exec", folder, "--watch", "--keep-latest", 2, "--settle", "0s", "--status-file", status),
            *("--resume-flag=--resume_from_checkpoint", "--", sys.executable, script, folder, kind, *flags),
            env=os.environ | {"PYTHONPATH": f"{ROOT}/tests"},
        )
        assert done.code == 0, done.err[-3000:]
        return int(done.out), tend(folder, latest=2).problems

    assert train(tmp_path / "healthy") == (0, ()) and steps_in(tmp_path / "healthy") == [21, 24]
    shutil.rmtree(tmp_path / "healthy")
    _, (problem,) = train(run, "--at", 13)
    assert problem.code == "suspect" and steps_in(run) == [12, 21, 24]
    assert run_the_command(problem.fix, "reject").code == 0
    assert train(run) == (12, ()) and steps_in(run) == [21, 24]
    shutil.rmtree(run)


def explode_a_moment(state):
    state["optimizer"]["state"]["0"]["exp_avg"][0, 0] = 1e20


@pytest.mark.parametrize("seen_before", [0, 4])
def test_an_explosion_is_dated_rightly_though_the_newest_saves_are_verified_first(
    run, monkeypatch, seen_before
):
    monkeypatch.setattr("ckptd.planner.reads.SMALL_BYTES", 0)
    monkeypatch.setattr("ckptd.planner.reads.TINY_BYTES", 0)
    walk = Walk(run)
    for _ in range(seen_before):
        walk.watched(1)
    walk.save(*[1] * (6 - seen_before))
    walk.save(*[1] * 10, harm=explode_a_moment)
    daemon = reconciler_of(run, latest=1)
    if not seen_before:  # with no earlier peaks, only `run --once` reads all before it prunes
        daemon.finish(Finish.EVERYTHING)
    for _ in range(100):
        daemon.reconcile()
        if daemon.runner.waiting:
            daemon.runner.finish()
    (problem,) = settle(daemon).problems
    assert "--after 60" in problem.fix and steps_in(run) == [60, 160]


@pytest.mark.parametrize("counters", [{}, {"epoch": 1}])
def test_a_twin_that_does_not_say_its_step_is_suspect_and_is_rejected_too(run, counters):
    walk = Walk(run)
    for size in (1, 1, 1, 1, 1, 20):
        state = walk.state(size, 10) | counters
        del state["step"]
        for name in (f"step_{walk.step}.pt", "last.pt"):
            write(run / name, state)
    assert all(
        save["suspect"] for save in listed(run)["checkpoints"] if save["path"] in ("last.pt", "step_60.pt")
    )
    cli("reject", run, "--after", 50)
    assert resumed(run) == "step_50.pt"


def test_an_overwritten_file_is_followed_beyond_the_last_numbered_save(run):
    walk = Walk(run)
    walk.watched(1)
    walk.name = "last.pt"
    (message,) = walk.watched(1, 1, 1, 1, 1, 20, 1, 1, rules={"latest": 1, "guard": True})
    run_the_command(message, "reject")
    assert cli("resume", run, "--json").json["step"] == 60


@pytest.mark.parametrize("names", [("G_{}.pth", "D_{}.pth"), ("planner_step_{}.pt", "student_step_{}.pt")])
@pytest.mark.parametrize("faulty", [0, 1])
def test_both_of_two_models_keep_their_healthy_save(run, names, faulty):
    walks = [Walk(run, name) for name in names]
    for step in range(10, 100, 10):
        for index, walk in enumerate(walks):
            walk.save(20 if (step, index) == (60, faulty) else 1)
        tend(run, latest=1)
    assert sorted(path.name for path in run.glob("*.pt*")) == sorted(
        n.format(s) for n in names for s in (50, 90)
    )


def test_a_start_from_scratch_leaves_the_spread_of_the_earlier_saves(run):
    tend(Walk(run).save(*[1] * 40), keep__spread=True)
    before = steps_in(run)
    tend(Walk(run).save(1, steps=5), keep__spread=True)
    assert steps_in(run) == [5, *before] and len(before) > 5


def test_accept_after_names_the_way_out_of_quarantine(run):
    cli("reject", Walk(run).save(1, 1, 1), "--after", 10)
    cli("repair", run, "--settle", 0)
    result = cli("accept", run, "--after", 10)
    assert result.code == 2 and run_the_command(result.err, "repair").code == 0
    assert cli("accept", run, "--after", 10).code == 0 and resumed(run) == "step_30.pt"
