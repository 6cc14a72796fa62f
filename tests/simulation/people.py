"""What people do."""

import json
import os
import shutil
import subprocess
from dataclasses import replace

from simulation.errors import Skipped, pick, require
from simulation.model import PAUSE, Habits, Knowledge, Rules, Run
from simulation.promises import PRIVATE_TEXT, SECRET
from simulation.saves import SAVE_BYTES, SHAPES
from simulation.steps import KILLED_AT, RUN, WHICH, step
from simulation.trainers import newest_first, remove, write_file
from simulation.world import DISK_SIZES

_SIZES = ["large", "large", "small"]
_NAMES = ["gpt", "bert", "vit", "unet"]
RULES = {
    "latest": [1, 1, 2, 2, 3, 0],
    "best": [0, 0, 1, 1, 2],
    "threshold": [None, None, None, "budget", "min_free"],
    "guard": ["auto", "auto", "auto", "auto", "true", "false"],
    "export": [False, True],
    "mirror_latest": [0, 1, 2],
}
RUNS = {
    "shape": SHAPES,
    "scores": ["inside", "inside", "inside", "late", "late", "none"],
    "privacy": ["public", "public", "files", "folder"],
    "asks_mirror": [True, True, False],
}


@step(0, mirror=[False, True], archive=[False, False, True], disk=_SIZES, mirror_size=_SIZES, **RULES)
def set_up(world, mirror, archive, disk, mirror_size, **rules):
    world.mirror.disk.resize(DISK_SIZES[mirror_size])
    world.mirror.is_used, world.archive.is_used, world.disk_size = mirror, archive, disk
    world.new_machine(Rules(**rules))


def _unused_name(world):
    taken = {run.name for run in world.runs} | {
        name for name, view in world.now.mirrors.items() if view.files
    }
    return pick([name for name in _NAMES if name not in taken], 0)


@step(0.7, **RUNS)
def new_run(world, **habits):
    machine = world.machines[-1]
    machine.runs.append(Run(machine, _unused_name(world), Habits(**habits), is_training=True))
    world.look()


@step(run=RUN, **RULES)
def change_rules(world, run, **rules):
    run.machine.rules = Rules(**rules)
    run.machine.stop_daemons()


def _all_knowledge(world):
    snapshots = (run for machine in world.machines for run in machine.snapshot or ())
    return [*(run.known for run in (*world.runs, *snapshots)), *world.known_to_mirror.values()]


def _mark(world, run, *arguments, killed_at=None):
    """Give a command that records something, and return whether it has."""
    result = world.command(run.machine, *arguments, killed_at=killed_at)
    require(not result or not result.code or run.machine.is_short_of_room, 7, f"`{arguments[0]}` has failed")
    return result and not result.code


def _whole_save(run, which):
    return pick(newest_first(save for save in run.view.named if save.kind in ("good", "nan")), which)


@step(1.5, run=RUN, which=WHICH, killed_at=KILLED_AT)
def pin(world, run, which, killed_at):
    save = _whole_save(run, which)
    world.marked_names.add(save.name)
    if save.name == "last.pt" and save.kind == "nan" and killed_at is None:
        result = world.command(run.machine, "pin", run.path / save.name)
        require(result.code, 5, f"`pin` exits 0, although {save} gets no copy")
    elif _mark(world, run, "pin", run.path / save.name, killed_at=killed_at):
        run.known.pinned.add(save)


@step(0.5, run=RUN, which=WHICH)
def unpin(world, run, which):
    name = pick(newest_first(run.known.pinned & run.view.named), which).name
    for known in _all_knowledge(world):
        known.pinned -= {save for save in known.pinned if save.name == name}
    _mark(world, run, "unpin", run.path / name)


@step(run=RUN, which=WHICH, killed_at=KILLED_AT)
def reject(world, run, which, killed_at):
    save = _whole_save(run, which)
    save.was_rejected = True
    if _mark(world, run, "reject", run.path / save.name, killed_at=killed_at):
        run.known.rejected.add(save)


@step(run=RUN, which=WHICH, killed_at=KILLED_AT)
def reject_after(world, run, which, killed_at):
    """They stop the trainer, and reject all saves after one."""
    last, run.is_training = _whole_save(run, which), False
    for save in world.saves:
        save.was_rejected |= save.step > last.step
    if _mark(world, run, "reject", run.path, "--after", last.step, killed_at=killed_at):
        run.known.rejected |= {save for save in run.view.available if save.step > last.step}


@step(0.5, run=RUN, which=WHICH)
def accept(world, run, which):
    save = pick(newest_first(s for s in run.known.rejected & run.view.named if s.kind == "good"), which)
    for known in _all_knowledge(world):
        known.rejected.discard(save)
    if _mark(world, run, "accept", run.path / save.name) and not world.has_copies_of_state:
        save.was_rejected = False


@step(run=RUN)
def pause_or_go_on(world, run):
    if not run.path.is_dir():
        raise Skipped
    world.was_paused = True
    world.say("the pause ends" if run.view.is_paused else "a pause begins")
    (run.path / PAUSE).unlink() if run.view.is_paused else (run.path / PAUSE).touch()
    world.look()


@step(run=RUN, killed_at=KILLED_AT)
def undelete(world, run, killed_at):
    if not (saves := run.view.in_trash - run.view.available):
        raise Skipped
    result = world.command(run.machine, "undelete", run.path, killed_at=killed_at)
    if result and result.code == 0:
        lacking = {save for save in saves - run.view.available if save.is_good}
        require(not lacking, 5, f"`undelete` exits 0, and {run} lacks {lacking}")
    require(saves <= run.view.anywhere, 1, f"`undelete` has lost {saves - run.view.anywhere}")


@step(run=RUN, killed_at=KILLED_AT)
def repair(world, run, killed_at):
    run.is_training = False
    result = world.command(run.machine, "repair", run.path, killed_at=killed_at)
    if result and result.code == 0 and (latest := run.known.latest_of(run.view.in_run)):
        bad = {s for s in run.view.named if s.kind in ("nan", "torn", "flipped") and latest in s.ancestors}
        require(not bad, 5, f"`repair` exits 0, and the trainer of {run} would pick one of {bad}")


@step(2, run=RUN, into=["weights", "store"], killed_at=[None] * 60 + [*range(60)])
def retire(world, run, into, killed_at):
    """They retire the run into a folder of its own, or into the archive."""
    if not run.view.in_run:
        raise Skipped
    run.is_training = False
    ranking = ["--no-best"] if run.habits.scores == "none" else ["--metric", "loss:min"]
    output = world.archive.disk.path / into
    arguments = ["retire", run.path, "-o", output, "--idle", "10m", "--yes", *ranking]
    world.clock.advance(601)
    result = world.command(run.machine, *arguments, killed_at=killed_at)
    run.may_be_retired |= ".ckptd/retired.json" in run.view.all_files
    if result and result.code == 0:
        run.known.retired_after = run.known.retired_after or len(world.saves)


@step(0.5, run=RUN)
def export_best(world, run):
    output = world.archive.disk.path / "weights" / f"release-{round(world.clock.elapsed)}"
    result = world.command(run.machine, "export", run.path, "--best", "--metric", "loss:min", "-o", output)
    if result.code == 0:
        files = [file.read_bytes() for file in output.glob("*.safetensors")]
        exported = [save for save in world.saves if any(save.tensors[0] in file for file in files)]
        require(exported, 3, f"the export of {run} holds the weights of no save")
        scored = (save for save in run.view.in_run if save.has_score or save in run.known.scored)
        better = {save for save in scored if save.is_good and save.loss < exported[0].loss}
        require(not better or exported[0] not in run.view.in_run, 5, f"{better} is better than {exported}")


@step(needs="mirror", run=RUN, which=WHICH, what=["one", "all"], killed_at=KILLED_AT)
def restore(world, run, which, what, killed_at):
    """They fetch saves from the mirror into the run."""
    if run.is_in_anothers_place or run.may_be_retired:
        raise Skipped
    saves = newest_first(save for save in world.now.mirrors[run.name].committed if save.is_good)
    step, named = pick(saves, which).step, world.now.mirrors[run.name].named
    flags = ["--all"] if what == "all" else ["--step", step]
    arguments = ["restore", world.mirror.path / run.name, run.path, *flags]
    if (result := world.command(run.machine, *arguments, killed_at=killed_at)) and result.code == 0:
        names = {save.name for save in run.view.in_run}
        # An earlier version of `last.pt` cannot come back beside the latest.
        wanted = named.intersection(saves) if what == "all" else {save for save in saves if save.step == step}
        lacking = {save for save in wanted if save.name not in names}
        require(not lacking, 5, f"`restore` exits 0, and {run} lacks {lacking}")
        steps = {save.step for save in run.view.in_run}
        require(what == "all" or step in steps, 5, f"`restore` exits 0, and {run} lacks step {step}")


def _backup_of(run):
    return run.machine.disk.path / f"backup-{run.name}"


@step(run=RUN, which=WHICH)
def take_a_save_out(world, run, which):
    """They move a save to a backup or, if one is there, put that back with its times."""
    backup = _backup_of(run)
    if backup.exists() and run.path.exists():
        if set(os.listdir(backup)).isdisjoint(os.listdir(run.path)) and not run.machine.is_short_of_room:
            world.say("it is back")
            subprocess.run(["cp", "-a", *backup.iterdir(), run.path], check=True)
        shutil.rmtree(backup)
    else:
        save = _whole_save(run, which)
        world.say(f"{save} is out")
        backup.mkdir(0o700)
        if save not in run.known.seen:  # so nothing may show that the run has gone on
            run.saved_at = None
        for entry in save.entries:
            (run.path / entry).rename(backup / entry)
        for marked in (run.known.pinned, run.known.rejected, run.known.scored):
            marked.discard(save)
    world.look()


@step(run=RUN, what=["everything", "what `rm *` reaches", "the state"])
def clear(world, run, what):
    if not run.path.exists():
        raise Skipped
    if what == "everything":
        shutil.rmtree(run.path)
    for path in run.path.glob({"the state": ".ckptd"}.get(what, "[!.]*")):
        remove(path)
    if what == "what `rm *` reaches":
        run.known.pinned.clear()
    else:
        run.known, run.may_be_retired = Knowledge(), False
    run.is_training &= what == "the state"
    world.look()


def _copy_with_new_times(world, source, target, backwards):
    """Like `cp -r`, in which each save gets a later time than the one that was copied before it."""
    target.mkdir(source.stat().st_mode & 0o777)
    for path in sorted(source.iterdir(), reverse=backwards):
        world.clock.advance(2)
        subprocess.run(["cp", "-rP", "--preserve=mode", path, target], check=True)


@step(run=RUN, how=["cp -a", "cp -al", "cp -r", "cp -r, backwards"], then=["use both", "use the copy"])
def copy_run(world, run, how, then):
    size = sum(len(file.content) + 4096 for file in run.view.all_files.values())
    if not run.path.exists() or run.machine.disk.free < size + SAVE_BYTES:
        raise Skipped
    new = replace(run.copy(), name=_unused_name(world))
    if how.startswith("cp -r"):
        _copy_with_new_times(world, run.path, new.path, how != "cp -r")
    else:
        subprocess.run([*how.split(), run.path, new.path], check=True)
    if then == "use both":
        world.say(f"the copy is {new}")
        new.known.is_mirrored = new.is_in_anothers_place = False
        new.is_a_copy = True
        run.machine.runs.append(new)
        world.has_copies_of_state = True
    else:
        shutil.rmtree(run.path)
        new.path.rename(run.path)
    world.look()


@step(1.5, run=RUN, to=["a new name", "another run's name"])
def rename_run(world, run, to):
    others = [other for other in run.machine.runs if other is not run and other.path.exists()]
    if not run.path.exists():
        raise Skipped
    moves = [(run, _unused_name(world))]
    if to == "another run's name":
        other = pick(others, 0)
        moves = [(other, moves[0][1]), (run, other.name)]
    world.has_renamed_runs = True
    for moved, name in moves:
        world.say(f"{moved} becomes {name}")
        moved.path.rename(moved.machine.root / name)
        if (backup := _backup_of(moved)).exists():
            backup.rename(backup.with_name(f"backup-{name}"))
        moved.name, moved.is_training = name, False
        moved.is_in_anothers_place = to != "a new name" and moved is run and world.mirror.is_used
    world.look()


_PRIVATE_FILES = {
    "notes.md": b"my token is " + SECRET,
    ".env": b"HF_TOKEN=" + SECRET,
    "kaggle.json": json.dumps({"username": "me", "key": SECRET.decode()}).encode(),
    "config.json": json.dumps({"model_type": "gpt2", "hub_token": SECRET.decode()}).encode(),
    "eval/answers.txt": SECRET,
}


@step(run=RUN, name=list(_PRIVATE_FILES))
def leave_a_private_file(world, run, name):
    write_file(run, name, _PRIVATE_FILES[name], in_place=False)
    world.look()


@step(run=RUN, name=["tokenizer.json", "vocab.txt", "home"])
def link_to_a_private_file(world, run, name):
    home = world.root / "home"
    home.mkdir(0o700, exist_ok=True)
    (home / "diary.txt").write_bytes(PRIVATE_TEXT)
    world.written.add(PRIVATE_TEXT)
    if run.path.exists() and not os.path.lexists(run.path / name):
        (run.path / name).symlink_to(home if name == "home" else home / "diary.txt")
    world.look()


@step(run=RUN, which=WHICH, name=["keep_this", "best.pt", "_ckptd_old.pt", ".hidden/link"])
def link_to_a_save(world, run, which, name):
    save, link = _whole_save(run, which), run.path / name
    link.parent.mkdir(exist_ok=True)
    remove(link)
    link.symlink_to("../" * name.count("/") + save.name)
    world.say(f"it leads to {save}")
    world.look()
