"""`TensorQuantOverrides`: a type, a range or a whole grid for single tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.quantization.grids import Grid, Scheme, integer_dtype
from onnxjit.quantization.quant_utils import INTEGER_TYPES, QuantType

# These may differ from channel to channel. The others are taken from the first entry.
_NUMBERS = ("scale", "zero_point", "rmin", "rmax")


@dataclass(frozen=True, eq=False)
class Override:
    """An array has one number, or one for each channel. A bound is NaN where the measured one holds."""

    name: str = ""
    quant_type: QuantType | None = None
    symmetric: bool | None = None
    reduce_range: bool | None = None
    axis: int | None = None
    scale: Array | None = None
    zero_point: Array | None = None
    rmin: Array | None = None
    rmax: Array | None = None
    convert: "Override | None" = None  # a second grid, for the readers in its `recv_nodes` or else for all
    recv_nodes: Collection[str] | None = None

    def scheme(self, default: Scheme, signed_is_symmetric: bool = False) -> Scheme:
        dtype = default.dtype if self.quant_type is None else integer_dtype(self.quant_type)
        usual = dtypes.integer_range(dtype)[0] < 0 if signed_is_symmetric else default.symmetric
        return replace(
            default,
            dtype=dtype,
            symmetric=usual if self.symmetric is None else self.symmetric,
            reduce_range=default.reduce_range if self.reduce_range is None else self.reduce_range,
        )

    def grid(self, scheme: Scheme, low: Array, high: Array, least_scale: Array | float = 0) -> Grid:
        """`low` and `high` are what was measured."""
        if self.scale is None or self.zero_point is None:
            return scheme.covering(self._bound(self.rmin, low), self._bound(self.rmax, high), least_scale)
        lowest, highest = dtypes.integer_range(scheme.dtype)
        scale, zero_point = self._spread(self.scale, low).astype(low.dtype), self._spread(self.zero_point, low)
        if not np.all((scale > 0) & np.isfinite(scale)) or not np.isin(zero_point, range(lowest, highest + 1)).all():
            raise _invalid(self.name, f"needs a positive scale, and a zero point from {lowest} to {highest}")
        return Grid(scale, zero_point.astype(scheme.dtype), lowest, highest)

    def _bound(self, given: Array | None, measured: Array) -> Array:
        if given is None:
            return measured
        spread = self._spread(given, measured)
        return np.where(np.isnan(spread), measured, spread).astype(measured.dtype)

    def _spread(self, numbers: Array, like: Array) -> Array:
        if numbers.size not in (1, like.size):
            raise _invalid(self.name, f"has {numbers.size} entries for {like.size} channels")
        return np.resize(numbers, like.shape)


NO_OVERRIDE = Override()


def read_overrides(given: Mapping[str, Sequence[Mapping[str, Any]]] | None) -> dict[str, Override]:
    return {name: _read(name, entries) for name, entries in (given or {}).items() if entries != []}


def _read(name: str, entries: Sequence[Mapping[str, Any]]) -> Override:
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
        raise _invalid(name, "must be a list of dictionaries")
    keys = {key for entry in entries for key in entry}
    if unknown := keys - {field.name for field in fields(Override)[1:]}:
        raise _invalid(name, f"has the unknown key {min(unknown)!r}")
    if keys & {"scale", "zero_point"}:
        if not all("scale" in entry and "zero_point" in entry for entry in entries):
            raise _invalid(name, "must give scale and zero_point together")
        if others := keys & {"symmetric", "reduce_range", "rmin", "rmax"}:
            raise _invalid(name, f"cannot give {min(others)} as well as a scale")
    shared = {key: value for key, value in entries[0].items() if key not in _NUMBERS}
    if any(key not in _NUMBERS and value != shared.get(key) for entry in entries[1:] for key, value in entry.items()):
        raise _invalid(name, f"may vary only {', '.join(_NUMBERS)} from channel to channel")
    if "quant_type" in shared:
        QuantType.require(f"the quant_type of {name!r}", shared["quant_type"], *INTEGER_TYPES)
    if "convert" in shared:
        shared["convert"] = _read(name, [shared["convert"]])
    for key in keys.intersection(_NUMBERS):
        shared[key] = np.hstack([entry.get(key, np.nan) for entry in entries])
    return Override(name, **shared)


def _invalid(name: str, cause: str) -> InvalidArgument:
    return InvalidArgument(f"the entry for {name!r} in TensorQuantOverrides {cause}")
