"""Draws a history from a seed."""

import random

from simulation import accidents, history, nodes  # noqa: F401  (history registers all steps)
from simulation.steps import STEPS, Step, step_with

# What ckptd is asked to do between two other steps.
_TURNS = {"work": 10, "work_a_little": 3, "kill_daemon": 2, "run_once": 3, "restart": 2, "job": 1}
_ACCIDENTS = [name for name, kind in STEPS.items() if kind.function.__module__ == accidents.__name__]


class _Dice:
    """Draws the steps of one history. It favours some arguments, so that those meet often."""

    def __init__(self, seed):
        self.chance, self._favourites = random.Random(seed), {}

    def step(self, name):
        arguments = {}
        for key, values in STEPS[name].choices.items():
            favourite = self._favourites.setdefault((key, *values), self.chance.choice(values))
            arguments[key] = favourite if self.chance.random() < 0.4 else self.chance.choice(values)
        return step_with(name, arguments)

    def one_of(self, names):
        return self.step(self.chance.choice(names))

    def turn(self):
        return self.step(*self.chance.choices(list(_TURNS), _TURNS.values()))

    def training(self):
        return [self.one_of(["train", "save"]), self.turn()]


def history_of(seed):
    """Return the steps of a history. The seed's last digit chooses its kind."""
    dice, last_digit = _Dice(seed), seed % 10
    chance = dice.chance
    if last_digit == 9:
        return list(map(dice.step, nodes.names_of_steps(chance)))
    weights = [kind.weight for kind in STEPS.values()]
    names = chance.choices(list(STEPS), weights, k=chance.choice([2, 3, 3, 4, 6, 10]))
    steps = []
    for run in range(2 if "rename_run" in names else chance.choice([1, 1, 2])):
        steps += [dice.step("new_run"), step_with("save", dice.step("save").arguments | {"run": run})]
    steps += _lasting_accidents(dice, names) if last_digit in (2, 5, 8) else _mixed_steps(dice, names)
    needed = {step.arguments.get("store", STEPS[step.name].needs) for step in steps} - {None}
    first = step_with("set_up", dice.step("set_up").arguments | dict.fromkeys(sorted(needed), True))
    last = [dice.step(name) for name in chance.sample(["work", "run_once", "restart", "job"], 2)]
    return [first, *steps, *last, Step("recover", {})]


def _mixed_steps(dice, names):
    """Yield saves and the named steps in any order, with ckptd at work between some of them."""
    diligence = dice.chance.choice([0.4, 0.7, 0.9])
    for _ in range(dice.chance.randint(5, 18)):
        if dice.chance.random() < diligence:
            yield dice.turn()
        yield dice.step("save") if dice.chance.random() < 0.35 else dice.one_of(names)


def _lasting_accidents(dice, names):
    """Yield a few accidents, through each of which training goes on."""
    yield from dice.training()
    for _ in range(dice.chance.choice([1, 2, 2, 3])):
        yield (accident := dice.one_of(_ACCIDENTS))
        for _ in range(dice.chance.choice([0, 1, 1, 2])):
            yield dice.one_of(names)
        yield from dice.training()
        if dice.chance.random() < 0.6:
            yield accident  # the second time, a store returns or a disk goes back
        yield from dice.training()
