"""A model trainer that misbehaves in every way, on real folders, with ckptd's safety rules as invariants."""

import io
import os
import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.driving import cli, index_of, reconciler_of, settle
from support.saves import snapshot, state_at

from ckptd.model.reasons import Why
from ckptd.retention import rules, safeguards

KINDS = st.sampled_from(["good", "good", "good", "good", "nan", "torn", "flipped", "weights"])
LOSSES = st.sampled_from([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])


@cache
def content(step, kind, loss, attempt):
    buffer = io.BytesIO()
    options = {
        "nan": kind == "nan",
        "weights_only": kind == "weights",
        "seed": 1000 * attempt + step,
        "size": 1024,
    }
    torch.save(state_at(step, loss, **options), buffer)
    data = bytearray(buffer.getvalue())
    data[3000] ^= kind == "flipped"
    return bytes(data[:3000] if kind == "torn" else data)


@dataclass
class Written:
    step: int
    kind: str
    loss: float
    data: bytes
    pinned: bool = False


class TrainerAndDaemon(RuleBasedStateMachine):
    """ckptd sees each save before the next, so the order of writing is known to both sides."""

    @initialize(
        latest=st.integers(1, 3), best=st.integers(0, 2), budget=st.sampled_from([None, 60_000, 120_000])
    )
    def start(self, latest, best, budget):
        self.root = Path(tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None))
        self.run = self.root / "watched/run"
        self.run.mkdir(parents=True)
        (self.run / "samples_step_1").mkdir()
        for bystander in (
            "step_1.pt",
            "watched/notes.txt",
            "watched/run/best_model.pt",
            "watched/run/samples_step_1/a.png",
        ):
            (self.root / bystander).write_bytes(content(0, "weights", None, 0))
        (self.run / "step_9999.pt").symlink_to(self.root / "step_1.pt")
        self.bystanders = snapshot(self.root)
        self.policy = {
            "latest": latest,
            "best": best,
            "metric": "loss:min",
            "disk__budget": budget and f"{budget}B",
        }
        self.saves: dict[str, Written] = {}  # in the order of writing
        self.step = self.attempt = 0
        self.volume = self.daemon(self.run)

    def daemon(self, run, **changes):
        return reconciler_of(run, export="none", **self.policy | changes)

    def teardown(self):
        if hasattr(self, "root"):
            self.volume.close()
            shutil.rmtree(self.root)

    def write(self, step, kind, loss):
        self.attempt += 1
        name, data = f"step_{step}.pt", content(step, kind, loss, self.attempt)
        is_pinned = name in self.saves and self.saves.pop(name).pinned
        time.sleep(0.005)  # longer than a tick of the clock that stamps files
        (self.run / name).write_bytes(data)
        self.saves[name] = Written(step, kind, loss, data, is_pinned)

    def line(self):
        """The good resumable saves that no later one has superseded, the last written first."""
        line = []
        for name, save in reversed(self.saves.items()):
            if save.kind == "good" and all(save.step < self.saves[later].step for later in line):
                line.append(name)
        return line

    def must_stay(self):
        good = {name: save for name, save in self.saves.items() if save.kind == "good"}
        names = set(self.line()[: self.policy["latest"]]) | {
            name for name, save in self.saves.items() if save.pinned
        }
        newest_first = list(good)[::-1]
        names |= set(sorted(newest_first, key=lambda name: good[name].loss)[: self.policy["best"]])
        names |= set([name for name, save in self.saves.items() if save.kind == "nan"][:1])
        names |= {name for name in list(self.saves)[-1:] if self.saves[name].kind != "weights"}
        return names

    def tend_and_check(self):
        needed, line = self.must_stay(), self.line()
        settle(self.volume)
        self.saves = {name: save for name, save in self.saves.items() if (self.run / name).exists()}
        assert needed <= self.saves.keys(), "a member of the keep set is gone"
        assert all((self.run / name).read_bytes() == save.data for name, save in self.saves.items())
        assert self.bystanders.items() <= snapshot(self.root).items()
        assert index_of(self.run)["resume"] == (line[0] if line else None)
        before = snapshot(self.root, with_state=True)
        settle(self.volume)
        assert snapshot(self.root, with_state=True) == before, "a second pass changed something"

    @rule(kind=KINDS, loss=LOSSES)
    def save(self, kind, loss):
        self.step += 10
        self.write(self.step, kind, loss)
        self.tend_and_check()

    @rule(loss=LOSSES)
    def stall_in_a_save_and_finish_it(self, loss):
        self.save("torn", loss)
        self.write(self.step, "good", loss)
        self.tend_and_check()

    @rule(count=st.integers(2, 4))
    def diverge(self, count):
        for _ in range(count):
            self.save("nan", 0.05)

    @precondition(lambda self: self.step)
    @rule(kind=KINDS, loss=LOSSES)
    def rewrite_the_last(self, kind, loss):
        self.write(self.step, kind, loss)
        self.tend_and_check()

    @rule(steps=st.sampled_from([15, 20, 35]))
    def rewind(self, steps):
        self.step = max(0, self.step - steps)

    @precondition(lambda self: self.saves)
    @rule()
    def rotate_the_oldest_away(self):
        name = next(iter(self.saves))
        if self.saves.pop(name).pinned:
            cli("unpin", self.run / name)
        (self.run / name).unlink()
        self.tend_and_check()

    @precondition(lambda self: any(save.kind == "good" for save in self.saves.values()))
    @rule(data=st.data())
    def pin(self, data):
        name = data.draw(st.sampled_from([name for name, save in self.saves.items() if save.kind == "good"]))
        assert cli("pin", self.run / name).code == 0
        self.saves[name] = replace(self.saves[name], pinned=True)

    @rule()
    def restart(self):
        self.volume.close()
        self.volume = self.daemon(self.run)
        self.tend_and_check()

    @precondition(lambda self: self.saves)
    @rule(kind=KINDS, loss=LOSSES, data=st.data())
    def compare_with_what_might_have_been(self, kind, loss, data):
        """More room, a higher count or a hold never deletes more, and a lost index changes nothing."""
        self.step += 10
        self.write(self.step, kind, loss)

        def survivors(prepare=lambda run: None, **changes):
            twin = shutil.copytree(self.run, Path(tempfile.mkdtemp(dir=self.root)) / "run", symlinks=True)
            prepare(twin)
            volume = self.daemon(twin, **changes)
            settle(volume)
            volume.close()
            names = set(os.listdir(twin))
            shutil.rmtree(twin.parent)
            return names - {".ckptd"}

        usual, budget = survivors(), self.policy["disk__budget"]
        assert survivors(lambda run: (run / ".ckptd/index.json").unlink(missing_ok=True)) == usual
        assert survivors(disk__budget=f"{int((budget or '0B')[:-1]) + 30_000}B") >= usual
        # Under a threshold, what is kept in addition is paid for with other surplus.
        always = survivors(prune="always")
        held = data.draw(st.sampled_from(sorted(self.saves)))
        assert survivors(prune="always", latest=self.policy["latest"] + 1) >= always
        assert survivors(prune="always", best=self.policy["best"] + 1) >= always
        assert survivors(lambda run: cli("pin", run / held), prune="always") >= always
        self.tend_and_check()


def explore(examples, with_seed=0, shrink=True):
    phases = [Phase.generate, *([Phase.shrink] if shrink else [])]
    options = settings(
        max_examples=examples,
        stateful_step_count=20,
        deadline=None,
        database=None,
        phases=phases,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(with_seed)(TrainerAndDaemon), settings=options)


@pytest.mark.parametrize(
    ("examples", "with_seed"), [(15, 0), *(pytest.param(200, n, marks=pytest.mark.campaign) for n in (1, 2))]
)
def test_the_safety_rules_hold(examples, with_seed):
    explore(examples, with_seed)


def without(safeguard):
    def patch(monkeypatch):
        nothing = lambda *_: iter(())  # noqa: E731
        monkeypatch.setattr(
            safeguards,
            "SAFEGUARDS",
            tuple(nothing if each is safeguard else each for each in safeguards.SAFEGUARDS),
        )

    return patch


def bad_saves_fill_slots(monkeypatch):
    def keep_latest(series, keep):
        return ((each, Why.LATEST.reason()) for each in series.checkpoints[: keep.latest])

    monkeypatch.setattr(rules, "RULES", (keep_latest, *rules.RULES[1:]))


def weights_only_saves_fill_resumable_slots(monkeypatch):
    real = rules.fill_slots

    def fill(ranked, *rest):
        return real(
            [replace(each, description=replace(each.description, resumable=True)) for each in ranked], *rest
        )

    monkeypatch.setattr(rules, "fill_slots", fill)


def the_highest_step_is_the_latest(monkeypatch):
    monkeypatch.setattr("ckptd.history.series.sequence_of", lambda manifest: 1)


BREAKS = {
    "fixed names and pins are not spared": without(safeguards.claimed),
    "bad saves are not kept as evidence": without(safeguards.damage_evidence),
    "bad saves fill slots": bad_saves_fill_slots,
    "weights-only saves fill resumable slots": weights_only_saves_fill_resumable_slots,
    "the highest step is the latest": the_highest_step_is_the_latest,
}


@pytest.mark.parametrize("broken", BREAKS)
def test_it_catches_a_broken_rule(monkeypatch, broken):
    BREAKS[broken](monkeypatch)
    with pytest.raises(AssertionError):
        explore(300, shrink=False)
