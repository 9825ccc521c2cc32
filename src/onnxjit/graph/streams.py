"""The streams of random numbers that `seed` attributes start."""

from collections.abc import Callable
from typing import Any, TypeAlias

_SEEDED = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
    "Dropout",
    "onnxjit.RandomKeys",
}


class Stream:
    """Stands for a node's seed, and keeps its place from one evaluation to the next."""

    def __init__(self, seed: float) -> None:
        self._seed = seed
        self._generators: dict[Callable[[float], Any], Any] = {}

    def generator(self, start: Callable[[float], Any]) -> Any:
        return self._generators.get(start) or self._generators.setdefault(start, start(self._seed))


# By the node's label and seed, which are the same in each of a session's plans.
Streams: TypeAlias = dict[tuple[str, float], Stream]


def with_stream(op: str, label: str, attributes: dict[str, Any], streams: Streams) -> dict[str, Any]:
    """A node's attributes, with its stream in the place of its seed."""
    seed = attributes.get("seed")
    if op not in _SEEDED or seed is None:
        return attributes
    return attributes | {"seed": streams.setdefault((label, seed), Stream(seed))}
