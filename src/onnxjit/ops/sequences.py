"""Sequences, which are lists of arrays, and optionals, which are a value or None."""

from typing import Any

import numpy as np

from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import axis_index, common_dtype, item
from onnxjit.ops.shapes import concat


def _length(sequence: list[Array]) -> int:
    require(isinstance(sequence, list), "expected a sequence")
    return len(sequence)


def _index(sequence: list[Array], position: Array | None, *, may_be_end: bool = False) -> int:
    """A position counted from the front. The last one that is allowed is the default."""
    length = _length(sequence)
    last = length if may_be_end else length - 1
    index = last if position is None else item(position, "position")
    require(-length <= index <= last, f"the position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*tensors: Array) -> list[Array]:
    common_dtype(*tensors)
    return list(tensors)


@operator("SequenceLength")
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(_length(sequence), np.int64)


@operator("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_index(sequence, position)]


@operator("SequenceInsert")
def sequence_insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    index = _index(sequence, position, may_be_end=True)
    common_dtype(tensor, *sequence[:1])
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    index = _index(sequence, position)
    return sequence[:index] + sequence[index + 1 :]


@operator("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    axis = axis_index(axis, x.ndim)
    length = x.shape[axis]
    if split is not None and split.size == 0:
        split = None
    if split is None or split.ndim == 0:
        size = 1 if split is None else split.item()
        require(size > 0, f"the split size must be positive, not {size}")
        sizes = [min(size, length - start) for start in range(0, length, size)]
    else:
        sizes = split.tolist()
        fits = split.ndim == 1 and min(sizes, default=0) >= 0 and sum(sizes) == length
        require(fits, f"the sizes {sizes} do not split an axis of {length}")
    parts = np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis) if sizes else []
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    require(_length(sequence) > 0, "the sequence is empty")
    common_dtype(*sequence)
    if new_axis:
        return np.stack(sequence, axis_index(axis, sequence[0].ndim + 1))
    return concat(*sequence, axis=axis)


@operator("Optional")
def optional(value: Any = None, *, type: str | None = None) -> Any:  # noqa: A002
    return value


@operator("OptionalHasElement")
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@operator("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    require(value is not None, "the optional is empty")
    return value
