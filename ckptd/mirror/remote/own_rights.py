"""Keeps a mirror in root's reach while root works in a run with the rights of its owner."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ckptd.rights import own_rights

_END = object()


class WithOwnRights:
    """Stands for a store, and makes each of its calls with the rights that the process began with."""

    def __init__(self, store: object) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._store, name)
        return functools.partial(_call, found) if callable(found) else found


def _call(method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    with own_rights():
        result = method(*arguments, **named)
    return _pieces(result) if isinstance(result, Iterator) else result


def _pieces(pieces: Iterator[object]) -> Iterator[object]:
    while True:
        with own_rights():
            piece = next(pieces, _END)
        if piece is _END:
            return
        yield piece
