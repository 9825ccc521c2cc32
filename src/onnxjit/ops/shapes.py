"""Reading shapes, and rearranging elements without choosing among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, Expr, Shape, concrete, product, same, same_shape
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import (
    as_value,
    axis_index,
    axis_indices,
    broadcast,
    common_dtype,
    require_choice,
    require_shape,
    vector,
    with_size,
)


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@identity.expand
def _forward(b: Builder, x: Value) -> Value:
    return x


@composite("Shape")
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.dims(x.shape[start:end])


@composite("Size")
def size_of(b: Builder, x: Value) -> Value:
    return b.dims(x.size)


@operator("Reshape", moves="first")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    result = _reshape_type(as_value(x), as_value(shape), allowzero=allowzero)
    return x.reshape([*map(concrete, result.shape)])


@reshape.infer
def _reshape_type(x: Value, shape: Value, *, allowzero: int) -> TensorType:
    sizes = vector(shape, "the shape")
    misfit = f"the elements do not fit the shape {[*map(concrete, sizes)]}"
    kept = [] if allowzero else _kept_axes(x.shape, sizes)
    sizes = [x.shape[axis] if axis in kept else size for axis, size in enumerate(sizes)]
    open_axes = [axis for axis, size in enumerate(sizes) if size < 0]
    if not open_axes:
        require(product(sizes) == x.size, misfit)
        return TensorType(x.dtype, tuple(sizes))
    require(len(open_axes) == 1 and sizes[open_axes[0]] == -1, "only one size may be negative, and it must be -1")
    # Kept axes are on both sides of the division. Leaving them out lets them be empty.
    available = product(size for axis, size in enumerate(x.shape) if axis not in kept)
    taken = product(size for axis, size in enumerate(sizes) if axis not in kept + open_axes)
    if taken == 0 and x.size == 0:
        # Any size would fit. As in onnxruntime, it is the one that would if no axis were empty.
        available = product(size for size in x.shape if size != 0)
        taken = product(size for size in sizes if size > 0)
    require(taken != 0 and available % taken == 0, misfit)
    return TensorType(x.dtype, with_size(sizes, open_axes[0], available // taken))


def _kept_axes(shape: Shape, sizes: list[Dim]) -> list[int]:
    """Where a requested size stands for the input's own."""
    require(all(size != 0 for size in sizes[len(shape) :]), "a 0 stands for an axis that the input does not have")
    return [axis for axis, (old, new) in enumerate(zip(shape, sizes, strict=False)) if same(old, new) or new == 0]


@reshape.expand
def _skip_reshape(b: Builder, x: Value, shape: Value, *, allowzero: int) -> Value | None:
    return x if same_shape(_reshape_type(x, shape, allowzero=allowzero).shape, x.shape) else None


@composite("Squeeze")
def squeeze(b: Builder, x: Value, axes: Value | None = None) -> Value:
    if axes is None or axes.size == 0:
        return b.Reshape(x, [size for size in x.shape if size != 1], allowzero=1)
    dropped = {axis_index(axis, x.rank) for axis in vector(axes, "the axes")}
    require(all(x.shape[axis] == 1 for axis in dropped), f"the axes {sorted(dropped)} must have size 1")
    return b.Reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped], allowzero=1)


@composite("Unsqueeze")
def unsqueeze(b: Builder, x: Value, axes: Value) -> Value:
    added = vector(axes, "the axes")
    shape = list(x.shape)
    for axis in sorted(axis_indices(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return b.Reshape(x, shape, allowzero=1)


@composite("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"the axis {axis} is out of range for rank {x.rank}")
    return b.Reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])], allowzero=1)


def permutation(rank: int, perm: Sequence[int] | None) -> list[int]:
    """The input axis that each output axis of a Transpose comes from."""
    if perm is None:
        return list(reversed(range(rank)))
    require(sorted(perm) == list(range(rank)), f"{list(perm)} is not a permutation of {rank} axes")
    return list(perm)


@operator("Transpose", moves="first")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(permutation(as_value(x).rank, perm))


@transpose.infer
def _transpose_type(x: Value, *, perm: list[int] | None) -> TensorType:
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in permutation(x.rank, perm)))


@transpose.expand
def _skip_transpose(b: Builder, x: Value, *, perm: list[int] | None) -> Value | None:
    return x if permutation(x.rank, perm) == list(range(x.rank)) else None


@operator("Expand", moves="first")
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, [*map(concrete, _expand_type(as_value(x), as_value(shape)).shape)])


@expand.infer
def _expand_type(x: Value, shape: Value) -> TensorType:
    sizes = vector(shape, "the shape")
    require(all(size >= 0 for size in sizes), f"the shape {[*map(concrete, sizes)]} has a negative size")
    return TensorType(x.dtype, broadcast(x.shape, sizes))


@expand.expand
def _skip_expand(b: Builder, x: Value, shape: Value) -> Value | None:
    return x if same_shape(_expand_type(x, shape).shape, x.shape) else None


@composite("Tile")
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    counts = vector(repeats, "the repeats")
    require(len(counts) == x.rank, "there must be one repeat count for each axis")
    spaced: list[Dim] = []
    repeated: list[Dim] = []
    for count, size in zip(counts, x.shape, strict=True):
        if not same(count, 1):
            spaced.append(1)
            repeated.append(count)
        if not same(size, 1):
            spaced.append(size)
            repeated.append(size)
    copies = b.Expand(b.Reshape(x, spaced, allowzero=1), repeated)
    return b.Reshape(copies, [count * size for count, size in zip(counts, x.shape, strict=True)], allowzero=1)


@operator("Concat", moves="all")
def concat(*parts: Array, axis: int) -> Array:
    values = [*map(as_value, parts)]
    _concat_type(*values, axis=axis)
    return np.concatenate([value.known() for value in _without_placeholders(values, axis)], axis)


def _without_placeholders(parts: Sequence[Value], axis: int) -> list[Value]:
    """As in onnxruntime, an operand that adds nothing need not fit, like the empty past of another batch size."""
    # Operands that fit are not asked whether they are empty, so that one plan serves any length of them.
    if len({part.rank for part in parts}) == 1:
        axis = axis_index(axis, parts[0].rank)
        if len({tuple(map(concrete, with_size(part.shape, axis))) for part in parts}) == 1:
            return list(parts)
    model = next((part for part in parts if part.size != 0), parts[0])
    axis = axis_index(axis, model.rank)

    def adds_nothing(part: Value) -> bool:
        return part.shape[axis] == 0 if part.rank == model.rank else part.size == 0

    return [part for part in parts if part is model or not adds_nothing(part)]


@concat.infer
def _concat_type(*parts: Value, axis: int) -> TensorType:
    dtype = common_dtype(*parts)
    joined = _without_placeholders(parts, axis)
    shape = joined[0].shape
    axis = axis_index(axis, len(shape))
    for part in joined[1:]:
        require(part.rank == len(shape), "the operands must have one rank")
        require_shape("an operand", part, with_size(shape, axis, part.shape[axis]))
        shape = tuple(new if isinstance(old, Expr) else old for old, new in zip(shape, part.shape, strict=True))
    return TensorType(dtype, with_size(shape, axis, sum(part.shape[axis] for part in joined)))


@concat.expand
def _skip_empty_parts(b: Builder, *parts: Value, axis: int) -> Value | None:
    _concat_type(*parts, axis=axis)
    joined = _without_placeholders(parts, axis)
    filled = [part for part in joined if not same(part.shape[axis], 0)] or [joined[0]]
    if len(filled) == 1:
        return filled[0]
    return None if len(filled) == len(parts) else b.Concat(*filled, axis=axis)


def _require_blocks(x: Value, blocksize: int, mode: str) -> None:
    require(x.rank == 4, "the input must have rank 4")
    require(blocksize > 0, "blocksize must be positive")
    require_choice("mode", mode, ("DCR", "CRD"))


@composite("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _require_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    require(depth % blocksize**2 == 0, f"the channels must be a multiple of {blocksize**2}")
    channels = depth // blocksize**2
    if mode == "DCR":
        parts, perm = [blocksize, blocksize, channels], [0, 3, 4, 1, 5, 2]
    else:
        parts, perm = [channels, blocksize, blocksize], [0, 1, 4, 2, 5, 3]
    moved = b.Transpose(b.Reshape(x, [batch, *parts, height, width], allowzero=1), perm=perm)
    return b.Reshape(moved, [batch, channels, height * blocksize, width * blocksize], allowzero=1)


@composite("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _require_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    require(height % blocksize == 0 and width % blocksize == 0, f"height and width must be multiples of {blocksize}")
    rows, columns = height // blocksize, width // blocksize
    blocks = b.Reshape(x, [batch, channels, rows, blocksize, columns, blocksize], allowzero=1)
    moved = b.Transpose(blocks, perm=[0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return b.Reshape(moved, [batch, channels * blocksize**2, rows, columns], allowzero=1)
