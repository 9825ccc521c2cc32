"""The small inputs that set a search up."""

from typing import TypeVar

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import require
from onnxjit.ops.common import item

Number = TypeVar("Number", int, float)

_MAX_LENGTH = 1 << 20


def setting(operand: Array | None, name: str, default: Number) -> Number:
    if operand is None:
        return default
    require(isinstance(default, float) or dtypes.is_integer(operand.dtype), f"{name} must be an integer")
    return type(default)(item(operand, name))


def length_limit(max_length: Array) -> int:
    length = setting(max_length, "max_length", 0)
    require(0 < length <= _MAX_LENGTH, f"max_length must lie between 1 and {_MAX_LENGTH}")
    return length


def blank_sequences(prompt: Array, length: int, pad: int) -> Array:
    require(prompt.shape[1] < length, f"max_length must be greater than the prompt's length, {prompt.shape[1]}")
    sequences = np.full((len(prompt), length), pad, np.int32)
    sequences[:, : prompt.shape[1]] = prompt
    return sequences
