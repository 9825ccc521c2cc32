"""Packing small codes into words, least significant bit first, and unpacking them."""

import math
from typing import Any, NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, ceil_div, concrete
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import Tensor, axis_index, with_size


class _Code(NamedTuple):
    """Each `group` digits of this radix form one number of `width` bits."""

    radix: int
    group: int
    width: int

    def words(self, count: Dim, word: DType) -> Dim:
        require(word in (dtypes.UINT8, dtypes.UINT32), f"the words must be uint8 or uint32, not {word}")
        return ceil_div(ceil_div(count, self.group) * self.width, 8 * word.itemsize)

    @property
    def place_values(self) -> Array:
        return self.radix ** np.arange(self.group)


def _code(bits: int | None, radix: int | None, group_size: int | None) -> _Code:
    if bits is not None and radix is None and group_size is None:
        require(1 <= bits <= 8, "bits must be from 1 to 8")
        return _Code(1 << bits, 1, bits)
    if bits is not None or radix is None or group_size is None:
        raise ValueError("give either bits, or both radix and group_size")
    require(2 <= radix <= 256, "radix must be from 2 to 256")
    require(1 <= group_size < 63 and radix**group_size < 1 << 63, "a group must have from 1 digit to 63 bits")
    return _Code(radix, group_size, (radix**group_size - 1).bit_length())


def _regrouped(rows: Array, count: int, size: int) -> Array:
    """Each row as `count` groups of this size, cut or filled with zeros to fit."""
    rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))[:, : count * size]
    return np.pad(rows, [(0, 0), (0, count * size - rows.shape[1])]).reshape(len(rows), count, size)


def _recoded(rows: Array, width: int, count: int, new_width: int) -> Array:
    """Reads numbers of one width as a stream of bits, and cuts `count` numbers of another width from it."""
    stream = (rows[..., None] >> np.arange(width, dtype=rows.dtype) & 1).astype(np.uint8)
    return _regrouped(stream, count, new_width) @ (1 << np.arange(new_width))


def _rows(x: Array, axis: int) -> Array:
    moved = np.moveaxis(x, axis, -1)
    return moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])


def _from_rows(rows: Array, like: Array, axis: int) -> Array:
    return np.moveaxis(rows.reshape(*np.moveaxis(like, axis, -1).shape[:-1], rows.shape[1]), -1, axis)


@operator("Pack")
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    word, shape = _pack_type(x, axis=axis, output_type=output_type, bits=bits, radix=radix, group_size=group_size)
    code = _code(bits, radix, group_size)
    require(int(x.max(initial=0)) < code.radix, f"the codes must be below {code.radix}")
    numbers = _regrouped(_rows(x, axis), math.ceil(x.shape[axis] / code.group), code.group) @ code.place_values
    return _from_rows(_recoded(numbers, code.width, concrete(shape[axis]), 8 * word.itemsize).astype(word), x, axis)


@pack.infer
def _pack_type(x: Tensor, *, axis: int, output_type: int, **spelling: Any) -> TensorType:
    require(x.dtype == dtypes.UINT8, "the codes must be uint8")
    axis, word = axis_index(axis, len(x.shape)), dtypes.from_code(output_type)
    return TensorType(word, with_size(x.shape, axis, _code(**spelling).words(x.shape[axis], word)))


@operator("Unpack")
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    _unpack_type(x, Value.of(count), axis=axis, bits=bits, radix=radix, group_size=group_size)
    code = _code(bits, radix, group_size)
    numbers = _recoded(_rows(x, axis), 8 * x.itemsize, math.ceil(int(count) / code.group), code.width)
    require(np.all(numbers < code.radix**code.group), f"a group is not {code.group} digits of radix {code.radix}")
    digits = (numbers[..., None] // code.place_values % code.radix).astype(np.uint8)
    return _from_rows(_regrouped(digits, 1, int(count))[:, 0], x, axis)


@unpack.infer
def _unpack_type(x: Tensor, count: Value, *, axis: int, **spelling: Any) -> TensorType:
    require(count.rank == 0, "count must be a scalar")
    axis, (length,) = axis_index(axis, len(x.shape)), count.ints()
    require(length >= 0, "count must not be negative")
    words = _code(**spelling).words(length, x.dtype)
    require(x.shape[axis] == words, f"{concrete(length)} codes take {concrete(words)} words")
    return TensorType(dtypes.UINT8, with_size(x.shape, axis, length))
