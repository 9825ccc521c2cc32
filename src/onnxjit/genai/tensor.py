"""`Tensor`, in which onnxruntime-genai passes a batch of tokens."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnxjit.genai import unsupported
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array


class Tensor:
    def __init__(self, array: ArrayLike) -> None:
        self._array = np.asarray(array)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def type(self) -> int:
        """ONNX's number for the element type."""
        return dtypes.element(self._array.dtype).code

    def as_numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    data = unsupported.method("Tensor.data", "raw pointers")
