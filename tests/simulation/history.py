"""Plays a history in a process of its own, and shrinks one that fails."""

import fcntl
import os
import pickle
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
from simulation.steps import STEPS, Step
from simulation.world import World

_LONGEST_S = 120
_SCRATCH = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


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
