"""The state machine with a mirror, which has outages, and a disk that gets lost."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from support.driving import cli
from support.machine import THEN, TrainerAndDaemon, catch_up, has_saves
from support.mirrors import commits_in, resume
from support.model_trainer import bytes_under
from support.stepping import SteppedDaemon


class WithAMirror(TrainerAndDaemon):
    """All the promises about the disk hold as before, and those about the mirror are added."""

    # Without the state folder, the model would forget marks that the mirror brings back.
    copy_the_run_without_its_state = None
    # Its twins would be other writers.
    compare_with_what_might_have_been = None

    def more_settings(self):
        self.mirror, self.is_out = self.scratch / "mirror", False
        self.mirror.mkdir()
        # Unlike the disk's, so that each side keeps saves that the other does not.
        self.mirror_latest = {1: 2, 2: 1, 3: None}[self.latest]
        return {
            "mirror.to": str(self.mirror),
            "mirror.keep.latest": self.mirror_latest,
            "mirror.keep.best": 0,
        }

    def mirrored(self):
        """Return the committed saves, the last written first. Each must be whole."""
        found = []
        for folder, commit in commits_in(self.scratch / "away" if self.is_out else self.mirror).items():
            if commit["entries"] == ["best_model.pt"]:  # a bystander
                continue
            save = self.trainer.save_at(folder / commit["entries"][0])
            # A folder whose optimizer is still to come looks like a whole save of weights.
            is_part = any(
                bytes_under(folder / commit["entries"][0]) < save.written for save in self.trainer.history
            )
            assert is_part or (save and save.kind not in ("torn", "flipped")), f"{folder} holds {save}"
            found.append(save)
        return [save for save in self.trainer.history if save in found]

    @contextmanager
    def promises_kept(self):
        before = self.mirrored()
        point = self.trainer.first_good(before)
        with super().promises_kept():
            yield
        after, history = self.mirrored(), self.trainer.history
        if point:
            since = history[: history.index(point) + 1]
            assert self.trainer.first_good(after) in since, f"the mirror has lost its resume point {point}"
        if not self.mirror_latest:
            assert set(before) <= set(after), "the mirror has no keep rule, and has lost a save"

    @property
    def expected(self):
        """The save that a new machine should get once the mirror has caught up."""
        trainer = self.trainer
        saves = trainer.among(trainer.in_run, trainer.guarded, self.mirrored())
        return trainer.first_good(save for save in saves if save.kind != "flipped")

    def check_with_nothing_left_to_do(self):
        super().check_with_nothing_left_to_do()
        if self.is_out:
            return
        elsewhere = Path(tempfile.mkdtemp(dir=self.scratch))
        result = resume(elsewhere / "run", self.mirror)
        if expected := self.expected:
            assert (got := self.trainer.save_at(result.path)) is expected, f"restored {got} for {expected}"
        else:
            assert result.code == (4 if commits_in(self.mirror) else 3), result
        shutil.rmtree(elsewhere)
        pinned = {
            save for save in self.trainer.in_run if save.pinned and save.kind == "good" and not save.rejected
        }
        assert pinned <= set(self.mirrored()), "a pinned save is not in the mirror"

    def give_a_rejection(self, *arguments):
        super().give_a_rejection(*arguments)
        for save in self.mirrored() if "--after" in arguments else ():
            save.rejected |= save.step > arguments[-1]

    @rule(then=THEN)
    def begin_or_end_an_outage(self, then):
        places = [self.mirror, self.scratch / "away"]
        places[self.is_out].rename(places[not self.is_out])
        self.is_out = not self.is_out
        if self.is_out:
            self.go_on(then)
        else:  # so as not to wait for the pause after a failure
            self.restart_the_daemon(then)

    @precondition(lambda self: has_saves(self) and not self.is_out)
    @rule(how=st.sampled_from(["resume", "restore --all"]), then=THEN)
    def lose_the_disk(self, how, then):
        trainer = self.trainer
        self.restart_the_daemon("nothing")
        catch_up(self.daemon, self.make_pass)
        if not (expected := self.expected):
            return
        self.daemon.close()
        for path in self.run.iterdir():
            if not any(f"{name}/".startswith(f"run/{path.name}/") for name in self.bystanders):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if how == "restore --all":
            assert (result := cli("restore", self.mirror, self.run, "--all")).code == 0, result
        result = resume(self.run, self.mirror)
        assert (got := trainer.save_at(result.path)) is expected, f"restored {got} for {expected}"
        trainer.step, trainer.unfinished = expected.step, None
        for save in trainer.history:
            save.was_read = False
        self.daemon = SteppedDaemon(self.run, self.settings)
        self.go_on(then)
