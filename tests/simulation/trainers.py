"""What trainers do."""

import errno
import os
import shutil

from simulation import promises
from simulation.clock import MINUTE
from simulation.daemons import confirm_mirror, work
from simulation.errors import Skipped, pick, require
from simulation.model import Rules
from simulation.saves import file_names, make_final_model, make_save
from simulation.steps import KILLED_AT, RUN, WHICH, step

KINDS = ["good"] * 12 + ["nan", "torn", "torn", "flipped", "unfinished", "weights"]
# Close together, so that no run seems to diverge.
LOSSES = [0.44, 0.40, 0.41, 0.42, 0.43, 0.45, 0.46]


def newest_first(saves):
    return sorted(saves, key=lambda save: -save.serial)


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def write_file(run, name, content, in_place=True):
    """Write as much as fits, and return that."""
    path = run.path / name
    run.path.mkdir(0o700 if run.habits.privacy == "folder" else 0o755, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    if not in_place:
        path.unlink(missing_ok=True)
    mode = 0o600 if run.habits.privacy == "files" else 0o644
    with open(path, "wb", buffering=0, opener=lambda path, flags: os.open(path, flags, mode)) as file:
        try:
            return content[: file.write(content)]
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            return b""


def write_save(world, run, kind="good", loss=LOSSES[0], in_place=True):
    world.clock.advance(MINUTE)
    run.step += 10
    serial, guarded = len(world.saves) + 1, run.view.guarded
    # No two losses are equal, and the later is the worse.
    save = make_save(
        serial, run.habits.shape, run.step, kind, round(loss + serial / 1e5, 5), run.habits.scores == "inside"
    )
    save.ancestors, save.was_scored, save.is_private = set(run.ancestors), save.has_score, True
    if run.habits.shape in ("folder", "ranks"):  # or its files would mix with those of an abandoned save
        for name in file_names(run.habits.shape, run.step):
            remove(run.path / name)
    for name, content in list(save.files.items()):
        world.clock.advance(0.5)
        if (written := write_file(run, name, content, in_place)) != content:
            save.kind, save.files[name] = "torn", written
    if run.habits.shape == "file and last":
        world.clock.advance(0.5)
        content = save.files[save.name]
        if (written := write_file(run, "last.pt", content, in_place)) != content:
            world.scraps.add(written)
    world.saves.append(save)
    world.say(f"{run} writes {save}")
    if not world.clock.is_behind:
        run.known.seen_before[save] = frozenset(run.known.seen)
    run.known.pinned -= {old for old in run.known.pinned if (old.name, old.step) == (save.name, save.step)}
    run.ancestors |= {save}
    run.own_saves.add(save)
    run.saved_at, run.is_training = world.clock.elapsed, save.kind in ("good", "nan", "flipped", "weights")
    world.look()
    for old in guarded - run.view.guarded:
        require(
            old.step == save.step or run.habits.shape not in ("epoch", "last"),
            2,
            f"the trainer has destroyed the copy of {old}",
        )
    return save


def go_on_from(run, save):
    run.is_training, run.step = True, save.step if save else 0
    run.ancestors = frozenset({save, *save.ancestors} if save else ())
    run.own_saves |= run.ancestors


def _note_order(run, before):
    if not run.machine.is_short_of_room:
        run.known.seen |= before.runs[run].named & run.view.named


@step(0.3, run=RUN, uses_mirror=[True, True, False], killed_at=KILLED_AT)
def restart(world, run, uses_mirror=True, killed_at=None):
    """The trainer starts again from whatever `ckptd resume` prints."""
    uses_mirror, before, run.is_training = uses_mirror and world.mirror.is_used, world.now, False
    flags = ["--mirror", world.mirror_of(run)] if uses_mirror else []
    if result := world.command(run.machine, "resume", run.path, *flags, killed_at=killed_at):
        save = promises.check_start(world, run, before, result.code, result.out.strip(), uses_mirror)
        if result.code in (0, 3):
            go_on_from(run, save)
        if save:
            _note_order(run, before)


def _start_if_stopped(world, run):
    if not run.is_training:
        restart(world, run, run.habits.asks_mirror)
    if not run.is_training or run.may_be_retired:
        raise Skipped


@step(0, run=RUN, count=[1, 1, 1, 2, 3], kind=KINDS, loss=LOSSES, in_place=[True, False])
def save(world, run, count, kind, loss, in_place):
    """It writes some saves, of which the last has that kind and loss."""
    _start_if_stopped(world, run)
    for _ in range(count - 1):
        write_save(world, run, in_place=in_place)
    write_save(world, run, kind, loss, in_place)


@step(3, run=RUN, count=[2, 4, 8], loss=LOSSES)
def train(world, run, count, loss):
    """It goes on saving, and the daemons keep up with it."""
    for _ in range(count):
        save(world, run, 1, "good", loss, True)
        work(world, run)


@step(2, run=RUN, keeping=[1, 2, 3])
def rotate(world, run, keeping):
    """It removes all but its last saves, whether or not they are good."""
    for old in newest_first(run.view.named)[keeping:]:
        world.say(f"{run} removes {old}")
        for entry in old.entries:
            remove(run.path / entry)
    world.look()


@step(run=RUN, count=[1, 2, 3], keeping=[None, 1, 2])
def diverge(world, run, count, keeping):
    _start_if_stopped(world, run)
    for _ in range(count):
        write_save(world, run, "nan")
        if keeping:
            rotate(world, run, keeping)


@step(run=RUN, which=WHICH, steps_on=[0, 5])
def roll_back(world, run, which, steps_on):
    """Someone starts it from an earlier save, without a word to ckptd."""
    start = pick(newest_first(save for save in run.view.in_run if save.kind == "good")[1:], which)
    _start_if_stopped(world, run)
    world.say(f"{run} goes back to {start}")
    go_on_from(run, start)
    run.step += steps_on
    write_save(world, run)


@step(run=RUN)
def finish(world, run):
    """It writes a final model, and ends."""
    if not run.is_training or not run.view.in_run or run.machine.is_short_of_room:
        raise Skipped
    world.clock.advance(5)
    world.final_models.append(make_final_model(len(world.final_models)))
    write_file(run, "model.safetensors", world.final_models[-1], in_place=False)
    run.is_training = False
    world.look()


def give_score(world, run, save):
    save.was_scored = True
    if world.command(run.machine, "score", run.path / save.name, f"loss={save.loss}").code == 0:
        run.known.scored.add(save)


@step(3, run=RUN, behind=[0, 1, 2])
def evaluate(world, run, behind):
    """An evaluator scores the saves in their order, and has yet to reach the last few."""
    saves = newest_first(save for save in run.view.named if save.kind == "good")[behind:]
    for save in reversed(saves):
        if run.habits.scores == "late" and save not in run.known.scored:
            give_score(world, run, save)


@step(
    1.5,
    run=RUN,
    watch=[False, True],
    count=[1, 0, 2, 3],
    ending=["finishes", "finishes", "crashes", "tears a save", "loses its folder"],
)
def job(world, run, watch, count, ending):
    """The trainer runs under `ckptd exec`. Its first launch writes some saves, and has that ending."""
    machine, launches, away = run.machine, [], run.machine.disk.path / "away"
    rules = machine.rules if watch else Rules(guard=machine.rules.guard)
    uses_mirror, before, known = watch and world.mirror.is_used, world.now, run.known

    def train(path):
        nonlocal before
        world.check(machine, rules)
        world.say(f"  it starts from {path or 'scratch'}")
        require(path or not away.exists(), 6, f"{run} is away, and its job starts again from scratch")
        go_on_from(run, promises.check_start(world, run, before, 0 if path else 3, path, uses_mirror))
        launches.append(path)
        if path and machine.has_plenty_of_room:
            exposed = promises.unguarded(run, Rules(guard=rules.guard)) - run.known.pinned
            require(not exposed, 2, f"the trainer of {run} starts, and {exposed} has no guard copy")
        if len(launches) > 1:
            return 0
        for _ in range(count):
            write_save(world, run)
        if ending == "tears a save":
            write_save(world, run, "torn")
        if ending == "loses its folder" and path:
            run.path.rename(away)
            run.known = world.known_to_mirror[run.name].copy()
            world.look()
        before = world.now
        return int(ending != "finishes")

    flags = ["--watch", *world.flags(rules, run)] if watch else [f"--set=guard={rules.guard}"]
    arguments = ["exec", run.path, "--restart=1", "--resume-flag=--resume", *flags, "--", "train"]
    result = world.command(machine, *arguments, rules=rules, train=train)
    run.is_training, run.saved_at = False, None
    if away.exists():
        remove(run.path)
        away.rename(run.path)
        run.known = known
        world.look()
    elif not launches:
        promises.check_start(world, run, before, result.code, None, uses_mirror)
    elif result.code == 0 and uses_mirror:
        confirm_mirror(world, run)
