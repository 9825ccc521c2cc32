"""Keeping what an evaluation derives from long attribute lists, so that it is not derived on every run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_KEPT_RESULTS = 128


class _Identity:
    """Stands for a list without reading it. It holds the list, so that its id is not reused."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def cached_by_identity(function: Callable[..., Result]) -> Callable[..., Result]:
    """Remember results for the very same arguments. A node's attributes never change, so they qualify."""

    @functools.lru_cache(_KEPT_RESULTS)
    def cached(*arguments: _Identity) -> Result:
        return function(*(argument.target for argument in arguments))

    @functools.wraps(function)
    def call(*arguments: Any) -> Result:
        return cached(*map(_Identity, arguments))

    return call
