"""`SparseTensor`. A model sees one as the dense tensor that it stands for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from onnxjit.api.enumeration import Enumeration
from onnxjit.api.feeds import as_strings
from onnxjit.api.memory import OrtDevice
from onnxjit.api.misuse import SEE_MIGRATING, Misuse
from onnxjit.api.values import OrtValue, Sparse
from onnxjit.graph.dtypes import Array


class OrtSparseFormat(Enumeration):
    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


class SparseCooView(NamedTuple):
    coordinates: Array

    def indices(self) -> Array:
        return self.coordinates

    def positions(self, shape: Sequence[int]) -> Array:
        """In the flattened tensor."""
        if self.coordinates.ndim == 1:
            return np.ravel_multi_index((self.coordinates,), (math.prod(shape),))
        return np.ravel_multi_index(tuple(self.coordinates.T), shape)


class SparseCsrView(NamedTuple):
    columns: Array
    row_starts: Array

    def inner(self) -> Array:
        return self.columns

    def outer(self) -> Array:
        return self.row_starts

    def positions(self, shape: Sequence[int]) -> Array:
        if self.columns.size and (len(shape) != 2 or self.row_starts.shape != (shape[0] + 1,)):
            raise ValueError("a matrix needs one more outer index than it has rows")
        counts = np.diff(self.row_starts)
        if counts.sum() != self.columns.size or not (counts >= 0).all() or (counts > self.columns.size).any():
            raise ValueError("the outer indices must rise from 0 to the number of values")
        return np.ravel_multi_index((np.repeat(np.arange(counts.size), counts), self.columns), shape)


class SparseTensor(Sparse):
    """It shares the memory of the arrays that it is made from, but for strings."""

    def __init__(self, shape: Sequence[int], values: Array, view: SparseCooView | SparseCsrView) -> None:
        self._shape, self._view = [int(size) for size in shape], view
        self._values = _read_only(as_strings(values) if values.dtype.kind in "OUST" else values)
        if values.ndim != 1:
            raise Misuse(f"the values of a sparse tensor are a vector, not of the shape {list(values.shape)}")
        self._positions()

    @classmethod
    def sparse_coo_from_numpy(
        cls, dense_shape: Sequence[int], values: Array, coo_indices: Array, ort_device: OrtDevice
    ) -> Self:
        """The indices are positions in the flattened tensor, or each value's coordinates, in rows or end to end."""
        _require_host(ort_device)
        indices = _indices(coo_indices)
        if values.size and len(dense_shape) > 1 and indices.shape == (values.size * len(dense_shape),):
            indices = indices.reshape(values.size, -1)
        return cls(dense_shape, values, SparseCooView(indices))

    @classmethod
    def sparse_csr_from_numpy(
        cls,
        dense_shape: Sequence[int],
        values: Array,
        inner_indices: Array,
        outer_indices: Array,
        ort_device: OrtDevice,
    ) -> Self:
        _require_host(ort_device)
        return cls(dense_shape, values, SparseCsrView(_indices(inner_indices), _indices(outer_indices)))

    def dense(self) -> Array:
        dense = OrtValue.ortvalue_from_shape_and_type(self._shape, self._values.dtype).numpy()
        dense.reshape(-1)[self._positions()] = self._values
        return dense

    def _positions(self) -> Array:
        try:
            return self._view.positions(self._shape).reshape(self._values.shape)
        except ValueError as error:
            raise Misuse(f"the indices do not place {self._values.size} values in {self._shape}: {error}") from error

    def values(self) -> Array:
        return self._values

    def dense_shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        return f"sparse_{OrtValue(self._values).data_type()}"

    def device_name(self) -> str:
        return "cpu"

    def format(self) -> OrtSparseFormat:
        is_coo = isinstance(self._view, SparseCooView)
        return OrtSparseFormat.ORT_SPARSE_COO if is_coo else OrtSparseFormat.ORT_SPARSE_CSRC

    def as_coo_view(self) -> SparseCooView:
        return self._view_as(OrtSparseFormat.ORT_SPARSE_COO)

    def as_csrc_view(self) -> SparseCsrView:
        return self._view_as(OrtSparseFormat.ORT_SPARSE_CSRC)

    def as_blocksparse_view(self) -> Any:
        return self._view_as(OrtSparseFormat.ORT_SPARSE_BLOCK_SPARSE)

    def _view_as(self, wanted: OrtSparseFormat) -> Any:
        if self.format() != wanted:
            raise Misuse(f"this sparse tensor is {self.format().name}, not {wanted.name}")
        return self._view

    def to_cuda(self, ort_device: OrtDevice) -> NoReturn:
        raise _off_host()


def _require_host(device: OrtDevice) -> None:
    if device.name != "cpu":
        raise _off_host()


def _off_host() -> Misuse:
    return Misuse(f"sparse tensors can only be held on the device 'cpu'; {SEE_MIGRATING}")


def _indices(array: Array) -> Array:
    return _read_only(np.asarray(array, np.int64))


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
