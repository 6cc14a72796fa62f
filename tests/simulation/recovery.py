"""Once nothing goes wrong any more, ckptd must put everything in order within a few passes."""

import shutil
from dataclasses import replace
from pathlib import Path

from simulation import promises
from simulation.accidents import bring_back
from simulation.clock import DAY, HOUR
from simulation.daemons import RETRY_S, catch_up, confirm_mirror
from simulation.errors import require
from simulation.model import PAUSE
from simulation.steps import step
from simulation.trainers import give_score, go_on_from, newest_first, restart, write_save
from simulation.world import DISK_SIZES

_FRESH_SAVES = 3


@step(0)
def recover(world):
    machine = _end_the_faults(world)
    runs = [run for run in machine.runs if not run.may_be_retired]
    fresh = [save for run in runs for save in _train_on(world, run)]
    for seconds in (RETRY_S, 2 * HOUR, 2 * DAY, 2 * DAY):
        catch_up(world, machine)
        world.clock.advance(seconds)
        if seconds <= 2 * HOUR:
            _follow_the_advice(world, machine, runs)
    catch_up(world, machine)
    if len(world.damaged_commits) >= 3 and any(
        "sent 3 times" in p.message for p in machine.daemons[0].problems
    ):
        return  # it has given up on a mirror that keeps losing one save, as it should
    for problem in machine.daemons[0].problems:
        is_excused = any(_is_lasting(problem, run) for run in machine.runs)
        require(is_excused, "recovery", f"`{problem.code}` is left at {problem.path}: {problem.message}")
    for run in runs:
        _check_surplus_is_gone(world, run)
    _check_it_rests(world, machine, fresh)
    for run in runs if world.mirror.is_used else ():
        confirm_mirror(world, run)


def _end_the_faults(world):
    """Leave one machine with one daemon, and return that machine."""
    *others, machine = world.machines
    for other in others:
        other.stop_daemons()
    world.machines, world.refused = [machine], None
    rules = replace(machine.rules, threshold=None)
    if [daemon.rules for daemon in machine.daemons] != [rules]:
        machine.stop_daemons()
    machine.rules, machine.skew, machine.file_skew = rules, 0, 0
    world.go_to(machine)
    while world.clock.is_behind:
        world.clock.advance(HOUR)
    machine.disk.resize(DISK_SIZES["large"])
    for store in (world.mirror, world.archive):
        store.disk.resize(DISK_SIZES["large"])
        if store.is_away:
            bring_back(store)
    (world.archive.path / "README").touch()  # says that it was emptied on purpose, if it was
    for run in machine.runs:
        (run.path / PAUSE).unlink(missing_ok=True)
        if run.is_in_anothers_place or promises.would_be_set_back(run, world.now):  # as the manual advises
            shutil.rmtree(world.mirror.path / run.name, ignore_errors=True)
            world.known_to_mirror.pop(run.name, None)
            run.is_in_anothers_place = False
    world.look()
    return machine


def _train_on(world, run):
    """Have the run pass every step that any machine has reached, and return its new saves."""
    restart(world, run)
    if not run.is_training:
        go_on_from(run, None)
    run.step = max((save.step for save in world.saves), default=0) // 20 * 20 + 20
    saves = []
    for _ in range(_FRESH_SAVES):
        saves.append(write_save(world, run))
        run.step += 10  # a new epoch
    return saves


def _follow_the_advice(world, machine, runs):
    """Reject the bad saves that the problems name, give the scores that are lacking, and lift pauses."""
    for run in runs:
        (run.path / PAUSE).unlink(missing_ok=True)  # the mirror may have brought one
    world.look()
    for problem in machine.daemons[0].problems:
        if problem.code in ("incomplete", "corrupt", "nonfinite"):
            world.command(machine, "reject", problem.path)
    for run in runs if machine.rules.best else ():
        for save in reversed(newest_first(run.view.named - run.known.scored)):
            if save.kind in ("good", "weights", "unfinished") and not save.has_score:
                give_score(world, run, save)


def _is_lasting(problem, run):
    """A retired run trains no more, and the slices of ranks cannot be archived."""
    is_unfit = run.habits.shape == "ranks" and problem.code == "archive-failed"
    return (run.may_be_retired or is_unfit) and Path(problem.path).is_relative_to(run.path)


def _check_surplus_is_gone(world, run):
    rules, view = run.machine.rules, run.view
    require(not view.in_trash, "recovery", f"the trash of {run} still holds {view.in_trash}")
    is_pruned = rules.keeps_latest and not (run.habits.shape == "ranks" and world.archive.is_used)
    good = [save for save in newest_first(view.named) if save.kind == "good"]
    best = sorted((save for save in good if save.is_good), key=lambda save: save.loss)[: rules.best]
    # The last save before a series came to hold less stays until a person accepts that.
    smaller = (save for save in world.saves if save.kind in ("weights", "unfinished"))
    full = ([save for save in newest_first(less.ancestors) if save.is_good] for less in smaller)
    last_full = {saves[0] for saves in full if saves}
    surplus = [
        save
        for save in good[rules.keeps_latest :]
        if save.name not in world.marked_names and save not in best and save.shape == run.habits.shape
        if not (rules.best and save.was_rejected) and save not in last_full
    ]
    require(not (is_pruned and surplus), "recovery", f"{run} still has the surplus {surplus}")
    if world.mirror.is_used and rules.mirror_latest:
        surplus = promises.surplus_in_mirror(world, run, rules) - last_full
        require(not surplus, "recovery", f"the mirror of {run} still has the surplus {surplus}")
        mirror = world.now.mirrors[run.name]
        require(not mirror.leftovers, "recovery", f"the mirror of {run} has the leftovers {mirror.leftovers}")


def _check_it_rests(world, machine, fresh):
    """Nothing is sent twice, and a daemon that starts now finds nothing to send or to delete."""
    before = world.now
    machine.stop_daemons()
    catch_up(world, machine)
    for run in machine.runs:
        old, new = before.mirrors[run.name], world.now.mirrors[run.name]
        require(old.commits == new.commits, "recovery", f"a restart has changed the mirror of {run}")
        require(before.runs[run].files == run.view.files, "recovery", f"a restart has changed {run}")
        for save in fresh if run.habits.shape != "file and last" else ():
            count = sum(save in saves for saves in new.saves_by_commit.values())
            require(count <= 1, "recovery", f"{save} was sent {count} times")
