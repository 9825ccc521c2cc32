"""Converting between element types."""

import numpy as np

from onnxjit.codegen import maths
from onnxjit.codegen.vectors import F32, I32, DType, Vector, where
from onnxjit.graph import dtypes

WIDEN = {"float16": maths.from_float16, "bfloat16": maths.from_bfloat16}
NARROW = {"float16": maths.to_float16, "bfloat16": maths.to_bfloat16}


def convert(x: Vector, dtype: DType) -> Vector:
    if dtype.name in NARROW:
        return WIDEN[dtype.name](NARROW[dtype.name](x.to(F32)))
    return _truncated(x, dtype) if x.dtype.kind == "f" and dtype.kind in "iu" else x.to(dtype)


def _truncated(x: Vector, dtype: DType) -> Vector:
    """A float as an integer, saturating, with 0 for NaN. LLVM's own saturating conversion goes lane by lane on x86."""
    low, high = dtypes.integer_range(dtype)
    largest = float(np.nextafter(x.dtype.type(high + 1), x.dtype.type(0)))
    inside = where(x.is_nan(), 0, x.clamp(low, largest))
    whole = inside.to(I32).to(dtype) if dtype.itemsize < 4 else inside.to(dtype)
    # The float may have too few digits to reach the top of the range.
    return whole if largest >= high else where(x > largest, high, whole)
