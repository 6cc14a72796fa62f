"""The table of steps, and a step as a line of text."""

import ast
from typing import NamedTuple

STEPS = {}

# Indexes that wrap around: into the runs, with the newest machine's first, and into saves, the newest first.
RUN = [0, 0, 0, 0, 1, 1, 2]
WHICH = [0, 0, 1, 1, 2, 3, 5]
# The change to a filesystem at which ckptd gets SIGKILL.
KILLED_AT = [None] * 40 + [*range(20)]


class Kind(NamedTuple):
    function: object
    weight: float  # how often it is drawn
    needs: str | None  # "mirror" or "archive"
    choices: dict  # for each argument, the values to draw from; the first is the default


def step(weight=1.0, needs=None, **choices):
    """Register a function as a step. It gets the world, and `run` as a `Run` on whose machine it acts."""

    def register(function):
        STEPS[function.__name__] = Kind(function, weight, needs, choices)
        return function

    return register


class Step(NamedTuple):
    name: str
    given: dict  # the arguments that are not the default

    def __str__(self):
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.given.items())})"

    @property
    def arguments(self):
        return {name: values[0] for name, values in STEPS[self.name].choices.items()} | self.given


def step_with(name, arguments):
    defaults = Step(name, {}).arguments
    return Step(name, {key: value for key, value in arguments.items() if value != defaults[key]})


def parse(text):
    calls = (statement.value for statement in ast.parse(text).body)
    return [
        Step(call.func.id, {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords})
        for call in calls
    ]
