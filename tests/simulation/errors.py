"""How a history ends early."""


class Broken(BaseException):
    """ckptd has broken a promise. It is no `Exception`, so that ckptd's own handlers let it pass."""


class Skipped(Exception):
    """The step makes no sense in the present state, as a pin does without a save."""


def require(condition, rule, message):
    """`rule` is the number of one of the seven rules, or "recovery"."""
    if not condition:
        raise Broken(f"{'rule ' * isinstance(rule, int)}{rule}: {message}")


def pick(items, which):
    """Return an item by an index that wraps around, or skip the step if there is none."""
    if not items:
        raise Skipped
    return items[which % len(items)]
