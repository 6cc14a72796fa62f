"""Sorts the tensors of a file into weights, optimizer moments and others."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from ckptd.formats import limits
from ckptd.formats.defects import OverLimit
from ckptd.formats.pickles import Global, Instance
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, ShardedTensor, Tensor
from ckptd.formats.values import attributes, mapping, sequence, spend, tensors_under

_FIRST_FEW = 4
_TENSORS = (Tensor, ShardedTensor, OpaqueTensor)
_OPTIMIZER = re.compile(r"optim(i[sz]er)?s?($|[_.\d-])|(^|_)opt(_state|_[a-z])?$|^adamw?$", re.IGNORECASE)
# A flat dictionary keeps weights and moments side by side, under dotted names.
_FLAT_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.(state|distributed)\.|opt(imizer|_state)?/")
_MOMENT = re.compile(r"exp_avg|_moment\d|_velocity_\d")
_BOOKKEEPING = re.compile(
    r"callback|^loops$|(^|_)rng|random_state|schedul|scaler|sampler|dataloader|hyper_param|hparams"
    r"|^(config|cfg|args|metrics?|history)$",
    re.IGNORECASE,
)
_MODEL = re.compile(r"model|module|state_?dict|weights|params|(^|_)(net|network|ema)(_|$)", re.IGNORECASE)
_PARAMETER = re.compile(r"(^|[._/])(weight|bias|kernel|embedding|running_mean)($|[._])|\w\.[A-Za-z_]")
_NAMED_PARAMETER = re.compile(r"(^|[./])(kernel|bias)$|[./](weight|w_\d)$")


class Roles(Struct):
    """The tensors of one file, sorted by what they are for.

    Weight sets go by their dotted key in the file, which is "" for the file itself, and moments by name.
    `loose` holds the sets that nothing marks as a model's, such as samples or test data.
    """

    weights: dict[str, dict[str, AnyTensor]] = {}
    loose: dict[str, dict[str, AnyTensor]] = {}
    moments: dict[str, AnyTensor] = {}
    has_optimizer: bool = False
    optimizers: list[object] = []  # as they were parsed
    # For each weight set, its entries that are named like weights and are not tensors.
    not_tensors: dict[str, list[str]] = {}


def join(prefix: str, name: object) -> str:
    """Append a key to a dotted path."""
    label = str(name) if isinstance(name, str | int) else "?"
    if prefix and label:
        return f"{prefix}.{label}"
    return prefix or label


def find_roles(
    tree: object, named_as: Literal["model", "optimizer"] | None = None, is_any_data: bool = False
) -> Roles:
    """Sort the tensors of a parsed file by role.

    `named_as` is the role that the file's name suggests. It counts only where the keys do not decide.
    With `is_any_data`, its format mostly holds other things, and a dot in a key does not make it a weight.
    """
    finder = _Finder(_NAMED_PARAMETER if is_any_data else _PARAMETER)
    if isinstance(tree, _TENSORS):
        finder.roles.loose[""] = {"tensor": tree}
        return finder.roles
    keys = [key for key, item in mapping(tree).items() if not isinstance(item, _TENSORS)]
    if named_as == "optimizer" and not any(type(key) is str and _MODEL.search(key) for key in keys):
        finder.visit(tree, "", "optimizer", in_model=False)
    else:
        finder.visit(tree, "", "", in_model=named_as == "model" and not keys)
    return finder.roles


def tensors_by_path(tree: object) -> dict[str, AnyTensor]:
    """Return a parsed file's tensors by their dotted paths, whatever they are for."""
    found: dict[str, AnyTensor] = {}
    _Finder(_PARAMETER).collect(tree, "", found)
    return found


def _children(value: object) -> list[tuple[object, object]]:
    return list(mapping(value).items()) or list(enumerate(sequence(value)))


def _is_module(value: object) -> bool:
    if not isinstance(value, Instance):
        return False
    is_script = isinstance(value.maker, Global) and value.maker.module.startswith("__torch__")
    return is_script or "_modules" in _state_of(value)


def _state_of(module: object) -> dict[Any, Any]:
    """Return a pickled object's attributes, also where it passes them to the function that rebuilds it."""
    if isinstance(module, Instance) and module.state is None and len(module.args) == 1:
        return mapping(mapping(module.args[0]).get("state"))
    return attributes(module)


def _beside_an_optimizer(items: list[tuple[object, object]]) -> dict[str, AnyTensor]:
    """Return the bare tensors of a tuple that also holds an optimizer, since those are what it trains."""
    if not any("param_groups" in mapping(item) for _, item in items):
        return {}
    return {str(index): item for index, item in items if isinstance(item, Tensor) and item.shape}


def _are_moments(tensors: Mapping[str, object]) -> bool:
    """Whether a flat dictionary holds optimizer state under its parameters' names, and no parameter."""
    if not any(map(_MOMENT.search, islice(tensors, _FIRST_FEW))):
        return False
    return not any(name.endswith(("weight", "bias")) for name in tensors)


class _Finder:
    """Walks a parsed file and fills in `roles`, within the limits on nesting and paths."""

    def __init__(self, parameter: re.Pattern[str]) -> None:
        self.parameter = parameter
        self.roles = Roles()
        self.budget = [limits.PATHS]
        self.ancestors: set[int] = set()

    def enter(self, value: object) -> bool:
        """Mark a container as being visited. Return False for other values, and for a cycle.

        OmegaConf's parent links are such a cycle.
        """
        if id(value) in self.ancestors or not isinstance(value, dict | list | tuple | Instance):
            return False
        if len(self.ancestors) >= limits.NESTING:
            raise OverLimit(f"its pickle is nested more than {limits.NESTING} deep")
        self.ancestors.add(id(value))
        return True

    def children(self, value: object) -> list[tuple[object, object]]:
        items = sequence(value)
        # Lists of numbers can be very long (a sampler's order, a loss history) and hold no tensor.
        end_types = {type(items[0]), type(items[-1])} if items else set()
        holds_scalars = end_types in ({int}, {float}, {str})
        found = [] if holds_scalars else _children(value)
        # A deep path is slower to follow, and only shared objects make very many of them.
        spend(self.budget, len(found) + 1 + max(0, len(self.ancestors) - limits.USUAL_NESTING))
        return found

    def visit(self, value: object, path: str, key: str, in_model: bool) -> None:
        named = mapping(value)
        if _is_module(value):
            if state := self.module_state(value, ""):
                self.roles.weights[path] = state
            return
        direct = {
            name: item for name, item in named.items() if type(name) is str and isinstance(item, _TENSORS)
        }
        is_state_dict = "_metadata" in attributes(value) or any(map(self.parameter.search, direct))
        is_optimizer = "param_groups" in named or (bool(direct) and _are_moments(direct))
        if is_optimizer or (_OPTIMIZER.search(key) and self.holds_state(value, path)):
            self.roles.has_optimizer = True
            self.roles.optimizers.append(value)
            self.collect(value, path, self.roles.moments)
            return
        if (_BOOKKEEPING.search(key) and not is_state_dict) or not self.enter(value):
            return
        below = [(name, item) for name, item in self.children(value) if name not in direct]
        for moment in list(filter(_FLAT_OPTIMIZER.match, direct)):
            self.roles.has_optimizer = True
            self.roles.moments[join(path, moment)] = direct.pop(moment)
        in_model = in_model or bool(_MODEL.search(key))
        if direct and (is_state_dict or in_model):
            self.roles.weights[path] = dict(direct) | self.packed(below)
            others = (name for name, item in below if type(name) is str and item is not None)
            self.roles.not_tensors[path] = list(filter(_PARAMETER.search, others))
        elif direct:
            self.roles.loose[path] = dict(direct)
        elif type(value) is tuple and (trained := _beside_an_optimizer(below)):
            self.roles.weights[path] = trained
        for name, item in below:
            self.visit(item, join(path, name), join("", name), in_model)
        self.ancestors.remove(id(value))

    def holds_state(self, value: object, path: str) -> bool:
        """Return True if `value` is optimizer state, and not just an optimizer's name or settings."""
        found: dict[str, AnyTensor] = {}
        self.collect(value, path, found)
        return bool(found) or any("param_groups" in mapping(item) for _, item in self.children(value))

    def packed(self, below: list[tuple[object, object]]) -> dict[str, AnyTensor]:
        """Return placeholders for the weights that quantized layers keep in a tuple.

        They make an export fail, which would otherwise leave those weights out.
        """
        names = [name for name, _ in below if type(name) is str and name.endswith("_packed_params")]
        return {name: OpaqueTensor("a set of packed quantized weights") for name in names}

    def collect(self, value: object, path: str, found: dict[str, AnyTensor]) -> None:
        if isinstance(value, _TENSORS):
            found[path] = value
        elif self.enter(value):
            # A named tuple passes its fields as arguments.
            fields = value.args if isinstance(value, Instance) and value.state is None else ()
            for name, item in self.children(value) or self.children(fields):
                self.collect(item, join(path, name), found)
            self.ancestors.remove(id(value))

    def as_tensor(self, value: object) -> object:
        """Return a placeholder for a parameter of an unknown class, so that no export omits it silently."""
        if not isinstance(value, Instance):
            return value
        parts = tensors_under(value, self.budget)
        return OpaqueTensor(f"a {value.class_name or 'parameter'}, which ckptd cannot convert", parts)

    def module_state(self, module: object, prefix: str) -> dict[str, AnyTensor]:
        """Return what `state_dict()` would give for a pickled module, ignoring custom hooks."""
        if not self.enter(module):
            return {}
        state = _state_of(module)
        if "_modules" in state:
            unsaved = state.get("_non_persistent_buffers_set")
            unsaved = unsaved.args[0] if isinstance(unsaved, Instance) and unsaved.args else unsaved
            skipped = {name for name in sequence(unsaved) if type(name) is str}
            own = (mapping(state.get(group)).items() for group in ("_parameters", "_buffers"))
            tensors = {name: self.as_tensor(item) for group in own for name, item in group}
            groups = (tensors, mapping(state.get("_modules")))
            state = {name: item for group in groups for name, item in group.items() if name not in skipped}
        spend(self.budget, len(state) + 1)
        found: dict[str, AnyTensor] = {}
        for name, item in state.items():
            if isinstance(item, _TENSORS):
                found[join(prefix, name)] = item
            elif _is_module(item):
                found |= self.module_state(item, join(prefix, name))
        self.ancestors.remove(id(module))
        return found
