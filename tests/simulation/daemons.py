"""What ckptd's daemons do, and when."""

import shutil
from dataclasses import replace

from simulation import promises
from simulation.clock import DAY, HOUR, MINUTE
from simulation.errors import Skipped, require
from simulation.model import Knowledge, Run
from simulation.saves import SAVE_BYTES
from simulation.steps import KILLED_AT, RUN, WHICH, step

# The longest pause before a failed task is tried again.
RETRY_S = 11 * MINUTE
# Well within the hour for which a run counts as live after a save.
_LIVE_S = 40 * MINUTE


def _daemons_of(world, machine):
    if not machine.daemons:
        world.start_daemon(machine, machine.rules)
    return machine.daemons


def catch_up(world, machine, tasks_in_a_pass=100):
    for daemon in _daemons_of(world, machine):
        daemon.catch_up(tasks_in_a_pass)
        world.check(machine, daemon.rules)


def _shortcomings(world, machine):
    """Yield what a daemon that has caught up should have done for the live runs, each with its rule."""
    for run in machine.runs:
        if run.is_training and run.saved_at and world.clock.elapsed < run.saved_at + _LIVE_S:
            if saves := promises.unguarded(run, machine.daemons[0].rules):
                yield 2, f"{run} is live, and has no guard copy of {saves}"
            if size := promises.own_files_in_the_way(run):
                yield 7, f"the next save of {run} will not fit, and ckptd keeps {size} bytes of its own"
        if _has_the_mirror_to_itself(world, run):
            yield from _shortcomings_of_mirror(world, run, machine.daemons[0].rules)


def _has_the_mirror_to_itself(world, run):
    is_in_order = world.mirror.is_used and not (
        world.mirror.is_away or world.refused or world.damaged_commits
    )
    is_plain = run.is_training and not (run.is_in_anothers_place or run.machine.is_short_of_room)
    return is_in_order and is_plain and not world.has_copies_of_state


def _shortcomings_of_mirror(world, run, rules):
    mirror = world.now.mirrors[run.name]
    latest = run.known.latest_of(run.view.available | mirror.committed)
    if latest not in run.view.in_run or not mirror.committed <= run.ancestors:
        return
    if latest not in mirror.committed and world.mirror.disk.free > 2 * SAVE_BYTES:
        yield 7, f"the mirror has room, and lacks {latest} of {run}"
    # Where steps and times disagree, ckptd says so, and keeps the latest by each.
    is_unclear = any(problem.code == "order-unclear" for problem in run.machine.daemons[0].problems)
    is_pruned = rules.mirror_latest and not (world.was_paused or is_unclear)
    if is_pruned and (surplus := promises.surplus_in_mirror(world, run, rules)):
        yield 7, f"the mirror of {run} keeps the surplus {surplus}"


@step(0, run=RUN, slowly=[False, False, True])
def work(world, run, slowly=False):
    """The machine's daemons work until nothing is left to do."""
    machine = run.machine
    catch_up(world, machine, 1 if slowly else 100)
    if len(machine.daemons) > 1 or machine.skew or machine.file_skew or world.clock.is_behind:
        return
    if any(_shortcomings(world, machine)):
        world.clock.advance(RETRY_S)
        catch_up(world, machine)
    for rule, message in _shortcomings(world, machine):
        require(False, rule, message)
    for run in machine.runs if not machine.is_short_of_room else ():
        promises.check_index(world, run)
        if run.view.all_files.keys() > run.view.files.keys():
            run.known.seen |= run.view.named
        run.known.is_mirrored |= bool(run.view.in_run & world.now.mirrors[run.name].committed)


@step(0, run=RUN, passes=[1, 2, 3, 5], which=WHICH, rescan=[True, True, False], then_a_task=[False, True])
def work_a_little(world, run, passes, which, rescan, then_a_task):
    """They make a few passes, with one task between each two. What else was planned waits for later."""
    for daemon in _daemons_of(world, run.machine):
        for count in range(passes):
            daemon.make_pass(rescan)
            if then_a_task or count < passes - 1:
                daemon.finish_task(which)
        world.check(run.machine, daemon.rules)


@step(
    3,
    run=RUN,
    at=range(12),
    once_in=["disk", "/guard/", "/trash", "/ckptd-mirror/saves/", "/records/", "archive/"],
)
def kill_daemon(world, run, at, once_in):
    """It works until it has changed a path with that part, and is killed so many changes later."""
    daemon = _daemons_of(world, run.machine).pop(0)
    world.kill_during(daemon.catch_up, at * (7 if once_in == "disk" else 1), once_in)
    daemon.close()
    world.check(run.machine, daemon.rules)


@step(run=RUN)
def stop_daemons(world, run):
    run.machine.stop_daemons()


@step(0.5, run=RUN, latest=[None, 1, 3])
def start_second_daemon(world, run, latest):
    machine = run.machine
    if len(_daemons_of(world, machine)) > 1:
        raise Skipped
    world.start_daemon(machine, replace(machine.rules, latest=latest or machine.rules.latest))


@step(2, run=RUN, alone=[True, True, False], killed_at=KILLED_AT)
def run_once(world, run, alone, killed_at):
    machine = run.machine
    if alone:
        machine.stop_daemons()
    arguments = ["run", machine.root, "--once", *world.flags(machine.rules)]
    result = world.command(machine, *arguments, rules=machine.rules, killed_at=killed_at)
    require(not result or result.code in (0, 5, 75), 7, "`run --once` has failed")
    if result and result.code == 0 and world.mirror.is_used:
        for run in machine.runs:
            confirm_mirror(world, run)


def confirm_mirror(world, run):
    """Check that the mirror is current, as ckptd has just said, by resuming from it on an empty disk."""
    if not run.view.in_run or run.may_be_retired:
        return
    latest = promises.check_mirror_is_current(world, run)
    if not latest or world.refused or world.rotten_saves:
        return
    run.known.is_mirrored = True
    told, committed = world.known_to_mirror[run.name], world.now.mirrors[run.name].committed
    told.pinned |= run.known.pinned & committed
    told.rejected |= run.known.rejected & committed
    machine = world.new_machine(run.machine.rules)
    known = Knowledge(rejected=set(run.known.rejected), seen_before=run.known.seen_before)
    machine.runs.append(new := Run(machine, run.name, run.habits, known))
    world.look()
    before = world.now
    result = world.command(machine, "resume", new.path, "--mirror", world.mirror.path / run.name)
    promises.check_start(world, new, before, result.code, result.out.strip(), uses_mirror=True)
    world.machines.remove(machine)
    shutil.rmtree(machine.root)
    world.look()


@step(2, seconds=[11 * MINUTE, 2 * HOUR, 2 * DAY, 8 * DAY])
def wait(world, seconds):
    world.clock.advance(seconds)
