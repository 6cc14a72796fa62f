"""The rules that users set for their own folders, in `.ckptd.yaml` files."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec import Struct

from ckptd.model.files import ReadOptions
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.structs import replace

# A file adds to these lists. It replaces every other setting that it names.
_LISTS = ("layouts", "ignore")


class Rule(NamedTuple):
    """One setting, by its dotted name, and the file that gives it."""

    name: str
    value: Any
    file: Path


class RuleFault(NamedTuple):
    """Why a file cannot be followed. Nothing that it would apply to may be deleted."""

    file: Path
    message: str
    fix: str

    @property
    def problem(self) -> Problem:
        message = f"{self.file} {self.message}, so nothing below it is deleted"
        return Problem(ProblemCode.RULES_FAULTY, str(self.file.parent), message, self.fix)


class FolderRules(Struct, frozen=True):
    """What the files in and above a folder say, the nearest last."""

    rules: tuple[Rule, ...] = ()
    faults: tuple[RuleFault, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.rules or self.faults)

    def __add__(self, nearer: Self) -> Self:
        return replace(self, rules=self.rules + nearer.rules, faults=self.faults + nearer.faults)

    @property
    def nearest(self) -> dict[str, Rule]:
        """By name, the rule that wins."""
        return {rule.name: rule for rule in self.rules}

    def without(self, name: str) -> Self:
        return replace(self, rules=tuple(rule for rule in self.rules if rule.name != name))

    def value(self, name: str, otherwise: Any) -> Any:
        """Return a setting as it holds in the folder. `otherwise` is its value without the files."""
        given = [rule.value for rule in reversed(self.rules) if rule.name == name]
        if name in _LISTS:
            return tuple(dict.fromkeys(item for items in (*given, otherwise) for item in items))
        return given[0] if given else otherwise

    def read_options(self, options: ReadOptions) -> ReadOptions:
        return replace(
            options,
            metrics=self.value("keep.metric", options.metrics),
            scores=self.value("scores", options.scores),
            layouts=self.value("layouts", options.layouts),
            ignore=self.value("ignore", options.ignore),
        )


NO_RULES = FolderRules()
