"""The options of a search for tokens."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from onnxjit.api.misuse import Misuse


@dataclass(frozen=True)
class SearchOptions:
    batch_size: int = 1
    chunk_size: int = 0
    do_sample: bool = False
    early_stopping: bool = True
    length_penalty: float = 1.0
    max_length: int = 0
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    random_seed: int = -1
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 0.0

    # These are kept, but mean nothing here.
    diversity_penalty: float = 0.0
    past_present_share_buffer: bool = False

    @property
    def is_random(self) -> bool:
        return self.do_sample and self.top_k != 1 and self.temperature != 0

    def updated(self, changes: Mapping[str, Any]) -> Self:
        defaults = asdict(SearchOptions())
        if unknown := sorted(changes.keys() - defaults):
            raise Misuse(f"there is no search option {unknown[0]!r}, only {sorted(defaults)}")
        return replace(self, **{name: _like(defaults[name], name, value) for name, value in changes.items()})

    def check(self, context_length: int) -> None:
        """Options are set one by one, so they are checked together only when they are used."""
        rules = [
            ("max_length", 0 < self.max_length <= context_length, f"from 1 to the context_length, {context_length}"),
            ("batch_size", self.batch_size > 0, "1 or more"),
            ("chunk_size", self.chunk_size >= 0, "0 or more"),
            ("num_beams", self.num_beams > 0, "1 or more"),
            ("num_return_sequences", 0 < self.num_return_sequences <= self.num_beams, "from 1 to num_beams"),
            ("repetition_penalty", self.repetition_penalty > 0, "above 0"),
        ]
        if self.is_random:
            rules += [
                ("num_beams", self.num_beams == 1, "1 for sampling"),
                ("temperature", self.temperature > 0, "0 or more"),
                ("top_k", self.top_k >= 0, "0 or more"),
                ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ]
        for name, holds, rule in rules:
            if not holds:
                raise Misuse(f"{name} ({getattr(self, name)}) must be {rule}")


def _like(default: object, name: str, value: Any) -> Any:
    is_flag = isinstance(value, bool | np.bool_)
    is_number = isinstance(value, Real) and not is_flag and -math.inf < float(value) < math.inf
    if isinstance(default, bool):
        fits, kind = is_flag, "True or False"
    elif isinstance(default, int):
        fits, kind = is_number and value == int(value), "an integer"
    else:
        fits, kind = is_number, "a finite number"
    if not fits:
        raise Misuse(f"the search option {name!r} must be {kind}, not {value!r}")
    return type(default)(value)  # type: ignore[call-arg]
