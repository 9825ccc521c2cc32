"""What onnxruntime's layout optimiser writes: operators on images whose channels are padded and stored in blocks.

Here those images stay [N, C, H, W], padding included, so only the weights have to be put back in order. The attribute
`block` is not in files: `model.nchwc` works it out.
"""

from collections.abc import Sequence
from typing import Any

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import require_choice, require_rank
from onnxjit.ops.layers import reshape
from onnxjit.ops.microsoft.fused import fused_conv
from onnxjit.ops.microsoft.operands import takes_attributes_of, to_channels_first
from onnxjit.ops.pooling import average_pool, max_pool


@composite("com.microsoft.nchwc.ReorderInput")
def reorder_input(b: Builder, x: Value, *, block: int, channels_last: int = 0) -> Value:
    require_rank("the input", x, 4)
    x = to_channels_first(b, x) if channels_last else x
    return b.Pad(x, [0, 0, 0, 0, 0, -x.shape[1] % block, 0, 0])


@composite("com.microsoft.nchwc.ReorderOutput")
def reorder_output(b: Builder, x: Value, *, channels: int, channels_last: int = 0) -> Value:
    require_rank("the input", x, 4)
    require(0 < channels <= x.shape[1], f"the input does not have {channels} channels")
    x = b.Slice(x, [0], [channels], [1])
    return b.Transpose(x, perm=[0, 2, 3, 1]) if channels_last else x


@composite("com.microsoft.nchwc.Conv")
@takes_attributes_of(fused_conv)
def conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    block: int,
    **others: Any,
) -> Value:
    require_rank("the weights", weights, 4)
    filters, channels, height, width = weights.shape
    # Depthwise filters, and those of a network's first layer, have too few channels for a block.
    inner = 1 if channels < block else block
    require(filters % block == 0 and channels % inner == 0, f"the weights are not in blocks of {block}")
    stored = reshape(b, weights, [filters // block, channels // inner, height * width, inner, block])
    ordered = reshape(b, b.Transpose(stored, perm=[0, 4, 1, 3, 2]), weights.shape)
    return b.call(fused_conv.name, x, ordered, bias, residual, **others)


@composite("com.microsoft.nchwc.MaxPool")
@takes_attributes_of(max_pool)
def blocked_max_pool(b: Builder, x: Value, **window: Any) -> Value:
    return b.MaxPool(x, **window)


@composite("com.microsoft.nchwc.AveragePool")
@takes_attributes_of(average_pool)
def blocked_average_pool(b: Builder, x: Value, **window: Any) -> Value:
    return b.AveragePool(x, **window)


@composite("com.microsoft.nchwc.GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return b.GlobalMaxPool(x)


@composite("com.microsoft.nchwc.GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return b.GlobalAveragePool(x)


@composite("com.microsoft.nchwc.Upsample")
def upsample(
    b: Builder,
    x: Value,
    *,
    scales: Sequence[int],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
) -> Value:
    require_choice("the mode", mode, ("nearest", "linear"))
    require(len(scales) == x.rank and all(scale > 0 for scale in scales), "each axis needs a positive scale")
    sizes = [size * scale for size, scale in zip(x.shape, scales, strict=True)]
    coordinates = coordinate_transformation_mode
    return b.Resize(x, None, None, sizes, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode="floor")
