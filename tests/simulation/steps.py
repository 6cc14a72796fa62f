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


def describe(name):
    """Return a step with its arguments' values, of which the first is the default, and what it does."""
    kind = STEPS[name]
    arguments = (f"{key}={_listed(values)}" for key, values in kind.choices.items())
    return f"{name}({', '.join(arguments)})" + (f"\n    {doc}" if (doc := kind.function.__doc__) else "")


def _listed(values):
    distinct = [*dict.fromkeys(map(repr, values))]
    return "|".join(distinct if len(distinct) < 10 else [*distinct[:3], "...", distinct[-1]])


def read_story(path):
    """Return the steps in a file. Raises ValueError, which names the line, and OSError."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except SyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno or 1}: {error.msg}") from None
    steps = []
    for statement in statements:
        try:
            steps.append(_step_in(statement))
        except ValueError as error:
            raise ValueError(f"{path}, line {statement.lineno}: {error}") from None
    if [step.name for step in steps[:2]] not in (["set_up", "new_run"], ["set_up_nodes", "start_nodes"]):
        raise ValueError(
            f"{path} must begin with set_up() and new_run(), or set_up_nodes() and start_nodes()"
        )
    for statement, found in zip(statements, steps, strict=True):
        if is_for_nodes(found.name) != is_for_nodes(steps[0].name):
            raise ValueError(f"{path}, line {statement.lineno}: {found.name} cannot follow {steps[0].name}")
    return steps


def is_for_nodes(name):
    return STEPS[name].function.__module__ == "simulation.nodes"


def _value_of(keyword):
    try:
        return ast.literal_eval(keyword.value)
    except ValueError:
        raise ValueError(f"{ast.unparse(keyword)} is no plain value; put text in quotes") from None


def _step_in(statement):
    match statement:
        case ast.Expr(ast.Call(ast.Name(name), [], keywords)) if name in STEPS:
            given = {keyword.arg: _value_of(keyword) for keyword in keywords}
        case _:
            raise ValueError(
                f"expected a step with named arguments, and not {ast.unparse(statement)}; --steps lists them"
            )
    for key, value in given.items():
        values = STEPS[name].choices.get(key, ())
        is_another_number = type(value) in (int, float) and type(value) in map(type, values)
        if value not in values and not is_another_number:
            raise ValueError(f"{key}={value!r} does not fit {describe(name)}")
    return Step(name, given)
