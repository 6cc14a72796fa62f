"""The names that weights get in an export."""

import re
from typing import TypeVar

from ckptd.errors import UsageError

Value = TypeVar("Value")

_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


def unwrapped(tensors: dict[str, Value]) -> dict[str, Value]:
    """Remove the prefixes that wrappers such as DDP add to names, unless two names would then clash.

    `module.` is removed only if every name starts with it. Otherwise it is a layer's own name.
    """
    names = [_WRAPPER.sub("", name) for name in tensors]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    if len(set(names)) < len(names):
        return tensors
    return dict(zip(names, tensors.values(), strict=True))


def exported_names(tensors: dict[str, Value], prefix: str | None) -> dict[str, Value]:
    """Return them unwrapped and without `prefix`, which may be typed with or without the wrappers' own."""
    named = unwrapped(tensors)
    if not prefix:
        return named
    (without_wrappers,) = unwrapped({f"{prefix.removesuffix('.')}.": None})
    # `model` is meant as `model.`, and not as the start of `model_ema`.
    for start in (f"{prefix}.", prefix, without_wrappers):
        if any(name.startswith(start) for name in named):
            stripped = {name.removeprefix(start): tensor for name, tensor in named.items()}
            if len(stripped) < len(named) or "" in stripped:
                raise UsageError(
                    f"without the prefix {prefix!r}, its tensors would not all have a name of their own"
                )
            return unwrapped(stripped)
    raise UsageError(f"no tensor's name starts with {prefix!r}; the first is {next(iter(named))}")
