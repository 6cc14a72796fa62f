"""What goes wrong with disks, clocks, the mirror and the archive."""

import os
import shutil
import subprocess

from support.saves import flip_bit

from simulation.clock import DAY, HOUR, MINUTE
from simulation.errors import Skipped, pick
from simulation.model import Knowledge, Run
from simulation.saves import SAVE_BYTES
from simulation.steps import RUN, WHICH, step
from simulation.trainers import newest_first, remove

_ROOM = [0, SAVE_BYTES // 2, 2 * SAVE_BYTES, 5 * SAVE_BYTES, None]
_STORES = ["mirror", "mirror", "archive"]


def _fill(disk, leaving):
    disk.clear_filler() if leaving is None else disk.fill(leaving)


@step(2, run=RUN, leaving=_ROOM)
def fill_disk(world, run, leaving):
    """Another user takes all but so many bytes or, with None, gives them back."""
    _fill(run.machine.disk, leaving)


@step(2, "mirror", run=RUN, old_machine=["is lost", "is lost", "goes on"])
def move_to_a_new_machine(world, run, old_machine):
    if not world.mirror.is_used or len(world.machines) > 2:
        raise Skipped
    old, new = run.machine, world.new_machine(run.machine.rules)
    for run in old.runs:
        known = world.known_to_mirror[run.name].copy()
        new.runs.append(Run(new, run.name, run.habits, known, is_in_anothers_place=run.is_in_anothers_place))
    if old_machine == "is lost":
        old.stop_daemons()
        world.machines.remove(old)
        shutil.rmtree(old.root)
    world.has_copies_of_state = True
    world.look()


@step(2, run=RUN)
def snapshot(world, run):
    """The disk gets a snapshot or, if it has one, goes back to that."""
    machine = run.machine
    copy = world.root / f"snapshot-{machine.disk.path.name}"
    if machine.snapshot is None:
        subprocess.run(["cp", "-a", machine.root, copy], check=True)
        machine.snapshot, world.has_copies_of_state = [run.copy() for run in machine.runs], True
        return
    world.say("the disk goes back")
    machine.stop_daemons()
    for path in machine.disk.path.iterdir():
        remove(path)
    subprocess.run(["cp", "-a", copy, machine.root], check=True)
    shutil.rmtree(copy)
    machine.runs, machine.snapshot = machine.snapshot, None
    for run in machine.runs:
        # Nothing on the disk may say any more that the mirror under its new name is its own.
        run.is_in_anothers_place |= (world.has_renamed_runs or run.is_a_copy) and world.mirror.is_used
    world.look()


@step(
    run=RUN, of=["the machine", "its files"], seconds=[5 * MINUTE, -5 * MINUTE, 3 * HOUR, -3 * HOUR, DAY, 0]
)
def skew_clock(world, run, of, seconds):
    setattr(run.machine, "skew" if of == "the machine" else "file_skew", seconds)


def _store(world, name):
    if not (store := getattr(world, name)).is_used:
        raise Skipped
    return store


def bring_back(store):
    if store.path.exists():  # what was written to an empty mount point is not held against ckptd
        subprocess.run(
            ["cp", "-al", "--remove-destination", f"{store.path}/.", store.hidden_path], check=True
        )
        shutil.rmtree(store.path)
    store.hidden_path.rename(store.path)
    store.is_away = False


@step(2, store=_STORES)
def vanish_or_return(world, store):
    name, store = store, _store(world, store)
    world.say(f"the {name} {'returns' if store.is_away else 'vanishes'}")
    if store.is_away:
        bring_back(store)
    else:
        store.path.rename(store.hidden_path)
        store.is_away = True
        if name == "archive":
            store.path.mkdir()
    world.look()


@step(1.5, store=_STORES, leaving=_ROOM)
def fill_store(world, store, leaving):
    _fill(_store(world, store).disk, leaving)


@step(1.5, store=_STORES, what=["*", "*/*/records", "*/*/saves", "*/*/records/note-*"])
def empty_store(world, store, what):
    world.clock.advance(6 * MINUTE)
    for path in list(_store(world, store).real_path.glob(what)):
        remove(path)
    if store == "mirror":
        for view in world.now.mirrors.values() if "note" not in what else ():
            world.damaged_commits.update(view.commits)
        for name in world.known_to_mirror:
            world.known_to_mirror[name] = Knowledge()
    world.look()


@step(needs="mirror", run=RUN, which=WHICH)
def refuse_a_key(world, run, which):
    """The mirror refuses to read or write one save's files or, if it does so, stops that."""
    _store(world, "mirror")
    saves = newest_first(run.view.named | world.now.mirrors[run.name].committed)
    world.refused = None if world.refused else f"/{pick(saves, which).name}"
    world.say(f"it refuses {world.refused}")


@step(2, store=_STORES, which=WHICH, how=["cut", "remove", "flip"])
def damage_a_file(world, store, which, how):
    name, store = store, _store(world, store)
    pattern = "*/ckptd-mirror/saves/**/*.pt" if name == "mirror" else "**/*.safetensors"
    path = pick(sorted((p for p in store.real_path.glob(pattern) if p.is_file()), reverse=True), which)
    world.say(path)
    world.clock.advance(6 * MINUTE)  # ckptd trusts for five minutes what it has just read back
    if name == "mirror":
        key = path.relative_to(store.real_path).parts[3]
        world.damaged_commits.add(key)
        for view in world.now.mirrors.values() if how == "flip" else ():
            world.rotten_saves |= view.saves_by_commit.get(key, view.uncommitted)
    if how == "remove":
        path.unlink()
    elif how == "cut":
        os.truncate(path, 0)
    elif size := path.stat().st_size:
        with world.refusing_nothing():
            flip_bit(path, offset=size // 3)
    world.look()
