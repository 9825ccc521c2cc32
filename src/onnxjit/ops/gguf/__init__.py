"""DequantizePacked: the block formats of GGUF files."""

import math

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import Tensor, require_choice, require_shape
from onnxjit.ops.gguf import codebook_formats, scalar_formats
from onnxjit.ops.gguf.blocks import Blocks

FORMATS = {f"gguf:{name}": layout for name, layout in (scalar_formats.FORMATS | codebook_formats.FORMATS).items()}


@operator("DequantizePacked")
def dequantize_packed(x: Array, *, format: str, shape: list[int], output_dtype: int = 1) -> Array:  # noqa: A002
    dtype = _dequantized_type(x, format=format, shape=shape, output_dtype=output_dtype).dtype
    if x.size == 0:
        return x.astype(dtype).reshape(shape)
    layout = FORMATS[format]
    return layout.decode(Blocks(x.reshape(-1, layout.size))).reshape(shape).astype(dtype, copy=False)


@dequantize_packed.infer
def _dequantized_type(x: Tensor, *, format: str, shape: list[int], output_dtype: int) -> TensorType:  # noqa: A002
    require_choice("format", format, FORMATS)
    layout, dtype = FORMATS[format], dtypes.from_code(output_dtype)
    require(x.dtype == dtypes.UINT8, "the payload must be uint8")
    require(dtypes.is_float(dtype) and dtype.itemsize > 1, f"the result cannot be {dtype}")
    require(shape and min(shape) >= 0, "shape must have at least one size, and none that is negative")
    require(shape[-1] % layout.elements == 0, f"the last size must be a multiple of {layout.elements}")
    require_shape("the payload", x, [math.prod(shape) // layout.elements * layout.size])
    return TensorType(dtype, tuple(shape))
