"""The parts that NonZero, Compress and Unique are spelt with, so that their size is a count which a kernel writes."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import maximum, product
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import as_value, widened, zero
from onnxjit.ops.ordering import unique


@operator("onnxjit.FindNonZero")
def find_non_zero(x: Array, *, is_condition: int = 0) -> tuple[Array, Array]:
    """The flat positions of the elements that are not zero, followed by anything; and how many there are."""
    _found_types(as_value(x), is_condition=is_condition)
    found = np.flatnonzero(widened(x) != zero(widened(x).dtype))
    return np.pad(found.astype(np.int64), (0, x.size - len(found))), np.array([len(found)], np.int64)


@find_non_zero.infer
def _found_types(x: Value, *, is_condition: int) -> tuple[TensorType, TensorType]:
    require(not is_condition or x.dtype == dtypes.BOOL, "the condition must be boolean")
    return TensorType(dtypes.INT64, (x.size,)), TensorType(dtypes.INT64, (1,))


@composite("onnxjit.Unravel")
def unravel(b: Builder, positions: Value, shape: Value) -> Value:
    """Flat positions as [axes, positions] coordinates. As in onnxruntime, a scalar counts as a vector."""
    sizes, row = [maximum(size, 1) for size in shape.ints()], b.Unsqueeze(positions, [0])
    coordinates = []
    for axis in range(1, len(sizes)):
        stride = b.dims(product(sizes[axis:]))
        coordinates.append(b.Div(row, stride))
        row = b.Sub(row, b.Mul(coordinates[-1], stride))
    return b.Concat(*coordinates, row, axis=0)


@operator("onnxjit.FindDistinct")
def find_distinct(x: Array) -> tuple[Array, ...]:
    """For the distinct elements of a vector, in order of appearance: where each first is, how many there are,
    which of them each element is, and how often each occurs. The first and the last are followed by anything.
    """
    _, firsts, inverse, occurrences = unique(x, sorted=0)
    spare = (0, len(x) - len(firsts))
    return np.pad(firsts, spare), np.array([len(firsts)], np.int64), inverse, np.pad(occurrences, spare)


@find_distinct.infer
def _distinct_types(x: Value) -> tuple[TensorType, ...]:
    each = TensorType(dtypes.INT64, x.shape)
    return each, TensorType(dtypes.INT64, (1,)), each, each


@operator("onnxjit.ArgSort", rule=lambda x: TensorType(dtypes.INT64, x.shape))
def arg_sort(x: Array) -> Array:
    """Of a vector. Unlike TopK, it takes every type that Unique does."""
    return np.argsort(widened(x), stable=True).astype(np.int64)
