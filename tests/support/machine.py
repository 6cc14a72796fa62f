"""A trainer, a person and the daemon take turns on a real folder, with ckptd's promises as invariants."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from hypothesis import HealthCheck, Phase, currently_in_test_context, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.driving import cli, index_of
from support.model_trainer import ModelTrainer, contents, next_tick
from support.saves import snapshot
from support.stepping import SteppedDaemon

KINDS = st.sampled_from(["good", "good", "good", "good", "nan", "torn", "flipped", "weights"])
LOSSES = st.sampled_from([0.4, 0.1, 0.2, 0.3, 0.5, 0.6, 0.7])
# An index into a list of saves or tasks. It wraps around.
WHICH = st.integers(-2, 4)
SCORES = st.sampled_from([0.01, 0.02, 0.9])
# The last is the score that an evaluation job gives it at once, if any.
SAVES = st.tuples(KINDS, LOSSES, st.sampled_from([None, None, None, 0.01, 0.9]))
# What ckptd does before anyone else acts. A list is a pass, then for each index a task and a pass.
THEN = st.one_of(
    *map(st.just, ["nothing", "resume", "catch up", "catch up slowly"]), st.lists(WHICH, max_size=3)
)

BYSTANDERS = ("step_1.pt", "notes.txt", "run/best_model.pt", "run/samples_step_1/a.png")


def pick(items, which):
    return items[which % len(items)]


def catch_up(daemon, make_pass, tasks_for_each_pass=100):
    """Finish the tasks, the most urgent first, until no pass asks for more."""
    for _ in range(200):
        make_pass()
        if not daemon.has_work:
            return
        for _ in daemon.pending[:tasks_for_each_pass]:
            daemon.finish(0)
    raise AssertionError("the passes do not converge")


def copy_with_new_times(source, target, backwards, left_out):
    """Like `cp -r`, but in a known order, and each save gets a later time than the one copied before it."""
    target.mkdir()
    for name in sorted(set(os.listdir(source)) - set(left_out), reverse=backwards):
        if source.name == "run":
            next_tick()
        if (source / name).is_dir():
            copy_with_new_times(source / name, target / name, backwards, left_out)
        else:
            shutil.copyfile(source / name, target / name, follow_symlinks=False)


def has_saves(machine):
    return machine.trainer.in_run


class TrainerAndDaemon(RuleBasedStateMachine):
    """ckptd may find several saves at once. It gets a look before each rollback, or it could not know."""

    @initialize(
        layout=st.sampled_from(["files", "files", "folders", "folders", "one file"]),
        latest=st.integers(1, 3),
        best=st.integers(0, 2),
        budget=st.sampled_from([None, 90_000, 180_000]),
        guard=st.sampled_from([False, True, "auto"]),
        export=st.booleans(),
        saves=st.lists(SAVES, max_size=8),
        then=THEN,
    )
    def start(self, layout, latest, best, budget, guard, export, saves, then):
        self.scratch = Path(tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None))
        self.home = self.scratch / "home"
        (self.run / "samples_step_1").mkdir(parents=True)
        for bystander in BYSTANDERS:
            (self.home / bystander).write_bytes(contents(0, "weights", None, 0)[""])
        (self.run / "step_9999.pt").symlink_to("../step_1.pt")
        self.bystanders, self.has_pinned = snapshot(self.home), False
        self.latest, self.best, self.budget, self.guard = latest, best, budget, guard
        self.settings = {
            "keep.latest": latest,
            "keep.best": best,
            "keep.metric": "loss:min",
            "disk.budget": budget and f"{budget}B",
            "guard": guard,
        } | ({} if export else {"export": "none"})
        self.settings |= self.more_settings()
        self.trainer = ModelTrainer(self.run, layout)
        self.daemon = SteppedDaemon(self.run, self.settings)
        self.save(saves, False, then)

    def more_settings(self):
        return {}

    def teardown(self):
        if hasattr(self, "daemon"):
            self.daemon.close()
            shutil.rmtree(self.scratch)

    @property
    def run(self):
        return self.home / "run"

    @property
    def is_always_guarded(self):
        """An automatic copy gives way to a budget."""
        return self.guard is True or (self.guard == "auto" and not self.budget)

    # The promises

    @contextmanager
    def promises_kept(self):
        """Around all that ckptd does. These checks only look, so that they cannot win a race for it."""
        trainer = self.trainer
        trainer.look()
        point, evidence = trainer.resume_point, trainer.evidence()
        needed = trainer.must_stay_in_the_run(self.latest, self.best)
        guarded = trainer.first_good(trainer.guarded)
        yield
        trainer.look()
        assert trainer.resume_point is point, f"the resume point is gone: {point}"
        assert not (lost := needed - {*trainer.in_run}), f"gone from the keep set: {lost}"
        assert not (lost := evidence - {*trainer.in_run, *trainer.quarantined}), f"evidence is gone: {lost}"
        if guarded and self.is_always_guarded:
            # The trainer cannot reach a copy, so this is what leaves it a save whatever it does next.
            since = trainer.history[: trainer.history.index(guarded) + 1]
            assert trainer.first_good(trainer.guarded) in since, f"no copy has replaced that of {guarded}"
        assert self.bystanders.items() <= snapshot(self.home).items(), "a bystander has changed"

    def command(self, *arguments):
        with self.promises_kept():
            return cli(*arguments)

    def make_pass(self):
        with self.promises_kept():
            self.daemon.make_pass()
        index = index_of(self.run)
        named = [index[field] for field in ("resume", "best", "weights")]
        named += [entry[field] for entry in index["checkpoints"] for field in ("path", "weights")]
        gone = [name for name in named if name and not (self.run / name).exists()]
        assert not gone, f"the index names what is gone: {gone}"
        if index["resume"]:
            offered = self.trainer.save_at(self.run / index["resume"])
            assert offered and self.trainer.is_good(offered), f"the index would resume from {offered}"

    def check_with_nothing_left_to_do(self):
        trainer, index = self.trainer, index_of(self.run)
        offered = index["resume"] and trainer.save_at(self.run / index["resume"])
        assert offered is trainer.resume_point, f"the index has {offered} for {trainer.resume_point}"
        # An accepted save with a bad checksum has no digests to check a copy against, and is reported.
        if self.is_always_guarded and offered and offered.kind != "flipped":
            assert offered in trainer.guarded, f"the resume point has no guard copy: {offered}"
        scores = {entry["path"]: entry["metrics"].get("loss") for entry in index["checkpoints"]}
        for save in filter(trainer.is_good, trainer.in_run):
            assert scores[save.name] == (save.score or save.loss), f"another score for {save}"
        # The records that the last pass wrote count too, and only the next one sees them. That one may make
        # an export, which has records of its own.
        for _ in range(2 if self.budget else 0):
            catch_up(self.daemon, self.make_pass)
        before = snapshot(self.home, with_state=True)
        self.daemon.make_pass()
        assert snapshot(self.home, with_state=True) == before, "a second pass changed something"

    # The daemon

    def go_on(self, then):
        self.trainer.look()
        if then in ("catch up", "catch up slowly"):
            catch_up(self.daemon, self.make_pass, 1 if then == "catch up slowly" else 100)
            self.check_with_nothing_left_to_do()
            for save in self.trainer.in_run:
                save.was_read = not save.unwritten
        elif then == "resume":
            self.resume()
        elif then != "nothing":
            self.make_pass()
            for which in then:
                if self.daemon.pending:
                    self.finish_a_task(which)
                    self.make_pass()

    @rule(then=THEN)
    def work(self, then):
        self.go_on(then)

    @precondition(lambda self: self.daemon.pending)
    @rule(which=WHICH)
    def finish_a_task(self, which):
        """Whatever happens next comes between the task's end and the pass that takes in its result."""
        if currently_in_test_context():
            note(f"# {pick(self.daemon.pending, which)}")
        with self.promises_kept():
            self.daemon.finish(which % len(self.daemon.pending))

    @rule()
    def make_a_pass_on_an_old_listing(self):
        with self.promises_kept():
            self.daemon.make_pass(rescan=False)

    @rule(then=THEN)
    def restart_the_daemon(self, then):
        self.daemon.close()
        self.daemon = SteppedDaemon(self.run, self.settings)
        self.go_on(then)

    # The trainer

    def write(self, kind, loss, in_place=True):
        self.trainer.begin(kind, loss, in_place)
        while self.trainer.unfinished:
            self.trainer.write_next_file()
        self.trainer.look()

    def let_ckptd_see_the_order(self):
        """A daemon cannot record it before the run has a state folder. `resume` makes one."""
        self.make_pass() if (self.run / ".ckptd").exists() else self.resume()

    @rule(saves=st.lists(SAVES, min_size=1, max_size=3), in_place=st.booleans(), then=THEN)
    def save(self, saves, in_place, then):
        for kind, loss, score in saves:
            self.trainer.step += 10
            self.write(kind, loss, in_place)
            if score and kind == "good":
                self.score(0, score, "nothing")
        self.go_on(then)

    @precondition(lambda self: self.trainer.layout == "folders")
    @rule(kind=KINDS, loss=LOSSES, then=THEN)
    def write_one_file_of_a_folder(self, kind, loss, then):
        if self.trainer.unfinished:
            self.trainer.write_next_file()
        else:
            self.trainer.step += 10
            self.trainer.begin(kind, loss)
        self.go_on(then)

    @rule(loss=LOSSES, during=THEN, then=THEN)
    def stall_in_a_save_and_finish_it(self, loss, during, then):
        self.save([("torn", loss, None)], True, during)
        self.write("good", loss)
        self.go_on(then)

    @rule(count=st.integers(1, 3), limit=st.sampled_from([None, 1, 2]), spared=st.integers(0, 1), then=THEN)
    def diverge(self, count, limit, spared, then):
        """With a `limit`, its own rotation keeps the NaN saves and removes all but the `spared` oldest."""
        for _ in range(count):
            self.save([("nan", 0.05, None)], True, "nothing")
            for save in self.trainer.in_run[limit : -spared or None] if limit else ():
                self.trainer.remove(save)
            self.go_on(then)

    @precondition(lambda self: self.trainer.step)
    @rule(steps=st.sampled_from([10, 15, 20, 35]), kind=KINDS, loss=LOSSES, in_place=st.booleans(), then=THEN)
    def roll_back_and_save(self, steps, kind, loss, in_place, then):
        self.let_ckptd_see_the_order()
        self.trainer.step = max(0, self.trainer.step - steps)
        self.save([(kind, loss, None)], in_place, then)

    @precondition(has_saves)
    @rule(which=WHICH, then=THEN)
    def rotate_a_save_away(self, which, then):
        """Not always the oldest, since trainers spare their best."""
        # With an automatic copy, which a pin makes too, removing the newest save is a person's doing.
        is_pinned = self.trainer.layout == "one file" and self.has_pinned
        if saves := self.trainer.in_run[self.guard == "auto" or is_pinned :]:
            self.trainer.remove(pick(saves, which))
        self.go_on(then)

    # The person

    def resume(self):
        result, point = self.command("resume", self.run, "--hold", "0"), self.trainer.resume_point
        if point:
            assert (chosen := self.trainer.save_at(result.path)) is point, f"resumed {chosen} for {point}"
        else:
            assert result.code == 4, result

    def annotate(self, command, save, *arguments):
        """Change the model only afterwards. The command itself must delete nothing."""
        result = self.command(command, self.run / save.name, *arguments)
        assert result.code == 0, result

    def give_a_rejection(self, *arguments):
        result = self.command("reject", *arguments)
        assert result.code == 0, result

    def whole_saves(self):
        return [save for save in self.trainer.in_run if save.kind in ("good", "nan") and not save.unwritten]

    @precondition(whole_saves)
    @rule(which=WHICH)
    def pin(self, which):
        self.annotate("pin", save := pick(self.whole_saves(), which))
        save.pinned = self.has_pinned = True

    @precondition(whole_saves)
    @rule(which=WHICH, loss=SCORES, then=THEN)
    def score(self, which, loss, then):
        self.annotate("score", save := pick(self.whole_saves(), which), f"loss={loss}")
        save.score = loss
        self.go_on(then)

    @precondition(whole_saves)
    @rule(which=WHICH, then=THEN)
    def reject(self, which, then):
        self.give_a_rejection(self.run / (save := pick(self.whole_saves(), which)).name)
        save.rejected = True
        self.go_on(then)

    @precondition(has_saves)
    @rule(which=WHICH, then=THEN)
    def reject_all_after_a_step(self, which, then):
        trainer = self.trainer
        trainer.unfinished, step = None, pick(trainer.in_run, which).step - 1
        self.give_a_rejection(self.run, "--after", step)
        for save in trainer.among(trainer.in_run, trainer.guarded):
            save.rejected |= save.step > step
        self.go_on(then)

    @precondition(lambda self: any(map(self.trainer.is_bad, self.trainer.in_run)))
    @rule(which=WHICH, then=THEN)
    def accept(self, which, then):
        save = pick(list(filter(self.trainer.is_bad, self.trainer.in_run)), which)
        if save.kind != "torn":
            self.annotate("accept", save)
            save.rejected, save.accepted = False, True
            self.trainer.nan_is_accepted |= save.kind == "nan"
        else:
            assert self.command("accept", self.run / save.name).code == 2, f"accepted {save}"
        self.go_on(then)

    @precondition(lambda self: self.trainer.resume_point)
    @rule(then=THEN)
    def repair(self, then):
        trainer, point = self.trainer, self.trainer.resume_point
        trainer.unfinished, was_in_run = None, point in trainer.in_run
        result = self.command("repair", self.run, "--settle", "0")
        newer = trainer.history[: trainer.history.index(point)]
        in_the_way = [save for save in trainer.in_run if save in newer or save.step > point.step]
        if result.code:
            assert "pinned" in result.err or "links to a bad save" in result.err, result
        else:
            assert not any(map(trainer.is_bad, in_the_way)), f"a trainer would pick one of {in_the_way}"
            assert (self.run / point.name).exists(), f"a trainer would not find {point}"
            for save in () if was_in_run else newer:
                save.is_followed_by_a_copy = True
        self.go_on(then)

    @precondition(has_saves)
    @rule(backwards=st.booleans(), then=THEN)
    def copy_the_run(self, backwards, then):
        self.move_to_a_copy(backwards)
        self.go_on(then)

    @precondition(has_saves)
    @rule(backwards=st.booleans(), then=THEN)
    def copy_the_run_without_its_state(self, backwards, then):
        self.move_to_a_copy(backwards, ".ckptd")
        self.trainer.lose_the_state_folder()
        self.go_on(then)
        self.let_ckptd_see_the_order()  # the trainer may be behind the highest step

    def move_to_a_copy(self, backwards, *left_out):
        self.daemon.close()
        copy = Path(tempfile.mkdtemp(dir=self.scratch)) / "home"
        copy_with_new_times(self.home, copy, backwards, left_out)
        shutil.rmtree(self.home)
        self.home = copy
        self.trainer.run, self.trainer.unfinished = self.run, None
        self.bystanders = {
            name: content for name, content in snapshot(copy).items() if name in self.bystanders
        }
        self.daemon = SteppedDaemon(self.run, self.settings)

    # What might have been

    def survivors(self, changes, prepare=lambda run: None):
        twin = shutil.copytree(self.run, Path(tempfile.mkdtemp(dir=self.scratch)) / "run", symlinks=True)
        prepare(twin)
        # With more room an export may fit, and is then paid for with surplus.
        daemon = SteppedDaemon(twin, self.settings | {"export": "none"} | changes)
        for _ in range(2):  # the second time, its own records count towards the budget
            catch_up(daemon, daemon.make_pass)
        daemon.close()
        names = set(os.listdir(twin))
        shutil.rmtree(twin.parent)
        return names - {".ckptd"}

    @precondition(lambda self: len(self.trainer.in_run) > 2)
    @rule(change=st.sampled_from(["index", "room", "latest", "best", "pin"]), which=WHICH)
    def compare_with_what_might_have_been(self, change, which):
        """More room, a higher count or a pin never deletes more, and a lost index changes nothing."""
        # Under a threshold, what is kept in addition is paid for with other surplus.
        base = {} if change in ("index", "room") else {"prune": "always"}
        usual, pinned = self.survivors(base), pick(self.trainer.in_run, which).name
        if change == "index":
            assert self.survivors({}, lambda run: (run / ".ckptd/index.json").unlink(True)) == usual
        elif change == "room":
            assert self.survivors({"disk.budget": f"{(self.budget or 0) + 30_000}B"}) >= usual
        elif change == "pin":
            assert self.survivors(base, lambda run: cli("pin", run / pinned)) >= usual
        else:
            assert self.survivors(base | {f"keep.{change}": getattr(self, change) + 1}) >= usual


def explore(examples, with_seed=0, shrink=True, machine=TrainerAndDaemon):
    options = settings(
        max_examples=examples,
        stateful_step_count=20,
        deadline=None,
        database=None,
        phases=[Phase.generate, *([Phase.shrink] if shrink else [])],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(with_seed)(machine), settings=options)


def play(story, machine=TrainerAndDaemon, **changes):
    """Let `story` call the rules in an order of its own. The promises are checked all the same."""
    machine = machine()
    usual = {"layout": "files", "latest": 1, "best": 0, "budget": None, "guard": False, "export": False}
    try:
        machine.start(**usual | changes, saves=[], then="nothing")
        story(machine)
    finally:
        machine.teardown()
