"""Draws a history from a seed, plays it in a process of its own, and shrinks one that fails."""

import fcntl
import os
import pickle
import random
import re
import shutil
import signal
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

from simulation import accidents, daemons, nodes, people, recovery, trainers  # noqa: F401  (they register steps)
from simulation.disks import may_mount, mount, use_own_mounts
from simulation.errors import Broken, Skipped, pick
from simulation.node_world import NodeWorld
from simulation.steps import STEPS, Step, step_with
from simulation.world import World

_LONGEST_S = 120
_EVERY_NTH_HAS_NODES = 10
_SCRATCH = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


# What ckptd is asked to do between two other steps.
_TURNS = {"work": 10, "work_a_little": 3, "kill_daemon": 2, "run_once": 3, "restart": 2, "job": 1}


def history_of(seed):
    """Each history has only a few kinds of step, and favours some arguments, so that those meet often."""
    chance, favourites = random.Random(seed), {}

    def draw(name):
        arguments = {}
        for key, values in STEPS[name].choices.items():
            favourite = favourites.setdefault((key, *values), chance.choice(values))
            arguments[key] = favourite if chance.random() < 0.4 else chance.choice(values)
        return step_with(name, arguments)

    if seed % _EVERY_NTH_HAS_NODES == _EVERY_NTH_HAS_NODES - 1:
        return list(map(draw, nodes.names_of_steps(chance)))

    def a_turn():
        return draw(*chance.choices(list(_TURNS), _TURNS.values()))

    weights = [kind.weight for kind in STEPS.values()]
    names = chance.choices(list(STEPS), weights, k=chance.choice([2, 3, 3, 4, 6, 10]))
    steps = []
    for run in range(2 if "rename_run" in names else chance.choice([1, 1, 2])):
        steps += [draw("new_run"), step_with("save", draw("save").arguments | {"run": run})]
    diligence = chance.choice([0.4, 0.7, 0.9])
    for _ in range(chance.randint(5, 18)):
        if chance.random() < diligence:
            steps.append(a_turn())
        steps.append(draw("save" if chance.random() < 0.35 else chance.choice(names)))
    needed = {step.arguments.get("store", STEPS[step.name].needs) for step in steps} - {None}
    first = step_with("set_up", draw("set_up").arguments | dict.fromkeys(sorted(needed), True))
    last = [draw(name) for name in chance.sample(["work", "run_once", "restart", "job"], 2)]
    return [first, *steps, *last, Step("recover", {})]


class Outcome(NamedTuple):
    transcript: str  # the steps, each with what it did as comments; it can be played again
    failure: str | None
    place: str | None  # of the check that failed
    played: list  # the steps that were not skipped
    digest: str  # of all files at the end


def play(steps):
    """Play the steps in a child, and return the outcome."""
    has_mounts = may_mount()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(_play_here(steps, has_mounts), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        content = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(content)


def _play_here(steps, has_mounts):
    # The path is always the same, since the order of a set of paths depends on it.
    root = _SCRATCH / f"ckptd-simulation-{os.getuid()}"
    root.mkdir(exist_ok=True)
    if has_mounts:
        use_own_mounts()
        mount(root, 1 << 30)
    else:  # so histories take turns
        fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
        for path in root.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_LONGEST_S)
    return _take_steps(NodeWorld(root) if steps[0].name == "set_up_nodes" else World(root, has_mounts), steps)


def _give_up(*_):
    raise Broken(f"rule 7: the history has not ended after {_LONGEST_S} s")


def _take_steps(world, steps):
    lines, played, failure, place = [], [], None, None
    world.look()
    for step in steps:
        world.log = []
        try:
            _take(world, step)
        except Skipped:
            if not world.log:
                lines.append(f"# {step} does not apply here")
                continue
        except (Broken, Exception) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != "require"]
            place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
            failure = str(error) if isinstance(error, Broken) else traceback.format_exc(-6)
            failure = failure.replace(f"{world.root}/", "")
            place = " ".join([place, *re.findall(r"`\S+`", failure)[:1]])
        played.append(step)
        lines += [str(step), *(f"    # {line}" for line in world.log)]
        if failure:
            break
    return Outcome("\n".join(lines), failure, place, played, world.digest())


def _take(world, step):
    arguments = step.arguments
    if "run" in arguments:
        arguments["run"] = pick(world.runs, arguments["run"])
        world.go_to(arguments["run"].machine)
    STEPS[step.name].function(world, **arguments)
    if isinstance(world, NodeWorld):
        world.check()


def shrink(outcome):
    """Drop steps and arguments for as long as the same check fails. Return the last failing outcome."""

    def attempt(steps):
        nonlocal outcome
        if (new := play(steps)).place == outcome.place:
            outcome = new

    size = len(outcome.played) // 2
    while size:
        end, count = len(outcome.played) - 1, len(outcome.played)
        while end > 1:
            start = max(1, end - size)
            attempt(outcome.played[:start] + outcome.played[end:])
            end = min(start, len(outcome.played) - 1)
        size = size // 2 if size > 1 or len(outcome.played) == count else 1
    for position, step in enumerate(outcome.played):
        for name in step.given:
            if position < len(steps := list(outcome.played)):
                given = {key: value for key, value in steps[position].given.items() if key != name}
                steps[position] = Step(steps[position].name, given)
                attempt(steps)
    return outcome
